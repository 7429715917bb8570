"""torch's foreach ops, against torch's own kernels for them."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

import firebrick
from firebrick.export.torch_compat import foreach_ops
from tests.support.compare import Functions, assert_same_weights, batch, compiled, mse, regressor

_generator = torch.Generator().manual_seed(0)
A, B = (torch.rand(3, *shape, generator=_generator) * 0.8 + 0.1 for shape in [(2, 2), (3, 3)])


def calling(function, schema, scalar=0.3):
    """A function of two stacks of tensors, that calls `function` as the schema says."""

    def call(a, b, scalar=scalar):
        lists = iter([x.clone(), y.clone()] for x, y in zip(a, b, strict=True))
        kinds = {
            "List[Tensor]": lambda: next(lists),
            "List[number]": lambda: [scalar, 2],
            "number": lambda: scalar,
            "Tensor": lambda: a[2, 0, :].detach() if "addc" in schema.name else a[2, 0, 0].detach(),
        }
        given = [each for each in schema.arguments if str(each.type) in kinds]
        args = [kinds[str(each.type)]() for each in given if not each.kwarg_only]
        kwargs = {each.name: scalar for each in given if each.kwarg_only}
        result = function(*args, **kwargs)
        return tuple(args[0] if schema.is_mutable else result)

    return call


OVERLOADS = {
    f"{name}_{overload}": (function, op._schema)
    for name, (function, packet) in foreach_ops().items()
    for overload in packet.overloads()
    if function and not overload.endswith("out")
    for op in [getattr(packet, overload)]
}
# torch has no derivative for these.
FLAT = [name for name in OVERLOADS if name.startswith(("copy", "powsum", "zero"))]
FLAT += [name for name in OVERLOADS if name.startswith(("maximum__Scalar", "minimum__Scalar"))]
FLAT += [name for name in OVERLOADS if name.startswith("addc") and name.endswith("Tensor")]
WITH_GRADIENTS = Functions({k: (calling(*v), A, B) for k, v in OVERLOADS.items() if k not in FLAT})
WITHOUT = Functions({name: (calling(*OVERLOADS[name]), A, B) for name in FLAT}, gradients=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", OVERLOADS)
def test_every_overload_matches_eager(name):
    (WITHOUT if name in FLAT else WITH_GRADIENTS).check(name)


@pytest.mark.parametrize(
    "names",
    [
        ["add__List", "addcdiv__Scalar", "lerp__Scalar", "maximum_Scalar", "pow_ScalarAndTensor"],
        pytest.param(
            [k for k, (_, schema) in OVERLOADS.items() if "Scalar" in str(schema).split("(", 1)[1]],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["some", "all"],
)
def test_a_scalar_may_be_a_float_argument(names):
    # An order chooses the formula, and a memory format or dtype is no number.
    calls = [calling(*OVERLOADS[k]) for k in names if not k.startswith(("norm", "powsum"))]

    def function(_, a, b, scalar):
        return [call(a, b, scalar) for call in calls]

    recipe = firebrick.Recipe(nn.Identity(), methods={"f": firebrick.Method(function, (A, B, 0.3))})
    found = compiled(recipe).methods["f"](A, B, 0.6)
    found = [tuple(map(torch.from_numpy, each)) for each in found]
    torch.testing.assert_close(found, function(None, A, B, 0.6))


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = regressor()
        self.slow, self.mean = (regressor().requires_grad_(False) for _ in range(2))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x):
        weights = list(self.student.parameters())
        swa_utils.get_ema_multi_avg_fn(0.8)(list(self.slow.parameters()), weights, self.count)
        swa_utils.get_swa_multi_avg_fn()(list(self.mean.parameters()), weights, self.count)
        self.count += 1
        copies = [nn.Parameter(each.detach()) for each in weights]
        for each, gradient in zip(copies, torch._foreach_mul(copies, 3), strict=True):
            each.grad = gradient.detach()
        norm = nn.utils.clip_grad_norm_(copies, 0.5, foreach=True)
        penalty = sum(torch.ops.aten._foreach_norm(weights, 1)) + norm * copies[0].grad.sum()
        return self.student(x) - self.slow(x) + self.mean(x) + 0.01 * penalty


def test_averages_and_clipping_train_like_eager():
    torch.manual_seed(0)
    twin = copy.deepcopy(net := Distilled())
    ours, theirs = (torch.optim.SGD(each.student.parameters(), lr=0.1) for each in (net, twin))
    model = compiled(firebrick.Recipe(net, train=firebrick.Objective(mse, batch(0), ours)))
    for number in range(3):
        model.train_step(*batch(number))
        theirs.zero_grad()
        mse(twin, *batch(number)).backward()
        theirs.step()
    assert_same_weights(model, twin)


def test_lists_of_different_lengths_are_refused():
    method = firebrick.Method(lambda _, x: torch._foreach_add([x, x], [x]), (A,))
    with pytest.raises(firebrick.BuildError, match="1 and 2 elements"):
        compiled(firebrick.Recipe(nn.Identity(), methods={"f": method}))
