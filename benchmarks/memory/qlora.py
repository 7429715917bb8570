"""The peak memory of `firebrick train` on conversations, with an adapter over quantized weights.

python -m benchmarks.memory.qlora --brick chat.brick

The peak is the whole process's, from reading the tokenizer to saving the tuned brick.
"""

import argparse
import contextlib
import io
import json
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import qlora, rounds
from benchmarks.harness.watching import Watched, in_own_process
from firebrick.tools import cli

REPLY_WORDS = (30, 600, 150, 600, 8, 280)  # the longest are cut to the brick's length


def write_conversations(path: Path) -> None:
    from pydoc_data.topics import topics

    long = [(name, words) for name, text in topics.items() if len(words := text.split()) > 600]
    with path.open("w") as file:
        for (name, words), count in zip(long, REPLY_WORDS, strict=False):
            turns = {"user": f"Explain {name} in Python.", "assistant": " ".join(words[:count])}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            print(json.dumps({"messages": messages}), file=file)


def train(*words: object) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as report:
        assert not cli.main(["train", *map(str, words), "--json"])
    return json.loads(report.getvalue())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    qlora.add_arguments(parser)
    parser.add_argument("--limits", nargs="+", default=["150MB", "none"])
    options = parser.parse_args()
    with qlora.brick_and_folder(options) as (brick, folder):
        data, tuned, rows = folder / "chats.jsonl", folder / "tuned.brick", []
        in_own_process(write_conversations, data)
        for limit in options.limits:
            flags = [] if limit == "none" else ["--memory-limit", limit]
            with Watched() as process:
                start = time.perf_counter()
                report = process.call(train, brick, data, "-o", tuned, *flags)
                seconds, peak = time.perf_counter() - start, process.peak()
            assert report["training"]["cut"], "no row had the brick's whole length"
            sizes = (f"{n / 1e6:.1f}" for n in (peak, brick.stat().st_size, tuned.stat().st_size))
            rows.append([limit, *sizes, f"{seconds:.1f}", f"{report['epochs'][0]['loss']:.6f}"])
    rounds.print_heads(["limit", "peak MB", "brick MB", "tuned MB", "seconds", "loss"])
    for row in rows:
        rounds.print_row(row)


if __name__ == "__main__":
    main()
