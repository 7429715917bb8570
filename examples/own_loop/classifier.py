"""An MNIST-style classifier with a scheduler. Without its one decorator, it is plain torch.

The digits ship with scikit-learn (E. Alpaydin and C. Kaynak, 1998).
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import firebrick

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
labels = torch.tensor(digits.target)
shifted = [images[:1500].roll((down, right), (2, 3)) for down in (-1, 0, 1) for right in (-1, 0, 1)]
training_set = TensorDataset(torch.cat(shifted), labels[:1500].repeat(9))
loader = DataLoader(training_set, batch_size=64, shuffle=True)

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, padding=1),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Dropout(0.25),
    nn.Flatten(),
    nn.Linear(512, 64),
    nn.ReLU(),
    nn.Linear(64, 10),
)
optimizer = torch.optim.Adadelta(model.parameters(), lr=1.0)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)


@firebrick.jit
def step(x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


for epoch in range(14):
    model.train()
    losses = [step(x, y) for x, y in loader]
    scheduler.step()
    model.eval()
    with torch.no_grad():
        accuracy = (model(images[1500:]).argmax(1) == labels[1500:]).float().mean()
    print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}, test accuracy {accuracy:.3f}")
