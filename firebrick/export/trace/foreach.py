"""torch's `_foreach` ops, as one ordinary op for each tensor of their lists.

torch has a family of overloads for each: an operand is a list of tensors, a list of numbers, or one
value for all. Unrolling removes that difference, and leaves gradients to the ordinary ops.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from firebrick.export.torch_compat import foreach_ops, schema_of

# These have no method of the same name that takes the same operands.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "pow": torch.pow,  # its base may be a number
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
    "powsum": lambda x, order=2, dtype=None: x.to(dtype or x.dtype).abs().pow(order).sum(),
    "maximum": lambda x, y: torch.maximum(x, _as_operand(y, x)),
    "minimum": lambda x, y: torch.minimum(x, _as_operand(y, x)),
    "copy": lambda x, *source: x.clone().copy_(*source),
    "zero": torch.zeros_like,
}
# The keyword under which each of these takes the factor of its second operand.
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


def _is_constant(value: Any) -> bool:
    """False for a tensor, and for a float whose value is known only when the brick runs."""
    return issubclass(type(value), int | float | complex)


def _as_operand(value: Any, beside: Tensor) -> Any:
    if not _is_constant(value):
        return value
    return torch.full((), value, dtype=torch.result_type(beside, value))


def _one(name: str, first: Any, *operands: Any, **options: Any) -> Tensor:
    """The op on one tensor. `name` ends in an underscore if the op works in place."""
    stem = name.removesuffix("_")
    if keyword := _FACTORS.get(stem):
        if len(operands) == 3:
            options, operands = {keyword: operands[2]}, operands[:2]
        if not _is_constant(options.get(keyword, 1)):  # torch would ask for its value
            operands = operands[0] * options.pop(keyword), *operands[1:]
    if stem == "lerp" and isinstance(weight := operands[1], Tensor) and not weight.ndim:
        operands = operands[0], weight.to(first.dtype)
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](first, *operands, **options)
    if not hasattr(Tensor, name):  # the clone is what a gradient reads, after the write
        return first.copy_(_FUNCTIONS[stem](first.clone(), *operands, **options))
    return getattr(first, name)(*operands, **options)


def _unrolled(name: str, places: dict[str, int], /, *args: Any, **kwargs: Any) -> Any:
    """`places` has the position of each operand that may be passed by keyword."""
    named = {places[key]: kwargs.pop(key) for key in list(kwargs) if key in places}
    if name in ("norm", "powsum") and len(args) == 1:
        named.setdefault(1, 2)
    operands = [*args, *(named[place] for place in sorted(named))]
    if len(operands) == 4 and isinstance(operands[3], Tensor) and operands[3].ndim:
        operands[3] = operands[3].unbind()  # addcmul and addcdiv take their factors in a vector
    lengths = {len(each) for each in operands if isinstance(each, list | tuple)}
    if len(lengths) != 1 or 0 in lengths:
        raise RuntimeError(
            f"The lists of torch's foreach op {name} must be of one length, and not empty. "
            f"They have {' and '.join(map(str, sorted(lengths)))} elements."
        )
    (count,) = lengths
    lists = (each if isinstance(each, list | tuple) else [each] * count for each in operands)
    results = tuple(_one(name, *row, **kwargs) for row in zip(*lists, strict=True))
    return operands[0] if name.endswith("_") else results


def _as_aten(unrolled: Callable[..., Any], has_result: bool, /, *args: Any, **kwargs: Any) -> Any:
    """An ATen op returns a list, or nothing if it writes, where torch's function gives a tuple."""
    targets = kwargs.pop("out", None)
    results = unrolled(*args, **kwargs)
    if targets is None:
        return list(results) if has_result else None
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)
    return None


def _table() -> dict[Any, Callable[..., Any]]:
    table: dict[Any, Callable[..., Any]] = {}
    for name, (function, packet) in foreach_ops().items():
        overloads = [getattr(packet, overload) for overload in packet.overloads()]
        places = {
            argument.name: place
            for overload in overloads
            for place, argument in enumerate(schema_of(overload).arguments)
            if not argument.kwarg_only
        }
        unrolled = partial(_unrolled, name, places)
        as_aten = partial(_as_aten, unrolled, not name.endswith("_"))
        table |= dict.fromkeys([packet, *overloads], as_aten)
        table |= {function: unrolled} if function else {}
    return table


UNROLLED = _table()
"""What stands for each of torch's foreach functions, and for each of their ATen ops."""
