"""A module's functions bound to a GPU's memory, and the launches that such a call makes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from firebrick.runtime import sizes
from firebrick.runtime.devices.gpu.driver import Allocation, Driver, Range
from firebrick.runtime.devices.gpu.places import Places
from firebrick.runtime.errors import DeviceError
from firebrick.runtime.format.launches import WORKSPACE, Command, Launch, LaunchModule
from firebrick.runtime.manifest import Table
from firebrick.runtime.system.iree import DeferredCall, Executor

COPY, MULTIPLY = "copy vectors", "multiply vectors"
"""The runtime's own functions. They take a target, a source, a length in vectors and a number.

For MULTIPLY, that has the bits of a positive float32.
"""


class Call:
    """A function with its arguments. With `places`, it is part of that program."""

    def __init__(self, function: str, arguments: Iterable[Any]) -> None:
        given = tuple(arguments)
        # Equal for calls on the same addresses. Unlike a tuple, a frozenset keeps its hash.
        self.function, self.key = function, frozenset([(function, given)])
        self.buffers: list[Range] = [each for each in given if isinstance(each, Range)]
        self.integers: list[int] = [each for each in given if isinstance(each, int)]
        self.places = next((each for each in given if isinstance(each, Places)), None)
        self.bound: dict[Any, Any] = {}  # for its executor's use

    @property
    def dims(self) -> Table:
        return self.places.table if self.places else ()


class Needs(NamedTuple):
    """What a function's launches need besides its arguments."""

    kernels: frozenset[int]
    has_workspace: bool
    counts: list[int]  # the numbers of iterations that depend on the call's sizes


class Code:
    """A decoded module, which all executors of a model and its clones share."""

    def __init__(self, module: LaunchModule) -> None:
        self.table, self.images = module
        self._needs: dict[str, Needs] = {}

    def needs(self, function: str) -> Needs:
        if function not in self._needs:
            commands = list(_walk(self.table["functions"][function]))
            launches = [launch for each in commands for launch in each.get("launches", ())]
            counts = [sizes.decode(each["count"]) for each in commands if "count" in each]
            self._needs[function] = Needs(
                frozenset(launch["kernel"] for launch in launches),
                any(number == WORKSPACE for each in launches for number, _ in each["buffers"]),
                list(filter(sizes.is_free, counts)),
            )
        return self._needs[function]


def _walk(commands: Sequence[Command]) -> Iterator[Command]:
    for command in commands:
        yield command
        yield from _walk(command.get("body", ()))


class GpuExecutor(Executor, ABC):
    """Its deferred calls only queue their work. Whoever reads a result waits for the queue."""

    multiplies = False  # whether it has MULTIPLY, as well as COPY

    def __init__(self, driver: Driver, spare: int) -> None:
        self.driver, self._spare = driver, spare
        self.threads, self.uses_pool = 1, False

    def threaded(self, functions: Iterable[str], table: Sequence[int]) -> frozenset[str]:
        return frozenset()

    def prepare(
        self, function: str, arguments: Iterable[Any], threaded: bool = False
    ) -> DeferredCall:
        self.load(function)
        return self.launch, Call(function, arguments)

    def launch(self, call: Call) -> None:
        self.driver.attached(self._insist, call)

    def _insist(self, call: Call) -> None:
        """A refused launch gets a second try on an empty queue, as it may be part of an update."""
        for function, *arguments in self.one_by_one(call):
            try:
                function(*arguments)
            except (MemoryError, DeviceError):
                self.driver.run([*self.driver.waiting, (function, *arguments)])

    def forget(self) -> None:
        self.__dict__.pop("workspace", None)

    def run(self, calls: Iterable[DeferredCall]) -> None:
        self.driver.run(calls)

    def change(self, beginning: DeferredCall, calls: Sequence[DeferredCall]) -> None:
        """The launches go first and together, so that a refusal leaves nothing begun."""
        own = [each[1] for each in calls if isinstance(each[-1], Call)]
        others = [each for each in calls if not isinstance(each[-1], Call)]
        launches = self.together(own) if own else []
        self.driver.run([*launches[:1], beginning, *launches[1:], *others])

    @abstractmethod
    def one_by_one(self, call: Call) -> list[DeferredCall]:
        """The native calls that queue the launches of one call."""

    def together(self, calls: Sequence[Call]) -> list[DeferredCall]:
        """The native calls that queue the launches of several: one, if the driver can."""
        return [each for call in calls for each in self.one_by_one(call)]

    def movable_arrays(self, call: Call) -> set[int]:
        """The offsets of the program's inputs and results that the call's kernels use."""
        raise NotImplementedError

    @cached_property
    def workspace(self) -> Allocation:
        return self.driver.allocate(self._spare)

    def addresses(self, call: Call, launch: Launch) -> list[int]:
        """Those of a launch's buffers, where the manifest has them. See `Places.moved`."""
        return [
            offset + (self.workspace if number == WORKSPACE else call.buffers[number]).address
            for number, offset in launch["buffers"]
        ]
