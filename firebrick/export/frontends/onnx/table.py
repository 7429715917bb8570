"""The table of ONNX ops, and the annotations by which an op says how it reads an input.

An op is a torch function. Inputs come by position and attributes by keyword, with the defaults of
the model's opset, so one parameter serves where ONNX has turned an attribute into an input. An op
that takes `outputs` is told how many the node has. NotImplementedError refuses a node.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, TypeVar, get_args

import onnx
import torch
from torch import Tensor

from firebrick.export.dtypes import numpy_dtype
from firebrick.export.frontends.onnx.values import Value

Function = TypeVar("Function", bound=Callable[..., Any])


class Reading(Enum):
    TENSOR = auto()
    LIST = auto()  # a list of its values, which must be known at build time
    NUMBER = auto()  # its one element, which must be known at build time
    NUMBER_IF_FIXED = auto()
    TYPE = auto()  # only its shape and dtype
    VALUE = auto()  # the interpreter's `Value`, for ops that run subgraphs


Ints = Annotated[list[int], Reading.LIST]
Floats = Annotated[list[float], Reading.LIST]
Int = Annotated[int, Reading.NUMBER]
Number = Annotated[float, Reading.NUMBER]
Operand = Annotated[Tensor | float, Reading.NUMBER_IF_FIXED]
Like = Annotated[Tensor, Reading.TYPE]
Input = Annotated[Value, Reading.VALUE]


@dataclass(frozen=True)
class Op:
    function: Callable[..., Any]
    readings: list[Reading]  # the last one also stands for any further inputs
    keywords: frozenset[str]
    harmless: int  # a value that is valid for all its integer inputs

    def reading(self, position: int) -> Reading:
        return self.readings[min(position, len(self.readings) - 1)]


OPS: dict[str, dict[int, Op]] = defaultdict(dict)


def op(
    *names: str, since: int = 1, forwarding: Sequence[str] = (), harmless: int = 0
) -> Callable[[Function], Function]:
    """Registers a function as the ops `names`, from opset `since` until a later registration.

    `forwarding` names the attributes that it takes through `**`. An op that raises on an integer 0
    gives another number as `harmless`.
    """

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters.values()
        readings = [_reading(p.annotation) for p in parameters if p.kind < p.KEYWORD_ONLY]
        keywords = frozenset([*(p.name for p in parameters), *forwarding])
        for name in names:
            OPS[name][since] = Op(function, readings, keywords, harmless)
        return function

    return register


def op_for(name: str, opset: int) -> Op | None:
    versions = [since for since in OPS.get(name, ()) if since <= opset]
    return OPS[name][max(versions)] if versions else None


def dtype_of(code: int) -> torch.dtype:
    """The torch dtype for one of ONNX's, if a brick can hold it."""
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name if code else "undefined"
    dtype = getattr(torch, name, None)
    if (
        not isinstance(dtype, torch.dtype)
        or dtype.is_complex
        or "8_e" in name
        or "float16" in name
        or not _held(dtype)
    ):
        name = onnx.TensorProto.DataType.Name(code).lower()
        raise NotImplementedError(f"the dtype {name} is not supported")
    return dtype


def choose(attribute: str, value: Any, choices: dict[Any, Any]) -> Any:
    if value not in choices:
        raise NotImplementedError(f"{attribute}={value!r} is not supported")
    return choices[value]


def _held(dtype: torch.dtype) -> bool:
    try:
        numpy_dtype(dtype)
    except NotImplementedError:
        return False
    return True


def _reading(annotation: Any) -> Reading:
    if isinstance(annotation, Reading):
        return annotation
    inner = (_reading(argument) for argument in get_args(annotation))
    return next((each for each in inner if each is not Reading.TENSOR), Reading.TENSOR)
