"""Every error that Firebrick raises on purpose."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


class FirebrickError(Exception):
    """The base of all of Firebrick's errors.

    A call that raises one leaves its model unchanged. If it fails in mid-update, as when a disk is
    lost, the model refuses every later call instead.
    """


class InputError(FirebrickError, ValueError):
    """A value that the caller gave cannot be used. The message says what was expected."""


class ArgumentError(InputError, TypeError):
    """A call's arguments, their nesting or their constants are not those of the brick's example.

    Only arrays and floats can change between calls. To change anything else, build again.
    """


class ShapeError(InputError):
    """An array does not have a shape that the brick was built for. The message lists those.

    It also gives both values where a size is outside its range, or two that must be equal are not.
    Free a size with `dynamic_shapes=`, add shapes with `firebrick.Shapes`, or serve any number of
    rows with `Recipe(batch_axis=...)`.
    """


class IndexRangeError(InputError, IndexError):
    """An index computed from the inputs lies outside its tensor, such as a token past the last.

    The message names the line of the model that used it.
    """


class StateError(InputError):
    """A state does not fit the model, or the model is in no state to take the call.

    For example, a state dict has other keys, a hyperparameter is negative, the model is closed, or
    50 steps in a row have been skipped.
    """


class MemoryLimitError(FirebrickError, MemoryError):
    """No set of rungs fits the memory limit, or the process has run out of memory or threads.

    Attributes:
        needed: The least limit that would do, in bytes, or 0 if the failure lay outside the plan.
        limit: The limit in force, in bytes, or 0 likewise.
    """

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
    """A file cannot be read or written. It has `errno` and `filename`, as any OSError does.

    Where one fits, it is also a FileNotFoundError, an IsADirectoryError or a PermissionError.
    """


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
    """The page rung's spill file cannot be made, grown, read or written.

    Free some disk space, or load with another `spill_dir`.
    """


class RankError(FirebrickError):
    """Another rank of an MPI job has failed or left, or the ranks disagree.

    All ranks must make the same training calls, with the same weights and hyperparameters.
    """


class DeviceError(FirebrickError, RuntimeError):
    """A GPU's driver has refused some work, or the GPU has faulted.

    After a refusal the model is unchanged, and the call may be made again. A fault ends all use of
    that GPU in this process, which the message then says.

    Attributes:
        status: The driver's CUresult, or 0 if there is none.
    """

    status: int

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class BrickError(FirebrickError):
    """A file is damaged, is not a brick, or cannot run on this machine.

    It is also raised for a call that the brick lacks, such as training with no objective built.
    """


class BuildError(FirebrickError):
    """A recipe cannot be built. The message says what to change in it."""


class UnsupportedError(BuildError):
    """The model does something that Firebrick cannot compile.

    The message lists each such thing with its source line. An op that has no lowering can be given
    one with `firebrick.register_decomposition`.
    """


class VerificationError(BuildError):
    """The compiled model disagrees with eager torch.

    Attributes:
        report: The `Report` of the failed check, or None if there is none.
    """

    report: Any = None


class MissingExtraError(FirebrickError, ImportError):
    """A feature was used whose extra is not installed. The message has the pip command for it."""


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
needs_text_extra = partial(_needs_extra, "text", {"tokenizers", "jinja2"})
needs_lora_extra = partial(_needs_extra, "lora", {"peft"})
