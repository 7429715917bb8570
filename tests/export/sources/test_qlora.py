"""An adapter over quantized weights, against peft on the same weights and on the original ones."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import firebrick
from firebrick.runtime.format.brick import read_brick
from firebrick.runtime.tasks.text.settings import DecodingSettings
from tests.support.cli import report
from tests.support.language import save_checkpoint

QUESTION = [{"role": "user", "content": "what is the weather?"}]
ANSWER = "It is cold 🙂"


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["int4", "int8-dynamic", "int8"])
def test_no_weight_or_whole_logits_are_in_the_arena(mode, tmp_path):
    width, vocabulary, rows = 1056, 20_001, 200
    torch.manual_seed(0)
    table, hidden = torch.nn.Embedding(vocabulary, width), torch.nn.Linear(width, width)
    table.weight.data /= width**0.5
    net = torch.nn.ModuleList([table.requires_grad_(False), hidden.requires_grad_(False)])
    net.shift = torch.nn.Parameter(torch.zeros(width))

    def loss(net, ids, labels):
        logits = torch.nn.functional.linear(net[1](net[0](ids) + net.shift), net[0].weight)
        return torch.nn.functional.cross_entropy(logits, labels)

    batch, free = tuple(torch.randint(vocabulary, (2, rows))), {0: torch.export.Dim("n", max=1024)}
    optimizer = torch.optim.SGD([net.shift], lr=0.1)
    objective = firebrick.Objective(loss, batch, optimizer, dynamic_shapes=(free, free))
    path = firebrick.build(
        firebrick.Recipe(net, train=objective, quantize=mode), tmp_path / "brick"
    )
    (program,) = read_brick(path).manifest["objectives"]["train"]["gradient"]["programs"]
    assert program["schedule"]["scratch_size"] < table.weight.nbytes / 2


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["int4", "int8-dynamic", "int8"])
def test_a_tuned_brick_answers_and_peft_loads_its_adapter(mode, tmp_path):
    import peft

    sizes = {"hidden_size": 72, "intermediate_size": 100, "head_dim": 24, "num_hidden_layers": 2}
    base, tokenizer = save_checkpoint(tmp_path, **sizes, initializer_range=0.1)
    recipe = firebrick.from_huggingface(tmp_path, train=True, lora=8, length=48)
    given = firebrick.from_huggingface(tmp_path, train=True, lora=8, lr=5e-5, length=48)
    assert DecodingSettings.of(given.assets).adapter_rate is None
    path = firebrick.build(replace(recipe, quantize=mode), tmp_path / "chat.brick")
    chat, lean = (
        firebrick.TextGenerator(firebrick.load(path, rungs=rungs))
        for rungs in ([], ["recompute", "page"])
    )
    assert chat.generate(QUESTION, 12).text != ANSWER
    examples = [{"prompt": QUESTION, "completion": ANSWER}]
    np.testing.assert_array_equal(chat.fit(examples, lr=0.01), lean.fit(examples, lr=0.01))
    assert chat.generate(QUESTION, 12).text == ANSWER

    # The build was given no rate, so both ways to train take one that suits an adapter.
    usual = firebrick.TextGenerator(firebrick.load(path)).fit(examples, 2, anneal=False)
    chosen = firebrick.TextGenerator(firebrick.load(path)).fit(examples, 2, lr=1e-3, anneal=False)
    (data := tmp_path / "chats.jsonl").write_text(json.dumps(examples[0]))
    done = report("train", path, data, "-o", tmp_path / "tuned.brick", "--steps", 2)
    assert [*usual] == [*chosen] == pytest.approx([each["loss"] for each in done["epochs"]])

    chat.model.save_adapter(tmp_path / "adapter")
    tuned = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    asked = torch.tensor([chat.encode(QUESTION)])
    reply = tuned.generate(input_ids=asked, max_new_tokens=12, do_sample=False)[0, asked.shape[1] :]
    assert tokenizer.decode(reply) == ANSWER + "<|im_end|>"
