"""Every private name of torch that Firebrick uses. No other module may use one.

Any release of torch may move or drop these. A name that every build needs is imported here, and its
absence stops the import. The others fail when they are used, so that a model which does not need
them still builds. Each has a test in tests/export/test_torch_compat.py.
"""

import ctypes
import inspect
import logging
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn, Self
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.autograd import forward_ad

from firebrick.export.exclusion import in_this_thread
from firebrick.export.torch_versions import NEWEST_TESTED, OLDEST, require_supported_torch
from firebrick.runtime.errors import BuildError

__all__ = [
    "BUFFERS_KEY",
    "GRADIENT_HOOKS",
    "LAYOUT_SOURCES",
    "MODULE_CALL",
    "OPTIMIZER_HAS_STEPPED",
    "PARAMETERS_KEY",
    "PARAMETER_MARK",
    "RESET_METHODS",
    "RNN_WEIGHT_CACHES",
    "SCALER_STATE",
    "SCHEDULER_STEP_COUNT",
    "SIZE_VALIDATIONS",
    "SYMBOL_SOURCES",
    "BatchNorm",
    "DataDependentOutputException",
    "DynamicOutputShapeException",
    "FakeFactory",
    "FakeTensor",
    "FakeTensorMode",
    "Missing",
    "OpOverload",
    "OpOverloadPacket",
    "SymNode",
    "TorchDispatchMode",
    "TracerMode",
    "UncheckedGraph",
    "UnsupportedOperatorException",
    "ValueRanges",
    "accumulation_hooks_of",
    "active_fake_mode",
    "active_tracer",
    "as_op",
    "aten",
    "backward_keeps_graph",
    "base_of",
    "buffers_of",
    "can_decompose",
    "check_batch_norm_input",
    "children_of",
    "decomposition_table",
    "detect_causal_mask",
    "dict_version",
    "dispatch_mode_count",
    "dispatch_modes",
    "enable_python_dispatcher",
    "factory_functions",
    "fake_tensor_log",
    "foreach_ops",
    "forward_hooks_of",
    "forward_pre_hooks_of",
    "function_mode_count",
    "function_modes",
    "global_module_hooks",
    "global_step_hooks",
    "gradient_hooks_of",
    "grouped_mm",
    "has_had_scheduler",
    "has_kernel",
    "has_saved_tensors_hooks",
    "has_symbolic_layout",
    "identity_of",
    "in_forward_mode",
    "in_func_transform",
    "is_alias_of",
    "is_or_wraps_fake",
    "is_transformed",
    "is_zero_tensor",
    "keystr",
    "lazy_graph_module",
    "linear_cross_entropy",
    "make_wrapper_subclass",
    "mapping_function_arguments",
    "native_kernels",
    "next_sequence_number",
    "nn_binding",
    "no_dispatch",
    "no_dispatch_modes",
    "no_function_modes",
    "no_python_dispatcher",
    "no_torch_function",
    "outside_forward_mode",
    "outside_func_transforms",
    "owns_storage",
    "pack_padded",
    "pad_packed",
    "parameters_of",
    "parts_of_scheduler",
    "pop_function_mode",
    "preserving_versions",
    "push_function_mode",
    "range_of_symbol",
    "redispatch",
    "reduction_code",
    "rest_worker_threads",
    "run_as_meta",
    "run_backward",
    "running_autograd_node",
    "safe_softmax",
    "schema_of",
    "script_attributes",
    "script_object_of",
    "sequence_number_of",
    "set_children",
    "step_hook_tables",
    "step_hooks_of",
    "storage_use_count",
    "suggest_memory_format",
    "trace_recurrent_layers_for",
    "tree_flatten",
    "tree_flatten_with_path",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
    "use_count_of",
    "version_of",
    "wrapping_transformer_kernels",
    "wrapping_truncated_normal",
]

require_supported_torch()


def _lacking(name: str, purpose: str) -> BuildError:
    return BuildError(
        f"torch {torch.__version__} lacks {name}, which Firebrick needs to {purpose}. Install a "
        f"torch from {OLDEST} to {NEWEST_TESTED}, or a newer Firebrick."
    )


