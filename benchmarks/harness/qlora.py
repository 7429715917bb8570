"""The brick that the QLoRA benchmarks share."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import firebrick
from benchmarks.harness.watching import in_own_process

RANK, LENGTH, CONTEXT = 8, 512, 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repo", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", default="int4")
    parser.add_argument("--brick", type=Path, help="keep the brick here, and use it again")


@contextmanager
def brick_and_folder(options: argparse.Namespace) -> Iterator[tuple[Path, Path]]:
    """The brick, which is built unless it exists, and a temporary folder."""
    with TemporaryDirectory() as folder:
        if not (brick := options.brick or Path(folder, "chat.brick")).exists():
            in_own_process(_build, options.repo, options.quantize, brick)
        yield brick, Path(folder)


def _build(repo: str, quantize: str, path: Path) -> None:
    recipe = firebrick.from_huggingface(repo, train=True, lora=RANK, length=LENGTH, context=CONTEXT)
    firebrick.build(replace(recipe, quantize=quantize), path)
