"""Builds the stand-in, and makes it the libcuda.so.1 of this process and its children."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import platformdirs

NAME = "libcuda.so.1"
_SOURCES = Path(__file__).parent
_COMPILER = [
    *("c++", "-std=c++20", "-march=native", "-fPIC", "-fvisibility=hidden", "-Wno-psabi"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
]
# Each folder is compiled as one unit, so that the standard headers are read only once for it.
_UNITS = {"ptx": ["-O2", "-fvect-cost-model=dynamic"], "driver": ["-O0"]}
# Taken on import, since tests later point XDG_CACHE_HOME at a folder that does not last.
_CACHE = platformdirs.user_cache_path("firebrick-cuda-stand-in")


@cache
def _macros() -> bytes:
    """The compiler's own macros, which tell its version and this CPU's instructions."""
    command = [*_COMPILER, "-dM", "-E", "-include", "version", "-x", "c++", os.devnull]
    return subprocess.run(command, capture_output=True).stdout


@cache
def unavailable() -> str | None:
    """Why the stand-in is not used here, if it is not."""
    if sys.platform != "linux":
        return "the CUDA stand-in needs Linux"
    on_cuda = os.environ.get("TEST_TARGET", "").startswith("cuda")
    if os.environ.get("GPU_KIT") or (on_cuda and Path("/dev/nvidiactl").exists()):
        return "the tests are running on a real GPU"
    with suppress(OSError):
        if not hasattr(ctypes.CDLL(NAME, os.RTLD_NOLOAD), "standin_set"):
            return "NVIDIA's own driver is already loaded"
    if not shutil.which(_COMPILER[0]) or b"__cpp_lib_bit_cast" not in _macros():
        return "the CUDA stand-in needs a compiler for C++20"
    if not (find_spec("nvidia") and find_spec("nvidia.cuda_runtime")):
        return "the CUDA stand-in needs cuda.h, from nvidia-cuda-runtime-cu12"
    return None


def _compile(folder: Path) -> None:
    headers = Path(find_spec("nvidia.cuda_runtime").submodule_search_locations[0], "include")
    compilers = []
    for unit, flags in _UNITS.items():
        sources = sorted((_SOURCES / unit).glob("*.cc"))
        (folder / f"{unit}.cc").write_text("".join(f'#include "{path}"\n' for path in sources))
        command = [*_COMPILER, *flags, "-isystem", headers, "-c", f"{unit}.cc"]
        compilers.append(subprocess.Popen(command, cwd=folder))
    if any([compiler.wait() for compiler in compilers]):  # noqa: C419
        raise RuntimeError("The CUDA stand-in does not compile.")
    (folder / "linked").mkdir()
    link = [*_COMPILER, "-shared", f"-Wl,-z,defs,-Bsymbolic,-soname,{NAME}", "-o", f"linked/{NAME}"]
    subprocess.run([*link, *(f"{unit}.o" for unit in _UNITS)], cwd=folder, check=True)


def built() -> Path:
    """The folder that holds the library, which is compiled once for these sources and this CPU."""
    import fcntl

    key = hashlib.sha256(_macros() + Path(__file__).read_bytes())
    for path in sorted(path for unit in _UNITS for path in (_SOURCES / unit).iterdir()):
        key.update(path.read_bytes())
    folder = _CACHE / key.hexdigest()[:16]
    _CACHE.mkdir(parents=True, exist_ok=True)
    with open(_CACHE / "lock", "w") as lock:
        if not folder.exists():
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
                _compile(Path(scratch))
                Path(scratch, "linked").rename(folder)
    return folder


@cache
def install() -> ctypes.CDLL:
    """Load the stand-in. From then on it is what opening libcuda.so.1 gives, in children too."""
    folder = built()
    searched = os.environ.get("LD_LIBRARY_PATH")
    os.environ["LD_LIBRARY_PATH"] = f"{folder}:{searched}" if searched else str(folder)
    library = ctypes.CDLL(str(folder / NAME))
    library.standin_set.argtypes = [ctypes.c_char_p, ctypes.c_int64]
    library.standin_fail.argtypes = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int]
    library.standin_set.restype = library.standin_fail.restype = ctypes.c_int64
    library.standin_used_bytes.restype = ctypes.c_uint64
    library.standin_take_log.restype = ctypes.c_char_p
    return library
