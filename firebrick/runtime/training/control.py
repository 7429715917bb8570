"""The part of a step that lies between the gradient and the update, and the numbers that it keeps.

`decide` takes the norm, skips a step that is not finite, clips, and works out each bucket's
coefficients. It moves the loss scale, the counts and the schedule on. It is written once, against a
`Machine`: the compiler runs it to make a kernel. It reads one block of float64 and writes another,
so the step has not happened until the runtime keeps the new block.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from firebrick.runtime import manifest
from firebrick.runtime.manifest import Setting, aligned
from firebrick.runtime.optimizers import (
    AVERAGE_SHARE,
    SALT,
    coefficient_bytes,
    rules_of,
    updates_of,
)

# How a block starts. The first three are results of the latest step.
STATUS, NORM, PARTIAL_SUM, STEP_COUNT, SKIPPED_IN_A_ROW, LAST_NORM = range(6)
LOSS_SCALE, CLEAN_STEPS, SCHEDULE_STEP, CLIP_NORM, AVERAGE_DECAY, _HEADER = range(6, 12)
# A bucket's part of the block: how often it has been updated, and then its rule's scalars.
COUNT, SCALARS = range(2)
# A step's inputs. The gradient is FACTOR times what is in memory, and its norm may be given.
FACTOR, GIVEN_NORM, _INPUT_HEADER = range(3)
# A bucket's inputs. They end with whether each of its rule's moments exists yet.
IS_ACTIVE, BUCKET, RULE, GROUP_AT, SQUARES_AT, BLOCKS, HAS_AVERAGE, HAS_MOMENTS = range(8)

UPDATED, SKIPPED, STUCK, BAD_HYPERPARAMETERS, BAD_INPUT, UNDECIDED = map(float, range(6))
"""The values of STATUS. Only the first two make the new block worth keeping."""

MOST_SKIPPED = 50
"""So many skipped steps in a row are an error, and no longer a run of bad batches."""
# Loss scaling follows torch's GradScaler.
FIRST_SCALE, GROWTH_INTERVAL = 2.0**16, 2000
# A long run of bad batches, or of zero gradients, must leave a scale that float32 can invert.
LEAST_SCALE, MOST_SCALE = 2.0**-64, 2.0**64
_CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_
_TABLE_NUMBERS = 1 << 12  # of a schedule that are in memory at once


class Machine(Protocol):
    """Control flow, as `for` loops whose body a compiler runs once, and arithmetic on numbers."""

    def each(self, start: Any, stop: Any) -> Iterable[Any]: ...
    def spread(self, start: Any, stop: Any) -> Iterable[Any]:
        """A loop whose iterations are independent, but for the status that any of them may set."""

    def when(self, condition: Any) -> Iterable[Any]: ...
    def unless(self, condition: Any) -> Iterable[Any]: ...
    def select(self, condition: Any, yes: Any, no: Any) -> Any: ...
    def sqrt(self, number: Any) -> Any: ...
    def integer(self, number: Any) -> Any: ...
    def real(self, number: Any) -> Any: ...


Numbers = Any
"""A memoryview of float64, which is several times faster to index than an array."""

ScalarHalf = Callable[[Sequence[Any], Any], tuple[Sequence[Any], Mapping[int, Any]]]
"""Takes the inputs of a rule's `scalar_graph`, and the factor on the gradient.

