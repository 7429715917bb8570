"""DeepAR: an LSTM gives each step's distribution, and forecasts by feeding its samples back."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.loops.scan import scan
from firebrick.models.series.base import (
    TINY,
    QuantileForecaster,
    QuantileOptions,
    Results,
    StaticFeatures,
    gaussian,
    history,
    observed_mean,
    present,
    surprise,
)


@dataclass(frozen=True, kw_only=True)
class DeepAROptions(QuantileOptions):
    width: int
    layers: int
    samples: int
    embedding_width: int = 20


class DeepAR(QuantileForecaster[DeepAROptions]):
    """Salinas et al., 2020, "DeepAR: Probabilistic Forecasting with Autoregressive Recurrent
    Networks", arXiv:1704.04110.
    """

    presets = {
        "paper": DeepAROptions(
            batch_size=64, lookback=168, horizon=24, width=40, layers=3, samples=200, scaling="mean"
        ),
        "tiny": DeepAROptions(**TINY, width=16, layers=2, samples=20, embedding_width=3),
    }

    def __init__(self, options: DeepAROptions) -> None:
        super().__init__(options)
        self.static = StaticFeatures(options, options.embedding_width)
        self.lagged_width = self.history_width + bool(options.past_covariates)
        inputs = self.lagged_width + options.known_covariates + self.static.width
        self.lstm = nn.LSTM(inputs, options.width, options.layers, batch_first=True)
        self.head = nn.Linear(options.width, 2)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for name, bias in self.lstm.named_parameters():
            if name.startswith("bias"):  # two of them add up to 1 in the forget gate
                bias.copy_(torch.tensor([0, 0.5, 0, 0]).repeat_interleave(self.options.width))

    def features(self, inputs: dict[str, Tensor], ahead: Tensor) -> Tensor:
        """What the LSTM sees to predict each step but the first.

        That is the step before, whose part after the origin is `ahead`, and its own covariates.
        Past covariates end at the origin, and a flag says so.
        """
        behind = history(inputs)
        behind = F.pad(behind, (0, self.lagged_width - behind.shape[2]), value=1)
        lagged = torch.cat([behind, F.pad(ahead, (0, self.lagged_width - ahead.shape[2]))], 1)
        known = [x[:, 1:] for x in present(inputs, "known_covariates")]
        return torch.cat([lagged[:, :-1], *known, *self.static(inputs, lagged.shape[1] - 1)], -1)

    def loss(self, **batch: Tensor) -> Tensor:
        """Every step counts, in the lookback too, given the true step before it."""
        ahead = torch.cat(present(batch, "future", "future_observed"), -1)
        mean, deviation = gaussian(self.head(self.lstm(self.features(batch, ahead))[0]))
        targets, observed = torch.cat([batch["past"][:, 1:], batch["future"]], 1), None
        if self.options.gaps:
            observed = torch.cat([batch["past_observed"][:, 1:], batch["future_observed"]], 1)
        return observed_mean(surprise(targets, mean, deviation), observed)

    def forward(self, **inputs: Tensor) -> Results:
        options, rows = self.options, len(inputs["past"])
        lookback, samples = options.lookback, options.samples
        features = self.features(
            inputs, inputs["past"].new_ones(rows, options.horizon, 1 + options.gaps)
        )
        _, state = self.lstm(features[:, :lookback])

        def draw(hidden: Tensor, noise: Tensor) -> Tensor:
            mean, deviation = gaussian(self.head(hidden[-1]))
            return mean + deviation * noise.repeat(rows).unsqueeze(1)

        def step(carry: list[Tensor], x: tuple[Tensor, Tensor]) -> tuple[list[Tensor], Tensor]:
            (value, hidden, cell), (others, noise) = carry, x
            given = torch.cat([value, others[:, 1:].repeat_interleave(samples, 0)], 1)
            _, (hidden, cell) = self.lstm(given.unsqueeze(1), (hidden, cell))
            return [value := draw(hidden, noise), hidden, cell], value

        # All rows share their noise, so that a series' forecast does not depend on its neighbours.
        noise = torch.randn(options.horizon, samples, dtype=features.dtype, device=features.device)
        hidden, cell = (each.repeat_interleave(samples, 1) for each in state)
        first, later = draw(hidden, noise[0]), (features[:, lookback:].transpose(0, 1), noise[1:])
        _, rest = scan(step, [first, hidden, cell], later)
        paths = torch.cat([first.unsqueeze(0), rest]).view(-1, rows, samples).sort().values
        ranks = [round(level * (samples - 1)) for level in options.quantiles]
        return {"quantiles": paths[..., ranks].transpose(0, 1)}
