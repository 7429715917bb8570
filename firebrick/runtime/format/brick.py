"""Reading and writing bricks. docs/reference/format.md is the specification."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from firebrick.runtime.format.checksums import ChecksummedFile, ChecksummedWriter
from firebrick.runtime.format.container import Type
from firebrick.runtime.format.encodings import ENCODINGS, EXACT, density
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.format.validation import check_manifest, check_progress
from firebrick.runtime.manifest import (
    ALIGNMENT,
    RESERVED_PREFIX,
    UNLISTED,
    Bucket,
    Manifest,
    aligned,
    byte_size,
    element_type,
)
from firebrick.runtime.optimizers import AVERAGE, NEVER, ROUNDINGS, moment_layout, updates_of
from firebrick.runtime.system.files import PathLike

BYTE = np.dtype(np.uint8)

MomentKey = tuple[str, str, int]
"""(objective, moment name, bucket)"""

TOTAL, STAGED = "gradient", "staged"
"""Accumulated gradients, and the buffers that their batches wrote, are stored like moments."""


@dataclass
class Brick:
    """A brick's contents, whether they are in memory or still in its file."""

    manifest: Manifest
    buckets: list[Storage]
    moments: dict[MomentKey, Storage]  # a moment that is absent is still zero
    attachments: dict[str, Storage]  # modules, goldens and assets


def moment_prefix(objective: str, moment: str, encoding: str = EXACT) -> str:
    """What goes before a tensor's name to name its moment in a file."""
    folder = "optimizer" if encoding == EXACT else f"optimizer-{encoding}"
    return f"{RESERVED_PREFIX}{folder}/{objective}/{moment}/"


def module_name(target: str) -> str:
    return f"{RESERVED_PREFIX}module/{target}"


class MomentKind(NamedTuple):
    layout: Bucket  # while it is exact
    rounding: str = NEVER


def possible_moments(manifest: Manifest) -> dict[MomentKey, MomentKind]:
    """Every moment that training may create, whether or not it exists yet."""
    buckets, found = manifest["spans"], {}
    for name, objective in manifest["objectives"].items():
        for _, bucket, _, rule, _ in updates_of(objective):
            for moment, kind in rule["moments"].items():
                ways = (each["moments"].get(moment, NEVER) for each in rule["variants"])
                rounding = min(ways, key=ROUNDINGS.index)
                layout = moment_layout(buckets[bucket], kind)
                found[name, moment, bucket] = MomentKind(layout, rounding)
            for moment in (AVERAGE, TOTAL) if objective.get("averages") else (TOTAL,):
                found[name, moment, bucket] = MomentKind(buckets[bucket])
        for program in objective["gradient"]["programs"]:
            found |= {(name, STAGED, each): MomentKind(buckets[each]) for each in program["writes"]}
    return found


def moment_size(bucket: Bucket, encoding: str) -> int:
    """The bytes that one of a bucket's moments takes in that encoding."""
    if encoding == EXACT:
        return bucket["size"]
    dtype = element_type(bucket)
    return aligned(density(dtype, encoding).bytes_for(bucket["size"] // dtype.itemsize))


def write_brick(path: PathLike, brick: Brick) -> None:
    buckets, writer = brick.manifest["spans"], ChecksummedWriter(brick.manifest["chunk_size"])

    def add(prefix: str, bucket: Bucket, storage: Storage) -> None:
        slots, types = bucket["tensors"], {}
        if storage.encoding != EXACT:
            return writer.add_bytes(prefix + slots[0]["name"], storage)
        stops = [slot["offset"] for slot in slots[1:]] + [bucket["size"]]
        for slot, stop in zip(slots, stops, strict=True):
            types[prefix + slot["name"]] = Type(np.dtype(slot["dtype"]), slot["shape"])
            # safetensors allows no gaps.
            if padding := stop - slot["offset"] - byte_size(slot):
                number = len(writer.types) + len(types)
                types[f"{RESERVED_PREFIX}padding/{number}"] = Type(BYTE, [padding])
        writer.add(types, storage)

    described: list[Bucket] = []
    for bucket, storage in zip(buckets, brick.buckets, strict=True):
        described.append(bucket.copy())
        described[-1].pop("unstored", None)
        # An empty cache is left out. Holes would count in the file's size, and fill in a copy.
        is_unlisted = all(slot["name"].startswith(UNLISTED) for slot in bucket["tensors"])
        if is_unlisted and type(storage) is Storage:
            described[-1]["unstored"] = True
        else:
            add("", bucket, storage)
    kinds = possible_moments(brick.manifest)
    for key, storage in sorted(brick.moments.items()):
        add(moment_prefix(*key[:2], storage.encoding), kinds[key].layout, storage)
    for name, storage in brick.attachments.items():
        writer.add_bytes(name, storage)
    writer.write(path, "brick", {**brick.manifest, "spans": described})


def read_brick(path: PathLike) -> Brick:
    """Open a brick. Its manifest is checked now, and the rest when it is first used."""
    file = ChecksummedFile(path, "brick")
    manifest: Manifest = file.manifest
    with file.checking():
        check_manifest(manifest, file.types)
        check_progress(manifest["progress"])

    def bucket_storage(first: str, size: int) -> Storage:
        if file.offsets[first] % ALIGNMENT:
            raise file.damaged(f"{first} is not aligned, as if another program had rewritten it")
        return file.claim(first, size)

    buckets = [
        Storage(bucket["size"])
        if bucket.get("unstored")
        else bucket_storage(bucket["tensors"][0]["name"], bucket["size"])
        for bucket in manifest["spans"]
    ]
    moments = {}
    for (objective, moment, index), (bucket, _) in possible_moments(manifest).items():
        for encoding in ENCODINGS:
            first = moment_prefix(objective, moment, encoding) + bucket["tensors"][0]["name"]
            if first in file.unclaimed:
                storage = bucket_storage(first, moment_size(bucket, encoding))
                storage.encoding, moments[objective, moment, index] = encoding, storage
    attachments = {name: file.claim(name) for name in list(file.unclaimed)}
    for module in manifest["modules"]:
        if module_name(module["target"]) not in attachments:
            raise file.damaged(f"its module for {module['target']} is missing")
    return Brick(manifest, buckets, moments, attachments)
