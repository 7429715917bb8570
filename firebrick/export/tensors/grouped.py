"""Rounds a matrix to 4 or 8 bits, in groups of inputs that share a step and a zero point."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.dtypes import from_numpy
from firebrick.export.ops.quantized import interleaved
from firebrick.export.tensors.deferred import PIECE, Values
from firebrick.export.tensors.quantized import rows_of
from firebrick.runtime.format.quantized import GROUP, LARGEST, PANEL, ZERO_UNIT, dequantized

_TOP, _MOST_STEP = 15, 255
_LEAST = 1e-18  # for a scale of zeros. Its square is still a normal float32.
# The search starts from these numbers of steps across a group's range. More than 15 clips its ends.
_SPANS = (14.5, 15.0, 15.5, 16.0, 16.75)
# The fit stays within these, or one dominant input could have the rest of its group clipped.
_LEAST_SPAN, _MOST_SPAN = 12, 19
# The columns' sizes are taken from about this many rows.
_SAMPLED_ROWS = 512
# An input or a column that seems idle still counts this much of a typical one.
_DAMPING = 0.1


class Rounding:
    def __init__(self, matrix: Values, power: Tensor | None) -> None:
        """`matrix` is [outputs, inputs], and `power` each input's mean square, if that is known."""
        self._matrix, (outputs, inputs) = matrix, matrix.shape
        power = torch.ones(inputs) if power is None else _damped(power)
        starts = range(0, outputs, PANEL * math.ceil(outputs / _SAMPLED_ROWS))
        self._sample = torch.cat([self._rows(first, PANEL) for first in starts])
        self._input_scale = _input_scale(self._sample, power)
        self._importance = _in_groups(power * self._input_scale.square())

    def parts(self, bits: int) -> list[np.ndarray]:
        outputs, inputs = self._matrix.shape
        step = PANEL * max(1, PIECE // (PANEL * inputs))
        blocks = (self._block(self._rows(at, step), bits) for at in range(0, outputs, step))
        joined = (np.concatenate(each) for each in zip(*blocks, strict=True))
        return [*joined, self._input_scale.numpy()]

    def noise(self, power: Tensor) -> float:
        """The variance that 4 bits add to an output, given inputs of that `power`."""
        rounded = dequantized([*self._block(self._sample, 4), self._input_scale.numpy()])
        return float((self._sample - from_numpy(rounded)).square().mean(0) @ power)

    def _rows(self, first: int, count: int) -> Tensor:
        rows = rows_of(self._matrix, first, min(first + count, self._matrix.shape[0]))
        return from_numpy(np.ascontiguousarray(rows)).float()

    def _block(self, rows: Tensor, bits: int) -> list[np.ndarray]:
        x = _in_groups(rows / self._input_scale)
        integers, scale, *groups = _in_4_bits(x, self._importance) if bits == 4 else _in_8_bits(x)
        return [each.numpy() for each in (*interleaved(integers.flatten(1), *groups), scale)]


def _in_groups(x: Tensor) -> Tensor:
    padding = -x.shape[-1] % GROUP
    return (F.pad(x, (0, padding)) if padding else x).unflatten(-1, (-1, GROUP))


def _damped(power: Tensor) -> Tensor:
    """The median sets the floor, since a few inputs of a transformer dwarf all the others."""
    if not (active := power[power > 0]).numel():
        return torch.ones_like(power)
    return power / active.median() + _DAMPING


def _input_scale(rows: Tensor, power: Tensor) -> Tensor:
    """Makes the columns of the weight and of the activations equally uneven.

    A group's error is about the product of their sums of squares, which that makes least.
    """
    columns = (rows / rows.abs().amax(1, keepdim=True).clamp_min(_LEAST)).square().mean(0)
    columns += _DAMPING * columns.median() + 1e-6 * columns.max() + _LEAST
    scale = (columns / power) ** 0.25
    # Activations have a step for each group, so a group's level is free. Equal levels suit the
    # weight's steps, which have only 8 bits.
    sizes, counts = (_in_groups(x).sum(1) for x in (columns / scale.square(), scale > 0))
    scale *= (sizes / counts).sqrt().repeat_interleave(GROUP)[: len(scale)]
    return scale / scale.max()


def _stored_steps(steps: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's scale, and each step as a multiple of that."""
    scale = steps.amax(1, keepdim=True).clamp_min(_LEAST) / _MOST_STEP
    return scale, steps / scale


def _in_8_bits(x: Tensor) -> tuple[Tensor, ...]:
    scale, steps = _stored_steps(x.abs().amax(2) / LARGEST)
    steps = steps.ceil_().clamp_(1, _MOST_STEP)
    integers = (x / (steps * scale).unsqueeze(2)).round_().clamp_(-LARGEST, LARGEST)
    return integers, scale.squeeze(1), steps


def _in_4_bits(x: Tensor, importance: Tensor) -> tuple[Tensor, ...]:
    """Tries several grids on each group, fits each to its own integers, and keeps the best."""
    # With the rows last, every op and every sum over a group runs on whole vectors.
    x, shares = x.permute(1, 2, 0).contiguous(), importance.unsqueeze(1)
    shares = shares / shares.sum(2, keepdim=True)
    low, high = x.amin(1, keepdim=True).clamp_max(0), x.amax(1, keepdim=True).clamp_min(0)
    width, middle = (high - low).clamp_min(_LEAST), (high + low) / 2
    unit = (x - middle).div_(width)
    mean = shares @ unit
    centred, levels, product = unit - mean, torch.empty_like(x), torch.empty_like(x)
    best = None
    for span in _SPANS:
        torch.mul(unit, span, out=levels).add_(_TOP / 2).round_().clamp_(0, _TOP)
        level = shares @ levels
        covariance = shares @ torch.mul(levels, centred, out=product)
        variance = (shares @ levels.square_() - level.square()).clamp_min(1e-3)
        step = covariance / variance
        found = torch.cat([step * covariance, step, level], 1)
        best = found if best is None else torch.where(found[:, :1] > best[:, :1], found, best)
    assert best is not None
    step, level = best[:, 1:2].clamp(1 / _MOST_SPAN, 1 / _LEAST_SPAN) * width, best[:, 2:]
    scale, steps = _stored_steps(step.squeeze(1).T)
    steps = steps.round_().clamp_(1, _MOST_STEP)
    step = (steps * scale).T.unsqueeze(1)
    zeros = ((level - (mean * width + middle) / step) * ZERO_UNIT).round_().clamp_(0, _MOST_STEP)
    torch.div(x, step, out=levels).add_(zeros / ZERO_UNIT).round_().clamp_(0, _TOP)
    return levels.to(torch.int8).permute(2, 0, 1), scale.squeeze(1), steps, zeros.squeeze(1).T
