"""Times greedy generation by encoder-decoders, with the encoder, against transformers' own.

python -m benchmarks.speed.encoder_decoders
python -m benchmarks.speed.encoder_decoders whisper-tiny --tokens 32 --bricks folder

Both sides are float32, go on past the end token, and must give the same tokens. Whisper is told the
language, since transformers would run its encoder twice to detect it.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import rounds
from benchmarks.harness.watching import in_own_process
from firebrick.runtime.system.detect import usable_cores

MODELS = {"flan-t5-small": "google/flan-t5-small", "whisper-tiny": "openai/whisper-tiny"}
CONTENDERS = ("firebrick", "transformers")
TEXT = (
    "Translate to German: The kiln was fired at dawn, and by noon the whole village could smell "
    "the smoke. The potter's daughter carried water from the river, while her brothers split wood "
    "behind the house. Nobody knew yet whether the bricks would crack, but they had all been "
    "promised a new school before the winter."
)


def prepare(name: str, brick: Path, prompt: Path) -> None:
    """Writes the prompt, and builds the brick unless it is there."""
    import transformers

    import firebrick

    if not brick.exists():
        recipe = replace(firebrick.from_huggingface(MODELS[name]), inputs=None, batch_axis=None)
        firebrick.build(recipe, brick, check=False, golden=False)
    processor = transformers.AutoProcessor.from_pretrained(MODELS[name])
    if name.startswith("whisper"):
        seconds = np.arange(160_000) / 16_000
        sound = np.sin(900 * seconds + 40 * np.sin(9 * seconds)) * np.sin(7 * seconds) ** 2
        np.save(prompt, processor(sound, sampling_rate=16_000).input_features)
    else:
        np.save(prompt, [processor(TEXT).input_ids])


def make_step(
    contender: str, name: str, brick: Path, prompt: Path, count: int, threads: int
) -> Callable[[int], list[int]]:
    source, is_speech = np.load(prompt), name.startswith("whisper")
    options: dict[str, object] = {"language": "en"} if is_speech else {}
    if contender == "firebrick":
        import firebrick

        generator = firebrick.TextGenerator(firebrick.load(brick, threads=threads))
        return lambda _: generator.generate(source, count, stop=(), **options).tokens
    import torch
    import transformers

    from benchmarks.harness.eager import use_threads

    use_threads(threads)
    transformers.logging.set_verbosity_error()
    kind = "AutoModelForSpeechSeq2Seq" if is_speech else "AutoModelForSeq2SeqLM"
    net = getattr(transformers, kind).from_pretrained(MODELS[name], dtype=torch.float32)
    # No token has this id, so none ends the text.
    options |= {"eos_token_id": net.config.vocab_size, "max_new_tokens": count, "use_cache": True}
    options |= {"force_unique_generate_call": True} if is_speech else {}
    generate = torch.inference_mode()(net.generate)
    return lambda _: generate(torch.from_numpy(source), **options)[0, -count:].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--bricks", type=Path, help="a folder that keeps each MODEL.brick")
    options = parser.parse_args()
    rounds.print_heads(["model", *rounds.HEADS])
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            brick = Path(options.bricks or folder, f"{name}.brick")
            subject = name, brick, Path(folder, "prompt.npy")
            in_own_process(prepare, *subject)
            arguments = *subject, options.tokens, options.threads
            records = rounds.race(make_step, CONTENDERS, arguments, options.rounds, atol=None)
        for row in rounds.figures(records):
            rounds.print_row([name, *row])
        np.testing.assert_array_equal(*(each.first_results for each in records.values()))


if __name__ == "__main__":
    main()
