"""What the passes and lowering choose only for a GPU keeps eager's numbers, in a short chain."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from benchmarks.harness.workloads import nbeats
from firebrick.compile.events import observing
from firebrick.compile.ir.dispatches import concurrent_groups
from firebrick.compile.ir.kernel import Loop
from firebrick.compile.iree import native
from firebrick.compile.passes import chunked_loss
from firebrick.compile.pipeline import compile_recipe
from tests.support.compare import GPU, Functions, compiled


def column_slices(x, weight, bias):
    whole = F.linear(x, weight, bias)
    return (x - whole[:, :8]).tanh(), whole[:, 8:13] * 2


def overlapping_slices(x, weight):
    whole = x @ weight.T
    return whole[:, :9].sin(), whole[:, 8:].cos(), whole[1:3, 2:4]


def rows_of_one_tensor(x):
    return torch.stack([x[0].sin(), x[2] * x[3], x[::2, 1:].sum(0)[0] + x[1]], 1)


def overwritten_while_read(x, weight):
    """The second layer's input is read beside the kernel that could have taken its place."""
    hidden = (x @ weight.T).relu()
    return (hidden @ weight).sum(0), hidden.flip(1).exp(), hidden.cumsum(0)


def cases():
    torch.manual_seed(0)
    x, weight, bias = torch.randn(6, 8), torch.randn(13, 8) / 3, torch.randn(13)
    return {
        "column slices": (column_slices, x, weight, bias),
        "overlapping slices": (overlapping_slices, x, weight),
        "rows of one tensor": (rows_of_one_tensor, x),
        "overwritten while read": (overwritten_while_read, x, weight),
        "sums down columns": (lambda x: F.batch_norm(x, None, None, training=True), x),
    }


FUNCTIONS = Functions(cases(), targets=[GPU])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients_agree_with_eager(name):
    FUNCTIONS.check(name)


def test_a_loss_in_pieces_agrees_with_eager(monkeypatch):
    monkeypatch.setattr(chunked_loss, "PIECE_BYTES", 0)
    torch.manual_seed(0)
    inputs = torch.randn(200, 4), torch.randn(4, 24), torch.randint(24, (200,))
    case = lambda x, head, targets: F.cross_entropy(x @ head, targets), *inputs
    events = []
    with observing(events.append):
        Functions({"loss": case}, targets=[GPU]).check("loss")
    (chunked,) = (each.result for each in events if each.name == "chunked-loss")
    assert any(isinstance(each, Loop) for each in chunked.main)


class Caches(nn.Module):
    def __init__(self):
        super().__init__()
        for name in "abcd":
            self.register_buffer(name, torch.zeros(2, 5, 3))

    def forward(self, x, at, several):
        self.a.index_copy_(1, at, x[:, :1])
        self.b.index_copy_(1, at, x[:, 1:])
        self.c.index_add_(1, several, x)
        self.d.index_add_(1, several, -x)
        return x.sum()


def test_writes_that_share_a_launch_keep_their_own_places():
    def arguments(at, *several):
        return torch.randn(2, 2, 3), torch.tensor([at]), torch.tensor(several)

    eager, method = Caches(), firebrick.Method(Caches.forward, arguments(0, 1, 2))
    model = compiled(firebrick.Recipe(Caches(), methods={"write": method}), targets=[GPU])
    for each in arguments(4, 3, 3), arguments(1, 0, 3):
        eager(*each)
        model.methods["write"](*each)
    for name, value in model.state_dict().items():
        torch.testing.assert_close(torch.tensor(value), getattr(eager, name))


def test_a_step_waits_for_little_but_its_chain_of_matmuls(monkeypatch):
    monkeypatch.setattr(native, "needed_targets", lambda *_: [])
    work, events = nbeats(rows=4, lookback=16, horizon=4, hidden=8), []
    work.model.blocks = work.model.blocks[:3]
    optimizer = torch.optim.SGD(work.model.parameters(), 0.1)
    objective = firebrick.Objective(work.loss, work.batch, optimizer, micro_batches=False)
    with observing(events.append):
        compile_recipe(firebrick.Recipe(work.model, train=objective), [GPU])
    *_, last = (each.result for each in events if each.subject == "gradient.train.gpu")
    layers = sum(isinstance(each, nn.Linear) for each in work.model.modules())
    assert len(concurrent_groups(last.main)) == 2 * layers + 1
