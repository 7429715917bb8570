"""Scatters."""

from firebrick.compile.codegen.cpu.elementwise import in_order
from firebrick.compile.codegen.evaluation import MemRefs
from firebrick.compile.codegen.gpu.teams import Team, split
from firebrick.compile.ir.kernel import Kernel, Scatter


def scatter_in(team: Team, memories: MemRefs, spec: Kernel, main_op: Scatter) -> None:
    """A stage that one team runs. Each thread makes in order the stores that could collide."""
    free, run = in_order(team.kernel, memories, spec, main_op)
    for item in team.kernel.each(team.member, team.limit(free.size), team.size):
        run(split(item, free.shape), None)
