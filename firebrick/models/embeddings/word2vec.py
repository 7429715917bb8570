"""word2vec: the skip-gram model with negative sampling."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.recipe import Recipe
from firebrick.models.base import ZooModel
from firebrick.models.options import Options

NOISE_POWER = 0.75
UNIFORM_STEP = 2.0**-24
EXAMPLE_TOPIC = 4


@dataclass(frozen=True, kw_only=True)
class Word2VecOptions(Options):
    vocabulary: int
    width: int
    negatives: int = 5
    lr: float = 0.025
    weight_decay: float = 0.0
    clip_norm: float | None = None


class Word2Vec(ZooModel[Word2VecOptions]):
    """Mikolov et al., 2013, "Distributed Representations of Words and Phrases and their
    Compositionality", arXiv:1310.4546.

    The buffer `counts` says how often each word occurs. It starts even.
    """

    counts: Tensor
    presets = {
        "paper": Word2VecOptions(vocabulary=692_000, width=300, batch_size=4096),
        "tiny": Word2VecOptions(vocabulary=32, width=8, batch_size=32, lr=0.1),
    }

    def __init__(self, options: Word2VecOptions) -> None:
        super().__init__(options)
        self.words = nn.Embedding(options.vocabulary, options.width)
        self.contexts = nn.Embedding(options.vocabulary, options.width)
        self.register_buffer("counts", torch.empty(options.vocabulary))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 0.5 / self.options.width
        nn.init.uniform_(self.words.weight, -bound, bound)
        nn.init.zeros_(self.contexts.weight)
        nn.init.ones_(self.counts)

    def forward(self, words: Tensor) -> Tensor:
        return self.words(words)

    def noise(self, *shape: int) -> Tensor:
        """Words drawn in proportion to their counts, raised to the power 3/4."""
        ends = self.counts.double().pow(NOISE_POWER).cumsum(0)
        torch.ops.aten._assert_async.msg(
            (ends[-1] > 0) & ends[-1].isfinite(), "counts must be from 0 up, and not all 0"
        )
        # One draw has 24 bits, which is too coarse for the rare words of a large vocabulary.
        coarse, fine = torch.rand(2, *shape, device=ends.device).double()
        return torch.searchsorted(ends, (coarse + fine * UNIFORM_STEP) * ends[-1], right=True)

    def loss(self, words: Tensor, contexts: Tensor) -> Tensor:
        """A sum, so that `lr` is the step for each pair, as when they come one at a time."""
        others = torch.cat([contexts[:, None], self.noise(len(words), self.options.negatives)], 1)
        scores = (self.contexts(others) * self(words).unsqueeze(1)).sum(-1)
        return -F.logsigmoid(scores[:, 0]).sum() - F.logsigmoid(-scores[:, 1:]).sum()

    def optimizer(self) -> torch.optim.Optimizer:
        options = self.options
        return torch.optim.SGD(self.parameters(), options.lr, weight_decay=options.weight_decay)

    def example_batch(self) -> tuple[Tensor, Tensor]:
        """Each few words in a row make a topic, and a word's contexts are of its own."""
        vocabulary, rows = self.options.vocabulary, self.options.batch_size
        words = torch.randint(vocabulary, (rows,))
        contexts = words - words % EXAMPLE_TOPIC + torch.randint(EXAMPLE_TOPIC, (rows,))
        return words, contexts % vocabulary

    def recipe(self) -> Recipe:
        return Recipe(self, self.example_batch()[:1], self.objective(Word2Vec.loss), batch_axis=0)
