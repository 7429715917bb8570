"""A decoder attends only to keys that its present weights made, and no file holds them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import firebrick
from firebrick.runtime.model import session_of
from tests.support.architectures import config_of
from tests.support.compare import GPU

PROMPT = list(range(3, 13))
PIECES = 1, 1, 3, 1, 17, 1, 1, 90, 1, 40, 1, 1, 42
CONTEXT, TOKEN_BYTES = 32768, 2 * 2 * 8 * 4
# A layer with a window and one without, whose scores are large enough for the cap to matter.
GEMMA = {"num_hidden_layers": 2, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8}
GEMMA |= {"tie_word_embeddings": False, "max_position_embeddings": CONTEXT}


def checkpoint(folder, name, **settings):
    net = transformers.AutoModelForCausalLM.from_config(config_of(name, **settings)).eval()
    net.save_pretrained(folder)
    return net


def build(folder, context=CONTEXT, **options):
    recipe = firebrick.from_huggingface(folder, length=8, context=context)
    recipe = replace(recipe, inputs=None, dynamic_shapes=None, batch_axis=None)
    return firebrick.build(recipe, folder / "model.brick", **options)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    net = checkpoint(folder := tmp_path_factory.mktemp("decoder"), "gemma2", **GEMMA)
    return build(folder), net


def prefill(model, tokens):
    return model.methods["prefill"]([tokens + [0] * (32 - len(tokens))], 0, len(tokens))


def assert_continues(model, net):
    expected = net(torch.tensor([[*PROMPT, 20]])).logits[:, -1].detach()
    np.testing.assert_allclose(model.methods["decode"]([[20]], len(PROMPT)), expected, atol=1e-4)


def test_files_do_not_depend_on_the_prompt(built, tmp_path):
    def files(prompt):
        prefill(model := firebrick.load(built[0]), prompt)
        model.save(tmp_path / "a.brick")
        model.save_state(tmp_path / "a.safetensors")
        return model, [path.read_bytes() for path in sorted(tmp_path.iterdir())]

    other, (model, ours) = files([7, 7])[1], files(PROMPT)
    assert ours == other
    assert_continues(model.clone(), built[1])
    with pytest.raises(firebrick.InputError, match="does not keep its cache"):
        assert_continues(firebrick.load(tmp_path / "a.brick"), built[1])


def test_new_weights_need_the_sequence_again(built, tmp_path):
    prefill(model := firebrick.load(built[0]), PROMPT)
    model.load_state_dict((other := checkpoint(tmp_path, "gemma2", **GEMMA)).state_dict())
    with pytest.raises(firebrick.InputError, match="weights have changed"):
        assert_continues(model, other)
    prefill(model, PROMPT)
    assert_continues(model, other)


def test_the_keys_of_a_longer_sequence_are_out_of_reach(built):
    model, net = firebrick.load(built[0]), built[1]
    table = net.model.embed_tokens.weight.detach().index_fill(0, torch.tensor([49]), torch.inf)
    model.load_state_dict({"model.embed_tokens.weight": table}, strict=False)
    assert np.isnan(prefill(model, [49] * 32)).all()
    prefill(model, PROMPT)
    with pytest.raises(firebrick.InputError, match="past the tokens"):
        model.methods["decode"]([[20]], len(PROMPT) + 1)
    assert_continues(model, net)


def assert_walks(model, net, counts, atol=1e-4):
    """Gives a text in pieces of these lengths, with padding, and compares the logits after each."""
    ids = torch.randint(3, 49, (1, sum(counts)), generator=torch.Generator().manual_seed(0))
    expected, ids, position = net(ids).logits[0].detach(), ids.numpy(), 0
    for count in counts:
        piece = ids[:, position : position + count]
        if count == 1:
            found = model.methods["decode"](piece, position)
        else:
            found = model.methods["prefill"](np.pad(piece, ((0, 0), (0, 5))), position, count)
        position += count
        np.testing.assert_allclose(found[0], expected[position - 1], atol=atol)
    scores = expected.log_softmax(-1)[np.arange(7, position - 1), ids[0, 8:]]
    found = model.methods["score"](ids[:, 7:-1], 7, ids[:, 8:])
    np.testing.assert_allclose(found[0], scores, atol=atol)


def test_a_text_in_any_pieces_gives_the_logits_of_one_pass(built):
    assert_walks(firebrick.load(built[0]), built[1], PIECES)


def test_a_refused_call_leaves_the_cache_as_it_was(built):
    prefill(model := firebrick.load(built[0]), PROMPT)
    with pytest.raises(IndexError):
        model.methods["score"]([[5, 6]], 2, [[7, 50]])
    with pytest.raises(IndexError, match=f"holds {CONTEXT} tokens"):
        model.methods["prefill"]([[5] * 3], 1, 4)
    assert_continues(model, built[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "settings"),
    [
        ("llama", "cpu", {"num_attention_heads": 16, "head_dim": 44}),
        ("gpt_neo", "cpu", {"max_position_embeddings": 600}),
        ("phi", "cpu", {"hidden_size": 48, "initializer_range": 0.3}),
        ("bloom", "cpu", {"initializer_range": 0.3}),
        ("falcon", "cpu", {"alibi": True}),
        ("gpt_oss", "cpu", {"sliding_window": 80}),
        ("deepseek_v3", "cpu", {}),
        ("llama", GPU, {"num_attention_heads": 16, "head_dim": 44}),
        ("gemma2", GPU, GEMMA),
        ("bloom", GPU, {"initializer_range": 0.3}),
        ("gemma2", "emulated-gpu", GEMMA),
        ("gpt_oss", GPU, {"sliding_window": 80}),
    ],
)
def test_each_kind_of_attention_on_each_kind_of_target(name, target, settings, tmp_path):
    net = checkpoint(tmp_path, name, **settings)
    model = firebrick.load(build(tmp_path, 600, targets=[target]), device=target)
    assert_walks(model, net, PIECES)


def held(model):
    return session_of(model).budget.held()


def test_the_file_and_the_plan_have_nothing_for_an_unused_context(built):
    assert built[0].stat().st_size < CONTEXT * TOKEN_BYTES // 4
    model = firebrick.load(built[0], memory_limit=CONTEXT * TOKEN_BYTES // 4)
    prefill(model, PROMPT)
    with pytest.raises(firebrick.MemoryLimitError, match="keep the sequence under"):
        model.methods["prefill"]([[5] * (CONTEXT // 2)], 0, CONTEXT // 2)
    assert_continues(model, built[1])


def test_a_cache_gives_memory_back_and_keeps_its_sequence(built):
    prefill(model := firebrick.load(built[0]), PROMPT)
    model.methods["prefill"]([[5] * 4000], len(PROMPT), 4000)
    model.memory.limit = limit = 3000 * TOKEN_BYTES
    assert held(model) <= limit
    model.memory.limit = "1GB"
    assert_continues(model, built[1])  # this reads the spill file, and shortens the sequence
    model.memory.limit = limit
    assert_continues(model, built[1])
    assert held(model) <= limit


def test_a_clone_copies_only_the_tokens_that_it_keeps(built):
    prefill(model := firebrick.load(built[0]), PROMPT)
    model.methods["prefill"]([[5] * 2000], len(PROMPT), 2000)
    before, twin = held(model), model.clone()
    assert before > 2000 * TOKEN_BYTES and held(model) == before
    assert_continues(twin, built[1])
    assert held(model) - before < 500 * TOKEN_BYTES
    expected = built[1](torch.tensor([PROMPT + [5] * 2001])).logits[:, -1].detach()
    twin.memory.limit = 2000 * TOKEN_BYTES  # which sends the long sequence to the spill file
    assert_continues(twin, built[1])
    twin.memory.limit = "1GB"
    np.testing.assert_allclose(model.methods["decode"]([[5]], 2010), expected, atol=1e-4)


FACTORS = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "limit", "rope"),
    [
        ("llama", 16, {"rope_type": "dynamic", "factor": 4.0}),
        ("phi3", 64, {"rope_type": "longrope", **FACTORS}),
        ("llama", 64, {"rope_type": "longrope", "factor": 4.0, **FACTORS}),
        ("llama", 64, {"rope_type": "yarn", "factor": 4.0}),
    ],
)
def test_rescaled_rotary_factors_generate_past_their_change(name, limit, rope, tmp_path):
    original = {} if limit == 16 else {"original_max_position_embeddings": 16}
    settings = {"max_position_embeddings": limit, "initializer_range": 0.5, "num_hidden_layers": 2}
    settings |= original if name == "phi3" else {}
    checkpoint(tmp_path, name, rope_parameters=rope | original | {"rope_theta": 1e2}, **settings)
    recipe = firebrick.from_huggingface(tmp_path, context=64)
    chat = firebrick.TextGenerator(firebrick.load(firebrick.build(recipe, tmp_path / "a.brick")))
    for length in (10, 30, 12, 20):
        # A model keeps the factors of its longest sequence, so each prompt gets a new one.
        net = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        ids = torch.arange(3, 3 + length)[None]
        greedy = {"max_new_tokens": 24, "do_sample": False, "eos_token_id": None}
        expected = net.generate(ids, attention_mask=torch.ones_like(ids), **greedy)[0, length:]
        found = chat.generate(ids[0].tolist(), max_new_tokens=24, temperature=0, stop=())
        assert list(found.tokens) == expected.tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "context", "settings"),
    [("llama", 2**17, {"max_position_embeddings": 2**17}), ("falcon", 600, {"alibi": True})],
)
def test_a_quantized_decoder_keeps_half_the_bytes(name, context, settings, tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.1}
    net = checkpoint(tmp_path, name, **sizes, **settings)
    recipe = firebrick.from_huggingface(tmp_path, length=8, context=context)
    path = firebrick.build(replace(recipe, quantize="int8-dynamic"), tmp_path / "a.brick")
    assert_walks(model := firebrick.load(path, memory_limit="4MB"), net, PIECES, atol=0.1)
    places = session_of(model).state.places.items()
    assert {slot["dtype"] for key, (_, slot) in places if key.endswith(".keys")} == {"float16"}
