"""torch.compile(backend="firebrick") against eager torch."""

import copy
import logging
import mmap
import os
import sys
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.harness.workloads import WORKLOADS
from firebrick.compile.lowering import context
from tests.support.backend import compiled, counting, gradients, like_eager

slow = pytest.mark.slow


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


class Mixed(nn.Module):
    """Has a buffer that it writes, a frozen weight, and weights on both sides of 64 KiB."""

    def __init__(self):
        super().__init__()
        self.wide, self.norm = nn.Linear(130, 128), nn.BatchNorm1d(128)
        self.frozen, self.side = nn.Linear(128, 3).requires_grad_(False), nn.Linear(128, 1)

    def forward(self, x):
        hidden = self.norm(self.wide(x)).tanh()
        return self.frozen(hidden), (self.side(hidden) * 0).sqrt(), hidden.argmax(1), x[1:].t()


def test_training_with_several_calls_alive_and_an_unused_output():
    def script(compile):
        model, seen = Mixed(), []
        run, optimizer = compile(model), torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            x, y = leaf(130, 6).t(), torch.randn(130, 6).t().requires_grad_()
            first, second = run(x), run(y)
            assert first[3].data_ptr() == x[1:].data_ptr()
            first[0].mul_(2)
            first[0].square().mean().backward(retain_graph=True)
            (first[0].mean() + second[0].sin().mean() + second[3].sum()).backward()
            optimizer.step()
            seen += [first, second, y.grad, gradients(model)]
        with pytest.raises(RuntimeError, match="second time"):
            first[0].sum().backward()
        return seen, model.state_dict()

    counts = like_eager(script)
    assert (counts.programs, counts.forward_calls, counts.backward_calls) == (1, 6, 9)


def test_free_sizes_and_numbers_in_inference():
    table = nn.Embedding(9, 4)

    def function(ids, total, scale):
        total += table(ids).mean((0, 1)) * scale
        query, key = (table(ids) + 1).chunk(2, -1)
        return query, key, ids.shape[1] * 2

    def script(compile):
        run, total, seen = compile(function, dynamic=True), torch.zeros(4), []
        with torch.no_grad():
            for rows, length in (3, 5), (2, 2), (7, 7), (3, 20):
                seen.append(run(torch.randint(9, (rows, length)), total, 0.5))
                assert seen[-1][1].data_ptr() == seen[-1][0].data_ptr() + 8
        return seen, total

    assert like_eager(script).programs == 1


def test_an_unsupported_op_runs_in_eager_with_one_warning(caplog):
    def script(compile):
        run, x = compile(lambda x: torch.linalg.eigvals(x * 2).abs().sum()), leaf(3, 3)
        for _ in range(3):
            run(x).backward()
        return x.grad

    with caplog.at_level(logging.WARNING):
        counts = like_eager(script, falls_back=True)
    (record,) = caplog.records
    assert "linalg_eig" in record.message and "test_backend.py" in record.message
    assert (counts.forward_calls, counts.eager_calls) == (0, 3)


@pytest.mark.parametrize(
    ("op", "kind"), [("sin", "output"), pytest.param("cos", "gradient", marks=slow)]
)
def test_wrong_code_is_never_used(monkeypatch, op, kind):
    def script(compile):
        run, x = compile(lambda x: x.sin()), leaf(5)
        for _ in range(2):
            run(x).sum().backward()
        return run(x), x.grad

    monkeypatch.setitem(context.RULES, getattr(torch.ops.aten, op).default, lambda _, out, x: x)
    (reason,) = like_eager(script, falls_back=True).reasons
    assert f"{kind} 0 does not equal eager" in reason


@slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_each_workload_is_one_graph_that_trains_like_eager(name):
    def script(compile):
        work, losses = WORKLOADS[name](rows=4), []
        loss, optimizer = compile(work.loss), torch.optim.SGD(work.model.parameters(), 0.01)
        for _ in range(4):
            optimizer.zero_grad()
            losses.append(loss(work.model, *work.batch))
            losses[-1].backward()
            optimizer.step()
        return losses

    counts = like_eager(script, rtol=2e-3)
    assert (counts.programs, counts.backward_calls) == (1, 4)


@slow
def test_graph_breaks_with_writes_and_views_across_them():
    def function(x, weight):
        y = (x @ weight).transpose(0, 1)
        first, rest = y[:1], y.detach()[:2]
        torch._dynamo.graph_break()
        first.mul_(2)
        torch._dynamo.graph_break()
        with torch.no_grad():
            total = rest.sum()
            torch._dynamo.graph_break()
            total = total + 1
        if total > -100:
            y.relu_()
        return y.t().view(-1) * total

    def script(compile):
        run, x, weight = compile(function), leaf(4, 3), leaf(3, 5)
        result = run(x, weight)
        result.sin().sum().backward()
        return result, x.grad, weight.grad

    assert like_eager(script).forward_calls >= 4


