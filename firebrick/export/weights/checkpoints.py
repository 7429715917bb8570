"""Finds the tensors of a safetensors checkpoint: one file, an index of shards, or a folder."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from firebrick.export.tensors.deferred import DeferredTensor, StoredTensor, ranges
from firebrick.export.tensors.quantized import fit_together
from firebrick.runtime.errors import BrickError, BuildError, InputError
from firebrick.runtime.format.arrays import cast
from firebrick.runtime.format.container import TensorFile, widened
from firebrick.runtime.manifest import RESERVED_PREFIX, describe
from firebrick.runtime.system.files import PathLike


class Checkpoint:
    """A checkpoint's tensors by key. Opening it reads only the headers."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.is_brick = False
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._stored: dict[str, tuple[DeferredTensor, str]] = {}  # each with the path of its file
        try:
            for shard in _shards(self.path):
                self._add(shard)
        except OSError as error:
            problem = f"The weights cannot be read from {error.filename}: {error.strerror}."
            raise BuildError(problem) from error
        except BrickError as error:
            raise BuildError(f"weights takes safetensors files, and {error}") from error

    def tensor(self, key: str, dtype: np.dtype, *, is_weight: bool = False) -> DeferredTensor:
        """The tensor under `key`, cast to `dtype` as it is read.

        With `is_weight`, 8-bit integers are rejected, since they mean nothing without their scales.
        """
        stored, path = self._stored[key]
        if stored.dtype.kind in "iu" and stored.dtype.itemsize == 1 and is_weight:
            raise BuildError(
                f"In {path}, {key} is {stored.dtype}, and the model has it as {dtype}. It "
                "is quantized in a way that Firebrick cannot read, or its scales are missing."
            )
        return stored if stored.dtype == dtype else _Cast(stored, dtype, key, path)

    def parts(self, keys: Sequence[str]) -> list[DeferredTensor]:
        """The parts of a quantized weight. Raises unless they fit together."""
        integers = [self._stored[key][0] for key in keys[:-2]]
        parts = integers + [self.tensor(key, np.dtype("float32")) for key in keys[-2:]]
        if not fit_together(parts):
            found = ", ".join(describe(each.dtype, each.shape) for each in parts)
            raise BuildError(
                f"In {self._stored[keys[0]][1]}, {keys[0]} and its scales are {found}. It is "
                "quantized in a way that Firebrick cannot read."
            )
        return parts

    def rearrange(self, renamed: Mapping[str, str], made: Mapping[str, DeferredTensor]) -> None:
        """Keep only the `renamed` tensors, under their new keys, and add those `made`."""
        former, self._stored, self.shapes = self._stored, {}, {}
        for old, new in renamed.items():
            self._put(new, *former[old])
        for key, tensor in made.items():
            self._put(key, tensor, str(self.path))

    def _add(self, shard: Path) -> None:
        file = TensorFile(shard)
        self.is_brick |= "firebrick.kind" in file.metadata
        for key, (dtype, shape) in file.types.items():
            if not key.startswith(RESERVED_PREFIX):
                self._put(key, StoredTensor(shape, dtype, file, file.offsets[key]), file.path)

    def _put(self, key: str, tensor: DeferredTensor, path: str) -> None:
        if key in self._stored:
            raise BuildError(
                f"Both {self._stored[key][1]} and {path} hold {key}. "
                "Give weights one file, or the index of one checkpoint."
            )
        self.shapes[key], self._stored[key] = tensor.shape, (tensor, path)


class _Cast(DeferredTensor):
    def __init__(self, stored: DeferredTensor, dtype: np.dtype, key: str, path: str) -> None:
        super().__init__(stored.shape, dtype)
        self._stored, self._key, self._path = stored, key, path

    def read(self, start: int, stop: int) -> np.ndarray:
        result = np.empty(stop - start, self.dtype)
        for first, last in ranges(start, stop):
            piece = widened(self._stored.read(first, last))
            try:
                result[first - start : last - start] = cast(piece, self.dtype, self._key)
            except InputError as error:
                raise BuildError(f"In {self._path}, {error}") from error
        return result


def _shards(path: Path) -> list[Path]:
    if path.is_dir():
        if len(indexes := list(path.glob("*.safetensors.index.json"))) == 1:
            return _shards(indexes[0])
        if not (files := sorted(path.glob("*.safetensors"))):
            raise BuildError(f"The folder {path} holds no .safetensors file.")
        return files
    if path.suffix != ".json":
        return [path]
    try:
        names = json.loads(path.read_text())["weight_map"].values()
        return sorted({path.parent / name for name in names})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BuildError(f"{path} is no index of shards: it has no weight_map.") from error
