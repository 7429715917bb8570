"""An objective's functions in a module: the pieces of a step, and the whole step that joins them.

The whole step makes the calls that `runtime.training.step` would make from Python.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from firebrick.compile.codegen.decide import decide_kernel
from firebrick.compile.codegen.optimizer import MARKED, ChunkKernel, bucket_kernels, update_kernels
from firebrick.compile.ir.expressions import FLOAT32
from firebrick.compile.ir.rule import RuleCode
from firebrick.compile.iree.calls import Call, write_calls
from firebrick.compile.iree.module import WAKING_WORK, IreeModule, Written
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
from firebrick.runtime.training.control import STATUS, UPDATED, ControlLayout
from firebrick.runtime.training.whole_step import (
    COEFFICIENTS,
    CONTROL,
    MOMENT,
    SCRATCH,
    SQUARES,
    Argument,
    step_arguments,
)

_ELEMENT_WORK = 24  # instructions for each element, in the norm and the update together

Place = tuple[Argument, int]
"""A buffer, and a byte offset in it."""


def add_objectives(
    module: IreeModule, described: Manifest, codes: Mapping[str, Sequence[RuleCode]]
) -> dict[str, ChunkKernel]:
    """Adds the pieces of each objective's step, and returns their kernels by name."""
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
                found += bucket_kernels(dtype, module.blocks, averages, marked)
                found += update_kernels(objective, update.rule, code, dtype, module.blocks, marked)
        if "rules" in objective:
            squares = squares_layout(described)[1]
            found.append(
                decide_kernel(ControlLayout(objective), codes[name], squares, module.blocks)
            )
        kernels |= {kernel.name: kernel for kernel in found}
    for kernel in kernels.values():
        module.add_chunk_function(kernel)
    return kernels


def add_whole_steps(
    module: IreeModule, described: Manifest, kernels: Mapping[str, ChunkKernel]
) -> None:
    for objective in described["objectives"].values():
        for program in objective["gradient"]["programs"]:
            if "step" in program:
                _StepWriter(module, described, objective, program, kernels).write()


def _marks(objective: manifest.Objective, program: manifest.Program) -> dict[int, int]:
    """By bucket, the offsets of the marks that the program's whole step goes by."""
    marks = manifest.marks_of(program["schedule"]) if "step" in program else {}
    buckets = {each.bucket for each in updates_of(objective) if each.rule["elementwise"]}
    return {bucket: at for bucket, at in marks.items() if bucket in buckets}


