"""What bricks and state files have in common: a versioned manifest, and checksums of the rest."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypedDict

import numpy as np

from firebrick.runtime.errors import BrickError
from firebrick.runtime.format.container import TensorFile, Type, write_streamed
from firebrick.runtime.format.schema import conform
from firebrick.runtime.format.storage import PIECE, Mapped, Storage, is_zero
from firebrick.runtime.format.validation import require_loadable
from firebrick.runtime.manifest import FORMAT_VERSION, chunk_ranges
from firebrick.runtime.system.files import PathLike

LEAST_CHUNK, MOST_CHUNK = 1 << 20, 1 << 30
_VERSIONS = [str(number) for number in range(1, FORMAT_VERSION + 1)]
_ADVICE = {"state": "Give it to load(brick, state=...).", "brick": "Give it to load by itself."}


class _Checksums(TypedDict):
    chunk_size: int
    checksums: dict[str, list[int] | None]


class ChecksummedWriter:
    """Writes storages to a file with their checksums. Zeros become holes in a sparse file."""

    def __init__(self, chunk_size: int) -> None:
        self.types: dict[str, Type] = {}
        self._chunk_size = chunk_size
        self._storages: dict[str, Storage] = {}
        self._sums: dict[str, list[int] | None] = {}

    def add(self, types: Mapping[str, Type], storage: Storage) -> None:
        """Add a storage that holds these entries, back to back and in order."""
        self.types |= types
        self._storages[first := next(iter(types))] = storage
        # The header is sized before the sums are known, so these have the most digits possible.
        self._sums[first] = [2**32 - 1] * max(1, len(chunk_ranges(storage.size, self._chunk_size)))

    def add_bytes(self, name: str, storage: Storage) -> None:
        self.add({name: Type(np.dtype(np.uint8), [storage.size])}, storage)

    def write(self, path: PathLike, kind: str, manifest: Mapping[str, Any]) -> None:
        require_loadable(manifest["progress"])
        whole = {**manifest, "chunk_size": self._chunk_size, "checksums": self._sums}
        write_streamed(path, self.types, self._data(), lambda: _metadata(kind, whole))

    def _data(self) -> Iterator[np.ndarray | int]:
        for first, storage in self._storages.items():
            if type(storage) is Storage:
                self._sums[first] = None
                yield storage.size
                continue
            sums: list[int] = []
            has_values = False
            for start, piece in storage.pieces():
                sums.append(zlib.crc32(piece.data, sums.pop() if start % self._chunk_size else 0))
                has_values |= not (is_hole := is_zero(piece))
                yield piece.size if is_hole else piece
            self._sums[first] = sums if has_values else None


class ChecksummedFile(TensorFile):
    """An open brick or state file, as `kind` says, whose manifest has passed its checksum."""

    def __init__(self, path: PathLike, kind: str) -> None:
        super().__init__(path)
        if (found := self.metadata.get("firebrick.kind")) != kind:
            what = f"a {found} file" if found else "a safetensors file that Firebrick did not write"
            advice = _ADVICE.get(str(found), "Give it to Recipe(weights=...) to build with it.")
            raise BrickError(f"{self.path} is {what}; a {kind} file was expected. {advice}")
        if (version := self.metadata.get("firebrick.version")) not in _VERSIONS:
            raise BrickError(
                f"{self.path} has format version {version}; this Firebrick reads 1 to "
                f"{FORMAT_VERSION}. Upgrade Firebrick."
            )
        text = str(self.metadata.pop("firebrick.manifest", None))
        if _checksum(text) != self.metadata.get("firebrick.checksum"):
            raise self.damaged("its manifest has changed")
        with self.checking():
            self.manifest = json.loads(text)
            conform(self.manifest, _Checksums)
        if not LEAST_CHUNK <= (chunk := self.manifest["chunk_size"]) <= MOST_CHUNK or chunk % PIECE:
            raise self.damaged(f"its chunks have {chunk} bytes, not 1 to 1024 whole MiB")
        self.unclaimed: dict[str, list[int] | None] = self.manifest.pop("checksums")
        for name in self.unclaimed.keys() - self.types.keys():
            raise self.damaged(f"its entry {name} is missing")

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Report an error in checking the manifest as damage to this file."""
        try:
            yield
        except (ValueError, RecursionError) as error:
            raise self.damaged(f"in its manifest, {error}") from error

    def claim(self, first: str, size: int | None = None) -> Storage:
        """Take from `unclaimed` the storage that starts at the entry `first`.

        It is `size` bytes long, or by default as long as that entry.
        """
        if first not in self.unclaimed:
            raise self.damaged(f"{first} has no checksum")
        size = self.types[first].nbytes if size is None else size
        self.require_size(self.offsets[first] + size)
        if (sums := self.unclaimed.pop(first)) is None:
            return Storage(size)
        return Mapped(self, first, size, self.manifest["chunk_size"], sums)


def _metadata(kind: str, manifest: Mapping[str, Any]) -> dict[str, str]:
    text = json.dumps(manifest, separators=(",", ":"))
    return {
        "format": "pt",  # what transformers looks for before it loads weights
        "firebrick.kind": kind,
        "firebrick.version": str(FORMAT_VERSION),
        "firebrick.manifest": text,
        "firebrick.checksum": _checksum(text),
    }


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):010}"
