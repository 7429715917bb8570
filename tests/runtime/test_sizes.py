import itertools
import json
import operator
import random

import pytest

from firebrick.runtime import sizes
from firebrick.runtime.sizes import Dim, Size, UndecidedError, always, bound, limits

DIMS = Dim("rows", 1, 6, 0), Dim("length", 2, 23, 1)
ROWS, LENGTH = map(Size.of, DIMS)
CALLS = list(itertools.product(*(range(dim.low, dim.high + 1) for dim in DIMS)))


def random_size(rng, depth, dims=DIMS):
    """A size, and its value in every call by plain arithmetic."""
    if not depth:
        if rng.random() < 0.4:
            return (number := rng.randint(-4, 9)), [number] * len(CALLS)
        slot = rng.randrange(2)
        return Size.of(dims[slot]), [call[slot] for call in CALLS]
    a, first = random_size(rng, depth - 1, dims)
    b, second = random_size(rng, rng.randrange(depth), dims)
    pairs = [(op, op) for op in (operator.add, operator.sub, operator.mul)]
    pairs += [(sizes.minimum, min), (sizes.maximum, max)]
    if min(second) > 0:
        pairs += [(op, op) for op in (operator.floordiv, operator.mod)] * 3
    ours, plain = rng.choice(pairs)
    return ours(a, b), list(map(plain, first, second))


@pytest.mark.parametrize("seed", range(4))
def test_arithmetic_agrees_with_integers_in_every_call(seed):
    rng = random.Random(seed)
    for _ in range(100):
        size, values = random_size(rng, 4)
        assert [sizes.evaluate(size, call) for call in CALLS] == values, size
        assert limits(size) == (min(values), max(values)), size
        assert isinstance(size, int) == (len(set(values)) == 1), size
        assert sizes.decode(json.loads(json.dumps(sizes.encode(size)))) == size
        assert not any(value % (sizes.multiple_of(size) or 1) for value in values)


def test_sizes_are_equal_if_they_are_in_every_call():
    assert LENGTH // 2 + (LENGTH + 1) // 2 == LENGTH
    assert len({sizes.minimum(LENGTH, 3), LENGTH - sizes.maximum(LENGTH - 3, 0)}) == 1
    assert ROWS * (LENGTH - 1) * 8 // (2 * LENGTH - 2) == 4 * ROWS
    assert ROWS * 8 % 4 == 0
    assert LENGTH != ROWS


def test_dimensions_that_differ_only_in_name_keep_their_names():
    rows, packs = (sizes.Size.of(sizes.Dim(name, 1, 16, 0)) for name in ("rows", "packs"))
    assert (str(2 * rows + 1), str(2 * packs + 1)) == ("2*rows + 1", "2*packs + 1")


def test_an_order_that_depends_on_the_call_is_not_guessed():
    assert LENGTH > 1 and LENGTH <= 23 and bound(ROWS * LENGTH) == 138
    assert not always(ROWS, operator.le, LENGTH)
    with pytest.raises(UndecidedError, match="compares length with 16"):
        assert LENGTH > 16
    with pytest.raises(UndecidedError, match="2\\*length \\+ 1 is free"):
        range(2 * LENGTH + 1)


def test_ranges_too_large_to_search_are_still_bounded_closely():
    rows, length = Size.of(Dim("rows", 1, 4096, 0)), Size.of(Dim("length", 1, 10**7, 1))
    assert limits(rows * length % 1024) == (0, 1023)
    assert limits(sizes.minimum(length, 3) * rows) == (1, 3 * 4096)
    assert limits(length % rows)[0] == 0
    assert limits(length - (length + 1) // 2 * 2) == (-1, 0)


def test_a_range_that_is_not_searched_holds_every_value(monkeypatch):
    monkeypatch.setattr(sizes, "_MOST_COMBINATIONS", 4)
    dims = [dim._replace(name=f"unsearched {dim.name}") for dim in DIMS]
    rng = random.Random(0)
    for _ in range(200):
        size, values = random_size(rng, 3, dims)
        assert [sizes.evaluate(size, call) for call in CALLS] == values, size
        assert limits(size)[0] <= min(values) and max(values) <= bound(size), size


def test_a_minimum_and_a_remainder_are_written_as_a_model_would():
    assert [str(sizes.minimum(LENGTH, 10)), str(LENGTH % 4)] == ["min(length, 10)", "(length % 4)"]


def test_a_size_names_only_the_dimensions_that_affect_it():
    """Otherwise an equal size from one program could bring its dimensions into another."""
    size = ROWS * LENGTH // (4 * ROWS)
    assert size == LENGTH // 4 and sizes.dims_of(size) == [DIMS[1]]
    side = Size.of(Dim("side", 1, 5000, 2))
    assert sizes.dims_of(side * LENGTH // (side * LENGTH * ROWS) + 1 // ROWS, 1 // ROWS) == [
        DIMS[0]
    ]
