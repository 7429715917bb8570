"""The cases, the zoo and a Llama give eager torch's results and gradients on the stand-in."""

import pytest

import firebrick
from firebrick.runtime.format.brick import read_brick
from tests.support.gpu_models import CASES, OTHERS, ZOO, build

pytestmark = pytest.mark.standin


def assert_meets_goldens(recipe, folder):
    path = build(recipe, folder / "model.brick")
    with firebrick.load(path, device="cuda") as model:
        report = model.check()
    assert report.ok and report.comparisons, report.summary()
    return read_brick(path).manifest["goldens"]["missing"]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", CASES)
def test_a_case(name, tmp_path):
    assert not assert_meets_goldens(CASES[name](), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_a_model_of_the_zoo(name, tmp_path):
    assert not assert_meets_goldens(ZOO[name](), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_a_llama_or_a_workload(name, tmp_path):
    assert not assert_meets_goldens(OTHERS[name](), tmp_path)
