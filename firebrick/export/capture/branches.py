"""Shows that a model which asks about its free sizes computes the same whatever the answer.

Libraries test `length > 1` to save work. So the call is traced for the other answers too. A branch
is harmless if the graph stays the same. Where it singles out a size of 1, it is enough that the two
graphs give the same numbers at that size. The same test shows whether an op's general path is right
where a remainder is 0.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from firebrick.export.capture.low_rank import STAND_INS, made_up_integers
from firebrick.export.dtypes import from_numpy
from firebrick.export.ops.autocast import is_half
from firebrick.export.pytrees import Arguments
from firebrick.export.replica import ModelTensors
from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic.formulas import Formula, grid, negated, value_at
from firebrick.export.symbolic.nodes import SYMBOLIC, at_call
from firebrick.export.symbolic.questions import Inquiry
from firebrick.export.symbolic.ranges import FreeSizeError, needing
from firebrick.export.torch_compat import aten
from firebrick.export.trace.tracer import outputs, placeholders, view_base, written_arguments
from firebrick.runtime import sizes
from firebrick.runtime.manifest import Tree


class Traced(NamedTuple):
    module: fx.GraphModule
    result: Tree
    differentiated: list[str]
    branches: Mapping[Formula, SourceLocation]


Retrace = Callable[[Arguments, Sequence[int]], Traced | None]

_MOST_PATHS = 16
_MOST_TRIED = 256  # values of a dimension, in search of a small call
_LARGEST_LOADED = 1 << 22  # elements
_KEPT = 1 << 12  # sums, to which a large result is reduced


def check_branches(
    first: Traced, inquiry: Inquiry, arguments: Arguments, tensors: ModelTensors, retrace: Retrace
) -> None:
    """Raises FreeSizeError unless the `first` graph is right for every call."""
    paths = [list(first.branches)]
    while call := _uncovered(paths, inquiry):
        untaken = [fact for fact in first.branches if not value_at(fact, call)]
        if len(paths) > _MOST_PATHS:
            raise refusal_of_branch(untaken[0], inquiry)
        other = retrace(arguments, call)
        facts = [*first.branches, *(other.branches if other else ())]
        path = [fact if value_at(fact, call) else negated(fact) for fact in facts]
        if not other or not set(other.branches) <= set(path) or outline(first) != outline(other):
            ones = {dim for fact in untaken for dim in fact.dims if call[dim.slot] == 1}
            path += [Formula("eq", (sizes.Size.of(dim), 1)) for dim in ones]
            small = _smallest(path, call, inquiry)
            if not ones or not _agree(first, small, arguments, tensors, retrace):
                raise refusal_of_branch(untaken[0], inquiry)
        paths.append(path)
    doubts = dict(inquiry.doubts)
    while doubts:
        fact, location = doubts.popitem()
        call = _smallest([negated(fact)], _uncovered([[fact]], inquiry) or inquiry.call, inquiry)
        if not _agree(first, call, arguments, tensors, retrace):
            raise _refusal(f"An op takes another path unless {fact}", location, fact, inquiry)
        doubts = {other: place for other, place in doubts.items() if value_at(other, call)}


def refusal_of_branch(fact: Formula, inquiry: Inquiry) -> FreeSizeError:
    reason = f"What the model does depends on whether {fact}"
    return _refusal(reason, inquiry.branches[fact], fact, inquiry)


def _refusal(
    reason: str, location: SourceLocation, fact: Formula, inquiry: Inquiry
) -> FreeSizeError:
    taken = fact if inquiry.holds_for_example(fact) else negated(fact)
    return needing(reason, location, taken, inquiry.dims)


def _uncovered(paths: Sequence[Sequence[Formula]], inquiry: Inquiry) -> list[int] | None:
    """The largest call that takes none of the paths."""
    dims = sorted(
        {dim for path in paths for fact in path for dim in fact.dims}, key=lambda d: d.slot
    )
    calls = grid(dims)
    left = np.ones(np.broadcast_shapes(*(axis.shape for axis in calls.values())), bool)
    for path in paths:
        left &= ~np.asarray(math.prod((value_at(fact, calls) for fact in path), start=1), bool)
    if not left.any():
        return None
    place = dict(zip(calls, np.argwhere(left)[-1], strict=True))
    return [
        int(calls[slot].flat[place[slot]]) if slot in calls else value
        for slot, value in enumerate(inquiry.call)
    ]


def _smallest(path: Sequence[Formula], call: Sequence[int], inquiry: Inquiry) -> list[int]:
    """A call on the same path that is cheap to run, with sizes that are unlike each other."""
    small = list(call)
    for slot, dim in enumerate(inquiry.dims):
        values = range(max(dim["min"], 2 + slot), call[slot])[:_MOST_TRIED]
        trials = ([*small[:slot], value, *small[slot + 1 :]] for value in values)
        small = next((t for t in trials if all(value_at(fact, t) for fact in path)), small)
    return small


def outline(traced: Traced) -> Any:
    """A value that is equal for two traces only if they compute the same."""
    return traced.result, traced.differentiated, _listing(traced.module)


def _listing(module: fx.GraphModule) -> list[Any]:
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}

    def key(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.dtype, value.shape, _bytes_of(value)
        if isinstance(value, SYMBOLIC):
            return value.node
        return numbers[value] if isinstance(value, fx.Node) else repr(value)

    return [
        key(operator.attrgetter(node.target)(module))
        if node.op == "get_attr"
        else (node.target, fx.node.map_aggregate((node.args, node.kwargs), key))
        for node in module.graph.nodes
    ]


def _bytes_of(constant: Tensor) -> bytes:
    return (
        constant.detach().resolve_conj().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    )


def _agree(
    first: Traced, call: list[int], arguments: Arguments, tensors: ModelTensors, retrace: Retrace
) -> bool:
    """Whether the graph gives what a trace of this very call gives."""
    fixed = [
        dim | {"min": size, "max": size, "example": size}
        for dim, size in zip(arguments.dims, call, strict=True)
    ]
    narrowed = arguments.with_sizes(fixed)
    narrowed = narrowed.with_sizes([], narrowed.shapes)
    if not (other := retrace(narrowed, [])) or other[1:3] != first[1:3]:
        return False
    is_coarse = any(is_half(node.meta.get("val")) for node in first.module.graph.nodes)
    given = list(map(_resized, arguments.tensors(), narrowed.shapes))
    # A mask of ones hides what a branch does with it. Zeros are valid indices and labels too.
    sparse = [
        x if x.is_floating_point() else x * _resized(torch.tensor([0, 1, 1]), x.shape).to(x)
        for x in given
    ]
    state, compared = _made_up_state(tensors), False
    # An input may be a count, which must not exceed the size of 1.
    small = [x if x.is_floating_point() or x.ndim else x.clamp(max=1).to(x) for x in given]
    for inputs in given, sparse, small:
        if compared and inputs is small:
            break
        found, expected = (_results(each, state, inputs, call) for each in (first, other))
        if found is None or expected is None:
            if found is not expected:
                return False
            continue
        if not _are_close(found, expected, 0.03 if is_coarse else 1e-4):
            return False
        compared = True
    return compared


def _resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut or repeated along each axis."""
    if x.ndim != len(shape):
        return _resized(x, [math.prod(shape)]).reshape(tuple(shape))
    for axis, size in enumerate(shape):
        x = x.index_select(axis, torch.arange(size) % max(x.shape[axis], 1))
    return x


