"""Each check finds a planted fault, and passes the same kernel once it is put right."""

from contextlib import suppress
from ctypes import c_uint64

import numpy as np
import pytest

from tests.support import cuda
from tests.support.cuda.tests.host import HEADER, DriverError, entry

pytestmark = pytest.mark.standin

BARRIER, WARP_BARRIER = "bar.sync 0;", "bar.warp.sync -1;"
SHUFFLE = "shfl.sync.bfly.b32 %r1, %t, 1, 31, -1;"
MMA = """mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%r0, %r1, %r2, %r3},
    {%r4, %r5, %r6, %r7}, {%r8, %r9}, {%r0, %r1, %r2, %r3};"""
WRITE = "st.shared.u32 [%s], %t;"
FIRST_BLOCK = "setp.eq.u32 %p0, %b, 0; @!%p0 ret;"


def read(distance, kind="u32", offset=0):
    """Reads the shared word of the thread whose number differs in this bit."""
    return f"xor.b32 %r0, %s, {4 * distance}; ld.shared.{kind} %r1, [%r0+{offset}];"


# A kernel with a gap, a wrong and a right way to fill it, and the fault's words. Each runs as two
# blocks of 64 threads, on 128 words.
CASES = {
    "past the end": ("ld.global.u32 %r0, [%y0+?];", "260", "256", "out of bounds of global"),
    "before the start": ("ld.global.u32 %r0, [%y0+?];", "-4", "0", "out of bounds of global"),
    "past shared memory": ("ld.shared.u32 %r0, [%s+?];", "7940", "7936", "bytes of shared"),
    "past the frame": (
        ".local .align 16 .b8 frame[16]; st.local.u32 [frame+?], 0;",
        *("16", "12", "out of bounds of local"),
    ),
    "a vector": ("ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%x0+?];", "8", "16", "misaligned"),
    "a row of a matrix": (
        "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [tile+?];",
        *("8", "16", "misaligned"),
    ),
    "a copy's source": (
        "cp.async.ca.shared.global [%s], [%x0+512], 4, ?;",
        *("1", "0", "out of bounds of global"),
    ),
    "read after write": (f"{WRITE} ? {read(32)}", WARP_BARRIER, BARRIER, "races with a"),
    "write after read": (f"{read(32)} ? {WRITE}", WARP_BARRIER, BARRIER, "races with a"),
    "lanes read after write": (f"{WRITE} ? {read(1)}", SHUFFLE, WARP_BARRIER, "races with a write"),
    "lanes write after read": (f"{read(1)} ? {WRITE}", "", WARP_BARRIER, "races with a read"),
    "a write after many reads": (
        "ld.shared.u32 %r0, [tile]; ? setp.eq.u32 %p0, %t, 63; @%p0 st.shared.u32 [tile], 1;",
        *(WARP_BARRIER, BARRIER, "races with a"),
    ),
    "half a word": (
        "st.shared.u16 [%s+2], %t;" + read(32, "u16", "?"),
        *("2", "0", "races with a"),
    ),
    "a word after its half": (
        f"st.shared.u16 [%s+2], %t; ? {read(32)}",
        *("", BARRIER, "races with a"),
    ),
    "two writes": ("st.shared.u32 [tile], ?;", "%t", "1", "races with a write"),
    "a barrier before the wait": (
        f"cp.async.ca.shared.global [%s], [%y0], 4; ? {read(32)}",
        *(f"{BARRIER} cp.async.wait_all;", f"cp.async.wait_all; {BARRIER}", "races with a"),
    ),
    "a copy over what is being read": (
        f"{WRITE} {BARRIER} {read(32)} ? cp.async.ca.shared.global [%s], [%y0], 4;",
        *("", BARRIER, "races with a"),
    ),
    "blocks write": ("? st.global.u32 [%y0], %b;", BARRIER, FIRST_BLOCK, "by another block"),
    "blocks read and write": (
        f"ld.global.u32 %r0, [%y0]; {FIRST_BLOCK} st.global.u32 [%y0+?], 5;",
        *("0", "256", "races with a read by another block"),
    ),
    "an atomic and a read": (
        "red.global.add.u32 [%x0], 1; ld.global.u32 %r0, [%x0+?];",
        *("0", "4", "races with a write"),
    ),
    "a noncoherent read": (
        f"{FIRST_BLOCK} st.global.u32 [%y0], 5; {BARRIER} ld.global?.u32 %r0, [%x0];",
        *(".nc", "", "ld.global.nc"),
    ),
    "two barriers": (
        f"setp.lt.u32 %p0, %t, ?; @%p0 bra other; {BARRIER} ret; other: {BARRIER}",
        *("32", "64", "different barriers"),
    ),
    "a shuffle that lanes miss": (
        f"setp.lt.u32 %p0, %t, ?; @%p0 {SHUFFLE} {BARRIER}",
        *("16", "32", "only the lanes 0000ffff"),
    ),
    "a lane outside its mask": ("bar.warp.sync ?;", "0xffff", "-1", "not in its own mask"),
    "mma after lanes exit": (
        f"setp.ge.u32 %p0, %t, ?; @%p0 ret; {MMA}",
        *("48", "32", "only the lanes"),
    ),
    "static shared memory": (
        ".shared .b8 more[?]; st.shared.u8 [more], 0;",
        *("40961", "40960", "exceeds 48 KiB"),
    ),
    "a trap": ("setp.eq.u32 %p0, %t, ?; @%p0 trap;", "63", "64", "a trap in main"),
    "a float atomic": ("red.global.add.?32 [%x0], %r0;", "f", "u", "atomic on floats"),
    "an unknown opcode": ("?.u32 %r0, %t;", "frob", "mov", "`frob.u32 %r0, %t`"),
    "an unknown modifier": ("add?.s32 %r0, %t, 1;", ".frob", "", "`add.frob.s32 %r0, %t, 1`"),
}


