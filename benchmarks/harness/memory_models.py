"""The models of benchmarks.memory.ladder, and eager torch's side of it, which imports torch."""

import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import firebrick
from benchmarks.harness.workloads import cross_entropy, language_model
from firebrick.export.frontends.huggingface import recipes

_eager: tuple[nn.Module, torch.optim.Optimizer]


def _trainee(width: int, blocks: int, vocabulary: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = language_model(width, blocks, vocabulary)
    return model, torch.optim.AdamW(model.parameters(), 3e-4)


def build_transformer(
    path: Path, sizes: tuple[int, int, int], batch: tuple[int, int], device: str, check: bool
) -> int:
    """Returns the number of parameters."""
    with torch.device(device):
        model, optimizer = _trainee(*sizes)
    tokens, targets = torch.randint(sizes[-1], (2, *batch))
    objective = firebrick.Objective(
        cross_entropy, (tokens, targets), optimizer, 1.0, batch_weight=lambda _, y: y.numel()
    )
    # The embedding's own initialiser is far too wide for an output projection.
    init = (lambda model: nn.init.normal_(model[0].weight, std=0.02)) if device == "meta" else None
    recipe = firebrick.Recipe(model, (tokens,), objective, init=init)
    firebrick.build(recipe, path, check=check, golden=False)
    return sum(parameter.numel() for parameter in model.parameters())


def build_gpt2(path: Path, length: int, check: bool) -> None:
    recipe = recipes.from_huggingface("openai-community/gpt2", length=length, train=True)
    firebrick.build(
        firebrick.Recipe(recipe.model, train=recipe.train), path, check=check, golden=False
    )


def gpt2_tokens(text: str) -> np.ndarray:
    from transformers import AutoTokenizer

    return np.array(AutoTokenizer.from_pretrained("openai-community/gpt2").encode(text))


def build_layers(path: Path, width: int, layers: int) -> None:
    """A stack whose head can be trained alone."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
        model.append(nn.Linear(width, 16))
    x = torch.randn(8, width)
    head = torch.optim.AdamW(model[-1].parameters())
    objective = firebrick.Objective(lambda model, x: model(x).square().mean(), (x,), head)
    firebrick.build(firebrick.Recipe(model, (x,), objective), path, check=False, golden=False)


def start_eager(sizes: tuple[int, int, int], threads: int) -> None:
    global _eager
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    model, plain = _trainee(*sizes)
    _eager = model, torch.optim.AdamW(model.parameters(), plain.defaults["lr"], fused=True)


def eager_step(batch: np.ndarray) -> tuple[float, float]:
    """The loss, and the seconds."""
    (model, optimizer), start = _eager, time.perf_counter()
    optimizer.zero_grad()
    (loss := cross_entropy(model, *torch.from_numpy(batch))).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.item(), time.perf_counter() - start
