"""Lowers a recipe's graphs to programs in the kernel IR, which read and write its tensors."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from torch import fx

from firebrick.compile.events import stage
from firebrick.compile.ir.expressions import INT64, Buffer
from firebrick.compile.ir.program import Kind, Program
from firebrick.compile.lowering.commit import commit_kernels
from firebrick.compile.lowering.context import LoweringContext
from firebrick.compile.lowering.graph import lower_graph, type_of
from firebrick.compile.lowering.in_place import commit_in_place
from firebrick.compile.lowering.scattering import write_marked
from firebrick.compile.lowering.values import LazyValue
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.dtypes import as_reals
from firebrick.export.export import Exported, ExportedEntry, ExportedObjective
from firebrick.export.program import FlatProgram
from firebrick.runtime import manifest

TensorPlaces = Mapping[str, tuple[int, manifest.Slot]]
"""Each tensor's bucket, and its slot there."""


@dataclass(eq=False)
class Lowered:
    flat: FlatProgram
    program: Program  # for a CPU
    for_gpu: Callable[[], Program]  # the same one, unless a rule would choose otherwise there
    checks: list[manifest.Check]  # what each of the program's flags means


def lower_recipe(
    exported: Exported,
    places: TensorPlaces,
    frozen: Mapping[int, frozenset[int]],
    diagnostics: Diagnostics,
    *,
    tf32: bool,
) -> list[Lowered]:
    """Raises UnsupportedError with all that tracing and lowering have found.

    Training does not need an objective's `evaluate`. If only that fails, `exported` gets the reason
    in its place. `frozen` has the buckets whose weights will be packed, by the ids of the graphs.
    """
    lowered: dict[int, Lowered] = {}
    for name, entry, optional in _entries(exported):
        found, new = Diagnostics() if optional else diagnostics, {}
        for label, flat in _programs(name, entry):
            packed = frozen.get(id(flat), frozenset())
            if id(flat) not in lowered and (
                each := lower_program(label, flat, places, found, packed, tf32=tf32)
            ):
                new[id(flat)] = each
        if optional and found:
            optional.evaluate = found.report()
        else:
            lowered |= new
    diagnostics.raise_if_any()
    return list(lowered.values())


def named_graphs(exported: Exported) -> dict[str, fx.Graph]:
    """The traced graphs, by the names that their programs will have."""
    programs = (_programs(name, entry) for name, entry, _ in _entries(exported))
    return {name: flat.graph for each in programs for name, flat in each}


def _entries(exported: Exported) -> Iterator[tuple[str, ExportedEntry, ExportedObjective | None]]:
    """Each entry point by name. An objective's `evaluate` comes with that objective."""
    for name, objective in exported.objectives.items():
        yield f"gradient.{name}", objective.gradient, None
        if not isinstance(objective.evaluate, str):
            yield f"evaluate.{name}", objective.evaluate, objective
    if exported.predict:
        yield "predict", exported.predict, None
    for name, method in exported.methods.items():
        yield f"method.{name}", method, None


def _programs(name: str, entry: ExportedEntry) -> Iterator[tuple[str, FlatProgram]]:
    """An entry has a program for each of its shapes, with those of its micro-batches and weight."""
    for number, flat in enumerate(entry.programs):
        own = f"{name}.shape{number}" if len(entry.programs) > 1 else name
        yield own, flat
        for split in entry.splits.get(number, ()):
            yield f"{own}.split{split.count}.weight", split.weight
            yield f"{own}.split{split.count}", split.gradient
        for weight in entry.weights[number : number + 1]:
            yield f"{own}.weight", weight


def lower_program(
    name: str,
    flat: FlatProgram,
    places: TensorPlaces,
    diagnostics: Diagnostics,
    frozen: frozenset[int] = frozenset(),
    *,
    tf32: bool = False,
) -> Lowered | None:
    """None if the graph has an op that cannot be lowered."""
    context = LoweringContext()
    if not (program := _lowered(context, name, flat, places, diagnostics, frozen)):
        return None
    checks, suits_any = context.checks, context.suits_any

    @cache
    def for_gpu() -> Program:
        if suits_any:
            return program
        again, found = LoweringContext(on_gpu=True, tf32=tf32), Diagnostics()
        other = _lowered(again, f"{name}.gpu", flat, places, found, frozenset())
        found.raise_if_any()
        assert other and again.checks == checks, name
        return replace(other, kind=Kind.GPU)

    return Lowered(flat, program, for_gpu, checks)


def _lowered(
    context: LoweringContext,
    name: str,
    flat: FlatProgram,
    places: TensorPlaces,
    diagnostics: Diagnostics,
    frozen: frozenset[int],
) -> Program | None:
    with stage("lower", name) as event:
        before = len(diagnostics)
        state = {key: _placed(manifest.STATE, places[key]) for key in flat.state | flat.writes}
        context.frozen = {state[key].load.buffer for key in state if places[key][0] in frozen}
        inputs = {node: _scratch(context, node) for node in (flat.key, *flat.inputs)}
        outputs = [_scratch(context, node) for node in flat.outputs]
        destinations = defaultdict(list)
        for node, output in zip(flat.outputs, outputs, strict=True):
            destinations[node].append(output)
        for key, node in flat.gradients.items():
            destinations[node].append(_placed(manifest.GRADIENT, places[key]))
        tensors = Counter(bucket for bucket, _ in places.values())  # in each bucket

        def deliver(node: fx.Node, value: LazyValue) -> LazyValue:
            for destination in destinations.get(node, ()):
                place = destination.load.buffer.place
                is_alone = place and tensors[place[1]] == 1
                if not (is_alone and write_marked(context, destination, value)):
                    value = context.write(destination, value)
            return value

        sources = inputs | {node: state[key] for key, node in flat.state.items()}
        values = lower_graph(context, flat.graph, sources, diagnostics, deliver)
        results = (*destinations, *flat.writes.values())
        if len(diagnostics) > before or any(values[node] is None for node in results):
            return None
        commit = [
            kernel
            for key, node in flat.writes.items()
            for kernel in commit_kernels(context, state[key], values[node])
        ]
        random_key, *given = _buffers(inputs.values())
        program = Program(
            name,
            inputs=given,
            outputs=_buffers(outputs),
            flags=context.flags,
            main=context.statements,
            commit=commit,
            key=random_key if flat.key.users else None,
            sizes=Buffer(INT64, len(flat.dims)) if flat.dims else None,
            disposable=frozenset(_buffers(state[key] for key in flat.disposable)),
            marks=context.marks,
            halves=context.halves,
            frozen=frozen,
            trains=flat.trains,
        )
        event.result = program = commit_in_place(program)
    return program


def _placed(kind: str, place: tuple[int, manifest.Slot]) -> LazyValue:
    bucket, slot = place
    shape, dtype = as_reals(slot["shape"], np.dtype(slot["dtype"]))
    return LazyValue.over(Buffer(dtype, math.prod(shape), (kind, bucket, slot["offset"])), shape)


def _scratch(context: LoweringContext, node: fx.Node) -> LazyValue:
    kind = type_of(node.meta["val"])
    return context.allocate(kind.shape, kind.dtype)


def _buffers(values: Iterable[LazyValue]) -> list[Buffer]:
    return [value.load.buffer for value in values]
