"""Streams, graphs, contexts, limits and injected failures."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from importlib import metadata

import numpy as np
import pytest

from tests.support import cuda
from tests.support.cuda.tests.host import HEADER, NON_BLOCKING, DriverError, entry, kernel_node

pytestmark = pytest.mark.standin

INCREMENT = "ld.global.u32 %r0, [%y0]; add.u32 %r0, %r0, 1; st.global.u32 [%y1], %r0;"
BYTES = c_size_t(128)
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_HANDLE = 1, 2, 201, 400
NOT_READY, ILLEGAL_ADDRESS = 600, 700


@contextmanager
def answers(code):
    with pytest.raises(DriverError) as caught:
        yield
    assert caught.value.code == code


@contextmanager
def refused(code, words):
    with cuda.faults() as found, answers(code):
        yield
    assert words in "\n".join(found)


def pointer(array):
    return c_void_p(array.ctypes.data)


def zeros(host):
    return host.upload(np.zeros(32, np.uint32))


def test_pinned_memory_is_read_and_written_only_at_the_wait(host):
    stream, device = host.new("StreamCreate", NON_BLOCKING), zeros(host)
    source, destination = host.pinned(32), host.pinned(32)
    source[:], destination[:] = 1, 0
    host.MemcpyHtoDAsync(device, pointer(source), BYTES, stream)
    host.MemcpyDtoHAsync(pointer(destination), device, BYTES, stream)
    source[:] = 2
    assert (destination == 0).all()
    host.StreamSynchronize(stream)
    assert (destination == 2).all()


def test_pageable_memory_is_staged_at_the_call(host):
    source, device = np.ones(32, np.uint32), zeros(host)
    host.MemcpyHtoDAsync(device, pointer(source), BYTES, None)
    source[:] = 2
    assert (host.download(device) == 1).all()


@pytest.mark.parametrize(
    ("flags", "by_event", "seen"),
    [(0, False, 1), (NON_BLOCKING, False, 0), (NON_BLOCKING, True, 1)],
)
def test_the_default_stream_waits_for_blocking_streams_and_events(host, flags, by_event, seen):
    stream, device = host.new("StreamCreate", flags), zeros(host)
    host.launch(host.kernel(INCREMENT), device, device, stream=stream)
    if by_event:
        event = host.new("EventCreate", 0)
        host.EventRecord(event, stream)
        host.StreamWaitEvent(None, event, 0)
    assert (host.download(device) == seen).all()


def test_an_event_covers_only_the_work_before_it_and_polling_ends(host):
    words, event = host.pinned(32), host.new("EventCreate", 0)
    address = c_uint64(words.ctypes.data)
    host.MemsetD32Async(address, 1, c_size_t(32), None)
    host.EventRecord(event, None)
    host.MemsetD32Async(address, 2, c_size_t(32), None)
    with answers(NOT_READY):
        host.EventQuery(event)
    host.EventQuery(event)
    assert (words == 1).all()


def test_freeing_waits_for_work_but_later_work_faults(host):
    function, source, result = host.kernel(INCREMENT), zeros(host), zeros(host)
    host.launch(function, source, result, stream=host.new("StreamCreate", NON_BLOCKING))
    host.MemFree(source)
    assert (host.download(result) == 1).all()
    with refused(ILLEGAL_ADDRESS, "out of bounds"):
        host.launch(function, source, result)
        host.CtxSynchronize()


def graph_of(host, nodes):
    """Each node is a kernel's node, or None for an empty one, and the indexes that it follows."""
    graph, handles = host.new("GraphCreate", 0), []
    for node, after in nodes:
        before = (c_void_p * len(after))(*(handles[i] for i in after)), c_size_t(len(after))
        if node:
            handles.append(host.new("GraphAddKernelNode", graph, *before, byref(node)))
        else:
            handles.append(host.new("GraphAddEmptyNode", graph, *before))
    return graph, handles


def instantiated(host, graph):
    return host.new("GraphInstantiate", graph, None, None, c_size_t())


@pytest.mark.parametrize("joined", [True, False])
def test_nodes_with_no_path_between_them_race_and_run_backwards(host, joined):
    function, a, b, c = host.kernel(INCREMENT), zeros(host), zeros(host), zeros(host)
    first, second = kernel_node(function, a, b), kernel_node(function, b, c)
    graph, _ = graph_of(host, [(first, []), (None, [0] * joined), (second, [1])])
    with cuda.faults() as found:
        host.GraphLaunch(instantiated(host, graph), None)
        assert (host.download(c) == 1 + joined).all()
    assert ["the graph does not order" in fault for fault in found] == [True] * (not joined)


