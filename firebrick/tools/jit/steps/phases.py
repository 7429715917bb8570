"""Reads a traced step as objectives: each is some backward passes, a clip, and then updates."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import fx

from firebrick.export.trace.argument_writes import memory_of
from firebrick.export.trace.tracer import written_arguments
from firebrick.runtime.errors import UnsupportedError
from firebrick.tools.jit.steps.events import Event
from firebrick.tools.jit.steps.trace import Trace


@dataclass(eq=False)
class Phase:
    backwards: list[Event] = field(default_factory=list)
    clips: list[Event] = field(default_factory=list)
    steps: list[Event] = field(default_factory=list)
    parameters: set[int] = field(default_factory=set)  # the ids of those that it trains
    clip_norm: float | None = None

    @property
    def optimizers(self) -> list[Any]:
        return [event.subject for event in self.steps]


def refuse(reason: str) -> NoReturn:
    raise UnsupportedError(f"This step cannot be saved as a brick: {reason}")


def phases_of(trace: Trace) -> list[Phase]:
    """Raises UnsupportedError if the step does more than its objectives would."""
    events, phases = trace.context.events, [Phase()]
    if events.why_eager:
        refuse(events.why_eager)
    for event in events:
        if event.kind == "backward" and phases[-1].steps:
            phases.append(Phase())
        lists = {
            "backward": phases[-1].backwards,
            "clip": phases[-1].clips,
            "step": phases[-1].steps,
        }
        lists.get(event.kind, []).append(event)
    for phase in phases:
        _complete(phase)
    optimizers = [each for phase in phases for each in phase.optimizers]
    if len(set(optimizers)) < len(optimizers):
        refuse("one optimizer steps twice in it. Put jit on a function that makes one update.")
    _require_own_gradients(events, phases)
    _require_no_other_writes(trace, phases)
    _require_current_weights(trace, phases)
    return phases


def _complete(phase: Phase) -> None:
    if not phase.backwards or not phase.steps:
        refuse("each backward() in it must be followed by an optimizer's step(), and the reverse.")
    if not all(event.subject.root for event in phase.backwards):
        refuse("it gives backward() a gradient, several tensors or `inputs`.")
    listed = {id(p) for x in phase.optimizers for group in x.param_groups for p in group["params"]}
    phase.parameters = listed & {p for event in phase.backwards for p in event.subject.reached}
    for clip in phase.clips:
        parameters, limit, order = clip.subject
        is_last = phase.backwards[-1].stop <= clip.start and clip.stop <= phase.steps[0].start
        if len(phase.clips) > 1 or not is_last or order != 2 or parameters != phase.parameters:
            refuse(
                "a brick clips once, before the update, by the 2-norm of all the gradients that "
                "the update uses. This clip_grad_norm_ does something else."
            )
        phase.clip_norm = None if limit == float("inf") else limit


def _require_own_gradients(events: Sequence[Event], phases: list[Phase]) -> None:
    """Each update must get all of its own backward passes, and no others. Two calls show that."""
    cleared = {id(p) for event in events if event.kind == "zero_grad" for p in event.subject}
    added: dict[int, list[Event]] = defaultdict(list)
    for _ in range(2):
        for p in added.keys() - cleared:  # the caller clears these
            added[p].clear()
        for event in events:
            for p in event.subject.reached if event.kind == "backward" else ():
                added[p].append(event)
            for parameter in event.subject if event.kind == "zero_grad" else ():
                added[id(parameter)].clear()
            for phase in (each for each in phases if event is each.steps[0]):
                for p in phase.parameters:
                    if added[p] != [x for x in phase.backwards if p in x.subject.reached]:
                        refuse(
                            "an update uses other gradients than those of the backward passes just "
                            "before it. Call zero_grad() directly before those."
                        )


def _require_no_other_writes(trace: Trace, phases: list[Phase]) -> None:
    context, nodes = trace.context, trace.nodes
    buffers = {id(each) for each in trace.modules.buffers()}
    slots = {slot.node: slot for slot in context.state.slots}
    known = {node for event in context.events for node in nodes[event.start : event.stop]}
    gradients = {n for x in phases for e in x.backwards for n in nodes[e.start : e.stop]}
    gradients |= {slot.node for slot in context.gradients.old.slots}
    forward, start = set[fx.Node](), 0
    for phase in phases:
        forward.update(nodes[start : phase.backwards[-1].start])
        start = phase.steps[-1].stop
    for event in (each for each in context.events if each.kind == "assignment"):
        refuse(f"it assigns to {event.subject}.")
    for position, node in enumerate(nodes):
        for memory in map(memory_of, () if node in known else written_arguments(node)):
            where = node.meta["location"]
            if memory in gradients:
                if position < start:
                    refuse(f"it changes a gradient, other than by clip_grad_norm_.\n  at {where}")
            elif (slot := slots.get(memory)) and not (id(slot.real) in buffers and node in forward):
                refuse(
                    f"it changes {slot.name} outside the model's forward pass and the optimizer. "
                    f"For a moving average, see Objective's average_decay.\n  at {where}"
                )


def _require_current_weights(trace: Trace, phases: list[Phase]) -> None:
    """A later objective runs the function again, and then sees the earlier updates throughout."""
    positions = {node: position for position, node in enumerate(trace.nodes)}
    for number, phase in enumerate(phases):
        ancestors = list(_ancestors([event.subject.root for event in phase.backwards]))
        for earlier in phases[:number]:
            slots = [trace.context.state.by_real[p] for p in earlier.parameters]
            updated = {slot.node: slot.name for slot in slots}
            for node in (x for x in ancestors if positions[x] < earlier.steps[0].start):
                for source in filter(updated.__contains__, node.all_input_nodes):
                    refuse(f"a later loss uses {updated[source]} as it was before its update.")


def _ancestors(roots: list[fx.Node]) -> Iterator[fx.Node]:
    seen: dict[fx.Node, None] = {}
    while roots:
        if (node := roots.pop()) not in seen:
            seen[node] = None
            roots += node.all_input_nodes
    return iter(seen)
