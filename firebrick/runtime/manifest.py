"""The schema of the JSON that describes a brick. docs/format.md explains it."""

import math
from typing import Any, NotRequired, TypedDict

import numpy as np

FORMAT_VERSION = 1
RESERVED_PREFIX = "__firebrick__/"
ALIGNMENT = 64
# A chunk's update and norm run in blocks of this many elements, one to a workgroup.
BLOCK_ELEMENTS = 1 << 15

Tree = dict[str, Any]
"""How values nest; see `runtime.trees`."""


class Slot(TypedDict):
    """A dense array at a byte offset of a span or of the scratch arena."""

    name: str
    dtype: str
    shape: list[int]
    offset: int


class Span(TypedDict):
    """Contiguous state: one chunk of small tensors, or the chunks of one tensor over the cap."""

    size: int
    tensors: list[Slot]


class Check(TypedDict):
    """A condition on the data. The program sets one byte of its flags where it fails."""

    is_index: bool
    message: str


class Program(TypedDict):
    """One compiled function, for one set of input shapes.

    `function` takes the arena, the spans in `reads`, then a gradient for each of `gradients`.
    `commit` takes the arena and the spans in `writes`.
    """

    function: str
    commit: str | None
    threaded: bool
    scratch_size: int
    arguments: dict[str, Tree]
    inputs: list[Slot]
    result: Tree
    outputs: list[Slot]
    reads: list[int]
    gradients: list[int]
    writes: list[int]
    key_offset: int | None
    flags_offset: int
    checks: list[Check]


class Entry(TypedDict):
    """Something to call, with one program for each built shape."""

    positional: bool
    batch_axis: int | None
    programs: list[Program]


class Updated(TypedDict):
    """A span that an objective's optimizer updates, and the parameter group it belongs to."""

    span: int
    group: int


class Objective(TypedDict):
    gradient: Entry
    evaluate: Entry | str  # or the reason why the loss has no eval-mode form
    optimizer: str
    updated: list[Updated]


class Module(TypedDict):
    target: str
    machine: str
    features: list[str]


class TrainerProgress(TypedDict):
    param_groups: list[dict[str, Any]]
    clip_norm: float | None
    step_count: int
    steps: dict[str, int]  # by parameter, as torch counts them


class Progress(TypedDict):
    """What training changes besides tensors."""

    seed: int
    counter: int
    trainers: dict[str, TrainerProgress]
    metadata: dict[str, Any]


class Manifest(TypedDict):
    iree_version: str
    modules: list[Module]
    chunk_size: int
    spans: list[Span]
    state_keys: dict[str, str]  # state_dict key to the tensor that holds it; tied keys share one
    predict: Entry | None
    methods: dict[str, Entry]
    objectives: dict[str, Objective]
    progress: Progress
    verification: str
    goldens: NotRequired[dict[str, Any]]
    checksums: NotRequired[dict[str, list[int]]]


def byte_size(slot: Slot) -> int:
    return math.prod(slot["shape"]) * np.dtype(slot["dtype"]).itemsize


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def chunk_ranges(size: int, chunk_size: int) -> list[tuple[int, int]]:
    """The (start, stop) bytes of each chunk of a span."""
    return [(start, min(start + chunk_size, size)) for start in range(0, size, chunk_size)]


def describe(dtype: object, shape: Any) -> str:
    return f"{dtype}{list(shape)}"
