"""The statements of the kernel IR: kernels, and loops over them.

A kernel visits every index of its shape. At each it runs its main op, such as a matmul, and then
its epilogue, a list of stores whose values may use the main op's result. Each kind of main op
declares its operands and results, and dependencies, the printer and the verifier follow from those.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from firebrick.compile.ir.affine import Affine, Shape
from firebrick.compile.ir.expressions import Buffer, Expression, Load, loads, reindex, rewrite
from firebrick.runtime.sizes import ceil_div

# IREE compiles a dispatch with more, and then fails to load it.
MAX_BUFFERS = 32
MAX_FUSED_BUFFERS = MAX_BUFFERS - 1  # which leaves room for the table of sizes
USUAL_PAST = 256


@dataclass(frozen=True)
class Store:
    target: Load
    value: Expression


class Operand(NamedTuple):
    """What a main op reads or writes. Its index is the kernel's, followed by one over `extents`."""

    name: str
    expression: Expression
    extents: Shape


class _MainOp:
    """What every kind of main op declares."""

    @property
    def operands(self) -> list[Operand]:
        return []

    @property
    def results(self) -> list[Operand]:
        """The loads that it writes itself, rather than through the epilogue."""
        return []

    @property
    def reads(self) -> list[Buffer]:
        return [load.buffer for load in loads(*(each.expression for each in self.operands))]

    @property
    def writes(self) -> list[Buffer]:
        return [load.buffer for load in loads(*(each.expression for each in self.results))]


@dataclass(frozen=True)
class Reduction(_MainOp):
    """Combines the values of `operand` over `extents` with `function`."""

    function: str
    extents: Shape
    operand: Expression

    @property
    def operands(self) -> list[Operand]:
        return [Operand("operand", self.operand, self.extents)]


@dataclass(frozen=True)
class Matmul(_MainOp):
    """Sums `left` times `right` over `extents`, which are the axes of K.

    The kernel's last axis is N, along which `left` does not move.
    """

    extents: Shape
    left: Load
    right: Load  # may be int8
    rounding: np.dtype | None = None  # a 16-bit type to which `right` is rounded as it is read
    # What `Repack` made of `right`, which then only tells how the sum is ordered and is not read.
    panels: Load | None = None

    @property
    def operands(self) -> list[Operand]:
        right = ("panels", self.panels) if self.panels else ("right", self.right)
        return [Operand("left", self.left, self.extents), Operand(*right, self.extents)]


@dataclass(frozen=True, kw_only=True)
class QuantizedMatmul(Matmul):
    """A matmul with a weight that is quantized in groups, whose integers are `right`.

    Its parts have a layout of their own, so their addresses only say that `right` moves along N
    and K. A pass may divide the rows, and must keep N and K whole.
    """

    groups: Load
    scale: Load
    input_scale: Load
    transposed: bool  # whether K runs over the weight's outputs, as in a backward pass
    rounds: bool  # whether `left` may be rounded to int8, so that integers are multiplied

    @property
    def parts(self) -> list[Load]:
        return [self.right, self.groups, self.scale, self.input_scale]

    @property
    def operands(self) -> list[Operand]:
        names = "left", "right", "groups", "scale", "input_scale"
        return [Operand(name, getattr(self, name), self.extents) for name in names]


@dataclass(frozen=True)
class Repack(_MainOp):
    """Copies a matmul's right operand into `panels`, in a layout that the target chooses.

    The kernel's last axis is N, and the others are a batch. `extents` are the axes of K.
    """

    extents: Shape
    source: Load
    panels: Buffer  # int32 if both operands are bfloat16, which a target may take in pairs
    rounding: np.dtype | None = None

    @property
    def operands(self) -> list[Operand]:
        return [Operand("source", self.source, self.extents)]

    @property
    def writes(self) -> list[Buffer]:
        return [self.panels]


Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class ToPlanes(_MainOp):
    """Multiplies each window of an image by a small matrix along each of its two axes.

    The kernel's index is (image, window's row, window's column, channel). Along an axis, window t
    begins at start + t * step, and has zeros where it lies outside the image.
    """

    image: Expression
    sides: Shape
    starts: Shape
    steps: Shape
    matrices: tuple[Matrix, ...]
    planes: Load  # one for each pair of the matrices' rows

    @property
    def operands(self) -> list[Operand]:
        return [Operand("image", self.image, self.sides)]

    @property
    def results(self) -> list[Operand]:
        return [Operand("planes", self.planes, tuple(map(len, self.matrices)))]


