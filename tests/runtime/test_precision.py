"""Mixed precision against torch.autocast and GradScaler, and models that are stored in 16 bits."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import firebrick
from benchmarks.harness.workloads import (
    WORKLOADS,
    Residual,
    cross_entropy,
    feed_forward,
    language_model,
)
from firebrick.compile.passes import chunked_loss, pass_list
from firebrick.runtime.training import control
from tests.support.compare import (
    Functions,
    batch,
    compiled,
    everything,
    mse,
    regressor,
    scratch_size,
)

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def recipe_of(module, loss, example, precision, **options):
    optimizer = torch.optim.AdamW([p for p in module.parameters() if p.requires_grad], lr=3e-3)
    objective = firebrick.Objective(loss, example, optimizer, 1.0, **options)
    return firebrick.Recipe(module, example[:1], objective, precision=precision)


def tokens(number):
    text = torch.randint(50, (4, 1), generator=torch.Generator().manual_seed(number))
    text = (text + 3 * torch.arange(17)) % 50
    return text[:, :-1], text[:, 1:]


@pytest.fixture(scope="module")
def scaled(tmp_path_factory):
    torch.manual_seed(0)
    recipe = recipe_of(regressor(), mse, batch(0), "fp16", batch_weight=lambda x, y: len(x))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(control, "GROWTH_INTERVAL", 3)
        return recipe, firebrick.build(recipe, tmp_path_factory.mktemp("fp16") / "model.brick")


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.slow)])
def test_losses_track_autocast(precision, tmp_path):
    module = language_model(64, 1, 50)
    nn.init.normal_(module[0].weight, std=0.1)
    recipe = recipe_of(module, cross_entropy, tokens(0), precision)
    path = firebrick.build(recipe, tmp_path / "model.brick")
    report = firebrick.verify(path, recipe)
    assert report.ok, report.summary()
    model, optimizer = firebrick.load(path), recipe.train.optimizer
    assert model.check().ok
    scaler, ours, theirs = torch.amp.GradScaler("cpu", enabled=precision == "fp16"), [], []
    for number in range(30):
        ours.append(model.train_step(*tokens(number)).loss)
        optimizer.zero_grad()
        with torch.autocast("cpu", DTYPES[precision]):
            theirs.append(loss := cross_entropy(module, *tokens(number)))
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    np.testing.assert_allclose(ours, torch.stack(theirs).detach(), rtol=0.02)
    assert ours[-1] < ours[0] / 4
    assert {array.dtype.name for array in model.state_dict().values()} == {"float32"}


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.sampled(2)
def test_saved_activations_shrink_by_two_fifths(precision):
    module = nn.Sequential(*(Residual(*feed_forward(32)) for _ in range(12)))
    recipe = recipe_of(module, mse, (torch.randn(256, 32), torch.randn(256, 32)), precision)
    assert scratch_size(recipe) < 0.6 * scratch_size(replace(recipe, precision=None))


class Block(nn.Module):
    """Three matmuls take one tensor, and dropout, a norm and a loss each take a matmul's result."""

    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.LayerNorm(64), nn.Linear(64, 320, bias=False)
        self.projections = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        normal, (*three, last) = self.norm(x), self.projections
        mixed = F.scaled_dot_product_attention(*(each(normal) for each in three))
        return self.head(self.norm(x + F.dropout(last(mixed), 0.1)))


