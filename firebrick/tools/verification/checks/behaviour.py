"""Checks of the brick against itself: it repeats, recomputes alike, and survives saving."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from firebrick.export.tensors.deferred import Values
from firebrick.runtime.errors import InputError
from firebrick.runtime.loading import load
from firebrick.runtime.memory.ladder import RECOMPUTE
from firebrick.runtime.model import Model, brick_of, session_of
from firebrick.runtime.report import Comparison
from firebrick.runtime.state.caches import cache_spans
from firebrick.tools.verification.batches import example_leaves
from firebrick.tools.verification.entry_points import Subject
from firebrick.tools.verification.observation import Arrays, identical
from firebrick.tools.verification.states import moment_of, options_of, stored


def predicting(model: Model, subject: Subject) -> Iterator[Comparison]:
    leaves = example_leaves(subject.call.arguments)
    first, second = (_outputs(model, subject, leaves) for _ in range(2))
    yield Comparison(subject.label, 1, "behaviour", "repeats bit for bit", identical(first, second))


def recomputing(model: Model, subject: Subject) -> Iterator[Comparison]:
    """Eager has seen one of the two schedules of a gradient, so the other must give its bits."""
    objective = session_of(model).state.manifest["objectives"][subject.entry]
    if not any(program["recompute"] for program in objective["gradient"]["programs"]):
        return
    leaves = example_leaves(subject.call.arguments)

    def results(target: Model) -> Mapping[Any, Values]:
        found = subject.observe(target, leaves)
        if any(program["writes"] for program in objective["gradient"]["programs"]):
            subject.train(target, leaves)
            names = session_of(target).state.places
            found.add("buffer", {name: stored(target, name) for name in names})
        return found.tensors

    expected = results(twin := model.clone())
    options = options_of(model)
    options["rungs"] = sorted({RECOMPUTE} ^ set(twin.memory.rungs))
    with Model(brick_of(model), **options) as other:
        same = identical(results(other), expected)
    yield Comparison(subject.label, 1, "behaviour", "recompute changes nothing", same)


def saving(model: Model, subjects: Sequence[Subject]) -> Iterator[Comparison]:
    """Make every call, save and load, and expect both models to go on alike."""
    manifest = session_of(model).state.manifest
    cache = cache_spans(manifest)

    def fills_cache(subject: Subject) -> bool:
        programs = (
            manifest["methods"][subject.entry]["programs"] if subject.kind == "method" else []
        )
        return any(cache.intersection(program["writes"]) for program in programs)

    def run_all(target: Model, chosen: Sequence[Subject] = subjects) -> list[Mapping[str, Any]]:
        results = []
        for each in chosen:
            # A method may refuse a second call, as when its cache is full.
            with contextlib.suppress(InputError):
                results.append(_outputs(target, each, example_leaves(each.call.arguments)))
        state = session_of(target).state
        moments = {
            f"{objective}/{moment}/{slot['name']}": moment_of(
                target, slot["name"], objective, moment
            )
            for objective, moment, index in state.moments()
            for slot in state.spans[index]["tensors"]
        }
        return [*results, {name: stored(target, name) for name in state.places}, moments]

    with model.clone() as original, tempfile.TemporaryDirectory() as folder:
        run_all(original, [each for each in subjects if not fills_cache(each)])  # none is saved
        original.save(path := Path(folder) / "saved.brick")
        with load(path, **options_of(model)) as reloaded:
            same = all(map(identical, run_all(original), run_all(reloaded)))
    yield Comparison("state", 2, "behaviour", "save and load change nothing", same)


def _outputs(model: Model, subject: Subject, leaves: Sequence[Any]) -> Arrays:
    if subject.kind == "train":
        return {"loss": np.array(subject.train(model, leaves).loss)}
    return {name: array for (_, name), array in subject.observe(model, leaves).tensors.items()}
