"""Runs predict on an ONNX file in ONNX Runtime and on the user's own model, and compares them."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from firebrick.export.replica import ModelTensors
from firebrick.export.torch_compat import TorchDispatchMode
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.report import Comparison
from firebrick.runtime.system.detect import default_threads
from firebrick.tools.exhaustion import explaining_exhaustion
from firebrick.tools.verification.batches import nudged_batch
from firebrick.tools.verification.compare import THE_CALL
from firebrick.tools.verification.coverage import Coverage
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.observation import Key, Observation
from firebrick.tools.verification.reference.eager import (
    EagerError,
    EagerRun,
    Situation,
    initial_state,
)
from firebrick.tools.verification.reference.nonsmooth import Attempt, excused
from firebrick.tools.verification.reference.own_model import Past
from firebrick.tools.verification.reference.precision import Promotion
from firebrick.tools.verification.tolerance import LEAST_SCALE, Verdict, judge, largest, wide

# ONNX Runtime's activations and norms are less accurate than a brick's.
ROUNDINGS = 1000
# With this many runs of each, two equal means differ by this many standard errors once in a
# million.
DRAWN_RUNS, MOST_STANDARD_ERRORS = 16, 8
_FATAL_ONLY, _PROVIDERS = 4, ["CPUExecutionProvider"]


class OnnxFile:
    """A session opened as a user would open it, with ONNX Runtime's graph optimisations on."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = default_threads(), _FATAL_ONLY
        try:
            with explaining_exhaustion():
                self._session = onnxruntime.InferenceSession(path, options, _PROVIDERS)
        except MemoryError:
            raise
        except Exception as error:  # its errors have no other base
            reason = str(error).replace(str(path), "the file")
            raise UnsupportedError(
                f"ONNX Runtime cannot load the exported model: {reason}\n"
                "For another runtime, write it unchecked with check=False, or --no-check."
            ) from error

    def run(self, inputs: dict[str, Any], eager: Observation) -> Observation:
        """Runs the file, and converts its results to the form of `eager`'s."""
        feeds = {x.name: _fed(inputs[x.name], x.type) for x in self._session.get_inputs()}
        names, likes = [each.name for each in self._session.get_outputs()], eager.named("output")
        pairs = zip(names, self._session.run(None, feeds), strict=True)
        return Observation({("output", name): _read(y, likes.get(name)) for name, y in pairs})


