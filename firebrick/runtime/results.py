"""What the training calls return."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(slots=True)
class Evaluation:
    """What `evaluate` and `accumulate` return.

    Attributes:
        loss: The batch's loss.
        aux: If the loss function returns (loss, aux), that aux, with numpy arrays. Otherwise None.
    """

    loss: float
    aux: Any


@dataclass(slots=True)
class Step(Evaluation):
    """What `train_step` and `apply_gradients` return.

    Attributes:
        loss: The loss before the update; after several batches, their sum times `scale`.
        aux: What the loss function returned beside the last batch's loss, or None.
        grad_norm: The norm of the whole gradient, before clipping.
        skipped: Whether the gradient was not finite, so that nothing was updated.
    """

    grad_norm: float
    skipped: bool


@dataclass(slots=True)
class Gradients(Evaluation):
    """What `gradients` returns.

    Attributes:
        loss: The batch's loss.
        aux: What the loss function returned beside it, or None.
        grad_norm: The norm of all the gradients together.
        gradients: Unclipped, by parameter name. Parameters that the loss does not train have none.
    """

    grad_norm: float
    gradients: dict[str, np.ndarray]
