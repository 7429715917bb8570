"""The recurrence of transformers' Mamba layers, whose Python loop would fix the length."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.loops.scan import scan_without_draws

_NAME = "mamba_selective_scan"  # each architecture's source file has its own copy


@contextmanager
def scanning_selectively(model: nn.Module) -> Iterator[None]:
    kinds = {type(x) for x in model.modules() if type(x).__module__.startswith("transformers.")}
    with ExitStack() as patches:
        for source_file in set(map(inspect.getmodule, kinds)):
            if _NAME in vars(source_file):
                patches.enter_context(mock.patch.object(source_file, _NAME, _selective_scan))
        yield


def _selective_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **choices_of_method: Any,
) -> Any:
    """h = exp(dt A) h + dt B x and y = C h + D x. Time is the last axis, as in transformers."""
    x, step = hidden_states.mT, dt.mT if delta_bias is None else dt.mT + delta_bias
    step, rate = F.softplus(step) if delta_softplus else step, A.T.contiguous()

    # The state has its channels last, since there are enough of those to fill vectors.
    def advance(state: Tensor, now: list[Tensor]) -> tuple[Tensor, Tensor]:
        step, x, write, read = now
        state = (step * rate).exp() * state + write * x
        return state, (read * state).sum(1)

    xs = [step.unsqueeze(2), (step * x).unsqueeze(2), B.mT.unsqueeze(3), C.mT.unsqueeze(3)]
    last, y = scan_without_draws(advance, rate.new_zeros(x.shape[0], *rate.shape), xs, dim=1)
    y = y if D is None else y + x * D
    y = y.mT if z is None else (y * F.silu(z.mT)).mT
    return (y, last.mT) if return_last_state else y
