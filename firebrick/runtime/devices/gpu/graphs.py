"""Launches a module's PTX through NVIDIA's driver, directly or as a graph that is replayed."""

import ctypes
import threading
from collections.abc import Hashable, Iterable, Sequence
from ctypes import c_int, c_uint64, c_void_p
from functools import cache

from firebrick.runtime import sizes
from firebrick.runtime.devices.gpu.calls import Call, Code, GpuExecutor
from firebrick.runtime.devices.gpu.driver import CudaDriver
from firebrick.runtime.devices.gpu.own_kernels import OWN_KERNELS
from firebrick.runtime.devices.gpu.places import Places
from firebrick.runtime.errors import DeviceError
from firebrick.runtime.format.launches import Kernel, LaunchModule, unrolled
from firebrick.runtime.system.cuda import NOT_SUPPORTED, KernelNode, ask
from firebrick.runtime.system.iree import DeferredCall

KEPT_GRAPHS = 64
# An executor's graphs together have at most this many launches, unless one alone has more.
KEPT_LAUNCHES = 1 << 16
_FREE_SHARED_BYTES = 48 << 10  # a kernel has to ask for more
_MAX_DYNAMIC_SHARED = 8  # among a function's attributes
_ERROR_LOG, _ERROR_LOG_SIZE = 5, 6  # among the options of the driver's compiler


class CudaCode(Code):
    """The driver compiles each image when a function first needs it."""

    def __init__(self, module: LaunchModule, driver: CudaDriver) -> None:
        super().__init__(module)
        self._driver, self._lock = driver, threading.Lock()
        self._loaded_images: dict[int, int] = {}
        self.functions: dict[int, int] = {}  # the handle of each kernel that has been loaded

    def load(self, kernels: frozenset[int]) -> None:
        if not kernels <= self.functions.keys():
            with self._lock:
                for number in sorted(kernels - self.functions.keys()):
                    kernel = self.table["kernels"][number]
                    self.functions[number] = self._driver.attached(self._function, kernel)

    def _function(self, kernel: Kernel) -> int:
        context = self._driver.context
        if (image := kernel["image"]) not in self._loaded_images:
            self._loaded_images[image] = self._compiled(self.images[image])
        name = kernel["name"].encode()
        function = ask(context.cuModuleGetFunction, c_void_p, self._loaded_images[image], name)
        if kernel["shared"] > _FREE_SHARED_BYTES:
            context.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED, kernel["shared"])
        return function

    def _compiled(self, ptx: bytes) -> int:
        log, load = ctypes.create_string_buffer(4096), self._driver.context.cuModuleLoadDataEx
        options = (c_int * 2)(_ERROR_LOG, _ERROR_LOG_SIZE)
        values = (c_void_p * 2)(ctypes.addressof(log), len(log))
        try:
            module = ask(load, c_void_p, ctypes.create_string_buffer(ptx), 2, options, values)
        except DeviceError as error:
            message = f"{error}\n{log.value.decode(errors='replace')}".rstrip()
            raise DeviceError(message, error.status) from None
        self._driver.release_with(self, "cuModuleUnload", module)
        return module


class _Launch:
    """A kernel with its parameters, in the form that both a launch and a graph's node take."""

    def __init__(
        self,
        function: int,
        kernel: Kernel,
        groups: int,
        addresses: list[int],
        operands: list[int],
        places: Places | None,
    ) -> None:
        # The driver reads an operand's 32 bits from the low end of its 64.
        self._values = (c_uint64 * (len(addresses) + len(operands)))(*addresses, *operands)
        first, count = ctypes.addressof(self._values), len(self._values)
        self._pointers = (c_void_p * count)(*range(first, first + 8 * count, 8))
        shape, pointers = (
            ((groups, 1, 1), (kernel["threads"], 1, 1)),
            ctypes.addressof(self._pointers),
        )
        self.node = KernelNode(function, *shape, kernel["shared"], pointers, None)
        self._arguments = function, *shape[0], *shape[1], kernel["shared"]
        self._places = places
        located = map(places.array_at, addresses) if places else ()
        # For each parameter in an array that moves: that array, and the offset in it.
        self.movable = [(slot, *place) for slot, place in enumerate(located) if place]

    def follow(self) -> list[int]:
        """Points it at the current call's arrays, and returns their addresses."""
        moved, addresses = [], self._places.addresses if self._places else {}
        for slot, array, offset in self.movable:
            self._values[slot] = addresses[array] + offset
            moved.append(addresses[array])
        return moved

    def direct(self, driver: CudaDriver) -> DeferredCall:
        self.follow()
        return driver.context.cuLaunchKernel, *self._arguments, driver.stream, self._pointers, None


