"""bfloat16 and float16, which are ways to store a value. All arithmetic on them is in float32."""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from firebrick.export.ops.primitives import primitive
from firebrick.export.torch_compat import aten, tree_leaves, tree_map_only

prims = torch.ops.prims

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}
FLOATS_16_BIT = tuple(PRECISIONS.values())
_CASTS = {aten._to_copy.default, aten.copy.default, prims.convert_element_type.default}
# How many of its first arguments an op compares, with each other or with infinity.
_COMPARED: dict[Any, int] = dict.fromkeys(
    (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.searchsorted, aten.bucketize), 2
) | dict.fromkeys((aten.isinf, aten.isposinf, aten.isneginf, aten.nan_to_num), 1)
_BATCH_NORMS = {
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit.no_stats,
}
_OF_BITS = {aten.view.dtype, aten.nextafter.default, prims.nextafter.default}


@primitive("(Tensor x, ScalarType dtype) -> Tensor")
def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).to(x.dtype)


@primitive("(Tensor x, ScalarType dtype) -> Tensor")
def may_round(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Eager would round here. A brick does if it stores x, or multiplies it as a matrix."""
    return x.to(dtype).to(x.dtype)


def is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in FLOATS_16_BIT


def is_statistic(node: fx.Node) -> bool:
    """Whether it is the mean or the scale that a BatchNorm saves for its backward pass.

    Eager keeps them in float32, although a fake tensor gives them the input's type.
    """
    source: Any = node.args[0] if node.target is operator.getitem else None
    return source is not None and source.target in _BATCH_NORMS and node.args[1] in (1, 2)


def rounding_after(node: fx.Node) -> Any:
    """A cast may be there for the sake of its rounding, so it keeps that."""
    is_cast = node.target in _CASTS
    dtypes = {source.meta["val"].dtype for source in node.all_input_nodes if is_cast}
    return rounded if is_cast and dtypes != {node.meta["val"].dtype} else may_round


def compared_as(node: fx.Node) -> list[torch.dtype]:
    """The 16-bit dtype of each argument that the op compares in one.

    A rounding that is left out would change the answer, as in `x == 0.1`.
    """
    count = _COMPARED.get(getattr(node.target, "overloadpacket", None), 0)
    operands = [getattr(x, "meta", {"val": x})["val"] for x in node.args[:count]]
    if not any(map(is_half, operands)):
        return []
    dtype = torch.result_type(operands[0], operands[-1])
    return [dtype] * count if dtype in FLOATS_16_BIT else []


def needs_bits(node: fx.Node) -> bool:
    """Whether the op means something else for a 16-bit tensor than for its float32 value."""
    nodes = node, *node.all_input_nodes
    return node.target in _OF_BITS and any(is_half(each.meta["val"]) for each in nodes)


def wide_example(example: Any) -> Any:
    if isinstance(example, tuple | list):
        return list(map(wide_example, example)) if any(map(is_half, example)) else example
    if not is_half(example):
        return example
    return torch.empty_strided(example.shape, example.stride(), dtype=torch.float32, device="meta")


def wide_arguments(node: fx.Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The arguments with which the op does in float32 what it did in 16 bits."""
    if node.target in (rounded, may_round):  # of a graph that has been decomposed before
        return args, kwargs
    if node.target is aten.nan_to_num.default and is_half(example := node.meta["val"]):
        given = dict(zip(("nan", "posinf", "neginf"), args[1:], strict=False)) | kwargs
        most = torch.finfo(example.dtype).max
        chosen = {key: value for key, value in given.items() if value is not None}
        return args[:1], {"posinf": most, "neginf": -most} | chosen

    def wide(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in FLOATS_16_BIT else value

    return tuple(map(wide, args)), {key: wide(value) for key, value in kwargs.items()}


@contextmanager
def autocasting(precision: str | None) -> Iterator[None]:
    if precision not in PRECISIONS:
        yield
        return
    # With its cache, the gradients of a weight that is used twice are added up in 16 bits.
    with torch.autocast("cpu", PRECISIONS[precision], cache_enabled=False), _Matching():
        yield


class _Matching(TorchFunctionMode):
    """These functions want one dtype, and autocast lets them fail on the mix that it makes."""

    _NAMES = re.compile(
        r"(lerp|index_(add|copy|put)|(masked_)?scatter(_add|_reduce)?)_?|__setitem__"
    )

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if self._NAMES.fullmatch(name) and args and _is_float(args[0]):
            dtypes = {x.dtype for x in tree_leaves((args, kwargs)) if _is_float(x)}
            if len(dtypes) == 2 and torch.float32 in dtypes and torch.float64 not in dtypes:
                dtype = args[0].dtype if name.endswith("_") else torch.float32
                args, kwargs = tree_map_only(_is_float, lambda x: x.to(dtype), (args, kwargs))
        return function(*args, **(kwargs or {}))


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates an override that autocast is to leave alone."""

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_autocast_enabled("cpu"):
            return function(*args, **kwargs)
        args, kwargs = tree_map_only(is_half, Tensor.float, (args, kwargs))
        with torch.autocast("cpu", enabled=False):
            return function(*args, **kwargs)

    return run
