"""A jitted training function leaves what eager leaves."""

import copy
import io
import math
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import firebrick
from tests.support.loops import as_in_eager, batch, counts, small
from tests.support.optimizers import Lamb, ScheduleFree

slow = pytest.mark.slow


def test_a_step_changes_torchs_own_state_and_follows_what_happens_between_calls():
    def script(jit):
        model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Dropout(0.3))
        model.append(nn.Linear(6, 2))
        optimizer = optim.AdamW(model.parameters(), 0.01, fused=True)
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12)

        @jit
        def step(x, y):
            optimizer.zero_grad()
            out = model(x + 0.1 * torch.randn_like(x))
            loss = F.mse_loss(out, y)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss.item(), {"norm": norm, "out": out, "lr": optimizer.param_groups[0]["lr"]}

        weight, held = model[0].weight, []
        for number in range(9):
            address, version = weight.data_ptr(), weight._version
            yield step(*batch()), model, optimizer
            assert weight.data_ptr() == address
            assert weight._version > version or not hasattr(step, "stats")
            scheduler.step()
            held += [weight.grad, model[3].bias.grad.view(-1)] * (number == 1)
            if number == 2:
                torch.save([model.state_dict(), optimizer.state_dict()], saved := io.BytesIO())
                yield model.eval()(batch()[0])
                model.train()
            if number == 5:
                states = torch.load(io.BytesIO(saved.getvalue()))
                model.load_state_dict(states[0])
                optimizer.load_state_dict(states[1])
            if number == 6:
                weight.data = weight.data.t().contiguous().t()
                optimizer.state[weight]["exp_avg"] = torch.zeros(6, 4)
                optimizer.param_groups[0]["fused"] = False
        yield held

    assert counts(as_in_eager(script)) == (8, 1, 0)


def test_accumulation_on_a_growing_counter_needs_a_program_for_each_branch_only():
    def script(jit):
        model = nn.Linear(4, 2)
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @jit
        def step(data, i):
            loss = F.mse_loss(model(data["x"]), data["y"]) / 2
            loss.backward()
            if (i + 1) % 2 == 0:
                for group in optimizer.param_groups:
                    group["lr"] = 0.1 * (1 + math.cos(math.pi * float(i) / 40))
                optimizer.step()
                optimizer.zero_grad()
            return float(loss) * 2, i + 1

        for i in range(24):
            yield step(dict(zip("xy", batch(), strict=True)), i), model, optimizer

    assert counts(as_in_eager(script)) == (22, 2, 0)


def test_a_gan_with_two_optimizers_and_several_backward_passes():
    def script(jit):
        g = nn.Sequential(
            nn.Linear(3, 6, bias=False), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 4)
        )
        d = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 6)), nn.LeakyReLU(), nn.Linear(6, 1))
        for_g, for_d = (optim.Adam(each.parameters(), 0.01, (0.5, 0.999)) for each in (g, d))

        @jit
        def step(real):
            label = torch.full((real.size(0), 1), 1.0)
            d.zero_grad()
            on_real = F.binary_cross_entropy_with_logits(d(real), label)
            on_real.backward()
            fake = g(torch.randn(real.size(0), 3))
            on_fake = F.binary_cross_entropy_with_logits(d(fake.detach()), label.fill_(0))
            on_fake.backward()
            for_d.step()
            g.zero_grad()
            d.requires_grad_(False)
            fooling = F.binary_cross_entropy_with_logits(d(fake), label.fill_(1))
            fooling.backward()
            d.requires_grad_(True)
            for_g.step()
            return on_real + on_fake, fooling.item(), fake

        for _ in range(6):
            yield step(batch()[0]), g, d, for_g, for_d, d[0].weight

    assert counts(as_in_eager(script))[::2] == (5, 0)


