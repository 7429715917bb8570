"""The Fourier neural operator: layers that mix channels for each of the lowest frequencies."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.recipe import Recipe
from firebrick.models.base import ZooModel
from firebrick.models.blocks.layers import linear, relu_layers
from firebrick.models.options import Options, require
from firebrick.models.sizes import Axes, free


@dataclass(frozen=True, kw_only=True)
class FNOOptions(Options):
    grid: tuple[int, ...]  # the weights do not depend on its sizes
    modes: int
    width: int
    layers: int
    mlp_width: int
    channels: int = 1
    outputs: int = 1
    weight_decay: float = 1e-4


class SpectralConvolution(nn.Module):
    """On [rows, *grid, channel]. The last axis needs no negative frequencies, as x is real."""

    def __init__(self, width: int, modes: int, axes: int) -> None:
        super().__init__()
        kept, self.modes = [2 * modes] * (axes - 1) + [modes], modes
        self.weight = nn.Parameter(torch.empty(*kept, width, width, 2))  # real and imaginary
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, 0, self.weight.shape[-2] ** -2)

    def forward(self, x: Tensor) -> Tensor:
        """One axis at a time, so that no transform works on frequencies that will be dropped."""
        modes, last = self.modes, x.dim() - 2
        spectrum = torch.fft.rfft(x, dim=last).narrow(last, 0, modes)
        for axis in range(1, last):
            spectrum = torch.fft.fft(spectrum, dim=axis)
            ends = [spectrum.narrow(axis, start, modes) for start in (0, x.shape[axis] - modes)]
            spectrum = torch.cat(ends, axis)
        spectrum = torch.einsum("r...i,...io->r...o", spectrum, torch.view_as_complex(self.weight))
        for axis in range(1, last):
            positive, negative = spectrum.chunk(2, axis)
            shape = [*spectrum.shape[:axis], x.shape[axis] - 2 * modes, *spectrum.shape[axis + 1 :]]
            spectrum = torch.cat([positive, spectrum.new_zeros(shape), negative], axis)
            spectrum = torch.fft.ifft(spectrum, dim=axis)
        return torch.fft.irfft(spectrum, x.shape[last], dim=last)


class FourierLayer(nn.Module):
    def __init__(self, width: int, modes: int, axes: int) -> None:
        super().__init__()
        self.spectral, self.local = SpectralConvolution(width, modes, axes), linear(width, width)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm((self.spectral(x) + self.local(x)).flatten(0, -2)).view(x.shape)


class FourierNeuralOperator(ZooModel[FNOOptions]):
    """Li et al., 2020, "Fourier Neural Operator for Parametric Partial Differential Equations",
    arXiv:2010.08895.
    """

    presets = {
        "paper": FNOOptions(
            grid=(85, 85), modes=12, width=32, layers=4, mlp_width=128, batch_size=20
        ),
        "tiny": FNOOptions(
            grid=(8, 7), modes=3, width=8, layers=2, mlp_width=16, batch_size=4, lr=1e-2
        ),
    }

    def __init__(self, options: FNOOptions) -> None:
        super().__init__(options)
        grid, modes, width = options.grid, options.modes, options.width
        require(
            min(grid, default=0) >= 2 * modes,
            f"grid is {list(grid)}; {modes} modes need at least {2 * modes} points on each axis.",
        )
        self.lift = linear(options.channels + len(grid), width)  # batch norm would cancel a bias
        self.layers = nn.ModuleList(
            FourierLayer(width, modes, len(grid)) for _ in range(options.layers)
        )
        self.project = relu_layers(width, options.mlp_width, options.outputs)[:-1]

    def forward(self, fields: Tensor) -> Tensor:
        """From [rows, *grid, channels] to [rows, *grid, outputs], on the unit cube."""
        axes = [torch.linspace(0, 1, n, device=fields.device) for n in fields.shape[1:-1]]
        places = torch.stack(torch.meshgrid(axes, indexing="ij"), -1).to(fields.dtype)
        x = self.lift(torch.cat([fields, places.expand(len(fields), *places.shape)], -1))
        for number, layer in enumerate(self.layers):
            x = layer(F.relu(x) if number else x)
        return self.project(x)

    def loss(self, fields: Tensor, targets: Tensor) -> Tensor:
        """The mean of each row's relative L2 error."""
        errors = (self(fields) - targets).flatten(1).norm(dim=1)
        return (errors / targets.flatten(1).norm(dim=1)).mean()

    def free_axes(self) -> dict[str, Axes]:
        least, sides = 2 * self.options.modes, enumerate(self.options.grid, 1)
        grid = {axis: free(f"side{axis}", most, least) for axis, most in sides}
        return {"fields": grid, "targets": grid}

    def example_batch(self) -> tuple[Tensor, Tensor]:
        """Advection: a wave along the first axis, and the same a quarter of a turn later."""
        options, (size, *others) = self.options, self.options.grid
        turns = torch.rand(options.batch_size, 1) + torch.arange(size) / size
        angles = 2 * math.pi * turns.view(-1, size, *[1] * len(others), 1)
        fields = angles.sin() + torch.randn(len(turns), *options.grid, options.channels) / 10
        return fields, angles.cos().expand(-1, *options.grid, options.outputs).clone()

    def recipe(self) -> Recipe:
        return Recipe(self, self.example_batch()[:1], self.objective(type(self).loss), batch_axis=0)
