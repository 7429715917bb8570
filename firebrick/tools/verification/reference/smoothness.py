"""Tells whether a call is smooth, so that rounding cannot flip a branch in it."""

from typing import Any

from torch import Tensor

from firebrick.export.torch_compat import TorchDispatchMode, running_autograd_node

# Ops with continuous values and derivatives. An unlisted op is assumed to be discontinuous.
_SMOOTH = """
    add sub rsub mul div neg pow sqrt rsqrt reciprocal exp log log1p expm1 sin cos tanh erf sigmoid
    gelu silu softplus glu addcmul lerp mm addmm bmm baddbmm mv dot convolution sum mean var cumsum
    var_mean linalg_vector_norm logsumexp _softmax _safe_softmax _log_softmax native_layer_norm
    native_group_norm native_batch_norm _fused_rms_norm mse_loss nll_loss_forward nll_loss2d_forward
    binary_cross_entropy_with_logits _scaled_dot_product_flash_attention_for_cpu avg_pool2d
    _adaptive_avg_pool2d mkldnn_rnn_layer embedding index index_select gather where masked_fill cat
    stack clone copy _to_copy _unsafe_view unsafe_split repeat constant_pad_nd tril triu flip roll
    fill zero empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full
    bernoulli native_dropout
"""
_CONTINUOUS = """
    relu leaky_relu hardtanh hardswish hardsigmoid abs clamp clamp_min clamp_max maximum minimum
    amax amin elu
"""
SMOOTH, CONTINUOUS = frozenset(_SMOOTH.split()), frozenset(_CONTINUOUS.split())


class Smoothness(TorchDispatchMode):
    """Watches the forward pass, and clears `holds` at the first op that is not smooth.

    Without `slopes`, only the values need be continuous, not the derivatives.
    """

    def __init__(self, *, slopes: bool) -> None:
        super().__init__()
        self.holds, self._harmless = True, SMOOTH if slopes else SMOOTH | CONTINUOUS

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.holds and not op.is_view and running_autograd_node() is None:
            is_harmless = op.overloadpacket.__name__.removesuffix("_") in self._harmless
            rounds = "rounding_mode" in (kwargs or {}) or _is_exact(result)
            if rounds or not is_harmless:
                self.holds = all(_is_exact(x) for x in args if isinstance(x, Tensor))
        return result


def _is_exact(value: Any) -> bool:
    return isinstance(value, Tensor) and not (value.is_floating_point() or value.is_complex())
