"""Runs an optimizer that is not elementwise, a tensor at a time."""

from collections import defaultdict
from collections.abc import Sequence

from firebrick.runtime.execution.bound_program import Bindings
from firebrick.runtime.format.storage import Resident, Storage
from firebrick.runtime.manifest import (
    ARENA,
    WEIGHT_OPERAND,
    Bucket,
    TensorUpdate,
    aligned,
    byte_size,
)
from firebrick.runtime.system.iree import DeferredCall, Executor


class TensorUpdates:
    """Paged operands pass through `scratch`, after the part of it that the program uses."""

    def __init__(self, scratch: Resident, executor: Executor) -> None:
        self.scratch, self._executor = scratch, executor
        self._bound: dict[int, Bindings] = defaultdict(Bindings)  # by the coefficients' serial

    def calls(
        self,
        program: TensorUpdate,
        coefficients: Resident,
        storages: Sequence[Storage],
        layouts: Sequence[Bucket],
    ) -> list[DeferredCall]:
        """The calls that update a bucket. `storages` are its gradient, weights and moments."""
        kept, key = self._bound[coefficients.serial], (id(program), *(x.serial for x in storages))
        if (calls := kept.get(key)) is not None:
            return calls
        calls, is_resident = [], all(isinstance(each, Resident) for each in storages)
        for slots in zip(*(layout["tensors"] for layout in layouts), strict=True):
            places, reads, writes = [(coefficients, 0)], [], []
            free = aligned(program["scratch_size"])
            for storage, slot in zip(storages, slots, strict=True):
                if isinstance(storage, Resident):
                    places.append((storage, slot["offset"]))
                    continue
                transfer = free, storage, slot["offset"], byte_size(slot)
                reads.append((self.scratch.fetch, *transfer))
                writes += [(self.scratch.send, *transfer)] * (len(places) >= WEIGHT_OPERAND)
                places.append((self.scratch, free))
                free += aligned(byte_size(slot))
            calls += [*reads, *self._segments(program, places), *writes]
        # Kept calls would keep paged storages alive.
        return kept.keep(key, calls) if is_resident else calls

    def _segments(
        self, program: TensorUpdate, places: Sequence[tuple[Resident, int]]
    ) -> list[DeferredCall]:
        calls = []
        for segment in program["segments"]:
            buffers, function = [], segment["function"]
            for kind, operand, start, size in segment["arguments"]:
                memory, offset = (self.scratch, 0) if kind == ARENA else places[operand]
                buffers.append(memory.buffer(offset + start, size))
            is_threaded = bool(self._executor.threaded([function], ()))
            calls.append(self._executor.prepare(function, buffers, is_threaded))
        return calls
