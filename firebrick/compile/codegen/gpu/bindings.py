"""Fits a kernel's buffers into the few bindings that a launch can have.

Buffers in one argument of the function can share a binding. If even the arguments are too many, the
buffers of the smallest are staged: copied into the workspace before the launch, and back if
they are written.
"""

from collections import defaultdict
from dataclasses import dataclass

from firebrick.compile.codegen.bindings import Binding, Places, by_argument
from firebrick.compile.ir.dispatches import Dispatch
from firebrick.compile.ir.expressions import Buffer
from firebrick.runtime.manifest import aligned

# With one more, IREE's CUDA driver fails the whole module at its first call.
MAX_BINDINGS = 16


@dataclass(frozen=True)
class Launch:
    """`staged` gives byte offsets in the workspace, which is the last binding if it is used."""

    bindings: list[Binding]
    staged: Binding
    workspace: int


def launch_of(dispatch: Dispatch, places: Places, local_bytes: int) -> Launch:
    """The kernel's own rows take the first `local_bytes` of the workspace."""
    room = MAX_BINDINGS - bool(local_bytes)
    if len(dispatch.buffers) <= room:
        return Launch([{buffer: 0} for buffer in dispatch.bound], {}, local_bytes)
    shared = by_argument(dispatch, places)
    if len(shared) <= room:
        return Launch(shared, {}, local_bytes)
    shared.sort(key=lambda binding: -sum(buffer.byte_size for buffer in binding))
    # A result that is computed in place lies where its operand does, and still must.
    at_place: dict[tuple[int, int], list[Buffer]] = defaultdict(list)
    for binding in shared[MAX_BINDINGS - 1 :]:
        for buffer in binding:
            at_place[places[dispatch.bound[buffer]]].append(buffer)
    staged, end = dict[Buffer, int](), aligned(local_bytes)
    for buffers in at_place.values():
        staged |= dict.fromkeys(buffers, end)
        end += aligned(max(1, *(buffer.byte_size for buffer in buffers)))
    return Launch(shared[: MAX_BINDINGS - 1], staged, end)
