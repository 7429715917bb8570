"""Optimizers as users write them, in the styles that are common."""

import math
from math import sqrt

import torch
from torch import optim
from torch.optim import Optimizer


def with_gradients(optimizer):
    for group in optimizer.param_groups:
        yield from ((group, p) for p in group["params"] if p.grad is not None)


class Lion(Optimizer):
    def __init__(self, params, lr=1e-2, betas=(0.9, 0.99), weight_decay=0.1):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        for group, p in with_gradients(self):
            state, (beta1, beta2) = self.state[p], group["betas"]
            if not state:
                state["exp_avg"] = torch.zeros_like(p)
            p.data.mul_(1 - group["lr"] * group["weight_decay"])
            update = state["exp_avg"] * beta1 + p.grad * (1 - beta1)
            p.add_(update.sign_(), alpha=-group["lr"])
            state["exp_avg"].mul_(beta2).add_(p.grad, alpha=1 - beta2)


class Lamb(Optimizer):
    """It has a Python counter, works on `.data`, branches on norms, and keeps its trust ratio."""

    def __init__(self, params, lr=1e-2, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.01):
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    def step(self, closure=None):
        for group, p in with_gradients(self):
            grad, state, (beta1, beta2) = p.grad.data, self.state[p], group["betas"]
            if len(state) == 0:
                state.update(step=0, m=torch.zeros_like(p.data), v=torch.zeros_like(p.data))
            state["step"] += 1
            state["m"].mul_(beta1).add_(grad, alpha=1 - beta1)
            state["v"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
            correction = math.sqrt(1 - beta2 ** state["step"]) / (1 - beta1 ** state["step"])
            update = correction * state["m"] / state["v"].sqrt().add(group["eps"])
            if group["weight_decay"] != 0:
                update.add_(p.data, alpha=group["weight_decay"])
            state["trust_ratio"] = ratio = self.ratio(p.data.norm().clamp(0, 10), update.norm())
            p.data.add_(update, alpha=-group["lr"] * ratio)

    def ratio(self, weight_norm, update_norm):
        return weight_norm / update_norm if weight_norm > 0 and update_norm > 0 else 1


class LambByWhere(Lamb):
    def ratio(self, weight_norm, update_norm):
        ratio = torch.where(update_norm > 0, weight_norm / update_norm, 1.0)
        return float(torch.where(weight_norm > 0, ratio, torch.ones_like(ratio)))


class ScheduleFree(Optimizer):
    """AdamW without a schedule. Its counters are in the group."""

    def __init__(self, params, lr=1e-2, warmup_steps=5, weight_decay=0.01, foreach=False):
        defaults = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": weight_decay}
        defaults |= {"k": 0, "warmup_steps": warmup_steps, "weight_sum": 0.0, "lr_max": -1.0}
        super().__init__(params, defaults | {"train_mode": True, "foreach": foreach})

    @torch.no_grad()
    def step(self, closure=None):
        if not self.param_groups[0]["train_mode"]:
            raise RuntimeError("The optimizer is not in train mode.")
        for group in self.param_groups:
            k, (beta1, beta2) = group["k"], group["betas"]
            lr = group["lr"] * (k / group["warmup_steps"] if k < group["warmup_steps"] else 1.0)
            group["lr_max"] = max(lr, group["lr_max"])
            group["weight_sum"] += group["lr_max"] ** 2
            try:
                share = group["lr_max"] ** 2 / group["weight_sum"]
            except ZeroDivisionError:
                share = 0
            ys = [p for p in group["params"] if p.grad is not None]
            for p in ys:
                if "z" not in self.state[p]:
                    self.state[p].update(z=torch.clone(p), exp_avg_sq=torch.zeros_like(p))
            move = self._all_at_once if group["foreach"] and ys else self._one_by_one
            move(group, ys, lr, share, lr * (beta1 * (1 - share) - 1), 1 - beta2 ** (k + 1))
            group["k"] = k + 1

    def _one_by_one(self, group, ys, lr, share, rate, correction):
        for y in ys:
            z, square, beta2 = self.state[y]["z"], self.state[y]["exp_avg_sq"], group["betas"][1]
            square.mul_(beta2).addcmul_(y.grad, y.grad, value=1 - beta2)
            direction = y.grad.div_(square.div(correction).sqrt_().add_(group["eps"]))
            if group["weight_decay"] != 0:
                direction.add_(y, alpha=group["weight_decay"])
            y.lerp_(end=z, weight=share).add_(direction, alpha=rate)
            z.sub_(direction, alpha=lr)

    def _all_at_once(self, group, ys, lr, share, rate, correction):
        zs, squares = ([self.state[y][key] for y in ys] for key in ("z", "exp_avg_sq"))
        grads, beta2 = [y.grad for y in ys], group["betas"][1]
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, grads, grads, value=1 - beta2)
        roots = torch._foreach_div(squares, correction)
        torch._foreach_sqrt_(roots)
        torch._foreach_add_(roots, group["eps"])
        torch._foreach_div_(grads, roots)
        torch._foreach_add_(grads, ys, alpha=group["weight_decay"])
        torch._foreach_lerp_(ys, zs, weight=share)
        torch._foreach_add_(ys, grads, alpha=rate)
        torch._foreach_sub_(zs, grads, alpha=lr)


