"""One flat graph to one program: lower it, fuse it, plan its memory and describe it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import fx

from firebrick.compile.ir.costs import operations
from firebrick.compile.ir.dispatches import Dispatch, StructuralKeys, shared_lifetimes
from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import Statement
from firebrick.compile.lowering.commit import commit_kernels
from firebrick.compile.lowering.context import LoweringContext
from firebrick.compile.lowering.graph import lower_graph, type_of
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.passes.buffer_reuse import in_place
from firebrick.compile.passes.pass_list import optimise
from firebrick.compile.passes.recompute import recomputing
from firebrick.compile.planning.layout import Layout
from firebrick.compile.planning.segments import SegmentFunctions, cut
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.dtypes import as_reals, numpy_dtype
from firebrick.export.program import FlatProgram
from firebrick.runtime import manifest
from firebrick.runtime.execution.packing import pack

# A second schedule lengthens the build, so it has to save this many bytes.
LEAST_RECOMPUTE_SAVING = 64 << 10
# Each call wakes the thread pool and is woken by it, so short segments are also compiled as one.
MOST_JOINED_DISPATCHES, LONG_SEGMENT_OPERATIONS = 512, 10**9


@dataclass
class _Interface:
    """The scratch buffers that the runtime fills and reads."""

    key: Buffer | None
    inputs: list[Buffer]
    outputs: list[Buffer]
    flags: Buffer

    @property
    def filled(self) -> list[Buffer]:
        return [self.key, *self.inputs] if self.key else self.inputs

    @property
    def read(self) -> list[Buffer]:
        return [*self.outputs, self.flags]


class _Plan:
    """Dispatches in segments, with a place in the arena for every scratch buffer."""

    def __init__(
        self, main: list[Dispatch], commit: list[Dispatch], ends: _Interface, *, joins: bool = False
    ) -> None:
        pinned = {*ends.filled, *ends.read, *(buffer for each in commit for buffer in each.reads)}
        self._ends, self._main, self._commit = ends, cut(in_place(main, pinned)), cut(commit)
        every = [each for segment in self._main for each in segment]
        self._joined = [every] if joins and _is_worth_joining(self._main) else []
        ways = [way + self._commit for way in (self._main, self._joined) if way]
        blocks = shared_lifetimes(ways or [self._commit], ends.filled, ends.read)
        offsets, self.size = pack(list(blocks.values()))
        self._arena = dict(zip(blocks, offsets, strict=True))

    def schedule(self, functions: SegmentFunctions) -> manifest.Schedule:
        arena, ends = self._arena, self._ends
        return {
            "scratch_size": self.size,
            "inputs": [arena[buffer] for buffer in ends.inputs],
            "outputs": [arena[buffer] for buffer in ends.outputs],
            "key": arena[ends.key] if ends.key else None,
            "flags": arena[ends.flags],
            "segments": [functions.call(segment, arena) for segment in self._main],
            "joined": [functions.call(segment, arena) for segment in self._joined],
            "commit": [functions.call(segment, arena) for segment in self._commit],
        }


class Programs:
    """Lowers a brick's programs, which share their kernels and segments."""

    def __init__(self, layout: Layout) -> None:
        self.functions, self.structural_keys, self._layout = (
            SegmentFunctions(),
            StructuralKeys(),
            layout,
        )

    def lower(self, flat: FlatProgram, diagnostics: Diagnostics) -> manifest.Program | None:
        """None if something had to be refused."""
        context, before = LoweringContext(), len(diagnostics)
        state = {key: self._placed(manifest.STATE, key) for key in flat.state | flat.writes}
        inputs = {node: _scratch(context, node) for node in (flat.key, *flat.inputs)}
        outputs = [_scratch(context, node) for node in flat.outputs]
        destinations = defaultdict(list)
        for node, output in zip(flat.outputs, outputs, strict=True):
            destinations[node].append(output)
        for key, node in flat.gradients.items():
            destinations[node].append(self._placed(manifest.GRADIENT, key))

        def deliver(node: fx.Node, array: LazyValue) -> LazyValue:
            for destination in destinations.get(node, ()):
                array = context.write(destination, array)
            return array

        sources = inputs | {node: state[key] for key, node in flat.state.items()}
        values = lower_graph(context, flat.graph, sources, diagnostics, deliver)
        results = (*destinations, *flat.writes.values())
        if len(diagnostics) > before or any(values[node] is None for node in results):
            return None
        commit = self.structural_keys.dispatches(
            kernel
            for key, node in flat.writes.items()
            for kernel in commit_kernels(context, state[key], values[node])
        )
        seed, *given = _buffers(inputs.values())
        ends = _Interface(seed if flat.key.users else None, given, _buffers(outputs), context.flags)
        kept = [*ends.read, *(buffer for each in commit for buffer in each.reads)]
        main = self.structural_keys.dispatches(_finished(context, kept))
        plain, recompute = _Plan(main, commit, ends, joins=True), None
        if flat.gradients and plain.size > LEAST_RECOMPUTE_SAVING:
            lean = _Plan(recomputing(main, ends.outputs[0], ends.filled, kept), commit, ends)
            recompute = lean if lean.size <= plain.size - LEAST_RECOMPUTE_SAVING else None
        read = {buffer for each in main for buffer in each.reads}
        taken = _types(flat.signature.input_names, flat.inputs)
        return {
            "arguments": flat.signature.arguments,
            "inputs": taken[: len(taken) - flat.controls],
            "controls": taken[len(taken) - flat.controls :],
            "result": flat.signature.result,
            "outputs": _types(flat.signature.output_names, flat.outputs),
            "reads": self._buckets(key for key in state if state[key].load.buffer in read),
            "gradients": self._buckets(flat.gradients),
            "writes": self._buckets(flat.writes),
            "checks": context.checks,
            "schedule": plain.schedule(self.functions),
            "recompute": recompute.schedule(self.functions) if recompute else None,
            "splits": [],
            "half": flat.half,
            "scales_loss": flat.scales_loss,
        }

    def _placed(self, kind: str, name: str) -> LazyValue:
        index, slot = self._layout.places[name]
        shape, dtype = as_reals(slot["shape"], np.dtype(slot["dtype"]))
        return LazyValue.over(
            Buffer(dtype, int(np.prod(shape)), (kind, index, slot["offset"])), shape
        )

    def _buckets(self, names: Iterable[str]) -> list[int]:
        return sorted({self._layout.places[name][0] for name in names})


