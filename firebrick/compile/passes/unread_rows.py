"""Leaves out the rows that a selection such as `hidden[:, 0]` never reads, and their gradients.

A classifier reads one token of its last block, so most of that block's work is dead. Backward, the
other tokens' gradients are zeros. One sweep carries those zeros forward, and a second goes back
from what is still read.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.costs import operations
from firebrick.compile.ir.expressions import (
    Apply,
    Buffer,
    Constant,
    Expression,
    Load,
    NotLinearError,
    Result,
    loads,
    walk,
)
from firebrick.compile.ir.kernel import Kernel, Matmul, QuantizedMatmul, Reduction, Statement, Store
from firebrick.compile.ir.program import Program, statements_of
from firebrick.compile.passes.row_groups import remainder
from firebrick.runtime.sizes import bound

LEAST_SAVING = 1 << 26  # in operations
_LINEAR = {"add", "sub", "neg", "cast", "bfloat16", "float16"}


class Selection(NamedTuple):
    """Of a buffer that is [groups, length, any width], the row at `position` in each group."""

    groups: int
    length: int
    position: int

    def width(self, buffer: Buffer) -> int:
        return buffer.size // (self.groups * self.length)


def skip_unread_rows(program: Program) -> Program:
    """It has to come before fusion, as it takes a kernel to have one store."""
    old, kept = statements_of(program.main), set(program.live_out)
    new = _without_unread_rows(*_without_zero_rows(old, kept), kept)
    before, after = (sum(bound(operations(each)) for each in body) for body in (old, new))
    return replace(program, main=new) if before - after >= LEAST_SAVING else program


def _without_zero_rows(
    statements: Sequence[Statement], kept: Collection[Buffer]
) -> tuple[list[Statement], dict[Statement, Selection]]:
    """Also returns each kernel that zeroes a buffer, with the rows that the next one overwrites."""
    writers = Counter(buffer for statement in statements for buffer in statement.writes)
    result: list[Statement] = []
    zeroed: dict[Buffer, Statement] = {}
    sparse: dict[Buffer, Selection] = {}  # all of their other rows are zeros
    for statement in statements:
        result.append(statement)
        for buffer in statement.reads.keys() - sparse.keys():
            zeroed.pop(buffer, None)  # its zeros are read before anything overwrites them
        if not (kernel := _plain(statement)):
            continue
        ((target, value),) = ((store.target, store.value) for store in kernel.epilogue)
        buffer = target.buffer
        is_own = not (buffer.place or buffer in kept or buffer in kernel.reads)
        is_whole = is_own and kernel.size == buffer.size
        if is_whole and writers[buffer] == 2 and _is_zero(value, ()):
            zeroed[buffer] = kernel
        elif is_own and buffer in zeroed and (chosen := _selection(target, kernel.shape)):
            sparse[buffer] = chosen
        elif chosen := next((sparse[each] for each in kernel.reads if each in sparse), None):
            if narrow := _summed_over(kernel, chosen, sparse):
                result[-1] = narrow
            elif is_whole and writers[buffer] == 1 and (narrow := _at(kernel, chosen, sparse)):
                zeros = Store(Load(buffer, Affine.dense((buffer.size,))), Constant(0, target.dtype))
                zeroed[buffer], sparse[buffer] = Kernel((buffer.size,), (zeros,)), chosen
                result[-1:] = zeroed[buffer], narrow
    return result, {zeroed[buffer]: chosen for buffer, chosen in sparse.items()}


def _without_unread_rows(
    statements: Sequence[Statement], zeroing: Mapping[Statement, Selection], kept: set[Buffer]
) -> list[Statement]:
    """A buffer of which only a selection is ever used shrinks to that."""
    used: dict[Buffer, set[Selection | None]] = defaultdict(set)
    first_read = {b: n for n, each in reversed(list(enumerate(statements))) for b in each.reads}
    result: list[Statement] = []
    for number, statement in reversed(list(enumerate(statements))):
        if kernel := _plain(statement):
            buffer = (target := kernel.epilogue[0].target).buffer
            is_own = not (buffer.place or buffer in kept) and first_read.get(buffer, -1) > number
            if is_own and len(used[buffer]) == 1 and (chosen := next(iter(used[buffer]))):
                if zeroing.get(kernel) == chosen:
                    continue
                if _selection(target, kernel.shape) != chosen:
                    statement = _at(kernel, chosen) or kernel
        result.append(statement)
        for buffer, selection in _uses(statement):
            used[buffer].add(selection)
    smaller = {
        buffer: (chosen, Buffer(buffer.dtype, buffer.size // chosen.length))
        for buffer, (chosen, *others) in used.items()
        if chosen and not others and buffer not in kept and not buffer.place
    }
    written = {buffer for statement in result for buffer in statement.writes}

    def moved(node: Expression) -> Expression:
        if not (isinstance(node, Load) and node.buffer in smaller and node.buffer in written):
            return node
        chosen, new = smaller[node.buffer]
        width = chosen.width(node.buffer)
        strides = (width if n == width * chosen.length else n for n in node.address.strides)
        return Load(new, Affine(node.address.offset - chosen.position * width, tuple(strides)))

    return [
        kernel.rewritten(moved) if (kernel := _plain(each)) and smaller else each
        for each in reversed(result)
    ]


def _plain(statement: Statement) -> Kernel | None:
    if not isinstance(statement, Kernel) or len(statement.epilogue) != 1:
        return None
    return statement if isinstance(statement.main_op, Matmul | Reduction | None) else None


def _uses(statement: Statement) -> Iterator[tuple[Buffer, Selection | None]]:
    if not (kernel := _plain(statement)):
        yield from ((buffer, None) for buffer in statement.buffers)
        return
    whole = kernel.shape + kernel.extents
    for load in loads(*kernel.expressions):
        yield load.buffer, _selection(load, whole[: len(load.address.strides)])


def _selection(load: Load, shape: Shape) -> Selection | None:
    """The selection that an access covers exactly, if it is one."""
    address, size = load.address.normalised(shape), load.buffer.size
    axes = [axis for axis in address.slowest_first() if address.strides[axis]]
    groups, period, width = 1, size, 1
    if axes and address.strides[axes[0]] * shape[axes[0]] == size:
        groups, period = shape[axes[0]], address.strides[axes.pop(0)]
    for axis in reversed(axes):
        if address.strides[axis] != width:
            return None
        width *= shape[axis]
    if load.indirect or not (groups and width) or period % width or address.offset % width:
        return None
    length = period // width
    return Selection(groups, length, address.offset // width) if bound(length) > 1 else None


def _at(
    kernel: Kernel, chosen: Selection, sparse: Mapping[Buffer, Selection] | None = None
) -> Kernel | None:
    """The kernel on the selected rows of its result. With `sparse`, only if the rest are zeros."""
    rest = remainder(kernel.shape, chosen.groups * chosen.length)
    if rest is None or (isinstance(kernel.main_op, Matmul) and rest[-1:] != kernel.shape[-1:]):
        return None
    if not (split := _split(kernel, (1, chosen.groups, chosen.length, *rest), kernel.extents)):
        return None
    (store,) = split.epilogue
    if not _is_by_rows(store.target, split.shape, 1, chosen):
        return None
    if sparse is not None:
        zeros = _zero_loads(split, 1, chosen, sparse)
        if _sums(split, zeros):
            zeros.update(node for node in walk(store.value) if isinstance(node, Result))
        if not _is_zero(store.value, zeros):
            return None
    narrow = split.reindexed(_selecting(2, chosen, lambda _: True))
    return replace(narrow, shape=(1, chosen.groups, *rest))


def _summed_over(
    kernel: Kernel, chosen: Selection, sparse: Mapping[Buffer, Selection]
) -> Kernel | None:
    """A sum over rows, without those whose terms are zeros."""
    rank, rest = len(kernel.shape), remainder(kernel.extents, chosen.groups * chosen.length)
    if rest is None or isinstance(kernel.main_op, QuantizedMatmul | None):
        return None
    split = _split(kernel, kernel.shape, (chosen.groups, chosen.length, *rest))
    if not split or not _sums(split, _zero_loads(split, rank, chosen, sparse)):
        return None
    narrow = split.reindexed(_selecting(rank + 1, chosen, lambda x: len(x.strides) > rank))
    main_op: Any = narrow.main_op
    return replace(narrow, main_op=replace(main_op, extents=(chosen.groups, *rest)))


def _split(kernel: Kernel, shape: Shape, extents: Shape) -> Kernel | None:
    """The same kernel over an index that is reshaped."""
    rank, main_op = len(kernel.shape), kernel.main_op

    def reshaped(address: Affine) -> Affine | None:
        outer = Affine(0, address.strides[:rank]).reshaped(kernel.shape, shape)
        inner: Affine | None = Affine(0, ())
        if len(address.strides) > rank:
            inner = Affine(0, address.strides[rank:]).reshaped(kernel.extents, extents)
        return outer and inner and Affine(address.offset, outer.strides + inner.strides)

    try:
        split = kernel.reindexed(reshaped)
    except NotLinearError:
        return None
    if isinstance(main_op := split.main_op, Matmul | Reduction):
        main_op = replace(main_op, extents=extents)
    return replace(split, shape=shape, main_op=main_op)


def _selecting(
    axis: int, chosen: Selection, has_axis: Callable[[Affine], bool]
) -> Callable[[Affine], Affine]:
    def selected(address: Affine) -> Affine:
        if not has_axis(address):
            return address
        others = [each for each in range(len(address.strides)) if each != axis]
        return address.sliced(axis, chosen.position).select_axes(others)

    return selected


def _is_by_rows(load: Load, shape: Shape, axis: int, chosen: Selection) -> bool:
    """Whether the access takes whole rows, with their group at `axis` and their position next."""
    if len(load.address.strides) < axis + 2:
        return False
    shape = shape[: len(load.address.strides)]
    row = _selecting(axis + 1, chosen, lambda _: True)(load.address)
    is_apart = load.address.strides[axis + 1] == chosen.width(load.buffer)
    narrow = (*shape[: axis + 1], *shape[axis + 2 :])
    return is_apart and _selection(replace(load, address=row), narrow) == chosen


def _zero_loads(
    kernel: Kernel, axis: int, chosen: Selection, sparse: Mapping[Buffer, Selection]
) -> set[Expression]:
    """The loads that give zeros at every other position."""
    found = (load for load in loads(*kernel.expressions) if sparse.get(load.buffer) == chosen)
    return {x for x in found if _is_by_rows(x, kernel.shape + kernel.extents, axis, chosen)}


def _sums(kernel: Kernel, zeros: Collection[Expression]) -> bool:
    """Whether the kernel adds up terms that are zero where these loads are."""
    if isinstance(main_op := kernel.main_op, Matmul):
        return main_op.left in zeros or main_op.right in zeros
    if isinstance(main_op, Reduction) and main_op.function == "add":
        return _is_zero(main_op.operand, zeros)
    return False


def _is_zero(root: Expression, zeros: Collection[Expression]) -> bool:
    """Zero times anything counts as zero, so a row that is never read cannot spread a NaN."""
    known: dict[Expression, bool] = dict.fromkeys(zeros, True)

    def is_zero(node: Expression) -> bool:
        if node not in known:
            match node:
                case Apply("mul", operands):
                    known[node] = any(map(is_zero, operands))
                case Apply("div", (dividend, _)):
                    known[node] = is_zero(dividend)
                case Apply("where", (_, *operands)):
                    known[node] = all(map(is_zero, operands))
                case Apply(function, operands):
                    known[node] = function in _LINEAR and all(map(is_zero, operands))
                case _:
                    known[node] = isinstance(node, Constant) and node.value == 0
        return known[node]

    return is_zero(root)
