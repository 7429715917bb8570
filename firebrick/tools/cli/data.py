"""Arrays by name, from and to the files on a command line. Nothing is ever unpickled."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from firebrick.runtime.errors import InputError
from firebrick.runtime.format.container import TensorFile, write_tensors
from firebrick.runtime.system.files import replacing

SUFFIXES = (".npz", ".npy", ".safetensors")
_FILE_AND_KEY = re.compile(r"(.+?\.(?:npz|npy|safetensors))(?::(.+))?", re.IGNORECASE | re.DOTALL)


class Data:
    """The arrays and values that a command's DATA arguments name, each read on first use.

    An argument is FILE, NAME=FILE, NAME=FILE:KEY or NAME=VALUE.
    """

    def __init__(self, words: Sequence[str]) -> None:
        self.files: list[str] = []
        self.named: dict[str, Any] = {}
        self._keyed: dict[str, Mapping[str, Any]] = {}
        self._read: dict[str, Any] = {}
        for word in words:
            name, equals, value = word.partition("=")
            # A path may hold an equals sign too, as in lr=0.1/train.npz.
            if not equals or "/" in name or Path(word).exists():
                self._keyed[word] = self._open(word)
            elif name in self.named:
                raise InputError(f"{name} is given twice; give it once.")
            else:
                self.named[name] = self._value(name, value)

    def keys(self) -> list[str]:
        return list(dict.fromkeys(k for keys in (self.named, *self._keyed.values()) for k in keys))

    def __contains__(self, key: str) -> bool:
        return key in self.keys()

    def __getitem__(self, key: str) -> Any:
        if key in self.named:
            return self.named[key]
        if key not in self._read:
            path, *others = [path for path, arrays in self._keyed.items() if key in arrays]
            if others:
                raise InputError(
                    f"Both {path} and {others[0]} have {key}. Choose one with {key}=FILE, "
                    "or join them into one file."
                )
            self._read[key] = _member(path, self._keyed[path], key)
        return self._read[key]

    def numbers(self) -> dict[str, Any]:
        """The values that were written on the command line itself."""
        return {k: value for k, value in self.named.items() if not isinstance(value, np.ndarray)}

    def keys_for(self, names: Sequence[str]) -> list[str]:
        """The key of each input. Arrays that were saved without a name go by position."""
        keys, wanted = self.keys(), [name for name in names if name not in self.named]
        unnamed = [key for key in keys if key not in self.named]
        lone_npy = len(wanted) == 1 and [suffix_of(path) for path in self._keyed] == [".npy"]
        if lone_npy or unnamed == [f"arr_{number}" for number in range(len(wanted))]:
            by_position = dict(zip(wanted, unnamed, strict=True))
            return [by_position.get(name, name) for name in names]
        if missing := [name for name in names if name not in keys]:
            raise InputError(
                f"The data has no {', '.join(missing)}; it has {', '.join(keys) or 'nothing'}, and "
                f"this brick takes {', '.join(names)}. Name an array with {missing[0]}=FILE.npy or "
                f"{missing[0]}=FILE.npz:KEY, or give a number with {missing[0]}=NUMBER."
            )
        return list(names)

    def _value(self, name: str, text: str) -> Any:
        if not (match := _FILE_AND_KEY.fullmatch(text)):
            with suppress(ValueError, RecursionError):
                return json.loads({"True": "true", "False": "false"}.get(text, text))
            with suppress(ValueError):
                return float(text)
            return text
        path, arrays = match[1], self._open(match[1])
        key = match[2] or (next(iter(arrays)) if len(arrays) == 1 else name)
        if key not in arrays:
            raise InputError(
                f"{path} has no {key}; it has {', '.join(arrays) or 'nothing'}. "
                f"Choose one with {name}={path}:KEY."
            )
        return _member(path, arrays, key)

    def _open(self, path: str) -> Mapping[str, Any]:
        self.files.append(path)
        if suffix_of(path) == ".safetensors":
            return TensorFile(path).tensors
        with _reading(path):
            opened = np.load(path, mmap_mode="r", allow_pickle=False)
        return {Path(path).stem: opened} if isinstance(opened, np.ndarray) else opened


def suffix_of(path: str) -> str:
    if (suffix := Path(path).suffix.lower()) not in SUFFIXES:
        raise InputError(f"{path} is not a data file; its name must end in {', '.join(SUFFIXES)}.")
    return suffix


def write_arrays(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    suffix = suffix_of(path)
    if suffix == ".safetensors":
        return write_tensors(path, arrays)
    with replacing(path) as temporary, temporary.open("wb") as file:
        if suffix == ".npy":
            (array,) = arrays.values()
            np.save(file, array)
        else:
            np.savez(file, **arrays)  # type: ignore[arg-type]


def _member(path: str, arrays: Mapping[str, Any], key: str) -> np.ndarray:
    with _reading(f"{key} in {path}"):
        if isinstance(member := arrays[key], bytes):
            raise ValueError("it is not an array")
        return np.asarray(member)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise InputError(f"{what} is damaged, or too large for this machine: {error}") from error
    except Exception as error:  # each decompressor and header parser has errors of its own
        if isinstance(error, OSError) and error.filename:
            raise
        # numpy's own advice would be to allow pickles.
        is_pickle = re.search("pickle|object", str(error), re.IGNORECASE)
        cause = "it holds Python objects, or is not a numpy file" if is_pickle else error
        raise InputError(
            f"Cannot read {what}: {cause}. Save arrays of numbers with numpy.save or numpy.savez."
        ) from error
