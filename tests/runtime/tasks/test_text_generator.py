"""TextGenerator gives what transformers gives, whatever else has used the model meanwhile."""

import io
import json
import math
import re
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import pytest
import torch

import firebrick
from firebrick import BrickError, InputError, TextGenerator
from firebrick.runtime.format.assets import as_attachments
from firebrick.runtime.format.brick import read_brick, write_brick
from firebrick.runtime.format.container import TensorFile
from firebrick.runtime.tasks.text.decoder import CachedDecoder
from tests.support.cli import command, python, refusal, report
from tests.support.language import CONTEXT, chat_brick, save_checkpoint

TEXT = "The café 🙂 is naïve"
HELLO = [{"role": "user", "content": "Is the crème good? 🙂"}]


@pytest.fixture
def chat():
    with firebrick.load(chat_brick()[0], threads=1) as model:
        yield TextGenerator(model)


@pytest.fixture
def net():
    return chat_brick()[1]


@pytest.fixture
def tokenizer():
    return chat_brick()[2]


def greedy(net, prompt, count=12, **settings):
    ids = torch.tensor([prompt])
    found = net.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        **settings,
    )
    return found[0, len(prompt) :].tolist()


def with_assets(folder, **changes):
    """The brick with other assets: JSON for each name, or None to leave one out."""
    brick = read_brick(chat_brick()[0])
    kept = dict(brick.attachments)
    for name, content in changes.items():
        changed = as_attachments({f"{name}.json": json.dumps(content).encode()})
        kept = {k: v for k, v in (kept | changed).items() if content or k not in changed}
    write_brick(folder / "other.brick", replace(brick, attachments=kept))
    return firebrick.load(folder / "other.brick", threads=1)


def counting_prefill(model):
    """The list to which each prefill from now on adds its position and count."""
    calls, prefill = [], model.methods["prefill"]

    def counted(ids, position, count):
        calls.append((int(position), int(count)))
        return prefill(ids, position, count)

    model.methods["prefill"] = counted
    return calls


def test_greedy_text_is_transformers(chat, net, tokenizer):
    templated = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    prompts = [(TEXT, tokenizer(TEXT).input_ids), (HELLO, templated), ("", [0])]
    prompts += [([5, 6, 7], [5, 6, 7]), (torch.tensor([[5, 6]]), [5, 6])]
    for prompt, ids in prompts:
        result, expected = chat.generate(prompt, 30), greedy(net, ids, 30)
        assert result.tokens == expected
        assert result.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert "".join(chat.stream(prompt, 30)) == result.text
    alone = [chat.generate(prompt, 9, 0.9, seed=3) for prompt, _ in prompts]
    assert chat.generate_batch([prompt for prompt, _ in prompts], 9, 0.9, seed=3) == alone
    assert chat.generate(TEXT, 9, 0.9, seed=4) != alone[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "suppress_tokens": list(range(10, 336))},
        {"begin_suppress_tokens": list(range(3, 300)), "forced_bos_token_id": 7},
        {"forced_eos_token_id": 9},
        {"eos_token_id": list(range(100, 336)), "min_length": 9},
        {"eos_token_id": list(range(100, 336)), "min_new_tokens": 6},
        {"bad_words_ids": [[n] for n in range(6, 336)] + [[n, n] for n in range(6)]},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_the_checkpoints_rules_apply(settings, net, tmp_path):
    chat = TextGenerator(with_assets(tmp_path, generation_config=settings))
    expected = greedy(net, [5], 40, **{"eos_token_id": None} | settings)
    assert chat.generate([5], 40).tokens == expected != greedy(net, [5], 40, eos_token_id=None)


def test_settings_that_are_none_are_the_checkpoints(chat, tmp_path):
    own = {"temperature": 1.5, "top_k": 3}
    other = TextGenerator(with_assets(tmp_path, generation_config=own | {"do_sample": True}))
    draws = {"max_new_tokens": 20, "seed": 1, "stop": ()}
    assert other.generate(TEXT, temperature=None, **draws) == chat.generate(TEXT, **own, **draws)
    assert other.generate(TEXT, **draws) == chat.generate(TEXT, temperature=None, **draws)


