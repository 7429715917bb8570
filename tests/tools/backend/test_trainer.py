"""The backend under transformers' Trainer, on ragged batches."""

import pytest
import torch

from tests.support.backend import counting
from tests.support.pages import blocks

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
NO_DROPOUT = {
    "bert": {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "intermediate_size": 64},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "llama": {"intermediate_size": 64, "num_key_value_heads": 1},
}


def examples(kind):
    """The last batch is short, and most batches have a length of their own."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(3, 40, (46,), generator=generator).tolist()
    rows = [torch.randint(1, 99, (length,), generator=generator) for length in lengths]
    return [{"input_ids": ids, "labels": ids[0] % 2 if kind == "bert" else ids} for ids in rows]


def collate(rows):
    def padded(key, value):
        return torch.nn.utils.rnn.pad_sequence([row[key] for row in rows], True, value)

    ids, labels = padded("input_ids", 0), [row["labels"] for row in rows]
    labels = padded("labels", -100) if labels[0].ndim else torch.stack(labels)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}


def trained(kind, folder, *, compiles):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **NO_DROPOUT[kind])
    is_classifier = kind == "bert"
    task = "AutoModelForSequenceClassification" if is_classifier else "AutoModelForCausalLM"
    model = getattr(transformers, task).from_config(config)
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        num_train_epochs=2,
        learning_rate=3e-3,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    names = {"model": model, "arguments": arguments, "data": examples(kind), "collator": collate}
    code = next(block for block in blocks("backend") if "Trainer(" in block)
    exec(code if compiles else code.replace('model.compile(backend="firebrick")', ""), names)
    trainer = names["trainer"]
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, trainer.evaluate(examples(kind))["eval_loss"]


@pytest.mark.parametrize("kind", NO_DROPOUT)
def test_the_manuals_example_gives_eagers_losses(kind, tmp_path):
    pytest.importorskip("accelerate")
    expected = trained(kind, tmp_path, compiles=False)
    with counting() as counts:
        found = trained(kind, tmp_path, compiles=True)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    assert len(found[0]) == 24 and counts.backward_calls >= 24 and not counts.eager_calls, counts


def test_accelerate_still_refuses_the_name_as_the_manual_says(tmp_path):
    import transformers

    pytest.importorskip("accelerate")
    arguments = transformers.TrainingArguments(
        tmp_path, torch_compile_backend="firebrick", use_cpu=True
    )
    with pytest.raises(ValueError, match="FIREBRICK"):
        transformers.Trainer(torch.nn.Linear(1, 1), arguments)
