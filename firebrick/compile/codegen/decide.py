"""The kernel of `runtime.training.control.decide`, which one thread runs."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.evaluation import Formulas
from firebrick.compile.codegen.memory import BYTE, MemRef
from firebrick.compile.codegen.optimizer import Blocks, ChunkKernel, begin
from firebrick.compile.codegen.scalars import FUNCTIONS
from firebrick.compile.codegen.values import Index, Value, select
from firebrick.compile.ir.expressions import FLOAT64, INT64, Apply, Constant, Load, walk
from firebrick.compile.ir.rule import RuleCode
from firebrick.runtime.format.encodings import whole
from firebrick.runtime.manifest import Rule
from firebrick.runtime.optimizers import FIRST_COEFFICIENT, SCALE
from firebrick.runtime.training.control import BAD_INPUT, STATUS, Arrays, ControlLayout, decide


class _Numbers:
    """Part of a binding of float64, indexed like a list."""

    def __init__(self, memory: MemRef, start: int = 0) -> None:
        self._memory, self._start = memory, start

    def __getitem__(self, at: Index) -> Value:
        return self._memory.load(at + self._start)

    def __setitem__(self, at: Index, value: Value | float) -> None:
        self._memory.store(at + self._start, _real(self._memory.kernel, value))


class _Machine:
    def __init__(self, kernel: Builder) -> None:
        self._kernel, self.each, self.when = kernel, kernel.each, kernel.when
        self.sqrt, self.real = FUNCTIONS["sqrt"], partial(_real, kernel)

    def unless(self, condition: Value) -> Iterator[None]:
        return self.when(~condition)

    def select(self, condition: Value, yes: Any, no: Any) -> Value:
        return select(condition, self.real(yes), self.real(no))

    def integer(self, number: Value) -> Value:
        return number.cast(INT64)


def decide_kernel(
    layout: ControlLayout, codes: Sequence[RuleCode], squares_bytes: int, blocks: Blocks
) -> ChunkKernel:
    """Its last operand is the gradient program's flags, and in place of an offset their number."""
    kernel, memories, _, checks = begin(blocks, FLOAT64, FLOAT64, FLOAT64, BYTE)
    control, squares, coefficients, flags = memories
    parts = [_Numbers(control, start) for start in layout.starts[:-1]]
    arrays = Arrays(*[*parts, _Numbers(squares), _Numbers(coefficients)])
    alike = defaultdict(list)
    for number, (rule, code) in enumerate(zip(layout.rules, codes, strict=True)):
        alike[_structural_key(rule, code)].append(number)
    halves = [
        (numbers, partial(_scalar_half, kernel, layout.rules[numbers[0]], codes[numbers[0]]))
        for numbers in alike.values()
    ]
    for _ in blocks.once(kernel):
        decide(_Machine(kernel), layout, arrays, halves)
        for check in kernel.each(0, checks):
            for _ in kernel.when(flags.load(check) > 0):
                arrays.new[STATUS] = BAD_INPUT
    sizes = (layout.bytes, "rw"), (squares_bytes, "ro"), (layout.coefficient_bytes, "rw"), (1, "ro")
    return ChunkKernel(layout.spec["decide"], [(whole(n), access) for n, access in sizes], kernel)


def _scalar_half(
    kernel: Builder, rule: Rule, code: RuleCode, given: Sequence[Value], scale: Value
) -> tuple[list[Value], dict[int, Value]]:
    formulas = Formulas(kernel, lambda load: given[load.address.offset])
    results = list(map(formulas.value, code.scalars))
    carried = len(results) - rule["coefficients"]
    return results[:carried], {
        SCALE: scale,
        **dict(enumerate(results[carried:], FIRST_COEFFICIENT)),
    }


def _structural_key(rule: Rule, code: RuleCode) -> Hashable:
    """Equal for rules with one scalar half, as those for tensors of several shapes often have."""
    numbers = {node: number for number, node in enumerate(walk(*code.scalars))}

    def described(node: Any) -> Hashable:
        if isinstance(node, Apply):
            return node.function, node.dtype, *map(numbers.get, node.operands)
        assert isinstance(node, Constant | Load)
        return node.address.offset if isinstance(node, Load) else repr(node)

    inputs = repr(
        [rule["hyperparameters"], rule["attributes"], rule["scalars"], [*rule["moments"]]]
    )
    return inputs, *map(numbers.get, code.scalars), *map(described, numbers)


def _real(kernel: Any, number: Value | float) -> Value:
    return number.cast(FLOAT64) if isinstance(number, Value) else kernel.constant(number, FLOAT64)
