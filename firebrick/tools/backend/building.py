"""Compiles the two halves of a joint graph.

Both are lowered in one context, so the backward pass sees the forward one's views, layouts and
formulas, as it does in a brick. The buffers that it reads are *saved*: they outlive the forward
pass in that call's arena, its *frame*.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypedDict

from torch import fx

from firebrick.compile.ir.dispatches import StructuralKeys
from firebrick.compile.ir.expressions import INT64, Buffer
from firebrick.compile.ir.kernel import Statement
from firebrick.compile.ir.program import Program, dispatches_of
from firebrick.compile.iree.compiler import compile_module
from firebrick.compile.iree.module import IreeModule
from firebrick.compile.lowering.context import LoweringContext
from firebrick.compile.lowering.graph import lower_graph, type_of
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.passes.dce import remove_dead_code
from firebrick.compile.passes.pass_list import Optimised, optimise
from firebrick.compile.planning.arena import plan
from firebrick.compile.planning.segments import SegmentFunctions
from firebrick.compile.targets import resolve_targets
from firebrick.export.diagnostics import Diagnostics
from firebrick.runtime import manifest
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.manifest import CPU, GRADIENT, STATE
from firebrick.tools.backend.splitting import Half, Split
from firebrick.tools.backend.tracing import Joint, Port

FRAME = -1
"""The bucket of STATE that is the frame. Any other is the input with that number."""
# A smaller result is copied out of the arena. A larger one is a bucket of GRADIENT, by itself.
LEAST_OWN_BYTES = 64 << 10


class Description(TypedDict):
    """How to run one half. Inputs are the joint graph's, and then its cotangents."""

    schedule: manifest.Schedule
    copied: list[int]  # the inputs that have the schedule's offsets
    bound: list[int]  # the inputs that it reads in place
    results: list[int]  # all that it gives, by the number of the result or of the argument
    small: list[int]  # those of them that have the schedule's offsets
    checks: int
    threaded: list[str]
    gains: dict[str, Any]
    # Of a forward half: each saved buffer's number and offset, and the inputs that must be kept.
    saved: list[tuple[int, int]]
    kept: list[int]


class Built(NamedTuple):
    description: Description
    code: bytes


def build_forward(joint: Joint) -> Built:
    lowering = _Lowering(joint)
    forward, saved, kept = lowering.forward, [], []
    if joint.cotangents:
        backward = remove_dead_code(lowering.backward(joint.cotangents).program)
        saved, kept = lowering.saved_by(backward), _bound_inputs(backward, len(joint.inputs))
    program = replace(forward.program, outputs=[*forward.program.outputs, *saved])
    built = _compiled(joint, forward, optimise(program).fast)
    offsets = built.description["schedule"]["outputs"][len(forward.small) :]
    numbers = [lowering.numbers[buffer] for buffer in saved]
    built.description.update({"saved": list(zip(numbers, offsets, strict=True)), "kept": kept})
    return built


def build_backward(joint: Joint, forward: Description, given: Collection[int]) -> Built:
    """For when the results numbered `given` have a gradient."""
    lowering, offsets = _Lowering(joint), dict(forward["saved"])
    backward = lowering.backward(given)
    program = remove_dead_code(backward.program)
    saved, kept = lowering.saved_by(program), _bound_inputs(program, len(joint.inputs))
    if any(lowering.numbers[each] not in offsets for each in saved) or set(kept) - {
        *forward["kept"]
    }:
        raise UnsupportedError("its backward pass needs a value that was not saved.")
    fast = optimise(replace(program, inputs=[*program.inputs, *saved])).fast
    if any(not set(each.writes).isdisjoint(saved) for each in fast.main):
        raise UnsupportedError("its backward pass would overwrite a saved value.")
    in_frame = {
        each: Buffer(each.dtype, each.size, (STATE, FRAME, offsets[lowering.numbers[each]]))
        for each in saved
    }
    main = [each.renamed(in_frame) for each in dispatches_of(fast.main)]
    return _compiled(joint, backward, replace(fast, inputs=program.inputs, main=main))


class _Lowered(NamedTuple):
    program: Program
    copied: list[int]
    results: list[int]
    small: list[int]


