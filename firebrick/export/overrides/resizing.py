"""Keeps a resize one op. When traced, torch would put its own formula in place of its kernels."""

from functools import partial
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher

from firebrick.export.decompositions.resizing import FILTERS, NEAREST
from firebrick.export.overrides.table import overrides


def _as_in_eager(function: Any, *args: Any, **kwargs: Any) -> Any:
    with no_python_dispatcher():
        return function(*args, **kwargs)


for _name in NEAREST + FILTERS:
    _op = getattr(torch.ops.aten, _name)
    for _function in getattr(torch._C._nn, _name), _op, _op.default, _op.vec:
        overrides(_function)(partial(_as_in_eager, _function))
overrides(torch.nn.functional.interpolate)(partial(_as_in_eager, torch.nn.functional.interpolate))
