"""The work that is timed on a GPU, and each contender's way to do it."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import firebrick
from benchmarks.harness import contenders
from benchmarks.harness.workloads import WORKLOADS

Step = Callable[[int], Any]
EAGER, COMPILED = "eager", "torch.compile"
CONTEXT = 512
# The shape of SmolLM2-135M.
DECODER = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Training:
    """A step of AdamW with clipping, from a batch in host memory to the loss there."""

    name: str
    precision: str | None = None

    @property
    def tolerance(self) -> float:
        return 3e-2 if self.precision else 2e-3

    def model(self) -> nn.Module:
        return contenders.workload(self.name, {}).model

    def recipe(self) -> firebrick.Recipe:
        work = contenders.workload(self.name, {})
        _hollow(work.model)
        return replace(contenders.recipe_of(work), precision=self.precision)

    def ours(self, model: firebrick.Model) -> Step:
        batch = [x.numpy() for x in contenders.workload(self.name, {}).batch]
        return lambda _: model.train_step(*batch).loss

    def theirs(self, contender: str, device: str) -> Step:
        work = contenders.workload(self.name, {})
        layout = torch.channels_last if self.precision else torch.contiguous_format
        model = work.model.to(device, memory_format=layout)
        parameters = list(model.parameters())
        optimizer = torch.optim.AdamW(
            parameters, lr=1e-3, weight_decay=0.01, fused=True, capturable=device == "cuda"
        )
        loss_of = torch.compile(work.loss) if contender == COMPILED else work.loss

        def step(*batch: Tensor) -> Tensor:
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, bool(self.precision), cache_enabled=False):
                loss = loss_of(model, *batch)
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            return loss.detach()

        batch = [x.to(memory_format=layout) if x.ndim == 4 else x for x in work.batch]
        return _from_host(step, batch, device, as_graph=contender == COMPILED)


@dataclass(frozen=True)
class Decoding:
    """A Llama's last token of its context, from the token's id to the logits in host memory."""

    tolerance = 2e-3

    def model(self) -> Any:
        import transformers

        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)).eval()

    def recipe(self) -> firebrick.Recipe:
        with tempfile.TemporaryDirectory() as folder:
            _hollow(self.model()).save_pretrained(folder)
            recipe = firebrick.from_huggingface(folder, length=CONTEXT)
        methods = {name: recipe.methods[name] for name in ("prefill", "decode")}
        return replace(recipe, inputs=None, dynamic_shapes=None, batch_axis=None, methods=methods)

    def ours(self, model: firebrick.Model) -> Step:
        tokens, decode = _tokens().numpy(), model.methods["decode"]
        model.methods["prefill"](tokens[:, :-1], 0, CONTEXT - 1)
        return lambda _: decode(tokens[:, -1:], CONTEXT - 1)

    def theirs(self, contender: str, device: str) -> Step:
        decoder = _CachedLlama(self.model().requires_grad_(False)).to(device)
        tokens, positions = _tokens(), torch.arange(CONTEXT)
        decoder(tokens[:, :-1].to(device), positions[:-1].to(device))
        step = torch.compile(decoder) if contender == COMPILED else decoder
        last = [tokens[:, -1:].clone(), positions[-1:].clone()]
        return _from_host(step, last, device, as_graph=contender == COMPILED)


WORK: dict[str, Training | Decoding] = {
    **{name: Training(name) for name in (*WORKLOADS, "distilbert", "resnet50")},
    **{f"{name}-bf16": Training(name, "bf16") for name in ("distilbert", "resnet50")},
    "decoding": Decoding(),
}


def loaded(work: Training | Decoding, path: Path) -> firebrick.Model:
    """The brick on the GPU, with the weights that this torch draws for its peers."""
    model = firebrick.load(path, device="cuda")
    model.load_state_dict({key: x.numpy() for key, x in work.model().state_dict().items()})
    return model


def use_float32() -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True


class _CachedLlama(nn.Module):
    """transformers' layers over a cache of fixed size, with nothing that a graph cannot hold."""

    def __init__(self, llama: Any) -> None:
        super().__init__()
        self.llama, config = llama, llama.config
        shape = 1, config.num_key_value_heads, CONTEXT, config.head_dim
        for number in range(config.num_hidden_layers):
            for kind in "keys", "values":
                self.register_buffer(f"{kind}{number}", torch.zeros(shape))
        angles = torch.arange(CONTEXT)[:, None] * llama.model.rotary_emb.inv_freq.repeat(2)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        trunk, cos, sin = self.llama.model, self.cos[positions], self.sin[positions]
        seen = torch.arange(CONTEXT, device=tokens.device) <= positions[:, None]

        def rotated(x: Tensor) -> Tensor:
            first, second = x.chunk(2, -1)
            return x * cos + torch.cat([-second, first], -1) * sin

        x = trunk.embed_tokens(tokens)
        for number, layer in enumerate(trunk.layers):
            normed, attention = layer.input_layernorm(x), layer.self_attn
            query, key, value = (
                each(normed).unflatten(-1, (-1, cos.shape[-1])).transpose(1, 2)
                for each in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            keys = getattr(self, f"keys{number}").index_copy_(2, positions, rotated(key))
            values = getattr(self, f"values{number}").index_copy_(2, positions, value)
            mixed = F.scaled_dot_product_attention(
                rotated(query), keys, values, seen, enable_gqa=True
            )
            x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.llama.lm_head(trunk.norm(x[:, -1]))


def _from_host(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], device: str, *, as_graph: bool
) -> Step:
    """With `as_graph`, the calls after the first few replay all of `function` as one CUDA graph."""
    if device == "cpu":
        return lambda _: function(*inputs).numpy()
    pinned, there = [x.pin_memory() for x in inputs], [x.to(device) for x in inputs]
    graph, side, results = torch.cuda.CUDAGraph(), torch.cuda.Stream(), list[Tensor]()
    calls = 0

    def step(_: int) -> np.ndarray:
        nonlocal calls
        calls += 1
        for target, source in zip(there, pinned, strict=True):
            target.copy_(source, non_blocking=True)
        if not as_graph:
            return function(*there).cpu().numpy()
        if calls <= 3:  # torch asks for these on another stream before a capture
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                return function(*there).cpu().numpy()
        if not results:
            with torch.cuda.graph(graph):
                results.append(function(*there))
        graph.replay()
        return results[0].cpu().numpy()

    return step


def _tokens() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(DECODER["vocab_size"], (1, CONTEXT), generator=generator)


def _hollow(model: Any) -> Any:
    """Zeros compress to nothing, so the bricks of large models can travel."""
    for parameter in model.parameters():
        parameter.detach().zero_()
    return model
