"""Traces one call of the model, and its backward pass, into a functional ATen graph."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from firebrick.export.capture.branches import Traced, check_branches, refusal_of_branch
from firebrick.export.capture.call import Call, describe_type
from firebrick.export.capture.data_dependent import first_line, guarding_values
from firebrick.export.capture.settling import (
    Assignments,
    Outcome,
    TracedCall,
    assignments_of,
    contents_with,
)
from firebrick.export.capture.side_effects import (
    check_outside,
    check_side_effects,
    clear_caches_of,
    refuse_taken,
)
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.exclusion import exclusive
from firebrick.export.overrides.grouped_weights import ExplicitOps
from firebrick.export.overrides.table import traceable
from firebrick.export.python_state.outside import Outside
from firebrick.export.pytrees import Arguments, flatten
from firebrick.export.replica import Change, ModelTensors, Replica
from firebrick.export.source_location import SourceLocation, SourceLocator, location_of_error
from firebrick.export.symbolic.formulas import negated
from firebrick.export.symbolic.questions import Inquiry, inquiring
from firebrick.export.symbolic.ranges import FreeSizeError, needing
from firebrick.export.torch_compat import FakeTensor
from firebrick.export.torch_versions import warn_of_untested_torch
from firebrick.export.trace.aliasing import DataAssignments
from firebrick.export.trace.recorder import Recorder, current_tracer
from firebrick.export.trace.rng import counter_randomness
from firebrick.export.trace.size_numbers import sizes_as_numbers
from firebrick.export.trace.tracer import (
    functional,
    outputs,
    placeholders,
    trace,
    view_base,
    written_arguments,
)
from firebrick.runtime.errors import BuildError, FirebrickError
from firebrick.runtime.manifest import FreeDim, Tree

_RECENT = 32  # about as many questions as one op asks


@dataclass
class Signature:
    arguments: dict[str, Tree]
    input_names: list[str]
    result: Tree = field(default_factory=dict)
    output_names: list[str] = field(default_factory=list)
    dims: list[FreeDim] = field(default_factory=list)


@dataclass
class Capture:
    """One traced call, as a functional graph.

    The graph takes the state, the random key and the inputs. If the call scales its loss, the key's
    third element holds the scale. It returns the outputs, the gradients, and then the state as the
    call leaves it.
    """

    module: fx.GraphModule
    signature: Signature
    state: list[str]
    gradients: list[str]
    # The Python state that it changes; a brick does not.
    python_changes: list[str] = field(default_factory=list)
    reads_outside: bool = False  # it reads a clock or a counter, but no result depends on that


@exclusive()
def capture(tensors: ModelTensors, call: Call, diagnostics: Diagnostics) -> Capture | None:
    """Traces the call.

    What cannot be compiled goes into `diagnostics`. Returns None if tracing could not continue past
    it.
    """
    warn_of_untested_torch()
    before, run = len(diagnostics), _Run(tensors, call, diagnostics)
    try:
        module, outside = run.trace(), run.outside
        if not _check_constants(module, tensors, call.arguments.tensors(), diagnostics):
            return None
        tensors.sharing.trained.update(run.differentiated)
        _check_sharing(module, tensors, diagnostics)
        refuse_taken(outside.first("stream", "entropy"), diagnostics)
        if len(diagnostics) == before:
            if (run.changes or tensors.python_writers) and run.stands_for_eager():
                first_outcome = run.traced(), run.assignments
                tensors.retraceable[id(call)] = TracedCall(first_outcome, run.after)
            check_side_effects(tensors, call, run.changes, diagnostics)
        if len(diagnostics) == before:
            check_outside(tensors, call, outside, run.seeded, diagnostics)
        with inquiring(call.arguments.dims):
            if len(diagnostics) == before and (run.inquiry.branches or run.inquiry.doubts):
                check_branches(run.traced(), run.inquiry, call.arguments, tensors, run.again)
            module = functional(module)
        if call.scales_loss:
            first = len(run.signature.output_names)
            _hoist(outputs(module.graph)[first : first + len(run.differentiated)])
        names, changed = list(tensors.by_name), [change.name for change in run.changes]
        return Capture(
            module, run.signature, names, run.differentiated, changed, bool(outside.uses)
        )
    except Exception as error:
        if taken := run.outside.first("stream") or run.outside.first("counter"):
            refuse_taken(taken, diagnostics)
        elif isinstance(error, FreeSizeError) and len(diagnostics) > before:
            pass
        elif isinstance(error, FirebrickError):
            raise
        elif refusal := run.inquiry.refusal or _blamed(error, run.inquiry):
            raise refusal from error
        elif isinstance(error, NotImplementedError):
            diagnostics.add(location_of_error(error), first_line(error))
        # After a diagnostic the trace ran on made-up values, so its error says nothing new.
        elif len(diagnostics) == before:
            raise BuildError(
                f"Tracing {call.name} failed with {type(error).__name__}: {error}\n"
                f"  at {location_of_error(error)}"
            ) from error
    return None


class _Run:
    """One trace of a call, and what it finds out."""

    def __init__(self, tensors: ModelTensors, call: Call, diagnostics: Diagnostics) -> None:
        self._tensors, self._call, self._diagnostics = tensors, call, diagnostics
        arguments = call.arguments
        self.signature = Signature(arguments.trees, list(arguments.leaves), dims=arguments.dims)
        self.differentiated: list[str] = []
        self.changes: list[Change] = []
        self.assignments: Assignments | None = None
        self._earlier: Assignments = frozenset()
        self.seeded: list[int] = []
        self.outside, self.inquiry = Outside(), Inquiry([], [])
        self._recorders: list[Recorder] = []

    def trace(self, sizes: Sequence[int] | None = None) -> fx.GraphModule:
        """The model's questions about free sizes are answered as for `sizes`, or the bounds."""
        tensors, call = self._tensors, self._call
        self._locate = SourceLocator(tensors.model)
        key = torch.zeros(2 + call.scales_loss, dtype=torch.int64)
        examples = [*tensors.by_name.values(), key, *call.arguments.traced()]
        detours = self.inquiry.converts, self.inquiry.in_plain_ops
        try:
            with torch.inference_mode(False), inquiring(call.arguments.dims, sizes) as inquiry:
                self.inquiry, inquiry.locate = inquiry, self._locate
                inquiry.converts, inquiry.in_plain_ops = detours
                self._module = trace(self._run, examples, self._locate)
        except FreeSizeError as error:
            inquiry.refusal = inquiry.refusal or error
        finally:
            while self._recorders:
                clear_caches_of(self._recorders.pop())
        if inquiry.refusal and (inquiry.converts, inquiry.in_plain_ops) != detours:
            return self.trace(sizes)
        if inquiry.refusal:
            raise inquiry.refusal
        return self._module

    def traced(self) -> Traced:
        return Traced(
            self._module, self.signature.result, self.differentiated, self.inquiry.branches
        )

    def again(self, arguments: Arguments, sizes: Sequence[int]) -> Traced | None:
        """Another trace, for other sizes. None if that fails."""
        run = _Run(self._tensors, replace(self._call, arguments=arguments), found := Diagnostics())
        try:
            run.trace(sizes)
        except Exception:
            return None
        return None if found else run.traced()

    def stands_for_eager(self) -> bool:
        """Whether the trace took the example's path, and nothing but the model's state."""
        on_path = all(map(self.inquiry.holds_for_example, self.inquiry.branches))
        return on_path and not self.outside.uses and not self.seeded

    def after(self, earlier: Assignments) -> Outcome | None:
        """Another trace, once these attributes have been assigned. None if that fails."""
        run = _Run(self._tensors, self._call, found := Diagnostics())
        run._earlier = earlier
        try:
            run.trace()
        except Exception:
            return None
        return None if found or not run.stands_for_eager() else (run.traced(), run.assignments)

    def _run(self, *fakes: Tensor) -> list[Any]:
        tensors, call = self._tensors, self._call
        state = dict(zip(tensors.by_name, fakes, strict=False))
        key, *leaves = fakes[len(state) :]
        replica, functions = Replica(tensors, state), tensors.functions_behind(call)
        replica.carried = contents_with(self._earlier)
        self._recorders.append(current_tracer())
        with (
            DataAssignments(leaves),
            replica.active(training=call.training, function=functions) as model,
            ExplicitOps(tensors, replica.seen, state, rounds=not call.is_loss).if_needed(),
            traceable(model),
            guarding_values(self._diagnostics, self._locate) as value_of,
            counter_randomness(key, value_of) as draws,
            sizes_as_numbers(self.inquiry, [*functions, *model.modules()]),
            replica.watched(self.outside),
        ):
            scale = key[2].view(torch.float64).float() if call.scales_loss else 1.0
            inverse = 1 / scale
            result = call.run(model, leaves, scale)
        results: dict[str, Any] = {}
        self.signature.result = flatten(result, "output", results)
        self.signature.output_names = list(results)
        self.changes, self.seeded = replica.changes, draws.seeded
        self.assignments = assignments_of(replica)
        self.differentiated = [n for n in call.parameters or () if state[n].grad is not None]
        gradients: list[Any] = [state[name].grad for name in self.differentiated]
        if call.scales_loss:
            gradients = [gradient * inverse for gradient in gradients]
        final = replica.tensors()
        for name, new in final.items():
            _check_same_type(tensors.keys_of(name)[0], tensors.by_name[name], new)
        _note_sharing(tensors, replica, state)
        return [*map(torch.as_tensor, results.values()), *gradients, *final.values()]


