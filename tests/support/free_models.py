"""The tagger of `memory_models`, with free rows and length."""

from functools import cache

import torch
from torch.export import Dim

import firebrick
from firebrick.compile.pipeline import compile_recipe
from tests.support.memory_models import (
    IGNORED,
    VOCABULARY,
    Tagger,
    fresh,
    tagging_loss,
    tagging_weight,
)

MOST_ROWS, LONGEST = 64, 512


def ragged(rows, length, seed=0):
    """Rows have different numbers of targets, and the second has none."""
    generator = torch.Generator().manual_seed(1000 * rows + length + seed)
    tokens = torch.randint(VOCABULARY, (rows, length), generator=generator)
    counts = torch.randint(1, length + 1, (rows, 1), generator=generator)
    counts[1:2] = 0
    return tokens, torch.where(torch.arange(length) < counts, tokens * 7 % VOCABULARY, IGNORED)


def free_recipe(rows=None, length=None, *, width=27, depth=3, dropout=0.1, **options):
    torch.manual_seed(0)
    module = Tagger(width, depth, dropout)
    rows = rows or Dim("rows", max=MOST_ROWS)
    text = {0: rows, 1: length or Dim("length", max=LONGEST)}
    example = ragged(rows if isinstance(rows, int) else 4, 6)
    objective = firebrick.Objective(
        tagging_loss,
        example,
        torch.optim.AdamW(module.parameters(), lr=3e-3),
        clip_norm=0.5,
        batch_weight=tagging_weight,
        dynamic_shapes=(text, text),
    )
    return firebrick.Recipe(
        module, example[:1], objective, batch_axis=0, dynamic_shapes=(text,), **options
    )


@cache
def free_brick():
    return compile_recipe(free_recipe(), ["cpu"])


def free_tagger(threads=1, **options):
    return fresh(free_brick(), threads, **options)
