"""What each kind of quantization costs a decoder, an encoder and an MLP.

python -m benchmarks.quality.quantization perplexity encoder decoder digits
"""

import argparse
import copy
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import firebrick
from benchmarks.harness import rounds
from benchmarks.harness.workloads import cross_entropy
from firebrick.export.calls import predict_calls
from firebrick.export.ops.quantized import rounded_activations
from firebrick.export.weights.sources import tensors_of
from firebrick.tools.verification.reference.eager import Situation, initial_state

LENGTH, TEXTS = 256, 8
# Real text that comes with Python: chapters of its language reference.
CHAPTERS = ("objects", "execmodel", "exceptions", "types")
SENTENCES = 64
STEPS, ROWS = 600, 64
SCHEMES = ("int8", "int8-dynamic", "int4")

Forward = Callable[[np.ndarray], np.ndarray]


def text_of(options: argparse.Namespace) -> str:
    chapters = [options.text.read_text()] if options.text else map(topics.__getitem__, CHAPTERS)
    return " ".join(word for chapter in chapters for word in chapter.split())


def tokens_of(repo: str, options: argparse.Namespace) -> np.ndarray:
    """Up to `TEXTS` batches of one row."""
    ids = transformers.AutoTokenizer.from_pretrained(repo)(
        text_of(options), verbose=False
    ).input_ids
    return np.reshape(ids[: min(TEXTS, len(ids) // LENGTH) * LENGTH], (-1, 1, LENGTH))


def in_eager(module: nn.Module, example: Any, quantize: Any) -> tuple[Forward, list[str]]:
    """The reference that a brick is checked against, its weights' MB, and the quantizer's time."""
    recipe, start = firebrick.Recipe(module, (example,), quantize=quantize), time.process_time()
    tensors, seconds = tensors_of(recipe), time.process_time() - start
    state, (call,) = initial_state(tensors, out_of_core=False), predict_calls(recipe)

    def forward(ids: np.ndarray) -> np.ndarray:
        run = Situation(tensors, call, state, [torch.as_tensor(ids)], (0, 0)).run()
        return np.asarray(next(iter(run.tensors.values())))

    return forward, [f"{sum(x.nbytes for x in state.values()) / 1e6:.1f}", f"{seconds:.0f}"]


def like_q4_0(module: Any) -> Forward:
    """llama.cpp's Q4_0 in eager: the layers' matrices in 4 bits, and the rest in its Q8_0."""
    module = copy.deepcopy(module)
    tables = {module.get_input_embeddings(), module.get_output_embeddings()}
    for layer in module.modules():
        if isinstance(layer, nn.Linear | Conv1D) or layer in tables:
            matrix = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
            ones, groups = torch.ones(matrix.shape[1]), matrix.unflatten(1, (-1, 32))
            if layer in tables:
                matrix.copy_(rounded_activations(matrix, ones))
            else:
                step = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
                groups.copy_(((groups / step + 8.5).floor().clamp(max=15) - 8) * step.half())
            if not isinstance(layer, nn.Embedding):
                layer.register_forward_pre_hook(lambda _, x, s=ones: rounded_activations(x[0], s))
    return lambda ids: module(torch.from_numpy(ids)).logits.numpy()


@torch.no_grad()
def perplexity(options: argparse.Namespace, folder: Path) -> None:
    """Builds nothing. Bricks that are given get a row each."""
    repo = options.repo or "HuggingFaceTB/SmolLM2-135M-Instruct"
    module = transformers.AutoModelForCausalLM.from_pretrained(
        repo, dtype=torch.float32, use_cache=False
    )
    texts = tokens_of(repo, options)
    exact = [module(torch.from_numpy(ids)).logits[0, :-1].log_softmax(-1) for ids in texts]
    original = perplexity_of(exact, texts)

    def row(label: str, forward: Forward, facts: Sequence[str] = ("", "")) -> None:
        found = [torch.tensor(forward(ids)[0, :-1]).log_softmax(-1) for ids in texts]
        pairs = zip(exact, found, strict=True)
        divergence = statistics.mean(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs)
        value = perplexity_of(found, texts)
        figures = f"{value:.2f} ({value / original - 1:+.1%})", f"{divergence:.4f}"
        rounds.print_row([label, *figures, *facts])

    rounds.print_heads([repo, "perplexity", "KL divergence", "weights MB", "CPU s to quantize"])
    size = sum(each.nbytes for each in module.parameters())
    rounds.print_row(["float32", f"{original:.2f}", "", f"{size / 1e6:.1f}", ""])
    for quantize in () if options.brick else SCHEMES:
        row(quantize, *in_eager(module, texts[0], quantize))
    row("Q4_0, simulated", like_q4_0(module))
    for path in options.brick:
        row(path.name, partial(logits_of, firebrick.load(path)))


def logits_of(model: firebrick.Model, ids: np.ndarray) -> np.ndarray:
    return model.predict(input_ids=ids, attention_mask=np.ones_like(ids))["logits"]


def perplexity_of(logits: Sequence[torch.Tensor], texts: np.ndarray) -> float:
    pairs = zip(logits, torch.from_numpy(texts[:, 0, 1:]), strict=True)
    return math.exp(statistics.mean(nn.functional.cross_entropy(*pair).item() for pair in pairs))


@torch.no_grad()
def encoder(options: argparse.Namespace, folder: Path) -> None:
    """Compares the mean of each sentence's hidden states with float32's."""
    repo = options.repo or "sentence-transformers/all-MiniLM-L6-v2"
    module = transformers.AutoModel.from_pretrained(repo, dtype=torch.float32)
    sentences = text_of(options).split(". ")[:SENTENCES]
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    rows = [np.array([ids]) for ids in tokenizer(sentences, truncation=True).input_ids]
    exact = torch.cat([module(torch.from_numpy(ids))[0].mean(1) for ids in rows])
    rounds.print_heads([repo, "mean cosine", "least", "weights MB", "CPU s to quantize"])
    for quantize in SCHEMES:
        forward, facts = in_eager(module, rows[0], quantize)
        found = torch.from_numpy(np.concatenate([forward(ids).mean(1) for ids in rows]))
        cosines = nn.functional.cosine_similarity(found, exact)
        rounds.print_row([quantize, f"{cosines.mean():.4f}", f"{cosines.min():.4f}", *facts])


def decoder(options: argparse.Namespace, folder: Path) -> None:
    repo = options.repo or "distilbert/distilgpt2"
    recipe, texts = firebrick.from_huggingface(repo, length=LENGTH), tokens_of(repo, options)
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
        logits = [torch.from_numpy(logits_of(model, ids)[0, :-1]) for ids in texts]
        figures = f"{size / 1e6:.1f}", f"{perplexity_of(logits, texts):.2f}", f"{speed:.0f}"
        rounds.print_row([label, *figures])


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

    for seed in range(options.seeds):
        torch.manual_seed(seed)
        module = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        optimizer = torch.optim.AdamW(module.parameters(), lr=3e-3)
        objective = firebrick.Objective(cross_entropy, (images[:ROWS], labels[:ROWS]), optimizer)
        # The example calibrates, so it has none of the images that are scored.
        recipe = firebrick.Recipe(module, (images[: len(unseen)],), objective)
        for label, quantize in ("float32", None), ("quantization-aware", "qat"):
            path = firebrick.build(replace(recipe, quantize=quantize), folder / "trained")
            model = firebrick.load(path, threads=1)
            for rows in np.random.default_rng(seed).choice(known, (STEPS, ROWS)):
                model.train_step(images[rows], labels[rows])
            model.save(path)
            score(label, model)
            for scheme in ("int8",) if quantize else SCHEMES:
                small = replace(recipe, train=None, weights=path, quantize=scheme)
                firebrick.build(small, folder / "small")
                score(f"{label}, then {scheme}", firebrick.load(folder / "small"))
    rounds.print_heads(["training", "accuracy", "its deviation over seeds", "loss"])
    for label, scores in results.items():
        accuracies, losses = np.transpose(scores)
        figures = f"{accuracies.mean():.2%}", f"{accuracies.std():.2%}", f"{losses.mean():.4f}"
        rounds.print_row([label, *figures])


def main() -> None:
    parts = {each.__name__: each for each in (perplexity, encoder, decoder, digits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--repo", help="in place of the part's own model")
    parser.add_argument("--text", type=Path, help="a file, in place of Python's reference")
    parser.add_argument("--brick", type=Path, action="append", default=[], help="for perplexity")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](options, Path(folder))


if __name__ == "__main__":
    main()