def test_a_write_races_with_a_read_at_the_start_of_another_branch(host):
    function, a, b, c = host.kernel(INCREMENT), zeros(host), zeros(host), zeros(host)
    update, reader, follower = (kernel_node(function, *pair) for pair in [(a, a), (a, b), (b, c)])
    graph, _ = graph_of(host, [(update, []), (reader, []), (follower, [1])])
    with cuda.faults() as found:
        host.GraphLaunch(instantiated(host, graph), None)
    assert ["races with a read by a node" in fault for fault in found] == [True]


@pytest.mark.parametrize("joined", [True, False])
def test_a_fill_in_a_graph_races_too(host, joined):
    a, b = zeros(host), zeros(host)
    graph, (kernel,) = graph_of(host, [(kernel_node(host.kernel(INCREMENT), a, b), [])])
    fill = (c_uint64 * 5)(b.value, 0, 4 << 32 | 9, 32, 1)  # 32 elements of 4 bytes that hold 9
    context = host.new("CtxGetCurrent")
    host.new("GraphAddMemsetNode", graph, byref(kernel), c_size_t(joined), fill, context)
    with cuda.faults() as found:
        host.GraphLaunch(instantiated(host, graph), None)
        assert (host.download(b) == (9 if joined else 1)).all()
    assert len(found) == (not joined)


def test_changing_a_graph_affects_only_later_launches(host):
    function, (a, b, c, d) = host.kernel(INCREMENT), (zeros(host) for _ in range(4))
    graph, (node,) = graph_of(host, [(kernel_node(function, a, b), [])])
    executable = instantiated(host, graph)
    host.GraphLaunch(executable, None)
    host.GraphExecKernelNodeSetParams(executable, node, byref(kernel_node(function, b, c)))
    host.GraphLaunch(executable, None)
    reports = byref(c_void_p()), byref(c_int())
    other, _ = graph_of(host, [(kernel_node(function, c, d), [])])
    host.GraphExecUpdate(executable, other, *reports)
    host.GraphLaunch(executable, None)
    assert [host.download(x)[0] for x in (b, c, d)] == [1, 2, 3]
    with answers(910):
        host.GraphExecUpdate(executable, graph_of(host, [(None, [])])[0], *reports)
    host.GraphDestroy(graph)
    with refused(INVALID_HANDLE, "not valid"):
        host.GraphExecKernelNodeSetParams(executable, node, byref(kernel_node(function, b, c)))


@pytest.mark.parametrize(
    ("directives", "within", "beyond"),
    [
        ("", {"block": (32, 32)}, {"block": (32, 33)}),
        ("", {"block": (1, 1, 64)}, {"block": (1, 1, 65)}),
        ("", {"grid": (1, 65535)}, {"grid": (1, 65536)}),
        ("", {"grid": 1}, {"grid": 0}),
        ("", {"shared_bytes": 40 << 10}, {"shared_bytes": (40 << 10) + 1}),
        (".maxntid 64, 2", {"block": 128}, {"block": 129}),
        (".reqntid 64, 2", {"block": (64, 2)}, {"block": 128}),
    ],
)
def test_limits_of_a_launch(host, directives, within, beyond):
    function = host.function(HEADER + entry("", directives=directives))
    with cuda.configured(blocks=1):
        host.launch(function, **within)
    with refused(INVALID_VALUE, "main has the grid"):
        host.launch(function, **beyond)


@pytest.mark.parametrize(("capability", "kibibytes"), [(90, 227), (80, 163), (86, 99)])
def test_more_shared_memory_must_be_asked_for(host, capability, kibibytes):
    most = (kibibytes - 8) << 10  # after the kernel's own
    with cuda.configured(capability=capability):
        function = host.kernel(f"st.shared.u8 [tile+{(kibibytes << 10) - 1}], 0;")
        with answers(INVALID_VALUE):
            host.FuncSetAttribute(function, 8, most + 1)
        host.FuncSetAttribute(function, 8, most)
        host.launch(function, shared_bytes=most, block=1)


def test_an_older_gpu_refuses_newer_ptx(host):
    with cuda.configured(capability=75), answers(218):
        host.kernel("")


