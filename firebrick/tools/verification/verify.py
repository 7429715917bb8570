"""Everything that verification checks, in order."""

from collections.abc import Iterator

import numpy as np
import torch

from firebrick.export.calls import loss_calls, method_calls, predict_calls
from firebrick.export.optimizers import ImportedOptimizer
from firebrick.export.recipe import Recipe
from firebrick.export.replica import ModelTensors
from firebrick.runtime.errors import InputError, VerificationError
from firebrick.runtime.files import PathLike
from firebrick.runtime.manifest import describe
from firebrick.runtime.model import Model, load, session_of
from firebrick.tools.verification import batches, behaviour
from firebrick.tools.verification.report import Comparison, Report
from firebrick.tools.verification.trial import EagerError, Subject, Trial


def verify(
    brick: PathLike, recipe: Recipe, *, steps: int = 3, seed: int = 0, threads: int | None = None
) -> Report:
    """Compare a brick with its recipe in eager torch, over `steps` batches for each call.

    The first batch is the recipe's example; the others are made from it with `seed`.
    """
    if steps < 1:
        raise InputError(f"steps is {steps}; it must be at least 1.")
    with load(brick, threads=threads) as model:
        report = verify_model(model, recipe, steps=steps, seed=seed)
        if report.ok:
            report.comparisons += behaviour.saving(model, list(_subjects(model, recipe)))
    return report


def verify_model(model: Model, recipe: Recipe, *, steps: int, seed: int = 0) -> Report:
    report, originals = Report(), ModelTensors(recipe.model)
    trained = session_of(model).counter > 0
    if trained:
        report.notes.append("The brick has been trained, so eager starts from the brick's state.")
    report.comparisons += _mismatches(model, recipe, originals, trained=trained)
    if not report.ok:
        return report
    generator = torch.Generator().manual_seed(seed)
    meant: dict[str, None] = {}
    reached: set[str] = set()
    for subject in _subjects(model, recipe):
        trial = Trial(model, originals, subject, trained=trained)
        report.comparisons += _run(trial, steps, generator)
        report.notes += [note for note in trial.notes if note not in report.notes]
        meant |= {
            n: None for n in subject.call.parameters or () if originals.by_name[n].requires_grad
        }
        reached |= trial.got_gradient
        if subject.kind == "predict" and report.ok:
            report.comparisons += behaviour.predicting(model, subject, recipe.batch_axis)
    report.without_gradient = [name for name in meant if name not in reached]
    return report


def _run(trial: Trial, steps: int, generator: torch.Generator) -> Iterator[Comparison]:
    label, example = trial.subject.label, batches.example_leaves(trial.subject.call.arguments)
    for step in range(steps):
        try:
            leaves = batches.varied(example, step, generator) if step else example
            yield from trial.step(step + 1, leaves, generator)
        except EagerError as error:
            if not step:
                raise VerificationError(
                    f"Eager torch fails on the example of {label}: {error}"
                ) from error
            trial.notes.append(
                f"Eager rejects a batch made for {label}, so it is left out: {error}"
            )
        except InputError as error:
            yield Comparison(label, step + 1, "behaviour", "the call", False, remark=str(error))
            return


def _subjects(model: Model, recipe: Recipe) -> Iterator[Subject]:
    groups = [("predict", "", predict_calls(recipe))]
    groups += [("method", name, method_calls(recipe, name)) for name in recipe.methods]
    for name, objective in recipe.objectives.items():
        parameters = list(
            ImportedOptimizer(objective.optimizer, ModelTensors(recipe.model)).group_of
        )
        groups.append(("train", name, loss_calls(recipe, name, parameters)))
        if not isinstance(session_of(model).state.manifest["objectives"][name]["evaluate"], str):
            groups.append(("evaluate", name, loss_calls(recipe, name, None)))
    for kind, name, calls in groups:
        for number, call in enumerate(calls, 1):
            label = f"{kind} {name}".removesuffix(" train").strip() + f" #{number}" * (
                len(calls) > 1
            )
            yield Subject(label, kind, call, name, recipe.objectives.get(name))


def _mismatches(
    model: Model, recipe: Recipe, originals: ModelTensors, *, trained: bool
) -> Iterator[Comparison]:
    """Ways in which the brick is not this recipe's at all."""
    state = session_of(model).state
    problems = {
        f"objective {name}": "the brick has none"
        for name in recipe.objectives.keys() - model.objectives.keys()
    }
    problems |= {
        f"method {name}": "the brick has none"
        for name in recipe.methods.keys() - model.methods.keys()
    }
    if recipe.inputs is not None and not state.manifest["predict"]:
        problems["predict"] = "the brick has none"
    problems |= {
        key: "the model has none"
        for key in state.manifest["state_keys"]
        if key not in originals.state_keys
    }
    for name, tensor in originals.by_name.items():
        if name not in state.places:
            problems[name] = "the brick has none"
            continue
        ours, theirs = state.tensor(name), tensor.numpy(force=True)
        if (got := describe(ours.dtype, ours.shape)) != (
            wanted := describe(theirs.dtype, theirs.shape)
        ):
            problems[name] = f"{got} in place of {wanted}"
        elif not trained and not np.array_equal(ours, theirs, equal_nan=True):
            problems[name] = (
                "its values are not the model's; does the recipe seed its initialisation?"
            )
    for name, problem in problems.items():
        yield Comparison("state", 0, "weight", name, False, remark=problem)
