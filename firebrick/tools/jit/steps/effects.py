"""Stops a trace before the function prints, logs or writes, since a compiled step would not."""

import io
import logging
import queue
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import DataLoader

from firebrick.export.source_location import is_model_code
from firebrick.tools.jit.dependencies import no_collections
from firebrick.tools.jit.steps.tape import is_theirs

_CALLS = {
    logging.Logger.findCaller.__code__: "logs",
    logging.Logger.handle.__code__: "logs",
    queue.Queue.put.__code__: "puts into a queue",
    threading.Thread.start.__code__: "starts a thread",
    threading.Event.set.__code__: "sets an event",
    DataLoader.__iter__.__code__: "reads from a DataLoader",
    torch.save.__code__: "calls torch.save",
    torch.load.__code__: "calls torch.load",
}
_TORCH_PACKAGES = ("torch.utils.tensorboard", "torch.distributed.distributed_c10d")
_BUILTINS = {id(each) for each in (print, input, open, np.fromfile)}
_MODULES = {"posix", "nt", "time", "_posixsubprocess", "select", "_signal"}
_HARMLESS = {"fspath", "getpid", "_path_normpath"}
_OWNERS = (io.IOBase, socket.SocketType, queue.SimpleQueue, torch.Generator)
_PURE_PACKAGES = {"torch", "numpy", "ml_dtypes", "scipy", *sys.stdlib_module_names} - {"_sqlite3"}
_PURE_PACKAGES -= {"sqlite3", "mmap"}


@contextmanager
def refusing_effects(
    refuse: Callable[[str], NoReturn], watchers: Mapping[CodeType, Callable[[FrameType, str], None]]
) -> Iterator[None]:
    """Calls `refuse` in place of each such call. A snapshot sees the changes to Python objects.

    A watcher hears of each "call" and "return" of its code.
    """

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if event in ("call", "return") and frame.f_code in watchers:
            watchers[frame.f_code](frame, event)
        if event == "call":
            action = _CALLS.get(frame.f_code) or _in_torch_package(frame)
            caller = frame.f_back
        else:
            action, caller = _native_effect(function, frame) if event == "c_call" else "", frame
        if action and _is_the_functions(caller):
            refuse(f"it {action}, which a compiled step would not do. Move that out of it.")

    former = sys.getprofile()
    # A profiler that is written in C cannot be put back from Python.
    former = former if callable(former) else None
    with no_collections():
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(former)


@contextmanager
def unwatched() -> Iterator[None]:
    """For the tracer's own work, which the watch would slow down severalfold."""
    profile, trace = sys.getprofile(), sys.gettrace()
    sys.setprofile(None)
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(trace)
        sys.setprofile(profile)


def _in_torch_package(frame: FrameType) -> str:
    module, name = str(frame.f_globals.get("__name__")), frame.f_code.co_name
    is_query = name.startswith(("is_", "get_", "_", "<"))
    return f"calls {module}.{name}" if module.startswith(_TORCH_PACKAGES) and not is_query else ""


def _native_effect(function: Any, caller: FrameType) -> str:
    owner, module = getattr(function, "__self__", None), getattr(function, "__module__", None)
    if function is print:
        return "prints"
    if function.__name__ == "acquire" and is_theirs(caller):
        return "takes a lock"  # which a later refusal would leave held
    if issubclass(type(owner), _OWNERS):
        return f"uses a {type(owner).__name__}"
    if id(function) in _BUILTINS or (module in _MODULES and function.__name__ not in _HARMLESS):
        return f"calls {function.__name__}"
    # Nothing is known of what an extension's function does, unless it belongs to a tensor.
    package = str(module or type(owner).__module__).partition(".")[0]
    is_known = package in _PURE_PACKAGES or package.startswith("pybind11")
    is_inherited = not module and is_model_code(_file_of(package)) and _is_heap_type(owner)
    return "" if is_known or is_inherited else f"calls {package}'s {function.__name__}"


def _file_of(package: str) -> str:
    return getattr(sys.modules.get(package), "__file__", None) or ""


def _is_heap_type(owner: Any) -> bool:
    """Whether its class may be written in Python, and have a native method from its base."""
    return isinstance(owner, type) or bool(type(owner).__dictoffset__) or isinstance(owner, tuple)


def _is_the_functions(frame: FrameType | None) -> bool:
    """Whether the user's code asked for it, and not torch, a warning, an import or the tracer."""
    while frame and not is_theirs(frame):
        module = str(frame.f_globals.get("__name__")).partition(".")[0]
        if module in ("torch", "firebrick", "warnings", "importlib", "_frozen_importlib"):
            return False
        frame = frame.f_back
    while frame and frame.f_code.co_name != "<module>" and is_theirs(frame):
        frame = frame.f_back
    return not frame or frame.f_code.co_name != "<module>"
