"""The kernel of `runtime.training.control.decide`."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from firebrick.compile.codegen.builder import Builder
from firebrick.compile.codegen.evaluation import Formulas
from firebrick.compile.codegen.memory import BYTE
from firebrick.compile.codegen.optimizer import Blocks, ChunkKernel, begin
from firebrick.compile.codegen.values import Value
from firebrick.compile.ir.expressions import FLOAT64, Apply, Constant, Load, walk
from firebrick.compile.ir.rule import RuleCode
from firebrick.runtime.format.encodings import whole
from firebrick.runtime.manifest import Rule
from firebrick.runtime.optimizers import FIRST_COEFFICIENT, SCALE
from firebrick.runtime.training.control import BAD_INPUT, STATUS, ControlLayout, decide


def decide_kernel(
    layout: ControlLayout, codes: Sequence[RuleCode], squares_bytes: int, blocks: Blocks
) -> ChunkKernel:
    """Its last operand is the gradient program's flags, and in place of an offset their number."""
    kernel, memories, _, checks = begin(blocks, FLOAT64, FLOAT64, FLOAT64, BYTE)
    control, squares, coefficients, flags = memories
    machine = blocks.machine(kernel)
    arrays = machine.arrays(layout, control, squares, coefficients)
    alike = defaultdict(list)
    for number, (rule, code) in enumerate(zip(layout.rules, codes, strict=True)):
        alike[_structural_key(rule, code)].append(number)
    halves = [
        (numbers, partial(_scalar_half, kernel, layout.rules[numbers[0]], codes[numbers[0]]))
        for numbers in alike.values()
    ]
    decide(machine, layout, arrays, halves, machine.summing)
    for check in machine.spread(0, checks):
        for _ in kernel.when(flags.load(check) > 0):
            arrays.new[STATUS] = BAD_INPUT
    machine.finish()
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