class Counting(Optimizer):
    """It counts on itself and in a key that it adds to the group, and rebinds its tensors."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})
        self.t, self.decay = 0, 0.8

    def step(self):
        self.t += 1
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
        for group, p in with_gradients(self):
            if p not in self.state:
                self.state[p] = {"mean": torch.zeros(p.shape), "last": None}
            state = self.state[p]
            state["mean"] = self.decay * state["mean"] + p.grad.data
            rate = float(group["lr"]) / sqrt(self.t) * (2 if group["calls"] % 3 == 0 else 1)
            p.data = p.data - rate * state["mean"]


class Centralized(optim.Adagrad):
    """A subclass that changes the gradients of matrices, and then takes torch's step."""

    def step(self, closure=None):
        for _, p in with_gradients(self):
            if p.ndim > 1:
                p.grad -= p.grad.mean(dim=tuple(range(1, p.ndim)), keepdim=True)
        return super().step(closure)


class Lookahead(Optimizer):
    """It makes its slow weights only at the third step."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr, "every": 3})

    @torch.no_grad()
    def step(self):
        for group, p in with_gradients(self):
            state = self.state[p]
            state["step"] = state.get("step", 0) + 1
            p -= group["lr"] * p.grad
            if state["step"] % group["every"] == 0:
                if "slow" not in state:
                    state["slow"] = p.clone()
                p.copy_(state["slow"].lerp_(p, 0.5))


class Prepared(Optimizer):
    """Its constructor makes the state, with a switch for each parameter."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr})
        for p in self.param_groups[0]["params"]:
            self.state[p].update(by_rows=p.ndim == 2, total=torch.full_like(p, 0.1))

    @torch.no_grad()
    def step(self):
        for group, p in with_gradients(self):
            total = self.state[p]["total"].add_(p.grad**2)
            if self.state[p]["by_rows"]:
                p.t()[1:].sub_((p.grad / total.sum(1, keepdim=True).sqrt()).T[1:] * group["lr"])
            else:
                p.addcdiv_(p.grad, total.sqrt(), value=-group["lr"])


def _with(kind, **options):
    return lambda parameters: kind(parameters, **{"lr": 0.01} | options)


OPTIMIZERS = {
    "sgd": _with(optim.SGD, momentum=0.9, dampening=0.1, weight_decay=0.01),
    "adamw": _with(optim.AdamW, amsgrad=True),
    "rmsprop": _with(optim.RMSprop, centered=True, momentum=0.5, eps=1e-4),
    "adafactor": _with(optim.Adafactor, weight_decay=0.1),
    "adagrad": _with(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.5),
    "adadelta": _with(optim.Adadelta, lr=1.0),
    "adamax": _with(optim.Adamax, weight_decay=0.1),
    "nadam": _with(optim.NAdam, weight_decay=0.1, decoupled_weight_decay=True),
    "radam": _with(optim.RAdam, weight_decay=0.1),
    "asgd": _with(optim.ASGD, t0=4, lambd=0.1),
    "rprop": _with(optim.Rprop),
    "muon": _with(optim.Muon),
    "lion": Lion,
    "lamb": Lamb,
    "lamb by where": LambByWhere,
    "schedule-free": ScheduleFree,
    "schedule-free by foreach": _with(ScheduleFree, foreach=True),
    "counting": Counting,
    "centralized": _with(Centralized),
    "lookahead": Lookahead,
    "prepared": Prepared,
}
