"""Lowers the optimizers' rules: to expressions, or if one is not elementwise, to programs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, fx

from firebrick.compile.ir.affine import Affine
from firebrick.compile.ir.expressions import FLOAT64, Expression, Load
from firebrick.compile.ir.rule import RuleCode, operand
from firebrick.compile.lowering.context import LoweringContext
from firebrick.compile.lowering.graph import is_primitive, lower_graph, type_of
from firebrick.compile.lowering.program import Lowered, lower_program
from firebrick.compile.lowering.values import LazyValue
from firebrick.export.capture.capture import Capture, Signature
from firebrick.export.diagnostics import Diagnostics
from firebrick.export.dtypes import numpy_dtype, torch_dtype
from firebrick.export.export import Exported
from firebrick.export.optimizers.rule import Moment, Rule, Variant
from firebrick.export.passes.decompose import Decomposer, Traces
from firebrick.export.program import flatten_capture
from firebrick.export.source_location import SourceLocation
from firebrick.export.trace import tracer
from firebrick.runtime.errors import UnsupportedError
from firebrick.runtime.manifest import Slot
from firebrick.runtime.optimizers import FIRST_COEFFICIENT, SCALE

_codes: WeakKeyDictionary[Rule, RuleCode] = WeakKeyDictionary()


@dataclass(eq=False)
class LoweredRule:
    code: RuleCode
    coefficients: int
    written: list[bool]  # whether the step changes each of the scalar half's inputs
    programs: list[Lowered]  # one for each variant, unless it is elementwise


class _Formulas(LoweringContext):
    """Stores nothing, so that elementwise ops stay one expression."""

    def stored(self, array: LazyValue) -> LazyValue:
        return array

    reusable = bounded = contiguous = stored


def lower_rules(exported: Exported) -> dict[Rule, LoweredRule]:
    """Raises UnsupportedError if a step uses an op that cannot be compiled."""
    traces: Traces = {}
    rules = (rule for objective in exported.objectives.values() for rule in objective.rules)
    return {rule: _lowered(rule, traces) for rule in dict.fromkeys(rules)}


def _lowered(rule: Rule, traces: Traces) -> LoweredRule:
    inputs = len(tracer.placeholders(rule.scalar_graph.graph))
    if rule not in _codes:
        numbers = operand(0, FLOAT64, inputs)
        given = [LazyValue((), Load(numbers, Affine(at, ()))) for at in range(inputs)]
        scalars = _expressions(rule, rule.scalar_graph, given, traces)
        count = len(scalars) - inputs + len(rule.moments)
        updates = (_update(rule, each, count, traces) for each in rule.variants)
        _codes[rule] = RuleCode(scalars, tuple(updates))
    code, carried = _codes[rule], inputs - len(rule.moments)
    written = [
        not isinstance(each, Load) or each.address.offset != at
        for at, each in enumerate(code.scalars[:carried])
    ]
    coefficients = len(code.scalars) - carried
    variants = rule.variants if rule.shape is not None else []
    programs = [_program(rule, each, coefficients, traces) for each in variants]
    return LoweredRule(code, coefficients, written, programs)


def _operands(rule: Rule, variant: Variant, coefficients: int) -> list[Tensor]:
    """Examples of the coefficients, the gradient, the weight and the moments."""
    own = (2,) if rule.shape is None else rule.shape
    kinds = [Moment((coefficients,), torch.float64), Moment(), Moment()]
    kinds += [rule.moments[name] for name in variant.moments]
    shapes = (own if each.shape is None else each.shape for each in kinds)
    pairs = zip(shapes, kinds, strict=True)
    return [torch.empty(shape, dtype=x.dtype or rule.dtype, device="meta") for shape, x in pairs]


def _update(
    rule: Rule, variant: Variant, coefficients: int, traces: Traces
) -> tuple[Expression, ...]:
    if rule.shape is not None:
        return ()
    given = [
        LazyValue.over(operand(number, kind.dtype, math.prod(kind.shape)), kind.shape)
        for number, kind in enumerate(map(type_of, _operands(rule, variant, coefficients)))
    ]
    return _expressions(rule, variant.graph, given, traces)


def _expressions(
    rule: Rule, module: fx.GraphModule, given: Sequence[LazyValue], traces: Traces
) -> tuple[Expression, ...]:
    diagnostics, context = Diagnostics(), _Formulas()
    decomposer = Decomposer(is_primitive, traces, diagnostics)
    examples = [torch.empty(x.shape, dtype=torch_dtype(x.dtype), device="meta") for x in given]
    sources, module = list(map(decomposer.placeholder, examples)), tracer.trace(module, examples)
    decomposer.finish(decomposer.inline(module, sources, SourceLocation()))
    inputs = dict(zip(sources, given, strict=True))
    values = lower_graph(context, decomposer.graph, inputs, diagnostics)
    _require_compiled(rule, diagnostics, is_plain=not (context.statements or decomposer.constants))
    return tuple(values[node].element for node in tracer.outputs(decomposer.graph))


def _program(rule: Rule, variant: Variant, coefficients: int, traces: Traces) -> Lowered:
    """A program whose state is the `manifest.OPERANDS` of one tensor."""

    def update(numbers: Tensor, gradient: Tensor, *rest: Tensor) -> list[Tensor]:
        own = numbers[FIRST_COEFFICIENT:]
        scaled = gradient * numbers[SCALE].to(gradient.dtype.to_real())
        return [numbers, gradient, *variant.graph(own, scaled, *rest[:-1])]

    examples = _operands(rule, variant, FIRST_COEFFICIENT + coefficients)
    names, diagnostics = [f"operand{n}" for n in range(len(examples))], Diagnostics()
    module = tracer.trace(update, [*examples, torch.empty(2, dtype=torch.int64, device="meta")])
    captured = Capture(module, Signature({}, []), names, [])
    flat = flatten_capture(captured, is_primitive, traces, diagnostics, commits=True)
    places = {
        name: (number, Slot(name=name, dtype=numpy_dtype(x.dtype).name, shape=[*x.shape], offset=0))
        for number, (name, x) in enumerate(zip(names, examples, strict=True))
    }
    label = f"update.{rule.optimizer}.{'x'.join(map(str, rule.shape or ()))}"
    is_plain = flat is not None and not flat.constants
    lowered = lower_program(label, flat, places, diagnostics) if flat and is_plain else None
    _require_compiled(rule, diagnostics, is_plain=bool(lowered and not lowered.checks))
    assert lowered
    return lowered


def _require_compiled(rule: Rule, diagnostics: Diagnostics, *, is_plain: bool) -> None:
    if diagnostics or not is_plain:
        reason = (
            diagnostics.report()
            if diagnostics
            else "It has a constant tensor, or an op that can fail at run time."
        )
        raise UnsupportedError(f"The step of {rule.optimizer} cannot be compiled. {reason}")
