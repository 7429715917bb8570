"""Reading and writing bricks and state files. docs/format.md is the specification."""

import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from firebrick.runtime.errors import BrickError, StateError
from firebrick.runtime.files import PathLike
from firebrick.runtime.manifest import (
    ALIGNMENT,
    FORMAT_VERSION,
    RESERVED_PREFIX,
    Manifest,
    Progress,
    Span,
    byte_size,
)
from firebrick.runtime.memory import MappedMemory, Memory, checksums
from firebrick.runtime.optimizers import MOMENT_NAMES
from firebrick.runtime.tensorfile import TensorFile, write_tensors

MomentKey = tuple[str, str, int]
"""(objective, moment name, span)"""


@dataclass
class Brick:
    manifest: Manifest
    spans: list[Memory]
    moments: dict[MomentKey, Memory]  # a moment that is absent is still zero
    attachments: dict[str, Memory]  # modules and goldens


def moment_prefix(objective: str, moment: str) -> str:
    return f"{RESERVED_PREFIX}optimizer/{objective}/{moment}/"


def module_name(target: str) -> str:
    return f"{RESERVED_PREFIX}module/{target}"


def possible_moments(manifest: Manifest) -> Iterator[MomentKey]:
    for name, objective in manifest["objectives"].items():
        for updated in objective["updated"]:
            for moment in MOMENT_NAMES[objective["optimizer"]]:
                yield name, moment, updated["span"]


def write_brick(path: PathLike, brick: Brick) -> None:
    manifest = brick.manifest
    entries: dict[str, np.ndarray] = {}
    sums: dict[str, list[int]] = {}

    def add(prefix: str, span: Span, memory: Memory) -> None:
        slots = span["tensors"]
        sums[prefix + slots[0]["name"]] = checksums(memory.data, manifest["chunk_size"])
        stops = [slot["offset"] for slot in slots[1:]] + [span["size"]]
        for slot, stop in zip(slots, stops, strict=True):
            entries[prefix + slot["name"]] = memory.view(slot)
            # safetensors allows no gaps.
            if (padding := memory.data[slot["offset"] + byte_size(slot) : stop]).size:
                entries[f"{RESERVED_PREFIX}padding/{len(entries)}"] = padding

    for span, memory in zip(manifest["spans"], brick.spans, strict=True):
        add("", span, memory)
    for (objective, moment, index), memory in sorted(brick.moments.items()):
        add(moment_prefix(objective, moment), manifest["spans"][index], memory)
    for name, memory in brick.attachments.items():
        entries[name] = memory.data
        sums[name] = checksums(memory.data, manifest["chunk_size"])
    write_tensors(path, entries, _seal("brick", {**manifest, "checksums": sums}))


def read_brick(path: PathLike) -> Brick:
    """Map a brick. Its manifest is checked now, and the rest when it is first used."""
    file = TensorFile(path)
    manifest: Manifest = _unseal(file, "brick")
    unclaimed = manifest.pop("checksums")
    for name in unclaimed.keys() - file.tensors.keys():
        raise file.damaged(f"its entry {name} is missing")

    def mapped(first: str, size: int) -> Memory:
        return MappedMemory(file, first, size, manifest["chunk_size"], unclaimed.pop(first))

    def mapped_span(prefix: str, span: Span) -> Memory:
        first = prefix + span["tensors"][0]["name"]
        if file.offsets[first] % ALIGNMENT:
            raise file.damaged(f"{first} is not aligned, as if another program had rewritten it")
        return mapped(first, span["size"])

    spans = [mapped_span("", span) for span in manifest["spans"]]
    moments = {}
    for objective, moment, index in possible_moments(manifest):
        prefix, span = moment_prefix(objective, moment), manifest["spans"][index]
        if prefix + span["tensors"][0]["name"] in unclaimed:
            moments[objective, moment, index] = mapped_span(prefix, span)
    attachments = {name: mapped(name, file.tensors[name].nbytes) for name in list(unclaimed)}
    return Brick(manifest, spans, moments, attachments)


def write_state(path: PathLike, tensors: Mapping[str, np.ndarray], progress: Progress) -> None:
    sums = {name: zlib.crc32(array.data) for name, array in tensors.items()}
    write_tensors(path, tensors, _seal("state", {"progress": progress, "checksums": sums}))


def read_state(path: PathLike) -> tuple[dict[str, np.ndarray], Progress]:
    file = TensorFile(path)
    manifest = _unseal(file, "state")
    for name in manifest["checksums"].keys() | file.tensors.keys():
        array = file.tensors.get(name)
        if array is None or zlib.crc32(array.data) != manifest["checksums"].get(name):
            raise file.damaged(f"{name} has changed")
    return file.tensors, manifest["progress"]


def _seal(kind: str, manifest: Mapping[str, Any]) -> dict[str, str]:
    try:
        text = json.dumps(manifest, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise StateError(f"The model's metadata and param_groups must be JSON: {error}") from error
    return {
        "format": "pt",  # what transformers looks for before it loads weights
        "firebrick.kind": kind,
        "firebrick.version": str(FORMAT_VERSION),
        "firebrick.manifest": text,
        "firebrick.checksum": str(zlib.crc32(text.encode())),
    }


def _unseal(file: TensorFile, kind: str) -> Any:
    found = file.metadata.get("firebrick.kind")
    if found != kind:
        what = f"a {found} file" if found else "a safetensors file that Firebrick did not write"
        raise BrickError(f"{file.path} is {what}; a {kind} file was expected.")
    if (version := file.metadata.get("firebrick.version")) != str(FORMAT_VERSION):
        raise BrickError(
            f"{file.path} has format version {version}; this Firebrick reads {FORMAT_VERSION}. "
            "Upgrade Firebrick."
        )
    text = str(file.metadata.get("firebrick.manifest"))
    if str(zlib.crc32(text.encode(errors="replace"))) != file.metadata.get("firebrick.checksum"):
        raise file.damaged("its manifest has changed")
    return json.loads(text)
