"""`batch_axis`: predict's rows become a free dimension, from 1 to the example's."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from firebrick.export.capture.call import Call
from firebrick.export.program import FlatProgram
from firebrick.export.symbolic import shape_of
from firebrick.export.symbolic.dynamic_shapes import size_at
from firebrick.runtime.errors import BuildError
from firebrick.runtime.manifest import FreeDim
from firebrick.runtime.sizes import is_free

_MOST_TRIED = 8


def with_free_rows(call: Call, axis: int) -> Iterator[Call]:
    """The call with its rows free, unless they are already, for each guess at who has rows.

    An input may be as long as the batch only by chance, as a square attention mask is.
    """
    arguments = call.arguments
    lengths = {i: shape[axis] for i, shape in enumerate(arguments.shapes) if len(shape) > axis}
    rows = next(iter(lengths.values()), 0)
    if is_free(rows) or rows < 2:
        return
    taken = {dim["name"] for dim in arguments.dims}
    name = next(name for n in itertools.count() if (name := "batch" + "_" * n) not in taken)
    dim = FreeDim(name=name, min=1, max=rows, example=rows)
    size = size_at(dim, len(arguments.dims))
    first, *others = (i for i, length in lengths.items() if length == rows)
    guesses = (c for n in range(len(others), -1, -1) for c in itertools.combinations(others, n))
    for chosen in itertools.islice(guesses, _MOST_TRIED):
        shapes = [
            (*shape[:axis], size, *shape[axis + 1 :]) if i in (first, *chosen) else shape
            for i, shape in enumerate(arguments.shapes)
        ]
        yield replace(call, arguments=arguments.with_sizes([*arguments.dims, dim], shapes))


def check_rows(flat: FlatProgram, axis: int) -> None:
    shapes = [shape_of(node.meta["val"].shape) for node in flat.inputs]
    rows = next((shape[axis] for shape in shapes if len(shape) > axis), 0)
    if rows == 0:
        raise BuildError(f"batch_axis is {axis}, but no input has rows along that axis.")
    for name, node in zip(flat.signature.output_names, flat.outputs, strict=True):
        if (shape := list(shape_of(node.meta["val"].shape)))[axis : axis + 1] != [rows]:
            raise BuildError(
                f"batch_axis is {axis} and the example has {rows} rows, but {name} has shape "
                f"{shape}. Every output needs one row for each row of the input."
            )
