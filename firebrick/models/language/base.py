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
from firebrick.models.blocks.attention import CausalAttention
from firebrick.models.blocks.carried import Carried, Pass
from firebrick.models.blocks.layers import linear, soft_cap
from firebrick.models.options import Count, Options
from firebrick.models.sizes import Axes, free
from firebrick.runtime.errors import ShapeError
from firebrick.runtime.tasks.text.settings import DecodingSettings

IGNORED = -100
EXAMPLE_TOKENS = 32
# A length that is no multiple of the tiny chunks, and longer than the tiny windows.
TINY: dict[str, Any] = {"vocabulary": 32, "width": 32, "batch_size": 4, "length": 12, "lr": 3e-3}
_check = torch.ops.aten._assert_async.msg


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
        spans = (x.span for x in self.modules() if isinstance(x, CausalAttention) and not x.sliding)
        self.context = min(
            spans, default=None
        )  # the most tokens in a sequence, if there is a limit
        register_cache(self, "position", torch.tensor(0))
        for module in list(self.modules()):
            if isinstance(module, Carried | CausalAttention):
                module.allocate(options.decode_rows)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.embedding.weight, std=0.02)
        nn.init.zeros_(self.position)

    def embed(self, input_ids: Tensor, at: Pass) -> Tensor:
        return self.embedding(input_ids)

    def logits(self, input_ids: Tensor, at: Pass) -> Tensor:
        return self._read_out(self._mixed(input_ids, at))

    def _mixed(self, input_ids: Tensor, at: Pass) -> Tensor:
        x = self.embed(input_ids, at)
        for layer in self.layers:
            x = layer(x, at)
        return x

    def _read_out(self, x: Tensor) -> Tensor:
        return soft_cap(self.head(self.norm(x)), self.options.logit_cap)

    def forward(self, input_ids: Tensor) -> Tensor:
        """From [rows, length] to the logits of each next token, [rows, length, vocabulary]."""
        return self.logits(input_ids, Pass())

    @torch.no_grad()
    def prefill(self, input_ids: Tensor, position: Tensor | int, count: Tensor | int) -> Tensor:
        """The logits after the first `count` tokens of each row. Position 0 starts again."""
        count = torch.as_tensor(count)
        _check(
            (count >= 1) & (count <= input_ids.shape[1]),
            "An index is out of range: count is from 1 to the number of tokens given",
        )
        x = self._continued(input_ids, position, count)
        return self._read_out(x.index_select(1, (count - 1).reshape(1))[:, 0])

    @torch.no_grad()
    def decode(self, input_ids: Tensor, position: Tensor | int) -> Tensor:
        """The logits after one more token in each row. Position 0 starts new sequences."""
        if list(input_ids.shape) != (shape := [self.options.decode_rows, 1]):
            raise ShapeError(f"decode got input_ids of shape {list(input_ids.shape)}, not {shape}.")
        return self._read_out(self._continued(input_ids, position)[:, 0])

    @torch.no_grad()
    def score(self, input_ids: Tensor, position: Tensor | int, targets: Tensor) -> Tensor:
        """The log-probability of each target after its token. The states move on too."""
        logits = self._read_out(self._continued(input_ids, position)).flatten(0, 1)
        return -F.cross_entropy(logits, targets.flatten(), reduction="none").view(targets.shape)

    def _continued(
        self, input_ids: Tensor, position: Tensor | int, count: Tensor | None = None
    ) -> Tensor:
        """The last layer's results, with the layers going on from their states."""
        position = torch.as_tensor(position)
        end = position + (input_ids.shape[1] if count is None else count)
        _check(
            (position == 0) | (position == self.position),
            "position must be 0, to start again, or one more than in the last call, at its end",
        )
        if self.context:
            problem = f"An index is out of range: the cache holds {self.context} tokens"
            _check(end <= self.context, problem)
        x = self._mixed(input_ids, Pass(position, count))
        self.position.copy_(end)
        return x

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
        options = self.options
        train = self.objective(type(self).loss, _targets, micro_batches=options.micro_batches)
        methods = self._methods() if options.decode_rows else {}
        assets = (
            DecodingSettings(self.context, rewinds=False).assets()
            if options.decode_rows == 1
            else {}
        )
        inputs = self.example_batch()[:1]
        return Recipe(self, inputs, train, methods=methods, batch_axis=0, assets=assets)

    def _methods(self) -> dict[str, Method]:
        """The caches fix their rows, so only the number of tokens is free."""
        options, start = self.options, torch.tensor(0)
        most = self.context or options.length
        length = min(most, EXAMPLE_TOKENS) if options.free_sizes else most
        tokens, targets = torch.randint(options.vocabulary, (2, options.decode_rows, length))
        axes = {1: free("tokens", most)} if options.free_sizes else {}
        count = torch.tensor(1)  # so that the check's next call can go on from position 1
        kind = type(self)
        return {
            "prefill": Method(kind.prefill, (tokens, start, count), dynamic_shapes=(axes, {}, {})),
            "decode": Method(kind.decode, (tokens[:, :1], start), dynamic_shapes={}),
            "score": Method(kind.score, (tokens, start, targets), dynamic_shapes=(axes, {}, axes)),
        }


def _targets(input_ids: Tensor, targets: Tensor) -> Tensor:
    return (targets != IGNORED).sum()
