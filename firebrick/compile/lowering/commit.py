"""Kernels that write a call's new buffer values into the state, once the call has succeeded.

They read only scratch, so one buffer's commit cannot disturb another's. `in_place` then gives them
the arithmetic that they can safely do themselves.
"""

from firebrick.compile.ir.expressions import Buffer, Expression, Load, loads
from firebrick.compile.ir.kernel import Kernel, Scatter, Statement, Store
from firebrick.compile.lowering.context import LoweringContext
from firebrick.compile.lowering.values import LazyValue


def commit_kernels(context: LoweringContext, old: LazyValue, new: LazyValue) -> list[Statement]:
    """The kernels that write `new` over `old`. Those that they depend on go into `context`."""

    def in_scratch(kernel: Kernel, element: Expression) -> Expression:
        array = LazyValue(kernel.shape, element)
        is_gather = isinstance(element, Load) or element is store.target.indirect
        is_ready = is_gather and not any(load.buffer.place for load in loads(element))
        return element if is_ready else context.copy(array).element

    whole = Kernel(old.shape, (Store(old.load, new.element),))
    kernels: list[Statement] = []
    for kernel in _patches(context, old, new) or ([whole] if old.size else []):
        (store,) = kernel.epilogue
        indirect = store.target.indirect and in_scratch(kernel, store.target.indirect)
        target = Load(old.load.buffer, store.target.address, indirect)
        kernels.append(
            Kernel(kernel.shape, (Store(target, in_scratch(kernel, store.value)),), kernel.main_op)
        )
    return kernels


def _patches(context: LoweringContext, old: LazyValue, new: LazyValue) -> list[Kernel]:
    """If `new` is a copy of `old` with parts overwritten, the writes of those parts."""

    def is_whole(load: Expression, buffer: Buffer) -> bool:
        return (
            isinstance(load, Load)
            and (load.buffer, load.indirect) == (buffer, None)
            and load.address.normalised(old.shape) == old.load.address
        )

    if not new.is_stored or not is_whole(new.load, copy := new.load.buffer):
        return []
    writers = [statement for statement in context.statements if copy in statement.writes]
    plain = [k for k in writers if isinstance(k, Kernel) and isinstance(k.main_op, Scatter | None)]
    if len(plain) < max(len(writers), 2):
        return []
    first, *patches = plain
    starts_as_copy = (
        (first.shape, first.main_op) == (old.shape, None)
        and is_whole(first.epilogue[0].target, copy)
        and is_whole(first.epilogue[0].value, old.load.buffer)
    )
    return patches if starts_as_copy else []
