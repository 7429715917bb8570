"""From the same weights, the zoo's encoders equal transformers' or their authors' own."""

import re

import pytest
import torch
import transformers
from torch.testing import assert_close

import firebrick

LAYER = {
    r"attention\.(attention|self)\.": "attention.",
    r"attention\.output\.dense|attention\.out_proj": "attention.out",
    r"attention\.output\.LayerNorm|layernorm_before": "attention_norm",
    r"output\.LayerNorm|layernorm_after|final_layer_norm": "mlp_norm",
    r"intermediate\.dense|feed_forward\.intermediate_dense": "up",
    r"output\.dense|feed_forward\.output_dense": "down",
    r"q_proj|W_q": "query",
    r"k_proj|W_k": "key",
    r"v_proj|W_v": "value",
}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def stirred_state(peer, names):
    """Under the zoo's names, with no weight left at zero or one. Keys' biases have no effect."""
    for parameter in peer.eval().parameters():
        parameter.add_(torch.randn_like(parameter) / 5)
    state = {}
    for key, tensor in peer.state_dict().items():
        for pattern, replacement in (LAYER | names).items():
            key = re.sub(pattern, replacement, key)
        state[key] = tensor
    return {key: tensor for key, tensor in state.items() if not key.endswith("key.bias")}


def loaded(name, state, **options):
    model = firebrick.models.recipe(name, **options).model.eval()
    model.load_state_dict(state)
    return model


@pytest.mark.parametrize(
    ("block", "late_stride"), [("basic", False), ("bottleneck", False), ("bottleneck", True)]
)
def test_resnet(block, late_stride):
    config = transformers.ResNetConfig(
        embedding_size=4,
        hidden_sizes=[4, 8] if block == "basic" else [16, 32],
        depths=[2, 2],
        layer_type=block,
        downsample_in_bottleneck=not late_stride,
        num_labels=4,
    )
    peer = transformers.ResNetForImageClassification(config)
    names = {
        r"resnet\.embedder\.embedder": "stem",
        r"resnet.*stages\.(\d)\.layers\.(\d)": lambda at: f"blocks.{2 * int(at[1]) + int(at[2])}",
        r"\.layer\.": ".steps.",
        "convolution": "0",
        "normalization": "1",
        r"classifier\.1": "head",
    }
    options = {"block": block, "late_stride": late_stride, "depths": [2, 2]}
    model, images = (
        loaded("resnet", stirred_state(peer, names), **options),
        torch.randn(3, 3, 21, 21),
    )
    for training in True, False:
        assert_close(model.train(training)(images), peer.train(training)(images).logits)


def videomae_pair(peer_class, **options):
    config = transformers.VideoMAEConfig(
        image_size=8,
        patch_size=4,
        num_frames=4,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=128,
        decoder_hidden_size=16,
        decoder_num_hidden_layers=1,
        decoder_num_attention_heads=2,
        decoder_intermediate_size=64,
        layer_norm_eps=1e-6,
        use_mean_pooling="classes" in options,
        num_labels=4,
    )
    names = {
        r"videomae.*projection": "cubes",
        r"videomae\.encoder\.layer": "layers",
        r"videomae\.layernorm|fc_norm": "norm",
        "classifier": "head",
        "encoder_to_decoder": "decoder.narrow",
        "mask_token": "decoder.mask_token",
        "decoder_layers": "layers",
    }
    state = stirred_state(peer := peer_class(config), names)
    state |= {key: state[key].flatten() for key in state if "mask_token" in key}
    return loaded("videomae", state, layers=2, **options), peer


def test_videomaes_reconstruction_error():
    model, peer = videomae_pair(transformers.VideoMAEForPreTraining)
    visible, hidden = model.tubes(videos := torch.randn(3, 4, 3, 8, 8))
    mask = torch.zeros(3, 8, dtype=torch.bool).scatter(1, hidden, True)
    assert_close(model.reconstruction_error(videos, visible, hidden), peer(videos, mask).loss)
    assert_close(model(videos), peer.videomae(videos).last_hidden_state, atol=1e-4, rtol=1e-4)


def test_videomaes_classifier():
    model, peer = videomae_pair(transformers.VideoMAEForVideoClassification, classes=4)
    videos = torch.randn(3, 4, 3, 8, 8)
    assert_close(model(videos), peer(videos).logits, atol=1e-4, rtol=1e-4)


