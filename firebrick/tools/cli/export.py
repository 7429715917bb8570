"""firebrick export"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
from humanfriendly import format_size

from firebrick.runtime.adapters import WEIGHTS, write_adapter
from firebrick.runtime.errors import InputError, needs_build_extra
from firebrick.runtime.format.brick import Brick, read_brick
from firebrick.runtime.format.container import Type, write_streamed
from firebrick.runtime.format.storage import OneTensor, Storage
from firebrick.runtime.manifest import Slot
from firebrick.runtime.training.averaging import averages_among, require_average
from firebrick.tools.cli import options
from firebrick.tools.cli.output import Outcome, check_output

SUMMARY = "write a model as MLIR, ONNX or safetensors, or a brick's weights or adapter"
EXAMPLES = """examples:
  firebrick export model.py:recipe -o model.onnx
  firebrick export tuned.brick -o weights.safetensors
  firebrick export tuned.brick -o adapter --format peft"""

FORMATS = ("mlir", "onnx", "safetensors")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help=f"{options.SOURCE_HELP}; or a brick")
    parser.add_argument("-o", "--output", required=True, metavar="OUT", help="the file to write")
    parser.add_argument(
        "--format", choices=(*FORMATS, "peft"), help="default: OUT's suffix; peft is a folder"
    )
    parser.add_argument(
        "--no-check", action="store_true", help="do not compare an ONNX file with eager torch"
    )
    parser.add_argument(
        "--native-float64",
        action="store_true",
        help="faster float64 in MLIR, which then needs --iree-input-demote-f64-to-f32=false",
    )
    options.add_average(parser)
    options.add_source_options(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    source, output = arguments.source, arguments.output
    kind = arguments.format or Path(output).suffix.lower().removeprefix(".")
    if arguments.no_check and kind != "onnx":
        raise InputError("--no-check is for ONNX, the one format that an export runs.")
    if arguments.native_float64 and kind != "mlir":
        raise InputError("--native-float64 is for MLIR.")
    if arguments.format == "peft":
        return _export_adapter(arguments)
    if kind not in FORMATS:
        raise InputError(
            f"{output} does not end in .{', .'.join(FORMATS)}. Rename it, or pass --format."
        )
    check_output(output, options.source_files(source))
    if options.is_brick(source):
        if kind != "safetensors":
            raise InputError(
                f"A brick can be exported as safetensors, not as {kind}. Export its weights, load "
                "them into the model in your source, and export that source."
            )
        options.source_options(arguments)
        _write_weights(_with_weights(read_brick(source), average=arguments.average), output)
    elif arguments.average:
        raise InputError(f"Only a brick holds a moving average, and {source} is not one.")
    else:
        with needs_build_extra("firebrick export of a source"):
            from firebrick.tools import interchange

            settings = {
                "onnx": {"check": not arguments.no_check},
                "mlir": {"native_float64": arguments.native_float64},
            }
            write = getattr(interchange, f"to_{kind}")
            write(options.recipe_of(arguments), output, **settings.get(kind, {}))
    written = Path(output).stat().st_size
    report = {"output": output, "format": kind, "file_bytes": written}
    return Outcome(f"Wrote {output}: {kind}, {format_size(written)}.", report)


def _export_adapter(arguments: argparse.Namespace) -> Outcome:
    source, output = arguments.source, arguments.output
    if not options.is_brick(source):
        raise InputError(f"Only a brick can be exported for peft, and {source} is not one.")
    options.source_options(arguments)
    brick = _with_weights(read_brick(source), average=arguments.average)
    places = _places(brick)
    write_adapter(output, brick.manifest, lambda name: Storage.whole(*places[name]))
    written = Path(output, WEIGHTS).stat().st_size
    report = {"output": output, "format": "peft", "file_bytes": written}
    return Outcome(f"Wrote {output}: an adapter for peft, {format_size(written)}.", report)


def _with_weights(brick: Brick, *, average: bool) -> Brick:
    if not average:
        return brick
    require_average(brick.manifest)
    averages = averages_among(brick.moments)
    return replace(
        brick, buckets=[averages.get(i, bucket) for i, bucket in enumerate(brick.buckets)]
    )


def _places(brick: Brick) -> dict[str, tuple[Storage, Slot]]:
    buckets = zip(brick.buckets, brick.manifest["spans"], strict=True)
    return {
        slot["name"]: (storage, slot) for storage, bucket in buckets for slot in bucket["tensors"]
    }


def _write_weights(stored: Brick, output: str) -> None:
    places = _places(stored)
    slots = {key: places[name] for key, name in stored.manifest["state_keys"].items()}
    types = {key: Type(np.dtype(slot["dtype"]), slot["shape"]) for key, (_, slot) in slots.items()}
    # Widest first, so that every tensor is aligned for readers that map the file.
    ordered = dict(sorted(types.items(), key=lambda item: -item[1].dtype.itemsize))
    data = (piece for key in ordered for _, piece in OneTensor(*slots[key]).pieces())
    write_streamed(output, ordered, data, lambda: {"format": "pt"})
