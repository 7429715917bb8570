"""The questions that nn.Transformer asks about a mask's values, only to choose a faster path."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.transformer import _detect_is_causal_mask

from firebrick.export.substitutes.table import substitutes


@substitutes(torch._nested_tensor_from_mask_left_aligned)
def _is_left_aligned(*args: Any) -> bool:
    """No leads to the path without nested tensors, which takes any mask."""
    return False


@substitutes(Tensor.__bool__)
def _truth(tensor: Tensor) -> bool:
    """A mask that is not known to be causal is applied as it is, with the same result."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    return frame.f_code is not _detect_is_causal_mask.__code__ and bool(tensor)
