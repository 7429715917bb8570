"""A recipe's predict as an ONNX model, by torch's exporter."""

import contextlib
import copy
import io
import itertools
import json
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
import sympy
import torch
from onnx_ir.passes import common as passes
from torch import Tensor
from torch.export import Dim

from firebrick.export.capture.call import Call
from firebrick.export.frontends.flexible import resized
from firebrick.export.frontends.onnx.dynamic_axes import RANGES_KEY
from firebrick.export.onnx_translations import TRANSLATIONS
from firebrick.export.pytrees import Arguments, flatten
from firebrick.export.replica import ModelTensors, Replica
from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic.python_functions import symbolic_len
from firebrick.export.symbolic.ranges import fixing
from firebrick.export.torch_compat import FakeTensor
from firebrick.runtime import sizes
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.manifest import FreeDim, Table

LARGEST_FILE = 2**31 - 1  # protobuf's limit
_SEARCHED_SIZES = 130

FreeAxes = Sequence[Mapping[int, int]]
"""For each input, the sizes of its free axes."""


class _Flat(torch.nn.Module):
    """Takes and returns plain tensors, so that floats stay inputs and any nesting will do."""

    def __init__(self, model: torch.nn.Module, call: Call) -> None:
        super().__init__()
        self.model, self._call = model, call
        self._dtypes = [x.dtype for x in call.arguments.tensors()]

    def forward(self, *leaves: Tensor) -> tuple[Tensor, ...]:
        call, outputs = self._call, dict[str, Any]()
        # A float argument is computed with as a float64, whatever dtype the file takes it in.
        given = [x.to(dtype) for x, dtype in zip(leaves, self._dtypes, strict=True)]
        with symbolic_len():
            result = call.arguments.call(partial(call.function, self.model), given)
        flatten(result, "output", outputs)
        return tuple(map(torch.as_tensor, outputs.values()))