class OnnxComparison:
    """The `Steps` of an ONNX file. `batch` describes the next step's batch, for the report."""

    def __init__(
        self,
        file: OnnxFile,
        originals: ModelTensors,
        entry_point: EntryPoint,
        generator: torch.Generator,
    ) -> None:
        self.entry_point, self.coverage = entry_point, Coverage(entry_point)
        self.draws = entry_point.program["schedule"]["key"] is not None
        self.comparisons: list[Comparison] = []
        self.notes: list[str] = []
        self.batch, self._steps = "", 0
        self._file, self._originals, self._generator = file, originals, generator
        self._state = initial_state(originals, out_of_core=originals.is_large)
        self._call = replace(
            entry_point.call, function=_FirstOfTies().around(entry_point.call.function)
        )
        self._past = Past()
        self._scales: dict[Key, float] = {}

    @property
    def miss(self) -> Comparison | None:
        return next((each for each in self.comparisons if not each.ok), None)

    def shake(self) -> None:
        """Does nothing. A file's weights never change, so only its own can show a real fault."""

    def situation(self, leaves: Sequence[Any]) -> Situation:
        half = self.entry_point.half
        return Situation(self._originals, self._call, self._state, leaves, (0, 0), self._past, half)

    def step(self, situation: Situation, eager: EagerRun) -> None:
        self._steps += 1
        self._past = replace(eager.past, written=eager.named("buffer"))
        try:
            verdicts = self._verdicts(situation, eager)
        except _RunError as error:
            verdicts = {THE_CALL: Verdict(False, math.inf, remark=str(error))}
        examples = self._call.arguments.tensors()
        if list(map(np.shape, situation.leaves)) == [x.shape for x in examples]:
            self.coverage.add_results(eager)
        self.coverage.add_verdicts(verdicts)
        label = self.entry_point.label + f" with {self.batch}" * bool(self.batch)
        self.comparisons += [
            Comparison(label, self._steps, *key, **asdict(each)) for key, each in verdicts.items()
        ]

    def _verdicts(self, situation: Situation, eager: EagerRun) -> dict[Key, Verdict]:
        attempt = self._attempt(situation, eager)
        if self.draws:
            return attempt.verdicts | self._drawn(situation, attempt)

        def retry() -> Attempt:
            moved = replace(situation, leaves=nudged_batch(situation.leaves, self._generator)[0])
            return self._attempt(moved, moved.run())

        return attempt.verdicts | excused(situation, attempt, retry)

    def _attempt(self, situation: Situation, eager: EagerRun) -> Attempt:
        actual = self._run(situation, eager)
        eager.floats_as_in(actual)
        keys = [("output", name) for name in eager.named("output")]
        for key in eager.tensors.keys() - self._scales.keys():
            # The first batch sets the scale, since a saturated sigmoid is accurate only to a
            # rounding of its usual size.
            is_float = eager.tensors[key].dtype.kind in "fc"
            self._scales[key] = largest(eager.tensors[key]) if is_float else 0.0

        def judged(exact: Observation) -> Attempt:
            verdicts = {
                key: judge(
                    *(each.tensors.get(key) for each in (actual, eager, exact)),
                    least_scale=self._scales.get(key, 0.0),
                    roundings=ROUNDINGS,
                    half=self.entry_point.half,
                )
                for key in keys
            }
            return Attempt(actual, exact, verdicts)

        attempt = judged(eager)
        if self.draws or all(verdict.ok for verdict in attempt.verdicts.values()):
            return attempt
        try:
            return judged(Observation(eager.tensors | situation.run(Promotion()).tensors))
        except EagerError:  # the model does not run in float64
            return attempt

    def _drawn(self, situation: Situation, attempt: Attempt) -> dict[Key, Verdict]:
        """ONNX Runtime's draws cannot be replayed, so the means of several runs are compared."""
        theirs = [replace(situation, key=(seed, 0)).run() for seed in range(DRAWN_RUNS)]
        ours = [self._run(situation, each) for each in theirs]
        verdicts = {}
        for key in theirs[0].tensors.keys() & ours[0].tensors.keys():
            actual, eager = (np.stack([r.tensors[key] for r in runs]) for runs in (ours, theirs))
            if actual.shape != eager.shape or (_is_fixed(actual) and _is_fixed(eager)):
                continue
            if _is_fixed(actual) and len({each.tobytes() for each in eager}) == DRAWN_RUNS:
                verdicts[key] = Verdict(False, math.inf, remark="the file has frozen a random draw")
                continue
            gap = _standard_errors(actual, eager, self._scales[key])
            remark = f"the means of {DRAWN_RUNS} runs are {gap:.1f} standard errors apart"
            verdicts[key] = Verdict(gap <= MOST_STANDARD_ERRORS, remark=remark)
        return verdicts

    def _run(self, situation: Situation, eager: Observation) -> Observation:
        inputs = dict(zip(self._call.arguments.leaves, situation.leaves, strict=True))
        try:
            with explaining_exhaustion():
                return self._file.run(inputs, eager)
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no other base
            raise _RunError(" ".join(str(error).split())) from error


class _RunError(Exception):
    """ONNX Runtime rejects a batch that eager takes."""


class _FirstOfTies(TorchDispatchMode):
    """Makes topk return the first of equal elements, as ONNX's does. torch's may return any."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_topk = op is torch.ops.aten.topk.default and args[0].ndim
        return (self._topk if is_topk else op)(*args, **kwargs or {})

    @staticmethod
    def _topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
        ordered = x.sort(dim=dim, descending=largest, stable=True)
        return tuple(each.narrow(dim, 0, k).contiguous() for each in ordered)

    def around(self, function: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return run


def _fed(leaf: Any, kind: str) -> np.ndarray:
    if isinstance(leaf, float):
        return np.array(leaf, np.float64 if kind == "tensor(double)" else np.float32)
    return (torch.view_as_real(leaf) if leaf.is_complex() else leaf).contiguous().numpy()


def _read(result: np.ndarray, like: Any) -> np.ndarray:
    """Converts a result to eager's form.

    A file has complex numbers as pairs, and keeps an axis of one row that `squeeze()` drops.
    """
    if like is None:
        return result
    if like.dtype.kind == "c" and result.shape[-1:] == (2,):
        result = np.ascontiguousarray(result).view(np.result_type(result, np.complex64))[..., 0]
    is_squeezed = result.squeeze().shape == like.shape
    return wide(result.squeeze() if is_squeezed else result)


def _is_fixed(runs: np.ndarray) -> bool:
    return len({each.tobytes() for each in runs}) == 1


def _standard_errors(actual: np.ndarray, eager: np.ndarray, scale: float) -> float:
    """How many standard errors the two means are apart, as an RMS over eager's finite elements."""
    finite = np.isfinite(eager).all(0)
    a, b = (each[:, finite].astype(np.result_type(each, np.float64)) for each in (actual, eager))
    rounding = max(scale, LEAST_SCALE) * ROUNDINGS * 2.0**-23 / MOST_STANDARD_ERRORS
    variance = (a.var(0, ddof=1) + b.var(0, ddof=1)) / len(a) + rounding**2
    return math.sqrt((abs(a.mean(0) - b.mean(0)) ** 2 / variance).sum() / max(variance.size, 1))