class _Graph:
    """Each launch follows all those of the group before its own."""

    def __init__(
        self, driver: CudaDriver, groups: Iterable[list[_Launch]], places: Places | None
    ) -> None:
        self._context = context = driver.context
        self._places, self.size = places, 0
        self._movable: dict[int, _Launch] = {}  # by node
        self._addresses: dict[int, list[int]] = {}  # what each of those nodes has now
        self._followed = places and places.addresses
        # Nodes are named by their handles in the graph, so that has to outlive its instance.
        graph = ask(context.cuGraphCreate, c_void_p, 0)
        self._instance, free = c_void_p(), context.unchecked
        try:
            self._add(graph, groups)
            context.cuGraphInstantiate(self._instance, graph, None, None, 0)
        except BaseException:
            free["cuGraphDestroy"](graph)
            raise
        destroying = (free["cuGraphExecDestroy"], self._instance), (free["cuGraphDestroy"], graph)
        context.release_with(self, destroying)
        self._launching = [(context.cuGraphLaunch, self._instance, driver.stream)]

    def launching(self) -> list[DeferredCall]:
        if self._places and self._places.addresses != self._followed:
            self._context.attached(self._follow, self._places)
        return self._launching

    def _add(self, graph: int, groups: Iterable[list[_Launch]]) -> None:
        context, before = self._context, list[int]()
        for group in groups:
            if len(before) > 1 and len(group) > 1:  # an edge for each pair would be too many
                before = [ask(context.cuGraphAddEmptyNode, c_void_p, graph, *_listed(before))]
            edges, before = _listed(before), []
            for launch in group:
                addresses = launch.follow()
                node = ask(context.cuGraphAddKernelNode, c_void_p, graph, *edges, launch.node)
                before.append(node)
                if addresses:
                    self._movable[node], self._addresses[node] = launch, addresses
            self.size += len(group)

    def _follow(self, places: Places) -> None:
        self._followed = None
        for node, launch in self._movable.items():
            if (addresses := launch.follow()) != self._addresses[node]:
                self._addresses[node] = []  # unknown, should this be cut short
                self._context.cuGraphExecKernelNodeSetParams(self._instance, node, launch.node)
                self._addresses[node] = addresses
        self._followed = places.addresses


def _listed(nodes: list[int]) -> tuple[ctypes.Array[c_void_p] | None, int]:
    return (c_void_p * len(nodes))(*nodes) if nodes else None, len(nodes)


@cache
def _own_kernels(driver: CudaDriver) -> CudaCode:
    return CudaCode(OWN_KERNELS, driver)


class CudaExecutor(GpuExecutor):
    driver: CudaDriver
    multiplies = True

    def __init__(self, driver: CudaDriver, code: CudaCode, spare: int) -> None:
        super().__init__(driver, spare)
        # The latest used comes last. Keys hold addresses, so they keep no memory allocated.
        self._graphs: dict[Hashable, _Graph] = {}
        self._code, self._has_graphs = (
            code,
            True,
        )  # after the graphs, so that it is freed after them

    def load(self, function: str) -> None:
        code = self._code_of(function)
        needs = code.needs(function)
        code.load(needs.kernels)
        if needs.has_workspace:
            _ = self.workspace

    def forget(self) -> None:
        self._graphs.clear()
        super().forget()

    def one_by_one(self, call: Call) -> list[DeferredCall]:
        return [launch.direct(self.driver) for group in self._groups(call) for launch in group]

    def together(self, calls: Sequence[Call]) -> list[DeferredCall]:
        if self._has_graphs:
            key = tuple([(call.key, self._counts(call)) for call in calls])
            try:
                self._graphs[key] = graph = self._graphs.pop(key, None) or self._graph(calls)
                return graph.launching()
            except DeviceError as error:
                if error.status != NOT_SUPPORTED:
                    raise
                self._has_graphs = False
        return super().together(calls)

    def movable_arrays(self, call: Call) -> set[int]:
        launches = (launch for group in self._groups(call) for launch in group)
        return {array for launch in launches for _, array, _ in launch.movable}

    def _graph(self, calls: Sequence[Call]) -> _Graph:
        groups = [group for call in calls for group in self._groups(call)]
        graphs, room = self._graphs, KEPT_LAUNCHES - sum(map(len, groups))
        while graphs and (
            len(graphs) >= KEPT_GRAPHS or sum(x.size for x in graphs.values()) > room
        ):
            del graphs[next(iter(graphs))]
        places = next((call.places for call in calls if call.places), None)
        return self.driver.attached(_Graph, self.driver, groups, places)

    def _code_of(self, function: str) -> CudaCode:
        is_own = function in OWN_KERNELS.table["functions"]
        return _own_kernels(self.driver) if is_own else self._code

    def _counts(self, call: Call) -> tuple[int, ...]:
        if not call.dims:
            return ()
        return tuple([sizes.evaluate(x, call.dims) for x in self._code.needs(call.function).counts])

    def _groups(self, call: Call) -> Iterable[list[_Launch]]:
        """A loop's iterations share their launches, and so do calls of any size."""
        code = self._code_of(call.function)
        for group in unrolled(code.table["functions"][call.function], call.dims, call.integers):
            launches = []
            for each in filter(lambda launch: launch["groups"], group):
                number, groups, operands = each["kernel"], each["groups"], each["operands"]
                if (key := (number, groups, id(each["buffers"]), *operands)) not in call.bound:
                    kernel = code.functions[number], code.table["kernels"][number]
                    addresses = self.addresses(call, each)
                    call.bound[key] = _Launch(*kernel, groups, addresses, operands, call.places)
                launches.append(call.bound[key])
            if launches:
                yield launches
