"""A GPU's attention against eager torch in float64, and what its kernels read."""

import math
import random
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.nn.attention import SDPBackend, sdpa_kernel

import firebrick
from firebrick.compile.iree.native import retargeted
from firebrick.compile.pipeline import compile_recipe
from firebrick.compile.targets import resolve_targets
from firebrick.export.ops.cached_attention import cached_attention
from firebrick.export.trace.rng import counter_randomness
from firebrick.runtime.model import Model
from tests.compile.test_attention import holes, operands
from tests.support import cuda
from tests.support.compare import Functions, compiled, with_gradients
from tests.support.frames import spilling

pytestmark = pytest.mark.standin
attend = F.scaled_dot_product_attention
causal = partial(attend, is_causal=True)
# Errors, as shares of a result's largest element.
LIMITS = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}


@pytest.fixture(autouse=True)
def plain_reference():
    with sdpa_kernel(SDPBackend.MATH):
        yield


def floats_as(dtype, inputs):
    return [x.to(dtype) if x.is_floating_point() else x for x in inputs]


class Cases:
    """Maps a name to (dtype, function, *inputs). Those that are not `cached` get gradients."""

    def __init__(self, cases, target="cuda"):
        self.cases, wrapped = {}, {}
        for name, (dtype, function, *inputs) in cases.items():
            wide = torch.promote_types(dtype, torch.float32)
            inputs = floats_as(wide, floats_as(dtype, inputs))
            if hasattr(function, "is_cached"):
                run = reference = function
            else:
                run = with_gradients(partial(self._in, dtype, function))
                reference = with_gradients(function)
            self.cases[name], wrapped[name] = (dtype, reference, inputs), (run, *inputs)
        self.functions = Functions(wrapped, gradients=False, targets=[target])

    @staticmethod
    def _in(dtype, function, *inputs):
        return function(*floats_as(dtype, inputs)).to(inputs[0].dtype)

    def run(self, name, inputs=None):
        return self.functions.model.methods[name](*(inputs or self.cases[name][2]))

    def check(self, name, inputs=None):
        dtype, reference, examples = self.cases[name]
        expected = reference(*floats_as(torch.float64, inputs or examples))
        assert_near(self.run(name, inputs), expected, LIMITS[dtype])

    def launches(self, name, inputs=None):
        """Attention's own, which are the only ones to read tiles from shared memory."""
        self.run(name, inputs)
        with cuda.counted() as counts:
            self.run(name, inputs)
        return [x for x in counts.launches if x.shfl and x.shared_bytes > 4096]


def assert_near(found, expected, limit):
    for actual, exact in zip(found, expected, strict=True):
        largest = exact.nan_to_num(0, 0, 0).abs().max().item()
        np.testing.assert_allclose(actual, exact.detach(), rtol=0, atol=limit * largest + 1e-30)


