"""Heapsort, which needs no scratch. Ties go by position, so the sort is stable."""

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.iteration import share
from firebrick.compile.codegen.values import Index, Value, least, select
from firebrick.compile.ir.kernel import Kernel, Sort
from firebrick.runtime.sizes import bound

Pair = tuple[Value, Value]


def heapsort(kernel: Builder, memories: MemRefs, spec: Kernel, main_op: Sort) -> None:
    keys, positions, length = memories[main_op.keys], memories[main_op.positions], main_op.length
    levels = bound(length).bit_length()

    def read(at: Index) -> Pair:
        return keys.load(at), positions.load(at)

    def write(at: Index, pair: Pair) -> None:
        keys.store(at, pair[0])
        positions.store(at, pair[1])

    def sift_down(row: Index, start: Index, stop: Index, pair: Pair) -> None:
        with kernel.loop(0, levels, carry=kernel.unify(start)) as (_, hole):
            child = hole[0] * 2 + 1
            left, right = (least(child + side, stop - 1) for side in (0, 1))
            larger = select(comes_before(read(row + left), read(row + right)), right, left)
            rises = (child < stop) & comes_before(pair, read(row + larger))
            for _ in kernel.when(rises):
                write(row + hole[0], read(row + larger))
            hole.update([select(rises, larger, hole[0])])
        write(row + hole[0], pair)

    for number in share(kernel, spec.size, spec.size * length * levels * 64):
        row = number * length
        for iteration in kernel.each(0, length // 2):
            parent = length // 2 - 1 - iteration
            sift_down(row, parent, length, read(row + parent))
        for iteration in kernel.each(0, length - 1):
            last = length - 1 - iteration
            displaced = read(row + last)
            write(row + last, read(row))
            sift_down(row, 0, last, displaced)


def comes_before(a: Pair, b: Pair) -> Value:
    return (a[0] < b[0]) | (a[0].eq(b[0]) & (a[1] < b[1]))
