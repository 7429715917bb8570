"""Models that are hard on the memory ladder, and bricks of them that tests share."""

import copy
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.compile.pipeline import compile_recipe
from firebrick.runtime.format.brick import Brick
from firebrick.runtime.format.storage import Memory
from firebrick.runtime.model import Model

VOCABULARY, ROWS, LENGTH, IGNORED = 97, 8, 48, -100


class Block(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(width), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.dropout(self.down(F.gelu(self.up(self.norm(x)))))


class Tagger(nn.Module):
    """Has dropout, a tied head, and tensors whose sizes leave padding between them."""

    def __init__(self, width=27, depth=6, dropout=0.1):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width, dropout) for _ in range(depth)))
        self.head = nn.Linear(width, VOCABULARY)
        self.head.weight = self.embedding.weight
        self.register_buffer("class_weights", torch.linspace(0.2, 3, VOCABULARY))

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens) * 0.3))


def tagging_loss(model, tokens, tags):
    logits = model(tokens)
    loss = F.cross_entropy(logits.flatten(0, 1), tags.flatten(), model.class_weights)
    return loss, {"best": logits.amax(-1)}


def tagging_weight(model, tokens, tags):
    return (model.class_weights[tags.clamp(min=0)] * (tags != IGNORED)).sum()


def tagged(seed):
    """The first rows have no targets at all, and the others ever more."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(VOCABULARY, (ROWS, LENGTH), generator=generator)
    counts = (torch.arange(ROWS)[:, None] - 1) * 7
    return tokens, torch.where(torch.arange(LENGTH) < counts, tokens * 7 % VOCABULARY, IGNORED)


def tagger_recipe(**sizes):
    torch.manual_seed(0)
    module = Tagger(**sizes)
    optimizer = torch.optim.AdamW(module.parameters(), lr=3e-3)
    objective = firebrick.Objective(
        tagging_loss, tagged(0), optimizer, clip_norm=0.5, batch_weight=tagging_weight
    )
    return firebrick.Recipe(module, tagged(0)[:1], objective)


@cache
def _tagger():
    return compile_recipe(tagger_recipe(), ["cpu"])


def tagger(threads=1, **options):
    return fresh(_tagger(), threads, **options)


def fresh(brick, threads=1, **options):
    """A model with its own copy of a brick that is in memory."""
    buckets = [Memory.of(bytes(bucket.data)) for bucket in brick.buckets]
    return Model(
        Brick(copy.copy(brick.manifest), buckets, {}, brick.attachments), threads, **options
    )


def regression_recipe(module, x, optimizer=torch.optim.AdamW, **options):
    y = torch.randn_like(module(x))
    objective = firebrick.Objective(
        lambda m, x, y: F.mse_loss(m(x), y), (x, y), optimizer(module.parameters()), **options
    )
    return firebrick.Recipe(module, (x,), objective)


def wide_recipe(width=1024, depth=12):
    """4 MB of weights in each layer, and almost no activations."""
    torch.manual_seed(0)
    layers = [part for _ in range(depth) for part in (nn.Linear(width, width), nn.Tanh())]
    return regression_recipe(nn.Sequential(*layers), torch.randn(4, width), clip_norm=1.0)
