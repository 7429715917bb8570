"""The schema of the JSON that describes a brick. docs/reference/format.md explains it."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

import numpy as np

from firebrick.runtime import sizes

FORMAT_VERSION = 2
RESERVED_PREFIX = "__firebrick__/"
UNLISTED = f"{RESERVED_PREFIX}unlisted/"  # before the name of a buffer that is not persistent
ALIGNMENT = 64
# A chunk's update and norm run in blocks of this many elements, one to a workgroup.
BLOCK_ELEMENTS = 1 << 15
ARENA, STATE, GRADIENT = "arena", "state", "gradient"
OPERANDS = COEFFICIENTS_OPERAND, GRADIENT_OPERAND, WEIGHT_OPERAND = range(3)
"""What a tensor-wise update has for buckets of state. Its moments follow these."""
TF32 = "tf32"  # the precision that only a GPU's tensor cores have
CPU, CUDA, EMULATED = "cpu", "cuda", "emulated-gpu"
KINDS = {"bool": bool, "int": int, "float": float}
"""The types that a `Setting` can have."""

Tree = dict[str, Any]
"""How values nest; see `runtime.execution.pytrees`."""


Formula = Any
"""A size in terms of a call's free dimensions, as `runtime.sizes.encode` writes it."""

Table = tuple[int, ...]
"""The value of each free dimension in one call, in the order of their slots."""


class FreeDim(TypedDict):
    """A size that each call chooses. `example` is the value that the recipe's example gave it."""

    name: str
    min: int
    max: int
    example: int


class Tensor(TypedDict):
    name: str
    dtype: str
    shape: list[int]  # with each free axis at its bound
    sizes: NotRequired[list[Formula]]  # the shape in a call, if it has a free axis
    shared: NotRequired[bool]  # an input that has no rows, though it is as long as the batch


class Slot(Tensor):
    """A dense array at a byte offset of a bucket."""

    offset: int


class Bucket(TypedDict):
    """Contiguous state: a chunk of small tensors, or one tensor that is larger than a chunk.

    The stored keys call a bucket a "span".
    """

    size: int
    tensors: list[Slot]
    # It has all the keys and values that calls append to, whatever their size; see `state.growing`.
    grows: NotRequired[bool]
    unstored: NotRequired[bool]  # the file has no entries for it, and it starts as zeros


class Check(TypedDict):
    """A condition on the data. The program sets one byte of its flags where it fails."""

    is_index: bool
    message: str


class Segment(TypedDict):
    """One call of a compiled function, on ranges of bytes."""

    function: str
    arguments: list[tuple[str, int, int, int]]  # (ARENA, STATE or GRADIENT; bucket; offset; size)
    origins: list[int]  # each statement's source location, as an index into the manifest's list
    # If all it does is to fill a sparse gradient with zeros, where the arena has that one's marks.
    marks: NotRequired[int]


class Schedule(TypedDict):
    """One way to run a program. The numbers are byte offsets in the arena."""

    scratch_size: int
    inputs: list[int]
    outputs: list[int]
    key: int | None  # where the seed and the call counter go, if it needs them
    flags: int  # one byte for each check
    sizes: NotRequired[int]  # where the free dimensions' values go, each as an int64
    # What a call touches of the arena: each length in bytes, and the offsets that have it.
    extents: NotRequired[list[tuple[Formula, list[int]]]]
    # On a GPU, the arena starts with this many bytes for what the host fills and reads back. No
    # other buffer ever lies there, and no kernel writes what the host has filled.
    host_size: NotRequired[int]
    segments: list[Segment]  # these write only the arena and gradients
    joined: list[Segment]  # if not empty, the same work in fewer calls, for unpaged runs
    commit: list[Segment]  # these then write the state


class PackedBucket(TypedDict):
    """Weights in the form that kernels read, which the runtime computes from the `sources`.

    Packed buckets are numbered on from the model's own, and are never stored.
    """

    size: int
    sources: list[int]
    scratch_size: int
    segments: list[Segment]
    copies: list[tuple[int, int, int, int]]  # (source bucket, offset there, size, offset here)


