"""Goldens: made-up batches with eager torch's results, for checking a brick without torch.

A result is stored as a digest, a few numbers from which the distance to another tensor can be
estimated. This file has the digests, then how a brick stores its goldens, and then the check.
"""

import hashlib
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Any, NotRequired, Protocol, Self, TypedDict

import numpy as np

from firebrick.runtime.errors import BrickError, InputError, StateError
from firebrick.runtime.execution.pytrees import assemble
from firebrick.runtime.format.brick import Brick
from firebrick.runtime.format.storage import Memory, OneTensor, Storage, checksums
from firebrick.runtime.manifest import RESERVED_PREFIX, Slot, Tree
from firebrick.runtime.report import Comparison, Report
from firebrick.runtime.state.caches import ENCODE, follows_encode
from firebrick.runtime.training.trainer import Trainer, stepper_of

ATTACHMENT = f"{RESERVED_PREFIX}goldens"
SIGNED_SUMS = 16
# Larger values are taken for masks, and would drown the rest of their tensor.
MASKING_SIZE = 1e8
_BLOCK = 1 << 16


def digest(array: np.ndarray) -> np.ndarray:
    """Sums of the elements under fixed random signs (a count sketch), and then their norm.

    NaNs, infinities and mask values are left out of those. A last number tells where they were.
    """
    return digest_pieces([array], array.dtype)


