"""The instructions of sm_80 that feed the tensor cores and multiply on them.

A warp holds a matrix as a fragment in each lane. With g = lane // 4 and t = lane % 4, and with a
word holding p = 2 consecutive steps of K in 16 bits, or p = 1 in TF32:

left, 16 by 8p    4 words: rows g, g + 8, g, g + 8, at steps pt, pt, pt + 4p, pt + 4p
right, 8p by 8    2 words: column g, at steps pt and pt + 4p
sums, 16 by 8     4 float32: rows g, g, g + 8, g + 8, at columns 2t, 2t + 1, 2t, 2t + 1
"""

from collections.abc import Sequence

import numpy as np

from firebrick.compile.codegen.gpu.hardware import VECTOR_BYTES
from firebrick.compile.codegen.gpu.pointers import GLOBAL, SHARED, address
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value, select
from firebrick.compile.ir.expressions import BFLOAT16, FLOAT16, FLOAT32, INT32

ROWS, COLUMNS = 16, 8  # of the sums
_PAIR = "vector<2xf16>"
_INSTRUCTIONS = {
    BFLOAT16: "m16n8k16.row.col.bf16",
    FLOAT16: "m16n8k16.row.col.f32.f32",
    FLOAT32: "m16n8k8.row.col.tf32",
}


def mma(
    kernel: Workgroup,
    dtype: np.dtype,
    left: Sequence[Value],
    right: Sequence[Value],
    sums: Sequence[Value],
) -> list[Value]:
    """sums + left @ right, for words of `dtype` as int32. float32 means TF32; see `to_tf32`."""
    words: list[Value | tuple[str, str]] = [*left, *right]
    if dtype == FLOAT16:
        casts = (f"llvm.bitcast {x.name} : i32 to {_PAIR}" for x in (*left, *right))
        words = [(kernel.pure(cast, FLOAT16).name, _PAIR) for cast in casts]
    name = f"nvvm.mma.{_INSTRUCTIONS[dtype]}"
    return kernel.intrinsic(name, *words, *sums, results=[FLOAT32] * 4)


def to_tf32(kernel: Workgroup, x: Value) -> Value:
    """The word of the nearest TF32. The tensor cores would truncate, which biases a sum."""
    return kernel.intrinsic("nvvm.f2tf32.rna", x, results=[INT32])[0]


def load_matrices(
    kernel: Workgroup, shared: MemRef, at: Index, count: int, *, transposed: bool = False
) -> list[Value]:
    """Loads 1, 2 or 4 matrices of 8 rows of 16 bytes, and gives each lane a word of each.

    Lane 8m + r gives `at`, where row r of matrix m starts. A lane gets word t of row g, or if
    `transposed`, the 16-bit elements in column g of rows 2t and 2t + 1.
    """
    name = f"nvvm.ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.b16"
    return kernel.intrinsic(name, (address(shared, at), SHARED), results=[INT32] * count)


def copy_async(
    kernel: Workgroup,
    shared: MemRef,
    at: Index,
    source: MemRef,
    start: Index,
    size: Value | None,
    *,
    width: int = VECTOR_BYTES,
) -> None:
    """Starts to copy 4, 8 or 16 aligned bytes from global memory. Only 16 can bypass L1.

    Given a `size`, it reads only that many, or for a bool all or none, and writes zeros after them.
    """
    name = f"nvvm.cp.async.{'cg' if width == VECTOR_BYTES else 'ca'}.shared.global.{width}"
    ends = (address(shared, at), SHARED), (address(source, start), GLOBAL)
    if size is None:
        kernel.intrinsic(name, *ends)
        return
    size = select(size, width, 0) if size.dtype.kind == "b" else size
    kernel.intrinsic(f"{name}.s", *ends, size.cast(INT32))


def commit_copies(kernel: Workgroup) -> None:
    """Closes the group of the copies that this thread has started."""
    kernel.intrinsic("nvvm.cp.async.commit.group")


def wait_for_copies(kernel: Workgroup, pending: int = 0) -> None:
    """Waits for all but this thread's last `pending` groups. Other threads need a barrier too."""
    kernel.intrinsic("nvvm.cp.async.wait.group", kernel.constant(pending, INT32))
