"""An objective's functions in a module: the pieces of a step, and the whole step that joins them.

The whole step makes the calls that `runtime.training.step` would make from Python.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from firebrick.compile.codegen.decide import decide_kernel
from firebrick.compile.codegen.optimizer import (
    MARKED,
    Blocks,
    ChunkKernel,
    bucket_kernels,
    update_kernels,
)
from firebrick.compile.ir.rule import RuleCode
from firebrick.runtime import manifest
from firebrick.runtime.format.encodings import EXACT
from firebrick.runtime.manifest import ARENA, GRADIENT, STATE, Manifest, Segment, chunk_ranges
from firebrick.runtime.memory.flat_kernels import squares_layout
from firebrick.runtime.optimizers import (
    AVERAGE,
    Update,
    operand_layouts,
    update_function,
    updates_of,
)
from firebrick.runtime.training.control import STATUS, ControlLayout
from firebrick.runtime.training.whole_step import (
    COEFFICIENTS,
    CONTROL,
    MOMENT,
    SCRATCH,
    SQUARES,
    Argument,
    step_arguments,
)

Place = tuple[Argument, int]
"""A buffer, and a byte offset in it."""


class Call(NamedTuple):
    callee: str
    parts: Sequence[tuple[int, int, int]]  # (the caller's argument, offset, size)


class ChunkCall(NamedTuple):
    kernel: ChunkKernel
    parts: Sequence[tuple[int, int, int]]
    length: int
    position: int

    @property
    def groups(self) -> int:
        return -(-self.length // self.kernel.block)

    @property
    def operands(self) -> list[int]:
        return [self.length, self.position % 2**31]  # a position only seeds rounding


@dataclass(frozen=True)
class WholeStep:
    """`commit` and `update` run only if the float64 at `status` then says UPDATED.

    Calls come in runs, and chunk calls in groups whose members may overlap.
    """

    name: str
    buffers: int
    sizes: dict[int, int]  # the least size of each argument that a chunk call takes
    elements: int  # that it updates
    gradient: list[list[Call]]
    decision: list[list[ChunkCall]]
    status: tuple[int, int]
    commit: list[list[Call]]
    update: list[list[ChunkCall]]


def chunk_kernels(
    blocks: Blocks, described: Manifest, codes: Mapping[str, Sequence[RuleCode]]
) -> dict[str, ChunkKernel]:
    """The pieces of each objective's step, by name."""
    kernels: dict[str, ChunkKernel] = {}
    done = set()
    for name, objective in described["objectives"].items():
        found, averages = [], objective.get("averages", False)
        sparse = {n for each in objective["gradient"]["programs"] for n in _marks(objective, each)}
        for update in updates_of(objective):
            dtype = manifest.element_type(described["spans"][update.bucket])
            marked = update.bucket in sparse
            if (key := (name, update.rule_number, dtype, marked)) not in done:
                done.add(key)
                code = codes[name][update.rule_number] if "rules" in objective else None
                found += bucket_kernels(dtype, blocks, averages, marked)
                found += update_kernels(objective, update.rule, code, dtype, blocks, marked)
        if "rules" in objective:
            squares = squares_layout(described)[1]
            found.append(decide_kernel(ControlLayout(objective), codes[name], squares, blocks))
        kernels |= {kernel.name: kernel for kernel in found}
    return kernels


def whole_steps(described: Manifest, kernels: Mapping[str, ChunkKernel]) -> Iterator[WholeStep]:
    for objective in described["objectives"].values():
        for program in objective["gradient"]["programs"]:
            if "step" in program:
                yield _StepWriter(described, objective, program, kernels).step()


def _marks(objective: manifest.Objective, program: manifest.Program) -> dict[int, int]:
    """By bucket, the offsets of the marks that the program's whole step goes by."""
    marks = manifest.marks_of(program["schedule"]) if "step" in program else {}
    buckets = {each.bucket for each in updates_of(objective) if each.rule["elementwise"]}
    return {bucket: at for bucket, at in marks.items() if bucket in buckets}


