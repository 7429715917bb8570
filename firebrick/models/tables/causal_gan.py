"""Causal-TGAN: a small generator for each column, which sees only its causes and its own noise."""

import graphlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from firebrick.models.blocks.adversarial import critic_loss
from firebrick.models.options import Share, require
from firebrick.models.tables.base import Results, TableModel, TableOptions, Update
from firebrick.models.tables.layers import leaky, mlp
from firebrick.models.tables.slots import Slots
from firebrick.runtime.errors import InputError


@dataclass(frozen=True, kw_only=True)
class CausalGANOptions(TableOptions):
    latent: int  # for each column
    generator_widths: tuple[int, ...]
    critic_widths: tuple[int, ...]
    parents: Mapping[str, Any] | None = None  # by default, all the columns before each one
    modes: int = 10
    critic_steps: int = 3
    penalty: float = 10.0
    lr: float = 2e-4
    betas: tuple[Share, ...] = (0.5, 0.9)


class CausalGAN(TableModel[CausalGANOptions]):
    """Wen et al., 2021, "Causal-TGAN: Generating Tabular Data Using Causal Generative Adversarial
    Networks", arXiv:2104.10680.
    """

    scaling = "modes"
    presets = {
        "paper": CausalGANOptions(
            batch_size=500, latent=2, generator_widths=(64, 128, 128), critic_widths=(256, 256)
        ),
        "tiny": CausalGANOptions(
            batch_size=32, latent=2, generator_widths=(8,), critic_widths=(16,), modes=3, lr=1e-2
        ),
    }

    def __init__(self, options: CausalGANOptions) -> None:
        super().__init__(options)
        settings = self.settings
        self.parents = _in_causal_order([each.name for each in settings.columns], options.parents)
        self.parts = {
            column.name: Slots(
                int(not column.labels), [g.size for g in settings.groups if g.column == column]
            )
            for column in settings.columns
        }
        self.mechanisms = nn.ModuleList(
            mlp(
                options.latent + sum(self.parts[parent].width for parent in parents),
                options.generator_widths,
                self.parts[name].width,
                leaky,
            )
            for name, parents in self.parents.items()
        )
        self.critic = mlp(self.slots.width, options.critic_widths, 1, leaky, bias=False)

    def phases(self) -> list[list[Update]]:
        critic = Update("critic", CausalGAN.critic_loss, [self.critic])
        generator = Update("generator", CausalGAN.generator_loss, [self.mechanisms])
        return [[critic] * self.options.critic_steps + [generator]]

    def draws(self) -> dict[str, list[int]]:
        return {"noise": [len(self.parents), self.options.latent], "gumbel": [self.slots.width]}

    def forward(self, noise: Tensor, gumbel: Tensor) -> Results:
        gumbels = gumbel.split([self.parts[name].width for name in self.parents], 1)
        cells, fields = dict[str, Tensor](), {}
        for n, (name, parents) in enumerate(self.parents.items()):
            causes, part = [noise[:, n], *(cells[parent] for parent in parents)], self.parts[name]
            cells[name] = part.activated(self.mechanisms[n](torch.cat(causes, 1)), gumbels[n])
            fields[name] = iter(cells[name].split([1] * part.numbers + part.sizes, 1))
        return {"rows": torch.cat([next(fields[name]) for name in self.field_names], 1)}

    def critic_loss(self, rows: Tensor) -> Tensor:
        fake = self.fake_rows(beside=rows).detach()
        return critic_loss(self.critic, rows, fake, self.options.penalty)

    def generator_loss(self) -> Tensor:
        return -self.critic(self.fake_rows()).mean()


def _in_causal_order(names: list[str], given: Mapping[str, Any] | None) -> dict[str, list[str]]:
    if given is None:
        return {name: names[:n] for n, name in enumerate(names)}
    for child, parents in given.items():
        require(
            isinstance(parents, list | tuple) and all(n in names for n in (child, *parents)),
            f"parents has {child!r}: {parents!r}; it gives lists of columns, which are {names}.",
        )
    graph = {name: list(given.get(name, ())) for name in names}
    try:
        return {name: graph[name] for name in graphlib.TopologicalSorter(graph).static_order()}
    except graphlib.CycleError as error:
        raise InputError(f"parents has the cycle {' -> '.join(error.args[1])}.") from error