def _blamed(error: Exception, inquiry: Inquiry) -> FreeSizeError | None:
    """The last answer that the example would not have got, as the likely cause of an error."""
    for fact in reversed(inquiry.branches):
        if not inquiry.holds_for_example(fact):
            return refusal_of_branch(fact, inquiry)
    for fact in reversed(inquiry.assumed[-_RECENT:]):
        if not inquiry.holds_for_example(fact):
            reason = f"The model fails unless {negated(fact)} ({first_line(error).rstrip('.')})"
            return needing(reason, location_of_error(error), negated(fact), inquiry.dims)
    return None


def _hoist(unscalings: Sequence[fx.Node]) -> None:
    """Moves each gradient's unscaling up next to its producer, so that the two can fuse."""
    for node in unscalings:
        max(node.all_input_nodes).append(node)


def _note_sharing(tensors: ModelTensors, replica: Replica, first: Mapping[str, Tensor]) -> None:
    for name in replica.untied:
        raise NotImplementedError(
            f"{' and '.join(tensors.keys_of(name))} start as one tensor, which a brick stores "
            "once, and the call binds them to different ones. Give each its own, with clone()."
        )
    final = replica.tensors()
    tensors.sharing.add_ties(final)
    tensors.sharing.rebound.update(name for name in final if final[name] is not first[name])
    tensors.sharing.held |= replica.held