def _made_up_state(tensors: ModelTensors) -> list[Tensor]:
    """Parameters are random, since zeros hide differences, and all lie in one block of memory."""
    in_groups = {
        name + suffix
        for name, form in tensors.quantized.items()
        for suffix in form.suffixes[:2]
        if form.in_groups
    }
    made_up = {
        name: x
        for name, x in tensors.by_name.items()
        if (x.numel() > _LARGEST_LOADED and name not in in_groups)
        or (x.is_floating_point() and isinstance(x, torch.nn.Parameter))
    }
    most = max((x.numel() for x in made_up.values()), default=0) + len(made_up)
    noise = torch.rand(most, generator=torch.Generator().manual_seed(0), dtype=torch.float32) - 0.5
    blocks: dict[Any, Tensor] = {}
    state: list[Tensor] = []
    for name, x in tensors.by_name.items():
        if name in in_groups:
            state.append(made_up_integers(x, len(state)))
            continue
        if name not in made_up:
            state.append(from_numpy(np.array(tensors.values(name))).to(x.dtype))
            continue
        scale = 4.0 ** -round(math.log(max(math.prod(x.shape[1:]), 1), 16))
        kind = x.dtype, scale if x.is_floating_point() else 200
        if kind not in blocks:
            blocks[kind] = (noise * (2 * kind[1])).to(x.dtype)
        start = len(state) % len(made_up)
        state.append(blocks[kind][start : start + x.numel()].view(x.shape))
    return state


