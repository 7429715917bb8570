"""Views a matmul over any number of axes as a batch of plain matrices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from firebrick.compile.codegen.evaluation import offset
from firebrick.compile.codegen.iteration import Axes, unravel
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import BFLOAT16, Buffer, Load, addresses
from firebrick.compile.ir.kernel import (
    Kernel,
    Matmul,
    QuantizedMatmul,
    Store,
    reindex_stores,
    store_expressions,
)
from firebrick.runtime.sizes import bound, bounds, is_free, multiple_of

LONG_AXIS = 16  # fills a vector on any target
# With so few columns and so long a K, vectors may run along an axis of rows instead.
FEW_COLUMNS, LONG_K = 64, 512
_SPARE_BITS = 2  # for the indices past the end that a prefetch or a padded tile computes


@dataclass(frozen=True)
class Walk:
    """Maps a flat index over some of a matmul's axes to an offset in one operand."""

    shape: Shape
    address: Affine

    @staticmethod
    def over(shape: Shape, axes: Sequence[int], load: Load) -> "Walk":
        merged = Axes.merged(shape, axes, [load.address])
        return Walk(merged.shape, Affine(0, load.address.select_axes(merged.sources).strides))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stride(self) -> int | None:
        """The distance between consecutive indices, or None if it varies."""
        return self.address.strides[0] if len(self.shape) == 1 else None

    def at(self, flat: Index) -> Index:
        return offset(self.address, unravelled(flat, self.shape))


