"""From the steps that lowering gives to those that run."""

from collections.abc import Collection, Sequence

from firebrick.compile.ir.expressions import Buffer
from firebrick.compile.ir.kernel import Statement
from firebrick.compile.passes.buffer_reuse import in_place_in_loops
from firebrick.compile.passes.chunked_loss import stream
from firebrick.compile.passes.fusion import fuse, prune
from firebrick.compile.passes.reduction_fusion import fuse_rows


def optimise(statements: Sequence[Statement], kept: Collection[Buffer]) -> list[Statement]:
    """`kept` are the scratch buffers that are read afterwards."""
    statements = stream(prune(statements, set(kept)), kept)
    return in_place_in_loops(fuse_rows(prune(fuse(statements), set(kept)), kept), kept)
