"""Dead code elimination: drops the stores and statements whose results nothing reads."""

from collections.abc import Sequence
from dataclasses import replace

from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import Loop, Statement
from firebrick.compile.ir.program import Program, statements_of


def remove_dead_code(program: Program) -> Program:
    return replace(program, main=_live(statements_of(program.main), set(program.live_out)))


def _live(statements: Sequence[Statement], needed: set[Buffer]) -> list[Statement]:
    """`needed` has the scratch buffers that are read afterwards. It gains those that these read."""

    def is_wanted(buffer: Buffer) -> bool:
        return buffer.place is not None or buffer in needed

    kept: list[Statement] = []
    for statement in reversed(statements):
        if not any(map(is_wanted, statement.writes)):
            continue
        if isinstance(statement, Loop):
            # A later iteration reads what an earlier one wrote, so this goes to a fixed point.
            count = -1
            while count != len(needed):
                count = len(needed)
                body = _live(statement.body, needed)
            statement = replace(statement, body=tuple(body))
        else:
            stores = (store for store in statement.epilogue if is_wanted(store.target.buffer))
            statement = replace(statement, epilogue=tuple(stores))
        needed.update(statement.reads)
        kept.append(statement)
    return kept[::-1]
