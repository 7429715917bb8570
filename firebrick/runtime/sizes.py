"""Sizes that are known only at run time, as polynomials over a call's free dimensions.

A size is an `int` or a `Size`, and arithmetic mixes them. `==` asks whether two are equal in every
call, so `if size % 4` means "not always a multiple of 4". `<` and the like answer only if every
call gives the same answer, and raise `UndecidedError` otherwise: a heuristic should compare
`bound(size)`, and a rule that must hold should ask `always`.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

# Up to this many combinations of dimensions are tried to find a size's exact range.
_MOST_COMBINATIONS = 1 << 20
_CACHED = 1 << 14


class UndecidedError(NotImplementedError):
    """The answer depends on sizes that are known only at run time."""


class Dim(NamedTuple):
    """A free dimension from `low` to `high`. A call's table of sizes has its value at `slot`."""

    name: str
    low: int
    high: int
    slot: int


def _is_written_alike(a: Any, b: Any) -> bool:
    """Equal values would not do for factors, as finding those compares factors in turn."""
    return type(a) is type(b) and list(map(_terms, a)) == list(map(_terms, b))


class Quotient(NamedTuple):
    """`dividend // divisor`. Neither is negative, and a divisor of 0 counts as 1."""

    dividend: int
    divisor: int
    __eq__, __ne__, __hash__ = _is_written_alike, object.__ne__, tuple.__hash__  # type: ignore


class Positive(NamedTuple):
    """`max(operand, 0)`, from which every minimum and maximum is made."""

    operand: int
    __eq__, __ne__, __hash__ = _is_written_alike, object.__ne__, tuple.__hash__  # type: ignore


Factor = Dim | Quotient | Positive
"""No factor is ever negative."""
Terms = tuple[tuple[tuple[Factor, ...], int], ...]
"""Products of factors with their coefficients, the highest degree first."""


def _arithmetic(function: Callable[[int, int], Any], *, reflected: bool = False) -> Any:
    def method(self: "Size", other: Any) -> Any:
        if not isinstance(other, int | np.integer | Size):
            return NotImplemented
        other = other if isinstance(other, Size) else int(other)
        return function(other, self) if reflected else function(self, other)

    return method


def _comparison(holds: Callable[[int, int], bool]) -> Any:
    def decide(a: int, b: int) -> bool:
        first, last = (holds(end, 0) for end in limits(a - b))
        if first != last:
            raise UndecidedError(f"it compares {a} with {b}, which depends on the call's sizes")
        return first

    return _arithmetic(decide)


# A shape holds both kinds of size, so type checkers take this one for an int too.
if TYPE_CHECKING:
    _Number = int
else:
    _Number = object