class OnnxExporter:
    def __init__(self, tensors: ModelTensors, call: Call, output_names: list[str]) -> None:
        self._tensors, self._call, self._output_names = tensors, call, output_names

    def export(
        self, inputs: Sequence[Tensor], arguments: Arguments
    ) -> tuple[onnx_ir.Model, set[Table]]:
        """Exports with a dynamic axis for each free size in `arguments`, which `inputs` are like.

        Also returns sizes at which the model may take another branch. Raises FreeSizeError if
        torch's exporter fixes an axis.
        """
        # torch.export treats an axis of size 0 or 1 as static.
        table = [dim["example"] for dim in arguments.dims]
        for size in (size for shape in arguments.shapes for size in shape):
            for dim in sizes.dims_of(size):
                while sizes.evaluate(size, table) < 2:
                    table[dim.slot] += 1
        inputs = [
            resized(x, [sizes.evaluate(size, table) for size in shape])
            for x, shape in zip(inputs, arguments.shapes, strict=True)
        ]
        free = [{at: n for at, n in enumerate(x) if sizes.is_free(n)} for x in arguments.shapes]
        axes = tuple(dict.fromkeys(each, Dim.AUTO) or None for each in free)
        program = self._program(inputs, (axes,) if any(axes) else None)
        if not any(axes):
            return program.model, set()
        assert program.exported_program is not None
        _require_free(program, free, arguments.dims)
        _name_axes(program.model, free)
        return program.model, _edges(program.exported_program, free, table)

    def _program(self, inputs: Sequence[Tensor], shapes: Any) -> torch.onnx.ONNXProgram:
        try:
            with (
                _silence(),
                torch.random.fork_rng([]),
                torch.no_grad(),
                _replica(self._tensors).active(training=False) as model,
            ):
                program = torch.onnx.export(
                    _Flat(model, self._call).eval(),
                    tuple(x.clone() for x in inputs),
                    input_names=list(self._call.arguments.leaves),
                    output_names=self._output_names,
                    dynamic_shapes=shapes,
                    custom_translation_table=TRANSLATIONS,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            reason = "\n".join(str(cause).strip().splitlines()[:2])
            free = " with a free batch axis or other free sizes" if shapes else ""
            problem = f"torch cannot export this model to ONNX{free}: {reason}"
            raise UnsupportedError(problem) from error
        assert program is not None
        return program


def require_small(tensors: ModelTensors) -> None:
    if (size := sum(tensor.nbytes for tensor in tensors.by_name.values())) > LARGEST_FILE:
        raise UnsupportedError(
            f"The model's tensors take {size} bytes, and an ONNX file holds {LARGEST_FILE}. "
            "torch.onnx.export can write the weights to a second file."
        )


def save(model: onnx_ir.Model, path: Path, dims: Sequence[FreeDim]) -> None:
    """Writes and validates the model, without the exporter's notes, which hold source paths.

    ONNX has no bounds for its dynamic axes, so those of `dims` go into the metadata.
    """
    passes.ClearMetadataAndDocStringPass()(model)
    if dims:
        ranges = {dim["name"]: [dim["min"], dim["max"]] for dim in dims}
        model.metadata_props[RANGES_KEY] = json.dumps(ranges)
    onnx.save(onnx_ir.to_proto(model), path, format="protobuf")
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(f"torch's exporter made an invalid ONNX model: {error}") from error


def with_one_apart(
    many: onnx_ir.Model, single: onnx_ir.Model, index: int, axis: int
) -> onnx_ir.Model:
    """A model that runs `single` if input `index` has size 1 along `axis`, and otherwise `many`."""
    inputs, outputs = (
        [onnx_ir.Value(name=each.name, type=each.type, shape=each.shape) for each in values]
        for values in (many.graph.inputs, many.graph.outputs)
    )
    weights = []
    for prefix, branch in (("single", single.graph), ("many", many.graph)):
        for own, shared in zip(branch.inputs, inputs, strict=True):
            own.replace_all_uses_with(shared)
        branch.inputs.clear()
        own_weights = list(branch.initializers.values())
        branch.initializers.clear()
        for value in (*own_weights, *(y for node in branch.all_nodes() for y in node.outputs)):
            value.name = value.name and f"{prefix}/{value.name}"
        weights += own_weights
    size = onnx_ir.node("Shape", [inputs[index]], {"start": axis, "end": axis + 1})
    one = onnx_ir.node("Constant", [], {"value_ints": [1]})
    is_one = onnx_ir.node("Equal", [*size.outputs, *one.outputs])
    branches = {"then_branch": single.graph, "else_branch": many.graph}
    choice = onnx_ir.node("If", is_one.outputs, branches, outputs=outputs)
    graph = onnx_ir.Graph(
        inputs,
        outputs,
        nodes=[size, one, is_one, choice],
        initializers=weights,
        opset_imports=single.opset_imports | many.opset_imports,
        name="by_size",
    )
    functions = (single.functions | many.functions).values()
    model = onnx_ir.Model(graph, ir_version=many.ir_version, functions=list(functions))
    return passes.DeduplicateHashedInitializersPass(size_limit=LARGEST_FILE)(model).model


def _require_free(program: Any, free: FreeAxes, dims: Sequence[FreeDim]) -> None:
    fakes = _traced_inputs(program.exported_program)
    ranges = program.exported_program.range_constraints
    pinned = {symbol for symbol, ends in ranges.items() if ends.lower == ends.upper}
    fixed = {
        f"axis {axis} of {value.name}": size
        for value, fake, axes in zip(program.model.graph.inputs, fakes, free, strict=True)
        for axis, size in axes.items()
        if isinstance(traced := fake.shape[axis], int) or traced.node.expr in pinned
    }
    if fixed:
        reason = (
            f"torch's ONNX exporter fixes {next(iter(fixed))}, as it does for a scan along it or "
            "for int() or math.sqrt() of its size"
        )
        raise fixing(reason, SourceLocation(), sizes.dims_of(*fixed.values()), dims)


def _traced_inputs(program: torch.export.ExportedProgram) -> list[Any]:
    inputs = program.graph_signature.user_inputs
    return [n.meta["val"] for n in program.graph.find_nodes(op="placeholder") if n.name in inputs]


def _claims(program: torch.export.ExportedProgram) -> set[Any]:
    """What the export took for granted about the sizes."""
    fakes = _traced_inputs(program)
    shapes = next(x.fake_mode.shape_env for x in fakes if isinstance(x, FakeTensor))
    assert shapes is not None
    claims = [each.expr for each in shapes.guards]
    claims += [each.expr for group in shapes.deferred_runtime_asserts.values() for each in group]
    for symbol, bounds in program.range_constraints.items():
        claims += [sympy.Ge(symbol, bounds.lower)] if bounds.lower.is_Integer else []
        claims += [sympy.Le(symbol, bounds.upper)] if bounds.upper.is_Integer else []
    return {shapes.replace(each) for each in claims}


def _name_axes(model: onnx_ir.Model, free: FreeAxes) -> None:
    """Writes every shape in terms of the free dimensions, in place of torch's symbols."""
    names = {
        str(list(value.shape or ())[axis]): str(size)
        for value, axes in zip(model.graph.inputs, free, strict=True)
        for axis, size in axes.items()
    }

    def factor(match: re.Match[str]) -> str:
        name = names.get(match[0], match[0])
        return name if name.isidentifier() else f"({name})"

    def renamed(size: Any) -> Any:
        if isinstance(size, int) or size.value is None:
            return size
        return names.get(size.value) or re.sub(r"\w+", factor, size.value)

    results = (value for node in model.graph.all_nodes() for value in node.outputs)
    for value in (*model.graph.inputs, *results):
        if value.shape is not None:
            value.shape = onnx_ir.Shape(map(renamed, value.shape))


def _edges(
    program: torch.export.ExportedProgram, free: FreeAxes, example: Sequence[int]
) -> set[Table]:
    """For each guard that the export made and each dimension in it, sizes that violate it."""
    fakes = _traced_inputs(program)
    symbols = {
        expression: size
        for fake, axes in zip(fakes, free, strict=True)
        for axis, size in axes.items()
        if (expression := fake.shape[axis].node.expr).is_Symbol
    }

    def violates(claim: Any, table: Table) -> bool:
        values = {key: sympy.Integer(sizes.evaluate(n, table)) for key, n in symbols.items()}
        with contextlib.suppress(ZeroDivisionError):
            return claim.xreplace(values) == sympy.false
        return False

    edges = set[Table]()
    for claim in _claims(program):
        near = {int(n) + step for n in claim.atoms(sympy.Integer) for step in (-1, 0, 1)}
        for dim in sizes.dims_of(*map(symbols.get, claim.free_symbols)):
            own = sorted(n for n in {*range(_SEARCHED_SIZES), *near} if dim.low <= n <= dim.high)
            tables = ((*example[: dim.slot], n, *example[dim.slot + 1 :]) for n in own)
            edges |= set(itertools.islice(filter(partial(violates, claim), tables), 1))
    return edges


def _replica(tensors: ModelTensors) -> Replica:
    """A replica on copies of the tensors, because forward may write to its state."""
    copies = copy.deepcopy(tensors.by_name)
    for name, values in tensors.deferred.items():
        loaded = torch.from_numpy(np.asarray(values))
        is_parameter = isinstance(copies[name], torch.nn.Parameter)
        copies[name] = torch.nn.Parameter(loaded, requires_grad=False) if is_parameter else loaded
    return Replica(tensors, copies)


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    """The exporter warns about its own internals, and prints the graph when it fails."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
