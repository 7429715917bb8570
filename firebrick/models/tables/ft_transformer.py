"""FT-Transformer: attention over the columns of a table's row."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.recipe import Recipe
from firebrick.models.base import ZooModel
from firebrick.models.blocks.encoder import Attention
from firebrick.models.options import Count, Options, Share, require


@dataclass(frozen=True, kw_only=True)
class FTTransformerOptions(Options):
    numbers: Count  # how many columns are numeric
    width: int
    layers: int
    heads: int
    categories: tuple[int, ...] = ()  # how many values each other column has
    classes: int | None = 2  # None for regression
    attention_dropout: Share = 0.2
    dropout: Share = 0.1
    lr: float = 1e-4
    weight_decay: float = 1e-5


class Tokenizer(nn.Module):
    """A class token, then for each column its bias, plus its scaled vector or its table's row."""

    def __init__(self, options: FTTransformerOptions) -> None:
        super().__init__()
        numbers, width = options.numbers, options.width
        self.vectors = nn.Parameter(torch.empty(numbers, width)) if numbers else None
        self.tables = nn.ModuleList(nn.Embedding(size, width) for size in options.categories)
        self.bias = nn.Parameter(torch.empty(1 + numbers + len(self.tables), width))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.bias.shape[1] ** -0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, columns: dict[str, Tensor]) -> Tensor:
        tokens = [] if self.vectors is None else [columns["numbers"].unsqueeze(2) * self.vectors]
        tokens += [table(columns["categories"][:, n, None]) for n, table in enumerate(self.tables)]
        return F.pad(torch.cat(tokens, 1), (0, 0, 1, 0)) + self.bias


class Layer(nn.Module):
    """The first has no norm before its attention, and the last keeps only the class token."""

    def __init__(self, options: FTTransformerOptions, number: int) -> None:
        super().__init__()
        width, hidden = options.width, 4 * options.width // 3
        self.kept = 1 if number + 1 == options.layers else None
        self.attention_norm = nn.LayerNorm(width) if number else nn.Identity()
        self.attention = Attention(width, options.heads, options.attention_dropout)
        self.mlp_norm, self.drop = nn.LayerNorm(width), nn.Dropout(options.dropout)
        self.up, self.down = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x[:, : self.kept] + self.attention(self.attention_norm(x), queries=self.kept)
        values, gates = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(self.drop(values * F.relu(gates)))


class FTTransformer(ZooModel[FTTransformerOptions]):
    """Gorishniy et al., 2021, "Revisiting Deep Learning Models for Tabular Data",
    arXiv:2106.11959.
    """

    presets = {
        "paper": FTTransformerOptions(numbers=100, width=192, layers=3, heads=8, batch_size=256),
        "tiny": FTTransformerOptions(
            numbers=3, categories=(3, 2), width=16, layers=2, heads=2, batch_size=16, lr=5e-3
        ),
    }

    def __init__(self, options: FTTransformerOptions) -> None:
        super().__init__(options)
        require(bool(options.numbers or options.categories), "Give numbers, categories or both.")
        require(options.classes != 1, "classes is 1; give at least 2, or None for regression.")
        self.tokenizer = Tokenizer(options)
        self.layers = nn.Sequential(*(Layer(options, n) for n in range(options.layers)))
        self.norm = nn.LayerNorm(options.width)
        self.head = nn.Linear(options.width, options.classes or 1)

    def forward(self, **columns: Tensor) -> Tensor:
        """From `numbers` and `categories`, each [rows, columns], to logits or one number a row."""
        results = self.head(F.relu(self.norm(self.layers(self.tokenizer(columns))[:, 0])))
        return results if self.options.classes else results[:, 0]

    def loss(self, targets: Tensor, **columns: Tensor) -> Tensor:
        error = F.cross_entropy if self.options.classes else F.mse_loss
        return error(self(**columns), targets)

    def optimizer(self) -> torch.optim.Optimizer:
        """Only the matrices of linear layers decay."""
        matrices = [each.weight for each in self.modules() if isinstance(each, nn.Linear)]
        others = [p for p in self.parameters() if not any(p is matrix for matrix in matrices)]
        decaying = {"params": matrices, "weight_decay": self.options.weight_decay}
        steady = {"params": others, "weight_decay": 0.0}
        return torch.optim.AdamW([decaying, steady], self.options.lr)

    def example_batch(self) -> dict[str, Tensor]:
        """The target follows the first column of each kind."""
        options, rows = self.options, self.options.batch_size
        sizes = torch.tensor(options.categories, dtype=torch.int64)
        numbers = torch.randn(rows, options.numbers)
        categories = torch.randint(2**31, (rows, len(sizes))) % sizes
        targets = numbers[:, :1].sum(1) + (2 * (categories[:, :1] % 2) - 1).sum(1) / 2
        if options.classes:
            targets = (targets.sigmoid() * options.classes).long().clamp(max=options.classes - 1)
        batch = {"numbers": numbers, "categories": categories, "targets": targets}
        return {name: tensor for name, tensor in batch.items() if tensor.numel()}

    def recipe(self) -> Recipe:
        inputs = {name: x for name, x in self.example_batch().items() if name != "targets"}
        return Recipe(self, inputs, self.objective(FTTransformer.loss), batch_axis=0)