class _Lowering:
    """Lowers the forward half at once. `numbers` counts its buffers alike in every process."""

    def __init__(self, joint: Joint) -> None:
        self._joint, self._split, self._context = joint, Split(joint), LoweringContext()
        self._values: dict[fx.Node, Any] = {}
        ports = dict(enumerate(joint.inputs))
        self.forward = self._lowered("forward", self._split.forward(), ports)
        program = self.forward.program
        used = (buffer for statement in program.main for buffer in statement.buffers)
        own = dict.fromkeys(each for each in (*program.inputs, *used) if not each.place)
        own.pop(program.flags, None)
        self.numbers = {buffer: number for number, buffer in enumerate(own)}

    def backward(self, given: Collection[int]) -> _Lowered:
        """Call it only once."""
        joint = self._joint
        ports = {len(joint.inputs) + number: joint.cotangents[number] for number in given}
        return self._lowered("backward", self._split.backward(given), ports)

    def saved_by(self, backward: Program) -> list[Buffer]:
        reads = {buffer for statement in backward.main for buffer in statement.reads}
        return [buffer for buffer in self.numbers if buffer in reads]

    def _lowered(self, name: str, half: Half, ports: Mapping[int, Port]) -> _Lowered:
        context, diagnostics = self._context, Diagnostics()
        context.statements = list[Statement]()
        ports = {n: x for n, x in ports.items() if x.node in half.nodes and x.node.users}
        inputs = {
            n: _value(x.node, (STATE, n, 0) if x.is_bound else None) for n, x in ports.items()
        }
        self._values |= {ports[number].node: value for number, value in inputs.items()}
        results, destinations = dict[int, LazyValue](), defaultdict(list)
        for number, node in half.results.items():
            is_large = _value(node, None).load.buffer.byte_size >= LEAST_OWN_BYTES
            results[number] = _value(node, (GRADIENT, number, 0) if is_large else None)
            destinations[node].append(results[number])
        is_last = name == "backward" or not self._joint.cotangents
        deliver = partial(_deliver, context, destinations, is_last)
        sources = {new: self._values[old] for old, new in half.nodes.items() if old in self._values}
        values = lower_graph(context, half.graph, sources, diagnostics, deliver)
        diagnostics.raise_if_any()
        self._values |= {old: values[new] for old, new in half.nodes.items()}
        copied, small = _in_arena(inputs), _in_arena(results)
        dims = self._joint.dims
        program = Program(
            name,
            inputs=list(copied.values()),
            outputs=list(small.values()),
            flags=context.flags,
            main=context.statements,
            sizes=Buffer(INT64, len(dims)) if dims else None,
            structural_keys=StructuralKeys(),
        )
        return _Lowered(program, list(copied), list(results), list(small))


def _value(node: fx.Node, place: tuple[str, int, int] | None) -> LazyValue:
    kind = type_of(node.meta["val"])
    return LazyValue.over(Buffer(kind.dtype, math.prod(kind.shape), place), kind.shape)


def _in_arena(values: Mapping[int, LazyValue]) -> dict[int, Buffer]:
    return {n: value.load.buffer for n, value in values.items() if not value.load.buffer.place}


def _deliver(
    context: LoweringContext,
    destinations: Mapping[fx.Node, Sequence[LazyValue]],
    is_last: bool,
    node: fx.Node,
    value: LazyValue,
) -> LazyValue:
    """The caller may write to a result, so a backward pass that is yet to come reads a copy."""
    for destination in destinations.get(node, ()):
        if is_last:
            value = context.write(destination, value)
        else:
            value = context.stored(value)
            context.write(destination, value)
    return value


def _bound_inputs(program: Program, below: float = math.inf) -> list[int]:
    places = {buffer.place for each in program.main for buffer in each.reads}
    return sorted(x[1] for x in places if x and x[0] == STATE and FRAME < x[1] < below)


def _compiled(joint: Joint, lowered: _Lowered, program: Program) -> Built:
    functions = SegmentFunctions({})
    schedule = plan(Optimised(program, lambda: program), functions).schedule
    # Nothing is paged, so only one way to cut the program is compiled.
    schedule["segments"], schedule["joined"] = manifest.fastest_segments(schedule), []
    called = {segment["function"] for segment in schedule["segments"]}
    (target,) = resolve_targets([CPU])
    target = target.needed_for(joint.half)
    module = IreeModule(target.unit, program.structural_keys)
    for function in functions.finish():
        if function.name in called:
            module.add_segment(function)
    description: Description = {
        "schedule": schedule,
        "copied": lowered.copied,
        "bound": _bound_inputs(program),
        "results": lowered.results,
        "small": lowered.small,
        "checks": program.flags.size,
        "threaded": module.threaded,
        "gains": module.gains,
        "saved": [],
        "kept": [],
    }
    return Built(description, compile_module(module.text(), target))
