"""Describes an optimizer's lowered rule as the manifest has it."""

from collections.abc import Iterator, Mapping

from firebrick.compile.lowering.optimizers import LoweredRule
from firebrick.compile.lowering.program import Lowered
from firebrick.export.dtypes import numpy_dtype
from firebrick.export.optimizers.rule import Moment, Number, Rule
from firebrick.runtime import manifest


def describe_rule(
    rule: Rule, lowered: LoweredRule, number: int, numbers: Mapping[Lowered, int]
) -> manifest.Rule:
    """`number` tells its kernels from those of the brick's other rules."""
    variants = []
    for position, variant in enumerate(rule.variants):
        when = [[(*test, float(constant)) for *test, constant in each] for each in variant.when]
        variants.append(described := manifest.Variant(moments=dict(variant.moments), when=when))  # type: ignore[typeddict-item]
        if lowered.programs:
            described["lowered"] = numbers[lowered.programs[position]]
        else:
            described["function"] = f"update_{number}_{position}"
    written = iter(lowered.written)
    return {
        "optimizer": rule.optimizer,
        "elementwise": rule.shape is None,
        "hyperparameters": [_setting(each, written) for each in rule.hyperparameters],
        "fixed": rule.fixed,
        "attributes": [_setting(each, written) for each in rule.attributes],
        "scalars": list(rule.scalars),
        "moments": {name: _moment(name, each, rule) for name, each in rule.moments.items()},
        "coefficients": lowered.coefficients,
        "variants": variants,
    }


def _setting(number: Number, written: Iterator[bool]) -> manifest.Setting:
    own = [next(written) for _ in range(1 if number.width is None else number.width)]
    setting = manifest.Setting(
        key=number.key, kind=number.kind.__name__, width=number.width, written=any(own)
    )
    if number.first is not None:
        setting["first"] = number.first
    return setting


def _moment(name: str, moment: Moment, rule: Rule) -> manifest.Tensor | None:
    if moment.shape is None:
        return None
    dtype = numpy_dtype(moment.dtype or rule.dtype).name
    return {"name": name, "dtype": dtype, "shape": list(moment.shape)}
