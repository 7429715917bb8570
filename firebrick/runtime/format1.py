"""What Python must keep doing for bricks of format 1, whose optimizers were written by hand.

Their modules have update kernels for Adam, SGD and RMSprop, and nothing that works out the
coefficients. So each rule is here as a named tuple of coefficients, in the order in which those
kernels read them. `from_group` computes them, and `apply` is the kernel's arithmetic, for
retargeting. In the equations, w is a weight, g its gradient and t the number of the step, from 1.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from firebrick.runtime import manifest

Group = Mapping[str, Any]

INTERPRETER: Any = SimpleNamespace(
    each=range,
    spread=range,
    when=lambda condition: range(bool(condition)),
    unless=lambda condition: range(not condition),
    select=lambda condition, yes, no: yes if condition else no,
    sqrt=math.sqrt,
    integer=int,
    real=float,
)
"""The `training.control.Machine` that runs in Python what later bricks have compiled."""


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
    def from_group(group: Group, step: float, scale: float, is_first: bool) -> "Adam":
        lr, decay, eps = group["lr"], group["weight_decay"], group["eps"]
        (beta1, beta2), decoupled = group["betas"], group["decoupled_weight_decay"]
        return Adam(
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

    def apply(self, ops: Any, w: Any, g: Any, moments: dict[str, Any]) -> Any:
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
    def from_group(group: Group, step: float, scale: float, is_first: bool) -> "SGD":
        lr, decay = group["lr"], group["weight_decay"]
        momentum, dampening = group["momentum"], group["dampening"]
        return SGD(
            scale=scale,
            l2=decay,
            lr=lr,
            momentum=momentum,
            undamped=1.0 if is_first else 1 - dampening,
            gradient_share=1.0 if group["nesterov"] else 0.0,
            buffer_share=momentum if group["nesterov"] else 1.0,
        )

    def apply(self, ops: Any, w: Any, g: Any, moments: dict[str, Any]) -> Any:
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
    def from_group(group: Group, step: float, scale: float, is_first: bool) -> "RMSprop":
        alpha, momentum = group["alpha"], group["momentum"]
        return RMSprop(
            scale=scale,
            l2=group["weight_decay"],
            lr=group["lr"],
            alpha=alpha,
            one_minus_alpha=1 - alpha,
            eps=group["eps"],
            momentum=momentum,
        )

    def apply(self, ops: Any, w: Any, g: Any, moments: dict[str, Any]) -> Any:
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


class Kind(NamedTuple):
    rule: Any
    hyperparameters: str  # besides those that all have
    moments: dict[str, str | None]  # each with the hyperparameter that turns it on, if one does


KINDS = {
    "adam": Kind(
        Adam,
        "betas eps amsgrad decoupled_weight_decay",
        {"exp_avg": None, "exp_avg_sq": None, "max_exp_avg_sq": "amsgrad"},
    ),
    "sgd": Kind(SGD, "momentum dampening nesterov", {"momentum_buffer": "momentum"}),
    "rmsprop": Kind(
        RMSprop,
        "alpha eps momentum centered",
        {"square_avg": None, "grad_avg": "centered", "momentum_buffer": "momentum"},
    ),
}
_SIGNED = {"exp_avg", "momentum_buffer"}


@cache
def rule(kind: str) -> manifest.Rule:
    """The description that a later brick's manifest would have."""
    own, keys, moments = KINDS[kind]
    switches, variants = list(filter(None, moments.values())), []
    for states in itertools.product((False, True), repeat=len(switches)):
        is_on = dict(zip(switches, states, strict=True))
        used = [moment for moment, switch in moments.items() if not switch or is_on[switch]]
        roundings = {moment: "signed" if moment in _SIGNED else "positive" for moment in used}
        variants.append(
            manifest.Variant(
                moments=dict.fromkeys(used, "never") if "grad_avg" in used else roundings,
                when=[[(key, 0, "!=" if is_on[key] else "==", 0.0) for key in switches]],
                function="_".join(["update", kind, *used]),
            )
        )
    return manifest.Rule(
        optimizer=own.__name__,
        elementwise=True,
        hyperparameters=[
            {"key": key, "kind": "float", "width": 2 if key == "betas" else None, "written": False}
            for key in f"lr weight_decay maximize {keys}".split()
        ],
        fixed={},
        attributes=[],
        scalars=["step"],
        moments=dict.fromkeys(moments),
        coefficients=0,
        variants=variants,
    )


def scalar_half(kind: str, inputs: Sequence[float], scale: float) -> tuple[list[float], Any]:
    """A `training.control.ScalarHalf`. These kernels' coefficients start at the offset 0."""
    described, values = rule(kind), iter(inputs)
    group: dict[str, Any] = {
        each["key"]: (next(values), next(values)) if each["width"] else next(values)
        for each in described["hyperparameters"]
    }
    before, *has_moments = values
    step, scale = 1 if math.isnan(before) else before + 1, -scale if group["maximize"] else scale
    try:
        coefficients = KINDS[kind].rule.from_group(group, step, scale, not has_moments[0])
    except (ArithmeticError, ValueError):
        coefficients = (math.nan,)
    return [*inputs[: -len(has_moments) - 1], step], dict(enumerate(coefficients))


def optimizer_of(group: Group) -> str:
    """The optimizer that a saved group is of, in a file that does not name it."""
    telling = {"betas": "Adam", "dampening": "SGD", "centered": "RMSprop"}
    return next((name for key, name in telling.items() if key in group), "an optimizer")