def faults_of(host, body):
    with cuda.faults() as found, suppress(DriverError):
        host.run(host.kernel(body), np.zeros(128, np.uint32), grid=2, block=64)
    return found


@pytest.mark.parametrize("name", CASES)
def test_a_planted_fault_is_found(host, name):
    body, wrong, right, words = CASES[name]
    assert words in "\n".join(faults_of(host, body.replace("?", wrong)))
    assert faults_of(host, body.replace("?", right)) == []


def test_a_pointer_must_be_as_aligned_as_its_parameter_promises(host):
    function = host.function(HEADER + ".entry main(.param .u64 .ptr .global .align 16 p) { ret; }")
    with cuda.faults() as found:
        for address in (4096 + 16, 4096 + 8):
            host.launch(function, c_uint64(address))
    assert found == ["p is not aligned to the 16 bytes that it promises"]


def test_the_race_check_can_be_turned_off(host):
    with cuda.configured(races=False):
        assert faults_of(host, WRITE + read(32)) == []


@pytest.mark.parametrize(
    ("version", "target", "body"),
    [
        ("7.6", "sm_70", MMA),
        ("7.6", "sm_80", MMA),
        ("6.5", "sm_80", ""),
        ("7.6", "sm_75", "cp.async.wait_all;"),
        ("7.6", "sm_70", "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s];"),
        ("7.6", "sm_75", "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s];"),
        ("7.6", "sm_70", "max.NaN.f32 %r0, %r1, %r2;"),
        ("7.6", "sm_70", "cvt.rna.tf32.f32 %r0, %r1;"),
        ("7.6", "sm_70", "redux.sync.add.u32 %r0, %r1, -1;"),
        ("7.6", "sm_70", SHUFFLE),
        ("7.8", "sm_80", "add.rn.bf16x2 %r0, %r1, %r2;"),
        ("7.6", "sm_80", "fma.rn.bf16x2 %r0, %r1, %r2, %r3;"),
        *(
            ("7.6", "sm_80", f"}} .entry more(.param .align 4 .b8 all[{size}]) {{")
            for size in (4352, 4356)
        ),
    ],
)
def test_a_module_loads_only_if_nvidias_assembler_takes_it(host, assemble, version, target, body):
    ptx = HEADER.replace("7.8", version).replace("sm_80", target) + entry(body)
    with cuda.faults() as found, suppress(DriverError):
        host.function(ptx)
    assert (not found) == assemble(ptx)
