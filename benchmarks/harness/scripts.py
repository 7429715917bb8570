"""Runs one of examples/own_loop, with its decorator or without, and records each step."""

import contextlib
import io
import runpy
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import firebrick

FOLDER = Path(__file__).parents[2] / "examples" / "own_loop"
SCRIPTS = ("classifier", "dcgan", "gpt")


@dataclass
class Run:
    losses: list[Any] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    step: Any = None


class _Enough(Exception):
    pass


def run_script(name: str, *, jitted: bool, most_steps: int | None = None) -> Run:
    run, jit = Run(), firebrick.jit

    def recording(function: Any) -> Any:
        run.step = jit(function) if jitted else function

        def step(*args: Any) -> Any:
            if len(run.losses) == most_steps:
                raise _Enough
            start = time.perf_counter()
            run.losses.append(run.step(*args))
            run.seconds.append(time.perf_counter() - start)
            return run.losses[-1]

        return step

    with (
        mock.patch.object(firebrick, "jit", recording),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(_Enough),
    ):
        runpy.run_path(str(FOLDER / f"{name}.py"))
    return run
