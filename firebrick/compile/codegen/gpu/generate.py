"""Picks the generator for a GPU kernel."""

from typing import assert_never

from firebrick.compile.codegen.gpu.attention import backward, forward
from firebrick.compile.codegen.gpu.cumulative import cumulative
from firebrick.compile.codegen.gpu.elementwise import elementwise
from firebrick.compile.codegen.gpu.fused_loop import fused_form, fused_loop
from firebrick.compile.codegen.gpu.launches import Launches
from firebrick.compile.codegen.gpu.matmul.generate import matmul
from firebrick.compile.codegen.gpu.planes import from_planes, to_planes
from firebrick.compile.codegen.gpu.reduction import reduction
from firebrick.compile.codegen.gpu.rows import rows
from firebrick.compile.codegen.gpu.scatter import scatter
from firebrick.compile.codegen.gpu.sort import sort
from firebrick.compile.ir.kernel import (
    AttentionGradients,
    AttentionOutput,
    Cumulative,
    FromPlanes,
    Kernel,
    Loop,
    Matmul,
    Reduction,
    Repack,
    Rows,
    Scatter,
    Sort,
    Statement,
    ToPlanes,
)


def generate(launches: Launches, statement: Statement) -> bool:
    """Adds the statement's kernels. False for a loop whose body has to be launched instead."""
    if not isinstance(statement, Loop):
        _kernel(launches, statement)
    elif form := fused_form(statement):
        fused_loop(launches, statement, form)
    else:
        return False
    return True


def _kernel(launches: Launches, spec: Kernel) -> None:
    match main_op := spec.main_op:
        case None:
            elementwise(launches, spec)
        case Matmul():
            matmul(launches, spec, main_op)
        case Reduction():
            reduction(launches, spec, main_op)
        case Rows(stages=stages) if any(isinstance(each.main_op, Matmul) for each in stages):
            # It was fused for a CPU's cache, and has no local buffer.
            for stage in stages:
                _kernel(launches, stage)
        case Rows():
            rows(launches, spec, main_op)
        case Scatter():
            scatter(launches, spec, main_op)
        case Cumulative():
            cumulative(launches, spec, main_op)
        case Sort():
            sort(launches, spec, main_op)
        case ToPlanes():
            to_planes(*launches.begin(), spec, main_op)
        case FromPlanes():
            from_planes(*launches.begin(), spec, main_op)
        case AttentionOutput():
            forward.output(launches, spec, main_op)
        case AttentionGradients():
            backward.gradients(launches, spec, main_op)
        case Repack():
            raise AssertionError("a GPU never packs")
        case _:
            assert_never(main_op)