def test_why_it_stops(chat, tmp_path):
    free = chat.generate(TEXT, 40, stop=())
    assert (len(free.tokens), free.reason) == (40, "length")
    first = free.tokens.index(end := free.tokens[5])
    ending = TextGenerator(with_assets(tmp_path, generation_config={"eos_token_id": end}))
    stopped = firebrick.Generation(
        chat.tokenizer.decode(free.tokens[:first]), free.tokens[: first + 1], "stop"
    )
    assert ending.generate(TEXT) == ending.generate(TEXT, stop="never") == stopped
    assert chat.generate(TEXT, stop=[end]) == stopped
    assert ending.generate(TEXT, 40, stop=()) == free
    for start in range(3, 30, 4):
        stop = free.text[start : start + 5]
        stream = chat.stream(TEXT, 40, stop=[stop, "never"])
        assert stream.reason is None
        assert ("".join(stream), stream.reason) == (free.text.partition(stop)[0], "stop")
    full = chat.generate([5] * (CONTEXT - 3), None, stop=())
    assert (len(full.tokens), full.reason) == (3, "context")
    assert chat.generate([5] * CONTEXT) == firebrick.Generation("", [], "context")
    assert chat.generate(TEXT, 0) == firebrick.Generation("", [], "length")


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([5] * 97, {}, "97 tokens.*context is 96"),
        ("word " * 2_000_000, {}, "10000000 characters.*at most 96"),
        ([{"role": "user", "content": "<" * 10**7}], {}, "10000000 characters.*at most 96"),
        ([], {}, "empty"),
        ([336], {}, "336 is outside"),
        ([-1], {}, "-1 is outside"),
        ([1.5], {}, "none of them"),
        (["a", "b"], {}, "generate_batch"),
        (None, {}, "none of them"),
        (b"bytes", {}, "none of them"),
        ("caf\udce9", {}, "character 3"),
        ([{"content": "x"}], {}, "Message 0 has no role"),
        ([*HELLO, {"role": "user", "content": 3}], {}, "Message 1 has no text"),
        (TEXT, {"max_new_tokens": -1}, "max_new_tokens is -1"),
        (TEXT, {"temperature": math.nan}, "temperature is nan"),
        (TEXT, {"top_k": 1.5}, "top_k is 1.5"),
        (TEXT, {"top_p": 0}, "top_p is 0"),
        (TEXT, {"min_p": "0.1"}, "min_p is '0.1'"),
        (TEXT, {"repetition_penalty": 0}, "repetition_penalty is 0"),
        (TEXT, {"seed": -1}, "seed is -1"),
        (TEXT, {"stop": [""]}, "stop has ''"),
        (TEXT, {"beams": 2}, "no setting beams"),
    ],
    ids=lambda value: str(value)[:12].encode(errors="replace").decode(),
)
def test_bad_input_is_refused_before_the_model_runs(chat, prompt, settings, message):
    calls = counting_prefill(chat.model)
    with pytest.raises(InputError, match=message):
        chat.stream(prompt, **settings)
    with pytest.raises(InputError, match=message):
        chat.generate_batch([TEXT, prompt], **settings)
    assert not calls


def test_a_next_turn_runs_only_its_new_tokens(chat, net):
    first = list(range(10, 50))
    reply = chat.generate(first, 5, stop=()).tokens
    for prompt, shared in ([*first, *reply, 7, 8], 44), ([*first[:20], 9], 20), (first[:9], 8):
        for model in chat.model.clone(), chat.model:
            calls = counting_prefill(model)
            assert TextGenerator(model).generate(prompt, 6).tokens == greedy(net, prompt, 6)
            assert calls == [(shared, len(prompt) - shared)]


def test_a_cache_that_cannot_go_back_starts_again(net, tmp_path):
    model = with_assets(tmp_path, decoding={"context": CONTEXT, "rewinds": False})
    chat, calls = TextGenerator(model), counting_prefill(model)
    reply = chat.generate([5, 6, 7], 3, stop=()).tokens
    for prompt in [5, 6, 7, *reply, 8], [5, 6, 9]:
        assert chat.generate(prompt, 4).tokens == greedy(net, prompt, 4)
    assert calls == [(0, 3), (5, 2), (0, 3)]


def test_under_a_memory_limit_a_prompt_goes_in_pieces(chat, net):
    prompt, model = list(range(10, 100)), chat.model
    perplexity, calls = chat.perplexity(prompt), counting_prefill(model)
    chat.generate([5], 2)
    with pytest.raises(firebrick.MemoryLimitError):
        for _ in range(500):
            model.memory.limit = min(model.memory.limit, model.memory.planned_peak) * 9 // 10
            model.methods["prefill"]([[5] * len(prompt)], 0, len(prompt))
    calls.clear()
    assert chat.generate(prompt, 4).tokens == greedy(net, prompt, 4)
    assert len(calls) > 1 and sum(count for _, count in calls) == len(prompt)
    assert chat.perplexity(prompt) == pytest.approx(perplexity, rel=1e-5)


