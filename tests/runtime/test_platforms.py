"""The runtime on macOS and Windows: with Linux's calls hidden, and for real under Wine."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import firebrick
from firebrick.runtime.system.platform import OS
from firebrick.runtime.system.platform.base import OperatingSystem
from tests.support.cli import ROOT
from tests.support.disguises import MODULES_NOT_ON_WINDOWS, NOT_ON_WINDOWS
from tests.support.memory_models import wide_recipe
from tests.support.target_models import medley, tokens

WINDOWS = ROOT / "build/windows"
TOUR = "from tests.support.tour import tour; tour()"


def linux(folder, script, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    command = [sys.executable, "-c", script]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=300)


def wine(folder, script):
    environment = os.environ | {
        "PYTHONPATH": f"Z:{ROOT};Z:{WINDOWS / 'packages'}",
        "WINEPREFIX": str(WINDOWS / "prefix"),
        "WINEDEBUG": "-all",
        # Wine's own C library lacks functions that numpy needs, and its debugger would wait.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d",
        "LC_ALL": "C.UTF-8",
    }
    command = ["wine", WINDOWS / "python/python.exe", "-c", script]
    return subprocess.run(
        command, cwd=folder, env=environment, input=b"", capture_output=True, timeout=900
    )


def results(folder, done):
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return dict(np.load(folder / "results.npz"))


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value, name)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The weights are large enough to be mapped, and to be worth paging."""
    folder = tmp_path_factory.mktemp("inputs")
    firebrick.build(wide_recipe(width=512, depth=8), folder / "model.brick", check=False)
    x, y = np.random.default_rng(0).normal(size=(2, 4, 512)).astype(np.float32)
    np.savez(folder / "data.npz", x=x, y=y)
    return folder


@pytest.fixture
def folder(inputs, tmp_path):
    return shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def on_linux(inputs, tmp_path_factory):
    folder = shutil.copytree(inputs, tmp_path_factory.mktemp("linux"), dirs_exist_ok=True)
    found = results(folder, linux(folder, TOUR))
    assert not any(name.endswith((".partial", ".old")) for name in found["files"])
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "encoding"), [("darwin", "utf-8"), ("win32", "cp1252")])
def test_without_linuxs_calls_the_results_are_the_same(platform, encoding, folder, on_linux):
    script = f"from tests.support.disguises import disguise; disguise({platform!r}); {TOUR}"
    assert_same(results(folder, linux(folder, script, PYTHONIOENCODING=encoding)), on_linux)


def test_only_the_platform_package_uses_what_differs_between_systems():
    modules = (*MODULES_NOT_ON_WINDOWS, "msvcrt", "_winapi", "platform")
    names = [f"{module}\\.({pattern})" for module, pattern in NOT_ON_WINDOWS.items()]
    names += [rf"{module}(\..*)?" for module in modules]
    names += [r"sys\.platform", r"os\.name", r".*\.madvise", r"/(proc|sys|dev|tmp|var)/.*"]
    particular, found = re.compile("|".join(names)), {}
    for path in (*ROOT.glob("firebrick/runtime/**/*.py"), *ROOT.glob("firebrick/tools/cli/*.py")):
        if used := set(filter(particular.fullmatch, names_in(path))):
            found[path] = used
    inside = {path for path in found if path.parent.name == "platform"}
    assert {"linux", "posix", "windows"} <= {path.stem for path in inside}
    assert {path: found[path] for path in found.keys() - inside} == {}


def names_in(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        match node:
            case ast.Import(names=names):
                yield from (each.name for each in names)
            case ast.ImportFrom(module=module, names=names):
                yield from (f"{module}.{each.name}" for each in names)
            case ast.Attribute():
                yield ast.unparse(node)
            case ast.Constant(value=str(text)) if text.startswith("/"):
                yield text


def test_writing_zeros_reserves_room_on_the_disk(tmp_path):
    """It stands in for posix_fallocate, which macOS and Windows lack."""
    (path := tmp_path / "file").write_bytes(b"kept")
    with path.open("r+b") as file:
        OperatingSystem.reserve(OS, file.fileno(), 4, size := (3 << 20) + 5)
    assert path.read_bytes() == b"kept" + bytes(size)
    assert path.stat().st_blocks * 512 >= size


def under_wine(test):
    is_ready = (WINDOWS / ".installed").exists()
    return pytest.mark.slow(pytest.mark.skipif(not is_ready, reason="run make test-wine")(test))


@under_wine
def test_under_wine_the_results_are_the_same(folder, on_linux):
    script = f"import sys; assert sys.platform == 'win32'; {TOUR}"
    assert_same(results(folder, wine(folder, script)), on_linux)


EVERY_KERNEL = """
import numpy, firebrick
from firebrick.tools.cli import main

assert main(["verify", "model.brick"]) == 0
model = firebrick.load("model.brick", threads=2)
losses = [model.train_step(batch).loss for batch in numpy.load("batches.npy")]
numpy.savez("results.npz", losses=losses, **model.state_dict())
"""


@under_wine
def test_under_wine_every_kind_of_kernel_meets_the_goldens_and_trains_the_same(tmp_path):
    firebrick.build(medley(dropout=0.1), tmp_path / "model.brick", check=False)
    np.save(tmp_path / "batches.npy", [tokens(number) for number in range(4)])
    found = results(tmp_path, wine(tmp_path, EVERY_KERNEL))
    assert_same(found, results(tmp_path, linux(tmp_path, EVERY_KERNEL)))


# Wine commits a whole stack at once. This takes that back, and leaves a guard page as Windows does.
LAZY_STACK = """
import ctypes, numpy, threading, firebrick
from ctypes import byref, c_size_t
from firebrick.runtime.system.platform import OS

def train():
    kernel32, low, high = ctypes.windll.kernel32, c_size_t(), c_size_t()
    kernel32.GetCurrentThreadStackLimits(byref(low), byref(high))
    start, guard = low.value + (64 << 10), high.value - (32 << 10)
    assert kernel32.VirtualFree(c_size_t(start), c_size_t(guard - start), 0x4000)  # MEM_DECOMMIT
    assert kernel32.VirtualAlloc(c_size_t(guard), c_size_t(4096), 0x1000, 0x104)  # PAGE_GUARD
    print("lazy", flush=True)
    model.train_step(x, y)
    print("trained", flush=True)

x, y = numpy.load("data.npz").values()
model = firebrick.load("model.brick", threads=1)
model.train_step(x, y)
OS.commits_stack_lazily = {commits}
threading.Thread(target=train).start()
"""


@under_wine
def test_under_wine_kernels_run_on_a_stack_that_grows_a_page_at_a_time(folder):
    for commits, expected in (True, [b"lazy", b"trained"]), (False, [b"lazy"]):
        done = wine(folder, LAZY_STACK.format(commits=commits))
        assert done.stdout.split() == expected, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["macosx_13_0_arm64", "macosx_13_0_x86_64", "win_amd64"])
def test_the_runtimes_dependencies_have_wheels(platform, tmp_path):
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    options = ["--dest", tmp_path, "--only-binary", ":all:", "--platform", platform]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, *needed], check=True)
    assert len(list(tmp_path.glob("*.whl"))) >= len(needed)
