"""CTGAN: a generator that is told one label of each row, against a critic of packs of rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from firebrick.models.blocks.adversarial import critic_loss
from firebrick.models.options import Share, split_evenly
from firebrick.models.sizes import free
from firebrick.models.tables.base import Results, TableModel, TableOptions, Update
from firebrick.models.tables.layers import leaky, mlp, normalised
from firebrick.models.tables.slots import Slots
from firebrick.runtime.tasks.tables.settings import Batching, Scaling


@dataclass(frozen=True, kw_only=True)
class ConditionalOptions(TableOptions):
    """The defaults are CTGAN's."""

    batch_size: int = 500
    latent: int = 128
    generator_widths: tuple[int, ...] = (256, 256)
    critic_widths: tuple[int, ...] = (256, 256)
    dropout: Share = 0.5
    critic_steps: int = 1
    penalty: float = 10.0
    lr: float = 2e-4
    betas: tuple[Share, ...] = (0.5, 0.9)
    weight_decay: float = 1e-6


@dataclass(frozen=True, kw_only=True)
class CTGANOptions(ConditionalOptions):
    modes: int = 10
    pack: int = 10


OptionsT = TypeVar("OptionsT", bound=ConditionalOptions)
TINY: dict[str, Any] = {
    "batch_size": 32,
    "latent": 4,
    "generator_widths": (16,),
    "critic_widths": (16,),
    "dropout": 0.1,
    "lr": 1e-2,
}


class Growing(nn.Module):
    """Each layer sees the input, and the outputs of all the layers before it."""

    def __init__(
        self, inputs: int, widths: tuple[int, ...], outputs: int, norm: Callable[[int], nn.Module]
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            normalised(inputs + sum(widths[:n]), width, nn.ReLU(), norm)
            for n, width in enumerate(widths)
        )
        self.head = nn.Linear(inputs + sum(widths), outputs)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.cat([layer(x), x], 1)
        return self.head(x)


class ConditionalGAN(TableModel[OptionsT]):
    """A condition is one-hot over the labels of all categories. Without those, there is none."""

    scaling: ClassVar[Scaling] = "modes"
    batching: ClassVar[Batching] = "conditional"
    norm: ClassVar[type[nn.Module]] = nn.BatchNorm1d

    def __init__(self, options: OptionsT, pack: int = 1) -> None:
        super().__init__(options)
        split_evenly(options.batch_size, pack, "pack")
        self.pack, conditions = pack, self.settings.condition_width
        self.categories = Slots(0, self.slots.sizes[self.settings.first_category :])
        self.generator = self.make_generator(options.latent + conditions)
        self.critic = self.make_critic(pack * (self.slots.width + conditions))

    def make_generator(self, inputs: int) -> nn.Module:
        return Growing(inputs, self.options.generator_widths, self.slots.width, self.norm)

    def make_critic(self, inputs: int) -> nn.Module:
        activation = partial(leaky, self.options.dropout)
        return mlp(inputs, self.options.critic_widths, 1, activation, bias=False)

    def phases(self) -> list[list[Update]]:
        critic = Update("critic", type(self).critic_loss, [self.critic])
        generator = Update("generator", type(self).generator_loss, [self.generator])
        return [[critic] * self.options.critic_steps + [generator]]

    def draws(self) -> dict[str, list[int]]:
        return {"noise": [self.options.latent], "gumbel": [self.slots.width]}

    def loss_rows(self, most: int) -> Any:
        return free("packs" if self.pack > 1 else "batch", most, self.least_rows, self.pack)

    def example_batch(self) -> dict[str, Tensor]:
        batch = super().example_batch()
        if width := self.settings.condition_width:
            chosen = torch.multinomial(batch["rows"][:, -width:], 1)
            batch["condition"] = (chosen == torch.arange(width)).float()
        return batch

    def forward(self, noise: Tensor, gumbel: Tensor, condition: Tensor | None = None) -> Results:
        return {"rows": self.slots.activated(self.generator(_beside(noise, condition)), gumbel)}

    def packs(self, rows: Tensor) -> Tensor:
        return rows.reshape(-1, self.pack * rows.shape[1])

    def critic_loss(self, rows: Tensor, condition: Tensor | None = None) -> Tensor:
        with torch.no_grad():
            fake = self(**self.fresh_draws(len(rows), rows), condition=condition)["rows"]
        # Reversed, so that the penalty also looks between rows of different conditions.
        real, fake = _beside(rows, condition).flip(0), _beside(fake, condition)
        return critic_loss(self.critic, self.packs(real), self.packs(fake), self.options.penalty)

    def generator_loss(self, condition: Tensor | None = None) -> Tensor:
        draws = self.fresh_draws(self.rows_beside(condition), next(self.parameters()))
        raw = self.generator(_beside(draws["noise"], condition))
        fake = _beside(self.slots.activated(raw, draws["gumbel"]), condition)
        loss = -self.critic(self.packs(fake)).mean()
        if condition is None:
            return loss
        return loss + self.categories.cross_entropy(raw[:, -condition.shape[1] :], condition)


def _beside(x: Tensor, condition: Tensor | None) -> Tensor:
    return x if condition is None else torch.cat([x, condition], 1)


class CTGAN(ConditionalGAN[CTGANOptions]):
    """Xu et al., 2019, "Modeling Tabular Data using Conditional GAN", arXiv:1907.00503."""

    presets = {"paper": CTGANOptions(), "tiny": CTGANOptions(**TINY, modes=3, pack=2)}

    def __init__(self, options: CTGANOptions) -> None:
        super().__init__(options, options.pack)


class CopulaGAN(CTGAN):
    """The Synthetic Data Vault's CopulaGAN: CTGAN (arXiv:1907.00503) on numbers that their own
    distribution functions have made normal.
    """

    scaling = "copula"
