"""Traced rules, run in eager torch, against the optimizers that they were traced from."""

import copy
import random

import pytest
import torch
from torch import nn, optim

from firebrick import UnsupportedError
from firebrick.export.optimizers.combined import as_one
from firebrick.export.optimizers.tracing import rules_of
from tests.support.optimizers import OPTIMIZERS, Counting, Lamb, Lion, ScheduleFree, with_gradients
from tests.support.rules import step_by_rules

SHAPES = [(4, 5), (6,), ()]


class Pair:
    """An optimizer that takes its own steps, and an equal one that is stepped by its rules."""

    def __init__(self, make, shapes=SHAPES, dtype=torch.float32, steps_first=0):
        torch.manual_seed(0)
        self.theirs = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
        self.ours = copy.deepcopy(self.theirs)
        self.eager, self.traced = as_one(make(self.theirs)), as_one(make(self.ours))
        for _ in range(steps_first):
            self._new_gradients()
            self.eager.step(), self.traced.step()
        self.rules = dict(zip(self.ours, rules_of(self.traced, self.ours), strict=True))

    def _new_gradients(self):
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            ours.grad = torch.randn_like(ours)
            theirs.grad = ours.grad.clone()

    def set(self, **settings):
        for group in (*self.eager.param_groups, *self.traced.param_groups):
            group.update(settings)

    def run(self, steps, **tolerance):
        for _ in range(steps):
            self._new_gradients()
            self.eager.step()
            step_by_rules(self.traced, self.rules)
            torch.testing.assert_close(self.ours, self.theirs, **tolerance)
        for ours, theirs in zip(self.ours, self.theirs, strict=True):
            got, wanted = self.traced.state[ours], self.eager.state[theirs]
            assert got.keys() == wanted.keys()
            for key, value in wanted.items():
                if isinstance(value, torch.Tensor):
                    torch.testing.assert_close(got[key], value, **tolerance)
                else:
                    assert got[key] == pytest.approx(value)
        for ours, theirs in zip(self.traced.param_groups, self.eager.param_groups, strict=True):
            for key in theirs.keys() - {"params"}:
                assert ours[key] == pytest.approx(theirs[key])


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.sampled(2)
def test_rules_equal_the_step(name):
    shapes = {"muon": [(4, 5), (7, 3)], "lamb": [(4, 5)], "lamb by where": [(6,)]}
    Pair(OPTIMIZERS[name], shapes.get(name, SHAPES)).run(8)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_rules_take_over_from_an_optimizer_that_has_stepped(name, dtype):
    shapes = [(1, 5), (4, 4)] + [(2, 3, 4), (1,), (), (7, 3)] * (name != "muon")
    if name == "counting":
        dtype = torch.float32  # it makes its state in the default dtype
    tolerance = {"rtol": 1e-12, "atol": 1e-12} if dtype is torch.float64 else {}
    Pair(OPTIMIZERS[name], shapes, dtype, steps_first=4).run(8, **tolerance)


def test_settings_change_between_steps():
    pair = Pair(lambda p: optim.SGD(p, lr=0.1))
    for settings in ({}, {"momentum": 0.9}, {"nesterov": True}, {"momentum": 0}, {"momentum": 0.5}):
        pair.set(**settings)
        pair.run(2)
    pair = Pair(lambda p: optim.Adam(p, lr=torch.tensor(0.1), amsgrad=True, foreach=False))
    for settings in ({"weight_decay": 0.1}, {"decoupled_weight_decay": True}, {"maximize": True}):
        pair.set(**settings)
        pair.run(2)
    pair.set(amsgrad=False, betas=(0.5, 0.6), lr=0.01)
    pair.run(2)


def test_complex_parameters_are_pairs_of_real_ones():
    Pair(OPTIMIZERS["nadam"], [(3, 2)], torch.complex64).run(3)
    with pytest.raises(UnsupportedError, match=r"Lion.*complex"):
        Pair(Lion, [(3, 2)], torch.complex64)


@pytest.mark.slow
def test_a_weight_of_zero_takes_the_other_branch():
    pair = Pair(Lamb, [(4,)])
    for p in (*pair.ours, *pair.theirs):
        p.data.zero_()
    pair.run(3)


def test_members_of_a_list_keep_their_own_counters():
    pair = Pair(lambda p: [Counting([{"params": p[:1]}, {"params": p[1:2]}]), Counting(p[2:])])
    pair.eager.members[1].t = pair.traced.members[1].t = 10
    pair.run(4)
    assert [member.t for member in pair.traced.members] == [4, 14]


