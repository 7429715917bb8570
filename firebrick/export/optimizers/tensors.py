"""Tensors that hold expressions in place of data, and the modes that run torch's ops on them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from firebrick.export.optimizers import expressions as ex
from firebrick.export.optimizers.branches import ONE_RANK, ONE_SHAPE, RUN, NeedsValue, Untraceable
from firebrick.export.optimizers.numbers import Symbol, expression_of, kind_of
from firebrick.export.optimizers.operations import Value, apply, is_pointwise, signature_of
from firebrick.export.torch_compat import (
    TorchDispatchMode,
    aten,
    make_wrapper_subclass,
    no_torch_function,
    schema_of,
)
from firebrick.export.trace.floats import FROM_DATA

_ALIASES = {"detach", "alias", "lift_fresh"}
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
_SCATTERS = {name: getattr(aten, f"{name}_scatter").default for name in ("slice", "select")}
_SCATTERS |= {"diagonal": aten.diagonal_scatter.default}
_ASKS_RANK = {"dim", "ndim", "ndimension"}
_ASKS_SHAPE = {"shape", "size", "numel", "nelement", "__len__", "stride", "nbytes", "__iter__"}
_LEAVES_TORCH = {"numpy", "__array__", "tolist", "data_ptr", "untyped_storage", "backward"}
_CONVERSIONS = {"__bool__": bool, "__float__": float, "__int__": int, "__index__": int}
_FOREACH_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max", "zero": "zeros_like"}


class Memory:
    """What a tensor and its views share."""

    def __init__(self, value: Value) -> None:
        self.value = value


class Traced(Tensor):
    memory: Memory
    views: tuple[tuple[Any, tuple[Any, ...], int | None], ...]  # (op, arguments, which result)

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("This tensor is left over from the trace of an optimizer's step.")

    def read(self, depth: int | None = None) -> Value:
        value = self.memory.value
        for op, args, which in self.views[:depth]:
            value = apply(op, (value, *args), {})
            value = value if which is None else value[which]
        return value

    def write(self, value: Value) -> None:
        value = value.like(self.read())
        for depth in reversed(range(len(self.views))):
            value = _written_through(self.read(depth), value, *self.views[depth][:2])
        self.memory.value = value


def traced(value: Value, **options: Any) -> Traced:
    tensor = make_wrapper_subclass(Traced, value.expression.shape, dtype=value.dtype, **options)
    tensor.memory, tensor.views = Memory(value), ()
    return tensor


def _alias(base: Traced) -> Traced:
    tensor = traced(base.read(), strides=base.stride())
    tensor.memory, tensor.views = base.memory, base.views
    return tensor


def _written_through(base: Value, view: Value, op: Any, args: Any) -> Value:
    """The base, after that view of it has been given a new value."""
    name = signature_of(op).name
    if name == "reshape":
        return apply(op, (view, base.expression.shape), {})
    if name in ("t", "transpose"):
        return apply(op, (view, *args), {})
    if name == "permute":
        order = [dim % len(args[0]) for dim in args[0]]
        return apply(op, (view, [order.index(dim) for dim in range(len(order))]), {})
    if name in _SCATTERS:
        return apply(_SCATTERS[name], (base, view, *args), {})
    raise Untraceable(f"writes to the result of {name}")


def _view(op: Any, base: Traced, args: Any) -> Any:
    meta = op(torch.empty_strided(base.shape, base.stride(), device="meta"), *args)
    if signature_of(op).name == "as_strided" or op is aten.view.dtype:
        raise Untraceable(f"reinterprets a tensor's memory, with {op}")

    def view(meta: Tensor, which: int | None) -> Traced:
        tensor = make_wrapper_subclass(Traced, meta.shape, strides=meta.stride(), dtype=base.dtype)
        step = (op, tuple(args), which)
        if signature_of(op).name in _RESHAPES:
            step = (aten.reshape.default, (tuple(meta.shape),), None)
        is_same = meta.shape == base.shape and step[0] is aten.reshape.default
        tensor.memory, tensor.views = base.memory, base.views if is_same else (*base.views, step)
        return tensor

    if isinstance(meta, Tensor):
        return view(meta, None)
    return [view(each, which) for which, each in enumerate(meta)]


@cache
def _functional(op: Any) -> Any:
    """The op that returns what this one writes to its first argument."""
    packet, names = getattr(aten, signature_of(op).name[:-1], None), signature_of(op).defaults

    def types(each: Any) -> list[str]:
        return [str(argument.type) for argument in schema_of(each).arguments]

    if torch.Tag.nondeterministic_seeded in op.tags:
        return op
    for overload in packet.overloads() if packet else ():
        found = getattr(packet, overload)
        if types(found) == types(op) and len(signature_of(found).defaults) == len(names):
            return found
    raise Untraceable(f"calls {op}")


class _Ops(TorchDispatchMode):
    """A Symbol cannot pass through torch's C++ code, so it arrives here as a marker."""

    def __init__(self) -> None:
        super().__init__()
        self.markers: dict[float, Symbol] = {}
        self.arrived: set[float] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, signature_of(op).name
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if name == "lift_fresh" and type(args[0]) is not Traced:
            return _from_numbers(args[0].tolist(), args[0])
        operands, options = ex.mapped(self._operand, (args, kwargs))
        if name in _ALIASES:
            return _alias(args[0])
        if name == "_local_scalar_dense":
            if not args[0].is_floating_point():
                raise NeedsValue([operands[0].expression])
            return self.marked(_item(args[0]))  # as for a tensor that is given as `alpha`
        if op.is_view or name == "_unsafe_view":
            RUN.get().holds_for = ONE_SHAPE
            return _view(op, args[0], args[1:])
        is_in_place = schema_of(op).is_mutable
        if is_in_place and torch.Tag.inplace_view in op.tags:
            raise Untraceable(f"changes a tensor's shape in place, with {name}")
        op = _functional(op) if is_in_place else op
        result = apply(op, operands, options)
        if type(result) is not Value:
            RUN.get().holds_for = ONE_SHAPE
            return [traced(each) for each in result]
        if not is_pointwise(result.expression.op):
            RUN.get().holds_for = ONE_SHAPE
        if is_in_place:
            args[0].write(result)
        return args[0] if is_in_place else traced(result)

    def marked(self, value: Any) -> Any:
        if type(value) is not Symbol:
            return value
        marker = 0.7310585786300049 + len(self.markers) * 2**-30  # no step has such a constant
        self.markers[marker] = value
        return marker

    def _operand(self, value: Any) -> Any:
        if type(value) is float and value in self.markers:
            self.arrived.add(value)
            return self.markers[value]
        return value_of(value) if isinstance(value, Tensor) else value


