"""Chooses the module's functions, and writes them out with the kernels and the weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TextIO

import numpy as np

from firebrick.compile.codegen.cpu.generate import generate
from firebrick.compile.codegen.cpu.vector_unit import SSE
from firebrick.compile.ir.kernel import Kernel
from firebrick.compile.iree.executables import Executables
from firebrick.compile.iree.standalone.float64 import WithoutFloat64
from firebrick.compile.iree.standalone.functions import TensorFunction, Types, global_name
from firebrick.compile.lowering.graph import is_primitive
from firebrick.export.calls import loss_calls, method_calls, predict_calls
from firebrick.export.capture.call import Call
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.dtypes import as_reals, numpy_dtype
from firebrick.export.export import Exported, export_recipe
from firebrick.export.file_inputs import file_inputs
from firebrick.export.program import FlatProgram
from firebrick.export.recipe import Recipe
from firebrick.runtime.errors import UnsupportedError

# IREE will not narrow a module that declares such a function, and its error quotes the line.
_FLOAT64_GUARD = (
    "func.func private @uses_float64(f64) // compile with --iree-input-demote-f64-to-f32=false"
)
# Every CPU has 128-bit vectors, and this is IREE's default stack limit.
_UNIT = replace(SSE, stack_bytes=32 << 10)


def write_mlir(recipe: Recipe, file: TextIO, *, native_float64: bool) -> None:
    for name in (name for name, objective in recipe.objectives.items() if objective.privacy):
        raise UnsupportedError(
            f"The objective {name} has privacy, whose noise and budget need Firebrick's runtime. "
            "Leave it out of the recipe to write MLIR."
        )
    diagnostics, kernels = Diagnostics(), Executables(linked=True)
    types = Types(native_float64=native_float64)

    def executable(kernel: Kernel) -> str:
        code = generate(kernel, _UNIT, None if native_float64 else WithoutFloat64())
        return kernels.symbol(code, code.groups)

    exported = export_recipe(recipe, is_primitive, diagnostics)
    functions = [_FLOAT64_GUARD] * native_float64
    read: set[str] = set()
    written: set[str] = set()
    for name, flat, call in _programs(recipe, exported):
        if flat.half:
            raise UnsupportedError(f"The model computes in {flat.half}; to_mlir needs float32.")
        arguments = {key: flat.state[key] for key in flat.gradients if key in flat.state}
        read |= flat.state.keys() - arguments.keys()
        written |= flat.writes.keys()
        arguments |= zip(flat.signature.input_names, flat.inputs, strict=True)
        if flat.key.users and not name.startswith("main"):
            arguments["random key"] = flat.key
        results = dict(zip(flat.signature.output_names, flat.outputs, strict=True))
        results |= {f"gradient of {key}": node for key, node in flat.gradients.items()}
        given = file_inputs(recipe.model, call.arguments).items()
        floats = {key: numpy_dtype(x.dtype) for key, x in given if not (x.ndim or x.is_complex())}
        function = TensorFunction(flat, executable, types)
        functions.append(function.text(name, arguments, results, floats, diagnostics))
    diagnostics.raise_if_any()
    # IREE converts a global before its uses only if it comes first.
    for key, array in exported.tensors.items():
        if key in written or (key in read and array.size):
            file.write(_global(key, np.asarray(array), types, mutable=key in written))
    file.write("\n\n".join([*functions, kernels.text(), ""]))


def _programs(recipe: Recipe, exported: Exported) -> Iterator[tuple[str, FlatProgram, Call]]:
    entries = {"main": (exported.predict, predict_calls(recipe))} if exported.predict else {}
    for name, entry in exported.methods.items():
        entries[f"method.{name}"] = entry, method_calls(recipe, name)
    for name, objective in exported.objectives.items():
        entries[f"gradients.{name}"] = objective.gradient, loss_calls(recipe, name, None)
    for name, (entry, calls) in entries.items():
        # A call that has been refused has no program.
        for number, (flat, call) in enumerate(zip(entry.programs, calls, strict=False)):
            yield f"{name}.{number}" if number else name, flat, call


def _global(key: str, array: np.ndarray, types: Types, *, mutable: bool) -> str:
    data = f'"0x{array.tobytes().hex()}"' if array.size else ""
    kind = types.stored(*as_reals(array.shape, array.dtype))
    return (
        f"util.global private {'mutable ' * mutable}@{global_name(key)} = dense<{data}> : {kind}\n"
    )
