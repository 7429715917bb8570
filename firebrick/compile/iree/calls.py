"""Writes a run of calls on parts of a function's buffers.

Where callees repeat, it is a loop over a table, so that the code does not grow with depth.
"""

from collections.abc import Sequence

from firebrick.compile.iree.module import FunctionWriter, IreeModule
from firebrick.compile.iree.step import Call

_LIST = "!util.list<!hal.buffer>"
_ENTRY = 8  # bytes


def write_calls(module: IreeModule, function: FunctionWriter, calls: Sequence[Call]) -> None:
    number, distinct = function.constant, {call.callee: call for call in calls}
    if len(distinct) == len(calls):
        for callee, parts in calls:
            buffers = [function.part(f"%buffer{n}", number(at), size) for n, at, size in parts]
            module.call(function, callee, buffers)
        return
    used = {n: None for call in calls for n, _, _ in call.parts}
    positions, callees = ({key: n for n, key in enumerate(each)} for each in (used, distinct))
    buffers_list = function.define(f"util.list.create {number(len(used))} : {_LIST}")
    function.write(f"util.list.resize {buffers_list}, {number(len(used))} : {_LIST}")
    for n, position in positions.items():
        place = f"{buffers_list}[{number(position)}]"
        function.write(f"util.list.set {place}, %buffer{n} : !hal.buffer -> {_LIST}")
    # The table starts with where each call's entries are: its callee, and then its parts.
    starts, entries = [], list[int]()
    for callee, parts in calls:
        starts.append(_ENTRY * (len(calls) + len(entries)))
        entries += [callees[callee], *(at * len(used) + positions[n] for n, at, _ in parts)]
    count = len(values := starts + entries)
    table = function.define(
        f"util.buffer.constant : !util.buffer = dense<{values}> : tensor<{count}xi64>"
    )

    def load(at: str) -> str:
        entry = f"{table}[{at} for {number(_ENTRY)}] : !util.buffer{{{number(_ENTRY * count)}}}"
        value = function.define(f"util.buffer.load {entry} -> i64")
        return function.define(f"arith.index_cast {value} : i64 to index")

    def part(first: str, position: int, size: int) -> str:
        entry = load(function.compute("addi", first, number(_ENTRY * (1 + position))))
        at, which = (function.compute(op, entry, number(len(used))) for op in ("divui", "remui"))
        whole = function.define(f"util.list.get {buffers_list}[{which}] : {_LIST} -> !hal.buffer")
        return function.part(whole, at, size)

    for turn in function.repeat(number(len(calls))):
        wanted = load(first := load(function.compute("muli", turn, number(_ENTRY))))
        for callee, parts in distinct.values():
            for _ in function.when_equal(wanted, number(callees[callee]), "index"):
                buffers = [part(first, n, size) for n, (_, _, size) in enumerate(parts)]
                module.call(function, callee, buffers)
