"""Arguments that several verbs share."""

import argparse
import ast
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firebrick.runtime.errors import InputError, needs_build_extra
from firebrick.runtime.loading import load
from firebrick.runtime.memory.ladder import ONE_PASS, RUNGS, TWO_PASS
from firebrick.runtime.model import Model
from firebrick.runtime.privacy.accountant import Privacy

if TYPE_CHECKING:
    from firebrick.export.recipe import Recipe

DATA_HELP = (
    ".npz, .npy or .safetensors files, keyed by argument name; "
    "or NAME=FILE.npy, NAME=FILE.npz:KEY or NAME=NUMBER"
)
SOURCE_HELP = (
    "file.py:function or package.module:function, which returns a Recipe; "
    "zoo:NAME; hf:REPO or hf:FOLDER; model.pt2; model.onnx"
)
SOURCE_SUFFIXES = (".py", ".pt2", ".onnx")
_HF_SUFFIXES = (".json", ".safetensors", ".bin")
_CHANGES = ("precision", "quantize", "weights", "inference_only")
_PRIVACY = ("noise_multiplier", "max_grad_norm", "sample_rate")
_NEED_TRAIN = ("lr", "average_decay", *_PRIVACY)
_HF_OPTIONS = ("task", "batch_size", "length", "context", "train", "lora", "adapter", *_NEED_TRAIN)


def at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"got {text}; it must be finite and at least {least}")
        return value

    parse.__name__ = kind.__name__  # argparse puts it in its message
    return parse


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=at_least(1), metavar="N", help="default: all cores")


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu (the default), cuda, or one GPU such as cuda:1")


def add_average(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--average", action="store_true", help="take the weights' moving average")


def add_delta(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--delta", type=float, help="report private training's epsilon at this delta, such as 1e-5"
    )


def add_memory_options(parser: argparse.ArgumentParser, *, training: bool) -> None:
    add = parser.add_argument_group("memory").add_argument
    add("--memory-limit", metavar="SIZE", help="such as 2GB or 512MiB (default: what is available)")
    add("--rungs", nargs="*", choices=RUNGS, help="use exactly these rungs of the memory ladder")
    add(
        "--spill-dir", metavar="FOLDER", help="for the page rung (default: a temporary one on disk)"
    )
    if training:
        add(
            "--lossy",
            action=argparse.BooleanOptionalAction,
            help="allow rungs that round the moments, or widen those that were saved rounded "
            "(default: keep them as they are)",
        )
        add(
            "--optimizer-in-backward",
            choices=(TWO_PASS, ONE_PASS),
            help="never hold all gradients at once; one-pass clips by the last step's norm, "
            "and cannot skip or retry a step",
        )


def memory_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The device and memory flags that were given, as keyword arguments for `load`."""
    names = ("device", "memory_limit", "rungs", "spill_dir", "lossy", "optimizer_in_backward")
    return given_flags(arguments, *filter(vars(arguments).__contains__, names))


def add_serving_options(parser: argparse.ArgumentParser) -> None:
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--adapter", metavar="FOLDER", help="peft's, in place of the brick's own")
    add_average(weights)
    add_device(parser)
    add_threads(parser)
    add_memory_options(parser, training=False)


@contextmanager
def serving(arguments: argparse.Namespace) -> Iterator[Model]:
    """The brick, loaded as the flags of `add_serving_options` say."""
    with (
        load(arguments.brick, threads=arguments.threads, **memory_options(arguments)) as loaded,
        loaded.averaged() if arguments.average else loaded as model,
    ):
        if arguments.adapter:
            model.load_adapter(arguments.adapter)
        yield model


def add_source_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("changes to the source's recipe").add_argument
    add(
        "--precision",
        choices=("bf16", "fp16", "tf32"),
        help="mixed precision, as under torch.autocast; or TF32 on a GPU's tensor cores",
    )
    add(
        "--quantize",
        choices=("int4", "int8-dynamic", "int8", "qat"),
        help="store the weights that are not trained as integers; int4 and int8-dynamic also "
        "round activations, and qat simulates int8 for the trained weights",
    )
    add("--weights", metavar="FILE", help="start from this checkpoint's weights, or this brick's")
    add("--inference-only", action="store_true", default=None, help="leave out the objectives")
    add = parser.add_argument_group("zoo: sources").add_argument
    add("--preset", help="tiny (the default), or paper for the published size")
    add(
        "--option",
        action="append",
        type=_named_value,
        metavar="NAME=VALUE",
        help="override the preset, as in width=256 or quantiles=[0.05,0.5,0.95]; can be repeated",
    )
    add = parser.add_argument_group("hf: sources").add_argument
    add("--task", help="such as text-classification (default: the checkpoint's own)")
    add("--batch-size", type=at_least(1), metavar="N", help="the most rows (default: 1 to train)")
    add(
        "--length",
        type=at_least(1),
        metavar="N",
        help="the most tokens in a row (default: the model's own limit, up to 512)",
    )
    add(
        "--context",
        type=at_least(1),
        metavar="N",
        help="the most tokens in a generated sequence, with its prompt (default: --length)",
    )
    add("--train", action="store_true", default=None, help="include a fine-tuning step")
    add(
        "--lr",
        type=at_least(0, float),
        help="that step's learning rate (default: 5e-5)",
    )
    add(
        "--average-decay",
        type=at_least(0, float),
        metavar="DECAY",
        help="keep a moving average of the weights in that step, as with 0.999",
    )
    add("--lora", type=at_least(1), metavar="RANK", help="freeze the model, and add an adapter")
    add("--adapter", metavar="FOLDER", help="freeze the model, and add an adapter that peft saved")
    number: Any = {"type": at_least(0, float), "metavar": "X"}
    add("--noise-multiplier", **number, help="train privately, with this and the next two")
    add("--max-grad-norm", **number, help="of each example's gradient")
    add("--sample-rate", **number, help="an example's chance to be in a step")
    parser.add_argument_group(".onnx and .pt2 sources").add_argument(
        "--shape",
        action="append",
        type=_named_shape,
        metavar="NAME=SIZES",
        help="an input's shape, with a size or a range for each dynamic axis, as in "
        "pixels=1..8,3,224,224; 32..512:16 goes in steps of 16; repeat it for each input",
    )


def source_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags given for the source. One that it would ignore is an error."""
    source = arguments.source or ""
    if (not source or is_brick(source)) and (changes := given_flags(arguments, *_CHANGES)):
        flag = next(iter(changes)).replace("_", "-")
        raise InputError(f"--{flag} changes a recipe, so it needs the model's source, not a brick.")
    given = given_flags(arguments, *_HF_OPTIONS)
    if given and not source.startswith("hf:"):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in given)
        advice = " Use --option NAME=VALUE." * source.startswith("zoo:")
        raise InputError(f"Only hf: sources take {flags}, and {source!r} is not one.{advice}")
    for name in given.keys() & _NEED_TRAIN if "train" not in given else ():
        flag = name.replace("_", "-")
        raise InputError(f"--{flag} is for the fine-tuning step; add --train to build one.")
    if private := {name: given.pop(name) for name in _PRIVACY if name in given}:
        if len(private) < len(_PRIVACY):
            raise InputError("Privacy needs --noise-multiplier, --max-grad-norm and --sample-rate.")
        given["privacy"] = Privacy(**private)
    if arguments.shape and (given or not source.endswith((".onnx", ".pt2"))):
        raise InputError(f"Only .onnx and .pt2 sources take --shape, and {source!r} is not one.")
    if source.startswith("zoo:"):
        return given_flags(arguments, "preset") | dict(arguments.option or ())
    if given_flags(arguments, "preset", "option"):
        raise InputError(f"Only zoo: sources take --preset and --option; {source!r} is not one.")
    return {"shapes": dict(arguments.shape)} if arguments.shape else given


