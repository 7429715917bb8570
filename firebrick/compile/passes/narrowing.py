"""Two passes that keep a 16-bit tensor in memory once, and in 16 bits."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace

from firebrick.compile.ir.expressions import FLOATS_16_BIT, Buffer, Expression, Load, rewrite
from firebrick.compile.ir.kernel import Kernel, Matmul, Reduction, Statement, Store
from firebrick.compile.ir.program import Program, statements_of
from firebrick.compile.passes.fusion import MAX_DISTANCE
from firebrick.compile.passes.rematerialisation import SMALLEST_BYTES


def merge_conversions(program: Program) -> Program:
    """Autocast converts a tensor anew for each matmul that takes it. One copy will do."""
    uses, new = _Uses(program), {}
    nodes: dict[Hashable, Expression] = {}
    firsts: dict[Hashable, tuple[int, Buffer]] = {}

    def shared(node: Expression) -> Expression:
        # Numbers go by their text, since 0.0 equals -0.0.
        fields = (repr(x) if isinstance(x, float) else x for x in vars(node).values())
        return nodes.setdefault((type(node).__name__, *fields), node)

    for at, kernel, store in uses.only_stores():
        buffer = store.target.buffer
        if kernel.main_op or buffer.dtype not in FLOATS_16_BIT:
            continue
        (value,) = rewrite([store.value], shared)
        form = value, kernel.shape, store.target.address, buffer.dtype, buffer.size
        earlier, first = firsts.setdefault(form, (at, buffer))
        is_settled = all(time < earlier for each in kernel.reads for time in uses.writers[each])
        # A distant copy may be a checkpoint's, which is made so that the first need not be kept.
        if 0 < at - earlier <= MAX_DISTANCE and is_settled and uses.can_rename(buffer):
            new[buffer] = first
    kept = (each for each in uses.statements if new.keys().isdisjoint(each.writes))
    return replace(program, main=[_renamed(each, new) for each in kept])


def narrow_results(program: Program) -> Program:
    """Lowering gives a matmul's result float32, since fusion may hand it on with no rounding."""
    uses, new = _Uses(program), {}
    for _, _, store in uses.only_stores():
        buffer = store.target.buffer
        if buffer not in program.halves or buffer.byte_size < SMALLEST_BYTES:
            continue
        if uses.can_rename(buffer) and not uses.is_multiplied(buffer):
            new[buffer] = Buffer(program.halves[buffer], buffer.size)
    return replace(program, main=[_renamed(each, new) for each in uses.statements])


class _Uses:
    def __init__(self, program: Program) -> None:
        self.statements = statements_of(program.main)
        self._pinned = {*program.filled, *program.live_out}
        self.readers: dict[Buffer, list[Statement]] = defaultdict(list)
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        for at, statement in enumerate(self.statements):
            for buffer in statement.reads:
                self.readers[buffer].append(statement)
            for buffer in statement.writes:
                self.writers[buffer].append(at)

    def only_stores(self) -> Iterator[tuple[int, Kernel, Store]]:
        """The kernels with one store, into a scratch buffer that is written nowhere else."""
        for at, kernel in enumerate(self.statements):
            if isinstance(kernel, Kernel) and len(kernel.epilogue) == 1:
                target = kernel.epilogue[0].target
                is_own = not (target.buffer.place or target.buffer in self._pinned)
                if is_own and not target.indirect and self.writers[target.buffer] == [at]:
                    yield at, kernel, kernel.epilogue[0]

    def can_rename(self, buffer: Buffer) -> bool:
        return all(
            isinstance(each, Kernel) and isinstance(each.main_op, Matmul | Reduction | None)
            for each in self.readers[buffer]
        )

    def is_multiplied(self, buffer: Buffer) -> bool:
        """A matmul's code goes by its operands' types, so those must stay."""
        main_ops = (getattr(each, "main_op", None) for each in self.readers[buffer])
        return any(isinstance(each, Matmul) and buffer in each.reads for each in main_ops)


def _renamed(statement: Statement, new: Mapping[Buffer, Buffer]) -> Statement:
    def change(node: Expression) -> Expression:
        if isinstance(node, Load) and node.buffer in new:
            return replace(node, buffer=new[node.buffer])
        return node

    if not isinstance(statement, Kernel) or new.keys().isdisjoint(statement.buffers):
        return statement
    return statement.rewritten(change)
