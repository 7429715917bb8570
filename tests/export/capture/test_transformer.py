import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from tests.support.compare import compiled

PADDING = torch.tensor([[False, False, False, False], [False, False, True, True]])
CAUSAL = nn.Transformer.generate_square_subsequent_mask(3)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(8, 2, 1, 1, 8, dropout=0.2, batch_first=True)

    def forward(self, source, target, mask, padding):
        return self.transformer(
            source,
            target,
            tgt_mask=mask,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )


def test_a_transformer_trains_and_predicts_with_masks_as_inputs(tmp_path):
    module = Translator()
    inputs = torch.randn(2, 4, 8), torch.randn(2, 3, 8), CAUSAL, PADDING
    objective = firebrick.Objective(
        lambda model, *inputs: F.mse_loss(model(*inputs), inputs[1]),
        inputs,
        torch.optim.SGD(module.parameters(), lr=0.1),
    )
    path = firebrick.build(firebrick.Recipe(module, inputs, objective), tmp_path / "model.brick")
    with firebrick.load(path) as model, torch.no_grad():
        # The example's mask was causal and its padding on the right; neither may be assumed.
        for mask, padding in ((CAUSAL, PADDING), (CAUSAL.T, PADDING.flip(1))):
            actual = torch.from_numpy(model.predict(*inputs[:2], mask, padding))
            torch.testing.assert_close(actual, module.eval()(*inputs[:2], mask, padding))


def layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 8, **options)


def encoder(**options):
    nests = options == {"batch_first": True}
    return nn.TransformerEncoder(layer(**options), 1, enable_nested_tensor=nests)


def causal_like(x):
    return nn.Transformer.generate_square_subsequent_mask(len(x))


CALLS = {
    "padded": (
        lambda: encoder(batch_first=True),
        lambda module, x, padding: module(x, src_key_padding_mask=padding),
    ),
    "padded, with a norm and no check of the mask": (
        lambda: nn.TransformerEncoder(
            layer(batch_first=True), 2, nn.LayerNorm(8), mask_check=False
        ),
        lambda module, x, padding: module(x, src_key_padding_mask=padding),
    ),
    "float mask": (
        lambda: layer(batch_first=True, norm_first=True, activation="gelu"),
        lambda module, x, padding: module(x, x[0, :, :4].triu(2), padding.float(), is_causal=True),
    ),
    "no weights": (
        lambda: nn.MultiheadAttention(8, 2, batch_first=True),
        lambda module, x, padding: module(x, x, x, padding, need_weights=False)[0],
    ),
    "causal": (
        lambda: encoder(norm_first=True, activation="gelu"),
        lambda module, x, _: (module(x, causal_like(x)), module(x, causal_like(x), is_causal=True)),
    ),
    "attention": (
        lambda: nn.MultiheadAttention(8, 2, batch_first=True),
        lambda module, x, padding: module(x, x, x, padding, average_attn_weights=False),
    ),
    "cross_attention": (
        lambda: nn.MultiheadAttention(8, 2, kdim=3, vdim=5, add_bias_kv=True, add_zero_attn=True),
        lambda module, x, padding: module(x[0], x[1, :, :3], x[1, :, 3:], padding[1]),
    ),
}


@pytest.fixture(scope="module")
def layers():
    torch.manual_seed(0)
    modules = nn.ModuleDict({name: make() for name, (make, _) in CALLS.items()}).eval()
    inputs = torch.randn(2, 4, 8), PADDING
    methods = {
        name: firebrick.Method(lambda all, *a, name=name: CALLS[name][1](all[name], *a), inputs)
        for name in CALLS
    }
    return modules, compiled(firebrick.Recipe(modules, methods=methods)), inputs


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("padding", [PADDING, PADDING.flip(1), PADDING | PADDING.flip(1)])
@pytest.mark.parametrize("name", CALLS)
def test_inference_matches_eager_with_its_fast_paths(layers, name, padding):
    modules, model, (x, _) = layers
    actual = torch.utils._pytree.tree_map(torch.from_numpy, model.methods[name](x, padding))
    with torch.no_grad():
        expected = CALLS[name][1](modules[name], x, padding)
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_padded_encoder_is_verified_for_any_number_of_rows(tmp_path):
    module, x = encoder(batch_first=True).eval(), torch.randn(5, 4, 8)
    padding = torch.arange(4) >= torch.tensor([[4], [2], [1], [3], [4]])
    example = {"src": x[:2], "src_key_padding_mask": padding[:2]}
    path = firebrick.build(firebrick.Recipe(module, example, batch_axis=0), tmp_path / "a.brick")
    with firebrick.load(path) as model, torch.no_grad():
        actual = torch.from_numpy(model.predict(src=x, src_key_padding_mask=padding))
        torch.testing.assert_close(actual, module(x, src_key_padding_mask=padding))
