"""A program as a list of kernels, for no target in particular."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import Buffer, Expression, Load, loads, reindex, rewrite

# IREE compiles a dispatch with more, and then fails to load it.
MAX_BUFFERS = 32


@dataclass(frozen=True)
class Store:
    target: Load
    value: Expression


@dataclass(frozen=True)
class Reduction:
    """Combines `operand`, whose index is the kernel's followed by one over `extents`."""

    function: str
    extents: Shape
    operand: Expression


@dataclass(frozen=True)
class Matmul:
    """Sums `left` times `right`, whose index is the kernel's followed by one over `extents`.

    The kernel's last axis is that of the columns, along which `left` does not move.
    """

    extents: Shape
    left: Load
    right: Load  # may be int8
    rounding: np.dtype | None = None  # a half to which `right` is rounded as it is read


@dataclass(frozen=True)
class Scatter:
    """Stores may collide. They happen in index order, and `function` combines old and new."""

    function: str | None


@dataclass(frozen=True)
class Cumulative:
    """Stores the running combination of the values along `axis`."""

    function: str
    axis: int


@dataclass(frozen=True)
class Sort:
    """Sorts (key, position) pairs in place. Each of the kernel's rows has `length` of them."""

    length: int
    keys: Buffer
    positions: Buffer


@dataclass(frozen=True)
class Attention:
    """softmax(query key' * scale + bias) * dropout, times value, for each index of the kernel.

    Each operand's index is the kernel's, then its own row and column. Columns are contiguous.
    """

    queries: int
    keys: int
    width: int
    value_width: int
    scale: float
    causal: bool
    query: Load
    key: Load
    value: Load
    bias: Expression | None
    dropout: Expression | None
    # A weight is exp(score - peak) * share. In one logarithm, a huge bias would absorb the share.
    row_max: Load
    reciprocal_sum: Load

    @property
    def operands(self) -> list[Expression]:
        return [self.query, self.key, self.value, *filter(None, (self.bias, self.dropout))]


@dataclass(frozen=True)
class AttentionOutput:
    attention: Attention
    output: Load

    @property
    def operands(self) -> list[Expression]:
        return self.attention.operands

    @property
    def results(self) -> list[Load]:
        return [self.output, self.attention.row_max, self.attention.reciprocal_sum]


@dataclass(frozen=True)
class AttentionGradients:
    """The kernel's last axis deals out the queries. Each part has its own `key` and `value`."""

    attention: Attention
    output: Load
    delta: Load  # of each row of the output with its gradient
    query: Load
    key: Load
    value: Load

    @property
    def operands(self) -> list[Expression]:
        forward = self.attention
        return [*forward.operands, forward.row_max, forward.reciprocal_sum, self.output, self.delta]

    @property
    def results(self) -> list[Load]:
        return [self.query, self.key, self.value]


@dataclass(frozen=True)
class Rows:
    """Runs `stages`, whose indices start with the kernel's, in turn for each of its indices."""

    stages: "tuple[Kernel, ...]"
    local: tuple[Buffer, ...]  # only the stages use these, so a row of each on the stack will do

    @property
    def made(self) -> list[Buffer]:
        """What a stage writes whole before any reads it."""
        made: list[Buffer] = []
        touched: set[Buffer] = set()
        for stage in self.stages:
            touched.update(stage.reads)
            made += (b for b in stage.writes if b not in touched and b.size == stage.size)
            touched.update(stage.writes)
        return made


MainOp = (
    Reduction | Matmul | Scatter | Cumulative | Sort | AttentionOutput | AttentionGradients | Rows
)


