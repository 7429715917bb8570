"""One objective's optimizer: its state, and the calls that update a bucket."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.errors import StateError
from firebrick.runtime.format.brick import moment_size
from firebrick.runtime.format.encodings import EXACT, coarsest, usable
from firebrick.runtime.format.storage import Resident, Storage
from firebrick.runtime.memory.flat_kernels import squares_layout
from firebrick.runtime.memory.ladder import Rungs
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.optimizers import AVERAGE, operand_layouts, update_function
from firebrick.runtime.state.state import State
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.training import control
from firebrick.runtime.training.control import COUNT, SCALARS, ControlLayout, Numbers


class Operands(NamedTuple):
    """The storages that a bucket's update writes."""

    weights: Storage
    moments: dict[str, Storage]
    average: Storage | None
    adopting: list[DeferredCall]  # these add the new ones among them to the state


class Optimizer:
    """Its moments are in the model's state, and its counters in the control block."""

    def __init__(self, state: State, name: str, layout: ControlLayout, block: Numbers) -> None:
        self._state, self._name, self._layout, self._block = state, name, layout, block
        self.updates = {each.bucket: each for each in layout.updates}
        self.averages = layout.spec.get("averages", False)
        self._inputs: np.ndarray | None = None  # those that never change

    def inputs(self, buckets: Collection[int], factor: float = 1.0) -> Numbers:
        """What `control.decide` has to know of a step that updates these buckets."""
        inputs = control.numbers_of(self._constant_inputs().copy())
        inputs[control.FACTOR], inputs[control.GIVEN_NORM] = factor, math.nan
        for bucket in buckets:
            update, storages = self.updates[bucket], self._state.storages
            own = self._layout.inputs_at(update.position)
            inputs[own + control.IS_ACTIVE] = 1
            for at, moment in enumerate([AVERAGE, *update.rule["moments"]], control.HAS_AVERAGE):
                inputs[own + at] = (self._name, moment, bucket) in storages
        return inputs

    def operands(
        self, workspace: Workspace, rungs: Rungs, bucket: int, variant: manifest.Variant
    ) -> Operands:
        """Makes them safe to write, which changes no value."""
        state, adopting = self._state, list[DeferredCall]()

        def writable(moment: str, encoding: str) -> Storage:
            if (key := (self._name, moment, bucket)) in state.storages:
                return state.writable(key, paged=rungs.paged, encoding=encoding)
            size = moment_size(state.layout(key), encoding)
            fresh = state.zeros(size, paged=rungs.paged, encoding=encoding)
            fresh.holders.add(state)
            adopting.append((state.storages.__setitem__, key, fresh))
            return fresh

        encodings = usable(rungs.encoding, variant, workspace.kernels.dtype(bucket))
        return Operands(
            state.writable(bucket, paged=rungs.paged and bucket not in workspace.written),
            {moment: writable(moment, encoding) for moment, encoding in encodings.items()},
            writable(AVERAGE, EXACT) if self.averages else None,
            adopting,
        )

    def update(
        self,
        workspace: Workspace,
        rungs: Rungs,
        bucket: int,
        variant: manifest.Variant,
        coefficients: Resident,
        gradient: Storage,
    ) -> list[DeferredCall]:
        """Get everything ready that could fail, and return the calls that change the state."""
        weights, moments, average, calls = self.operands(workspace, rungs, bucket, variant)
        kernels, changed = workspace.kernels, [weights, *moments.values()]
        if program := variant.get("program"):
            layouts = operand_layouts(
                self._state.buckets[bucket], self.updates[bucket].rule, variant
            )
            storages = [gradient, *changed]
            calls += workspace.tensor_updates.calls(program, coefficients, storages, layouts)
        else:
            encoding = coarsest(each.encoding for each in changed)
            function = update_function(variant, kernels.dtype(bucket), encoding)
            calls += kernels.update(bucket, function, coefficients, gradient, changed)
        if average:
            function = f"{AVERAGE}_{kernels.dtype(bucket)}"
            calls += kernels.update(bucket, function, coefficients, weights, [average])
        return calls

    def reset(self) -> None:
        layout, block = self._layout, self._block
        self._state.drop(key for key in self._state.moments() if key[0] == self._name)
        for update in layout.updates:
            block[layout.bucket_at(update.position) + COUNT] = 0
        for at, _, _ in self._scalars():
            block[at] = math.nan
        for setting in (each for rule in layout.rules for each in rule["attributes"]):
            block[layout.attributes[setting["key"]]] = setting.get("first", math.nan)

    def save(self, progress: manifest.TrainerProgress) -> None:
        layout, block = self._layout, self._block
        for update in layout.updates:
            count = int(block[layout.bucket_at(update.position) + COUNT])
            progress["steps"] |= dict.fromkeys(self._names(update.bucket), count)
        scalars = progress.setdefault("scalars", {})
        for at, scalar, names in self._scalars():
            if not math.isnan(block[at]):
                scalars.setdefault(scalar, {}).update(dict.fromkeys(names, block[at]))
        attributes = {key: block[at] for key, at in layout.attributes.items()}
        progress["attributes"] = {key: x for key, x in attributes.items() if not math.isnan(x)}

    def resume(self, progress: manifest.TrainerProgress) -> None:
        layout, block, steps = self._layout, self._block, progress["steps"]
        for update in layout.updates:
            counts = {name: steps.get(name) for name in self._names(update.bucket)}
            block[layout.bucket_at(update.position) + COUNT] = _common("step counts", counts)
        # Format 1 has only the counts, which are the `step` of those optimizers that have one.
        scalars = progress.get("scalars", {"step": {x: float(n) for x, n in steps.items() if n}})
        for at, scalar, names in self._scalars():
            values = {name: scalars.get(scalar, {}).get(name, math.nan) for name in names}
            block[at] = _common(f"values of {scalar}", values)
        for key, at in layout.attributes.items():
            block[at] = progress.get("attributes", {}).get(key, math.nan)

    def _names(self, bucket: int) -> list[str]:
        return [slot["name"] for slot in self._state.buckets[bucket]["tensors"]]

    def _scalars(self) -> Iterator[tuple[int, str, list[str]]]:
        """Each one's offset in the block, its name, and the parameters that share it."""
        for update in self._layout.updates:
            first = self._layout.bucket_at(update.position) + SCALARS
            for at, scalar in enumerate(update.rule["scalars"], first):
                yield at, scalar, self._names(update.bucket)

    def _constant_inputs(self) -> np.ndarray:
        if self._inputs is None:
            layout, (squares, _) = self._layout, squares_layout(self._state.manifest)
            inputs = np.zeros(layout.input_size)
            for position, bucket, group, _, rule in layout.updates:
                own, (start, size) = inputs[layout.inputs_at(position) :], squares[bucket]
                own[control.BUCKET], own[control.RULE] = bucket, rule
                own[control.GROUP_AT] = layout.group_at(group)
                own[control.SQUARES_AT], own[control.BLOCKS] = start // 8, size // 8
            self._inputs = inputs
        return self._inputs


def _common(what: str, values: Mapping[str, float | None]) -> float:
    """The one value that a bucket's parameters have."""
    value, *others = set(values.values())
    if value is None or others:
        raise StateError(
            f"The state file's {what} are {values}; this brick needs one number for all of these. "
            "Use the brick that the state was saved from."
        )
    return value