@pytest.mark.slow
def test_a_decoder_without_a_cache(tmp_path):
    net, tokenizer = save_checkpoint(tmp_path)
    recipe = replace(firebrick.from_huggingface(tmp_path, length=40), methods={})
    chat = TextGenerator(firebrick.load(firebrick.build(recipe, tmp_path / "a.brick")))
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    assert chat.generate(TEXT, 12).tokens == greedy(net, ids[0].tolist())
    assert chat.generate([5] * 38, stop=()).reason == "context"
    assert chat.perplexity(TEXT) == pytest.approx(net(ids, labels=ids).loss.exp().item(), 1e-4)


def test_whatever_changes_the_cache_in_between(chat):
    model, expected = chat.model, chat.generate(TEXT, 24, stop=())
    weights = model.state_dict()
    disturbances = [
        lambda: model.methods["prefill"]([[9] * 30], 0, 30),
        lambda: model.methods["decode"]([[9]], 2),
        lambda: TextGenerator(model).generate(HELLO, 3),
        lambda: next(chat.stream([7] * 9)),
        lambda: chat.perplexity(HELLO),
        lambda: model.load_state_dict(weights),
    ]
    for disturb in disturbances:
        pieces = []
        for piece in chat.stream(TEXT, 24, stop=()):
            pieces.append(piece)
            disturb()
        assert "".join(pieces) == expected.text
        assert chat.generate(TEXT, 24, stop=()) == expected
    for each in (model, fresh := firebrick.load(chat_brick()[0])):
        each.load_state_dict({key: value[::-1] for key, value in weights.items()})
    assert chat.generate(TEXT, 24) == TextGenerator(fresh).generate(TEXT, 24) != expected


def test_streams_in_turn_do_not_read_their_prompts_at_each_token(chat, monkeypatch):
    prompts, read, prefill = [[5] * 9, [6] * 9, [7] * 9], [], CachedDecoder._prefill
    alone = [list(chat.stream(prompt, 30, stop=())) for prompt in prompts]
    monkeypatch.setattr(CachedDecoder, "_prefill", lambda *args: read.append(1) or prefill(*args))
    together = zip_longest(*(chat.stream(prompt, 30, stop=()) for prompt in prompts))
    assert list(together) == list(zip_longest(*alone))
    assert len(read) < 2 * len(prompts)


def test_a_stream_follows_the_weights(chat, net):
    stream = chat.stream([5, 6], 20, stop=())
    for _ in range(3):
        next(stream)
        chat.generate([9], 1)
    before = [5, 6, *stream.tokens]
    changed = {key: value[::-1] for key, value in chat.model.state_dict().items()}
    chat.model.load_state_dict(changed)
    list(stream)
    assert (
        stream.tokens[len(before) - 2 :] == chat.generate(before, 22 - len(before), stop=()).tokens
    )