@slow
def test_a_critic_that_steps_twice_with_a_gradient_penalty_and_clamped_weights():
    def script(jit):
        critic = small()
        optimizer = optim.RMSprop(critic.parameters(), 0.01, momentum=0.5)

        @jit
        def step(x):
            for _ in range(2):
                optimizer.zero_grad(set_to_none=False)
                mixed = (x * torch.rand(len(x), 1)).requires_grad_()
                (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
                loss = critic(x).mean() + (slope.norm(dim=1) - 1).square().mean()
                loss.backward()
                nn.utils.clip_grad_value_(critic.parameters(), 0.3)
                optimizer.step()
                for p in critic.parameters():
                    p.data.clamp_(-0.4, 0.4)
            return loss

        for _ in range(4):
            yield step(batch()[0]), critic, optimizer

    assert counts(as_in_eager(script)) == (2, 2, 0)


@slow
@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_that_the_function_adds_up_and_its_caller_applies(set_to_none):
    def script(jit):
        model = small()
        optimizer = optim.Adam(model.parameters(), 0.01)

        @jit
        def backward(model, x, y):
            F.mse_loss(model(x), y).backward()

        for i in range(9):
            yield backward(model, *batch()), model
            if i % 3 == 2:
                optimizer.step()
                optimizer.zero_grad(set_to_none)

    assert counts(as_in_eager(script)) == (7, 2, 0)


@dataclass
class Batch:
    x: torch.Tensor
    y: torch.Tensor


@slow
def test_a_method_with_counters_an_average_and_a_log_that_only_its_caller_uses():
    def script(jit):
        class Trainer:
            def __init__(self):
                self.model = small()
                self.model[0].bias.requires_grad_(False)
                self.average = copy.deepcopy(self.model).requires_grad_(False)
                self.optimizer = optim.Adam(self.model.parameters(), 0.01)
                self.scheduler = optim.lr_scheduler.LambdaLR(self.optimizer, lambda n: 0.9**n)
                self.steps, self.total, self.smooth, self.log = 0, 0.0, torch.zeros(()), []

            @jit
            def step(self, data):
                loss = F.mse_loss(self.model(data.x), data.y)
                loss.backward()
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
                self.steps += 1
                decay = min(0.99, (1 + self.steps) / (10 + self.steps))
                with torch.no_grad():
                    pairs = zip(self.average.parameters(), self.model.parameters(), strict=True)
                    for average, p in pairs:
                        average.mul_(decay).add_(p, alpha=1 - decay)
                self.total += loss.item() * len(data.x)
                self.smooth = 0.9 * self.smooth + 0.1 * loss.detach()
                return loss, self.scheduler.get_last_lr()

        trainers = Trainer(), Trainer()
        for i in range(14):
            self = trainers[i % 2]
            self.log.append(self.step(Batch(*batch())))
            yield self.log, self.model, self.average, self.steps, self.total, self.smooth
            self.total *= i != 6
        stats.append(getattr(self.step, "stats", None))

    stats = []
    as_in_eager(script)
    assert stats[1] == type(stats[1])(hits=6, misses=1)


@slow
def test_modes_frozen_parameters_and_settings_each_get_their_program():
    def script(jit):
        model = small(nn.Dropout(0.5))
        optimizer, settings = optim.Adam(model.parameters(), 0.01), SimpleNamespace(weight=1.0)

        @jit
        def step(x, y, lr, learns=True):
            optimizer.param_groups[0]["lr"] = lr
            with torch.set_grad_enabled(learns):
                loss = settings.weight * F.mse_loss(model(x), y)
            if learns:
                model.zero_grad()
                loss.backward()
                optimizer.step()
            return loss

        for epoch in range(5):
            model[0].requires_grad_(epoch != 1)
            settings.weight = 1 + epoch / 2
            for learns in (True, True, False, False):
                model.train(learns)
                yield step(*batch(), 0.01 / (epoch + 1), learns=learns), model, optimizer

    hits, _, fallbacks = counts(as_in_eager(script))
    assert hits >= 14 and not fallbacks


class Net(nn.Module):
    bonus = 0.0

    def __init__(self):
        super().__init__()
        self.layer, self.shift, self.log = nn.Linear(4, 2), nn.Parameter(torch.zeros(2)), []

    def forward(self, x):
        return self.layer(x) + self.shift + self.bonus + self.training


CHANGES = {
    "a child": lambda net, _: setattr(net, "layer", nn.Linear(4, 2)),
    "a parameter": lambda net, _: setattr(net, "shift", nn.Parameter(torch.ones(2))),
    "a shape": lambda net, _: setattr(net.shift, "data", torch.ones(5, 1)),
    "a shadowed attribute": lambda net, _: setattr(net, "bonus", 2.0),
    "a mode": lambda net, _: net.eval(),
    "a forward hook": lambda net, _: net.register_forward_hook(lambda *args: args[2] * 2),
    "a gradient hook": lambda net, _: net.shift.register_hook(lambda gradient: -gradient),
    "a closure": lambda _, rebind: rebind(),
}


@pytest.mark.parametrize(
    "name", [name if name == "a child" else pytest.param(name, marks=slow) for name in CHANGES]
)
def test_a_change_between_calls_is_seen(name):
    def script(jit):
        net, loss_of = Net(), F.mse_loss

        def rebind():
            nonlocal loss_of
            loss_of = F.l1_loss

        @jit
        @torch.enable_grad()
        def step(x, y):
            net.zero_grad()
            loss_of(net(x), y).backward()

        for i in range(4):
            if i == 2:
                CHANGES[name](net, rebind)
            net.log.append(step(*batch()))
            yield net

    assert counts(as_in_eager(script)) == (2, 2, 0)


@slow
def test_averages_by_torchs_own_class_and_by_rebinding():
    def script(jit):
        model = small()
        optimizer, shadow = optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.state_dict())
        averaging = optim.swa_utils.get_ema_multi_avg_fn(0.9)
        average = optim.swa_utils.AveragedModel(model, multi_avg_fn=averaging)

        @jit
        def step(x, y):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()
            average.update_parameters(model)
            for name, p in model.named_parameters():
                shadow[name] = 0.9 * shadow[name] + 0.1 * p.data

        for _ in range(5):
            yield step(*batch()), model, average, dict(shadow)

    assert counts(as_in_eager(script)) == (3, 2, 0)


