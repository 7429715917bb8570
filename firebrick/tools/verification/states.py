"""Opens a brick for checking, and reads its state. One too large to check in memory is paged."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from firebrick.export.capture.out_of_core import for_eager
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.deferred import StoredTensor, Values, ranges, read
from firebrick.runtime.execution.layout import Footprints, total
from firebrick.runtime.format.brick import Brick
from firebrick.runtime.format.quantized import is_grouped
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.manifest import (
    CPU,
    Manifest,
    Program,
    Slot,
    Table,
    byte_size,
    entries,
    table_at,
)
from firebrick.runtime.memory.ladder import PAGE, RECOMPUTE
from firebrick.runtime.model import Model, poison_arenas, session_of
from firebrick.runtime.state.edits import quantized_parts
from firebrick.runtime.state.growing import grown_size
from firebrick.runtime.system.detect import available_memory
from firebrick.tools.verification import mapped_memory
from firebrick.tools.verification.short_caches import CHECKED_TOKENS, first_tokens

# An in-memory check holds this many copies of the weights (gradients, moments, float64) and of the
# scratch.
_WEIGHT_COPIES, _SCRATCH_COPIES = 24, 8
# From this many bytes of weights, those copies are in mapped memory, and the process holds fewer.
MAPPED_FROM = 128 << 20
_MAPPED_WEIGHT_COPIES, _MAPPED_SCRATCH_COPIES = 4, 3
# A check of more bytes of weights than this takes minutes, unless all its copies fit in memory.
MOST_STREAMED = 1 << 30
# A paged check recomputes activations beyond this many bytes.
_MOST_SCRATCH = 64 << 20


def fits_in_memory(manifest: Manifest) -> bool:
    """Whether every copy fits, be it in the process or in the system's file cache."""
    needed = _WEIGHT_COPIES * weights_of(manifest) + _SCRATCH_COPIES * most_scratch(manifest)
    return needed < available_memory()


def _fits_mapped(manifest: Manifest) -> bool:
    weights = weights_of(manifest)
    needed = _MAPPED_WEIGHT_COPIES * weights + _MAPPED_SCRATCH_COPIES * most_scratch(manifest)
    return MAPPED_FROM <= weights <= MOST_STREAMED and needed < available_memory()


def weights_of(manifest: Manifest) -> int:
    """The bytes that eager holds. It has a weight in groups as float32."""
    slots = {slot["name"]: slot for bucket in manifest["spans"] for slot in bucket["tensors"]}
    size = sum(
        grown_size(bucket, CHECKED_TOKENS) if bucket.get("grows") else bucket["size"]
        for bucket in manifest["spans"]
    )
    for name in slots:
        if is_grouped(names := quantized_parts(manifest, name)):
            sizes = [byte_size(slots[each]) for each in names]
            size += sizes[-2] * sizes[-1] // 4 - sum(sizes)
    return size


def has_room_for(scratch: int) -> bool:
    """Whether the memory that is left holds the check of a call with this many bytes of scratch."""
    return _SCRATCH_COPIES * scratch < available_memory()


def is_out_of_core(manifest: Manifest, originals: ModelTensors) -> bool:
    """Whether the check runs out of core, with the brick paged and eager's weights read lazily."""
    return originals.is_large or not (fits_in_memory(manifest) or _fits_mapped(manifest))


def memory_for(manifest: Manifest, originals: ModelTensors) -> AbstractContextManager[None]:
    """Runs a check in mapped memory, if it is large but not out of core."""
    weights = weights_of(manifest)
    if weights < MAPPED_FROM or is_out_of_core(manifest, originals):
        return nullcontext()
    # A call's weights and scratch must fit together, or its pages would be dropped as it runs.
    return mapped_memory.mapping(max(5 * weights // 2, weights + most_scratch(manifest)))


def options_for(manifest: Manifest, originals: ModelTensors) -> dict[str, Any]:
    """The options with which `Model` or `load` should open the brick for a check."""
    rungs = [RECOMPUTE] * (most_scratch(manifest) > _MOST_SCRATCH) + [PAGE]
    return {"lossy": False, "rungs": rungs if is_out_of_core(manifest, originals) else None}


def options_of(model: Model) -> dict[str, Any]:
    budget = session_of(model).budget
    rungs = budget.ladder.choices.pinned
    return {"device": model.device, "threads": budget.threads, "lossy": False, "rungs": rungs}


def is_paged(model: Model) -> bool:
    return PAGE in (options_of(model)["rungs"] or ())


def stored(model: Model, name: str) -> Values:
    """A view of a state tensor, which the model's next call may change."""
    state = session_of(model).state
    index, slot = state.places[name]
    if state.buckets[index].get("grows"):
        return first_tokens(state, name)
    return _values(model, state.storages[index], slot)


def moment_of(model: Model, name: str, objective: str, moment: str) -> Values | None:
    """A view of one of a parameter's optimizer moments, or None before it is first written."""
    state = session_of(model).state
    key, slot = state.place(name, (objective, moment))
    storage = state.storages.get(key)
    return None if storage is None else _values(model, storage, slot)


def _values(model: Model, storage: Storage, slot: Slot) -> Values:
    if is_paged(model):
        return StoredTensor(slot["shape"], np.dtype(slot["dtype"]), storage, slot["offset"])
    return storage.view(slot)


def state_of(model: Model, originals: ModelTensors) -> dict[str, Values]:
    return {
        name: for_eager(originals, name, stored(model, name), out_of_core=is_paged(model))
        for name in originals.by_name
    }


def put_state(model: Model, state: Mapping[str, Values]) -> None:
    session = session_of(model)
    edit = session.edit()
    for name, values in state.items():
        if list(values.shape) != session.state.places[name][1]["shape"]:
            continue  # eager has only the start of this cache
        for start, stop in ranges(0, values.size):
            edit.put(*session.state.places[name], start, read(values, start, stop), name)
    edit.commit()


def in_state_of(model: Model, brick: Brick, state: Mapping[str, Values]) -> Model:
    """Opens another build of the model, with `state` and with `model`'s random stream."""
    other = poisoned(mapped(Model(brick, **options_of(model))))
    put_state(other, state)
    ours, theirs = session_of(other), session_of(model)
    ours.seed, ours.counter = theirs.seed, theirs.counter
    return other


def mapped(model: Model) -> Model:
    """The model, which with its clones now takes the check's mapped memory, if there is any."""
    if (memory := mapped_memory.active()) and model.device == CPU:
        session: Any = session_of(model)
        session.budget.device.zeros = session.state.catalogue.zeros = memory.zeros
    return model


def poisoned(model: Model) -> Model:
    """The model, which from now on fills its arena with NaN before each run if a size is free."""
    if any(program.get("dims") for program in _programs(session_of(model).state.manifest)):
        poison_arenas(model)
    return model


def most_scratch(manifest: Manifest) -> int:
    """The most bytes of the arena that a call touches at its example's sizes."""
    return max(scratch_at(each, table_at(each, "example")) for each in _programs(manifest))


def scratch_at(program: Program, table: Table) -> int:
    schedule = program["schedule"]
    return total(Footprints(schedule).at(table)) if table else schedule["scratch_size"]


def _programs(manifest: Manifest) -> Iterator[Program]:
    return (each for entry in entries(manifest).values() for each in entry["programs"])
