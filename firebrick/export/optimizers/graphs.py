"""Writes a step's merged expressions as the two halves of a Rule."""

import math
import operator
from functools import partial, reduce
from typing import Any

import torch
from torch import fx

from firebrick.export.optimizers import expressions as ex
from firebrick.export.optimizers.expressions import Expression, Source
from firebrick.export.optimizers.numbers import kind_of
from firebrick.export.optimizers.operations import ITEM, is_pointwise
from firebrick.export.optimizers.paths import is_made_by_step
from firebrick.export.optimizers.rule import (
    MOMENT,
    Condition,
    Moment,
    Number,
    Rounding,
    Rule,
    Variant,
)
from firebrick.export.optimizers.stand_in import IMPLEMENTATIONS, Kind, Subject
from firebrick.export.optimizers.state import plain
from firebrick.export.optimizers.variants import Merged, Step
from firebrick.export.torch_compat import UncheckedGraph, aten, lazy_graph_module

_ROUNDINGS: dict[str, Rounding] = {"exp_avg": "signed", "momentum_buffer": "signed"}
_ROUNDINGS |= dict.fromkeys(("exp_avg_sq", "max_exp_avg_sq", "square_avg"), "positive")


def rule_of(subject: Subject, step: Step) -> Rule:
    kinds = subject.kinds
    coefficients = _coefficients(step.variants)
    values = [
        ex.where(used, ex.cast(x, torch.float64), ex.ZERO) for x, used in coefficients.items()
    ]
    # Without a coefficient, nothing could say that the step raises.
    values = values or [ex.ZERO]
    values[0] = ex.where(step.fails, ex.NAN, values[0])
    roots = [*values, *(x for each in step.written.values() for x in each)]
    keys = {source.key for source in ex.sources_of(roots) if source.place == "group"}
    keys |= {key for place, key in kinds if place == "group"}
    keys |= {each[0] for variant in step.variants for when in variant.when for each in when}
    hyperparameters = [_hyperparameter(subject, step, key) for key in sorted(keys)]
    attributes = [
        Number(key, _python_type(subject, place, key), None, _present(subject.optimizer, key))
        for place, key in kinds
        if place == "attribute"
    ]
    scalars = {
        slot[1]: kinds[slot] for slot in kinds if slot[0] == "state" and slot in step.written
    }
    scalars |= {key: Kind(int) for _, key in step.late.values()}
    flags = {slot[1]: entry for slot in kinds if (entry := subject.constants.get(slot))}
    flags |= {flag[1]: (slot[1], MOMENT) for slot, flag in step.late.items()}
    inputs = [Source("group", x.key, i) for x in hyperparameters for i in range(x.width or 1)]
    inputs += [Source("attribute", each.key) for each in attributes]
    inputs += [Source("state", key) for key in scalars]
    outputs = [
        step.written[x[:2]][x.position] if x[:2] in step.written else ex.scalar_input(x)
        for x in inputs
    ]
    inputs += [Source("exists", key) for _, key in step.moments]
    is_elementwise = _is_elementwise(subject, step)
    like_parameter = (subject.dtype, subject.shape)
    return Rule(
        optimizer=type(subject.optimizer).__name__,
        dtype=subject.dtype,
        shape=None if is_elementwise else subject.shape,
        hyperparameters=hyperparameters,
        fixed=_fixed(subject),
        attributes=attributes,
        scalars={key: kind.type for key, kind in scalars.items()},
        moments={
            slot[1]: Moment()
            if kinds[slot][1:] == like_parameter
            else Moment(kinds[slot].shape, kinds[slot].dtype)
            for slot in step.moments
        },
        scalar_graph=_graph(inputs, outputs + values),
        variants=[_variant(each, list(coefficients), is_elementwise) for each in step.variants],
        scalar_dtypes={key: kind.dtype for key, kind in scalars.items() if kind.dtype},
        flags=flags,
        is_constructed=subject.constructs,
    )


def _present(optimizer: torch.optim.Optimizer, name: str) -> Any:
    return plain(vars(optimizer).get(name, math.nan))


def _python_type(subject: Subject, place: str, key: str) -> Any:
    kind = subject.kinds[place, key].type
    return float if kind is torch.Tensor else kind


def _hyperparameter(subject: Subject, step: Step, key: str) -> Number:
    value, slot = subject.settings.get(key), ("group", key)
    width = len(value) if isinstance(value, tuple | list) else None
    if slot not in subject.kinds:
        is_switch = kind_of(value) is bool
        return Number(key, bool if is_switch else float, width)
    first = math.nan if is_made_by_step(subject, slot) else plain(subject.optimizer.defaults[key])
    return Number(key, _python_type(subject, *slot), width, first)


def _fixed(subject: Subject) -> dict[str, Any]:
    keys = sorted(subject.read & subject.settings.keys() - set(IMPLEMENTATIONS))
    return {key: plain(subject.settings[key]) for key in keys if subject.numbers(key) is None}


