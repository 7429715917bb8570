"""Times an epoch of fine-tuning on sentences, each batch padded to its longest, against eager.

python -m benchmarks.speed.ragged_training --sentences 250

The sentences are those of Python's language reference, which every installation has. The two
contenders take each batch in turn, from the same weights, and their losses must agree.
"""

import argparse
import random
import re
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.harness import rounds
from benchmarks.harness.watching import Watched, in_own_process
from firebrick.runtime.system.detect import usable_cores

REPO = "distilbert/distilbert-base-uncased"
CONTENDERS = ("firebrick", "eager")
_SENTENCE = re.compile(r"(?<=[.:] )[A-Z][a-z]* [\w ,’“”()-]+\.(?= )")  # noqa: RUF001

Batch = dict[str, np.ndarray]
_trainer: Any


def batches(count: int, rows: int) -> list[Batch]:
    """In random order, so the last may be partial. The label is whether a sentence has a comma."""
    import transformers

    found = {each for text in topics.values() for each in _SENTENCE.findall(" ".join(text.split()))}
    sentences = random.Random(0).sample(sorted(found), count)
    tokenizer = transformers.AutoTokenizer.from_pretrained(REPO)

    def batch(texts: list[str]) -> Batch:
        tokens = tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="np")
        return {**tokens, "labels": np.array(["," in text for text in texts], np.int64)}

    return [batch(sentences[first : first + rows]) for first in range(0, count, rows)]


def _recipe(rows: int, dropout: bool) -> Any:
    import torch
    import transformers

    import firebrick
    from firebrick.export.frontends.huggingface.recipes import from_huggingface

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    recipe = from_huggingface(REPO, task="text-classification", batch_size=rows, train=True)
    for module in () if dropout else recipe.model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return firebrick.Recipe(recipe.model.train(), train=recipe.train)


def build(rows: int, dropout: bool, path: Path) -> None:
    import firebrick

    # The epoch compares the losses.
    firebrick.build(_recipe(rows, dropout), path, check=False, golden=False)


def start(contender: str, rows: int, dropout: bool, path: Path, threads: int) -> None:
    global _trainer
    if contender == "firebrick":
        import firebrick

        _trainer = firebrick.load(path, threads=threads)
        return
    from benchmarks.harness.eager import EagerModel, use_threads

    use_threads(threads)
    _trainer = EagerModel(_recipe(rows, dropout))


def step(batch: Batch) -> tuple[float, float]:
    """Returns the seconds and the loss."""
    began = time.perf_counter()
    loss = _trainer.train_step(**batch).loss
    return time.perf_counter() - began, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentences", type=int, default=250)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--dropout", action="store_true", help="the losses then differ by chance")
    parser.add_argument("--brick", type=Path, help="keeps the brick between runs")
    options = parser.parse_args()
    epoch = in_own_process(batches, options.sentences, options.batch_size)
    results: dict[str, list[tuple[float, float]]] = {each: [] for each in CONTENDERS}
    with ExitStack() as stack:
        path = options.brick or Path(stack.enter_context(tempfile.TemporaryDirectory()), "a.brick")
        subject = options.batch_size, options.dropout, path
        if not path.exists():
            in_own_process(build, *subject)
        processes = {each: stack.enter_context(Watched()) for each in CONTENDERS}
        for each, process in processes.items():
            process.call(start, each, *subject, options.threads)
            process.call(step, epoch[0])  # makes the optimizer's moments
        for batch in epoch:
            for each, process in processes.items():
                time.sleep(rounds.PAUSE_SECONDS)
                results[each].append(process.call(step, batch))
        peaks = {each: process.peak() / 1e6 for each, process in processes.items()}
    seconds, losses = ({k: np.array(x)[:, n] for k, x in results.items()} for n in (0, 1))
    if not options.dropout:
        np.testing.assert_allclose(losses["firebrick"], losses["eager"], rtol=1e-3, atol=1e-3)
    print("batches:", *("{}x{}".format(*batch["input_ids"].shape) for batch in epoch), end="\n\n")
    rounds.print_heads(["contender", "seconds", "speed", "by batch", "peak MB"])
    for each, own in seconds.items():
        speeds, speed = seconds["eager"] / own, seconds["eager"].sum() / own.sum()
        spread = f"{speeds.min():.2f} to {speeds.max():.2f}"
        rounds.print_row([each, f"{own.sum():.1f}", f"{speed:.2f}x", spread, f"{peaks[each]:.0f}"])


if __name__ == "__main__":
    main()