def test_each_thread_has_its_own_stack_of_contexts(host):
    first, second = host.new("CtxGetCurrent"), host.new("DevicePrimaryCtxRetain", 1)
    host.CtxPushCurrent(second)
    with ThreadPoolExecutor(1) as pool, refused(INVALID_CONTEXT, "cuMemAlloc: the thread has no"):
        pool.submit(host.allocate, 4).result()
    assert host.new("CtxPopCurrent").value == second.value
    assert host.new("CtxGetCurrent").value == first.value


def test_devices_keep_their_memory_apart(host):
    function, before = host.kernel(INCREMENT), [cuda.used_bytes(0), cuda.used_bytes(1)]
    host.CtxPushCurrent(host.new("DevicePrimaryCtxRetain", 1))
    address = host.allocate(4096)
    with refused(INVALID_HANDLE, "another context"):
        host.launch(function, address, address)
    host.new("CtxPopCurrent")
    assert [cuda.used_bytes(0), cuda.used_bytes(1) - 4096] == before
    assert host.new("PointerGetAttribute", 9, c_uint64(address.value + 8), kind=c_int).value == 1
    with refused(ILLEGAL_ADDRESS, "another device"):
        host.launch(function, address, address)
        host.CtxSynchronize()


def test_memory_runs_out_and_comes_back(host):
    with cuda.configured(memory=cuda.used_bytes() + 4096):
        address = host.allocate(4096)
        with answers(OUT_OF_MEMORY):
            host.allocate(1)
        host.MemFree(address)
        assert host.new("MemGetInfo", byref(c_size_t()), kind=c_size_t).value == 4096


def test_a_copy_must_stay_in_its_allocation(host):
    with refused(INVALID_VALUE, "overrun"):
        host.download(host.allocate(127))


def test_only_the_nth_call_fails(host):
    function = host.kernel("")
    with cuda.failing("cuLaunchKernel", 701, nth=2):
        host.launch(function)
        with answers(701):
            host.launch(function)
        host.launch(function)
        host.CtxSynchronize()
    with pytest.raises(AssertionError, match="did not fail"), cuda.failing("cuMemAlloc", 2):
        pass


def test_a_sticky_error_comes_at_the_wait_and_stays(host):
    function = host.kernel("")
    with cuda.failing("cuLaunchKernel", ILLEGAL_ADDRESS):
        host.launch(function)
        host.allocate(4)
        for call in (host.CtxSynchronize, lambda: host.allocate(4), lambda: host.launch(function)):
            with answers(ILLEGAL_ADDRESS):
                call()


def child(code):
    start = "import ctypes as c, os; cu = c.CDLL('libcuda.so.1'); p = c.c_void_p()\n"
    return subprocess.run([sys.executable, "-S", "-c", start + code]).returncode


@pytest.mark.parametrize(("settings", "code"), [({}, 0), ({"devices": 0}, 100), ({"init": 34}, 34)])
def test_children_inherit_settings(settings, code):
    with cuda.configured(**settings):
        assert child("os._exit(cu.cuInit(0))") == code


def test_a_childs_faults_are_gathered():
    with cuda.faults() as found:
        child("cu.cuInit(0); cu.cuCtxSynchronize()")
    assert found == ["cuCtxSynchronize: the thread has no context"]


def test_the_host_cannot_read_device_memory():
    code = """import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
cu.cuInit(0); cu.cuDevicePrimaryCtxRetain(c.byref(p), 0); cu.cuCtxSetCurrent(p)
assert not cu.cuMemAlloc_v2(c.byref(p), c.c_size_t(4))
c.string_at(p, 4)"""
    assert child(code) == -signal.SIGSEGV


def test_nvidias_runtime_finds_no_gpu_so_a_cuda_build_of_torch_stays_on_the_cpu():
    files = metadata.files("nvidia-cuda-runtime-cu12")
    (runtime,) = (str(each.locate()) for each in files if each.name.startswith("libcudart.so"))
    code = f"assert c.CDLL({runtime!r}).cudaGetDeviceCount(c.byref(p)) and not p"
    assert child(code) == 0


def test_cuda_does_not_survive_a_fork():
    code = "cu.cuInit(0)\nos._exit(os.wait()[1] >> 8 if os.fork() else cu.cuInit(0))"
    assert child(code) == 3
