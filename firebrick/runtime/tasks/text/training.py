"""Texts and conversations as the batches of a language model's objective."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from firebrick.runtime.errors import BrickError, InputError
from firebrick.runtime.execution.shapes import InputShapes
from firebrick.runtime.manifest import Manifest
from firebrick.runtime.model import Model
from firebrick.runtime.tasks.loop import check_integer
from firebrick.runtime.tasks.text.examples import IGNORED, Labeller
from firebrick.runtime.tasks.text.settings import (
    DECODING,
    GENERATION_CONFIG,
    DecodingSettings,
    as_ids,
    json_of,
)
from firebrick.runtime.tasks.text.tokenizer import Tokenizer
from firebrick.runtime.training.trainer import Trainer

# Rows are sorted by length within this many batches, so that epochs still group them differently.
SORTED_BATCHES = 50
# A build's default learning rate suits a whole model, and teaches an adapter next to nothing.
BUILD_RATE, ADAPTER_RATE = 5e-5, 1e-3
_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "labels"}


class TextObjective:
    """What a brick's objective takes. Raises BrickError if that is not a language model's text."""

    def __init__(
        self,
        described: Manifest,
        name: str,
        assets: Mapping[str, bytes],
        tokenizer: Tokenizer | None,
    ) -> None:
        spec = described["objectives"][name]
        self.program = spec["gradient"]["programs"][0]
        names = [slot["name"] for slot in self.program["inputs"]]
        if DECODING not in assets or not {"input_ids", "labels"} <= set(names) <= _INPUTS:
            raise BrickError(
                "Only a language model from from_huggingface trains on text. This brick's "
                f"objective takes {', '.join(names)}; give it those as arrays."
            )
        if tokenizer is None:
            raise BrickError(
                "This brick has no tokenizer, so it trains only on arrays of token ids. Build it "
                "from a checkpoint that has the tokenizer's files."
            )
        if "privacy" in spec:
            raise BrickError(
                "A private objective does not train on text, since counts of rows and tokens would "
                "be reported without noise. Give it input_ids and labels as arrays."
            )
        axes = dict(zip(names, InputShapes(self.program).axes, strict=True))
        self.names, self.target_length = names, axes["labels"][-1]
        self.rows, self.length = axes["input_ids"]
        served = described["predict"]["programs"][0]["inputs"] if described["predict"] else []
        self.has_encoder = "encode" in described["methods"] or any(
            slot["name"] == "decoder_input_ids" for slot in served
        )
        # The end token has to be one at which generation stops.
        ends = as_ids(json_of(assets, GENERATION_CONFIG).get("eos_token_id"))
        own = tokenizer.id_of(tokenizer.special_tokens.get("eos_token", ""))
        end = own if own in ends or not ends else ends[0]
        self.label = Labeller(tokenizer, end, has_encoder=self.has_encoder)


class TextRows:
    """The rows that examples make, each cut to the objective's length. It keeps no tokenizer.

    Each example comes after its place, for an error to name, and `source` names them all. Rows
    that have nothing to learn are left out.
    """

    def __init__(
        self, objective: TextObjective, examples: Iterable[tuple[str, Any]], source: str
    ) -> None:
        self.program, self.row_counts = objective.program, objective.rows.lengths
        self._names, self._axes = objective.names, (objective.length, objective.target_length)
        self._row_axis, self._rows = objective.rows, list[tuple[np.ndarray, np.ndarray]]()
        self.cut = self.left_out = self.learned = 0
        longest, longest_target = (axis.lengths[-1] for axis in self._axes)
        # Nothing comes before a decoder's first token, from which it could be predicted.
        first = 0 if objective.has_encoder else 1
        for place, example in examples:
            try:
                tokens, labels = objective.label(example)
            except (InputError, BrickError) as error:
                raise type(error)(f"{place}: {error}") from error
            # What follows the last label teaches nothing, so it does not count as cut.
            count = max((n + 1 for n, label in enumerate(labels) if label != IGNORED), default=0)
            tokens, labels = tokens if objective.has_encoder else tokens[:count], labels[:count]
            self.cut += len(tokens) > longest or len(labels) > longest_target
            row = np.array(tokens[:longest], np.int32), np.array(labels[:longest_target], np.int32)
            if tokens and (learned := int(np.count_nonzero(row[1][first:] != IGNORED))):
                self._rows.append(row)
                self.learned += learned
            else:
                self.left_out += 1
        if not self._rows:
            reason = self.shortfall() or "It is empty."
            raise InputError(f"There is nothing to learn in {source}. {reason}")
        self._lengths = np.array([len(tokens) + len(labels) for tokens, labels in self._rows])

    def __len__(self) -> int:
        return len(self._rows)

    def shortfall(self) -> str:
        """Says how many rows were cut or left out. It is empty if none were."""
        total, longest = len(self) + self.left_out, self._axes[0].lengths[-1]
        cut = (
            f"{self.cut:,} of {total:,} rows {'was' if self.cut == 1 else 'were'} cut to {longest} "
            "tokens; to keep more, build with a larger length."
        )
        left_out = (
            f"{self.left_out:,} of {total:,} rows {'was' if self.left_out == 1 else 'were'} left "
            f"out, having no assistant's turn or other text to learn within {longest} tokens."
        )
        return " ".join([cut] * bool(self.cut) + [left_out] * bool(self.left_out))

    def checked_batch_size(self, asked: int | None, name: str) -> int:
        """The rows in a call, by default the most that the objective takes."""
        if asked is None:
            return self.row_counts[-1]
        check_integer(name, asked, 1)
        if asked > self.row_counts[-1]:
            raise InputError(
                f"{name} is {asked}, but this brick takes at most {self.row_counts[-1]} in a call. "
                "Accumulate several batches in each step, or build with a larger batch size."
            )
        return asked

    def by_length(self) -> np.ndarray:
        return np.argsort(self._lengths, kind="stable")

    def batches(self, size: int, generator: Any) -> list[np.ndarray]:
        """The numbers of the rows in each batch of one epoch. `generator` is one of numpy's."""
        batches = []
        for pool in in_pieces(generator.permutation(len(self)), size * SORTED_BATCHES):
            batches += in_pieces(pool[np.argsort(self._lengths[pool], kind="stable")], size)
        return [batches[number] for number in generator.permutation(len(batches))]

    def arrays(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """The objective's arguments. Padding, whole rows of it included, has no labels."""
        rows, count = [self._rows[n] for n in numbers], self._row_axis.fitting(len(numbers))
        length, target_length = (
            axis.fitting(max((len(row[side]) for row in rows), default=2))
            for side, axis in enumerate(self._axes)
        )
        found = {name: np.zeros((count, length), np.int64) for name in _INPUTS}
        found["labels"] = np.full((count, target_length), IGNORED, np.int64)
        found["attention_mask"][:, 0] = 1  # a softmax over no keys would not be finite
        for at, (tokens, labels) in enumerate(rows):
            found["input_ids"][at, : len(tokens)] = tokens
            found["attention_mask"][at, : len(tokens)] = 1
            found["labels"][at, : len(labels)] = labels
        return {name: found[name] for name in self._names}

    def digest(self) -> str:
        """It depends on the rows alone, and not on how their file was written."""
        digest = hashlib.sha256()
        for part in (part for row in self._rows for part in row):
            digest.update(np.append(len(part), part).astype("<i4").tobytes())
        return digest.hexdigest()


def in_pieces(numbers: np.ndarray, size: int) -> list[np.ndarray]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def usual_rate(assets: Mapping[str, bytes], trainer: Trainer) -> float | None:
    """The learning rate to take in place of the trainer's own, if nobody has chosen that."""
    is_default = all(group["lr"] == BUILD_RATE for group in trainer.param_groups)
    settings = DecodingSettings.of(assets)
    return settings.adapter_rate if settings and is_default and not trainer.is_scheduled else None


class TextSteps:
    """Takes a step in each call. It goes through all the rows before it repeats any."""

    def __init__(self, model: Model, rows: TextRows, batch_size: int, accumulate: int) -> None:
        self._model, self._rows = model, rows
        self._batch_size, self._accumulate = batch_size, accumulate
        self._epoch: Iterator[np.ndarray] = iter(())

    def __call__(self, generator: np.random.Generator) -> float:
        if not (batches := list(islice(self._epoch, self._accumulate))):
            self._epoch = iter(self._rows.batches(self._batch_size, generator))
            return self(generator)
        *earlier, last = map(self._rows.arrays, batches)
        if not earlier:
            return self._model.train_step(**last).loss
        try:
            for arrays in (*earlier, last):
                self._model.accumulate(**arrays)
            return self._model.apply_gradients(1 / len(batches)).loss
        except BaseException:
            self._model.zero_grad()  # or half a step would join the next
            raise
