"""Emits the instructions for an expression, at one index or at a vector of indices."""

from collections.abc import Callable, Mapping, Sequence

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.memory import MemRef
from firebrick.compile.codegen.scalars import CHEAP, FUNCTIONS
from firebrick.compile.codegen.values import Index, Value, fma
from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import (
    INT64,
    Apply,
    Buffer,
    Constant,
    Expression,
    Load,
    Position,
    walk,
)
from firebrick.compile.ir.kernel import Store
from firebrick.runtime.sizes import is_free

MemRefs = Mapping[Buffer, MemRef]


def offset(address: Affine, index: Sequence[Index]) -> Index:
    total: Index = address.offset
    for position, stride in zip(index, address.strides, strict=True):
        if stride:
            total = total + position * stride
    return total


def cost(*roots: Expression) -> int:
    """Roughly how many instructions one evaluation takes."""
    return sum(
        12 if isinstance(node, Apply) and node.function not in CHEAP else 1
        for node in walk(*roots)
        if not isinstance(node, Constant)
    )


class Point:
    """Evaluates expressions at `lanes` consecutive indices along `axis`, starting at `index`.

    A value that is the same in all lanes stays scalar. `result` is the main op's result, which an
    epilogue reads as `Result`.
    """

    def __init__(
        self,
        kernel: Builder,
        memories: MemRefs,
        index: Sequence[Index],
        axis: int,
        lanes: int | None,
        result: Value | None = None,
    ) -> None:
        self._kernel, self._memories = kernel, memories
        self._index, self._axis, self._lanes, self._result = index, axis, lanes, result
        self._values: dict[Expression, Value] = {}

    def value(self, node: Expression) -> Value:
        if node not in self._values:
            self._values[node] = self._compute(node)
        return self._values[node]

    def assume(self, node: Expression, value: Value) -> None:
        """Gives a node the value that the caller already has."""
        self._values[node] = value

    def store(self, target: Load, value: Value) -> None:
        at, stride = self._locate(target)
        self._memory(target).store(at, value.broadcast(self._lanes), stride, self._lanes)

    def run(self, stores: Sequence[Store]) -> None:
        values = [self.value(store.value) for store in stores]
        for store, value in zip(stores, values, strict=True):
            self.store(store.target, value)

    def _compute(self, node: Expression) -> Value:
        kernel, lanes = self._kernel, self._lanes
        match node:
            case Constant():
                return kernel.constant(node.value, node.dtype)
            case Position(address=address):
                (first,) = kernel.unify(offset(address, self._index))
                if lanes is None or not (stride := address.strides[self._axis]):
                    return first
                if is_free(stride):
                    return first + kernel.constant(range(lanes), INT64, lanes) * stride
                return first + kernel.constant([i * stride for i in range(lanes)], INT64, lanes)
            case Load():
                at, stride = self._locate(node)
                return self._memory(node).load(at, lanes if stride else None, stride)
            case Apply(function="cast" | "bitcast"):
                return getattr(self.value(node.operands[0]), node.function)(node.dtype)
            case Apply():
                return FUNCTIONS[node.function](*map(self.value, node.operands))
        assert self._result is not None
        return self._result

    def _memory(self, load: Load) -> MemRef:
        return self._memories[load.buffer]

    def _locate(self, load: Load) -> tuple[Index, int]:
        at = offset(load.address, self._index)
        if load.indirect is not None:
            at = at + self.value(load.indirect)
        return at, load.address.strides[self._axis] if self._lanes else 0


class Formulas(Point):
    """Evaluates expressions that have no index. `read` gives the value of each load.

    A product of vectors that is added to something is fused with that sum.
    """

    def __init__(self, kernel: Builder, read: Callable[[Load], Value]) -> None:
        super().__init__(kernel, {}, (), 0, None)
        self._read = read

    def _compute(self, node: Expression) -> Value:
        if isinstance(node, Load):
            return self._read(node)
        if isinstance(node, Apply) and node.function == "add" and node.dtype.kind == "f":
            for product, term in node.operands[::-1], node.operands:
                if isinstance(product, Apply) and product.function == "mul":
                    a, b = map(self.value, product.operands)
                    if a.lanes or b.lanes:
                        return fma(a, b, self.value(term))
        return super()._compute(node)
