"""Rejects calls whose results depend on the Python side effects of an earlier call.

A brick repeats the traced call for ever. That is right for a model that only logs or caches, and
wrong for one that counts its steps. So calls with side effects are rerun in eager torch to see
whether those matter, and so are calls that read a clock or seed a generator.
"""

import functools
import gc
import sys
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from firebrick.export.capture.call import Call
from firebrick.export.capture.out_of_core import for_eager, running_out_of_core, stand_in, values_of
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.python_state.outside import Outside, Use
from firebrick.export.python_state.places import Place
from firebrick.export.python_state.unknowns import Lengths, make_unknown
from firebrick.export.pytrees import flatten
from firebrick.export.replica import Change, ModelTensors, Replica
from firebrick.export.source_location import SourceLocation, is_model_code
from firebrick.export.tensors.deferred import DeferredTensor, digest_of
from firebrick.export.tensors.lazy import LazyTensor
from firebrick.export.torch_compat import tree_leaves
from firebrick.export.trace.fake_cache import is_fake
from firebrick.export.trace.recorder import Recorder
from firebrick.export.trace.rng import counter_randomness
from firebrick.export.trace.unsafe_ops import CheckedOperands

# Seconds between two readings of the clock: enough to change the minute, the weekday and the year.
_DELAYS = (71.3, 3.6e5 + 0.7, 3.3e8 + 0.1)


def refuse_taken(use: Use | None, diagnostics: Diagnostics) -> None:
    """Adds a diagnostic for a `use` of an outside value, which would differ on the next call."""
    if use and use.kind == "entropy":
        reason = f"the call draws from {use.name}, which a brick would do only once."
        diagnostics.add(
            use.location, f"{reason} Draw with torch's own functions, or give it a seed."
        )
    elif use:
        diagnostics.add(
            use.location,
            f"the call depends on what it takes from {use.name}, and a brick would keep the first "
            "value for ever. Make that value an input, or count in a buffer.",
        )


def check_outside(
    tensors: ModelTensors,
    call: Call,
    outside: Outside,
    seeded: list[int],
    diagnostics: Diagnostics,
) -> None:
    """Checks that a call which reads a clock or seeds a generator always gives the same results.

    `outside` and `seeded` are what its trace recorded.
    """
    if not (clock := outside.first("clock")) and not seeded:
        return
    again: list[int] = []
    expected = _run(_fresh(tensors), call, seeded=again)
    # A trace draws once for a loop's body or for all private examples, and eager for each.
    if not set(again) <= set(seeded):
        reason = "the call draws from a torch.Generator whose state differs from call to call."
        diagnostics.add(
            SourceLocation(), f"{reason} Draw without generator=, or seed it in the call."
        )
    elif clock and any(_differs(expected, _fresh(tensors), call, delay=d) for d in _DELAYS):
        refuse_taken(clock, diagnostics)


def check_side_effects(
    tensors: ModelTensors, call: Call, changes: list[Change], diagnostics: Diagnostics
) -> None:
    """Runs `call` before and after itself and each earlier call, and reports any dependence."""
    pairs = [(writer, call) for writer in tensors.python_writers.values()]
    # The other shapes of a call usually have the same side effects, so only the first is tried.
    kind = call.name, call.training, frozenset(change.name for change in changes)
    if changes and kind not in tensors.python_writers:
        tensors.python_writers[kind] = call
        pairs += [(call, reader) for reader in (call, *tensors.captured)]
    tensors.captured.append(call)
    for writer, reader in pairs:
        writing, reading = (tensors.retraceable.get(id(each)) for each in (writer, reader))
        if writing and reading and writing.cannot_affect(reading):
            continue
        if culprits := _culprits(tensors, writer, reader):
            diagnostics.add(_line_of(culprits[0], tensors, writer), _reason(culprits))
            return