def digest_pieces(pieces: Iterable[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """The digest of a tensor that comes in pieces, each but the last of n * 2**16 elements."""
    signs, sums, squares, unusual = _signs(), np.zeros(SIGNED_SUMS), 0.0, 0.0
    for number, block in enumerate(block for piece in pieces for block in _blocks(piece)):
        if dtype.kind in "fc" and not (usual := np.abs(block) < MASKING_SIZE).all():
            classes = np.where(np.isnan(block), 0.5, np.sign(block))
            unusual += float((classes * (2 + signs[: block.size]))[~usual].sum())
            block = np.where(usual, block, 0)
        signed = block * signs[: block.size]
        sums += signs[number % _BLOCK] * signed.reshape(-1, SIGNED_SUMS).sum(0)
        squares += float(np.square(block).sum())
    return np.array([*sums, np.sqrt(squares), unusual])


def norm_of(digested: np.ndarray) -> float:
    return float(digested[SIGNED_SUMS])


def distance(a: np.ndarray, b: np.ndarray) -> float:
    """An estimate of the norm of the difference; infinite if NaNs, infinities or masks differ."""
    if a[-1] != b[-1]:
        return np.inf
    return max(
        float(np.linalg.norm(a[:SIGNED_SUMS] - b[:SIGNED_SUMS])), abs(norm_of(a) - norm_of(b))
    )


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    flat = np.ascontiguousarray(array).reshape(-1)
    flat = flat.view(flat.real.dtype)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK].astype(np.float64)
        yield np.concatenate([block, np.zeros(-block.size % SIGNED_SUMS)])


@cache
def _signs() -> np.ndarray:
    """Part of the brick format, so they come from a hash and not from numpy's generators."""
    bits = np.frombuffer(hashlib.shake_128(b"firebrick").digest(_BLOCK // 8), np.uint8)
    return np.unpackbits(bits) * 2.0 - 1


class GoldenTensor(TypedDict):
    """`allowed` and `eager_error` are distances between digests, as fractions of `scale`."""

    kind: str
    name: str
    digest: list[float]
    scale: float
    eager_error: float
    allowed: float
    allowed_in_tf32: NotRequired[float]  # on a GPU that takes the brick's precision="tf32"


def in_tf32(tensors: Iterable[GoldenTensor]) -> list[GoldenTensor]:
    return [{**each, "allowed": each["allowed_in_tf32"]} for each in tensors]


class GoldenCall(TypedDict):
    """A call from the brick's state, with the seed and the call counter at 0.

    An encoder-decoder's `prefill` and `decode` come after the last golden of its `encode`.
    """

    label: str
    kind: str  # predict, method, evaluate or train
    entry: str
    arguments: dict[str, Tree]
    inputs: list[int]  # positions among the examples
    loss_scale: float  # one at which the example does not overflow
    tensors: list[GoldenTensor]
    sizes: NotRequired[dict[str, int]]  # the values of its free dimensions


def stored_calls(
    attachments: Mapping[str, Storage],
) -> Iterator[tuple[GoldenCall, list[np.ndarray]]]:
    """Yields each golden's call, with the arrays of its batch."""
    archive = b"".join(bytes(piece) for _, piece in attachments[ATTACHMENT].pieces())
    with np.load(io.BytesIO(archive)) as stored:
        for call in json.loads(stored["calls"].tobytes()):
            yield call, [stored[f"arr_{position}"] for position in call["inputs"]]


def attach_goldens(
    brick: Brick, calls: Sequence[GoldenCall], examples: Sequence[np.ndarray], missing: list[str]
) -> None:
    """Stores them in the brick, with checksums of its state. `missing` labels calls without one."""
    text = np.frombuffer(json.dumps(calls).encode(), np.uint8)
    archive = io.BytesIO()
    np.savez_compressed(archive, *examples, calls=text)
    brick.attachments[ATTACHMENT] = Memory.of(archive.getvalue())
    brick.manifest["goldens"] = {"state": list(_checksums(brick)), "missing": missing}


def without_stale_goldens(brick: Brick) -> Brick:
    if not (stamp := brick.manifest.get("goldens")) or _is_fresh(stamp, brick):
        return brick
    return without_goldens(brick)


def without_goldens(brick: Brick) -> Brick:
    manifest = brick.manifest.copy()
    manifest.pop("goldens", None)
    attachments = {name: each for name, each in brick.attachments.items() if name != ATTACHMENT}
    return replace(brick, manifest=manifest, attachments=attachments)


def _checksums(brick: Brick) -> Iterator[int]:
    """A growing bucket may be huge, and another has the count of its tokens."""
    for bucket, storage in zip(brick.manifest["spans"], brick.buckets, strict=True):
        yield 0 if bucket.get("grows") else checksums(storage.pieces(), storage.size)[0]


def _is_fresh(stamp: Mapping[str, Any], brick: Brick) -> bool:
    return all(a == b for a, b in zip(_checksums(brick), stamp["state"], strict=True))


class Runnable(Protocol):
    """What the check needs of a `Model`."""

    methods: dict[str, Callable[..., Any]]
    objectives: dict[str, Trainer]

    def predict(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def clone(self) -> Self: ...

    def close(self) -> None: ...


def check_goldens(brick: Brick, start: Runnable, *, tf32: bool) -> Report:
    """Runs each golden's call on a clone of `start`: the brick's model, with seed and counter 0."""
    if not (stamp := brick.manifest.get("goldens")):
        raise BrickError(
            "This brick has no goldens: it was built with golden=False, is too large for them, "
            "takes no made-up batch, or was saved after its state had changed. Check the brick "
            "as it was built, or use firebrick.verify."
        )
    if not _is_fresh(stamp, brick):
        raise StateError(
            "The weights or buffers have changed since the goldens were made. "
            "Load the brick again, and check it before training."
        )
    report = Report()
    report.doubts += (f"{label} has no golden." for label in stamp.get("missing", ()))
    telling: dict[str, list[bool]] = {}
    source: dict[str, Any] = {}
    for call, inputs in stored_calls(brick.attachments):
        if tf32:
            call["tensors"] = in_tf32(call["tensors"])
        tensors, earlier = call["tensors"], telling.setdefault(call["label"], [])
        earlier.append(not (tensors and inputs) or any(map(_is_telling, tensors)))
        method = call["entry"] if call["kind"] == "method" else ""
        if method == ENCODE:
            source = _arguments(call, inputs)
        with closing(start.clone()) as twin:
            if follows_encode(brick.manifest, method):
                twin.methods[ENCODE](**source)
            report.comparisons += (
                replace(each, step=len(earlier), sizes=call.get("sizes", {}))
                for each in _compare(twin, call, inputs)
            )
    report.doubts += (
        f"The golden of {label} is zeros, NaN or noise."
        for label, goldens in telling.items()
        if not any(goldens)
    )
    return report


def _is_telling(golden: GoldenTensor) -> bool:
    """Whether a wrong result could fail. Zeros pass if the tolerance exceeds the tensor's norm."""
    return norm_of(np.array(golden["digest"])) > golden["allowed"] * golden["scale"]


def callable_of(model: Runnable, kind: str, entry: str) -> Callable[..., Any]:
    """The model's call of that kind. For training it is `gradients`, which changes nothing."""
    if kind in ("predict", "method"):
        return model.methods[entry] if kind == "method" else model.predict
    trainer = model.objectives[entry]
    return trainer.gradients if kind == "train" else trainer.evaluate


def _arguments(call: GoldenCall, inputs: list[np.ndarray]) -> dict[str, Any]:
    return {name: assemble(tree, inputs) for name, tree in call["arguments"].items()}


def _compare(model: Runnable, call: GoldenCall, inputs: list[np.ndarray]) -> Iterator[Comparison]:
    label, kind, entry = call["label"], call["kind"], call["entry"]
    arguments = _arguments(call, inputs)
    try:
        if kind == "train":
            if call["loss_scale"] != model.objectives[entry].loss_scale:
                model.objectives[entry].loss_scale = call["loss_scale"]
            result = stepper_of(model.objectives[entry]).gradients((), arguments, _stored_digest)
        else:
            result = callable_of(model, kind, entry)(**arguments)
    except InputError as rejection:
        yield Comparison(label, 1, "behaviour", "the call", False, remark=str(rejection))
        return
    if kind in ("predict", "method"):
        digests = {("output", path): digest(array) for path, array in _arrays(result, "output")}
    else:
        digests = {("output", path): digest(array) for path, array in _arrays(result.aux, "aux")}
        digests["loss", "loss"] = digest(np.array(result.loss))
        digests |= {("gradient", name): d for name, d in getattr(result, "gradients", {}).items()}
    for golden in call["tensors"]:
        key, allowed = (golden["kind"], golden["name"]), golden["allowed"]
        if key not in digests:
            yield Comparison(label, 1, *key, False, np.inf, remark="the brick has none")
            continue
        error = distance(digests[key], np.array(golden["digest"])) / golden["scale"]
        yield Comparison(label, 1, *key, error <= allowed, error, golden["eager_error"], allowed)


def _stored_digest(storage: Storage, slot: Slot) -> np.ndarray:
    pieces = OneTensor(storage, slot).pieces()
    return digest_pieces((data.view(slot["dtype"]) for _, data in pieces), np.dtype(slot["dtype"]))


def _arrays(value: Any, path: str) -> Iterator[tuple[str, np.ndarray]]:
    value = value._asdict() if hasattr(type(value), "_asdict") else value
    if isinstance(value, np.ndarray):
        yield path, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _arrays(item, f"{path}.{key}")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _arrays(item, f"{path}[{index}]")
