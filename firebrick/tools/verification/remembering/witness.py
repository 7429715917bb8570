"""A digest of what the user's own objects really do in eager, in the first calls of a loop.

It shows a change that neither the brick nor the fingerprint does, as in a file, a C extension or a
hook inside autograd. No tolerance is involved: any other bit means a full check.
"""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from firebrick.export.dp_sgd.calls import PrivateCall
from firebrick.export.recipe import Recipe
from firebrick.export.tensors.deferred import Values, pieces
from firebrick.export.weights.sources import tensors_of
from firebrick.runtime.manifest import Manifest
from firebrick.runtime.training.control import FIRST_SCALE
from firebrick.tools.verification.batches import example_leaves, variants
from firebrick.tools.verification.entry_points import EntryPoint, entry_points_of
from firebrick.tools.verification.reference.eager import (
    EagerError,
    EagerRun,
    Situation,
    initial_state,
)
from firebrick.tools.verification.reference.own_model import can_lend
from firebrick.tools.verification.reference.own_optimizer import OwnOptimizer


def witness(recipe: Recipe, manifest: Manifest, *, out_of_core: bool) -> str | None:
    """None if eager fails."""
    digest, originals = hashlib.sha256(), tensors_of(recipe)
    state = initial_state(originals, out_of_core=out_of_core)
    try:
        for each in entry_points_of(recipe, originals, manifest):
            leaves, key = example_leaves(each.call.arguments), each.random_key(0, 0)
            situation = Situation(originals, each.call, state, leaves, key, half=each.half)
            if each.after:
                source = example_leaves(each.after.call.arguments)
                written = (
                    replace(situation, call=each.after.call, leaves=source).run().named("buffer")
                )
                situation = replace(situation, state={**state, **written})
            for name, values in _results(each, situation):
                digest.update(ascii([name, values.shape, values.dtype]).encode())
                for piece in pieces(values):
                    digest.update(np.ascontiguousarray(piece).view(np.uint8).data)
    except (EagerError, RuntimeError):  # an optimizer may refuse a gradient that is not finite
        return None
    return digest.hexdigest()


def _results(entry_point: EntryPoint, situation: Situation) -> Iterator[tuple[Any, Values]]:
    """Those of the call on its example, of the optimizer's step, and of a second forward pass."""
    situation = situation.without_overflow(FIRST_SCALE if situation.call.scales_loss else 1.0)
    yield from _listed(first := situation.run())
    state, past = {**situation.state, **first.named("buffer")}, first.past
    if entry_point.objective and can_lend(situation.originals, state):
        optimizer = OwnOptimizer(entry_point.objective, is_elementwise=False)
        stepped, past = optimizer.step(situation.originals, state, past, first.named("gradient"))
        yield from stepped
        state |= stepped
    del first
    call, generator = situation.call, torch.Generator().manual_seed(0)
    if call.is_loss and not isinstance(call, PrivateCall):
        call = replace(call, function=partial(_forward, call.function))
    later = replace(situation, call=call, state=state, past=past)
    others = [next(iter(variants(leaf, 1, generator)), leaf) for leaf in situation.leaves]
    for leaves in others, situation.leaves:
        with suppress(EagerError):  # a method may refuse any second call, as with a full cache
            yield from _listed(replace(later, leaves=leaves).run())
            return


def _listed(run: EagerRun) -> Iterator[tuple[Any, Values]]:
    yield [run.layout, run.untied, sorted(run.past.changed)], np.empty(0)
    yield from run.tensors.items()


def _forward(loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The loss with nothing to differentiate."""
    result = loss(*args, **kwargs)
    return (result[0].detach(), *result[1:]) if isinstance(result, tuple) else result.detach()
