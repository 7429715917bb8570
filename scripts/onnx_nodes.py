"""Runs ONNX's node tests, which the onnx package generates, and prints the pass rate.

    python -m scripts.onnx_nodes [--eager] [PATTERN]

A brick has fixed shapes. So where the importer says that an input decides a shape or a setting,
the case's value for it becomes an initializer, and the case is counted apart.
"""

import argparse
import ast
import copy
import itertools
import re
import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx
import torch
from onnx.backend.test.case.node import collect_testcases
from torch.utils._pytree import tree_leaves

import firebrick
from firebrick.compile.pipeline import plan_recipe
from firebrick.export.frontends.onnx.source import model_recipe
from tests.support.compare import compiled

CASES_PER_MODULE = 60
PASSED, PASSED_FIXED = "passed", "passed with shape inputs as initializers"
REFUSED, WRONG, CRASHED = "refused", "wrong", "crashed"
# Not a pass: outside the case's tolerance, by at most one rounding of the output's largest element.
ROUNDED = "off by rounding"


@dataclass
class Imported:
    case: object
    recipe: firebrick.Recipe
    inputs: list
    is_changed: bool


def node_cases(pattern=""):
    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases(None) if re.search(pattern, case.name)]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def imported(case):
    model, ((values, _),) = copy.deepcopy(case.model), case.data_sets
    stored = {each.name for each in model.graph.initializer}
    names = [each.name for each in model.graph.input if each.name not in stored]
    inputs = dict(zip(names, map(as_array, values), strict=True))
    while True:
        shapes = {name: x.shape for name, x in inputs.items() if hasattr(x, "shape")}
        try:
            recipe = model_recipe(model, shapes)
        except firebrick.UnsupportedError as error:
            if not (found := re.search(r"values of the input (.*?)\. It", str(error))):
                raise
            for name in ast.literal_eval(f"[{found[1]}]"):
                array = np.asarray(inputs.pop(name))
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        else:
            arrays = [np.array(x) for x in inputs.values()]
            return Imported(case, recipe, arrays, len(inputs) < len(names))


def judge(item, run):
    case = item.case
    try:
        with np.errstate(all="ignore"):
            actual = [np.asarray(x) for x in tree_leaves(run(*item.inputs))]
    except Exception as error:
        return CRASHED, repr(error)
    expected = [np.asarray(as_array(x)) for x in tree_leaves(list(case.data_sets[0][1]))]
    if [(x.shape, x.dtype) for x in actual] != [(x.shape, x.dtype) for x in expected]:
        return WRONG, f"{[(x.shape, x.dtype) for x in (*actual, *expected)]}"
    try:
        for got, wanted in zip(actual, expected, strict=True):
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol=case.rtol, atol=case.atol)
            else:
                np.testing.assert_array_equal(got, wanted)
    except AssertionError as error:
        is_close = all(map(is_within_rounding, actual, expected))
        return ROUNDED if is_close else WRONG, " ".join(str(error).split())[:400]
    return PASSED_FIXED if item.is_changed else PASSED, ""


def is_within_rounding(got, wanted):
    if wanted.dtype.kind != "f" or not np.isfinite(wanted).all():
        return np.array_equal(got, wanted)
    return np.all(abs(got - wanted) <= np.finfo(wanted.dtype).eps * abs(wanted).max(initial=0))


def run_eager(items):
    for item in items:
        model = item.recipe.model
        yield item, judge(item, lambda *inputs, model=model: model(*map(torch.from_numpy, inputs)))


def run_compiled(items):
    """As methods of one brick. If it does not build, each case is lowered alone to see why."""
    try:
        brick = compiled(joined(items), threads=1)
    except Exception as error:
        failures = {at: found for at, item in enumerate(items) if (found := lowering_error(item))}
        if len(items) == 1:
            failures = {0: error}
        yield from ((items[at], refusal(found)) for at, found in failures.items())
        rest = [item for at, item in enumerate(items) if at not in failures]
        for part in [rest] if failures else [rest[::2], rest[1::2]]:
            yield from run_compiled(part) if part else ()
        return
    for at, item in enumerate(items):
        yield item, judge(item, brick.methods[str(at)])


def lowering_error(item):
    try:
        plan_recipe(item.recipe)
    except Exception as error:
        return error


def joined(items):
    methods = {
        str(at): firebrick.Method(lambda models, *x, at=at: models[at](*x), item.recipe.inputs)
        for at, item in enumerate(items)
    }
    models = torch.nn.ModuleList(item.recipe.model for item in items)
    return firebrick.Recipe(models, methods=methods)


def refusal(error):
    """An op that merely fails is a crash, even though the user sees it among the refusals."""
    is_named = isinstance(error, firebrick.UnsupportedError)
    is_named = is_named and not re.search("fail(s|ed) with|gets no value", str(error))
    return REFUSED if is_named else CRASHED, " ".join(str(error).split())[:400]


def outcomes(cases, run=run_compiled):
    """Yields (name, outcome, detail)."""
    remaining = iter(cases)
    while group := list(itertools.islice(remaining, CASES_PER_MODULE)):
        items = []
        for case in group:
            try:
                items.append(imported(case))
            except Exception as error:
                yield case.name, *refusal(error)
        for item, outcome in run(items) if items else ():
            yield item.case.name, *outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for names")
    parser.add_argument("--eager", action="store_true", help="run the importer without compiling")
    options, counts = parser.parse_args(), Counter()
    run = run_eager if options.eager else run_compiled
    for name, outcome, detail in outcomes(node_cases(options.pattern), run):
        counts[outcome] += 1
        print(f"{outcome}: {name} {detail}", flush=True)
    for outcome in (PASSED, PASSED_FIXED, ROUNDED, REFUSED, WRONG, CRASHED):
        print(f"{counts[outcome]:5} {counts[outcome] / counts.total():6.1%} {outcome}")


if __name__ == "__main__":
    main()
