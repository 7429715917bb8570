"""Reads a weight that is quantized in groups, from the layout that a brick stores it in."""

from dataclasses import dataclass

import numpy as np

from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index
from firebrick.compile.ir.kernel import QuantizedMatmul
from firebrick.runtime.format.quantized import GROUP, PANEL, RUN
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
