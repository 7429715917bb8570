"""A whole step as a function of a CPU's module, which reads the status itself."""

from collections.abc import Sequence

import numpy as np

from firebrick.compile.ir.expressions import FLOAT32
from firebrick.compile.iree.calls import write_calls
from firebrick.compile.iree.module import WAKING_WORK, IreeModule, Written
from firebrick.compile.iree.step import Call, ChunkCall, WholeStep
from firebrick.runtime.training.control import UPDATED

_ELEMENT_WORK = 24  # instructions for each element, in the norm and the update together


def add_step(module: IreeModule, step: WholeStep) -> None:
    function, gain = module.caller(step.name, step.buffers), _ELEMENT_WORK * step.elements
    number = function.constant

    def call(runs: Sequence[Sequence[Call]]) -> int:
        for calls in runs:
            write_calls(module, function, calls)
        return sum(module.all_gains[each.callee] for calls in runs for each in calls)

    def written(chunk: ChunkCall) -> Written:
        ranges = [
            function.range(access, argument, number(start), number(size))
            for (_, access), (argument, start, size) in zip(
                chunk.kernel.operands, chunk.parts, strict=True
            )
        ]
        operands = [function.define(f"arith.constant {n} : i32") for n in chunk.operands]
        text = module.chunk_call(chunk.kernel, number(chunk.groups), *operands)
        return Written(chunk.kernel, text, ranges, operands[0])

    def submit(groups: Sequence[Sequence[ChunkCall]]) -> int:
        if not any(groups):
            return 0
        module.submit(function, [list(map(written, group)) for group in groups if group])
        return -WAKING_WORK * module.unit.lanes(FLOAT32)

    for argument, size in step.sizes.items():
        function.import_buffer(argument, number(size))
    gain += call(step.gradient) + submit(step.decision)
    status = function.load_word(*step.status)
    updated = function.define(f"arith.constant {np.float64(UPDATED).view(np.int64)} : i64")
    for _ in function.when_equal(status, updated, "i64"):
        gain += call(step.commit) + submit(step.update)
    module.add_function(function, gain)
