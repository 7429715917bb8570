"""Models for DP-SGD, and each one's gradient by a loop in plain torch."""

import torch
import torch.nn.functional as F
from torch import nn

import firebrick

ROWS = 8


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def labelled(*shape, tokens=0):
    def batch(rows):
        x = torch.randint(tokens, (rows, *shape)) if tokens else torch.randn(rows, *shape)
        return x, torch.randint(3, (rows,))

    return batch


class Mean(nn.Module):
    def forward(self, x):
        return x.mean(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(5, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(200, 32, padding_idx=1), nn.Embedding(40, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)

    def forward(self, ids):
        hidden = self.block(self.tokens(ids) + self.places(torch.arange(ids.shape[1])))
        return F.linear(hidden, self.tokens.weight) / 8


def next_token(model, ids):
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def critic_loss(critic, real, fake, share):
    between = (share * real + (1 - share) * fake).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
    return critic(fake).mean() - critic(real).mean() + 10 * penalty


def pairs(*shape):
    def batch(rows):
        return *torch.randn(2, rows, *shape), torch.rand(rows, *[1] * len(shape))

    return batch


def mlp(outputs=3):
    return nn.Sequential(
        nn.Linear(12, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 16), nn.Linear(16, outputs)
    )


def cnn(outputs=3):
    """The first convolution's gradients are formed, and the second's never are."""
    return nn.Sequential(
        nn.Conv2d(2, 16, 3, padding=1),
        nn.GroupNorm(2, 16),
        nn.ELU(),
        nn.AvgPool2d(2),
        nn.Conv2d(16, 24, (3, 2), stride=2, padding=(1, 0), dilation=(1, 2)),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(48, outputs),
    )


def text():
    return nn.Sequential(
        nn.Embedding(20, 24), nn.Linear(24, 24), nn.GELU(), Mean(), nn.Linear(24, 3)
    )


def transposed():
    return nn.Sequential(
        nn.ConvTranspose1d(16, 12, 3, stride=2, padding=1, output_padding=1),
        nn.Conv1d(12, 4, 3, groups=2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


MODELS = {
    "mlp": (mlp, cross_entropy, labelled(12)),
    "cnn": (cnn, cross_entropy, labelled(2, 8, 8)),
    "text": (text, cross_entropy, labelled(7, tokens=20)),
    "transposed": (transposed, cross_entropy, labelled(16, 3)),
    "lstm": (Recurrent, cross_entropy, labelled(24, 5)),
    "tied": (Tied, next_token, lambda rows: (torch.randint(12, (rows, 11)),)),
    "wgan-gp": (lambda: mlp(1), critic_loss, pairs(12)),
    "convolutional wgan-gp": (lambda: cnn(1), critic_loss, pairs(2, 8, 8)),
}


def recipe(name, *, limit=1.0, noise=0.0, lr=1.0, **options):
    torch.manual_seed(0)
    make, loss, batch = MODELS[name]
    privacy = firebrick.Privacy(noise_multiplier=noise, max_grad_norm=limit, sample_rate=0.1)
    optimizer = torch.optim.SGD((net := make()).parameters(), lr=lr)
    objective = firebrick.Objective(loss, batch(ROWS), optimizer, privacy=privacy, **options)
    return firebrick.Recipe(net, train=objective)


def each_gradient(net, loss, batch):
    for row in range(len(batch[0])):
        value = loss(net, *(array[row : row + 1] for array in batch))
        yield torch.autograd.grad(value, list(net.parameters()), materialize_grads=True)


def norms(net, loss, batch):
    return torch.stack([nn.utils.get_total_norm(each) for each in each_gradient(net, loss, batch)])


def clipped_mean(net, loss, batch, limit):
    totals = {name: torch.zeros_like(p) for name, p in net.named_parameters()}
    for gradients in each_gradient(net, loss, batch):
        factor = min(1, limit / nn.utils.get_total_norm(gradients))
        for total, gradient in zip(totals.values(), gradients, strict=True):
            total += factor * gradient / ROWS
    return totals
