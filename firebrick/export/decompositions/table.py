"""Where an op's decomposition comes from: the user, then Firebrick, then torch."""

from collections.abc import Callable
from typing import Any, TypeVar

from firebrick.export.torch_compat import (
    Missing,
    OpOverload,
    OpOverloadPacket,
    as_op,
    can_decompose,
    decomposition_table,
)
from firebrick.runtime.errors import BuildError

Function = TypeVar("Function", bound=Callable[..., Any])

_USERS: dict[Any, Callable[..., Any]] = {}
_OURS: dict[Any, Callable[..., Any]] = {}


def register_decomposition(*ops: Any) -> Callable[[Function], Function]:
    """Say how to compute ops such as `torch.ops.aten.lgamma` or a custom op, with other ones.

    Use it as a decorator. The function takes the op's arguments, and returns its results, or
    NotImplemented to leave that call to Firebrick's or torch's own decomposition. It replaces only
    the values: autograd still uses the op's own backward. It holds for all later builds in the
    process, and replaces an earlier one for the same op.

    Args:
        *ops: Each is an op with all its overloads (`torch.ops.aten.lgamma`), one overload
            (`torch.ops.aten.lgamma.default`), or a `torch.library.custom_op`.

    Returns:
        A decorator that registers the function and returns it unchanged.

    Raises:
        BuildError: One of `ops` is not an op.
    """
    return registering(_USERS, ops)


def decomposes(*ops: Any) -> Callable[[Function], Function]:
    """Registers one of Firebrick's own. It returns NotImplemented where a lowering will do."""
    return registering(_OURS, ops)


def decompositions_for(op: Any) -> list[Callable[..., Any]]:
    found = registered(_OURS, op)
    if op in decomposition_table:
        found.append(decomposition_table[op])
    if can_decompose(op):
        found.append(op.decompose)
    return found


def is_overridden(op: Any) -> bool:
    return bool(registered(_OURS, op))


def is_users(op: Any) -> bool:
    return op in _USERS or op.overloadpacket in _USERS


def registered(ours: dict[Any, Any], op: Any) -> list[Callable[..., Any]]:
    """The user's entries for an op, and then those in one of Firebrick's tables."""
    keys = (op, op.overloadpacket)
    return [table[key] for table in (_USERS, ours) for key in keys if key in table]


def registering(table: dict[Any, Any], ops: tuple[Any, ...]) -> Callable[[Function], Function]:
    """A decorator that enters a function in `table` for each of the ops that this torch has."""
    keys = [as_op(op) for op in ops if not isinstance(op, Missing)]
    for key in keys:
        if not isinstance(key, OpOverload | OpOverloadPacket):
            raise BuildError(
                f"{key!r} is not an op; name one from torch.ops, like torch.ops.aten.erf."
            )

    def register(function: Function) -> Function:
        table.update(dict.fromkeys(keys, function))
        return function

    return register
