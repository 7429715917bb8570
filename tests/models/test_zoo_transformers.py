"""The zoo's language models give transformers' logits from the same weights."""

import re

import pytest
import torch
import transformers

import firebrick
from firebrick.models.blocks.carried import Pass
from firebrick.models.series.autoformer import decompose

NAMES = {
    r"^(model|backbone|rwkv)\.": "",
    r"^(embed_tokens|embeddings)": "embedding",
    r"^(final_norm|norm_f|final_layernorm|ln_out|out_norm)": "norm",
    r"^lm_head": "head",
    r"^blocks\.0\.pre_ln": "embedding_norm",
    r"^blocks": "layers",
    r"\.mamba_decoder": "",
    r"shared_transf\w*\.input_layernorm": "shared.block.attention_norm",
    r"shared_transf\w*\.self_attn\.linear_(\w)_adapter_list\.\d+": r"shared.adapters.\1_proj",
    r"shared_transf\w*\.feed_forward\.(\w+)_adapter_list\.\d+": r"shared.adapters.\1",
    r"shared_transf\w*(\.self_attn|\.feed_forward)?": "shared.block",
    r"(\d)\.linear\.": r"\1.shared.out.",
    r"(layers\.\d)\.(temporal_pre_norm|norm|input_layernorm|ln1|norm_mlstm)\.": r"\1.mixer_norm.",
    r"channel_pre_norm|pre_ff_layernorm|ln2|norm_ffn": "mlp_norm",
    r"\.(temporal_block|mamba|self_attn|attention|mlstm_layer)\.": ".mixer.",
    r"\.(mlp_block|feed_forward|ffn)\.": ".mlp.",
    r"\.(q_proj|q)\.": ".query.",
    r"\.(k_proj|k)\.": ".key.",
    r"\.(v_proj|v)\.": ".value.",
    r"\.(o_proj|out_proj|linear_out|output)\.": ".out.",
    r"gate_up_proj": "gate_and_up",
    r"gate_proj|linear_y|proj_up_gate|ogate_preact": "gate",
    r"up_proj|linear_x|proj_up": "up",
    r"down_proj|proj_down": "down",
    r"conv_?1d": "convolve",
    r"rg_lru\.recurrent_param": "unit.rate",
    r"rg_lru\.input_gate_": "unit.input_gate.",
    r"rg_lru\.recurrent_gate_": "unit.recurrence_gate.",
    r"time_decay": "log_rate",
    r"time_first": "bonus",
    r"igate_preact": "memory.input_gate",
    r"fgate_preact": "memory.forget_gate",
    r"multihead_norm": "memory.norm",
    r"(x|dt)_proj_": r"\1_proj.",
}


def renamed(state):
    result = {}
    for key, tensor in state.items():
        # A shared block holds the adapters of all its calls. The first call is in layer 1.
        place = re.search(r"layers\.(\d).*adapter_list\.(\d)", key)
        if place and int(place[1]) != int(place[2]) + 1:
            continue
        for pattern, replacement in NAMES.items():
            key = re.sub(pattern, replacement, key)
        result[key] = tensor[:, 0].T if key.endswith("convolve.weight") else tensor
    return result


def owners(state, suffix):
    return [key.removesuffix(suffix) for key in state if key.endswith(suffix)]


def gemma(state):
    for key, tensor in state.items():
        state[key] = tensor + 1 if "norm" in key else tensor.flatten() if "bias" in key else tensor


def mamba(state, heads=1, interleaved=False):
    for at in owners(state, "A_log"):
        both = state.pop(at + "in_proj.weight")
        halves = (both[::2], both[1::2]) if interleaved else both.chunk(2)
        state[at + "up.weight"], state[at + "gate.weight"] = halves
        for name in ("convolve.weight", "convolve.bias"):
            state[at + "branch." + name] = state.pop(at + name)
        names = {"A_log": "log_rate", "D": "skip", "x_proj.weight": "select.weight"}
        names |= {"dt_proj.weight": "step.weight", "dt_proj.bias": "step.bias"}
        for n, part in enumerate(("dt", "b", "c")):
            names[f"{part}_layernorm.weight"] = f"norms.{n}.weight"
        for theirs, ours in names.items():
            if (tensor := state.pop(at + theirs, None)) is not None:
                for head, part in enumerate(tensor if heads > 1 else [tensor]):
                    state[f"{at}branch.heads.{head}.{ours}"] = part.T if theirs == "A_log" else part


def mamba2(state):
    for at in owners(state, "A_log"):
        sizes = [len(state[at + name]) for name in ("norm.weight", "convolve.bias", "D")]
        parts = state.pop(at + "in_proj.weight").split(sizes)
        for name, part in zip(("gate", "up", "decay.step"), parts, strict=True):
            state[f"{at}{name}.weight"] = part
        for theirs, ours in {
            "A_log": "decay.log_rate",
            "dt_bias": "decay.step.bias",
            "D": "skip",
        }.items():
            state[at + ours] = state.pop(at + theirs)


def rwkv(state):
    for at in owners(state, "time_mix_key"):
        order = ("receptance", "key", "value") if "mixer" in at else ("key", "receptance")
        mixes = [state.pop(f"{at}time_mix_{name}").flatten() for name in order]
        state[at + "shift.share"] = 1 - torch.stack(mixes)


def jamba(state):
    mamba(state)
    for at in owners(state, "experts.down"):
        pairs = zip(
            state.pop(at + "experts.gate_and_up"), state.pop(at + "experts.down"), strict=True
        )
        for n, (both, down) in enumerate(pairs):
            for name, part in zip(("gate", "up", "down"), (*both.chunk(2), down), strict=True):
                state[f"{at}experts.{n}.{name}.weight"] = part


