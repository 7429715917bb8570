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

    The decorated function takes the op's arguments, and may return NotImplemented to pass. It
    replaces only the values: autograd still uses the op's own backward.
    """
    return _registering(_USERS, ops)


def decomposes(*ops: Any) -> Callable[[Function], Function]:
    """Firebrick's own entries. One for an op that has a lowering passes where that will do."""
    return _registering(_OURS, ops)


def decompositions_for(op: Any) -> list[Callable[..., Any]]:
    found = _registered(op)
    if op in decomposition_table:
        found.append(decomposition_table[op])
    if can_decompose(op):
        found.append(op.decompose)
    return found


def is_overridden(op: Any) -> bool:
    return bool(_registered(op))


def is_users(op: Any) -> bool:
    return op in _USERS or op.overloadpacket in _USERS


def _registered(op: Any) -> list[Callable[..., Any]]:
    keys = (op, op.overloadpacket)
    return [table[key] for table in (_USERS, _OURS) for key in keys if key in table]


def _registering(table: dict[Any, Any], ops: tuple[Any, ...]) -> Callable[[Function], Function]:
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
