"""Keeps a resize one op. When traced, torch would put its own formula in place of its kernels."""

from functools import partial
from typing import Any

import torch

from firebrick.export.decompositions.resampling.resizing import FILTERS, NEAREST
from firebrick.export.overrides.table import overrides
from firebrick.export.symbolic import is_symbolic
from firebrick.export.torch_compat import aten, nn_binding, no_python_dispatcher


def _as_in_eager(op: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    if is_symbolic([args, *kwargs.values()]) and kwargs.keys() >= {"output_size", "scale_factors"}:
        names = "input", "output_size", "align_corners", "scale_factors"
        args, kwargs = (*args, *(kwargs[name] for name in names if name in kwargs)), {}
    if is_symbolic(args) and (args[-1] is None or isinstance(args[-1], list | tuple)):
        # The overload that takes a list of factors works out the sides from plain numbers.
        x, size, *flags, factors = (*args, None) if len(args) == 2 else args
        if size is None:
            size = [torch.sym_int(n * k) for n, k in zip(x.shape[2:], factors, strict=True)]
        function, args = op.default, (x, size, *flags, *(factors or ()))
    with no_python_dispatcher():
        return function(*args, **kwargs)


for _name in NEAREST + FILTERS:
    _op = getattr(aten, _name)
    for _function in nn_binding(_name), _op, _op.default, _op.vec:
        overrides(_function)(partial(_as_in_eager, _op, _function))
