"""Attention that stores no scores. A thread takes one query, or in the backward pass one key."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from firebrick.compile.codegen.elementary import exp_nonpositive
from firebrick.compile.codegen.evaluation import MemRefs, Point, offset
from firebrick.compile.codegen.gpu.workgroup import THREADS, Workgroup
from firebrick.compile.codegen.iteration import unravel
from firebrick.compile.codegen.keys import KeyRange, capped, finite, larger
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value, fma, greatest, least, select
from firebrick.compile.ir.expressions import Expression, Load
from firebrick.compile.ir.kernel import (
    Attention,
    AttentionGradients,
    AttentionOutput,
    AttentionParts,
    Columns,
    Kernel,
    Past,
)


@dataclass(frozen=True)
class _Own(MemRef):
    """A thread's row, which has room for the bound of its `width`."""

    width: int = 0


class _Head:
    def __init__(
        self, kernel: Workgroup, memories: MemRefs, main_op: Attention, batch: Sequence[Index]
    ) -> None:
        self._kernel, self._memories, self.attention, self._batch = kernel, memories, main_op, batch
        self.keys = KeyRange(kernel, memories, main_op, batch)
        self.zero = kernel.constant(0, main_op.query.dtype)

    def row(self, load: Load, number: Index) -> MemRef:
        memory = self._memories[load.buffer]
        return replace(memory, start=memory.start + offset(load.address, [*self._batch, number, 0]))

    def own(self, width: int, source: MemRef | None = None) -> _Own:
        """A thread-local copy of the row `source`, or zeros without one."""
        memory = self._kernel.stack(self.zero.dtype, width)
        for column in self._kernel.each(0, width):
            memory.store(column, source.load(column) if source else self.zero)
        return _Own(**vars(memory), width=width)

    def write(self, load: Load, number: Index, own: _Own, factor: Value | float = 1.0) -> None:
        for column in self._kernel.each(0, own.width):
            self.row(load, number).store(column, own.load(column) * factor)

    def add(self, own: _Own, row: MemRef, factor: Value, correction: Value | None = None) -> None:
        for column in self._kernel.each(0, own.width):
            old = own.load(column) if correction is None else own.load(column) * correction
            own.store(column, fma(row.load(column), factor, old))

    def dot(self, a: MemRef, b: MemRef, width: int) -> Value:
        with self._kernel.loop(0, width, carry=[self.zero]) as (column, total):
            total.update([fma(a.load(column), b.load(column), total[0])])
        return total[0]

    def at(self, expression: Expression, query: Index, key: Index = 0) -> Value:
        index = [*self._batch, query, key]
        return Point(self._kernel, self._memories, index, -1, None).value(expression)

    def visible(self, query: Index) -> Index:
        """How many keys the query can see."""
        keys = self.keys
        return least(keys.before + query + 1, keys.end) if self.attention.causal else keys.end

    def score(self, query: Index, key: Index, query_row: MemRef, key_row: MemRef) -> Value:
        main_op = self.attention
        score = capped(self.dot(query_row, key_row, main_op.width) * main_op.scale, main_op.softcap)
        return score if main_op.bias is None else score + self.at(main_op.bias, query, key)

    def dropped(self, value: Value, query: Index, key: Index) -> Value:
        factor = self.attention.dropout
        return value if factor is None else value * self.at(factor, query, key)


def _sources(
    head: _Head, start: Index, stop: Index
) -> Iterator[tuple[Attention | Past, Index, Index, Index]]:
    """What holds these keys: each source, the range that it has, and the key in its first row."""
    before, attention = head.keys.before, head.attention
    if attention.past:
        yield attention.past, start, least(stop, before), 0
    yield attention, greatest(start, before), stop, before


def output(kernel: Workgroup, memories: MemRefs, spec: Kernel, main_op: AttentionOutput) -> None:
    attention = main_op.attention
    for item in kernel.spread(spec.size * attention.queries):
        *batch, query = unravel(item, (*spec.shape, attention.queries))
        head = _Head(kernel, memories, attention, batch)
        own = head.own(attention.width, head.row(attention.query, query))
        sums, state = head.own(attention.value_width), kernel.unify(-math.inf, head.zero)
        seen = head.keys.first_seen(query), head.visible(query)
        for source, first, last, zero in _sources(head, *seen):
            with kernel.loop(first, last, carry=state) as (key, state):
                old, total = state
                score = head.score(query, key, own, head.row(source.key, key - zero))
                row_max = larger(score, old)
                correction, weight = (exp_nonpositive(x - finite(row_max)) for x in (old, score))
                value = head.row(source.value, key - zero)
                head.add(sums, value, head.dropped(weight, query, key), correction)
                state.update([row_max, fma(total, correction, weight)])
        row_max, total = state
        # A query that sees no key gives zeros, as in torch.
        reciprocal_sum = select(total.eq(0), 0, 1 / total)
        head.write(main_op.output, query, sums, reciprocal_sum)
        head.row(attention.row_max, query).store(0, finite(row_max))
        head.row(attention.reciprocal_sum, query).store(0, reciprocal_sum)


