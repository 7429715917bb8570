"""Finds the lines of a module's constructor that set weights but leave no trace on the meta device.

A write through `.data` does not raise a tensor's version, and some of torch's initialisers return
at once for a meta tensor. Only the code shows that they were meant to run.
"""

import dis
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from types import CodeType, FunctionType
from typing import NamedTuple

from torch import Tensor, nn

_SKIPPED_ON_META = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
# Their modules repeat all of their initialisation in the methods that Firebrick runs.
_LIBRARIES = ("torch.", "transformers.")


class _Line(NamedTuple):
    place: str
    names: tuple[str, ...]


def traceless_writes(
    module: nn.Module, repeated: Collection[str]
) -> Iterator[tuple[str, list[Tensor]]]:
    """Yields each such line's location, and the tensors that it may write.

    The methods named in `repeated` are skipped, since the build runs those itself.
    """
    own = dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])
    children = dict(module.named_children())
    kind: type = type(module)
    for place, names in _lines(kind, tuple(repeated)):
        if "data" in names and hasattr(module, "data"):
            continue
        target = next((name for name in names if name in own or name in children), "")
        yield (
            place,
            [own[target]] if target in own else [*children.get(target, module).parameters()],
        )


@cache
def _lines(kind: type, repeated: tuple[str, ...]) -> list[_Line]:
    """The writing lines of a class's constructors, and of the functions that they name."""
    pending = [vars(each).get("__init__") for each in kind.__mro__]
    seen: set[FunctionType] = set()
    found: list[_Line] = []
    while pending:
        function = pending.pop()
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        if f"{function.__module__}.".startswith(_LIBRARIES):
            continue
        for code in _with_inner(function.__code__):
            found += _writing_lines(code)
            for name in (name for name in code.co_names if name not in repeated):
                pending += [getattr(kind, name, None), function.__globals__.get(name)]
    return found


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _writing_lines(code: CodeType) -> Iterator[_Line]:
    lines = defaultdict(list)
    for instruction in dis.get_instructions(code):
        lines[instruction.positions and instruction.positions.lineno].append(instruction)
    for number, instructions in lines.items():
        names = tuple(each.argval for each in instructions if each.opcode in dis.hasname)
        if _SKIPPED_ON_META.intersection(names) or _writes_data(instructions, names):
            yield _Line(f"{code.co_filename}:{number}", names)


def _writes_data(instructions: Sequence[dis.Instruction], names: Sequence[str]) -> bool:
    """Whether a line is like `w.data = x`, `w.data.zero_()` or `w.data[0] = x`.

    Passing `w.data` to an in-place function such as `init.zeros_` counts too.
    """
    stores = any(each.opname in ("STORE_SUBSCR", "STORE_SLICE") for each in instructions)
    for this, following in zip(instructions, [*instructions[1:], None], strict=True):
        if this.argval != "data" or this.opname not in ("LOAD_ATTR", "STORE_ATTR"):
            continue
        if this.opname == "STORE_ATTR":
            return True
        if following and following.opname in _ATTRIBUTE_LOADS:
            if _is_in_place(following.argval):
                return True
        elif stores or any(map(_is_in_place, names)):
            return True
    return False


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__")