@dataclass(frozen=True)
class Operand:
    """The addresses of one input matrix of a matmul."""

    buffer: Buffer
    start: int
    batch: Walk
    side: Walk  # the left operand's rows, or the right one's columns
    k: Walk
    rounding: np.dtype | None
    pair_gap: int | None = None  # if each step of K takes a pair of elements, their distance

    @property
    def is_converted(self) -> bool:
        """Whether it is multiplied in another type than it is stored in."""
        if self.pair_gap is not None:
            return self.buffer.dtype != BFLOAT16 or self.pair_gap != 1
        return bool(self.rounding) or self.buffer.dtype.itemsize < 4

    @property
    def has_k_runs(self) -> bool:
        """Whether memory runs along the last axis of K, as along a convolution's channels."""
        return (self.k.address.strides[-1] if self.pair_gap is None else self.pair_gap) == 1

    @property
    def is_k_contiguous(self) -> bool:
        """Whether all consecutive elements along K are adjacent in memory."""
        return self.has_k_runs and len(self.k.shape) == 1

    @property
    def is_side_contiguous(self) -> bool:
        """Whether memory runs along `side`, so that each step of K is in another cache line."""
        return self.side.address.strides[-1] == 1 and not self.is_k_contiguous

    def at(self, matrix: Index, side: Index, k: Index | None = None) -> Index:
        first = self.start + self.batch.at(matrix) + self.side.at(side)
        return first if k is None else first + self.k.at(k)

    def in_pairs(self) -> "Operand | None":
        """None if some pair of steps along K would lie another distance apart than the rest."""
        (*outer, size), (*strides, gap) = self.k.shape, self.k.address.strides
        if not gap or (outer and multiple_of(size) % 2):
            return None
        pairs = Walk((*outer, size // 2), Affine(0, (*strides, 2 * gap)))
        return replace(self, k=pairs, pair_gap=gap)


@dataclass(frozen=True)
class Matrices:
    """A matmul as [batch, rows, K] times [batch, K, columns], with its epilogue."""

    dtype: np.dtype  # of the accumulators
    batch: Shape
    rows: Shape
    columns: int
    k_size: int
    left: Operand
    right: Operand
    epilogue: tuple[Store, ...]  # indexed by (*batch, *rows, column)
    quantized: QuantizedMatmul | None = None  # if so, `right` has sizes but no true addresses

    @staticmethod
    def of(spec: Kernel, main_op: Matmul) -> "Matrices":
        """Sorts the kernel's axes into batch, rows and columns.

        Rows are the axes that do not index the right operand. Columns are the last axis, unless
        swapping the operands gives better vectors.
        """
        whole, left, right = spec.shape + main_op.extents, main_op.left, main_op.right
        axes, column = range(len(spec.shape)), len(spec.shape) - 1
        steps = spec.epilogue[0].target.address.normalised(spec.shape).strides
        fastest = next((axis for axis in reversed(axes) if abs(steps[axis]) == 1), column)
        is_long = bound(spec.shape[fastest]) >= min(bound(spec.shape[column]), LONG_AXIS)
        quantized = main_op if isinstance(main_op, QuantizedMatmul) else None
        if not quantized and fastest != column and is_long and not right.address.strides[fastest]:
            # (AB)' = B'A', so that vectors run along the result's memory.
            left, right, column = right, left, fastest
        elif not quantized and (longer := _longer_side(spec, main_op)) is not None:
            left, right, column = right, left, longer
        rows = [axis for axis in axes if axis != column and not right.address.strides[axis]]
        batch = [axis for axis in axes if axis not in (*rows, column)]
        k_axes = range(len(spec.shape), len(whole))

        def operand(load: Load, side: Sequence[int]) -> Operand:
            over, across, down = (Walk.over(whole, axes, load) for axes in (batch, side, k_axes))
            rounding = main_op.rounding if load is main_op.right else None
            return Operand(load.buffer, load.address.offset, over, across, down, rounding)

        stored = addresses(*store_expressions(spec.epilogue))
        outer, inner = (Axes.merged(whole, axes, stored) for axes in (batch, rows))
        sources = (*outer.sources, *inner.sources, column)
        return Matrices(
            main_op.left.dtype,
            outer.shape,
            inner.shape,
            whole[column],
            math.prod(main_op.extents),
            operand(left, rows),
            operand(right, [column]),
            reindex_stores(spec.epilogue, lambda address: address.select_axes(sources)),
            quantized,
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        return math.prod(self.batch), math.prod(self.rows), self.columns

    @property
    def is_bfloat16(self) -> bool:
        """Whether both operands are exact in bfloat16, and meant to be multiplied in it."""
        kinds = {each.rounding or each.buffer.dtype for each in (self.left, self.right)}
        return kinds - {np.dtype(np.int8)} == {BFLOAT16} and not self.quantized

    def in_bf16_pairs(self) -> "Matrices | None":
        """The same matmul with K in pairs, as bfloat16 dot instructions take it.

        None unless both operands are exact in bfloat16, and K has one axis or an even last one. The
        last step of an odd K is left out.
        """
        left, right = self.left.in_pairs(), self.right.in_pairs()
        if not (self.is_bfloat16 and left and right):
            return None
        return replace(self, k_size=self.k_size // 2, left=left, right=right)

    def index(self, matrix: Index, row: Index, column: Index) -> list[Index]:
        return [*unravelled(matrix, self.batch), *unravelled(row, self.rows), column]


def unravelled(flat: Index, shape: Shape) -> list[Index]:
    """As `unravel`, but it multiplies by reciprocals, which a kernel computes only once.

    With m = 2^s // d + 1, x * m >> s equals x // d while x * d < 2^s.
    """
    bits = bound(math.prod(shape)).bit_length() + _SPARE_BITS
    shift, divisors = 62 - bits, shape[1:]
    is_exact = all(bits + bound(size).bit_length() <= shift for size in divisors)
    if not (isinstance(flat, Value) and is_free(*divisors) and is_exact):
        return unravel(flat, shape)
    index: list[Index] = []
    for size in reversed(divisors):
        quotient: Value = flat * ((1 << shift) // size + 1) >> shift
        index.append(flat - quotient * size)
        flat = quotient
    return [flat, *reversed(index)]


def _longer_side(spec: Kernel, main_op: Matmul) -> int | None:
    """An axis of rows to vectorise in place of a few columns, or None.

    The stores then become strided, which costs little beside a long K.
    """
    columns, left, right = (
        bound(spec.shape[-1]),
        main_op.left.address.strides,
        main_op.right.address.strides,
    )
    if columns > FEW_COLUMNS or bound(math.prod(main_op.extents)) < LONG_K:
        return None
    longer = (a for a, size in enumerate(bounds(spec.shape)) if size > max(columns, LONG_AXIS))
    return next((axis for axis in longer if left[axis] == 1 and not right[axis]), None)
