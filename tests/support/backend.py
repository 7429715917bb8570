"""Runs a script in eager torch and through the torch.compile backend, and compares the two."""

from contextlib import contextmanager
from dataclasses import asdict
from types import SimpleNamespace

import torch

import firebrick
from firebrick.tools.backend.compiled import backend


@contextmanager
def counting():
    """Yields what the block adds to the backend's counts. It is filled in at the end."""
    torch.compiler.reset()
    before, added = asdict(firebrick.backend_stats()), SimpleNamespace()
    yield added
    for name, now in asdict(firebrick.backend_stats()).items():
        setattr(added, name, now[len(before[name]) :] if name == "reasons" else now - before[name])


def compiled(function, **options):
    """By the function, since the name "firebrick" is known only where the package is installed."""
    return torch.compile(function, backend=backend, **options)


def like_eager(script, *, falls_back=False, rtol=1e-4, atol=1e-5):
    """`script(compile)` returns tensors. Gives the counts, which must show that code was run."""
    torch.manual_seed(0)
    expected = script(lambda function, **_: function)
    torch.manual_seed(0)
    with counting() as counts:
        found = script(compiled)
    torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, equal_nan=True)
    if not falls_back:
        assert counts.forward_calls and not counts.eager_calls, counts
    return counts


def gradients(module):
    return [each.grad for each in module.parameters()]
