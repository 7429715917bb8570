"""Merges elementwise kernels into their producers, and drops what nobody reads."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from firebrick.compile.codegen.cpu.transposition import crossing
from firebrick.compile.ir.affine import Affine, inverse, reordered
from firebrick.compile.ir.expressions import (
    Buffer,
    Expression,
    Load,
    NotLinearError,
    loads,
    rewrite,
    walk,
)
from firebrick.compile.ir.kernel import (
    MAX_BUFFERS,
    Kernel,
    Loop,
    Product,
    Reduction,
    Step,
    Store,
    reindex_stores,
)

# Moving a kernel further up would keep its result alive for longer than recomputing saves.
MAX_DISTANCE = 12
MAX_NODES = 300


def fuse(steps: Sequence[Step]) -> list[Step]:
    fused: list[Step] = []
    for step in steps:
        if isinstance(step, Loop):
            fused.append(replace(step, body=tuple(fuse(step.body))))
            continue
        recent = range(len(fused) - 1, max(len(fused) - 1 - MAX_DISTANCE, -1), -1)
        conflicts = [i for i in recent if conflict(fused[i], step)]
        for at in conflicts:
            # A producer can wait for the others, such as those that fold a BatchNorm.
            between = fused[at + 1 : conflicts[0] + 1]
            can_wait = not any(conflict(fused[at], other) for other in between)
            # A sum that waited could tie the loss to its gradient, which keeps their rows apart.
            can_wait &= not between or isinstance(getattr(fused[at], "core", None), Product)
            if can_wait and (merged := _merge(fused[at], step)):
                fused[at : conflicts[0] + 1] = [*between, merged]
                break
        else:
            fused.append(step)
    return fused


def prune(steps: Sequence[Step], needed: set[Buffer]) -> list[Step]:
    """`needed` holds the scratch buffers that are read afterwards; it grows by the steps' own."""

    def wanted(buffer: Buffer) -> bool:
        return buffer.place is not None or buffer in needed

    kept: list[Step] = []
    for step in reversed(steps):
        if not any(map(wanted, step.writes)):
            continue
        if isinstance(step, Loop):
            # A later turn reads what an earlier one wrote.
            count = -1
            while count != (count := len(needed)):
                body = prune(step.body, needed)
            step = replace(step, body=tuple(body))
        else:
            step = replace(step, stores=tuple(s for s in step.stores if wanted(s.target.buffer)))
        needed.update(step.reads)
        kept.append(step)
    return kept[::-1]


def conflict(earlier: Step, later: Step) -> bool:
    return any(
        first.keys() & second.keys()
        for first, second in (
            (earlier.writes, later.reads),
            (earlier.writes, later.writes),
            (earlier.reads, later.writes),
        )
    )


def _merge(producer: Step, consumer: Kernel) -> Kernel | None:
    if (
        not isinstance(producer, Kernel)
        or not isinstance(producer.core, Reduction | Product | None)
        or consumer.core is not None
        or consumer.size != producer.size
        or (crossing(consumer) and not _is_matrix_product(producer))
        or not consumer.writes.keys().isdisjoint(producer.buffers)
        or len({*producer.buffers, *consumer.buffers}) > MAX_BUFFERS
    ):
        return None
    link = _links(producer, consumer)[0].address
    stored = {store.target.buffer: store for store in producer.stores}
    layout = stored[_links(producer, consumer)[0].buffer].target.address
    try:
        consumer = _reindexed(consumer, link, producer, layout)
    except NotLinearError:
        if producer.core is not None:
            return None
        try:
            producer = _reindexed(producer, layout, consumer, link)
        except NotLinearError:
            return None
    return _forward(producer, consumer)


def _is_matrix_product(kernel: Kernel) -> bool:
    """It can turn itself to store in either order, which beats a transposition."""
    return isinstance(kernel.core, Product) and len(kernel.shape) == 3


def _links(producer: Kernel, consumer: Kernel) -> list[Load]:
    values = [store.value for store in consumer.stores]
    return [load for load in loads(*values) if load.buffer in producer.writes]


def _reindexed(kernel: Kernel, own: Affine, other: Kernel, theirs: Affine) -> Kernel:
    """The kernel over the other's shape, such that both walk their addresses in step."""
    own_order, their_order = own.slowest_first(), theirs.slowest_first()
    old, new = reordered(kernel.shape, own_order), reordered(other.shape, their_order)

    def change(address: Affine) -> Affine | None:
        reshaped = address.select_axes(own_order).reshaped(old, new)
        return reshaped and reshaped.select_axes(inverse(their_order))

    return replace(kernel, shape=other.shape, stores=reindex_stores(kernel.stores, change))


def _forward(producer: Kernel, consumer: Kernel) -> Kernel | None:
    """One kernel, if the consumer reads each element at the very index that stores it."""
    stored = {store.target.buffer: store for store in producer.stores}
    normal: Callable[[Load], Affine] = lambda load: load.address.normalised(producer.shape)  # noqa: E731
    for link in _links(producer, consumer):
        if link.indirect is not None or normal(link) != normal(stored[link.buffer].target):
            return None

    def substitute(node: Expression) -> Expression:
        linked = isinstance(node, Load) and stored.get(node.buffer)
        return linked.value if linked else node

    values = rewrite((store.value for store in consumer.stores), substitute)
    if sum(1 for _ in walk(*values)) > MAX_NODES:
        return None
    stores = [Store(s.target, value) for s, value in zip(consumer.stores, values, strict=True)]
    return replace(producer, stores=(*producer.stores, *stores))