def value_of(tensor: Tensor) -> Value:
    if type(tensor) is not Traced:
        raise Untraceable("uses a tensor that is not its parameter's weight, gradient or state")
    return tensor.read()


def _from_numbers(data: Any, like: Tensor) -> Traced:
    parts = [Value(ex.cast(expression_of(x), like.dtype), like.dtype) for x in ex.leaves([data])]
    if not like.ndim:
        return traced(parts[0])
    stacked = apply(aten.stack.default, (parts,), {})
    return traced(apply(aten.reshape.default, (stacked, tuple(like.shape)), {}))


def _item(tensor: Tensor) -> Symbol:
    value = value_of(tensor)
    if value.expression.shape:
        RUN.get().holds_for = ONE_SHAPE
        value = apply(aten.reshape.default, (value, ()), {})
    if value.dtype is torch.bool:
        return Symbol(value.expression, bool)
    kind = float if value.dtype.is_floating_point else int
    return Symbol(ex.cast(value.expression, torch.float64), kind)


class _Functions(TorchFunctionMode):
    def __init__(self, ops: _Ops) -> None:
        super().__init__()
        self._ops = ops

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs, run = getattr(function, "__name__", ""), kwargs or {}, RUN.get()
        if name in ("__get__", "__set__"):
            name = getattr(function.__self__, "__name__", "")
            if name == "data" and len(args) == 2:
                return _share(*args)
            if name == "data":
                return args[0].detach()
        if name in _ASKS_RANK or name in _ASKS_SHAPE:
            run.holds_for = max(run.holds_for, ONE_RANK if name in _ASKS_RANK else ONE_SHAPE)
        elif name in _LEAVES_TORCH:
            raise Untraceable(f"calls {name} on a tensor")
        elif name in ("item", "is_nonzero") or name in _CONVERSIONS:
            number = _item(args[0])
            return number if name == "item" else _CONVERSIONS.get(name, bool)(number)
        elif name in ("__repr__", "__format__"):
            return "<a tensor>"
        elif name == "__deepcopy__":
            return args[0].clone()
        elif name.startswith("_foreach_"):
            return self._for_each(name.removeprefix("_foreach_"), args, kwargs)
        elif (out := kwargs.get("out")) is not None:
            return out.copy_(self._call(function, args, kwargs | {"out": None}))
        elif name == "__setitem__" and type(args[2]) is Symbol:
            args = (*args[:2], traced(Value(ex.cast(args[2].value, args[0].dtype), args[0].dtype)))
        return self._call(function, args, kwargs)

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = {key: value for key, value in kwargs.items() if key != "out"}
        symbols = [each for each in ex.leaves((args, kwargs)) if type(each) is Symbol]
        if function in FROM_DATA and type(args[0]) in (list, tuple):
            args = (ex.mapped(lambda x: _item(x) if type(x) is Traced else x, args[0]), *args[1:])
            symbols = [each for each in ex.leaves(args) if type(each) is Symbol]
        if symbols and function in FROM_DATA:
            samples, options = ex.mapped(_sample, (args, kwargs))
            data = kwargs.get("data", args[-1] if function is Tensor.new_tensor else args[0])
            return _from_numbers(data, function(*samples, **options))
        ops = self._ops
        ops.markers, ops.arrived = {}, set()
        if symbols:
            args, kwargs = ex.mapped(ops.marked, (args, kwargs))
        try:
            result = function(*args, **kwargs)
        except (TypeError, IndexError):
            if not symbols:
                raise
            raise NeedsValue(each.value for each in symbols) from None
        if lost := ops.markers.keys() - ops.arrived:
            raise NeedsValue(ops.markers[each].value for each in lost)
        return result

    def _for_each(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        stem, results = name.removesuffix("_"), []
        function: Callable[..., Any] = getattr(torch, _FOREACH_NAMES.get(stem, stem), Tensor.copy_)
        function = torch.linalg.vector_norm if stem == "norm" else function
        if function is Tensor.copy_ and stem != "copy":
            raise Untraceable(f"calls _foreach_{name}")
        if stem in ("addcmul", "addcdiv"):
            value = args[3] if len(args) > 3 else kwargs.get("scalars", kwargs.get("value", 1))
            is_packed = isinstance(value, Tensor) and value.ndim
            args, kwargs = args[:3], {"value": list(map(_item, value)) if is_packed else value}
        count = next(len(each) for each in args if isinstance(each, list | tuple))
        for i in range(count):
            own = [x[i] if isinstance(x, list | tuple) else x for x in (*args, *kwargs.values())]
            options = dict(zip(kwargs, own[len(args) :], strict=True))
            results.append(self._call(function, tuple(own[: len(args)]), options))
            if stem != name:
                own[0].copy_(results[-1])
        return tuple(results) if stem == name else args[0]


def _sample(value: Any) -> Any:
    return kind_of(value)(1) if type(value) is Symbol else value


def _share(tensor: Traced, other: Tensor) -> None:
    """`tensor.data = other`"""
    if (value_of(other).dtype, other.shape) != (tensor.dtype, tensor.shape):
        raise Untraceable("gives a tensor data of another shape or dtype")
    tensor.memory, tensor.views = other.memory, other.views  # type: ignore[attr-defined]


@contextmanager
def tracing_tensors() -> Iterator[None]:
    ops = _Ops()
    with ops, _Functions(ops):
        yield