def parts(kernel: Workgroup, memories: MemRefs, spec: Kernel, main_op: AttentionParts) -> None:
    """A workgroup takes one query. Its threads score a key each, and then sum a column each."""
    attention, dtype = main_op.attention, main_op.attention.query.dtype
    own, scores = kernel.shared(dtype, attention.width), kernel.shared(dtype, THREADS)
    # Each column keeps a row max and a total beside its sum, so that none waits for another.
    state = [kernel.shared(dtype, attention.value_width) for _ in range(3)]

    def columns(count: int) -> Iterator[Index]:
        thread = kernel.thread
        yield from kernel.each(thread, count, THREADS)

    def compute(formulas: Sequence[Columns], index: Sequence[Index], row: MemRef) -> None:
        for each in formulas:
            for at in columns(each.count):
                value = Point(kernel, memories, [*index, at], -1, None).value(each.value)
                row.store(each.start + at, value)

    def add_block(values: MemRef, stride: int, count: Index) -> None:
        for column in columns(attention.value_width):
            old, *sums = (each.load(column) for each in state)
            with kernel.loop(0, count, carry=[old]) as (key, highest):
                highest.update([larger(scores.load(key), highest[0])])
            peak = finite(highest[0])
            with kernel.loop(0, count, carry=[x * exp_nonpositive(old - peak) for x in sums]) as (
                key,
                new,
            ):
                weight = exp_nonpositive(scores.load(key) - peak)
                new.update(
                    [new[0] + weight, fma(values.load(key * stride + column), weight, new[1])]
                )
            for memory, value in zip(state, [*highest, *new], strict=True):
                memory.store(column, value)

    for item in kernel.share(spec.size * attention.queries):
        *batch, query = unravel(item, (*spec.shape, attention.queries))
        head = _Head(kernel, memories, attention, batch)
        compute(main_op.query_formulas, [*batch, query], own)
        # The workgroup of each query stores the same key, and then reads it.
        for _ in kernel.when(
            bool(main_op.key) and kernel.unify(batch[-1])[0].eq(spec.shape[-1] - 1)
        ):
            compute(main_op.key, [*batch, 0], head.row(attention.key, 0))
        for column in columns(attention.value_width):
            for memory, value in zip(state, (-math.inf, 0, 0), strict=True):
                memory.store(column, kernel.constant(value, dtype))
        kernel.barrier()
        for source, start, stop, zero in _sources(head, *head.keys.part(batch[-1], spec.shape[-1])):
            for first in kernel.each(start, stop, THREADS):
                count = least(stop - first, THREADS)
                thread = kernel.thread
                for _ in kernel.when(thread < count):
                    key = head.row(source.key, first + thread - zero)
                    scores.store(thread, head.score(query, first + thread, own, key))
                kernel.barrier()
                add_block(
                    head.row(source.value, first - zero), source.value.address.strides[-2], count
                )
                kernel.barrier()
        for column in columns(attention.value_width):
            row_max, total, summed = (each.load(column) for each in state)
            reciprocal = 1 / select(total.eq(0), 1, total)
            head.row(main_op.output, query).store(column, summed * reciprocal)
            for _ in kernel.when(kernel.unify(column)[0].eq(0)):
                head.row(attention.row_max, query).store(0, row_max)
                head.row(attention.reciprocal_sum, query).store(0, reciprocal)
        kernel.barrier()


def gradients(
    kernel: Workgroup, memories: MemRefs, spec: Kernel, main_op: AttentionGradients
) -> None:
    """One thread for each query and one for each key.

    Every score is computed twice, so that no two threads add to the same row.
    """
    attention, (*heads, parts) = main_op.attention, spec.shape
    width, value_width = attention.width, attention.value_width

    def differentiate(head: _Head, query: Index, key: Index, *rows: MemRef) -> tuple[Value, Value]:
        """Returns the weight and the score's gradient.

        `rows` are the query, the output's gradient, the key and the value.
        """
        score = head.score(query, key, rows[0], rows[2])
        reciprocal_sum = head.at(attention.reciprocal_sum, query)
        weight = exp_nonpositive(score - head.at(attention.row_max, query)) * reciprocal_sum
        weight_gradient = head.dropped(head.dot(rows[1], rows[3], value_width), query, key)
        # Where one key has all the weight, this difference is nothing but rounding.
        excess = weight_gradient - head.at(main_op.delta, query)
        return head.dropped(weight, query, key), select(reciprocal_sum.eq(1), 0, weight) * excess

    def for_query(item: Index) -> None:
        *batch, query = unravel(item, (*heads, attention.queries))
        head = _Head(kernel, memories, attention, [*batch, 0])
        own = head.own(width, head.row(attention.query, query))
        output_gradient, sums = (
            head.own(value_width, head.row(main_op.output, query)),
            head.own(width),
        )
        for key in kernel.each(0, head.visible(query)):
            rows = head.row(attention.key, key), head.row(attention.value, key)
            head.add(sums, rows[0], differentiate(head, query, key, own, output_gradient, *rows)[1])
        head.write(main_op.query, query, sums, attention.scale)

    def for_key(item: Index) -> None:
        *batch, key = unravel(item, (*spec.shape, attention.keys))
        head = _Head(kernel, memories, attention, batch)
        own = head.own(width, head.row(attention.key, key))
        value = head.own(value_width, head.row(attention.value, key))
        key_sums, value_sums = head.own(width), head.own(value_width)
        for query in kernel.each(batch[-1], attention.queries, parts):
            for _ in kernel.when(not attention.causal or key <= query):
                rows = head.row(attention.query, query), head.row(main_op.output, query)
                weight, score_gradient = differentiate(head, query, key, *rows, own, value)
                head.add(key_sums, rows[0], score_gradient)
                head.add(value_sums, rows[1], weight)
        head.write(main_op.key, key, key_sums, attention.scale)
        head.write(main_op.value, key, value_sums)

    queries = math.prod(heads) * attention.queries
    for item in kernel.spread(queries + spec.size * attention.keys):
        for _ in kernel.when(item < queries):
            for_query(item)
        for _ in kernel.when(item >= queries):
            for_key(item - queries)
