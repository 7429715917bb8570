"""Float arguments, whose values are known only when the brick runs, acting as Python's floats do.

Among themselves they compute in float64. Against a tensor they take that tensor's dtype.
"""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from firebrick.export.ops.autocast import FLOATS_16_BIT
from firebrick.export.source_location import is_model_code
from firebrick.export.torch_compat import aten, tree_leaves, tree_map
from firebrick.export.trace.foreach import UNROLLED

_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_KINDS = {dtype: kind for kind, dtype in _DTYPES.items()}
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_LOGICAL = (operator.and_, operator.or_, operator.xor)
FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, torch.scalar_tensor, Tensor.new_tensor}
_FILLS = {torch.full, torch.full_like, Tensor.new_full}


def _operator(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Number", other: Any) -> Any:
        if not isinstance(other, int | float | complex | np.number):
            return NotImplemented
        return _computed(function, *((other, self) if reflected else (self, other)))

    return method


def _operators(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(function), _operator(function, reflected=True)


class Number:
    """Stands for a Python number while a call is traced. `tensor` has rank 0."""

    __slots__ = ("tensor",)
    __array_priority__ = 1000  # numpy's scalars then leave arithmetic to this class

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For isinstance. A real subclass of float would hand its value to any C function."""
        return _KINDS[self.tensor.dtype]

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)

    def __neg__(self) -> "Number":
        return self * -1

    def __pos__(self) -> "Number":
        return self * 1

    def __abs__(self) -> "Number":
        return Number((+self).tensor.abs())

    # Each of these needs the value, and so is refused where it is asked of the tensor.

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __hash__(self) -> int:
        return hash(float(self))

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return np.asarray(float(self))

    def __format__(self, specification: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return "<a float argument>"

    def __copy__(self) -> "Number":
        return self

    def __deepcopy__(self, memo: Any) -> "Number":
        return self

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return call_with_numbers(function, args, kwargs or {})


def _computed(function: Callable[..., Any], left: Any, right: Any) -> Number:
    a, b = _wide(left), _wide(right)
    least = torch.float64 if function is operator.truediv else torch.int64
    least = torch.bool if function in _LOGICAL else least
    dtype = reduce(torch.promote_types, (a.dtype, b.dtype, least))
    result = function(a.to(dtype), b.to(dtype))
    check = aten._assert_async.msg
    if function in _DIVISIONS and (type(right) is Number or right == 0):
        check(b != 0, "A float is divided by zero")
    if function is operator.pow and dtype.is_floating_point:
        is_real = result.isfinite() | ~(a.isfinite() & b.isfinite())
        check(is_real, "A power of floats is out of range, or is not a real number")
    return Number(result)


def _wide(number: Any) -> Tensor:
    if type(number) is Number:
        return number.tensor
    value = number.item() if isinstance(number, np.number) else number
    return torch.full((), value, dtype=next(d for k, d in _DTYPES.items() if isinstance(value, k)))


def holds_number(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(holds_number, value))
    return type(value) is Number


def call_with_numbers(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function of torch's with a tensor in place of each Number."""
    if function in FROM_DATA or function in _FILLS:
        return _constructed(function, args, kwargs)
    if function in UNROLLED:  # each tensor of a list gives the number its own dtype
        return UNROLLED[function](*args, **kwargs)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]

    def weak(leaf: Any) -> Any:
        return _beside(leaf, tensors) if type(leaf) is Number else leaf

    return function(*tree_map(weak, tuple(args)), **tree_map(weak, kwargs))


def _beside(number: Number, tensors: list[Tensor]) -> Tensor:
    """A copy of the number in the dtype that torch would give it beside these tensors."""
    sample = number.__class__(1)
    ranked = [x for x in tensors if x.ndim and (x.is_floating_point() or x.is_complex())]
    dtypes = [torch.result_type(x, sample) for x in ranked or tensors]
    dtype = reduce(torch.promote_types, dtypes or [torch.result_type(sample, sample)])
    dtype = dtype if isinstance(sample, complex) else dtype.to_real()
    # torch multiplies 16-bit tensors by a number that it keeps in float32.
    return number.tensor.to(
        torch.float32 if ranked and dtype in FLOATS_16_BIT else dtype, copy=True
    )


def _constructed(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """torch reads these arguments' values, so it gets samples, and gives the shape and dtype."""

    def sample(leaf: Any) -> Any:
        return leaf.__class__(1) if type(leaf) is Number else leaf

    like = function(*tree_map(sample, tuple(args)), **tree_map(sample, kwargs))
    data = next(each for each in (*args, *kwargs.values()) if holds_number(each))
    parts = [x if isinstance(x, Tensor) else _wide(x) for x in tree_leaves(data)]
    values = torch.stack([part.detach().reshape(()).to(like.dtype) for part in parts])
    values = values[0].expand(like.shape) if function in _FILLS else values.view(like.shape)
    return values.clone().requires_grad_(like.requires_grad)


class _Converting(TorchFunctionMode):
    """torch.tensor and its kin do not ask their data for a __torch_function__."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if holds_number([args, *kwargs.values()]):
            return call_with_numbers(function, args, kwargs)
        return function(*args, **kwargs)


@contextmanager
def numbers_as_floats() -> Iterator[None]:
    """Inside, torch takes a Number wherever it takes a tensor, and `type(number)` is float.

    `float` takes a free size too, and `int` a float that is computed from one.
    """
    with calling_instead(SHADOWS), _Converting():
        yield


@contextmanager
def calling_instead(shadows: dict[str, Callable[..., Any]]) -> Iterator[None]:
    """Inside, the user's code calls these in place of `type`, `float` and `int`."""
    previous = sys.gettrace()

    def on_call(frame: FrameType, event: Any, argument: Any) -> Any:
        if not _calls_of_types(frame.f_code) or not frame.f_globals.keys().isdisjoint(shadows):
            return previous and previous(frame, event, argument)
        frame.f_trace_opcodes = True
        return shadow_type

    def shadow_type(frame: FrameType, event: str, argument: Any) -> Any:
        """No object can change what these return, so the name is rebound for one instruction."""
        for name, shadow in shadows.items():
            if frame.f_globals.get(name) is shadow:
                del frame.f_globals[name]
        if event == "opcode" and (called := _calls_of_types(frame.f_code).get(frame.f_lasti)):
            frame.f_globals[called] = shadows[called]
        return shadow_type

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


def _type(*args: Any, **kwargs: Any) -> Any:
    if isinstance(args[0], torch.SymInt | torch.SymFloat):
        return args[0].node.pytype
    return args[0].__class__ if type(args[0]) is Number else type(*args, **kwargs)


def _float(*args: Any) -> Any:
    is_free = args and isinstance(args[0], torch.SymInt | torch.SymFloat)
    return torch.sym_float(*args) if is_free else float(*args)


def _int(*args: Any, **kwargs: Any) -> Any:
    is_free = args and isinstance(args[0], torch.SymFloat)
    return torch.sym_int(*args) if is_free else int(*args, **kwargs)


SHADOWS = {"type": _type, "float": _float, "int": _int}


@cache
def _calls_of_types(code: CodeType) -> dict[int, str]:
    """The offsets at which a model's code loads one of those names in order to call it."""
    if SHADOWS.keys().isdisjoint(code.co_names) or not is_model_code(code.co_filename):
        return {}
    loads = (each for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return {x.offset: x.argval for x in loads if x.argval in SHADOWS and (x.arg or 0) & 1}
