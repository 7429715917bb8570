"""The symbolic zeros that forward-mode differentiation takes for a constant's tangent.

torch's own have no memory, and cannot be fake tensors. Plain zeros would not do either, since a
symbolic zero times an infinity is still zero. So a trace has plain ones, and remembers them.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from firebrick.export.torch_compat import aten, in_forward_mode, no_dispatch_modes, schema_of

# For each op, how many leading arguments are factors: a zero among them makes the result zero.
_FACTORS = {aten.mul.Tensor: 2, aten.linalg_cross.default: 2, aten.div.Tensor: 1}


class SymbolicZeros:
    """Remembers which tensors of one trace are symbolic zeros."""

    def __init__(self) -> None:
        self._memories = WeakIdKeyDictionary()

    def instead(self, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The op's result, if that is a symbolic zero. It calls ops, so the recorder must be on."""
        if op is aten._efficientzerotensor.default:
            # torch reads the memory of a Python number's tangent, and passes it on as a number.
            with nullcontext() if args[0] else no_dispatch_modes():
                return self._remembered(aten.zeros.default(*args, **kwargs))
        if schema_of(op).is_mutable and self._is_zero(args[0]):
            self._memories.pop(args[0].untyped_storage(), None)
        if not self._gives_zero(op, args):
            return None
        shape = torch.broadcast_shapes(*(x.shape for x in args if isinstance(x, Tensor)))
        return self._remembered(torch.zeros(shape, dtype=torch.result_type(*args[:2])))

    def concerns(self, op: Any) -> bool:
        return op is aten._efficientzerotensor.default or (in_forward_mode())

    def _gives_zero(self, op: Any, args: Any) -> bool:
        if op in (aten.add.Tensor, aten.sub.Tensor):
            return all(map(self._is_zero, args[:2]))
        factors = args[: _FACTORS.get(op, 0)]
        # Only a derivative's formula puts a number first.
        if factors and isinstance(args[0], int | float | complex) and args[0] == 0:
            return True
        return any(map(self._is_zero, factors))

    def _is_zero(self, x: Any) -> bool:
        return (
            isinstance(x, Tensor)
            and x.layout == torch.strided
            and x.untyped_storage() in self._memories
        )

    def _remembered(self, zeros: Tensor) -> Tensor:
        self._memories[zeros.untyped_storage()] = True
        return zeros
