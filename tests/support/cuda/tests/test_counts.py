"""The counts, on the access patterns that NVIDIA's guides work through."""

from ctypes import c_size_t

import numpy as np
import pytest

from tests.support import cuda

pytestmark = pytest.mark.standin

REGISTERS = {4: "u32 %r1", 8: "v2.u32 {%r1, %r2}", 16: "v4.u32 {%r1, %r2, %r3, %r4}"}


def launch_of(host, body, **sizes):
    with cuda.counted() as counts:
        host.run(host.kernel(body), np.zeros(2048, np.uint32), **sizes)
    (launch,) = counts.launches
    return launch


@pytest.mark.parametrize(
    ("size", "stride", "offset", "sectors", "least"),
    [
        (4, 4, 0, 4, 4),
        (4, 4, 4, 5, 4),
        (4, 8, 0, 8, 4),
        (4, 128, 0, 32, 4),
        (4, 0, 0, 1, 1),
        (16, 16, 0, 16, 16),
    ],
)
def test_sectors(host, size, stride, offset, sectors, least):
    body = f"mad.wide.u32 %d0, %t, {stride}, %x0; ld.global.{REGISTERS[size]}, [%d0+{offset}];"
    launch = launch_of(host, body)
    assert (launch.load_sectors, launch.least_load_sectors) == (sectors, least)
    assert (launch.load_requests, launch.load_bytes) == (1, size * (32 if stride else 1))
    assert launch.store_sectors == 0


@pytest.mark.parametrize(
    ("load", "stride", "wavefronts", "conflicts"),
    [
        *((f"ld.shared.{REGISTERS[4]}", *x) for x in [(4, 1, 0), (8, 2, 1), (12, 1, 0), (0, 1, 0)]),
        (f"ld.shared.{REGISTERS[4]}", 128, 32, 31),
        ("ld.shared.u8 %r1", 1, 1, 0),
        *((f"ld.shared.{REGISTERS[8]}", *x) for x in [(8, 2, 0), (16, 4, 2)]),
        *((f"ld.shared.{REGISTERS[16]}", *x) for x in [(16, 4, 0), (32, 8, 4), (144, 4, 0)]),
        ("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r1, %r2, %r3, %r4}", 128, 32, 28),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%r1, %r2}", 144, 2, 0),
    ],
)
def test_bank_conflicts(host, load, stride, wavefronts, conflicts):
    body = f"mov.u32 %r0, tile; mad.lo.u32 %r0, %t, {stride}, %r0; {load}, [%r0];"
    launch = launch_of(host, body)
    assert (launch.shared_wavefronts, launch.bank_conflicts) == (wavefronts, conflicts)


def test_lanes_that_diverged_make_one_request_once_they_meet(host):
    body = """setp.lt.u32 %p0, %t, 7; @%p0 bra rare;
        join: st.global.u32 [%y0], %t; ret;
        rare: add.u32 %r0, %t, 1; bra join;"""
    launch = launch_of(host, body)
    assert (launch.store_requests, launch.store_sectors, launch.store_bytes) == (1, 4, 128)


def test_a_large_grid_is_counted_by_its_first_blocks(host):
    body = """.local .align 4 .b8 frame[4]; st.local.u32 [frame], 0;
        shfl.sync.bfly.b32 %r1, %t, 1, 31, -1; bar.sync 0;"""
    empty = launch_of(host, "")
    with cuda.configured(blocks=3):
        launch = launch_of(host, body, grid=10**9, block=64)
    assert (launch.name, launch.grid, launch.blocks) == ("main", (10**9, 1, 1), 3)
    assert (launch.shfl, launch.barriers, launch.local_bytes) == (6, 3, 3 * 64 * 4)
    assert launch.instructions == 6 * (empty.instructions + 3)


def test_driver_calls(host):
    function = host.kernel("")
    with cuda.counted() as counts:
        first, second = host.upload(np.zeros(10, np.uint32)), host.allocate(64)
        host.MemcpyDtoDAsync(second, first, c_size_t(24), None)
        host.MemsetD8Async(second, 0, c_size_t(7), None)
        host.launch(function)
        host.download(second, 3)
    assert (counts.uploads, counts.device_copies, counts.downloads) == ([40], [24], [12])
    assert (counts.allocations, counts.fills) == ([40, 64], [7])
    assert (counts.kernel_launches, counts.graph_launches, counts.waits) == (1, 0, 3)
