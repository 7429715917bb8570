"""The gradient's norm and clipping, and the calls that run the update kernels on a bucket."""

import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any

from firebrick.runtime import manifest
from firebrick.runtime.errors import StateError
from firebrick.runtime.execution.bound_program import Storages
from firebrick.runtime.execution.replay import BoundUpdate
from firebrick.runtime.format.brick import moment_size
from firebrick.runtime.format.encodings import EXACT, usable
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.memory.workspace import Workspace
from firebrick.runtime.optimizers import (
    AVERAGE,
    AVERAGE_COEFFICIENT,
    MAX_COEFFICIENTS,
    MOMENT_NAMES,
    OPTIMIZERS,
    update_function,
)
from firebrick.runtime.state.state import State
from firebrick.runtime.system.iree import DeferredCall
from firebrick.runtime.training.averaging import new_share

_CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_
_COEFFICIENTS = struct.Struct(f"{MAX_COEFFICIENTS}d")
_UNUSED = (0.0,) * AVERAGE_COEFFICIENT


def clipping(limit: float | None, norm: float) -> float:
    """The factor that scales a gradient of this norm down to the limit, or 1 if it is within it."""
    if limit is not None and not limit >= 0:
        raise StateError(f"clip_norm is {limit}; it must be None or at least 0.")
    return 1.0 if limit is None else min(1.0, float(limit) / (norm + _CLIP_EPSILON))


def norm_of(
    workspace: Workspace, buckets: Iterable[int], gradients: Storages, squares: Mapping[int, float]
) -> float:
    """The whole gradient's norm. `squares` has the buckets' squared norms that are known already.

    It always sums in the order of `buckets`, so that every rung gives the same bits.
    """
    total = 0.0
    for bucket in buckets:
        known = squares.get(bucket)
        total += (
            workspace.kernels.squared_norm(bucket, gradients[bucket]) if known is None else known
        )
    return math.sqrt(total)


class Optimizer:
    """One objective's moments, moving average and step counts."""

    def __init__(self, state: State, name: str, spec: manifest.Objective) -> None:
        self._state, self._name, self._kind = state, name, spec["optimizer"]
        self._rule = OPTIMIZERS[self._kind].rule
        self._groups = {updated["span"]: updated["group"] for updated in spec["updated"]}
        self.steps = dict.fromkeys(self._groups, 0)
        self.latest: dict[int, BoundUpdate] = {}  # for the next replay
        self.averages = spec.get("averages", False)
        self.average_decay: float | None = None

    def update(
        self,
        workspace: Workspace,
        groups: list[dict[str, Any]],
        bucket: int,
        gradient: Storage,
        scale: float,
    ) -> list[DeferredCall]:
        """Get everything ready that could fail, and return the calls that change the state."""
        state, rungs, step = self._state, workspace.rungs, self.steps[bucket] + 1
        group, coefficients = groups[self._groups[bucket]], workspace.kernels.coefficients(bucket)
        moments = self._set_coefficients(group, bucket, step, scale, coefficients)
        dtype = workspace.kernels.dtype(bucket)
        encoding = usable(rungs.encoding, moments, dtype)
        is_paged = rungs.paged and bucket not in workspace.written
        changed = [state.writable(bucket, paged=is_paged)]
        calls: list[DeferredCall] = [(self.steps.__setitem__, bucket, step)]

        def writable(moment: str, encoding: str) -> Storage:
            if (key := (self._name, moment, bucket)) in state.storages:
                return state.writable(key, paged=rungs.paged, encoding=encoding)
            size = moment_size(state.buckets[bucket], encoding)
            fresh = state.zeros(size, paged=rungs.paged, encoding=encoding)
            fresh.holders.add(state)
            calls.append((state.storages.__setitem__, key, fresh))
            return fresh

        changed += [writable(moment, encoding) for moment in moments]
        function = update_function(self._kind, moments, dtype, encoding)
        native = workspace.kernels.update(bucket, function, gradient, changed)
        if self.averages:
            function, average = f"{AVERAGE}_{dtype}", writable(AVERAGE, EXACT)
            native = native + workspace.kernels.update(bucket, function, changed[0], [average])
        if not workspace.helpers:
            self.latest[bucket] = BoundUpdate(bucket, moments, coefficients, native)
        return calls + native

    def replay(
        self, updates: Iterable[BoundUpdate], groups: list[dict[str, Any]], scale: float
    ) -> list[DeferredCall] | None:
        """The calls of `update`, from recorded ones. None if the moments in use have changed."""
        calls: list[DeferredCall] = []
        for bucket, moments, coefficients, native in updates:
            step = self.steps[bucket] + 1
            group = groups[self._groups[bucket]]
            if self._set_coefficients(group, bucket, step, scale, coefficients) != moments:
                return None
            calls += (self.steps.__setitem__, bucket, step), *native
        return calls

    def reset(self) -> None:
        moments = (*MOMENT_NAMES[self._kind], AVERAGE)
        keys = [(self._name, moment, bucket) for moment in moments for bucket in self._groups]
        self._state.drop(key for key in keys if key in self._state.storages)
        self.steps = dict.fromkeys(self._groups, 0)

    def steps_by_name(self) -> dict[str, int]:
        buckets = self._state.buckets
        return {
            s["name"]: n for bucket, n in self.steps.items() for s in buckets[bucket]["tensors"]
        }

    def resume(self, steps: Mapping[str, int]) -> None:
        for bucket in self.steps:
            counts = {
                s["name"]: steps.get(s["name"]) for s in self._state.buckets[bucket]["tensors"]
            }
            count, *others = set(counts.values())
            if count is None or others:
                raise StateError(
                    f"The state file's step counts are {counts}; this brick needs one count for "
                    "these parameters. Use the brick that the state was saved from."
                )
            self.steps[bucket] = count

    def _set_coefficients(
        self, group: Mapping[str, Any], bucket: int, step: int, scale: float, into: memoryview
    ) -> tuple[str, ...]:
        """Writes the kernel's coefficients, and returns the moments in use."""

        def is_fresh(moment: str) -> bool:
            return (self._name, moment, bucket) not in self._state.storages

        try:
            scale = -scale if group["maximize"] else scale
            moments, coefficients = self._rule.from_group(group, step, scale, is_fresh)
            if group["lr"] < 0 or not math.isfinite(sum(coefficients)):
                raise ValueError("one is negative or not finite")
        except (KeyError, TypeError, ValueError, ArithmeticError) as error:
            settings = {key: value for key, value in group.items() if key != "params"}
            raise StateError(f"The hyperparameters {settings} cannot be used: {error!r}") from error
        # It seeds the stochastic rounding of moments, and differs for each step and bucket.
        salt = (step * 0x9E3779B1 + bucket * 0x85EBCA77) % 2**31
        share = self.averages and new_share(self.average_decay, is_first=is_fresh(AVERAGE))
        _COEFFICIENTS.pack_into(into, 0, *coefficients, *_UNUSED[len(coefficients) :], share, salt)
        return moments
