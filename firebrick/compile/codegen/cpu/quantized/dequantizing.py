"""Packs a block of a quantized weight into a matmul's panels, as floats.

That costs about as much as packing a float weight, so nothing is gained by keeping a whole copy.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.packing import Range
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.quantized import LINE, QuantizedWeight
from firebrick.compile.codegen.values import Index, Masked, Value, fma, least, select
from firebrick.compile.ir.expressions import FLOAT32, INT32
from firebrick.runtime.format.quantized import GROUP, PANEL, RUN, ZERO_UNIT
from firebrick.runtime.sizes import ceil_div


@dataclass(frozen=True)
class Dequantizer:
    """As a `Packer`. A block has whole groups along K, and columns past the last are zeros."""

    kernel: Builder
    weight: QuantizedWeight
    transposed: bool
    packed: MemRef
    panel: int
    lanes: int
    block_k: Index

    def pack(self, columns: Range, k_range: Range) -> None:
        kernel, (first, last), (start, stop) = self.kernel, columns, k_range
        sides = self.weight.scale.size, self.weight.input_scale.size
        count, k_size = sides[::-1] if self.transposed else sides
        # The next block lies further along K, or else starts K again in the next columns.
        has_more = kernel.unify(stop)[0] < k_size
        across = select(has_more, *kernel.unify(0, last - first))
        down = select(has_more, *kernel.unify(stop - start, 0 - start))
        end = ceil_div(count, self.panel) * self.panel
        width = select(kernel.unify(last)[0] < count, *kernel.unify(last, end)) - first
        fill = self._along_inputs if self.transposed else self._along_outputs
        for inside in kernel.each(0, width, self.lanes):
            column = first + inside
            target = inside // self.panel * (self.panel * self.block_k) + inside % self.panel
            for k, row in fill(column, k_range, (across, down)):
                self.packed.store(target + (k - start) * self.panel, row)

    def _along_outputs(
        self, output: Index, k_range: Range, ahead: Range
    ) -> Iterator[tuple[Index, Value]]:
        """Each lane has an output. Its word of a line holds a run of inputs, or two."""
        weight, lanes, bits = self.weight, self.lanes, self.weight.bits
        scale, output = self._scales(weight.scale, output, lanes)
        inputs, panel, place = weight.input_scale.size, output // PANEL, output % PANEL
        for first in self.kernel.each(*k_range, GROUP):
            self._prefetch(output + ahead[0], first + ahead[1])
            group = first // GROUP
            factor, offset = self._line(weight.steps_at(panel, group) + place, scale)
            for line in self.kernel.each(0, weight.lines):
                at = weight.line_at(panel, group, line) + place * RUN
                words = weight.integers.load(at, lanes * RUN).reinterpreted(INT32)
                for shift in range(0, 32, bits):
                    k = first + line * RUN + (shift // 8 + shift % 8 // 4 * (GROUP // 2))
                    values = words >> shift & 15 if bits == 4 else words << 24 - shift >> 24
                    own = weight.input_scale.load(least(k, inputs - 1) if inputs % GROUP else k)
                    yield k, _decoded(values, factor, offset) * own

    def _along_inputs(
        self, column: Index, k_range: Range, ahead: Range
    ) -> Iterator[tuple[Index, Value]]:
        """Each lane has an input. An output's runs are joined from neighbouring lines."""
        kernel, weight = self.kernel, self.weight
        input_scale, column = self._scales(weight.input_scale, column, self.lanes)
        group, run = column // GROUP, column % GROUP // RUN
        shift = kernel.unify(run // weight.lines * 4)[0].cast(INT32)
        terms = kernel.stack(FLOAT32, 2 * PANEL)
        for first in kernel.each(*k_range, PANEL):
            self._prefetch(first + ahead[1], column + ahead[0])
            scale, _ = self._scales(weight.scale, first, PANEL)
            factor, offset = self._line(weight.steps_at(first // PANEL, group), scale)
            terms.store(0, factor.joined(factor if offset is None else offset))
            line = weight.line_at(first // PANEL, group, run % weight.lines)
            for place in kernel.each(0, PANEL):
                starts = range(0, self.lanes // RUN * LINE, LINE)
                runs = [weight.integers.load(line + place * RUN + at, RUN) for at in starts]
                while len(runs) > 1:
                    runs = list(map(Value.joined, runs[::2], runs[1::2]))
                values = runs[0].cast(INT32)
                values = values >> shift & 15 if weight.bits == 4 else values
                own = None if offset is None else terms.load(PANEL + place)
                yield first + place, _decoded(values, terms.load(place), own) * input_scale

    def _scales(self, scales: MemRef, first: Index, lanes: int) -> tuple[Value, Index]:
        """Zeros past the end. Also returns where a vector that lies wholly past it may read."""
        if not (scales.size % lanes or scales.size % self.panel):
            return scales.load(first, lanes), first
        (active,) = self.kernel.unify(least(scales.size - first, lanes))
        inside = least(first, (scales.size - 1) // lanes * lanes)
        return scales.load(inside, Masked(lanes, active)), inside

    def _line(self, at: Index, scale: Value) -> tuple[Value, Value | None]:
        """The factor and the offset that take a group's integers to its weights."""
        groups = self.weight.groups
        factor = groups.load(at, scale.lanes).cast(INT32).cast(FLOAT32) * scale
        if self.weight.bits == 8:
            return factor, None
        zero = groups.load(at + PANEL, scale.lanes).cast(INT32).cast(FLOAT32)
        return factor, zero * (-1 / ZERO_UNIT) * factor

    def _prefetch(self, output: Index, k: Index) -> None:
        weight, place = self.weight, (output // PANEL, k // GROUP)
        weight.groups.prefetch(weight.steps_at(*place))
        for line in range(weight.lines):
            weight.integers.prefetch(weight.line_at(*place, line))


def _decoded(integers: Value, factor: Value, offset: Value | None) -> Value:
    values = integers.cast(FLOAT32)
    return values * factor if offset is None else fma(values, factor, offset)
