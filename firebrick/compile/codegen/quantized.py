"""Reads a weight that is quantized in groups, from the layout that a brick stores it in."""

from dataclasses import dataclass

import numpy as np

from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value
from firebrick.compile.ir.expressions import FLOAT32, INT64
from firebrick.compile.ir.kernel import QuantizedMatmul
from firebrick.runtime.format.quantized import GROUP, PANEL, RUN, ZERO_UNIT
from firebrick.runtime.sizes import ceil_div

LINE = PANEL * RUN  # bytes with one run of inputs for each output of a panel


@dataclass(frozen=True)
class QuantizedWeight:
    integers: MemRef
    groups: MemRef
    scale: MemRef
    input_scale: MemRef

    @staticmethod
    def of(memories: MemRefs, main_op: QuantizedMatmul) -> "QuantizedWeight":
        return QuantizedWeight(*(memories[x.buffer] for x in main_op.parts))

    @property
    def bits(self) -> int:
        return 4 if self.integers.dtype == np.uint8 else 8

    @property
    def lines(self) -> int:
        """Of one group of one panel. With 4 bits, a line holds two runs, half a group apart."""
        return GROUP // RUN * self.bits // 8

    @property
    def group_count(self) -> int:
        return ceil_div(self.input_scale.size, GROUP)

    def line_at(self, panel: Index, group: Index, line: Index = 0) -> Index:
        return ((panel * self.group_count + group) * self.lines + line) * LINE

    def steps_at(self, panel: Index, group: Index) -> Index:
        """Where the panel's steps lie in `groups`. With 4 bits, its zero points follow them."""
        return (panel * self.group_count + group) * (PANEL * 8 // self.bits)

    def element(self, output: Index, k: Index) -> Value:
        output, k = self.integers.kernel.unify(output, k)
        panel, column, group, run = output // PANEL, output % PANEL, k // GROUP, k % GROUP // RUN
        at = self.line_at(panel, group, run % self.lines) + column * RUN + k % RUN
        byte, steps = self.integers.load(at), self.steps_at(panel, group) + column
        value = byte.cast(FLOAT32)
        if self.bits == 4:
            zero = self.groups.load(steps + PANEL).cast(FLOAT32) / ZERO_UNIT
            value = (byte.cast(INT64) >> run // self.lines * 4 & 15).cast(FLOAT32) - zero
        step = self.groups.load(steps).cast(FLOAT32)
        return value * step * self.scale.load(output) * self.input_scale.load(k)
