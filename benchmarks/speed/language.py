"""A Llama in int4 and int8-dynamic against llama.cpp's Q4_0 and Q8_0: speed and perplexity.

python -m benchmarks.speed.language [--seeded] [--folder KEPT]

It needs llama-cpp-python and gguf. Install the first from source, as pip does by default, since a
build without this processor's instructions is no peer.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import firebrick
from benchmarks.harness import bandwidth, in_llama_cpp, rounds
from benchmarks.harness.watching import in_own_process
from benchmarks.quality.quantization import CHAPTERS

KINDS = {"int4": "Q4_0", "int8-dynamic": "Q8_0"}
CONTEXT, PROMPTS, DECODED = 2048, (16, 256, 512), 32
WINDOW, WINDOWS = 512, 8
# The shape of Llama 3.2 1B.
ONE_BILLION = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)

Step = Callable[[Sequence[int], int], object]
"""Reads tokens at a position, and gives the logits after the last."""


def seed_checkpoint(folder: Path) -> None:
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(
        ONE_BILLION, dtype=torch.bfloat16
    ).save_pretrained(folder)


def build(repo: str, kind: str, path: Path) -> None:
    recipe = firebrick.from_huggingface(repo, length=WINDOW, context=CONTEXT)
    firebrick.build(replace(recipe, quantize=kind), path, check=False)


def made(path: Path, make: Callable[[Path], object]) -> Path:
    if not path.exists():
        make(path)
    return path


def our_step(model: firebrick.Model) -> Step:
    prefill, decode = model.methods["prefill"], model.methods["decode"]
    return lambda tokens, at: (
        decode(np.array([tokens]), at)
        if len(tokens) == 1
        else prefill(np.array([tokens]), at, len(tokens))
    )


def race(
    steps: dict[str, Step], count: int, reader: bandwidth.Reader
) -> tuple[dict[tuple[str, str], float], float]:
    """Median tokens a second, by work and contender, and the memory's bytes a second between."""
    tokens = np.random.default_rng(0).integers(1000, size=max(PROMPTS)).tolist()
    seconds, rates = defaultdict(list), []
    for number in range(count + 1):  # the first round only warms up
        for prompt in PROMPTS[: None if number else 1]:
            time.sleep(rounds.PAUSE_SECONDS)
            rates.append(reader.bytes_a_second())
            for name, step in steps.items():
                time.sleep(rounds.PAUSE_SECONDS)
                marks = [time.perf_counter()]
                step(tokens[:prompt], 0)
                marks.append(time.perf_counter())
                for at in range(DECODED):
                    step(tokens[at : at + 1], prompt + at)
                marks.append(time.perf_counter())
                reading, writing = np.diff(marks)
                seconds[f"prompt of {prompt}", name] += [reading / prompt] * bool(number)
                seconds[f"decoding after {prompt}", name] += [writing / DECODED] * bool(number)
    speeds = {key: 1 / statistics.median(each) for key, each in seconds.items()}
    return speeds, statistics.median(rates)


def perplexity(texts: np.ndarray, log_probabilities: Callable[[np.ndarray], np.ndarray]) -> float:
    return math.exp(-np.mean([log_probabilities(ids) for ids in texts]))


def of_targets(logits: np.ndarray | torch.Tensor, ids: np.ndarray) -> np.ndarray:
    return torch.as_tensor(logits).log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


def real_texts(repo: str) -> np.ndarray:
    text = " ".join(word for chapter in CHAPTERS for word in topics[chapter].split())
    ids = transformers.AutoTokenizer.from_pretrained(repo)(text, verbose=False).input_ids
    return np.reshape(ids[: WINDOWS * WINDOW], (WINDOWS, WINDOW))


@torch.no_grad()
def in_float32(repo: str, texts: np.ndarray) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)
    return perplexity(texts, lambda x: of_targets(model(torch.tensor(x[None, :-1])).logits[0], x))


def compare(options: argparse.Namespace, kind: str, folder: Path, exact: float | None) -> None:
    repo, theirs = options.repo, KINDS[kind]
    whole = made(folder / "f16.gguf", lambda x: in_own_process(in_llama_cpp.write_gguf, repo, x))
    file = made(folder / f"{theirs}.gguf", lambda x: in_llama_cpp.quantize(whole, x, theirs))
    brick = made(folder / f"{kind}.brick", lambda x: in_own_process(build, repo, kind, x))
    model = firebrick.load(brick, threads=options.threads)
    peers = [in_llama_cpp.Decoder(file, CONTEXT, options.threads, flash) for flash in (True, False)]
    steps = {"ours": our_step(model), "flash": peers[0].logits, "plain": peers[1].logits}
    speeds, limit = race(steps, options.rounds, bandwidth.Reader(options.threads))
    print()
    rounds.print_heads(["tokens a second", kind, theirs, "ratio"])
    for work in sorted({work for work, _ in speeds} - {f"prompt of {PROMPTS[0]}"}):
        ours, peer = speeds[work, "ours"], max(speeds[work, "flash"], speeds[work, "plain"])
        rounds.print_row([work, f"{ours:.1f}", f"{peer:.1f}", f"{ours / peer:.2f}x"])
    sizes = sum(each.nbytes for each in _distinct(model)), file.stat().st_size
    decoding = [f"decoding after {prompt}" for prompt in PROMPTS]
    ours, flash, plain = (statistics.median(speeds[x, name] for x in decoding) for name in steps)
    rates = ours, max(flash, plain)
    shares = [f"{size * rate / limit:.0%}" for size, rate in zip(sizes, rates, strict=True)]
    rounds.print_row(["weights, MB", *(f"{size / 1e6:.0f}" for size in sizes), ""])
    rounds.print_row([f"of {limit / 1e9:.1f} GB/s, in decoding", *shares, ""])
    if exact:
        texts = real_texts(repo)
        found = (
            perplexity(texts, lambda x: model.methods["score"](x[None, :-1], 0, x[None, 1:])),
            perplexity(texts, lambda x: of_targets(peers[0].logits(x[:-1], 0, every=True), x)),
        )
        cells = (f"{each:.2f} ({each / exact - 1:+.1%})" for each in found)
        rounds.print_row([f"perplexity; float32 has {exact:.2f}", *cells, ""])


def _distinct(model: firebrick.Model) -> list[np.ndarray]:
    """The weights, with a tied head counted once. Of an untied embedding a token reads one row."""
    return [values for key, values in model.state_dict().items() if "embed_tokens" not in key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--repo", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeded", action="store_true", help="1.2B seeded weights, and no text")
    parser.add_argument("--folder", type=Path, help="keeps the files for another run")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.folder or Path(temporary)).mkdir(exist_ok=True)
        if options.seeded:
            options.repo = str(
                made(folder / "seeded", lambda x: in_own_process(seed_checkpoint, x))
            )
        exact = None if options.seeded else in_float32(options.repo, real_texts(options.repo))
        for kind in options.kinds:
            compare(options, kind, folder, exact)


if __name__ == "__main__":
    main()