@pytest.mark.parametrize(
    ("make", "settings"), [(optim.Adam, {"betas": (1.0, 0.9)}), (ScheduleFree, {"train_mode": 0})]
)
def test_a_rule_fails_where_the_step_raises(make, settings):
    pair = Pair(make, [(3,)])
    pair.run(1)
    pair.set(**settings)
    with pytest.raises((ZeroDivisionError, RuntimeError)):
        pair.eager.step()
    with pytest.raises(ArithmeticError):
        step_by_rules(pair.traced, pair.rules)


def test_adam_is_one_rule_with_one_root_and_one_division():
    parameters = [nn.Parameter(torch.empty(shape, device="meta")) for shape in SHAPES]
    groups = [{"params": parameters[:1], "lr": 0.5, "name": "a"}, {"params": parameters[1:]}]
    optimizer = optim.AdamW(groups)
    (rule,) = set(rules_of(optimizer, parameters))
    assert rule.shape is None
    assert not optimizer.state
    ops = [node.target for node in rule.variants[0].graph.graph.nodes]
    assert ops.count(torch.ops.aten.sqrt.default) == ops.count(torch.ops.aten.div.Tensor) == 1
    assert rules_of(optim.AdamW(parameters, lr=0.3), parameters[:1]) == [rule]


def stepping(function, **defaults):
    """An optimizer class whose step calls function(optimizer, group, p) for each parameter."""

    class Mine(optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.1} | defaults)
            self.count, self.history, self.first = 0, [], parameters[0]

        @torch.no_grad()
        def step(self, closure=None):
            for group, p in with_gradients(self):
                function(self, group, p)

    return Mine


def global_norm(self, group, p):
    if group.get("clip", 1) > 0:
        p.sub_(p.grad / sum(q.grad.square().sum() for q in group["params"]).sqrt())


def skips_if_any_is_large(self, group, p):
    if not any(q.grad.max() > 1 for q in group["params"]):
        p.sub_(p.grad)


def counts_parameters(self, group, p):
    self.count += 1
    p.sub_(p.grad / self.count)


def needs_closure(self, group, p):
    raise ValueError("a closure is required")


def indexes_by_step(self, group, p):
    self.state[p]["step"] = step = self.state[p].get("step", 0) + 1
    p.sub_(p.grad * (0.1, 0.2)[step % 2])


def raises_on_data(self, group, p):
    assert p.grad.max() < 5
    p.sub_(p.grad)


REFUSED = {
    "couples the parameters: a weight": global_norm,
    "couples the parameters": skips_if_any_is_large,
    "couples the parameters: self.count": counts_parameters,
    "closure": needs_closure,
    "plain Python number": indexes_by_step,
    "raises for some values": raises_on_data,
    "random numbers, with randn": lambda self, group, p: p.sub_(torch.randn_like(p)),
    "draws random numbers": lambda self, group, p: p.sub_(random.random()),
    "list in self.history": lambda self, group, p: self.history.append(group["lr"]),
    "uses self.first": lambda self, group, p: p.sub_(self.first.sum()),
    "shape depends on data": lambda self, group, p: p.sub_(p.grad[p.grad > 0].sum()),
    "shares memory": lambda self, group, p: self.state[p].update(z=p.data),
    "no one parameter": lambda self, group, p: self.state["all"].update(step=1),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_no_rule_can_do_is_refused_by_name(reason):
    with pytest.raises(UnsupportedError, match=f"optimizer Mine is not supported.*{reason}"):
        Pair(stepping(REFUSED[reason]))


@pytest.mark.parametrize(
    ("kind", "reason"), [(optim.LBFGS, "closure"), (optim.SparseAdam, "dense")]
)
def test_torchs_own_are_refused_by_name(kind, reason):
    with pytest.raises(UnsupportedError, match=f"{kind.__name__}.*{reason}"):
        Pair(kind)


def test_a_setting_that_avoids_a_refusal_becomes_fixed():
    for rule in Pair(stepping(global_norm, clip=0)).rules.values():
        assert rule.fixed == {"clip": 0}


def test_a_bool_may_be_tested_by_identity():
    def step(self, group, p):
        p.sub_(p.grad * (0.5 if group["half"] is True else 1))

    pair = Pair(stepping(step, half=True), [(3,)])
    pair.run(2)
    pair.set(half=False)
    pair.run(2)


def test_parameters_may_be_told_apart_by_their_attributes():
    def make(parameters, mark):
        parameters[0].rate = mark
        return stepping(lambda self, group, p: p.sub_(p.grad * getattr(p, "rate", 1)))(parameters)

    Pair(lambda parameters: make(parameters, 0.25)).run(2)
    with pytest.raises(UnsupportedError, match=r"uses p\.rate"):
        Pair(lambda parameters: make(parameters, torch.ones(())))


@pytest.mark.slow
def test_each_group_keeps_its_own_counters():
    def make(p):
        return ScheduleFree([{"params": p[:1], "warmup_steps": 2}, {"params": p[1:], "k": 3}])

    Pair(make).run(6)
