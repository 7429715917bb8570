"""Each of the cases trains as eager does, by a comparison that shares no code with verify."""

import numpy as np
import pytest
import torch

import firebrick
from tests.support import cases

STEPS = 4
REFUSED = {"boolean_mask_selection"}
STOCHASTIC = {name for name, make in cases.CASES.items() if make().stochastic}
PLAIN = sorted(cases.CASES.keys() - REFUSED - STOCHASTIC)


def optimizer_for(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, weight_decay=0.1)


def built(case, path):
    objective = firebrick.Objective(
        lambda model, *batch: case.loss(model, batch), case.batch(0), optimizer_for(case.model), 1.0
    )
    return firebrick.load(firebrick.build(firebrick.Recipe(case.model, train=objective), path))


@pytest.mark.parametrize(
    "name", [*PLAIN[::2], *(pytest.param(name, marks=pytest.mark.slow) for name in PLAIN[1::2])]
)
def test_trains_as_eager(name, tmp_path):
    case = cases.CASES[name]()
    model, optimizer = built(case, tmp_path / "case.brick"), optimizer_for(case.model)
    for step in range(STEPS):
        batch = case.batch(step)
        optimizer.zero_grad()
        loss = case.loss(case.model, batch)
        loss.backward()
        expected = {k: p.grad for k, p in case.model.named_parameters() if p.grad is not None}
        gradients = model.gradients(*batch).gradients
        assert gradients.keys() == expected.keys()
        for key, gradient in gradients.items():
            np.testing.assert_allclose(gradient, expected[key], rtol=1e-4, atol=1e-5, err_msg=key)
        torch.nn.utils.clip_grad_norm_(case.model.parameters(), 1.0)
        optimizer.step()
        assert model.train_step(*batch).loss == pytest.approx(loss.item(), rel=1e-5)
        state = model.state_dict()
        for key, tensor in case.model.state_dict().items():
            np.testing.assert_allclose(state[key], tensor, rtol=1e-4, atol=1e-5, err_msg=key)


def test_dropout_masks_are_fresh_and_have_the_right_rate(tmp_path):
    case = cases.CASES["dropout_fresh_masks"]()
    model, masks = built(case, tmp_path / "case.brick"), []
    for step in range(20):
        model.train_step(*case.batch(step))
        masks += list(model.state_dict()["masks"])
    assert len({mask.tobytes() for mask in masks}) == len(masks)
    np.testing.assert_allclose(np.unique(masks), [0, 1 / 0.7], rtol=1e-6)
    assert np.mean(np.array(masks) == 0) == pytest.approx(0.3, abs=0.02)


def test_recomputation_draws_the_same_mask(tmp_path):
    case = cases.CASES["checkpointed_dropout"]()
    model = built(case, tmp_path / "case.brick")
    for step in range(STEPS):
        gradient = model.gradients(*case.batch(step)).gradients["gain"]
        model.train_step(*case.batch(step))
        kept = model.state_dict()["kept"]
        assert 0 < kept.sum() < kept.size
        np.testing.assert_array_equal(gradient != 0, kept)


def test_a_selection_by_mask_is_refused_with_its_line_and_a_rewrite(tmp_path):
    with pytest.raises(firebrick.UnsupportedError) as caught:
        built(cases.CASES["boolean_mask_selection"](), tmp_path / "case.brick")
    assert "model(x)[keep]" in str(caught.value)
    assert "torch.where" in str(caught.value)
    assert list(tmp_path.iterdir()) == []
