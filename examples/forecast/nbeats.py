"""N-BEATS with generic blocks (Oreshkin et al., 2019), as a plain torch module, and its recipe."""

import torch
from series import BATCH, HORIZON, LOOKBACK
from torch import nn

import firebrick


class NBeats(nn.Module):
    """Each block explains a part of the past, and adds its share to the forecast."""

    def __init__(self, blocks=9, width=256):
        super().__init__()

        def block():
            sizes = [LOOKBACK, width, width, width]
            layers = [part for size in sizes for part in (nn.Linear(size, width), nn.ReLU())]
            return nn.Sequential(*layers, nn.Linear(width, LOOKBACK + HORIZON))

        self.blocks = nn.ModuleList(block() for _ in range(blocks))

    def forward(self, x):
        forecasts = []
        for block in self.blocks:
            theta = block(x)
            x = x - theta[:, :LOOKBACK]
            forecasts.append(theta[:, LOOKBACK:])
        return torch.stack(forecasts).sum(0)


def recipe():
    torch.manual_seed(0)
    model = NBeats()
    x, y = torch.randn(BATCH, LOOKBACK), torch.randn(BATCH, HORIZON)
    objective = firebrick.Objective(
        loss=lambda model, x, y: nn.functional.mse_loss(model(x), y),
        batch=(x, y),
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.01),
        clip_norm=1.0,
    )
    return firebrick.Recipe(model, inputs=(x,), train=objective, batch_axis=0)
