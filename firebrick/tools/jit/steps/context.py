"""The parts of one trace of a step, for the stand-ins that add to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firebrick.export.python_state.places import SCALARS
from firebrick.export.symbolic.nodes import SYMBOLIC
from firebrick.export.torch_compat import FakeTensor
from firebrick.export.trace.seeded import ValueOf
from firebrick.tools.jit.steps.events import Events
from firebrick.tools.jit.steps.gradients import Gradients, Spares
from firebrick.tools.jit.steps.mode import StandIns
from firebrick.tools.jit.steps.numbers import NUMBERS, Freedom, Numbers, StepNumber
from firebrick.tools.jit.steps.state import State
from firebrick.tools.jit.steps.structure import flatten, unflatten
from firebrick.tools.jit.steps.tape import Phase, Tape, Value
from firebrick.tools.jit.steps.variables import Reach

_CONSTANTS = (*SCALARS, *NUMBERS, torch.dtype, torch.device)


class Context:
    """Make it inside the trace."""

    def __init__(
        self, tape: Tape, reach: Reach, freedom: Freedom, spares: Spares, value_of: ValueOf
    ) -> None:
        self.tape, self._reach = tape, reach
        self.state = State(tape, reach.names)
        self.events = Events(self.state.recorder.graph)
        self.numbers = Numbers(tape, freedom, self.state.add_input)
        self.gradients = Gradients(tape, self.state, spares)
        self.mode = StandIns(self.state, self.gradients, self.numbers, value_of, self.events)
        self.late: set[int] = set()  # optimizers whose settings depend on the program's results
        self.before_finishing: list[Callable[[], None]] = []

    def phase_of(self, optimizer: Any) -> Phase:
        """When a use of the optimizer, or of its scheduler, can take place."""
        is_late = id(optimizer) in self.late or any(x is optimizer for x in self.events.eager)
        return Phase.LATE if is_late else Phase.EARLY

    def on_tape(self, value: Any, what: str = "", *, finished: bool = True) -> Value:
        """Rebuilds a traced value on each step. Unless `finished`, it is taken as it is now."""
        structure = flatten(value, leaves := list[Any]())
        operands = [self._leaf(leaf, what or "a value", finished) for leaf in leaves]
        return self.tape.record(_rebuilt, structure, *operands)

    def _leaf(self, leaf: Any, what: str, finished: bool) -> Any:
        if type(leaf) is StepNumber or isinstance(leaf, SYMBOLIC):
            return self.numbers.on_tape(leaf)
        if isinstance(leaf := self.state.real(leaf), FakeTensor):
            if finished:
                self.gradients.require_finished(leaf, what)
            return self.state.add_output(leaf if finished else leaf.detach().clone())
        if id(leaf) in self.state.located:
            return self.state.located[id(leaf)][1]
        if not isinstance(leaf, (*_CONSTANTS, Tensor)) and not self._reach.holds(leaf):
            self.tape.refuse(f"{what} holds a new {type(leaf).__name__}, which it cannot make.")
        return leaf


def _rebuilt(structure: Any, *leaves: Any) -> Any:
    return leaves[0] if structure is None else unflatten(structure, iter(leaves))
