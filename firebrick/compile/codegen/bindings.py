"""Groups a dispatch's buffers into bindings, of which a kernel can have only a few."""

import itertools
from collections.abc import Mapping

from firebrick.compile.ir.dispatches import Dispatch
from firebrick.compile.ir.expressions import Buffer

Binding = Mapping[Buffer, int]
"""Buffers that a dispatch takes as one, and their byte offsets in it."""

Places = Mapping[Buffer, tuple[int, int]]
"""Each buffer's argument, and its byte offset there."""


def by_argument(dispatch: Dispatch, places: Places) -> list[Binding]:
    """One binding for each argument that holds any of the buffers. The first in each is at 0."""
    placed = sorted(dispatch.bound, key=lambda buffer: places[dispatch.bound[buffer]])
    bindings: list[Binding] = []
    for _, buffers in itertools.groupby(placed, lambda buffer: places[dispatch.bound[buffer]][0]):
        starts = {buffer: places[dispatch.bound[buffer]][1] for buffer in buffers}
        bindings.append({buffer: at - min(starts.values()) for buffer, at in starts.items()})
    return bindings
