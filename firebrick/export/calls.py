"""The calls that a recipe asks for. Capture and the eager reference both start from these."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from firebrick.export.capture.call import Call
from firebrick.export.dp_sgd.calls import private_calls
from firebrick.export.pytrees import Arguments, parameter_names
from firebrick.export.recipe import DynamicShapes, Example, Recipe, Shapes, examples_of, is_flexible
from firebrick.runtime.errors import BuildError, UnsupportedError


def predict_calls(recipe: Recipe) -> list[Call]:
    if recipe.inputs is None:
        return []

    def forward(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    return _calls(
        recipe, "predict", forward, recipe.inputs, recipe.dynamic_shapes, recipe.model.forward
    )


def method_calls(recipe: Recipe, name: str) -> list[Call]:
    method = recipe.methods[name]
    return _calls(recipe, f"method {name}", method.fn, method.inputs, method.dynamic_shapes)


def loss_calls(recipe: Recipe, name: str, parameters: Sequence[str] | None) -> list[Call]:
    """The loss at each built shape: trained over `parameters`, or in eval mode if that is None."""
    objective = recipe.objectives[name]
    calls = _calls(
        recipe, f"objective {name}", objective.loss, objective.batch, objective.dynamic_shapes
    )
    calls = [replace(call, is_loss=True, parameters=parameters) for call in calls]
    return private_calls(calls, objective) if objective.privacy and parameters else calls


def _calls(
    recipe: Recipe,
    name: str,
    function: Callable[..., Any],
    examples: Example | Shapes,
    dynamic_shapes: DynamicShapes | None,
    bound: Callable[..., Any] | None = None,
) -> list[Call]:
    is_double = any(parameter.dtype == torch.float64 for parameter in recipe.model.parameters())
    if is_double and recipe.precision:
        raise UnsupportedError(
            f'precision="{recipe.precision}" needs float32 weights, and the model has float64 ones.'
        )
    calls = []
    for example in examples_of(examples):
        names = parameter_names(bound or function, len(example), skip=0 if bound else 1)
        try:
            arguments = Arguments(example, names, dynamic_shapes)
        except BuildError:
            if not is_flexible(dynamic_shapes):
                raise
            arguments = Arguments(example, names)  # the user has replaced a source's example
        calls.append(Call(name, function, arguments, precision=recipe.precision))
    return calls
