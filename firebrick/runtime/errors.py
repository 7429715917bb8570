"""Every error that Firebrick raises on purpose."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


class FirebrickError(Exception):
    """The base of all of Firebrick's errors."""


class InputError(FirebrickError, ValueError):
    """A value that the caller gave cannot be used."""


class ArgumentError(InputError, TypeError):
    """A call does not have the arguments that the brick was built for."""


class ShapeError(InputError):
    """An array does not have a shape that the brick was built for."""


class IndexRangeError(InputError, IndexError):
    """An index computed from the inputs lies outside its tensor."""


class StateError(InputError):
    """A state does not fit the model, or the model is in no state to take the call."""


class MemoryLimitError(FirebrickError, MemoryError):
    """No set of rungs fits. `needed` and `limit` are in bytes."""

    needed: int
    limit: int

    def __init__(self, message: str, needed: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.needed, self.limit = needed, limit


NO_THREADS = (
    "The process cannot start another thread. Raise its limit on address space (ulimit -v) or on "
    "tasks (ulimit -u, a container's pids.max), or load with fewer threads."
)


def out_of_memory(error: MemoryError) -> MemoryLimitError:
    """For an allocation outside the ladder's plan, which no rung could have saved."""
    return MemoryLimitError(
        f"The process is out of memory ({str(error) or 'an allocation failed'}). Free some, or "
        "raise its limit (ulimit -v, ulimit -d)."
    )


class FileError(FirebrickError, OSError):
    """A file cannot be read or written. It is also the built-in error for its `errno`."""


class _NotFoundError(FileError, FileNotFoundError):
    pass


class _IsFolderError(FileError, IsADirectoryError):
    pass


class _NotPermittedError(FileError, PermissionError):
    pass


def file_error(code: int | None, problem: str, path: Any) -> FileError:
    kinds: dict[int | None, type[FileError]] = {
        errno.ENOENT: _NotFoundError,
        errno.EISDIR: _IsFolderError,
        errno.EACCES: _NotPermittedError,
        errno.EPERM: _NotPermittedError,
    }
    return kinds.get(code, FileError)(code, problem, os.fspath(path))


@contextmanager
def naming_file(path: Any, instead_of: Any = None) -> Iterator[None]:
    """Turns the system's errors into ours. One that names no other file is about `path`."""
    try:
        yield
    except FirebrickError:
        raise
    except OSError as error:
        is_other = error.filename and os.fspath(error.filename) != str(instead_of)
        named = error.filename if is_other else path
        raise file_error(error.errno, error.strerror or str(error), named) from error


class SpillError(FileError):
    """The spill file cannot be made, grown, read or written."""


class RankError(FirebrickError):
    """Another rank of an MPI job has failed or left, or the ranks disagree."""


class BrickError(FirebrickError):
    """A file is damaged, is not a brick, or cannot run on this machine."""


class BuildError(FirebrickError):
    """A recipe cannot be built."""


class UnsupportedError(BuildError):
    """The model does something that Firebrick cannot compile."""


class VerificationError(BuildError):
    """The compiled model disagrees with eager torch."""

    report: Any = None
    """The failed build's `Report`."""


class MissingExtraError(FirebrickError, ImportError):
    """A feature was used whose extra is not installed."""


_BUILD_PACKAGES = {
    "torch",
    "onnx",
    "onnx_ir",
    "onnxruntime",
    "onnxscript",
    "iree.compiler",
    "platformdirs",
}


@contextmanager
def _needs_extra(extra: str, packages: set[str], feature: str) -> Iterator[None]:
    """Explain a failed import of one of the extra's packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in packages:
            raise
        raise MissingExtraError(
            f"{feature} needs {error.name}, which is not installed. "
            f'Install the {extra} extra: pip install ".[{extra}]" in Firebrick\'s source folder.'
        ) from error


needs_build_extra = partial(_needs_extra, "build", _BUILD_PACKAGES)
needs_mpi_extra = partial(_needs_extra, "mpi", {"mpi4py"})
needs_privacy_extra = partial(_needs_extra, "privacy", {"dp_accounting"})
needs_lora_extra = partial(_needs_extra, "lora", {"peft"})
