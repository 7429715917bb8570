"""Keeps a resize one op. When traced, torch would put its own formula in place of its kernels."""

from functools import partial
from typing import Any

import torch

from firebrick.export.decompositions.resizing import FILTERS, NEAREST
from firebrick.export.overrides.table import overrides
from firebrick.export.torch_compat import aten, nn_binding, no_python_dispatcher


def _as_in_eager(function: Any, *args: Any, **kwargs: Any) -> Any:
    with no_python_dispatcher():
        return function(*args, **kwargs)


for _name in NEAREST + FILTERS:
    _op = getattr(aten, _name)
    for _function in nn_binding(_name), _op, _op.default, _op.vec:
        overrides(_function)(partial(_as_in_eager, _function))
overrides(torch.nn.functional.interpolate)(partial(_as_in_eager, torch.nn.functional.interpolate))
