"""DeepONet: one network gives a basis at any point, and another its coefficients."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.recipe import Recipe
from firebrick.models.base import ZooModel
from firebrick.models.blocks.layers import relu_layers
from firebrick.models.options import Options
from firebrick.models.sizes import Axes, free

EXAMPLE_WAVES = 3


@dataclass(frozen=True, kw_only=True)
class DeepONetOptions(Options):
    sensors: int
    points: int
    width: int
    branch_layers: int = 2
    trunk_layers: int = 2
    dimensions: int = 1
    weight_decay: float = 0.0


class DeepONet(ZooModel[DeepONetOptions]):
    """Lu et al., 2019, "DeepONet: Learning nonlinear operators for identifying differential
    equations based on the universal approximation theorem of operators", arXiv:1910.03193.

    This is the unstacked form, with biases.
    """

    presets = {
        "paper": DeepONetOptions(sensors=100, points=1, width=40, batch_size=10_000),
        "tiny": DeepONetOptions(sensors=12, points=6, width=16, batch_size=16, lr=1e-2),
    }

    def __init__(self, options: DeepONetOptions) -> None:
        super().__init__(options)
        self.branch = relu_layers(options.sensors, *[options.width] * options.branch_layers)[:-1]
        self.trunk = relu_layers(options.dimensions, *[options.width] * options.trunk_layers)
        self.bias = nn.Parameter(torch.empty(()))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def forward(self, functions: Tensor, points: Tensor) -> Tensor:
        """From values at [rows, sensors] and [rows, points, dimensions], to [rows, points]."""
        return (self.branch(functions).unsqueeze(1) * self.trunk(points)).sum(-1) + self.bias

    def loss(self, functions: Tensor, points: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(self(functions, points), targets)

    def free_axes(self) -> dict[str, Axes]:
        points = {1: free("points", self.options.points)}
        return {"points": points, "targets": points}

    def example_batch(self) -> tuple[Tensor, Tensor, Tensor]:
        """Sums of cosines, and their integrals from 0 to each point's first coordinate."""
        options, rates = self.options, math.pi / 2 * torch.arange(1, EXAMPLE_WAVES + 1)
        amounts = torch.randn(options.batch_size, 1, EXAMPLE_WAVES)
        points = torch.rand(options.batch_size, options.points, options.dimensions)
        sensors = torch.linspace(0, 1, options.sensors).unsqueeze(1)
        integrals = amounts * torch.sin(rates * points[..., :1]) / rates
        return (amounts * torch.cos(rates * sensors)).sum(-1), points, integrals.sum(-1)

    def recipe(self) -> Recipe:
        return Recipe(self, self.example_batch()[:2], self.objective(DeepONet.loss), batch_axis=0)