def zamba(state):
    mamba(state, heads=2, interleaved=True)
    for at in owners(state, "block.gate.weight"):
        halves = [state.pop(f"{at}block.{name}.weight") for name in ("gate", "up")]
        state[at + "block.gate_and_up.weight"] = torch.cat(halves)


ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 128}
# The options on our side, transformers' class and its options, and what renaming leaves to do.
CASES = {
    "recurrent-gemma": (
        {},
        "RecurrentGemma",
        {**ATTENTION, "num_key_value_heads": 1, "intermediate_size": 192}
        | {"attention_window_size": 5},
        gemma,
    ),
    "mamba": ({}, "Mamba", {"state_size": 4}, mamba),
    "falcon-mamba": ({}, "FalconMamba", {"state_size": 4}, mamba),
    "mamba2": (
        {},
        "Mamba2",
        {"state_size": 8, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
        mamba2,
    ),
    "rwkv4": ({}, "Rwkv", {"rescale_every": 0}, rwkv),
    "xlstm": (
        {"block": "7b", "slstm_layers": [], "width": 128, "logit_cap": 30},
        "xLSTM",
        {"num_heads": 2, "chunk_size": 4},
        lambda state: None,
    ),
    "jamba": (
        {"layers": 4, "attention_period": 4},
        "Jamba",
        {**ATTENTION, "num_key_value_heads": 2, "intermediate_size": 112, "num_experts": 3}
        | {"mamba_d_state": 4, "attn_layer_period": 4, "attn_layer_offset": 2},
        jamba,
    ),
    "zamba": (
        {"layers": 3, "hybrid_layers": [1, 2]},
        "Zamba",
        {**ATTENTION, "mamba_d_state": 4, "layers_block_type": ["mamba", "hybrid", "hybrid"]},
        zamba,
    ),
    "zamba2": (
        {"layers": 4, "hybrid_layers": [1, 2, 3]},
        "Zamba2",
        {**ATTENTION, "mamba_d_state": 8, "n_mamba_heads": 4, "chunk_size": 8}
        | {"layers_block_type": ["mamba", *["hybrid"] * 3], "num_mem_blocks": 2}
        | {"adapter_rank": 4, "use_shared_attention_adapter": True, "use_mem_rope": True},
        mamba2,
    ),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_the_same_weights_give_transformers_logits(name):
    options, architecture, settings, rearrange = CASES[name]
    ours = firebrick.models.recipe(name, **options).model.eval()
    config = getattr(transformers, f"{architecture}Config")(
        vocab_size=ours.options.vocabulary,
        hidden_size=ours.options.width,
        num_hidden_layers=ours.options.layers,
        tie_word_embeddings=ours.options.tied_head,
        **settings,
    )
    theirs = getattr(transformers, f"{architecture}ForCausalLM")(config).eval()
    # Zeros and ones would hide a weight in the wrong place.
    for parameter in theirs.parameters():
        parameter.add_(torch.randn_like(parameter) / 5)
    rearrange(state := renamed(theirs.state_dict()))
    ours.load_state_dict(state)
    tokens = torch.randint(1, 32, (3, 16))
    expected = theirs(input_ids=tokens, use_cache=False).logits
    torch.testing.assert_close(ours(tokens), expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_gated_deltanet_equals_qwen3_nexts_layer():
    """That model has the same mixer, with its projections packed by head."""
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

    sizes = {"num_key_heads": 3, "num_value_heads": 3, "key_head_dim": 8, "value_head_dim": 16}
    settings = {f"linear_{name}": size for name, size in sizes.items()}
    theirs = Qwen3NextGatedDeltaNet(transformers.Qwen3NextConfig(hidden_size=32, **settings), 0)
    ours = firebrick.models.recipe("gated-deltanet").model.layers[0].mixer
    *up, gate = theirs.in_proj_qkvz.weight.view(3, -1, 32).split([8, 8, 16, 16], 1)
    strength, step = theirs.in_proj_ba.weight.view(3, 2, 32).unbind(1)
    state = {
        "up.weight": torch.cat([part.flatten(0, 1) for part in up]),
        "convolve.weight": theirs.conv1d.weight[:, 0].T,
        "decay.log_rate": theirs.A_log.normal_(-2),
        "decay.step.weight": step,
        "decay.step.bias": theirs.dt_bias.normal_(),
        "strength.weight": strength,
        "output.norm.weight": theirs.norm.weight.normal_(),
        "output.gate.weight": gate.flatten(0, 1),
        "output.out.weight": theirs.out_proj.weight,
    }
    ours.load_state_dict(state)
    x = torch.randn(2, 11, 32)
    torch.testing.assert_close(ours(x, Pass()), theirs(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("source_length", [18, 20])
@torch.no_grad()
def test_auto_correlation_equals_autoformers_layer(source_length):
    """transformers' Autoformer and Informer are probabilistic variants, so only parts compare."""
    from transformers.models.autoformer.modeling_autoformer import AutoformerAttention

    theirs = AutoformerAttention(16, 2, bias=False, autocorrelation_factor=1).eval()
    ours = firebrick.models.recipe("autoformer").model.decoder[0].cross
    ours.load_state_dict({k[1:]: v for k, v in renamed(theirs.state_dict(prefix=".")).items()})
    x, source = torch.randn(1, 18, 16), torch.randn(1, source_length, 16)
    torch.testing.assert_close(ours(x, source), theirs(x, source)[0], rtol=1e-4, atol=1e-4)


def test_decomposition_equals_autoformers_layer():
    from transformers.models.autoformer import modeling_autoformer as modeling

    layer = modeling.AutoformerSeriesDecompositionLayer(transformers.AutoformerConfig())
    x = torch.randn(2, 18, 3)
    torch.testing.assert_close(decompose(x, layer.kernel_size), layer(x))
