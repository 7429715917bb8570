"""What one call did, in a form that both a brick and eager torch can give."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from firebrick.export.capture import Call
from firebrick.export.examples import flatten

Arrays = dict[str, np.ndarray]


@dataclass
class Observation:
    outputs: Arrays
    state: Arrays
    gradients: Arrays = field(default_factory=dict)


def named_outputs(call: Call, result: Any) -> Arrays:
    """A result's arrays and Python numbers by path; a loss's are `loss` and `aux...`."""
    leaves: dict[str, Any] = {"loss": result[0]} if call.is_loss else {}
    value, path = (result[1], "aux") if call.is_loss else (result, "output")
    flatten(value, path, leaves)
    return {
        name: np.array(leaf.numpy(force=True) if isinstance(leaf, torch.Tensor) else leaf)
        for name, leaf in leaves.items()
    }
