"""Makes a recipe from an ONNX file, or lists everything in the file that is not supported."""

import os
from collections.abc import Collection, Sequence

import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from firebrick.export.exclusion import exclusive
from firebrick.export.frontends.example_inputs import valid_example
from firebrick.export.frontends.input_shapes import Choice, GivenShapes, InputShapes
from firebrick.export.frontends.onnx.dynamic_axes import (
    declared_axes,
    examples_to_try,
    stated_ranges,
    tie_equal_axes,
)
from firebrick.export.frontends.onnx.graph import (
    OLDEST_OPSET,
    OnnxGraph,
    opsets_of,
    read_node,
    read_tensor,
)
from firebrick.export.frontends.onnx.module import OnnxModule
from firebrick.export.frontends.onnx.survey import Survey
from firebrick.export.frontends.onnx.table import dtype_of
from firebrick.export.recipe import Recipe
from firebrick.runtime.errors import BuildError, UnsupportedError
from firebrick.runtime.system.files import PathLike

_LONGEST_SHAPE = 16


def recipe(path: PathLike, shapes: GivenShapes | None = None) -> Recipe:
    """A recipe for inference. `shapes` fixes an input's dynamic axes, or gives their ranges."""
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.output:
            raise ValueError("it has no graph with outputs")
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(path)))
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise BuildError(f"{path} cannot be read as an ONNX model: {error}") from error
    return model_recipe(model, shapes or {})


@exclusive()
def model_recipe(model: onnx.ModelProto, shapes: GivenShapes) -> Recipe:
    opsets, newest = opsets_of(model), onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opsets.get("", newest) <= newest:
        raise UnsupportedError(
            f"The model has opset {opsets['']}; Firebrick reads {OLDEST_OPSET} to {newest}. "
            "onnx.version_converter can change it."
        )
    refused: dict[str, str] = {}
    state = _initializers(model.graph, refused)
    # Old models list their initializers among the inputs.
    free = [each for each in model.graph.input if each.name not in state.keys() | refused.keys()]
    dtypes = _dtypes(free, refused)
    sizing = _input_shapes(model, free, dtypes.keys(), shapes)
    nodes = [read_node(node, opsets, {}) for node in model.graph.node]
    graph = OnnxGraph(list(dtypes), [each.name for each in model.graph.output], nodes)
    graph.constants |= {name: state.pop(name) for name in list(state) if _is_setting(state[name])}

    def inputs_at(choice: Choice) -> dict[str, Tensor]:
        """They are on the meta device, since a file has no values."""
        sized = sizing.shapes(choice).items()
        return {
            name: torch.empty(shape, dtype=dtypes[name], device="meta") for name, shape in sized
        }

    def problems_at(choice: Choice) -> list[str]:
        while (survey := Survey(graph, state, inputs_at(choice), list(refused))).fixed_state:
            graph.constants |= {name: state.pop(name) for name in survey.fixed_state}
        return [*refused.values(), *(_located(*each) for each in survey.problems.items())]

    choices = examples_to_try(sizing)
    example = next((choice for choice in choices if not problems_at(choice)), None)
    if example is None:
        message = "\n- ".join(["Firebrick cannot import these:", *problems_at(choices[0])])
        if sizing.values and " it fails with " in message:
            message += (
                f"\nThat was for the shapes {sizing.shapes(choices[0])}. If the model needs "
                f"others, change {sizing.flags()}."
            )
        raise UnsupportedError(message)
    tie_equal_axes(sizing, example, lambda choice: not problems_at(choice))
    module, entries = OnnxModule(graph, state).eval(), sizing.dynamic_shapes(example)
    return Recipe(
        module,
        inputs=tuple(valid_example(module, list(inputs_at(example).values()))),
        dynamic_shapes=tuple(entries.values()) if any(entries.values()) else None,
    )


def _initializers(graph: onnx.GraphProto, refused: dict[str, str]) -> dict[str, Tensor]:
    tensors = {}
    named = {each.name: each for each in graph.initializer}
    for name, proto in {**named, **{s.values.name: s for s in graph.sparse_initializer}}.items():
        try:
            tensors[name] = read_tensor(proto)
        except NotImplementedError as error:
            refused[name] = f"initializer {name!r}: {error}"
        except (TypeError, ValueError) as error:
            raise BuildError(f"The initializer {name!r} is damaged: {error}") from error
    return tensors


def _is_setting(tensor: Tensor) -> bool:
    """Whether an initializer looks like an exponent, axes or a shape, and not like a weight."""
    is_short = tensor.ndim == 1 and len(tensor) <= _LONGEST_SHAPE
    return tensor.ndim == 0 or (tensor.dtype is torch.int64 and is_short)


def _dtypes(
    inputs: Sequence[onnx.ValueInfoProto], refused: dict[str, str]
) -> dict[str, torch.dtype]:
    dtypes = {}
    for each in inputs:
        try:
            if (kind := each.type.WhichOneof("value")) != "tensor_type":
                raise NotImplementedError(f"only tensors are supported, and it has {kind}")
            dtypes[each.name] = dtype_of(each.type.tensor_type.elem_type)
        except NotImplementedError as error:
            refused[each.name] = f"input {each.name!r}: {error}"
    return dtypes


def _input_shapes(
    model: onnx.ModelProto,
    inputs: Sequence[onnx.ValueInfoProto],
    supported: Collection[str],
    shapes: GivenShapes,
) -> InputShapes:
    names, ranges, declared = [each.name for each in inputs], stated_ranges(model), {}
    if unknown := sorted(shapes.keys() - set(names)):
        raise BuildError(f"shapes has {unknown}; the model's inputs are {names}.")
    for each in (each for each in inputs if each.name in supported):
        rank = len(shapes[each.name]) if each.name in shapes else None
        if (axes := declared_axes(each, ranges, rank)) is None:
            raise BuildError(
                f"The file does not say how many axes the input {each.name} has. Give its shape, "
                f"as in --shape {each.name}=1..32,128."
            )
        declared[each.name] = axes
    return InputShapes(declared, {name: shapes[name] for name in declared if name in shapes})


def _located(problem: str, nodes: Sequence[str]) -> str:
    first, *others = dict.fromkeys(nodes or [""])
    more = f" and {len(others)} more" if others else ""
    return f"{problem}\n  at node {first!r}{more}" if first else problem
