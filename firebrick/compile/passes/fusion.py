"""Merges an elementwise kernel into the epilogue of the kernel that produces its input."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from firebrick.compile.codegen.cpu.sliding import Window
from firebrick.compile.codegen.cpu.transposition import crossing
from firebrick.compile.ir.affine import Affine, inverse, reordered
from firebrick.compile.ir.expressions import (
    Expression,
    Load,
    NotLinearError,
    loads,
    rewrite,
    walk,
)
from firebrick.compile.ir.kernel import (
    MAX_FUSED_BUFFERS,
    FromPlanes,
    Kernel,
    Loop,
    Matmul,
    Reduction,
    Statement,
    Store,
    reindex_stores,
)
from firebrick.compile.ir.program import Program, statements_of

# Moving a kernel further up would keep its result alive for longer than recomputing saves.
MAX_DISTANCE = 12
MAX_NODES = 300


def fuse_epilogues(program: Program) -> Program:
    return replace(program, main=fuse(statements_of(program.main)))


def fuse(statements: Sequence[Statement]) -> list[Statement]:
    """Each statement joins the nearest kernel that it depends on, if that is possible."""
    fused: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Loop):
            fused.append(replace(statement, body=tuple(fuse(statement.body))))
            continue
        if not _join(fused, statement, lambda _: True):
            fused.append(statement)
        elif isinstance(last := fused[-1], Kernel) and last.main_op is None:
            # Dropout's product joins the kernel of its mask, and both can then join the matmul.
            fused.pop()
            if not _join(fused, last, _multiplies):
                fused.append(last)
    return fused


def _join(fused: list[Statement], kernel: Kernel, accepts: Callable[[Statement], bool]) -> bool:
    """Merges the kernel into an earlier one that `accepts` it. Returns whether there was one."""
    recent = range(len(fused) - 1, max(len(fused) - 1 - MAX_DISTANCE, -1), -1)
    conflicts = [i for i in recent if conflict(fused[i], kernel)]
    for at in conflicts:
        # A producer can move down past the consumer's other producers, such as the kernels that
        # fold a BatchNorm's statistics.
        between = fused[at + 1 : conflicts[0] + 1]
        can_wait = not any(conflict(fused[at], other) for other in between)
        # Only a matmul or a convolution moves. Another reduction that moved could merge the loss
        # with its gradient, and their rows could then not be fused.
        can_wait &= not between or _multiplies(fused[at])
        if can_wait and accepts(fused[at]) and (merged := _merge(fused[at], kernel)):
            fused[at : conflicts[0] + 1] = [*between, merged]
            return True
    return False


def _multiplies(statement: Statement) -> bool:
    return isinstance(statement, Kernel) and (
        isinstance(statement.main_op, Matmul | FromPlanes) or bool(Window.of(statement))
    )


def conflict(earlier: Statement, later: Statement) -> bool:
    """Whether the two must keep their order."""
    return any(
        first.keys() & second.keys()
        for first, second in (
            (earlier.writes, later.reads),
            (earlier.writes, later.writes),
            (earlier.reads, later.writes),
        )
    )


def _merge(producer: Statement, consumer: Kernel) -> Kernel | None:
    if (
        not isinstance(producer, Kernel)
        or not isinstance(producer.main_op, Reduction | Matmul | FromPlanes | None)
        or consumer.main_op is not None
        or consumer.size != producer.size
        or (crossing(consumer) and not _is_plain_matmul(producer))
        or not consumer.writes.keys().isdisjoint(producer.buffers)
        or len({*producer.buffers, *consumer.buffers}) > MAX_FUSED_BUFFERS
    ):
        return None
    link = _links(producer, consumer)[0].address
    stored = {store.target.buffer: store for store in producer.epilogue}
    layout = stored[_links(producer, consumer)[0].buffer].target.address
    try:
        consumer = _reindexed(consumer, link, producer, layout)
    except NotLinearError:
        if producer.main_op is not None:
            return None
        try:
            producer = _reindexed(producer, layout, consumer, link)
        except NotLinearError:
            return None
    return _forward(producer, consumer)


def _is_plain_matmul(kernel: Kernel) -> bool:
    """Such a matmul can swap its operands to store in either order, which beats transposing."""
    return isinstance(kernel.main_op, Matmul) and len(kernel.shape) == 3


def _links(producer: Kernel, consumer: Kernel) -> list[Load]:
    values = [store.value for store in consumer.epilogue]
    return [load for load in loads(*values) if load.buffer in producer.writes]


def _reindexed(kernel: Kernel, own: Affine, other: Kernel, theirs: Affine) -> Kernel:
    """`kernel` over the shape of `other`, so that the addresses `own` and `theirs` coincide."""
    own_order, their_order = own.slowest_first(), theirs.slowest_first()
    old, new = reordered(kernel.shape, own_order), reordered(other.shape, their_order)

    def change(address: Affine) -> Affine | None:
        reshaped = address.select_axes(own_order).reshaped(old, new)
        return reshaped and reshaped.select_axes(inverse(their_order))

    return replace(kernel, shape=other.shape, epilogue=reindex_stores(kernel.epilogue, change))


def _forward(producer: Kernel, consumer: Kernel) -> Kernel | None:
    """One kernel, if the consumer reads each element at the very index that stores it."""
    stored = {store.target.buffer: store for store in producer.epilogue}
    normal: Callable[[Load], Affine] = lambda load: load.address.normalised(producer.shape)  # noqa: E731
    for link in _links(producer, consumer):
        if link.indirect is not None or normal(link) != normal(stored[link.buffer].target):
            return None

    def substitute(node: Expression) -> Expression:
        linked = isinstance(node, Load) and stored.get(node.buffer)
        return linked.value if linked else node

    values = rewrite((store.value for store in consumer.epilogue), substitute)
    if sum(1 for _ in walk(*values)) > MAX_NODES:
        return None
    stores = [Store(s.target, value) for s, value in zip(consumer.epilogue, values, strict=True)]
    return replace(producer, epilogue=(*producer.epilogue, *stores))
