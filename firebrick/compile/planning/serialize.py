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
from firebrick.runtime import sizes
from firebrick.runtime.errors import BrickError
from firebrick.runtime.manifest import RESERVED_PREFIX

ATTACHMENT = f"{RESERVED_PREFIX}kernels"

# Each class under its name in files. Stored names never change, whatever the classes are called.
CLASSES: dict[str, Any] = {
    "Affine": affine.Affine,
    "Buffer": expressions.Buffer,
    "Constant": expressions.Constant,
    "Position": expressions.Position,
    "Load": expressions.Load,
    "Apply": expressions.Apply,
    "Result": expressions.Result,
    "Store": kernel.Store,
    "Reduction": kernel.Reduction,
    "Product": kernel.Matmul,
    "Scatter": kernel.Scatter,
    "Cumulative": kernel.Cumulative,
    "Sort": kernel.Sort,
    "Attention": kernel.Attention,
    "AttentionOutput": kernel.AttentionOutput,
    "AttentionGradients": kernel.AttentionGradients,
    "Rows": kernel.Rows,
    "Kernel": kernel.Kernel,
    "Loop": kernel.Loop,
}
_NAMES = {kind: name for name, kind in CLASSES.items()}
# The fields whose names in files are not their own.
_STORED_AS = {
    "epilogue": "stores",
    "main_op": "core",
    "row_max": "peak",
    "reciprocal_sum": "share",
    "delta": "overlap",
}


@cache
def stored_fields(name: str) -> dict[str, str]:
    """From each field of a class in files to the attribute that holds it."""
    fields = (field.name for field in dataclasses.fields(CLASSES[name]) if field.compare)
    return {_STORED_AS.get(field, field): field for field in fields}


def dumps(segments: Sequence[SegmentFunction]) -> bytes:
    nodes: list[Any] = []
    numbers: dict[int, int] = {}
    statements: dict[int, kernel.Statement] = {}  # one of each form

    def encode(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [encode(each) for each in value]
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if isinstance(value, sizes.Size):
            return {"size": sizes.encode(value)}
        if not dataclasses.is_dataclass(value):
            return value.item() if isinstance(value, np.generic) else value
        if id(value) not in numbers:
            name = _NAMES[type(value)]
            fields = {key: encode(getattr(value, own)) for key, own in stored_fields(name).items()}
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
        if isinstance(value, dict) and "size" in value:
            return sizes.decode(value["size"])
        if isinstance(value, dict):
            return nodes[value["node"]] if "node" in value else np.dtype(value["dtype"])
        return value

    for name, fields in stored["nodes"]:
        if name not in CLASSES or not stored_fields(name).keys() >= fields.keys():
            raise BrickError(
                f"This brick's kernels use {name}({', '.join(fields)}), from a later Firebrick. "
                "Upgrade Firebrick."
            )
        values = {stored_fields(name)[key]: decode(value) for key, value in fields.items()}
        nodes.append(CLASSES[name](**values))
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
