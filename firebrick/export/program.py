"""A captured call, decomposed into primitives, with its inputs and results sorted by role."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import fx

from firebrick.export.capture.capture import Capture, Signature
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.dtypes import numpy_dtype, to_numpy
from firebrick.export.ops.autocast import PRECISIONS
from firebrick.export.passes.decompose import Decomposer, Traces
from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic.questions import inquiring
from firebrick.export.trace import tracer
from firebrick.runtime.manifest import RESERVED_PREFIX, FreeDim, describe


@dataclass
class FlatProgram:
    graph: fx.Graph
    signature: Signature
    state: dict[str, fx.Node]  # what it reads, constants included, in order of first use
    constants: dict[str, np.ndarray]
    key: fx.Node
    inputs: list[fx.Node]
    outputs: list[fx.Node]
    gradients: dict[str, fx.Node]
    writes: dict[str, fx.Node]
    dropped_writes: list[str]
    half: str | None  # the coarsest 16-bit format that any value is rounded to
    scales_loss: bool
    controls: int = 0  # how many of the last inputs the runtime supplies itself
    captured: Capture | None = None  # kept if it has dropped writes
    dims: list[FreeDim] = field(default_factory=list)  # in the order of their slots
    holds_backward: bool = False  # it has no `gradients`, but differentiates its first output
    disposable: tuple[str, ...] = ()  # writes whose tensors a failed call may spoil

    @property
    def trains(self) -> bool:
        return bool(self.gradients) or self.holds_backward


def flatten_capture(
    captured: Capture,
    keep: Callable[[Any], bool],
    traces: Traces,
    diagnostics: Diagnostics,
    *,
    commits: bool,
) -> FlatProgram | None:
    """Decomposes a capture into the ops that `keep` accepts.

    None if a dtype is not supported. Without `commits`, writes to the state last only within the
    call.
    """
    decomposer = Decomposer(keep, traces, diagnostics)
    sources = [
        decomposer.placeholder(n.meta["val"]) for n in tracer.placeholders(captured.module.graph)
    ]
    with inquiring(captured.signature.dims):
        results = iter(decomposer.inline(captured.module, sources))
    outputs = [next(results) for _ in captured.signature.output_names]
    gradients = {name: next(results) for name in captured.gradients}
    state = dict(zip(captured.state, sources, strict=False))
    key, *inputs = sources[len(state) :]
    changed = {
        name: new for name, new in zip(state, results, strict=True) if new is not state[name]
    }
    writes = changed if commits else {}
    decomposer.finish([*outputs, *gradients.values(), *writes.values()])
    constants = {}
    try:
        for node in (*inputs, *outputs):
            numpy_dtype(node.meta["val"].dtype)
        for node, tensor in decomposer.constants.items():
            if node.users:
                array = np.array(to_numpy(tensor), order="C")
                name = _constant_name(array)
                constants[name] = array
                node.replace_all_uses_with(state.setdefault(name, node))
    except NotImplementedError as error:
        diagnostics.add(SourceLocation(), str(error))
        return None
    final = iter(tracer.outputs(decomposer.graph))
    names = {node: name for name, node in state.items()}
    used = {names[s]: s for n in decomposer.graph.nodes for s in n.all_input_nodes if s in names}
    return FlatProgram(
        graph=decomposer.graph,
        signature=captured.signature,
        state=used,
        constants=constants,
        key=key,
        inputs=inputs,
        outputs=[next(final) for _ in outputs],
        gradients={name: next(final) for name in gradients},
        writes={name: next(final) for name in writes},
        dropped_writes=[name for name in changed if name not in writes],
        half=next(
            (name for name, half in PRECISIONS.items() if half in decomposer.dtypes_16_bit), None
        ),
        scales_loss=key.meta["val"].numel() > 2,
        captured=captured if len(changed) > len(writes) else None,
        dims=captured.signature.dims,
    )


def _constant_name(array: np.ndarray) -> str:
    """A name from the constant's content, so that programs share equal constants."""
    digest = hashlib.sha256(describe(array.dtype, array.shape).encode() + array.tobytes())
    return f"{RESERVED_PREFIX}constant/{digest.hexdigest()[:20]}"
