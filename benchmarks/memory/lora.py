"""The memory of many clones of one language model, each with an adapter of its own.

python -m benchmarks.memory.lora --clones 20
"""

import argparse
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import firebrick
from benchmarks.harness import rounds
from benchmarks.harness.watching import Watched, in_own_process

ROWS, LENGTH, RANK, STEPS = 2, 64, 8, 2

_clones: list[Any] = []


def prepare(repo: str, path: Path) -> None:
    import peft
    import torch
    import transformers

    warnings.filterwarnings("ignore", "fan_in_fan_out")
    base = transformers.AutoModelForCausalLM.from_pretrained(repo, use_cache=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, task_type="CAUSAL_LM"))
    ids = torch.from_numpy(_text(0))
    objective = firebrick.Objective(
        lambda model, ids: model(input_ids=ids, labels=ids).loss,
        (ids,),
        torch.optim.AdamW(model.parameters(), lr=1e-3),
    )
    firebrick.build(firebrick.Recipe(model, {"input_ids": ids[:1]}, objective), path)


def _text(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).integers(1000, size=(ROWS, LENGTH))


def add_clones(path: Path, total: int) -> int:
    """Each is trained on its own text and then serves. Returns how many give distinct results."""
    _clones[:] = _clones or [firebrick.load(path)]
    while (number := len(_clones)) <= total:
        _clones.append(clone := _clones[0].clone())
        for _ in range(STEPS):
            clone.train_step(_text(number))
    logits = (each.predict(input_ids=_text(0)[:1]).logits[0, -1].tobytes() for each in _clones[1:])
    return len(set(logits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", default="distilbert/distilgpt2")
    parser.add_argument("--clones", type=int, default=20)
    parser.add_argument("--folder", type=Path, help="keep the brick here, and use it again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary, Watched() as process:
        if not (path := Path(options.folder or temporary, "lora.brick")).exists():
            in_own_process(prepare, options.repo, path)
        rounds.print_heads(["trained adapters", "peak MB", "against one"])
        peaks = []
        for total in (1, options.clones):
            assert process.call(add_clones, path, total) == total
            peaks.append(process.peak())
            rounds.print_row([str(total), f"{peaks[-1] / 1e6:.0f}", f"{peaks[-1] / peaks[0]:.2f}x"])


if __name__ == "__main__":
    main()
