"""Kernels over a chunk of any length: the squared norm, the sum and the optimizers.

The optimizers follow torch.optim. `runtime.optimizers` works out their coefficients.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from firebrick.compile.kernels.builder import Builder, Index, Value, fma, least
from firebrick.compile.kernels.expressions import FLOAT64
from firebrick.compile.kernels.loops import across_lanes
from firebrick.compile.kernels.scalars import FUNCTIONS, maximum
from firebrick.compile.kernels.vector_unit import VectorUnit
from firebrick.runtime.manifest import ALIGNMENT, BLOCK_ELEMENTS
from firebrick.runtime.optimizers import MAX_COEFFICIENTS, MOMENT_NAMES, update_function

Moments = dict[str, Value]
sqrt = FUNCTIONS["sqrt"]


@dataclass(frozen=True)
class Operand:
    """A buffer with `size` elements in all, or with that many for each block of the span."""

    dtype: np.dtype
    size: int
    per_block: bool
    written: bool


@dataclass(frozen=True)
class ChunkKernel:
    """Takes its operands and a chunk's length, with a workgroup for each block."""

    name: str
    operands: list[Operand]
    code: Builder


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


def chunk_kernels(optimizer: str, dtype: np.dtype, unit: VectorUnit) -> Iterator[ChunkKernel]:
    yield _squares(dtype)
    yield _add(dtype, unit)
    rule, fixed = RULES[optimizer]
    always, optional = MOMENT_NAMES[optimizer][:fixed], MOMENT_NAMES[optimizer][fixed:]
    for count in range(len(optional) + 1):
        for chosen in itertools.combinations(optional, count):
            name = update_function(optimizer, always + chosen, dtype.name)
            yield _update(name, rule, always + chosen, dtype, unit)


def _squares(dtype: np.dtype) -> ChunkKernel:
    """In float64, where a sum overflows only if a gradient is not finite."""
    operands = [_elements(dtype, written=False), Operand(FLOAT64, 1, per_block=True, written=True)]
    kernel, (gradient, sums), start, stop = _begin(operands)
    lanes = ALIGNMENT // dtype.itemsize
    with kernel.loop(start, stop, lanes, carry=[kernel.constant(0, FLOAT64, lanes)]) as (at, total):
        wide = gradient.load(at, lanes).cast(FLOAT64)
        total.update([fma(wide, wide, total[0])])
    sums.store(kernel.group(), across_lanes("add", total[0]))
    return ChunkKernel(f"squares_{dtype}", operands, kernel)


def _add(dtype: np.dtype, unit: VectorUnit) -> ChunkKernel:
    operands = [_elements(dtype, written=True), _elements(dtype, written=False)]
    kernel, (total, term), start, stop = _begin(operands)
    for at in kernel.each(start, stop, lanes := unit.lanes(dtype)):
        total.store(at, total.load(at, lanes) + term.load(at, lanes))
    return ChunkKernel(f"add_{dtype}", operands, kernel)


def _update(
    name: str, rule: Rule, moments: Sequence[str], dtype: np.dtype, unit: VectorUnit
) -> ChunkKernel:
    operands = [Operand(FLOAT64, MAX_COEFFICIENTS, per_block=False, written=False)]
    operands += [
        _elements(dtype, written=written) for written in (False, *[True] * (1 + len(moments)))
    ]
    kernel, (settings, gradient, weight, *memories), start, stop = _begin(operands)
    coefficients = [settings.load(i).cast(dtype) for i in range(MAX_COEFFICIENTS)]
    for at in kernel.each(start, stop, lanes := unit.lanes(dtype)):
        values = {moment: m.load(at, lanes) for moment, m in zip(moments, memories, strict=True)}
        weight.store(
            at, rule(coefficients, weight.load(at, lanes), gradient.load(at, lanes), values)
        )
        for memory, value in zip(memories, values.values(), strict=True):
            memory.store(at, value)
    return ChunkKernel(name, operands, kernel)


def _elements(dtype: np.dtype, *, written: bool) -> Operand:
    return Operand(dtype, BLOCK_ELEMENTS, per_block=True, written=written)


def _begin(operands: Sequence[Operand]) -> tuple[Builder, list, Index, Index]:
    kernel = Builder()
    # The length is only known at run time, and nothing reads a memref's size.
    memories = [kernel.binding(operand.dtype, 2**31) for operand in operands]
    length, start = kernel.operand(), kernel.group() * BLOCK_ELEMENTS
    return kernel, memories, start, least(start + BLOCK_ELEMENTS, length)
