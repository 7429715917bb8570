"""One call of a model on example arguments: a method, or a loss with its backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from firebrick.export.ops.autocast import autocasting
from firebrick.export.pytrees import Arguments
from firebrick.export.torch_compat import run_backward
from firebrick.runtime.errors import BuildError
from firebrick.runtime.manifest import describe


@dataclass(frozen=True)
class Call:
    """One way to call the model: `function(model, ...)` on one example."""

    name: str
    function: Callable[..., Any]
    arguments: Arguments
    is_loss: bool = False
    # Those to differentiate with respect to; None means eval mode.
    parameters: Sequence[str] | None = None
    precision: str | None = None

    @property
    def training(self) -> bool:
        return self.parameters is not None

    @property
    def scales_loss(self) -> bool:
        """Whether the loss is scaled, so that small gradients survive float16."""
        return self.training and self.precision == "fp16"

    def run(self, model: torch.nn.Module, leaves: Sequence[Any], scale: Any = 1.0) -> Any:
        """The result, which for a loss is `(loss, aux)`.

        In training, also runs backward, on `scale` times the loss.
        """
        # A loss may differentiate in eval mode too, as a gradient penalty does.
        with torch.set_grad_enabled(self.is_loss):
            with autocasting(self.precision):
                result = self.arguments.call(lambda *a, **k: self.function(model, *a, **k), leaves)
            if not self.is_loss:
                return result
            loss, aux = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
                raise BuildError(
                    f"The loss of {self.name} returned {describe_type(loss)}; it must return "
                    "one float in a tensor, or (loss, aux)."
                )
            # Before the backward pass, since recomputation takes it for the end of the forward one.
            scalar = loss.reshape(())
            if self.training and loss.requires_grad:
                # Tensor.backward would suspend our modes, which a checkpoint needs to run again.
                seed = torch.ones_like(loss)
                run_backward(loss, seed * scale if self.scales_loss else seed)
            return scalar, aux


def describe_type(value: Any) -> str:
    return describe(value.dtype, value.shape) if isinstance(value, Tensor) else type(value).__name__