class Packed(TypedDict):
    """A program's schedule for packed weights, and the buckets of either kind that it reads."""

    schedule: Schedule
    reads: list[int]


class GpuPlan(TypedDict):
    """What a GPU takes in place of a program's own keys, if the brick also runs on CPUs."""

    reads: list[int]
    schedule: Schedule
    recompute: Schedule | None
    step: NotRequired["WholeStep"]


class Program(TypedDict):
    """A call, for one range of input shapes. `reads`, `gradients` and `writes` list buckets."""

    arguments: dict[str, Tree]
    dims: NotRequired[list[FreeDim]]  # in the order of their slots
    operations: NotRequired[Formula]  # with `dims`: those of its matmuls and attention in a call
    inputs: list[Tensor]
    controls: NotRequired[list[Tensor]]  # further inputs, which the runtime supplies itself
    result: Tree
    outputs: list[Tensor]
    reads: list[int]
    gradients: list[int]
    writes: list[int]
    checks: list[Check]
    schedule: Schedule
    recompute: Schedule | None
    packed: NotRequired[Packed]
    splits: list["Split"]  # its micro-batch forms, from the fewest pieces to the most
    weight: NotRequired["Program"]  # computes a loss's denominator from the same inputs
    step: NotRequired["WholeStep"]
    gpu: NotRequired[GpuPlan]
    lowered: NotRequired[int]  # its number among the stored programs, from which it is planned
    rows_draw: NotRequired[bool]  # under a batch axis, each row draws its own random numbers
    half: str | None  # "bf16" or "fp16", if it rounds values to that
    scales_loss: bool  # it multiplies the loss by a float64, stored after the seed and the counter


class WholeStep(TypedDict):
    """One function for a gradient program and all that follows it in a step."""

    function: str
    variants: list[int]  # the one that it runs on each of the objective's updated buckets


class Split(TypedDict):
    """A batch as `count` equal pieces. Both programs take a piece's number, then its inputs.

    Free rows make any number of pieces from `count` up, or fewer if there are too few rows. In
    place of the number come the piece's first row, the batch's rows and the number of pieces.
    """

    count: int
    axis: int
    weight: Program
    gradient: Program


class Entry(TypedDict):
    """An entry point, with one program for each shape that it was built for."""

    positional: bool
    batch_axis: int | None
    programs: list[Program]


class Updated(TypedDict):
    """A bucket that an objective's optimizer updates, and the parameter group it belongs to."""

    span: int
    group: int
    rule: NotRequired[int]


class Setting(TypedDict):
    """A number that an optimizer's step reads at run time, or a tuple of `width` numbers."""

    key: str
    kind: str  # one of KINDS
    width: int | None
    written: bool  # the step changes it
    first: NotRequired[Any]  # then its value in a new optimizer


class TensorUpdate(TypedDict):
    """The calls that update one tensor. Their buckets of state are the `OPERANDS`."""

    scratch_size: int
    segments: list[Segment]


class GpuUpdate(TypedDict):
    program: TensorUpdate


class Variant(TypedDict):
    """An update, for the settings under which a certain set of moments is in use."""

    moments: dict[str, str]  # how each may be rounded: "signed", "positive" or "never"
    # It applies if all of one list hold. Each is a key, an index, a comparison and a constant.
    when: list[list[tuple[str, int, str, float]]]
    function: NotRequired[str]  # if it is elementwise, how its kernels' names start
    program: NotRequired[TensorUpdate]  # if it is not
    gpu: NotRequired[GpuUpdate]  # these two are as in a `Program`
    lowered: NotRequired[int]


class Rule(TypedDict):
    """What an optimizer's step does to one kind of parameter; see `export.optimizers.rule`."""

    optimizer: str
    elementwise: bool
    hyperparameters: list[Setting]
    fixed: dict[str, Any]  # settings that cannot change
    attributes: list[Setting]  # of the optimizer itself
    scalars: list[str]  # numbers in each parameter's state
    moments: dict[str, Tensor | None]  # None if it is like its parameter
    coefficients: int
    variants: list[Variant]