@slow
@pytest.mark.parametrize("how", ["automatic", "dynamic", "marked"])
def test_bounds_grow_with_the_sizes(how):
    def script(compile):
        layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
        positions, seen = nn.Parameter(torch.randn(100, 8)), []

        def function(x):
            return layer(x + positions[: x.shape[1]]).flatten(0, 1).square() / x.shape[1] ** 0.5

        run = compile(function, dynamic=True if how == "dynamic" else None)
        for length in 3, 5, 4, 9, 2, 70, 99, 6:
            x = leaf(3 if how != "dynamic" else 2, length, 8)
            if how == "marked":
                torch._dynamo.mark_dynamic(x, 1)
            seen.append(run(x))
            seen[-1].sum().backward()
            seen.append(x.grad)
        return seen, gradients(layer), positions.grad

    assert like_eager(script, atol=1e-4).programs == (3 if how == "automatic" else 2)


@slow
def test_numbers_that_change_do_not_compile_again():
    def script(compile):
        run = compile(lambda x, scale, step: (x * scale + step, scale * 2, step + 1), dynamic=True)
        x = leaf(4)
        results = [run(x, 0.1 * step, step) for step in range(2, 13)]
        sum(result[0].sum() for result in results).backward()
        assert {tuple(map(type, each[1:])) for each in results} == {(float, int)}
        return results, x.grad

    assert like_eager(script).programs == 2


@slow
def test_a_graph_that_needs_a_fixed_float_gets_a_few_programs_and_then_runs_in_eager():
    def script(compile):
        run = compile(lambda x, power: torch.linalg.vector_norm(x, power), dynamic=True)
        return [run(torch.rand(4), 1.5 + step) for step in range(10)]

    counts = like_eager(script, falls_back=True)
    assert (counts.programs, counts.forward_calls, counts.eager_calls) == (8, 8, 2)


@slow
def test_dropout_follows_torchs_seed_and_its_gradient_has_the_same_mask():
    x = torch.ones(4000, requires_grad=True)
    with counting() as counts:
        run = compiled(lambda x: F.dropout(x, 0.25))
        torch.manual_seed(1)
        first, second = run(x), run(x)
        torch.manual_seed(1)
        assert torch.equal(run(x), first) and not torch.equal(first, second)
        assert abs((first == 0).float().mean() - 0.25) < 0.03
        assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
        outer = checkpoint(run, x, use_reentrant=False)
        assert torch.equal(torch.autograd.grad(outer.sum(), x)[0], outer)
    assert counts.backward_calls == 2 and not counts.eager_calls


@slow
@pytest.mark.parametrize("where", ["outside", "inside", "weights"])
def test_bfloat16(where):
    def script(compile):
        model, x = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4)), torch.randn(6, 8)
        if where == "weights":
            result = compile(model.bfloat16())(x.bfloat16())
        elif where == "inside":
            result = compile(torch.autocast("cpu")(model.forward))(x)
        else:
            with torch.autocast("cpu"):
                result = compile(model)(x)
        result.float().square().mean().backward()
        return result, gradients(model)

    like_eager(script, rtol=0.03, atol=0.01)


@slow
def test_layouts_and_addresses_may_be_anything():
    def script(compile):
        conv = nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
        run, seen = compile(lambda x, shift: conv(x + shift)), []
        for start in 0, 1, 16:
            conv.bias.data = torch.randn(40)[start : start + 8]
            x = torch.randn(2, 9, 20, 3)[:, :, ::2].permute(0, 3, 1, 2)
            seen.append(run(x, torch.randn(1).expand(10)))
            seen[-1].backward(torch.randn(1).expand(2, 8, 7, 8))
        return seen, seen[0].stride(), gradients(conv), conv.weight.grad.stride()

    like_eager(script, atol=1e-4)


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what an address maps")
def test_a_weight_leaves_its_checkpoints_map_only_if_nothing_else_views_it(tmp_path):
    (path := tmp_path / "weights").write_bytes(torch.ones(64).numpy().tobytes())
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    own, viewed = (
        torch.frombuffer(mapped, dtype=torch.float32, count=4, offset=n) for n in (4, 24)
    )
    array = np.ones(32, np.float32)
    borrowed = array[1:5] if (array.ctypes.data + 4) % 64 else array[2:6]
    weights = [nn.Parameter(each) for each in (own, viewed, torch.from_numpy(borrowed))]
    del own
    with counting() as counts, torch.no_grad():
        run = compiled(lambda: weights[0] + weights[1] + weights[2])
        assert run().tolist() == [3] * 4
        viewed += 1
        borrowed += 2
        assert run().tolist() == [6] * 4
    assert [each.data_ptr() % 64 == 0 for each in weights] == [True, False, False]
    assert counts.forward_calls == 2


@slow
def test_large_tensors_keep_their_values_while_anything_holds_them():
    def script(compile):
        layer, kept = nn.Linear(512, 512), []
        run = compile(lambda x: layer(x).tanh())
        for _ in range(7):
            layer.zero_grad()
            result = run(torch.randn(512, 512))
            result.backward(torch.randn(512, 512).t() / 512)
            kept += [result.detach()[3:], layer.weight.grad.numpy()]
        return kept

    like_eager(script)