def _is_worth_joining(segments: Sequence[Sequence[Dispatch]]) -> bool:
    statements = [each.statement for segment in segments for each in segment]
    is_few = len(segments) > 1 and len(statements) <= MOST_JOINED_DISPATCHES
    return is_few and sum(map(operations, statements)) < len(segments) * LONG_SEGMENT_OPERATIONS


def _finished(context: LoweringContext, kept: Sequence[Buffer]) -> list[Statement]:
    """Clear the flags, and then run what leads to a gradient or to a `kept` buffer."""
    clearing = LoweringContext()
    flags = LazyValue.over(context.flags, (context.flags.size,))
    clearing.write(flags, LazyValue.full(flags.shape, False, flags.dtype))
    return clearing.statements + optimise(context.statements, set(kept))


def _scratch(context: LoweringContext, node: fx.Node) -> LazyValue:
    kind = type_of(node.meta["val"])
    return context.allocate(kind.shape, kind.dtype)


def _buffers(arrays: Iterable[LazyValue]) -> list[Buffer]:
    return [array.load.buffer for array in arrays]


def _types(names: Sequence[str], nodes: Sequence[fx.Node]) -> list[manifest.Tensor]:
    return [
        {"name": name, "dtype": numpy_dtype(value.dtype).name, "shape": list(value.shape)}
        for name, value in zip(names, (node.meta["val"] for node in nodes), strict=True)
    ]
