"""Kernels over a chunk of any length: the squared norm, the sum, the optimizers and the average.

An optimizer's arithmetic is traced from its step. This wraps it in loops, loads and stores.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.elementwise import across_lanes
from firebrick.compile.codegen.cpu.vector_unit import VectorUnit
from firebrick.compile.codegen.evaluation import Formulas
from firebrick.compile.codegen.machine import KernelMachine
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.moments import CODECS, Exact, Noise
from firebrick.compile.codegen.scalars import FUNCTIONS, maximum
from firebrick.compile.codegen.values import Index, Value, fma, least, select
from firebrick.compile.ir.expressions import BOOL, FLOAT64, INT64, Expression, Load, loads, walk
from firebrick.compile.ir.rule import RuleCode, operand_of
from firebrick.runtime import format1
from firebrick.runtime.format import encodings
from firebrick.runtime.format.encodings import (
    COEFFICIENTS,
    SQUARES,
    Density,
    density,
    marks_density,
    whole,
)
from firebrick.runtime.manifest import (
    ALIGNMENT,
    BLOCK_ELEMENTS,
    COEFFICIENTS_OPERAND,
    GRADIENT_OPERAND,
    Objective,
    Rule,
    Variant,
)
from firebrick.runtime.optimizers import (
    AVERAGE,
    AVERAGE_SHARE,
    FIRST_COEFFICIENT,
    SALT,
    SCALE,
    coefficient_bytes,
    update_function,
)

Arithmetic = Callable[..., list[Value]]
"""From a vector of the gradient, of the weight and of each moment, to the new values of those."""

STREAMS = 4
MARKED = "_marked"
"""It ends the names of the kernels that take a sparse gradient, with its marks as last operand."""

_OPS = SimpleNamespace(fma=fma, sqrt=FUNCTIONS["sqrt"], maximum=maximum)


@dataclass(frozen=True)
class ChunkKernel:
    """It takes its operands, then the chunk's length and offset. A workgroup runs each block."""

    name: str
    operands: list[tuple[Density, str]]  # each is "ro" or "rw"
    code: Builder
    block: int = BLOCK_ELEMENTS

    @property
    def summary(self) -> str:
        summaries = {
            "squares": "gradient norm",
            "add": "sum",
            AVERAGE: "moving average",
            "decide": "coefficients",
        }
        return summaries.get(self.name.split("_")[0], "update")


class Blocks:
    """How a CPU divides a chunk among workgroups.

    A `run` is a number of elements that one workgroup must take together, such as those that share
    the scale of an int8 moment.
    """

    builder = Builder
    machine = KernelMachine
    codecs: Mapping[str, type[Exact]] = CODECS

    def __init__(self, unit: VectorUnit) -> None:
        self._unit = unit

    def lanes(self, dtype: np.dtype) -> int:
        return self._unit.lanes(dtype)

    def size(self, run: int | None) -> int:
        """The number of elements in a workgroup's block."""
        return BLOCK_ELEMENTS

    def binding(self, kernel: Builder, dtype: np.dtype) -> MemRef:
        # The length is only known at run time, and nothing reads a memref's size.
        return kernel.binding(dtype, 2**31)

    def runs(
        self, kernel: Builder, length: Value, run: int | None
    ) -> Iterator[tuple[Index, Index]]:
        """The (start, stop) of each run in this workgroup's block; with no `run`, of the block."""
        stop = least((start := kernel.group() * BLOCK_ELEMENTS) + BLOCK_ELEMENTS, length)
        for first in kernel.each(start, stop, run) if run else [start]:
            yield first, least(first + run, stop) if run else stop

    def sum_squares(self, kernel: Builder, gradient: MemRef, sums: MemRef, length: Value) -> None:
        """Several streams get more from memory than one, and two totals hide the sum's latency."""
        ((start, stop),) = self.runs(kernel, length, None)
        lanes = ALIGNMENT // gradient.dtype.itemsize

        def with_line(total: Value, at: Index) -> Value:
            is_there = gradient.mark(at).cast(INT64) if isinstance(gradient, _Marked) else 1
            with kernel.loop(0, is_there, carry=[total]) as (_, new):
                wide = MemRef.load(gradient, at, lanes).cast(FLOAT64)
                new.update([fma(wide, wide, new[0])])
            return new[0]

        gap, empty = (stop - start) // (STREAMS * lanes) * lanes, kernel.constant(0, FLOAT64, lanes)
        with kernel.loop(start, start + gap, lanes, carry=[empty, empty]) as (at, totals):
            for stream in range(STREAMS):
                totals[stream % 2] = with_line(totals[stream % 2], at + stream * gap)
        rest = start + STREAMS * gap
        with kernel.loop(rest, stop, lanes, carry=[totals[0] + totals[1]]) as (at, total):
            total.update([with_line(total[0], at)])
        sums.store(kernel.group(), across_lanes("add", total[0]))


