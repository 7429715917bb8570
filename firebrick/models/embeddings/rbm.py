"""A restricted Boltzmann machine of binary units, trained by contrastive divergence."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.recipe import Method, Recipe
from firebrick.models.base import UNSEEN_BATCHES, ZooModel
from firebrick.models.options import Options, Share
from firebrick.runtime.model import Model

EXAMPLE_PATTERNS = 4


@dataclass(frozen=True, kw_only=True)
class RBMOptions(Options):
    visible: int
    hidden: int
    gibbs_steps: int = 1
    momentum: Share = 0.5
    lr: float = 0.1
    weight_decay: float = 2e-4
    clip_norm: float | None = None


class RBM(ZooModel[RBMOptions]):
    """Hinton, 2002, "Training Products of Experts by Minimizing Contrastive Divergence",
    doi:10.1162/089976602760128018.
    """

    presets = {
        "paper": RBMOptions(visible=784, hidden=500, batch_size=100),
        "tiny": RBMOptions(visible=16, hidden=8, gibbs_steps=2, batch_size=16, lr=0.3),
    }

    def __init__(self, options: RBMOptions) -> None:
        super().__init__(options)
        self.weight = nn.Parameter(torch.empty(options.visible, options.hidden))
        self.visible_bias = nn.Parameter(torch.empty(options.visible))
        self.hidden_bias = nn.Parameter(torch.empty(options.hidden))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.01)
        nn.init.zeros_(self.visible_bias)
        nn.init.zeros_(self.hidden_bias)

    def forward(self, visible: Tensor) -> Tensor:
        """The probability that each hidden unit is on."""
        return torch.sigmoid(visible @ self.weight + self.hidden_bias)

    def free_energy(self, visible: Tensor) -> Tensor:
        """Minus the log of a row's probability, up to a constant."""
        hidden = F.softplus(visible @ self.weight + self.hidden_bias)
        return -hidden.sum(-1) - (visible * self.visible_bias).sum(-1)

    @torch.no_grad()
    def gibbs(self, visible: Tensor) -> Tensor:
        """Where a chain that starts at each row is after `gibbs_steps`."""
        for _ in range(self.options.gibbs_steps):
            logits = torch.bernoulli(self(visible)) @ self.weight.T + self.visible_bias
            visible = torch.bernoulli(logits.sigmoid())
        return visible

    def loss(self, visible: Tensor) -> tuple[Tensor, Tensor]:
        """Its gradient is contrastive divergence's. Its value tells little, so aux is the share
        of units that the chain changed.
        """
        drawn = self.gibbs(visible)
        contrast = self.free_energy(visible) - self.free_energy(drawn)
        return contrast.mean(), (visible - drawn).abs().mean()

    def optimizer(self) -> torch.optim.Optimizer:
        options = self.options
        biases = {"params": [self.visible_bias, self.hidden_bias], "weight_decay": 0.0}
        weights = {"params": [self.weight], "weight_decay": options.weight_decay}
        return torch.optim.SGD([weights, biases], options.lr, options.momentum)

    def example_batch(self) -> tuple[Tensor]:
        """Stripes of a few widths, with some bits flipped."""
        widths = 1 + torch.randint(EXAMPLE_PATTERNS, (self.options.batch_size, 1))
        bits = torch.arange(self.options.visible) // widths % 2
        return ((bits + (torch.rand(bits.shape) < 0.03)) % 2.0,)

    def example_error(self, model: Model) -> float:
        changed = [model.evaluate(*self.example_batch()).aux for _ in range(UNSEEN_BATCHES)]
        return float(sum(changed)) / UNSEEN_BATCHES

    def recipe(self) -> Recipe:
        batch = self.example_batch()
        methods = {"gibbs": Method(RBM.gibbs, batch), "free_energy": Method(RBM.free_energy, batch)}
        return Recipe(self, batch, self.objective(RBM.loss), methods=methods, batch_axis=0)
