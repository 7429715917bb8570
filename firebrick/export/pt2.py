"""An archive written by torch.export.save, as a recipe for inference."""

import inspect
import zipfile
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_map_only, tree_unflatten

from firebrick.export.recipe import Recipe
from firebrick.runtime.errors import BuildError
from firebrick.runtime.files import PathLike


def recipe(path: PathLike) -> Recipe:
    """Loading may unpickle, and so run code from the file."""
    with open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise BuildError(f"{path} is not an archive written by torch.export.save.")
        file.seek(0)
        try:
            program = torch.export.load(file)
        except Exception as error:
            raise BuildError(f"torch.export.load cannot read {path}: {error}") from error
    args, kwargs = program.example_inputs or _inputs_from_signature(program)
    model = program.module()
    # These raise, as the mode was fixed on export. Module's own only set a flag that nothing reads.
    del model.train, model.eval
    # This hook insists on keywords where the export had them; a brick takes either form.
    model._forward_pre_hooks.clear()
    names = list(inspect.signature(model.forward).parameters)
    return Recipe(model, inputs=(*args, *(kwargs[name] for name in names[len(args) :])))


def _inputs_from_signature(program: ExportedProgram) -> tuple[Any, Any]:
    generator = torch.Generator().manual_seed(0)

    def example(fake: Tensor) -> Tensor:
        if not all(isinstance(size, int) or size.node.hint is not None for size in fake.shape):
            raise BuildError(
                f"The archive has no example inputs, and an input's shape is {list(fake.shape)}. "
                "Save it with its example inputs."
            )
        shape = [size if isinstance(size, int) else size.node.hint for size in fake.shape]
        if fake.is_floating_point():
            return torch.rand(shape, dtype=fake.dtype, generator=generator)
        return torch.ones(shape, dtype=fake.dtype)

    placeholders = program.graph.find_nodes(op="placeholder")
    leaves = [
        node.meta["val"]
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True)
        if spec.kind is InputKind.USER_INPUT
    ]
    return tree_unflatten(tree_map_only(Tensor, example, leaves), program.call_spec.in_spec)