@slow
def test_sizes_that_vary_are_compiled_free():
    def script(jit):
        model = small(nn.Dropout(0.2))
        optimizer = optim.SGD(model.parameters(), 0.1)

        @jit
        def step(x, y):
            optimizer.zero_grad()
            loss = F.mse_loss(model(x + torch.rand(x.size(0), 4)), y)
            loss = loss * 2 if x.size(0) > 12 else loss
            loss.backward()
            optimizer.step()
            return loss.item() * x.size(0), len(x)

        for rows in (5, 7, 3, 1, 9, 11, 2, 20, 5, 30, 4):
            yield step(*batch(rows)), model

    step = as_in_eager(script)
    assert counts(step) == (8, 3, 0)
    assert {"x.shape[0] = y.shape[0]": (1, 32)} in step.stats.free


class Lion(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                state = self.state[p]
                state["steps"] = state.get("steps", 0) + 1
                average = state.setdefault("average", torch.zeros_like(p))
                p.sub_(average.lerp(p.grad, 0.1).sign(), alpha=group["lr"] / group["count"])
                average.lerp_(p.grad, 1 / state["steps"])


NAMES = ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "Muon", "NAdam", "RAdam", "Rprop"]


@slow
@pytest.mark.parametrize(
    "kind", [Lion, Lamb, ScheduleFree, *(getattr(optim, name) for name in NAMES)]
)
def test_any_optimizer_is_compiled_and_can_take_turns_with_eager(kind):
    def script(jit):
        model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 2, bias=False))
        optimizer = kind(model.parameters(), lr=0.01)

        def plain(x, y):
            optimizer.zero_grad()
            F.mse_loss(model(x), y).backward()
            optimizer.step()

        step = jit(plain)
        for i in range(9):
            if kind is Lamb and i == 4:  # eager then leaves the trust ratio as a plain 1
                nn.init.zeros_(model[2].weight)
            yield (plain if i == 4 else step)(*batch()), model, optimizer

    # Muon orthogonalises in bfloat16.
    step = as_in_eager(script, **({"atol": 2e-3} if kind is optim.Muon else {}))
    assert counts(step) == (7, 1, 0) and not step.stats.reasons


@slow
def test_an_optimizer_that_cannot_be_traced_runs_in_eager_after_the_program(caplog):
    def script(jit):
        model, seen = small(), []
        optimizer = optim.Adam(model.parameters(), 0.01)
        optimizer.register_step_post_hook(lambda *_: seen.append(model[0].bias.grad.clone()))
        scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

        @jit
        def step(x, y):
            loss = F.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step(loss.item())
            return loss, optimizer.param_groups[0]["lr"]

        for _ in range(5):
            yield step(*batch()), model, optimizer, seen

    assert counts(as_in_eager(script)) == (4, 1, 0)
    assert caplog.text.count("its optimizer runs in eager") == 1 and "step hooks" in caplog.text


