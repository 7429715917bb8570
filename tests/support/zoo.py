"""What the zoo's suites run: each model's tiny preset, and variants with other options."""

import firebrick
from firebrick.models.base import call as call

COVARIATES = {
    "past_covariates": 2,
    "known_covariates": 2,
    "static_covariates": 1,
    "categories": [3],
    "gaps": True,
}
CASES = {name: {} for name in firebrick.models.names()} | {
    "nbeats/interpretable": {"interpretable": True},
    "deepar/covariates": COVARIATES,
    "tft/covariates": COVARIATES,
    "mqcnn/covariates": COVARIATES,
    "informer/multivariate": {"channels": 3, "known_covariates": 2},
    "autoformer/multivariate": {"channels": 3, "known_covariates": 2},
    "resnet/basic": {"block": "basic"},
    "videomae/classifier": {"classes": 4},
    "ft-transformer/regression": {"classes": None, "categories": [], "layers": 1},
    "graphsage/graphs": {"task": "graph", "aggregator": "pool"},
    "graphsage/links": {"task": "link"},
    "timegrad/covariates": {"known_covariates": 2},
    "xlstm/7b": {"block": "7b", "slstm_layers": [], "logit_cap": 30},
    "hawk/micro-batches": {"micro_batches": True, "layers": 1, "decode_rows": 2},
}
# The table lists as missing those of these that the zoo lacks.
PLANNED = """
    unet video-unet controlnet vae temporal-vae dit sit uvit flag-dit mmdit flux
    ctgan copula-gan dp-ctgan pate-gan table-gan medgan misgan causal-gan oct-gan timegan tvae
    goggle tabddpm tabsyn findiff autodiff-tab
    resnet vgg voxel-cnn wgan-gp rbm ft-transformer fno deeponet videomae clap ctc-asr graphsage
    word2vec csdi timegrad
"""


def recipe_of(case, **options):
    return firebrick.models.recipe(case.partition("/")[0], **CASES[case] | options)