def test_claps_embeddings():
    text = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 64}
    text |= {"num_attention_heads": 2, "max_position_embeddings": 8, "layer_norm_eps": 1e-5}
    audio = {"spec_size": 32, "num_mel_bins": 16, "window_size": 4, "depths": [2, 2]}
    audio |= {"num_attention_heads": [2, 4], "patch_embeds_hidden_size": 8, "hidden_size": 16}
    config = transformers.ClapConfig(text_config=text, audio_config=audio, projection_dim=16)
    names = {
        r"audio_model\.audio_encoder": "audio",
        r"audio\.layers\.(\d)\.blocks": lambda at: f"audio.stages.{2 * int(at[1])}",
        r"layers\.0\.downsample": "stages.1",
        "reduction": "reduce",
        "relative_position_bias_table": "place_bias",
        "batch_norm": "mel_norm",
        r"patch_embed\.proj": "patches",
        r"patch_embed\.norm": "patch_norm",
        r"text_model(\.embeddings|\.encoder)?": "text",
        r"text\.layer\.": "text.layers.",
        "word_embeddings": "words",
        "LayerNorm": "norm",
        r"pooler\.dense": "pool",
        r"_projection\.linear1": "_head.0",
        r"_projection\.linear2": "_head.2",
        r"logit_scale_\w": "log_scale",
    }
    state = stirred_state(peer := transformers.ClapModel(config), names)
    state = {key: x for key, x in state.items() if not key.endswith(("_ids", "_index"))}
    state |= {key: state[key].view(7, 7, -1) for key in state if "place_bias" in key}
    places, kind = (state.pop(f"text.{n}_embeddings.weight") for n in ("position", "token_type"))
    state["text.positions"] = places[2:] + kind
    options = {"image_size": 32, "mels": 16, "frames": 50, "window": 4, "audio_depths": [2, 2]}
    model = loaded("clap", state, text_layers=2, **options)
    sounds, words = model.example_batch()
    expected = peer(words, sounds.unsqueeze(1), attention_mask=words != 1)
    assert_close(
        model(sounds, words), {"audio": expected.audio_embeds, "text": expected.text_embeds}
    )


def test_ctc_asr_with_rows_of_several_lengths():
    config = transformers.Wav2Vec2Config(
        vocab_size=5,
        conv_dim=[16, 16],
        conv_kernel=[8, 3],
        conv_stride=[4, 2],
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.0,
        ctc_loss_reduction="mean",
    )
    names = {
        r"wav2vec2\.(encoder\.)?": "",
        r"feature_extractor.*0\.layer_norm": "features.1",
        r"feature_extractor.*(\d)\.conv\.": lambda at: f"features.{3 * int(at[1])}.",
        r"feature_projection\.layer_norm": "feature_norm",
        r"feature_projection\.projection": "project",
        r"pos_conv_embed\.conv": "positions",
        r"parametrizations.*0": "norm",
        r"parametrizations.*1": "direction",
        r"^layer_norm": "norm",
        "layer_norm": "attention_norm",
        "lm_head": "head",
    }
    state = stirred_state(peer := transformers.Wav2Vec2ForCTC(config), names)
    state["positions.norm"] = state["positions.norm"].flatten()
    model = loaded("ctc-asr", state, layers=2)
    waveforms, lengths, targets, counts = batch = model.example_batch()
    assert len(lengths.unique()) > 1
    labels = torch.where(torch.arange(3) < counts.unsqueeze(1), targets, -100)
    expected = peer(waveforms, (torch.arange(96) < lengths.unsqueeze(1)).long(), labels=labels)
    assert_close(model(waveforms, lengths)["logits"], expected.logits)
    assert_close(model.loss(*batch), expected.loss)


@pytest.mark.slow  # its peer is in the peers extra
def test_ft_transformer():
    from rtdl_revisiting_models import FTTransformer

    sizes = FTTransformer.get_default_kwargs(3) | {"d_block": 16, "attention_n_heads": 2}
    peer = FTTransformer(n_cont_features=3, cat_cardinalities=[3, 2], d_out=2, **sizes)
    names = {
        r"backbone\.blocks": "layers",
        r"backbone\.output\.normalization": "norm",
        r"backbone\.output\.linear": "head",
        "ffn_normalization": "mlp_norm",
        "attention_normalization": "attention_norm",
        r"ffn\.linear1": "up",
        r"ffn\.linear2": "down",
        "W_out": "out",
        r"cont_embeddings\.weight": "tokenizer.vectors",
        r"cat_embeddings\.embeddings": "tokenizer.tables",
    }
    state = stirred_state(peer, names)
    biases = map(state.pop, ("cls_embedding.weight", "cont_embeddings.bias", "cat_embeddings.bias"))
    state["tokenizer.bias"] = torch.vstack(list(biases))
    model = loaded("ft-transformer", state, layers=3)
    numbers, categories, _ = model.example_batch().values()
    assert_close(model(numbers=numbers, categories=categories), peer(numbers, categories))
