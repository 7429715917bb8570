"""Builds and quantizes a Llama with seeded weights, under a cap far below its size.

python -m benchmarks.memory.large_checkpoint --size 7B --cap 4GB
"""

import argparse
import json
import resource
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from humanfriendly import format_size, parse_size

import firebrick
from benchmarks.harness import rounds
from benchmarks.harness.watching import Watched, in_own_process

_SETTINGS = "hidden_size intermediate_size num_hidden_layers num_attention_heads"
_SETTINGS += " num_key_value_heads vocab_size tie_word_embeddings"
SIZES = {
    "0.3B": (1024, 2816, 24, 16, 4, 16000, False),
    "1B": (2048, 8192, 16, 32, 8, 128256, True),
    "7B": (4096, 11008, 32, 32, 32, 32000, False),
}
TOKENS = 4


def write_checkpoint(folder: Path) -> None:
    """Adds bfloat16 weights to the config in `folder`, with a shard for each tensor."""
    import torch
    import transformers
    from safetensors.torch import save_file

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_pretrained(folder))
        torch.manual_seed(0)
        for name, like in model.named_parameters():
            values = torch.empty(like.shape)
            yield name, values.normal_(0, 0.02) if like.ndim > 1 else values.fill_(1)

    shards = {}
    for name, values in tensors():
        shards[name] = f"{name}.safetensors"
        save_file({name: values.bfloat16()}, folder / shards[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def build(source: Path, path: Path, options: argparse.Namespace) -> tuple[int, float]:
    """Returns the number of parameters, and the seconds of processor time with the compiler's."""
    resource.setrlimit(resource.RLIMIT_DATA, (options.cap, options.cap))
    warnings.filterwarnings("ignore", ".* has no weights")
    recipe = firebrick.from_huggingface(source, length=options.length)
    firebrick.build(replace(recipe, quantize=options.quantize), path, cache=False)
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    seconds = sum(each.ru_utime + each.ru_stime for each in usages)
    return sum(each.numel() for each in recipe.model.parameters()), seconds


def decode(path: Path) -> tuple[Any, bool]:
    """The brick's status, and whether a few tokens give finite logits that differ."""
    from firebrick.tools.cli.inspect import facts_of

    step = firebrick.load(path).methods["decode"]
    logits = [step(np.array([[token]]), np.array(token)) for token in range(TOKENS)]
    works = np.isfinite(logits).all() and len({each.tobytes() for each in logits}) == TOKENS
    return facts_of(path)["verification"], bool(works)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="7B")
    parser.add_argument("--cap", type=parse_size, default="4GB", help="on the builder's data")
    parser.add_argument("--quantize", default="int4")
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--files", action="store_true", help="write a checkpoint, and build that")
    parser.add_argument("--output", type=Path, help="keep the brick here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = dict(zip(_SETTINGS.split(), SIZES[options.size], strict=True), model_type="llama")
        (source := folder / "config.json").write_text(json.dumps(config))
        if options.files:
            in_own_process(write_checkpoint, source := folder)
        path, start = options.output or folder / "model.brick", time.perf_counter()
        with Watched() as builder:
            parameters, seconds = builder.call(build, source, path, options)
            peak, elapsed = builder.peak(), time.perf_counter() - start
        status, works = in_own_process(decode, path)
        sizes = map(format_size, (4 * parameters, options.cap, peak, path.stat().st_size))
        heads = "float32", "cap", "builder's peak", "brick", "CPU s", "elapsed s"
        rounds.print_heads(["parameters", *heads, "check", "decodes"])
        times = f"{seconds:.0f}", f"{elapsed:.0f}"
        rounds.print_row([f"{parameters / 1e9:.2f}B", *sizes, *times, status, str(works)])


if __name__ == "__main__":
    main()
