"""Lets compiled code work in torch tensors' own memory, so that each side sees every write."""

import ctypes
from bisect import bisect
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firebrick.export.ops.autocast import FLOATS_16_BIT
from firebrick.runtime.format.storage import Memory
from firebrick.runtime.manifest import ALIGNMENT, aligned

# Copying this many bytes takes less time than binding the program again.
_MOST_COPIED = 1 << 20
_LAYOUT: Any = attrgetter("shape"), attrgetter("dtype"), Tensor.is_contiguous


class Use(NamedTuple):
    """How a program uses one tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    bucket: int | None  # None if only its shape and dtype matter
    is_written: bool = False
    moves: bool = False  # it is another tensor in most calls
    is_steady: bool = False  # its layout cannot change while its address stays


class Unbindable(Exception):
    """A tensor is not as the program needs it. The message names it."""


class Binding:
    """A tensor that is not contiguous and aligned is copied in before each call, and out after."""

    def __init__(self, uses: Sequence[Use], *, widens: bool = False) -> None:
        """If it `widens`, the program takes a 16-bit tensor as a float32 one."""
        self.memories: dict[int, Memory] = {}
        self._uses, self._widens = uses, widens
        self._unsteady = [not use.is_steady for use in uses]
        self._layout: object = None
        self._addresses: dict[int, int] = {}  # of the buckets
        self._copies: dict[int, Tensor] = {}  # by the tensor's position
        self._written: list[int] = []  # where each written tensor starts and ends, in order

    def follow(self, tensors: Sequence[Tensor]) -> list[int]:
        """Rebinds or copies the tensors as needed, and returns the buckets that have moved."""
        some = list(compress(tensors, self._unsteady))
        layout = [list(map(Tensor.data_ptr, tensors)), *(list(map(get, some)) for get in _LAYOUT)]
        moved = []
        if layout != self._layout:
            self._check(tensors)
            moved, self._layout = self._place(tensors), layout
        for position, copy in self._copies.items():
            copy.copy_(tensors[position].detach())
        return moved

    def copies_back(self, tensors: Sequence[Tensor]) -> list[tuple[object, ...]]:
        """The calls that write what the program has put in a copy into the tensor itself."""
        return [
            (Tensor.copy_, tensors[position].data, copy)
            for position, copy in self._copies.items()
            if self._uses[position].is_written
        ]

    def writes_to(self, tensor: Tensor) -> bool:
        """Whether the tensor starts in memory that the program writes."""
        return bool(bisect(self._written, tensor.data_ptr()) % 2)

    def _check(self, tensors: Sequence[Tensor]) -> None:
        spans = []
        for use, tensor in zip(self._uses, tensors, strict=True):
            is_alike = (tensor.shape, tensor.dtype) == (use.shape, use.dtype) and tensor.is_cpu
            if not is_alike or (use.is_written and tensor.is_inference()):
                raise Unbindable(use.name)
            if use.bucket is not None and tensor.numel():
                steps = zip(tensor.shape, tensor.stride(), strict=True)
                length = (1 + sum((size - 1) * step for size, step in steps)) * tensor.itemsize
                if use.is_written and length < tensor.nbytes:
                    raise Unbindable(f"{use.name}, whose elements share memory,")
                spans.append((tensor.data_ptr(), tensor.data_ptr() + length, use))
        spans.sort(key=lambda span: span[:2])
        end, last = 0, None
        for start, stop, use in spans:
            if last and start < end and (use.is_written or last.is_written):
                raise Unbindable(f"{use.name}, which shares memory with {last.name},")
            end, last = (stop, use) if stop > end else (end, last)
        self._written = [at for *ends, use in spans if use.is_written for at in ends]

    def _place(self, tensors: Sequence[Tensor]) -> list[int]:
        moved = []
        for position, (use, tensor) in enumerate(zip(self._uses, tensors, strict=True)):
            if use.bucket is None:
                continue
            is_widened = self._widens and use.dtype in FLOATS_16_BIT
            address = tensor.data_ptr()
            is_direct = address and address % ALIGNMENT == 0 and tensor.is_contiguous()
            is_direct = is_direct and not (tensor.is_conj() or tensor.is_neg() or is_widened)
            if is_direct and not (use.moves and tensor.nbytes <= _MOST_COPIED):
                self._copies.pop(position, None)
            else:
                if position not in self._copies:
                    self._copies[position] = _blank(use, is_widened)
                tensor = self._copies[position]
            if self._addresses.get(use.bucket) != (address := tensor.data_ptr()):
                # The bucket's padding ends with the tensor's last cache line, so it is mapped.
                size = max(aligned(tensor.nbytes), ALIGNMENT)
                pages = (ctypes.c_char * size).from_address(address) if address else None
                self.memories[use.bucket] = Memory(pages, 0, size) if pages else Memory.zeros(size)  # type: ignore[arg-type]
                self._addresses[use.bucket] = address
                moved.append(use.bucket)
        return moved


def _blank(use: Use, is_widened: bool) -> Tensor:
    """Torch's own allocator aligns it."""
    with torch.inference_mode(False):
        return torch.empty(
            use.shape, dtype=torch.float32 if is_widened else use.dtype, device="cpu"
        )