@pytest.mark.slow
@pytest.mark.parametrize("piece_bytes", [1 << 30, pytest.param(0, marks=pytest.mark.slow)])
def test_a_transformer_keeps_less_in_memory_and_still_verifies(piece_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(chunked_loss, "PIECE_BYTES", piece_bytes)
    example = torch.randn(16, 32, 64), torch.randint(320, (16, 32))
    recipe = recipe_of(Block(), cross_entropy, example, "bf16", micro_batches=False)
    recipe = replace(recipe, inputs=None)
    firebrick.build(recipe, tmp_path / "model.brick")
    scratch, passes = scratch_size(recipe), pass_list.PASSES
    for name in "conversion-merging", "narrowing" if piece_bytes else "chunked-loss":
        monkeypatch.setattr(pass_list, "PASSES", [each for each in passes if each.name != name])
        assert scratch < scratch_size(recipe), name


def test_the_scale_follows_grad_scaler(scaled):
    model, module = firebrick.load(scaled[1]), copy.deepcopy(scaled[0].model)
    optimizer = torch.optim.AdamW(module.parameters(), lr=3e-3)
    scaler, skips = torch.amp.GradScaler("cpu", 256, growth_interval=3), []
    model.loss_scale = 256
    for number in range(12):
        x, y = batch(number)
        y, before = y * (1e5 if number in (4, 5) else 1), everything(model)
        skips += [number] * (skipped := model.train_step(x, y).skipped)
        assert (everything(model) == before) == skipped
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            scaler.scale(mse(module, x, y)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert model.loss_scale == scaler.get_scale()
    assert skips == [4, 5]


def test_scaling_keeps_gradients_that_float16_would_lose():
    module, (x, y) = regressor(), batch(0)

    def faint(module, x, y):
        return 1e-7 * mse(module, x, y)

    model = compiled(recipe_of(module, faint, (x, y), "fp16"))
    faint(module, x, y).backward()
    wanted = module[0].weight.grad.numpy()
    np.testing.assert_allclose(model.gradients(x, y).gradients["0.weight"], wanted, atol=1e-10)
    model.loss_scale = 1
    assert not model.gradients(x, y).gradients["0.weight"].any()


def test_the_scale_is_saved_and_cloned(scaled, tmp_path):
    model = firebrick.load(scaled[1])
    model.loss_scale = 32
    model.train_step(*batch(0))
    model.save(tmp_path / "saved.brick")
    model.save_state(tmp_path / "state")
    others = firebrick.load(tmp_path / "saved.brick"), model.clone()
    for each in (model, *others, firebrick.load(scaled[1], state=tmp_path / "state")):
        assert [each.train_step(*batch(n)) and each.loss_scale for n in (1, 2)] == [32, 64]
        assert everything(each) == everything(model)


@pytest.mark.parametrize(
    "options",
    [{"rungs": ["micro-batch"]}, {"rungs": ["page"]}, {"optimizer_in_backward": "two-pass"}, None],
)
def test_every_way_to_step_scales_and_skips(scaled, options):
    plain, model = firebrick.load(scaled[1]), firebrick.load(scaled[1], **options or {})

    def step():
        if options:
            return model.train_step(*batch(1))
        model.accumulate(*batch(1))
        return model.apply_gradients()

    plain.loss_scale, model.loss_scale = 128, 2.0**40
    assert step().skipped
    assert model.loss_scale == 2.0**39
    model.loss_scale = 128
    assert step().grad_norm == pytest.approx(plain.train_step(*batch(1)).grad_norm, rel=1e-3)


def test_what_is_not_supported_is_refused_by_name(scaled, tmp_path):
    recipe, path = scaled
    with pytest.raises(firebrick.InputError, match=r"fp16.*one-pass"):
        firebrick.load(path, optimizer_in_backward="one-pass")
    with pytest.raises(firebrick.InputError, match="loss_scale is nan"):
        firebrick.load(path).loss_scale = float("nan")
    with pytest.raises(firebrick.BuildError, match='"bf16", "fp16", "tf32" or None'):
        replace(recipe, precision="float16")
    for export in firebrick.to_mlir, firebrick.to_onnx:
        with pytest.raises(firebrick.UnsupportedError, match="fp16"):
            export(recipe, tmp_path / "file")
    example = tuple(x.bfloat16() for x in batch(0))
    with pytest.raises(firebrick.UnsupportedError, match=r"0\.weight is trained and is torch\.bf"):
        firebrick.build(recipe_of(regressor().bfloat16(), mse, example, None), tmp_path / "file")
    with pytest.raises(firebrick.UnsupportedError, match="float64"):
        firebrick.build(recipe_of(regressor().double(), mse, batch(0), "bf16"), tmp_path / "file")


def test_verify_tells_a_fault_from_rounding(scaled):
    recipe, path = scaled
    assert firebrick.verify(path, recipe).ok
    off = replace(recipe.train, loss=lambda *args: 1.01 * mse(*args))
    assert not firebrick.verify(path, replace(recipe, train=off)).ok
    assert [c.name for c in firebrick.verify(path, replace(recipe, precision=None)).failures] == [
        "precision"
    ]


def test_a_region_without_autocast_stays_float32():
    class Exact(nn.Linear):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return super().forward(x)

    module, x = Exact(40, 24), torch.randn(9, 40)
    model = compiled(firebrick.Recipe(module, (x,), precision="bf16"))
    np.testing.assert_allclose(model.predict(x), module(x).detach(), atol=1e-5)


def test_ops_that_want_one_dtype_take_autocasts_mix():
    class Mixed(nn.Linear):
        def forward(self, x):
            y, rows = super().forward(x), torch.tensor([2, 0, 2])
            total = torch.zeros(3, 5).index_add_(0, rows, y)
            total[rows[:2]] = y[:2]
            return torch.lerp(y, total, x.sigmoid())

    module, x = Mixed(5, 5), torch.randn(3, 5)
    model = compiled(firebrick.Recipe(module, (x,), precision="bf16"))
    np.testing.assert_allclose(model.predict(x), module(x).detach(), atol=0.02)


EDGES = torch.tensor([0.1, 0.3, -1e4, 300.0, 257.0, 0.7])
COMPARISONS = {
    "a number": lambda x: (x == 0.1, x > 0.1, x < 0.3, x != 0.7),
    "a filled number": lambda x: x.masked_fill(x < 0, -1e4 - 1) == -1e4 - 1,
    "a wider scalar": lambda x: (x == x.float()[0].double() + 1e-9, x >= x.float()[1] + 1e-6),
    "integers": lambda x: x == torch.arange(6) * 448 + 257 - 4 * 448,
    "a formula's maximum": lambda x: (y := torch.ones_like(x) / 3) == y.max(),
    "buckets": lambda x: torch.searchsorted(x.sort().values, 0.1, right=True),
    "overflow": lambda x: ((x * x).isinf(), (x * x).isfinite(), (x * x).nan_to_num() < torch.inf),
}


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_16_bit_floats_are_compared_as_eager_has_rounded_them(dtype):
    cases = {n: (lambda x, f=f: f(x.to(dtype)), EDGES) for n, f in COMPARISONS.items()}
    cases["draws"] = (lambda x: torch.rand(20_000, dtype=dtype).float(), EDGES)
    cases["fills"] = (lambda x: torch.empty(20_000, dtype=dtype).uniform_().float(), EDGES)
    functions = Functions(cases, gradients=False)
    for name in COMPARISONS:
        functions.check(name)
    for draws in (functions.model.methods[name](EDGES) for name in ("draws", "fills")):
        assert 0 <= draws.min() < 0.01 and 0.99 < draws.max() < 1
    with pytest.raises(firebrick.UnsupportedError, match="bits of a 16-bit float"):
        Functions({"next": (lambda x: x.nextafter(x + 1), EDGES.to(dtype))}).check("next")


def test_a_model_may_turn_autocast_on_itself(tmp_path, caplog):
    module, x = regressor(), batch(0)[0]
    module.forward = torch.autocast("cpu")(module.forward)
    model = firebrick.load(firebrick.build(firebrick.Recipe(module, (x,)), tmp_path / "brick"))
    np.testing.assert_allclose(model.predict(x), module(x).detach().float(), atol=0.01)
    with torch.no_grad():
        assert firebrick.jit(module)(x).dtype == torch.bfloat16
    assert "computes in bf16" in caplog.text


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(24, 40), nn.LayerNorm(40), nn.GELU(), nn.Linear(40, 8))
        self.register_buffer("total", torch.zeros(6, 8))

    def forward(self, x):
        return F.softmax(self.body(x) + self.total, -1)


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_a_model_in_16_bits_is_stored_and_served_as_it_is(dtype, tmp_path):
    module, x = Cached().to(dtype), torch.randn(6, 24).to(dtype)
    add = firebrick.Method(lambda m, x: m.total.add_(m.body(x)).sum(), (x,))
    recipe = firebrick.Recipe(module, (x,), methods={"add": add})
    path = firebrick.build(recipe, tmp_path / "model.brick")
    assert firebrick.verify(path, recipe).ok
    model = firebrick.load(path)
    assert {array.itemsize for array in model.state_dict().values()} == {2}
    model.load_state_dict((other := Cached()).state_dict())
    model.methods["add"](x)
    other.to(dtype).total += other.body(x).detach()
    np.testing.assert_allclose(model.predict(x), other(x).detach().float(), atol=0.01)
    firebrick.write_back(model, module)
    assert torch.equal(module.body[0].weight, other.body[0].weight)


@pytest.mark.slow
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("name", [*WORKLOADS, "hawk", "mamba2", "rwkv7", "tft", "deepar"])
def test_other_models_verify(name, precision, tmp_path):
    if name in WORKLOADS:
        work = WORKLOADS[name](rows=4)
        recipe = recipe_of(work.model, work.loss, work.batch, precision)
    else:
        recipe = replace(firebrick.models.recipe(name), precision=precision)
    path = firebrick.build(recipe, tmp_path / "model.brick")
    report = firebrick.verify(path, recipe)
    assert report.ok, report.summary()
    assert firebrick.load(path).check().ok
