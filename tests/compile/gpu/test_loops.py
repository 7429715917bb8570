"""Scans that a GPU runs as one kernel, forward and backward, against eager."""

import numpy as np
import pytest
import torch
from torch import nn

import firebrick
from tests.compile.test_loop_kernels import CASES, INPUTS, MODEL, linear_recurrence, with_gradients
from tests.support.compare import compiled
from tests.support.cuda import counted
from tests.support.gpu_kernels import assert_coalesced, on_each_target


def recurrent(model, x):
    return model(x)[0]


def checked_launches(module, function, calls, target="sm_80", free=None):
    """Compares each call with eager, and returns the launches of the last."""
    both = with_gradients(function)
    method = firebrick.Method(both, calls[0], dynamic_shapes=free)
    model = compiled(firebrick.Recipe(module, methods={"run": method}), targets=[target])
    for inputs in calls:
        with counted() as counts:
            actual = model.methods["run"](*inputs)
        for ours, wanted in zip(actual, both(module, *inputs), strict=True):
            scale = wanted.abs().max().item()
            np.testing.assert_allclose(ours, wanted.detach(), rtol=0, atol=2e-5 * scale)
    for ours, again in zip(actual, model.methods["run"](*inputs), strict=True):
        np.testing.assert_array_equal(ours, again)
    return counts.launches


@on_each_target
def test_an_lstm_reads_its_weights_once_for_each_sequence(target):
    torch.manual_seed(0)
    steps, rows, module = 30, 3, nn.LSTM(8, 64)
    launches = checked_launches(module, recurrent, [[torch.randn(steps, rows, 8)]], target)
    loops = [each for each in launches if each.grid[0] == rows and each.barriers >= steps * rows]
    assert len(launches) < steps and len(loops) == 2
    for each in loops:
        assert each.load_bytes < 2 * rows * module.weight_hh_l0.nbytes
        assert each.barriers <= rows * (2 * steps + 4)
    assert_coalesced(loops)


@on_each_target
def test_a_recurrence_of_free_length_has_a_thread_for_each_channel(target):
    rows, length = torch.export.Dim("rows", max=9), torch.export.Dim("length", max=99)
    calls = [list(torch.rand(2, *shape, 40)) for shape in [(3, 5), (1, 1), (7, 43)]]
    free = [{0: rows, 1: length}] * 2
    launches = checked_launches(nn.Identity(), linear_recurrence, calls, target, free)
    assert len(launches) < 20 and not any(each.barriers for each in launches)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_70"])
@pytest.mark.parametrize("name", CASES)
def test_a_loop_is_one_kernel(name, target):
    assert len(checked_launches(MODEL, CASES[name][0], [INPUTS[name]], target)) < 41


@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "is_fused"), [(5, True), (128, True), (512, False)])
def test_larger_weights_are_read_again_or_left_to_launches(hidden, is_fused):
    calls = [[torch.randn(20, rows, 3)] for rows in (2, 1, 5)]
    free = [{1: torch.export.Dim("rows", max=8)}]
    launches = checked_launches(nn.GRU(3, hidden), recurrent, calls, free=free)
    assert (len(launches) < 40) == is_fused
