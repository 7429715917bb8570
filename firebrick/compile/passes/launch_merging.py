"""Makes one launch of small elementwise kernels that have one size and do not wait for each other.

Such are the copies of a `stack`, BatchNorm's running statistics, and a token's keys and values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.dispatches import Dispatch, StructuralKeys, concurrent_groups
from firebrick.compile.ir.expressions import Expression, Load, NotLinearError, addresses, walk
from firebrick.compile.ir.kernel import MAX_FUSED_BUFFERS, Kernel, Scatter, reindex_stores
from firebrick.compile.ir.program import Program, dispatches_of
from firebrick.compile.passes.fusion import MAX_NODES
from firebrick.runtime.sizes import bound, is_free

LARGEST_BYTES = 256 << 10  # of a kernel's results; a larger one takes about as long as its launch
# A thread loads all of its operands before it stores, and must have registers for them.
MOST_STORES = 16


def merge_launches(program: Program) -> Program:
    def merged(body: Sequence[Dispatch]) -> list[Dispatch]:
        groups = concurrent_groups(body)
        return [each for group in groups for each in _merged(group, program.structural_keys)]

    main, commit = merged(dispatches_of(program.main)), merged(dispatches_of(program.commit))
    return replace(program, main=main, commit=commit)


def _merged(group: Sequence[Dispatch], keys: StructuralKeys) -> Iterator[Dispatch]:
    """The group's first dispatch stays first, since it is what sets the group apart."""
    found: list[Dispatch | Kernel] = []
    latest: dict[int, tuple[int, Kernel]] = {}  # by size, the last kernel and where it is
    for each in group:
        if not (kernel := _elementwise(each)):
            found.append(each)
            continue
        at, other = latest.get(kernel.size, (0, None))
        if other and (both := _side_by_side(other, kernel)):
            found[at], latest[kernel.size] = both, (at, both)
        else:
            latest[kernel.size] = len(found), kernel
            found.append(each)
    return (keys.dispatches([x])[0] if isinstance(x, Kernel) else x for x in found)


def _elementwise(dispatch: Dispatch) -> Kernel | None:
    """Its kernel on the dispatch's own buffers, if that is small and has no order to keep."""
    kernel = dispatch.statement
    if not isinstance(kernel, Kernel) or not (kernel.main_op is None or _never_collides(kernel)):
        return None
    itemsizes = sum(store.target.buffer.dtype.itemsize for store in kernel.epilogue)
    if bound(kernel.size) * itemsizes > LARGEST_BYTES:
        return None

    def bound_to(node: Expression) -> Expression:
        return replace(node, buffer=dispatch.bound[node.buffer]) if isinstance(node, Load) else node

    return replace(kernel.rewritten(bound_to), main_op=None)


def _never_collides(kernel: Kernel) -> bool:
    """Whether it is a scatter that overwrites a block, of which only the start comes from data."""
    if kernel.main_op != Scatter(None) or len(kernel.epilogue) != 1:
        return False
    target, shape, reach = kernel.epilogue[0].target, kernel.shape, 1
    starts = addresses(target.indirect) if target.indirect else []
    if is_free(*shape, *target.address.strides) or any(
        any(each.normalised(shape).strides) for each in starts
    ):
        return False
    for stride, size in sorted(zip(target.address.strides, shape, strict=True)):
        if size != 1 and stride < reach:
            return False
        reach += stride * (size - 1)
    return True


def _side_by_side(first: Kernel, second: Kernel) -> Kernel | None:
    """Both under the index of either, if one order of threads suits all of their stores."""
    for host, guest in (first, second), (second, first):
        try:
            change = partial(Affine.reshaped, old=guest.shape, new=host.shape)
            stores = reindex_stores(guest.epilogue, change)
        except NotLinearError:
            continue
        both = replace(host, epilogue=host.epilogue + stores)
        steps = (store.target.address.normalised(host.shape).strides for store in both.epilogue)
        fastest = {each.index(1) for each in steps if 1 in each}
        is_short = sum(1 for _ in walk(*both.expressions)) <= MAX_NODES
        fits = len(both.epilogue) <= MOST_STORES and len(both.buffers) <= MAX_FUSED_BUFFERS
        return both if is_short and fits and len(fastest) <= 1 else None
    return None
