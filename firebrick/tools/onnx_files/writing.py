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
from firebrick.export.onnx_export import OnnxExporter, require_small, save, with_one_row_apart
from firebrick.export.recipe import Recipe
from firebrick.export.weights.sources import tensors_of
from firebrick.runtime.errors import BuildError
from firebrick.runtime.report import Report, require_ok
from firebrick.tools.onnx_files.check import DynamicAxis, OnnxCheck
from firebrick.tools.verification.checks.batch_axis import inputs_with_rows, with_rows
from firebrick.tools.verification.entry_points import entry_points_of


def write_onnx(recipe: Recipe, path: Path, *, check: bool) -> None:
    calls, tensors, axis = predict_calls(recipe), tensors_of(recipe), recipe.batch_axis
    require_small(tensors)
    if not calls:
        raise _one_example_error(calls)
    # A file takes all its rows at once, so unlike a brick's they may affect each other.
    predicting = replace(recipe, train=None, methods={}, batch_axis=None)
    entry_points = list(entry_points_of(predicting, tensors, plan_recipe(predicting).manifest))
    if len(calls) > 1 and not _differ_only_in_rows(recipe, calls):
        raise _one_example_error(calls)
    names = [slot["name"] for slot in entry_points[0].program["outputs"]]
    if not names:
        raise BuildError("The model returns no tensor, so an ONNX file would have no output.")
    exporter = OnnxExporter(tensors, calls[0], names)
    inputs = list(file_inputs(recipe.model, calls[0].arguments).values())
    rows = None
    if axis is None:
        model = exporter.fixed(inputs)
    else:
        built = next((x.shape[axis] for x in inputs if x.ndim > axis), 0)
        if not built:
            raise BuildError(f"batch_axis is {axis}, but no input has rows along that axis.")
        split = inputs_with_rows(recipe, calls[0])
        # torch.export treats an axis of size one as static.
        model, edges = exporter.free(with_rows([inputs], split, axis, max(built, 2)), split, axis)
        rows = DynamicAxis(axis, split, {1, 2, 3, built + 1, *edges})

    def checked() -> OnnxCheck:
        run = OnnxCheck(path, tensors)
        run.run(entry_points, rows)
        return run

    save(model, path)
    if not check:
        return
    result = checked()
    if rows and result.wrong_counts == [1]:
        single = exporter.fixed(with_rows([inputs], rows.split, rows.axis, 1))
        save(with_one_row_apart(model, single, rows.split.index(True), rows.axis), path)
        result = checked()
    _conclude(result.report)


def _one_example_error(calls: Sequence[Call]) -> BuildError:
    return BuildError(
        f"An ONNX file holds predict for one example; this recipe has {len(calls)}. "
        "Give the recipe one example as its inputs."
    )


def _differ_only_in_rows(recipe: Recipe, calls: Sequence[Call]) -> bool:
    def structural_key(call: Call) -> Any:
        shapes = [
            (x.dtype, [n for at, n in enumerate(x.shape) if not (free and at == recipe.batch_axis)])
            for x, free in zip(call.arguments.tensors(), split, strict=False)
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
        warnings.warn(f"The check of the ONNX file is inconclusive. {reasons}", stacklevel=5)
