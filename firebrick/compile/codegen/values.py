"""The scalars and vectors that a kernel computes with."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from firebrick.compile.ir.expressions import BOOL, FLOAT16, FLOAT32, INT32, INT64

if TYPE_CHECKING:
    from firebrick.compile.codegen.builder import Builder

HALF_BITS, FLOAT_BITS = np.dtype(np.uint16), np.dtype(np.uint32)


def mlir_type(dtype: np.dtype, lanes: int | None = None) -> str:
    element = "i1" if dtype == BOOL else f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"
    return element if lanes is None else f"vector<{lanes}x{element}>"


def _operator(name: str, *, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def method(self: "Value", other: Any) -> "Value":
        return self.kernel.binary(name, *((other, self) if reflected else (self, other)))

    return method


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar, or a vector of `lanes`. Operators broadcast, and `//` and `%` truncate."""

    kernel: "Builder"
    name: str
    dtype: np.dtype
    lanes: int | None = None

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __floordiv__, __mod__ = _operator("div"), _operator("rem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> "Value":
        return self.unary("arith.negf") if self.is_float else 0 - self

    def __invert__(self) -> "Value":
        return self ^ (True if self.dtype == BOOL else -1)

    def __abs__(self) -> "Value":
        return self.unary("math.absf") if self.is_float else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is built; use select or when")

    @property
    def type(self) -> str:
        return self.kernel.type_of(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def unary(self, op: str) -> "Value":
        return self.kernel.unary(op, self)

    def broadcast(self, lanes: int | None) -> "Value":
        if lanes == self.lanes:
            return self
        target = self.kernel.type_of(self.dtype, lanes)
        text = f"vector.broadcast {self.name} : {self.type} to {target}"
        return self.kernel.pure(text, self.dtype, lanes)

    def cast(self, dtype: np.dtype) -> "Value":
        """As in C, but a float that no integer can hold gives the lowest one, as torch does."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.ne(0)
        grows, signed = dtype.itemsize > self.dtype.itemsize, self.dtype.kind == "i"
        if self.is_float and dtype.kind == "f":
            return self._convert("extf" if grows else "truncf", dtype)
        if self.is_float:
            wide = INT64 if dtype.itemsize == 8 else INT32
            lowest = float(np.iinfo(wide).min)
            return select(abs(self) < -lowest, self, lowest)._convert("fptosi", wide).cast(dtype)
        if dtype.kind == "f":
            return self._convert("sitofp" if signed else "uitofp", dtype)
        if grows or self.dtype == BOOL:
            return self._convert("extsi" if signed else "extui", dtype)
        return self._convert("trunci", dtype)

    def bitcast(self, dtype: np.dtype) -> "Value":
        return self._convert("bitcast", dtype)

    def reinterpreted(self, dtype: np.dtype) -> "Value":
        """A vector's bytes, as lanes of another width."""
        lanes = (self.lanes or 1) * self.dtype.itemsize // dtype.itemsize
        text = f"vector.bitcast {self.name} : {self.type} to {self.kernel.type_of(dtype, lanes)}"
        return self.kernel.pure(text, dtype, lanes)

    def narrowed(self, half: np.dtype) -> "Value":
        """The bits of the nearest value of a 16-bit type, with ties to even."""
        if (known := self.kernel.origins.get((self.name, half))) is not None:
            return known
        if half == FLOAT16:
            return self.kernel.to_float16(self)
        bits = self.bitcast(FLOAT_BITS)
        top = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
        return select(self.ne(self), 0x7FC0, top).cast(HALF_BITS)

    def widened(self, half: np.dtype) -> "Value":
        """The float32 that these bits stand for."""
        if half == FLOAT16:
            wide = self.kernel.from_float16(self)
        else:
            wide = (self.cast(FLOAT_BITS) << 16).bitcast(FLOAT32)
        self.kernel.origins[wide.name, half] = self
        return wide

    def rounded(self, half: np.dtype) -> "Value":
        return self.narrowed(half).widened(half)

    def lane(self, index: int) -> "Value":
        if self.lanes is None:
            return self
        element = self.kernel.type_of(self.dtype)
        text = f"vector.extract {self.name}[{index}] : {element} from {self.type}"
        return self.kernel.pure(text, self.dtype)

    def shuffle(self, other: "Value", lanes: Iterable[int]) -> "Value":
        """Pick from this vector's lanes followed by the other's."""
        picks = list(lanes)
        text = f"vector.shuffle {self.name}, {other.name} {picks} : {self.type}, {other.type}"
        return self.kernel.pure(text, self.dtype, len(picks))

    def _convert(self, op: str, dtype: np.dtype) -> "Value":
        return self.kernel.convert(op, self, dtype)


Index = Value | int


def select(condition: Value, yes: Any, no: Any) -> Value:
    yes, no = condition.kernel.unify(yes, no, lanes=condition.lanes)
    condition = condition.broadcast(yes.lanes)
    text = f"arith.select {condition.name}, {yes.name}, {no.name} : {condition.type}, {yes.type}"
    return condition.kernel.pure(text, yes.dtype, yes.lanes)


def fma(a: Value, b: Any, c: Any) -> Value:
    """a * b + c, in one instruction where the target has it."""
    a, b, c = a.kernel.unify(a, b, c)
    return a.kernel.fused(a, b, c) if a.is_float else a * b + c


def least(a: Index, b: Index) -> Index:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return select(a < b, a, b)  # type: ignore[arg-type]