It returns the new hyperparameters, attributes and scalars, and the coefficients by their offsets.
"""


def numbers_of(array: np.ndarray) -> Numbers:
    return array.view(np.float64).data


class Arrays(NamedTuple):
    """What `decide` works on, each indexed by number. The first four lie in one buffer."""

    old: Any
    new: Any
    inputs: Any
    table: Any  # the number of a row of the schedule, and then rows from that one on
    squares: Any
    coefficients: Any


class ControlLayout:
    """Where an objective's numbers lie. Offsets and sizes count float64, unless they say bytes."""

    def __init__(self, spec: manifest.Objective) -> None:
        self.spec, self.rules, self.updates = spec, rules_of(spec), list(updates_of(spec))
        self.scales_loss = spec["gradient"]["programs"][0]["scales_loss"]
        self.columns = spec["scheduler"]["columns"] if "scheduler" in spec else []
        own = [_width(each) for rule in self.rules for each in rule["hyperparameters"]]
        self.keys, self._group_size = _packed(own + [(key, n) for _, key, n in self.columns], 0)
        attributes = [_width(each) for rule in self.rules for each in rule["attributes"]]
        self.attributes, self._groups_at = _packed(attributes, _HEADER)
        groups = [each.group for each in self.updates] + [group for group, _, _ in self.columns]
        self._buckets_at = self.group_at(max(groups) + 1)
        self._bucket_size = SCALARS + max(len(rule["scalars"]) for rule in self.rules)
        self._input_size = HAS_MOMENTS + max(len(rule["moments"]) for rule in self.rules)
        self.size, self.input_size = (
            at(len(self.updates)) for at in (self.bucket_at, self.inputs_at)
        )
        self.row_size = sum(width for _, _, width in self.columns)
        self.table_rows = max(1, _TABLE_NUMBERS // self.row_size) if self.columns else 0
        sizes = self.size, self.size, self.input_size, 1 + self.table_rows * self.row_size
        self.starts = [0, *itertools.accumulate(sizes)]  # of the first four `Arrays`, and their end
        self.bytes = aligned(8 * self.starts[-1])
        self.coefficient_stride = max(map(coefficient_bytes, self.rules))  # in bytes
        self.coefficient_bytes = len(self.updates) * self.coefficient_stride

    def group_at(self, group: int) -> int:
        return self._groups_at + group * self._group_size

    def bucket_at(self, position: Any) -> Any:
        return self._buckets_at + position * self._bucket_size

    def inputs_at(self, position: Any) -> Any:
        return _INPUT_HEADER + position * self._input_size


def decide(
    machine: Machine,
    layout: ControlLayout,
    arrays: Arrays,
    halves: Iterable[tuple[Sequence[int], ScalarHalf]],
    summing: Callable[[ControlLayout, Arrays], Any] | None = None,
) -> None:
    """`halves` has each scalar half, after the numbers of the rules that share it.

    `summing` takes the place of `_sum_squares`, and must give its bits.
    """
    old, new, inputs, select = arrays.old, arrays.new, arrays.inputs, machine.select
    for at in machine.spread(0, layout.size):
        new[at] = old[at]
    total = summing(layout, arrays) if summing else _sum_squares(machine, layout, arrays)
    measured = inputs[FACTOR] * machine.sqrt(total)
    new[NORM] = norm = select(inputs[GIVEN_NORM] >= 0, inputs[GIVEN_NORM], measured)
    for _ in machine.when(norm < math.inf):
        new[STATUS], new[LAST_NORM] = UPDATED, norm
        new[STEP_COUNT], new[SKIPPED_IN_A_ROW] = old[STEP_COUNT] + 1, 0.0
        clipping = old[CLIP_NORM] / (norm + _CLIP_EPSILON)
        scale = inputs[FACTOR] * select(clipping < 1, clipping, 1.0)
        shared = (x for rule in layout.rules for x in rule["hyperparameters"] + rule["attributes"])
        over_buckets = machine.each if any(x["written"] for x in shared) else machine.spread
        for position in over_buckets(0, len(layout.updates)):
            rule = inputs[layout.inputs_at(position) + RULE]
            for numbers, half in halves:
                for _ in machine.when(_any((rule >= n) & (rule <= n) for n in numbers)):
                    _advance(
                        machine, layout, arrays, position, layout.rules[numbers[0]], half, scale
                    )
        if layout.scales_loss:
            grows, doubled = old[CLEAN_STEPS] + 1 >= GROWTH_INTERVAL, old[LOSS_SCALE] * 2
            new[LOSS_SCALE] = select(grows & (doubled <= MOST_SCALE), doubled, old[LOSS_SCALE])
            new[CLEAN_STEPS] = select(grows, 0.0, old[CLEAN_STEPS] + 1)
        if layout.columns:
            _follow_schedule(machine, layout, arrays)
    for _ in machine.unless(norm < math.inf):
        # Overflow is expected for as long as the loss scale is above 1, so it does not count.
        skipped = old[SKIPPED_IN_A_ROW] + select(old[LOSS_SCALE] <= 1, 1.0, 0.0)
        new[STATUS] = select(skipped >= MOST_SKIPPED, STUCK, SKIPPED)
        new[SKIPPED_IN_A_ROW] = skipped
        if layout.scales_loss:
            halved = old[LOSS_SCALE] / 2
            new[LOSS_SCALE] = select(halved > LEAST_SCALE, halved, LEAST_SCALE)
            new[CLEAN_STEPS] = 0.0


def _sum_squares(machine: Machine, layout: ControlLayout, arrays: Arrays) -> Any:
    """Sums by bucket and in order, so that every rung gives the same bits."""
    new, inputs = arrays.new, arrays.inputs
    new[NORM] = 0.0
    for position in machine.each(0, len(layout.updates)):
        own = layout.inputs_at(position)
        for _ in machine.when(inputs[own + IS_ACTIVE] > 0):
            first, new[PARTIAL_SUM] = machine.integer(inputs[own + SQUARES_AT]), 0.0
            for block in machine.each(first, first + machine.integer(inputs[own + BLOCKS])):
                new[PARTIAL_SUM] += arrays.squares[block]
            new[NORM] += new[PARTIAL_SUM]
    return new[NORM]


def _advance(
    machine: Machine,
    layout: ControlLayout,
    arrays: Arrays,
    position: Any,
    rule: manifest.Rule,
    half: ScalarHalf,
    scale: Any,
) -> None:
    """Runs a bucket's scalar half. All buckets of a group write the same hyperparameters."""
    old, new, inputs = arrays.old, arrays.new, arrays.inputs
    kept, own = layout.bucket_at(position), layout.inputs_at(position)
    group = machine.integer(inputs[own + GROUP_AT])
    starts = [(group + layout.keys[each["key"]], each) for each in rule["hyperparameters"]]
    starts += [(layout.attributes[each["key"]], each) for each in rule["attributes"]]
    shared = [(at + n, each["written"]) for at, each in starts for n in range(_width(each)[1])]
    scalars = [kept + SCALARS + n for n in range(len(rule["scalars"]))]
    given = [old[at] for at, _ in shared] + [old[at] for at in scalars]
    given += [inputs[own + HAS_MOMENTS + n] for n in range(len(rule["moments"]))]
    results, coefficients = half(given, scale)
    for (at, is_written), value in zip(shared, results, strict=False):
        if is_written:
            new[at] = value
    for _ in machine.when(inputs[own + IS_ACTIVE] > 0):
        for at, value in zip(scalars, results[len(shared) :], strict=True):
            new[at] = value
        new[kept + COUNT] = count = old[kept + COUNT] + 1
        first, bare = position * (layout.coefficient_stride // 8), set(map(id, given))
        for offset, value in coefficients.items():
            arrays.coefficients[first + offset] = value
            # A hyperparameter may itself be infinite, as a bound that is switched off is.
            is_usable = abs(value) <= math.inf if id(value) in bare else abs(value) < math.inf
            new[STATUS] = machine.select(is_usable, new[STATUS], BAD_HYPERPARAMETERS)
        # The average starts as a copy of the weights, as in torch's AveragedModel.
        share = machine.select(inputs[own + HAS_AVERAGE] > 0, 1 - old[AVERAGE_DECAY], 1.0)
        bucket = machine.integer(inputs[own + BUCKET])
        salt = (machine.integer(count) % 2**31 * 0x9E3779B1 + bucket * 0x85EBCA77) % 2**31
        arrays.coefficients[first + AVERAGE_SHARE] = share
        arrays.coefficients[first + SALT] = machine.real(salt)


def _follow_schedule(machine: Machine, layout: ControlLayout, arrays: Arrays) -> None:
    schedule, step = layout.spec["scheduler"], arrays.old[SCHEDULE_STEP]
    for _ in machine.when((step >= 0) & (step < schedule["steps"])):
        arrays.new[SCHEDULE_STEP] = step + 1
        last = machine.select(step + 1 < schedule["steps"], step + 1, step)
        row = machine.integer(last) // schedule["interval"] - machine.integer(arrays.table[0])
        at = 1 + row * layout.row_size
        for group, key, width in layout.columns:
            for n in range(width):
                arrays.new[layout.group_at(group) + layout.keys[key] + n] = arrays.table[at + n]
            at = at + width


def _any(conditions: Iterable[Any]) -> Any:
    first, *others = conditions
    for each in others:
        first = first | each
    return first


def _width(setting: Setting) -> tuple[str, int]:
    return setting["key"], 1 if setting["width"] is None else setting["width"]


def _packed(widths: Iterable[tuple[str, int]], start: int) -> tuple[dict[str, int], int]:
    """An offset for each key, with room for its greatest width, and where the last one ends."""
    most: dict[str, int] = {}
    for key, width in widths:
        most[key] = max(width, most.get(key, 0))
    *offsets, end = itertools.accumulate(most.values(), initial=start)
    return dict(zip(most, offsets, strict=True)), end