class Scheduler(TypedDict):
    """Describes a table of hyperparameters, which has a row for each `interval` of the `steps`."""

    steps: int
    interval: int
    columns: list[tuple[int, str, int]]  # parameter group, hyperparameter, and how many numbers


class Objective(TypedDict):
    gradient: Entry
    evaluate: Entry | str  # or the reason why the loss has no eval-mode form
    unsplit: str  # why a program of `gradient` has no splits, if one has none
    optimizer: str
    rules: NotRequired[list[Rule]]  # format 1 has only the optimizer's kind
    decide: NotRequired[str]  # with `rules`, the function of `runtime.training.control.decide`
    updated: list[Updated]
    variants: NotRequired[list[int]]  # those of the build's settings, which whole steps run
    averages: NotRequired[bool]  # it keeps a moving average of what it updates
    privacy: NotRequired[dict[str, float]]  # the settings that it was built with
    scheduler: NotRequired[Scheduler]


class Module(TypedDict):
    target: str
    device: str  # CPU, CUDA or EMULATED
    machine: str
    features: list[str]
    threaded: list[str]  # the segments that repay waking the thread pool
    gains: NotRequired[dict[str, Formula]]  # those of them that do so only where this is positive
    counting: NotRequired[list[str]]  # a GPU's segments that also take the table, in host memory
    spare: int  # the bytes of workspace that a GPU's functions need besides their arguments
    tf32: NotRequired[bool]  # whether it rounds the float32 operands of matmuls to TF32


class PrivacyProgress(TypedDict):
    settings: dict[str, float]
    spent: NotRequired[list[tuple[float, float, int]]]  # format 1: noise, sample rate and steps


class Account(TypedDict):
    """The privacy that training has spent on this state."""

    is_open: bool  # data has reached the state without noise
    steps: list[tuple[str, str, float, float, int]]  # run, objective, noise, sample rate, count


class Accumulation(TypedDict):
    """The batches that wait for an update; see `runtime.training.accumulation`."""

    loss: float
    batches: int
    unit: float
    weight: float


class TrainerProgress(TypedDict):
    param_groups: list[dict[str, Any]]
    clip_norm: float | None
    step_count: int
    last_norm: float | None
    steps: dict[str, int]  # by parameter, as torch counts them
    optimizers: NotRequired[list[str]]  # each group's, or "" if it trains nothing
    scalars: NotRequired[dict[str, dict[str, float]]]  # each by parameter, where it exists
    attributes: NotRequired[dict[str, float]]
    average_decay: NotRequired[float | None]
    privacy: NotRequired[PrivacyProgress]
    loss_scale: NotRequired[tuple[float, int] | None]  # and the steps since it last changed
    skipped: NotRequired[int]  # how many steps in a row have been skipped
    schedule_step: NotRequired[int | None]  # None once the user has ended the schedule
    accumulated: NotRequired[Accumulation]


class Progress(TypedDict):
    """What training changes besides tensors."""

    seed: int
    counter: int
    trainers: dict[str, TrainerProgress]
    metadata: dict[str, Any]
    account: NotRequired[Account]  # what the state has cost in privacy
    lost_cache: NotRequired[bool]  # the methods had filled a cache, which the file leaves out
    displaced: NotRequired[list[str]]  # tensors of an adapter's base that have other values now


class Adapter(TypedDict):
    """What is needed to save the trained tensors in peft's format."""

    config: dict[str, Any]
    keys: dict[str, str]  # from peft's name for each tensor to the brick's
    defaults: NotRequired[dict[str, Any]]  # peft's values for the settings that a config omits
    prefix: NotRequired[str]  # what the brick puts before each of the base model's keys


