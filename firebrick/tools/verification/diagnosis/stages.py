"""Runs a call's graph as it stands after each stage of the build: traced, decomposed, compiled."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from firebrick.compile.lowering.graph import is_primitive
from firebrick.compile.pipeline import compile_recipe
from firebrick.export.capture.capture import Capture, Signature
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.export import export_recipe
from firebrick.export.program import FlatProgram
from firebrick.export.recipe import Recipe
from firebrick.export.tensors.deferred import Values
from firebrick.export.trace import tracer
from firebrick.runtime.manifest import FreeDim
from firebrick.runtime.model import Model
from firebrick.runtime.sizes import Dim
from firebrick.tools.verification.batches import table_of
from firebrick.tools.verification.diagnosis.bisect import Piece, evaluate
from firebrick.tools.verification.observation import Key, Observation
from firebrick.tools.verification.reference.eager import Situation
from firebrick.tools.verification.states import poisoned


@dataclass
class StageGraph:
    """A graph, the values of its inputs, and the node for each tensor that verify compares."""

    sources: dict[Any, Any]  # by node, and then by free dimension
    results: dict[Key, fx.Node]

    def observe(self, situation: Situation, keys: Sequence[Key]) -> Observation:
        present = [key for key in keys if key in self.results]
        values = evaluate([self.results[key] for key in present], self.sources)
        found = {key: situation.state[key[1]] for key in keys if key[0] == "buffer"}
        found |= {key: value.numpy(force=True) for key, value in zip(present, values, strict=True)}
        return Observation(found)


def captured_stage(captured: Capture, situation: Situation) -> StageGraph:
    graph = captured.module.graph
    state = [torch.tensor(situation.state[name]) for name in captured.state]
    values = [*state, torch.tensor(situation.key), *_inputs(situation)]
    sources: dict[Any, Any] = dict(zip(tracer.placeholders(graph), values, strict=True))
    sources |= _table(situation)
    for node in graph.find_nodes(op="get_attr"):
        sources[node] = operator.attrgetter(node.target)(captured.module)
    keys = _output_keys(captured.signature, situation)
    keys += [("gradient", name) for name in captured.gradients]
    keys += [("buffer", name) for name in captured.state]
    return StageGraph(sources, dict(zip(keys, tracer.outputs(graph), strict=True)))


def flat_stage(flat: FlatProgram, situation: Situation) -> StageGraph:
    results = dict(zip(_output_keys(flat.signature, situation), flat.outputs, strict=True))
    results |= {("gradient", name): node for name, node in flat.gradients.items()}
    results |= {("buffer", name): node for name, node in flat.writes.items()}
    sources = _flat_sources(flat, situation.state, situation.key, _inputs(situation))
    return StageGraph(sources | _table(situation), results)


def decomposed(piece: Piece) -> Piece:
    """The piece after decomposition into primitives."""
    diagnostics = Diagnostics()
    exported = export_recipe(_recipe(piece), is_primitive, diagnostics)
    diagnostics.raise_if_any()
    (flat,) = exported.programs()
    sources = _flat_sources(flat, {}, (0, 0), piece.tensors())
    sources |= _by_dim(flat.dims, [dim["example"] for dim in flat.dims])
    return Piece.cut(list(flat.graph.nodes), flat.outputs, sources)


def run_decomposed(piece: Piece, threads: int) -> list[np.ndarray]:
    return run_eager(decomposed(piece))


def run_compiled(piece: Piece, threads: int) -> list[np.ndarray]:
    with Model(compile_recipe(_recipe(piece), ["cpu"], cache=False), threads) as model:
        return poisoned(model).predict(*piece.tensors())


def run_eager(piece: Piece) -> list[np.ndarray]:
    return [value.numpy(force=True) for value in piece.module()(*piece.tensors())]


def _recipe(piece: Piece) -> Recipe:
    free = piece.free_inputs
    shapes = free.dynamic_shapes() if free else None
    return Recipe(piece.module(), piece.tensors(), dynamic_shapes=shapes)


def _table(situation: Situation) -> dict[Dim, int]:
    arguments = situation.call.arguments
    return _by_dim(arguments.dims, table_of(arguments, situation.leaves) or ())


def _by_dim(dims: Sequence[FreeDim], table: Sequence[int]) -> dict[Dim, int]:
    keys = (Dim(dim["name"], dim["min"], dim["max"], slot) for slot, dim in enumerate(dims))
    return dict(zip(keys, table, strict=True))


def _flat_sources(
    flat: FlatProgram,
    state: Mapping[str, Values],
    key: tuple[int, int],
    inputs: Sequence[Tensor],
) -> dict[Any, Any]:
    arrays = {**state, **flat.constants}
    sources = {node: torch.tensor(np.asarray(arrays[name])) for name, node in flat.state.items()}
    return sources | {flat.key: torch.tensor(key)} | dict(zip(flat.inputs, inputs, strict=True))


def _inputs(situation: Situation) -> list[Tensor]:
    pairs = zip(situation.leaves, situation.call.arguments.tensors(), strict=True)
    return [torch.as_tensor(leaf, dtype=like.dtype).contiguous().clone() for leaf, like in pairs]


def _output_keys(signature: Signature, situation: Situation) -> list[Key]:
    if not situation.call.is_loss:
        return [("output", name) for name in signature.output_names]
    aux = (name.replace("output[1]", "aux", 1) for name in signature.output_names[1:])
    return [("loss", "loss"), *(("output", name) for name in aux)]
