"""The context that lowering rules add kernels to, and the table of those rules."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from firebrick.compile.codegen.scalars import identity
from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import (
    BOOL,
    FLOATS_16_BIT,
    Buffer,
    Expression,
    Load,
    NotLinearError,
    Result,
    addresses,
    apply,
    loads,
    rounded,
    walk,
)
from firebrick.compile.ir.kernel import Kernel, MainOp, Reduction, Statement, Store
from firebrick.compile.lowering.ranges import Range, range_of
from firebrick.compile.lowering.values import LazyValue
from firebrick.compile.lowering.weights import Weight
from firebrick.runtime.manifest import Check
from firebrick.runtime.sizes import UndecidedError, bound, is_free

# A larger index expression is stored, so that kernels and their lists of buffers stay small.
MAX_NODES = 120
MAX_BUFFERS = 8
# Threads share a reduction's results, so a long one with few of them is taken in parts.
SPLIT_FROM, FEW_RESULTS, MAX_PARTS = 1 << 17, 256, 16
LONG_ROW = 1 << 12


@dataclass(frozen=True)
class Type:
    """What torch says that an operation returns."""

    shape: Shape
    dtype: np.dtype


Rule = Callable[..., LazyValue | Sequence[LazyValue] | None]
"""Takes the context, the result's Type and the op's own arguments."""

AnyRule = TypeVar("AnyRule", bound=Rule)
Choice = TypeVar("Choice")

RULES: dict[Any, Rule] = {}


def lowers(*ops: Any) -> Callable[[AnyRule], AnyRule]:
    """Make a rule of ATen ops: single overloads, or packets where all overloads are alike."""

    def register(rule: AnyRule) -> AnyRule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def rule_for(op: Any) -> Rule | None:
    return RULES.get(op) or RULES.get(getattr(op, "overloadpacket", None))


class LoweringContext:
    def __init__(self, *, on_gpu: bool = False, tf32: bool = False) -> None:
        self._on_gpu = on_gpu
        self.tf32 = tf32  # whether a GPU's tensor cores may take float32
        self.suits_any = True  # whether the other kind of target would have the same kernels
        # A kernel that reads only these weights will run once, and not in every call.
        self.frozen: set[Buffer] = set()
        self.statements: list[Statement] = []
        self.checks: list[Check] = []
        self.flags = Buffer(BOOL, 0)
        self.ranges: dict[Buffer, Range] = {}
        self.formulas: dict[Buffer, LazyValue] = {}  # what buffers were stored from
        # For a copy with one row replaced, a lazy value that lets readers do without the copy.
        self.patched: dict[Buffer, LazyValue] = {}
        # For zeros that scatters have added to, each scatter's target and values.
        self.sparse: dict[Buffer, list[tuple[LazyValue, LazyValue]]] = {}
        # For zeros that slices have been written into, each slice and its values.
        self.sliced: dict[Buffer, list[tuple[LazyValue, LazyValue]]] = {}
        # Each buffer's copies with margins, by their form. A backward pass finds the forward's.
        self.padded: dict[Buffer, dict[Hashable, LazyValue]] = {}
        # For the indices that a max pool has chosen: their layout and the pool's geometry.
        self.pooled: dict[Buffer, Hashable] = {}
        self.concatenated: dict[Buffer, list[LazyValue]] = {}  # the parts, along the last axis
        self.marks: dict[Buffer, Buffer] = {}  # see `Program.marks`
        self.halves: dict[Buffer, np.dtype] = {}  # see `Program.halves`
        # For a sum with one scattered element in each row, the same value with no scatter.
        self.unscattered: dict[Buffer, LazyValue] = {}
        self.location = ""  # the model's source line that is being lowered

    def choose(self, *, cpu: Choice, gpu: Choice) -> Choice:
        """The choice of the kind that is being lowered for. Rules can learn that no other way."""
        self.suits_any &= cpu == gpu
        return gpu if self._on_gpu else cpu

    def allocate(
        self, shape: Shape, dtype: np.dtype, order: Sequence[int] | None = None
    ) -> LazyValue:
        return LazyValue.over(Buffer(dtype, math.prod(shape)), shape, order)

    def add(self, shape: Shape, stores: Iterable[Store], main_op: MainOp | None = None) -> None:
        self.statements.append(Kernel(shape, tuple(stores), main_op, self.location))

    def write(
        self, target: LazyValue, value: LazyValue | Expression, main_op: MainOp | None = None
    ) -> LazyValue:
        if isinstance(value, LazyValue) and value.shape != target.shape:
            raise UndecidedError(f"it needs the shapes {value.shape} and {target.shape} to match")
        if target.size:
            element = value.element if isinstance(value, LazyValue) else value
            if (stored := target.load.buffer.dtype) in FLOATS_16_BIT:
                element = rounded(element, stored)  # for a fused reader, which skips the memory
            copies = self.patched, self.unscattered, self.padded, self.concatenated
            for facts in (self.ranges, self.formulas, self.sparse, self.sliced, *copies):
                facts.pop(target.load.buffer, None)
            self.add(target.shape, (Store(target.load, element),), main_op)
        return target

    def copy(self, array: LazyValue) -> LazyValue:
        """New memory, laid out like the array's own inputs so that it is written in order."""
        return self.write(self.allocate(array.shape, array.dtype, natural_order(array)), array)

    def stored(self, array: LazyValue) -> LazyValue:
        """The value in memory. That may be its own buffer, so the result must only be read."""
        return array if array.is_compact else self._remembered(array, natural_order(array))

    def _remembered(self, array: LazyValue, order: Sequence[int] | None = None) -> LazyValue:
        copy = self.write(self.allocate(array.shape, array.half or array.dtype, order), array)
        self.formulas[copy.load.buffer] = array.permute(copy.load.address.slowest_first())
        if array.dtype.kind == "i" and array.size:
            self.ranges[copy.load.buffer] = range_of(array, self.ranges)
        return replace(copy, half=array.half)

    def contiguous(self, array: LazyValue) -> LazyValue:
        dense = Affine.dense(array.shape).strides
        if array.is_stored and array.load.address.normalised(array.shape).strides == dense:
            return array
        return self._remembered(array)

    def reusable(self, array: LazyValue) -> LazyValue:
        """The value itself if it is cheap to compute many times, or else a stored copy."""
        nodes = list(walk(array.element))
        is_cheap = len(nodes) <= 8 and not any(isinstance(node, Load) for node in nodes)
        if is_cheap or Weight.of(array.element):
            return array
        # A broadcast, such as a mean's gradient, is stored small, and so imposes no layout.
        steps = zip(array.shape, *(x.strides for x in addresses(array.element)), strict=True)
        distinct = tuple(size if any(strides) else 1 for size, *strides in steps)
        if array.is_compact or distinct == array.shape:
            return self.stored(array)
        small = array.view(distinct, lambda address: address.normalised(distinct))
        return self.stored(small).place(array.shape, range(array.rank))

    def bounded(self, array: LazyValue) -> LazyValue:
        """The value itself, or a stored copy if its index expression has grown too large."""
        nodes = list(walk(array.element))
        buffers = {node.buffer for node in nodes if isinstance(node, Load)}
        if len(nodes) <= MAX_NODES and len(buffers) <= MAX_BUFFERS:
            return array
        return self.stored(array) if array.half else self.copy(array)

    def reshape(self, array: LazyValue, shape: Shape) -> LazyValue:
        try:
            return array.view(shape, lambda address: address.reshaped(array.shape, shape))
        except NotLinearError:
            dense = self.contiguous(array)
            strides = Affine.dense(shape).strides
            return dense.view(shape, lambda address: Affine(address.offset, strides))

    def broadcast(
        self, array: LazyValue, shape: Shape, axes: Sequence[int] | None = None
    ) -> LazyValue:
        if array.shape == shape:
            return array
        array = self.reusable(array) if math.prod(shape) != array.size else array
        return array.place(
            shape, range(len(shape) - array.rank, len(shape)) if axes is None else axes
        )

    def reduce(self, function: str, array: LazyValue, axes: Sequence[int]) -> LazyValue:
        kept = [axis for axis in range(array.rank) if axis not in axes]
        moved = array.permute([*kept, *axes])
        shape, extents = moved.shape[: len(kept)], moved.shape[len(kept) :]
        if math.prod(extents) == 0:
            return LazyValue.full(shape, identity(function, array.dtype), array.dtype)
        if math.prod(extents) == 1:
            return moved.view(shape, lambda address: address.select_axes(range(len(kept))))
        fastest = natural_order(moved)[-1]
        if not kept and array.size != extents[fastest] and bound(extents[fastest]) >= LONG_ROW:
            # Reducing each row first lets reduction fusion join the kernels around this one.
            return self.reduce(
                function, rows := self.reduce(function, moved, [fastest]), range(rows.rank)
            )
        # A GPU's kernel divides a long reduction itself.
        divided = _in_parts(moved, len(kept))
        if not divided or self.choose(cpu=False, gpu=True):
            return self._reduced(function, moved, len(kept))
        split, rest = divided
        partial = self.reduce(function, split, range(len(kept) + 1, split.rank))
        total = self._reduced(function, partial.permute([*range(1, partial.rank), 0]), len(kept))
        if not rest.size:
            return total
        ends = self._reduced(function, rest, len(kept))
        return LazyValue(shape, apply(function, total.element, ends.element))

    def _reduced(self, function: str, array: LazyValue, kept: int) -> LazyValue:
        """One kernel that reduces all but the first `kept` axes."""
        order = [axis for axis in natural_order(array) if axis < kept]
        main_op = Reduction(function, array.shape[kept:], array.element)
        target = self.allocate(array.shape[:kept], array.dtype, order)
        return self.write(target, Result(array.dtype), main_op)

    def refuse_where(self, bad: LazyValue, problem: str, *, is_index: bool = False) -> None:
        """Make the runtime raise, before it commits anything, if any element is true."""
        check: Check = {"is_index": is_index, "message": f"{problem}, at {self.location}"}
        if check not in self.checks:
            self.checks.append(check)
            self.flags.size += 1
        flag = LazyValue((), Load(self.flags, Affine(self.checks.index(check), ())))
        found = self.reduce("maximum", bad, range(bad.rank))
        self.write(flag, apply("bitwise_or", flag.element, found.element))