def cached(tokens, heads, widths, capacity, *, window=None, softcap=None, extras=False, half=False):
    """A case whose last two inputs are the position and the count. Keys are turned, as by RoPE."""
    (heads, group), width = heads, widths[0]

    def turned(x):
        return torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1) * 0.5 + x

    def run(query, key, value, past_key, past_value, sinks, by_distance, position, count):
        stored = turned(key), value, past_key, past_value
        key, value, *past = (x.half() if half else x for x in stored)
        sinks = sinks if extras and tokens == 1 else None
        others = window, softcap, sinks, by_distance if extras else None
        scale = width**-0.5
        return [cached_attention(turned(query), key, value, count, *past, position, scale, *others)]

    run.is_cached = True
    rows = [torch.randn(1, heads, n, x) for n in (tokens, capacity) for x in widths]
    rows = [(x * 64).round() / 64 for x in rows]  # so that float16 holds them, turned or not
    per_head = torch.randn(heads, group), torch.randn(heads, group, 50)
    numbers = torch.tensor(capacity // 2), torch.tensor(tokens)
    query = torch.randn(1, heads, group, tokens, width)
    return torch.float32, run, query, *rows, *per_head, *numbers


def at(cases, name, position, count=None):
    """The inputs, with NaN wherever the call must not look."""
    query, key, value, *past, sinks, by_distance, _, most = map(torch.clone, cases.cases[name][2])
    count = int(most) if count is None else count
    for rows, seen in zip((key, value, *past), (count, count, position, position), strict=True):
        rows[:, :, seen:] = math.nan
    return query, key, value, *past, sinks, by_distance, torch.tensor(position), torch.tensor(count)


torch.manual_seed(0)
USUAL = Cases(
    {
        "float32": (torch.float32, causal, *operands(192, 192, 32, batch=(2,))),
        "bfloat16": (torch.bfloat16, attend, *operands(45, 90, 24, 10), holes(45, 90)),
        "decode": cached(1, (2, 3), (64, 64), 4096, half=True),
    }
)


@pytest.mark.parametrize("name", USUAL.cases)
def test_results_and_gradients_are_eagers_and_repeat(name):
    USUAL.check(name)
    assert [x.tobytes() for x in USUAL.run(name)] == [x.tobytes() for x in USUAL.run(name)]


def test_only_16_bit_operands_go_through_the_tensor_cores():
    assert [bool(x.mma) for x in USUAL.launches("bfloat16")] == [True, True]
    assert [bool(x.mma) for x in USUAL.launches("float32")] == [False, False]


def test_tiles_are_read_whole_and_hidden_ones_not_at_all():
    forward, backward = USUAL.launches("float32")
    for launch in forward, backward:
        assert launch.load_sectors == launch.least_load_sectors
        assert not launch.bank_conflicts and not launch.local_bytes
    # A tile of 16 queries reads its own rows, and keys and values in 64s up to its diagonal.
    rows = sum(16 + 2 * 64 * (top // 64 + 1) for top in range(0, 192, 16))
    assert forward.load_bytes == 2 * rows * 32 * 4
    assert backward.load_bytes < 2.3 * forward.load_bytes


@pytest.mark.parametrize("position", [0, 15, 16, 333, 4095])
def test_a_token_reads_each_key_before_it_once_for_all_its_queries(position):
    USUAL.check("decode", inputs := at(USUAL, "decode", position))
    (launch,) = USUAL.launches("decode", inputs)
    splits = min(position // 16 + 1, 128)
    cache, queries = 2 * (position + 1) * 2 * 64 * 2, 2 * splits * 4 * 64 * 4 * 2
    assert cache - 512 <= launch.load_bytes <= cache + queries + 16 * launch.blocks + 2048
    assert launch.blocks >= 132 and launch.load_sectors <= 1.05 * launch.least_load_sectors


def drawn(seed):
    """A call with a seeded mix of sizes and features."""
    torch.manual_seed(seed)
    draw = random.Random(seed)
    dtype = list(LIMITS)[seed % len(LIMITS)]
    queries, keys = draw.randint(9, 150), draw.choice([draw.randint(2, 150), 128])
    widths = [draw.choice([draw.randint(1, 40), 8 * draw.randint(1, 16)]) for _ in range(2)]
    heads, group = draw.choice([(1, 1), (2, 3), (18, 2)])
    query = operands(queries, 0, *widths, batch=(1, heads * group))[0]
    rest = operands(0, keys, *widths, batch=(1, heads))[1:]
    mask = draw.choice([None, None, holes(queries, keys), torch.randn(heads * group, 1, keys)])

    def run(query, key, value, mask=None):
        mask = mask if mask is None else mask.detach()
        return attend(query, key, value, mask, is_causal=mask is None, enable_gqa=True)

    return dtype, run, query, *rest, *[mask] * (mask is not None and keys > 72)


@cache
def spread(target):
    cases = {f"drawn {seed}": drawn(seed) for seed in range(12)}
    lowest = torch.where(holes(20, 90), 0, torch.finfo().min)
    cases |= {
        "full tiles": (torch.float32, causal, *operands(128, 128, 64, batch=(50,))),
        "full bfloat16": (torch.bfloat16, causal, *operands(128, 128, 128, batch=(50,))),
        "tall tiles": (torch.float16, causal, *operands(150, 140, 24, batch=(100,))),
        "width 1": (torch.float32, attend, *operands(9, 33, 1)),
        "width 256": (torch.bfloat16, causal, *operands(70, 70, 256)),
        "widest": (torch.float64, causal, *operands(35, 41, 512, 499, batch=())),
        "wide keys": (torch.float16, attend, *operands(20, 70, 300, 8)),
        "wide values": (torch.float32, attend, *operands(20, 70, 5, 300)),
        "split keys": (torch.float32, attend, *operands(17, 900, 20)),
        "lowest float": (torch.float32, lambda *x: attend(*x, lowest.to(x[0])), *operands(20, 90)),
    }
    return Cases(cases, target)


TARGETS = ["sm_80", "sm_70"]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", spread("sm_80").cases)
def test_a_spread_of_sizes_and_features(name, target):
    spread(target).check(name)


@cache
def caches(target):
    torch.manual_seed(0)
    cases = {
        "window": cached(1, (1, 1), (128, 128), 300, window=70, softcap=2.0, extras=True),
        "many queries": cached(1, (1, 71), (22, 9), 300, half=True),
        "latent": cached(1, (1, 5), (576, 512), 300),
        "prefill": cached(75, (2, 2), (32, 32), 300, half=True),
        "prefill in a window": cached(
            75, (1, 2), (7, 12), 300, window=40, softcap=2.0, extras=True
        ),
        "few tokens": cached(3, (1, 2), (16, 16), 1200),
    }
    return Cases(cases, target)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", caches("sm_80").cases)
def test_a_cache_at_any_position(name, target):
    cases = caches(target)
    _, key, _, past, *_ = cases.cases[name][2]
    tokens, capacity = key.shape[2], past.shape[2]
    for position in 0, 1, 64, 101, capacity:
        for count in {0, (tokens + 1) // 2, tokens}:
            cases.check(name, at(cases, name, position, count))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_and_infinity_reach_the_queries_that_they_do_in_eager(dtype):
    q, k, v, mask = *operands(20, 80, batch=(5,)), torch.zeros(5, 20, 80)
    q[0, 2, 0], k[1, 75, 0], v[2, 7, 3] = math.nan, math.nan, math.inf
    mask[3, 4, 9], mask[4, 5], mask[4, 6, :70] = math.inf, -math.inf, -math.inf

    def run(*inputs):
        return [attend(*floats_as(dtype, inputs)).float()]

    found = Functions({"run": (run, q, k, v, mask)}, gradients=False, targets=["cuda"])
    expected = attend(*floats_as(torch.float64, floats_as(dtype, (q, k, v, mask))))
    assert_near(found.model.methods["run"](q, k, v, mask), [expected], LIMITS[dtype])


def method_of(function, inputs, **options):
    method = firebrick.Method(lambda _, *inputs: function(*inputs), tuple(inputs), **options)
    return firebrick.Recipe(torch.nn.Identity(), methods={"run": method})


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_and_padding_with_free_sizes(dtype):
    def run(dtype, query, key, value, seen):
        heads = floats_as(dtype, (query, key, value))
        return attend(*heads, seen[:, None], dropout_p=0.3).to(query.dtype)

    def inputs(rows, queries, keys):
        heads = floats_as(torch.float32, operands(queries, keys, 24, batch=(rows,), dtype=dtype))
        return *heads, torch.rand(rows, keys) < 0.8

    def gradients(dtype, *inputs):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in inputs[:3]]
            result = run(dtype, *leaves, inputs[3])
            return result, *torch.autograd.grad((result * inputs[0]).sum(), leaves)

    rows, queries, keys = Dim("rows", max=3000), Dim("queries", max=200), Dim("keys", max=200)
    shapes = {0: rows, 1: queries}, *[{0: rows, 1: keys}] * 3
    recipe = method_of(partial(gradients, dtype), inputs(3, 10, 12), dynamic_shapes=shapes)
    model = compiled(recipe, targets=["cuda"])
    # In the last call a workgroup has several items.
    for call, sizes in enumerate([(2, 1, 5), (3, 130, 77), (1, 64, 128), (2100, 2, 3)], 1):
        found = model.methods["run"](*(given := inputs(*sizes)))
        with counter_randomness(torch.tensor([0, call])):
            expected = gradients(torch.float64, *floats_as(torch.float64, given))
        assert_near(found, expected, LIMITS[dtype])


@pytest.mark.slow
def test_float32_goes_through_the_tensor_cores_under_tf32():
    run, inputs = with_gradients(causal), operands(100, 75, 24, 40)
    model = compiled(replace(method_of(run, inputs), precision="tf32"), targets=["cuda"])
    with cuda.counted() as counts:
        found = model.methods["run"](*inputs)
    assert_near(found, run(*floats_as(torch.float64, inputs)), LIMITS[torch.float16])
    assert [x.bank_conflicts for x in counts.launches if x.mma] == [0, 0]


@pytest.mark.slow
def test_the_parts_that_were_chosen_for_a_cpu_run_too():
    """A brick of format 1 has no others."""
    _, decode, *example = cached(1, (1, 2), (16, 16), 300, window=200)
    for function, inputs in (
        (with_gradients(causal), operands(300, 300, batch=())),
        (decode, example),
    ):
        brick = compile_recipe(method_of(function, inputs), ["cpu"])
        model = Model(retargeted(brick, resolve_targets(["cuda"]), cache=True), 1)
        expected = function(*floats_as(torch.float64, inputs))
        assert_near(model.methods["run"](*inputs), expected, LIMITS[torch.float32])


@pytest.mark.slow
@pytest.mark.parametrize("width", range(16, 129, 16))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_largest_tiles_stay_in_registers(dtype, width, ptxas, tmp_path):
    def run(function, _, *inputs):
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in inputs[:3]]
            result = function(*leaves, *inputs[3:])
            return result, *torch.autograd.grad(result, leaves, inputs[0])

    def method(function, rows, length, **options):
        inputs = *operands(length, length, width, batch=(rows,)), torch.randn(rows, length, length)
        inputs = tuple(floats_as(dtype, inputs[: 3 if function is causal else 4]))
        return firebrick.Method(lambda *x: run(function, *x), inputs, **options)

    dropping, free = partial(attend, dropout_p=0.1), {0: Dim("n", max=99), 1: Dim("L", max=500)}
    methods = {
        "causal": method(causal, 100, 256),
        "fixed": method(dropping, 30, 250),
        "free": method(dropping, 3, 10, dynamic_shapes=(*[free] * 3, free | {2: free[1]})),
    }
    brick = compile_recipe(firebrick.Recipe(torch.nn.Identity(), methods=methods), ["cuda"])
    assert not [x for each in ("sm_80", "sm_90") for x in spilling(brick, each, ptxas, tmp_path)]
