"""What a PackedSequence holds under a trace: the padded tensor, and the lengths.

The size of its real `data` depends on the lengths, so only torch's recurrent layers and
pad_packed_sequence can take it.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, partialmethod
from typing import Any, NoReturn
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_packed_sequence


def refuse_packed() -> NoReturn:
    raise NotImplementedError(
        "the size of a PackedSequence depends on the data, so it can only go from "
        "pack_padded_sequence through nn.LSTM, nn.GRU or nn.RNN to pad_packed_sequence. Do other "
        "work on the padded tensor, with a mask."
    )


class _Opaque:
    device = torch.device("cpu")

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_packed()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse_packed()

    def _refuse(self, *args: Any) -> NoReturn:
        refuse_packed()

    __len__ = __iter__ = __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __neg__ = __pow__ = _refuse


@dataclass(eq=False)
class Data(_Opaque):
    padded: Tensor  # [time, batch, ...]

    @property
    def dtype(self) -> torch.dtype:
        return self.padded.dtype

    def dim(self) -> int:
        return self.padded.dim() - 1

    def size(self, dim: int = 0) -> int:
        return self.padded.shape[1:][dim] if dim % self.dim() else refuse_packed()

    def __getitem__(self, index: Any) -> NoReturn:
        refuse_packed()


@dataclass(eq=False)
class BatchSizes(_Opaque):
    valid: Tensor  # [time, batch]

    def __getitem__(self, index: Any) -> int:
        return self.valid.shape[1] if isinstance(index, int) and index == 0 else refuse_packed()

    def size(self, dim: int = 0) -> int:
        """Only pad_packed_sequence may ask. From a 0 it shows whether total_length was given."""
        is_padding = sys._getframe(1).f_code is pad_packed_sequence.__code__
        return 0 if is_padding else refuse_packed()


@contextmanager
def taking_free_rows() -> Iterator[None]:
    """To check a state's shape, torch's layers would turn a packed batch's rows into an int."""

    def expected(original: Any, layer: Any, x: Any, batch_sizes: Any) -> Any:
        if not isinstance(x, Data):
            return original(layer, x, batch_sizes)
        return original(layer, x.padded.transpose(0, 1) if layer.batch_first else x.padded, None)

    methods = {nn.RNNBase: "get_expected_hidden_size", nn.LSTM: "get_expected_cell_size"}
    with ExitStack() as stack:
        for owner, name in methods.items():
            method = partialmethod(partial(expected, getattr(owner, name)))
            stack.enter_context(mock.patch.object(owner, name, method))
        yield


def packed_dropout(x: Tensor, valid: Tensor, p: float) -> Tensor:
    """Each element gets the draw of the place that it has in the packed data."""
    scales = F.dropout(torch.ones_like(x).flatten(0, 1), p)
    places = (valid.flatten().cumsum(0) - 1).clamp(min=0)
    return x * scales[places].view_as(x)
