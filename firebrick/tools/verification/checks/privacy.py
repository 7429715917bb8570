"""Checks of DP-SGD. A private brick is compared with eager with no noise, which is tested apart."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from firebrick.export.dp_sgd.calls import PrivateCall, settings_of
from firebrick.export.recipe import Recipe
from firebrick.export.tensors.deferred import pieces
from firebrick.runtime.format.brick import TOTAL
from firebrick.runtime.model import Model
from firebrick.runtime.report import Comparison
from firebrick.tools.verification.batches import example_leaves
from firebrick.tools.verification.entry_points import EntryPoint
from firebrick.tools.verification.states import moment_of

# The most standard errors that a statistic may be off. By chance, one check in 10**11 fails.
MOST_ERRORS = 7
FEWEST_DRAWS, MOST_CALLS = 1 << 14, 256


def without_noise(model: Model, recipe: Recipe) -> Model:
    """A clone with the recipe's privacy settings but no noise, or `model` if it is not private."""
    private = {name: each for name, each in recipe.objectives.items() if each.privacy}
    model = model.clone() if private else model
    for name, objective in private.items():
        model.objectives[name].privacy = replace(settings_of(objective), noise_multiplier=0)
    return model


def noise(model: Model, entry_point: EntryPoint) -> Iterator[Comparison]:
    """Tests the noise's mean and variance, and that it never repeats.

    It uses the gradient of an empty sample, which is the noise alone.
    """
    if not isinstance(call := entry_point.call, PrivateCall):
        return
    privacy = replace(call.privacy, noise_multiplier=call.privacy.noise_multiplier or 1)
    stated = privacy.noise_multiplier * privacy.max_grad_norm / (privacy.expected_batch_size or 1)
    empty = [x[:0] if np.ndim(x) else x for x in example_leaves(call.arguments)]
    sums: dict[str, np.ndarray] = {}
    firsts: list[bytes] = []
    while len(firsts) < 2 or (len(firsts) < MOST_CALLS and sum(sums.values())[0] < FEWEST_DRAWS):  # type: ignore[index]
        with model.clone() as twin:
            trainer = twin.objectives[entry_point.entry]
            trainer.privacy = privacy
            call.arguments.call(trainer.accumulate, empty)
            first = b""
            for name in call.parameters or ():
                total = moment_of(twin, name, entry_point.entry, TOTAL)
                for piece in () if total is None else pieces(total):
                    z, first = piece.astype(np.float64) / stated, first + piece[:4].tobytes()
                    sums[name] = sums.get(name, 0) + np.array([z.size, z.sum(), z @ z])
            firsts.append(first)
    yield Comparison(
        entry_point.label, 1, "noise", "never repeats", len(set(firsts)) == len(firsts)
    )
    for name, (count, total, squares) in {"all": sum(sums.values()), **sums}.items():  # type: ignore[misc]
        # The cube root of a chi-squared variable is close to normal (Wilson and Hilferty).
        variance = 2 / (9 * count)
        spread = (np.cbrt(squares / count) - 1 + variance) / math.sqrt(variance)
        errors = max(abs(spread), abs(total) / math.sqrt(count))
        remark = f"its deviation is {math.sqrt(squares / count):.3f} of the stated one"
        yield Comparison(
            entry_point.label, 1, "noise", name, bool(errors < MOST_ERRORS), remark=remark
        )
