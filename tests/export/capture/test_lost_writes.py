"""A write that a brick would lose is refused: to an argument, or to the state in predict."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import firebrick
from firebrick.compile.pipeline import plan_recipe
from tests.support.compare import compiled

X = torch.linspace(-1, 1, 8).reshape(2, 4)


class Model(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.layer, self.table = run, nn.Linear(4, 4), nn.Embedding(3, 4, max_norm=1)
        self.register_buffer("kept", torch.zeros(3, 4))
        self.register_buffer("mask", torch.eye(4))
        self.register_buffer("is_ready", torch.tensor(False))

    def forward(self, *args):
        return self.run(self, *args)


@dataclasses.dataclass
class Cache:
    last: torch.Tensor


def setting(key):
    return lambda model, x, cache: (cache.__setitem__(key, x * 2), x)[1]


@pytest.mark.parametrize(
    ("run", "cache", "name"),
    [
        (lambda model, x, cache: cache[1].add_(x[0]), X * 0, r"args1 in place(.|\n)*lost_writes"),
        (lambda model, x, cache: cache["keys"].data.copy_(x), {"keys": X * 0}, "args1.keys"),
        (lambda model, x, cache: torch.sin(x, out=cache), X * 0, "args1"),
        (lambda model, x, cache: cache.add_(x), X.bfloat16(), "args1"),
        (lambda model, x, hidden: hidden.copy_(model.layer(hidden)), X * 0, "args1"),
        (lambda model, x, position: x * position.add_(1), torch.arange(4), "args1"),
        (lambda model, x, position: x * position.copy_(position + 1), torch.arange(4), "args1"),
        (lambda model, x, clock: x * clock.add_(0.1), torch.zeros(1), "args1"),
        (lambda model, x, seen: x * seen.index_fill_(0, x.argmax(1), 1), X[0], "args1"),
        (lambda model, x, out: (out.zero_(), x)[1], X * 0, "args1"),
        (lambda model, x, state: state.update(n=state["n"] + 1) or x, {"n": 0}, "args1.n"),
        (lambda model, x, cache: cache.append(x) or x, [], "args1"),
        (lambda model, x, cache: setattr(cache, "last", x) or x, Cache(X * 0), "args1.last"),
        (setting("keys"), {"keys": X * 0}, "args1.keys"),
        (setting("keys"), {}, "args1"),
    ],
)
def test_a_call_that_changes_an_argument_is_refused(run, cache, name):
    with pytest.raises(firebrick.UnsupportedError, match=f"changes (its argument )?{name}"):
        plan_recipe(firebrick.Recipe(Model(run), (X, cache)))


def scaled(model, x):
    x /= 255
    x -= x.mean()
    x += model.mask[0]
    return model.layer(x.relu_())


def ignoring(model, labels):
    labels[labels == 1] = -100
    labels[0] = 7
    return labels * 2


def converted(model, batch):
    batch["x"] = batch["x"].float() / 255
    batch["labels"] = batch["x"].clone()
    return model.layer(batch["x"]) - batch["labels"]


def featured(model, features):
    features["embedding"] = model.layer(features["x"])
    return features


def test_a_call_may_prepare_its_data_in_place():
    ids, module = torch.arange(4), Model(None)
    examples = {scaled: X * 99, ignoring: ids, converted: {"x": ids}, featured: {"x": X}}
    methods = {run.__name__: firebrick.Method(run, (x,)) for run, x in examples.items()}
    model = compiled(firebrick.Recipe(module, methods=methods))
    for run, example in examples.items():
        given = copy.deepcopy(example)
        actual = tree_map(torch.from_numpy, model.methods[run.__name__](given))
        torch.testing.assert_close(given, example)
        torch.testing.assert_close(actual, run(module, given))


def test_a_call_may_change_a_copy_and_take_from_a_dict():
    def run(model, batch):
        return batch.pop("x").clone().relu_() + batch["y"].unsqueeze_(0)

    batch = {"x": X, "y": X + 1, "size": torch.Size([1000, 1000])}
    assert plan_recipe(firebrick.Recipe(Model(run), (batch,))).manifest["predict"]


def carries(model, x):
    model.kept = model.kept + x.mean(0)
    return x + model.kept[0]


def warms_up(model, x):
    return torch.where(model.kept.add_(1)[0] > 1000, x, 0)


def decays(model, x):
    return x + model.kept.mul_(0.9)[0]


def starts_once(model, x):
    result = x * model.is_ready
    model.is_ready.fill_(True)
    return result


def reads_its_table(model, x):
    return model.table((x > 0).long()) @ model.table.weight.T


@pytest.mark.parametrize("run", [carries, warms_up, decays, starts_once, reads_its_table])
def test_predict_is_refused_if_its_next_call_would_see_its_write(run):
    with pytest.raises(firebrick.UnsupportedError, match=r"in eval mode(.|\n)*lost_writes.py"):
        plan_recipe(firebrick.Recipe(Model(run), (X,)))


def logs(model, x):
    model.kept.add_(x.mean())
    return model.layer(x)


def uses_scratch_space(model, x):
    model.kept[:2] = x
    return model.layer(model.kept[:2])


def masks_its_weight(model, x):
    model.layer.weight.data *= model.mask
    return model.layer(x)


def clips_its_weight(model, x):
    model.layer.weight.data = model.layer.weight.data.clamp(-0.1, 0.1)
    model.layer.bias.data[:2].zero_()
    return model.layer(x)


def looks_up(model, x):
    return model.table((x > 0).long())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "run", [logs, uses_scratch_space, masks_its_weight, clips_its_weight, looks_up]
)
def test_a_write_that_changes_no_later_result_is_allowed(run):
    assert plan_recipe(firebrick.Recipe(Model(run), (X,))).manifest["predict"]


def test_predict_is_refused_if_a_method_would_see_its_write():
    methods = {"total": firebrick.Method(lambda model: model.kept.sum(), ())}
    with pytest.raises(firebrick.UnsupportedError, match="writes to kept"):
        plan_recipe(firebrick.Recipe(Model(logs), (X,), methods=methods))
