"""The function that dynamo calls, and what it gets back: a graph that compiles on first use."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, fx

from firebrick.export.exclusion import exclusive
from firebrick.export.symbolic.ranges import FreeSizeError
from firebrick.export.torch_compat import (
    dispatch_mode_count,
    in_forward_mode,
    in_func_transform,
    trace_recurrent_layers_for,
)
from firebrick.export.torch_versions import warn_of_untested_torch
from firebrick.runtime.errors import FirebrickError, UnsupportedError
from firebrick.runtime.execution.shapes import Recent
from firebrick.tools.backend.execution import FailedCheckError
from firebrick.tools.backend.interface import Interface, span_of
from firebrick.tools.backend.specialised import Specialisation, is_plain
from firebrick.tools.backend.stats import STATS
from firebrick.tools.backend.variables import History, Ranges, Values
from firebrick.tools.verification.reference.eager import EagerError

_log = logging.getLogger(__name__)

# A graph that needs more would spend longer compiling than it could gain.
MOST_PROGRAMS = 8
_MOST_NARROWINGS = 4


def backend(
    module: fx.GraphModule, examples: Sequence[Any], mode: str | None = None, options: Any = None
) -> "CompiledGraph":
    """The backend that `torch.compile` finds under the name "firebrick". It ignores `mode`."""
    if options:
        raise ValueError(f"The firebrick backend takes no options, and was given {list(options)}.")
    warn_of_untested_torch()
    return CompiledGraph(module)


trace_recurrent_layers_for(backend)


class CompiledGraph:
    """Gives what the graph gives, from compiled code where that is possible."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, self._has_warned, self._is_eager = module, False, False
        self._programs: list[Specialisation] = []
        self._by_values = Recent()  # the programs that are ready for them
        self._refused: set[tuple[bool, bool]] = set()
        try:
            self._interface = Interface(module)
            self._history = History(self._interface.variables)
        except Exception as error:
            self._give_up(error)

    def __call__(self, *args: Any) -> Any:
        doubt = None
        try:
            if not self._is_eager and (outputs := self._run(args)) is not None:
                STATS.forward_calls += 1
                return outputs
        except FailedCheckError:
            doubt = "compiled code has rejected data that eager torch takes."
        except EagerError as error:
            doubt = f"the comparison with eager torch fails with {error}"
        STATS.eager_calls += 1
        outputs = self._module(*args)  # bad data gets torch's own error
        if doubt:
            self._give_up(UnsupportedError(doubt))
        return outputs

    def _run(self, given: tuple[Any, ...]) -> Sequence[Any] | None:
        """None if the call has to run in eager."""
        if dispatch_mode_count() or in_forward_mode() or in_func_transform():
            self._warn("a dispatch mode, a torch.func transform or forward mode is active.")
        elif (args := self._interface.completed(given)) is None:
            self._warn("a tensor that dynamo takes as fixed has changed its shape or type.")
        else:
            variables = self._interface.variables
            values = tuple([variable.read(args) for variable in variables]) if variables else ()
            if not (program := self._by_values.get(values) or self._ready(args, values)):
                return None
            if not (program.mutated and _overlap(args, program.mutated)):
                return program.run(args, values)
            self._warn("it writes to an input that shares memory with another.")
        return None

    @exclusive()
    def _ready(self, args: Sequence[Any], values: Values) -> Specialisation | None:
        """A program for this call that has been checked, or None if the call runs in eager."""
        try:
            leaders = self._history.leaders
            self._history.add(values)
            if self._history.leaders != leaders:  # a refusal may have been due to a tie
                self._refused.clear()
            program = next((each for each in self._programs if each.takes(values)), None)
            if not program and len(self._programs) >= MOST_PROGRAMS:
                self._warn(
                    f"it needs more than {MOST_PROGRAMS} programs for its sizes and numbers."
                )
                return None
            program = program or self._compiled(args, values)
            program.check(args, values)
        except (EagerError, FailedCheckError):  # the call's data may be at fault
            raise
        except Exception as error:
            self._give_up(error)
            return None
        self._by_values.keep(values, program)
        return program

    def _compiled(self, args: Sequence[Any], values: Values) -> Specialisation:
        """With as much left free as the graph allows."""
        if not all(is_plain(each) for each in args if isinstance(each, Tensor)):
            raise UnsupportedError("it takes a tensor that is not on the CPU, or is a subclass.")
        *freer, (_, fixed) = self._choices(values)
        for freedom, ranges in freer:
            try:
                return self._added(args, values, ranges)
            except Exception as error:
                _log.info("A graph is not compiled for the ranges %s: %s", ranges, error)
                self._refused.add(freedom)
        return self._added(args, values, fixed)

    def _choices(self, values: Values) -> Iterator[tuple[tuple[bool, bool], Ranges]]:
        found = {
            self._history.ranges(values, sizes=sizes, numbers=numbers): (sizes, numbers)
            for sizes, numbers in [(True, True), (True, False), (False, True), (False, False)]
        }
        choices = sorted(((freedom, ranges) for ranges, freedom in found.items()), reverse=True)
        return (each for each in choices if each[0] not in self._refused)

    def _added(self, args: Sequence[Any], values: Values, ranges: Ranges) -> Specialisation:
        for attempts_left in reversed(range(_MOST_NARROWINGS)):
            try:
                program = Specialisation(self._interface, args, values, ranges, self._give_up)
                break
            except FreeSizeError as error:
                narrowed = Ranges(ranges.narrowed(error.ranges, values))
                if narrowed == ranges or not attempts_left:
                    raise
                ranges = narrowed
        # Larger bounds replace smaller ones, whose memory can then go.
        others = [each for each in self._programs if not program.supersedes(each)]
        self._programs, self._by_values = [*others, program], Recent()
        return program

    def _give_up(self, error: Exception) -> None:
        self._is_eager, self._programs, self._by_values = True, [], Recent()
        is_ours = isinstance(error, FirebrickError)
        self._warn(str(error) if is_ours else f"{type(error).__name__}: {error}")
        _log.debug("The cause", exc_info=error)

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            STATS.reasons.append(reason)
            _log.warning("A graph of torch.compile's runs in eager torch: %s", reason)


def _overlap(args: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether a written tensor may share memory with another. Dynamo has no guard for that."""
    starts = [x.untyped_storage().data_ptr() if isinstance(x, Tensor) else 0 for x in args]
    for number in written:
        if starts[number] and starts.count(starts[number]) > 1:
            first, last = _extent(args[number])
            others = (x for n, x in enumerate(args) if n != number and starts[n] == starts[number])
            if any(start < last and first < stop for start, stop in map(_extent, others)):
                return True
    return False


def _extent(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span_of(tensor) * tensor.itemsize
