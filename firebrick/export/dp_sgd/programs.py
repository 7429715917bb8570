"""A private objective's programs: each example's gradient, clipped, summed and given noise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from firebrick.export.capture.call import Call
from firebrick.export.capture.capture import Capture
from firebrick.export.capture.data_dependent import first_line
from firebrick.export.dp_sgd.calls import NORM_EPSILON, PrivateCall, as_rows
from firebrick.export.dp_sgd.clipping import Gradients
from firebrick.export.dp_sgd.examples import Each
from firebrick.export.dp_sgd.vmap import Vmap
from firebrick.export.microbatch import Split, piece_counts, piece_of, place_example
from firebrick.export.ops import primitives
from firebrick.export.program import FlatProgram
from firebrick.export.pytrees import Arguments
from firebrick.export.source_location import SourceLocation
from firebrick.export.symbolic import symint
from firebrick.export.symbolic.questions import inquiring
from firebrick.export.trace import tracer
from firebrick.runtime import sizes
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.training.dp_sgd import SECRET_WORDS, Controls

Export = Callable[[Call], FlatProgram | None]
Flatten = Callable[[Capture], FlatProgram | None]

_CLIPPING, _NOISE = (
    SourceLocation(module="the examples' clipping"),
    SourceLocation(module="the privacy noise"),
)
_RADIUS_BITS = 31  # so the noise's tails reach 6.6 standard deviations


def private_program(
    call: PrivateCall, export: Export, flatten: Flatten, *, splits: bool
) -> tuple[FlatProgram, list[Split]] | None:
    """The DP-SGD program for a call, and its micro-batch splits. None after a diagnostic."""
    rows = call.rows
    if not (one := export(call.for_one_example())) or not one.gradients:
        return (one, []) if one else None
    if one.scales_loss:
        raise UnsupportedError(
            'privacy is not supported with precision="fp16": its loss scale follows the examples\' '
            'overflows, with no noise. Use "bf16".'
        )
    for name, node in one.gradients.items():
        if node.meta["val"].is_complex():
            raise UnsupportedError(f"privacy cannot train the complex parameter {name}.")
    if not (whole := _Batch(one, rows, 1).program(flatten)):
        return None
    found = []
    for count in (
        piece_counts(rows) if splits and sizes.bound(rows) > 1 and not whole.writes else ()
    ):
        number = Arguments([place_example(rows)], ["the piece's number"])
        # Every piece has the same weight, since each masks its own absent rows.
        weight = export(Call("batch_weight", lambda model, number: torch.ones(()).double(), number))
        gradient = _Batch(one, rows, count).program(flatten)
        assert weight and gradient
        found.append(Split(count, 0, weight, gradient))
    return whole, found


class _Batch:
    """Turns one example's program into one for a batch of `rows` examples, or for a piece of it.

    The runtime averages the results of the batch's `pieces`.
    """

    def __init__(self, one: FlatProgram, rows: int, pieces: int) -> None:
        self._dims, self._count = piece_of(one.dims, rows, pieces)
        self._one, self._rows, self._pieces = one, Vmap(symint(self._count)), pieces

    def program(self, flatten: Flatten) -> FlatProgram | None:
        one, names = self._one, list(self._one.signature.input_names)
        self._state = {name: node.meta["val"] for name, node in one.writes.items()}
        self._state |= {name: node.meta["val"] for name, node in one.state.items()}
        inputs = [_for_rows(node.meta["val"], self._rows.count) for node in one.inputs]
        inputs += [torch.zeros(len(Controls._fields)).double(), torch.zeros(SECRET_WORDS).long()]
        names += ["controls", "secret"]
        if self._pieces > 1:
            inputs, names = [place_example(self._count), *inputs], ["the piece's number", *names]
        examples = [*self._state.values(), one.key.meta["val"], *inputs]
        try:
            with inquiring(self._dims):
                traced = tracer.trace(self._run, examples, lambda: self._rows.location)
        except (RuntimeError, NotImplementedError) as error:
            raise UnsupportedError(
                f"privacy cannot take this op for each example: {first_line(error)}\n"
                f"  at {self._rows.location}"
            ) from error
        module = tracer.functional(traced)
        signature = replace(one.signature, input_names=names, dims=self._dims)
        flat = flatten(Capture(module, signature, list(self._state), list(one.gradients)))
        constants = one.constants | (flat.constants if flat else {})
        return flat and replace(flat, constants=constants, half=one.half, controls=2)

    def _run(self, *tensors: Tensor) -> list[Tensor]:
        one, rows = self._one, self._rows
        state = dict(zip(self._state, tensors, strict=False))
        key, *inputs, numbers, secret = tensors[len(state) :]
        controls = Controls(*numbers.unbind())
        positions, deviation = torch.arange(rows.count), controls.deviation
        pieces: Any = self._pieces
        if pieces > 1:
            place = inputs.pop(0)
            start, _, pieces = place.unbind() if place.ndim else (place * rows.count, None, pieces)
            positions, deviation = positions + start, deviation * (start == 0)
        rows.absent = absent = positions >= controls.present
        keys = primitives.random_bits(key ^ secret[0], 0, positions).unsqueeze(1).expand(-1, 2)
        sources: dict[Any, Any] = {node: state[name] for name, node in one.state.items()}
        for node, tensor in zip(one.inputs, inputs, strict=True):
            sources[node] = Each(tensor.unsqueeze(1)) if tensor.ndim else tensor
        values = rows.run(one.graph, sources | {one.key: Each(keys)})
        for name, node in one.writes.items():
            if isinstance(values[node], Each):
                raise UnsupportedError(
                    f"With privacy, the loss cannot write {name} from its examples or random "
                    "draws: that value would be saved with no noise."
                )
            # Only a sample's last pass writes, or the buffer would reveal the number of passes.
            state[name] = torch.where(controls.present > rows.count, state[name], values[node])
        losses, *aux = (rows.of(values[node]) for node in one.outputs)
        loss = torch.where(absent, 0, losses).sum() * (controls.loss_factor * pieces)
        factor = controls.gradient_factor * pieces
        rows.location = _CLIPPING
        each = [Gradients(node, values, rows) for node in one.gradients.values()]
        weights = _clipping(each, controls.limit, absent) * factor
        streams = primitives.random_bits(secret[1:3], 0, torch.arange(len(each)))
        gradients = []
        for gradient, stream in zip(each, streams.unbind(), strict=True):
            rows.location = _CLIPPING
            total = gradient.weighted_sum(weights)
            rows.location = _NOISE
            # If this scalar were computed later, the random bits could not fuse with their use.
            spread = (deviation * factor).to(total.dtype).expand(total.shape)
            gradients.append(total + spread * normal(stream, secret[3], total.shape, total.dtype))
        return [loss.to(losses.dtype), *map(as_rows, aux), *gradients, *state.values()]


def normal(stream: Tensor, secret: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Gaussian noise, by the Box-Muller transform.

    One round of SplitMix64 could be inverted, so a second round follows with a key of its own.
    """
    bits = primitives.mix(primitives.bits_of(stream, primitives.numbered(shape, stream)) ^ secret)
    positive = (primitives.top_bits(bits, _RADIUS_BITS).int().to(dtype) + 0.5) / 2**_RADIUS_BITS
    angle = (bits.int().to(dtype) + 0.5) * (math.pi / 2**32)
    return torch.sqrt(-2 * torch.log(positive)) * torch.sin(angle)


def _clipping(gradients: Sequence[Gradients], limit: Tensor, absent: Tensor) -> Tensor:
    """Each example's clipping factor.

    It is 0 for an absent example, and for one whose gradient is not finite, since skipping the step
    would reveal that example.
    """
    first, *others = (each.squared_norms() for each in gradients)
    squares = sum(others, first)
    if floors := [floor for each in gradients if (floor := each.squared_floors()) is not None]:
        squares = torch.maximum(squares, sum(floors[1:], floors[0]))
    norms = squares.sqrt()
    return torch.where(absent | ~norms.isfinite(), 0, (limit / (norms + NORM_EPSILON)).clamp(max=1))


def _for_rows(example: Tensor, count: int) -> Tensor:
    shape = (count, *example.shape[1:]) if example.ndim else ()
    return torch.empty(shape, dtype=example.dtype, device="meta")
