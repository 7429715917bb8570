"""The matrices of F(outputs, taps), which correlates along one axis in few multiplications.

With a window d of outputs + taps - 1 values, y = A' (G w * B' d). G and A evaluate polynomials at a
few points and at infinity, and B interpolates their product (Lavin and Gray, 2016).
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from firebrick.compile.ir.kernel import Matrix

# By the number of multiplications. With six, these points give a third of the rounding error of the
# usual 0, 1, -1, 2 and -2, and under twice that of a plain sum.
POINTS = {
    4: [Fraction(each) for each in ("0", "1", "-1")],
    5: [Fraction(each) for each in ("1/3", "-1/3", "4/3", "-4/3")],
    6: [Fraction(each) for each in ("0", "2/3", "-2/3", "3/2", "-3/2")],
}


@dataclass(frozen=True)
class ToomCook:
    """Each of its matrices has a row for each of the `planes`."""

    taps: int
    planes: int

    @property
    def outputs(self) -> int:
        return self.planes - self.taps + 1

    @property
    def of_window(self) -> Matrix:
        """B'"""
        points = POINTS[self.planes]
        rows = [[*_with_roots(q for q in points if q != p), Fraction(0)] for p in points]
        return _floats([*rows, _with_roots(points)])

    @property
    def of_filter(self) -> Matrix:
        """G, which also has the divisors of the interpolation."""
        points = POINTS[self.planes]
        divisors = [*(math.prod(p - q for q in points if q != p) for p in points), 1]
        pairs = zip(self._evaluation(self.taps), divisors, strict=True)
        return _floats([each / divisor for each in row] for row, divisor in pairs)

    @property
    def of_tile(self) -> Matrix:
        """A"""
        return _floats(self._evaluation(self.outputs))

    def _evaluation(self, terms: int) -> list[list[Fraction]]:
        at_infinity = [Fraction(power == terms - 1) for power in range(terms)]
        return [*([p**power for power in range(terms)] for p in POINTS[self.planes]), at_infinity]


def transposed(matrix: Matrix) -> Matrix:
    return tuple(zip(*matrix, strict=True))


def _with_roots(roots: Iterable[Fraction]) -> list[Fraction]:
    """The coefficients of the product of all x - root, from the constant up."""
    return list(np.polynomial.polynomial.polyfromroots(np.array(list(roots), object)))


def _floats(rows: Iterable[Iterable[Fraction | int]]) -> Matrix:
    return tuple(tuple(map(float, row)) for row in rows)