def _results(
    traced: Traced, state: Sequence[Tensor], inputs: Sequence[Tensor], call: Sequence[int]
) -> list[Any] | None:
    """Each result's shape, dtype and a digest of its values. None if the graph raises."""
    nodes, wanted = traced.module.graph.nodes, outputs(traced.module.graph)
    sources = placeholders(traced.module.graph)
    key = torch.tensor([1.0, 2.0, 1.0], dtype=torch.float64).view(torch.int64)
    given = [*state, key[: sources[len(state)].meta["val"].numel()], *inputs]
    written = {view_base(each) for node in nodes for each in written_arguments(node)}
    values: dict[fx.Node, Any] = dict(zip(sources, given, strict=True))
    # Gradients are as large as the model, so each gives way to its digest at once.
    gradients = set(wanted[: len(wanted) - len(state)][::-1][: len(traced.differentiated)])
    digests: dict[fx.Node, Any] = {}
    users = {node: len(node.users) - (node in gradients) for node in nodes}
    for node in (node for node in nodes if node.op != "output"):
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(traced.module)
        if node.target in STAND_INS and not node.users:
            continue
        if node.op == "call_function":
            args, kwargs = at_call(fx.map_arg((node.args, node.kwargs), values.__getitem__), call)
            op = aten.reshape.default if node.target is aten.view.default else node.target
            try:
                values[node] = STAND_INS.get(op, op)(*args, **kwargs)
            except Exception:
                return None
        elif node in written:
            values[node] = values[node].detach().clone()
        if node in gradients:
            digests[node] = _digest(values[node])
        for each in node, *node.all_input_nodes:
            users[each] -= each is not node
            if not users[each]:
                del values[each]
    finals = zip(wanted[len(wanted) - len(state) :], sources, strict=False)
    unchanged = (old for new, old in finals if new is old and old not in written)
    digests |= {node: (sources.index(node), torch.empty(0)) for node in unchanged}
    return [digests.get(node) or _digest(values[node]) for node in wanted]


def _digest(x: Tensor) -> tuple[Any, Tensor]:
    flat = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).detach().flatten()
    # An odd count of sums keeps apart the elements of one column, whose gradients often cancel.
    whole = len(flat) // (_KEPT + 3) * (_KEPT + 3)
    sums = flat[:whole].view(-1, _KEPT + 3).sum(0, dtype=torch.float32)
    return (x.shape, x.dtype), torch.cat([sums.double(), flat[whole:].double()])


def _are_close(found: Sequence[Any], expected: Sequence[Any], tolerance: float) -> bool:
    pairs = [(a, b) for (_, a), (_, b) in zip(found, expected, strict=True) if len(b)]
    if [kind for kind, _ in found] != [kind for kind, _ in expected]:
        return False
    scales = [float(b.nan_to_num(0, 0, 0).abs().max()) for _, b in pairs]
    # A gradient that should be zero is rounding noise, so it is judged against the others.
    least = 0.01 * float(np.median([scale for scale in scales if scale] or [0]))
    return all(
        torch.allclose(a, b, rtol=0, atol=tolerance * max(scale, least), equal_nan=True)
        for (a, b), scale in zip(pairs, scales, strict=True)
    )
