"""Published architectures as training workloads: transformers' own code, with seeded weights.

Dropout is off unless asked for, so that every contender's losses can be compared.
"""

from collections.abc import Callable

import torch
import transformers
from torch import Tensor, nn

from benchmarks.harness.workloads import Workload

CLASSES = 1000


def _of_tokens(model: nn.Module, tokens: Tensor, labels: Tensor) -> Tensor:
    return model(input_ids=tokens, labels=labels).loss


def _of_images(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    return model(pixel_values=images, labels=labels).loss


def _image_classifier(config: transformers.PreTrainedConfig, rows: int, side: int) -> Workload:
    config.num_labels = CLASSES
    model = transformers.AutoModelForImageClassification.from_config(config).train()
    batch = torch.randn(rows, 3, side, side), torch.randint(CLASSES, (rows,))
    return Workload(model, _of_images, batch)


def distilbert(rows: int = 8, length: int = 128, layers: int = 6, dropout: int = 0) -> Workload:
    """`dropout` is in percent."""
    names = "dropout", "attention_dropout", "seq_classif_dropout"
    config = transformers.DistilBertConfig(n_layers=layers, **dict.fromkeys(names, dropout / 100))
    model = transformers.DistilBertForSequenceClassification(config).train()
    batch = torch.randint(config.vocab_size, (rows, length)), torch.randint(2, (rows,))
    return Workload(model, _of_tokens, batch)


def gpt2(rows: int = 4, length: int = 128, layers: int = 12, dropout: int = 0) -> Workload:
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout / 100)
    config = transformers.GPT2Config(n_layer=layers, use_cache=False, **rates)
    model = transformers.GPT2LMHeadModel(config).train()
    tokens = torch.randint(config.vocab_size, (rows, length))
    return Workload(model, _of_tokens, (tokens, tokens.clone()))


def vit_small(rows: int = 8, side: int = 224, layers: int = 12) -> Workload:
    widths = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    config = transformers.ViTConfig(num_hidden_layers=layers, image_size=side, **widths)
    return _image_classifier(config, rows, side)


def resnet18(rows: int = 8, side: int = 224) -> Workload:
    stages = {"depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    return _image_classifier(transformers.ResNetConfig(layer_type="basic", **stages), rows, side)


def resnet50(rows: int = 8, side: int = 224) -> Workload:
    return _image_classifier(transformers.ResNetConfig(), rows, side)


def mobilenet_v2(rows: int = 8, side: int = 224) -> Workload:
    """Padded as torchvision's is, since TensorFlow's padding costs torch a copy in each layer."""
    config = transformers.MobileNetV2Config(tf_padding=False, classifier_dropout_prob=0.0)
    return _image_classifier(config, rows, side)


def convnext_tiny(rows: int = 8, side: int = 224) -> Workload:
    return _image_classifier(transformers.ConvNextConfig(), rows, side)


PUBLISHED: dict[str, Callable[..., Workload]] = {
    build.__name__: build
    for build in (distilbert, gpt2, vit_small, resnet18, resnet50, mobilenet_v2, convnext_tiny)
}
