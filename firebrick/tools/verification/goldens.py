"""Records goldens from eager torch on made-up batches, with room for another CPU's rounding."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from firebrick.compile import events
from firebrick.export.recipe import Recipe
from firebrick.export.replica import ModelTensors
from firebrick.export.tensors.deferred import Values, digest_of, pieces, same_values
from firebrick.export.weights.sources import tensors_of
from firebrick.runtime.errors import InputError
from firebrick.runtime.format.brick import Brick
from firebrick.runtime.goldens import (
    GoldenCall,
    GoldenTensor,
    attach_goldens,
    distance,
    in_tf32,
    norm_of,
)
from firebrick.runtime.manifest import TF32, Table
from firebrick.runtime.model import Model, uses_tf32
from firebrick.runtime.state.caches import ENCODE
from firebrick.runtime.training.control import FIRST_SCALE
from firebrick.tools.verification.batches import example_leaves
from firebrick.tools.verification.entry_points import EntryPoint, entry_points_of
from firebrick.tools.verification.made_up import made_up_batches
from firebrick.tools.verification.observation import GRADIENT_SCALE, Key, Observation
from firebrick.tools.verification.reference.eager import (
    EagerError,
    EagerRun,
    Situation,
    initial_state,
)
from firebrick.tools.verification.reference.precision import Jitter
from firebrick.tools.verification.reference.ties import TILTS, other_roundings
from firebrick.tools.verification.resizing import resized_batches
from firebrick.tools.verification.size_plan import SizePlan
from firebrick.tools.verification.states import is_out_of_core
from firebrick.tools.verification.tolerance import EPSILONS, HALF_ROUNDINGS, LEAST_SCALE

JITTER_FACTOR = 3
# Scales the brick's own error up to jitter's, which is about this many times larger.
WITNESS_FACTOR = 8
FLOOR = 1e-4
# The least scale of a scalar. One such as a critic's loss can be near zero by cancellation.
LEAST_SCALAR = 1e-2
SHORT = 16  # elements

Digests = dict[Key, np.ndarray]
Disagreement = Callable[[EntryPoint, Sequence[Any]], None]
"""Examines a batch on which the brick fails its golden, by a fault or by a flipped branch."""


def add_goldens(
    brick: Brick,
    recipe: Recipe,
    model: Model | None = None,
    look_into: Disagreement = lambda entry_point, leaves: None,
) -> None:
    """Stores in the brick, for each call, a made-up batch and digests of eager's results.

    A call gets none if eager accepts no made-up batch. The brick need not run on this machine. If
    it does, pass it as `model`, and it must meet each golden.
    """
    originals = tensors_of(recipe)
    state = initial_state(originals, out_of_core=is_out_of_core(brick.manifest, originals))
    calls: list[GoldenCall] = []
    examples: list[np.ndarray] = []
    missing: list[str] = []
    encoded: tuple[Sequence[Any], Mapping[str, Values]] | None = None  # a batch, and its writes

    def position(array: np.ndarray) -> int:
        for index, known in enumerate(examples):
            if known.dtype == array.dtype and same_values(known, array):
                return index
        examples.append(array)
        return len(examples) - 1

    for entry_point in entry_points_of(recipe, originals, brick.manifest):
        events.report(f"the goldens of {entry_point.label}")
        known, arguments = len(calls), entry_point.call.arguments
        start, before = model, state
        if entry_point.after and encoded:
            before = {**state, **encoded[1]}
            if start := model and model.clone():
                entry_point.after.observe(start, encoded[0])
        for batches in _batches_by_golden(entry_point):
            for situation, eager in _valid_batches(entry_point, originals, before, batches):
                if start and entry_point.is_past_limit(start, situation.leaves):
                    continue
                written = eager.named("buffer")
                if (tensors := _golden_tensors(entry_point, situation, eager, start)) is not None:
                    break
                look_into(entry_point, situation.leaves)
            else:
                continue
            if (entry_point.kind, entry_point.entry) == ("method", ENCODE):
                encoded = situation.leaves, written
            pairs = zip(situation.leaves, arguments.tensors(), strict=True)
            inputs = (torch.as_tensor(leaf, dtype=like.dtype).numpy() for leaf, like in pairs)
            call: GoldenCall = {
                "label": entry_point.label,
                "kind": entry_point.kind,
                "entry": entry_point.entry,
                "arguments": arguments.trees,
                "inputs": list(map(position, inputs)),
                "loss_scale": situation.loss_scale,
                "tensors": tensors,
            }
            if arguments.dims:
                call["sizes"] = entry_point.sizes_in(situation.leaves)
            calls.append(call)
        events.report(done=entry_point.effort)
        if len(calls) == known:
            missing.append(entry_point.label)
    if calls:
        attach_goldens(brick, calls, examples, missing)


def _batches_by_golden(entry_point: EntryPoint) -> list[Iterator[list[Any]]]:
    """The candidates for each of a call's goldens. Free sizes have a small and an odd one."""
    arguments = entry_point.call.arguments
    example = example_leaves(arguments)
    if not arguments.dims:
        return [made_up_batches(example)]
    plan, generator = SizePlan(entry_point), torch.Generator().manual_seed(0)

    def at(*tables: Table) -> Iterator[list[Any]]:
        for made_up in made_up_batches(example):
            for table in dict.fromkeys(tables):
                yield from resized_batches(arguments, made_up, table, generator, most=2)

    # At a size of 1, many models raise or give zeros, and others have only rounding to show.
    small = tuple(max(low, 2) for low in plan.smallest)
    odd = plan.small_odd()
    return [at(small, *plan.neighbours(small)[-1:]), at(odd, plan.example)][small == odd :]


