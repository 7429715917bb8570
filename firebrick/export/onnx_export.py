"""A recipe's predict as an ONNX model, by torch's exporter."""

import contextlib
import copy
import io
import itertools
import logging
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
import sympy
import torch
from onnx_ir.passes import common as passes
from torch import Tensor

from firebrick.export.capture.call import Call
from firebrick.export.onnx_translations import TRANSLATIONS
from firebrick.export.pytrees import flatten
from firebrick.export.replica import ModelTensors, Replica
from firebrick.export.torch_compat import FakeTensor
from firebrick.runtime.errors import UnsupportedError

LARGEST_FILE = 2**31 - 1  # protobuf's limit
_SEARCHED_ROWS = 130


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
        result = call.arguments.call(lambda *a, **k: call.function(self.model, *a, **k), given)
        flatten(result, "output", outputs)
        return tuple(map(torch.as_tensor, outputs.values()))


class OnnxExporter:
    def __init__(self, tensors: ModelTensors, call: Call, output_names: list[str]) -> None:
        self._tensors, self._call, self._output_names = tensors, call, output_names

    def fixed(self, inputs: Sequence[Tensor]) -> onnx_ir.Model:
        return self._program(inputs, None).model

    def free(
        self, inputs: Sequence[Tensor], split: Sequence[bool], axis: int
    ) -> tuple[onnx_ir.Model, set[int]]:
        """Exports with a dynamic `axis` in the `split` inputs.

        Also returns the sizes of that axis at which the model may take another branch.
        """
        program = self._program(inputs, (tuple({axis: "batch"} if x else None for x in split),))
        for value in itertools.compress(program.model.graph.inputs, split):
            if isinstance(list(value.shape or ())[axis], int):
                raise UnsupportedError(
                    f"batch_axis is {axis}, but the model fixes that axis of {value.name}, "
                    "as len(x) and int(x.shape[0]) do. Use x.shape[0], or leave batch_axis out."
                )
        assert program.exported_program is not None
        return program.model, _edges(program.exported_program)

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
            free = " with a free batch axis" if shapes else ""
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


def save(model: onnx_ir.Model, path: Path) -> None:
    """Writes and validates the model, without the exporter's notes, which hold source paths."""
    passes.ClearMetadataAndDocStringPass()(model)
    onnx.save(onnx_ir.to_proto(model), path, format="protobuf")
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise UnsupportedError(f"torch's exporter made an invalid ONNX model: {error}") from error


def with_one_row_apart(
    many: onnx_ir.Model, single: onnx_ir.Model, index: int, axis: int
) -> onnx_ir.Model:
    """A model that runs `single` if input `index` has one row, and otherwise `many`."""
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
        name="by_rows",
    )
    functions = (single.functions | many.functions).values()
    model = onnx_ir.Model(graph, ir_version=many.ir_version, functions=list(functions))
    return passes.DeduplicateHashedInitializersPass(size_limit=LARGEST_FILE)(model).model


def _edges(program: torch.export.ExportedProgram) -> set[int]:
    """For each guard that the export made on the number of rows, a size that violates it."""
    edges = set()
    for bounds in program.range_constraints.values():
        edges |= {int(edge) for edge in (bounds.lower - 1, bounds.upper + 1) if edge.is_Integer}
    values = (node.meta["val"] for node in program.graph.find_nodes(op="placeholder"))
    shapes = next(x.fake_mode.shape_env for x in values if isinstance(x, FakeTensor))
    assert shapes is not None
    claims = [each.expr for each in shapes.guards]
    claims += [each.expr for group in shapes.deferred_runtime_asserts.values() for each in group]
    for claim in claims:
        near = {int(n) + step for n in claim.atoms(sympy.Integer) for step in (-1, 0, 1)}
        sizes = sorted(size for size in {*range(1, _SEARCHED_ROWS), *near} if size > 0)
        symbols = claim.free_symbols
        broken = (n for n in sizes if claim.subs(dict.fromkeys(symbols, n)) is sympy.false)
        edges |= set(itertools.islice(broken, 1))
    return {edge for edge in edges if edge > 0}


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
