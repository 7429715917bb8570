"""Reads and writes safetensors files. Their library cannot align, stream or locate entries."""

import json
import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import ml_dtypes
import numpy as np

from firebrick.runtime.errors import BrickError, StateError, naming_file
from firebrick.runtime.manifest import aligned, chunk_ranges
from firebrick.runtime.system.files import PathLike, read_into, replacing
from firebrick.runtime.system.platform import OS

MAX_HEADER_SIZE = 100_000_000  # the safetensors library's own limit
MAX_AXES = 64  # numpy's

_DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
DTYPE_NAMES = {dtype.name for dtype in _DTYPES.values()}
# Checkpoints may hold these, which a brick never does.
_DTYPES |= {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
}
_PACKED = ("F4", "F6_E2M3", "F6_E3M2")  # several elements share a byte
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Type(NamedTuple):
    dtype: np.dtype
    shape: Sequence[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def widened(array: np.ndarray) -> np.ndarray:
    """bfloat16 and float8 as float32, which holds them exactly. Others stay as they are."""
    is_low_precision = array.dtype.name.startswith(("bfloat16", "float8"))
    return array.astype(np.float32) if is_low_precision else array


def write_tensors(
    path: PathLike, tensors: Mapping[str, np.ndarray], metadata: Mapping[str, str] | None = None
) -> None:
    types = {name: Type(array.dtype, array.shape) for name, array in tensors.items()}
    data = (np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in tensors.values())
    write_streamed(path, types, data, lambda: metadata or {})


def write_streamed(
    path: PathLike,
    types: Mapping[str, Type],
    data: Iterable[np.ndarray | int],
    metadata: Callable[[], Mapping[str, str]],
) -> None:
    """Write the tensors back to back, from an aligned start.

    `data` yields their bytes in pieces, where an integer stands for that many zeros. `metadata` is
    called before the data is written and again after it, and its text may not grow in between.
    """
    entries, offset = {}, 0
    for name, kind in types.items():
        extent = [offset, offset + kind.nbytes]
        offset += kind.nbytes
        entries[name] = {"dtype": _CODES[kind.dtype], "shape": kind.shape, "data_offsets": extent}

    def header() -> bytes:
        whole = {"__metadata__": dict(metadata()), **entries}
        return json.dumps(whole, separators=(",", ":")).encode()

    if (size := aligned(8 + len(header())) - 8) > MAX_HEADER_SIZE:
        raise StateError(f"{path} would have a header of {size} bytes, and the limit is 100 MB.")
    with replacing(path) as temporary, temporary.open("wb") as file:
        file.seek(8 + size)
        for piece in data:
            if isinstance(piece, int):
                file.seek(piece, os.SEEK_CUR)
            else:
                file.write(piece.data)
        file.truncate()
        file.seek(0)
        text = header().ljust(size)
        assert len(text) == size
        file.write(size.to_bytes(8, "little") + text)


class TensorFile:
    """A safetensors file, open for reading. It is mapped once `map` or `tensors` is asked for."""

    def __init__(self, path: PathLike) -> None:
        self.path = os.fspath(path)
        self.types: dict[str, Type] = {}
        self.offsets: dict[str, int] = {}
        with naming_file(path):
            self._file = file = OS.open_to_read(self.path)
        weakref.finalize(self, file.close)
        self.descriptor = file.fileno()
        self._size = os.fstat(file.fileno()).st_size
        header_size = int.from_bytes(file.read(8), "little")
        if file.peek(1)[:1] != b"{":
            found = "empty" if not self._size else "not a brick or any other safetensors file"
            raise BrickError(f"{self.path} is {found}. Check the path, or copy the file again.")
        if header_size > MAX_HEADER_SIZE:
            raise self.damaged(f"its header claims {header_size} bytes, and the limit is 100 MB")
        start = 8 + header_size
        self.require_size(start)
        try:
            header = json.loads(file.read(header_size))
            self.metadata: dict[str, str] = dict(header.pop("__metadata__", None) or {})
            for name, entry in header.items():
                self._add(name, entry, start)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise self.damaged(f"its header cannot be read ({error!r})") from error

    @cached_property
    def map(self) -> mmap.mmap:
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    @cached_property
    def tensors(self) -> dict[str, np.ndarray]:
        data = np.frombuffer(self.map, np.uint8)
        return {
            name: data[self.offsets[name] :][: kind.nbytes].view(kind.dtype).reshape(kind.shape)
            for name, kind in self.types.items()
        }

    def read(self, offset: int, out: np.ndarray) -> None:
        try:
            read_into(self._file.fileno(), offset, out)
        except EOFError as error:
            raise self.damaged("it has become shorter since it was opened") from error

    def pieces(self, offset: int, size: int, step: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (start, bytes) for every `step` bytes. Each piece overwrites the one before."""
        buffer = np.empty(min(step, size), np.uint8)
        for start, stop in chunk_ranges(size, step):
            piece = buffer[: stop - start]
            self.read(offset + start, piece)
            yield start, piece

    def damaged(self, cause: str) -> BrickError:
        return BrickError(f"{self.path} is damaged: {cause}. Copy it again, or rebuild it.")

    def _add(self, name: str, entry: dict, start: int) -> None:
        if entry["dtype"] in _PACKED:
            raise BrickError(
                f"{self.path} holds {name} as {entry['dtype']}, which Firebrick cannot read. "
                "Save it in 8 bits or more."
            )
        kind = Type(_DTYPES[entry["dtype"]], tuple(entry["shape"]))
        first, last = entry["data_offsets"]
        sizes = first, last, *kind.shape
        if len(kind.shape) > MAX_AXES or not all(type(n) is int and 0 <= n < 2**63 for n in sizes):
            raise ValueError(f"{name} needs at most {MAX_AXES} axes, and sizes from 0 to 2**63 - 1")
        if last - first != kind.nbytes:
            raise ValueError(f"{name} has shape {entry['shape']} but bytes {first} to {last}")
        self.require_size(start + last)
        self.offsets[name], self.types[name] = start + first, kind

    def require_size(self, size: int) -> None:
        if size > self._size:
            raise self.damaged(f"it is truncated to {self._size} bytes, of at least {size}")
