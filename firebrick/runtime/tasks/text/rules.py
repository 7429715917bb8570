"""Changes to the logits that depend on the tokens so far, as in transformers' `generate`."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from firebrick.runtime.tasks.text.settings import as_ids

Rule = Callable[[np.ndarray, list[int]], None]
"""Changes the logits in place, given the sequence, which only grows from one call to the next."""


def rules_of(config: Mapping[str, Any], penalty: float, start: int, stop: int) -> list[Rule]:
    """The rules for a sequence that grows from `start` tokens to `stop`.

    `config` is the checkpoint's generation config. Most have no rule.
    """
    ends = as_ids(config.get("eos_token_id"))
    rules: list[Rule] = [_Penalty(penalty)] if penalty != 1 else []
    if size := config.get("no_repeat_ngram_size"):
        rules.append(_NoRepeats(size))
    if words := [
        each for each in config.get("bad_words_ids", ()) if each[1:] or each[0] not in ends
    ]:
        rules.append(partial(_ban_words, words))
    least = start + config["min_new_tokens"] if "min_new_tokens" in config else None
    if least := config.get("min_length") if least is None else least:
        rules.append(partial(_ban, ends, range(least)))
    first = start
    if forced := as_ids(config.get("forced_bos_token_id")):
        rules.append(partial(_force, forced, 1))
        first += start == 1
    if forced := as_ids(config.get("forced_eos_token_id")):
        rules.append(partial(_force, forced, stop - 1))
    if banned := config.get("suppress_tokens"):
        rules.append(partial(_ban, np.array(banned), range(stop)))
    if banned := config.get("begin_suppress_tokens"):
        rules.append(partial(_ban, banned, range(first, first + 1)))
    return rules


class _Penalty:
    """Lowers the logit of each token that the sequence has, however often."""

    def __init__(self, penalty: float) -> None:
        self._penalty, self._count = np.float32(penalty), 0
        self._seen: set[int] = set()
        self._indices = np.empty(0, np.intp)

    def __call__(self, logits: np.ndarray, tokens: list[int]) -> None:
        if new := set(tokens[self._count :]) - self._seen:
            self._seen |= new
            self._indices = np.append(self._indices, list(new))
        self._count, seen = len(tokens), logits[self._indices]
        logits[self._indices] = np.where(seen < 0, seen * self._penalty, seen / self._penalty)


class _NoRepeats:
    """Bans each token that would complete a run of `size` tokens for the second time."""

    def __init__(self, size: int) -> None:
        self._lead = self._count = size - 1
        self._followers: dict[tuple[int, ...], set[int]] = defaultdict(set)

    def __call__(self, logits: np.ndarray, tokens: list[int]) -> None:
        if len(tokens) < self._lead:
            return
        for place in range(self._count, len(tokens)):
            self._followers[tuple(tokens[place - self._lead : place])].add(tokens[place])
        self._count = len(tokens)
        logits[list(self._followers[tuple(tokens[len(tokens) - self._lead :])])] = -np.inf


def _ban(banned: Any, lengths: range, logits: np.ndarray, tokens: list[int]) -> None:
    if len(tokens) in lengths:
        banned = np.asarray(banned, np.intp)
        logits[banned[banned < len(logits)]] = -np.inf


def _ban_words(words: Sequence[list[int]], logits: np.ndarray, tokens: list[int]) -> None:
    for *lead, last in words:
        if not lead or tokens[-len(lead) :] == lead:
            logits[last] = -np.inf


def _force(forced: list[int], length: int, logits: np.ndarray, tokens: list[int]) -> None:
    if len(tokens) == length:
        logits[:] = -np.inf
        logits[forced] = 0
