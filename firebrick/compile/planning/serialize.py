"""A brick's segments and their kernels as data, from which any target can be compiled later.

It is compressed JSON. `nodes` lists each object once, after its parts, as its class's name and its
fields by name. A later release may add a class, or a field with a default.
"""

import dataclasses
import json
import zlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from firebrick.compile.ir import affine, expressions, kernel
from firebrick.compile.ir.dispatches import Dispatch, StructuralKeys
from firebrick.compile.planning.segments import SegmentFunction
from firebrick.runtime.errors import BrickError
from firebrick.runtime.manifest import RESERVED_PREFIX

ATTACHMENT = f"{RESERVED_PREFIX}kernels"

# The name that files give each class, and its fields' names there. Stored names never change.
_STORED: dict[str, tuple[Any, str]] = {
    "Affine": (affine.Affine, "offset strides"),
    "Buffer": (expressions.Buffer, "dtype size place"),
    "Constant": (expressions.Constant, "value dtype"),
    "Position": (expressions.Position, "address dtype"),
    "Load": (expressions.Load, "buffer address indirect"),
    "Apply": (expressions.Apply, "function operands dtype"),
    "Result": (expressions.Result, "dtype"),
    "Store": (kernel.Store, "target value"),
    "Reduction": (kernel.Reduction, "function extents operand"),
    "Product": (kernel.Matmul, "extents left right rounding"),
    "Scatter": (kernel.Scatter, "function"),
    "Cumulative": (kernel.Cumulative, "function axis"),
    "Sort": (kernel.Sort, "length keys positions"),
    "Attention": (
        kernel.Attention,
        "queries keys width value_width scale causal query key value bias dropout peak share",
    ),
    "AttentionOutput": (kernel.AttentionOutput, "attention output"),
    "AttentionGradients": (kernel.AttentionGradients, "attention output overlap query key value"),
    "Rows": (kernel.Rows, "stages local"),
    "Kernel": (kernel.Kernel, "shape stores core"),
    "Loop": (kernel.Loop, "count body counter"),
}
_NAMES = {kind: name for name, (kind, _) in _STORED.items()}


@cache
def _fields(name: str) -> dict[str, str]:
    """From each stored field of a class to the attribute that holds it. They are in one order."""
    kind, stored = _STORED[name]
    attributes = [field.name for field in dataclasses.fields(kind) if field.compare]
    return dict(zip(stored.split(), attributes, strict=True))


def dumps(segments: Sequence[SegmentFunction]) -> bytes:
    nodes: list[Any] = []
    numbers: dict[int, int] = {}
    statements: dict[int, kernel.Statement] = {}  # one of each form

    def encode(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [encode(each) for each in value]
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if not dataclasses.is_dataclass(value):
            return value.item() if isinstance(value, np.generic) else value
        if id(value) not in numbers:
            name = _NAMES[type(value)]
            fields = {key: encode(getattr(value, own)) for key, own in _fields(name).items()}
            nodes.append([name, fields])
            numbers[id(value)] = len(nodes) - 1
        return {"node": numbers[id(value)]}

    described = [
        {
            "name": segment.name,
            "sizes": segment.sizes,
            "places": encode(list(segment.places.items())),
            "dispatches": [
                encode([statements.setdefault(each.structural_key, each.statement), each.buffers])
                for each in segment.dispatches
            ],
        }
        for segment in segments
    ]
    return zlib.compress(json.dumps({"nodes": nodes, "segments": described}).encode())


def loads(data: bytes, structural_keys: StructuralKeys) -> list[SegmentFunction]:
    stored = json.loads(zlib.decompress(data))
    nodes: list[Any] = []

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(decode, value))
        if isinstance(value, dict):
            return nodes[value["node"]] if "node" in value else np.dtype(value["dtype"])
        return value

    for name, fields in stored["nodes"]:
        if name not in _STORED or not _fields(name).keys() >= fields.keys():
            raise BrickError(
                f"This brick's kernels use {name}({', '.join(fields)}), from a later Firebrick. "
                "Upgrade Firebrick."
            )
        values = {_fields(name)[key]: decode(value) for key, value in fields.items()}
        nodes.append(_STORED[name][0](**values))
    segments = []
    for each in stored["segments"]:
        statements, buffers = zip(*decode(each["dispatches"]), strict=True)
        pairs = zip(structural_keys.dispatches(statements), buffers, strict=True)
        dispatches = [Dispatch(own.statement, own.structural_key, given) for own, given in pairs]
        places = dict(decode(each["places"]))
        segments.append(
            SegmentFunction(
                each["name"], dispatches, list(places), sizes=each["sizes"], places=places
            )
        )
    return segments
