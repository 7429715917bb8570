"""Saves GELU's slope for the backward pass in place of its input.

The slope shares nearly all of its arithmetic with the value, so beside that it is almost free.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import FLOAT32, Apply, Buffer, Expression, Load, apply, walk
from firebrick.compile.ir.kernel import Kernel, Statement, Store
from firebrick.compile.ir.program import Program, statements_of

VALUE, SLOPE = "gelu", "gelu_slope"


def save_slopes(program: Program) -> Program:
    """It comes before fusion, which puts the slope's kernel in the epilogue that has the value."""
    statements, users = statements_of(program.main), defaultdict(list)
    for statement in statements:
        for buffer in statement.buffers:
            users[buffer].append(statement)
    kept, slopes = set(program.live_out), dict[Buffer, Buffer]()
    main: list[Statement] = []
    for statement in statements:
        main.append(_reading(slopes, statement) if slopes.keys() & statement.reads else statement)
        if not isinstance(statement, Kernel) or statement.main_op:
            continue
        for source in filter(None, (_operand(x, VALUE) for x in walk(*statement.expressions))):
            old, new = source.buffer, Buffer(FLOAT32, source.buffer.size)
            later = users[old][users[old].index(statement) + 1 :]
            if old.place or old in kept or not (later and _covers(source, statement)):
                continue
            if not any(old in _reading({old: new}, each).buffers for each in later):
                slopes[old] = new
                store = Store(replace(source, buffer=new), apply(SLOPE, source))
                main.append(replace(statement, epilogue=(store,)))
    return replace(program, main=main)


def _reading(slopes: Mapping[Buffer, Buffer], statement: Statement) -> Statement:
    """The statement, with loads in place of the slopes that it computes of these buffers."""

    def saved(node: Expression) -> Expression:
        if (source := _operand(node, SLOPE)) and source.buffer in slopes:
            return replace(source, buffer=slopes[source.buffer])
        return node

    return statement.rewritten(saved) if isinstance(statement, Kernel) else statement


def _operand(node: Expression, function: str) -> Load | None:
    match node:
        case Apply(name, (Load() as source,)) if name == function:
            return source
    return None


def _covers(source: Load, kernel: Kernel) -> bool:
    """Whether it reads each element once. A slope in 16 bits would be rounded once more."""
    dense = Affine.dense(kernel.shape, source.address.slowest_first())
    is_dense = source.address.normalised(kernel.shape) == dense and not source.indirect
    return is_dense and source.buffer.size == kernel.size and source.buffer.dtype == FLOAT32
