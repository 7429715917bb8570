"""DP-SGD runs one example's graph on many rows at once. This compares that with a loop."""

from dataclasses import replace

import torch

from firebrick.compile.lowering.graph import is_primitive
from firebrick.export.capture.call import Call
from firebrick.export.capture.capture import Capture, capture
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.dp_sgd.examples import Each
from firebrick.export.dp_sgd.vmap import Vmap
from firebrick.export.program import flatten_capture
from firebrick.export.pytrees import Arguments
from firebrick.export.replica import ModelTensors
from firebrick.export.symbolic import symint
from firebrick.export.symbolic.dynamic_shapes import size_at
from firebrick.export.symbolic.nodes import at_call
from firebrick.export.symbolic.questions import inquiring
from firebrick.export.trace import tracer
from firebrick.runtime.manifest import FreeDim
from firebrick.tools.verification.diagnosis.bisect import evaluate

ROWS = 3
_TRACES = {}


def flattened(captured):
    diagnostics = Diagnostics()
    flat = flatten_capture(captured, is_primitive, _TRACES, diagnostics, commits=False)
    diagnostics.raise_if_any()
    return flat


def results(flat, key, inputs):
    constants = {node: torch.tensor(flat.constants[name]) for name, node in flat.state.items()}
    sources = constants | {flat.key: key} | dict(zip(flat.inputs, inputs, strict=True))
    return evaluate(flat.outputs, sources)


def check(function, inputs, *, shares, is_free):
    """With `shares`, only the first input differs by example."""
    arguments = Arguments(inputs, [f"x{n}" for n in range(len(inputs))])
    call = Call("case", lambda _, *given: function(*given), arguments)
    one = flattened(capture(ModelTensors(torch.nn.Identity()), call, Diagnostics()))
    keys, inputs = torch.arange(2 * ROWS).view(ROWS, 2), arguments.tensors()
    varying = inputs[:1] if shares else inputs
    stacked = [
        torch.stack([x * (1 - row / 16) if x.is_floating_point() else x for row in range(ROWS)])
        for x in varying
    ]
    shared = inputs[len(varying) :]
    constants = {node: torch.tensor(one.constants[name]) for name, node in one.state.items()}

    def on_rows(_, keys, *given):
        given = [Each(x) if n < len(varying) else x for n, x in enumerate(given)]
        sources = {one.key: Each(keys)} | dict(zip(one.inputs, given, strict=True)) | constants
        values = (rows := Vmap(count)).run(one.graph, sources)
        return [rows.of(values[node]) for node in one.outputs]

    dims = [FreeDim(name="rows", min=1, max=9, example=ROWS)] * is_free
    count = symint(size_at(dims[0], 0)) if is_free else ROWS
    examples = [
        torch.empty(count, *x.shape[1:], dtype=x.dtype, device="meta") for x in (keys, *stacked)
    ]
    with inquiring(dims):
        module = tracer.functional(tracer.trace(on_rows, [keys[0], *examples, *shared]))
    many = flattened(Capture(module, replace(one.signature, dims=dims), [], []))
    for node in many.graph.nodes:
        node.args = at_call(node.args, [ROWS])
    actual = results(many, keys[0], [keys, *stacked, *shared])
    each = [results(one, keys[row], [*(x[row] for x in stacked), *shared]) for row in range(ROWS)]
    expected = list(map(torch.stack, zip(*each, strict=True)))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)


def assert_batches_as_a_loop(functions, name):
    function, inputs = functions.cases[name]
    for shares in (False, True)[: len(inputs)]:
        for is_free in (False, True):
            check(function, inputs, shares=shares, is_free=is_free)
