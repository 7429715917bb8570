"""Contenders in processes of their own, which alternate in short rounds."""

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchmarks.harness.watching import Watched

ROUND_SECONDS = 0.4
PAUSE_SECONDS = 0.25  # lets the last contender's spinning threads go to sleep
WARM_UP_STEPS = 4
OURS = ("firebrick", "backend")
HEADS = ["contender", "median ms", "quartiles", "speed", "peak MB"]

_step: Callable[[int], Any]
_numbers = itertools.count()


@dataclass
class Record:
    first_seconds: float
    first_results: list[Any]
    seconds: list[float] = field(default_factory=list)
    peak_megabytes: float = 0


def race(
    make_step: Callable[..., Callable[[int], Any]],
    contenders: Sequence[str],
    arguments: Sequence[Any],
    rounds: int,
    atol: float | None = 0,
) -> dict[str, Record]:
    """Times `make_step(contender, *arguments)`. All must first give what "eager" gives.

    With `atol=None` they need not, for the caller has compared them in another way.
    """
    with ExitStack() as stack:
        processes = {each: stack.enter_context(Watched()) for each in contenders}
        records = {
            each: process.call(_start, make_step, each, *arguments)
            for each, process in processes.items()
        }
        for each, record in records.items():
            if atol is not None:
                expected = records["eager"].first_results
                np.testing.assert_allclose(record.first_results, expected, 1e-3, atol, err_msg=each)
        for _, each in itertools.product(range(rounds), contenders):
            time.sleep(PAUSE_SECONDS)
            records[each].seconds += processes[each].call(_round)
        for each, process in processes.items():
            records[each].peak_megabytes = process.peak() / 1e6
    return records


def speed(records: dict[str, Record], contender: str = "firebrick") -> float:
    """Against the fastest of Firebrick's peers."""
    peer = min(np.median(each.seconds) for name, each in records.items() if name not in OURS)
    return float(peer / np.median(records[contender].seconds))


def figures(records: dict[str, Record]) -> list[list[str]]:
    """Under HEADS."""
    rows = []
    for name, record in records.items():
        low, median, high = np.percentile(record.seconds, [25, 50, 75]) * 1e3
        times = [f"{median:.3g}", f"{low:.3g} to {high:.3g}", f"{speed(records, name):.2f}x"]
        rows.append([name, *times, f"{record.peak_megabytes:.0f}"])
    return rows


def print_heads(heads: Sequence[str]) -> None:
    print_row(heads)
    print_row(["---"] * len(heads))


def print_row(cells: Sequence[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def _start(make_step: Callable[..., Any], *arguments: Any) -> Record:
    global _step
    _step = make_step(*arguments)
    start = time.perf_counter()
    results = [_step(next(_numbers))]
    seconds = time.perf_counter() - start
    return Record(seconds, results + [_step(next(_numbers)) for _ in range(WARM_UP_STEPS - 1)])


def _round() -> list[float]:
    return timed(_step, ROUND_SECONDS)


def timed(step: Callable[[int], Any], seconds: float) -> list[float]:
    """The time of each step in one round."""
    step(next(_numbers))  # the caches hold another contender's data
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds or len(marks) < 4:
        step(next(_numbers))
        marks.append(time.perf_counter())
    return np.diff(marks).tolist()