@dataclass(frozen=True, eq=False)
class Kernel:
    """For each index in `shape`, runs the core and then the stores. No core: elementwise."""

    shape: Shape
    epilogue: tuple[Store, ...]
    main_op: MainOp | None = None
    location: str = field(default="", compare=False)  # in the model, for profiles

    @cached_property
    def reads(self) -> dict[Buffer, None]:
        """In order of appearance."""
        roots = [store.value for store in self.epilogue]
        roots += [store.target.indirect for store in self.epilogue if store.target.indirect]
        match self.main_op:
            case Reduction(operand=operand):
                roots.append(operand)
            case Matmul(left=left, right=right):
                roots += [left, right]
            case AttentionOutput(operands=operands) | AttentionGradients(operands=operands):
                roots += operands
            case Rows(stages=stages, made=made):
                return {b: None for stage in stages for b in stage.reads if b not in made}
            case Scatter() | Sort():
                return dict.fromkeys(load.buffer for load in loads(*roots)) | self.writes
        return dict.fromkeys(load.buffer for load in loads(*roots))

    @cached_property
    def writes(self) -> dict[Buffer, None]:
        if isinstance(self.main_op, Sort):
            return dict.fromkeys([self.main_op.keys, self.main_op.positions])
        if isinstance(self.main_op, AttentionOutput | AttentionGradients):
            return dict.fromkeys(result.buffer for result in self.main_op.results)
        if isinstance(main_op := self.main_op, Rows):
            return {
                b: None for stage in main_op.stages for b in stage.writes if b not in main_op.local
            }
        return dict.fromkeys(store.target.buffer for store in self.epilogue)

    @property
    def buffers(self) -> list[Buffer]:
        return list(self.reads | self.writes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extents(self) -> Shape:
        return self.main_op.extents if isinstance(self.main_op, Reduction | Matmul) else ()

    @property
    def elements(self) -> int:
        return self.size * math.prod(self.extents)

    @property
    def expressions(self) -> list[Expression]:
        """Those of the stores, and the operands of a reduction or a product."""
        return [*store_expressions(self.epilogue), *self._operands.values()]

    def rewritten(self, change: Callable[[Expression], Expression]) -> "Kernel":
        return self._with(rewrite(self.expressions, change))

    def reindexed(self, change: Callable[[Affine], Affine | None]) -> "Kernel":
        return self._with(reindex(self.expressions, change))

    @property
    def _operands(self) -> dict[str, Expression]:
        main_op = self.main_op
        if isinstance(main_op, Matmul):
            return {"left": main_op.left, "right": main_op.right}
        return {"operand": main_op.operand} if isinstance(main_op, Reduction) else {}

    def _with(self, expressions: Sequence[Any]) -> "Kernel":
        parts = iter(expressions)
        stores = tuple(Store(next(parts), next(parts)) for _ in self.epilogue)
        operands = dict(zip(self._operands, parts, strict=True))
        return replace(
            self, epilogue=stores, main_op=self.main_op and replace(self.main_op, **operands)
        )


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs its body `count` times. The body keeps its own counter in a buffer."""

    count: int
    body: "tuple[Kernel | Loop, ...]"
    counter: Buffer | None = None  # that buffer, if only the body reads it

    @cached_property
    def reads(self) -> dict[Buffer, None]:
        return {buffer: None for statement in self.body for buffer in statement.reads}

    @cached_property
    def writes(self) -> dict[Buffer, None]:
        return {buffer: None for statement in self.body for buffer in statement.writes}

    @property
    def buffers(self) -> list[Buffer]:
        return list(self.reads | self.writes)


Statement = Kernel | Loop


def kernels(statements: Sequence[Statement]) -> Iterator[Kernel]:
    for statement in statements:
        yield from kernels(statement.body) if isinstance(statement, Loop) else [statement]


def store_expressions(stores: Sequence[Store]) -> list[Expression]:
    return [part for store in stores for part in (store.target, store.value)]


def reindex_stores(
    stores: Sequence[Store], change: Callable[[Affine], Affine | None]
) -> tuple[Store, ...]:
    parts = iter(reindex(store_expressions(stores), change))
    return tuple(replace(store, target=next(parts), value=next(parts)) for store in stores)  # type: ignore[arg-type]
