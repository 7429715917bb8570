"""An arena that is laid out for the largest call, and takes memory only where calls touch it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.execution.layout import Footprints, total, union
from firebrick.runtime.execution.pieces import arguments_of, pieces_of
from firebrick.runtime.execution.shapes import InputShapes
from firebrick.runtime.execution.signatures import CallSizes
from firebrick.runtime.format.storage import Memory
from firebrick.runtime.system.platform import OS

NO_PAGES = np.zeros((0, 2), np.int64)
# While memory is ample, a huge page is taken once calls have touched this much of it.
_HUGE_FROM = 0.25


class Demand(NamedTuple):
    """The working memory of one call."""

    pages: np.ndarray  # of the arena, as `Footprints` gives them
    outputs: int  # the bytes of the arrays that it returns


class Demands:
    """Works out calls' demands. It keeps what it has decoded of each program."""

    def __init__(self) -> None:
        self._parts: dict[int, tuple[InputShapes, Footprints]] = {}

    def of(
        self,
        sizes: CallSizes,
        split: manifest.Split | None,
        schedule_of: Callable[[manifest.Program], manifest.Schedule],
    ) -> Demand:
        whole, shapes = sizes.program, sizes.shapes
        runs = [(whole["weight"], shapes)] if "weight" in whole else []
        if split:
            arrays = [np.broadcast_to(False, shape) for shape in shapes]
            by_rows = {each.row_count: each for each in pieces_of(whole, split, shapes)}
            for piece in by_rows.values():
                own = tuple(x.shape for x in arguments_of(whole, split["axis"], piece, arrays))
                runs += [(split["weight"], own), (split["gradient"], own)]
        else:
            runs.append((whole, shapes))
        pages = union(*(self._pages(each, own, schedule_of(each)) for each, own in runs))
        return Demand(pages, sum(manifest.byte_size(x, sizes.table) for x in whole["outputs"]))

    def _pages(
        self,
        program: manifest.Program,
        shapes: Sequence[Sequence[int]],
        schedule: manifest.Schedule,
    ) -> np.ndarray:
        if id(schedule) not in self._parts:
            self._parts[id(schedule)] = InputShapes(program), Footprints(schedule)
        inputs, footprints = self._parts[id(schedule)]
        return footprints.at(inputs.table(shapes))


class SparseArena:
    """Keeps count of the pages that calls have touched, which stay until they are released."""

    def __init__(self, size: int) -> None:
        self._map, self._start = OS.reserve_addresses(size)
        self.memory = Memory(self._map, self._start, size)
        self._touched = self._huge = NO_PAGES

    @property
    def held(self) -> int:
        return total(self._touched)

    def admit(self, pages: np.ndarray, room: int) -> bool:
        """Count these pages as touched, unless it would then hold more than `room` bytes."""
        touched = union(self._touched, pages)
        if (size := total(touched)) > room:
            return False
        if size > self.held:
            self._touched = touched
            self._take_huge_pages(size + (room - size) // 2)
        return True

    def release(self) -> None:
        for start, stop in self._huge.tolist():
            OS.use_huge_pages(self._map, self._start + start, stop - start, wanted=False)
        if self.held:
            self.memory.release()
        self._touched = self._huge = NO_PAGES

    def _take_huge_pages(self, room: int) -> None:
        if not (step := OS.huge_page):
            return
        edges = np.arange(0, self.memory.size + 1, step)
        ends = np.diff(self._touched).cumsum()
        before = np.stack([np.append(0, ends[:-1]), ends], 1)  # the bytes touched up to each edge
        shares = np.diff(np.interp(edges, self._touched.ravel(), before.ravel())) / step
        for least in (_HUGE_FROM, 1):
            starts = edges[:-1][shares >= least]
            huge = union(np.stack([starts, starts + step], 1))
            if total(touched := union(self._touched, huge)) <= room:
                known = set(map(tuple, self._huge.tolist()))
                self._touched, self._huge = touched, huge
                for start, stop in set(map(tuple, huge.tolist())) - known:
                    OS.use_huge_pages(self._map, self._start + start, stop - start, wanted=True)
                return
