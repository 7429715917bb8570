"""One compiled step of a function: its tape, its program, and what both depend on."""

from collections.abc import Hashable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from firebrick.export.capture.call import Call
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.narrowing import with_working_ranges
from firebrick.export.ops.autocast import is_half
from firebrick.export.program import FlatProgram
from firebrick.export.pytrees import Arguments
from firebrick.export.symbolic.ranges import FreeSizeError
from firebrick.export.trace.fake_cache import sharing_results
from firebrick.runtime.errors import BuildError, InputError, UnsupportedError
from firebrick.runtime.manifest import Table
from firebrick.tools.jit.binding import Unbindable
from firebrick.tools.jit.cache import Eager, Options
from firebrick.tools.jit.forms import Form
from firebrick.tools.jit.steps.check import compare, dependencies_of
from firebrick.tools.jit.steps.example import Example
from firebrick.tools.jit.steps.gradients import Spares
from firebrick.tools.jit.steps.numbers import Freedom
from firebrick.tools.jit.steps.program import Program, Workspace
from firebrick.tools.jit.steps.spilling import activations_on_disk
from firebrick.tools.jit.steps.structure import is_batch
from firebrick.tools.jit.steps.tape import OUTPUTS, SIZES, UNDO, Mismatch, Phase, undo
from firebrick.tools.jit.steps.trace import NewVariables, Trace
from firebrick.tools.jit.steps.variables import Guard

# A program with free sizes is compared with eager at this many of the sizes that it is called with.
_CHECKED_SIZES = 3


@dataclass
class Shared:
    """What all the programs of one function have in common."""

    options: Options
    varying: set[Hashable] = field(default_factory=set)
    spares: Spares = field(default_factory=Spares)
    workspace: Workspace = field(default_factory=Workspace)
    latest: Trace | None = None  # the attempt that a refusal comes from


@sharing_results()
def traced(example: Example, form: Form, shared: Shared) -> tuple[Trace, FlatProgram]:
    """Traces with numbers as free as the function allows. Raises the first attempt's error."""
    batch = tuple(filter(is_batch, example.leaves))
    free = form.dynamic_shapes([each.ndim for each in batch])
    arguments = Arguments(batch, [f"argument{i}" for i in range(len(batch))], free)
    call, failures = Call("the step", example.function, arguments), []
    for freedom in Freedom:
        try:
            found = Diagnostics()
            result = with_working_ranges(partial(_attempt, example, shared, freedom), call, found)
            found.raise_if_any()
            return result
        except FreeSizeError:
            raise
        except BuildError as error:
            failures.append((error, latest := shared.latest))
            assert latest is not None
            numbers = latest.context.numbers
            # An error from Python or torch may be about a number that is not a plain one.
            may_help = numbers.were_made and (numbers.were_inputs or error.__cause__)
            if latest.tape.refusal or not may_help:
                break
    first, shared.latest = failures[0]
    raise first


def _attempt(
    example: Example, shared: Shared, freedom: Freedom, call: Call, found: Diagnostics
) -> Any:
    in_plain_ops = False
    while True:
        shared.latest = trace = Trace(example, shared.varying, shared.spares, freedom)
        trace.inquiry.in_plain_ops = in_plain_ops
        try:
            with suppress(NewVariables):
                return trace, trace.flat(call, found)
        except FreeSizeError:
            if trace.inquiry.in_plain_ops == in_plain_ops:
                raise
            in_plain_ops = True


class CompiledStep:
    def __init__(self, example: Example, form: Form, shared: Shared) -> None:
        """Raises if the function cannot be compiled. It changes nothing."""
        trace, flat = traced(example, form, shared)
        state, events = trace.context.state, trace.context.events
        self._tape, self._result, self._varying = trace.tape, trace.result.index, shared.varying
        self._new_gradients = trace.context.gradients.new
        self._has_limit = shared.options.memory_limit is not None
        self._sources = [source.value.index for source in state.sources]
        self._inputs = [value.index for value, _ in state.inputs]
        self.program = Program(flat, state.slots, shared.options, shared.workspace)
        batch = list(filter(is_batch, example.leaves))
        keeping = self._keeping(batch)
        self.why_partly_eager, self.events, self.trace = events.why_eager, events, trace
        # A saved step needs an example. A batch can be a view that would keep a data set alive.
        trace.example = replace(example, leaves=example.copied_leaves())
        self._half, dependencies = flat.half, dependencies_of(trace, example, keeping)
        self._guard = Guard(example.reach(), dependencies, trace.variables)
        self._checked: set[Table] = set()
        with suppress(Eager):  # this call's values fail a check, so the next one's are compared
            self.check(example, batch)
        try:
            self._guard.check(set())
        except Mismatch as change:  # in a library's globals, which only the guard watches
            raise UnsupportedError(f"it changes {change} in Python.") from None

    def start(self, leaves: list[Any], batch: list[Tensor]) -> list[Any]:
        """The tape's first values. Raises Mismatch if this step is not for the call."""
        values = self._tape.start(leaves, self.program.table(batch))
        self._guard.check(self._varying)
        return values

    def needs_check(self, batch: list[Tensor]) -> bool:
        """At a size of 1, models and ops often take a path of their own."""
        if (table := self.program.table(batch)) in self._checked:
            return False
        is_new_one = 1 in table and not any(1 in each for each in self._checked)
        return len(self._checked) < _CHECKED_SIZES or is_new_one

    def check(self, example: Example, batch: list[Tensor]) -> None:
        """Compares the call with eager's, and changes nothing. Raises if they differ."""
        table = self.program.table(batch)
        keeping = self._keeping(batch)
        self.program.poisons = bool(table) and not self._has_limit
        try:
            run = lambda: self.run(self._tape.start(example.leaves, table), batch)  # noqa: E731
            compare(self.trace, example, run, self._half, keeping)
        finally:
            self.program.poisons = False
        self._checked.add(table)

    def _keeping(self, batch: list[Tensor]) -> Any:
        """Where eager keeps its activations during a check. Raises if the call cannot fit."""
        recomputes = self.program.plan(self.program.table(batch))[0]
        return activations_on_disk if recomputes else nullcontext

    def run(self, values: list[Any], batch: list[Tensor]) -> Any:
        """Raises Mismatch or Eager with nothing changed, if the program cannot make this step."""
        program = self.program
        try:
            self._tape.run(Phase.EARLY, values)
            tensors = list(chain.from_iterable(map(values.__getitem__, self._sources)))
            arrays = [(x.float() if is_half(x) else x).numpy(force=True) for x in batch]
            arrays += map(values.__getitem__, self._inputs)
            program.bind(values[SIZES.index], tensors, batch)
            (pending := values[UNDO.index]).append(self._new_gradients.abandon)
            values[OUTPUTS.index] = program.run(arrays, tensors, pending.clear)
        except Unbindable as error:
            raise Mismatch(str(error)) from error
        except InputError as error:
            # Eager then raises its own error, or knows what to do with such a value.
            raise Eager(f"a value failed one of the compiled code's checks: {error}") from error
        finally:
            undo(values)
        self._tape.run(Phase.LATE, values)
        return values[self._result]
