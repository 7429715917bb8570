"""The diffusion models at their published sizes, each in a process that is watched from outside.

python -m benchmarks.speed.diffusion speed    # SD 1.5's U-Net against eager, and in 1.5 GB
python -m benchmarks.speed.diffusion memory   # on 16 x 16 latents: sampling, and training in 3 GB
python -m benchmarks.speed.diffusion flux     # plans FLUX.1 without its weights
"""

import argparse
import pickle
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import firebrick
from benchmarks.harness.rounds import PAUSE_SECONDS, print_heads, print_row
from benchmarks.harness.watching import Watched
from firebrick.tools.cli import main as command_line

TURNS = 3
_model: Any


def _recipe(side: int) -> Any:
    return firebrick.models.recipe("unet", "paper", meta=True, image_size=side)


def _build(path: Path, side: int, train: bool) -> None:
    recipe = _recipe(side)
    inputs = {name: x.numpy() for name, x in recipe.inputs.items()}
    path.with_suffix(".pickle").write_bytes(pickle.dumps(inputs))
    firebrick.build(
        recipe if train else replace(recipe, train=None), path, check=False, golden=False
    )


def _built(folder: Path, side: int, train: bool) -> tuple[Path, dict[str, np.ndarray]]:
    """The brick, and inputs for it."""
    if not (path := folder / f"unet-{side}.brick").exists():
        with Watched() as builder:
            builder.call(_build, path, side, train)
            print(f"Built {path.name} in {builder.peak() / 1e6:.0f} MB.\n")
    return path, pickle.loads(path.with_suffix(".pickle").read_bytes())


def _load(path: Path, limit: str | None) -> None:
    global _model
    _model = firebrick.load(path, memory_limit=limit, spill_dir=path.parent, lossy=False)


def _load_eager(path: Path, side: int) -> None:
    global _model
    from safetensors import safe_open

    from benchmarks.harness.eager import EagerModel, use_threads
    from firebrick.runtime.system.detect import usable_cores

    use_threads(usable_cores())
    recipe = _recipe(side)
    with safe_open(path, "pt") as file:
        state = {name: file.get_tensor(name) for name in recipe.model.state_dict()}
    recipe.model.load_state_dict(state, assign=True)
    _model = EagerModel(replace(recipe, train=None))


def _timed(call: str, inputs: dict[str, np.ndarray]) -> tuple[Any, float]:
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    result = getattr(_model, call)(**inputs)
    return getattr(result, "loss", result), time.perf_counter() - start


def _plan() -> str:
    memory = _model.memory
    return f"{memory.planned_peak / 1e6:.0f} MB with {' + '.join(memory.rungs) or 'no rungs'}"


def _resident_while_sampling(text: np.ndarray) -> list[int]:
    sizes, predict = [], _model.predict

    def watched(**inputs: Any) -> np.ndarray:
        result = predict(**inputs)
        sizes.append(psutil.Process().memory_info().rss)
        return result

    _model.predict = watched
    firebrick.Diffuser(_model).sample(text=text, steps=50)
    return sizes


def speed(folder: Path) -> None:
    path, inputs = _built(folder, 64, train=False)
    with ExitStack() as stack:
        free, limited, eager = sides = [stack.enter_context(Watched()) for _ in range(3)]
        free.call(_load, path, None)
        limited.call(_load, path, "1.5GB")
        eager.call(_load_eager, path, 64)
        *results, expected = (side.call(_timed, "predict", inputs)[0] for side in sides)
        print(f"Off by {np.abs(results - expected).max() / expected.std():.1e} deviations.\n")
        np.testing.assert_allclose(results, [expected] * 2, 0, 1e-3 * expected.std())
        turns = [[side.call(_timed, "predict", inputs)[1] for side in sides] for _ in range(TURNS)]
        seconds, plans = np.median(turns, 0), [free.call(_plan), limited.call(_plan), ""]
        print_heads(["contender", "seconds", "speed", "peak MB", "plan"])
        names = "firebrick", "in 1.5 GB", "eager"
        for name, side, taken, plan in zip(names, sides, seconds, plans, strict=True):
            peak = f"{side.peak() / 1e6:.0f}"
            print_row([name, f"{taken:.2f}", f"{seconds[-1] / taken:.2f}x", peak, plan])


def memory(folder: Path) -> None:
    path, inputs = _built(folder, 16, train=True)
    with Watched() as process:
        process.call(_load, path, None)
        first, *later = np.array(process.call(_resident_while_sampling, inputs["text"])) / 1e6
        print(f"Sampling: {first:.1f} MB after step 1, then at most {max(later):.1f} MB.")
    with Watched() as process:
        process.call(_load, path, "3GB")
        batch = {name: inputs[name] for name in ("sample", "text")}
        for _ in range(2):
            print(
                "Training: loss {:.4f} in {:.0f} s".format(
                    *process.call(_timed, "train_step", batch)
                )
            )
        print(f"Peak {process.peak() / 1e6:.0f} MB; planned {process.call(_plan)}.")


def flux(_: Path) -> None:
    with Watched() as process:
        words = ["inspect", "zoo:flux", "--preset", "paper", "--memory-limit", "16GB"]
        status = process.call(command_line, words)
        print(f"\nEnded with status {status}, and peaked at {process.peak() / 1e6:.0f} MB.")


def main() -> None:
    tables = {each.__name__: each for each in (speed, memory, flux)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", choices=tables)
    parser.add_argument("--folder", type=Path, help="keep the bricks here, and use those found")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        tables[options.table](options.folder or Path(temporary))


if __name__ == "__main__":
    main()
