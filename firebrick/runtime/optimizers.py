"""Reads an objective's rules: which variant applies, and what moments and kernels it has."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from firebrick.runtime import format1, manifest
from firebrick.runtime.manifest import ALIGNMENT, Rule, Variant, aligned, byte_size

AVERAGE = "average"
SIGNED, POSITIVE, NEVER = ROUNDINGS = ("signed", "positive", "never")
# A bucket's coefficients are float64. These are offsets: of the factor on the gradient, of the new
# weights' share in their average, of the seed of stochastic rounding, and of the rule's own.
SCALE, AVERAGE_SHARE, SALT, FIRST_COEFFICIENT = 0, 14, 15, 16
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class Update(NamedTuple):
    """A bucket that an objective updates. `position` is its place among those."""

    position: int
    bucket: int
    group: int
    rule: Rule
    rule_number: int


def family_of(optimizer: str) -> str:
    """One name for optimizers that can take each other's state."""
    return "Adam" if optimizer == "AdamW" else optimizer  # they differ only in a hyperparameter


def rules_of(objective: manifest.Objective) -> list[Rule]:
    return objective["rules"] if "rules" in objective else [format1.rule(objective["optimizer"])]


def updates_of(objective: manifest.Objective) -> Iterator[Update]:
    rules = rules_of(objective)
    for position, each in enumerate(objective["updated"]):
        number = each.get("rule", 0)
        yield Update(position, each["span"], each["group"], rules[number], number)


def variants_in_use(
    objective: manifest.Objective, groups: Sequence[Mapping[str, Any]]
) -> tuple[int, ...]:
    """The number of the variant that applies to each updated bucket."""
    found: dict[tuple[int, int], int] = {}
    for each in (updates := list(updates_of(objective))):
        if (key := (each.group, each.rule_number)) not in found:
            found[key] = 0  # a step will say what is wrong with a group
            with suppress(LookupError, TypeError, ValueError):
                conditions = [variant["when"] for variant in each.rule["variants"]]
                found[key] = variant_for(conditions, groups[each.group])
    return tuple(found[each.group, each.rule_number] for each in updates)


def variant_for(conditions: Sequence[Any], group: Mapping[str, Any]) -> int:
    """The position of the first `when` that holds for a parameter group."""

    def holds(key: str, index: int, comparison: str, constant: float) -> bool:
        return COMPARISONS[comparison](float(np.ravel(group[key])[index]), constant)

    return [any(all(holds(*x) for x in each) for each in when) for when in conditions].index(True)


def update_function(variant: Variant, dtype: np.dtype, encoding: str) -> str:
    """The name under which a brick's module has an elementwise variant's kernel."""
    return f"{variant['function']}_float{8 * dtype.itemsize}_{encoding}"


def moment_layout(bucket: manifest.Bucket, kind: manifest.Tensor | None) -> manifest.Bucket:
    """Where one of a rule's moments lies for each of a bucket's parameters."""
    if kind is None:
        return bucket
    slots: list[manifest.Slot] = []
    stride = max(aligned(byte_size(kind)), ALIGNMENT)
    for number, parameter in enumerate(bucket["tensors"]):
        name, offset = parameter["name"], number * stride
        slots.append(
            {"name": name, "dtype": kind["dtype"], "shape": kind["shape"], "offset": offset}
        )
    return {"size": stride * len(slots), "tensors": slots}


def coefficient_bytes(rule: Rule) -> int:
    return aligned(8 * (FIRST_COEFFICIENT + rule["coefficients"]))


def operand_layouts(bucket: manifest.Bucket, rule: Rule, variant: Variant) -> list[manifest.Bucket]:
    """Those of the gradient, the weight and each moment that the variant uses."""
    moments = (moment_layout(bucket, rule["moments"][name]) for name in variant["moments"])
    return [bucket, bucket, *moments]


def tensor_update_bytes(bucket: manifest.Bucket, rule: Rule, *, paged: bool) -> int:
    """The scratch of a tensor-wise rule. If it is paged, one tensor's operands follow that."""
    most = 0
    for variant in () if rule["elementwise"] else rule["variants"]:
        layouts = operand_layouts(bucket, rule, variant) if paged else []
        staged = sum(layout["size"] // len(layout["tensors"]) for layout in layouts)
        most = max(most, aligned(variant["program"]["scratch_size"]) + staged)
    return most
