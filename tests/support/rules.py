"""Runs an optimizer's traced rules in eager torch, in place of its own step."""

import math

import torch

from firebrick.export.optimizers.expressions import TESTS
from firebrick.export.optimizers.state import (
    as_written,
    attributes_of,
    moments_of,
    put_attributes,
    put_state,
    scalars_of,
)


def numbers(value):
    return [float(each) for each in value] if isinstance(value, tuple | list) else [float(value)]


@torch.no_grad()
def step_by_rules(optimizer, rules):
    """`rules` has the Rule of each parameter. Raises ArithmeticError where the step would raise."""
    writes = []
    for group in optimizer.param_groups:
        for p in (each for each in group["params"] if each in rules):
            writes.append(_update(optimizer, group, p, rules[p]))
    for write in writes:
        write()


def _update(optimizer, group, p, rule):
    moments = moments_of(optimizer, p, rule)
    given = [x for each in rule.hyperparameters for x in numbers(group.get(each.key, each.first))]
    given += [*attributes_of(optimizer, rule).values(), *scalars_of(optimizer, p, rule).values()]
    given += [key in moments for key in rule.moments]
    results = rule.scalar_graph(*(torch.tensor(x, dtype=torch.float64) for x in given))
    assert all(each.dtype == torch.float64 and each.ndim == 0 for each in results)
    results = iter([each.item() for each in results])
    settings = {x: [next(results) for _ in range(x.width or 1)] for x in rule.hyperparameters}
    attributes = {each.key: next(results) for each in rule.attributes}
    scalars = {key: next(results) for key in rule.scalars}
    coefficients = torch.tensor(list(results), dtype=torch.float64)
    if coefficients.isnan().any():
        raise ArithmeticError
    (variant,) = [
        variant
        for variant in rule.variants
        if any(
            all(TESTS[test](numbers(group[key])[i], value) for key, i, test, value in when)
            for when in variant.when
        )
    ]
    for key in variant.moments.keys() - moments.keys():
        moment = rule.moments[key]
        shape = p.shape if moment.shape is None else moment.shape
        moments[key] = torch.zeros(shape, dtype=moment.dtype or p.dtype)
    old = [p, *(moments[key] for key in variant.moments)]
    tensors = [p.grad, *old]
    if rule.shape is None:
        tensors = [(torch.view_as_real(x) if x.is_complex() else x).reshape(-1) for x in tensors]
    new = variant.graph(coefficients, *tensors)
    assert [(x.shape, x.dtype) for x in new] == [(x.shape, x.dtype) for x in tensors[1:]]
    new = [
        x.contiguous().clone().view(-1).view(y.dtype).view(y.shape)
        for x, y in zip(new, old, strict=True)
    ]

    def write():
        p.copy_(new[0])
        put_state(optimizer, p, rule, scalars, dict(zip(variant.moments, new[1:], strict=True)))
        put_attributes(optimizer, rule, attributes)
        for each, values in settings.items():
            if each.first is not None and not math.isnan(values[0]):
                group[each.key] = as_written(each, values if each.width else values[0])

    return write
