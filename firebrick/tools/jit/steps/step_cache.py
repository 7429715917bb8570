"""Chooses the compiled step that takes each call of a function, and compiles those it lacks."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firebrick.export.exclusion import exclusive
from firebrick.export.python_state.places import SCALARS
from firebrick.runtime.errors import (
    MemoryLimitError,
    StateError,
    UnsupportedError,
    VerificationError,
)
from firebrick.tools.jit.cache import (
    MOST_RECOMPILES,
    Cache,
    Eager,
    Entry,
    Kind,
    Options,
    inlining,
    lengths_of,
    named_ranges,
    named_tensors,
    tensor_signature,
    widest,
)
from firebrick.tools.jit.forms import Form, Lengths
from firebrick.tools.jit.steps.compiled import CompiledStep, Shared
from firebrick.tools.jit.steps.example import Example
from firebrick.tools.jit.steps.phases import refuse
from firebrick.tools.jit.steps.structure import flatten, is_batch, leaves_of, unflatten
from firebrick.tools.jit.steps.tape import Mismatch, Tape
from firebrick.tools.jit.steps.trace import Trace
from firebrick.tools.jit.steps.variables import can_vary, changes_in

_LEAST_DECLINED = 128


class _Refusal:
    """Why the calls that take the same branches as a failed trace stay in eager."""

    def __init__(self, reason: str, trace: Trace | None, *, is_first: bool) -> None:
        self.reason, self._calls, self._is_first = reason, 0, is_first
        self._tape = trace.tape if trace else Tape()
        self._snapshot = trace.reach.snapshot if trace else None
        self._sizes = tuple(trace.inquiry.call) if trace else ()

    def start(self, leaves: list[Any], _: list[Tensor]) -> list[Any]:
        return self._tape.start(leaves, self._sizes)

    def may_be_over(self, varying: set[Hashable]) -> bool:
        """Whether to trace again, since a flag or a counter has changed. It looks ever less often.

        A new reason always gets a second try, as a first call may fill a cache or log a notice.
        """
        self._calls += 1
        if not self._snapshot or self._calls & (self._calls - 1):
            return False
        found = self._is_first
        for variable, old in changes_in(self._snapshot):
            if variable.identity not in varying:
                is_setting = variable.place.kind == "names" and isinstance(old, SCALARS)
                found |= is_setting
                if is_setting and can_vary(old) and can_vary(variable.get()):
                    varying.add(variable.identity)
        return found


class StepCache(Cache):
    def __init__(self, function: Callable[..., Any], name: str, options: Options) -> None:
        super().__init__(function, name, options)
        self.shared = Shared(options)
        self._unused: set[Entry] = set()  # kept or not, those that no later call has taken
        self._wasted = self._declined = 0

    def compiled_call(self, args: Any, kwargs: Any) -> Any:
        structure = flatten((args, kwargs), leaves := list[Any]())
        batch = list(filter(is_batch, leaves))
        key = structure, *_context(), *map(_signature, leaves)
        kind, change = self.kinds.get(key), "the size of an argument"
        for entry in kind.taking(lengths_of(batch)) if kind else ():
            try:
                values = entry.compiled.start(leaves, batch)
                if isinstance(entry.compiled, _Refusal):
                    self._stay_in_eager(entry)
                    continue
                if entry.compiled.needs_check(batch):
                    self._check(entry, Example(self.target, leaves, structure), batch)
                result = self._run(entry, values, batch)
            except Mismatch as mismatch:
                change = str(mismatch)
                continue
            self._use(entry)
            self.counts.hits += 1
            return result
        if self._wasted >= max(MOST_RECOMPILES, self.options.cache_size) and not self._relents():
            raise Eager(
                f"{change} keeps changing, and each change needs another program. Pass it as a "
                "tensor or a float."
            )
        return self._compile(key, Example(self.target, leaves, structure), batch)

    def _relents(self) -> bool:
        """Whatever kept changing may have settled, so ever fewer of these calls compile again."""
        self._declined += 1
        return self._declined >= _LEAST_DECLINED and not self._declined & (self._declined - 1)

    def training_entry(self) -> Entry:
        """The latest program that makes an update, and preferably one with free sizes."""
        compiled = [x for x in reversed(self.entries) if isinstance(x.compiled, CompiledStep)]
        updating = [x for x in compiled if any(e.kind == "step" for e in x.compiled.events)]
        if updating:
            return max(updating, key=lambda entry: bool(entry.free))
        if self.counts.reasons:
            refuse(f"it runs in eager torch, since {next(iter(self.counts.reasons))}")
        if not compiled:
            raise StateError("This step has not been called yet. Call it once, and then save it.")
        refuse("none of its calls has stepped an optimizer.")

    def _run(self, entry: Entry, values: list[Any], batch: list[Tensor]) -> Any:
        step = entry.compiled
        result = step.run(values, batch)
        self.counts.rungs = step.program.rungs
        if step.why_partly_eager:
            self.note(step.why_partly_eager, "is compiled, but its optimizer runs in eager torch")
        return result

    def _use(self, entry: Entry) -> None:
        self.entries.move_to_end(entry)
        if entry in self._unused:
            self._unused.remove(entry)
            self._wasted -= 1

    def _stay_in_eager(self, entry: Entry) -> None:
        self._use(entry)
        if not entry.compiled.may_be_over(self.shared.varying):
            raise Eager(entry.compiled.reason)
        self.drop(entry)

    def _check(self, entry: Entry, example: Example, batch: list[Tensor]) -> None:
        """A program that differs from eager is dropped. After another error, eager has its say."""
        try:
            with exclusive(), inlining():
                entry.compiled.check(example, batch)
        except (Eager, Mismatch, MemoryLimitError):
            raise
        except Exception as error:
            if isinstance(error, VerificationError):
                self.kinds[entry.kind].history.stays_fixed |= bool(entry.free)
                self.drop(entry)
                self._wasted += 1
            raise Eager(_reason(error)) from error

    def _compile(self, key: Hashable, example: Example, batch: list[Tensor]) -> Any:
        """The call takes effect once: through the new program, or in eager if there is none."""
        kind = self.kind_with(key, lengths := lengths_of(batch))
        entry = self._new_entry(key, kind, example, lengths)
        if isinstance(step := entry.compiled, _Refusal):
            result = example.run()  # if this raises too, the call was at fault and not the function
            self._add(kind, entry)
            self.fall_back(step.reason)
            return result
        self._add(kind, entry)
        try:
            result = self._run(entry, step.start(example.leaves, batch), batch)
        except Mismatch as mismatch:
            raise Eager(_reason(mismatch)) from mismatch
        self.counts.misses += 1
        return result

    def _new_entry(self, key: Hashable, kind: Kind, example: Example, lengths: Lengths) -> Entry:
        build = partial(CompiledStep, example, shared=self.shared)
        try:
            with exclusive(), inlining():
                form, step = widest(build, kind.history, lengths)
        except Exception as error:  # whatever it was, eager can do the call
            if isinstance(error, MemoryLimitError) and error.limit:
                raise
            reason, is_wrong = _reason(error), isinstance(error, VerificationError)
            is_first = reason not in self.counts.reasons and not is_wrong
            refusal = _Refusal(reason, self.shared.latest, is_first=is_first)
            # What is not supported at one size is not at others, while a failure may be.
            is_general = isinstance(error, UnsupportedError)
            form = Form.any(lengths) if is_general else Form.fixed(lengths)
            return Entry(key, form, refusal, {}, is_last_resort=True)
        finally:
            self.shared.latest = None
        args, kwargs = unflatten(example.structure, iter(example.leaves))
        tensors = named_tensors(self.target, args, kwargs, lambda x: filter(is_batch, leaves_of(x)))
        return Entry(key, form, step, named_ranges(form, tensors))

    def _add(self, kind: Kind, entry: Entry) -> None:
        self.keep(kind, entry)
        self._unused = {entry, *self._unused.intersection(self.entries)}
        self._wasted += 1


def _reason(error: Exception) -> str:
    if isinstance(error, Mismatch):
        return f"{error} is not as a compiled step needs it."
    return str(error) or type(error).__name__


def _context() -> tuple[Any, ...]:
    if torch.is_inference_mode_enabled():
        raise Eager("inference mode is on. Use torch.no_grad().")
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return torch.is_grad_enabled(), autocast, torch.get_default_dtype()


def _signature(leaf: Any) -> object:
    """The tape checks the values of all but the tensors."""
    if is_batch(leaf):
        return tensor_signature(leaf)
    if isinstance(leaf, np.ndarray):
        raise Eager("an argument is a numpy array. Convert it with torch.from_numpy.")
    return type(leaf)
