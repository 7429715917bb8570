"""A brick's programs, segments and optimizers' rules as data, to be compiled for any target later.

It is compressed JSON. `nodes` lists each object once, after its parts, as its class's name and its
fields by name. A later release may add a class, or a field with a default.
"""

import dataclasses
import itertools
import json
import zlib
from collections.abc import Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from firebrick.compile.ir import affine, expressions, kernel
from firebrick.compile.ir.dispatches import Dispatch, StructuralKeys
from firebrick.compile.ir.program import Kind, Program
from firebrick.compile.ir.rule import RuleCode
from firebrick.compile.planning.segments import SegmentFunction
from firebrick.runtime import sizes
from firebrick.runtime.errors import BrickError
from firebrick.runtime.manifest import RESERVED_PREFIX

ATTACHMENT, RULES = f"{RESERVED_PREFIX}kernels", f"{RESERVED_PREFIX}rules"
PROGRAMS = f"{RESERVED_PREFIX}programs"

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
    "QuantizedMatmul": kernel.QuantizedMatmul,
    "ToPlanes": kernel.ToPlanes,
    "FromPlanes": kernel.FromPlanes,
    "Repack": kernel.Repack,
    "Scatter": kernel.Scatter,
    "Cumulative": kernel.Cumulative,
    "Sort": kernel.Sort,
    "Attention": kernel.Attention,
    "AttentionOutput": kernel.AttentionOutput,
    "AttentionParts": kernel.AttentionParts,
    "Columns": kernel.Columns,
    "Past": kernel.Past,
    "AttentionGradients": kernel.AttentionGradients,
    "Rows": kernel.Rows,
    "Kernel": kernel.Kernel,
    "Loop": kernel.Loop,
    "Rule": RuleCode,
}
_NAMES = {kind: name for name, kind in CLASSES.items()}
_LITERALS = {int, float, bool, str, type(None)}
# The fields whose names in files are not their own.
_STORED_AS = {
    "epilogue": "stores",
    "main_op": "core",
    "row_max": "peak",
    "reciprocal_sum": "share",
    "delta": "overlap",
}
# The fields of a lowered `Program` that are stored as they are, and those that are stored as pairs.
_PLAIN = "name", "inputs", "outputs", "flags", "main", "commit", "key", "sizes", "trains"
_MAPPINGS = "marks", "halves"


@cache
def stored_fields(name: str) -> dict[str, str]:
    """From each field of a class in files to the attribute that holds it."""
    fields = (field.name for field in dataclasses.fields(CLASSES[name]))
    return {_STORED_AS.get(field, field): field for field in fields}


@cache
def _of_dtype(dtype: np.dtype) -> dict[str, str]:
    return {"dtype": dtype.name}


class _Encoder:
    def __init__(self) -> None:
        self._nodes: list[Any] = []
        self._known: dict[Hashable, dict[str, int]] = {}

    def __call__(self, value: Any) -> Any:
        if (kind := type(value)) in _LITERALS:
            return value
        if name := _NAMES.get(kind):
            # Equal addresses are interchangeable, while passes tell other nodes apart by identity.
            key = value if kind is affine.Affine else id(value)
            if (known := self._known.get(key)) is None:
                fields = {x: self(getattr(value, own)) for x, own in stored_fields(name).items()}
                known = self._known[key] = {"node": len(self._nodes)}
                self._nodes.append([name, fields])
            return known
        if isinstance(value, tuple | list):
            return list(map(self, value))
        if isinstance(value, np.dtype):
            return _of_dtype(value)
        if isinstance(value, sizes.Size):
            return {"size": sizes.encode(value)}
        return value.item() if isinstance(value, np.generic) else value

    def compressed(self, **contents: Any) -> bytes:
        whole = {"nodes": self._nodes, **contents}
        text = json.dumps(whole, separators=(",", ":"), check_circular=False)
        return zlib.compress(text.encode())


