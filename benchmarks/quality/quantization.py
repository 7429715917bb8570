"""A decoder in int8 against its float32 brick, and training for int8 against quantizing after.

python -m benchmarks.quality.quantization decoder digits
"""

import argparse
import math
import statistics
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn

import firebrick
from benchmarks.harness import rounds
from benchmarks.harness.workloads import cross_entropy

LENGTH, TEXTS = 256, 8
# Real text that comes with Python: chapters of its language reference.
CHAPTERS = ("objects", "execmodel", "exceptions", "types")
SEEDS, STEPS, ROWS = 10, 600, 64


def decoder(options: argparse.Namespace, folder: Path) -> None:
    import transformers

    from firebrick.export.frontends.huggingface import recipes

    recipe = recipes.from_huggingface(options.repo, length=LENGTH)
    text = " ".join(word for chapter in CHAPTERS for word in topics[chapter].split())
    ids = transformers.AutoTokenizer.from_pretrained(options.repo)(text, verbose=False).input_ids
    texts = np.reshape(ids[: TEXTS * LENGTH], (TEXTS, 1, LENGTH))
    models = {}
    for label, quantize in ("float32", None), ("int8", "int8"):
        firebrick.build(replace(recipe, quantize=quantize), folder / label)
        models[label] = firebrick.load(folder / label)
    seconds: dict[str, list[float]] = {label: [] for label in models}
    for tokens in texts[: options.rounds]:
        for label, model in models.items():
            start = time.perf_counter()
            for position in range(LENGTH // 2):
                model.methods["decode"](tokens[:, [position]], np.array(position))
            seconds[label].append((time.perf_counter() - start) / (LENGTH // 2))
    rounds.print_heads(["weights", "brick MB", "perplexity", "tokens per second"])
    for label, model in models.items():
        size, speed = (folder / label).stat().st_size, 1 / statistics.median(seconds[label])
        figures = f"{size / 1e6:.1f}", f"{perplexity(model, texts):.2f}", f"{speed:.0f}"
        rounds.print_row([label, *figures])


def perplexity(model: firebrick.Model, texts: np.ndarray) -> float:
    losses = []
    for ids in texts:
        logits = model.predict(input_ids=ids, attention_mask=np.ones_like(ids))["logits"]
        targets = torch.from_numpy(ids[0, 1:])
        losses.append(nn.functional.cross_entropy(torch.from_numpy(logits[0, :-1]), targets).item())
    return math.exp(statistics.mean(losses))


def digits(options: argparse.Namespace, folder: Path) -> None:
    """Each seed trains both ways from the same weights, on the same batches."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    images, (known, unseen) = images.astype(np.float32) / 16, np.split(np.arange(1797), [1200])
    results: dict[str, list[tuple[float, float]]] = {}

    def score(label: str, model: firebrick.Model) -> None:
        logits, wanted = model.predict(images[unseen]), labels[unseen]
        loss = nn.functional.cross_entropy(*map(torch.from_numpy, (logits, wanted))).item()
        results.setdefault(label, []).append(((logits.argmax(1) == wanted).mean(), loss))

    for seed in range(SEEDS):
        torch.manual_seed(seed)
        module = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        optimizer = torch.optim.AdamW(module.parameters(), lr=3e-3)
        objective = firebrick.Objective(cross_entropy, (images[:ROWS], labels[:ROWS]), optimizer)
        recipe = firebrick.Recipe(module, (images[unseen],), objective)
        for label, quantize in ("float32", None), ("quantization-aware", "qat"):
            path = firebrick.build(replace(recipe, quantize=quantize), folder / "trained")
            model = firebrick.load(path, threads=1)
            for rows in np.random.default_rng(seed).choice(known, (STEPS, ROWS)):
                model.train_step(images[rows], labels[rows])
            model.save(path)
            small = replace(recipe, train=None, weights=path, quantize="int8")
            score(label, model)
            score(f"{label}, then int8", firebrick.load(firebrick.build(small, folder / "small")))
    rounds.print_heads(["training", "accuracy", "its deviation over seeds", "loss"])
    for label, scores in results.items():
        accuracies, losses = np.transpose(scores)
        figures = f"{accuracies.mean():.2%}", f"{accuracies.std():.2%}", f"{losses.mean():.4f}"
        rounds.print_row([label, *figures])


def main() -> None:
    parts = {"decoder": decoder, "digits": digits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--repo", default="distilbert/distilgpt2")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](options, Path(folder))


if __name__ == "__main__":
    main()
