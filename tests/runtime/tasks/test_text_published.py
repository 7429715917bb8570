"""Published checkpoints give transformers' tokens and text."""

from dataclasses import replace

import pytest
import torch
import transformers

import firebrick
from firebrick.export.frontends.huggingface.preprocessing import tokenizer_assets
from firebrick.runtime.tasks.text.pieces import Detokenizer
from firebrick.runtime.tasks.text.tokenizer import Tokenizer
from tests.support.cli import ROOT

pytestmark = pytest.mark.slow

SMOL, GPT2, T5 = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google/flan-t5-small",
)
PROMPTS = [
    "The café's crème brûlée 🍮🙂 is",
    "Translate to German: Zoë is naïve, isn't she? 👩‍👩‍👧",
    "🙂🙂🙂 日本語 🙂🙂🙂 日本語 🙂",
]


@pytest.mark.parametrize("name", [SMOL, GPT2, T5, "distilbert/distilbert-base-uncased"])
def test_a_tokenizer_reads_and_writes_as_in_transformers(name):
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    ours = Tokenizer(tokenizer_assets(theirs))
    for text in [*PROMPTS, (ROOT / "LICENSE").read_text()]:
        ids = theirs(text).input_ids
        assert ours.encode(text) == ids
        detokenizer = Detokenizer(ours)
        pieces = [*map(detokenizer.add, ids), detokenizer.finish()]
        assert "".join(pieces) == theirs.decode(ids, skip_special_tokens=True)
    special = set(theirs.all_special_ids) - {ours.config.get("unknown_id")}
    typed = ours.encode(" and ".join(theirs.all_special_tokens))
    assert [n for n in typed if n in special] == [n for n in ours.encode("and") if n in special]


@pytest.mark.parametrize("name", [SMOL, GPT2, T5])
def test_greedy_text_is_transformers(name, tmp_path):
    recipe = replace(firebrick.from_huggingface(name, context=256), inputs=None, batch_axis=None)
    chat = firebrick.TextGenerator(firebrick.load(firebrick.build(recipe, tmp_path / "a.brick")))
    kind = transformers.AutoModelForSeq2SeqLM if name == T5 else transformers.AutoModelForCausalLM
    net = kind.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    cases = [(text, tokenizer(text).input_ids) for text in PROMPTS]
    for text in PROMPTS[:2] if chat.has_chat_template else ():
        messages = [{"role": "user", "content": text}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        cases.append((messages, ids))
    for prompt, ids in cases:
        found = net.generate(torch.tensor([ids]), max_new_tokens=32, do_sample=False)
        expected, result = found[0, 1 if name == T5 else len(ids) :], chat.generate(prompt, 32)
        assert result.tokens == expected.tolist()
        assert result.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert "".join(chat.stream(prompt, 32)) == result.text
    if name != T5:
        ids = tokenizer(text := " ".join(PROMPTS), return_tensors="pt").input_ids
        assert chat.perplexity(text) == pytest.approx(net(ids, labels=ids).loss.exp().item(), 1e-3)
