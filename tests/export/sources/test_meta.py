"""Models on the meta device, whose values come from a file or from their initialisers."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

import firebrick
from firebrick.export.tensors.deferred import PIECE
from firebrick.export.weights.sources import tensors_of
from firebrick.tools.interchange import to_safetensors

IDS = torch.arange(12).reshape(3, 4) % 11


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(11, 8, padding_idx=2), nn.BatchNorm1d(4)
        self.head = nn.Linear(8, 11)
        self.head.weight = self.table.weight
        self.register_buffer("shift", torch.arange(8.0, device="cpu"), persistent=False)

    def forward(self, ids):
        return self.head(self.norm(self.table(ids)) + self.shift)


class Custom(nn.Module):
    def __init__(self, reset, shape=(40, 30)):
        super().__init__()
        self.weight, self.reset = nn.Parameter(torch.empty(shape)), reset

    def reset_parameters(self):
        self.reset(self)


def on_meta(make, *args):
    with torch.device("meta"):
        return make(*args)


def deferred(model, **options):
    return tensors_of(firebrick.Recipe(model, (IDS,), **options)).deferred


def values(model, **options):
    return {k: torch.from_numpy(np.asarray(v)) for k, v in deferred(model, **options).items()}


def training(model, **options):
    def loss(model, ids):
        return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())

    objective = firebrick.Objective(loss, (IDS,), torch.optim.AdamW(model.parameters()))
    return firebrick.Recipe(model, (IDS,), objective, **options)


@pytest.fixture
def state():
    torch.manual_seed(0)
    (model := Tied())(IDS)
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def test_builds_from_a_file_and_gets_the_full_check(tmp_path, state):
    save_file(state, weights := tmp_path / "w.safetensors")
    recipe = training(model := on_meta(Tied), weights=weights)
    brick = firebrick.load(path := firebrick.build(recipe, tmp_path / "m.brick"))
    (real := Tied().eval()).load_state_dict(state)
    torch.testing.assert_close(torch.from_numpy(brick.predict(IDS)), real(IDS))
    assert brick.check().ok
    assert "weight" in {each.kind for each in firebrick.verify(path, recipe).comparisons}
    assert firebrick.verify(path, recipe, steps=1).ok
    assert not firebrick.verify(path, training(model)).ok
    with pytest.raises(firebrick.StateError, match="weight is on the meta device"):
        firebrick.write_back(brick, model)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_the_same_seed_gives_the_same_brick(tmp_path):
    def built(seed):
        recipe = training(on_meta(Tied), seed=seed)
        return firebrick.build(recipe, tmp_path / "m.brick", check=False).read_bytes()

    before = torch.get_rng_state()
    assert built(1) == built(1) != built(2)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("dropped", ["table.weight", "head.weight"])
@pytest.mark.parametrize("given", ["model.safetensors.index.json", "."])
def test_shards_in_other_precisions(tmp_path, state, dtype, dropped, given):
    stored = {k: t.to(dtype) if t.is_floating_point() else t for k, t in state.items()}
    shard_of = {key: f"{key[0]}.safetensors" for key in state if key != dropped}
    for shard in set(shard_of.values()):
        save_file({k: stored[k] for k in shard_of if shard_of[k] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    expected = {k: t.to(state[k].dtype) for k, t in stored.items() if k != "head.weight"}
    found = values(on_meta(Tied), weights=tmp_path / given)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_file_overrides_real_tensors_and_may_leave_them_out(tmp_path, state):
    (model := on_meta(Tied)).norm = nn.BatchNorm1d(4)
    del state["norm.bias"]
    save_file(state, weights := tmp_path / "w.safetensors")
    recipe = firebrick.Recipe(model, (IDS,), weights=weights)
    written = load_file(to_safetensors(recipe, tmp_path / "out.safetensors"))
    torch.testing.assert_close(written, state | {"norm.bias": torch.zeros(4)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head.bias": None, "bias": torch.ones(11)}, "Missing keys: head.bias. Unexp.*: bias"),
        ({"head.bias": torch.ones(3)}, r"head.bias is \[3\], not \[11\]"),
        ({"head.weight": torch.ones(11, 8)}, "head.weight is tied to table.weight"),
        ({"head.bias": torch.full((11,), 1e300, dtype=torch.float64)}, "head.bias holds 1e"),
    ],
)
def test_a_file_that_does_not_fit_is_named(tmp_path, state, change, message):
    save_file({k: t for k, t in (state | change).items() if t is not None}, tmp_path / "w")
    with pytest.raises(firebrick.BuildError, match=message):
        values(on_meta(Tied), weights=tmp_path / "w")


@pytest.mark.parametrize("name", ["absent.safetensors", "junk.bin", "junk.json", "."])
def test_what_is_no_checkpoint_is_named(tmp_path, name):
    for junk in ("junk.bin", "junk.json"):
        (tmp_path / junk).write_text("[1, 2, 3, 4, 5]")
    with pytest.raises(firebrick.BuildError, match=str(tmp_path / name)):
        values(on_meta(Tied), weights=tmp_path / name)


def test_offsets_hold_past_two_to_the_31(tmp_path):
    size = 2**31 + 8
    entry = {"weight": {"dtype": "F16", "shape": [size], "data_offsets": [0, 2 * size]}}
    with open(weights := tmp_path / "w.safetensors", "wb") as file:
        file.write(len(header := json.dumps(entry).encode()).to_bytes(8, "little") + header)
        file.seek(2 * size - 6, 1)
        file.write(np.array([1, 2, 3], np.float16).tobytes())
    model = on_meta(Custom, lambda m: m.weight.fill_(5)[-2:].zero_(), (size,))
    assert deferred(model, weights=weights)["weight"].read(size - 4, size).tolist() == [0, 1, 2, 3]
    assert deferred(model)["weight"].read(size - 4, size).tolist() == [5, 5, 0, 0]


def test_torch_layers_start_as_they_do_in_torch():
    def layers():
        attention = nn.TransformerEncoderLayer(64, 4, 256)
        return nn.Sequential(attention, nn.LSTM(64, 64), nn.Conv2d(16, 512, 3), Tied())

    torch.manual_seed(0)
    assert_alike(values(on_meta(layers)), layers())
    assert not values(on_meta(Tied))["table.weight"][2].any()


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "vit"])
def test_transformers_start_as_they_do_there(kind):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes, vocab_size=99, intermediate_size=128)
    make = transformers.AutoModel.from_config
    assert_alike(values(on_meta(make, config)), make(config))


def assert_alike(found, real):
    tensors = dict([*real.named_parameters(), *real.named_buffers()])
    # Tied's shift is the one tensor that is real from the start.
    assert {name.rpartition("/")[2] for name in found} == tensors.keys() - {"3.shift"}
    for name, ours in found.items():
        theirs = tensors[name.rpartition("/")[2]].detach()
        if "inv_freq" in name or theirs.unique().numel() == 1:
            torch.testing.assert_close(ours, theirs)
        else:
            ratio = ours.square().mean() / theirs.square().mean()
            assert abs(math.log(ratio)) < 12 / math.sqrt(ours.numel()), name


EXACT = {
    "rows": lambda m: [part.fill_(i) for i, part in enumerate(m.weight.chunk(4))],
    "columns": lambda m: (m.weight.data[:, :9].fill_(1), m.weight.data[:, 9:].fill_(2)),
    "arithmetic": lambda m: m.weight.t().fill_(3).mul_(2)[5:].add_(1).log_(),
    "eye": lambda m: nn.init.eye_(m.weight),
    "indexed": lambda m: m.weight.zero_().index_fill_(1, torch.tensor([3]), 7),
    "copied": lambda m: m.weight.copy_(torch.arange(30, device=m.weight.device)),
    "data": lambda m: setattr(m.weight, "data", torch.full((40, 30), 4.0)),
    "rebound": lambda m: setattr(m, "weight", nn.Parameter(torch.ones(40, 30))),
    "normalised": lambda m: m.weight.div_(m.weight.fill_(2).norm()),
}


@pytest.mark.parametrize("name", EXACT)
def test_an_initialiser_gives_its_own_values(name):
    with torch.no_grad():
        (real := Custom(EXACT[name])).reset_parameters()
    assert torch.equal(values(on_meta(Custom, EXACT[name]))["weight"], real.weight)


def test_random_initialisers():
    def drawn(init, seed=0):
        return values(on_meta(Custom, lambda m: init(m.weight)), seed=seed)["weight"]

    q = drawn(nn.init.orthogonal_)
    torch.testing.assert_close(q.T @ q, torch.eye(30))
    assert torch.equal(q, drawn(nn.init.orthogonal_))
    assert not torch.equal(q, drawn(nn.init.orthogonal_, seed=1))
    assert 0.4 < drawn(lambda w: nn.init.trunc_normal_(w, a=-0.5, b=0.5)).abs().max() <= 0.5


def test_any_range_reads_alike_and_no_two_repeat():
    found = deferred(on_meta(lambda: nn.Sequential(*(nn.Linear(1000, 800) for _ in "ab"))))
    whole = np.asarray(first := found["0.weight"]).ravel()
    np.testing.assert_array_equal(
        first.read(PIECE - 7, 2 * PIECE + 5), whole[PIECE - 7 :][: PIECE + 12]
    )
    others = [whole[:PIECE], whole[PIECE : 2 * PIECE], found["1.weight"].read(0, PIECE)]
    assert np.abs(np.corrcoef(others) - np.eye(3)).max() < 0.01


@pytest.mark.parametrize(
    "reset",
    [
        lambda m: None,
        lambda m: m.weight.mul_(2),
        lambda m: m.weight[1:].zero_(),
        lambda m: m.weight.fill_diagonal_(1),
        lambda m: m.weight.copy_(m.weight + 1),
    ],
)
def test_unknown_values_are_refused_by_name(reset):
    model = nn.Sequential(on_meta(Custom, reset))
    with pytest.raises(firebrick.BuildError, match=r"values of 0\.weight cannot be known"):
        values(model)
    assert values(model, init=lambda model: model[0].weight.fill_(2))["0.weight"].eq(2).all()


def test_a_buffer_or_attribute_with_no_source_is_named(tmp_path, state):
    save_file(state, weights := tmp_path / "w.safetensors")
    (model := on_meta(Tied)).shift = torch.ones(8, device="meta")
    with pytest.raises(firebrick.BuildError, match="values of shift cannot be known"):
        values(model, weights=weights)
    del model.shift
    model.shift = torch.ones(8, device="meta")
    with pytest.raises(firebrick.BuildError, match="shift is a plain attribute on the meta"):
        firebrick.build(firebrick.Recipe(model, (IDS,)), tmp_path / "m.brick")


def halve(module):
    module.weight.data.mul_(0.5)


class Constructed(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(3, 3), nn.Linear(3, 3)


class InPlace(Constructed):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.out.weight)


class ThroughData(Constructed):
    def __init__(self):
        super().__init__()
        self.out.weight.data.zero_()


class AssignedRow(Constructed):
    def __init__(self):
        super().__init__()
        self.out.weight.data[0] = 1


class Truncated(Constructed):
    def __init__(self):
        super().__init__()
        self.start()

    def start(self):
        nn.init.trunc_normal_(self.out.weight, std=0.02)


class Applied(Constructed):
    def __init__(self):
        super().__init__()
        self.out.apply(halve)


@pytest.mark.parametrize("kind", [InPlace, ThroughData, AssignedRow, Truncated, Applied])
def test_a_constructors_own_writes_are_refused_until_init_repeats_them(kind, tmp_path):
    with pytest.raises(firebrick.BuildError, match=r"constructor.* out\.weight"):
        values(model := on_meta(kind))
    assert not values(model, init=lambda model: model.out.weight.zero_())["out.weight"].any()
    save_file(kind().state_dict(), tmp_path / "w.safetensors")
    assert len(values(model, weights=tmp_path / "w.safetensors")) == 4


@pytest.mark.parametrize("kind", [InPlace, ThroughData])
def test_an_init_for_other_tensors_does_not_excuse_them(kind):
    with pytest.raises(firebrick.BuildError, match=r"constructor.* out\.weight"):
        values(on_meta(kind), init=lambda model: model.hidden.weight.zero_())


def test_writes_that_are_repeated_or_real_are_not_refused():
    class Net(nn.Module):
        def __init__(self, settings):
            super().__init__()
            self.out = nn.Linear(settings.data.width, 3)
            self.positions = nn.Parameter(torch.empty(3, device="cpu"))
            nn.init.trunc_normal_(self.positions)
            self.reset_parameters()

        def reset_parameters(self):
            self.out.weight.data.fill_(2)

    model = on_meta(Net, SimpleNamespace(data=SimpleNamespace(width=2)))
    assert values(model)["out.weight"].eq(2).all()
