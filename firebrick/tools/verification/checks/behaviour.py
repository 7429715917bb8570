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
from firebrick.runtime.state.caches import cache_buckets
from firebrick.tools.verification.batches import example_leaves
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.observation import Arrays, FirstResults, Observation, identical
from firebrick.tools.verification.states import (
    is_paged,
    mapped,
    moment_of,
    options_of,
    poisoned,
    stored,
)


def predicting(
    model: Model, entry_point: EntryPoint, leaves: Sequence[Any]
) -> Iterator[Comparison]:
    first, second = (_outputs(model, entry_point, leaves) for _ in range(2))
    yield _comparison(entry_point, leaves, "repeats bit for bit", identical(first, second))


def recomputing(
    model: Model, entry_point: EntryPoint, leaves: Sequence[Any], known: FirstResults | None
) -> Iterator[Comparison]:
    """Checks that the gradient has the same bits with and without the recompute rung.

    Only one of those two schedules has been compared with eager. If its results on `leaves` are
    `known`, it need not run again.
    """
    objective = session_of(model).state.manifest["objectives"][entry_point.entry]
    if not any(program["recompute"] for program in objective["gradient"]["programs"]):
        return

    def results(target: Model, known: FirstResults | None = None) -> Mapping[Any, Values]:
        found = Observation(dict(known.tensors)) if known else entry_point.observe(target, leaves)
        if any(program["writes"] for program in objective["gradient"]["programs"]):
            entry_point.train(target, leaves)
            names = session_of(target).state.places
            found.add("buffer", {name: stored(target, name) for name in names})
        return found.tensors

    twin = model.clone()
    expected = results(twin, known)
    options = options_of(model)
    options["rungs"] = sorted({RECOMPUTE} ^ set(known.rungs if known else twin.memory.rungs))
    with poisoned(mapped(Model(brick_of(model), **options))) as other:
        same = identical(results(other), expected)
    yield _comparison(entry_point, leaves, "recompute changes nothing", same)


def packing(model: Model, entry_point: EntryPoint, leaves: Sequence[Any]) -> Iterator[Comparison]:
    """Checks that a call has the same bits on packed weights as on stored ones.

    Which of the two has been compared with eager depends on the calls that came before.
    """
    if "packed" not in entry_point.program or is_paged(model):
        return
    results = []
    for packs in (True, False):
        with (
            poisoned(Model(brick_of(model), **options_of(model), packs=packs)) as other,
            contextlib.suppress(InputError),  # a method's, as when its cache is full
        ):
            results.append(entry_point.observe(entry_point.prepared(other), leaves).tensors)
    if results:
        same = identical(results[0], results[-1])
        yield _comparison(entry_point, leaves, "packing changes nothing", same)


def saving(model: Model, entry_points: Sequence[EntryPoint]) -> Iterator[Comparison]:
    """Makes every call, saves and loads, and checks that both models then behave the same."""
    manifest = session_of(model).state.manifest
    cache = cache_buckets(manifest)

    def fills_cache(entry_point: EntryPoint) -> bool:
        programs = (
            manifest["methods"][entry_point.entry]["programs"]
            if entry_point.kind == "method"
            else []
        )
        return any(cache.intersection(program["writes"]) for program in programs)

    def run_all(
        target: Model, chosen: Sequence[EntryPoint] = entry_points
    ) -> list[Mapping[str, Any]]:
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
            for slot in state.buckets[index]["tensors"]
        }
        return [*results, {name: stored(target, name) for name in state.places}, moments]

    with model.clone() as original, tempfile.TemporaryDirectory() as folder:
        # A KV cache is not saved, so the calls that fill one wait until afterwards.
        run_all(original, [each for each in entry_points if not fills_cache(each)])
        path = Path(folder) / "saved.brick"
        original.save(path)
        with load(path, **options_of(model)) as reloaded:
            same = all(map(identical, run_all(original), run_all(reloaded)))
    yield Comparison("state", 2, "behaviour", "save and load change nothing", same)


def _comparison(entry_point: EntryPoint, leaves: Sequence[Any], name: str, ok: bool) -> Comparison:
    sizes = entry_point.sizes_in(leaves)
    return Comparison(entry_point.label, 1, "behaviour", name, ok, sizes=sizes)


def _outputs(model: Model, entry_point: EntryPoint, leaves: Sequence[Any]) -> Arrays:
    if entry_point.kind == "train":
        return {"loss": np.array(entry_point.train(model, leaves).loss)}
    return {name: array for (_, name), array in entry_point.observe(model, leaves).tensors.items()}
