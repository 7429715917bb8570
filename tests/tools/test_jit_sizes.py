"""jit frees the sizes that it sees change, and stays right where a model does not allow that."""

import pytest
import torch
from torch import nn

from firebrick.runtime.model import session_of
from firebrick.tools.jit import jitted
from firebrick.tools.jit.forms import Form, History
from firebrick.tools.jit.jitted import JitStats, jit
from tests.tools.test_jit import Function, agrees

GAIN = 1.0


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def attempts(monkeypatch):
    """Whether each program that was tried had a free size."""
    found, build = [], jitted.Specialisation

    def counted(*args):
        found.append(bool(args[-1].free))
        return build(*args)

    monkeypatch.setattr(jitted, "Specialisation", counted)
    return found


def test_a_size_is_freed_once_it_has_changed():
    fast = jit(Function(lambda x, mask: (x * mask[..., None]).softmax(1).mean(0)))

    def call(rows, length):
        agrees(fast, torch.randn(rows, length, 3), mask=torch.rand(rows, length) < 0.7)

    for length in (5, 7, 1, 32, 5, 19):
        call(2, length)
    assert fast.stats == JitStats(hits=4, misses=2)
    assert fast.stats.free == [{"x.shape[1] = mask.shape[1]": (1, 32)}]
    for rows, length in (3, 33), (1, 1), (16, 256), (2, 5):
        call(rows, length)
    assert fast.stats == JitStats(hits=7, misses=3)
    assert [list(each.values()) for each in fast.stats.free] == [[(1, 16), (1, 256)]]
    (entry,) = fast._cache.entries
    assert not session_of(entry.compiled._model).budget.poisons
    call(2, 0)
    call(2, 0)


def test_programs_grow_in_number_only_with_the_logarithm_of_the_sizes():
    history, forms = History((1, 1, 3)), [Form.fixed((1, 1, 3))]
    calls = [(n, n, 3) for n in range(1, 5000)] + [(n, 5000 - n, 3) for n in range(1, 5000)]
    for lengths in calls:
        if not forms[-1].takes(lengths):
            history.add(lengths)
            forms.append(history.form(lengths))
            assert forms[-1].takes(lengths) and forms[-1].covers(forms[-2])
            assert not forms[-2].covers(forms[-1])
    assert len(forms) == 6 and list(forms[-1].free) == [0, 1]


def test_a_table_of_positions_limits_the_bound():
    table = torch.randn(20, 3)
    fast = jit(Function(lambda x: x + table[: len(x)]))
    for length in (5, 9, 20, 2):
        agrees(fast, torch.randn(length, 3))
    assert fast.stats == JitStats(hits=2, misses=2)
    assert fast.stats.free == [{"x.shape[0]": (1, 20)}]
    with pytest.raises(RuntimeError, match="must match the size"):
        fast(torch.randn(21, 3))


class Counted:
    def __init__(self, x):
        self.values, self.count = x * 2, x.shape[0]


def test_a_size_inside_a_result_stays_fixed_and_is_not_tried_again(attempts, caplog):
    fast = jit(Function(Counted))
    for length in (2, 3, 3, 4, 4):
        assert fast(torch.ones(length)).count == length
    assert fast.stats == JitStats(hits=2, misses=3) and not fast.stats.free
    assert attempts == [False, True, False, False] and not caplog.records


@pytest.mark.slow
def test_only_the_size_that_the_model_fixes_stays_fixed(attempts):
    fast = jit(Function(lambda x: sum(x[:, t] * t for t in range(x.shape[1]))))
    for shape in (2, 3), (4, 5), (7, 5), (3, 4), (9, 4), (1, 5):
        agrees(fast, torch.randn(shape))
    assert fast.stats == JitStats(hits=3, misses=3) and len(attempts) == 4
    assert fast.stats.free == [{"x.shape[0]": (1, 16)}] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward", [lambda x: x.squeeze() + 1, lambda x: x * 2 if len(x) > 6 else -x]
)
def test_each_side_of_a_branch_on_a_size_gets_its_program(forward):
    fast = jit(Function(forward))
    for length in (3, 1, 4, 9, 1, 2, 6, 7, 16):
        agrees(fast, torch.randn(length, 2))
    assert fast.stats == JitStats(hits=6, misses=3)


def scaled(x):
    return x * GAIN


@pytest.mark.slow
def test_sees_a_setting_that_a_size_of_one_skips(monkeypatch):
    fast = jit(Function(lambda x: scaled(x) if len(x) > 1 else x))
    for length in (3, 1, 5):
        agrees(fast, torch.randn(length))
    assert fast.stats == JitStats(hits=1, misses=2)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    for length in (5, 1, 4):
        agrees(fast, torch.randn(length))


@pytest.mark.slow
def test_an_encoder_takes_any_rows_and_length():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(50, 16), nn.Embedding(24, 16)
            self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

        def forward(self, ids):
            x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
            return self.layer(x, src_key_padding_mask=ids == 0)

    fast = jit(Encoder().eval())
    for shape in (2, 6), (3, 9), (1, 1), (5, 24), (16, 7):
        agrees(fast, torch.randint(1, 50, shape))
    assert fast.stats == JitStats(hits=3, misses=2)
    with pytest.raises(IndexError, match="index out of range in self"):
        fast(torch.ones(1, 25, dtype=torch.int64))
