"""A GPU's running totals, sorts and scatters against eager, and how their work grows."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.support.compare import Functions
from tests.support.cuda import counted
from tests.support.gpu_kernels import (
    SEEDS,
    FreeFunctions,
    assert_coalesced,
    assert_repeats,
    launches_of,
    on_each_target,
    whole,
)


def table_gradient(tokens, rows):
    with torch.enable_grad():
        table = rows.new_zeros(301, rows.shape[-1], requires_grad=True)
        return torch.autograd.grad(F.embedding(tokens, table), table, rows)[0]


def cases(seed):
    torch.manual_seed(seed)
    size, randint = random.Random(seed).randint, torch.randint
    long, rows, columns = size(9000, 12000), size(9, 30), size(33, 99)
    special = whole(rows, columns)
    special[1, 5], special[2, :3], special[3, 7] = torch.nan, -0.0, -torch.inf
    tokens = randint(301, (size(2100, 2300),))
    tokens[len(tokens) // 2 :] = 0
    places = randint(7, (rows, columns))
    return {
        "long sum": (lambda x: x.cumsum(0), whole(4 * long)),
        "short sums": (lambda x: (x.cumsum(1), x.long().cumsum(0)), whole(rows, columns)),
        "sums down columns": (lambda x: x.cumsum(0), whole(size(2100, 2300), 11)),
        "running maximum": (lambda x: x.cummax(1).values, special),
        "product": (lambda x: x.cumprod(0), torch.cat([torch.zeros(1), torch.full((1200,), 2.0)])),
        "short sorts": (lambda x: tuple(x.sort(stable=True, descending=True)), special),
        "long sort": (lambda x: tuple(x.long().sort(stable=True)), whole(2, size(4100, 4400))),
        "table": (table_gradient, tokens, whole(len(tokens), 32)),
        "histogram": (lambda at, x: x[:3].index_add(0, at, x), randint(3, (long,)), whole(long)),
        "each row": (lambda x, at: x.scatter_reduce(1, at, 2 * x, "amax"), special, places),
        "last wins": (lambda x, at: x.scatter(1, at, x + 9), whole(rows, columns), places),
        "few stores": (lambda x, at: x.scatter_add(1, at[:, :5], x), whole(rows, columns), places),
        "along the last axis": (lambda x, at: x.index_add(1, at[0], x), special, places),
        "random": (table_gradient, tokens[800:1400], torch.randn(600, 5)),
    }


def counts(x):
    return x.new_zeros(9).index_add(0, x[1:].long() + 4, x[1:].abs() + 1)


def free_cases():
    length = ({0: torch.export.Dim("length", max=20_000)},)
    both = ({0: torch.export.Dim("rows", max=70), 1: torch.export.Dim("width", max=300)},)
    lengths, shapes = [(9,), (1,), (2,), (2500,), (20_000,)], [(5, 9), (1, 4), (3, 1), (67, 290)]
    return {
        "sum": (lambda x: x[1:].cumsum(0), length, lengths),
        "sort": (lambda x: x[1:].argsort(stable=True), length, lengths),
        "scatter": (counts, length, lengths),
        "rows": (lambda x: (x[1:].cumsum(0), x.cumsum(1), x.argsort(stable=True)), both, shapes),
    }


FIXED = {x: Functions(cases(n), gradients=False, targets=[x]) for x, n in SEEDS.items()}
FREE = {x: FreeFunctions(free_cases(), x) for x in SEEDS}


@on_each_target
@pytest.mark.parametrize("name", FIXED["sm_80"])
def test_fixed_sizes(name, target):
    FIXED[target].check(name, rtol=0, atol=1e-4 if name == "random" else 0)


@on_each_target
@pytest.mark.parametrize("name", FREE["sm_80"].cases)
def test_free_sizes(name, target):
    FREE[target].check(name)


def test_bits_repeat():
    assert_repeats(FIXED["sm_80"], "random")


@pytest.mark.parametrize("name", ["long sum", "table"])
def test_accesses_are_coalesced(name):
    launches = launches_of(FIXED["sm_80"], name)
    assert_coalesced(launches if name == "long sum" else launches[-2:], slack=1.5)


@pytest.mark.parametrize("name", ["sum", "sort", "scatter"])
def test_one_long_row_takes_many_threads_and_nearly_linear_work(name):
    def launches(length):
        with counted() as counts:
            FREE["sm_80"].model.methods[name](whole(length))
        return counts.launches

    short, long = launches(2500), launches(20_000)
    assert sum(x.instructions for x in long) <= 12 * sum(x.instructions for x in short)
    # A serial loop over the row would take one warp several instructions for each element.
    warps = [x.grid[0] * x.block[0] // 32 for x in long]
    assert sum(x.instructions / n for x, n in zip(long, warps, strict=True)) < 20_000 / 2
