"""OCT-GAN: CTGAN with a neural ODE in the generator, and a critic of an ODE's trajectory."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.loops.scan import scan
from firebrick.models.options import require
from firebrick.models.tables.ctgan import TINY, ConditionalGAN, ConditionalOptions
from firebrick.models.tables.layers import leaky, mlp, normalised

# The classical Runge-Kutta method. For each stage: where in the step it looks, its slope's weight,
# and whether it starts a step.
STAGES = [[0, 1 / 6, 1], [1 / 2, 1 / 3, 0], [1 / 2, 1 / 3, 0], [1, 1 / 6, 0]]


@dataclass(frozen=True, kw_only=True)
class OCTGANOptions(ConditionalOptions):
    modes: int = 10
    segments: int = 3  # of the critic's trajectory
    solver_steps: int = 2  # in each segment, and in the generator
    ode_layers: int = 7  # the generator's hidden ones


def solve(slope: nn.Module, start: Tensor, lengths: Tensor, steps: int) -> Tensor:
    """The state after each of `lengths` of time in turn, as [length, row, channel].

    `slope` takes the state and the time. A turn of the scan is one stage, so it compiles once.
    """

    def stage(carry: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        (state, total, last), (time, size, (ahead, weight, is_first)) = carry, x
        state = torch.where(is_first > 0, total, state)
        last = slope(state + ahead * size * last, (time + ahead * size).expand(len(state), 1))
        return [state, total := total + weight * size * last, last], total

    sizes = (lengths / steps).repeat_interleave(steps)
    times = sizes.cumsum(0) - sizes
    stages = start.new_tensor(STAGES * len(sizes))
    turns = [times.repeat_interleave(len(STAGES)), sizes.repeat_interleave(len(STAGES)), stages]
    _, totals = scan(stage, [start, start, torch.zeros_like(start)], turns)
    return totals.unflatten(0, (len(lengths), -1))[:, -1]


class Slope(nn.Module):
    def __init__(self, norm: nn.Module, layers: nn.Module) -> None:
        super().__init__()
        self.norm, self.layers = norm, layers

    def forward(self, state: Tensor, time: Tensor) -> Tensor:
        return self.layers(torch.cat([self.norm(state), time], 1))


class Flow(nn.Module):
    """A smooth one-to-one map of the noise and the condition."""

    def __init__(self, width: int, options: OCTGANOptions) -> None:
        super().__init__()
        layers = mlp(width + 1, [width + 1] * options.ode_layers, width, leaky)
        self.slope = Slope(nn.RMSNorm(width, 1e-8, elementwise_affine=False), layers)
        self.steps = options.solver_steps

    def forward(self, x: Tensor) -> Tensor:
        return solve(self.slope, x, x.new_ones(1), self.steps)[0]


class TrajectoryCritic(nn.Module):
    """It judges a row's features at times from 0 to 1, and learns those between."""

    def __init__(self, inputs: int, options: OCTGANOptions) -> None:
        super().__init__()
        require(bool(options.critic_widths), "critic_widths is empty; give it one width or more.")
        *hidden, width = options.critic_widths
        activation = partial(leaky, options.dropout)
        self.features = nn.Sequential(mlp(inputs, hidden, width, activation), activation())
        norm = partial(nn.BatchNorm1d, track_running_stats=False)
        layers = nn.Sequential(
            normalised(width + 1, 2 * width, nn.ReLU(), norm),
            normalised(2 * width, width, nn.ReLU(), norm),
        )
        self.slope = Slope(nn.Sequential(norm(width), nn.ReLU()), layers)
        self.log_lengths = nn.Parameter(torch.empty(options.segments))
        joined = (options.segments + 1) * width
        self.head = mlp(joined, [2 * joined, joined], 1, nn.LeakyReLU, bias=False)
        self.steps = options.solver_steps
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.log_lengths)

    def forward(self, rows: Tensor) -> Tensor:
        start = self.features(rows)
        later = solve(self.slope, start, F.softmax(self.log_lengths, 0), self.steps)
        return self.head(torch.cat([start, *later], 1))


class OCTGAN(ConditionalGAN[OCTGANOptions]):
    """Kim et al., 2021, "OCT-GAN: Neural ODE-based Conditional Tabular GANs", arXiv:2105.14969."""

    presets = {
        "paper": OCTGANOptions(
            latent=64, generator_widths=(128, 128), critic_widths=(128, 128), lr=2e-3
        ),
        "tiny": OCTGANOptions(
            **dict[str, Any](TINY, critic_widths=(8,)),
            critic_steps=3,
            modes=3,
            segments=2,
            solver_steps=1,
            ode_layers=1,
        ),
    }

    def make_generator(self, inputs: int) -> nn.Module:
        return nn.Sequential(Flow(inputs, self.options), super().make_generator(inputs))

    def make_critic(self, inputs: int) -> nn.Module:
        return TrajectoryCritic(inputs, self.options)
