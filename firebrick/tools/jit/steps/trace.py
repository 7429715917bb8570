"""Traces a whole training function: its ops into one graph, and the rest onto a tape."""

import operator
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from firebrick.compile.lowering.graph import is_primitive
from firebrick.export.capture.call import Call
from firebrick.export.capture.capture import Capture, Signature
from firebrick.export.capture.data_dependent import guarding_values
from firebrick.export.capture.side_effects import clear_caches_of
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.overrides.table import traceable
from firebrick.export.program import FlatProgram, flatten_capture
from firebrick.export.python_state.entropy import noting_entropy
from firebrick.export.python_state.outside import Outside
from firebrick.export.python_state.places import MISSING, SCALARS
from firebrick.export.source_location import SourceLocator, location_of_error
from firebrick.export.symbolic.formulas import value_at
from firebrick.export.symbolic.questions import Inquiry, inquiring
from firebrick.export.torch_compat import version_of
from firebrick.export.trace.aliasing import DataAssignments, Sharing
from firebrick.export.trace.argument_writes import memory_of
from firebrick.export.trace.size_numbers import sizes_as_numbers
from firebrick.export.trace.tracer import (
    functional,
    placeholders,
    trace,
    view_base,
    written_arguments,
)
from firebrick.runtime.errors import BuildError, FirebrickError, UnsupportedError
from firebrick.tools.jit.steps.context import Context
from firebrick.tools.jit.steps.draws import drawing_on_host
from firebrick.tools.jit.steps.effects import refusing_effects
from firebrick.tools.jit.steps.example import Example
from firebrick.tools.jit.steps.gradients import Spares
from firebrick.tools.jit.steps.mode import CLIP
from firebrick.tools.jit.steps.numbers import Freedom
from firebrick.tools.jit.steps.optimizers import OptimizerStandIn, SchedulerStandIn, standing_in
from firebrick.tools.jit.steps.scaler import ScalerStandIn
from firebrick.tools.jit.steps.state import untraced
from firebrick.tools.jit.steps.structure import flatten, is_batch, unflatten
from firebrick.tools.jit.steps.tape import ARGUMENTS, SIZES, Phase, Tape
from firebrick.tools.jit.steps.variables import FOLLOWED, Variable, can_vary, changes_in

# Looking one of these up gives a new object each time.
_MADE_ANEW = (MethodType, torch.device, range, slice)


class NewVariables(Exception):
    """The function replaces a number or a tensor that this trace took for a constant."""


