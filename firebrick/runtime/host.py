"""Where a model runs. This is the CPU's side of it; `gpu.card` is a GPU's."""

import numpy as np

from firebrick.runtime import machine
from firebrick.runtime.device import Executor
from firebrick.runtime.files import PathLike
from firebrick.runtime.manifest import Module
from firebrick.runtime.routes import Route, StreamingRoute
from firebrick.runtime.spill import Spill
from firebrick.runtime.stores import Memory, Resident, Store


class Host:
    name = "cpu"
    survives_fork = True
    route: type[Route] = Route
    streaming_route: type[StreamingRoute] = StreamingRoute

    def __init__(self, module: Module, code: np.ndarray) -> None:
        self._module, self._code = module, code

    def executor(self, threads: int) -> Executor:
        return Executor(self._code, threads, frozenset(self._module["threaded"]))

    def zeros(self, size: int) -> Resident:
        return Memory.zeros(size)

    def visible(self, size: int) -> Memory:
        """Zeros that both Python and kernels can use in place."""
        return Memory.zeros(size)

    def spill(self, folder: PathLike | None) -> Spill:
        return Spill(folder)

    def adopted(self, store: Store) -> Store:
        """One of a brick's stores, as part of a model's state."""
        return store

    def available(self) -> int:
        return machine.available_memory()

    def allocatable(self, most: int) -> int:
        return machine.allocatable(most)

    def attach_thread(self) -> None:
        """Before a thread makes calls that were prepared on another."""
