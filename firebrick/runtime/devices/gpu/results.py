"""The memory of results that stay on the GPU. It is reused, since allocating takes long."""

import operator
import weakref
from collections import deque
from functools import partial
from typing import Any

from firebrick.runtime.devices.gpu.driver import Allocation, CudaDriver
from firebrick.runtime.system.cuda import when_gone
from firebrick.runtime.system.iree import DeferredCall

KEPT_BLOCKS, KEPT_BYTES = 16, 32 << 20
_LEAST_BYTES = 64 << 10  # so that small results of any size can take each other's blocks
_size = operator.attrgetter("size")


class Block:
    """Holds one call's results. Its memory returns to the pool once nothing refers to it."""

    def __init__(self, memory: Allocation) -> None:
        self.memory = memory


class ResultPool:
    """A library lets go of a result while its own streams may still have work that reads it.

    So its memory is used again only after a wait for the whole GPU. Once enough of it has come
    back, a call makes that wait in place of its usual one.
    """

    def __init__(self, driver: CudaDriver) -> None:
        self.driver = driver
        self._returned: deque[Allocation] = deque()  # any thread may add to it
        self._idle: deque[Allocation] = deque(maxlen=KEPT_BLOCKS)
        self._in_doubt: list[Allocation] = []

    def take(self, size: int) -> Block:
        while self._returned:
            self._in_doubt.append(self._returned.popleft())
        size = max(size, _LEAST_BYTES)
        fitting = [each for each in self._idle if size <= each.size <= 2 * size]
        if fitting:
            self._idle.remove(memory := fitting[-1])
        else:
            while self._idle and sum(map(_size, self._idle)) > KEPT_BYTES:
                self._idle.popleft()
            memory = self.driver.allocate(size)
        # A pool that is gone takes nothing back, so the memory is then freed.
        pools: Any = filter(
            partial(operator.is_not, None), map(weakref.ref.__call__, [weakref.ref(self._returned)])
        )
        when_gone(
            block := Block(memory), [(partial(deque, maxlen=0), map(deque.append, pools, [memory]))]
        )
        return block

    def waiting(self) -> list[DeferredCall]:
        """The calls that wait for the queue, and perhaps make returned memory fit for reuse."""
        doubted = self._in_doubt
        if len(doubted) < KEPT_BLOCKS and sum(map(_size, doubted)) < KEPT_BYTES:
            return list(self.driver.waiting)
        return [
            (self.driver.context.cuCtxSynchronize,),
            (self._idle.extend, doubted),
            (doubted.clear,),
        ]