@contextmanager
def _needed_to(purpose: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise _lacking(f"a private name ({error})", purpose) from error


@dataclass(frozen=True)
class Missing:
    """Takes the place of a function or op that this torch lacks.

    As the key of a table it matches nothing, and calling it raises an error that names it.
    """

    path: str
    purpose: str

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _lacking(self.path, self.purpose)

    def overloads(self) -> list[str]:
        return []

    def __getattr__(self, overload: str) -> "Missing":
        if overload.startswith("_"):
            raise AttributeError(overload)
        return Missing(f"{self.path}.{overload}", self.purpose)


def _function(path: str, purpose: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return Missing(path, purpose)


def _attribute(owner: str, name: str, purpose: str) -> Callable[[Any], Any]:
    """A function that reads a private attribute of an instance of `owner`."""

    def read(instance: Any) -> Any:
        try:
            return getattr(instance, name)
        except AttributeError as error:
            raise _lacking(f"{owner}.{name}", purpose) from error

    return read


@contextmanager
def _patched(owner: Any, name: str, wrap: Callable[[Any], Any], purpose: str) -> Iterator[None]:
    """Replaces an attribute by `wrap` of its present value."""
    original = _attribute(owner.__name__, name, purpose)(owner)
    with mock.patch.object(owner, name, wrap(original)):
        yield


# Nested containers

with _needed_to("find the tensors in nested arguments"):
    from torch.utils._pytree import (
        keystr,
        tree_flatten,
        tree_flatten_with_path,
        tree_leaves,
        tree_map,
        tree_map_only,
        tree_unflatten,
    )

# A number that changes whenever a dict does, or None. From Python 3.13 on, an object's attributes
# can change without its dict's knowledge.
dict_version = _function("torch._C._dynamo.guards.dict_version", "see if a dict has changed")
dict_version = (
    None if isinstance(dict_version, Missing) or sys.version_info >= (3, 13) else dict_version
)

# Operators

with _needed_to("recognise and decompose ATen ops"):
    from torch._decomp import decomposition_table
    from torch._ops import OpOverload, OpOverloadPacket


class _Aten:
    """torch.ops.aten, in which an op that this release lacks is `Missing`."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not hasattr(torch.ops.aten, name):
            raise AttributeError(name)
        op = getattr(torch.ops.aten, name, None) or Missing(f"aten.{name}", "decompose an op")
        setattr(self, name, op)
        return op


aten = _Aten()
schema_of = _attribute("OpOverload", "_schema", "see which arguments an op writes to or views")
_can_decompose = _attribute("OpOverload", "_can_decompose", "find composite ops")
has_kernel = _function("torch._C._dispatch_has_kernel_for_dispatch_key", "find composite ops")
suggest_memory_format = _function(
    "torch._prims_common.suggest_memory_format", "lay out a resized image as eager torch does"
)
reduction_code = _function("torch.nn._reduction.get_enum", "read the reduction of a CTC loss")
safe_softmax = _function("torch._safe_softmax", "compute attention")
grouped_mm = _function("torch._grouped_mm", "trace a mixture of experts")
pack_padded = _function("torch._pack_padded_sequence", "trace packed sequences")
pad_packed = _function("torch._pad_packed_sequence", "trace packed sequences")


def can_decompose(op: Any) -> bool:
    """Whether the op has a CompositeImplicitAutograd kernel, which `op.decompose` runs."""
    return _can_decompose(op)()


def as_op(op: Any) -> Any:
    """The overload behind a `torch.library.custom_op`. Anything else is returned as it is."""
    if isinstance(op, torch.library.CustomOpDef):
        return _attribute("CustomOpDef", "_opoverload", "decompose a custom op")(op)
    return op


def foreach_ops() -> dict[str, tuple[Any, Any]]:
    """Each foreach op's function, or None, and its ATen op, by a name such as `add_`."""
    prefix = "_foreach_"
    names = {name for name in dir(torch) if name.startswith(prefix)}
    names |= {name.removesuffix("_") for name in names}  # `copy` and `zero` are only ATen ops
    return {
        name.removeprefix(prefix): (getattr(torch, name, None), getattr(aten, name))
        for name in sorted(names)
    }


def nn_binding(name: str) -> Any:
    """The C function through which torch.nn.functional calls an op."""
    return _function(f"torch._C._nn.{name}", "trace a resize")


# Modes and the dispatcher

with _needed_to("intercept ops while it traces"):
    from torch._C import DisableTorchFunction as no_function_modes
    from torch._C import _DisablePythonDispatcher, _TorchDispatchModeKey
    from torch._C import _DisableTorchDispatch as no_dispatch
    from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes as no_dispatch_modes

    # The slot for tracers: below every other mode, and above fake tensors.
    _TRACER_SLOT, _FAKE_SLOT = _TorchDispatchModeKey.PROXY, _TorchDispatchModeKey.FAKE

_mode_in = _function("torch._C._get_dispatch_mode", "find the active tracer")
_set_mode = _function("torch._C._set_dispatch_mode", "nest one trace in another")
_unset_mode = _function("torch._C._unset_dispatch_mode", "nest one trace in another")
dispatch_modes = _function(
    "torch.utils._python_dispatch._get_current_dispatch_mode_stack", "find its own dispatch modes"
)
function_modes = _function(
    "torch.overrides._get_current_function_mode_stack", "find its own function modes"
)
dispatch_mode_count = _function("torch._C._len_torch_dispatch_stack", "see if a mode is active")
function_mode_count = _function("torch._C._len_torch_function_stack", "see if a mode is active")
push_function_mode = _function("torch.overrides._push_mode", "trace the body of a scan")
pop_function_mode = _function("torch.overrides._pop_mode", "trace the body of a scan")
no_torch_function = _function("torch._C._disabled_torch_function_impl", "define lazy tensors")
linear_cross_entropy = _function("torch.nn.functional.linear_cross_entropy", "trace it")  # 2.13
factory_functions = _function("torch.utils._device._device_constructors", "construct a zoo model")


@contextmanager
def native_kernels() -> Iterator[None]:
    """Ops go straight to their C++ kernels, past modes, subclasses and Python formulas."""
    with no_dispatch(), _DisablePythonDispatcher():
        yield


def redispatch(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Runs the body of one of torch's Python functions, with the function modes still active."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, types, args, kwargs)
    # Before torch 2.13: a copy of the function whose test for modes fails.
    tests = (f"has_torch_function{kind}" for kind in ("", "_unary", "_variadic"))
    names = function.__globals__ | dict.fromkeys(tests, lambda *_: False)
    body = FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    return body(*args, **kwargs)


class TracerMode(TorchDispatchMode):
    """A mode in the tracer's slot. One that is entered inside another hides it until it exits."""

    def __init__(self) -> None:
        super().__init__()
        self._mode_key = _TRACER_SLOT
        self._hidden: list[Any] = []

    @classmethod
    def is_infra_mode(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # a trace turns dynamo off once, which is cheaper than doing so for each op

    def __enter__(self) -> Self:
        self._hidden.append(_unset_mode(_TRACER_SLOT))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if (outer := self._hidden.pop()) is not None:
            _set_mode(outer)


def active_tracer() -> Any:
    return _mode_in(_TRACER_SLOT)


# Fake tensors

with _needed_to("trace on fake tensors"):
    from torch._subclasses.fake_tensor import (
        DataDependentOutputException,
        DynamicOutputShapeException,
        FakeTensor,
        FakeTensorMode,
        UnsupportedOperatorException,
    )
    from torch._subclasses.fake_tensor import in_kernel_invocation_manager as _as_meta
    from torch._subclasses.fake_tensor import is_fake as is_or_wraps_fake

fake_tensor_log = logging.getLogger(FakeTensorMode.__module__)
_make_subclass = _function("torch.Tensor._make_subclass", "make fake tensors")


def active_fake_mode() -> FakeTensorMode:
    return _mode_in(_FAKE_SLOT)


def run_as_meta(op: Any, fake: FakeTensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs the op's C++ meta kernel on a fake tensor, and returns a meta tensor."""
    with _DisablePythonDispatcher(), _as_meta(fake.fake_mode):
        return op(fake, *args, **kwargs)


class FakeFactory:
    """Wraps meta tensors as fake ones. FakeTensor's constructor takes longer than most ops."""

    def __init__(self) -> None:
        self._attributes: dict[Any, dict[str, Any]] = {}

    def wrap(self, meta: Tensor, like: FakeTensor) -> Tensor:
        mode, device = like.fake_mode, like.fake_device
        if (mode, device) not in self._attributes:
            self._attributes[mode, device] = dict(vars(FakeTensor(mode, meta, device)))
        fake = _make_subclass(
            FakeTensor, meta, False, dispatch_device=True, device_for_backend_keys=device
        )
        vars(fake).update(self._attributes[mode, device])
        return fake


# Symbolic sizes

with _needed_to("trace with free sizes"):
    from torch.fx.experimental import sym_node as _nodes
    from torch.fx.experimental import symbolic_shapes as _shapes
    from torch.fx.experimental.sym_node import SymNode
    from torch.utils._sympy.value_ranges import ValueRanges

    # These raise where a size is 1, which is too common a size to refuse a build for.
    SIZE_VALIDATIONS = {
        vars(nn.functional)["_verify_batch_size"].__code__: "A norm has only 1 value per channel",
        vars(nn.functional)["_verify_spatial_size"].__code__: "A norm has only 1 spatial element",
    }

has_symbolic_layout = _attribute("Tensor", "_has_symbolic_sizes_strides", "trace with free sizes")
# The files whose functions only pass a question on to a symbolic number's node.
SYMBOL_SOURCES = frozenset((torch.__file__, _nodes.__file__, _shapes.__file__))
# Parts of the paths of the files that compare sizes only to choose a layout or a kernel.
LAYOUT_SOURCES = ("/_prims_common/", "/_prims/", "/c10/core/", "/native/Convolution.cpp")


# Graphs

lazy_graph_module = _function(
    "torch.fx._lazy_graph_module._LazyGraphModule", "hold a graph without generating its Python"
)


class UncheckedGraph(fx.Graph):
    """Makes nodes without fx's checks of their names and arguments, which take most of its time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._made = 0

    def create_node(
        self,
        op: str,
        target: Any,
        args: Any = None,
        kwargs: Any = None,
        name: str | None = None,
        type_expr: Any = None,
    ) -> fx.Node:
        self._made += 1
        node = fx.Node(self, f"{op}_{self._made}", op, target, args or (), kwargs or {}, type_expr)
        try:
            self._insert(node)
            self._find_nodes_lookup_table.insert(node)
            self._len += 1
        except AttributeError as error:
            raise _lacking(f"fx.Graph.{error.name}", "record a graph") from error
        return node


# Tensors

version_of = _attribute("Tensor", "_version", "notice a write to a tensor")
is_alias_of = _function("torch._C._is_alias_of", "see if two tensors share memory")
is_zero_tensor = _function("torch.Tensor._is_zerotensor", "recognise autograd's symbolic zeros")
make_wrapper_subclass = _function("torch.Tensor._make_wrapper_subclass", "define lazy tensors")
preserving_versions = _function(
    "torch.autograd._unsafe_preserve_version_counter", "lend a model's tensors to a check"
)
identity_of = _attribute("UntypedStorage or Generator", "_cdata", "compare their C++ objects")
gradient_hooks_of = _attribute("Tensor", "_backward_hooks", "trace gradient hooks")
accumulation_hooks_of = _attribute("Tensor", "_post_accumulate_grad_hooks", "trace gradient hooks")
use_count_of = _function("torch.Tensor._use_count", "see if a gradient is still in use")
storage_use_count = _function("torch._C._storage_Use_Count", "see if a gradient is still in use")
# The attributes that hold a tensor's two kinds of gradient hook.
GRADIENT_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"
# A tensor subclass with this attribute set passes for an nn.Parameter.
PARAMETER_MARK = "_is_param"

# Autograd and function transforms

running_autograd_node = _function("torch._C._current_autograd_node", "tell backward from forward")
next_sequence_number = _function("torch.autograd._get_sequence_nr", "locate backward ops")
_sequence_number = _attribute("autograd.graph.Node", "_sequence_nr", "locate backward ops")
_run_backward = _function("torch.autograd.graph._engine_run_backward", "trace the backward pass")
_saved_tensors_hooks = _function(
    "torch._C._autograd._top_saved_tensors_default_hooks", "trace a scan inside a checkpoint"
)
_forward_level = _attribute("torch.autograd.forward_ad", "_current_level", "notice forward mode")
in_func_transform = _function("torch._C._are_functorch_transforms_active", "notice vmap or grad")
_is_wrapped = _function("torch._C._functorch.is_functorch_wrapped_tensor", "notice vmap or grad")
_is_batched = _function("torch._C._functorch.is_legacy_batchedtensor", "notice batched gradients")
outside_func_transforms = _function(
    "torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack", "trace a scan under vmap"
)


def sequence_number_of(node: Any) -> int:
    return _sequence_number(node)()


def run_backward(loss: Tensor, seed: Tensor) -> None:
    """`loss.backward(seed)`, but function modes stay active while it runs."""
    _run_backward((loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def has_saved_tensors_hooks() -> bool:
    return _saved_tensors_hooks(True) is not None


def in_forward_mode() -> bool:
    return _forward_level(forward_ad) >= 0


def outside_forward_mode() -> AbstractContextManager[None]:
    """Python code in torch then looks for no tangents."""
    return _patched(forward_ad, "_current_level", lambda _: -1, "trace forward mode")


def is_transformed(tensor: Tensor) -> bool:
    """Whether it is a wrapper made by torch.func, or by autograd for batched gradients."""
    return _is_wrapped(tensor) or _is_batched(tensor)


@contextmanager
def mapping_function_arguments(change: Callable[[Any], Any]) -> Iterator[None]:
    """Passes each argument of a custom autograd Function through `change`. No mode sees them.

    Since torch 2.14 `apply` is a C function, so an alias such as `gelu = Gelu.apply` runs no Python
    that could be patched. Those that are globals of a module are rebound, and others are missed.
    """
    owner: Any = torch.autograd.Function
    is_python = isinstance(vars(owner)["apply"], classmethod)
    if is_python:
        # It calls its base's `apply`, so a patch there catches every alias.
        with _needed_to("trace a custom autograd Function in a scan"):
            owner = torch.autograd.function._SingleLevelFunction
    original, thread = inspect.getattr_static(owner, "apply"), threading.get_ident()

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            args = tuple(map(change, args))
            kwargs = {name: change(value) for name, value in kwargs.items()}
        return original.__get__(None, function)(*args, **kwargs)

    aliases = [] if is_python else list(_global_aliases_of_apply())
    with mock.patch.object(owner, "apply", classmethod(apply)):
        try:
            for namespace, name, alias in aliases:
                namespace[name] = MethodType(apply, alias.__self__)
            yield
        finally:
            for namespace, name, alias in aliases:
                namespace[name] = alias


def _global_aliases_of_apply() -> Iterator[tuple[dict[str, Any], str, Any]]:
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:  # reading the names of a lazy module would load it
            for name, value in list(vars(module).items()):
                is_apply = type(value) is BuiltinFunctionType and value.__name__ == "apply"
                if is_apply and isinstance(value.__self__, type(torch.autograd.Function)):
                    yield vars(module), name, value


# Modules

with _needed_to("recognise batch normalisation"):
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

parameters_of = _attribute("Module", "_parameters", "swap a module's parameters")
buffers_of = _attribute("Module", "_buffers", "swap a module's buffers")
children_of = _attribute("Module", "_modules", "swap a module's children")
forward_hooks_of = _attribute("Module", "_forward_hooks", "see a module's hooks")
forward_pre_hooks_of = _attribute("Module", "_forward_pre_hooks", "see a module's hooks")
script_object_of = _attribute("RecursiveScriptModule", "_c", "watch a TorchScript module")
_script_iterators = _function("torch._C._jit_debug_module_iterators", "watch a TorchScript module")
_check_input_dim = _attribute("BatchNorm", "_check_input_dim", "trace cumulative batch norm")
detect_causal_mask = _function(
    "torch.nn.modules.transformer._detect_is_causal_mask", "trace nn.Transformer"
)
# The keys of a module's __dict__ under which it holds tensors.
PARAMETERS_KEY, BUFFERS_KEY = "_parameters", "_buffers"
# The method whose frame shows which module is running.
MODULE_CALL = "_call_impl"
# nn.RNNBase renews these attributes whenever it finds that its weights were swapped.
RNN_WEIGHT_CACHES = frozenset({"_flat_weights", "_flat_weight_refs"})
# The methods with which torch's modules initialise themselves.
RESET_METHODS = ("reset_parameters", "_reset_parameters")


def set_children(module: nn.Module, children: dict[str, Any]) -> None:
    children_of(module)  # raises if torch keeps them elsewhere
    module._modules = children


def check_batch_norm_input(norm: nn.Module, x: Tensor) -> None:
    _check_input_dim(norm)(x)


def script_attributes(script_object: Any) -> list[tuple[str, Any]]:
    return _script_iterators(script_object)["named_attributes"]


def global_module_hooks() -> tuple[dict[int, Any], ...]:
    """The tables of the hooks that torch runs for every module."""
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    with _needed_to("watch global module hooks"):
        return tuple(getattr(nn.modules.module, f"_global_{kind}_hooks") for kind in kinds)


def wrapping_truncated_normal(wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Replaces what `nn.init.trunc_normal_` calls, which is `f(tensor, mean, std, a, b)`."""
    return _patched(nn.init, "_no_grad_trunc_normal_", wrap, "initialise lazy weights")


@contextmanager
def wrapping_transformer_kernels(
    *, nest: Callable[[Any], Any], layer: Callable[[Any], Any], attention: Callable[[Any], Any]
) -> Iterator[None]:
    """Replaces the fused kernels of nn.Transformer, and lets it choose them under a tracer."""
    purpose = "trace the fast paths of nn.Transformer"
    with (
        _patched(nn.modules.activation, "_is_make_fx_tracing", _ignoring_our_tracer, purpose),
        _patched(torch, "_nested_tensor_from_mask", nest, purpose),
        _patched(torch, "_transformer_encoder_layer_fwd", layer, purpose),
        _patched(torch, "_native_multi_head_attention", attention, purpose),
    ):
        yield


def _ignoring_our_tracer(is_tracing: Callable[[], bool]) -> Callable[[], bool]:
    return in_this_thread(lambda: False, is_tracing)


# torch.compile

_SOFT_PAUSE = 1  # omp_pause_soft
base_of = _attribute("Tensor", "_base", "see which outputs of a graph are views")
backward_keeps_graph = _function(
    "torch._C._autograd._get_current_graph_task_keep_graph", "free a compiled graph's inputs"
)


def owns_storage(tensor: Tensor) -> bool:
    """Whether no other tensor views its storage. The storage's Python object counts as a user."""
    storage = tensor.untyped_storage()
    return storage_use_count(identity_of(storage)) == 2


def range_of_symbol(number: torch.SymInt) -> tuple[int, int]:
    """The least and the most that dynamo's guards allow one of its symbolic integers to be."""
    allowed = number.node.shape_env.bound_sympy(number.node.expr)
    return int(max(allowed.lower, -sys.maxsize)), int(min(allowed.upper, sys.maxsize))


def rest_worker_threads() -> None:
    """Ends OpenMP's threads, which spin for some milliseconds after an op. The next starts more."""
    if pause := _openmp_pause():
        pause(_SOFT_PAUSE)


@cache
def _openmp_pause() -> Any:
    """Only GNU's, since pausing has not been tried with the others."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        return None if hasattr(library, "kmp_set_blocktime") else library.omp_pause_resource_all
    except (OSError, AttributeError):
        return None


class _OnlyFor(int):
    """A setting of dynamo's that is on only while it traces for one backend. Its logs see a 0."""

    backend: Any

    def __bool__(self) -> bool:
        try:
            translator = pkgutil.resolve_name(
                "torch._dynamo.symbolic_convert.InstructionTranslator"
            )
            return translator.current_tx().output.compiler_fn.compiler_fn is self.backend
        except (ImportError, AttributeError):  # dynamo is not tracing
            return False


def trace_recurrent_layers_for(backend: Callable[..., Any]) -> None:
    """Keeps nn.LSTM and its kin in this backend's graphs. Other backends would unroll them."""
    config = pkgutil.resolve_name("torch._dynamo.config")
    if getattr(config, "allow_rnn", None) is False:
        config.allow_rnn = setting = _OnlyFor()
        setting.backend = backend


# Optimizers

# The attribute in which a scheduler counts its steps.
SCHEDULER_STEP_COUNT = "_step_count"
# The attribute from which a scheduler learns that its optimizer has stepped.
OPTIMIZER_HAS_STEPPED = "_opt_called"
# The attributes in which a GradScaler keeps its scale, the steps since that last changed, and
# what it knows of each optimizer until its next update.
SCALER_STATE = "_scale", "_growth_tracker", "_per_optimizer_states"


def step_hook_tables(optimizer: torch.optim.Optimizer) -> list[dict[int, Any]]:
    """The optimizer's own two tables, and then the two global ones."""
    with _needed_to("see an optimizer's hooks"):
        own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [*own, *_global_step_hook_tables()]


def step_hooks_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    return [hook for table in step_hook_tables(optimizer)[:2] for hook in table.values()]


def global_step_hooks() -> list[Any]:
    return [hook for table in _global_step_hook_tables() for hook in table.values()]


def _global_step_hook_tables() -> list[dict[int, Any]]:
    with _needed_to("see global optimizer hooks"):
        from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
    return [_global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def has_had_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def parts_of_scheduler(scheduler: Any) -> list[Any]:
    """The schedulers that a ChainedScheduler or a SequentialLR joins."""
    return list(getattr(scheduler, "_schedulers", ()))
