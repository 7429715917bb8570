"""An archive written by torch.export.save, as a recipe for inference."""

import inspect
import zipfile
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from firebrick.export.exclusion import exclusive
from firebrick.export.frontends.example_inputs import valid_example
from firebrick.export.frontends.flexible import resized
from firebrick.export.frontends.input_shapes import (
    Declared,
    DynamicAxis,
    GivenShapes,
    InputShapes,
    Symbol,
)
from firebrick.export.pytrees import Arguments, Fixed, parameter_names
from firebrick.export.recipe import Recipe
from firebrick.export.torch_compat import (
    forward_pre_hooks_of,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)
from firebrick.runtime.errors import BuildError
from firebrick.runtime.system.files import PathLike


@exclusive()
def recipe(path: PathLike, shapes: GivenShapes | None = None) -> Recipe:
    """A recipe for the archive's module. Loading may unpickle, and so run code from the file.

    `shapes` fixes an input's dynamic axes, or gives them other ranges than the archive's.
    """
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
    inputs = tree_map_only(float, Fixed, inputs)
    arguments = Arguments(inputs, parameter_names(model.forward, len(inputs)))
    # The graph takes keywords in the order of the export's call, which need not be the module's.
    traced = tree_unflatten(_user_inputs(program), program.call_spec.in_spec)
    fakes = tree_leaves((*traced[0], *(traced[1][name] for name in names[len(args) :])))
    fakes = [each for each in fakes if isinstance(each, Tensor)]
    sizing = InputShapes(_declared(program, arguments, fakes), shapes or {})
    if not sizing.values:
        return Recipe(model, inputs)
    example = sizing.example()
    resize, entries = (
        iter(sizing.shapes(example).values()),
        iter(sizing.dynamic_shapes(example).values()),
    )
    return Recipe(
        model,
        tree_map_only(Tensor, lambda x: resized(x, next(resize)), inputs),
        dynamic_shapes=tree_map(lambda x: next(entries) if isinstance(x, Tensor) else None, inputs),
    )


def _user_inputs(program: ExportedProgram) -> list[Any]:
    """The arguments' leaves as the export traced them."""
    placeholders = program.graph.find_nodes(op="placeholder")
    return [
        spec.arg.value if isinstance(spec.arg, ConstantArgument) else node.meta["val"]
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True)
        if spec.kind is InputKind.USER_INPUT
    ]


def _declared(program: ExportedProgram, arguments: Arguments, fakes: Sequence[Tensor]) -> Declared:
    """Each input's axes. A symbol is named after the first axis that has it."""
    symbols: dict[Any, Symbol] = {}

    def declared(size: Any, example: int, name: str) -> int | DynamicAxis:
        expression = size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)
        if len(expression.free_symbols) != 1:
            return example
        (root,) = expression.free_symbols
        factor, offset = expression.coeff(root), expression.subs(root, 0)
        if not (factor.is_Integer and factor > 0 and factor * root + offset == expression):
            return example
        axis = DynamicAxis(Symbol(name), int(factor), int(offset))
        if root not in symbols:
            value = (example - axis.offset) // axis.factor
            symbols[root] = Symbol(name, *_range_of(program, root, expression, axis), value)
        return axis._replace(symbol=symbols[root])

    return {
        path: [
            declared(*pair, f"{path}_{at}")
            for at, pair in enumerate(zip(fake.shape, x.shape, strict=True))
        ]
        for (path, x), fake in zip(arguments.leaves.items(), fakes, strict=True)
    }


def _range_of(
    program: ExportedProgram, root: Any, expression: Any, axis: DynamicAxis
) -> tuple[int, int | None]:
    if (ends := program.range_constraints.get(root)) is not None:
        axis = axis._replace(factor=1, offset=0)
    elif (ends := program.range_constraints.get(expression)) is None:
        return 1, None
    low, high = (
        (int(end) - axis.offset) // axis.factor if end.is_Integer else None
        for end in (ends.lower, ends.upper)
    )
    # torch gives a size that has no stated range a min of 2, and lets it be 1 all the same.
    return 1 if not low or (low, high) == (2, None) else low, high


def _inputs_from_signature(program: ExportedProgram, model: torch.nn.Module) -> tuple[Any, Any]:
    leaves = list(map(_concrete, _user_inputs(program)))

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
