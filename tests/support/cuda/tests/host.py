"""A small host for PTX. It uses only NVIDIA's API, so what needs no more also runs on a GPU."""

import ctypes
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

HEADER = ".version 7.8\n.target sm_80\n.address_size 64\n"
NON_BLOCKING = 1


def entry(body: str, name: str = "main", directives: str = "") -> str:
    """A kernel of four pointers, in %x0 to %x3, whose thread is %t and whose block is %b.

    %y0 to %y3 point at the thread's word in each, and %s at its word of shared memory.
    """
    pointers = "".join(
        f"ld.param.u64 %x{i}, [p{i}]; mad.wide.u32 %y{i}, %t, 4, %x{i};\n" for i in range(4)
    )
    return f""".visible .entry {name}
    (.param .u64 p0, .param .u64 p1, .param .u64 p2, .param .u64 p3) {directives} {{
    .reg .b64 %x<4>, %y<4>, %d<8>; .reg .b32 %t, %b, %s, %r<16>; .reg .pred %p<4>;
    .shared .align 16 .b8 tile[8192];
    mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x; mov.u32 %s, tile; mad.lo.u32 %s, %t, 4, %s;
    {pointers}{body}
    ret;
    }}\n"""


class DriverError(Exception):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} gave {code}")
        self.code = code


class KernelNode(ctypes.Structure):
    _fields_ = [
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("parameters", c_void_p),
        ("extra", c_void_p),
    ]


def kernel_node(function, *arguments, grid=1, block=32, shared_bytes=0) -> KernelNode:
    values = [*arguments, *[c_uint64()] * (4 - len(arguments))]
    pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
    grid, block = ((*np.atleast_1d(size), 1, 1)[:3] for size in (grid, block))
    node = KernelNode(function, grid, block, shared_bytes, ctypes.addressof(pointers))
    node.kept = values, pointers
    return node


class Host:
    """Calls the driver's functions as methods: `host.MemFree(address)`."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")

    def __getattr__(self, name):
        function = c_void_p()
        if code := self.library.cuGetProcAddress(
            f"cu{name}".encode(), byref(function), 11030, c_uint64()
        ):
            raise DriverError("cuGetProcAddress", code)

        def call(*arguments):
            if code := ctypes.CFUNCTYPE(ctypes.c_int)(function.value)(*arguments):
                raise DriverError(name, code)

        return call

    def new(self, name, *arguments, kind=c_void_p):
        """Call a function that answers through its first argument."""
        answer = kind()
        getattr(self, name)(byref(answer), *arguments)
        return answer

    def function(self, ptx: str, name: str = "main") -> c_void_p:
        return self.new(
            "ModuleGetFunction", self.new("ModuleLoadData", ptx.encode()), name.encode()
        )

    def kernel(self, body: str) -> c_void_p:
        return self.function(HEADER + entry(body))

    def allocate(self, size: int) -> c_uint64:
        return self.new("MemAlloc", c_size_t(size), kind=c_uint64)

    def pinned(self, words: int) -> np.ndarray:
        pointer = self.new("MemHostAlloc", c_size_t(4 * words), 0)
        return np.ctypeslib.as_array((c_uint * words).from_address(pointer.value))

    def upload(self, array: np.ndarray) -> c_uint64:
        address = self.allocate(array.nbytes)
        self.MemcpyHtoD(address, c_void_p(array.ctypes.data), c_size_t(array.nbytes))
        self.CtxSynchronize()
        return address

    def download(self, address, shape=32, dtype=np.uint32) -> np.ndarray:
        array = np.empty(shape, dtype)
        self.MemcpyDtoH(c_void_p(array.ctypes.data), address, c_size_t(array.nbytes))
        return array

    def launch(self, function, *arguments, stream=None, **sizes) -> None:
        node = kernel_node(function, *arguments, **sizes)
        parameters = c_void_p(node.parameters)
        self.LaunchKernel(
            function, *node.grid, *node.block, node.shared_bytes, stream, parameters, None
        )

    def run(self, function, *arrays: np.ndarray, **sizes) -> list[np.ndarray]:
        """Launch a kernel on copies of these arrays, and return what they then hold."""
        addresses = [self.upload(np.ascontiguousarray(array)) for array in arrays]
        self.launch(function, *addresses, **sizes)
        results = [
            self.download(address, array.shape, array.dtype)
            for address, array in zip(addresses, arrays, strict=True)
        ]
        for address in addresses:
            self.MemFree(address)
        return results
