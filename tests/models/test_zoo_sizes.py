"""The zoo's free sizes, in eager torch. test_zoo.py compares the bricks with that."""

from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from firebrick.export.calls import loss_calls, method_calls, predict_calls
from firebrick.export.frontends.flexible import flexible_dims, with_ranges
from firebrick.models import recipe
from tests.support.zoo import CASES, call, recipe_of


def calls_of(made):
    losses = (each for name in made.objectives for each in loss_calls(made, name, None))
    methods = (each for name in made.methods for each in method_calls(made, name))
    return [*predict_calls(made), *losses, *methods]


def ranges_of(each):
    return {dim["name"]: (dim["min"], dim["max"]) for dim in each.arguments.dims}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(2)
def test_every_call_has_free_sizes_and_runs_at_the_smallest(case):
    made, ranges = recipe_of(case), {}
    for each in calls_of(made):
        assert ranges_of(each) or not each.arguments.leaves or "position" in each.arguments.leaves
        for name, ends in ranges_of(each).items():
            assert ranges.setdefault(name, ends) == ends
    least = {name: dim.min for name, dim in flexible_dims(made).items()}
    for each in calls_of(with_ranges(made, {}, least)):
        leaves = dict(zip(each.arguments.leaves, each.arguments.tensors(), strict=True))
        for name in leaves.keys() & {"edges", "queries"}:
            leaves[name] = torch.zeros_like(leaves[name])
        if case == "ctc-asr":
            counts = {
                "lengths": torch.tensor([least["samples"]]),
                "target_lengths": torch.ones(1).long(),
            }
            leaves |= {name: x for name, x in counts.items() if name in leaves}
        function = partial(each.function, made.model.train(each.is_loss))
        result = each.arguments.call(function, list(leaves.values()))
        assert all(x.isfinite().all() for x in tree_leaves(result)), each.name


def test_the_options_are_the_bounds_unless_sizes_are_fixed():
    predict, loss, prefill, decode, _ = calls_of(recipe("hawk", batch_size=3, length=7))
    assert ranges_of(predict) == ranges_of(loss) == {"rows": (1, 3), "length": (1, 7)}
    assert ranges_of(prefill) == {"tokens": (1, 7)}
    assert not any(map(ranges_of, [decode, *calls_of(recipe("hawk", free_sizes=False))]))
    assert ranges_of(calls_of(recipe("hawk", batch_size=1))[0]) == {"length": (1, 12)}


@pytest.mark.parametrize(
    ("name", "larger", "smaller"),
    [
        ("dit", {"image_size": 8}, {"image_size": [4, 6]}),
        ("flag-dit", {"image_size": 8}, {"image_size": [6, 4], "text_length": 2}),
        ("flux", {"image_size": 8}, {"image_size": [4, 6], "text_length": 2}),
        ("mmdit", {"image_size": 8}, {"image_size": [2, 6], "text_length": 1}),
        ("videomae", {"frames": 6}, {"frames": 2}),
    ],
)
@torch.no_grad()
def test_a_smaller_input_gets_what_a_model_of_that_size_gives(name, larger, smaller):
    large, small = recipe(name, **larger).model.eval(), recipe(name, **smaller)
    for parameter in large.parameters():
        parameter += torch.randn_like(parameter) / 5
    small.model.eval().load_state_dict(large.state_dict())
    torch.testing.assert_close(call(large, small.inputs), call(small.model, small.inputs))
