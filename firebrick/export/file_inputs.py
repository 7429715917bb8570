"""The inputs of a call, as an exported file takes them."""

import numpy as np
import torch
from torch import Tensor, nn

from firebrick.export.pytrees import Arguments


def file_inputs(model: nn.Module, arguments: Arguments) -> dict[str, Tensor]:
    """The example inputs as tensors.

    A Python float becomes a float32 scalar, or a float64 one if any weight or input array is
    float64.
    """
    arrays = {k for k, x in arguments.leaves.items() if isinstance(x, Tensor | np.ndarray)}
    inputs = dict(zip(arguments.leaves, arguments.tensors(), strict=True))
    if any(x.dtype == torch.float64 for x in (*model.parameters(), *(inputs[k] for k in arrays))):
        return inputs
    return {name: x if name in arrays else x.float() for name, x in inputs.items()}
