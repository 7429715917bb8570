"""A torch module compiled for one kind of call, reading its weights where torch keeps them."""

import copy
import gc
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor, nn

from firebrick.compile.lowering.graph import is_primitive
from firebrick.compile.pipeline import compile_recipe
from firebrick.export.calls import predict_calls
from firebrick.export.capture.call import Call
from firebrick.export.capture.capture import capture
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.exclusion import exclusive
from firebrick.export.narrowing import with_working_ranges
from firebrick.export.program import flatten_capture
from firebrick.export.python_state.outside import Outside
from firebrick.export.python_state.snapshot import Snapshot, global_hooks
from firebrick.export.pytrees import Arguments, flatten
from firebrick.export.recipe import Recipe
from firebrick.export.replica import ModelTensors
from firebrick.export.symbolic.nodes import SYMBOLIC, is_symbolic
from firebrick.export.torch_compat import tree_flatten, version_of
from firebrick.runtime.errors import UnsupportedError, VerificationError
from firebrick.runtime.manifest import entries
from firebrick.runtime.model import Model, session_of
from firebrick.tools.build import LEAST_STEPS
from firebrick.tools.jit.binding import Binding, Unbindable, Use
from firebrick.tools.jit.cache import Options
from firebrick.tools.jit.dependencies import Dependencies
from firebrick.tools.jit.forms import Form
from firebrick.tools.verification.batches import example_leaves
from firebrick.tools.verification.resizing import resized_batches
from firebrick.tools.verification.verify import Verification

_OPAQUE = (Tensor, ModuleType, *SYMBOLIC)


class _FlatCall(nn.Module):
    """Takes a call's tensors and floats as flat arguments, and leaves the module's mode alone."""

    def __init__(self, module: nn.Module, leaves: list[Any], structure: Any) -> None:
        super().__init__()
        self.module, self._structure = module, structure
        self.varying = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor | float)]
        self._constants = [None if i in self.varying else leaf for i, leaf in enumerate(leaves)]

    def train(self, mode: bool = True) -> Self:
        return self

    def forward(self, *inputs: Any) -> Any:
        given = dict(zip(self.varying, inputs, strict=True))
        leaves = [given.get(i, constant) for i, constant in enumerate(self._constants)]
        args, kwargs = self._structure.unflatten(leaves)
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        versions = [version_of(tensor) for tensor in tensors]
        result = self.module(*args, **kwargs)
        if versions != [version_of(tensor) for tensor in tensors]:
            raise UnsupportedError("it changes an argument in place.")
        after, structure = tree_flatten((args, kwargs))
        if structure != self._structure or any(map(operator.is_not, after, leaves)):
            raise UnsupportedError("it changes a list or dict among its arguments.")
        if is_symbolic(tensors) and _holds_a_size(result):
            raise UnsupportedError("it returns a size as a Python number.")
        return result


def _holds_a_size(result: Any) -> bool:
    """Whether a free size is anywhere in it. A hit copies such numbers from the example's."""
    seen, waiting = {}, [result]
    while waiting:
        if isinstance(value := waiting.pop(), SYMBOLIC) and is_symbolic(value):
            return True
        if id(value) not in seen and not isinstance(value, _OPAQUE) and not callable(value):
            seen[id(value)] = value
            waiting += gc.get_referents(value)
    return False


class Specialisation:
    """One compiled call. The constructor raises unless the call is pure and equals eager."""

    @exclusive()
    def __init__(
        self, module: nn.Module, leaves: list[Any], structure: Any, options: Options, form: Form
    ) -> None:
        with torch.inference_mode(False):
            flat = _FlatCall(module, leaves, structure)
            self._varying = flat.varying
            examples = [leaves[i] for i in flat.varying]
            inputs = tuple(x.clone() if isinstance(x, Tensor) else x for x in examples)
            free = form.dynamic_shapes([getattr(x, "ndim", 0) for x in inputs])
            recipe, tensors = Recipe(flat, inputs, dynamic_shapes=free), ModelTensors(flat)
            (call,), diagnostics = predict_calls(recipe), Diagnostics()
            with_working_ranges(partial(_check_pure, module, tensors), call, diagnostics)
            diagnostics.raise_if_any()
            with torch.no_grad():
                dependencies = Dependencies()
                with dependencies.watching():
                    example = flat(*inputs)
                    _run_past_ones(flat, call.arguments)
                roots = {"": module, "a global": dependencies.places(module), **global_hooks()}
                settings = Snapshot(roots, values=True)
                _check_repeatable(partial(flat, *inputs), dependencies, settings)
            brick = compile_recipe(recipe, ["cpu"], packed=False)
            (program,) = entries(brick.manifest)["predict"]["programs"]
            self._result = _Result(example, len(program["outputs"]))
            self._model = Model(brick, options.thread_count)
            check = Verification(self._model, recipe, quick=True)
            check.compare(LEAST_STEPS)
            # With free sizes, the check has made that model fill its arena before each run.
            if free or options.memory_limit:
                self._model.close()
                # Torch owns the weights, so they cannot be paged.
                limit = options.memory_limit
                self._model = Model(brick, options.thread_count, memory_limit=limit, rungs=[])
        if not (report := check.report).ok:
            raise VerificationError(f"the compiled code does not equal eager.\n{report.summary()}")
        if free and len(report.sizes["predict"]) < 2:
            raise VerificationError("eager takes no batch that was made at other sizes.")
        self._state, self._weights = session_of(self._model).state, list(tensors.by_name.values())
        self._binding = Binding(
            [
                Use(name.removeprefix("module."), x.shape, x.dtype, self._state.places[name][0])
                for name, x in tensors.by_name.items()
            ]
        )
        self._settings, self._modes = settings.again({}), dependencies.modes
        self.outdated_by()  # binds the weights, which frees the brick's copy of them

    def outdated_by(self) -> str | None:
        """The name of something that has changed and that the compiled code cannot follow."""
        for place, keys in self._settings.changes().items():
            return place.name(keys[0]) or "the module"
        try:
            moved = self._binding.follow(self._weights)
        except Unbindable as weight:
            return str(weight)
        if moved:
            self._state.replace((bucket, self._binding.memories[bucket]) for bucket in moved)
        return None

    def uses_trainable_tensors(self) -> bool:
        """Whether a tensor outside the module, as in a closure, requires a gradient."""
        return any(tensor.requires_grad for tensor in self._settings.loose)

    def other_mode(self) -> str | None:
        """An autograd mode that the module checks, and that is on now but was off in the trace."""
        return next((name for name, is_on in self._modes.items() if is_on()), None)

    def run(self, leaves: list[Any]) -> Any:
        inputs = [leaves[i] for i in self._varying]
        arrays = [x.numpy(force=True) if isinstance(x, Tensor) else x for x in inputs]
        return self._result.like(self._model.predict(*arrays))


