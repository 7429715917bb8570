"""Times a step of an adapter over quantized weights, against peft in eager float32.

python -m benchmarks.speed.qlora --brick chat.brick

Both start from the brick's adapter, and take the same rows with AdamW and clipping. They alternate
step by step. Their losses differ by what the quantization costs.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import firebrick
from benchmarks.harness import qlora, rounds
from benchmarks.harness.watching import Watched
from firebrick.runtime.system.detect import usable_cores

_step: Callable[..., float]


def start_firebrick(brick: Path, threads: int) -> None:
    global _step
    model = firebrick.load(brick, threads=threads)
    _step = lambda **batch: model.train_step(**batch).loss  # noqa: E731


def start_peft(repo: str, adapter: Path, lr: float, threads: int) -> None:
    import peft
    import torch
    import transformers

    from benchmarks.harness.eager import use_threads

    use_threads(threads)
    load = transformers.AutoModelForCausalLM.from_pretrained
    base = load(repo, dtype=torch.float32, use_cache=False)
    model = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=lr, fused=True)

    def step(**batch: Any) -> float:
        optimizer.zero_grad()
        loss = model(**{name: torch.from_numpy(x) for name, x in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        return loss.item()

    global _step
    _step = step


def timed_step(ids: np.ndarray) -> tuple[float, float]:
    """The first quarter of the row is a prompt, which has no labels."""
    labels = np.where(np.arange(ids.shape[1]) < ids.shape[1] // 4, -100, ids)
    start = time.perf_counter()
    loss = _step(input_ids=ids, attention_mask=np.ones_like(ids), labels=labels)
    return time.perf_counter() - start, loss


def main() -> None:
    from pydoc_data.topics import topics

    parser = argparse.ArgumentParser(description=__doc__)
    qlora.add_arguments(parser)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--lengths", type=int, nargs="+", default=[qlora.LENGTH, 256, 64])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with qlora.brick_and_folder(options) as (brick, folder), ExitStack() as stack:
        with firebrick.load(brick) as model:
            model.save_adapter(folder)
            lr, encode = model.param_groups[0]["lr"], firebrick.TextGenerator(model).encode
            text = np.array(encode(" ".join(topics["specialnames"].split())))
        ours, theirs = (stack.enter_context(Watched()) for _ in range(2))
        ours.call(start_firebrick, brick, options.threads)
        theirs.call(start_peft, options.repo, folder, lr, options.threads)
        rounds.print_heads(["tokens", "seconds", "peft's", "speed", "loss", "peft's"])
        for length in options.lengths:
            results = []
            for row in np.resize(text, (options.rounds + 1, 1, length)):
                for process in ours, theirs:
                    time.sleep(rounds.PAUSE_SECONDS)
                    results.append(process.call(timed_step, row))
            # The first round of each length warms up.
            seconds, losses = np.median(np.reshape(results, (-1, 2, 2))[1:], axis=0).T
            times = *(f"{each:.3f}" for each in seconds), f"{seconds[1] / seconds[0]:.2f}x"
            rounds.print_row([str(length), *times, *(f"{each:.3f}" for each in losses)])
        print(f"\nPeak: {ours.peak() / 1e6:.0f} MB, against peft's {theirs.peak() / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