class _StepWriter:
    def __init__(
        self,
        module: IreeModule,
        described: Manifest,
        objective: manifest.Objective,
        program: manifest.Program,
        kernels: Mapping[str, ChunkKernel],
    ) -> None:
        self._module, self._described, self._kernels = module, described, kernels
        self._program, self._layout = program, ControlLayout(objective)
        self._numbers = {x: n for n, x in enumerate(step_arguments(objective, program))}
        self._marks = _marks(objective, program)
        self._segments = [
            each
            for each in manifest.fastest_segments(program["schedule"])
            if each.get("marks") not in self._marks.values()
        ]
        callees = [each["function"] for each in self._segments + program["schedule"]["commit"]]
        self._function = module.caller(program["step"]["function"], len(self._numbers), callees)
        self._gain = 0
        # Each buffer is imported at the least size that it has, which covers what kernels bind.
        self._sizes: dict[Argument, int] = {
            (ARENA,): max(program["schedule"]["scratch_size"], 1),
            (CONTROL,): self._layout.bytes,
            (SQUARES,): squares_layout(described)[1],
            (COEFFICIENTS,): self._layout.coefficient_bytes,
        }

    def write(self) -> None:
        function, program = self._function, self._program
        updates = [each for each in self._layout.updates if each.bucket in program["gradients"]]
        self._import(updates)
        self._call(self._calls(self._segments))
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
        self._execute([squaring, [self._deciding()]])
        status = function.load_word(self._numbers[CONTROL,], 8 * (self._layout.starts[1] + STATUS))
        updated = function.define(f"arith.constant {np.float64(UPDATED).view(np.int64)} : i64")
        for _ in function.when_equal(status, updated, "i64"):
            self._call(self._calls(program["schedule"]["commit"]))
            tensor_wise = (each for each in updates if not each.rule["elementwise"])
            self._call(call for each in tensor_wise for call in self._tensor_updates(each))
            elementwise = [
                x for each in updates if each.rule["elementwise"] for x in self._updating(each)
            ]
            self._execute([elementwise, [x for each in updates for x in self._averaging(each)]])
        buckets = (self._described["spans"][each.bucket] for each in updates)
        elements = sum(x["size"] // manifest.element_type(x).itemsize for x in buckets)
        self._module.add_function(function, self._gain + _ELEMENT_WORK * elements)

    def _import(self, updates: Sequence[Update]) -> None:
        for update in updates:
            bucket, size = update.bucket, self._described["spans"][update.bucket]["size"]
            moments = [*self._variant(update)["moments"]] * update.rule["elementwise"]
            own: list[Argument] = [(STATE, bucket), (GRADIENT, bucket)]
            own += [(MOMENT, moment, bucket) for moment in (*moments, AVERAGE)]
            self._sizes |= {each: size for each in own if each in self._numbers}
        for argument, size in self._sizes.items():
            self._function.import_buffer(self._numbers[argument], self._function.constant(size))

    def _variant(self, update: Update) -> manifest.Variant:
        return update.rule["variants"][self._program["step"]["variants"][update.position]]

    def _operands(self, update: Update) -> list[Place]:
        """The `manifest.OPERANDS` of a bucket, and its moments."""
        bucket, moments = update.bucket, self._variant(update)["moments"]
        coefficients = (COEFFICIENTS,), update.position * self._layout.coefficient_stride
        whole: list[Argument] = [(GRADIENT, bucket), (STATE, bucket)]
        whole += [(MOMENT, moment, bucket) for moment in moments]
        return [coefficients, *((each, 0) for each in whole)]

    def _updating(self, update: Update) -> list[Written]:
        name = update_function(self._variant(update), self._dtype(update.bucket), EXACT)
        return self._of_gradient(name, update.bucket, self._operands(update))

    def _averaging(self, update: Update) -> list[Written]:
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

    def _call(self, calls: Iterable[Call]) -> None:
        write_calls(self._module, self._function, calls := list(calls))
        self._gain += sum(self._module.all_gains[call.callee] for call in calls)

    def _dtype(self, bucket: int) -> np.dtype:
        return manifest.element_type(self._described["spans"][bucket])

    def _of_gradient(self, name: str, bucket: int, operands: Sequence[Place]) -> list[Written]:
        """The dispatches of a kernel that reads the bucket's gradient, which may be sparse."""
        if bucket in self._marks:
            name, operands = name + MARKED, [*operands, ((ARENA,), self._marks[bucket])]
        return self._dispatches(name, bucket, operands)

    def _dispatches(self, name: str, bucket: int, operands: Sequence[Place]) -> list[Written]:
        kernel, layout = self._kernels[name], self._described["spans"][bucket]
        itemsize, lines = manifest.element_type(layout).itemsize, []
        for start, stop in chunk_ranges(
            layout["size"] // itemsize, self._described["chunk_size"] // itemsize
        ):
            extents = (density.extent(start, stop) for density, _ in kernel.operands)
            ranges = [(x, at + a, n) for (x, at), (a, n) in zip(operands, extents, strict=True)]
            lines.append(self._dispatch(kernel, ranges, stop - start, start))
        return lines

    def _deciding(self) -> Written:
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
    ) -> Written:
        function, number = self._function, self._function.constant
        bound = [
            function.range(access, self._numbers[argument], number(start), number(size))
            for (_, access), (argument, start, size) in zip(kernel.operands, ranges, strict=True)
        ]
        # A position only seeds rounding, so it may wrap around.
        operands = [
            function.define(f"arith.constant {n % 2**31} : i32") for n in (length, position)
        ]
        call = self._module.chunk_call(kernel, number(-(-length // kernel.block)), *operands)
        return Written(kernel, call, bound, operands[0])

    def _execute(self, groups: Sequence[Sequence[Written]]) -> None:
        if groups := [group for group in groups if group]:
            self._module.submit(self._function, groups)
            self._gain -= WAKING_WORK * self._module.unit.lanes(FLOAT32)
