"""A GPU's module: the code of its kernels, and the launches that each of its functions makes."""

import json
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NotRequired, TypedDict

from firebrick.runtime import sizes
from firebrick.runtime.manifest import Formula

MAGIC = b"FBLAUNCH"
WORKSPACE = -1  # in place of an argument's number, the scratch that the runtime lends the module
BINDING_ALIGNMENT = 16  # kernels load vectors of this many bytes


class Kernel(TypedDict):
    """An entry of one image. Its parameters are the buffers' addresses, then 32-bit operands."""

    image: int
    name: str
    threads: int
    shared: int  # bytes of dynamic shared memory


class Launch(TypedDict):
    kernel: int
    groups: int
    buffers: list[tuple[int, int]]  # (the function's argument or WORKSPACE, byte offset)
    operands: list[int]
    # In a function over a chunk: one workgroup for each `block` elements of the call's length. That
    # length and the chunk's position then come before the other operands.
    block: NotRequired[int]


class Command(TypedDict, total=False):
    """Either `launches`, which may overlap, or a `body` that runs `count` times."""

    launches: list[Launch]
    count: Formula
    body: list["Command"]


class Table(TypedDict):
    kernels: list[Kernel]
    functions: dict[str, list[Command]]  # each command follows all of the one before


class LaunchModule(NamedTuple):
    table: Table
    images: Sequence[bytes]  # PTX, or for the emulated GPU one module of IREE's

    def encoded(self) -> bytes:
        header = json.dumps([self.table, list(map(len, self.images))]).encode()
        return MAGIC + zlib.compress(b"".join([header, b"\0", *self.images]))

    @staticmethod
    def decoded(code: bytes) -> "LaunchModule":
        header, _, rest = zlib.decompress(code.removeprefix(MAGIC)).partition(b"\0")
        (table, lengths), images, start = json.loads(header), [], 0
        for length in lengths:
            images.append(rest[start : start + length])
            start += length
        return LaunchModule(table, images)


def unrolled(
    commands: Sequence[Command], dims: Sequence[int] = (), integers: Sequence[int] = ()
) -> Iterator[list[Launch]]:
    """The groups of launches that one call makes, in order.

    `dims` is the call's table of sizes, and `integers` a chunk's length and position.
    """
    for command in commands:
        if "launches" in command:
            yield [_of_chunk(x, *integers) if "block" in x else x for x in command["launches"]]
            continue
        for _ in range(sizes.evaluate(sizes.decode(command["count"]), dims)):
            yield from unrolled(command["body"], dims, integers)


def _of_chunk(launch: Launch, length: int, position: int) -> Launch:
    # A position only seeds rounding, so it may wrap around.
    operands = [length, position % 2**31, *launch["operands"]]
    return {**launch, "groups": -(-length // launch["block"]), "operands": operands}
