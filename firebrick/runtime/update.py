"""The second half of a step: the norm, the sum and the optimizer, chunk by chunk."""

import math
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from firebrick.runtime.device import Call
from firebrick.runtime.errors import StateError
from firebrick.runtime.manifest import BLOCK_ELEMENTS, chunk_ranges
from firebrick.runtime.memory import Memory
from firebrick.runtime.optimizers import MAX_COEFFICIENTS, MOMENT_NAMES, RULES, update_function
from firebrick.runtime.session import Session

THREADED_FROM_ELEMENTS = 4 * BLOCK_ELEMENTS


class SpanUpdater:
    """One objective's gradient for one span of parameters, and the calls that use it."""

    def __init__(self, session: Session, objective: str, optimizer: str, index: int) -> None:
        self._session, self._objective, self._optimizer = session, objective, optimizer
        self._index = index
        self.span = session.state.spans[index]
        # torch's optimizers take a complex number as two real ones.
        self._dtype = np.finfo(self.span["tensors"][0]["dtype"]).dtype.name
        self._itemsize = np.dtype(self._dtype).itemsize
        self.gradient = session.allocate(self.span["size"])
        # Takes a new gradient while `gradient` holds accumulated ones.
        self.spare = session.allocate(self.span["size"])
        blocks = math.ceil(self.span["size"] / self._itemsize / BLOCK_ELEMENTS)
        self._squares = session.allocate(8 * blocks)
        self._squares_view = self._squares.data.view(np.float64).data
        self._coefficients = session.allocate(8 * MAX_COEFFICIENTS)
        self._coefficients_view = self._coefficients.data.data
        self._norm_calls: dict[Memory, list[Call]] = {}
        self._prepared: list[Call] = []
        self._prepared_for: object = None

    def squared_norm(self, gradient: Memory) -> float:
        if gradient not in self._norm_calls:
            calls = self._calls(f"squares_{self._dtype}", [gradient, self._squares])
            self._norm_calls[gradient] = calls
        for invoke, function, arguments, results in self._norm_calls[gradient]:
            invoke(function, arguments, results)
        return sum(self._squares_view)

    def add_spare(self) -> list[Call]:
        return self._calls(f"add_{self._dtype}", [self.gradient, self.spare])

    def update(self, group: Mapping[str, Any], step: int, scale: float) -> list[Call]:
        """Get everything ready that could fail, and return the calls that change the state."""
        state = self._session.state
        moments, coefficients = self._rule(group, step, scale)
        struct.pack_into(f"{len(coefficients)}d", self._coefficients_view, 0, *coefficients)
        if self._prepared_for == (moments, state.generation):
            return self._prepared
        memories = [self._coefficients, self.gradient, state.writable(self._index)]
        starting: list[Call] = []
        for moment in moments:
            key = (self._objective, moment, self._index)
            if key in state.memories:
                memories.append(state.writable(key))
            else:
                memories.append(fresh := Memory.zeros(self.span["size"]))
                fresh.holders.add(state)
                starting.append((state.memories.__setitem__, key, fresh))
        calls = self._calls(update_function(self._optimizer, moments, self._dtype), memories)
        if not starting:
            self._prepared, self._prepared_for = calls, (moments, state.generation)
        return starting + calls

    def drop_moments(self) -> None:
        state = self._session.state
        keys = [(self._objective, name, self._index) for name in MOMENT_NAMES[self._optimizer]]
        state.drop(key for key in keys if key in state.memories)

    def _rule(self, group: Mapping[str, Any], step: int, scale: float) -> Any:
        try:
            scale = -scale if group["maximize"] else scale
            moments, coefficients = RULES[self._optimizer](group, step, scale, self._is_fresh)
            if group["lr"] < 0 or not math.isfinite(sum(coefficients)):
                raise ValueError("one is negative or not finite")
        except (KeyError, TypeError, ValueError, ArithmeticError) as error:
            settings = {key: value for key, value in group.items() if key != "params"}
            raise StateError(f"The hyperparameters {settings} cannot be used: {error!r}") from error
        return moments, coefficients

    def _is_fresh(self, moment: str) -> bool:
        return (self._objective, moment, self._index) not in self._session.state.memories

    def _calls(self, name: str, memories: list[Memory]) -> list[Call]:
        """One for each chunk of the span."""
        buffers, calls = [memory.buffer for memory in memories], []
        for start, stop in chunk_ranges(
            self.span["size"], self._session.state.manifest["chunk_size"]
        ):
            first, length = start // self._itemsize, (stop - start) // self._itemsize
            threaded = length >= THREADED_FROM_ELEMENTS
            calls.append(
                self._session.executor.prepare(name, [*buffers, first, length], threaded=threaded)
            )
        return calls
