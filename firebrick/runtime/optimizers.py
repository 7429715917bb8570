"""The optimizers, each in one place: its equations, its coefficients and its kernel's arithmetic.

They follow torch.optim. A rule is a named tuple of coefficients. Before each update, `from_group`
works them out in float64, as torch does, so every hyperparameter is a run-time value. At build
time, `compile.codegen.optimizer` fills the same tuple with IR values and calls `apply`.

A brick's kernels read the coefficients by offset, so the order of a rule's fields is part of the
format. In the equations, w is a weight, g its gradient and t the number of the step, from 1.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple, Protocol

MAX_COEFFICIENTS = 16
# The last one seeds stochastic rounding, and the one before it is the moving average's.
AVERAGE_COEFFICIENT = MAX_COEFFICIENTS - 2
AVERAGE = "average"

Group = Mapping[str, Any]
IsFresh = Callable[[str], bool]
"""Whether the moment of this name has yet to get its first update."""


class Ops(Protocol):
    """What a rule needs besides Python's operators. fma(a, b, c) is a * b + c, rounded once."""

    fma: Callable[..., Any]
    sqrt: Callable[..., Any]
    maximum: Callable[..., Any]


class Adam(NamedTuple):
    """Adam and AdamW. m is exp_avg, and v is exp_avg_sq.

    g += weight_decay * w, or for AdamW, w *= 1 - lr * weight_decay
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g**2; with amsgrad, the next line takes the largest v so far
    w -= lr / (1 - beta1**t) * m / (sqrt(v / (1 - beta2**t)) + eps)
    """

    scale: Any  # of the gradient, for clipping, accumulation and `maximize`
    l2: Any
    shrink: Any
    one_minus_beta1: Any
    beta2: Any
    one_minus_beta2: Any
    root_correction: Any
    eps: Any
    step_size: Any

    @staticmethod
    def from_group(
        group: Group, step: int, scale: float, is_fresh: IsFresh
    ) -> tuple[tuple[str, ...], "Adam"]:
        lr, decay, eps = float(group["lr"]), float(group["weight_decay"]), float(group["eps"])
        beta1, beta2 = group["betas"]
        beta1, beta2, decoupled = float(beta1), float(beta2), group["decoupled_weight_decay"]
        return MOMENT_NAMES["adam"][: 3 if group["amsgrad"] else 2], Adam(
            scale=scale,
            l2=0.0 if decoupled else decay,
            shrink=1 - lr * decay if decoupled else 1.0,
            one_minus_beta1=1 - beta1,
            beta2=beta2,
            one_minus_beta2=1 - beta2,
            root_correction=1 / math.sqrt(1 - beta2**step),
            eps=eps,
            step_size=lr / (1 - beta1**step),
        )

    def apply(self, ops: Ops, w: Any, g: Any, moments: dict[str, Any]) -> Any:
        m, v = moments["exp_avg"], moments["exp_avg_sq"]
        g = ops.fma(w, self.l2, g * self.scale)
        m = moments["exp_avg"] = ops.fma(g - m, self.one_minus_beta1, m)
        v = moments["exp_avg_sq"] = ops.fma(g * self.one_minus_beta2, g, v * self.beta2)
        if "max_exp_avg_sq" in moments:
            v = moments["max_exp_avg_sq"] = ops.maximum(moments["max_exp_avg_sq"], v)
        shrunk = w * self.shrink
        return shrunk - m * self.step_size / ops.fma(ops.sqrt(v), self.root_correction, self.eps)


