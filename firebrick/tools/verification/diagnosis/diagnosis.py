"""Finds where a mismatch comes from, by running each stage of the build on the failed step."""

import contextlib
import logging
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import fx

from firebrick.compile.lowering.graph import is_primitive
from firebrick.compile.pipeline import compile_recipe
from firebrick.export.capture.capture import Capture, capture
from firebrick.export.decompositions.table import is_overridden, is_users
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.optimizers.own_step import is_torchs_own
from firebrick.export.program import flatten_capture
from firebrick.export.recipe import Recipe
from firebrick.export.source_location import SourceLocation
from firebrick.export.torch_compat import OpOverload
from firebrick.export.trace import tracer
from firebrick.export.trace.recorder import op_name
from firebrick.runtime.errors import BuildError
from firebrick.runtime.model import session_of
from firebrick.runtime.optimizers import AVERAGE
from firebrick.runtime.report import Finding, sizes_in_words
from firebrick.runtime.system.files import PathLike
from firebrick.tools.verification.checks.privacy import without_noise
from firebrick.tools.verification.compare import (
    EAGER_REPEATS,
    REFUSAL,
    TIES,
    CallComparison,
    Miss,
    compare,
)
from firebrick.tools.verification.diagnosis import reproducers, stages
from firebrick.tools.verification.diagnosis.bisect import Piece, each_op, narrow
from firebrick.tools.verification.diagnosis.divergence import find_divergence
from firebrick.tools.verification.diagnosis.stages import StageGraph
from firebrick.tools.verification.reference.eager import EagerError
from firebrick.tools.verification.reference.own_optimizer import OWN_STEP
from firebrick.tools.verification.reference.precision import Promotion, widened
from firebrick.tools.verification.states import fits_in_memory, in_state_of
from firebrick.tools.verification.tolerance import judge

OTHER_RECIPE = "This brick was built from a different recipe"
# A piece of a graph counts as wrong only at this multiple of its tolerance, or at less if the
# mismatch itself was small.
MARGIN = 10
_WRONG_DECOMPOSITION = "The decomposition of an op does not equal the op."
_BY_UPDATE = ("norm", "weight", AVERAGE)
_TENSORS = ("loss", "output", "gradient", "buffer")

_Run = Callable[[Piece, int], list[np.ndarray]]

log = logging.getLogger(__name__)


def diagnose(miss: Miss, recipe: Recipe, folder: PathLike | None, *, just_built: bool) -> Finding:
    """Returns the finding. It never raises, since the mismatch must be reported regardless."""
    finding = _finding(_Diagnosis(miss, recipe), folder, just_built=just_built)
    if sizes := miss.entry_point.sizes_in(miss.situation.leaves):
        return replace(finding, reason=f"{finding.reason} It shows at {sizes_in_words(sizes)}.")
    return finding


def _finding(diagnosis: "_Diagnosis", folder: PathLike | None, *, just_built: bool) -> Finding:
    try:
        diagnosis.run(just_built=just_built)
        if diagnosis.reproducer:
            return replace(diagnosis.finding, reproducer=str(diagnosis.reproducer.write(folder)))
        return diagnosis.finding
    except Exception as error:
        log.debug("The diagnosis failed", exc_info=True)
        problem = f"{type(error).__name__}: {error}".partition("\n")[0]
        reason = f"{diagnosis.finding.reason} The diagnosis stopped at {problem}"
        return replace(diagnosis.finding, reason=reason.strip())


