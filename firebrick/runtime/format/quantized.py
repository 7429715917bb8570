"""The tensors that stand for a quantized weight, its *parts*, and the weight that they give.

Three parts are int8 with a scale for each channel. Four are in groups, and interleaved. Stored
bricks depend on the numbers here.
"""

from collections.abc import Container, Sequence

import numpy as np

GROUP = 32  # inputs that share a step, and a zero point
PANEL = 16  # outputs that lie side by side, which fill the widest vector
RUN = 4  # inputs of one output that lie together, as a dot instruction takes them
ZERO_UNIT = 16  # a zero point is stored in sixteenths
LARGEST = 127
LEAST_PEAK = 1e-30  # for a group of activations that are all zero

CHANNEL_SUFFIXES = ("", "_scale", "_input_scale")
GROUP_SUFFIXES = ("", "_groups", "_scale", "_input_scale")
"""Each part has the weight's name, and one of these after it."""

# Plain rounding is off by 0.29 steps in the root mean square. Clipping and error feedback add some.
_MOST_STEPS_OFF = 1.0


def part_names(name: str, keys: Container[str]) -> list[str]:
    """The names of a weight's parts among `keys`, or nothing if they are not all there."""
    options = ([name + each for each in kind] for kind in (GROUP_SUFFIXES, CHANNEL_SUFFIXES))
    return next((names for names in options if all(each in keys for each in names)), [])


def is_grouped(parts: Sequence[object]) -> bool:
    return len(parts) == len(GROUP_SUFFIXES)


def dequantized(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The weight, in the dtype of its scales. One in groups comes as [outputs, inputs]."""
    if not is_grouped(parts):
        return parts[0] * parts[1] * parts[2]
    integers, groups, scale, input_scale = parts
    # Each run of four bytes moves as one word.
    words = np.ascontiguousarray(integers).view(np.uint32)[..., 0].transpose(0, 3, 1, 2)
    if is_narrow := integers.dtype == np.uint8:
        words = np.concatenate([words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F], -1)
    values = np.ascontiguousarray(words).view(np.int8).astype(scale.dtype)
    settings = groups.transpose(0, 3, 1, 2).astype(scale.dtype)
    if is_narrow:
        values -= settings[..., 1:] / ZERO_UNIT
    values *= settings[..., :1]
    rows = values.reshape(len(integers) * PANEL, -1)[: len(scale), : len(input_scale)]
    rows *= scale[:, None]
    rows *= input_scale
    return rows


def is_rounding_of(parts: Sequence[np.ndarray], weight: np.ndarray) -> bool:
    """Whether quantizing `weight`, which is laid out as `dequantized` gives it, could give `parts`.

    The search for the groups' steps depends on calibration, so each row need only be near.
    """
    weight = weight.astype(np.float32, copy=False)
    if not is_grouped(parts):
        integers, scale, input_scale = parts
        return np.array_equal(np.rint(weight / input_scale / scale), integers)
    _, groups, scale, input_scale = parts
    if weight.shape != (len(scale), len(input_scale)):
        return False
    steps = groups[:, :, 0].transpose(0, 2, 1).reshape(len(groups) * PANEL, -1)[: len(scale)]
    with np.errstate(all="ignore"):
        errors = (dequantized(parts) - weight) / input_scale / scale[:, None]
        allowed = _MOST_STEPS_OFF**2 * np.square(steps, dtype=np.float32).mean(1)
        return bool((np.square(errors).mean(1) <= allowed).all())
