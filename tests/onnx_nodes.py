"""Runs ONNX's node tests, which the onnx package generates, and prints the pass rate.

    python tests/onnx_nodes.py [--eager] [PATTERN]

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
from support import compiled
from torch.utils._pytree import tree_leaves

import firebrick
from firebrick.export.onnx_import.source import model_recipe

CASES_PER_MODULE = 60
PASSED, PASSED_FIXED = "passed", "passed with shape inputs as initializers"
REFUSED, WRONG, CRASHED = "refused", "wrong", "crashed"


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
        return WRONG, " ".join(str(error).split())[:400]
    return PASSED_FIXED if item.is_changed else PASSED, ""


def run_eager(items):
    for item in items:
        model = item.recipe.model
        yield item, judge(item, lambda *inputs, model=model: model(*map(torch.from_numpy, inputs)))


def run_compiled(items):
    """As methods of one brick. A group that does not build is halved."""
    methods = {
        str(at): firebrick.Method(lambda models, *x, at=at: models[at](*x), item.recipe.inputs)
        for at, item in enumerate(items)
    }
    models = torch.nn.ModuleList(item.recipe.model for item in items)
    try:
        brick = compiled(firebrick.Recipe(models, methods=methods), threads=1)
    except Exception as error:
        if len(items) == 1:
            yield items[0], refusal(error)
        else:
            yield from run_compiled(items[: len(items) // 2])
            yield from run_compiled(items[len(items) // 2 :])
        return
    for at, item in enumerate(items):
        yield item, judge(item, brick.methods[str(at)])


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
    for outcome in (PASSED, PASSED_FIXED, REFUSED, WRONG, CRASHED):
        print(f"{counts[outcome]:5} {counts[outcome] / counts.total():6.1%} {outcome}")


if __name__ == "__main__":
    main()
