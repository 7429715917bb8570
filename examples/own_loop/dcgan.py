"""A DCGAN: two optimizers, three backward passes and fresh noise in each step.

It learns from the digits that ship with scikit-learn (E. Alpaydin and C. Kaynak, 1998).
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

import firebrick

NOISE, WIDTH = 32, 16

torch.manual_seed(0)
images = torch.tensor(load_digits().images[:, None] / 8 - 1, dtype=torch.float32)
images = F.interpolate(images, scale_factor=2, mode="bilinear")
loader = DataLoader(images, batch_size=64, shuffle=True, drop_last=True)

generator = nn.Sequential(
    nn.ConvTranspose2d(NOISE, 2 * WIDTH, 4, 1, 0, bias=False),
    nn.BatchNorm2d(2 * WIDTH),
    nn.ReLU(True),
    nn.ConvTranspose2d(2 * WIDTH, WIDTH, 4, 2, 1, bias=False),
    nn.BatchNorm2d(WIDTH),
    nn.ReLU(True),
    nn.ConvTranspose2d(WIDTH, 1, 4, 2, 1, bias=False),
    nn.Tanh(),
)
discriminator = nn.Sequential(
    nn.Conv2d(1, WIDTH, 4, 2, 1, bias=False),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(WIDTH, 2 * WIDTH, 4, 2, 1, bias=False),
    nn.BatchNorm2d(2 * WIDTH),
    nn.LeakyReLU(0.2, inplace=True),
    nn.Conv2d(2 * WIDTH, 1, 4, 1, 0, bias=False),
    nn.Sigmoid(),
)
criterion = nn.BCELoss()
optimizer_d = torch.optim.Adam(discriminator.parameters(), lr=2e-4, betas=(0.5, 0.999))
optimizer_g = torch.optim.Adam(generator.parameters(), lr=2e-4, betas=(0.5, 0.999))


@firebrick.jit
def step(real):
    discriminator.zero_grad()
    label = torch.full((real.size(0),), 1.0)
    loss_real = criterion(discriminator(real).view(-1), label)
    loss_real.backward()
    fake = generator(torch.randn(real.size(0), NOISE, 1, 1))
    label.fill_(0.0)
    loss_fake = criterion(discriminator(fake.detach()).view(-1), label)
    loss_fake.backward()
    optimizer_d.step()

    generator.zero_grad()
    label.fill_(1.0)
    loss_g = criterion(discriminator(fake).view(-1), label)
    loss_g.backward()
    optimizer_g.step()
    return (loss_real + loss_fake).item(), loss_g.item()


for epoch in range(25):
    loss_d, loss_g = torch.tensor([step(real) for real in loader]).mean(0)
    print(f"epoch {epoch}: discriminator {loss_d:.4f}, generator {loss_g:.4f}")
