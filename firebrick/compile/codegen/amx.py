"""Intel's Advanced Matrix Extensions: eight registers that each hold a small matrix."""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.memory import BYTE, MemRef
from firebrick.compile.codegen.values import Emitter, Index, Value
from firebrick.compile.ir.expressions import INT64

_WORD_BYTES, _REGISTERS = 4, 8
_PALETTE = 1  # the only layout of the registers that Intel defines
_CONFIGURATION = struct.Struct("<B15x8H16x8B8x")  # the palette, each row's bytes, and the rows


@dataclass(frozen=True)
class Tile:
    """Where a square of words lies in memory."""

    memory: MemRef
    start: Index
    row_stride: int


Tiles = Callable[[int, Index], Tile]
"""Takes a tile's place in a block, down or across it, and a step along K."""


@dataclass(frozen=True)
class TileUnit:
    """Registers of `side` by `side` words, which are float32 sums or pairs of bfloat16.

    One instruction adds left[row][k] . right[k][column] over all k, to every sum of a tile.
    """

    intrinsic: str  # LLVM's name for it
    side: int
    block: int  # tiles along each side of a block of sums, which leaves room for their operands

    @contextmanager
    def configured(self, kernel: Builder) -> Iterator[None]:
        """Other code on this thread may have shaped the registers otherwise, or not at all.

        Releasing them spares the system their 8 KiB in every switch between threads.
        """
        shapes = [self.side * _WORD_BYTES] * _REGISTERS + [self.side] * _REGISTERS
        data = list(_CONFIGURATION.pack(_PALETTE, *shapes))
        memory = kernel.stack(BYTE, len(data))
        memory.store(0, kernel.constant(data, BYTE, len(data)))
        _call(kernel, "llvm.x86.ldtilecfg", _pointer(memory, 0))
        yield
        _call(kernel, "llvm.x86.tilerelease")

    def multiply(
        self, left: Tiles, right: Tiles, steps: Index, sums: list[list[Tile]], adds: Value | bool
    ) -> None:
        """Sums the products over `steps` into a block of `sums`, on top of them if it `adds`."""
        kernel, downs, acrosses = sums[0][0].memory.kernel, range(len(sums)), range(len(sums[0]))
        cells = dict(enumerate(product(downs, acrosses)))
        first_left, first_right = self.block**2, self.block**2 + self.block
        for _ in kernel.when(adds):
            for register, (down, across) in cells.items():
                _load(register, sums[down][across])
        for _ in kernel.when(~adds if isinstance(adds, Value) else not adds):
            for register in cells:
                _call(kernel, "llvm.x86.tilezero", _register(kernel, register))
        for step in kernel.each(0, steps):
            # Each operand is loaded just before its first use, while earlier products run.
            for register, (down, across) in cells.items():
                if not across:
                    _load(first_left + down, left(down, step))
                if not down:
                    _load(first_right + across, right(across, step))
                used = register, first_left + down, first_right + across
                _call(kernel, self.intrinsic, *(_register(kernel, each) for each in used))
        for register, (down, across) in cells.items():
            _move("llvm.x86.tilestored64", register, sums[down][across])


_Argument = tuple[str, str]  # a name and its type


def _load(register: int, tile: Tile) -> None:
    _move("llvm.x86.tileloadd64", register, tile)


def _move(intrinsic: str, register: int, tile: Tile) -> None:
    kernel = tile.memory.kernel
    stride = kernel.constant(tile.row_stride * _WORD_BYTES, INT64)
    place = _pointer(tile.memory, tile.start), (stride.name, stride.type)
    _call(kernel, intrinsic, _register(kernel, register), *place)


def _register(kernel: Emitter, number: int) -> _Argument:
    return kernel.constant(number, BYTE).name, kernel.type_of(BYTE)


def _pointer(memory: MemRef, at: Index) -> _Argument:
    kernel = memory.kernel
    text = f"memref.extract_aligned_pointer_as_index {memory.name} : {memory.type} -> index"
    base = kernel.pure(f"arith.index_cast {kernel.pure(text, INT64).name} : index to i64", INT64)
    address = base + (memory.start + at) * memory.dtype.itemsize
    return kernel.pure(f"llvm.inttoptr {address.name} : i64 to !llvm.ptr", INT64).name, "!llvm.ptr"


def _call(kernel: Emitter, intrinsic: str, *arguments: _Argument) -> None:
    names, types = (", ".join(each[part] for each in arguments) for part in (0, 1))
    kernel.write(f'llvm.call_intrinsic "{intrinsic}"({names}) : ({types}) -> ()')
