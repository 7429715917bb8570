"""Finds what a call reads from outside its module, by watching it run in eager torch."""

import builtins
import gc
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from firebrick.export.exclusion import in_this_thread
from firebrick.export.python_state.places import Place, environment_place, some_of, watched_place
from firebrick.export.python_state.reach import global_places, names_in
from firebrick.export.source_location import is_model_code, is_user_code

_FILE_FUNCTIONS = (builtins, "open"), (io, "open"), (os, "stat"), (os, "listdir"), (os, "scandir")
_MODES = "is_grad_enabled", "is_inference_mode_enabled"
_SETTINGS = {"are_deterministic_algorithms_enabled", "get_float32_matmul_precision"}
_SETTINGS |= {"get_num_threads", "initial_seed", "is_anomaly_enabled"}
_BY_NAME = {"getattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "copy"}
_GET_VARIABLE = type(os.environ).__getitem__.__code__


@contextmanager
def no_collections() -> Iterator[None]:
    """A collection runs other code's callbacks and finalizers, which would pass for the call's."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Dependencies:
    def __init__(self) -> None:
        self.files: list[Any] = []  # that the user's code opened or looked for
        # The getters of the autograd modes that the user's code has asked about.
        self.modes: dict[str, Callable[[], bool]] = {}
        self._layers: set[CodeType] = set()  # torch's own, which reads modules' attributes
        self._variables: set[str] = set()
        self._code: dict[int, tuple[dict[str, Any], set[CodeType]]] = {}  # by the id of its globals

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for owner, name in (*_FILE_FUNCTIONS, *((torch, name) for name in _MODES)):
                function = getattr(owner, name)
                noting = in_this_thread(self._noting(name, function), function)
                stack.enter_context(patch.object(owner, name, noting))
            stack.enter_context(no_collections())
            stack.callback(sys.settrace, sys.gettrace())
            sys.settrace(self._on_call)
            yield

    def places(self, module: nn.Module) -> tuple[Place, ...]:
        """The environment variables, and the globals and class attributes of all code that ran."""
        places, names = list[Place](), {"forward"}
        for scope, codes in self._code.values():
            places += global_places(codes, scope, values=True)
            names.update(*(names_in(code)[1] for code in codes))
        kinds = {kind for each in module.modules() for kind in type(each).__mro__}
        for kind in kinds - set(nn.Module.__mro__):
            places.append(some_of(kind.__name__, vars(kind), names & vars(kind).keys()))
        getters = [getattr(torch, name) for name in names & _SETTINGS]
        places.append(watched_place("a setting of torch's", lambda: [get() for get in getters]))
        return (*places, environment_place(self._variables))

    def code(self) -> set[CodeType]:
        """All of the model's code that ran."""
        return {code for _, codes in self._code.values() for code in codes}

    def users_attributes(self) -> set[str] | None:
        """The names that the code can have looked up on an object. None if it computes names."""
        codes = self.code()
        own = (names_in(code)[1] for code in codes if is_user_code(code.co_filename))
        if any(not _BY_NAME.isdisjoint(names) for names in own):
            return None
        return {name for code in (*codes, *self._layers) for name in names_in(code)[1]}

    def _on_call(self, frame: FrameType, *_: Any) -> None:
        if (code := frame.f_code) is _GET_VARIABLE:
            self._variables.add(frame.f_locals["key"])
        elif _is_the_models(frame):
            self._code.setdefault(id(frame.f_globals), (frame.f_globals, set()))[1].add(code)
        elif str(frame.f_globals.get("__name__")).startswith("torch.nn."):
            self._layers.add(code)

    def _noting(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            frame: Any = sys._getframe(2)
            # Files are often opened through pathlib, numpy or torch.
            while name not in _MODES and frame.f_back and not _is_the_models(frame):
                frame = frame.f_back
            if is_user_code(frame.f_code.co_filename):
                if name in _MODES:
                    self.modes[name] = function
                else:
                    self.files.append(args[0] if args else "a file")
            return function(*args, **kwargs)

        return noted


def _is_the_models(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in ("firebrick", "numpy") and is_model_code(frame.f_code.co_filename)
