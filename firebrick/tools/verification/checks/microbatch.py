"""Keeps the micro-batch rung only where the pieces of a batch add up to the whole."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from firebrick.compile.pipeline import compile_recipe
from firebrick.export.calls import loss_calls
from firebrick.export.capture.call import Call
from firebrick.export.recipe import Recipe
from firebrick.runtime.errors import InputError
from firebrick.runtime.execution.pieces import pieces_of
from firebrick.runtime.execution.shapes import InputShapes
from firebrick.runtime.execution.signatures import batched
from firebrick.runtime.format.brick import Brick
from firebrick.runtime.manifest import TF32, Program
from firebrick.runtime.memory.ladder import MICRO_BATCH, PAGE, RECOMPUTE
from firebrick.runtime.model import Model
from firebrick.runtime.system.detect import (
    best_module,
    default_device,
    default_threads,
    missing_features,
)
from firebrick.tools.verification.batches import example_leaves, variants
from firebrick.tools.verification.checks.batch_axis import with_rows
from firebrick.tools.verification.states import poisoned
from firebrick.tools.verification.tolerance import EPSILONS

# Summing in another order changes a loss or a norm by a few roundings.
TOLERANCE = 5e-5
# The fp16 loss scale is low here, since a piece has larger gradients and would overflow first.
MODEST_SCALE = 64.0
# Beyond this many bytes of weights the comparison pages, so that a build stays small.
PAGED_FROM = 64 << 20


def check_splits(brick: Brick, recipe: Recipe) -> None:
    """Removes the micro-batch programs that disagree with the whole batch's.

    It compares the brick with itself, on the example and on one other batch.
    """
    runnable = None
    for name, objective in brick.manifest["objectives"].items():
        for number, program in enumerate(objective["gradient"]["programs"]):
            if not program["splits"]:
                continue
            is_foreign = all(map(missing_features, brick.manifest["modules"]))
            runnable = runnable or (compile_recipe(recipe, ["cpu"]) if is_foreign else brick)
            call = loss_calls(recipe, name, None)[number]
            if reason := next(_differences(runnable, name, number, call), None):
                program["splits"], objective["unsplit"] = [], reason


def _differences(brick: Brick, name: str, number: int, call: Call) -> Iterator[str]:
    example, generator = example_leaves(call.arguments), torch.Generator().manual_seed(0)
    other = [next(iter(variants(leaf, 1, generator)), leaf) for leaf in example]
    manifest = copy.deepcopy(brick.manifest)
    program = manifest["objectives"][name]["gradient"]["programs"][number]
    brick, splits = replace(brick, manifest=manifest), program["splits"]
    module = best_module(manifest["modules"], default_device(manifest["modules"]))
    half = program["half"] or (TF32 if module.get("tf32") else None)
    tolerance = EPSILONS[half] if half else TOLERANCE
    for sources in ([example], [other], [example, other]):
        if not (leaves := _batch(program, splits[0]["axis"], sources)):
            continue
        shapes = [np.shape(leaf) for leaf in leaves]
        with contextlib.suppress(InputError):  # the made-up batch may not be a valid one
            whole = _observe(brick, name, call, leaves, [])
            for split in splits:
                program["splits"] = [split]
                pieces = _observe(brick, name, call, leaves, [MICRO_BATCH])
                if not np.allclose(pieces, whole, tolerance, 1e-7, equal_nan=True):
                    count = len(pieces_of(program, split, shapes))
                    yield (
                        f"the loss and gradient norm are {whole}, but {pieces} in {count} "
                        "pieces, so rows affect each other or batch_weight is not the denominator"
                    )


def _batch(program: Program, axis: int, sources: Sequence[list[Any]]) -> list[Any] | None:
    """Free rows may be few in the example, so they are repeated until they make unequal pieces."""
    has_rows = batched(program["inputs"], axis)
    rows = InputShapes(program).axes[has_rows.index(True)][axis]
    if not rows.dim:
        return sources[0] if len(sources) == 1 else None
    return with_rows(sources, has_rows, axis, rows.fitting(4 * rows.lengths[0] + 3))


def _observe(
    brick: Brick, name: str, call: Call, leaves: Sequence[Any], rungs: list[str]
) -> list[float]:
    rungs += [RECOMPUTE] + [PAGE] * (sum(bucket.size for bucket in brick.buckets) > PAGED_FROM)
    # Train a clone, since the model itself would write to the brick's own memory.
    with poisoned(Model(brick, default_threads(), rungs=rungs)) as model:
        if (trainer := model.clone().objectives[name]).privacy:
            trainer.privacy = replace(trainer.privacy, noise_multiplier=0)
        if call.precision == "fp16":
            trainer.loss_scale = MODEST_SCALE
        step = call.arguments.call(trainer.train_step, leaves)
    return [step.loss, step.grad_norm]
