"""Finds the first op of an eager run whose result the captured graph does not have."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from firebrick.export.graphs import ancestors
from firebrick.export.source_location import SourceLocation
from firebrick.export.trace.op_log import OpLog
from firebrick.runtime.goldens import digest, distance, norm_of
from firebrick.tools.verification.diagnosis.bisect import Piece, evaluate, is_op
from firebrick.tools.verification.diagnosis.stages import StageGraph
from firebrick.tools.verification.observation import Key
from firebrick.tools.verification.reference.eager import Situation

# The eager run and the captured graph both use torch's own kernels, mostly the same ones.
TOLERANCE = 1e-4
# Extra tolerance, as a fraction of an op's largest input, for a result that is zero in theory.
CANCELLATION = 1e-6


@dataclass
class Divergence:
    location: SourceLocation | None
    piece: Piece | None
    """The captured ops that should have given `expected`."""
    expected: np.ndarray | None


def find_divergence(stage: StageGraph, situation: Situation, missed: Key) -> Divergence:
    """Matches each op of an eager run with a captured node, and returns the first with no match.

    Fused and overridden ops are traced as other ops, so for those only the last result of the
    source line counts.
    """
    nodes = [node for node in next(iter(stage.sources)).graph.nodes if node.op == "call_function"]
    captured: dict[tuple[int, ...], dict[fx.Node, np.ndarray]] = defaultdict(dict)

    def keep(node: fx.Node, value: Any) -> None:
        if isinstance(value, Tensor):
            captured[tuple(value.shape)][node] = _digest(value)

    for source, value in stage.sources.items():
        keep(source, value)
    evaluate([node for node in nodes if not _is_check(node)], stage.sources, keep)
    log = OpLog(_summary)
    eager = situation.run(watch=log.watch)
    traced = {node.meta["location"] for node in nodes}
    for number, op in enumerate(log.ops):
        shape, wanted, allowed = op.summary
        after = log.ops[number + 1].location if number + 1 < len(log.ops) else SourceLocation()
        if op.location not in traced and _line(after) == _line(op.location):
            continue
        if not any(distance(each, wanted) <= allowed for each in captured[shape].values()):
            line = [node for node in nodes if _line(node.meta["location"]) == _line(op.location)]
            alike = [node for node in line if node in captured[shape]]
            same_op = [node for node in alike if node.meta["location"] == op.location]
            alike = same_op[:1] or alike[-1:]
            if alike:
                piece = Piece.cut(line, alike, stage.sources)
                return Divergence(op.location, piece, _result_of(number, situation))
            first_use = op.location
            break
    else:
        # Every op agrees, so a write or a gradient has gone missing.
        first_use = log.first_use.get(missed[1])  # type: ignore[assignment]
    if (last := stage.results.get(missed)) is None:
        return Divergence(first_use, None, None)
    piece = Piece.cut(ancestors([last], is_op), [last], stage.sources)
    location = first_use or last.meta.get("location")
    expected = eager.tensors.get(missed, situation.state.get(missed[1]))
    return Divergence(location, piece, None if expected is None else np.asarray(expected))


def _line(location: SourceLocation) -> SourceLocation:
    return replace(location, op="")


def _is_check(node: fx.Node) -> bool:
    return node.meta.get("val") is None


def _digest(tensor: Tensor) -> np.ndarray:
    return digest(tensor.numpy(force=True))


def _summary(number: int, result: Tensor, inputs: list[Tensor]) -> Any:
    found = _digest(result)
    floats = (x for x in inputs if x.is_floating_point())
    largest = max((norm_of(_digest(x)) for x in floats), default=0)
    return tuple(result.shape), found, TOLERANCE * norm_of(found) + CANCELLATION * largest


def _result_of(wanted: int, situation: Situation) -> np.ndarray:
    log = OpLog(lambda number, result, _: torch.clone(result) if number == wanted else None)
    situation.run(watch=log.watch)
    return log.ops[wanted].summary.numpy(force=True)
