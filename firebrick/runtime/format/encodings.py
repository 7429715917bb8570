"""The forms that an optimizer's moments are kept in. `compile.codegen.moments` updates them.

int8 follows Dettmers, Lewis, Shleifer and Zettlemoyer (2022) in its blocks with a scale each. Its
codes are a power law, which a kernel computes faster than it could look them up.
"""

from collections.abc import Collection
from typing import NamedTuple

import ml_dtypes
import numpy as np

from firebrick.runtime.manifest import BLOCK_ELEMENTS
from firebrick.runtime.optimizers import MAX_COEFFICIENTS

EXACT, BF16, INT8 = ENCODINGS = ("exact", "bf16", "int8")
GROUP = 256  # int8 codes that share a scale
_INT8_GROUP = np.dtype([("codes", np.uint8, GROUP), ("scale", np.float32)])
_SIGNED = {"exp_avg", "momentum_buffer"}


class Density(NamedTuple):
    """How densely an array is packed: every run of `elements`, even a partial one, takes `size`."""

    elements: int
    size: int

    def bytes_for(self, elements: int) -> int:
        return -(-elements // self.elements) * self.size


# The flat kernels' other operands: one set of coefficients, and a sum of squares for each block.
COEFFICIENTS = Density(2**62, 8 * MAX_COEFFICIENTS)
SQUARES = Density(BLOCK_ELEMENTS, 8)


class Curve(NamedTuple):
    """How an int8 code is decoded: its value's magnitude is scale * (code / top) ** power."""

    top: int
    power: int


def curve(moment: str) -> Curve:
    """A second moment is a square, so it needs twice the range. Having no sign, it gains a bit."""
    return Curve(127, 2) if moment in _SIGNED else Curve(255, 4)


def density(dtype: np.dtype, encoding: str = EXACT) -> Density:
    if encoding == INT8:
        return Density(GROUP, _INT8_GROUP.itemsize)
    return Density(1, 2 if encoding == BF16 else dtype.itemsize)


def usable(encoding: str, moments: Collection[str], dtype: np.dtype) -> str:
    """`encoding` if a bucket's moments can be kept in it, and otherwise EXACT.

    Only float32 is encoded. Centred RMSprop never is: it subtracts one moment from another, and
    rounding could make the difference negative.
    """
    return encoding if moments and dtype == np.float32 and "grad_avg" not in moments else EXACT


def decode(data: np.ndarray, encoding: str, moment: str) -> np.ndarray:
    """Convert encoded bytes to float32. For int8, the result is whole groups of values."""
    if encoding != INT8:
        return data.view(ml_dtypes.bfloat16 if encoding == BF16 else np.float32).astype(np.float32)
    groups, (top, power) = data.view(_INT8_GROUP), curve(moment)
    shares = groups["codes"].view(np.int8 if moment in _SIGNED else np.uint8) / np.float32(top)
    return (np.copysign(shares**power, shares) * groups["scale"][:, None]).reshape(-1)


def encode(values: np.ndarray, encoding: str, moment: str) -> np.ndarray:
    """Convert float32 to encoded bytes, rounding to nearest."""
    if encoding != INT8:
        return values.astype(ml_dtypes.bfloat16 if encoding == BF16 else np.float32).view(np.uint8)
    values = np.nan_to_num(np.pad(values, (0, -values.size % GROUP))).reshape(-1, GROUP)
    groups, (top, power) = np.zeros(len(values), _INT8_GROUP), curve(moment)
    groups["scale"] = scales = np.abs(values).max(axis=1)
    codes = np.rint((np.abs(values) / np.where(scales, scales, 1)[:, None]) ** (1 / power) * top)
    # A second moment that became zero would make the next step divide by epsilon.
    codes = np.copysign(codes, values) if moment in _SIGNED else np.maximum(codes, values > 0)
    groups["codes"] = codes.astype(np.int16).astype(np.uint8)
    return groups.view(np.uint8)
