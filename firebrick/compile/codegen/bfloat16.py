"""The instructions with which a CPU multiplies bfloat16, and rounds to it."""

from dataclasses import dataclass

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.values import HALF_BITS, Value
from firebrick.compile.ir.expressions import BFLOAT16, FLOAT32


@dataclass(frozen=True)
class Dot:
    """An instruction that adds to each of `lanes` float32 the dot product of two bfloat16 pairs.

    Its names are LLVM's. A CPU that has one also has an instruction that rounds a register.
    """

    intrinsic: str
    lanes: int
    rounds_two: str | None = None  # an intrinsic that rounds two registers into one

    def multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        """Each int32 lane of `a` and `b` holds a pair."""
        kernel, pairs = a.kernel, _type(2 * self.lanes)
        left, right = (
            kernel.pure(f"vector.bitcast {x.name} : {x.type} to {pairs}", BFLOAT16).name
            for x in (a, b)
        )
        call = f'llvm.call_intrinsic "{self.intrinsic}"({total.name}, {left}, {right})'
        types = f"({total.type}, {pairs}, {pairs}) -> {total.type}"
        return kernel.pure(f"{call} : {types}", FLOAT32, self.lanes)

    def narrowed(self, x: Value) -> Value:
        """The bits of the nearest bfloat16, for a vector that fills one or two registers."""
        kernel, lanes = x.kernel, x.lanes or 1
        text = f"llvm.fptrunc {x.name} : {x.type} to {_type(lanes)}"
        if self.rounds_two and lanes > self.lanes:
            low, high = x.halves()
            call = f'llvm.call_intrinsic "{self.rounds_two}"({high.name}, {low.name})'
            text = f"{call} : ({low.type}, {low.type}) -> {_type(lanes)}"
        rounded, bits = kernel.pure(text, BFLOAT16).name, kernel.type_of(HALF_BITS, lanes)
        return kernel.pure(f"arith.bitcast {rounded} : {_type(lanes)} to {bits}", HALF_BITS, lanes)


def _type(lanes: int) -> str:
    return f"vector<{lanes}xbf16>"


class WithBfloat16(Builder):
    """A kernel for a CPU that has `dot`."""

    def __init__(self, dot: Dot) -> None:
        super().__init__()
        self.dot = dot

    def to_bfloat16(self, x: Value) -> Value:
        registers, rest = divmod(x.lanes or 1, self.dot.lanes)
        if rest or registers.bit_count() != 1:
            return super().to_bfloat16(x)
        if registers <= 2:
            return self.dot.narrowed(x)
        low, high = map(self.to_bfloat16, x.halves())
        return low.joined(high)
