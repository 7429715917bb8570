"""The layouts of mma, ldmatrix, cp.async and shfl, by what other compilers' PTX computes.

Each test also rewrites the PTX as if the stand-in had another layout, which must spoil the result.
"""

import re

import numpy as np
import pytest
from iree.compiler import compile_str
from ml_dtypes import bfloat16

from tests.support import cuda

pytestmark = pytest.mark.standin

SIZE, DEPTH = 64, 112


def swapped(opcode, operand, first, second):
    """Swaps two registers in one of the braced operands of each such instruction."""

    def swap(match):
        registers = match[2].split(",")
        registers[first], registers[second] = registers[second], registers[first]
        return match[1] + ",".join(registers)

    pattern = rf"({opcode}[^{{]*\{{(?:[^{{]*\{{){{{operand}}})([^}}]*)"
    return lambda ptx: re.sub(pattern, swap, ptx)


def replaced(pattern, replacement):
    return lambda ptx: re.sub(pattern, replacement, ptx)


WRONG_MMA = [
    swapped(r"mma\.sync", *place) for place in [(0, 1, 2), (1, 1, 2), (1, 0, 1), (2, 0, 1)]
]
WRONG_STAGING = [
    swapped(r"ldmatrix\S*x4", 0, 1, 2),
    replaced(r"cp\.async\.wait_group\s+\d+", "cp.async.wait_group 9"),
    replaced(r"(cp\.async\.cg.*0x10), (.*);", r"min.u32 \2, \2, 12; \1, \2;"),
]


def check(host, ptx, sizes, inputs, expected, mistakes, tolerance=1e-5):
    def computes(text):
        function = host.function(text, re.search(r"\.entry (\w+)", text)[1])
        host.FuncSetAttribute(function, 8, sizes["shared_bytes"])
        *_, actual = host.run(function, *inputs, np.zeros(expected.shape, np.float32), **sizes)
        return np.allclose(actual, expected, rtol=tolerance, atol=tolerance)

    assert computes(ptx)
    for mistake in mistakes:
        with cuda.faults():
            assert not computes(mistake(ptx))


def factors(dtype, depth):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(dtype) for shape in [(SIZE, depth), (depth, SIZE)]]


@pytest.mark.parametrize(
    ("name", "dtype"), [("f16", np.float16), pytest.param("bf16", bfloat16, marks=pytest.mark.slow)]
)
def test_irees_own_matmul(host, name, dtype, tmp_path):
    factor, result = f"tensor<{SIZE}x{SIZE}x{name}>", f"tensor<{SIZE}x{SIZE}xf32>"
    source = f"""func.func @main(%a: {factor}, %b: {factor}) -> {result} {{
      %zeros = arith.constant dense<0.0> : {result}
      %c = linalg.matmul ins(%a, %b : {factor}, {factor}) outs(%zeros : {result}) -> {result}
      return %c : {result}
    }}"""
    flags = [
        *("--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"),
        f"--iree-hal-dump-executable-binaries-to={tmp_path}",
        "--compile-to=hal",
    ]
    lowered = compile_str(
        source, extra_args=[*flags[:2], "--compile-to=executable-targets"]
    ).decode()
    compile_str(source, extra_args=flags)
    (path,) = tmp_path.glob("*.ptx")
    sizes = {
        "grid": [
            int(n) for n in re.search(r"hal.return %c(\d+), %c(\d+), %c(\d+)", lowered).groups()
        ],
        "block": int(re.search(r"workgroup_size = \[(\d+)", lowered)[1]),
        "shared_bytes": int(re.search(r"workgroup_local_memory = (\d+)", lowered)[1]),
    }
    a, b = factors(dtype, SIZE)
    expected = a.astype(np.float64) @ b.astype(np.float64)
    check(host, path.read_text(), sizes, [a, b], expected, WRONG_MMA)


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    pytest.importorskip("triton")
    from tests.support.cuda.tests import triton_kernels

    return triton_kernels


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [("fp16", np.float16), ("bf16", bfloat16), ("fp32", np.float32)]
)
def test_tritons_pipelined_matmul(host, kernels, name, dtype):
    """The depth is no multiple of the step, so the last copies are filled with zeros."""
    pointers = [f"*{name}", f"*{name}", "*fp32"]
    ptx, sizes = kernels.compiled(kernels.matmul, pointers, SIZE=SIZE, DEPTH=DEPTH, STEP=32)
    ptx = re.sub(r",\s*\.param \.u64[^,)]*_param_[3-9]", "", ptx)  # Triton's unused scratch
    inputs = factors(dtype, DEPTH)
    mistakes = [*WRONG_MMA, *WRONG_STAGING]
    if dtype is np.float32:
        a, b = ((x.view(np.uint32) >> 13 << 13).view(np.float32) for x in inputs)
    else:
        a, b = inputs
        mistakes.append(replaced(r"\.trans", ""))
    check(host, ptx, sizes, inputs, a.astype(np.float64) @ b.astype(np.float64), mistakes)


@pytest.mark.slow
def test_tritons_reductions_and_scan(host, kernels):
    ptx, sizes = kernels.compiled(kernels.running_softmax, ["*fp32"] * 2, ROWS=4, COLUMNS=256)
    x = np.random.default_rng(0).normal(size=(4, 256)).astype(np.float32)
    weights = np.exp(x.astype(np.float64))
    expected = weights.cumsum(1) / weights.sum(1, keepdims=True)
    mistakes = [replaced(rf"shfl\.sync\.{mode}", "shfl.sync.down") for mode in ("up", "bfly")]
    check(host, ptx, sizes, [x], expected, mistakes)
