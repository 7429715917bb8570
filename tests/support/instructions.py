"""Stand-ins for instructions that this machine may lack."""

import ctypes
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pytest

from firebrick.compile.codegen.bfloat16 import Dot
from firebrick.compile.codegen.values import Emitter, fma, greatest, least
from firebrick.compile.ir.expressions import FLOAT32, INT32


class SpelledOut(Dot):
    """x86's vdpbf16ps in plain vector ops: it adds the upper halves' product, then the lower's."""

    def multiply_add(self, a, b, total):
        assert a.lanes == b.lanes == total.lanes == self.lanes
        total = fma((a & -65536).bitcast(FLOAT32), (b & -65536).bitcast(FLOAT32), total)
        return fma((a << 16).bitcast(FLOAT32), (b << 16).bitcast(FLOAT32), total)

    def narrowed(self, x):
        assert x.dtype == FLOAT32 and x.lanes in (self.lanes, 2 * self.lanes)
        return Emitter.to_bfloat16(x.kernel, x)


@dataclass(frozen=True)
class SpelledOutCalls:
    """What each instruction for small integers does, in plain vector ops, from its manual."""

    real: Callable
    own: Collection[str]  # the instructions that this machine has

    def __call__(self, intrinsic, dtype, lanes, *operands):
        if intrinsic in self.own:
            return self.real(intrinsic, dtype, lanes, *operands)
        *total, a, b = operands if len(operands) > 1 else (operands[0], None)
        is_unsigned = any(name in intrinsic for name in ("ub.sw", "ubs.w", "dpbusd"))
        terms = (_widened(a) & 255 if is_unsigned else _widened(a)) * (
            1 if b is None else _widened(b)
        )
        count = terms.lanes // lanes
        parts = (terms.shuffle(terms, range(n, terms.lanes, count)) for n in range(count))
        sums = sum(parts, *total)
        if dtype != INT32:
            sums = greatest(least(sums, 32767), -32768)
        return sums.cast(dtype)


def _widened(x):
    """By shifts, since IREE drops the sign where it extends what a bitcast has split."""
    spare = 32 - 8 * x.dtype.itemsize
    return x.cast(INT32) << spare >> spare


def emulated(host, target):
    """The host, with the target's kernels. Those for AMX keep their real tile instructions."""
    unit, extensions = target.unit, host.extensions
    if unit.tiles:
        amx_emulator()
        extensions = (*extensions, "amx-tile", "amx-bf16")
    unit = replace(unit, dot=unit.dot and SpelledOut(**vars(unit.dot)))
    return replace(host, unit=unit, extensions=extensions)


@cache
def amx_emulator():
    """From now on, this process executes the instructions of AMX that its processor lacks."""
    if sys.platform != "linux" or platform.machine() != "x86_64" or not shutil.which("cc"):
        pytest.skip("AMX is emulated on Linux for x86-64, with a C compiler")
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(__file__).with_name("amx.c"), f"{folder}/amx.so"
        subprocess.check_call(["cc", "-O3", "-shared", "-fPIC", source, "-o", path])
        library = ctypes.CDLL(path)
    library.install()
    return library


def amx_count(name):
    return ctypes.c_long.in_dll(amx_emulator(), name).value