@dataclass(frozen=True)
class FromPlanes(_MainOp):
    """Makes each tile of an image from its planes, by a small matrix along each of its two axes.

    The kernel's index is (image, row, column, channel). A tile has a pixel for each pair of the
    matrices' rows, and the last ones are cut off at the image's `sides`.
    """

    planes: Load  # its own axes are the tile's row and column, and then the plane's
    sides: Shape
    matrices: tuple[Matrix, ...]

    @property
    def tiles(self) -> Shape:
        return tuple(map(ceil_div, self.sides, map(len, self.matrices)))

    @property
    def operands(self) -> list[Operand]:
        return [Operand("planes", self.planes, (*self.tiles, *(len(m[0]) for m in self.matrices)))]


@dataclass(frozen=True)
class Scatter(_MainOp):
    """The stores may collide. They run in index order, and `function` combines old and new."""

    function: str | None


@dataclass(frozen=True)
class Cumulative(_MainOp):
    """The epilogue stores the running combination of its values along `axis`."""

    function: str
    axis: int


@dataclass(frozen=True)
class Sort(_MainOp):
    """Sorts (key, position) pairs in place. Each of the kernel's rows has `length` of them."""

    length: int
    keys: Buffer
    positions: Buffer

    @property
    def operands(self) -> list[Operand]:
        rows, extents = Affine(0, (self.length, 1)), (self.length,)
        return [
            Operand("keys", Load(self.keys, rows), extents),
            Operand("positions", Load(self.positions, rows), extents),
        ]

    @property
    def results(self) -> list[Operand]:
        return self.operands


@dataclass(frozen=True)
class Past:
    """A cache, whose first `length` keys and values come before an attention's own.

    A causal query then sees all of those, or only the last `window` keys up to its own.
    """

    capacity: int
    key: Load
    value: Load
    length: Expression
    window: int | None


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
    # A probability is exp(score - row_max) * reciprocal_sum. The two are not kept as one
    # logsumexp, in which a huge bias would round the sum away.
    row_max: Load
    reciprocal_sum: Load
    # These have no backward pass.
    count: Expression | None = None  # how many of the keys are seen, if not all
    past: Past | None = None
    softcap: float | None = None  # the limit to which tanh holds the scores, before the bias

    @property
    def usual_keys(self) -> int:
        """For a choice of threads, which is made before the cache's length is known."""
        past = self.past
        return self.keys + (min(past.window or past.capacity, USUAL_PAST) if past else 0)

    @property
    def operands(self) -> list[Operand]:
        scores = {"bias": self.bias, "dropout": self.dropout}
        cached = [Operand("count", self.count, ())] if self.count else []
        if past := self.past:
            cached += [
                Operand("length", past.length, ()),
                Operand("past_key", past.key, (past.capacity, self.width)),
                Operand("past_value", past.value, (past.capacity, self.value_width)),
            ]
        return [
            Operand("query", self.query, (self.queries, self.width)),
            Operand("key", self.key, (self.keys, self.width)),
            Operand("value", self.value, (self.keys, self.value_width)),
            *(Operand(name, x, (self.queries, self.keys)) for name, x in scores.items() if x),
            *cached,
        ]

    @property
    def statistics(self) -> list[Operand]:
        """What the forward pass keeps of each query's softmax for the backward pass."""
        return [
            Operand("row_max", self.row_max, (self.queries, 1)),
            Operand("reciprocal_sum", self.reciprocal_sum, (self.queries, 1)),
        ]