def _in_parts(array: LazyValue, kept: int) -> tuple[LazyValue, LazyValue] | None:
    """With a new first axis over parts of the reduction, if its results are too few to share.

    The second value is what is left over, since a free axis does not divide evenly.
    """
    if bound(array.size) < SPLIT_FROM or bound(math.prod(array.shape[:kept])) > FEW_RESULTS:
        return None
    axis = next(axis for axis in natural_order(array) if array.shape[axis] != 1)
    size = array.shape[axis]
    if not is_free(size):
        parts = max(n for n in range(1, MAX_PARTS + 1) if size % n == 0)
    else:
        parts = size if bound(array.size // size) >= LONG_ROW else MAX_PARTS
    if axis < kept or parts == 1:
        return None
    part = array.narrow(axis, 0, step := size // parts)
    split = part.view(
        (parts, *part.shape), lambda a: Affine(a.offset, (a.strides[axis] * step, *a.strides))
    )
    return split, array.narrow(axis, parts * step, size - parts * step)


def natural_order(array: LazyValue) -> list[int]:
    """The axes of the first input that is read whole, from slowest to fastest."""
    for load in loads(array.element):
        pairs = zip(load.address.strides, array.shape, strict=True)
        if all(stride or size == 1 for stride, size in pairs):
            return load.address.slowest_first()
    return list(range(array.rank))
