"""The scalar half of each optimizer: from a parameter group to an update kernel's coefficients.

They are worked out here in float64, as torch does, so every hyperparameter is a run-time value.
`compile.codegen.optimizer` holds the other half, and takes the coefficients in this order.
"""

import math
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

MAX_COEFFICIENTS = 16
# The last one seeds stochastic rounding, and the one before it is the moving average's.
AVERAGE_COEFFICIENT = MAX_COEFFICIENTS - 2
AVERAGE = "average"

MOMENT_NAMES = {
    "adam": ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
    "sgd": ("momentum_buffer",),
    "rmsprop": ("square_avg", "grad_avg", "momentum_buffer"),
}

Group = Mapping[str, Any]
Rule = tuple[tuple[str, ...], tuple[float, ...]]
"""The moments in use, and the coefficients."""


@cache
def update_function(optimizer: str, moments: tuple[str, ...], dtype: object, encoding: str) -> str:
    return "_".join(["update", optimizer, *moments, str(dtype), encoding])


def moments_in_use(optimizer: str, group: Group) -> tuple[str, ...]:
    try:
        return RULES[optimizer](group, 1, 1.0, lambda moment: False)[0]
    except (KeyError, TypeError, ValueError, ArithmeticError):
        return ()  # the update will say what is wrong with the group


def _numbers(group: Group, *names: str) -> list[float]:
    """A numpy float32 would round the arithmetic, and differently once it is saved and loaded."""
    return [float(group[name]) for name in names]


def _adam(group: Group, step: int, scale: float, fresh: Callable[[str], bool]) -> Rule:
    lr, decay, eps = float(group["lr"]), float(group["weight_decay"]), float(group["eps"])
    beta1, beta2 = group["betas"]
    beta1, beta2, decoupled = float(beta1), float(beta2), group["decoupled_weight_decay"]
    return MOMENT_NAMES["adam"][: 3 if group["amsgrad"] else 2], (
        scale,
        0.0 if decoupled else decay,
        1 - lr * decay if decoupled else 1.0,
        1 - beta1,
        beta2,
        1 - beta2,
        1 / math.sqrt(1 - beta2**step),
        eps,
        lr / (1 - beta1**step),
    )


def _sgd(group: Group, step: int, scale: float, fresh: Callable[[str], bool]) -> Rule:
    lr, decay, momentum, dampening = _numbers(group, "lr", "weight_decay", "momentum", "dampening")
    nesterov = group["nesterov"]
    return ("momentum_buffer",) if momentum else (), (
        scale,
        decay,
        lr,
        momentum,
        # torch starts the buffer as the gradient itself, with no dampening.
        1.0 if fresh("momentum_buffer") else 1 - dampening,
        1.0 if nesterov else 0.0,
        momentum if nesterov else 1.0,
    )


def _rmsprop(group: Group, step: int, scale: float, fresh: Callable[[str], bool]) -> Rule:
    lr, decay, eps = _numbers(group, "lr", "weight_decay", "eps")
    alpha, momentum = _numbers(group, "alpha", "momentum")
    moments = ("square_avg",) + ("grad_avg",) * group["centered"]
    return moments + ("momentum_buffer",) * (momentum > 0), (
        scale,
        decay,
        lr,
        alpha,
        1 - alpha,
        eps,
        momentum,
    )


RULES = {"adam": _adam, "sgd": _sgd, "rmsprop": _rmsprop}
"""Each takes the step's number from 1, the gradient's factor, and a test for unstarted moments."""
