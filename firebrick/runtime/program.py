"""Running one compiled function: inputs in, checks, outputs out."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.arrays import cast
from firebrick.runtime.device import Call, Executor
from firebrick.runtime.errors import IndexRangeError, InputError
from firebrick.runtime.memory import Memory
from firebrick.runtime.session import Session
from firebrick.runtime.trees import assemble

_KEY = struct.Struct("<QQ")


class Function:
    """A compiled function whose arguments are bound again only when its memories change."""

    def __init__(self, executor: Executor, name: str, threaded: bool) -> None:
        self._executor, self._name, self._threaded = executor, name, threaded
        self._serials: list[int] | None = None
        self._call: Call = ()

    def on(self, memories: Sequence[Memory]) -> Call:
        serials = [memory.serial for memory in memories]
        if serials != self._serials:
            arguments = [memory.buffer for memory in memories]
            self._call = self._executor.prepare(self._name, arguments, threaded=self._threaded)
            self._serials = serials
        return self._call


class Program:
    """It reads the state, and writes only the arena and gradients until it is committed."""

    def __init__(self, session: Session, spec: manifest.Program) -> None:
        self.spec, self._session = spec, session
        arena, executor = session.arena, session.executor
        self._inputs = [(arena.view(slot), slot["name"]) for slot in spec["inputs"]]
        self._outputs = [arena.view(slot) for slot in spec["outputs"]]
        self._flags = arena.data[spec["flags_offset"] :][: len(spec["checks"])].data
        self._function = Function(executor, spec["function"], spec["threaded"])
        self._commit = Function(executor, spec["commit"] or "", spec["threaded"])

    def run(
        self,
        arrays: Sequence[np.ndarray],
        counter: int,
        gradients: Sequence[Memory] = (),
        staged: Mapping[int, Memory] | None = None,
    ) -> None:
        session, spec = self._session, self.spec
        for (slot, name), array in zip(self._inputs, arrays, strict=True):
            slot[...] = array if array.dtype is slot.dtype else cast(array, slot.dtype, name)
        if spec["key_offset"] is not None:
            _KEY.pack_into(session.arena.data.data, spec["key_offset"], session.seed, counter)
        memories, staged = session.state.memories, staged or {}
        reads = [staged.get(index) or memories[index] for index in spec["reads"]]
        invoke, *arguments = self._function.on([session.arena, *reads, *gradients])
        invoke(*arguments)
        if any(self._flags):
            check = spec["checks"][list(self._flags).index(1)]
            raise (IndexRangeError if check["is_index"] else InputError)(check["message"])

    def outputs(self) -> list[np.ndarray]:
        return [output.copy() for output in self._outputs]

    def result(self) -> Any:
        return assemble(self.spec["result"], self.outputs())

    def loss_and_aux(self) -> tuple[float, Any]:
        aux = self.spec["result"]["tuple"][1]
        return self._outputs[0].item(), aux["constant"] if "constant" in aux else self.result()[1]

    def commit(self) -> list[Call]:
        """The calls that write the last run's new buffer values into the state."""
        writes = self.spec["writes"]
        return self.commit_to(list(map(self._session.state.writable, writes))) if writes else []

    def commit_to(self, memories: Sequence[Memory]) -> list[Call]:
        return [self._commit.on([self._session.arena, *memories])] if memories else []
