"""The sizes at which the zoo is timed: what differs from each model's `paper` preset."""

from dataclasses import replace
from typing import Any

import firebrick

SMALL = {"vocabulary": 8192, "width": 256, "layers": 4, "batch_size": 2, "length": 256}
HAWK = SMALL | {"heads": 4, "recurrent_width": None}
TABLE = {
    "columns": {f"number {n}": {"low": 0, "high": 1} for n in range(7)}
    | {f"one of {size}": list(range(size)) for size in (5, 7, 8)}
}
DENOISER = TABLE | {"batch_size": 256, "embedding_width": 128, "widths": [256, 256], "lr": 3e-3}
UNET = {"widths": [64, 128, 256], "attention_levels": [1, 2], "layers": 1, "image_size": 32}
PATCHES = {"width": 384, "heads": 6, "layers": 4, "image_size": 32, "batch_size": 2}
PROMPTED = PATCHES | {"text_length": 77, "text_width": 768}
AUTOENCODER = {"widths": [32, 64, 128], "layers": 1, "image_size": 64}
SIZES: dict[str, dict[str, Any]] = {
    "nbeats": {"batch_size": 128},
    "nbeats/interpretable": {"batch_size": 128, "interpretable": True},
    "nhits": {},
    "deepar": {},
    "tft": {},
    "informer": {},
    "autoformer": {},
    "mqcnn": {},
    "lstm-vae": {},
    "csdi": {"batch_size": 2},
    "timegrad": {"batch_size": 8},
    "unet": UNET | {"batch_size": 2},
    "video-unet": UNET | {"frames": 8, "image_size": 16},
    "controlnet": UNET | {"batch_size": 2},
    "vae": AUTOENCODER | {"batch_size": 4},
    "temporal-vae": AUTOENCODER | {"frames": 4},
    "dit": PATCHES,
    "sit": PATCHES,
    "uvit": PATCHES | {"layers": 5},
    "flag-dit": PROMPTED,
    "mmdit": PROMPTED,
    "flux": PROMPTED | {"layers": 2, "single_layers": 2},
    "ctgan": TABLE,
    "copula-gan": TABLE,
    "dp-ctgan": TABLE
    | {"generator_widths": [128, 128], "critic_widths": [64, 64], "lr": 1e-3}
    | {"noise_multiplier": 2.0},
    "pate-gan": TABLE,
    "table-gan": TABLE | {"batch_size": 128, "lr": 1e-3},
    "medgan": TABLE | {"batch_size": 256},
    "misgan": TABLE | {"generator_widths": [128, 128], "critic_widths": [128, 128], "lr": 5e-4},
    "causal-gan": TABLE
    | {"generator_widths": [64, 64], "critic_widths": [128, 128], "lr": 1e-3}
    | {"batch_size": 128},
    "oct-gan": TABLE
    | {"batch_size": 64, "latent": 32, "critic_widths": [64, 32], "critic_steps": 3}
    | {"solver_steps": 1, "ode_layers": 2},
    "timegan": TABLE | {"batch_size": 32, "layers": 1},
    "tvae": TABLE,
    "goggle": TABLE | {"batch_size": 64},
    "tabddpm": DENOISER | {"sampling_steps": 100},
    "tabsyn": DENOISER,
    "findiff": DENOISER | {"sampling_steps": 100},
    "autodiff-tab": DENOISER,
    "hawk": HAWK,
    "hawk/135m": HAWK | {"vocabulary": 256_000, "batch_size": 1, "length": 512, "tied_head": False},
    "griffin": HAWK | {"window": 128},
    "recurrent-gemma": HAWK | {"window": 128},
    "mamba": SMALL,
    "mamba2": SMALL,
    "falcon-mamba": SMALL,
    "rwkv4": SMALL,
    "eagle": SMALL,
    "finch": SMALL,
    "rwkv7": SMALL,
    "gla": SMALL,
    "gated-deltanet": SMALL | {"heads": 3},
    "xlstm": SMALL | {"slstm_layers": [1]},
    "jamba": SMALL | {"heads": 4, "key_heads": 2, "attention_period": 4, "experts": 4},
    "samba": SMALL | {"heads": 4, "window": 128},
    "zamba": SMALL | {"heads": 4, "hybrid_layers": [1, 3]},
    "zamba2": SMALL | {"heads": 4, "hybrid_layers": [1, 3]},
    "vision-mamba": {"layers": 4, "batch_size": 4},
    "resnet": {"batch_size": 4},
    "vgg": {"image_size": 32, "classes": 10, "mlp_width": 512},
    "voxel-cnn": {},
    "wgan-gp": {"width": 64},
    "videomae": {"width": 384, "heads": 6, "decoder_width": 192, "decoder_heads": 3}
    | {"batch_size": 1},
    "clap": {"text_layers": 2, "vocabulary": 8192, "batch_size": 2},
    "ctc-asr": {"layers": 4, "samples": 32_000, "length": 30},
    "fno": {},
    "deeponet": {},
    "ft-transformer": {"numbers": 28},
    "graphsage": {},
    "rbm": {},
    "word2vec": {"vocabulary": 50_000},
}


def sized_recipe(name: str) -> Any:
    """For training alone."""
    recipe = firebrick.models.recipe(name.partition("/")[0], "paper", **SIZES[name])
    return replace(recipe, inputs=None, methods={}, batch_axis=None)
