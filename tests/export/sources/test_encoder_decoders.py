"""An encoder-decoder encodes once, and then gives transformers' logits from its caches."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import firebrick
from firebrick.runtime.tasks.text.speech import log_mel
from tests.support.architectures import DECODER, T5, TWO_STACKS

slow = pytest.mark.slow
LENGTH, CONTEXT = 40, 36
# Its buckets of distances end within the context.
RELATIVE = T5 | {"decoder_start_token_id": 0, "num_layers": 2, "relative_attention_num_buckets": 8}
RELATIVE |= {"relative_attention_max_distance": 20, "tie_word_embeddings": False}
LEARNED = TWO_STACKS | {"init_std": 0.3, "decoder_layers": 2, "max_position_embeddings": 64}
SETTINGS = {
    **dict.fromkeys(["t5", "umt5"], RELATIVE),
    **dict.fromkeys(["bart", "mbart", "pegasus", "m2m_100", "mvp"], LEARNED),
    "marian": LEARNED | {"decoder_vocab_size": 50},
    "t5gemma": {"encoder": DECODER, "decoder": DECODER | {"sliding_window": 6}, "vocab_size": 50},
    "whisper": LEARNED | {"num_mel_bins": 8, "max_source_positions": 6},
}
SOURCE, TOKENS = torch.arange(3, 16).unsqueeze(0), torch.arange(CONTEXT).unsqueeze(0) * 7 % 45 + 3


def checkpoint(name, folder, **generation):
    config = transformers.AutoConfig.for_model(name, **SETTINGS[name])
    kind = "AutoModelForSpeechSeq2Seq" if name == "whisper" else "AutoModelForSeq2SeqLM"
    net = getattr(transformers, kind).from_config(config).eval()
    net.generation_config.update(**generation)
    net.save_pretrained(folder)
    return net


def methods_only(folder, **options):
    recipe = firebrick.from_huggingface(folder, length=LENGTH, context=CONTEXT, **options)
    return replace(recipe, inputs=None, batch_axis=None)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    torch.manual_seed(0)
    rules = {"forced_bos_token_id": 5, "forced_eos_token_id": 1, "no_repeat_ngram_size": 2}
    net = checkpoint("t5", folder := tmp_path_factory.mktemp("t5"), **rules)
    return firebrick.build(methods_only(folder), folder / "model.brick"), net


@torch.no_grad()
def assert_decodes(methods, net, source, atol=1e-4):
    expected = net(source, decoder_input_ids=TOKENS).logits[0]
    methods["encode"](source)
    # Padded, then longer, then back over tokens that the cache holds.
    for start, count, width in (0, 3, 5), (3, 27, 27), (20, 11, 12):
        arguments = TOKENS[:, start : start + width], torch.tensor(start), torch.tensor(count)
        found = methods["prefill"](*arguments)
        np.testing.assert_allclose(found[0], expected[start + count - 1], atol=atol)
    for at in range(31, CONTEXT):
        found = methods["decode"](TOKENS[:, [at]], torch.tensor(at))
        np.testing.assert_allclose(found[0], expected[at], atol=atol)


def test_sources_of_any_length_give_the_models_logits(built):
    model = firebrick.load(built[0])
    assert model.check().ok
    for length in LENGTH, 1, 13:
        assert_decodes(model.methods, built[1], torch.randint(50, (1, length)))
    with pytest.raises(IndexError, match=f"holds {CONTEXT} tokens"):
        model.methods["decode"]([[3]], CONTEXT)
    model.methods["encode"](SOURCE)
    with pytest.raises(firebrick.InputError, match="past the tokens"):
        model.methods["decode"]([[3]], 1)


def test_decoding_needs_a_source_that_these_weights_encoded(built, tmp_path):
    def refused(model, cause):
        with pytest.raises(firebrick.InputError, match=f"{cause}.*Call encode"):
            model.methods["decode"]([[0]], 0)

    refused(model := firebrick.load(built[0]), "none has been encoded")
    model.methods["encode"](SOURCE)
    model.save(tmp_path / "a.brick")
    refused(firebrick.load(tmp_path / "a.brick"), "does not keep its cache")
    model.load_state_dict((other := checkpoint("t5", tmp_path / "other")).state_dict())
    refused(model, "weights have changed")
    assert_decodes(model.methods, other, SOURCE)


def test_a_clone_keeps_the_source_and_files_do_not(built, tmp_path):
    model, saved = firebrick.load(built[0]), []
    for source in SOURCE, SOURCE.flip(1):
        twin = model.clone()
        model.methods["encode"](source)
        model.save(tmp_path / "a.brick")
        model.save_state(tmp_path / "a.safetensors")
        saved.append([path.read_bytes() for path in sorted(tmp_path.iterdir())])
        model, previous = twin, model
        kept = previous.clone()
        previous.methods["encode"]([[4, 4]])
        expected = built[1](source, decoder_input_ids=TOKENS[:, :1]).logits[0].detach()
        np.testing.assert_allclose(kept.methods["decode"](TOKENS[:, :1], 0), expected, atol=1e-4)
    assert saved[0] == saved[1]


def greedy(net, source, count, **options):
    found = net.generate(source, max_new_tokens=count, do_sample=False, use_cache=True, **options)
    return found[0].tolist()


def test_a_generator_gives_transformers_tokens(built):
    generator, sources = firebrick.TextGenerator(firebrick.load(built[0])), [SOURCE, SOURCE[:, 9:]]
    found = generator.generate_batch([each[0].tolist() for each in sources], 12)
    assert [each.tokens for each in found] == [greedy(built[1], x, 12)[1:] for x in sources]
    assert len(generator.generate([3] * LENGTH, None, stop=()).tokens) == CONTEXT - 1
    with pytest.raises(firebrick.InputError, match=f"{LENGTH + 1} tokens.*at most {LENGTH}"):
        generator.generate([3] * (LENGTH + 1))
    with pytest.raises(firebrick.InputError, match="model of speech"):
        generator.generate([3], language="en")


@slow
@pytest.mark.parametrize("name", [name for name in SETTINGS if name not in ("t5", "mvp")])
def test_another_architecture(name, tmp_path):
    net = checkpoint(name, tmp_path)
    model = firebrick.load(firebrick.build(methods_only(tmp_path), tmp_path / "a.brick"))
    assert_decodes(model.methods, net, torch.randn(1, 8, 12) if name == "whisper" else SOURCE)


@slow
@pytest.mark.filterwarnings("ignore:The model is built with")
def test_an_architecture_that_takes_no_cache_generates_through_predict(tmp_path):
    net = checkpoint("mvp", tmp_path, eos_token_id=49, forced_eos_token_id=None)
    with pytest.warns(UserWarning, match="no encode, prefill or decode"):
        recipe = firebrick.from_huggingface(tmp_path, length=16)
    model = firebrick.load(firebrick.build(recipe, tmp_path / "a.brick"))
    found = firebrick.TextGenerator(model).generate(SOURCE[0].tolist(), 8)
    assert found.tokens == greedy(net, SOURCE, 8)[1:]


@slow
@pytest.mark.parametrize(("quantize", "cache"), [(None, 32), ("int4", 32), ("int4", 16)])
def test_a_tuned_adapter_decodes_as_it_predicts(quantize, cache, tmp_path, monkeypatch):
    if cache == 32:
        monkeypatch.setattr("firebrick.export.weights.sources.IN_GROUPS", ())
    sizes = {"d_model": 72, "d_kv": 24, "num_layers": 1}  # large enough to be quantized
    config = transformers.AutoConfig.for_model("t5", **RELATIVE | sizes)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path)
    options = {"length": LENGTH, "context": CONTEXT, "train": True, "lora": 2, "lr": 0.05}
    recipe = replace(firebrick.from_huggingface(tmp_path, **options), quantize=quantize)
    model = firebrick.load(firebrick.build(recipe, tmp_path / "a.brick"))

    def whole(source, decoder_input_ids):
        inputs = {"input_ids": source, "attention_mask": torch.ones_like(source)}
        return model.predict(**inputs, decoder_input_ids=decoder_input_ids)

    before = whole(SOURCE, TOKENS).logits
    for _ in range(3):
        model.train_step(**recipe.train.batch)
    after = whole(SOURCE, TOKENS).logits
    # A cache in float16 tips roundings of the int8 activations after it.
    atol = 2 / 127 * np.abs(after).max() if cache == 16 else 1e-4
    assert np.abs(after - before).max() > 10 * atol
    assert_decodes(model.methods, whole, SOURCE, atol=atol)


@pytest.mark.parametrize("mels", [80, 128])
def test_a_waveform_has_whispers_features(mels):
    extractor = transformers.WhisperFeatureExtractor(feature_size=mels, chunk_length=2)
    waveform = np.sin(np.arange(20_000) ** 2 / 2e4) + np.random.default_rng(0).normal(
        0, 0.01, 20_000
    )
    expected = extractor(waveform, sampling_rate=16_000).input_features[0]
    np.testing.assert_allclose(log_mel(waveform, extractor.to_dict()), expected, atol=1e-4)
    with pytest.raises(firebrick.InputError, match="32001 samples"):
        log_mel(np.zeros(32_001), extractor.to_dict())


@slow
def test_whisper_tiny_gives_transformers_tokens(tmp_path):
    name = "openai/whisper-tiny"
    recipe = replace(firebrick.from_huggingface(name), inputs=None, batch_axis=None)
    model = firebrick.load(firebrick.build(recipe, tmp_path / "a.brick"))
    net = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name, dtype=torch.float32)
    generator, seconds = firebrick.TextGenerator(model), np.arange(48_000) / 16_000
    waveform = np.sin(900 * seconds + 40 * np.sin(9 * seconds)) * np.sin(7 * seconds) ** 2
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(waveform, sampling_rate=16_000, return_tensors="pt").input_features
    for prompt, options in [
        (features.numpy(), {}),
        (features[0].numpy(), {"language": "fr"}),
        (waveform, {"task": "translate"}),
    ]:
        found = generator.generate(prompt, 12, **options)
        # transformers leaves the end token out.
        assert found.tokens[: -1 if found.reason == "stop" else None] == greedy(
            net, features, 12, **options
        )
    for prompt, options, problem in [
        ("Hello", {}, "array of floats"),
        (features[:, :, :100].numpy(), {}, "3000"),
        (waveform, {"language": "xx"}, "must be one of"),
    ]:
        with pytest.raises(firebrick.InputError, match=problem):
            generator.generate(prompt, **options)
