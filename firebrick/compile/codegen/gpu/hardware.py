"""What kernels may assume of a GPU."""

from dataclasses import dataclass

WARP = 32
BANKS = 32  # of shared memory, each 4 bytes wide
VECTOR_BYTES = 16  # the widest load of one thread
MULTIPROCESSORS = 132  # an H100's. Work is divided by this on any GPU, so all give the same bits.
MOST_THREADS = 1024


@dataclass(frozen=True)
class Gpu:
    shared_bytes: int  # the most that a workgroup can have on every GPU that takes the target
    tensor_cores: bool = False  # and with them ldmatrix and cp.async
    tf32: bool = False  # whether the user lets float32 operands go through the tensor cores


VOLTA = Gpu(64 << 10)  # Turing has the least shared memory
AMPERE = Gpu(99 << 10, tensor_cores=True)  # and here the consumer cards have
