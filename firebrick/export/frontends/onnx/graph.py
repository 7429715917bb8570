"""Reads ONNX's protobuf messages into plain nodes, each with its op or the reason it has none."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import torch
from onnx import AttributeProto, NodeProto, helper, numpy_helper
from torch import Tensor

from firebrick.export.dtypes import numpy_dtype
from firebrick.export.frontends.onnx import ops  # noqa: F401 (fills the table)
from firebrick.export.frontends.onnx.table import Op, dtype_of, op_for
from firebrick.export.frontends.onnx.values import on_host

# Older opsets broadcast by attribute. The table of ops was written against the newest of these.
OLDEST_OPSET, NEWEST_OPSET = 7, 29
_DATA_DEPENDENT = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}

Opsets = Mapping[str, int]
Bindings = Mapping[str, AttributeProto]
"""The attributes of the node whose function body is being read."""


@dataclass
class OnnxGraph:
    inputs: list[str]
    outputs: list[str]
    nodes: "list[Node]"
    constants: dict[str, Tensor] = field(default_factory=dict)

    def last_uses(self) -> dict[int, list[str]]:
        """By each node's position, the values that no later node or output needs."""
        last = {name: at for at, node in enumerate(self.nodes) for name in node.names()}
        ending = defaultdict(list)
        for name in last.keys() - self.outputs:
            ending[last[name]].append(name)
        return ending


@dataclass
class Node:
    kind: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    meaning: "Op | Definition | str" = ""  # a string says why it has none

    def names(self) -> Iterator[str]:
        """Every name that it or its subgraphs read or write."""
        for node in self.nested():
            yield from (*node.inputs, *node.outputs)
            for graph in node.attributes.values():
                yield from graph.outputs if isinstance(graph, OnnxGraph) else ()

    def nested(self) -> "Iterator[Node]":
        yield self
        for graph in self.attributes.values():
            for node in graph.nodes if isinstance(graph, OnnxGraph) else ():
                yield from node.nested()


class Definition:
    """An op that ONNX defines as a function of other ops. The body may depend on input types."""

    def __init__(self, proto: NodeProto, opsets: Opsets) -> None:
        self._proto, self._opsets = proto, opsets

    def body(self, inputs: Sequence[Any]) -> OnnxGraph:
        schema = _schema(self._proto, self._opsets)
        is_plain = not schema.has_context_dependent_function
        versions = (
            schema.function_opset_versions
            if is_plain
            else schema.context_dependent_function_opset_versions
        )
        opset = self._opsets[self._proto.domain]
        version = max((each for each in versions if each <= opset), default=min(versions))
        if is_plain:
            text = schema.get_function_with_opset_version(version)
        else:
            types = [_type_proto(each).SerializeToString() for each in inputs]
            text = schema.get_context_dependent_function_with_opset_version(
                version, self._proto.SerializeToString(), types
            )
        function = onnx.FunctionProto.FromString(text)
        if not function.node:
            raise NotImplementedError("ONNX has no definition of it for these inputs")
        opsets = {**self._opsets, **opsets_of(function)}
        bindings = _defaults(schema) | {each.name: each for each in self._proto.attribute}
        with on_host():
            nodes = [read_node(node, opsets, bindings) for node in function.node]
        for node in (inner for outer in nodes for inner in outer.nested()):
            node.name = f"{self._proto.op_type} {self._proto.name}".strip()
        return OnnxGraph(list(function.input), list(function.output), nodes)


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> Opsets:
    return {_domain(each.domain): each.version for each in owner.opset_import}


def read_tensor(proto: onnx.TensorProto | onnx.SparseTensorProto) -> Tensor:
    if isinstance(proto, onnx.SparseTensorProto):
        raise NotImplementedError("sparse tensors are not supported")
    dtype_of(proto.data_type)
    return torch.from_numpy(np.array(numpy_helper.to_array(proto)))


def read_node(proto: NodeProto, opsets: Opsets, bindings: Bindings) -> Node:
    kind = f"{_domain(proto.domain)}.{proto.op_type}".lstrip(".")
    node = Node(kind, proto.name, _trimmed(proto.input), _trimmed(proto.output))
    try:
        node.meaning = _interpret(node, _bound(proto, bindings), opsets, bindings)
    except NotImplementedError as error:
        node.meaning = str(error)
    return node


def _interpret(node: Node, proto: NodeProto, opsets: Opsets, bindings: Bindings) -> Op | Definition:
    schema = _schema(proto, opsets)
    defaults, given = _defaults(schema), {each.name: each for each in proto.attribute}
    if unknown := sorted(given.keys() - schema.attributes.keys()):
        raise NotImplementedError(f"it has no attribute {unknown[0]} in this opset")
    op = op_for(node.kind, opsets[proto.domain])
    if op is None or schema.since_version > NEWEST_OPSET:
        if schema.has_function or schema.has_context_dependent_function:
            return Definition(proto, opsets)
        if node.kind in _DATA_DEPENDENT:
            raise NotImplementedError("the size of its result depends on the data")
        raise NotImplementedError("this op is not supported")
    for name, attribute in (defaults | given).items():
        value = _attribute(attribute, opsets, bindings)
        if name in op.keywords:
            node.attributes[name] = value
        elif name not in defaults or value != _attribute(defaults[name], opsets, bindings):
            raise NotImplementedError(f"{name}={value!r} is not supported")
    if "outputs" in op.keywords:
        node.attributes["outputs"] = len(node.outputs)
    return op


def _schema(proto: NodeProto, opsets: Opsets) -> Any:
    try:
        return onnx.defs.get_schema(proto.op_type, opsets[proto.domain], proto.domain)
    except (KeyError, onnx.defs.SchemaError):
        raise NotImplementedError("this op is not part of the model's ONNX opset") from None


def _defaults(schema: Any) -> dict[str, AttributeProto]:
    values = {name: each.default_value for name, each in schema.attributes.items()}
    return {name: value for name, value in values.items() if value.type}


def _bound(proto: NodeProto, bindings: Bindings) -> NodeProto:
    """The node with its references to the calling function's attributes resolved, or dropped."""
    bound = helper.make_node(proto.op_type, proto.input, proto.output, proto.name)
    bound.domain = _domain(proto.domain)
    for attribute in proto.attribute:
        source = bindings.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        if source is not None:
            bound.attribute.append(source)
            bound.attribute[-1].name = attribute.name
    return bound


def _attribute(proto: AttributeProto, opsets: Opsets, bindings: Bindings) -> Any:
    match value := helper.get_attribute_value(proto):
        case bytes():
            return value.decode(errors="replace")
        case [bytes(), *_]:
            return [each.decode(errors="replace") for each in value]
        case onnx.TensorProto() | onnx.SparseTensorProto():
            return read_tensor(value)
        case onnx.GraphProto():
            return OnnxGraph(
                [each.name for each in value.input],
                [each.name for each in value.output],
                [read_node(node, opsets, bindings) for node in value.node],
                {each.name: read_tensor(each) for each in value.initializer},
            )
    return value


def _type_proto(content: Any) -> onnx.TypeProto:
    if isinstance(content, list):
        return helper.make_sequence_type_proto(_type_proto(next(iter(content), None)))
    if content is None:
        return onnx.TypeProto()
    code = helper.np_dtype_to_tensor_dtype(numpy_dtype(content.dtype))
    return helper.make_tensor_type_proto(code, list(content.shape))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _trimmed(names: Sequence[str]) -> list[str]:
    """An empty name stands for an input or output that is left out."""
    return list(names[: max((at + 1 for at, name in enumerate(names) if name), default=0)])
