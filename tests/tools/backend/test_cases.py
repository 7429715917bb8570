"""The backend on the problems that are easy to get wrong, with and without dynamic sizes."""

import pytest
import torch
from torch import nn

from tests.support.backend import gradients, like_eager
from tests.support.cases import CASES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_gives_eagers_losses_gradients_and_buffers(name, dynamic):
    def script(compile):
        case, seen = CASES[name](), []
        loss = compile(case.loss, dynamic=dynamic)
        for step in range(2):
            seen.append(loss(case.model, case.batch(step)))
            seen[-1].backward()
        # The first call's comparison with eager, on the same draws, is what holds a random case.
        return [] if case.stochastic else (seen, gradients(case.model), case.model.state_dict())

    like_eager(script, atol=1e-4, falls_back=name == "gradient_penalty")


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
def test_the_fused_inference_kernels_of_a_transformer(dynamic):
    def script(compile):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()

        def run(x, padding, causal):
            masks = [(None, None), (None, padding), (causal, None), (causal, padding)]
            weighed = layer.self_attn(x, x, x, key_padding_mask=padding)
            alone = layer.self_attn(x, x, x, need_weights=False)[0]
            return [layer(x, *each) for each in masks], weighed, alone

        run, seen = compile(run, dynamic=dynamic), []
        for length in (5, 7):
            padding = torch.arange(length) >= torch.tensor([[length], [3], [2]])
            with torch.no_grad():
                causal = torch.ones(length, length, dtype=torch.bool).triu(1)
                seen.append(run(torch.randn(3, length, 8), padding, causal))
        return seen

    like_eager(script, atol=1e-5)
