"""Typed scalars and vectors whose operators emit MLIR, so that a generator reads as its kernel."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from firebrick.compile.ir.expressions import BOOL, FLOAT16, FLOAT32, INT32, INT64
from firebrick.runtime.sizes import (
    Size,
    UndecidedError,
    maximum,
    minimum,
)

HALF_BITS, FLOAT_BITS = np.dtype(np.uint16), np.dtype(np.uint32)

# For floats, signed integers and unsigned ones; bools count as unsigned.
_BINARY = {
    "add": ("addf", "addi", "addi"),
    "sub": ("subf", "subi", "subi"),
    "mul": ("mulf", "muli", "muli"),
    "div": ("divf", "divsi", "divui"),
    "rem": ("remf", "remsi", "remui"),
    "and": (None, "andi", "andi"),
    "or": (None, "ori", "ori"),
    "xor": (None, "xori", "xori"),
    "shl": (None, "shli", "shli"),
    "shr": (None, "shrsi", "shrui"),
}
_PREDICATES = {
    "eq": ("oeq", "eq", "eq"),
    "ne": ("une", "ne", "ne"),
    **{name: (f"o{name}", f"s{name}", f"u{name}") for name in ("lt", "le", "gt", "ge")},
}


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

    kernel: "Emitter"
    name: str
    dtype: np.dtype
    lanes: int | None = None

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("div"), _operator("div", reflected=True)
    __mod__, __rmod__ = _operator("rem"), _operator("rem", reflected=True)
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
        if (known := self.kernel.widened_from.get((self.name, half))) is not None:
            return known
        return self.kernel.to_float16(self) if half == FLOAT16 else self.kernel.to_bfloat16(self)

    def widened(self, half: np.dtype) -> "Value":
        """The float32 that these bits stand for."""
        if half == FLOAT16:
            wide = self.kernel.from_float16(self)
        else:
            wide = (self.cast(FLOAT_BITS) << 16).bitcast(FLOAT32)
        self.kernel.widened_from[wide.name, half] = self
        return wide

    def rounded(self, half: np.dtype) -> "Value":
        return self.narrowed(half).widened(half)

    def pinned(self) -> "Value":
        """Has it computed here. LLVM would otherwise reorder sums of integers, and spill them."""
        self.kernel.write(f'llvm.call_intrinsic "llvm.fake.use"({self.name}) : ({self.type}) -> ()')
        return self

    def lane(self, index: int) -> "Value":
        if self.lanes is None:
            return self
        element = self.kernel.type_of(self.dtype)
        text = f"vector.extract {self.name}[{index}] : {element} from {self.type}"
        return self.kernel.pure(text, self.dtype)

    def any(self) -> "Value":
        """Whether any lane of a vector of bools is true."""
        return self.kernel.pure(f"vector.reduction <or>, {self.name} : {self.type} into i1", BOOL)

    def shuffle(self, other: "Value", lanes: Iterable[int]) -> "Value":
        """Pick from this vector's lanes followed by the other's."""
        picks = list(lanes)
        text = f"vector.shuffle {self.name}, {other.name} {picks} : {self.type}, {other.type}"
        return self.kernel.pure(text, self.dtype, len(picks))

    def joined(self, other: "Value") -> "Value":
        """This vector's lanes followed by those of another as long."""
        return self.shuffle(other, range(2 * (self.lanes or 1)))

    def halves(self) -> list["Value"]:
        half = (self.lanes or 2) // 2
        return [self.shuffle(self, range(start, start + half)) for start in (0, half)]

    def _convert(self, op: str, dtype: np.dtype) -> "Value":
        return self.kernel.convert(op, self, dtype)


Index = Value | int
"""An int may also be a free size, which a kernel computes when it starts."""


class Masked(int):
    """The lanes of a vector at the end of a free axis, where only the first `active` are inside."""

    active: Value

    def __new__(cls, lanes: int, active: Value) -> "Masked":
        masked = super().__new__(cls, lanes)
        masked.active = active
        return masked

    @property
    def mask(self) -> Value:
        lanes = self.active.kernel.constant(range(self), INT32, int(self))
        return lanes < self.active.cast(INT32)


def select(condition: Value, yes: Any, no: Any) -> Value:
    yes, no = condition.kernel.unify(yes, no, lanes=condition.lanes)
    condition = condition.broadcast(yes.lanes)
    text = f"arith.select {condition.name}, {yes.name}, {no.name} : {condition.type}, {yes.type}"
    return condition.kernel.pure(text, yes.dtype, yes.lanes)


