"""A GPU's reductions, norms and elementwise kernels against eager, on seeded shapes."""

import random

import pytest
import torch
import torch.nn.functional as F

import firebrick
from firebrick.compile.iree.native import retargeted
from firebrick.compile.pipeline import compile_recipe
from firebrick.compile.targets import resolve_targets
from firebrick.runtime.model import Model
from tests.support.compare import Functions, with_gradients
from tests.support.gpu_kernels import (
    SEEDS,
    FreeFunctions,
    assert_coalesced,
    assert_repeats,
    launches_of,
    on_each_target,
    whole,
)


def exact_cases(seed):
    """On small integers, whose sums are exact in any order. Each takes another layout."""
    torch.manual_seed(seed)
    size = random.Random(seed).randint
    odd, fours, eights = 2 * size(300, 400) + 1, 4 * size(150, 200), 8 * size(70, 90)
    with_nan = whole(size(30, 40), odd)
    with_nan[3, -1] = torch.nan
    return {
        "short rows": (lambda x: x.sum(1), whole(odd, size(3, 30))),
        "rows": (lambda x: x.sum(1), whole(size(130, 150), fours)),
        "one long row": (lambda x: x.sum(), whole(odd * 201)),
        "columns": (lambda x: x.sum(0), whole(odd, 4 * size(30, 40))),
        "narrow columns": (lambda x: x.sum(0), whole(odd * 41, 3)),
        "channels": (lambda x: x.sum((0, 2)), whole(size(9, 20), 5, fours)),
        "nan": (lambda x: (x.amax(1), x.amin(0), x.amax()), with_nan),
        "other types": (
            lambda x: (
                x.long().sum(1),
                (x > 3).any(0),
                x.double().sum(0),
                x.to(torch.int8).amin(1),
            ),
            whole(size(5, 70), size(5, 70)),
        ),
        "matrix times vector": (F.linear, whole(1, eights), whole(262, eights), whole(262)),
        "vector times matrix": (torch.matmul, whole(1, 1100), whole(1100, 4 * size(20, 30))),
        "narrow weights": (
            lambda x, w: F.linear(x, w.float()),
            whole(1, 1024),
            whole(4 * size(70, 80), 1024).to(torch.int8),
        ),
        "pooling": (lambda x: F.avg_pool2d(x, 2), whole(2, 3, size(20, 30), size(40, 70))),
        "depthwise": (
            with_gradients(lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w, padding=1, groups=64)),
            whole(2, size(9, 12), size(12, 15), 64),
            whole(64, 1, 3, 3),
        ),
        "neighbouring windows": (
            lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w, groups=128),
            whole(5, 34, 54, 128),
            whole(128, 1, 3, 3),
        ),
        "vectors": (lambda x, b: (x + b).relu(), whole(120, fours), whole(fours)),
        "misaligned": (lambda x: x[:, 1:-3] * x[:, 4:], whole(120, fours)),
        "transposed": (lambda x, y: x.T + y, whole(size(90, 99), odd), whole(odd, 1)),
        "both ways": (lambda x: x + x.mT, whole(3, 88, 88)),
        "few channels": (lambda x: x.permute(0, 2, 1).contiguous(), whole(9, odd, 3)),
        "lookup": (F.embedding, torch.randint(50, (120,)), whole(50, fours)),
    }


def norm_cases(seed):
    torch.manual_seed(seed)
    size, randn = random.Random(seed).randint, torch.randn

    def layer_norm(rows, width):
        inputs = randn(rows, width), randn(rows, width), randn(width), randn(width)
        return lambda x, y, w, b: F.layer_norm(x + y, (width,), w, b), *inputs

    masked = randn(size(30, 50), size(33, 64))
    masked[:, ::3] = -torch.inf
    return {
        "part of a warp": layer_norm(size(17, 31), size(3, 15)),
        "a workgroup": layer_norm(size(3, 9), 4 * size(150, 250)),
        "softmax": (lambda x: x.softmax(-1), masked),
        "groups": (lambda x, w: F.group_norm(x, 2, w), randn(3, 6, 4 * size(9, 30)), randn(6)),
        "batch": (
            lambda x, w: F.batch_norm(x, None, None, w, training=True),
            randn(size(40, 60), 77),
            randn(77),
        ),
        "loss": (F.cross_entropy, randn(64, 8200 + size(0, 9)), torch.randint(8200, (64,))),
    }


