"""Steps the user's own optimizer and scheduler objects, and puts them back afterwards."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from firebrick.export.capture.out_of_core import values_of
from firebrick.export.dtypes import as_numpy
from firebrick.export.optimizers.combined import members_of
from firebrick.export.optimizers.own_step import is_torchs_own
from firebrick.export.python_state.places import Contents, Place
from firebrick.export.recipe import Objective, schedulers_in
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.deferred import Values, pieces, same_values
from firebrick.export.torch_compat import parts_of_scheduler, tree_map_only
from firebrick.runtime.format.arrays import is_inexact
from firebrick.tools.verification.mapped_memory import active, empty_like, give_back_heap
from firebrick.tools.verification.reference.own_model import OwnModel, Past
from firebrick.tools.verification.reference.precision import Float32Matmuls
from firebrick.tools.verification.tolerance import HALF_FACTOR, LEAST_SCALE, Verdict, judge, wide

OWN_STEP = "optimizer"
"""The `kind` of this check's comparisons in a report."""
# The tolerance is loose, since the user's optimizer keeps its own rounding of the moments, and an
# update can cancel the weight decay in single elements.
TOLERANCE, ROUNDINGS = 1e-2, 4


class OwnOptimizer:
    def __init__(self, objective: Objective, is_elementwise: bool) -> None:
        self._mode = nullcontext if is_elementwise else Float32Matmuls
        self._objective, self._steps = objective, 0
        self._optimizers = members_of(objective.optimizer)
        self._schedulers = [part for each in schedulers_in(objective) for part in _with_parts(each)]
        self._places = [_attributes(each) for each in (*self._optimizers, *self._schedulers)]

    def step(
        self,
        originals: ModelTensors,
        state: Mapping[str, Values],
        past: Past,
        gradients: Mapping[str, Values],
    ) -> tuple[list[tuple[str, Values]], Past]:
        """Steps with these gradients. Returns the tensors that it set, and the new Python state.

        The optimizer is part of that state, as a loss may read its rate or its scheduler's
        position.
        """
        objective, self._steps = self._objective, self._steps + 1
        now = {place: past.python.get(place) or place.read() for place in self._places}
        lender = OwnModel(
            originals, state, replace(past, python={**past.python, **now}), wide=False
        )
        tensors = dict(lender.tensors)
        with torch.inference_mode(False), lender.active(training=None):
            if self._steps == 1:
                self._take_copies()
            for name, gradient in gradients.items():
                tensors[name].grad = own = empty_like(tensors[name].data)
                np.copyto(as_numpy(own), gradient)
            if objective.clip_norm not in (None, math.inf):
                torch.nn.utils.clip_grad_norm_([tensors[n] for n in gradients], objective.clip_norm)
            with self._mode():
                objective.optimizer.step()
            self._step_scheduler()
            self._map_moments()
            now = {place: place.read() for place in self._places}
        after = ((n, values_of(t)) for n, t in lender.tensors if n not in originals.quantized)
        final = [(n, new) for n, new in after if n in gradients or not same_values(new, state[n])]
        return final, replace(
            lender.past, python={**lender.past.python, **now}, changed=past.changed
        )

    def _take_copies(self) -> None:
        """Gives the optimizer and schedulers copies of all that a step changes in place."""
        for optimizer in self._optimizers:
            optimizer.state = defaultdict(dict, {p: _copy(x) for p, x in optimizer.state.items()})
            optimizer.param_groups = [
                {key: value if key == "params" else _copy(value) for key, value in group.items()}
                for group in optimizer.param_groups
            ]
        for scheduler in self._schedulers:
            vars(scheduler).update(_copy(vars(scheduler)))

    def _map_moments(self) -> None:
        """Moves the moments of torch's own optimizers, which nothing else aliases."""
        if self._steps > 1 or not active():
            return
        for optimizer in filter(is_torchs_own, self._optimizers):
            for state in optimizer.state.values():
                dense = [key for key, x in state.items() if type(x) is Tensor and not x.is_sparse]
                for key in dense:
                    state[key] = empty_like(state[key]).copy_(state[key])
        give_back_heap()

    def _step_scheduler(self) -> None:
        objective = self._objective
        is_due = self._steps % objective.scheduler_interval == 0
        if is_due and self._steps < (objective.total_steps or math.inf):
            for scheduler in schedulers_in(objective):
                end = getattr(scheduler, "total_steps", math.inf)  # OneCycleLR has its own
                if scheduler.last_epoch + 1 < end:
                    scheduler.step()


def judge_change(
    before: Values, actual: Values, expected: Values, uncertainty: float = 0.0
) -> Verdict:
    """Judges an update by the norm of its error, relative to the norm of the expected change.

    `uncertainty` is the norm of the error that eager itself can make.
    """
    if not is_inexact(expected.dtype):
        return judge(actual, expected, None)
    squares = np.zeros(3)
    for old, ours, theirs in zip(*map(pieces, (before, actual, expected)), strict=True):
        with np.errstate(all="ignore"):
            parts = (wide(each) for each in (ours - theirs, theirs - old, old))
            squares += [np.vdot(part, part).real for part in parts]
    error, change, size = np.sqrt(np.nan_to_num(squares, posinf=0))
    floor = ROUNDINGS * float(ml_dtypes.finfo(expected.dtype).eps) * size
    scale = float(max(change, floor / TOLERANCE, LEAST_SCALE))
    error, allowed = float(error / scale), TOLERANCE + HALF_FACTOR * uncertainty / scale
    return Verdict(error <= allowed, error, uncertainty / scale, allowed)


def _with_parts(scheduler: LRScheduler) -> Iterator[LRScheduler]:
    yield scheduler
    for part in parts_of_scheduler(scheduler):
        yield from _with_parts(part)


def _attributes(owner: Any) -> Place:
    def write(contents: Contents) -> None:
        vars(owner).clear()
        vars(owner).update(contents)

    return Place(type(owner).__name__, "names", lambda: copy.copy(vars(owner)), write)


def _copy(value: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, value)
