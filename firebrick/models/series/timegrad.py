"""TimeGrad: an LSTM follows the series, and a diffusion model draws each next step's channels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.loops.scan import scan
from firebrick.models.blocks.noising import NoiseOptions, noised
from firebrick.models.options import Count, Share, require
from firebrick.models.series.base import (
    TINY,
    Results,
    SeriesModel,
    SeriesOptions,
    check_levels,
    present,
)
from firebrick.models.series.gated import TimestepEmbedding, gated, summed_skips
from firebrick.runtime.tasks.sampling import Move, moves, timesteps_of

LEAK = 0.4


@dataclass(frozen=True, kw_only=True)
class TimeGradOptions(SeriesOptions, NoiseOptions):
    horizon: int
    channels: int
    width: int  # of the LSTM
    layers: int
    residual_layers: int
    samples: int
    residual_width: int = 8
    embedding_width: int = 64
    lags: tuple[int, ...] = (1,)
    known_covariates: Count = 0
    quantiles: tuple[Share, ...] = (0.1, 0.5, 0.9)
    timesteps: int = 100
    last_beta: Share = 0.1


class RingConvolution(nn.Linear):
    """On [rows, channel, width], with the last channel next to the first."""

    def __init__(self, inputs: int, outputs: int, dilation: int = 1) -> None:
        super().__init__(3 * inputs, outputs)
        self.dilation = dilation

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(
            torch.cat([x.roll(self.dilation, 1), x, x.roll(-self.dilation, 1)], 2)
        )


class Layer(nn.Module):
    def __init__(self, options: TimeGradOptions, dilation: int) -> None:
        super().__init__()
        width = options.residual_width
        self.time, self.state = nn.Linear(options.embedding_width, width), nn.Linear(1, 2 * width)
        self.convolution = RingConvolution(width, 2 * width, dilation)
        self.out = nn.Linear(width, 2 * width)

    def forward(self, x: Tensor, time: Tensor, state: Tensor) -> Tensor:
        x = self.convolution(x + self.time(time).unsqueeze(1)) + self.state(state)
        return F.leaky_relu(self.out(gated(x)), LEAK)


class TimeGrad(SeriesModel[TimeGradOptions]):
    """Rasul et al., 2021, "Autoregressive Denoising Diffusion Models for Multivariate Probabilistic
    Time Series Forecasting", arXiv:2101.12072.
    """

    presets = {
        "paper": TimeGradOptions(
            batch_size=64,
            lookback=192,
            horizon=24,
            channels=370,
            lags=(1, 24, 168),
            width=40,
            layers=2,
            residual_layers=8,
            samples=100,
            scaling="mean",
        ),
        "tiny": TimeGradOptions(
            **TINY,
            channels=3,
            lags=(1, 2),
            width=16,
            layers=1,
            residual_layers=2,
            embedding_width=16,
            samples=8,
            timesteps=10,
            first_beta=0.01,
            last_beta=0.7,
        ),
    }

    def __init__(self, options: TimeGradOptions) -> None:
        check_levels(options.quantiles)
        require(options.channels > 1, "timegrad draws channels together; give it two or more.")
        require(
            0 < max(options.lags, default=0) <= options.lookback,
            f"lags is {list(options.lags)}; give one or more, up to the lookback of "
            f"{options.lookback}.",
        )
        super().__init__(options)
        width, narrow, self.reach = options.width, options.residual_width, max(options.lags)
        inputs = len(options.lags) * options.channels + options.known_covariates
        self.lstm = nn.LSTM(inputs, width, options.layers, batch_first=True)
        leaky = nn.LeakyReLU(LEAK)
        self.spread = nn.Sequential(
            nn.Linear(width, width), leaky, nn.Linear(width, options.channels), leaky
        )
        self.time = TimestepEmbedding(options, 32, options.embedding_width)
        self.values = nn.Sequential(nn.Linear(1, narrow), leaky)
        self.layers = nn.ModuleList(
            Layer(options, dilation=2 ** (n % 2)) for n in range(options.residual_layers)
        )
        self.head = nn.Sequential(
            RingConvolution(narrow, narrow), leaky, RingConvolution(narrow, 1)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """torch's own initialiser would shrink the LSTM's state in each of its many layers."""
        for part in self.spread, self.values, self.layers, self.head[0]:
            for layer in part.modules():
                if isinstance(layer, nn.Linear):
                    nn.init.kaiming_normal_(layer.weight, LEAK)

    def denoise(self, sample: Tensor, timestep: Tensor, state: Tensor) -> Tensor:
        """`sample` and `state` are both [rows, channel]."""
        x = self.values(sample.unsqueeze(2))
        x = summed_skips(self.layers, x, self.time(timestep, sample), state.unsqueeze(2))
        return self.head(x).squeeze(2)

    def features(self, values: Tensor, known: list[Tensor]) -> Tensor:
        """The LSTM's inputs, from the first step with all its lags to the one after `values`."""
        stop = values.shape[1] + 1
        lagged = [values[:, self.reach - lag : stop - lag] for lag in self.options.lags]
        return torch.cat([*lagged, *(x[:, self.reach : stop] for x in known)], -1)

    def loss(self, **batch: Tensor) -> Tensor:
        values = torch.cat([batch["past"], batch["future"]], 1)
        hidden, _ = self.lstm(self.features(values[:, :-1], present(batch, "known_covariates")))
        noisy, timestep, target = noised(values[:, self.reach :].flatten(0, 1), self.options)
        return F.mse_loss(self.denoise(noisy, timestep, self.spread(hidden).flatten(0, 1)), target)

    def draw(self, hidden: Tensor) -> Tensor:
        """All windows share their noise, so that a forecast does not depend on its neighbours."""
        options, state = self.options, self.spread(hidden)
        schedule = options.schedule()
        path = moves(schedule, timesteps_of(schedule, schedule.timesteps, "ddim", "leading"), eta=1)

        def noise() -> Tensor:
            return torch.randn_like(state[: options.samples]).repeat(
                len(state) // options.samples, 1
            )

        def step(sample: Tensor, row: Tensor) -> tuple[Tensor, None]:
            move = Move(*row.unbind())
            return move.apply(sample, self.denoise(sample, row[:1], state), noise()), None

        return scan(step, noise(), state.new_tensor(path))[0]

    def forward(self, **inputs: Tensor) -> Results:
        """The quantiles are [rows, horizon, channel, level]."""
        options, past, samples = self.options, inputs["past"], self.options.samples
        known = present(inputs, "known_covariates")
        _, state = self.lstm(self.features(past, known))

        def step(carry: list[Tensor], covariates: list[Tensor]) -> tuple[list[Tensor], Tensor]:
            recent, hidden, cell = carry
            value = self.draw(hidden[-1])
            recent = torch.cat([recent[:, 1:], value.unsqueeze(1)], 1)
            given = [recent[:, -lag] for lag in options.lags]
            given += [x.repeat_interleave(samples, 0) for x in covariates]
            _, (hidden, cell) = self.lstm(torch.cat(given, 1).unsqueeze(1), (hidden, cell))
            return [recent, hidden, cell], value

        start = [past[:, -self.reach :].repeat_interleave(samples, 0)]
        start += [each.repeat_interleave(samples, 1) for each in state]
        # Each turn ends by preparing the next, so the last one's covariates do not count.
        later = [x[:, options.lookback :].roll(-1, 1).transpose(0, 1) for x in known]
        _, paths = scan(step, start, later, length=options.horizon)
        paths = paths.unflatten(1, (-1, samples)).permute(1, 0, 3, 2).sort().values
        ranks = [round(level * (samples - 1)) for level in options.quantiles]
        return {"quantiles": paths[..., ranks]}
