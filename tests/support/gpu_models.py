"""Whole models with goldens, for the stand-in and for a real GPU. The script fills a kit: FOLDER"""

import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

import firebrick
from benchmarks.harness import contenders
from benchmarks.harness.workloads import cross_entropy
from firebrick.export.ops.cached_attention import cached_attention
from tests.support import cases, zoo
from tests.support.architectures import config_of


def case(name):
    made = cases.CASES[name]()
    optimizer = torch.optim.AdamW(made.model.parameters(), lr=1e-2, weight_decay=0.1)
    objective = firebrick.Objective(
        lambda model, *batch: made.loss(model, batch), made.batch(0), optimizer, 1.0
    )
    return firebrick.Recipe(made.model, train=objective)


def llama(train=False, **changes):
    """Wide enough for groups of 32 and for the tensor cores."""
    torch.manual_seed(0)
    config = config_of("llama", hidden_size=64, intermediate_size=96, head_dim=16)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        recipe = firebrick.from_huggingface(folder, length=40, batch_size=2, train=train)
    return replace(recipe, **changes)


def workload(name, precision=None, **sizes):
    return replace(contenders.recipe_of(contenders.workload(name, sizes)), precision=precision)


def wide(precision):
    """Small weights meet so many rows that the matmuls take the largest tiles, and divide K."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 1536), torch.nn.GELU(), torch.nn.Linear(1536, 64)
    model = torch.nn.Sequential(torch.nn.Embedding(64, 64), *layers)
    batch, optimizer = tuple(torch.randint(64, (2, 1400))), torch.optim.AdamW(model.parameters())
    objective = firebrick.Objective(cross_entropy, batch, optimizer)
    return firebrick.Recipe(model, train=objective, precision=precision)


class Heads(torch.nn.Module):
    """Few weights reach attention's largest tiles, its wide heads and its split keys."""

    def __init__(self):
        super().__init__()
        self.embedding, self.out = torch.nn.Embedding(64, 8), torch.nn.Linear(8, 64)
        self.linear = torch.nn.Linear(8, 3 * 264)

    def heads(self, tokens, count, width):
        weights = (x[: 3 * count * width] for x in self.linear.parameters())
        rows = F.linear(self.embedding(tokens), *weights)
        return rows.unflatten(-1, (3, count, width)).permute(2, 0, 3, 1, 4)

    def forward(self, tokens):
        attend, seen = F.scaled_dot_product_attention, tokens[:, None, None] > 5
        results = (
            attend(*self.heads(tokens, 4, 16), is_causal=True),
            attend(*self.heads(tokens[:17], 2, 64), seen[:17], dropout_p=0.1),
            attend(*self.heads(tokens[:2], 1, 128), is_causal=True),
            attend(*self.heads(tokens[:1], 1, 264)),
        )
        return self.out(sum(x.unflatten(-1, (-1, 8)).mean((0, 1, 3)) for x in results))

    def decode(self, tokens, position):
        """Four queries share each key of a cache in float16."""
        query, *cache = self.heads(tokens.flatten()[None], 2, 64)
        cache = [x.half() for x in cache]
        own, count = (x[:, :, -1:] for x in cache), torch.ones_like(position)
        settings = 0.125, None, None, None, None
        return cached_attention(query[:, :, :4, None], *own, count, *cache, position, *settings)


def attention(precision):
    torch.manual_seed(0)
    model, tokens = Heads(), torch.randint(64, (25, 130))
    optimizer = torch.optim.AdamW(model.parameters())
    objective = firebrick.Objective(cross_entropy, (tokens, tokens[0]), optimizer)
    decode = firebrick.Method(Heads.decode, (tokens[:4], torch.tensor(333)))
    methods = {} if precision else {"decode": decode}
    return firebrick.Recipe(model, train=objective, methods=methods, precision=precision)


class Mixer(torch.nn.Module):
    """Enough tokens for vectors in norms, and for sorts, scans and scatters of several launches."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = torch.nn.Embedding(50, 128), torch.nn.LayerNorm(128)
        self.depthwise = torch.nn.Conv2d(128, 128, 3, padding=1, groups=128)
        self.head = torch.nn.Linear(128, 50)

    def forward(self, tokens):
        order = tokens.flatten().argsort(stable=True)
        x = self.norm(self.table(tokens.flatten()))
        x = x + x[order].cumsum(0) / len(order)
        image = self.depthwise(x.view(*tokens.shape, -1).permute(2, 0, 1)[None])
        return self.head(image[0].permute(1, 2, 0))


def mixer():
    torch.manual_seed(0)
    model, batch = Mixer(), tuple(torch.randint(50, (2, 66, 64)))
    optimizer = torch.optim.AdamW(model.parameters())
    return firebrick.Recipe(model, train=firebrick.Objective(cross_entropy, batch, optimizer))


# A selection by mask is refused on every target.
CASES = {name: partial(case, name) for name in cases.CASES if name != "boolean_mask_selection"}
ZOO = {name: partial(zoo.recipe_of, name) for name in zoo.CASES}
OTHERS = {
    "llama": partial(llama, train=True),
    "mixer": mixer,
    **{f"llama-{each}": partial(llama, quantize=each) for each in ("int4", "int8")},
    **{f"wide-{each or 'float32'}": partial(wide, each) for each in (None, "bf16", "fp16", "tf32")},
    **{f"attention-{x or 'float32'}": partial(attention, x) for x in (None, "bf16", "tf32")},
    **{name: partial(workload, name) for name in ("mlp", "lstm")},
    **{
        f"{name}-{precision or 'float32'}": partial(workload, name, precision, **sizes)
        for name, sizes in {
            "transformer": {"rows": 2, "length": 80, "width": 64, "vocab": 300},
            "cnn": {"rows": 3, "side": 16, "channels": 16},
        }.items()
        for precision in (None, "bf16", "fp16", "tf32")
    },
}


def build(recipe, path):
    return firebrick.build(recipe, path, ["cuda"], check=False)


if __name__ == "__main__":
    # The kit has to stay small, and other models reach the same instructions.
    left_out = {f"{name}-{each}" for name in ("transformer", "cnn") for each in ("fp16", "tf32")}
    for name, make in ({x: OTHERS[x] for x in OTHERS if x not in left_out} | CASES).items():
        (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
        build(make(), folder / "model.brick")
