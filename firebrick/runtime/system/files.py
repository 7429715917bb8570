"""Files are written beside their target, synced and renamed, never changed in place."""

import contextlib
import errno
import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from firebrick.runtime.errors import file_error, naming_file

PathLike = str | os.PathLike[str]


def check_target(path: PathLike) -> Path:
    """Call this before long work, to fail early."""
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
    for other in target.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.partial"):
        _remove_if_abandoned(other)
    try:
        with naming_file(path, instead_of=temporary), temporary.open("xb") as held:
            # The lock tells it from the leftover of a killed process. Some file systems have none.
            with contextlib.suppress(OSError):
                fcntl.flock(held, fcntl.LOCK_SH)
            if target.exists():
                os.chmod(temporary, target.stat().st_mode & 0o777 | 0o600)
            yield temporary
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, temporary)
            _sync(temporary)
            temporary.replace(target)
            _sync(target.parent)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def read_into(descriptor: int, offset: int, out: np.ndarray) -> None:
    """Fill an array of bytes. Unlike a map, this leaves none of the file resident."""
    while out.size:
        if not (count := os.preadv(descriptor, [out.data], offset)):
            raise EOFError
        offset, out = offset + count, out[count:]


def _remove_if_abandoned(partial: Path) -> None:
    """An empty one may have been made a moment ago, and not be locked yet."""
    with contextlib.suppress(OSError), partial.open("r+b") as file:
        if os.fstat(file.fileno()).st_size:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            partial.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