def _reason(culprits: list[Change]) -> str:
    name = " or ".join(dict.fromkeys(change.name for change in culprits))
    if culprits[0].place.kind == "value":
        return (
            f"the call draws from or writes to {name}, which a brick would do only once. "
            "Draw with torch's own functions and no generator, and keep what changes in a buffer."
        )
    if culprits[0].place.kind == "autograd":
        return (
            f"the call leaves {name} with other hooks or another requires_grad, and the next call "
            "depends on that. Set them before building, or undo them before the call ends."
        )
    return (
        f"{name} changes here, in Python, and the next call uses it; a brick would keep "
        "its present value for ever. Make it a buffer with register_buffer, or an input. "
        "If it is set only once, run the model before building."
    )


def _culprits(tensors: ModelTensors, writer: Call, reader: Call) -> list[Change]:
    """The side effects of `writer` that `reader`'s results depend on."""
    expected, replica = _run(_fresh(tensors), reader), _fresh(tensors)
    # Imitate an optimizer step, which makes anything that the call cached from the weights stale.
    trained = [replica.tensors()[name] for name in writer.parameters or ()]
    moved = {id(each): each for each in trained if not isinstance(each, LazyTensor)}

    def differs(context: Callable[[], AbstractContextManager[Any]]) -> bool:
        # The replica does not put back a container that one of its calls has made.
        kept, left = replica.carried, {place: place.read() for place, _ in moving}
        _reset(replica, tensors, in_place=moved)
        try:
            return _differs(expected, replica, reader, context=context)
        finally:
            replica.carried = kept
            for place, contents in left.items():
                place.write(contents)

    try:
        with torch.inference_mode(False), torch.no_grad():
            for tensor in moved.values():
                tensor.mul_(0.875).add_(0.015625)
        _run(replica, writer, varied=True)
    except Exception:  # the model does not take the varied example
        replica = _fresh(tensors)
        _run(replica, writer)
    first = replica.changes
    try:
        _run(replica, writer)
    except Exception:
        return first
    moving, growth = replica.changes, _growth(replica)
    # An `Unknown` cannot replace an array's values, a generator's state or requires_grad.
    if restless := [c for c in moving if c.place.kind == "value" or c.key == "requires_grad"]:
        return restless
    lengths = Lengths(growth)
    distance = next((d for d in lengths.distances() if differs(partial(lengths.at, d))), None)
    if distance:
        return list({change.place: change for change in moving if change.place in growth}.values())
    if distance is None and not (moving and differs(partial(_with_unknown, moving))):
        return []
    return next(([c] for c in moving if differs(partial(_with_unknown, [c]))), first)


def _growth(replica: Replica) -> dict[Place, int]:
    """1 for each container that the last call made longer, and -1 for each that it made shorter."""
    by_container = {id(place.container): now for place, now in replica.carried.items()}
    growth = {}
    for place in {change.place for change in replica.changes if change.place.container is not None}:
        now = by_container.get(id(place.container), place.read())
        if difference := len(now) - len(replica.start.contents[place]):
            growth[place] = 1 if difference > 0 else -1
    return growth


def _with_unknown(changes: list[Change]) -> AbstractContextManager[None]:
    make_unknown(changes)
    return nullcontext()


def _reset(replica: Replica, tensors: ModelTensors, in_place: Container[int]) -> None:
    """Resets the replica's tensors to the model's values. Those `in_place` keep their memory."""
    replica.unbind()
    for name, tensor in replica.tensors().items():
        tensor.grad, own = None, _own(tensors, name)
        if isinstance(tensor, LazyTensor) and isinstance(own, LazyTensor):
            tensor.history = own.history
        elif id(tensor) in in_place:
            with torch.inference_mode(False), torch.no_grad():
                tensor.copy_(own)
        else:
            tensor.data = own


def _differs(expected: list[Any], replica: Replica, call: Call, **options: Any) -> bool:
    try:
        for found, wanted in zip(_run(replica, call, **options), expected, strict=True):
            if not _is_equal(found, wanted):  # which is usual, and many times faster to see
                torch.testing.assert_close(found, wanted, equal_nan=True)
    except Exception:
        return True
    return False