def test_threads_share_a_generator(chat):
    prompts = [[n] * n for n in range(3, 11)]
    alone = [chat.generate(prompt, 20).text for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert [each.text for each in pool.map(chat.generate, prompts, [20] * 8)] == alone
        assert list(pool.map(lambda prompt: "".join(chat.stream(prompt, 20)), prompts)) == alone


def test_ctrl_c_leaves_it_usable(chat, net):
    decode = chat.model.methods["decode"]

    def interrupted(*arguments):
        decode(*arguments)
        raise KeyboardInterrupt

    chat.model.methods["decode"] = interrupted
    with pytest.raises(KeyboardInterrupt):
        chat.generate([5, 6, 7])
    chat.model.methods["decode"] = decode
    assert chat.generate([5, 6, 7, 8], 12).tokens == greedy(net, [5, 6, 7, 8])


def test_logits_that_are_not_finite_are_an_error(chat):
    weights = {key: value.copy() for key, value in chat.model.state_dict().items()}
    weights["lm_head.weight"][200] = np.nan
    chat.model.load_state_dict(weights)
    for call in chat.generate, chat.perplexity, lambda text: chat.generate(text, 5, 1.0, top_k=2):
        with pytest.raises(firebrick.StateError, match="nan"):
            call(TEXT)


@pytest.mark.parametrize(("count", "stride"), [(2, None), (96, None), (250, None), (97, 95)])
def test_perplexity_is_transformers(chat, net, count, stride):
    ids, total, end = torch.randint(336, (1, count)), 0.0, 1
    for start in range(0, count, stride or CONTEXT // 2):
        window = ids[:, start : start + CONTEXT]
        labels = window.masked_fill(torch.arange(window.shape[1]) < end - start, -100)
        if new := start + window.shape[1] - end:
            total += net(window, labels=labels).loss.item() * new
            end += new
    expected = math.exp(total / (count - 1))
    assert chat.perplexity(ids, stride=stride) == pytest.approx(expected, rel=1e-4)


def test_the_assets_travel_and_are_checked(chat, tmp_path):
    expected, assets = chat.generate(HELLO, 8), dict(chat.model.assets)
    chat.model.save(saved := tmp_path / "saved.brick")
    moved = firebrick.build(saved, tmp_path / "moved.brick")
    model = firebrick.load(moved)
    assert (dict(model.assets), model.metadata) == (assets, {})
    assert TextGenerator(model).generate(HELLO, 8) == expected
    content = bytearray(saved.read_bytes())
    content[TensorFile(saved).offsets["__firebrick__/asset/tokenizer.json"] + 20] ^= 1
    (damaged := tmp_path / "damaged.brick").write_bytes(content)
    model = firebrick.load(damaged)
    with pytest.raises(BrickError, match=r"damaged.*tokenizer\.json"):
        TextGenerator(model)


def test_a_brick_that_lacks_something_says_so(net, tmp_path):
    bare = TextGenerator(with_assets(tmp_path, tokenizer=None))
    assert bare.generate([5, 6], 12) == firebrick.Generation("", greedy(net, [5, 6]), "length")
    for call in bare.generate, bare.stream, bare.perplexity:
        with pytest.raises(BrickError, match="no tokenizer"):
            call(TEXT)
    with pytest.raises(BrickError, match="no chat template"):
        TextGenerator(with_assets(tmp_path, tokenizer_config=None)).generate(HELLO)
    with pytest.raises(BrickError, match="Build it again"):
        TextGenerator(with_assets(tmp_path, decoding=None))
    with pytest.raises(BrickError, match="got a str"):
        TextGenerator("chat.brick")


def test_it_needs_the_text_extra_and_no_torch(chat):
    script = """
import sys, firebrick
sys.modules.update(torch=None, transformers=None, tokenizers=None, jinja2=None)
for package in "tokenizers", "jinja2", None:
    try:
        chat = firebrick.TextGenerator(firebrick.load(sys.argv[1]))
        print(chat.generate([{"role": "user", "content": "Hi"}], 5).tokens)
    except firebrick.MissingExtraError as error:
        assert package in str(error) and "[text]" in str(error), error
        del sys.modules[package]
"""
    run = python("-c", script, chat_brick()[0])
    expected = chat.generate([{"role": "user", "content": "Hi"}], 5).tokens
    assert (run.stdout, run.stderr) == (f"{expected}\n", "")


def printed(text):
    """The text as the command shows it."""
    is_control = [unicodedata.category(each) == "Cc" and each not in "\n\t" for each in text]
    return "".join(f"\\x{ord(c):02x}" if on else c for c, on in zip(text, is_control, strict=True))


def test_the_command_replies_and_shows_control_characters(chat, monkeypatch):
    path, question = chat_brick()[0], HELLO[0]["content"]
    expected = chat.generate(HELLO, 60, 3.0, top_p=0.99, seed=1, stop=()).text
    flags = "--max-new-tokens", 60, "--temperature", 3, "--top-p", 0.99, "--seed", 1, "--no-stop"
    done = command("generate", path, question, *flags)
    assert (done.returncode, done.stdout) == (0, printed(expected) + "\n")
    assert printed(expected) != expected == report("generate", path, question, *flags)["text"]
    assert re.search(r"60 tokens at [\d.]+ tokens/s", done.stderr)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"\ufeff{TEXT}\r\n"))
    assert report("generate", path, "--raw")["tokens"] == chat.generate(TEXT).tokens
    assert "no prompt" in refusal("generate", path)
    assert "context is 96" in refusal("generate", path, "word " * 96)
    assert "top_p is 2.0" in refusal("generate", path, "--chat", "--top-p", 2)
    assert "text or messages or token ids, in a context of 96" in command("inspect", path).stdout


def test_the_command_converses_and_forgets_what_does_not_fit(chat, monkeypatch):
    lines = ["It is cold!", "the north?", "the other", "the brick", "is good"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n\n".join(lines[1:])))
    flags = "--chat", "--system", "Be good", "--max-new-tokens", 4
    found = report("generate", chat_brick()[0], lines[0], *flags)
    messages = found["messages"]
    assert [each["content"] for each in messages[1::2]] == lines
    for turn in 2, 4:
        assert messages[turn]["content"] == chat.generate(messages[:turn], 4).text
    assert len(chat.encode(messages[:-1])) > CONTEXT and "forgets" in found["said"]
