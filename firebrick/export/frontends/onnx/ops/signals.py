"""Fourier transforms. ONNX keeps real and imaginary parts along a last axis."""

import torch
from torch import Tensor

from firebrick.export.frontends.onnx.table import Int, op


def _numbers(x: Tensor) -> Tensor:
    """The input as real or complex numbers, in float64.

    ONNX's tests need the bins that cancel to be far below float32's rounding.
    """
    x = x.double()
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


@op("DFT")
def dft(
    x: Tensor, length: Int | None = None, axis: Int | None = None, *, inverse: int, onesided: int
) -> Tensor:
    axis = range(x.ndim)[-2 if axis is None else axis]
    if inverse and onesided:
        return torch.fft.irfft(_numbers(x), length, axis).unsqueeze(-1).to(x.dtype)
    result = (torch.fft.ifft if inverse else torch.fft.fft)(_numbers(x), length, axis)
    if onesided:
        result = result.narrow(axis, 0, result.shape[axis] // 2 + 1)
    return torch.view_as_real(result.resolve_conj()).to(x.dtype)


@op("STFT")
def stft(
    x: Tensor, step: Int, window: Tensor | None = None, length: Int | None = None, *, onesided: int
) -> Tensor:
    length = length or (x.shape[1] if window is None else len(window))
    frames = x.unfold(1, length, step)
    frames = frames if window is None else frames * window
    return dft(frames.transpose(2, 3), inverse=0, onesided=onesided)
