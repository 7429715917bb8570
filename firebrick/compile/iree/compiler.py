"""Runs IREE's compiler, behind a cache keyed by everything that it is given."""

import hashlib
import json
import logging
import os
import re
import signal
from importlib.metadata import version

from iree.compiler import CompilerToolError, compile_str
from iree.compiler.tools.binaries import find_tool

from firebrick.compile.iree import cache as stored
from firebrick.compile.targets import Target
from firebrick.runtime.errors import BuildError
from firebrick.runtime.manifest import CUDA

IREE_VERSION = version("iree-base-compiler")

# IREE's error holds the compiler's status and its output, as text.
_STATUS = re.compile(r"^Error code: (-?\d+)$", re.MULTILINE)
_NO_MEMORY = re.compile(
    "out of memory|bad_alloc|Cannot allocate memory|failed to map segment|pthread_create failed"
)
_NO_DISK = re.compile(
    "No space left|Disk quota exceeded|File too large|(create|generate) temporary file"
)
_CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}

log = logging.getLogger(__name__)


def compile_module(text: str, target: Target, *, cache: bool = True) -> bytes:
    """IREE's module, or for cuda the PTX of one executable."""
    flags = [
        "--compile-mode=hal-executable" if target.device == CUDA else "--compile-from=stream",
        "--verify=false",  # between passes; the parser still verifies what we wrote
        *target.flags,
    ]
    key = _key(text, flags)
    if cache and (code := stored.read(key)):
        log.info("%s: found in the compile cache", target.name)
        return code
    try:
        code = compile_str(text, input_type="none", extra_args=flags)
    except CompilerToolError as error:
        raise BuildError(f"The compiler for {target.name} {_failure(str(error))}") from error
    except OSError as error:
        raise BuildError(f"The compiler for {target.name} cannot start: {error}") from error
    if target.device == CUDA:
        code = code[code.index(b"\n.version ") + 1 :].partition(b"\0")[0]
    if cache:
        stored.write(key, code)
    return code


def _key(text: str, flags: list[str]) -> str:
    """IREE's variables can choose another compiler or linker than its package's own."""
    tool = os.stat(find_tool("iree-compile"))
    variables = sorted(item for item in os.environ.items() if item[0].startswith("IREE_"))
    compiler = [IREE_VERSION, tool.st_size, tool.st_mtime_ns, variables]
    return hashlib.sha256(json.dumps([compiler, flags, text]).encode()).hexdigest()


def _failure(output: str) -> str:
    """Tells a machine that has run short from a module that IREE cannot compile."""
    status = _STATUS.search(output)
    ended_by = -int(status[1]) if status else 0
    if _NO_MEMORY.search(output):
        return "ran out of memory or of threads. Free some, or raise the process's limits."
    if _NO_DISK.search(output) or ended_by == signal.SIGXFSZ:
        return "cannot write its temporary files. Free some space, or set TMPDIR to another folder."
    if ended_by == signal.SIGKILL:
        return "was killed, as happens when memory runs out. Free some, and build again."
    if ended_by > 0 and ended_by not in _CRASHES:
        return f"was stopped from outside ({signal.strsignal(ended_by)}). Build again."
    return f"failed. This is a fault in Firebrick.\n{output[:3000]}"