def _is_elementwise(subject: Subject, step: Step) -> bool:
    like_parameter = (subject.dtype, subject.shape)
    if any(subject.kinds[slot][1:] != like_parameter for slot in step.moments):
        return False
    every = ex.in_order(x for variant in step.variants for x in variant.results)
    return all(
        is_pointwise(x.op) and x.op != ITEM and x.shape in ((), subject.shape) for x in every
    )


def _holds(condition: Condition) -> Expression:
    key, position, symbol, value = condition
    return ex.compare(symbol, ex.scalar_input(Source("group", key, position)), ex.constant(value))


def _coefficients(variants: list[Merged]) -> dict[Expression, Expression]:
    """Each scalar that the tensor half takes, and the condition under which it affects a result."""
    found: dict[Expression, list[Expression]] = {}
    for number, variant in enumerate(variants):
        used = dict.fromkeys(variant.results, ex.TRUE)
        order = [x for x in ex.in_order(variant.results) if not x.is_scalar]
        for x in reversed(order):
            needs = [used[x]] * len(x.operands)
            if x.op is ex.WHERE and x.args[0].op is ex.COEFFICIENT:
                condition = x.args[0].args[0]
                needs[1:] = ex.both(used[x], condition), ex.both(used[x], ex.negation(condition))
            for operand, need in zip(x.operands, needs, strict=True):
                used[operand] = ex.either(used.get(operand, ex.FALSE), need)
        for x in order:
            if x.op is ex.COEFFICIENT and x.args[0].op is not ex.CONSTANT:
                found.setdefault(x.args[0], [ex.FALSE] * len(variants))[number] = used[x.args[0]]
    applies = [
        reduce(ex.either, (reduce(ex.both, map(_holds, when), ex.TRUE) for when in variant.when))
        for variant in variants
    ]
    return {
        x: uses[0] if len(set(uses)) == 1 else reduce(ex.either, map(ex.both, applies, uses))
        for x, uses in found.items()
    }


def _variant(merged: Merged, coefficients: list[Expression], is_elementwise: bool) -> Variant:
    inputs = [Source("coefficients"), Source("gradient"), Source("weight")]
    inputs += [Source("state", key) for key in merged.moments]
    # A centred variance is a difference of moments, which rounding could make negative.
    can_round = is_elementwise and "grad_avg" not in merged.moments
    roundings: dict[str, Rounding] = {
        key: _ROUNDINGS.get(key, "never") if can_round else "never" for key in merged.moments
    }
    graph_of = partial(_graph, inputs, coefficients=coefficients, is_elementwise=is_elementwise)
    kept = 1 + len(merged.moments)
    whole = graph_of(merged.results) if len(merged.results) > kept else None
    return Variant(roundings, merged.when, graph_of(merged.results[:kept]), whole)


def _graph(
    inputs: list[Source],
    results: list[Expression],
    coefficients: list[Expression] | None = None,
    is_elementwise: bool = False,
) -> fx.GraphModule:
    """With `coefficients` it is a tensor half, which takes those from its first input."""
    graph = UncheckedGraph()
    given = {source: graph.placeholder(f"input_{i}") for i, source in enumerate(inputs)}
    nodes: dict[Expression, fx.Node] = {}

    def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return graph.call_function(op, args, kwargs)

    def emit(x: Expression) -> fx.Node:
        if x.op is ex.INPUT:
            return given[x.args[0]]
        if x.op is ex.CONSTANT or (x.op is ex.COEFFICIENT and x.args[0].op is ex.CONSTANT):
            value = (x if x.op is ex.CONSTANT else x.args[0]).args[0]
            return call(aten.scalar_tensor.default, value, dtype=x.dtype)
        if x.op is ex.COEFFICIENT:
            assert coefficients is not None
            wide = call(aten.select.int, given[inputs[0]], 0, coefficients.index(x.args[0]))
            if x.dtype is torch.bool:
                return call(aten.ne.Scalar, call(ex.CAST, wide, dtype=torch.float32), 0)
            return wide if x.dtype is torch.float64 else call(ex.CAST, wide, dtype=x.dtype)
        args, kwargs = ex.mapped(
            lambda each: nodes[each] if type(each) is Expression else each, (x.args, x.kwargs)
        )
        if x.op is ex.BROADCAST:
            return expanded(args[0], x.shape)
        return call(operator.getitem if x.op is ITEM else x.op, *args, **kwargs)

    def expanded(node: fx.Node, shape: tuple[int, ...]) -> fx.Node:
        if is_elementwise:
            return call(aten.expand_as.default, node, given[Source("weight")])
        return call(aten.expand.default, node, list(shape))

    for x in ex.in_order(results):
        if x.is_scalar == (coefficients is None):
            nodes[x] = emit(x)
    outputs = [nodes[x] for x in results]
    for i, x in enumerate(results if is_elementwise else ()):
        # Traced on a parameter of rank 0, a result may be one number for all the elements.
        if not x.shape and all(y.is_scalar or y.op is not ex.INPUT for y in ex.in_order([x])):
            outputs[i] = expanded(outputs[i], ())
    graph.output(tuple(outputs))
    return lazy_graph_module(torch.nn.Module(), graph)
