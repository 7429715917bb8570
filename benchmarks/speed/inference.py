"""Times pretrained models in Firebrick, ONNX Runtime, OpenVINO and eager torch, in turns.

python -m benchmarks.speed.inference minilm distilgpt2 --threads 2

Any Hugging Face repository of an encoder or an image model will also do as a name.
"""

import argparse
import inspect
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import rounds
from benchmarks.harness.watching import in_own_process
from firebrick.runtime.system.detect import usable_cores

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet50": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    "mobilenet_v2": "",  # from its config
    "whisper": "openai/whisper-tiny",  # its encoder, on 30 seconds
    "distilgpt2": "distilbert/distilgpt2",
}
DECODERS = {"distilgpt2"}  # of which one token is timed, when the cache is half full
ENGINES = ("firebrick", "onnxruntime", "openvino", "eager")

Step = Callable[[int], np.ndarray]
"""Returns the model's first output."""


def _recipe(name: str, length: int) -> Any:
    import torch
    import transformers

    import firebrick
    from benchmarks.harness.published import mobilenet_v2

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if name == "whisper":
        encoder = transformers.WhisperModel.from_pretrained(MODELS[name]).encoder
        return firebrick.Recipe(encoder.eval(), {"input_features": torch.randn(1, 80, 3000)})
    if name == "mobilenet_v2":
        work = mobilenet_v2(rows=4)
        # Without real statistics the activations would fade into denormals, which slow some peers.
        torch.optim.swa_utils.update_bn([work.batch], work.model)
        return firebrick.Recipe(work.model.eval(), {"pixel_values": work.batch[0][:1].clone()})
    return firebrick.from_huggingface(MODELS.get(name, name), length=length)


def prepare(name: str, length: int, folder: Path) -> None:
    """Every engine gets the same fixed shapes, with no padding."""
    import firebrick

    loaded = _recipe(name, length)
    inputs = dict(loaded.inputs)
    if "input_ids" in inputs:  # the example is shorter than the bound
        inputs = {key: x.repeat(1, length)[:, :length].contiguous() for key, x in inputs.items()}
    if "attention_mask" in inputs:
        inputs["attention_mask"].fill_(1)
    np.savez(folder / "inputs.npz", **inputs)
    if name in DECODERS:
        recipe = firebrick.Recipe(loaded.model, methods={"decode": loaded.methods["decode"]})
    else:
        recipe = firebrick.Recipe(loaded.model, inputs)
        firebrick.to_onnx(recipe, folder / "model.onnx")
    # The race compares the results.
    firebrick.build(recipe, folder / "model.brick", check=False, golden=False)


def predictor(engine: str, name: str, length: int, folder: Path, threads: int) -> Step:
    inputs, graph = dict(np.load(folder / "inputs.npz")), str(folder / "model.onnx")
    if engine == "firebrick":
        import firebrick

        model = firebrick.load(folder / "model.brick", threads=threads)
        return lambda _: next(iter(model.predict(**inputs).values()))
    if engine == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        return lambda _: session.run(None, inputs)[0]
    if engine == "openvino":
        # Importing OpenVINO would report its use, if it could import this.
        sys.modules["openvino_telemetry"] = None
        import openvino

        settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_HYPER_THREADING": True}
        request = openvino.Core().compile_model(graph, "CPU", settings).create_infer_request()
        return lambda _: request.infer(inputs)[0]
    module, tensors = _eager(name, length, inputs, threads)
    return lambda _: module(**tensors)[0].numpy()


def decoder(engine: str, name: str, length: int, folder: Path, threads: int) -> Step:
    tokens, position = np.load(folder / "inputs.npz")["input_ids"], length // 2
    if engine == "firebrick":
        import firebrick

        decode = firebrick.load(folder / "model.brick", threads=threads).methods["decode"]
        for earlier in range(position):
            decode(tokens[:, [earlier]], np.array(earlier))
        return lambda _: decode(tokens[:, [position]], np.array(position))
    module, parts = _eager(
        name, length, {"old": tokens[:, :position], "new": tokens[:, [position]]}, threads
    )
    _, cache = module(parts["old"], use_cache=True).values()
    # transformers renamed this argument during version 5.
    keyword = (
        "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"
    )

    def step(_: int) -> np.ndarray:
        logits = module(parts["new"], use_cache=True, **{keyword: cache}).logits
        cache.crop(-1)
        return logits[:, 0].numpy()

    return step


def _eager(name: str, length: int, inputs: dict[str, np.ndarray], threads: int) -> tuple[Any, Any]:
    import torch

    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # as Firebrick does
    torch.set_grad_enabled(False)
    return _recipe(name, length).model, {
        key: torch.from_numpy(array) for key, array in inputs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--length", type=int, default=128, help="tokens of a text, or of a cache")
    options = parser.parse_args()
    rounds.print_heads(["model", *rounds.HEADS])
    for name in options.models:
        make_step, engines = (
            (decoder, ("firebrick", "eager")) if name in DECODERS else (predictor, ENGINES)
        )
        with tempfile.TemporaryDirectory() as folder:
            subject = name, options.length, Path(folder)
            in_own_process(prepare, *subject)
            records = rounds.race(
                make_step, engines, (*subject, options.threads), options.rounds, atol=1e-3
            )
        for row in rounds.figures(records):
            rounds.print_row([name, *row])


if __name__ == "__main__":
    main()