class Manifest(TypedDict):
    iree_version: str
    modules: list[Module]
    chunk_size: int
    spans: list[Bucket]
    packed: NotRequired[list[PackedBucket]]
    state_keys: dict[str, str]  # state_dict key to the tensor that holds it; tied keys share one
    predict: Entry | None
    methods: dict[str, Entry]
    objectives: dict[str, Objective]
    origins: list[str]  # source locations in the model's code, for profiles
    progress: Progress
    verification: str
    precision: NotRequired[str | None]  # as in the recipe
    quantize: NotRequired[str | None]
    quantization_cost: NotRequired[dict[str, float]]
    adapter: NotRequired[Adapter | str | None]  # or why peft's format cannot hold it
    goldens: NotRequired[dict[str, Any]]
    checksums: NotRequired[dict[str, list[int] | None]]  # None for zeros


def marks_of(schedule: Schedule) -> dict[int, int]:
    """By bucket, the offset in the arena of each sparse gradient's marks."""
    return {
        bucket: segment["marks"]
        for segment in fastest_segments(schedule)
        for kind, bucket, _, _ in segment["arguments"]
        if "marks" in segment and kind == GRADIENT
    }


def fastest_segments(schedule: Schedule) -> list[Segment]:
    return schedule["joined"] or schedule["segments"]


def schedules_of(program: Program) -> list[Schedule]:
    packed = program["packed"]["schedule"] if "packed" in program else None
    return list(filter(None, (program["schedule"], program["recompute"], packed)))


def packed_buckets(manifest: Manifest) -> dict[int, PackedBucket]:
    return dict(enumerate(manifest.get("packed", []), len(manifest["spans"])))


def all_inputs(program: Program) -> list[Tensor]:
    return program["inputs"] + program.get("controls", [])


def weight_program(program: Program) -> Program | None:
    """The program that computes a batch's weight. Format 1 has one only in a split."""
    return program.get("weight") or next((split["weight"] for split in program["splits"]), None)


def table_name(objective: str) -> str:
    return f"{RESERVED_PREFIX}schedule/{objective}"


def table_shape(scheduler: Scheduler) -> tuple[int, int]:
    rows = -(-scheduler["steps"] // scheduler["interval"])
    return rows, sum(width for _, _, width in scheduler["columns"])


def byte_size(slot: Tensor, table: Sequence[int] | None = None) -> int:
    """In the call that has this table of sizes, or with none, at the bound."""
    shape = slot["shape"] if table is None else shape_at(slot, table)
    return math.prod(shape) * np.dtype(slot["dtype"]).itemsize


def sizes_of(tensor: Tensor) -> tuple[int, ...]:
    """Its shape, with a `sizes.Size` for each free axis."""
    return tuple(map(sizes.decode, tensor.get("sizes", tensor["shape"])))


def shape_at(tensor: Tensor, table: Sequence[int]) -> tuple[int, ...]:
    """Its shape in the call that has this table of sizes."""
    return tuple(sizes.evaluate(size, table) for size in sizes_of(tensor))


def table_at(program: Program, which: Literal["min", "max", "example"]) -> Table:
    """The table of the smallest call, of the largest, or of the recipe's example."""
    return tuple(dim[which] for dim in program.get("dims", []))


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def chunk_ranges(size: int, chunk_size: int) -> list[tuple[int, int]]:
    """The (start, stop) bytes of each chunk of a bucket."""
    return [(start, min(start + chunk_size, size)) for start in range(0, size, chunk_size)]


def element_type(bucket: Bucket) -> np.dtype:
    """The real dtype of a trained bucket. Optimizers take a complex number as two real ones."""
    return np.finfo(bucket["tensors"][0]["dtype"]).dtype


def entries(manifest: Manifest) -> dict[str, Entry]:
    """Every entry point, under the name that messages use."""
    found = {"predict": manifest["predict"]} if manifest["predict"] else {}
    found |= {f"method {name}": entry for name, entry in manifest["methods"].items()}
    for name, objective in manifest["objectives"].items():
        found[f"objective {name}"] = objective["gradient"]
        if not isinstance(objective["evaluate"], str):
            found[f"evaluate {name}"] = objective["evaluate"]
    return found


def describe(dtype: object, shape: Any) -> str:
    return f"{dtype}{list(shape)}"
