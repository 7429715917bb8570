"""The backend on the problems that are easy to get wrong, with and without dynamic sizes."""

import pytest

from tests.support.backend import gradients, like_eager
from tests.support.cases import CASES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])
@pytest.mark.parametrize("name", CASES)
def test_gives_eagers_losses_gradients_and_buffers(name, dynamic):
    def script(compile):
        case, seen = CASES[name](), []
        loss = compile(case.loss, dynamic=dynamic)
        for step in range(2):
            seen.append(loss(case.model, case.batch(step)))
            seen[-1].backward()
        # The first call's comparison with eager, on the same draws, is what holds a random case.
        return [] if case.stochastic else (seen, gradients(case.model), case.model.state_dict())

    like_eager(script, atol=1e-4, falls_back=name == "gradient_penalty")
