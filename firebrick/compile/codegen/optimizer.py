"""Kernels over a chunk of any length: the squared norm, the sum, the optimizers and the average.

The optimizers follow torch.optim. `runtime.optimizers` works out their coefficients.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.elementwise import across_lanes
from firebrick.compile.codegen.cpu.reduction import PREFETCH_BYTES
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.moments import CODECS, Noise
from firebrick.compile.codegen.scalars import FUNCTIONS, maximum
from firebrick.compile.codegen.values import Index, Value, fma, least
from firebrick.compile.ir.expressions import FLOAT64
from firebrick.runtime.format import encodings
from firebrick.runtime.format.encodings import COEFFICIENTS, SQUARES, Density, density
from firebrick.runtime.manifest import ALIGNMENT, BLOCK_ELEMENTS
from firebrick.runtime.optimizers import (
    AVERAGE,
    AVERAGE_COEFFICIENT,
    MAX_COEFFICIENTS,
    MOMENT_NAMES,
    update_function,
)

Moments = dict[str, Value]
sqrt = FUNCTIONS["sqrt"]


@dataclass(frozen=True)
class ChunkKernel:
    """Takes its operands, a length and a position, with a workgroup for each block."""

    name: str
    operands: list[tuple[Density, str]]  # each is "ro" or "rw"
    code: Builder
    block: int = BLOCK_ELEMENTS

    @property
    def summary(self) -> str:
        summaries = {"squares": "gradient norm", "add": "sum", AVERAGE: "moving average"}
        return summaries.get(self.name.split("_")[0], "update")


def _adam(c: Sequence[Value], weight: Value, gradient: Value, moments: Moments) -> Value:
    scale, l2, decay, rest1, beta2, rest2, correction2, eps, step_size, *_ = c
    gradient = fma(weight, l2, gradient * scale)
    moments["exp_avg"] = fma(gradient - moments["exp_avg"], rest1, moments["exp_avg"])
    square = moments["exp_avg_sq"] = fma(gradient * rest2, gradient, moments["exp_avg_sq"] * beta2)
    if "max_exp_avg_sq" in moments:
        square = moments["max_exp_avg_sq"] = maximum(moments["max_exp_avg_sq"], square)
    return weight * decay - moments["exp_avg"] * step_size / fma(sqrt(square), correction2, eps)


def _sgd(c: Sequence[Value], weight: Value, gradient: Value, moments: Moments) -> Value:
    scale, l2, lr, momentum, undamped, gradient_share, buffer_share, *_ = c
    gradient = fma(weight, l2, gradient * scale)
    if "momentum_buffer" in moments:
        buffer = fma(gradient, undamped, moments["momentum_buffer"] * momentum)
        moments["momentum_buffer"] = buffer
        gradient = fma(buffer, buffer_share, gradient * gradient_share)
    return fma(gradient, -lr, weight)


def _rmsprop(c: Sequence[Value], weight: Value, gradient: Value, moments: Moments) -> Value:
    scale, l2, lr, alpha, rest, eps, momentum, *_ = c
    gradient = fma(weight, l2, gradient * scale)
    square = moments["square_avg"] = fma(gradient * rest, gradient, moments["square_avg"] * alpha)
    if "grad_avg" in moments:
        mean = moments["grad_avg"] = fma(gradient - moments["grad_avg"], rest, moments["grad_avg"])
        square = fma(-mean, mean, square)
    direction = gradient / (sqrt(square) + eps)
    if "momentum_buffer" in moments:
        direction = fma(moments["momentum_buffer"], momentum, direction)
        moments["momentum_buffer"] = direction
    return fma(direction, -lr, weight)


Rule = Callable[[Sequence[Value], Value, Value, Moments], Value]
# Each rule, and how many of its moments it always has. Hyperparameters turn on the others.
RULES: dict[str, tuple[Rule, int]] = {
    "adam": (_adam, 2),
    "sgd": (_sgd, 0),
    "rmsprop": (_rmsprop, 1),
}


class Blocks:
    """How a CPU deals out a chunk. A `run` is a number of elements that have to stay together."""

    builder = Builder

    def __init__(self, unit: VectorUnit) -> None:
        self._unit = unit

    def lanes(self, dtype: np.dtype) -> int:
        return self._unit.lanes(dtype)

    def size(self, run: int | None) -> int:
        """Of a workgroup's block."""
        return BLOCK_ELEMENTS

    def runs(
        self, kernel: Builder, length: Value, run: int | None
    ) -> Iterator[tuple[Index, Index]]:
        """The (start, stop) of each that falls to this workgroup."""
        stop = least((start := kernel.group() * BLOCK_ELEMENTS) + BLOCK_ELEMENTS, length)
        for first in kernel.each(start, stop, run) if run else [start]:
            yield first, least(first + run, stop) if run else stop

    def sum_squares(self, kernel: Builder, gradient: MemRef, sums: MemRef, length: Value) -> None:
        ((start, stop),), itemsize = self.runs(kernel, length, None), gradient.dtype.itemsize
        empty = kernel.constant(0, FLOAT64, lanes := ALIGNMENT // itemsize)
        with kernel.loop(start, stop, lanes, carry=[empty]) as (at, total):
            gradient.prefetch(at + PREFETCH_BYTES // itemsize)
            wide = gradient.load(at, lanes).cast(FLOAT64)
            total.update([fma(wide, wide, total[0])])
        sums.store(kernel.group(), across_lanes("add", total[0]))


def chunk_kernels(optimizer: str, dtype: np.dtype, blocks: Blocks) -> Iterator[ChunkKernel]:
    yield _squares(dtype, blocks)
    yield _add(dtype, blocks)
    rule, fixed = RULES[optimizer]
    always, optional = MOMENT_NAMES[optimizer][:fixed], MOMENT_NAMES[optimizer][fixed:]
    for count in range(len(optional) + 1):
        for moments in (always + chosen for chosen in itertools.combinations(optional, count)):
            usable = (encodings.usable(each, moments, dtype) for each in encodings.ENCODINGS)
            for encoding in dict.fromkeys(usable):
                name = update_function(optimizer, moments, dtype, encoding)
                yield _update(name, rule, moments, dtype, encoding, blocks)


def _squares(dtype: np.dtype, blocks: Blocks) -> ChunkKernel:
    """In float64, where a sum overflows only if a gradient is not finite."""
    kernel, (gradient, sums), length, _ = _begin(blocks, dtype, FLOAT64)
    blocks.sum_squares(kernel, gradient, sums, length)
    return ChunkKernel(f"squares_{dtype}", [(density(dtype), "ro"), (SQUARES, "rw")], kernel)


def _add(dtype: np.dtype, blocks: Blocks) -> ChunkKernel:
    return _blend("add", 0, lambda total, term, factor: fma(term, factor, total), dtype, blocks)


def average_kernel(dtype: np.dtype, blocks: Blocks) -> ChunkKernel:
    def towards(average: Value, weight: Value, share: Value) -> Value:
        return fma(weight - average, share, average)

    return _blend(AVERAGE, AVERAGE_COEFFICIENT, towards, dtype, blocks)


def _blend(
    name: str, coefficient: int, rule: Callable[..., Value], dtype: np.dtype, blocks: Blocks
) -> ChunkKernel:
    """total = rule(total, term, the coefficient at that position)"""
    kernel, (settings, term, total), length, _ = _begin(blocks, FLOAT64, dtype, dtype)
    factor = settings.load(coefficient).cast(dtype)
    for start, stop in blocks.runs(kernel, length, None):
        for at in kernel.each(start, stop, lanes := blocks.lanes(dtype)):
            total.store(at, rule(total.load(at, lanes), term.load(at, lanes), factor))
    operands = [(COEFFICIENTS, "ro"), (density(dtype), "ro"), (density(dtype), "rw")]
    return ChunkKernel(f"{name}_{dtype}", operands, kernel, blocks.size(None))


def _update(
    name: str, rule: Rule, moments: Sequence[str], dtype: np.dtype, encoding: str, blocks: Blocks
) -> ChunkKernel:
    codec, lanes = CODECS[encoding], blocks.lanes(dtype)
    kernel, (settings, gradient, weight, *memories), length, position = _begin(
        blocks, FLOAT64, dtype, dtype, *[codec.stored or dtype] * len(moments)
    )
    *coefficients, salt = (settings.load(i) for i in range(MAX_COEFFICIENTS))
    coefficients = [each.cast(dtype) for each in coefficients]
    held = {
        moment: codec(memory, moment, lanes, Noise(salt, position, number))
        for number, (moment, memory) in enumerate(zip(moments, memories, strict=True))
    }
    for first, last in blocks.runs(kernel, length, codec.group):
        for each in held.values():
            each.begin(first)
        for at in kernel.each(first, last, lanes):
            values = {moment: each.load(at) for moment, each in held.items()}
            new = rule(coefficients, weight.load(at, lanes), gradient.load(at, lanes), values)
            weight.store(at, new)
            for moment, each in held.items():
                each.store(at, values[moment])
        for each in held.values():
            each.end(last)
    operands = [(COEFFICIENTS, "ro"), (density(dtype), "ro"), (density(dtype), "rw")]
    operands += [(density(dtype, encoding), "rw")] * len(moments)
    return ChunkKernel(name, operands, kernel, blocks.size(codec.group))


def _begin(blocks: Blocks, *dtypes: np.dtype) -> tuple[Builder, list[MemRef], Value, Value]:
    """With the length and the position."""
    kernel = blocks.builder()
    # The length is only known at run time, and nothing reads a memref's size.
    memories = [kernel.binding(dtype, 2**31) for dtype in dtypes]
    return kernel, memories, kernel.operand(), kernel.operand()
