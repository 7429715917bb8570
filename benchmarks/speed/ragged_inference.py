"""Times one brick of a text encoder at several sizes, against ONNX Runtime with dynamic axes.

python -m benchmarks.speed.ragged_inference --sizes 1x5 8x24

ONNX Runtime gets the graph both as it was exported and after its transformer optimizer, which fuses
attention. The faster of the two counts.
"""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import rounds
from benchmarks.harness.watching import in_own_process
from firebrick.runtime.system.detect import usable_cores

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# Exports in the form that ONNX Runtime's attention fusion looks for.
PUBLISHED_GRAPHS = {MINILM: "Xenova/all-MiniLM-L6-v2"}
SIZES = ("1x5", "1x32", "1x128", "1x384", "8x24", "32x64")
ENGINES = ("firebrick", "onnxruntime", "onnxruntime-fused", "eager")


def _recipe(repo: str, rows: int | None = None) -> Any:
    import transformers

    from firebrick.export.frontends.huggingface.recipes import from_huggingface

    transformers.logging.disable_progress_bar()
    return from_huggingface(repo, task="feature-extraction", batch_size=rows)


def build(repo: str, folder: Path) -> None:
    import firebrick

    # The race compares the results.
    firebrick.build(_recipe(repo), folder / "model.brick", check=False, golden=False)


def export(repo: str, folder: Path) -> None:
    import torch
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model

    # torch's exporter would fix an axis of size 1.
    recipe, graph = _recipe(repo, rows=2), folder / "onnxruntime.onnx"
    names, config = list(recipe.inputs), recipe.model.config
    (folder / "inputs.txt").write_text(" ".join(names))
    if repo in PUBLISHED_GRAPHS:
        shutil.copyfile(hf_hub_download(PUBLISHED_GRAPHS[repo], "onnx/model.onnx"), graph)
    else:
        recipe.model.set_attn_implementation("eager")
        shapes = dict.fromkeys(names, {0: "rows", 1: "length"})  # noqa: RUF024
        torch.onnx.export(
            recipe.model, (), graph, kwargs=recipe.inputs, dynamic_shapes=shapes, verbose=False
        )
    fused = optimize_model(str(graph), "bert", config.num_attention_heads, config.hidden_size)
    fused.save_model_to_file(str(folder / "onnxruntime-fused.onnx"))


def _inputs(size: str, folder: Path) -> dict[str, np.ndarray]:
    """Rows after the first end in padding, as in a batch that is padded to its longest."""
    (rows, length), rng = map(int, size.split("x")), np.random.default_rng(0)
    lengths = np.append(length, rng.integers(length // 2, length + 1, rows - 1).clip(1))
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    inputs = {
        "input_ids": rng.integers(1000, 20000, (rows, length)) * mask,
        "attention_mask": mask,
        "token_type_ids": np.zeros_like(mask),
    }
    return {name: inputs[name] for name in (folder / "inputs.txt").read_text().split()}


def predictor(
    engine: str, repo: str, size: str, folder: Path, threads: int
) -> Callable[[int], np.ndarray]:
    inputs = _inputs(size, folder)
    if engine == "firebrick":
        import firebrick

        model = firebrick.load(folder / "model.brick", threads=threads)
        return lambda _: model.predict(**inputs)["last_hidden_state"]
    if engine.startswith("onnxruntime"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        graph = folder / f"{engine}.onnx"
        session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        return lambda _: session.run(None, inputs)[0]
    import torch

    from benchmarks.harness.eager import use_threads

    use_threads(threads)
    torch.set_grad_enabled(False)
    module, tensors = _recipe(repo).model, {k: torch.from_numpy(x) for k, x in inputs.items()}
    return lambda _: module(**tensors)[0].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repo", nargs="?", default=MINILM)
    parser.add_argument("--sizes", nargs="*", default=SIZES, metavar="ROWSxTOKENS")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--folder", type=Path, help="keeps the brick and the graphs between runs")
    options, speeds = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        folder.mkdir(exist_ok=True)
        for make, name in ((build, "model.brick"), (export, "onnxruntime-fused.onnx")):
            if not (folder / name).exists():
                in_own_process(make, options.repo, folder)
        rounds.print_heads(["size", *rounds.HEADS])
        for size in options.sizes:
            subject = options.repo, size, folder, options.threads
            records = rounds.race(predictor, ENGINES, subject, options.rounds, atol=1e-3)
            for row in rounds.figures(records):
                rounds.print_row([size, *row])
            own, *peers = (np.median(records[engine].seconds) for engine in ENGINES)
            speeds.append(min(peers) / own)
    if speeds:
        mean = statistics.geometric_mean(speeds)
        print(f"\ngeometric mean {mean:.2f}x, least {min(speeds):.2f}x")


if __name__ == "__main__":
    main()