@slow
def test_a_gradient_becomes_the_parameters_without_a_copy():
    layer, addresses = nn.Linear(256, 256), []
    layer.weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    with counting() as counts:
        run = compiled(layer)
        for _ in range(3):
            layer.zero_grad()
            run(torch.ones(2, 256)).sum().backward()
    assert addresses[1:] == [layer.weight.grad.data_ptr()] * 2 and counts.backward_calls == 3


@slow
def test_a_weight_that_changes_before_the_backward_pass_is_an_error():
    layer = nn.Linear(3, 3)
    with counting() as counts:
        result = compiled(layer)(leaf(2, 3))
        with torch.no_grad():
            layer.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()
    assert counts.forward_calls == 1


@slow
def test_a_large_buffer_that_was_cloned_may_change_before_the_backward_pass():
    def script(compile):
        queue, x = torch.randn(512, 512), leaf(2, 512)
        result = compile(lambda x: x @ queue.clone())(x)
        queue.zero_()
        result.sum().backward()
        return x.grad

    like_eager(script, atol=1e-4)


@slow
def test_a_graph_may_write_to_a_transposed_parameter():
    def script(compile):
        weight = nn.Parameter(torch.randn(3, 4).t())

        def function(x):
            with torch.no_grad():
                weight.clamp_(-0.5, 0.5)
            weight.data[0] += 1
            return x @ weight

        compile(function)(x := leaf(2, 4)).square().sum().backward()
        return weight, weight.grad, x.grad

    like_eager(script)


@slow
def test_a_gradient_penalty_runs_its_second_derivative_in_eager():
    def script(compile):
        critic = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Tanh())
        run, x = compile(critic), leaf(5, 4)
        (slope,) = torch.autograd.grad(run(x * critic[0].bias).sum(), x, create_graph=True)
        slope.square().sum().backward()
        return gradients(critic), critic.state_dict()

    (reason,) = like_eager(script, falls_back=True).reasons
    assert "differentiated" in reason


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


@slow
@pytest.mark.parametrize(
    ("function", "falls_back"),
    [
        (lambda x: Reversed.apply(x * 2).sin(), False),
        (lambda x: Reversed.apply(x), True),
        (lambda x: checkpoint(lambda y: y.sin().exp(), x, use_reentrant=False) * x, False),
        (lambda x: torch.fft.rfft(x).abs(), False),
        (lambda x: x.double()[:0].sum() + x.double().cumsum(0), False),
    ],
    ids=["custom", "custom_view", "checkpoint", "complex", "empty"],
)
def test_gradients(function, falls_back):
    def script(compile):
        result = compile(function)(x := leaf(6))
        result.square().sum().backward()
        return result, x.grad

    like_eager(script, falls_back=falls_back)


@slow
def test_inputs_that_overlap_see_each_others_writes():
    def function(a, b):
        a.add_(1)
        return b * 2

    def script(compile):
        run, x = compile(function), torch.arange(8.0)
        return run(x[:4], x[4:]), run(x[:4], x[2:6]), x

    counts = like_eager(script, falls_back=True)
    assert (counts.forward_calls, counts.eager_calls) == (1, 1)


@slow
def test_an_index_out_of_range_raises_torchs_error_and_the_next_call_is_compiled():
    table = nn.Embedding(4, 2)
    with counting() as counts, torch.inference_mode():
        run = compiled(lambda ids: table(ids) + 1)
        for _ in range(2):
            with pytest.raises(IndexError, match="index out of range in self"):
                run(torch.tensor([4]))
            assert torch.equal(run(torch.tensor([3])), table.weight[3:] + 1)
    assert counts.forward_calls == 2 and not counts.reasons


@slow
def test_a_whole_step_with_backward_and_an_optimizer_inside():
    def script(compile):
        model = nn.Linear(4, 3)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)

        def step(x):
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            return loss

        run = compile(step)
        return [run(torch.randn(5, 4)) for _ in range(4)], model.state_dict()

    assert like_eager(script).backward_calls == 4


@slow
def test_threads_and_a_forked_process_share_a_graph():
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh())
    inputs, found = torch.randn(4, 256, 256), {}

    def work(number):
        for _ in range(20):
            found[number] = torch.autograd.grad(run(inputs[number]).sum(), model[0].bias)

    with counting() as counts:
        run = compiled(copy.copy(model))
        work(0)
        threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        expected = run(inputs[0]).detach().numpy()
        if not (child := os.fork()):
            os._exit(int((run(inputs[0]).detach().numpy() != expected).any()))
    assert os.waitpid(child, 0)[1] == 0 and counts.backward_calls == 100
    for number, x in enumerate(inputs):
        expected = torch.autograd.grad(model(x).sum(), model[0].bias)
        torch.testing.assert_close(found[number], expected)


def test_options_are_refused():
    with pytest.raises(Exception, match="takes no options"):
        compiled(lambda x: x + 1, options={"max_autotune": True})(torch.ones(1))