class _Decoder:
    def __init__(self, data: bytes) -> None:
        self.contents = json.loads(zlib.decompress(data))
        self._nodes: list[Any] = []
        for name, fields in self.contents["nodes"]:
            if name not in CLASSES or not stored_fields(name).keys() >= fields.keys():
                raise BrickError(
                    f"This brick's kernels use {name}({', '.join(fields)}), from a later "
                    "Firebrick. Upgrade Firebrick."
                )
            values = {stored_fields(name)[key]: self(value) for key, value in fields.items()}
            self._nodes.append(CLASSES[name](**values))

    def __call__(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self, value))
        if isinstance(value, dict) and "size" in value:
            return sizes.decode(value["size"])
        if isinstance(value, dict):
            return self._nodes[value["node"]] if "node" in value else np.dtype(value["dtype"])
        return value


def dump_rules(rules: Mapping[str, Sequence[RuleCode]]) -> bytes:
    """`rules` has each objective's, in the order of its manifest."""
    encode = _Encoder()
    return encode.compressed(rules={name: encode(each) for name, each in rules.items()})


def load_rules(data: bytes) -> dict[str, Sequence[RuleCode]]:
    decode = _Decoder(data)
    return {name: decode(each) for name, each in decode.contents["rules"].items()}


def dump_programs(programs: Mapping[Kind, Sequence[Program]]) -> bytes:
    """Programs from before the passes. One that suits both kinds is stored once."""
    encode = _Encoder()
    numbers = {x: n for n, x in enumerate(dict.fromkeys(itertools.chain(*programs.values())))}
    described = [
        {name: encode(getattr(each, name)) for name in _PLAIN}
        | {name: encode(list(getattr(each, name).items())) for name in _MAPPINGS}
        | {
            "disposable": encode(sorted(each.disposable, key=lambda buffer: buffer.place or ())),
            "frozen": sorted(each.frozen),
            "kind": each.kind.name,
        }
        for each in numbers
    ]
    kinds = {kind.name: [numbers[x] for x in own] for kind, own in programs.items()}
    return encode.compressed(programs=described, kinds=kinds)


def load_programs(data: bytes) -> dict[Kind, list[Program]]:
    decode = _Decoder(data)
    programs = [
        Program(
            **{name: decode(each[name]) for name in _PLAIN},
            **{name: dict(decode(each[name])) for name in _MAPPINGS},  # type: ignore[arg-type]
            disposable=frozenset(decode(each["disposable"])),
            frozen=frozenset(each["frozen"]),
            kind=Kind[each["kind"]],
        )
        for each in decode.contents["programs"]
    ]
    kinds = decode.contents["kinds"]
    return {kind: [programs[number] for number in kinds[kind.name]] for kind in Kind}


def dumps(segments: Sequence[SegmentFunction]) -> bytes:
    encode = _Encoder()
    statements: dict[int, kernel.Statement] = {}  # one of each form
    described = [
        {
            "name": segment.name,
            "sizes": segment.sizes,
            "whole": segment.is_whole,
            "places": encode(list(segment.places.items())),
            "dispatches": [
                encode([statements.setdefault(each.structural_key, each.statement), each.buffers])
                for each in segment.dispatches
            ],
        }
        for segment in segments
    ]
    return encode.compressed(segments=described)


def loads(data: bytes, structural_keys: StructuralKeys) -> list[SegmentFunction]:
    decode, segments = _Decoder(data), []
    for each in decode.contents["segments"]:
        statements, buffers = zip(*decode(each["dispatches"]), strict=True)
        pairs = zip(structural_keys.dispatches(statements), buffers, strict=True)
        # Format 1 had a barrier between any two writers of a buffer, and reused memory across it.
        shares = "whole" in each
        dispatches = [Dispatch(x.statement, x.structural_key, given, shares) for x, given in pairs]
        places = dict(decode(each["places"]))
        segments.append(
            SegmentFunction(
                each["name"],
                dispatches,
                list(places),
                sizes=each["sizes"],
                places=places,
                is_whole=each.get("whole", False),
            )
        )
    return segments