def _is_equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and a.dtype == b.dtype and torch.equal(a, b)


def _copy(tensor: Tensor) -> Tensor:
    """A copy of the tensor, or a digest if it is not in memory."""
    if isinstance(values := values_of(tensor), DeferredTensor):
        return torch.from_numpy(digest_of(values))
    return torch.tensor(values)


def _own(tensors: ModelTensors, name: str) -> Tensor:
    return stand_in(for_eager(tensors, name, tensors.values(name), out_of_core=tensors.is_large))


def _fresh(tensors: ModelTensors) -> Replica:
    return Replica(tensors, {name: _own(tensors, name) for name in tensors.by_name})


def _run(
    replica: Replica,
    call: Call,
    *,
    varied: bool = False,
    delay: float = 0.0,
    context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    seeded: list[int] | None = None,
) -> list[Any]:
    """Runs the call in eager, and returns copies of its outputs, state and gradients.

    Its seeded draws are added to `seeded`.
    """
    leaves = [_varied(leaf) if varied else leaf.clone() for leaf in call.arguments.tensors()]
    with (
        torch.inference_mode(False),
        replica.active(
            training=call.training, function=replica.originals.functions_behind(call)
        ) as model,
        running_out_of_core(replica.tensors().values()),
        CheckedOperands(),
        counter_randomness(torch.tensor([0, int(varied)])) as draws,
        replica.watched(Outside(delay)),
        context(),
    ):
        result = call.run(model, leaves)
    if seeded is not None:
        seeded += draws.seeded
    outputs: dict[str, Any] = {}
    flatten(result, "output", outputs)
    state = replica.tensors()
    gradients = [state[name].grad for name in call.parameters or ()]
    found = (*outputs.values(), *state.values(), *gradients)
    return [None if each is None else _copy(torch.as_tensor(each)) for each in found]


def _varied(leaf: Tensor) -> Tensor:
    """Different values of the same kind. Floats between 0 and 1 stay in that range."""
    if leaf.is_floating_point():
        return leaf * 0.75 + torch.linspace(0.05, 0.2, leaf.numel()).reshape(leaf.shape)
    return leaf.flatten().roll(1).reshape(leaf.shape)


def _line_of(change: Change, tensors: ModelTensors, call: Call) -> SourceLocation:
    """Steps through the model's code until it has made the change."""
    replica, found = _fresh(tensors), list[SourceLocation]()
    watched: list[Place] = []
    running: list[SourceLocation] = []  # the current line of each of the model's frames

    def step(frame: FrameType, event: str, _: Any) -> Any:
        if found or not is_model_code(frame.f_code.co_filename):
            return None
        names = (p.name(k) for p in watched for k in p.changed_keys(replica.start.contents[p]))
        if change.name in names:
            found.extend(running[-1:])
        if event != "call":
            running.pop()
        if event != "return":
            running.append(SourceLocation(frame.f_code.co_filename, frame.f_lineno))
        return step

    def watch() -> AbstractContextManager[None]:
        watched.extend(place for place in replica.start.contents if place.path == change.place.path)
        sys.settrace(step)
        return nullcontext()

    tracer = sys.gettrace()
    try:
        with suppress(Exception):  # the diagnostic holds even without its line
            _run(replica, call, context=watch)
    finally:
        sys.settrace(tracer)
    return found[0] if found else SourceLocation()


def clear_caches_of(finished: Recorder) -> None:
    """Clears every lru_cache that holds a fake tensor after the `finished` trace.

    Otherwise the next trace, or the user's own next call, would get that tensor.
    """
    # The search walks every object in the process, so it runs only if a traced tensor is alive.
    if not any(node.op == "call_function" for node in finished.still_held()):
        return
    kind = functools._lru_cache_wrapper
    for function in (each for each in gc.get_referrers(kind) if type(each) is kind):
        if any(map(is_fake, tree_leaves(gc.get_referents(function)))):
            function.cache_clear()
