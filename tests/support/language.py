"""A tiny chat model with random weights, and tokenizers that are trained on the spot."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import firebrick
from tests.support.architectures import config_of

CONTEXT = 96
CORPUS = [
    "The café's crème brûlée isn't cheap, but it is good 🙂.",
    "system user assistant: what is the weather in the north? It is cold!",
    "日本語 and naïve readers think that the other brick is the better one.\n",
] * 3
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_FOLDER = TemporaryDirectory()


def byte_level(template=CHATML):
    """As GPT-2's and SmolLM2's, with a start token in front of a plain text."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=["<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", chat_template=template
    )


def save_checkpoint(folder, name="llama", **settings):
    """Returns the model and its tokenizer. The model has a few more ids than the tokenizer."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = config_of(name, vocab_size=336, **settings)
        net = transformers.AutoModelForCausalLM.from_config(config).eval()
    net.save_pretrained(folder)
    (tokenizer := byte_level()).save_pretrained(folder)
    return net, tokenizer


@cache
def chat_brick():
    """The path of a brick that only generates, with its model and its tokenizer."""
    # It is wide enough for a long prompt to need more memory than a short one.
    net, tokenizer = save_checkpoint(folder := Path(_FOLDER.name), intermediate_size=1024)
    recipe = firebrick.from_huggingface(folder, context=CONTEXT)
    recipe = replace(recipe, inputs=None, batch_axis=None)
    return firebrick.build(recipe, folder / "chat.brick"), net, tokenizer
