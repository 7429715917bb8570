"""Tells whether the steps of a call could have shown a fault at all."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.tensors.deferred import Values, pieces
from firebrick.export.torch_compat import TorchDispatchMode, identity_of, tree_leaves
from firebrick.export.trace.tracer import takes_only_shape
from firebrick.runtime.state.edits import some
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.observation import Key, Observation
from firebrick.tools.verification.reference.eager import Situation
from firebrick.tools.verification.tolerance import (
    DOUBTFUL,
    LEAST_SCALE,
    WIDEST,
    WIDEST_IN_16_BITS,
    Verdict,
    judge,
    largest,
)

_PLAIN = (Tensor, int, str, type(None))


class Coverage:
    def __init__(self, entry_point: EntryPoint) -> None:
        self._entry_point = entry_point
        self._finite: dict[Key, bool] = {}
        self._close: dict[Key, bool] = {}
        self._previous: Observation | None = None
        has_inputs = any(tensor.numel() for tensor in entry_point.call.arguments.tensors())
        self._varies = not has_inputs and entry_point.kind != "train"

    def new_weights(self) -> None:
        """Forgets the last results, since a change from new weights says nothing of the inputs."""
        self._previous = None

    def contrast(self, example: Situation) -> None:
        """Compares the last results with eager's on the example, to show that inputs reach them.

        A sampler that takes only a shape from its batch is rightly the same on every one.
        """
        if self._varies or self._entry_point.kind == "train":
            return
        draws = self._entry_point.program["schedule"]["key"] is not None
        differs = self._previous is not None and _differ(self._previous, self._kept(example.run()))
        commits = self._entry_point.commits
        self._varies = differs or (draws and not _reads_inputs(example, commits=commits))

    def add_results(self, eager: Observation) -> None:
        for key, values in eager.tensors.items():
            if values.size and not self._finite.get(key):
                self._finite[key] = any(np.isfinite(piece).any() for piece in pieces(values))
        if self._varies:
            return
        if self._entry_point.kind == "train":
            self._varies = any(largest(g) > LEAST_SCALE for g in eager.named("gradient").values())
        elif self._previous:
            self._varies = _differ(self._previous, self._kept(eager))
        self._previous = None if self._varies else self._kept(eager)

    def _kept(self, eager: Observation) -> Observation:
        """The results that count.

        Buffers do if the call commits, as a method may have no output.
        """
        kept = {
            k: v for k, v in eager.tensors.items() if self._entry_point.commits or k[0] != "buffer"
        }
        return Observation(kept, dict(eager.layout))

    def add_verdicts(self, verdicts: Mapping[Key, Verdict], *, rounds: bool = False) -> None:
        is_coarse = rounds or self._entry_point.half
        widest, near = (WIDEST_IN_16_BITS,) * 2 if is_coarse else (WIDEST, DOUBTFUL)
        for key, verdict in verdicts.items():
            is_close = verdict.allowed <= widest or verdict.error <= near
            # A statistic that is zero in theory, as a mean after a norm, holds only rounding.
            is_statistic = key[0] == "buffer" or (
                key[0] == "output" and self._entry_point.call.is_loss
            )
            is_zero = is_statistic and verdict.eager_error > 1
            self._close[key] = self._close.get(key, False) or is_close or is_zero

    @property
    def is_blank(self) -> bool:
        """Whether the results so far were constant or never finite, so other batches may help."""
        return not self._varies or not all(self._finite.values())

    def doubts(self) -> list[str]:
        label, found = self._entry_point.label, []
        if lost := [name for (_, name), is_finite in self._finite.items() if not is_finite]:
            found.append(f"Eager gives only NaN or infinity for {some(lost)} of {label}.")
        elif not self._varies and self._entry_point.kind == "train":
            found.append(f"Every gradient of {label} is zero on every batch that was tried.")
        elif not self._varies:
            found.append(f"The results of {label} are the same on every batch that was tried.")
        if loose := [name for (_, name), is_close in self._close.items() if not is_close]:
            found.append(
                f"Eager's {self._entry_point.half or 'float32'} is so far from its float64 "
                f"that almost anything would pass for {some(loose)} of {label}."
            )
        return found


def _differ(a: Observation, b: Observation) -> bool:
    # The layout has the results that are Python floats.
    is_other = a.layout != b.layout or a.named("buffer").keys() != b.named("buffer").keys()
    shared = (k for k in a.tensors.keys() & b.tensors if a.tensors[k].shape == b.tensors[k].shape)
    return is_other or any(_values_differ(a.tensors[key], b.tensors[key]) for key in shared)


def _values_differ(a: Values, b: Values) -> bool:
    """Whether they differ by more than the tolerance, where both are finite."""
    for ours, theirs in zip(pieces(a), pieces(b), strict=True):
        finite = np.isfinite(ours) & np.isfinite(theirs)
        if not judge(ours[finite], theirs[finite], None).ok:
            return True
    return False


class _Reading(TorchDispatchMode):
    """Follows the inputs' values from op to op, by the memory that they reach."""

    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self._reached = {_memory(each): each for each in inputs if isinstance(each, Tensor)}
        self.has_read = False
        # No op shows where a float, an array or a dataclass's field goes.
        self.has_lost_track = not all(isinstance(each, _PLAIN) for each in inputs)

    def reaches(self, values: Any) -> bool:
        return any(
            _memory(x) in self._reached for x in tree_leaves(values) if isinstance(x, Tensor)
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not takes_only_shape(op) and self.reaches((args, kwargs)):
            tensors = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
            self._reached |= {_memory(each): each for each in tensors}
            self.has_read = True
            self.has_lost_track |= not tensors
        return result


def _memory(tensor: Tensor) -> int:
    return identity_of(tensor.untyped_storage()) if tensor.layout == torch.strided else id(tensor)


def _reads_inputs(situation: Situation, *, commits: bool) -> bool:
    """Unless the call commits, a read counts only if it reaches a result."""
    found = []

    def watched(model: Any, *args: Any, **kwargs: Any) -> Any:
        with _Reading(tree_leaves((args, kwargs))) as reading:
            result = situation.call.function(model, *args, **kwargs)
        is_hidden = commits or not all(isinstance(each, _PLAIN) for each in tree_leaves(result))
        may_reach = reading.has_read and (is_hidden or reading.reaches(result))
        found.append(reading.has_lost_track or may_reach)
        return result

    replace(situation, call=replace(situation.call, function=watched)).run()
    return any(found)
