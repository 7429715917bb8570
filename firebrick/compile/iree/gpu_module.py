"""A GPU's module: its kernels, and for each function the launches that the runtime has to make."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from firebrick.compile.codegen.bindings import Places
from firebrick.compile.codegen.gpu.chunks import Threads
from firebrick.compile.codegen.gpu.generate import generate
from firebrick.compile.codegen.gpu.hardware import Gpu
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.workgroup import Workgroup
from firebrick.compile.codegen.optimizer import ChunkKernel
from firebrick.compile.ir.dispatches import Dispatch, StructuralKeys, concurrent_groups
from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import Loop
from firebrick.compile.iree.step import Call, ChunkCall, WholeStep
from firebrick.compile.planning.segments import SegmentFunction
from firebrick.runtime.format.launches import BINDING_ALIGNMENT, WORKSPACE, Command, Launch
from firebrick.runtime.sizes import encode
from firebrick.runtime.training.control import UPDATED

# Statements that could overlap wait for each other instead, if their scratch would pass this.
MOST_SHARED_WORKSPACE = 32 << 20

Place = tuple[int, int]


class GpuModule:
    def __init__(self, gpu: Gpu, structural_keys: StructuralKeys, builder: type[Workgroup]) -> None:
        self.blocks, self.workspace = Threads(partial(builder, gpu)), 0
        self._gpu, self._structural_keys, self._builder = gpu, structural_keys, builder
        self._functions: dict[str, list[Command]] = {}
        self._generated: dict[Hashable, tuple[Launches, list[Buffer], list[int]] | None] = {}
        self._kernels: list[Workgroup] = []
        self._numbers: dict[Hashable, int] = {}
        self._chunk_kernels: dict[str, int] = {}
        self._guards: dict[int, tuple[Launch, Place]] = {}  # by the id of a launch

    def add_segment(self, segment: SegmentFunction) -> None:
        self._functions[segment.name] = list(self._commands(segment.dispatches, segment.places))

    def add_chunk_function(self, kernel: ChunkKernel) -> None:
        assert isinstance(kernel.code, Workgroup)
        number = self._chunk_kernels[kernel.name] = self._number(kernel.code)
        buffers = [(argument, 0) for argument in range(len(kernel.operands))]
        launch = Launch(kernel=number, groups=0, buffers=buffers, operands=[], block=kernel.block)
        self._functions[kernel.name] = [{"launches": [launch]}]

    def add_step(self, step: WholeStep) -> None:
        """The host takes no part, so the kernels that write the state look at the status."""
        writing = self._inlined(step.commit) + self._chunks(step.update)
        self._guards |= {id(launch): (launch, step.status) for launch in _launches(writing)}
        deciding = self._inlined(step.gradient) + self._chunks(step.decision)
        self._functions[step.name] = deciding + writing

    def finish(self) -> tuple[list[Workgroup], dict[str, list[Command]]]:
        """The kernels, in the order in which launches number them, and the functions."""
        guarded = {launch["kernel"] for launch, _ in self._guards.values()}
        for number in guarded:
            self._kernels[number].guard(UPDATED)
        for launch in _launches([x for each in self._functions.values() for x in each]):
            if launch["kernel"] in guarded:
                _, status = self._guards.get(id(launch), (None, None))
                argument, at = status or launch["buffers"][0]
                within = at % BINDING_ALIGNMENT
                launch["buffers"] = [*launch["buffers"], (argument, at - within)]
                launch["operands"] = [*launch["operands"], 1 + within // 8 if status else 0]
        return self._kernels, self._functions

    def _commands(self, dispatches: Sequence[Dispatch], places: Places) -> Iterator[Command]:
        for group in concurrent_groups(dispatches):
            loop = group[0].statement
            if isinstance(loop, Loop) and not self._generate(group[0], places):
                body = self._structural_keys.dispatches(loop.body)
                commands = self._commands([x.renamed(group[0].bound) for x in body], places)
                yield {"count": encode(loop.count), "body": list(commands)}
            else:
                for chains in self._overlapping(group, places):
                    stages = itertools.zip_longest(*chains)
                    yield from (Command(launches=list(filter(None, stage))) for stage in stages)

    def _overlapping(self, group: Sequence[Dispatch], places: Places) -> list[list[list[Launch]]]:
        """Each dispatch's launches, in runs that have room in the workspace at once."""
        runs: list[list[list[Launch]]] = [[]]
        used = 0
        for dispatch in group:
            generated = self._generate(dispatch, places)
            assert generated
            launches, buffers, numbers = generated
            if (
                used
                and launches.scratch_bytes
                and used + launches.scratch_bytes > MOST_SHARED_WORKSPACE
            ):
                runs.append([])
                used = 0
            own = dict(zip(buffers, map(places.__getitem__, dispatch.buffers), strict=True))
            own |= {buffer: (WORKSPACE, used + at) for buffer, at in launches.offsets.items()}
            used += launches.scratch_bytes
            self.workspace = max(self.workspace, used)
            runs[-1].append(
                [
                    Launch(
                        kernel=number,
                        groups=kernel.groups,
                        buffers=[own[buffer] for buffer in bindings.parameters],
                        operands=[],
                    )
                    for number, (kernel, bindings) in zip(numbers, launches.kernels, strict=True)
                    if bindings.parameters
                ]
            )
        return runs

    def _generate(
        self, dispatch: Dispatch, places: Places
    ) -> tuple[Launches, list[Buffer], list[int]] | None:
        """The code, the buffers that it was written for, and its kernels' numbers."""
        seen: dict[Hashable, int] = {}
        # An empty buffer lies anywhere.
        spots = (places[x] if x.byte_size else x for x in dispatch.buffers)
        firsts = tuple(seen.setdefault(spot, n) for n, spot in enumerate(spots))
        if (key := (dispatch.structural_key, firsts)) not in self._generated:
            statement, buffers = dispatch.statement, dispatch.statement.buffers
            alike = {buffer: buffers[first] for buffer, first in zip(buffers, firsts, strict=True)}
            launches = Launches(self._gpu, self._builder, alike, statement.sizes)
            self._generated[key] = None
            if generate(launches, statement):
                numbers = [self._number(kernel) for kernel, _ in launches.kernels]
                self._generated[key] = launches, buffers, numbers
        return self._generated[key]

    def _number(self, kernel: Workgroup) -> int:
        number = self._numbers.setdefault(kernel.function("kernel"), len(self._kernels))
        if number == len(self._kernels):
            self._kernels.append(kernel)
        return number

    def _inlined(self, calls: Sequence[Sequence[Call]]) -> list[Command]:
        return [
            _moved(command, parts)
            for callee, parts in itertools.chain(*calls)
            for command in self._functions[callee]
        ]

    def _chunks(self, groups: Sequence[Sequence[ChunkCall]]) -> list[Command]:
        def launch(call: ChunkCall) -> Launch:
            return Launch(
                kernel=self._chunk_kernels[call.kernel.name],
                groups=call.groups,
                buffers=[(argument, start) for argument, start, _ in call.parts],
                operands=call.operands,
            )

        return [{"launches": list(map(launch, group))} for group in groups if group]


def _moved(command: Command, parts: Sequence[tuple[int, int, int]]) -> Command:
    """A callee's command, on the parts of its caller's arguments that it is given."""
    if "body" in command:
        return {**command, "body": [_moved(each, parts) for each in command["body"]]}

    def place(argument: int, at: int) -> Place:
        whole, start, _ = (WORKSPACE, 0, 0) if argument == WORKSPACE else parts[argument]
        return whole, start + at

    launches = command["launches"]
    return {"launches": [{**x, "buffers": [place(*at) for at in x["buffers"]]} for x in launches]}


def _launches(commands: Sequence[Command]) -> Iterator[Launch]:
    for command in commands:
        yield from _launches(command["body"]) if "body" in command else command["launches"]
