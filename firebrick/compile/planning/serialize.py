"""A brick's segments and their kernels as data, from which any target can be compiled later.

It is compressed JSON. `nodes` lists each object once, after its parts, as its class's name and its
fields by name. So a later release may add a class, or a field with a default, and rename neither.
"""

import dataclasses
import json
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from firebrick.compile.ir import affine, expressions, kernel
from firebrick.compile.ir.dispatches import Dispatch, Forms
from firebrick.compile.planning.segments import Function
from firebrick.runtime.errors import BrickError
from firebrick.runtime.manifest import RESERVED_PREFIX

ATTACHMENT = f"{RESERVED_PREFIX}kernels"

_CLASSES: dict[str, Any] = {
    name: each
    for module in (affine, expressions, kernel)
    for name, each in vars(module).items()
    if dataclasses.is_dataclass(each)
}


def dumps(segments: Sequence[Function]) -> bytes:
    nodes: list[Any] = []
    numbers: dict[int, int] = {}
    steps: dict[int, kernel.Step] = {}  # one of each form

    def encode(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [encode(each) for each in value]
        if isinstance(value, np.dtype):
            return {"dtype": value.name}
        if not dataclasses.is_dataclass(value):
            return value.item() if isinstance(value, np.generic) else value
        if id(value) not in numbers:
            names = [field.name for field in dataclasses.fields(value) if field.compare]
            nodes.append([type(value).__name__, {n: encode(getattr(value, n)) for n in names}])
            numbers[id(value)] = len(nodes) - 1
        return {"node": numbers[id(value)]}

    described = [
        {
            "name": segment.name,
            "sizes": segment.sizes,
            "places": encode(list(segment.places.items())),
            "dispatches": [
                encode([steps.setdefault(each.form, each.step), each.buffers])
                for each in segment.dispatches
            ],
        }
        for segment in segments
    ]
    return zlib.compress(json.dumps({"nodes": nodes, "segments": described}).encode())


def loads(data: bytes, forms: Forms) -> list[Function]:
    stored = json.loads(zlib.decompress(data))
    nodes: list[Any] = []

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(decode, value))
        if isinstance(value, dict):
            return nodes[value["node"]] if "node" in value else np.dtype(value["dtype"])
        return value

    for name, fields in stored["nodes"]:
        known = {field.name for field in dataclasses.fields(_CLASSES.get(name, Function))}
        if name not in _CLASSES or not known.issuperset(fields):
            raise BrickError(
                f"This brick's kernels use {name}({', '.join(fields)}), from a later Firebrick. "
                "Upgrade Firebrick."
            )
        nodes.append(_CLASSES[name](**{key: decode(value) for key, value in fields.items()}))
    segments = []
    for each in stored["segments"]:
        steps, buffers = zip(*decode(each["dispatches"]), strict=True)
        pairs = zip(forms.dispatches(steps), buffers, strict=True)
        dispatches = [Dispatch(own.step, own.form, given) for own, given in pairs]
        places = dict(decode(each["places"]))
        segments.append(
            Function(each["name"], dispatches, list(places), sizes=each["sizes"], places=places)
        )
    return segments
