"""The forms that an optimizer's moments are kept in. `compile.codegen.moments` updates them.

int8 follows Dettmers, Lewis, Shleifer and Zettlemoyer (2022) in its blocks with a scale each. Its
codes are a power law, which a kernel computes faster than it could look them up.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from firebrick.runtime.manifest import ALIGNMENT, BLOCK_ELEMENTS, Variant
from firebrick.runtime.optimizers import FIRST_COEFFICIENT, NEVER, SIGNED

EXACT, BF16, INT8 = ENCODINGS = ("exact", "bf16", "int8")
GROUP = 256  # int8 codes that share a scale
_INT8_GROUP = np.dtype([("codes", np.uint8, GROUP), ("scale", np.float32)])


class Density(NamedTuple):
    """How densely an array is packed: every run of `elements`, even a partial one, takes `size`."""

    elements: int
    size: int

    def bytes_for(self, elements: int) -> int:
        return -(-elements // self.elements) * self.size

    def extent(self, start: int, stop: int) -> tuple[int, int]:
        """The offset and size in bytes of the elements from `start` to `stop`."""
        return start // self.elements * self.size, self.bytes_for(stop - start)


@cache
def whole(size: int) -> Density:
    """The density of an operand that has this many bytes, however long the chunk is."""
    return Density(2**62, size)


# The flat kernels' other operands: the common coefficients, and a sum of squares for each block.
COEFFICIENTS = whole(8 * FIRST_COEFFICIENT)
SQUARES = Density(BLOCK_ELEMENTS, 8)


def marks_density(dtype: np.dtype) -> Density:
    """A sparse gradient has a mark for each line of 64 bytes. A line with none counts as zeros."""
    return Density(ALIGNMENT // dtype.itemsize, 1)


class Curve(NamedTuple):
    """How an int8 code is decoded: its value's magnitude is scale * (code / top) ** power."""

    top: int
    power: int


def curve(rounding: str) -> Curve:
    """A second moment is a square, so it needs twice the range. Having no sign, it gains a bit."""
    return Curve(127, 2) if rounding == SIGNED else Curve(255, 4)


@cache
def density(dtype: np.dtype, encoding: str = EXACT) -> Density:
    if encoding == INT8:
        return Density(GROUP, _INT8_GROUP.itemsize)
    return Density(1, 2 if encoding == BF16 else dtype.itemsize)


def usable(encoding: str, variant: Variant, dtype: np.dtype) -> dict[str, str]:
    """Each moment's encoding, where `encoding` is wanted. Only chunk kernels on float32 round."""
    can_round = "function" in variant and dtype == np.float32
    return {
        moment: encoding if can_round and rounding != NEVER else EXACT
        for moment, rounding in variant["moments"].items()
    }


def coarsest(encodings: Iterable[str]) -> str:
    return max(encodings, key=ENCODINGS.index, default=EXACT)


def decode(data: np.ndarray, encoding: str, rounding: str) -> np.ndarray:
    """Convert encoded bytes to float32. For int8, the result is whole groups of values."""
    if encoding != INT8:
        return data.view(ml_dtypes.bfloat16 if encoding == BF16 else np.float32).astype(np.float32)
    groups, (top, power) = data.view(_INT8_GROUP), curve(rounding)
    shares = groups["codes"].view(np.int8 if rounding == SIGNED else np.uint8) / np.float32(top)
    return (np.copysign(shares**power, shares) * groups["scale"][:, None]).reshape(-1)


def encode(values: np.ndarray, encoding: str, rounding: str) -> np.ndarray:
    """Convert float32 to encoded bytes, rounding to nearest."""
    if encoding != INT8:
        return values.astype(ml_dtypes.bfloat16 if encoding == BF16 else np.float32).view(np.uint8)
    values = np.nan_to_num(np.pad(values, (0, -values.size % GROUP))).reshape(-1, GROUP)
    groups, (top, power) = np.zeros(len(values), _INT8_GROUP), curve(rounding)
    groups["scale"] = scales = np.abs(values).max(axis=1)
    codes = np.rint((np.abs(values) / np.where(scales, scales, 1)[:, None]) ** (1 / power) * top)
    # A second moment that became zero would make the next step divide by epsilon.
    codes = np.copysign(codes, values) if rounding == SIGNED else np.maximum(codes, values > 0)
    groups["codes"] = codes.astype(np.int16).astype(np.uint8)
    return groups.view(np.uint8)
