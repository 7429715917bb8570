"""Compiled modules and passed checks on disk, each under the digest of all that decided it."""

import contextlib
import hashlib
import logging
import os
from pathlib import Path

from platformdirs import user_cache_path

from firebrick.runtime.system.files import replacing

LIMIT = 1 << 30
MODULE, CHECK = ".module", ".check"
_SEAL_SIZE = hashlib.sha256().digest_size

log = logging.getLogger(__name__)


def read(key: str, kind: str = MODULE) -> bytes | None:
    """None unless the entry is whole, and was written under this very key."""
    entry = _path(key, kind)
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    seal, code = stored[:_SEAL_SIZE], stored[_SEAL_SIZE:]
    if seal != _seal(key, code):
        return None
    with contextlib.suppress(OSError):  # a read-only cache still serves
        os.utime(entry)
    return code


def write(key: str, code: bytes, kind: str = MODULE) -> None:
    """Also drops the entries that were used longest ago, to stay within the limit."""
    entry = _path(key, kind)
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with replacing(entry) as temporary:
            temporary.write_bytes(_seal(key, code) + code)
        stats = {
            path: path.stat() for path in entry.parent.iterdir() if path.suffix in (MODULE, CHECK)
        }
        total = 0
        for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
            total += stats[path].st_size
            if total > LIMIT:
                path.unlink()
    except OSError as error:
        log.warning("The compile cache cannot be written: %s", error)


def _path(key: str, kind: str) -> Path:
    return user_cache_path("firebrick") / f"{key}{kind}"


def _seal(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
