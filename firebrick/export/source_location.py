"""Which line of the model an op came from."""

import linecache
import os
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType

import torch

from firebrick.export.torch_compat import (
    MODULE_CALL,
    next_sequence_number,
    running_autograd_node,
    sequence_number_of,
)

_PACKAGE = Path(__file__).parent.parent
_NOT_THE_MODEL = tuple(
    f"{folder}{os.sep}"
    for folder in (
        Path(torch.__file__).parent,
        *(_PACKAGE / name for name in ("export", "compile", "runtime", "tools/jit")),
    )
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass(frozen=True)
class SourceLocation:
    file: str = ""
    line: int = 0
    module: str = ""
    op: str = ""
    backward: bool = False

    def of(self, op: str) -> "SourceLocation":
        return SourceLocation(self.file, self.line, self.module, op, self.backward)

    @property
    def brief(self) -> str:
        """A one-line form for storing in a brick, without the file's folders."""
        return self._describe(os.path.basename(self.file))

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        return self._describe(self.file) + (f"\n    {code}" if code else "")

    def _describe(self, file: str) -> str:
        places = [f"{file}:{self.line}"] * bool(file) + [self.module] * bool(self.module)
        return ("the backward pass of " * self.backward) + (", in ".join(places) or "the model")


class SourceLocator:
    """When called, finds the model's current line and module from the Python stack.

    It searches only up to the frame that created it.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        # Holding the frame itself would keep all its tensors alive, in a reference cycle.
        self._outermost = id(sys._getframe(1))
        self._names = {id(module): name for name, module in model.named_modules()}
        self._by_autograd_node: dict[int, SourceLocation] = {}

    def __call__(self) -> SourceLocation:
        if (node := running_autograd_node()) is not None:
            forward = self._by_autograd_node.get(sequence_number_of(node), SourceLocation())
            location = SourceLocation(forward.file, forward.line, forward.module, backward=True)
        else:
            location = self._from_frames(sys._getframe(1))
        # Autograd numbers an op's node just before the op is dispatched.
        self._by_autograd_node.setdefault(next_sequence_number() - 1, location)
        return location

    def _from_frames(self, frame: FrameType | None) -> SourceLocation:
        file, line, module = "", 0, ""
        while frame is not None and id(frame) != self._outermost and not (file and module):
            if frame.f_code.co_name == MODULE_CALL and not module:
                called = frame.f_locals["self"]
                module = f"{self._names.get(id(called), '')} ({type(called).__name__})".strip()
            elif not file and is_model_code(frame.f_code.co_filename):
                file, line = frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return SourceLocation(file, line, module)


@cache
def is_model_code(file: str) -> bool:
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
    return not (file.startswith(_NOT_THE_MODEL) or is_standard)


@cache
def is_user_code(file: str) -> bool:
    """Whether the file is the user's own code, and not an installed package's or Firebrick's."""
    is_ours = file.startswith(f"{_PACKAGE}{os.sep}")
    return is_model_code(file) and "-packages" not in file and not is_ours


def location_of_error(error: BaseException) -> SourceLocation:
    frames = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in frames if is_model_code(frame.filename)]  # type: ignore[assignment]
    return (
        SourceLocation(frames[-1].filename, frames[-1].lineno or 0) if frames else SourceLocation()
    )
