"""Free sizes as numbers. A float that Python computes from them becomes a float64 of rank 0."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from firebrick.export.symbolic import is_symbolic, size_of, symint
from firebrick.export.symbolic.formulas import Formula, function_named
from firebrick.export.symbolic.nodes import SYMBOLIC
from firebrick.export.symbolic.python_functions import taking_free_sizes
from firebrick.export.symbolic.questions import Inquiry
from firebrick.export.torch_compat import aten, tree_leaves, tree_map_only
from firebrick.export.trace.floats import FROM_DATA, Number, call_with_numbers, numbers_as_floats

_FILLS = {aten.full: 1, aten.full_like: 1, aten.new_full: 2, aten.scalar_tensor: 0, aten.fill: 1}
_SUMS = {torch.add, torch.sub, Tensor.add, Tensor.sub, Tensor.add_, Tensor.sub_}
_TAKING_TENSORS = {torch.pow, Tensor.pow, Tensor.pow_, torch.lerp, Tensor.lerp, Tensor.lerp_}
_TAKING_TENSORS |= {Tensor.__pow__, Tensor.__rpow__, Tensor.__ipow__}


def tensor_of(value: Any) -> Tensor:
    """A size, a formula or a plain number, as an int64, a float64 or a bool of rank 0."""
    if not isinstance(value, Formula):
        dtype = {bool: torch.bool, float: torch.float64}.get(type(value), torch.int64)
        return torch.full((), symint(value), dtype=dtype)
    operands = list(map(tensor_of, value.operands))
    if value.function not in ("and_", "or_", "logical_not"):
        operands = [operand.double() for operand in operands]
    if value.function == "float":
        return operands[0]
    if value.function == "float32":
        return operands[0].float().double()
    return function_named({"rint": "round"}.get(value.function, value.function), torch)(*operands)


def as_number(value: Any) -> Number:
    """A SymInt, SymFloat or SymBool as a number whose value is a tensor."""
    return Number(tensor_of(size_of(value)))


def holds_formula(args: Any) -> bool:
    """Whether a SymFloat or a SymBool is among an op's arguments."""
    return any(type(each) in (torch.SymFloat, torch.SymBool) for each in args)


def without_formulas(op: Any, *args: Any, **kwargs: Any) -> Any:
    """A decomposition of any op that can take a tensor where it was given a SymFloat or SymBool."""
    if (place := _FILLS.get(op.overloadpacket)) is not None:
        like = op(*args[:place], args[place].node.pytype(1), *args[place + 1 :], **kwargs)
        return tensor_of(size_of(args[place])).to(like.dtype).expand(like.shape).clone()
    args, kwargs = tree_map_only((torch.SymFloat, torch.SymBool), as_number, (args, kwargs))
    return call_with_numbers(op.overloadpacket, args, kwargs)


class _Converting(TorchFunctionMode):
    """torch.tensor and its kin would ask a size for its value, and so would some gradients."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if isinstance(kwargs.get("alpha"), SYMBOLIC) and function in _SUMS and len(args) == 2:
            others = {name: value for name, value in kwargs.items() if name != "alpha"}
            return function(args[0], args[1] * kwargs["alpha"], **others)
        if function in FROM_DATA or function in _TAKING_TENSORS:
            args = tuple(list(each) if type(each) is torch.Size else each for each in args)
            if any(isinstance(x, SYMBOLIC) and is_symbolic(x) for x in tree_leaves((args, kwargs))):
                return call_with_numbers(
                    function, *tree_map_only(SYMBOLIC, as_number, (args, kwargs))
                )
        return function(*args, **kwargs)


@contextmanager
def sizes_as_numbers(inquiry: Inquiry, code: Iterable[Any]) -> Iterator[None]:
    """Inside a trace, lets sizes be a tensor's data, and turns checks on them into ops.

    `code` has the functions and the modules that will run.
    """
    if not inquiry.dims:
        yield
        return
    inquiry.check = lambda condition, problem: aten._assert_async.msg(tensor_of(condition), problem)
    names = {getattr(each, "__module__", "") for each in code} & sys.modules.keys()
    with (
        _Converting(),
        taking_free_sizes(vars(sys.modules[name]) for name in names),
        numbers_as_floats() if inquiry.converts else nullcontext(),
    ):
        yield
