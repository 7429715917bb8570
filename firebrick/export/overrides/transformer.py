"""The fused inference kernels of nn.Transformer, where a graph that dynamo traced calls them."""

from typing import Any

from torch import Tensor

from firebrick.export.decompositions.table import decomposes
from firebrick.export.overrides.table import overriding
from firebrick.export.torch_compat import aten
from firebrick.export.trace.fast_paths import fused_attention, fused_layer

_LAYER_ARGUMENTS, _ATTENTION_ARGUMENTS = 18, 9  # before the mask
_KEY_PADDING = 1


def _hidden(mask: Tensor | None = None, mask_type: int | None = None) -> Tensor | None:
    if mask is None:
        return None
    return (mask[:, None, None] if mask_type == _KEY_PADDING else mask) != 0


@decomposes(aten._transformer_encoder_layer_fwd.default)
def _encoder_layer(*args: Any) -> Tensor:
    with overriding():
        return fused_layer(*args[:_LAYER_ARGUMENTS], _hidden(*args[_LAYER_ARGUMENTS:]), None)


@decomposes(aten._native_multi_head_attention.default)
def _attention(*args: Any) -> tuple[Tensor, Tensor]:
    def attend(
        mask: Any = None, weighs: bool = True, averages: bool = True, mask_type: Any = None
    ) -> tuple[Tensor, Tensor]:
        given: Any = (*args[:_ATTENTION_ARGUMENTS], _hidden(mask, mask_type), weighs, averages)
        with overriding():
            mixed, weights = fused_attention(*given)
        return mixed, mixed.new_empty(0) if weights is None else weights

    return attend(*args[_ATTENTION_ARGUMENTS:])