@dataclass(frozen=True, kw_only=True)
class _Marked(MemRef):
    """A sparse gradient. Its lines without a mark hold anything, and are read as zeros."""

    marks: MemRef

    def mark(self, at: Index) -> Value:
        return self.marks.load(at // marks_density(self.dtype).elements)

    def load(self, at: Index, lanes: int | None = None, stride: int = 1) -> Value:
        """In place of such a line it loads the first, which stays in cache."""
        mark = self.mark(at)
        return select(mark, super().load(select(mark, at, 0), lanes, stride), 0)


def bucket_kernels(
    dtype: np.dtype, blocks: Blocks, averages: bool, marked: bool
) -> list[ChunkKernel]:
    """Those that every optimizer needs. If `marked`, some of its gradients are sparse."""
    return [
        *(_squares(dtype, blocks, each) for each in {False, marked}),
        _add(dtype, blocks),
        *([_average(dtype, blocks)] if averages else []),
    ]


def update_kernels(
    objective: Objective,
    rule: Rule,
    code: RuleCode | None,
    dtype: np.dtype,
    blocks: Blocks,
    marked: bool,
) -> Iterator[ChunkKernel]:
    """One for each variant and each encoding that it can have. Format 1 has no `code`."""
    for number, variant in enumerate(rule["variants"] if rule["elementwise"] else []):
        arithmetic = (
            partial(_traced, code.updates[number])
            if code
            else partial(_written, objective["optimizer"], list(variant["moments"]))
        )
        usable = (encodings.usable(each, variant, dtype) for each in encodings.ENCODINGS)
        for each in {encodings.coarsest(x.values()): x for x in usable}.values():
            yield _update(arithmetic, rule, variant, dtype, each, blocks, False)
        if marked:
            exact = encodings.usable(encodings.EXACT, variant, dtype)
            yield _update(arithmetic, rule, variant, dtype, exact, blocks, True)


def _squares(dtype: np.dtype, blocks: Blocks, marked: bool) -> ChunkKernel:
    """Sums each block's squares in float64, which overflows only if a gradient is not finite."""
    kernel, (gradient, sums), length, _ = begin(blocks, dtype, FLOAT64)
    operands = [(density(dtype), "ro"), (SQUARES, "rw")]
    gradient = _with_marks(kernel, gradient, operands) if marked else gradient
    blocks.sum_squares(kernel, gradient, sums, length)
    return ChunkKernel(f"squares_{dtype}" + MARKED * marked, operands, kernel)


def _with_marks(kernel: Builder, gradient: MemRef, operands: list[tuple[Density, str]]) -> MemRef:
    """Adds the marks to the kernel's bindings and to its `operands`."""
    operands.append((marks_density(gradient.dtype), "ro"))
    return _Marked(**vars(gradient), marks=kernel.binding(BOOL, gradient.size))


def _add(dtype: np.dtype, blocks: Blocks) -> ChunkKernel:
    return _blend("add", SCALE, lambda total, term, factor: fma(term, factor, total), dtype, blocks)


def _average(dtype: np.dtype, blocks: Blocks) -> ChunkKernel:
    def towards(average: Value, weight: Value, share: Value) -> Value:
        return fma(weight - average, share, average)

    return _blend(AVERAGE, AVERAGE_SHARE, towards, dtype, blocks)


def _blend(
    name: str, coefficient: int, rule: Callable[..., Value], dtype: np.dtype, blocks: Blocks
) -> ChunkKernel:
    """A kernel for total = rule(total, term, factor). `coefficient` is the factor's index."""
    kernel, (settings, term, total), length, _ = begin(blocks, FLOAT64, dtype, dtype)
    factor = settings.load(coefficient).cast(dtype)
    for start, stop in blocks.runs(kernel, length, None):
        for at in kernel.each(start, stop, lanes := blocks.lanes(dtype)):
            total.store(at, rule(total.load(at, lanes), term.load(at, lanes), factor))
    operands = [(COEFFICIENTS, "ro"), (density(dtype), "ro"), (density(dtype), "rw")]
    return ChunkKernel(f"{name}_{dtype}", operands, kernel, blocks.size(None))


def _traced(results: Sequence[Expression], settings: MemRef, dtype: np.dtype) -> Arithmetic:
    scale, operands = settings.load(SCALE).cast(dtype), list[Value]()

    def read(load: Load) -> Value:
        if (number := operand_of(load)) == COEFFICIENTS_OPERAND:
            return settings.load(FIRST_COEFFICIENT + load.address.offset)
        return operands[number - GRADIENT_OPERAND]

    assert isinstance(settings.kernel, Builder)
    formulas = Formulas(settings.kernel, read)
    for node in walk(*results):
        if all(operand_of(load) == COEFFICIENTS_OPERAND for load in loads(node)):
            formulas.value(node)  # before the loop, which then finds it computed

    def arithmetic(gradient: Value, *others: Value) -> list[Value]:
        operands[:] = gradient * scale, *others
        return [formulas.value(each).broadcast(gradient.lanes) for each in results]

    return arithmetic


def _written(kind: str, moments: Sequence[str], settings: MemRef, dtype: np.dtype) -> Arithmetic:
    rule = format1.KINDS[kind].rule
    coefficients = rule(*(settings.load(at).cast(dtype) for at in range(len(rule._fields))))

    def arithmetic(gradient: Value, weight: Value, *old: Value) -> list[Value]:
        values = dict(zip(moments, old, strict=True))
        return [coefficients.apply(_OPS, weight, gradient, values), *values.values()]

    return arithmetic


def _update(
    prepare: Callable[[MemRef, np.dtype], Arithmetic],
    rule: Rule,
    variant: Variant,
    dtype: np.dtype,
    kept_as: Mapping[str, str],
    blocks: Blocks,
    marked: bool,
) -> ChunkKernel:
    """`kept_as` has each moment's encoding."""
    encoding, lanes = encodings.coarsest(kept_as.values()), blocks.lanes(dtype)
    codecs, run = [blocks.codecs[each] for each in kept_as.values()], CODECS[encoding].group
    kernel, (settings, gradient, weight, *memories), length, position = begin(
        blocks, FLOAT64, dtype, dtype, *(codec.stored or dtype for codec in codecs)
    )
    operands = [
        (whole(coefficient_bytes(rule)), "ro"),
        (density(dtype), "ro"),
        (density(dtype), "rw"),
    ]
    operands += [(density(dtype, each), "rw") for each in kept_as.values()]
    gradient = _with_marks(kernel, gradient, operands) if marked else gradient
    arithmetic, salt = prepare(settings, dtype), settings.load(SALT)
    held = [
        codecs[n](memories[n], rounding, lanes, Noise(salt, position, n))
        for n, rounding in enumerate(variant["moments"].values())
    ]
    for first, last in blocks.runs(kernel, length, run):
        for each in held:
            each.begin(first)
        for at in kernel.each(first, last, lanes):
            old = gradient.load(at, lanes), weight.load(at, lanes), *(x.load(at) for x in held)
            new, *moments = arithmetic(*old)
            weight.store(at, new)
            for each, value in zip(held, moments, strict=True):
                each.store(at, value)
        for each in held:
            each.end(last)
    name = update_function(variant, dtype, encoding) + MARKED * marked
    return ChunkKernel(name, operands, kernel, blocks.size(run))


def begin(blocks: Blocks, *dtypes: np.dtype) -> tuple[Builder, list[MemRef], Value, Value]:
    """Starts a chunk kernel. Returns its builder, its memrefs, and its length and offset."""
    kernel = blocks.builder()
    memories = [blocks.binding(kernel, dtype) for dtype in dtypes]
    return kernel, memories, kernel.operand(), kernel.operand()