def _valid_batches(
    entry_point: EntryPoint,
    originals: ModelTensors,
    state: Mapping[str, Values],
    batches: Iterable[Sequence[Any]],
) -> Iterator[tuple[Situation, EagerRun]]:
    """Yields the batches that eager accepts. One with NaN results comes last."""
    call, key = entry_point.call, entry_point.random_key(0, 0)
    spoiled = None
    for leaves in batches:
        with contextlib.suppress(EagerError):
            situation = Situation(originals, call, state, leaves, key, half=entry_point.half)
            situation = situation.without_overflow(FIRST_SCALE if call.scales_loss else 1.0)
            eager = situation.run(smooth=not entry_point.half)
            if eager.is_finite("loss") and not eager.has_nan():
                yield situation, eager
            elif not spoiled and _has_finite_output(eager):
                spoiled = situation, eager
    yield from [spoiled] if spoiled else []


def _has_finite_output(eager: EagerRun) -> bool:
    results = itertools.chain(eager.named("output").values(), eager.named("loss").values())
    return any(np.isfinite(piece).any() for values in results for piece in pieces(values))


def _golden_tensors(
    entry_point: EntryPoint, situation: Situation, eager: EagerRun, model: Model | None
) -> list[GoldenTensor] | None:
    """The digest and tolerance of each result, or None if `model` fails to meet them."""
    try:
        actual = model and _observed(entry_point, situation, model)
    except InputError:
        return None
    if actual:
        eager.floats_as_in(actual)
    expected, found = _digests(eager), _digests(actual) if actual else None
    floats = {key: a.size for key, a in eager.tensors.items() if a.dtype.kind in "fc"}
    # In a smooth call no branch can flip on another CPU, so the brick's own error is a good
    # estimate of the rounding noise.
    is_witness = eager.is_smooth and actual is not None
    del actual
    eager.tensors.clear()
    if model and uses_tf32(model):
        # The tolerance for other devices must owe nothing to this one's rounding.
        tensors = _tolerances(situation, expected, floats, None, is_witness=False)
    else:
        tensors = _tolerances(situation, expected, floats, found, is_witness=is_witness)
    if tensors and situation.call.precision == TF32:
        _allow_for_tf32(tensors, situation, expected, floats)
    judged = in_tf32(tensors) if model and uses_tf32(model) else tensors
    return tensors if found is None or _meets(found, judged) else None


