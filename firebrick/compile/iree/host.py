"""Writes the code that runs on the host between dispatches: arithmetic on sizes, and checks."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial, reduce

from firebrick.compile.ir.affine import Shape
from firebrick.runtime.execution.shapes import Axis
from firebrick.runtime.manifest import FreeDim
from firebrick.runtime.sizes import Dim, Factor, Size

# IREE's status codes.
INVALID_ARGUMENT, OUT_OF_RANGE = 3, 11


def quoted(text: str) -> str:
    plain = range(ord(" "), ord("~") + 1)
    escaped = (chr(b) if b in plain and b not in b'"\\' else f"\\{b:02X}" for b in text.encode())
    return f'"{"".join(escaped)}"'


class HostWriter:
    """The body of one function. A value is its name, and an integer's type is `index`."""

    def __init__(self) -> None:
        self._constants: dict[int, str] = {}
        self._lines: list[str] = []
        self._names = (f"%v{number}" for number in itertools.count())
        self._table: list[str] = []

    def body(self) -> list[str]:
        constants = [f"{name} = arith.constant {n} : index" for n, name in self._constants.items()]
        return constants + self._lines

    def constant(self, value: int) -> str:
        return self._constants.setdefault(value, f"%c{value}")

    def write(self, line: str) -> None:
        self._lines.append(line)

    def define(self, text: str) -> str:
        self._lines.append(f"{(name := next(self._names))} = {text}")
        return name

    def compute(self, op: str, a: str, b: str) -> str:
        return self.define(f"arith.{op} {a}, {b} : index")

    def fail_if(self, flag: str, kind: str, code: int, message: str) -> None:
        """Ends the call with a status if `flag`, an integer of type `kind`, is 1."""
        wide = self.define(f"arith.extui {flag} : {kind} to i32")
        number = self.define(f"arith.constant {code} : i32")
        status = self.define(f"arith.muli {wide}, {number} : i32")
        self.write(f"util.status.check_ok {status}, {quoted(message)}")

    def find_dims(
        self, dims: Sequence[FreeDim], shapes: Sequence[Shape], length_of: Callable[[int, int], str]
    ) -> list[str]:
        """Takes each dimension from the first axis that has it, and returns the table as i64.

        `length_of` takes the numbers of an input and of its axis. A dimension is kept in its range,
        so the caller must then refuse every axis whose length is not its `size`.
        """
        found: dict[int, str] = {}
        for number, shape in enumerate(shapes):
            for position, (_, lengths, dim) in enumerate(map(Axis.of, shape)):
                if dim and dim.slot not in found:
                    value = length_of(number, position)
                    for op, operand in (
                        ("maxsi", lengths[0]),
                        ("minsi", lengths[-1]),
                        ("subi", lengths[0]),
                        ("divsi", lengths.step),
                        ("addi", dim.low),
                    ):
                        value = self.compute(op, value, self.constant(operand))
                    found[dim.slot] = value
        self._table = [found.get(n) or self.constant(dim["min"]) for n, dim in enumerate(dims)]
        return [self.define(f"arith.index_cast {value} : index to i64") for value in self._table]

    def size(self, size: int, value_of: Callable[[Dim], str] | None = None) -> str:
        """Computes a size that may be free, by default from what `find_dims` found."""
        if not isinstance(size, Size):
            return self.constant(size)

        def factor(each: Factor) -> str:
            if isinstance(each, Dim):
                return value_of(each) if value_of else self._table[each.slot]
            first, *divisor = (self.size(operand, value_of) for operand in each)
            if not divisor:
                return self.compute("maxsi", first, self.constant(0))
            return self.compute("divsi", first, self.compute("maxsi", divisor[0], self.constant(1)))

        terms = (
            reduce(partial(self.compute, "muli"), map(factor, factors), self.constant(number))
            for factors, number in size.terms
        )
        return reduce(partial(self.compute, "addi"), terms)
