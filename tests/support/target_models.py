"""Models with every kind of kernel, for other targets. The script builds them: FOLDER TARGET"""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import firebrick
from tests.support.compare import with_gradients
from tests.support.memory_models import tagger_recipe
from tests.support.ragged import Ragged, floats, integers


class Medley(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(11, 12), nn.Dropout(dropout)
        self.convolution = nn.Conv1d(12, 12, 3, padding=1, bias=False)
        self.statistics, self.norm = nn.BatchNorm1d(12), nn.LayerNorm(12)
        self.recurrent, self.head = nn.GRU(12, 6, batch_first=True), nn.Linear(6, 11)

    def forward(self, tokens):
        x = self.dropout(self.embedding(tokens))
        x = self.norm(F.gelu(self.statistics(self.convolution(x.mT))).mT)
        heads = x.unflatten(-1, (2, 6)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        x = mixed.transpose(1, 2).flatten(2) + x.sort(-1).values.cumsum(1) * 0.1
        return self.head(self.recurrent(x)[0])


def next_token(model, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(-1, 1).flatten())


def tokens(number):
    return torch.randint(11, (3, 7), generator=torch.Generator().manual_seed(number))


def medley(dropout=0.0, free=False):
    torch.manual_seed(0)
    module = Medley(dropout)
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-2, eps=1e-4)
    shapes = ({0: Dim("rows", max=6), 1: Dim("length", max=300)},) if free else None
    objective = firebrick.Objective(
        next_token, (tokens(0),), optimizer, clip_norm=0.5, dynamic_shapes=shapes
    )
    return firebrick.Recipe(module, (tokens(0),), objective, dynamic_shapes=shapes)


def kernel_cases():
    """Sizes that leave a remainder in every way that a GPU's kernels divide their work."""
    torch.manual_seed(0)
    attend, numbers = F.scaled_dot_product_attention, torch.randn
    mask = torch.rand(9, 40) < 0.7
    mask[3] = False
    specials = torch.tensor([0.0, -0.0, 1e-30, 0.3, -2.5, 80, 131071, torch.inf, torch.nan])
    return {
        "thin product": (
            lambda a, b, c: F.linear(a, b, c).tanh(),
            numbers(5, 83),
            numbers(37, 83),
            numbers(37),
        ),
        "wide tiles": (lambda a, b: (a.mT @ b).sum(0), numbers(1, 19, 70), numbers(33, 19, 67)),
        "double product": (torch.matmul, numbers(3, 18, 70).double(), numbers(3, 70, 5).double()),
        "convolution": (
            partial(F.conv2d, stride=2, padding=1),
            numbers(2, 3, 9, 8),
            numbers(5, 3, 3, 3),
        ),
        "wide convolution": (  # in Winograd's form
            lambda x, w: F.conv2d(x, w, padding=1) / 30,
            numbers(3, 33, 15, 11),
            numbers(34, 33, 3, 3) / 17,
        ),
        "sums": (
            lambda x: (x.sum(), x.sum(0), x.amax(1), x.sum((0, 2)), (x > 3).any(2)),
            numbers(37, 3, 301),
        ),
        "long rows": (lambda x: (x * 2).exp().softmax(-1).square().sum(-1), numbers(3, 9001) / 9),
        "norm": (
            lambda x, g: F.layer_norm(x, (70,), g).log_softmax(-1),
            numbers(48, 70),
            numbers(70),
        ),
        "lookup": (F.embedding, torch.tensor([[1, 4, 1], [1, 0, 4]]), numbers(5, 300)),
        "order": (lambda x: (x.sort(0).values, x.cumsum(1), x.argmax(1)), numbers(13, 270)),
        "long attention": (
            partial(attend, is_causal=True),
            numbers(270, 4),
            numbers(260, 4),
            numbers(260, 3),
        ),
        "masked attention": (attend, numbers(2, 9, 5), numbers(2, 40, 5), numbers(2, 40, 5), mask),
        "functions": (lambda x: [f(x.detach()) for f in _FUNCTIONS], specials),
    }


_FUNCTIONS = torch.exp, torch.log, torch.sqrt, torch.sin, torch.erf, torch.floor, lambda x: x % 0.7


def kernels():
    methods = {
        name: firebrick.Method(lambda _, *xs, f=function: with_gradients(f)(*xs), inputs)
        for name, (function, *inputs) in kernel_cases().items()
    }
    return firebrick.Recipe(nn.Identity(), methods=methods)


def free_kernels():
    """What the medley lacks: large tiles, long sums, rows in the workspace, grids that stride."""
    rows, length, many = Dim("rows", max=5), Dim("length", max=70), Dim("many", max=9000)
    cases = {
        "products": (torch.bmm, floats(rows, many, 3), floats(rows, 3, length)),
        "empty products": (lambda x, w: x[:, 1:] @ w, floats(rows, length, 20), floats(20, 24)),
        "sums": (lambda x: (x.sum(), x.mean(0), x.amax(1)), floats(many, length)),
        "long rows": (lambda x: x.exp().softmax(-1).square().sum(-1), floats(rows, many)),
        "many rows": (lambda x: x.log_softmax(-1), floats(many, length)),
        "scatter": (
            lambda x, i, y: x.scatter_add(0, i % len(x), y).sort(1).values,
            *(floats(rows, length), integers(3, length, below=9), floats(3, length)),
        ),
        "masked attention": (
            lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask > 2),
            *(floats(2, rows, 5), floats(2, length, 5), integers(rows, length, below=9)),
        ),
    }
    return Ragged(cases).recipe


RECIPES = {
    "medley": partial(medley, dropout=0.1),
    "tagger": partial(tagger_recipe, width=12, depth=2),
    "kernels": kernels,
    "free_medley": partial(medley, dropout=0.1, free=True),
    "free_kernels": free_kernels,
}


def build(name, folder, device):
    """With the CPU's module beside the GPU's, to compare with."""
    targets = [device] if name == "kernels" else ["cpu", device]
    path, golden = Path(folder, f"{name}.brick"), not name.startswith("free")
    return firebrick.build(RECIPES[name](), path, targets, check=False, golden=golden)


if __name__ == "__main__":
    for each in RECIPES:
        build(each, *sys.argv[1:])
