"""Eager torch at other precisions: float64, TF32, and a float32 that rounds worse on purpose."""

from typing import Any

import torch
from torch import Tensor

from firebrick.export.ops.autocast import FLOATS_16_BIT, is_half
from firebrick.export.torch_compat import (
    TorchDispatchMode,
    aten,
    running_autograd_node,
    schema_of,
    tree_map_only,
)
from firebrick.runtime.goldens import MASKING_SIZE
from firebrick.tools.verification.tolerance import EPSILONS

# Jitter's size. It is well above what another order of summation does, so that it flips any branch
# that such an order could flip.
JITTER_ROUNDINGS = 32
_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128} | dict.fromkeys(
    FLOATS_16_BIT, torch.float64
)
_THRESHOLDS = {aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge, aten.hardtanh_backward}
_THRESHOLDS |= {aten.threshold, aten.threshold_, aten.threshold_backward}
_MATMULS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution}
# The positions of the arguments that each op multiplies.
_FACTORS = {
    **dict.fromkeys((aten.mm, aten.bmm, aten.convolution), (0, 1)),
    **dict.fromkeys((aten.addmm, aten.baddbmm), (1, 2)),
    aten.convolution_backward: (0, 1, 2),
    aten._scaled_dot_product_flash_attention_for_cpu: (0, 1, 2),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (0, 1, 2, 3),
}


def widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_WIDER.get(value.dtype, value.dtype))
    if isinstance(value, tuple | list):
        return type(value)(map(widened, value))
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _as_tied(threshold: float, tensors: list[Tensor]) -> float:
    """A float32 0.3 equals the threshold 0.3, and must still do so once it is widened."""
    single = torch.tensor(threshold, dtype=torch.float32).item()
    is_tied = single != threshold and any((tensor == single).any() for tensor in tensors)
    return single if is_tied else threshold


def _is_gradient_cast(op: Any, kwargs: dict[str, Any]) -> bool:
    """Autograd insists on a float32 gradient for a tensor outside the model, such as a teacher."""
    is_cast = op is aten._to_copy.default and kwargs.get("dtype") is torch.float32
    return is_cast and running_autograd_node() is not None


class Float32Matmuls(TorchDispatchMode):
    """Runs 16-bit matmuls in float32 and rounds the result, as torch's 16-bit kernels do.

    On a CPU without 16-bit instructions, those kernels are a hundred times slower.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_matmul = op.overloadpacket in (*_MATMULS, aten.convolution_backward)
        dtypes = {each.dtype for each in args if isinstance(each, Tensor)}
        if not is_matmul or len(dtypes) != 1 or not is_half(args[0]):
            return op(*args, **(kwargs or {}))
        result = op(*tree_map_only(Tensor, Tensor.float, args), **(kwargs or {}))
        return tree_map_only(Tensor, lambda tensor: tensor.to(args[0].dtype), result)


class Tf32Matmuls(TorchDispatchMode):
    """Rounds the float32 factors of matmuls, convolutions and attention, as a GPU does."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        factors = _FACTORS.get(op.overloadpacket, ())
        rounded = (_as_tf32(each) if n in factors else each for n, each in enumerate(args))
        return op(*rounded, **(kwargs or {}))


def _as_tf32(tensor: Tensor) -> Tensor:
    """Drops 13 bits of the mantissa, with ties away from zero."""
    if tensor.dtype != torch.float32:
        return tensor
    rounded = (tensor.view(torch.int32) + (1 << 12) & -(1 << 13)).view(torch.float32)
    return torch.where(tensor.isfinite(), rounded, tensor)


class Promotion(TorchDispatchMode):
    """Runs every op in float64, which also covers a model's own .float() and its constants."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view or _is_gradient_cast(op, kwargs or {}):
            return op(*args, **(kwargs or {}))
        kept = 1 if schema_of(op).is_mutable else 0
        rest, kwargs = widened(args[kept:]), {k: widened(v) for k, v in (kwargs or {}).items()}
        if op.overloadpacket in _THRESHOLDS:
            tensors = [each for each in args if isinstance(each, Tensor)]
            rest = [_as_tied(each, tensors) if isinstance(each, float) else each for each in rest]
        result = op(*args[:kept], *rest, **kwargs)
        return result if kept else self._finish(op, widened(result))

    def _finish(self, op: Any, result: Any) -> Any:
        return result


class Jitter(Promotion):
    """Adds noise to every forward result that float32 would have to round.

    Inputs, their copies and zeros stay exact, as they do in any correct implementation. Runs 2n and
    2n + 1 have opposite noise, so one of them pushes a given value across a nearby
    non-differentiable point.
    """

    def __init__(self, number: int, half: str | None = None) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(number // 2)
        size = EPSILONS[half] / 4 if half else JITTER_ROUNDINGS * torch.finfo(torch.float32).eps
        self._size = (-1) ** number * size

    def _finish(self, op: Any, result: Any) -> Any:
        if running_autograd_node() is not None or "empty" in op.__name__:
            return result
        return tree_map_only(Tensor, lambda tensor: self._noisy(op, tensor), result)

    def _noisy(self, op: Any, exact: Tensor) -> Tensor:
        if exact.dtype != torch.float64 or exact.layout != torch.strided:
            return exact
        rounded = exact.float()
        moves = exact != (0 if op.overloadpacket in _MATMULS else rounded)
        if not moves.any():
            return exact
        sizes = rounded.abs()
        sizes.masked_fill_(~(sizes < MASKING_SIZE), 0)
        # Where terms cancel, the error goes with the size of the terms, not of the sum.
        if torch.Tag.pointwise not in op.tags and rounded.min() < 0 < rounded.max():
            sizes += sizes.mean()
        noise = torch.randn(exact.shape, generator=self._generator, dtype=torch.float32)
        return exact.copy_(rounded.addcmul_(noise.mul_(moves), sizes, value=self._size))