class SGD(NamedTuple):
    """b is momentum_buffer. Without momentum, the middle two lines are left out.

    g += weight_decay * w
    b = momentum * b + (1 - dampening) * g, or at first b = g
    g = b, or with nesterov, g += momentum * b
    w -= lr * g
    """

    scale: Any
    l2: Any
    lr: Any
    momentum: Any
    undamped: Any
    gradient_share: Any
    buffer_share: Any

    @staticmethod
    def from_group(
        group: Group, step: int, scale: float, is_fresh: IsFresh
    ) -> tuple[tuple[str, ...], "SGD"]:
        lr, decay = float(group["lr"]), float(group["weight_decay"])
        momentum, dampening = float(group["momentum"]), float(group["dampening"])
        return ("momentum_buffer",) if momentum else (), SGD(
            scale=scale,
            l2=decay,
            lr=lr,
            momentum=momentum,
            undamped=1.0 if is_fresh("momentum_buffer") else 1 - dampening,
            gradient_share=1.0 if group["nesterov"] else 0.0,
            buffer_share=momentum if group["nesterov"] else 1.0,
        )

    def apply(self, ops: Ops, w: Any, g: Any, moments: dict[str, Any]) -> Any:
        g = ops.fma(w, self.l2, g * self.scale)
        if "momentum_buffer" in moments:
            b = ops.fma(g, self.undamped, moments["momentum_buffer"] * self.momentum)
            moments["momentum_buffer"] = b
            g = ops.fma(b, self.buffer_share, g * self.gradient_share)
        return ops.fma(g, -self.lr, w)


class RMSprop(NamedTuple):
    """v is square_avg, m is grad_avg, and b is momentum_buffer.

    g += weight_decay * w
    v = alpha * v + (1 - alpha) * g**2
    m = alpha * m + (1 - alpha) * g if centered, and else 0
    b = momentum * b + g / (sqrt(v - m**2) + eps)
    w -= lr * b
    """

    scale: Any
    l2: Any
    lr: Any
    alpha: Any
    one_minus_alpha: Any
    eps: Any
    momentum: Any

    @staticmethod
    def from_group(
        group: Group, step: int, scale: float, is_fresh: IsFresh
    ) -> tuple[tuple[str, ...], "RMSprop"]:
        alpha, momentum = float(group["alpha"]), float(group["momentum"])
        moments = ("square_avg",) + ("grad_avg",) * group["centered"]
        return moments + ("momentum_buffer",) * (momentum > 0), RMSprop(
            scale=scale,
            l2=float(group["weight_decay"]),
            lr=float(group["lr"]),
            alpha=alpha,
            one_minus_alpha=1 - alpha,
            eps=float(group["eps"]),
            momentum=momentum,
        )

    def apply(self, ops: Ops, w: Any, g: Any, moments: dict[str, Any]) -> Any:
        g = ops.fma(w, self.l2, g * self.scale)
        v = ops.fma(g * self.one_minus_alpha, g, moments["square_avg"] * self.alpha)
        moments["square_avg"] = v
        if "grad_avg" in moments:
            m = moments["grad_avg"]
            m = moments["grad_avg"] = ops.fma(g - m, self.one_minus_alpha, m)
            v = ops.fma(-m, m, v)
        b = g / (ops.sqrt(v) + self.eps)
        if "momentum_buffer" in moments:
            b = moments["momentum_buffer"] = ops.fma(moments["momentum_buffer"], self.momentum, b)
        return ops.fma(b, -self.lr, w)


Rule = type[Adam] | type[SGD] | type[RMSprop]
"""`from_group` returns the moments in use and the coefficients. It turns each hyperparameter into a
float first: a numpy float32 would round the arithmetic, and differently once saved and loaded.
`apply` returns the new weight, and puts the new moments into its dict.
"""


class OptimizerKind(NamedTuple):
    rule: Rule
    moments: tuple[str, ...]  # that it always has
    optional_moments: tuple[str, ...]  # that a hyperparameter turns on


OPTIMIZERS = {
    "adam": OptimizerKind(Adam, ("exp_avg", "exp_avg_sq"), ("max_exp_avg_sq",)),
    "sgd": OptimizerKind(SGD, (), ("momentum_buffer",)),
    "rmsprop": OptimizerKind(RMSprop, ("square_avg",), ("grad_avg", "momentum_buffer")),
}
MOMENT_NAMES = {name: kind.moments + kind.optional_moments for name, kind in OPTIMIZERS.items()}


@cache
def update_function(optimizer: str, moments: tuple[str, ...], dtype: object, encoding: str) -> str:
    """The name under which a brick's module has that update kernel."""
    return "_".join(["update", optimizer, *moments, str(dtype), encoding])


def moments_in_use(optimizer: str, group: Group) -> tuple[str, ...]:
    try:
        return OPTIMIZERS[optimizer].rule.from_group(group, 1, 1.0, lambda moment: False)[0]
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return ()  # the update will say what is wrong with the group
