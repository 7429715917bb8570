"""Keeps eager's activations in a file, for the check of a step that has to recompute them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from firebrick.export.tensors.deferred import TEMPORARY, trim_heap
from firebrick.runtime.format.storage import Storage
from firebrick.tools.jit.steps.effects import unwatched

_LEAST_BYTES = 1 << 16


class _Spilled(NamedTuple):
    storage: Storage
    dtype: torch.dtype
    layout: tuple[Any, ...]  # as `as_strided` takes it


@contextmanager
def activations_on_disk() -> Iterator[None]:
    with torch.autograd.graph.saved_tensors_hooks(_write, _read):
        yield
    trim_heap(sys.maxsize)


def _write(tensor: Tensor) -> Tensor | _Spilled:
    is_plain = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
    if not is_plain or tensor.nbytes < _LEAST_BYTES or isinstance(tensor, torch.nn.Parameter):
        return tensor.detach()
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in pairs)
    data = tensor.detach().as_strided([length], [1]).view(torch.uint8).numpy()
    with unwatched():  # this use of a file is not the function's
        storage = TEMPORARY.zeros(data.size)
        storage.write(0, data)
        trim_heap(length)
    return _Spilled(storage, tensor.dtype, (tensor.shape, tensor.stride()))


def _read(saved: Tensor | _Spilled) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    trim_heap(saved.storage.size)
    data = torch.empty(saved.storage.size, dtype=torch.uint8)
    saved.storage.read(0, data.numpy())
    return data.view(saved.dtype).as_strided(*saved.layout)
