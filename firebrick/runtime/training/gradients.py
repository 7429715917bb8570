"""One batch's gradient, taken whole or in micro-batches. Nothing here changes the state."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import InputError
from firebrick.runtime.execution.bound_program import BoundProgram, PagedProgram, Storages
from firebrick.runtime.execution.pieces import Piece, arguments_of, pieces_of
from firebrick.runtime.execution.pytrees import assemble
from firebrick.runtime.execution.shapes import table_for
from firebrick.runtime.format.arrays import placed_like
from firebrick.runtime.format.storage import Resident, Storage
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.results import Gradients
from firebrick.runtime.session import Session
from firebrick.runtime.system.threads import run_uninterrupted
from firebrick.runtime.training.objective_state import ObjectiveState

Take = Callable[[Storage, manifest.Slot], np.ndarray]
"""Reads one parameter's gradient out of its bucket's storage."""


class Differentiated(NamedTuple):
    bound_program: BoundProgram  # its arena has the new buffer values
    loss: float
    aux: Any
    is_squared: bool  # the workspace's sums of squares were filled in on the way


def differentiate(
    workspace: Workspace,
    objective: ObjectiveState,
    spec: manifest.Program,
    arrays: Sequence[np.ndarray],
    into: Storages | None,
) -> Differentiated:
    """Writes each bucket's gradient `into` its storage. With None, keeps only its squares."""
    session, loss_scale = objective.session, objective.loss_scale
    if into is not None and (split := workspace.rungs.split(spec)):
        return _in_micro_batches(session, workspace, spec, split, arrays, into, loss_scale)

    def keep(bucket: int, gradient: Resident) -> Callable[[], None] | None:
        workspace.kernels.square(bucket, gradient)
        return None if into is None else partial(gradient.send, 0, into[bucket], 0, gradient.size)

    bound_program = workspace.bound_program(spec)
    bound_program.fill(arrays, session.seed, session.counter + 1, loss_scale)
    is_paged = isinstance(bound_program, PagedProgram)
    bound_program.run(_storages(session), keep if is_paged else into)
    return Differentiated(bound_program, *bound_program.loss_and_aux(), is_paged)


def square(workspace: Workspace, buckets: Iterable[int], gradients: Storages) -> None:
    for bucket in buckets:
        workspace.kernels.square(bucket, gradients[bucket])


def named_gradients(
    workspace: Workspace,
    objective: ObjectiveState,
    spec: manifest.Program,
    arrays: Sequence[np.ndarray],
    take: Take,
) -> Gradients:
    state, buckets = objective.session.state, spec["gradients"]
    storages = workspace.gradients(buckets)
    _, loss, aux, is_squared = differentiate(workspace, objective, spec, arrays, storages)
    square(workspace, () if is_squared else buckets, storages)
    norm = math.sqrt(np.cumsum([*map(workspace.kernels.squared_norm, buckets)])[-1])
    slots = {s["name"]: (bucket, s) for bucket in buckets for s in state.buckets[bucket]["tensors"]}
    named = {key: slots[key] for key in state.manifest["state_keys"] if key in slots}
    gradients = {key: take(storages[bucket], slot) for key, (bucket, slot) in named.items()}
    return Gradients(loss, aux, norm, gradients)


def _storages(session: Session) -> Storages:
    """The state as the next batch sees it: with the buffers that accumulated batches wrote."""
    state = session.state
    return {**state.storages, **state.staged} if state.staged else state.storages


def _in_micro_batches(
    session: Session,
    workspace: Workspace,
    spec: manifest.Program,
    split: manifest.Split,
    arrays: Sequence[np.ndarray],
    into: Storages,
    loss_scale: float,
) -> Differentiated:
    pieces, arguments = _micro_batches(spec, split, arrays)
    total = sum(weights := _weights(session, workspace, split["weight"], arguments))
    shares = [weight / total if total else 1 / len(pieces) for weight in weights]

    def add(share: float, bucket: int, gradient: Resident) -> None:
        # A micro-batch with no weight has the loss 0 / 0.
        if share:
            run_uninterrupted(workspace.kernels.add(bucket, into[bucket], gradient, share))

    for bucket in spec["gradients"]:
        into[bucket].clear()
    table = table_for(spec, [array.shape for array in arrays])
    outputs = [np.empty(manifest.shape_at(kind, table), kind["dtype"]) for kind in spec["outputs"]]
    bound_program, loss = workspace.bound_program(split["gradient"]), 0.0
    for piece, given, share in zip(pieces, arguments, shares, strict=True):
        bound_program.fill(given, session.seed, session.counter + 1, loss_scale)
        bound_program.run(_storages(session), partial(add, share))
        own, *aux = bound_program.outputs()
        loss += share and share * own.item()
        for whole, rows in zip(outputs[1:], aux, strict=True):
            whole[piece.rows] = np.asarray(rows)
    joined = assemble(spec["result"], [loss, *placed_like(outputs[1:], arrays)])[1]
    return Differentiated(bound_program, loss, joined, False)


def batch_weight(
    workspace: Workspace, session: Session, spec: manifest.Program, arrays: Sequence[np.ndarray]
) -> float:
    """The loss's denominator, for a program that has a `manifest.weight_program`."""
    if "weight" in spec:
        return _weights(session, workspace, spec["weight"], [arrays])[0]
    split = spec["splits"][0]
    _, arguments = _micro_batches(spec, split, arrays)
    return sum(_weights(session, workspace, split["weight"], arguments))


def _micro_batches(
    spec: manifest.Program, split: manifest.Split, arrays: Sequence[np.ndarray]
) -> tuple[list[Piece], list[list[np.ndarray]]]:
    """The pieces, and each one's arguments."""
    pieces = pieces_of(spec, split, [array.shape for array in arrays])
    return pieces, [arguments_of(spec, split["axis"], piece, arrays) for piece in pieces]


def _weights(
    session: Session,
    workspace: Workspace,
    program: manifest.Program,
    pieces: Sequence[Sequence[np.ndarray]],
) -> list[float]:
    bound_program, weights = workspace.bound_program(program), []
    for piece in pieces:
        bound_program.fill(piece, session.seed, session.counter + 1)
        bound_program.run(_storages(session))
        weights.append(bound_program.outputs()[0].item())
    if not all(0 <= weight < math.inf for weight in weights):
        raise InputError(f"batch_weight gave {weights}; each must be finite and at least 0.")
    return weights
