"""Measures how far quantizing moves a brick's results from those of the original weights."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from firebrick.export.capture.out_of_core import for_eager
from firebrick.export.recipe import Recipe
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.deferred import pieces
from firebrick.export.weights.sources import tensors_of
from firebrick.runtime.errors import InputError
from firebrick.runtime.format.arrays import is_inexact
from firebrick.runtime.goldens import MASKING_SIZE
from firebrick.runtime.model import Model, session_of
from firebrick.tools.verification.batches import example_leaves
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.observation import Observation
from firebrick.tools.verification.reference.eager import EagerError, Situation
from firebrick.tools.verification.states import is_paged, stored


def quantization_cost(
    model: Model, recipe: Recipe, originals: ModelTensors, entry_points: Sequence[EntryPoint]
) -> dict[str, float]:
    """For each call that stands for the brick, its results' change on the example over their norm.

    Those are predict and each evaluate. The methods count only in a brick that has neither.
    """
    plain, session = tensors_of(replace(recipe, quantize=None)), session_of(model)
    state = {
        name: for_eager(
            plain,
            name,
            plain.values(name) if name in originals.quantized else stored(model, name),
            out_of_core=is_paged(model) or plain.is_large,
        )
        for name in plain.by_name
    }
    costs = {}
    for entry_point in [x for x in entry_points if not x.commits] or entry_points:
        call, leaves = entry_point.call, example_leaves(entry_point.call.arguments)
        key = entry_point.random_key(session.seed, session.counter)
        with suppress(EagerError, InputError):
            original = Situation(plain, call, state, leaves, key, half=entry_point.half).run()
            actual = entry_point.observe(model.clone(), leaves)
            kind = "loss" if call.is_loss else "output"
            if math.isfinite(change := _change(actual, original, kind)):
                costs[entry_point.label] = change
    return costs


def _change(actual: Observation, original: Observation, kind: str) -> float:
    """NaN if there is nothing to measure it against."""
    moved = size = 0.0
    found = actual.named(kind)
    for name, values in original.named(kind).items():
        if is_inexact(values.dtype) and name in found and found[name].shape == values.shape:
            for ours, theirs in zip(pieces(found[name]), pieces(values), strict=True):
                counts = np.abs(theirs.astype(np.complex64)) < MASKING_SIZE
                wide = theirs[counts].astype(np.complex128)
                moved += float(np.linalg.norm(ours[counts].astype(wide.dtype) - wide)) ** 2
                size += float(np.linalg.norm(wide)) ** 2
    return math.sqrt(moved / size) if size else math.nan
