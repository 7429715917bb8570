"""An archive written by torch.export.save, as a recipe for inference."""

import inspect
import zipfile
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from firebrick.export.exclusion import exclusive
from firebrick.export.frontends.example_inputs import valid_example
from firebrick.export.pytrees import Fixed
from firebrick.export.recipe import Recipe
from firebrick.export.torch_compat import forward_pre_hooks_of, tree_map_only, tree_unflatten
from firebrick.runtime.errors import BuildError
from firebrick.runtime.system.files import PathLike


@exclusive()
def recipe(path: PathLike) -> Recipe:
    """A recipe for the archive's module. Loading may unpickle, and so run code from the file."""
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise BuildError(f"{path} is not an archive written by torch.export.save.")
        file.seek(0)
        try:
            program = torch.export.load(file)
        except Exception as error:
            raise BuildError(f"torch.export.load cannot read {path}: {error}") from error
    model = program.module()
    # The export's train and eval raise, as its mode is fixed. Module's own are harmless.
    del model.train, model.eval
    # This hook insists on keywords where the export had them; a brick takes either form.
    forward_pre_hooks_of(model).clear()
    args, kwargs = program.example_inputs or _inputs_from_signature(program, model)
    names = list(inspect.signature(model.forward).parameters)
    inputs = (*args, *(kwargs[name] for name in names[len(args) :]))
    # The export has put each float's value into the graph, which ignores the argument.
    return Recipe(model, inputs=tree_map_only(float, Fixed, inputs))


def _inputs_from_signature(program: ExportedProgram, model: torch.nn.Module) -> tuple[Any, Any]:
    placeholders = program.graph.find_nodes(op="placeholder")
    leaves = [
        spec.arg.value if isinstance(spec.arg, ConstantArgument) else _concrete(node.meta["val"])
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True)
        if spec.kind is InputKind.USER_INPUT
    ]

    def arguments(tensors: Sequence[Tensor]) -> tuple[Any, Any]:
        supply = iter(tensors)
        filled = [next(supply) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return tree_unflatten(filled, program.call_spec.in_spec)

    def run(*tensors: Tensor) -> Any:
        copies = {name: buffer.clone() for name, buffer in model.named_buffers()}
        return torch.func.functional_call(model, copies, *arguments(tensors))

    return arguments(valid_example(run, [leaf for leaf in leaves if isinstance(leaf, Tensor)]))


def _concrete(value: Any) -> Any:
    """The value with each symbolic size replaced by the size that the export saw."""
    if isinstance(value, Tensor):
        return torch.empty(list(map(_concrete, value.shape)), dtype=value.dtype, device="meta")
    if not isinstance(value, torch.SymInt):
        return value
    if value.node.hint is None:
        raise BuildError(
            f"The archive has no example inputs, and does not give the size {value} of an input. "
            "Save it with its example inputs."
        )
    return int(value.node.hint)
