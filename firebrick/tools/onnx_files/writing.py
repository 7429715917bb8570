"""Writes a recipe's predict as an ONNX file, and compares that with eager torch.

What a build would reject is rejected here too.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from firebrick.compile.pipeline import plan_recipe
from firebrick.export.calls import predict_calls
from firebrick.export.capture.call import Call
from firebrick.export.file_inputs import file_inputs
from firebrick.export.frontends.flexible import flexible_dims, with_ranges
from firebrick.export.onnx_export import OnnxExporter, require_small, save, with_one_apart
from firebrick.export.pytrees import Arguments
from firebrick.export.recipe import Recipe
from firebrick.export.symbolic.dynamic_shapes import size_at
from firebrick.export.symbolic.ranges import FreeSizeError
from firebrick.export.weights.sources import tensors_of
from firebrick.runtime import sizes
from firebrick.runtime.errors import BuildError, UnsupportedError
from firebrick.runtime.manifest import FreeDim, Manifest, Table
from firebrick.runtime.report import Report, require_ok
from firebrick.tools.narrowing import narrowing, warn_of_narrowing
from firebrick.tools.onnx_files.check import DynamicAxes, OnnxCheck
from firebrick.tools.verification.checks.batch_axis import inputs_with_rows
from firebrick.tools.verification.entry_points import entry_points_of

# No runtime would hold more rows, so this stands for no bound.
_ANY_ROWS = 1 << 40


def write_onnx(recipe: Recipe, path: Path, *, check: bool) -> None:
    """Flexible dimensions that torch's exporter cannot keep are fixed, with a warning."""
    require_small(tensors_of(recipe))
    if recipe.inputs is None:
        raise _one_example_error([])
    # A file takes all its rows at once, so unlike a brick's they may affect each other.
    predicting = replace(recipe, train=None, methods={}, batch_axis=None)
    predicting, plan = narrowing(lambda each: (each, plan_recipe(each)), predicting)
    try:
        _write(replace(predicting, batch_axis=recipe.batch_axis), plan.manifest, path, check=check)
    except BuildError as error:
        dims = flexible_dims(predicting)
        names = dims.keys() & (error.ranges if isinstance(error, FreeSizeError) else dims)
        if not names:
            raise
        fixed = {name: (dim.usual, dim.usual) for name, dim in dims.items() if name in names}
        fewer = replace(with_ranges(predicting, fixed), batch_axis=recipe.batch_axis)
        write_onnx(fewer, path, check=check)
        warn_of_narrowing(fixed, error)


def _write(recipe: Recipe, manifest: Manifest, path: Path, *, check: bool) -> None:
    calls, tensors = predict_calls(recipe), tensors_of(recipe)
    entry_points = list(entry_points_of(recipe, tensors, manifest))
    if len(calls) > 1 and not _differ_only_in_rows(recipe, calls):
        raise _one_example_error(calls)
    names = [slot["name"] for slot in entry_points[0].program["outputs"]]
    if not names:
        raise BuildError("The model returns no tensor, so an ONNX file would have no output.")
    exporter, own = OnnxExporter(tensors, calls[0], names), calls[0].arguments
    inputs = list(file_inputs(recipe.model, own).values())
    arguments, rows = _with_any_rows(recipe, calls[0])
    try:
        model, edges = exporter.export(inputs, arguments)
    except FreeSizeError as error:
        if rows != len(own.dims) or arguments.dims[rows]["name"] not in error.ranges:
            raise
        raise UnsupportedError(
            f"batch_axis is {recipe.batch_axis}, but the model fixes that axis, as "
            "int(x.shape[0]) does. Use x.shape[0], or leave batch_axis out."
        ) from error

    def checked() -> OnnxCheck:
        run = OnnxCheck(path, tensors)
        run.run(entry_points, DynamicAxes(arguments, rows, edges))
        return run

    save(model, path, own.dims)
    if not check:
        return
    result = checked()
    # torch's exporter takes every dynamic axis to be longer than 1.
    if result.wrong_tables and (found := _wrong_only_at_one(arguments, result.wrong_tables)):
        slot, index, axis = found
        dims = [
            dim | {"min": 1, "max": 1, "example": 1} if at == slot else dim
            for at, dim in enumerate(arguments.dims)
        ]
        single, _ = exporter.export(inputs, arguments.with_sizes(dims))
        save(with_one_apart(model, single, index, axis), path, own.dims)
        result = checked()
    _conclude(result.report)


def _with_any_rows(recipe: Recipe, call: Call) -> tuple[Arguments, int | None]:
    """The arguments with no bound along the batch axis, and the slot of that dimension."""
    arguments, axis = call.arguments, recipe.batch_axis
    if axis is None:
        return arguments, None
    built = next((shape[axis] for shape in arguments.shapes if len(shape) > axis), 0)
    if built == 0:
        raise BuildError(f"batch_axis is {axis}, but no input has rows along that axis.")
    dims = list(arguments.dims)
    for dim in sizes.dims_of(built):
        dims[dim.slot] = dims[dim.slot] | {"max": _ANY_ROWS}
        return arguments.with_sizes(dims), dim.slot
    name = "batch"
    while name in (dim["name"] for dim in dims):
        name += "_"
    rows = FreeDim(name=name, min=1, max=_ANY_ROWS, example=built)
    shapes = [
        (*shape[:axis], size_at(rows, len(dims)), *shape[axis + 1 :]) if has_rows else shape
        for shape, has_rows in zip(arguments.shapes, inputs_with_rows(recipe, call), strict=True)
    ]
    return arguments.with_sizes([*dims, rows], shapes), len(dims)


def _wrong_only_at_one(arguments: Arguments, wrong: Sequence[Table]) -> tuple[int, int, int] | None:
    """The slot of a dimension that is 1 wherever the file is wrong, an input, and its axis."""
    for index, shape in enumerate(arguments.shapes):
        for axis, size in enumerate(shape):
            for dim in sizes.dims_of(size):
                if all(table[dim.slot] == sizes.evaluate(size, table) == 1 for table in wrong):
                    return dim.slot, index, axis
    return None


def _one_example_error(calls: Sequence[Call]) -> BuildError:
    return BuildError(
        f"An ONNX file holds predict for one example; this recipe has {len(calls)}. "
        "Give the recipe one example as its inputs."
    )


def _differ_only_in_rows(recipe: Recipe, calls: Sequence[Call]) -> bool:
    def structural_key(call: Call) -> Any:
        shapes = [
            (x.dtype, [n for at, n in enumerate(shape) if not (free and at == recipe.batch_axis)])
            for x, shape, free in zip(
                call.arguments.tensors(), call.arguments.shapes, split, strict=False
            )
        ]
        return call.arguments.trees, shapes

    if recipe.batch_axis is None:
        return False
    split = inputs_with_rows(recipe, calls[0])
    return all(structural_key(call) == structural_key(calls[0]) for call in calls)


def _conclude(report: Report) -> None:
    require_ok(
        report,
        "In ONNX Runtime the exported model does not equal eager torch, so it was not written. "
        "torch's exporter has mistranslated an op, or kept one side of a branch.",
    )
    if report.doubts:
        reasons = " ".join(report.doubts)
        warnings.warn(f"The check of the ONNX file is inconclusive. {reasons}", stacklevel=6)
