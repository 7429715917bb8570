"""x[i], x[i] = y and x.narrow(dim, i, n), where i is a run-time integer tensor of rank 0.

torch turns such an index into a Python int. Here it stays a tensor, so x[i] is a copy where eager
has a view, and code that could tell the two apart is refused. torch takes no free size as an
index either, and that becomes a select.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from firebrick.export.torch_compat import aten, tree_leaves, version_of

_NOT_A_VIEW = (
    "x[i] or narrow with a tensor i is a copy here, but the model relies on its being a view. "
    "Write to x itself, as in x[i] = y, and read x[i] again after a write."
)


@dataclass
class _Copy:
    tensor: Tensor
    source: Tensor
    versions: tuple[int, int]  # of both, when they last agreed

    def current(self) -> tuple[int, int]:
        return version_of(self.tensor), version_of(self.source)


class ScalarIndices(TorchFunctionMode):
    def __init__(self, is_fixed: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._is_fixed = is_fixed
        self._copies: dict[int, _Copy] = {}

    def finish(self) -> None:
        if any(version_of(copy.tensor) != copy.versions[0] for copy in self._copies.values()):
            raise NotImplementedError(_NOT_A_VIEW)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for leaf in tree_leaves((args, kwargs)) if self._copies else ():
            if (copy := self._copies.get(id(leaf))) and version_of(copy.source) != copy.versions[1]:
                raise NotImplementedError(_NOT_A_VIEW)
        if function is Tensor.__getitem__:
            return self._get(*args)
        if function in (torch.narrow, Tensor.narrow):
            return self._narrow(*args, **(kwargs or {}))
        if function is Tensor.__setitem__:
            self._set(*args)
            # x[i] += y changes the copy, and then stores it.
            if (copy := self._copies.get(id(args[2]))) and copy.source is args[0]:
                copy.versions = copy.current()
            return None
        return function(*args, **(kwargs or {}))

    def _get(self, x: Tensor, index: Any) -> Tensor:
        if (found := self._split(x, index)) is None:
            return x[index]
        dim, chosen, rest = found
        if isinstance(chosen, torch.SymInt):
            return self._get(x.select(dim, chosen), rest)
        part = x[chosen].squeeze(dim)
        result = self._get(part, rest)
        self._copies[id(result)] = _Copy(result, x, (version_of(result), version_of(x)))
        return result

    def _narrow(self, input: Tensor, dim: int, start: Any, length: int) -> Tensor:
        if not _is_scalar_index(start) or self._is_fixed(start):
            return input.narrow(dim, start, length)
        size = input.shape[dim]
        first = torch.where(start < 0, start.long() + size, start)
        problem = f"An index is out of range: narrow takes {length} of {size} elements"
        aten._assert_async.msg((first >= 0) & (first <= size - length), problem)
        result = input.index_select(dim, first + torch.arange(length))
        self._copies[id(result)] = _Copy(result, input, (version_of(result), version_of(input)))
        return result

    def _set(self, x: Tensor, index: Any, value: Any) -> None:
        if (found := self._split(x, index)) is None:
            x[index] = value
            return
        dim, chosen, rest = found
        if isinstance(chosen, torch.SymInt):
            self._set(x.select(dim, chosen), rest, value)
            return
        part = x[chosen].squeeze(dim)
        self._set(part, rest, value)
        x[chosen] = part.unsqueeze(dim)

    def _split(self, x: Tensor, index: Any) -> tuple[int, Any, tuple[Any, ...]] | None:
        """The first such index's axis, an index that takes it alone, and the others."""
        parts = index if isinstance(index, tuple) else (index,)
        for place, part in enumerate(parts):
            is_size = isinstance(part, torch.SymInt)
            if is_size or (_is_scalar_index(part) and not self._is_fixed(part)):
                dim = sum(map(_axes_taken, parts[:place]))
                if any(earlier is ... for earlier in parts[:place]):
                    dim = x.ndim - sum(map(_axes_taken, parts[place:]))
                chosen = part if is_size else (*[slice(None)] * dim, part.reshape(1).long())
                return dim, chosen, parts[:place] + parts[place + 1 :]
        return None


def _is_scalar_index(part: Any) -> bool:
    integers = (torch.int64, torch.int32, torch.int16, torch.int8)
    return isinstance(part, Tensor) and part.ndim == 0 and part.dtype in integers


def _axes_taken(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.ndim
    return 0 if part is None or part is ... or isinstance(part, bool) else 1
