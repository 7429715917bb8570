"""Files are written beside their target, synced and renamed, never changed in place."""

import contextlib
import errno
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

import numpy as np

from firebrick.runtime.errors import file_error, naming_file
from firebrick.runtime.system.platform import OS

PathLike = str | os.PathLike[str]


def check_target(path: PathLike) -> Path:
    """Return the resolved path, or raise if it cannot be a file. Call it before long work."""
    target = Path(path).resolve()
    if target.is_dir():
        raise file_error(errno.EISDIR, "it is a folder, so it cannot be written", path)
    if not target.parent.is_dir():
        raise file_error(errno.ENOENT, f"the folder {target.parent} does not exist", path)
    if target.exists() and not target.is_file():
        raise file_error(errno.EINVAL, "it is not a regular file, so it cannot be replaced", path)
    return target


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces `path` if the block succeeds."""
    target = check_target(path)
    prefix = f".{target.name[:50]}."
    temporary = target.with_name(f"{prefix}{secrets.token_hex(4)}.partial")
    leftovers = f"{glob.escape(prefix)}{'[0-9a-f]' * 8}"
    for other in target.parent.glob(f"{leftovers}.partial"):
        _remove_if_abandoned(other)
    try:
        with naming_file(path, instead_of=temporary), _create_locked(temporary):
            if target.exists():
                os.chmod(temporary, target.stat().st_mode & 0o777 | 0o600)
            yield temporary
            OS.sync(temporary)
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, temporary)
            OS.replace(temporary, target, temporary.with_suffix(".old"))
        # A kill on Windows can leave the only good copy under this name, so it goes only now.
        for other in target.parent.glob(f"{leftovers}.old"):
            _remove_if_abandoned(other)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def read_into(descriptor: int, offset: int, out: np.ndarray) -> None:
    """Fill an array of bytes from a file, or raise EOFError. Unlike a map, it keeps no pages."""
    while out.size:
        if not (count := OS.read_at(descriptor, offset, out)):
            raise EOFError
        offset, out = offset + count, out[count:]


def _create_locked(path: Path) -> BufferedReader:
    """The lock tells a file that is being written from the leftover of a killed process."""
    path.touch(exist_ok=False)
    return OS.lock(path)


def _remove_if_abandoned(partial: Path) -> None:
    with contextlib.suppress(OSError):
        # An empty one may have been made a moment ago, and not be locked yet.
        if partial.stat().st_size:
            OS.remove_unless_locked(partial)
