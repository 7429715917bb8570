"""DP-CTGAN: CTGAN whose critic, the only part that sees the table, trains by DP-SGD."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from firebrick.export.recipe import Objective
from firebrick.models.options import require
from firebrick.models.sizes import free
from firebrick.models.tables.base import Update
from firebrick.models.tables.ctgan import TINY, ConditionalGAN, ConditionalOptions
from firebrick.runtime.privacy.accountant import Privacy


@dataclass(frozen=True, kw_only=True)
class DPCTGANOptions(ConditionalOptions):
    noise_multiplier: float = 5.0
    max_grad_norm: float = 1.0
    count_epsilon: float = 0.1  # spent on how often each label occurs


class DPCTGAN(ConditionalGAN[DPCTGANOptions]):
    """Rosenblatt et al., 2020, "Differentially Private Synthetic Data: Applied Evaluations and
    Enhancements", arXiv:2011.05537.
    """

    scaling = "range"  # a mixture would give the data away
    batching = "poisson"
    norm = nn.LayerNorm  # no row may affect another's gradient
    presets = {"paper": DPCTGANOptions(), "tiny": DPCTGANOptions(**TINY, noise_multiplier=0.5)}

    def __init__(self, options: DPCTGANOptions) -> None:
        require(options.count_epsilon > 0, "count_epsilon is 0; it must be above that.")
        super().__init__(options)

    def loss_rows(self, most: int) -> Any:
        """The critic's batch is a Poisson sample, which may be larger than `batch_size`."""
        return free("sample", most) if most > self.options.batch_size else super().loss_rows(most)

    def objective_of(self, update: Update, batch: dict[str, Tensor]) -> Objective:
        if update.name != "critic":
            return super().objective_of(update, batch)
        options = self.options
        spare = math.ceil(2 * options.batch_size**0.5)  # so that few batches need a second pass
        roomy = {name: x.repeat(3, 1)[: len(x) + spare] for name, x in batch.items()}
        privacy = Privacy(
            noise_multiplier=options.noise_multiplier,
            max_grad_norm=options.max_grad_norm,
            sample_rate=1.0,  # until fit sees how long the table is
            expected_batch_size=options.batch_size,
        )
        return replace(super().objective_of(update, roomy), privacy=privacy)