def given_flags(arguments: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of the flags that were given, so that the function they go to keeps its defaults."""
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def is_brick(source: str) -> bool:
    suffix = (path := Path(source)).suffix
    return suffix == ".brick" or (path.is_file() and suffix not in SOURCE_SUFFIXES)


def source_files(source: str) -> list[str]:
    """The files that a source is read from, as far as its name shows."""
    if source.startswith("hf:"):
        place = Path(source.removeprefix("hf:")).expanduser()
        return [str(path) for path in (place, *place.glob("*")) if path.suffix in _HF_SUFFIXES]
    return [source, source.rpartition(":")[0] or source]


def recipe_of(arguments: argparse.Namespace) -> "Recipe":
    given = source_options(arguments)
    with needs_build_extra("Reading a source"):
        from firebrick.tools.sources import load_recipe

        recipe = load_recipe(arguments.source, **given)
    changes = given_flags(arguments, *_CHANGES)
    if changes.pop("inference_only", False):
        changes["train"] = None
    return replace(recipe, **changes)


def recipe_to_time(arguments: argparse.Namespace) -> "Recipe":
    """The recipe as it will be built, with examples of the sizes that the flags ask for."""
    recipe = recipe_of(arguments)
    from firebrick.export.frontends.flexible import at_usual_sizes
    from firebrick.tools.narrowing import narrowed

    return at_usual_sizes(narrowed(recipe), fixed=False)


def _named_value(text: str) -> tuple[str, Any]:
    """The value is JSON, a Python literal, or else a plain word."""
    if not (match := re.fullmatch(r"(\w+)=(.+)", text)):
        raise argparse.ArgumentTypeError(f"got {text}; write it as in width=256")
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return match[1], parse(match[2])
    return match[1], match[2]


def _named_shape(text: str) -> tuple[str, list[int | range]]:
    name, _, shape = text.rpartition("=")
    axes = [
        re.fullmatch(r"(\d+)(?:\.\.(\d+)(?::([1-9]\d*))?)?", x) for x in re.split("[,x]", shape)
    ]
    sizes: list[int | range] = [
        range(int(each[1]), int(each[2]) + 1, int(each[3] or 1)) if each[2] else int(each[1])
        for each in axes
        if each
    ]
    if not name or len(sizes) < len(axes) or range(0) in sizes:
        raise argparse.ArgumentTypeError(
            f"got {text}; write it as in pixels=1,3,224,224, or with ranges that rise, as in "
            "pixels=1..8,3,32..512,32..512"
        )
    return name, sizes
