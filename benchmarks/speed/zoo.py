"""Times a training step of the zoo's models in Firebrick and in eager torch.

python -m benchmarks.speed.zoo nbeats tft hawk
python -m benchmarks.speed.zoo hawk/135m --memory-limit 2GB
"""

import argparse
import pickle
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import firebrick
from benchmarks.harness import rounds
from benchmarks.harness.watching import in_own_process
from benchmarks.harness.zoo_sizes import SIZES, sized_recipe
from firebrick.runtime.system.detect import usable_cores

BATCHES = 4


def prepare(name: str, folder: Path) -> None:
    """Write the brick, and a file of some batches and the number of parameters."""
    from torch.utils._pytree import tree_map

    recipe = sized_recipe(name)
    batch_for = recipe.model.example_batch_for
    batches = [{each: batch_for(each) for each in recipe.objectives} for _ in range(BATCHES)]
    facts = {
        "parameters": sum(parameter.numel() for parameter in recipe.model.parameters()),
        "batches": tree_map(lambda x: x.numpy(), batches),
        "draws": _draws(sized_recipe(name), batches[0]),
    }
    firebrick.build(recipe, folder / "model.brick", check=facts["draws"], golden=False)
    (folder / "facts.pickle").write_bytes(pickle.dumps(facts))


def _draws(recipe: Any, batches: dict[str, Any]) -> bool:
    import torch

    from firebrick.models.base import call

    before = torch.get_rng_state()
    for name, objective in recipe.objectives.items():
        call(partial(objective.loss, recipe.model), batches[name])
    return not torch.equal(torch.get_rng_state(), before)


def _facts(folder: Path) -> dict[str, Any]:
    return pickle.loads((folder / "facts.pickle").read_bytes())


def make_step(
    contender: str, name: str, folder: Path, threads: int, limit: str | None
) -> Callable[[int], float]:
    if contender == "firebrick":
        options = {"threads": threads, "memory_limit": limit, "spill_dir": folder}
        model = firebrick.load(folder / "model.brick", lossy=False, **options)
    else:
        from benchmarks.harness.eager import EagerModel, use_threads

        use_threads(threads)
        model = EagerModel(sized_recipe(name))
    batches = _facts(folder)["batches"]

    def train(objective: str, batch: Any) -> float:
        step = model.objectives[objective].train_step
        return (step(**batch) if isinstance(batch, Mapping) else step(*batch)).loss

    return lambda number: sum(train(*each) for each in batches[number % BATCHES].items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(SIZES))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=4, help="0 only builds")
    parser.add_argument("--memory-limit")
    parser.add_argument("--folder", type=Path, help="keep the bricks here, and use those found")
    options = parser.parse_args()
    rounds.print_heads(["model", "parameters", *rounds.HEADS])
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.models:
            folder = Path(options.folder or temporary, name.replace("/", "-"))
            if not (folder / "facts.pickle").exists():
                folder.mkdir(parents=True, exist_ok=True)
                in_own_process(prepare, name, folder)
            if options.rounds:
                arguments = name, folder, options.threads, options.memory_limit
                # Each side draws its own noise, so then the build's check compares them instead.
                slack = None if _facts(folder)["draws"] else 0
                contenders = "firebrick", "eager"
                records = rounds.race(make_step, contenders, arguments, options.rounds, slack)
                for row in rounds.figures(records):
                    rounds.print_row([name, f"{_facts(folder)['parameters'] / 1e6:.3g}M", *row])


if __name__ == "__main__":
    main()
