"""Times a training step of the zoo's models in Firebrick, eager torch and torch.compile.

python -m benchmarks.speed.zoo nbeats tft hawk
python -m benchmarks.speed.zoo hawk/135m --memory-limit 2GB --compile-limit 0
python -m benchmarks.speed.zoo mamba --results scripts/zoo_results.jsonl  # for the zoo's page
"""

import argparse
import json
import multiprocessing
import os
import pickle
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import firebrick
from benchmarks.harness import rounds
from benchmarks.harness.watching import in_own_process
from benchmarks.harness.zoo_sizes import SIZES, sized_recipe
from firebrick.runtime.system.detect import usable_cores

BATCHES = 4
COMPILED = "torch.compile"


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
    contender: str, name: str, folder: Path, options: argparse.Namespace
) -> Callable[[int], float]:
    if contender == "firebrick":
        memory = {"memory_limit": options.memory_limit, "spill_dir": folder, "lossy": False}
        model = firebrick.load(folder / "model.brick", threads=options.threads, **memory)
    else:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder.parent / "inductor")
        # torch 2.13 reads RWKV-7's views back from this cache with garbage for their shapes.
        os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
        from benchmarks.harness.eager import EagerModel, use_threads

        use_threads(options.threads)
        model = EagerModel(sized_recipe(name))
        if contender == COMPILED:
            _compile(model, options.unroll)
    batches = _facts(folder)["batches"]

    def train(objective: str, batch: Any) -> float:
        step = model.objectives[objective].train_step
        return (step(**batch) if isinstance(batch, Mapping) else step(*batch)).loss

    return lambda number: sum(train(*each) for each in batches[number % BATCHES].items())


def _compile(model: Any, unroll: int) -> None:
    import torch

    from benchmarks.harness.compiled_scan import compiled_scan, replace_scan

    # Each kind of layer and of loop body is another version of a few shared functions. Past the
    # default limit, torch would run the rest in eager.
    torch._dynamo.config.recompile_limit = 64
    compiler = partial(torch.compile, dynamic=False)
    replace_scan(compiled_scan(unroll, compiler))
    for trainer in model.objectives.values():
        trainer.loss = compiler(trainer.loss)


def _first_compiled_step(name: str, folder: Path, options: argparse.Namespace) -> None:
    make_step(COMPILED, name, folder, options)(0)


def compile_ahead(name: str, folder: Path, options: argparse.Namespace) -> str:
    """Fills torch.compile's cache. Returns why it could not, or an empty string."""
    outcome = folder / f"compiled-{options.threads}-{options.unroll}-{options.compile_limit}"
    if not outcome.exists():
        spawn = multiprocessing.get_context("spawn")
        process = spawn.Process(target=_first_compiled_step, args=(name, folder, options))
        process.start()
        process.join(options.compile_limit)
        if process.is_alive():
            process.kill()
            process.join()
            outcome.write_text(f"not compiled in {options.compile_limit} s")
        else:
            outcome.write_text("fails" if process.exitcode else "")
    return outcome.read_text()


def _append_result(
    results: Path, name: str, records: dict[str, rounds.Record], failure: str
) -> None:
    times = {
        each: float(f"{np.median(record.seconds) * 1e3:.4g}") for each, record in records.items()
    }
    with results.open("a") as file:
        print(json.dumps({"case": name, "compared_ms": {COMPILED: failure} | times}), file=file)


def run(name: str, folder: Path, options: argparse.Namespace) -> None:
    if not (folder / "facts.pickle").exists():
        folder.mkdir(parents=True, exist_ok=True)
        in_own_process(prepare, name, folder)
    failure = compile_ahead(name, folder, options) if options.compile_limit else "not run"
    if not options.rounds:
        return
    facts = _facts(folder)
    # Each side draws its own noise, so then the build's check compares them instead.
    slack = None if facts["draws"] else 0
    contenders = ["firebrick", "eager"] + ([] if failure else [COMPILED])
    records = rounds.race(make_step, contenders, (name, folder, options), options.rounds, slack)
    rows = rounds.figures(records) + ([[COMPILED, failure, "", "", ""]] if failure else [])
    for row in rows:
        rounds.print_row([name, f"{facts['parameters'] / 1e6:.3g}M", *row])
    if options.results:
        _append_result(options.results, name, records, failure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(SIZES))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=4, help="0 only builds and compiles")
    parser.add_argument("--memory-limit")
    parser.add_argument(
        "--unroll", type=int, default=16, help="a scan's iterations in one compiled function"
    )
    parser.add_argument(
        "--compile-limit", type=int, default=900, help="torch.compile's seconds; 0 leaves it out"
    )
    parser.add_argument("--folder", type=Path, help="keep what is compiled here, and use it again")
    parser.add_argument("--results", type=Path, help="append the medians to this JSON Lines file")
    options = parser.parse_args()
    rounds.print_heads(["model", "parameters", *rounds.HEADS])
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.models:
            run(name, Path(options.folder or temporary, name.replace("/", "-")), options)


if __name__ == "__main__":
    main()
