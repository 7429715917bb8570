"""Kernels that keep each float64 as its bits, since iree-compile turns the type into float32."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.cpu.float16 import WithoutFloat16
from firebrick.compile.codegen.values import FLOAT_BITS, Value, mlir_type, select
from firebrick.compile.ir.expressions import FLOAT32, FLOAT64, INT64
from firebrick.compile.iree.standalone import ieee
from firebrick.compile.iree.standalone.ieee import DOUBLE, UINT64

Routine = Callable[..., Value]
"""A float64 operation that takes and gives the bits of its numbers."""

_ARITHMETIC: dict[str, Routine] = {"add": ieee.add, "mul": ieee.multiply, "div": ieee.divide}
_UNARY: dict[str, Routine] = {"math.trunc": ieee.truncate, "math.sqrt": ieee.square_root}
_CASTS: dict[str, Routine] = {
    "extf": ieee.from_single,
    "truncf": ieee.to_single,
    "fptosi": ieee.to_integer,
    "sitofp": ieee.from_signed,
    "uitofp": ieee.from_unsigned,
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def as_bits(dtype: np.dtype) -> np.dtype:
    return UINT64 if dtype == FLOAT64 else dtype


class WithoutFloat64(WithoutFloat16):
    """Arithmetic calls a routine for each lane. Inlined, a series would be too long to compile."""

    _has_calls = False

    def globals(self) -> str:
        return _definitions() if self._has_calls else ""

    def type_of(self, dtype: np.dtype, lanes: int | None = None) -> str:
        return mlir_type(as_bits(dtype), lanes)

    def binary(self, name: str, a: Any, b: Any) -> Value:
        if not any(isinstance(each, Value) and each.dtype == FLOAT64 for each in (a, b)):
            return super().binary(name, a, b)
        a, b = self.unify(a, b)
        if name in _COMPARISONS:
            return ieee.compare(name, a.bitcast(UINT64), b.bitcast(UINT64))
        return a + -b if name == "sub" else self._call(_ARITHMETIC[name], a, b)

    def unary(self, op: str, x: Value) -> Value:
        if x.dtype != FLOAT64:
            return super().unary(op, x)
        match op:
            case "arith.negf":
                return (x.bitcast(UINT64) ^ DOUBLE.sign).bitcast(FLOAT64)
            case "math.absf":
                return (x.bitcast(UINT64) & (DOUBLE.sign - 1)).bitcast(FLOAT64)
            case "math.floor":
                whole = x.unary("math.trunc")
                return select(whole > x, whole - 1, whole)
            case "math.ceil":
                return -(-x).unary("math.floor")
        return self._call(_UNARY[op], x)

    def fused(self, a: Value, b: Value, c: Value) -> Value:
        return a * b + c if a.dtype == FLOAT64 else super().fused(a, b, c)

    def convert(self, op: str, x: Value, dtype: np.dtype) -> Value:
        if op == "bitcast" or FLOAT64 not in (x.dtype, dtype):
            return super().convert(op, x, dtype)
        if op == "extf":
            x = x.bitcast(FLOAT_BITS)
        result = self._call(_CASTS[op], x if x.dtype == FLOAT64 else x.cast(INT64))
        if op == "truncf":
            return result.bitcast(UINT64).cast(FLOAT_BITS).bitcast(FLOAT32)
        return result.bitcast(INT64).cast(dtype) if op == "fptosi" else result

    def _call(self, routine: Routine, *operands: Value) -> Value:
        if (lanes := operands[0].lanes) is not None:
            results = (self._call(routine, *(x.lane(i) for x in operands)) for i in range(lanes))
            names, kind = ", ".join(each.name for each in results), self.type_of(FLOAT64, lanes)
            return self.pure(f"vector.from_elements {names} : {kind}", FLOAT64, lanes)
        self._has_calls = True
        names, types = ", ".join(x.name for x in operands), ", ".join(x.type for x in operands)
        return self.pure(f"func.call @{routine.__name__}({names}) : ({types}) -> i64", FLOAT64)


class _RoutineBuilder(Builder):
    def definition(self, routine: Routine) -> str:
        names = [f"%{name}" for name in inspect.signature(routine).parameters]
        result = routine(*(Value(self, name, UINT64) for name in names))
        signature = f"@{routine.__name__}({', '.join(f'{name}: i64' for name in names)}) -> i64"
        # MLIR and LLVM each have an inliner.
        header = f"func.func private {signature} attributes {{no_inline, llvm.no_inline}}"
        return "\n".join(["", f"{header} {{", *self._lines, f"return {result.name} : i64", "}"])


@cache
def _definitions() -> str:
    routines = (_ARITHMETIC | _UNARY | _CASTS).values()
    return "".join(_RoutineBuilder().definition(routine) for routine in routines)
