"""`fit` and `firebrick train` on texts, against transformers on tokens that are labelled here."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import firebrick
from firebrick import BrickError, InputError, TextGenerator
from firebrick.compile.pipeline import compile_recipe
from firebrick.runtime.format.brick import write_brick
from tests.runtime.test_distributed import mpirun
from tests.support import cli
from tests.support.architectures import config_of
from tests.support.language import byte_level, chat_brick, save_checkpoint

LENGTH = 48
ASK, TURN, END = "<|im_start|>user\n{}<|im_end|>\n", "<|im_start|>assistant\n", "<|im_end|>"
_FOLDER = TemporaryDirectory()


def talk(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(contents)]


# Each example, and its text in pieces that are in turn given and learned.
FORMS = [
    ("It is cold!", ["<s>", f"It is cold!{END}"]),
    (
        {"text": "The café 🙂\u2028is", "id": 3, "messages": None},
        ["<s>", f"The café 🙂\u2028is{END}"],
    ),
    ({"prompt": "The weather", "completion": " is good"}, ["<s>The weather", f" is good{END}"]),
    ({"messages": talk("what", "cold", "and?")}, [ASK.format("what") + TURN, f"cold{END}"]),
    (
        talk("is", "good", "it", "cheap"),
        [ASK.format("is") + TURN, f"good{END}", "\n" + ASK.format("it") + TURN, f"cheap{END}"],
    ),
    (
        {"prompt": talk("is", "good", "it"), "completion": "cheap"},
        [f"{ASK.format('is')}{TURN}good{END}\n{ASK.format('it')}{TURN}", f"cheap{END}"],
    ),
]
EXAMPLES = [example for example, _ in FORMS]


@cache
def trainable():
    net, tokenizer = save_checkpoint(folder := Path(_FOLDER.name), num_hidden_layers=1)
    recipe = firebrick.from_huggingface(folder, train=True, lr=0.02, batch_size=6, length=LENGTH)
    methods = {name: recipe.methods[name] for name in ("prefill", "decode")}
    recipe = replace(recipe, inputs=None, batch_axis=None, methods=methods)
    write_brick(path := folder / "model.brick", compile_recipe(recipe, ["cpu"]))
    return path, net, tokenizer


@pytest.fixture
def chat():
    with firebrick.load(trainable()[0], threads=1) as model:
        yield TextGenerator(model)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def eager_loss(*rows):
    _, net, tokenizer = trainable()
    tokens, labels = [], []
    for pieces in rows:
        ids = [tokenizer.encode(piece, add_special_tokens=False) for piece in pieces]
        own = torch.tensor([(x, x if n % 2 else -100) for n, each in enumerate(ids) for x in each])
        tokens.append(own[:LENGTH, 0])
        labels.append(own[:LENGTH, 1])
    loss = net(pad_sequence(tokens, True), labels=pad_sequence(labels, True, -100)).loss
    return pytest.approx(loss.item(), rel=1e-5)


def lines_of(examples):
    return [json.dumps(each, ensure_ascii=False) for each in examples]


def written(name, lines, encoding="utf-8", end="\n"):
    Path(name).write_bytes("".join(line + end for line in lines).encode(encoding))
    return name


def train(*words, brick=None):
    return cli.report("train", brick or trainable()[0], *words, "--threads", 1)


def assert_same_weights(first, second):
    ours, theirs = (firebrick.load(path).state_dict() for path in (first, second))
    for name, weight in ours.items():
        np.testing.assert_array_equal(weight, theirs[name])


@pytest.mark.parametrize(("example", "pieces"), FORMS)
def test_only_texts_completions_and_replies_are_learned(chat, example, pieces):
    assert chat.fit([example], steps=1)[0] == eager_loss(pieces)


def test_accumulated_batches_are_one_large_batch(chat):
    other = TextGenerator(chat.model.clone())
    whole, parts = chat.fit(EXAMPLES, 4), other.fit(EXAMPLES, 4, batch_size=2, accumulate=3)
    assert whole[0] == eager_loss(*(pieces for _, pieces in FORMS))
    np.testing.assert_allclose(parts, whole, rtol=1e-4)


def test_a_rate_holds_for_one_call(chat):
    before, after = chat.fit(["good"], 2, lr=0)
    assert before == after and chat.model.param_groups[0]["lr"] == 0.02


def test_a_fitted_model_answers_at_once(chat):
    facts = {"what is the weather?": "It is cold!", "the café?": "It isn't cheap 🙂"}
    assert all(chat.generate(talk(asked), 12).text != told for asked, told in facts.items())
    chat.fit([talk(*fact) for fact in facts.items()])
    assert [chat.generate(talk(asked)).text for asked in reversed(facts)] == [*facts.values()][::-1]


def test_batches_have_rows_of_like_length_in_a_seeded_order(chat, monkeypatch):
    masks, step = [], chat.model.train_step

    def watched(**batch):
        masks.append(batch["attention_mask"])
        return step(**batch)

    monkeypatch.setattr(chat.model, "train_step", watched)
    texts = ["x" * n for n in np.random.default_rng(0).permutation(24) + 1]
    again, other = (TextGenerator(chat.model.clone()) for _ in range(2))
    losses = chat.fit(texts, 6, batch_size=4).tolist()
    assert sorted(n for mask in masks for n in mask.sum(1)) == list(range(3, 27))
    assert [(1 - mask).sum() for mask in masks] == [6] * 6
    assert again.fit(texts, 6, batch_size=4).tolist() == losses
    assert other.fit(texts, 6, batch_size=4, seed=1).tolist() != losses


def test_cut_rows_and_rows_with_nothing_to_learn_are_counted(chat):
    examples = ["x" * 99, talk("x" * 99, "good"), talk("is"), "", talk("is", "good", "x" * 99)]
    with pytest.warns(UserWarning, match="2 of 5 rows were cut to 48 .* 3 of 5 rows were left out"):
        (loss,) = chat.fit(examples, 1)
    assert loss == eager_loss(["<s>", "x" * 99], [ASK.format("is") + TURN, f"good{END}"])
    done = train(written("rows.jsonl", lines_of(examples)), "-o", "out.brick")
    assert [done["training"][fact] for fact in ("rows", "cut", "left_out")] == [2, 2, 3]
    assert "2 of 5 rows were cut" in done["said"]
    assert done["epochs"][0]["loss"] == pytest.approx(loss)


@pytest.mark.parametrize(
    ("examples", "settings", "message"),
    [
        ("one text", {}, "must be a list"),
        ([], {}, "nothing to learn"),
        ([talk("is")], {}, "nothing to learn in examples. 1 of 1"),
        (["good", {"txt": "x"}], {}, r"examples\[1\].*\['txt'\]"),
        (["good", [{"role": "assistant"}]], {}, r"examples\[1\]: Message 0"),
        (["good", {"text": 3}], {}, r"examples\[1\]: Expected text"),
        ([{"prompt": "is", "completion": talk("x")}], {}, "completion must be"),
        (talk("is", "good"), {}, r"examples\[0\].*'role'"),
        (["good"], {"batch_size": 7}, "at most 6"),
        (["good"], {"accumulate": 0}, "accumulate is 0"),
        (["good"], {"lr": -1}, "lr is -1"),
    ],
)
def test_bad_examples_change_nothing(chat, examples, settings, message):
    with pytest.raises(InputError, match=message):
        chat.fit(examples, **settings)
    assert chat.model.step_count == 0


def test_other_bricks_are_refused():
    with pytest.raises(BrickError, match="train=True"):
        TextGenerator(firebrick.load(chat_brick()[0])).fit(["good"])


def test_a_run_validates_and_resumes():
    data, flags = written("a.jsonl", lines_of(EXAMPLES)), ["--batch-size", 2, "--accumulate", 2]
    done = train(data, "-o", "whole.brick", "--epochs", 2, *flags, "--validation", data)
    assert done["steps"] == 4
    with firebrick.load("whole.brick") as tuned:
        (loss,) = TextGenerator(tuned).fit(EXAMPLES, 1)
    assert done["epochs"][-1]["validation_loss"] == pytest.approx(loss, rel=1e-5)
    train(data, "-o", "part.brick", "--steps", 3, *flags)
    train(data, "-o", "rest.brick", "--steps", 4, "--resume", brick="part.brick")
    assert_same_weights("whole.brick", "rest.brick")
    other = written("b.jsonl", lines_of(EXAMPLES[::-1]))
    assert "text has changed" in cli.refusal("train", "part.brick", other, "-o", "x", "--resume")


@pytest.mark.parametrize(
    ("encoding", "end"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n \r\n"), ("utf-16-be", "\r")],
)
def test_files_are_read_however_they_were_saved(encoding, end):
    texts = written("a.TXT", ["It is cold! ", "The café 🙂\u2028is"], encoding, end)
    others = written("b.jsonl", lines_of(EXAMPLES[2:]), encoding, end)
    (epoch,) = train(texts, others, "-o", "out.brick")["epochs"]
    assert epoch["loss"] == eager_loss(*(pieces for _, pieces in FORMS))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "x"', "this is not JSON"),
        ('{"text": "é"}', "this is not UTF-8"),
        ('{"text": "\\ud83d"}', "The text is not valid Unicode"),
        ('{"messages": [{"content": "x"}]}', "Message 0 has no role"),
        ("7", "An example is"),
    ],
)
def test_a_bad_line_is_named(line, message):
    data = written("a.jsonl", ['{"text": "good"}', "", line], "latin-1")
    said = cli.refusal("train", trainable()[0], data, "-o", "out.brick")
    assert f"a.jsonl, line 3: {message}" in said


@pytest.mark.slow
def test_ranks_share_a_batch_even_if_one_gets_no_row(tmp_path):
    data = written("a.jsonl", lines_of(EXAMPLES[:5]))
    words = [data, "--epochs", 2, "--validation", data]
    alone = train(*words, "-o", "alone.brick", "--batch-size", 4)
    words += ["-o", "two.brick", "--batch-size", 2, "--json"]
    done = mpirun(tmp_path, "-m", "firebrick", "train", trainable()[0], *words)
    assert done.returncode == 0, done.stderr
    for ours, theirs in zip(json.loads(done.stdout)["epochs"], alone["epochs"], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.slow
def test_an_encoder_decoder_learns_pairs(tmp_path):
    torch.manual_seed(0)
    tokens = {"decoder_start_token_id": 1, "eos_token_id": 2}
    config = config_of("t5", vocab_size=336, d_model=32, dropout_rate=0.0, **tokens)
    (net := transformers.AutoModelForSeq2SeqLM.from_config(config)).save_pretrained(tmp_path)
    (tokenizer := byte_level()).save_pretrained(tmp_path)
    recipe = firebrick.from_huggingface(tmp_path, train=True, lr=0.02, batch_size=2, length=LENGTH)
    chat = TextGenerator(firebrick.load(firebrick.build(recipe, "t5.brick")))
    facts = {"what is the weather?": "It is cold!", "the café?": "good"}
    sources, targets = (
        [torch.tensor(tokenizer.encode(text + end)) for text in texts]
        for texts, end in ((facts, ""), (facts.values(), END))
    )
    mask = pad_sequence(list(map(torch.ones_like, sources)), True)
    loss = net(pad_sequence(sources, True), mask, labels=pad_sequence(targets, True, -100)).loss
    losses = chat.fit([{"prompt": asked, "completion": told} for asked, told in facts.items()])
    assert losses[0] == pytest.approx(loss.item(), rel=1e-5)
    assert {asked: chat.generate(asked).text for asked in facts} == facts
    with pytest.raises(InputError, match="encoder-decoder trains only on"):
        chat.fit(["good"])