@dataclass(frozen=True)
class AttentionOutput(_MainOp):
    attention: Attention
    output: Load

    @property
    def operands(self) -> list[Operand]:
        return self.attention.operands

    @property
    def results(self) -> list[Operand]:
        forward = self.attention
        output = Operand("output", self.output, (forward.queries, forward.value_width))
        return [output, *forward.statistics]


@dataclass(frozen=True)
class Columns:
    """The formula of `count` columns of a matrix. Its own columns are numbered from `start`."""

    start: int
    count: int
    value: Expression


@dataclass(frozen=True)
class AttentionParts(AttentionOutput):
    """Attention for one token, whose queries are the heads that share a key.

    The kernel's last axis divides the keys into parts, and each part has a softmax of its own.
    One that has no key gives zeros, with a row max of minus infinity and a reciprocal sum of 1.

    Given formulas, such as a rotary embedding's, it computes the queries in place of reading them.
    The last part then computes the token's own key too, and stores it.
    """

    query: tuple[Columns, ...] = ()
    key: tuple[Columns, ...] = ()

    @property
    def query_formulas(self) -> tuple[Columns, ...]:
        return self.query or (Columns(0, self.attention.width, self.attention.query),)

    @property
    def operands(self) -> list[Operand]:
        found = []
        for each in self.attention.operands:
            formulas = {"query": self.query, "key": self.key}.get(each.name, ())
            rows = each.extents[:1]
            found += [Operand(each.name, x.value, (*rows, x.count)) for x in formulas] or [each]
        return found

    @property
    def results(self) -> list[Operand]:
        key = Operand("key", self.attention.key, (1, self.attention.width))
        return [*super().results, *[key] * bool(self.key)]


@dataclass(frozen=True)
class AttentionGradients(_MainOp):
    """From the gradient of attention's `output` to those of its `query`, `key` and `value`.

    The kernel's last axis divides the queries into parts. Each has its own `key` and `value`.
    """

    attention: Attention
    output: Load
    delta: Load  # the dot product of each row of the output with its gradient
    query: Load
    key: Load
    value: Load

    @property
    def operands(self) -> list[Operand]:
        forward = self.attention
        return [
            *forward.operands,
            *forward.statistics,
            Operand("output_gradient", self.output, (forward.queries, forward.value_width)),
            Operand("delta", self.delta, (forward.queries, 1)),
        ]

    @property
    def results(self) -> list[Operand]:
        forward = self.attention
        return [
            Operand("query_gradient", self.query, (forward.queries, forward.width)),
            Operand("key_gradient", self.key, (forward.keys, forward.width)),
            Operand("value_gradient", self.value, (forward.keys, forward.value_width)),
        ]


@dataclass(frozen=True)
class Rows(_MainOp):
    """At each index of the kernel, runs `stages` in order. Their indices start with that one."""

    stages: "tuple[Kernel, ...]"
    local: tuple[Buffer, ...]  # only the stages use these, so a row of each on the stack will do

    @property
    def made(self) -> list[Buffer]:
        """The buffers that a stage writes whole before any stage reads them."""
        made: list[Buffer] = []
        touched: set[Buffer] = set()
        for stage in self.stages:
            touched.update(stage.reads)
            made += (b for b in stage.writes if b not in touched and b.size == stage.size)
            touched.update(stage.writes)
        return made

    @property
    def reads(self) -> list[Buffer]:
        made = self.made
        return [buffer for stage in self.stages for buffer in stage.reads if buffer not in made]

    @property
    def writes(self) -> list[Buffer]:
        return [b for stage in self.stages for b in stage.writes if b not in self.local]


MainOp = (
    Reduction
    | Matmul
    | ToPlanes
    | FromPlanes
    | Repack
    | Scatter
    | Cumulative
    | Sort
    | AttentionOutput
    | AttentionGradients
    | Rows
)


