"""Takes out of a program what depends on frozen weights alone, for the runtime to compute once.

That is a matmul's packing of its right operand, and kernels such as Winograd's transform of the
filters. The results go into packed buckets, which stand in for the buckets that they come from.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace

from firebrick.compile.codegen.cpu.packing import repacked
from firebrick.compile.ir.dispatches import Dispatch, has_free_sizes
from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import Kernel, Matmul, Repack, Statement
from firebrick.compile.ir.packed import identity
from firebrick.compile.ir.program import Program, dispatches_of
from firebrick.runtime.manifest import STATE, Bucket

# Fewer weights stay in cache, where packing them in each call does not repay a second schedule.
LEAST_BYTES = 4 << 20
LEAST_SHARE = 0.25  # of the weights that the program's matmuls read
MOST_GROWTH = 4.5  # Winograd's filters grow fourfold, and a broadcast weight would grow more


def may_be_packed(frozen: Iterable[int], buckets: Sequence[Bucket]) -> bool:
    """Whether these buckets are enough for that, which lowering asks before the program exists."""
    return sum(buckets[each]["size"] for each in frozen) >= LEAST_BYTES


def repack_weights(program: Program) -> Program:
    """Returns the program itself if too little of it could be packed."""
    if not program.packed or not program.frozen:
        return program
    plain = dispatches_of(program.main)
    main = _with_repacks(program, plain)
    found = _Invariants(program, main)
    hoisted = [buffer for buffer in found.used if found.is_worth_keeping(buffer)]
    weights = {weight for buffer in hoisted for weight in found.weights(buffer)}
    multiplied = {b for each in plain if _matmul(each.statement) for b in each.reads if b.place}
    if _bytes(weights) < max(LEAST_BYTES, LEAST_SHARE * _bytes(multiplied)):
        return program

    program.packed.start_bucket()
    moved = {buffer: program.packed.computed(buffer, found.slice([buffer])) for buffer in hoisted}
    still_needed = set(found.slice(buffer for buffer in found.used if buffer not in moved))
    kept = [
        each if each in found.constant else each.renamed(moved)
        for each in main
        if each not in found.constant or found.constant[each] in still_needed
    ]
    # With the biases and the like copied too, nothing of these buckets has to stay in memory.
    replaced = set(map(_bucket, weights))
    others = (buffer for each in kept for buffer in each.reads if _bucket(buffer) in replaced)
    copies = {buffer: program.packed.copied(buffer) for buffer in others}
    return replace(program, main=[each.renamed(copies) for each in kept])


def _with_repacks(program: Program, main: Sequence[Dispatch]) -> list[Dispatch]:
    """Gives each matmul on a frozen operand a kernel that packs it, unless that would double it.

    A weight would be in memory twice if it were packed two ways, or also read as it is.
    """
    found, forms = _Invariants(program, main), {}
    panels: dict[Buffer, dict[Hashable, int]] = defaultdict(dict)  # elements, by operand
    as_it_is: set[Buffer] = set()
    for each in (each for each in main if each not in found.constant):
        statement, reads = each.statement, each.reads
        if (
            isinstance(statement, Kernel)
            and (matmul := _matmul(statement))
            and found.is_worth_keeping(right := matmul.right.buffer)
            and (pair := repacked(statement))
        ):
            forms[each] = right, program.structural_keys.dispatches(pair)
            repack, product = forms[each][1]
            panels[right][identity(repack.writes[0], [repack])] = pair[0].elements
            reads = product.reads
        as_it_is.update(weight for buffer in reads for weight in found.weights(buffer))
    suitable = {
        right
        for right, sizes in panels.items()
        if sum(sizes.values()) <= right.size and as_it_is.isdisjoint(found.weights(right))
    }
    chosen = {each: pair for each, (right, pair) in forms.items() if right in suitable}
    return [new for each in main for new in chosen.get(each, [each])]


class _Invariants:
    """The dispatches that give the same results in every call, and the buffers that they write."""

    def __init__(self, program: Program, main: Sequence[Dispatch]) -> None:
        self._frozen, self._order = program.frozen, {each: n for n, each in enumerate(main)}
        self._writers: dict[Buffer, list[Dispatch]] = defaultdict(list)
        varying = {*program.filled, *program.live_out}
        read: set[Buffer] = set()
        for each in main:
            read.update(each.reads)
            for buffer in each.writes:
                self._writers[buffer].append(each)
                varying.update([buffer] * (buffer in read or bool(buffer.place)))
        varying |= {b for b in read if b.place and _bucket(b) not in program.frozen}
        varying -= {program.sizes}
        kernels = {each: kernel for each in main if (kernel := _without_sizes(each.statement))}
        count = -1
        while count != len(varying):
            count = len(varying)
            for each in main:
                if each not in kernels or not varying.isdisjoint(each.buffers):
                    kernels.pop(each, None)
                    varying.update(each.writes)
        alone = program.structural_keys.dispatches(kernels.values())
        self.constant = dict(zip(kernels, alone, strict=True))  # to the form with no table of sizes
        self._buffers = {buffer for each in kernels for buffer in each.writes}
        later = (b for each in main if each not in self.constant for b in each.reads)
        self.used = [buffer for buffer in dict.fromkeys(later) if buffer in self._buffers]

    def slice(self, buffers: Iterable[Buffer]) -> list[Dispatch]:
        """The constant dispatches that these buffers depend on, in order."""
        found: set[Dispatch] = set()
        waiting = list(buffers)
        while waiting:
            new = set(self._writers.get(waiting.pop(), ())) - found
            found |= new
            waiting += (buffer for each in new for buffer in each.reads)
        return [self.constant[each] for each in sorted(found, key=self._order.__getitem__)]

    def weights(self, buffer: Buffer) -> set[Buffer]:
        """The frozen weights that a buffer comes from. None if it changes from call to call."""
        if buffer not in self._buffers:
            return {buffer} if _bucket(buffer) in self._frozen else set()
        return {b for each in self.slice([buffer]) for b in each.reads if b.place}

    def is_worth_keeping(self, buffer: Buffer) -> bool:
        """A weight that is stored in fewer bits, to save memory, is not kept widened."""
        if not (weights := self.weights(buffer)):
            return False
        largest = max(weights, key=lambda weight: weight.size)
        is_small = buffer.size <= MOST_GROWTH * sum(weight.size for weight in weights)
        # A repack's operand has passed this test, and its own padding is never touched.
        is_panels = any(_is_repack(each.statement) for each in self._writers.get(buffer, ()))
        return is_panels or (is_small and buffer.dtype.itemsize <= largest.dtype.itemsize)


def _without_sizes(statement: Statement) -> Kernel | None:
    """The kernel without a call's table of sizes, or None if it might need that."""
    alone = replace(statement, sizes=None) if isinstance(statement, Kernel) else None
    return None if not alone or has_free_sizes(alone) else alone


def _matmul(statement: Statement) -> Matmul | None:
    main_op = statement.main_op if isinstance(statement, Kernel) else None
    return main_op if isinstance(main_op, Matmul) else None


def _is_repack(statement: Statement) -> bool:
    return isinstance(statement, Kernel) and isinstance(statement.main_op, Repack)


def _bucket(buffer: Buffer) -> int | None:
    return buffer.place[1] if buffer.place and buffer.place[0] == STATE else None


def _bytes(buffers: Collection[Buffer]) -> int:
    return sum(buffer.byte_size for buffer in buffers)
