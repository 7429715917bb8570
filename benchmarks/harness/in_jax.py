"""The six workloads in JAX, from the torch modules' own weights, with the step under `jit`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from torch import nn

from benchmarks.harness import workloads

LEARNING_RATE, WEIGHT_DECAY, BETAS, EPSILON = 1e-3, 0.01, (0.9, 0.999), 1e-8
Arrays = dict[str, jax.Array]


class _Forward:
    """Runs a torch module on JAX's arrays. Images are channels-last, as XLA prefers them."""

    def __init__(self, model: nn.Module, weights: Arrays, buffers: Arrays) -> None:
        self.weights, self.buffers = weights, dict(buffers)
        self.names = {module: name for name, module in model.named_modules()}

    def __call__(self, module: nn.Module, x: jax.Array) -> jax.Array:
        def own(key: str) -> jax.Array:
            return self.weights[f"{self.names[module]}.{key}"]

        match module:
            case nn.Sequential():
                y = x
                for each in module:
                    y = self(each, y)
                return x + y if isinstance(module, workloads.Residual) else y
            case nn.Linear():
                return x @ own("weight") + own("bias")
            case nn.ReLU():
                return jax.nn.relu(x)
            case nn.GELU():
                return jax.nn.gelu(x, approximate=False)
            case nn.Embedding():
                return own("weight")[x]
            case nn.LayerNorm():
                return jax.nn.standardize(x, epsilon=module.eps) * own("weight") + own("bias")
            case nn.Conv2d():
                padding, axes = [(n, n) for n in module.padding], ("NHWC", "HWIO", "NHWC")
                return jax.lax.conv_general_dilated(
                    x, own("weight"), module.stride, padding, dimension_numbers=axes
                )
            case nn.BatchNorm2d():
                return self._standardized(module, x) * own("weight") + own("bias")
            case nn.AdaptiveAvgPool2d():
                return x.mean((1, 2))
            case nn.Flatten():
                return x.reshape(len(x), -1)
            case nn.LSTM():
                for layer in range(module.num_layers):
                    keys = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
                    x = _lstm(x, *(own(f"{key}_l{layer}") for key in keys))
                return x
            case workloads.Recurrent():
                return self(module.head, self(module.lstm, x))
            case workloads.CausalAttention():
                heads = self(module.project, x).reshape(*x.shape[:2], 3, module.heads, -1)
                mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
                return self(module.out, mixed.reshape(x.shape))
            case workloads.NBeats():
                forecast = 0
                for block in module.blocks:
                    back, ahead = jnp.split(self(block, x), [module.lookback], axis=1)
                    x, forecast = x - back, forecast + ahead
                return jnp.asarray(forecast)
        raise NotImplementedError(type(module).__name__)

    def _standardized(self, module: nn.BatchNorm2d, x: jax.Array) -> jax.Array:
        mean, variance, count = x.mean((0, 1, 2)), x.var((0, 1, 2)), x.size // x.shape[-1]
        for key, new in ("running_mean", mean), ("running_var", variance * count / (count - 1)):
            old = self.buffers[name := f"{self.names[module]}.{key}"]
            self.buffers[name] = old + module.momentum * (new - old)
        return (x - mean) * jax.lax.rsqrt(variance + module.eps)


def _lstm(x: jax.Array, of_input: jax.Array, of_hidden: jax.Array, *biases: jax.Array) -> jax.Array:
    def cell(carry: Any, gates: jax.Array) -> Any:
        i, f, g, o = jnp.split(gates + carry[0] @ of_hidden, 4, axis=1)
        memory = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        hidden = jax.nn.sigmoid(o) * jnp.tanh(memory)
        return (hidden, memory), hidden

    zeros = jnp.zeros((len(x), len(of_hidden)))
    _, hiddens = jax.lax.scan(cell, (zeros, zeros), x.swapaxes(0, 1) @ of_input + sum(biases))
    return hiddens.swapaxes(0, 1)


def _weights_of(model: nn.Module) -> Arrays:
    """In JAX's usual layouts, which have the outputs last."""
    weights = {}
    for prefix, module in model.named_modules():
        for name, tensor in module.named_parameters(prefix, recurse=False):
            axes = range(tensor.ndim)
            order = axes if isinstance(module, nn.Embedding) else [*axes[2:], *axes[:2][::-1]]
            weights[name] = jnp.array(tensor.detach().permute(*order).numpy())
    return weights


def make_step(work: workloads.Workload, batches: Sequence[Sequence[np.ndarray]]) -> Callable:
    """Forward, backward, clipping and AdamW. JAX takes a thread for each core that it may use."""

    def loss_of(weights: Arrays, buffers: Arrays, x: jax.Array, y: jax.Array) -> Any:
        result = (forward := _Forward(work.model, weights, buffers))(work.model, x)
        if work.loss is workloads.mse:
            return jnp.square(result - y).mean(), forward.buffers
        picked = jnp.take_along_axis(jax.nn.log_softmax(result), y[..., None], -1)
        return -picked.mean(), forward.buffers

    @partial(jax.jit, donate_argnums=0)
    def update(state: Any, x: jax.Array, y: jax.Array) -> Any:
        weights, first, second, buffers, count = state
        (loss, buffers), raw = jax.value_and_grad(loss_of, has_aux=True)(weights, buffers, x, y)
        norm = jnp.sqrt(sum(jnp.vdot(each, each) for each in raw.values()))
        gradients = {name: each * jnp.minimum(1, 1 / (norm + 1e-6)) for name, each in raw.items()}
        count += 1
        first = jax.tree.map(lambda m, g: m + (1 - BETAS[0]) * (g - m), first, gradients)
        second = jax.tree.map(lambda v, g: v + (1 - BETAS[1]) * (g * g - v), second, gradients)
        rate, root = LEARNING_RATE / (1 - BETAS[0] ** count), jnp.sqrt(1 - BETAS[1] ** count)

        def stepped(weight: jax.Array, m: jax.Array, v: jax.Array) -> jax.Array:
            decayed = weight * (1 - LEARNING_RATE * WEIGHT_DECAY)
            return decayed - rate * m / (jnp.sqrt(v) / root + EPSILON)

        return (jax.tree.map(stepped, weights, first, second), first, second, buffers, count), loss

    weights = _weights_of(work.model)
    moments = [jax.tree.map(jnp.zeros_like, weights) for _ in BETAS]
    buffers = {name: jnp.array(each.numpy()) for name, each in work.model.named_buffers()}
    state = weights, *moments, buffers, jnp.zeros(())
    arrays = [[jnp.array(np.moveaxis(x, 1, -1) if x.ndim == 4 else x) for x in b] for b in batches]

    def step(number: int) -> float:
        nonlocal state
        state, loss = update(state, *arrays[number % len(arrays)])
        return float(loss)

    return step
