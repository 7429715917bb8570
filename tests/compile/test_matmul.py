"""The generated matmul, over seeded odd sizes, every transposition and every tile."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import firebrick
from firebrick.compile.iree import compiler
from firebrick.compile.pipeline import compile_recipe
from firebrick.runtime.format.brick import module_name
from tests.support.compare import TILES, Functions, compiled, use_tile

# Sizes that split K, the columns and the rows among workgroups, each with a remainder.
LARGE = [(67, 1031, 83), (301, 77, 530), (1100, 601, 5), (2, 2, 2), (1, 700, 45), (45, 700, 1)]


def matmul(flip_a, flip_b, flip_result):
    def run(a, b):
        result = (a.mT if flip_a else a) @ (b.mT if flip_b else b)
        return result.mT if flip_result else result

    return run


def cases(seed):
    generator, numbers = torch.Generator().manual_seed(seed), random.Random(seed)

    def whole(*shape):
        """Small integers, so that any order of summing is exact."""
        return torch.randint(-4, 5, shape, generator=generator).float()

    small = [tuple(numbers.randint(2, 70) for _ in range(3)) for _ in range(8)]
    flips = list(itertools.product([False, True], repeat=3))
    found = {}
    for (m, k, n), flip in zip(small + LARGE, flips + numbers.sample(flips, 6), strict=True):
        a, b = whole(*((k, m) if flip[0] else (m, k))), whole(*((n, k) if flip[1] else (k, n)))
        found[f"{m}x{k}x{n} {flip}"] = (matmul(*flip), a, b)
    return found | {
        "batched": (lambda a, b: a @ b.mT, whole(5, 13, 21), whole(5, 19, 21)),
        "broadcast": (lambda a, b: a @ b, whole(13, 21), whole(3, 21, 19)),
        "strided": (lambda a, b: a[1::2, ::3] @ b.flip(0)[:, 1::2], whole(21, 33), whole(11, 41)),
        "epilogue": (
            lambda a, b, c: F.linear(a, b, c).relu() * a,
            whole(9, 37),
            whole(37, 37),
            whole(37),
        ),
        "epilogue in registers, and a partial panel": (
            lambda a, b, c: F.linear(a, b, c).relu() * a,
            whole(23, 83),
            whole(83, 83),
            whole(83),
        ),
        "float64": (lambda a, b: a @ b.mT, whole(15, 523).double(), whole(27, 523).double()),
        "dot products": (lambda a, b: a[:, 1:] @ b.mT, whole(29, 1604), whole(53, 1603)),
        "read in place": (lambda a, b: a @ b[:-1, 3:78], whole(29, 530), whole(531, 80)),
        "deep and narrow": (lambda a, b: a.mT @ b, whole(777, 83), whole(777, 7)),
        "aliasing rows": (lambda a, b: a[:, 3:1020] @ b.mT, whole(41, 1024), whole(75, 1017)),
        "uneven aliasing rows": (
            lambda a, b: torch.einsum("ijk,kl->ijl", a[:, :7], b),
            whole(5, 8, 1024),
            whole(1024, 19),
        ),
        "padded rows": (
            lambda a, b: (lambda wide: (wide @ b.mT, wide[1:].mT @ a[1:], wide[:, 5:900].sum(1)))(
                (a @ b).relu()
            ),
            whole(40, 3),
            whole(3, 1024),
        ),
        "three vectors across": (lambda a, b: a @ b.mT, whole(41, 19), whole(72, 19)),
        "empty K": (lambda a, b: a @ b, whole(3, 0), whole(0, 4)),
    }


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.sampled(2)
def test_every_tile_is_exact(tile, monkeypatch):
    use_tile(tile, monkeypatch)
    functions = Functions(cases(TILES.index(tile)), gradients=False)
    for name in functions:
        functions.check(name, rtol=0, atol=0)


def test_each_tile_that_the_tests_choose_reaches_the_kernels(monkeypatch):
    recipe, texts = firebrick.Recipe(torch.nn.Linear(301, 530), (torch.ones(77, 301),)), set()
    monkeypatch.setattr(compiler, "compile_module", lambda text, *_, **__: texts.add(text) or b"0")
    for tile in TILES:
        with monkeypatch.context() as patch:
            use_tile(tile, patch)
            compile_recipe(recipe, ["cpu"])
    assert len(texts) == len(TILES)


def test_every_target_compiles_and_load_picks_one_that_runs():
    module, x = torch.nn.Sequential(torch.nn.Linear(37, 53), torch.nn.GELU()), torch.randn(19, 37)
    objective = firebrick.Objective(
        lambda m, x: m(x).sum(), (x,), torch.optim.Adam(module.parameters())
    )
    brick = compile_recipe(firebrick.Recipe(module, (x,), objective), TILES)
    assert len({bytes(brick.attachments[module_name(tile)].data) for tile in TILES}) == len(TILES)
    model = firebrick.Model(brick, threads=1)
    torch.testing.assert_close(torch.from_numpy(model.predict(x)), module(x))


def test_results_do_not_depend_on_the_thread_count():
    recipe = firebrick.Recipe(torch.nn.Linear(700, 300), (x := torch.randn(150, 700),))
    assert len({compiled(recipe, threads).predict(x).tobytes() for threads in (1, 2, 5)}) == 1
