"""How strong each input of each matrix is, which tells the rounding where errors matter.

In a transformer the same few inputs are large whatever the text, so random tokens show them about
as well as real ones.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from firebrick.export.calls import loss_calls, method_calls, predict_calls
from firebrick.export.capture.call import Call
from firebrick.export.capture.out_of_core import for_eager, running_out_of_core, stand_in
from firebrick.export.exclusion import exclusive
from firebrick.export.overrides.grouped_weights import Plain, View, WeightUses
from firebrick.export.pytrees import Arguments
from firebrick.export.recipe import Recipe
from firebrick.export.replica import ModelTensors, Replica
from firebrick.export.tensors.quantized import Form
from firebrick.export.trace.rng import counter_randomness
from firebrick.export.weights.decoder_caches import cache_buffers, untouched
from firebrick.runtime.errors import SpillError

log = logging.getLogger(__name__)

ROWS, LENGTH = 4, 64  # of random tokens
# Fewer rows of activations would say more about those rows than about the model.
LEAST_ROWS = 16


def input_powers(
    tensors: ModelTensors, recipe: Recipe, forms: Mapping[str, Form]
) -> dict[str, Tensor]:
    """The mean square of each input, for those weights whose matmuls got enough rows."""
    for calls in _candidates(recipe):
        sums: dict[str, Tensor] = {}
        counts: Counter[str] = Counter()
        try:
            for call in calls:
                _run(tensors, call, forms, sums, counts)
        except (MemoryError, SpillError):
            raise
        except Exception as error:  # if the fault is the model's, the trace will say where
            log.info("Calibration cannot run %s: %r", call.name, error)
            continue
        return {
            name: (total / counts[name]).float()
            for name, total in sums.items()
            if counts[name] >= LEAST_ROWS and total.float().isfinite().all()
        }
    return {}


def _candidates(recipe: Recipe) -> Iterator[Sequence[Call]]:
    """Random tokens, and else the examples, unless those are private."""
    if getattr(recipe.model, "main_input_name", None) == "input_ids":
        yield [Call("random tokens", _on_random_tokens, Arguments((), []))]
    if not any(objective.privacy for objective in recipe.objectives.values()):
        losses = [call for name in recipe.objectives for call in loss_calls(recipe, name, None)]
        methods = [call for name in recipe.methods for call in method_calls(recipe, name)]
        yield [*predict_calls(recipe), *losses] or methods


def _on_random_tokens(model: Any) -> None:
    words = len(model.get_input_embeddings().weight)
    # The counter's draws are the same on every machine.
    ids = torch.randint(words, (ROWS, LENGTH))
    model(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))


@exclusive()
def _run(
    tensors: ModelTensors,
    call: Call,
    forms: Mapping[str, Form],
    sums: dict[str, Tensor],
    counts: Counter[str],
) -> None:
    with torch.inference_mode(False):
        # Lazy stand-ins spare a copy of the whole model.
        caches = set(map(tensors.name_of, cache_buffers(tensors.model)))
        stand_ins = {
            name: untouched(*own.shape, dtype=own.dtype)
            if name in caches
            else stand_in(for_eager(tensors, name, tensors.values(name), out_of_core=True))
            for name, own in tensors.by_name.items()
        }
        replica = Replica(tensors, stand_ins)
        pairs = zip(call.arguments.leaves.values(), call.arguments.tensors(), strict=True)
        leaves = [x if isinstance(x, float) else each.detach().cpu().clone() for x, each in pairs]
        with (
            replica.active(training=False, function=call.function) as model,
            running_out_of_core(stand_ins.values()),
            _Listener(tensors, replica.seen, forms, sums, counts),
            counter_randomness(torch.zeros(2, dtype=torch.int64)),
        ):
            call.run(model, leaves)


class _Listener(WeightUses):
    def __init__(
        self,
        originals: ModelTensors,
        seen: Mapping[str, Tensor],
        forms: Mapping[str, Form],
        sums: dict[str, Tensor],
        counts: Counter[str],
    ) -> None:
        super().__init__(originals, seen, forms)
        self._sums, self._counts = sums, counts

    def matmul(self, view: View, x: Tensor, bias: Tensor | None, plain: Plain) -> Tensor:
        rows = x.detach().reshape(-1, x.shape[-1]).double()
        self._sums[view.name] = rows.square().sum(0) + self._sums.get(view.name, 0)
        self._counts[view.name] += len(rows)
        return plain(x)
