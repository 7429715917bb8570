"""firebrick predict"""

import argparse
import math
from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from firebrick.runtime.errors import BrickError, InputError
from firebrick.runtime.execution.pytrees import collect
from firebrick.runtime.manifest import describe
from firebrick.runtime.model import Model, session_of
from firebrick.tools.cli import options
from firebrick.tools.cli.data import Data, suffix_of, write_arrays
from firebrick.tools.cli.feeds import Feed, feeds_for
from firebrick.tools.cli.output import Outcome, check_output, say
from firebrick.tools.cli.series import scaler_of

SUMMARY = "run a brick's predict on a data file, without torch"
EXAMPLES = """examples:
  firebrick predict tuned.brick test.npz -o predictions.npz
  firebrick predict tuned.brick x=windows.npy -o predictions.npy"""

_ONE_CALL = (
    "Its rows may depend on each other, so the data is neither padded nor split, not even into "
    "whole batches. If they are independent, build with Recipe(batch_axis=0) to serve any number."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("brick", metavar="BRICK")
    parser.add_argument("data", nargs="+", metavar="DATA", help=options.DATA_HELP)
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="a .npz, .npy or .safetensors file"
    )
    options.add_serving_options(parser)


def run(arguments: argparse.Namespace) -> Outcome:
    output, suffix, data = arguments.output, suffix_of(arguments.output), Data(arguments.data)
    check_output(output, [arguments.brick, *data.files])
    with options.serving(arguments) as model:
        if not (entry := session_of(model).state.manifest["predict"]):
            raise BrickError("This brick has no predict. Build it with Recipe(inputs=...).")
        feed = feeds_for(entry, data, entry["batch_axis"], _ONE_CALL)[0]
        names = [slot["name"] for slot in feed.program["outputs"]]
        if suffix == ".npy" and len(names) != 1:
            raise InputError(
                f"A .npy file holds one array, but this brick returns {', '.join(names)}. "
                "Write a .npz or .safetensors file."
            )
        if not feed.rows:
            raise InputError("The data has 0 rows; there is nothing to predict.")
        results = dict(zip(names, _predict(model, feed), strict=True))
    for name, array in results.items():
        if bad := array.size - np.count_nonzero(np.isfinite(array)):
            say(f"warning: {bad:,} of the {array.size:,} values of {name} are not finite.")
    write_arrays(output, results)
    listed = ", ".join(f"{name}: {describe(a.dtype, a.shape)}" for name, a in results.items())
    arrays = [{"name": k, "dtype": a.dtype.name, "shape": a.shape} for k, a in results.items()]
    return Outcome(f"Wrote {output}: {listed}.", {"output": output, "arrays": arrays})


def _predict(model: Model, feed: Feed) -> Sequence[np.ndarray]:
    scaler = scaler_of(model.metadata)
    predict = scaler.predicting(model.predict) if scaler else model.predict

    def outputs(rows: slice) -> list[np.ndarray]:
        leaves: list[np.ndarray] = []
        collect(feed.program["result"], feed.call(predict, rows), "output", leaves)
        return leaves

    if not any(feed.split):
        return outputs(slice(None))
    axis, before = feed.axis, [slice(None)] * feed.axis
    results: list[np.ndarray] = []
    # Whole batches, so that only the last call is short; enough pieces to show progress.
    piece = feed.batch_size * math.ceil(feed.rows / feed.batch_size / 1000)
    with tqdm(total=feed.rows, unit="row", leave=False, delay=1, disable=None) as bar:
        for start in range(0, feed.rows, piece):
            rows = slice(start, min(start + piece, feed.rows))
            found = outputs(rows)
            results = results or [
                np.empty([*x.shape[:axis], feed.rows, *x.shape[axis + 1 :]], x.dtype) for x in found
            ]
            for result, output in zip(results, found, strict=True):
                result[*before, rows] = output
            bar.update(rows.stop - start)
    return results
