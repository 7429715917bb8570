"""Runs a graph in eager torch, and compares compiled code with that by the rules of a build."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from firebrick.export.dtypes import as_numpy
from firebrick.export.tensors.deferred import same_values
from firebrick.export.torch_compat import version_of
from firebrick.export.trace.rng import counter_randomness
from firebrick.runtime.errors import VerificationError
from firebrick.tools.backend.interface import Interface, span_of
from firebrick.tools.backend.interpreter import Interpreter, Modes
from firebrick.tools.verification.observation import Key, Observation
from firebrick.tools.verification.reference.eager import EagerError
from firebrick.tools.verification.reference.nonsmooth import Attempt, excused
from firebrick.tools.verification.reference.precision import Float32Matmuls, Promotion, widened
from firebrick.tools.verification.tolerance import Verdict, judge, wide

Tensors = Mapping[int, Tensor]
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}
_NUDGE = 1e-3


@dataclass(frozen=True)
class EagerCall:
    """One call of a graph, with the random draws of compiled code. It never changes `args`."""

    interface: Interface
    modes: Modes
    mutated: Sequence[int]
    half: str | None
    args: Sequence[Any]
    key: Tensor
    cotangents: Tensors  # by the number of the result

    def gradients(self) -> dict[int, Tensor]:
        """By the number of the argument. They are differentiable if gradients are enabled."""
        with torch.enable_grad():
            # Each gets a node of its own, or a gradient would include paths between arguments.
            args = [x.view_as(x) if isinstance(x, Tensor) else x for x in self.args]
        return self._passes(args, self.cotangents, create_graph=torch.is_grad_enabled())[1]

    def run(self, precision: Promotion | None = None) -> Observation:
        """On copies of the arguments. Raises EagerError if torch rejects them."""
        own = widened if precision else lambda tensor: tensor
        args = [_copy(x, own) if isinstance(x, Tensor) else x for x in self.args]
        kept = [n for n, x in enumerate(args) if isinstance(x, Tensor) and n not in self.mutated]
        versions = [version_of(args[number]) for number in kept]
        cotangents = {number: own(each) for number, each in self.cotangents.items()}
        try:
            with (
                # oneDNN's recurrent layers fail in 16 bits on most CPUs.
                torch.backends.mkldnn.flags(enabled=not self.half, allow_tf32=None),
                precision or (Float32Matmuls() if self.half else nullcontext()),
            ):
                results, gradients = self._passes(args, cotangents, create_graph=False)
        except MemoryError:
            raise
        except Exception as error:
            raise EagerError(f"{type(error).__name__}: {error}") from error
        for number, version in () if precision else zip(kept, versions, strict=True):
            old, new = self.args[number], args[number]
            if version_of(new) != version or not same_values(as_numpy(old), as_numpy(new)):
                raise VerificationError("eager writes to an input that compiled code does not.")
        return observed(dict(enumerate(results)), gradients)

    def _passes(
        self, args: Sequence[Any], cotangents: Tensors, *, create_graph: bool
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        wanted = {n: x for n, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
        with torch.enable_grad():
            given = [_writable(x) if n in self.mutated else x for n, x in enumerate(args)]
        with counter_randomness(self.key):
            interpreter = Interpreter(self.interface.module, self.interface.core)
            results = list(map(_as_tensor, interpreter.results(given, self.modes)))
            results += [given[number] for number in self.mutated]
            if not cotangents:
                return results, {}
            found = torch.autograd.grad(
                [results[number] for number in cotangents],
                list(wanted.values()),
                list(cotangents.values()),
                allow_unused=True,
                create_graph=create_graph,
            )
        return results, {n: x for n, x in zip(wanted, found, strict=True) if x is not None}


def observed(results: Tensors, gradients: Tensors) -> Observation:
    seen = Observation()
    for kind, tensors in ("output", results), ("gradient", gradients):
        dense = {n: x.to_dense() if x.is_sparse else x for n, x in tensors.items()}
        seen.add(kind, {str(number): wide(as_numpy(each)) for number, each in dense.items()})
        seen.layout |= {f"{kind} {n}": f"{x.dtype}, {x.layout}" for n, x in tensors.items()}
    return seen


def compare(call: EagerCall, compiled: Callable[[Sequence[Any]], Observation]) -> None:
    """Raises VerificationError unless `compiled` gives what eager does, or EagerError."""
    attempt = _attempt(call, compiled)
    if not (missed := {key: each for key, each in attempt.verdicts.items() if not each.ok}):
        return
    generator = torch.Generator().manual_seed(0)

    def retry() -> Attempt:
        args = [_nudged(each, generator, call.half) for each in call.args]
        return _attempt(replace(call, args=args), compiled)

    passed = excused(cast(Any, call), attempt, retry)
    for (kind, name), verdict in missed.items():
        if (kind, name) not in passed:
            how = verdict.remark or f"off by {verdict.error:.1e}, against {verdict.allowed:.1e}"
            raise VerificationError(f"its {kind} {name} does not equal eager's: {how}.")


def _attempt(call: EagerCall, compiled: Callable[[Sequence[Any]], Observation]) -> Attempt:
    eager, actual = call.run(), compiled(call.args)
    for name in sorted(eager.layout.keys() | actual.layout.keys()):
        if (ours := actual.layout.get(name)) != (theirs := eager.layout.get(name)):
            raise VerificationError(f"its {name} is {ours}, where eager's is {theirs}.")
    attempt = Attempt(actual, eager, _verdicts(actual, eager, eager, call.half))
    if all(verdict.ok for verdict in attempt.verdicts.values()):
        return attempt
    try:
        exact = call.run(Promotion())
    except EagerError:
        return attempt
    return Attempt(actual, exact, _verdicts(actual, eager, exact, call.half))


def _verdicts(
    actual: Observation, eager: Observation, exact: Observation, half: str | None
) -> dict[Key, Verdict]:
    scales = exact.least_scales()
    return {
        key: judge(
            actual.tensors[key],
            expected,
            exact.tensors.get(key),
            least_scale=scales.get(key[0], 0.0),
            half=half,
        )
        for key, expected in eager.tensors.items()
    }


def _copy(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """A leaf with the same strides, since they decide which ops give views."""
    source = tensor.detach().resolve_conj().resolve_neg()
    return _restrided(source, lambda flat: convert(flat).clone()).requires_grad_(
        tensor.requires_grad
    )


def _writable(tensor: Tensor) -> Tensor:
    return _restrided(tensor, Tensor.clone)


def _restrided(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `change` to the run of memory that holds the tensor."""
    flat = tensor.as_strided([span_of(tensor)], [1])
    return change(flat).as_strided(tensor.shape, tensor.stride(), 0)


def _nudged(value: Any, generator: torch.Generator, half: str | None) -> Any:
    """A float of rank 0 stays, since the code may have been compiled for its value."""
    if not (isinstance(value, Tensor) and value.is_floating_point() and value.ndim):
        return value

    def nudge(flat: Tensor) -> Tensor:
        noise = torch.rand(flat.shape, generator=generator) * _NUDGE * (30 if half else 1)
        return (flat * (1 - noise)).to(flat.dtype)

    return _copy(value, nudge)


def _as_tensor(result: Any) -> Tensor:
    if isinstance(result, Tensor):
        return result
    return torch.tensor(result, dtype=_NUMBERS[type(result)])