def _tolerances(
    situation: Situation,
    expected: Digests,
    floats: Mapping[Key, int],
    found: Digests | None,
    *,
    is_witness: bool,
) -> list[GoldenTensor]:
    if situation.rounds:
        return _across_ties(situation, expected, floats)
    tensors = list(_allowed(expected, floats, [], situation.half))
    if is_witness and found is not None and _meets(found, tensors):
        return list(_allowed(expected, floats, [found], situation.half, WITNESS_FACTOR))
    return list(_allowed(expected, floats, _jittered(situation), situation.half))


def _jittered(situation: Situation) -> list[Digests]:
    try:
        return [_digests(situation.run(Jitter(n, situation.half))) for n in range(2)]
    except EagerError:  # without float64 there is only the floor
        return []


def _allow_for_tf32(
    tensors: Sequence[GoldenTensor],
    situation: Situation,
    expected: Digests,
    floats: Mapping[Key, int],
) -> None:
    """Adds a second tolerance, from how far TF32's rounding, or noise as large, moves eager."""
    rounding = replace(situation, half=situation.half or TF32)
    others = _jittered(rounding)
    with contextlib.suppress(EagerError):
        others.append(_digests(rounding.run()))
    for each, coarse in zip(tensors, _allowed(expected, floats, others, TF32), strict=True):
        each["allowed_in_tf32"] = max(each["allowed"], coarse["allowed"])


def _across_ties(
    situation: Situation, expected: Digests, floats: Mapping[Key, int]
) -> list[GoldenTensor]:
    """Another CPU rounds some activations the other way, and a GPU rounds none.

    The floor is that of bfloat16, which has as many bits.
    """
    # A short result can stay put by luck, so it takes more runs to see how far it may move.
    count = 1 if min(floats.values(), default=0) >= SHORT else len(TILTS)
    others = list(map(_digests, itertools.islice(other_roundings(situation), count)))
    with contextlib.suppress(EagerError):
        others.append(_digests(replace(situation, tilt=None).run()))
    return list(_allowed(expected, floats, others, "bf16"))


def _observed(entry_point: EntryPoint, situation: Situation, model: Model) -> Observation:
    twin = model.clone()
    if situation.call.scales_loss:
        twin.objectives[entry_point.entry].loss_scale = situation.loss_scale
    return entry_point.observe(twin, situation.leaves)


def _meets(found: Digests, tensors: Sequence[GoldenTensor]) -> bool:
    return all(
        (key := (each["kind"], each["name"])) in found
        and distance(found[key], np.array(each["digest"])) <= each["allowed"] * each["scale"]
        for each in tensors
    )


def _allowed(
    expected: Digests,
    floats: Mapping[Key, int],
    others: Sequence[Digests],
    half: str | None,
    factor: float = 1,
) -> Iterator[GoldenTensor]:
    """Yields each digest with its tolerance.

    `floats` has the size of each floating-point tensor, and `others` are runs that rounded
    differently.
    """
    norms = (norm_of(each) for (kind, _), each in expected.items() if kind == "gradient")
    least_gradient = GRADIENT_SCALE * max(norms, default=0)
    floor = HALF_ROUNDINGS * EPSILONS[half] if half else FLOOR
    for key, wanted in expected.items():
        least = least_gradient if key[0] == "gradient" else LEAST_SCALAR * (floats.get(key) == 1)
        scale = max(norm_of(wanted), least, LEAST_SCALE)
        moves = (distance(each[key], wanted) / scale for each in others if key in each)
        moved = factor * max(filter(math.isfinite, moves), default=0.0)
        yield {
            "kind": key[0],
            "name": key[1],
            "digest": wanted.tolist(),
            "scale": scale,
            "eager_error": moved,
            # Integers are equal but for the rounding of their digest's own sums.
            "allowed": JITTER_FACTOR * moved + (floor if key in floats else 1e-12),
        }


def _digests(run: Observation) -> Digests:
    return {key: digest_of(array) for key, array in run.tensors.items() if key[0] != "buffer"}
