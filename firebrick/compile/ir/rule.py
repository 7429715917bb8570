"""An optimizer's rule in the kernel IR: expressions that a target wraps in its own loops."""

from dataclasses import dataclass

import numpy as np

from firebrick.compile.ir.expressions import Buffer, Expression, Load

_OPERAND = "operand"


@dataclass(frozen=True, eq=False)
class RuleCode:
    """The halves of an `export.optimizers.rule.Rule`.

    The scalar half loads its inputs from the operand 0. A variant's update gives the new weight and
    moments from the `manifest.OPERANDS`, and is empty unless the rule is elementwise.
    """

    scalars: tuple[Expression, ...]
    updates: tuple[tuple[Expression, ...], ...]


def operand(number: int, dtype: np.dtype, size: int) -> Buffer:
    return Buffer(dtype, size, (_OPERAND, number, 0))


def operand_of(load: Load) -> int:
    assert load.buffer.place
    return load.buffer.place[1]