class _StepWriter:
    def __init__(
        self,
        described: Manifest,
        objective: manifest.Objective,
        program: manifest.Program,
        kernels: Mapping[str, ChunkKernel],
    ) -> None:
        self._described, self._kernels = described, kernels
        self._program, self._layout = program, ControlLayout(objective)
        self._numbers = {x: n for n, x in enumerate(step_arguments(objective, program))}
        self._marks = _marks(objective, program)
        self._segments = [
            each
            for each in manifest.fastest_segments(program["schedule"])
            if each.get("marks") not in self._marks.values()
        ]
        # Each buffer is imported at the least size that it has, which covers what kernels bind.
        self._sizes: dict[Argument, int] = {
            (ARENA,): max(program["schedule"]["scratch_size"], 1),
            (CONTROL,): self._layout.bytes,
            (SQUARES,): squares_layout(described)[1],
            (COEFFICIENTS,): self._layout.coefficient_bytes,
        }

    def step(self) -> WholeStep:
        program = self._program
        updates = [each for each in self._layout.updates if each.bucket in program["gradients"]]
        self._measure(updates)
        squares, _ = squares_layout(self._described)
        squaring = [
            line
            for bucket in program["gradients"]
            for line in self._of_gradient(
                f"squares_{self._dtype(bucket)}",
                bucket,
                [((GRADIENT, bucket), 0), ((SQUARES,), squares[bucket][0])],
            )
        ]
        tensor_wise = (each for each in updates if not each.rule["elementwise"])
        elementwise = (each for each in updates if each.rule["elementwise"])
        buckets = (self._described["spans"][each.bucket] for each in updates)
        return WholeStep(
            name=program["step"]["function"],
            buffers=len(self._numbers),
            sizes={self._numbers[argument]: size for argument, size in self._sizes.items()},
            elements=sum(x["size"] // manifest.element_type(x).itemsize for x in buckets),
            gradient=[list(self._calls(self._segments))],
            decision=[squaring, [self._deciding()]],
            status=(self._numbers[CONTROL,], 8 * (self._layout.starts[1] + STATUS)),
            commit=[
                list(self._calls(program["schedule"]["commit"])),
                [call for each in tensor_wise for call in self._tensor_updates(each)],
            ],
            update=[
                [call for each in elementwise for call in self._updating(each)],
                [call for each in updates for call in self._averaging(each)],
            ],
        )

    def _measure(self, updates: Sequence[Update]) -> None:
        for update in updates:
            bucket, size = update.bucket, self._described["spans"][update.bucket]["size"]
            moments = [*self._variant(update)["moments"]] * update.rule["elementwise"]
            own: list[Argument] = [(STATE, bucket), (GRADIENT, bucket)]
            own += [(MOMENT, moment, bucket) for moment in (*moments, AVERAGE)]
            self._sizes |= {each: size for each in own if each in self._numbers}

    def _variant(self, update: Update) -> manifest.Variant:
        return update.rule["variants"][self._program["step"]["variants"][update.position]]

    def _operands(self, update: Update) -> list[Place]:
        """The `manifest.OPERANDS` of a bucket, and its moments."""
        bucket, moments = update.bucket, self._variant(update)["moments"]
        coefficients = (COEFFICIENTS,), update.position * self._layout.coefficient_stride
        whole: list[Argument] = [(GRADIENT, bucket), (STATE, bucket)]
        whole += [(MOMENT, moment, bucket) for moment in moments]
        return [coefficients, *((each, 0) for each in whole)]

    def _updating(self, update: Update) -> list[ChunkCall]:
        name = update_function(self._variant(update), self._dtype(update.bucket), EXACT)
        return self._of_gradient(name, update.bucket, self._operands(update))

    def _averaging(self, update: Update) -> list[ChunkCall]:
        if (average := (MOMENT, AVERAGE, update.bucket)) not in self._numbers:
            return []
        coefficients, _, weights, *_ = self._operands(update)
        name = f"{AVERAGE}_{self._dtype(update.bucket)}"
        return self._dispatches(name, update.bucket, [coefficients, weights, (average, 0)])

    def _tensor_updates(self, update: Update) -> Iterator[Call]:
        variant, (coefficients, *operands) = self._variant(update), self._operands(update)
        layouts = operand_layouts(self._described["spans"][update.bucket], update.rule, variant)
        for slots in zip(*(layout["tensors"] for layout in layouts), strict=True):
            own = [(each, slot["offset"]) for (each, _), slot in zip(operands, slots, strict=True)]
            yield from self._calls(variant["program"]["segments"], [coefficients, *own])

    def _calls(self, segments: Sequence[Segment], operands: Sequence[Place] = ()) -> Iterator[Call]:
        """With `operands`, the segments are those of a tensor-wise update."""
        for segment in segments:
            parts = []
            for kind, bucket, start, size in segment["arguments"]:
                place: Place = ((SCRATCH if operands else ARENA,), 0)
                if kind != ARENA:
                    place = operands[bucket] if operands else ((kind, bucket), 0)
                parts.append((self._numbers[place[0]], place[1] + start, size))
            yield Call(segment["function"], parts)

    def _dtype(self, bucket: int) -> np.dtype:
        return manifest.element_type(self._described["spans"][bucket])

    def _of_gradient(self, name: str, bucket: int, operands: Sequence[Place]) -> list[ChunkCall]:
        """The dispatches of a kernel that reads the bucket's gradient, which may be sparse."""
        if bucket in self._marks:
            name, operands = name + MARKED, [*operands, ((ARENA,), self._marks[bucket])]
        return self._dispatches(name, bucket, operands)

    def _dispatches(self, name: str, bucket: int, operands: Sequence[Place]) -> list[ChunkCall]:
        kernel, layout = self._kernels[name], self._described["spans"][bucket]
        itemsize, lines = manifest.element_type(layout).itemsize, []
        for start, stop in chunk_ranges(
            layout["size"] // itemsize, self._described["chunk_size"] // itemsize
        ):
            extents = (density.extent(start, stop) for density, _ in kernel.operands)
            ranges = [(x, at + a, n) for (x, at), (a, n) in zip(operands, extents, strict=True)]
            lines.append(self._dispatch(kernel, ranges, stop - start, start))
        return lines

    def _deciding(self) -> ChunkCall:
        ranges = [(x, 0, self._sizes[x]) for x in ((CONTROL,), (SQUARES,), (COEFFICIENTS,))]
        checks = len(self._program["checks"])
        flags = (ARENA,), self._program["schedule"]["flags"] if checks else 0, max(checks, 1)
        return self._dispatch(
            self._kernels[self._layout.spec["decide"]], [*ranges, flags], 1, checks
        )

    def _dispatch(
        self,
        kernel: ChunkKernel,
        ranges: Sequence[tuple[Argument, int, int]],
        length: int,
        position: int,
    ) -> ChunkCall:
        parts = [(self._numbers[argument], start, size) for argument, start, size in ranges]
        return ChunkCall(kernel, parts, length, position)
