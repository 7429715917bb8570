"""Makes Linux's loader find a library under a second name.

The loader answers `dlopen(name)` with any loaded library whose DT_SONAME is that name, and `dlsym`
also searches what that library needs. So an alias is an empty library that needs the real one.
"""

import ctypes
import mmap
import os
import struct
import sys
from functools import cache

_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SHARED_OBJECT, _READ_WRITE = 3, 6
_LOAD, _DYNAMIC, _STACK = 1, 2, 0x6474E551
_NEEDED, _HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE, _SONAME = 1, 4, 5, 6, 10, 11, 14
_SYMBOL_BYTES = 24


@cache
def load_alias(library: str, alias: str) -> None:
    # The descriptor stays open, since the loader takes a second file of this path for the first.
    descriptor = os.memfd_create(alias)
    os.write(descriptor, _empty_library(library, alias))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _empty_library(needed: str, name: str) -> bytes:
    with open(sys.executable, "rb") as python:
        identity, _, machine, *_ = _HEADER.unpack(python.read(_HEADER.size))
    symbols = _HEADER.size + 3 * _SEGMENT.size  # only the null symbol, in a table with one bucket
    tables = bytes(_SYMBOL_BYTES) + struct.pack("<4I", 1, 1, 0, 0)
    strings, dynamic = f"\0{needed}\0{name}\0".encode(), symbols + len(tables)
    entries = {
        _NEEDED: 1,
        _SONAME: len(needed) + 2,
        _SYMBOLS: symbols,
        _SYMBOL_SIZE: _SYMBOL_BYTES,
        _HASH: symbols + _SYMBOL_BYTES,
        _STRINGS_SIZE: len(strings),
        _STRINGS: 0,
        0: 0,
    }
    entries[_STRINGS] = dynamic + (length := 16 * len(entries))
    size = entries[_STRINGS] + len(strings)
    sizes = _HEADER.size, _SEGMENT.size, 3
    return b"".join(
        [
            _HEADER.pack(
                identity, _SHARED_OBJECT, machine, 1, 0, _HEADER.size, 0, 0, *sizes, 0, 0, 0
            ),
            _SEGMENT.pack(_LOAD, _READ_WRITE, 0, 0, 0, size, size, mmap.PAGESIZE),
            _SEGMENT.pack(_DYNAMIC, _READ_WRITE, dynamic, dynamic, dynamic, length, length, 8),
            _SEGMENT.pack(_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),  # or it would be made executable
            tables,
            *(struct.pack("<QQ", *entry) for entry in entries.items()),
            strings,
        ]
    )