class Size(_Number):
    """A size that differs between calls. Start from `Size.of(dim)`."""

    terms: Terms
    _samples: tuple[int, ...]  # its values in a few calls, which tell most sizes apart at once
    __array_ufunc__ = None  # numpy's scalars then leave arithmetic to this class

    @staticmethod
    def of(dim: Dim) -> int:
        return _polynomial({(dim,): 1})

    __add__ = __radd__ = _arithmetic(lambda a, b: _sum(a, b))  # type: ignore[has-type]
    __mul__ = __rmul__ = _arithmetic(lambda a, b: _product(a, b))  # type: ignore[has-type]
    __sub__ = _arithmetic(lambda a, b: a + -b)
    __rsub__ = _arithmetic(lambda a, b: a + -b, reflected=True)
    __floordiv__ = _arithmetic(lambda a, b: _quotient(a, b))  # type: ignore[has-type]
    __rfloordiv__ = _arithmetic(lambda a, b: _quotient(b, a))  # type: ignore[has-type]
    __mod__ = _arithmetic(lambda a, b: a - a // b * b)
    __rmod__ = _arithmetic(lambda a, b: a - a // b * b, reflected=True)
    __divmod__ = _arithmetic(lambda a, b: (a // b, a % b))
    __rdivmod__ = _arithmetic(lambda a, b: (a // b, a % b), reflected=True)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __neg__(self) -> int:
        return _product(self, -1)

    def __abs__(self) -> int:
        return maximum(self, -self)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Size) or self._samples != other._samples:
            return False
        if self.terms == other.terms:
            return True
        # Caches outlive a program, and must never hand it a size with another's dimensions.
        if _dims(self.terms) != _dims(other.terms):
            return False
        return _limits(_difference(self.terms, other.terms)) == (0, 0)

    def __hash__(self) -> int:
        return hash(self._samples)

    def __index__(self) -> int:
        raise UndecidedError(f"it needs a fixed size, and {self} is free")

    def __repr__(self) -> str:
        match self.terms[0]:
            case (Positive(Size(terms=[one, ((), limit)])),), -1 if self.terms[1:] == (one,):
                return f"min({_polynomial(dict([one]))}, {-limit})"
            case (Quotient(Size() as a, int(b)),), n if n == -b and self.terms[1:] == a.terms:
                return f"({_operand(a)} % {b})"
        words = []
        for factors, coefficient in self.terms:
            number = [str(abs(coefficient))] if abs(coefficient) != 1 or not factors else []
            words += ["-" if coefficient < 0 else "+", "*".join(number + list(map(_text, factors)))]
        return " ".join(words[1:]) if words[0] == "+" else "-" + " ".join(words[1:])


def is_free(*sizes: Any) -> bool:
    """Whether any of them differs between calls."""
    return any(isinstance(size, Size) for size in sizes)


def limits(size: int) -> tuple[int, int]:
    """The least and the greatest value in any call, or a wider range if those are hard to find."""
    return _limits(size.terms) if isinstance(size, Size) else (size, size)


def bound(size: int) -> int:
    """The greatest value in any call."""
    return limits(size)[1]


def bounds(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(bound, shape))


def typical(size: int) -> int:
    """Its value with each dimension midway in its range, on a scale of ratios.

    It is for a choice that a small call and a large one would make differently.
    """
    return evaluate(size, {dim.slot: math.isqrt(dim.low * dim.high) for dim in dims_of(size)})


def always(a: int, holds: Callable[[int, int], bool], b: int) -> bool:
    """Whether `holds`, an order such as `operator.le`, is true of the two in every call."""
    return all(holds(end, 0) for end in limits(a - b))


def maximum(a: int, b: int) -> int:
    return b + _positive(a - b)


def minimum(a: int, b: int) -> int:
    return a - _positive(a - b)


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b if is_free(a, b) else -(-a // b)


def multiple_of(size: int) -> int:
    """The largest number that is known to divide the size in every call."""
    return math.gcd(*(coefficient for _, coefficient in _terms(size)))


def dims_of(*sizes: Any) -> list[Dim]:
    """The dimensions that these depend on, in the order of their slots."""
    found = {dim for size in sizes if isinstance(size, Size) for dim in _dims(size.terms)}
    return sorted(found, key=lambda dim: dim.slot)


def evaluate(size: int, table: Sequence[Any] | Mapping[int, Any]) -> Any:
    """Its value in one call. `table` has each slot's value: a number, an array or a size."""
    return _value(_terms(size), table)


def encode(size: int) -> Any:
    """As JSON: a number, or a list of terms, each a coefficient followed by its factors."""
    if not isinstance(size, Size):
        return size
    return [[coefficient, *map(_encoded, factors)] for factors, coefficient in size.terms]


def decode(data: Any) -> int:
    if isinstance(data, int):
        return data
    return _polynomial({tuple(sorted(map(_decoded, own), key=_rank)): n for n, *own in data})


def _encoded(factor: Factor) -> list[Any]:
    if isinstance(factor, Dim):
        return ["dim", *factor]
    return ["quotient" if isinstance(factor, Quotient) else "positive", *map(encode, factor)]


def _decoded(data: Sequence[Any]) -> Factor:
    kind, *parts = data
    if kind == "dim":
        return Dim(*parts)
    return (Quotient if kind == "quotient" else Positive)(*map(decode, parts))


def _text(factor: Factor) -> str:
    if isinstance(factor, Dim):
        return factor.name
    if isinstance(factor, Positive):
        return f"max({factor.operand}, 0)"
    return f"({_operand(factor.dividend)} // {_operand(factor.divisor)})"


def _operand(size: int) -> str:
    return f"({size})" if " " in str(size) or "*" in str(size) else str(size)


def _terms(size: int) -> Terms:
    return size.terms if isinstance(size, Size) else (((), size),) if size else ()


@lru_cache(_CACHED)
def _rank(factor: Factor) -> tuple[int, str]:
    return factor.slot if isinstance(factor, Dim) else -1, repr(factor)


def _ordered(coefficients: Mapping[tuple[Factor, ...], int]) -> Terms:
    """Graded lexicographic order, which long division needs."""
    terms = ((factors, number) for factors, number in coefficients.items() if number)
    return tuple(sorted(terms, key=lambda term: (-len(term[0]), *map(_rank, term[0]))))


def _polynomial(coefficients: Mapping[tuple[Factor, ...], int]) -> int:
    """An int if it has the same value in every call."""
    terms = _ordered(coefficients)
    samples = tuple(_evaluated(terms, lambda f: _samples(f)[n]) for n in range(4))  # noqa: B023
    if len(set(samples)) == 1 and len(set(_limits(terms))) == 1:
        return samples[0]
    if (simpler := _without_idle_dim(terms)) is not None:
        return simpler
    size = object.__new__(Size)
    size.terms, size._samples = terms, samples
    return size


def _without_idle_dim(terms: Terms) -> int | None:
    """The same size without a dimension that never affects it, as n in (n*a) // (n*b)."""
    if all(isinstance(factor, Dim) for factors, _ in terms for factor in factors):
        return None
    dims = sorted(_dims(terms))
    at_bound = _value(terms, highs := {dim.slot: dim.high for dim in dims})
    for idle in (dim for dim in dims if _value(terms, highs | {dim.slot: dim.low}) == at_bound):
        simpler = _value(terms, {dim.slot: Size.of(dim) for dim in dims} | {idle.slot: idle.low})
        if _limits(_difference(terms, _terms(simpler))) == (0, 0):
            return simpler
    return None


@lru_cache(_CACHED)
def _samples(factor: Factor) -> tuple[int, ...]:
    if isinstance(factor, Dim):
        count = factor.high - factor.low + 1
        scattered = (factor.low + step * (factor.slot + 1) % count for step in (7919, 104729))
        return factor.low, factor.high, *scattered
    operands = (each._samples if isinstance(each, Size) else (each,) * 4 for each in factor)
    return tuple(_applied(factor, *values) for values in zip(*operands, strict=True))


def _difference(a: Terms, b: Terms) -> Terms:
    total = Counter(dict(a))
    total.subtract(dict(b))
    return _ordered(total)


@lru_cache(_CACHED)
def _sum(a: int, b: int) -> int:
    total = Counter(dict(_terms(a)))
    total.update(dict(_terms(b)))
    return _polynomial(total)


@lru_cache(_CACHED)
def _product(a: int, b: int) -> int:
    return _polynomial(dict(_multiplied(_terms(a), _terms(b))))


def _multiplied(a: Terms, b: Terms) -> Terms:
    total = Counter[tuple[Factor, ...]]()
    for first, m in a:
        for second, n in b:
            total[tuple(sorted(first + second, key=_rank))] += m * n
    return _ordered(total)


@lru_cache(_CACHED)
def _quotient(a: int, b: int) -> int:
    if not b:
        raise ZeroDivisionError(f"{a} is divided by zero")
    if (exact := _divided(_terms(a), _terms(b))) is not None:
        return _polynomial(dict(exact))
    if bound(b) <= 0:
        return -a // -b
    if (common := math.gcd(multiple_of(a), multiple_of(b))) > 1:
        return a // common // (b // common)
    if isinstance(b, Size):
        if limits(b)[0] < 0:
            raise UndecidedError(f"it divides by {b}, whose sign depends on the call's sizes")
        shift = max(0, -limits(a)[0])
        return _polynomial({(Quotient(_positive(a + shift * b), b),): 1}) - shift
    whole = _polynomial({factors: number // b for factors, number in _terms(a)})
    rest = _polynomial({factors: number % b for factors, number in _terms(a)})
    if not isinstance(rest, Size):
        return whole + rest // b
    if (common := math.gcd(b, *(number for factors, number in rest.terms if factors))) > 1:
        return whole + rest // common // (b // common)
    for factors, number in rest.terms:
        # (x // a + y) // b is (x + a y) // (a b), so a stack of strides stays one quotient.
        match factors, number:
            case (Quotient(dividend, int(divisor)),), 1:
                return whole + (dividend + (rest - _polynomial({factors: 1})) * divisor) // (
                    divisor * b
                )
    return whole + _polynomial({(Quotient(rest, b),): 1})


def _divided(a: Terms, b: Terms) -> Terms | None:
    """By long division. None if something is left over."""
    (leading, step), left, quotient = b[0], a, {}
    while left:
        factors, number = left[0]
        rest = Counter(factors)
        rest.subtract(leading)
        if number % step or min(rest.values(), default=0) < 0:
            return None
        own = tuple(sorted(rest.elements(), key=_rank))
        quotient[own] = number // step
        left = _difference(left, _multiplied(((own, quotient[own]),), b))
    return _ordered(quotient)


@lru_cache(_CACHED)
def _positive(size: int) -> int:
    low, high = limits(size)
    if low >= 0 or high <= 0:
        return size if low >= 0 else 0
    if _terms(size)[0][1] < 0:
        return size + _positive(-size)
    common = multiple_of(size)
    return _polynomial({(Positive(size // common),): common})


def _evaluated(terms: Terms, value: Callable[[Factor], Any]) -> Any:
    return sum(math.prod(map(value, factors), start=number) for factors, number in terms)


def _value(terms: Terms, table: Sequence[Any] | Mapping[int, Any]) -> Any:
    return _evaluated(terms, lambda factor: _factor_value(factor, table))


def _factor_value(factor: Factor, table: Sequence[Any] | Mapping[int, Any]) -> Any:
    if isinstance(factor, Dim):
        return table[factor.slot]
    return _applied(factor, *(evaluate(operand, table) for operand in factor))


def _applied(factor: Factor, first: Any, divisor: Any = None) -> Any:
    operand, least = (first, 0) if isinstance(factor, Positive) else (divisor, 1)
    if isinstance(operand, np.ndarray):
        raised: Any = np.maximum(operand, least)
    else:
        raised = maximum(operand, least) if isinstance(operand, Size) else max(operand, least)
    return raised if isinstance(factor, Positive) else first // raised


@lru_cache(_CACHED)
def _dims(terms: Terms) -> frozenset[Dim]:
    found: set[Dim] = set()
    for factor in (factor for factors, _ in terms for factor in factors):
        found.update([factor] if isinstance(factor, Dim) else dims_of(*factor))
    return frozenset(found)


def _factor_limits(factor: Factor) -> tuple[int, int]:
    if isinstance(factor, Dim):
        return factor.low, factor.high
    if isinstance(factor, Positive):
        return 0, bound(factor.operand)
    (low, high), (least, most) = map(limits, factor)
    return max(low, 0) // max(most, 1), high // max(least, 1)


@lru_cache(_CACHED)
def _limits(terms: Terms) -> tuple[int, int]:
    ends = [
        sorted(math.prod((_factor_limits(f)[end] for f in factors), start=n) for end in (0, 1))
        for factors, n in terms
    ]
    wide = sum(low for low, _ in ends), sum(high for _, high in ends)
    dims = sorted(_dims(terms), key=_rank)
    corners = {_value(terms, {d.slot: d[end] for d in dims}) for end in (1, 2)}
    if corners == set(wide):
        return wide
    # Where a size is linear in a dimension, its extremes lie at that dimension's ends.
    curved = {
        dim
        for factors, _ in terms
        for factor in factors
        if not isinstance(factor, Dim) or factors.count(factor) > 1
        for dim in _dims((((factor,), 1),))
    }
    counts = [dim.high - dim.low + 1 if dim in curved else 2 for dim in dims]
    if math.prod(counts) > _MOST_COMBINATIONS or max(map(abs, wide)) >= 2**62:
        lows, highs = zip(wide, *_relaxed(terms), strict=True)
        return max(lows), min(highs)
    axes = (np.arange(d.low, d.high + 1) if d in curved else np.array(d[1:3]) for d in dims)
    grid = dict(zip((dim.slot for dim in dims), np.ix_(*axes), strict=True))
    values = _value(terms, grid)
    return int(values.min()), int(values.max())


def _relaxed(terms: Terms) -> Iterator[tuple[int, int]]:
    """Ranges that each hold the size, found by putting simpler sizes in place of one factor."""
    used = [factor for factors, _ in terms for factor in factors if not isinstance(factor, Dim)]
    # The deepest goes first, so that each step leaves only shallower ones in its place.
    factor = max(used, key=_depth, default=None)
    if factor is None or any(factors.count(factor) > 1 for factors, _ in terms):
        return
    rest = tuple(term for term in terms if factor not in term[0])
    slope = _ordered({tuple(x for x in f if x != factor): n for f, n in terms if factor in f})

    # This keeps to terms. Making a size would ask for its limits, and so come back here.
    def limits_with(value: Terms, scale: int = 1) -> tuple[int, int]:
        return _limits(_difference(_multiplied(slope, value), _multiplied(rest, _terms(-scale))))

    ends = [limits_with(_terms(end)) for end in _factor_limits(factor)]
    yield min(low for low, _ in ends), max(high for _, high in ends)
    if isinstance(factor, Positive):
        least, most = _limits(slope)
        if least >= 0 or most <= 0:
            pick = max if least >= 0 else min
            low, high = map(pick, _limits(rest), limits_with(_terms(factor.operand)))
            yield low, high
    elif not isinstance(divisor := factor.divisor, Size):
        # The quotient times the divisor lies between the dividend and divisor - 1 below it.
        multiples = (_difference(_terms(factor.dividend), _terms(n)) for n in (0, divisor - 1))
        ends = [limits_with(each, divisor) for each in multiples]
        yield ceil_div(min(low for low, _ in ends), divisor), max(x for _, x in ends) // divisor
    elif limits(divisor)[0] > 0 and (count := _divided(slope, divisor.terms)) is not None:
        slope, dividend = count, _terms(factor.dividend)
        lowest = _difference(dividend, _difference(divisor.terms, _terms(1)))
        ends = [limits_with(each) for each in (dividend, lowest)]
        yield min(low for low, _ in ends), max(high for _, high in ends)


def _depth(factor: Factor) -> int:
    if isinstance(factor, Dim):
        return 0
    return 1 + max((_depth(x) for size in factor for f, _ in _terms(size) for x in f), default=0)
