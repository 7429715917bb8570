"""What the language models share: embedding, head, loss and decoding."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.recipe import Method, Recipe
from firebrick.export.weights.decoder_caches import register_cache
from firebrick.models.base import ZooModel
from firebrick.models.blocks.carried import Carried, Pass
from firebrick.models.blocks.layers import linear, soft_cap
from firebrick.models.options import Count, Options
from firebrick.models.sizes import Axes, free
from firebrick.runtime.errors import ShapeError

IGNORED = -100
# A length that is no multiple of the tiny chunks, and longer than the tiny windows.
TINY: dict[str, Any] = {"vocabulary": 32, "width": 32, "batch_size": 4, "length": 12, "lr": 3e-3}


@dataclass(frozen=True, kw_only=True)
class LanguageOptions(Options):
    vocabulary: int
    width: int
    layers: int
    batch_size: int = 1
    length: int = 2048
    lr: float = 3e-4
    tied_head: bool = False
    logit_cap: float | None = None
    decode_rows: Count = 1
    micro_batches: bool = False


OptionsT = TypeVar("OptionsT", bound=LanguageOptions)


def rms_norm(options: LanguageOptions, eps: float) -> Callable[[], nn.Module]:
    return partial(nn.RMSNorm, options.width, eps)


class LanguageModel(ZooModel[OptionsT]):
    """Each of `layers` maps `(x, at)` to a new x."""

    position: Tensor

    def __init__(self, options: OptionsT, layers: Iterable[nn.Module], norm: nn.Module) -> None:
        super().__init__(options)
        self.embedding = nn.Embedding(options.vocabulary, options.width)
        self.layers, self.norm = nn.ModuleList(layers), norm
        self.head = linear(options.width, options.vocabulary)
        if options.tied_head:
            self.head.weight = self.embedding.weight
        register_cache(self, "position", torch.tensor(0))
        for module in self.modules():
            if isinstance(module, Carried):
                module.allocate(options.decode_rows)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.embedding.weight, std=0.02)
        nn.init.zeros_(self.position)

    def embed(self, input_ids: Tensor, at: Pass) -> Tensor:
        return self.embedding(input_ids)

    def logits(self, input_ids: Tensor, at: Pass) -> Tensor:
        x = self.embed(input_ids, at)
        for layer in self.layers:
            x = layer(x, at)
        return soft_cap(self.head(self.norm(x)), self.options.logit_cap)

    def forward(self, input_ids: Tensor) -> Tensor:
        """From [rows, length] to the logits of each next token, [rows, length, vocabulary]."""
        return self.logits(input_ids, Pass())

    @torch.no_grad()
    def decode(self, input_ids: Tensor, position: Tensor | int) -> Tensor:
        """The logits after one more token in each row. Position 0 starts new sequences."""
        if list(input_ids.shape) != (shape := [self.options.decode_rows, 1]):
            raise ShapeError(f"decode got input_ids of shape {list(input_ids.shape)}, not {shape}.")
        position = torch.as_tensor(position)
        torch.ops.aten._assert_async.msg(
            (position == 0) | (position == self.position),
            "position must be 0, to start again, or one more than in the last call",
        )
        logits = self.logits(input_ids, Pass(position))
        self.position.copy_(position + 1)
        return logits[:, 0]

    def loss(self, input_ids: Tensor, targets: Tensor) -> Tensor:
        """`targets` holds the token that follows each input, or -100 where none counts."""
        logits = self.logits(input_ids, at := Pass())
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED)
        return sum(at.notes.get("penalties", []), loss)

    def example_batch(self) -> tuple[Tensor, Tensor]:
        """Each row counts in its own stride, which one token alone does not reveal."""
        rows, vocabulary = self.options.batch_size, self.options.vocabulary
        start, stride = torch.randint(vocabulary, (rows, 1)), torch.randint(1, 4, (rows, 1))
        tokens = (start + stride * torch.arange(self.options.length + 1)) % vocabulary
        return tokens[:, :-1].clone(), tokens[:, 1:].clone()

    def free_axes(self) -> dict[str, Axes]:
        tokens = {1: free("length", self.options.length)}
        return {"input_ids": tokens, "targets": tokens}

    def recipe(self) -> Recipe:
        options, methods = self.options, {}
        train = self.objective(type(self).loss, _targets, micro_batches=options.micro_batches)
        if options.decode_rows:
            tokens = torch.randint(options.vocabulary, (options.decode_rows, 1))
            inputs = tokens, torch.tensor(0)  # nothing is free, as the caches fix the rows
            methods["decode"] = Method(type(self).decode, inputs, dynamic_shapes={})
        return Recipe(self, self.example_batch()[:1], train, methods=methods, batch_axis=0)


def _targets(input_ids: Tensor, targets: Tensor) -> Tensor:
    return (targets != IGNORED).sum()
