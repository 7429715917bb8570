"""Times a training step on a GPU, in Firebrick and in eager torch, from bricks built elsewhere.

python -m benchmarks.speed.gpu build/gpu-kit --build     # needs the build extra, and no GPU
python -m benchmarks.speed.gpu build/gpu-kit mlp nbeats  # needs a GPU, and a torch that can use it

Both take each batch from host memory and return the loss to it. Neither uses TF32.
"""

import argparse
from pathlib import Path

import firebrick
from benchmarks.harness import contenders, rounds

# With the weights of ffn or transformer, the kit would pass 60 MB.
DEFAULT_WORKLOADS = ("mlp", "nbeats", "cnn", "lstm")


def make_step(contender: str, name: str, folder: Path, device: str) -> contenders.Step:
    model, batches = (
        firebrick.load(folder / "model.brick", device=device),
        contenders.read_batches(folder),
    )
    if contender == "firebrick":
        return lambda number: model.train_step(*batches[number % len(batches)]).loss

    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    work, place = contenders.workload(name, {}), "cuda" if device == "cuda" else "cpu"
    # Another version of torch may draw other weights from the same seed.
    work.model.load_state_dict({key: torch.tensor(a) for key, a in model.state_dict().items()})
    step = contenders.torch_step(work.model.to(place), work.loss)
    tensors = [list(map(torch.from_numpy, batch)) for batch in batches]
    return lambda number: step([each.to(place) for each in tensors[number % len(tensors)]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path)
    parser.add_argument("workloads", nargs="*", default=DEFAULT_WORKLOADS)
    parser.add_argument("--build", action="store_true")
    parser.add_argument("--device", choices=["cuda", "emulated-gpu"], default="cuda")
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_intermixed_args()
    if not options.build:
        rounds.print_heads(["workload", *rounds.HEADS[:-1]])
    for name in options.workloads:
        folder = options.kit / name
        if options.build:
            folder.mkdir(parents=True, exist_ok=True)
            recipe = contenders.recipe_with_batches(name, {}, folder)
            firebrick.build(recipe, folder / "model.brick", [options.device], check=False)
            continue
        arguments = name, folder, options.device
        records = rounds.race(make_step, ("firebrick", "eager"), arguments, options.rounds)
        for row in rounds.figures(records):
            rounds.print_row([name, *row[:-1]])


if __name__ == "__main__":
    main()