def _check_sharing(module: fx.GraphModule, tensors: ModelTensors, diagnostics: Diagnostics) -> None:
    names = dict(zip(placeholders(module.graph), tensors.by_name, strict=False))
    bases = (view_base(each) for node in module.graph.nodes for each in written_arguments(node))
    tensors.sharing.written.update(names[base] for base in bases if base in names)
    for problem, *involved in tensors.sharing.problems():
        keys = (tensors.keys_of(name)[0] if name in tensors.by_name else name for name in involved)
        diagnostics.add(SourceLocation(), problem.format(*keys))


def _check_same_type(name: str, old: Tensor, new: Any) -> None:
    if describe_type(new) != describe_type(old):
        raise NotImplementedError(
            f"the call turns the buffer {name} from {describe_type(old)} into "
            f"{describe_type(new)}, and a brick's state has fixed shapes. If it is set only once, "
            "run the model before building."
        )


def _check_constants(
    module: fx.GraphModule,
    tensors: ModelTensors,
    inputs: Sequence[Tensor],
    diagnostics: Diagnostics,
) -> bool:
    """Reports constants that are not constant, such as a view of a weight or of the example.

    A tensor from outside the state is frozen into the brick. Returns False if the graph is of no
    further use.
    """
    advice = "Make it a buffer with register_buffer."
    varying = [
        ("the example itself is used, not the argument that stands for it.", t) for t in inputs
    ]
    varying += [
        (f"{name} is used through a tensor that shares its memory. Use the attribute itself.", t)
        for name, t in tensors.by_name.items()
    ]
    by_memory = {
        t.untyped_storage().data_ptr(): reason
        for reason, t in varying
        if t.numel() and not t.is_meta
    }
    for node in module.graph.nodes:
        location: SourceLocation = node.meta.get("location", SourceLocation()).of("")
        if node.op == "get_attr" and node.users:
            constant = operator.attrgetter(node.target)(module)
            if isinstance(constant, FakeTensor):
                diagnostics.add(
                    location,
                    "it uses a tensor that was kept from the body of a scan, or from an earlier "
                    "call. Return it in the carry or in y, or run the model before building.",
                )
                return False
            if isinstance(constant, Tensor) and (
                reason := by_memory.get(constant.untyped_storage().data_ptr())
            ):
                diagnostics.add(location, reason)
        if any(view_base(written).op == "get_attr" for written in written_arguments(node)):
            diagnostics.add(
                location, f"it changes a tensor that is not part of the state. {advice}"
            )
    return True