def vector_of(values: Sequence[Value]) -> Value:
    kernel, dtype, names = values[0].kernel, values[0].dtype, ", ".join(x.name for x in values)
    text = f"vector.from_elements {names} : {kernel.type_of(dtype, len(values))}"
    return kernel.pure(text, dtype, len(values))


def fma(a: Value, b: Any, c: Any) -> Value:
    """a * b + c, in one instruction where the target has it."""
    a, b, c = a.kernel.unify(a, b, c)
    return a.kernel.fused(a, b, c) if a.is_float else a * b + c


def least(a: Index, b: Index) -> Index:
    if isinstance(a, Value) or isinstance(b, Value):
        return select(a < b, a, b)  # type: ignore[arg-type]
    return minimum(a, b)


def greatest(a: Index, b: Index) -> Index:
    if isinstance(a, Value) or isinstance(b, Value):
        return select(a > b, a, b)  # type: ignore[arg-type]
    return maximum(a, b)


class Carried(list[Value]):
    """The values that a loop carries between iterations. After the loop, they are its results."""

    def update(self, values: Iterable[Value]) -> None:
        self[:] = [new.broadcast(old.lanes) for old, new in zip(self, list(values), strict=True)]


class Emitter:
    """Writes the instructions and the control flow of one function body, and names their values."""

    keeps_denormals = False  # on a CPU, IREE flushes them to zero

    def __init__(self) -> None:
        # The 16 bits that each float32 was widened from, so that narrowing it again costs nothing.
        self.widened_from: dict[tuple[str, np.dtype], Value] = {}
        self._lines: list[str] = []
        self._names = (f"%v{number}" for number in itertools.count())
        self._scopes: list[dict[str, str]] = [{}]

    def type_of(self, dtype: np.dtype, lanes: int | None = None) -> str:
        return mlir_type(dtype, lanes)

    def write(self, line: str) -> None:
        self._lines.append(line)

    def define(self, text: str, dtype: np.dtype, lanes: int | None = None) -> Value:
        self.write(f"{(name := next(self._names))} = {text}")
        return Value(self, name, dtype, lanes)

    def pure(self, text: str, dtype: np.dtype, lanes: int | None = None) -> Value:
        """Like `define`, but reuses an equal operation that is in scope."""
        name = next((scope[text] for scope in self._scopes if text in scope), None)
        if name is None:
            name = self._scopes[-1][text] = self.define(text, dtype).name
        return Value(self, name, dtype, lanes)

    def constant(self, value: Any, dtype: np.dtype, lanes: int | None = None) -> Value:
        """A number, a free size, or a sequence with a number for each lane."""
        if isinstance(value, Size):
            return self.free_size(value).cast(dtype).broadcast(lanes)
        if isinstance(value, Sequence):
            literal = f"[{', '.join(_literal(each, dtype) for each in value)}]"
        else:
            literal = _literal(value, dtype)
        if lanes is not None:
            literal = f"dense<{literal}>"
        suffix = "" if dtype == BOOL and lanes is None else f" : {self.type_of(dtype, lanes)}"
        return self.pure(f"arith.constant {literal}{suffix}", dtype, lanes)

    def free_size(self, size: Size) -> Value:
        raise UndecidedError(f"this format has only fixed shapes, and {size} is free")

    def size(self, size: Index) -> Index:
        """A free size as a value, which can be compared. Anything else stays as it is."""
        return self.free_size(size) if isinstance(size, Size) else size

    def index(self, at: Index) -> str:
        if isinstance(at := self.size(at), int):
            return self.pure(f"arith.constant {at} : index", INT64).name
        return self.pure(f"arith.index_cast {at.name} : i64 to index", INT64).name

    def unify(self, *operands: Any, lanes: int | None = None) -> list[Value]:
        """Give values and Python numbers one type."""
        values = [each for each in operands if isinstance(each, Value)]
        if len(dtypes := {value.dtype for value in values} or {INT64}) > 1:
            raise TypeError(f"operands of different dtypes: {dtypes}")
        (dtype,) = dtypes
        lanes = next((value.lanes for value in values if value.lanes), lanes)
        return [
            each.broadcast(lanes) if isinstance(each, Value) else self.constant(each, dtype, lanes)
            for each in operands
        ]

    def unary(self, op: str, x: Value) -> Value:
        return self.pure(f"{op} {x.name} : {x.type}", x.dtype, x.lanes)

    def convert(self, op: str, x: Value, dtype: np.dtype) -> Value:
        """`op` is one of the arith dialect's casts."""
        if (target := self.type_of(dtype, x.lanes)) == x.type:
            return Value(self, x.name, dtype, x.lanes)
        return self.pure(f"arith.{op} {x.name} : {x.type} to {target}", dtype, x.lanes)

    def fused(self, a: Value, b: Value, c: Value) -> Value:
        if a.lanes is None:
            return a * b + c
        return self.pure(f"vector.fma {a.name}, {b.name}, {c.name} : {a.type}", a.dtype, a.lanes)

    def to_bfloat16(self, x: Value) -> Value:
        bits = x.bitcast(FLOAT_BITS)
        top = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
        return select(x.ne(x), 0x7FC0, top).cast(HALF_BITS)

    def to_float16(self, x: Value) -> Value:
        return x.cast(FLOAT16).bitcast(HALF_BITS)

    def from_float16(self, bits: Value) -> Value:
        return bits.bitcast(FLOAT16).cast(FLOAT32)

    def binary(self, name: str, a: Any, b: Any) -> Value:
        if name in ("add", "mul"):
            value, other = (a, b) if isinstance(a, Value) else (b, a)
            if isinstance(other, int) and other == (name == "mul") and not value.is_float:
                return value
        a, b = self.unify(a, b)
        kind = {"f": 0, "i": 1}.get(a.dtype.kind, 2)
        operands = f"{a.name}, {b.name} : {a.type}"
        if name in _PREDICATES:
            op = "arith.cmpf" if a.is_float else "arith.cmpi"
            return self.pure(f"{op} {_PREDICATES[name][kind]}, {operands}", BOOL, a.lanes)
        return self.pure(f"arith.{_BINARY[name][kind]} {operands}", a.dtype, a.lanes)

    @contextmanager
    def loop(
        self, start: Index, stop: Index, step: Index = 1, carry: Sequence[Value] = ()
    ) -> Iterator[tuple[Index, Carried]]:
        if all(isinstance(x, int) for x in (start, stop, step)) and start < stop <= start + step:
            yield start, Carried(carry)
            return
        first, last, stride = self.unify(start, stop, step)
        with self._repeating(first, last, stride, carry) as iteration:
            yield iteration

    @contextmanager
    def _repeating(
        self, first: Value, last: Value, stride: Value, carry: Sequence[Value]
    ) -> Iterator[tuple[Value, Carried]]:
        counter, result = Value(self, next(self._names), first.dtype), next(self._names)
        carried = Carried(Value(self, next(self._names), c.dtype, c.lanes) for c in carry)
        header = f"scf.for {counter.name} = {first.name} to {last.name} step {stride.name}"
        types = ", ".join(value.type for value in carry)
        if carry:
            pairs = ", ".join(f"{a.name} = {b.name}" for a, b in zip(carried, carry, strict=True))
            header = f"{result}:{len(carry)} = {header} iter_args({pairs}) -> ({types})"
        with self._region(f"{header} : {counter.type}"):
            yield counter, carried
            if carry:
                self.write(f"scf.yield {', '.join(value.name for value in carried)} : {types}")
        carried[:] = [Value(self, f"{result}#{i}", c.dtype, c.lanes) for i, c in enumerate(carry)]

    def each(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
        """A loop that carries nothing, as a `for` whose body Python runs once, or never."""
        if not (isinstance(start, int) and isinstance(stop, int) and start >= stop):
            with self.loop(start, stop, step) as (counter, _):
                yield counter

    def when(self, condition: Value | bool) -> Iterator[None]:
        """A branch, as a `for` whose body Python runs once, or never."""
        if isinstance(condition, Value):
            with self._branch(condition):
                yield
        elif condition:
            yield

    def _branch(self, condition: Value) -> AbstractContextManager[None]:
        return self._region(f"scf.if {condition.name}")

    @contextmanager
    def _region(self, header: str) -> Iterator[None]:
        with self._block(f"{header} {{"):
            yield
        self.write("}")

    @contextmanager
    def _block(self, opening: str) -> Iterator[None]:
        """What is computed inside is not reused after it."""
        self.write(opening)
        self._scopes.append({})
        yield
        self._scopes.pop()


def _literal(value: Any, dtype: np.dtype) -> str:
    if dtype == BOOL:
        return "true" if value else "false"
    bits = 8 * dtype.itemsize
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return hex(np.array(value, dtype).view(f"uint{bits}").item())
    return str((int(value) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))
