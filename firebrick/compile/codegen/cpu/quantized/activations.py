"""Rounds rows of activations to int8 in groups, on a workgroup's own stack."""

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.iteration import vectors
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.values import Index, Value, fma, greatest
from firebrick.compile.ir.expressions import FLOAT32, INT32
from firebrick.runtime.format.quantized import GROUP, LARGEST, LEAST_PEAK, RUN
from firebrick.runtime.sizes import ceil_div

_WHOLE = np.float32(1.5 * 2**23)  # a sum with it has the nearest integer in its low bits
_EVEN_THEN_ODD = [first + n for first in range(0, GROUP, RUN) for n in (0, 2, 1, 3)]


class Activations:
    """Each group of each row has its words, its step, and the sum of its rounded values."""

    def __init__(self, kernel: Builder, rows: int, k_size: int, word: np.dtype) -> None:
        self._kernel, self._k_size, self._word = kernel, k_size, word
        self._groups = ceil_div(k_size, GROUP)
        self._integers = kernel.stack(word, rows * self._groups * GROUP)
        self._numbers = kernel.stack(FLOAT32, rows * self._groups * 2)

    @staticmethod
    def row_bytes(k_size: int, word: np.dtype) -> int:
        return ceil_div(k_size, GROUP) * (GROUP * word.itemsize + 8)

    def fill(self, row: Index, source: MemRef, start: Index, scale: MemRef, zero: float) -> None:
        """Takes a row from `source`, times `scale`. Its sums are stored times `-zero`."""
        kernel = self._kernel
        for k, lanes in vectors(kernel, 0, self._k_size, self._k_size, GROUP):
            values = source.load(start + k, lanes or 1) * scale.load(k, lanes or 1)
            if lanes != GROUP:
                picks = (min(lane, values.lanes or 1) for lane in range(GROUP))
                values = values.shuffle(kernel.constant(0, FLOAT32, 1), picks)
            self._round(row * self._groups + k // GROUP, values, zero)

    def _round(self, at: Index, values: Value, zero: float) -> None:
        # As integers, NaN's bits are the largest, so it reaches the step and then the result.
        sizes = _reduced("maxsi", abs(values).bitcast(INT32))
        least = int(np.float32(LEAST_PEAK).view(INT32))
        peak = self._kernel.unify(greatest(sizes, least))[0].bitcast(FLOAT32)
        bits = fma(values, LARGEST / peak, _WHOLE).bitcast(INT32)
        integers, step = bits.cast(self._word), peak * (1 / LARGEST)
        if self._word.itemsize == 2:
            integers = integers.shuffle(integers, _EVEN_THEN_ODD)
        self._integers.store(at * GROUP, integers)
        self._numbers.store(2 * at, step)
        if zero:
            total = _reduced("add", bits) - GROUP * int(_WHOLE.view(INT32))
            self._numbers.store(2 * at + 1, total.cast(FLOAT32) * (step * -zero))

    def word(self, row: Index, group: Index, number: int, lanes: int) -> Value:
        count = RUN // self._word.itemsize
        word = self._integers.load((row * self._groups + group) * GROUP + number * count, count)
        return word.reinterpreted(INT32).lane(0).broadcast(lanes).reinterpreted(self._word)

    def step(self, row: Index, group: Index) -> Value:
        return self._numbers.load(2 * (row * self._groups + group))

    def total(self, row: Index, group: Index) -> Value:
        return self._numbers.load(2 * (row * self._groups + group) + 1)


def _reduced(kind: str, x: Value) -> Value:
    text = f"vector.reduction <{kind}>, {x.name} : {x.type} into {x.kernel.type_of(x.dtype)}"
    return x.kernel.pure(text, x.dtype)
