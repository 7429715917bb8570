"""Kernels for which Triton, with no GPU, writes PTX that owes nothing to this project."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(a, b, c, SIZE: tl.constexpr, DEPTH: tl.constexpr, STEP: tl.constexpr):
    index, step = tl.arange(0, SIZE), tl.arange(0, STEP)
    sums = tl.zeros((SIZE, SIZE), tl.float32)
    for start in range(0, DEPTH, STEP):
        k = start + step
        left = tl.load(a + index[:, None] * DEPTH + k[None, :], k[None, :] < DEPTH, 0.0)
        right = tl.load(b + k[:, None] * SIZE + index[None, :], k[:, None] < DEPTH, 0.0)
        sums = tl.dot(left, right, sums)
    tl.store(c + index[:, None] * SIZE + index[None, :], sums)


@triton.jit
def running_softmax(x, y, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + at)
    weights = tl.exp(values - tl.max(values, 1)[:, None])
    tl.store(y + at, tl.cumsum(weights, 1) / tl.sum(weights, 1)[:, None])


def compiled(kernel, pointers: list[str], **constants: int) -> tuple[str, dict[str, int]]:
    """A kernel's PTX for sm_80, and the sizes to launch it with."""
    types = [*pointers, *["constexpr"] * len(constants)]
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(pointers))}
    source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, aligned)
    result = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": 4, "num_stages": 3})
    return result.asm["ptx"], {"block": 128, "shared_bytes": result.metadata.shared}