@slow
@pytest.mark.parametrize("enabled", [True, False])
def test_autocast_with_a_grad_scaler_that_grows_and_backs_off(enabled):
    def script(jit):
        model = small()
        optimizer = optim.SGD(model.parameters(), 0.05, momentum=0.9)
        scaler = torch.amp.GradScaler("cpu", 2.0**8, growth_interval=2, enabled=enabled)

        @jit
        def step(x, y):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                out = model(x)
                loss = F.mse_loss(out, y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            return out

        for i in range(7):
            x, y = batch()
            yield step(x, y * 1e6 if enabled and i in (0, 4) else y), model.state_dict()
            yield scaler.state_dict()

    step = as_in_eager(script, rtol=5e-3, atol=2e-3)
    assert counts(step) == ((5, 0, 2) if enabled else (6, 1, 0))


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


@slow
@pytest.mark.parametrize("reentrant", [True, False])
def test_attention_dropout_checkpoints_hooks_and_custom_functions(reentrant):
    def script(jit):
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
        scale, generator = torch.ones(8, requires_grad=True), torch.Generator().manual_seed(1)
        scale.register_hook(lambda gradient: gradient / 2)

        @jit
        def step(x, lr):
            x = x * Twice.apply(scale) + torch.randn(8, generator=generator)
            rows = torch.multinomial(x.detach()[:, 0, 0].softmax(0), 1)
            out = checkpoint(layer, x[torch.randperm(3)], use_reentrant=reentrant)
            loss = (out[rows] - torch.randint(3, (8,))).square().mean()
            loss.backward()
            with torch.no_grad():
                for p in (scale, *layer.parameters()):
                    p -= lr * p.grad
                    p.grad = None
            return loss

        for i in range(3):
            yield step(torch.randn(3, 9, 8), 0.1 / (i + 1)), layer, scale, generator.get_state()

    assert counts(as_in_eager(script)) == (2, 1, 0)


@slow
def test_a_recurrent_model_that_carries_its_state_in_a_variable():
    def script(jit):
        model, hidden = nn.GRU(4, 2), torch.zeros(1, 5, 2)
        optimizer = optim.Adam(model.parameters(), 0.01)

        @jit
        def step(x):
            nonlocal hidden
            optimizer.zero_grad()
            out, hidden = model(x, hidden.detach())
            out.square().mean().backward()
            optimizer.step()
            hidden = hidden.detach()

        for _ in range(4):
            yield step(torch.randn(3, 5, 4)), model, hidden

    assert counts(as_in_eager(script)) == (3, 1, 0)


@slow
def test_channels_last_weights_and_a_jitted_function_inside_another():
    def script(jit):
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Dropout2d(0.3), nn.Conv2d(4, 2, 3))
        optimizer = optim.Adam(model.to(memory_format=torch.channels_last).parameters(), 0.01)

        @jit
        def backward(x):
            model(x).square().mean().backward()

        @jit
        def step(x):
            optimizer.zero_grad()
            backward(x)
            optimizer.step()

        for _ in range(3):
            yield step(torch.randn(2, 3, 6, 6)), model, optimizer, model[0].weight.grad.stride()

    assert counts(as_in_eager(script)) == (2, 1, 0)


def deep(jit):
    model = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(32, 32), nn.Tanh())))
    optimizer = optim.SGD(model.parameters(), 0.1)

    @jit
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(3):
        yield step(torch.randn(4096, 32)), model


@slow
def test_a_memory_limit_makes_it_recompute_or_says_what_it_needs():
    with pytest.raises(firebrick.MemoryLimitError, match=r"needs at least.*limit is 1 MB") as error:
        as_in_eager(deep, memory_limit="1MB")
    needed = error.value.needed
    assert error.value.limit == 10**6 < needed < 12 * 4096 * 32 * 4
    tight, ample = (as_in_eager(deep, memory_limit=limit) for limit in (needed, "1GB"))
    assert counts(tight) == counts(ample) == (2, 1, 0)
    assert (tight.stats.rungs, ample.stats.rungs) == (["recompute"], [])