def _check_pure(
    module: nn.Module, tensors: ModelTensors, call: Call, diagnostics: Diagnostics
) -> None:
    """Raises if the call has side effects, which predict drops, or draws, which it repeats."""
    if not all(tensor.is_cpu for tensor in tensors.by_name.values()):
        raise UnsupportedError("its weights are not on the CPU.")
    captured = capture(tensors, call, diagnostics)
    flat = captured and flatten_capture(captured, is_primitive, {}, diagnostics, commits=True)
    if diagnostics:
        return
    assert captured and flat
    is_training = any(each.training for each in module.modules())
    advice = " For inference, call .eval() first." * is_training
    if changed := [*flat.writes, *captured.python_changes]:
        raise UnsupportedError(f"it changes {changed[0].removeprefix('module.')}.{advice}")
    if captured.reads_outside:
        raise UnsupportedError("it reads a clock or a counter.")
    if flat.half:
        raise UnsupportedError(f"it computes in {flat.half}.")
    if flat.key.users:
        raise UnsupportedError(f"it draws random numbers.{advice}")


def _run_past_ones(flat: _FlatCall, arguments: Arguments) -> None:
    """Runs the call with no free size at 1, where models skip code that the program holds."""
    table = tuple(max(dim["example"], 2) for dim in arguments.dims)
    if any(dim["example"] == 1 for dim in arguments.dims):
        generator = torch.Generator().manual_seed(0)
        for leaves in resized_batches(arguments, example_leaves(arguments), table, generator):
            with suppress(Exception):  # the batch may not be a valid one
                flat(*leaves)
                return


def _check_repeatable(
    call: Callable[[], Any], dependencies: Dependencies, settings: Snapshot
) -> None:
    """Runs the call again, and raises if it uses a file or changes or reads outside state.

    The trace watched only the user's code, while `settings` also covers installed packages.
    """
    if dependencies.files:
        raise UnsupportedError(f"it uses the file {dependencies.files[0]}.")
    outside = Outside()
    with outside.standing_in(settings.contents if settings.reaches_outside else {}):
        call()
    if outside.uses:
        raise UnsupportedError(f"it reads {outside.uses[0].name}.")
    for place, keys in settings.changes().items():
        raise UnsupportedError(f"it changes {place.name(keys[0])}.")


class _Result:
    """Builds results of the module's own types, by copying an example around new tensors."""

    def __init__(self, example: Any, count: int) -> None:
        """`count` is the number of arrays that the compiled code returns."""
        leaves: dict[str, Any] = {}
        flatten(example, "output", leaves)
        self._example, self._tensors = example, list(leaves.values())
        if count != len(leaves):
            raise UnsupportedError("it returns a Python number that differs between calls.")
        memo: dict[int, Any] = {id(tensor): tensor for tensor in self._tensors}
        copy.deepcopy(example, memo)
        found = {id(each) for each in memo.values() if isinstance(each, Tensor)}
        if found != set(map(id, self._tensors)):
            raise UnsupportedError("it returns arrays in a form that compiled code cannot.")

    def like(self, arrays: Any) -> Any:
        if isinstance(self._example, Tensor):
            return torch.from_numpy(arrays)
        leaves: dict[str, Any] = {}
        flatten(arrays, "output", leaves)
        pairs = zip(self._tensors, leaves.values(), strict=True)
        return copy.deepcopy(self._example, {id(old): torch.from_numpy(new) for old, new in pairs})
