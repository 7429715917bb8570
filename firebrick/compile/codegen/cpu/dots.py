"""A matmul's tile as dot products, for few rows and operands that are both contiguous along K.

Vectors run along K, so a weight in torch's layout is read where it is, with no transposition.
"""

from collections.abc import Sequence

from firebrick.compile.codegen.cpu.prefetching import Stream
from firebrick.compile.codegen.operands import Reader, multiply_add
from firebrick.compile.codegen.values import Index, Value, least, select
from firebrick.compile.ir.expressions import INT32

_GROUP_BYTES = 16


def dot_products(
    left: Reader,
    right: Reader,
    rows: Sequence[Index],
    columns: Sequence[Index],
    k_range: tuple[Index, Index],
    lanes: int,
    streams: Sequence[Stream],
) -> list[Value]:
    """Returns a vector for each row, with a lane for each column.

    `rows` and `columns` are the addresses of their first elements.
    """
    kernel, (start, stop), (size,) = left.memory.kernel, k_range, left.operand.k.shape

    def added(sums: Sequence[Value], k: Index, counted: Value | None = None) -> list[Value]:
        def load(reader: Reader, first: Index) -> Value:
            (step,) = reader.operand.k.address.strides
            words = reader.load(first + k * step, lanes, step)
            return words if counted is None else select(counted, words, 0)

        weights, old = [load(right, column) for column in columns], iter(sums)
        inputs = (load(left, row) for row in rows)
        return [multiply_add(a, b, next(old)) for a in inputs for b in weights]

    rest, empty = size % lanes, kernel.constant(0, left.dtype, lanes)
    whole = (least(stop, size - rest) - start) // lanes
    with kernel.loop(0, whole, carry=[empty] * (len(rows) * len(columns))) as (number, sums):
        for stream in streams:
            stream.prefetch(number)
        sums.update(added(sums, start + number * lanes))
    if rest:
        # The last vector overlaps the one before, and counts only in K's last block.
        (fresh,) = kernel.unify(stop - start - whole * lanes)
        back = kernel.constant(range(lanes, 0, -1), INT32, lanes)
        sums.update(added(sums, size - lanes, back <= fresh.cast(INT32)))
    totals, count = lane_sums(sums), len(columns)
    places = (divmod(row * count, lanes) for row in range(len(rows)))
    return [_part(totals[vector:], at, count) for vector, at in places]


def lane_sums(vectors: Sequence[Value]) -> list[Value]:
    """Sums each vector. Lane i of the results, laid end to end, is the sum of vector i.

    Each round merges pairs of vectors by adding neighbours: first lanes within each 128 bits, and
    then whole groups of those. Either kind of shuffle is one instruction.
    """
    lanes, group = vectors[0].lanes or 1, _GROUP_BYTES // vectors[0].dtype.itemsize
    for unit, span in (1, group), (group, lanes):
        evens = [
            side + first + at
            for first in range(0, lanes, span)
            for side in (0, lanes)
            for at in range(span)
            if not at & unit
        ]
        odds = [lane + unit for lane in evens]
        for _ in range((span // unit).bit_length() - 1):
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [a.shuffle(b, evens) + a.shuffle(b, odds) for a, b in pairs]
    return list(vectors)


def _part(vectors: Sequence[Value], at: int, count: int) -> Value:
    return vectors[0].shuffle(vectors[:2][-1], range(at, at + count))