@dataclass(frozen=True, eq=False)
class Kernel:
    """For each index in `shape`, runs the main op and then the epilogue.

    A kernel with no main op is elementwise.
    """

    shape: Shape
    epilogue: tuple[Store, ...]
    main_op: MainOp | None = None
    location: str = field(default="", compare=False)  # the model's source line, for profiles
    sizes: Buffer | None = None  # the table of the call's free dimensions

    @cached_property
    def reads(self) -> dict[Buffer, None]:
        """An ordered set, in order of appearance."""
        roots = [store.value for store in self.epilogue]
        roots += [store.target.indirect for store in self.epilogue if store.target.indirect]
        reads = [load.buffer for load in loads(*roots)]
        reads += self.main_op.reads if self.main_op else []
        # A scatter leaves most of its target as it was.
        reads += self.writes if isinstance(self.main_op, Scatter) else []
        return dict.fromkeys([*reads, self.sizes] if self.sizes else reads)

    @cached_property
    def writes(self) -> dict[Buffer, None]:
        stored = [store.target.buffer for store in self.epilogue]
        return dict.fromkeys(stored + (self.main_op.writes if self.main_op else []))

    @property
    def buffers(self) -> list[Buffer]:
        return list(self.reads | self.writes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def extents(self) -> Shape:
        """The axes that a reduction or a matmul sums over."""
        return self.main_op.extents if isinstance(self.main_op, Reduction | Matmul | Repack) else ()

    @property
    def elements(self) -> int:
        return self.size * math.prod(self.extents)

    @property
    def expressions(self) -> list[Expression]:
        """Those that a pass may rewrite: the epilogue's, and a reduction's or matmul's operands."""
        return [*store_expressions(self.epilogue), *(x.expression for x in self._rewritable)]

    def rewritten(self, change: Callable[[Expression], Expression]) -> "Kernel":
        return self._with(rewrite(self.expressions, change))

    def reindexed(self, change: Callable[[Affine], Affine | None]) -> "Kernel":
        return self._with(reindex(self.expressions, change))

    @property
    def _rewritable(self) -> list[Operand]:
        return self.main_op.operands if isinstance(self.main_op, Reduction | Matmul) else []

    def _with(self, expressions: Sequence[Any]) -> "Kernel":
        parts = iter(expressions)
        epilogue = tuple(Store(next(parts), next(parts)) for _ in self.epilogue)
        operands = dict(zip((each.name for each in self._rewritable), parts, strict=True))
        main_op = self.main_op and replace(self.main_op, **operands)
        return replace(self, epilogue=epilogue, main_op=main_op)


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs its body `count` times. The body itself counts the iterations, in a buffer."""

    count: int
    body: "tuple[Kernel | Loop, ...]"
    counter: Buffer | None = None  # that buffer, in a scan, whose last statement advances it

    @cached_property
    def reads(self) -> dict[Buffer, None]:
        return {buffer: None for statement in self.body for buffer in statement.reads}

    @cached_property
    def writes(self) -> dict[Buffer, None]:
        return {buffer: None for statement in self.body for buffer in statement.writes}

    @property
    def buffers(self) -> list[Buffer]:
        return list(self.reads | self.writes)

    @property
    def sizes(self) -> Buffer | None:
        return self.body[0].sizes


Statement = Kernel | Loop


def kernels(statements: Sequence[Statement]) -> Iterator[Kernel]:
    """Every kernel, those inside loops included."""
    for statement in statements:
        yield from kernels(statement.body) if isinstance(statement, Loop) else [statement]


def store_expressions(stores: Sequence[Store]) -> list[Expression]:
    """Each store's target and then its value."""
    return [part for store in stores for part in (store.target, store.value)]


def reindex_stores(
    stores: Sequence[Store], change: Callable[[Affine], Affine | None]
) -> tuple[Store, ...]:
    parts = iter(reindex(store_expressions(stores), change))
    return tuple(replace(store, target=next(parts), value=next(parts)) for store in stores)  # type: ignore[arg-type]
