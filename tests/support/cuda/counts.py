"""Counts driver calls, and what each kernel's launch does."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.support.cuda.library import install


@dataclass(frozen=True)
class Launch:
    """A kernel that ran, alone or in a graph. Instructions and requests are those of warps."""

    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    blocks: int  # that were run, which is what all the rest count
    instructions: int  # of PTX
    mma: int
    shfl: int
    barriers: int  # of blocks
    # Global memory, in sectors of 32 bytes. The least is what a request would need if the
    # distinct bytes that it names were contiguous and aligned.
    load_requests: int
    load_sectors: int
    least_load_sectors: int
    load_bytes: int
    store_requests: int
    store_sectors: int
    least_store_sectors: int
    store_bytes: int
    shared_requests: int
    shared_wavefronts: int
    bank_conflicts: int  # the wavefronts beyond those that the requests' widths need
    local_requests: int
    local_bytes: int


@dataclass
class Counts:
    """What the driver did. Copies, fills and allocations are listed by their sizes in bytes."""

    calls: Counter[str] = field(default_factory=Counter)  # by name, without `_v2`
    launches: list[Launch] = field(default_factory=list)
    uploads: list[int] = field(default_factory=list)
    downloads: list[int] = field(default_factory=list)
    device_copies: list[int] = field(default_factory=list)
    host_copies: list[int] = field(default_factory=list)
    fills: list[int] = field(default_factory=list)
    allocations: list[int] = field(default_factory=list)
    waits: int = 0  # including those of copies that block

    @property
    def kernel_launches(self) -> int:
        """The kernels that were launched outside graphs."""
        return self.calls["cuLaunchKernel"]

    @property
    def graph_launches(self) -> int:
        return self.calls["cuGraphLaunch"]

    def add(self, event: dict) -> None:
        match event:
            case {"call": name}:
                self.calls[name] += 1
            case {"wait": _}:
                self.waits += 1
            case {"list": name, "bytes": size}:
                getattr(self, name).append(size)
            case {"grid": grid, "block": block}:
                self.launches.append(Launch(**event | {"grid": tuple(grid), "block": tuple(block)}))


@contextmanager
def counted() -> Iterator[Counts]:
    """Count what the block has the driver do. The counts are filled in when it ends."""
    library, counts = install(), Counts()
    library.standin_finish()
    assert not library.standin_set(b"counting", 1), "counted() does not nest"
    try:
        yield counts
    finally:
        library.standin_finish()
        library.standin_set(b"counting", 0)
        for line in library.standin_take_log().splitlines():
            counts.add(json.loads(line))