class Trace:
    """One attempt. `varying` has the identities of the known variables, and gets any new ones."""

    context: Context

    def __init__(
        self, example: Example, varying: set[Hashable], spares: Spares, freedom: Freedom
    ) -> None:
        self.example, self._varying = example, varying
        self._spares, self._freedom = spares, freedom
        self.tape, self.reach = Tape(), example.reach()
        self._is_batch = list(map(is_batch, example.leaves))
        self.variables: set[Hashable] = set()  # those that the tape reads
        self.written: list[Variable] = []
        self.inquiry = Inquiry([], [])
        self.modes = {module: module.training for module in self.reach.modules}
        self.autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")

    def flat(self, call: Call, diagnostics: Diagnostics) -> FlatProgram | None:
        """None if there are diagnostics. The function's state is left as it was."""
        module, arguments = self._module(call, diagnostics), call.arguments
        if module is None:
            return None
        state, tape = self.context.state, self.tape
        for fact in (*self.inquiry.branches, *self.inquiry.doubts):
            tape.expect(tape.record(value_at, fact, SIZES), True, f"whether {fact}")
        self._check_graph(module.graph)
        first = placeholders(module.graph)
        # The capture's order is the state, the key and then the inputs.
        for slot in state.slots:
            first[0].prepend(slot.node)
        last = first[len(arguments.leaves)]
        for _, node in reversed(state.inputs):
            last.append(node)
        signature = Signature(arguments.trees, list(arguments.leaves), dims=arguments.dims)
        signature.input_names += [f"input{number}" for number in range(len(state.inputs))]
        signature.output_names = [f"output{number}" for number in range(len(state.outputs))]
        names = [f"state{number}" for number in range(len(state.slots))]
        with inquiring(arguments.dims), torch.autocast("cpu", enabled=False):
            captured = Capture(functional(module), signature, names, [])
            flat = flatten_capture(captured, is_primitive, {}, diagnostics, commits=True)
        trains = any(event.kind == "backward" for event in self.context.events)
        if not flat:
            return None
        pairs = zip(names, state.slots, strict=True)
        self.changed = [x for name, x in pairs if name in flat.writes and x.real is not None]
        new = (name for name, slot in zip(names, state.slots, strict=True) if slot.is_new)
        disposable = tuple(name for name in new if name in flat.writes)
        return replace(
            flat, controls=len(state.inputs), holds_backward=trains, disposable=disposable
        )

    def _module(self, call: Call, diagnostics: Diagnostics) -> fx.GraphModule | None:
        dims, before = call.arguments.dims, len(diagnostics)
        examples = [torch.zeros(2, dtype=torch.int64), *call.arguments.traced()]
        self.modules = nn.ModuleList(self.reach.modules)
        locate, outside, detours = SourceLocator(self.modules), Outside(), self.inquiry
        for scaler in self.reach.of_type(GradScaler):
            scaler.scale(torch.zeros(()))  # it makes its tensors on first use
        try:
            with inquiring(dims, [dim["example"] for dim in dims]) as self.inquiry:
                self.inquiry.in_plain_ops, self.inquiry.locate = detours.in_plain_ops, locate
                run = partial(self._run, call, diagnostics, locate, outside)
                module = trace(run, examples, locate)
        except NewVariables:
            raise
        except Exception as error:
            if refusal := self.tape.refusal or self.inquiry.refusal or _taken(outside):
                raise refusal from None
            if len(diagnostics) > before:  # it then ran on made-up values
                return None
            if isinstance(error, FirebrickError):
                raise
            where = location_of_error(error)
            raise BuildError(f"its trace fails with {error!r}\n  at {where}") from error
        finally:
            self.reach.snapshot.restore()
            if hasattr(self, "context"):
                self.context.numbers.is_over = True
        if refusal := self.tape.refusal or self.inquiry.refusal or _taken(outside):
            raise refusal
        return module if len(diagnostics) == before else None

    def _run(
        self,
        call: Call,
        diagnostics: Diagnostics,
        locate: Any,
        outside: Outside,
        _: Tensor,
        *batch: Tensor,
    ) -> list[Tensor]:
        tape, reach, flags = self.tape, self.reach, _torchs_flags()
        with ExitStack() as stack:
            enter = stack.enter_context
            enter(DataAssignments(batch))
            enter(traceable(self.modules))
            value_of = enter(guarding_values(diagnostics, locate))
            enter(sizes_as_numbers(self.inquiry, [self.example.function, *reach.modules]))
            self.context = context = Context(tape, reach, self._freedom, self._spares, value_of)
            context.numbers.sizes = tuple(self.inquiry.call)
            enter(drawing_on_host(tape, context.state.add_input, value_of, reach.generators))
            self._bring_in_variables(enter(context.numbers.in_python(context.mode.item)))
            with untraced():
                start = reach.snapshot.again({})
            enter(self._standing_in(outside, start))
            enter(context.mode.active())
            call.arguments.call(self._call, batch)
            for check in context.before_finishing:
                check()
        context.numbers.is_over = True
        if _torchs_flags() != flags:
            torch.set_grad_enabled(flags[0])
            torch.set_default_dtype(flags[1])
            tape.refuse("it leaves torch's grad mode or default dtype changed.")
        self.result = context.on_tape(self._returned, "its result")
        self._record_writes(start)
        context.gradients.finish()
        context.state.finish()
        finals = [x.fake if x.final is None else x.final for x in context.state.slots]
        sharing = Sharing()
        names = {str(number): slot.name for number, slot in enumerate(context.state.slots)}
        sharing.add_ties(dict(zip(names, finals, strict=True)))
        for pair in sorted(sharing.tied):
            first, second = (names.get(key, key) for key in pair)
            tape.refuse(f"it leaves {first} and {second} over the same memory. Use copy_().")
        del self._returned
        return [*context.state.outputs, *finals]

    def _call(self, *batch: Tensor) -> None:
        supply, versions = iter(batch), list(map(version_of, batch))
        leaves = [
            next(supply) if self._is_batch[position] else self._argument(position, leaf)
            for position, leaf in enumerate(self.example.leaves)
        ]
        args, kwargs = unflatten(self.example.structure, iter(leaves))
        with refusing_effects(self.tape.refuse, {CLIP: self.context.mode.on_clip}):
            self._returned = self.example.function(*args, **kwargs)
        structure = flatten((args, kwargs), after := list[Any]())
        if structure != self.example.structure or any(map(operator.is_not, after, leaves)):
            self.tape.refuse("it changes a list or dict among its arguments.")
        if versions != list(map(version_of, batch)) or any(x.requires_grad for x in batch):
            self.tape.refuse("it changes an argument in place, or makes one need a gradient.")

    def _argument(self, position: int, leaf: Any) -> Any:
        value, name = self.tape.record(operator.getitem, ARGUMENTS, position), "an argument"
        self.tape.mark(value, position)
        if isinstance(leaf, SCALARS) or (can_vary(leaf) and not isinstance(leaf, Tensor)):
            return self.context.numbers.read(value, leaf, name)
        same = operator.eq if isinstance(leaf, _MADE_ANEW) else operator.is_
        self.tape.expect(self.tape.record(same, value, leaf), True, name)
        return leaf

    def _bring_in_variables(self, replacements: dict[int, Any]) -> None:
        context, tape = self.context, self.tape
        for variable, value in list(self.reach.variables()):
            if id(value) in replacements:
                variable.set(replacements[id(value)])
            # Several functions' places can hold one global.
            elif variable.identity in self._varying and can_vary(value) and variable.get() is value:
                self.variables.add(variable.identity)
                if isinstance(value, Tensor):
                    variable.set(
                        context.state.locate(variable.get, variable.name, variable.identity)
                    )
                else:
                    read = tape.mark(tape.record(variable.get), variable.identity)
                    variable.set(context.numbers.read(read, value, variable.name))

    @contextmanager
    def _standing_in(self, outside: Outside, start: Any) -> Iterator[None]:
        context, tape = self.context, self.tape
        stand_ins: list[Any] = [OptimizerStandIn(context, x) for x in self.reach.of_type(Optimizer)]
        stand_ins += [SchedulerStandIn(context, x) for x in self.reach.of_type(LRScheduler)]
        for scaler in self.reach.of_type(GradScaler):
            tape.expect(tape.record(scaler.is_enabled), scaler.is_enabled(), "the GradScaler")
            stand_ins += [ScalerStandIn(context, scaler)] if scaler.is_enabled() else []
        places = {
            place: {key: value for key, value in contents.items() if not _is_followed(value)}
            for place, contents in start.contents.items()
            if start.reaches_outside
        }
        with ExitStack() as stack:
            stack.enter_context(noting_entropy(outside))
            stack.enter_context(outside.standing_in(places))
            for stand_in in stand_ins:
                stack.enter_context(standing_in(stand_in))
            yield

    def _record_writes(self, start: Any) -> None:
        with untraced():
            changes = [(variable, old, variable.get()) for variable, old in changes_in(start)]
        is_stale = False
        for variable, old, new in changes:
            is_tensor = isinstance(new, Tensor) and not isinstance(new, nn.Parameter)
            is_item = variable.place.kind == "items" and isinstance(variable.place.container, list)
            is_place = variable.place.kind == "names" or (is_item and old is not MISSING)
            if not is_place or not (is_tensor or can_vary(new) or isinstance(new, SCALARS)):
                self.tape.refuse(
                    f"it changes {variable.name} in Python, which a compiled step would not do. "
                    "Return the value, and do that outside."
                )
            if variable.identity not in self._varying and (is_tensor or can_vary(new)):
                self._varying.add(variable.identity)
                is_stale |= can_vary(old)
            self.written.append(variable)
            value = self.context.on_tape(new, variable.name)
            self.tape.record(variable.set, value, phase=Phase.LATE)
        if is_stale:
            raise NewVariables

    def _check_graph(self, graph: fx.Graph) -> None:
        self.nodes = nodes = list(graph.nodes)
        context = self.context
        clear_caches_of(context.state.recorder)
        batch = placeholders(graph)[1 : 1 + sum(self._is_batch)]
        for node in nodes:
            if any(memory_of(each) in batch for each in written_arguments(node)):
                self.tape.refuse("it changes an argument in place.")  # through its .data
            if node.op == "get_attr" and (name := self.reach.names.get(id(node.meta["val"]))):
                self.tape.refuse(f"{name} reaches an op by a way that the trace cannot follow.")
        if context.gradients.are_settled:
            own = {slot.node for slot in context.state.slots}
            used = (
                x for node in nodes[context.events.settled_at : -1] for x in node.all_input_nodes
            )
            returned = map(context.state.recorder.node_of, context.state.outputs)
            if not own.isdisjoint(map(view_base, filter(None, (*used, *returned)))):
                self.tape.refuse(context.events.why_settled)


def _is_followed(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_followed, value))
    return isinstance(value.__self__ if isinstance(value, MethodType) else value, FOLLOWED)


def _taken(outside: Outside) -> UnsupportedError | None:
    for use in outside.uses:
        return UnsupportedError(f"it reads {use.name}. Pass that in.\n  at {use.location}")
    return None


def _torchs_flags() -> tuple[bool, torch.dtype]:
    return torch.is_grad_enabled(), torch.get_default_dtype()