def free_cases():
    rows, width = torch.export.Dim("rows", max=300), torch.export.Dim("width", max=700)
    both, tall = ({0: rows, 1: width},), ({0: rows},)
    return {
        "sums": (
            lambda x: [x[1:].sum(axes) for axes in (0, 1, None)],
            both,
            [(5, 9), (1, 7), (290, 651)],
        ),
        "softmax": (lambda x: x[1:].softmax(1), both, [(5, 9), (1, 7), (3, 2), (41, 700)]),
        "norm": (lambda x: F.rms_norm(x, (20,)), tall, [(5, 20), (1, 20), (299, 20)]),
        "transposed": (lambda x: x[1:].T.contiguous() * 2, both, [(5, 9), (1, 3), (70, 333)]),
        "vectors": (lambda x: x.relu(), tall, [(5, 260), (1, 260), (299, 260)]),
    }


EXACT = {x: Functions(exact_cases(n), gradients=False, targets=[x]) for x, n in SEEDS.items()}
NORMS = {x: Functions(norm_cases(n), targets=[x]) for x, n in SEEDS.items()}
FREE = {x: FreeFunctions(free_cases(), x) for x in SEEDS}


@on_each_target
@pytest.mark.parametrize("name", EXACT["sm_80"])
def test_every_layout_is_exact(name, target):
    EXACT[target].check(name, rtol=0, atol=0)


@on_each_target
@pytest.mark.parametrize("name", NORMS["sm_80"])
def test_norms_and_their_gradients(name, target):
    NORMS[target].check(name, atol=1e-4)


@on_each_target
@pytest.mark.parametrize("name", FREE["sm_80"].cases)
def test_free_sizes(name, target):
    FREE[target].check(name)


def test_bits_repeat():
    assert_repeats(NORMS["sm_80"], "a workgroup")


@pytest.mark.parametrize(
    "name", ["rows", "one long row", "columns", "transposed", "both ways", "few channels"]
)
def test_accesses_are_coalesced(name):
    assert_coalesced(launches_of(EXACT["sm_80"], name))


@pytest.mark.parametrize(
    "name", ["matrix times vector", "vector times matrix", "narrow weights", "vectors", "lookup"]
)
def test_threads_load_16_bytes_at_once(name):
    """Each has two operands, so scalars would take 8 or more requests for 128 elements."""
    (function, inputs), launches = EXACT["sm_80"].cases[name], launches_of(EXACT["sm_80"], name)
    largest = max(each.numel() for each in (*inputs, function(*inputs)))
    assert 128 * sum(each.load_requests for each in launches) <= 3.5 * largest
    assert_coalesced(launches, slack=1.6)


def test_a_norm_reads_its_row_once():
    x, *_ = NORMS["sm_80"].cases["a workgroup"][1]
    forward = launches_of(NORMS["sm_80"], "a workgroup")[0]
    assert forward.load_bytes <= 4 * x.nbytes
    assert_coalesced([forward])


def test_neighbouring_windows_share_their_loads():
    function, inputs = EXACT["sm_80"].cases["neighbouring windows"]
    most = max(each.load_bytes for each in launches_of(EXACT["sm_80"], "neighbouring windows"))
    assert most <= 8 * function(*inputs).nbytes  # of 18 for each on its own


def test_a_long_sum_is_shared_among_workgroups():
    first, _ = launches_of(EXACT["sm_80"], "one long row")
    assert first.grid[0] >= 32


@pytest.mark.slow
def test_rows_that_were_fused_for_a_cpu():
    """Bricks of format 1 have blocks of rows, and rows too long for shared memory."""
    cases = norm_cases(2) | {"long": (lambda x: x.tanh().softmax(-1), torch.randn(3, 20_001))}
    functions = Functions(cases)
    methods = {
        name: firebrick.Method(lambda _, *args, function=function: function(*args), inputs)
        for name, (function, inputs) in functions.cases.items()
    }
    brick = compile_recipe(firebrick.Recipe(torch.nn.Identity(), methods=methods), ["cpu"])
    model = Model(retargeted(brick, resolve_targets(["cuda"]), cache=True), 1)
    for name, (function, inputs) in functions.cases.items():
        actual = list(map(torch.tensor, model.methods[name](*inputs)))
        torch.testing.assert_close(actual, function(*inputs), rtol=1e-4, atol=1e-4, equal_nan=True)
