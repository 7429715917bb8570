"""A CPU module's `predict`, for hosts that have IREE's runtime and not Firebrick's.

It takes the brick's data section and the inputs of predict's first program, at any of its sizes,
and returns the outputs.
"""

import itertools
import math

import numpy as np

from firebrick.compile.codegen.values import mlir_type
from firebrick.compile.iree.host import OUT_OF_RANGE, quoted
from firebrick.compile.iree.module import RESOURCE, FunctionWriter
from firebrick.runtime import manifest
from firebrick.runtime.execution.layout import KEY
from firebrick.runtime.manifest import ARENA, Manifest, sizes_of


def predict_function(described: Manifest) -> str:
    if not described["predict"]:
        return ""
    program = described["predict"]["programs"][0]
    schedule, inputs = program["schedule"], program["inputs"]
    views = [f"%input{number}: !hal.buffer_view" for number in range(len(inputs))]
    function = FunctionWriter("predict", 1, *views)
    number, define = function.constant, function.define
    table = function.find_dims(
        program.get("dims", []),
        list(map(sizes_of, inputs)),
        lambda n, axis: define(f"hal.buffer_view.dim<{views[n]}>[{axis}] : index"),
    )
    arena = _filled_arena(function, program)
    for slot, value in enumerate(table):
        place = number(schedule["sizes"] + 8 * slot)
        function.write(f"hal.buffer.store<{arena} : !hal.buffer>[{place}] value({value} : i64)")
    starts = [0, *itertools.accumulate(bucket["size"] for bucket in described["spans"])]
    for segment in manifest.fastest_segments(schedule):
        parts = []
        for kind, bucket, start, size in segment["arguments"]:
            whole, at = (arena, start) if kind == ARENA else ("%buffer0", starts[bucket] + start)
            parts.append(function.part(whole, number(at), size))
        function.call(segment["function"], parts)
    for at in range(schedule["flags"], schedule["flags"] + len(program["checks"])):
        flag = define(f"hal.buffer.load<{arena} : !hal.buffer>[{number(at)}] : i8")
        function.fail_if(flag, "i8", OUT_OF_RANGE, "an input or an index is out of range")
    results = []
    for tensor, at in zip(program["outputs"], schedule["outputs"], strict=True):
        part = f"buffer({arena} : !hal.buffer)[{number(at)}, {_bytes(function, tensor)}]"
        layout = _layout(function, tensor)
        results.append(define(f"hal.buffer_view.create {part} {layout} : !hal.buffer_view"))
    return function.text(results)


def _filled_arena(function: FunctionWriter, program: manifest.Program) -> str:
    """Checks the inputs, and copies them into a new arena. The seed and the counter are 0."""
    schedule, number, define = program["schedule"], function.constant, function.define
    size = number(max(schedule["scratch_size"], 1))
    sized = f"{RESOURCE}{{{size}}}"
    arena, zero = (
        define(f"stream.resource.alloc uninitialized : {sized}"),
        define("arith.constant 0 : i8"),
    )
    captures = [f"{arena} as %arena: {sized}"]
    commands = []
    if schedule["key"] is not None:
        key = f"%arena[{number(schedule['key'])} for {number(KEY.size)}]"
        commands.append(f"stream.cmd.fill {zero}, {key} : i8 -> {sized}")
    for n, (tensor, at) in enumerate(zip(program["inputs"], schedule["inputs"], strict=True)):
        view, length = f"%input{n} : !hal.buffer_view", _bytes(function, tensor)
        layout, own = _layout(function, tensor), f"{RESOURCE}{{{length}}}"
        message = quoted(f"input {n + 1} of shape {list(sizes_of(tensor))}")
        function.write(f"hal.buffer_view.assert<{view}> message({message}) {layout}")
        data = define(f"hal.buffer_view.buffer<{view}> : !hal.buffer")
        source = define(
            f"stream.tensor.import {data} : !hal.buffer -> tensor<?xi8>{{{length}}} in {own}"
        )
        captures.append(f"{source} as %source{n}: {own}")
        ends = f"%source{n}[{number(0)}], %arena[{number(at)}]"
        commands.append(f"stream.cmd.copy {ends}, {length} : {own} -> {sized}")
    body = "\n".join(commands)
    done = define(
        f"stream.cmd.execute with({', '.join(captures)}) {{\n{body}\n}} => !stream.timepoint"
    )
    ready = define(f"stream.timepoint.await {done} => {arena} : {sized}")
    return define(
        f"stream.tensor.export {ready} : tensor<?xi8>{{{size}}} in {sized} -> !hal.buffer"
    )


def _bytes(function: FunctionWriter, tensor: manifest.Tensor) -> str:
    return function.size(math.prod(sizes_of(tensor)) * np.dtype(tensor["dtype"]).itemsize)


def _layout(function: FunctionWriter, tensor: manifest.Tensor) -> str:
    dtype = np.dtype(tensor["dtype"])
    element = "complex<f32>" if dtype.kind == "c" else mlir_type(dtype)
    kind = function.define(f"hal.element_type<{element}> : i32")
    encoding = function.define("hal.encoding_type<dense_row_major> : i32")
    shape = ", ".join(map(function.size, sizes_of(tensor)))
    return f"shape([{shape}]) type({kind}) encoding({encoding})"
