"""Makes a recipe from an ONNX file, or lists everything in the file that is not supported."""

import os
from collections.abc import Mapping, Sequence

import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from firebrick.export.exclusion import exclusive
from firebrick.export.frontends.example_inputs import valid_example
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

InputShapes = Mapping[str, Sequence[int]]
_LONGEST_SHAPE = 16


def recipe(path: PathLike, shapes: InputShapes | None = None) -> Recipe:
    """A recipe for inference. `shapes` gives the shape of each input that has a dynamic axis."""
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
def model_recipe(model: onnx.ModelProto, shapes: InputShapes) -> Recipe:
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
    inputs = _inputs(free, shapes, refused)
    nodes = [read_node(node, opsets, {}) for node in model.graph.node]
    graph = OnnxGraph(list(inputs), [each.name for each in model.graph.output], nodes)
    fixed = {name for name, tensor in state.items() if _is_setting(tensor)}
    while True:
        graph.constants |= {name: state.pop(name) for name in fixed}
        survey = Survey(graph, state, inputs, list(refused))
        if not (fixed := survey.fixed_state):
            break
    problems = [*refused.values(), *(_located(*each) for each in survey.problems.items())]
    if problems:
        raise UnsupportedError("\n- ".join(["Firebrick cannot import these:", *problems]))
    module = OnnxModule(graph, state).eval()
    return Recipe(module, inputs=tuple(valid_example(module, list(inputs.values()))))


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


def _inputs(
    inputs: Sequence[onnx.ValueInfoProto], shapes: InputShapes, refused: dict[str, str]
) -> dict[str, Tensor]:
    """An example for each input. They are on the meta device, since a file has no values."""
    names = [each.name for each in inputs]
    if unknown := sorted(shapes.keys() - set(names)):
        raise BuildError(f"shapes has {unknown}; the model's inputs are {names}.")
    examples, unsized = {}, []
    for each in inputs:
        try:
            if (kind := each.type.WhichOneof("value")) != "tensor_type":
                raise NotImplementedError(f"only tensors are supported, and it has {kind}")
            dtype = dtype_of(each.type.tensor_type.elem_type)
        except NotImplementedError as error:
            refused[each.name] = f"input {each.name!r}: {error}"
            continue
        if (shape := _shape(each, shapes.get(each.name))) is None:
            unsized.append(f"{each.name} {_declared(each) or '(of unknown rank)'}")
        else:
            examples[each.name] = torch.empty(shape, dtype=dtype, device="meta")
    if unsized:
        raise BuildError(
            f"These inputs have dynamic axes: {', '.join(unsized)}. A brick is built for fixed "
            "shapes, so give a shape for each. On the command line, use --shape NAME=1,128."
        )
    return examples


def _declared(value: onnx.ValueInfoProto) -> list[int | str] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [
        axis.dim_value
        if axis.HasField("dim_value") and axis.dim_value >= 0
        else axis.dim_param or "?"
        for axis in value.type.tensor_type.shape.dim
    ]


def _shape(value: onnx.ValueInfoProto, given: Sequence[int] | None) -> list[int] | None:
    declared = _declared(value)
    if given is None:
        sizes = [size for size in declared or () if isinstance(size, int)]
        return sizes if sizes == declared else None
    wanted = ["?"] * len(given) if declared is None else declared
    if len(wanted) != len(given) or not all(
        size >= 0 if isinstance(axis, str) else size == axis
        for axis, size in zip(wanted, given, strict=True)
    ):
        raise BuildError(f"The shape given for {value.name} is {list(given)}; it must be {wanted}.")
    return list(given)


def _located(problem: str, nodes: Sequence[str]) -> str:
    first, *others = dict.fromkeys(nodes or [""])
    more = f" and {len(others)} more" if others else ""
    return f"{problem}\n  at node {first!r}{more}" if first else problem
