"""Recipes that compile correctly, each with something that could fool a comparison."""

import torch
import torch.nn.functional as F
from torch import nn

from firebrick import Objective, Recipe


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def supervised(model, loss, x, y, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2)
    return Recipe(model, (x,), Objective(loss, (x, y), optimizer, clip_norm=1.0))


def mlp():
    model = nn.Sequential(
        nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 1)
    )
    return supervised(model, mse, torch.randn(64, 32), torch.randn(64, 1))


def cnn(make_images=torch.randn):
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 5)),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    images, labels = make_images(8, 3, 16, 16), torch.randint(5, (8,))
    return supervised(model, cross_entropy, images, labels, optimizer)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.2, batch_first=True)
    model = nn.Sequential(nn.Embedding(11, 16), layer, nn.Linear(16, 11))
    tokens, targets = torch.randint(11, (2, 4, 8))
    return Recipe(
        model,
        train=Objective(cross_entropy, (tokens, targets), torch.optim.Adam(model.parameters())),
    )


def gan():
    """The critic's loss is the difference of two nearly equal means; its last bias cancels."""
    critic = nn.Sequential(nn.Linear(6, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
    model = nn.ModuleDict({"critic": critic, "generator": nn.Linear(6, 6)})

    def fake(model, real):
        return real + 1e-2 * model.generator(torch.randn_like(real))

    def critic_loss(model, real):
        return model.critic(fake(model, real).detach()).mean() - model.critic(real).mean()

    def generator_loss(model, real):
        return -model.critic(fake(model, real)).mean()

    batch = (torch.randn(32, 6),)
    rmsprop = torch.optim.RMSprop(critic.parameters(), 1e-3, centered=True, momentum=0.5)
    adam = torch.optim.Adam(model.generator.parameters(), betas=(0.0, 0.9))
    objectives = {
        "critic": Objective(critic_loss, batch, rmsprop),
        "generator": Objective(generator_loss, batch, adam),
    }
    return Recipe(model, train=objectives)


def zero_gradient_biases():
    """BatchNorm cancels the biases before it, and Adam blows up the noise that is left."""
    model = nn.Sequential(
        *(nn.Linear(12, 24), nn.BatchNorm1d(24), nn.Tanh()),
        *(nn.Linear(24, 1), nn.BatchNorm1d(1)),
    )
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, weight_decay=1e-2, amsgrad=True)
    return supervised(model, mse, torch.randn(256, 12), torch.randn(256, 1), optimizer)


CORRECT = {make.__name__: make for make in (mlp, cnn, transformer, gan, zero_gradient_biases)}
