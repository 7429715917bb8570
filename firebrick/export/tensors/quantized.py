"""A quantized weight as the model sees it: in a trace, in eager, and read a range at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from firebrick.export.dtypes import numpy_dtype
from firebrick.export.ops.quantized import dequantize
from firebrick.export.tensors import int8
from firebrick.export.tensors.deferred import PIECE, DeferredTensor, Values, read
from firebrick.export.tensors.lazy import History, LazyTensor
from firebrick.runtime.format.quantized import (
    CHANNEL_SUFFIXES,
    GROUP,
    GROUP_SUFFIXES,
    PANEL,
    RUN,
    dequantized,
    is_grouped,
    is_rounding_of,
)


@dataclass(frozen=True)
class Form:
    """How a weight is stored."""

    dtype: torch.dtype  # which the model sees
    axis: int  # of the outputs
    bits: tuple[int, ...] = ()  # the choices for a weight in groups, the fewest first
    is_table: bool = False  # its rows are looked up

    @property
    def in_groups(self) -> bool:
        return bool(self.bits)

    @property
    def suffixes(self) -> tuple[str, ...]:
        return GROUP_SUFFIXES if self.in_groups else CHANNEL_SUFFIXES

    def decoded(self, parts: Sequence[Tensor]) -> Tensor:
        # The scales are float64 in verification's float64 run.
        dtype = torch.float64 if parts[-1].dtype == torch.float64 else self.dtype
        if any(isinstance(each, LazyTensor) for each in parts):
            values = [x.history if isinstance(x, LazyTensor) else x.numpy() for x in parts]
            return LazyTensor(History.of(Dequantized(values, numpy_dtype(dtype), self.axis)))
        if not self.in_groups:
            return int8.dequantized(*parts).to(dtype)
        weight = dequantize(*parts).to(dtype)
        return weight.t().contiguous() if self.axis else weight


class Dequantized(DeferredTensor):
    """The weight that `parts` stand for. `axis` has its outputs."""

    def __init__(self, parts: Sequence[Values], dtype: np.dtype, axis: int) -> None:
        self._scales = [np.asarray(each) for each in parts[-2:]]
        self.parts = [*parts[:-2], *self._scales]
        self._is_turned = is_grouped(parts) and axis == 1
        matrix = parts[-2].size, parts[-1].size
        shape = (matrix[::-1] if axis else matrix) if is_grouped(parts) else parts[0].shape
        super().__init__(shape, dtype)

    def read(self, start: int, stop: int) -> np.ndarray:
        result, width = np.empty(stop - start, self.dtype), self.size // self.shape[0]
        for first, last in self._blocks(start // width, math.ceil(stop / width)):
            low, high = max(start, first * width), min(stop, last * width)
            rows = dequantized(self._parts_of(first, last))
            flat = (rows.T if self._is_turned else rows).ravel()
            result[low - start : high - start] = flat[low - first * width : high - first * width]
        return result

    def is_rounding_of(self, weight: Values) -> bool:
        """Whether quantizing `weight` could have given these parts."""
        if weight.shape != self.shape:
            return False
        if self._is_turned:  # the test is of whole outputs
            return is_rounding_of(self._parts_of(0, self.shape[0]), np.asarray(weight).T)
        return all(
            is_rounding_of(self._parts_of(*block), rows_of(weight, *block))
            for block in self._blocks(0, self.shape[0])
        )

    def _blocks(self, first: int, last: int) -> Iterator[tuple[int, int]]:
        """Covers these rows with blocks that start at a panel and at a group, and fit the cache."""
        step = GROUP * max(1, PIECE * self.shape[0] // (GROUP * self.size))
        for at in range(first - first % GROUP, last, step):
            yield at, min(at + step, last)

    def _parts_of(self, first: int, last: int) -> list[np.ndarray]:
        """The parts of a block of rows."""
        integers, (scale, input_scale) = self.parts[:-2], self._scales
        if not is_grouped(self.parts):
            shared = (each[first:last] if len(each) > 1 else each for each in (scale, input_scale))
            return [rows_of(integers[0], first, last), *shared]
        if self._is_turned:
            groups = slice(first // GROUP, math.ceil(last / GROUP))
            return [*(np.asarray(x)[:, groups] for x in integers), scale, input_scale[first:last]]
        panels = first // PANEL, math.ceil(last / PANEL)
        return [*(rows_of(x, *panels) for x in integers), scale[first:last], input_scale]


def rows_of(values: Values, first: int, last: int) -> np.ndarray:
    if not isinstance(values, DeferredTensor):
        return values[first:last]
    width = values.size // values.shape[0]
    return read(values, first * width, last * width).reshape(-1, *values.shape[1:])


def fit_together(parts: Sequence[Values]) -> bool:
    """Whether tensors from a file have the types and shapes of one weight's parts."""
    integers, *_, scale, input_scale = parts
    if not is_grouped(parts):
        return integers.dtype == np.int8
    is_narrow = integers.dtype == np.uint8
    tiles = math.ceil(scale.size / PANEL), math.ceil(input_scale.size / GROUP)
    return (
        (is_narrow or integers.dtype == np.int8)
        and integers.shape == (*tiles, GROUP // RUN >> is_narrow, PANEL, RUN)
        and (parts[1].dtype, parts[1].shape) == (np.uint8, (*tiles, 1 + is_narrow, PANEL))
        and len(scale.shape) == len(input_scale.shape) == 1
    )
