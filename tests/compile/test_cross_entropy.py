"""Cross-entropy over a vocabulary: in pieces of rows, with tied embeddings, against eager."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from firebrick.compile.passes import chunked_loss
from tests.support.compare import Functions, compiled, scratch_size

torch.manual_seed(0)
WORDS = 53
WEIGHTS = torch.rand(WORDS)
X, HEAD, BIAS = torch.randn(4, 17, 5), torch.randn(WORDS, 5), torch.randn(WORDS)
TOKENS = torch.randint(WORDS, (4, 17))
TARGETS = TOKENS.roll(1, 1).where(torch.rand(4, 17) < 0.8, -100)


def flat(x, head, targets, bias=None, **options):
    return F.cross_entropy(F.linear(x, head, bias).flatten(0, 1), targets.flatten(), **options)


def shifted(x, head, tokens):
    return F.cross_entropy((x @ head.T)[:, :-1].reshape(-1, WORDS), tokens[:, 1:].reshape(-1))


def capped(x, head, targets):
    return F.cross_entropy((3 * (x @ head.T / 3).tanh()).mT, targets, reduction="none")


def distilled(x, head):
    teacher = (x.flip(1) @ head.T).detach().softmax(-1)
    return F.kl_div((x @ head.T).log_softmax(-1), teacher, reduction="sum")


def by_hand(x, head, targets):
    return F.nll_loss((x @ head.T).log_softmax(-1).flatten(0, 1), targets.flatten())


LOSSES = {
    "with bias": (flat, X, HEAD, TARGETS, BIAS),
    "prime rows": (
        partial(flat, reduction="sum"),
        torch.randn(1, 257, 5),
        HEAD,
        torch.randint(WORDS, (257,)),
    ),
    "weighted": (partial(flat, weight=WEIGHTS, label_smoothing=0.2), X, HEAD, TARGETS),
    "tied": (
        lambda head, tokens: flat(F.embedding(tokens, head), head, tokens.flip(1)),
        HEAD,
        TOKENS,
    ),
    "shifted": (shifted, X, HEAD, TOKENS),
    "capped": (capped, X, HEAD, TARGETS),
    "distilled": (distilled, X, HEAD),
    "by hand": (by_hand, X, HEAD, TARGETS),
    "root": (lambda *args: flat(*args).sqrt(), X, HEAD, TARGETS),
}
FUNCTIONS = Functions(LOSSES)


@pytest.fixture(scope="module")
def in_pieces():
    """FUNCTIONS compiles once, so whichever test comes first must have small pieces."""
    with mock.patch.object(chunked_loss, "PIECE_BYTES", 0):
        return FUNCTIONS.model


@pytest.mark.parametrize("name", FUNCTIONS)
def test_pieces_give_eagers_loss_and_gradients(name, in_pieces):
    FUNCTIONS.check(name, atol=1e-4)


def test_logits_this_small_are_in_pieces_only_under_the_lowered_threshold(monkeypatch):
    function, inputs = FUNCTIONS.cases["prime rows"]
    methods = {"loss": firebrick.Method(lambda _, *given: function(*given), inputs)}
    whole = scratch_size(recipe := firebrick.Recipe(nn.Identity(), methods=methods))
    monkeypatch.setattr(chunked_loss, "PIECE_BYTES", 0)
    assert scratch_size(recipe) < whole / 2


def test_with_every_target_ignored_the_loss_is_nan_and_the_gradients_zero(in_pieces):
    _, x, head, targets, bias = LOSSES["with bias"]
    loss, *gradients = in_pieces.methods["with bias"](x, head, targets * 0 - 100, bias)
    assert loss != loss and [gradient.any() for gradient in gradients] == [False] * 3


@pytest.mark.parametrize("target", [-1, WORDS])
def test_a_target_outside_the_vocabulary_is_an_error(target, in_pieces):
    with pytest.raises(IndexError, match=f"from 0 to {WORDS - 1}"):
        in_pieces.methods["weighted"](X, HEAD, TARGETS.index_fill(1, torch.tensor(16), target))


@pytest.mark.parametrize("name", [name for name in LOSSES if name not in ("prime rows", "root")])
def test_a_large_vocabulary_never_needs_its_whole_logits(name, monkeypatch):
    rows, words = (32, 32), 256_000
    monkeypatch.setitem(globals(), "WORDS", words)
    function, *examples = LOSSES[name]
    if name == "weighted":
        function = partial(function, weight=torch.ones(words))
    module, integers = nn.ParameterList(), torch.zeros(rows, dtype=torch.int64)
    shapes = {X.shape: (*rows, 5), HEAD.shape: (words, 5), BIAS.shape: (words,)}
    module.extend(torch.zeros(shapes[x.shape]) for x in examples if x.is_floating_point())

    def loss(module, integers):
        floats = iter(module)
        return function(
            *(next(floats) if x.is_floating_point() else integers for x in examples)
        ).sum()

    objective = firebrick.Objective(loss, (integers,), torch.optim.SGD(module.parameters()))
    assert (
        scratch_size(firebrick.Recipe(module, train=objective)) < integers.numel() * words * 4 / 4
    )


@pytest.mark.parametrize("words", [50_000, 256_000], ids=["fused by rows", "too long for that"])
def test_a_piece_of_logits_becomes_its_own_gradient(words):
    head = nn.Linear(8, words, bias=False)
    x, targets = torch.randn(48, 8), torch.randint(words, (48,))

    def loss(head, x, targets):
        return F.cross_entropy(head(x), targets)

    objective = firebrick.Objective(loss, (x, targets), torch.optim.SGD(head.parameters()))
    model = compiled(recipe := firebrick.Recipe(head, train=objective))
    assert scratch_size(recipe) < 1.5 * chunked_loss.PIECE_ROWS[0] * words * 4
    (expected := loss(head, x, targets)).backward()
    actual = model.gradients(x, targets)
    assert actual.loss == pytest.approx(expected.item())
    # Outside the targets' rows, the gradient is about 1e-6.
    torch.testing.assert_close(
        torch.tensor(actual.gradients["weight"]), head.weight.grad, rtol=1e-4, atol=1e-10
    )