class _Diagnosis:
    """`finding` is the best so far, and grows more exact."""

    def __init__(self, miss: Miss, recipe: Recipe) -> None:
        self.finding = Finding("unknown", "")
        self.reproducer: reproducers.Reproducer | None = None
        self._miss, self._recipe, self._situation = miss, recipe, miss.situation
        self._keys = [key for key in miss.verdicts if key[0] in _TENSORS]
        self._threads = session_of(miss.start).budget.threads

    def run(self, *, just_built: bool) -> None:
        if REFUSAL in self._miss.verdicts:
            reason = (
                "Eager torch raises at some sizes whatever the values, and the brick does not. "
                "Give the Dims ranges that leave those sizes out."
            )
            self.finding = Finding("capture", reason)
            return
        if not fits_in_memory(session_of(self._miss.start).state.manifest):
            reason = "Locating the fault needs the model in memory; build one with fewer blocks."
            self.finding = Finding("unknown", reason)
            return
        state = {name: np.asarray(values) for name, values in self._situation.state.items()}
        self._situation = replace(self._situation, state=state)
        if EAGER_REPEATS in self._miss.verdicts:
            self.finding = Finding(
                "capture",
                "Two eager runs from the same state differ, so the model depends on something in "
                "Python, such as a counter or a generator, of which the brick has one frozen "
                "value. Keep counters in buffers, and draw with torch.",
            )
            self._locate_in_trace(self._capture())
        elif TIES in self._miss.verdicts:
            reason = (
                "Names that share a tensor come apart in a call. Give each a tensor of its own."
            )
            self.finding = Finding("capture", reason)
        elif all(kind == AVERAGE for kind, _ in self._miss.verdicts):
            reason = "The moving average does not equal torch's. This is a fault in Firebrick."
            self.finding = Finding("optimizer", reason)
        elif all(kind == OWN_STEP for kind, _ in self._miss.verdicts):
            self.finding = Finding(
                "recipe",
                "The optimizer's step does more than its class's rule: a hook, a scheduler, "
                "other parameters or tensors that share memory change the weights. A brick has "
                "only the rule.",
            )
        elif all(kind in _BY_UPDATE for kind, _ in self._miss.verdicts):
            self._blame_optimizer()
        elif not just_built and self._new_build_passes():
            self.finding = Finding(
                "recipe",
                f"{OTHER_RECIPE}, or by other code: a new build of this recipe equals eager.",
            )
        elif half := self._miss.entry_point.half:
            reason = f"Rounding to {half} hides where it comes from; verify a float32 build."
            self.finding = Finding("unknown", reason)
        elif self._situation.rounds:
            reason = "Rounded activations hide where it comes from; verify a float32 build."
            self.finding = Finding("unknown", reason)
        elif self._keys:
            self._blame_a_stage()
        else:
            self.finding = Finding("capture", "The traced call does not end as eager's does.")

    def _blame_a_stage(self) -> None:
        situation, captured = self._situation, self._capture()
        self._eager = situation.run()
        try:
            self._exact = situation.run(Promotion())
        except EagerError:
            self._exact = self._eager
        for run in (self._eager, self._exact):
            unwritten = (key for key in self._keys if key[0] == "buffer" and key not in run.tensors)
            run.tensors |= {key: situation.state[key[1]] for key in unwritten}
        traced = stages.captured_stage(captured, situation)
        # In a deep network each stage flips some branches, which drowns a small fault. So first try
        # single ops on eager's own values.
        if piece := self._wrong_decomposition(traced):
            self.finding = Finding("capture", _WRONG_DECOMPOSITION)
            self._place(piece.ops[0].meta["location"])
            self.reproducer = reproducers.of_decomposition(piece, stages.decomposed(piece))
            return
        if self._shows_the_miss(traced):
            self.finding = Finding("capture", self._why_tracing_differs(captured))
            self._locate_in_trace(captured)
            return
        commits = self._miss.entry_point.commits
        flat = flatten_capture(captured, is_primitive, {}, Diagnostics(), commits=commits)
        assert flat
        decomposed_graph = stages.flat_stage(flat, situation)
        if self._shows_the_miss(decomposed_graph):
            self.finding = Finding("capture", _WRONG_DECOMPOSITION)
            if piece := self._narrow(traced, stages.run_decomposed):
                self.reproducer = reproducers.of_decomposition(piece, stages.decomposed(piece))
        else:
            self.finding = Finding(
                "compiler",
                "The graph equals eager when torch runs it, but not when it is compiled. "
                "This is a fault in Firebrick.",
            )
            if piece := self._narrow(decomposed_graph, stages.run_compiled):
                self.reproducer = reproducers.of_compiler(piece, self._threads)

    def _capture(self) -> Capture:
        diagnostics = Diagnostics()
        captured = capture(self._situation.originals, self._situation.call, diagnostics)
        diagnostics.raise_if_any()
        assert captured
        return captured

    def _new_build_passes(self) -> bool:
        situation, brick = self._situation, compile_recipe(self._recipe, ["cpu"])
        with in_state_of(self._miss.start, brick, situation.state) as new:
            model = without_noise(new, self._recipe)
            model.reset_optimizer()
            entry_point, generator = self._miss.entry_point, torch.Generator().manual_seed(0)
            comparison = CallComparison(
                model, self._recipe, situation.originals, entry_point, generator, trained=False
            )
            comparison.step(situation, situation.run())
        return not comparison.miss

    def _shows_the_miss(self, stage: StageGraph) -> bool:
        """Whether the stage has an error about as large as the brick's in most failed tensors.

        A smaller one may only be a flipped branch.
        """
        seen = stage.observe(self._situation, self._keys)
        verdicts = compare(seen, self._eager, self._exact, self._keys)
        shown = [
            not verdict.ok and verdict.error >= self._miss.verdicts[key].error / 2
            for key, verdict in verdicts.items()
        ]
        return 2 * sum(shown) >= len(shown)

    def _why_tracing_differs(self, captured: Capture) -> str:
        reason = "The traced graph does not do what the model does."
        inputs = tracer.placeholders(captured.module.graph)[len(captured.state) + 1 :]
        pairs = zip(captured.signature.input_names, inputs, strict=True)
        if unread := [name for name, node in pairs if not node.users]:
            reason += f" It never reads {', '.join(unread)}, so that may be baked in."
        if names := self._situation.past.changed:
            reason += (
                f" Earlier calls changed the Python attribute {', '.join(names[:5])}, which a "
                "brick has frozen; make it a buffer with register_buffer."
            )
        return reason

    def _locate_in_trace(self, captured: Capture) -> None:
        stage = stages.captured_stage(captured, self._situation)
        found = find_divergence(stage, self._situation, next(iter(self._keys), ("", "")))
        self._place(found.location)
        if found.piece and found.expected is not None:
            self.reproducer = reproducers.of_tracing(found.piece, found.expected)

    def _wrong_decomposition(self, traced: StageGraph) -> Piece | None:
        """The first op behind the failed tensors that differs from its decomposition."""

        tried: set[Hashable] = set()

        def is_suspect(node: fx.Node) -> bool:
            """Any use of the user's decompositions, and each distinct use of the others."""
            op = node.target
            if not isinstance(op, OpOverload) or (is_primitive(op) and not is_overridden(op)):
                return False
            structural_key = (
                op,
                str(fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"].shape)),
            )
            is_new = structural_key not in tried
            tried.add(structural_key)
            return is_new or is_users(op)

        missed = [traced.results[key] for key in self._keys if key in traced.results]
        for piece in each_op(missed, traced.sources, is_suspect):
            with contextlib.suppress(BuildError):  # it cannot be built on its own
                if self._wrong_outputs(piece, stages.run_decomposed):
                    return piece
        return None

    def _wrong_outputs(self, piece: Piece, run: _Run) -> list[fx.Node]:
        miss = self._miss.verdicts[self._keys[0]]
        margin = min(MARGIN, math.sqrt(miss.error / miss.allowed)) if miss.allowed else MARGIN
        actual, eager = run(piece, self._threads), stages.run_eager(piece)
        with Promotion():
            wide = piece.module()(*map(widened, piece.tensors()))
        verdicts = map(judge, actual, eager, (value.numpy(force=True) for value in wide))
        pairs = zip(piece.outputs, verdicts, strict=True)
        return [node for node, verdict in pairs if verdict.error > margin * verdict.allowed]

    def _narrow(self, stage: StageGraph, run: _Run) -> Piece | None:
        key = next(key for key in self._keys if key in stage.results)
        last, wrong_outputs = stage.results[key], partial(self._wrong_outputs, run=run)
        piece = narrow(last, stage.sources, wrong_outputs)
        if not piece and self._situation.call.arguments.dims:
            piece = narrow(last, stage.sources, lambda x: wrong_outputs(replace(x, is_free=True)))
            if piece:
                piece = replace(piece, is_free=True)
                reason = f"{self.finding.reason} Fixed sizes do not have it."
                self.finding = replace(self.finding, reason=reason)
        if not piece:
            reason = f"{self.finding.reason} No part of the graph shows it on its own."
            self.finding = replace(self.finding, reason=reason)
            return None
        computing = [node for node in piece.ops if not getattr(node.target, "is_view", False)]
        culprit = (computing or piece.ops)[-1]
        self._place(culprit.meta["location"])
        names = [op_name(node.target) for node in piece.ops]
        if names != [culprit.meta["location"].op]:
            reason = f"{self.finding.reason} The fewest ops that show it: {', '.join(names[:12])}."
            self.finding = replace(self.finding, reason=reason)
        return piece

    def _blame_optimizer(self) -> None:
        miss, objective = self._miss, self._miss.entry_point.objective
        assert objective and miss.update
        gradients = miss.entry_point.observe(miss.start, miss.situation.leaves).named("gradient")
        name = next((name for _, name in miss.verdicts if name in gradients), next(iter(gradients)))
        optimizer = miss.update.parameters[name].optimizer
        kind = type(optimizer)
        start = "The gradients equal eager's, but the brick's clipping and update do not equal"
        if not is_torchs_own(optimizer):
            reason = (
                f"{start} {kind.__name__}'s. Either its step reads something that changes and is "
                "not in its groups, its state or its own numbers, or this is a fault in Firebrick."
            )
            self.finding = Finding("optimizer", reason)
            return
        kind = next(each for each in kind.__mro__ if each.__module__.startswith("torch."))
        reason = f"{start} torch's {kind.__name__}. This is a fault in Firebrick."
        self.finding = Finding("optimizer", reason)
        clip_norm = None if objective.clip_norm is None else float(objective.clip_norm)
        self.reproducer = reproducers.of_optimizer(
            kind.__name__,
            miss.update.settings(miss.start, name),
            clip_norm,
            *map(np.asarray, (miss.situation.state[name], gradients[name])),
        )

    def _place(self, location: SourceLocation | None) -> None:
        if location:
            op, file, line = location.op or None, location.file or None, location.line or None
            self.finding = replace(self.finding, op=op, file=file, line=line, place=str(location))
