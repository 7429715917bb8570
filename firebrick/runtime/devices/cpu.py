"""Where a model runs. This is the CPU's side of it; `gpu.card` is a GPU's."""

import numpy as np

from firebrick.runtime.execution.bound_program import Route, StreamingRoute
from firebrick.runtime.format.storage import Memory, Resident, Store
from firebrick.runtime.manifest import Module
from firebrick.runtime.state.spill import Spill
from firebrick.runtime.system import detect
from firebrick.runtime.system.files import PathLike
from firebrick.runtime.system.iree import Executor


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
        return detect.available_memory()

    def allocatable(self, most: int) -> int:
        return detect.allocatable(most)

    def attach_thread(self) -> None:
        """Before a thread makes calls that were prepared on another."""
