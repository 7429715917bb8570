"""Tiny configs of many transformers architectures: name -> (model type, task, settings)."""

import transformers

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "vocab_size": 50,
}
TOKENS = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
TEXT = SIZES | TOKENS
DECODER = TEXT | {"num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.3}
GPT = TOKENS | {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 50, "initializer_range": 0.3}
TWO_STACKS = TOKENS | {"vocab_size": 50, "d_model": 16, "decoder_start_token_id": 2}
for stack in ("encoder", "decoder"):
    TWO_STACKS |= {f"{stack}_layers": 1, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 24}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
IMAGE = SIZES | {"image_size": 16, "patch_size": 8}
CONVOLUTIONS = {"hidden_sizes": [8, 16], "depths": [1, 1], "image_size": 32}
AUDIO = TEXT | {
    "conv_dim": [8, 8],
    "conv_stride": [20, 16],
    "conv_kernel": [20, 16],
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "layerdrop": 0.0,
    "apply_spec_augment": False,
}

ARCHITECTURES = {
    "bert": ("fill-mask", TEXT),
    "distilbert": (
        "text-classification",
        TOKENS | {"vocab_size": 50, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 24},
    ),
    "roberta": ("token-classification", TEXT),
    "mpnet": ("feature-extraction", TEXT),
    "albert": ("question-answering", TEXT | {"embedding_size": 8}),
    "electra": ("text-classification", TEXT | {"embedding_size": 8, "num_labels": 1}),
    "deberta-v2": (
        "text-classification",
        TEXT
        | {
            "relative_attention": True,
            "position_buckets": 4,
            "pos_att_type": ["p2c", "c2p"],
            "pooler_hidden_size": 16,
        },
    ),
    "modernbert": ("fill-mask", TEXT | {"cls_token_id": 0, "sep_token_id": 2}),
    "gpt2": ("text-generation", GPT),
    "gptj": ("text-generation", GPT | {"rotary_dim": 4}),
    "gpt_neo": (
        "text-generation",
        TOKENS
        | {
            "vocab_size": 50,
            "hidden_size": 16,
            "num_layers": 2,
            "num_heads": 2,
            "attention_types": [[["global", "local"], 1]],
            "window_size": 6,
            "max_position_embeddings": 64,
            "initializer_range": 0.3,
        },
    ),
    "gpt_neox": ("text-generation", TEXT),
    "bloom": (
        "text-generation",
        TOKENS | {"vocab_size": 50, "hidden_size": 16, "n_layer": 1, "n_head": 2},
    ),
    "falcon": ("text-generation", TEXT),
    "opt": ("text-generation", TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    "llama": ("text-generation", DECODER),
    "mistral": ("text-generation", DECODER | {"sliding_window": 6}),
    "qwen2": ("text-classification", DECODER),
    "qwen3": ("text-generation", DECODER),
    "gemma2": ("text-generation", DECODER | {"sliding_window": 6}),
    "phi": ("text-generation", TEXT),
    "phi3": ("text-generation", TEXT),
    "mixtral": ("text-generation", DECODER | {"num_local_experts": 3}),
    "mamba": (
        "text-generation",
        TOKENS | {"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 1, "state_size": 4},
    ),
    "t5": ("text2text-generation", T5 | {"decoder_start_token_id": 0}),
    "bart": ("text2text-generation", TWO_STACKS),
    "whisper": ("speech-to-text", TWO_STACKS | {"num_mel_bins": 8, "max_source_positions": 6}),
    "wav2vec2": ("audio-classification", AUDIO),
    "hubert": ("ctc", AUDIO),
    "vit": ("image-classification", IMAGE),
    "dinov2": ("image-classification", IMAGE),
    "swin": (
        "image-classification",
        {
            "image_size": 16,
            "patch_size": 2,
            "embed_dim": 8,
            "depths": [2],
            "num_heads": [2],
            "window_size": 4,
        },
    ),
    "resnet": ("image-classification", CONVOLUTIONS | {"embedding_size": 8}),
    "convnext": ("image-classification", CONVOLUTIONS | {"num_stages": 2, "drop_path_rate": 0.1}),
    "mobilenet_v2": (
        "image-classification",
        {"image_size": 32, "depth_multiplier": 0.1, "finegrained_output": False},
    ),
    "clip": (
        "feature-extraction",
        {"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 8},
    ),
    "siglip": ("feature-extraction", {"text_config": TEXT, "vision_config": IMAGE}),
    "deepseek_v3": (
        "text-generation",
        TEXT
        | {"num_key_value_heads": 2, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 6}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "first_k_dense_replace": 0}
        | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 8, "initializer_range": 0.3},
    ),
    "gpt_oss": (
        "text-generation",
        DECODER | {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 6},
    ),
    "lfm2": (
        "text-generation",
        DECODER | {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    ),
    "xlnet": (
        "text-classification",
        TOKENS | {"vocab_size": 50, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 24},
    ),
    "fnet": ("fill-mask", TEXT),
    "convbert": ("text-classification", TEXT | {"embedding_size": 16, "conv_kernel_size": 3}),
    "wavlm": ("audio-classification", AUDIO),
    "beit": ("image-classification", IMAGE | {"use_relative_position_bias": True}),
    "segformer": (
        "image-classification",
        CONVOLUTIONS
        | {"num_encoder_blocks": 2, "sr_ratios": [2, 1], "num_attention_heads": [1, 2]}
        | {"patch_sizes": [7, 3], "strides": [4, 2], "mlp_ratios": [2, 2]},
    ),
    "poolformer": (
        "image-classification",
        CONVOLUTIONS
        | {"num_encoder_blocks": 2, "patch_sizes": [7, 3], "strides": [4, 2], "padding": [2, 1]},
    ),
    "efficientnet": (
        "image-classification",
        {"image_size": 32, "width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
        | {"kernel_sizes": [3, 5], "in_channels": [32, 16], "out_channels": [16, 24]}
        | {"strides": [1, 2], "num_block_repeats": [1, 2], "expand_ratios": [1, 2]},
    ),
}


def config_of(name, **changes):
    return transformers.AutoConfig.for_model(name, **ARCHITECTURES[name][1] | changes)
