"""Ops of Firebrick's own, for what the compiler does directly and ATen has no single name for.

Each also runs in eager torch, which is the reference for its lowering.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("firebrick", "FRAGMENT")


def primitive(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Define torch.ops.firebrick.NAME by a function that also works on meta tensors."""

    def define(function: Callable[..., Any]) -> Any:
        name = function.__name__
        _library.define(name + schema)
        _library.impl(name, function, "CompositeExplicitAutograd")
        return getattr(torch.ops.firebrick, name).default

    return define


@primitive("(Tensor flat, SymInt[] size, SymInt[] strides, SymInt start) -> Tensor")
def window(flat: Tensor, size: Sequence[int], strides: Sequence[int], start: int) -> Tensor:
    """as_strided over the elements of a 1-D tensor, whatever memory they are in."""
    viewed = flat.clone(memory_format=torch.contiguous_format).as_strided(size, strides, start)
    return viewed.clone(memory_format=torch.contiguous_format)


@primitive("(Tensor old, int dim, Tensor index, Tensor new, str? function) -> Tensor")
def scatter(old: Tensor, dim: int, index: Tensor, new: Tensor, function: str | None) -> Tensor:
    """`index` and `new` have one shape. `function` is add, mul, maximum, minimum or None."""
    if function is None:
        return old.scatter(dim, index.long(), new)
    names = {"add": "sum", "mul": "prod", "maximum": "amax", "minimum": "amin"}
    return old.scatter_reduce(dim, index.long(), new, names[function])


@primitive("(Tensor x, int dim) -> Tensor")
def running_maximum(x: Tensor, dim: int) -> Tensor:
    return x.cummax(dim).values


@primitive("(Tensor x) -> Tensor")
def gelu(x: Tensor) -> Tensor:
    return torch.nn.functional.gelu(x)


@primitive("(Tensor x) -> Tensor")
def gelu_slope(x: Tensor) -> Tensor:
    cdf = 0.5 * torch.erfc(x * -math.sqrt(0.5))
    return cdf + x * torch.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


_GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
UNIFORM_BITS = 24
_CACHED = 1 << 15  # eager draws this many numbers at a time, so that its temporaries stay in cache


def mix(z: Tensor) -> Tensor:
    """SplitMix64's output function (Steele, Lea and Flood, 2014), in wrapping int64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)):
        z = (z ^ top_bits(z, 64 - shift)) * factor
    return z ^ top_bits(z, 33)


def top_bits(z: Tensor, count: int) -> Tensor:
    return (z >> (64 - count)) & (2**count - 1)


def random_bits(key: Tensor, site: int, elements: Tensor) -> Tensor:
    """64 bits for each element's number, a function also of `key` (seed, call counter) and site."""
    return bits_of(_stream_of(key, site), elements)


def _stream_of(key: Tensor, site: int) -> Tensor:
    stream = mix(key[0] + _GOLDEN_GAMMA)
    for part in (key[1], site):
        stream = mix(stream + part + _GOLDEN_GAMMA)
    return stream


def bits_of(stream: Tensor, elements: Tensor) -> Tensor:
    return mix(stream + elements * _GOLDEN_GAMMA)


def numbered(shape: Sequence[int], key: Tensor) -> Tensor:
    return torch.arange(math.prod(shape), device=key.device).reshape(shape)


def as_uniform(bits: Tensor) -> Tensor:
    return top_bits(bits, UNIFORM_BITS).int().float() / 2**UNIFORM_BITS


def uniform_from_key(key: Tensor, site: int, shape: Sequence[int]) -> Tensor:
    return as_uniform(random_bits(key, site, numbered(shape, key)))


@primitive("(Tensor key, int site, SymInt[] shape) -> Tensor")
def uniform(key: Tensor, site: int, shape: Sequence[int]) -> Tensor:
    """In [0, 1). It is one op so that a branch on it can know that range."""
    result, stream = key.new_empty(shape, dtype=torch.float32), _stream_of(key, site)
    for start in range(0, result.numel(), _CACHED):
        part = result.view(-1)[start : start + _CACHED]
        part.copy_(as_uniform(bits_of(stream, start + numbered(part.shape, key))))
    return result


@torch.library.register_fake(uniform)
def _uniform_type(key: Tensor, site: int, shape: Sequence[int]) -> Tensor:
    return key.new_empty(shape, dtype=torch.float32)
