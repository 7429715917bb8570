"""Sources for the command line's tests."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

import firebrick

ROWS = 8


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.hidden(x).tanh())


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def classifier():
    """No randomness and two SGD groups, so that plain torch can repeat a run."""
    print("a source may print")
    model, x, y = Classifier(), torch.randn(ROWS, 4), torch.randint(3, (ROWS,))
    groups = [
        {"params": model.hidden.parameters(), "lr": 0.05},
        {"params": model.head.parameters()},
    ]
    optimizer = torch.optim.SGD(groups, lr=0.2, momentum=0.9)
    objective = firebrick.Objective(classify, (x, y), optimizer, clip_norm=0.7)
    return firebrick.Recipe(model, (x,), objective, batch_axis=0)


def noisy():
    """Everything that a resume could lose: moments, batch statistics and the dropout stream."""
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 3))
    batch = torch.randn(ROWS, 4), torch.randint(3, (ROWS,))
    objective = firebrick.Objective(classify, batch, torch.optim.AdamW(model.parameters(), lr=0.01))
    return firebrick.Recipe(model, batch[:1], objective)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.tied = nn.Linear(4, 3), nn.Linear(4, 3), nn.Linear(4, 3)
        self.tied.weight = self.first.weight

    def forward(self, x, gain, mode):
        scores = self.first(x) * gain
        return {"scores": scores if mode == "raw" else -scores, "best": scores.argmax(-1)}


def awkward():
    """Floats, constants, nesting, keywords, two batch sizes and two objectives."""
    model = Scaled()

    def weighted(model, weights, batch, gain, reduction):
        errors = (model.first(batch["x"]) * gain - batch["target"]) ** 2 * weights
        return getattr(errors, reduction)()

    def example(rows):
        batch = {"x": torch.randn(rows, 4), "target": torch.randn(rows, 3)}
        return torch.rand(3), batch, 1.5, "mean"

    objectives = {
        "first": firebrick.Objective(
            weighted,
            firebrick.Shapes(example(ROWS), example(2)),
            torch.optim.SGD(model.first.parameters(), lr=0.1),
        ),
        "second": firebrick.Objective(
            lambda model, x: model.second(x).square().mean(),
            {"x": torch.randn(ROWS, 4)},
            torch.optim.SGD(model.second.parameters(), lr=0.1),
        ),
    }
    inputs = [{"x": torch.randn(ROWS, 4), "gain": 2.0, "mode": mode} for mode in ("raw", "negated")]
    return firebrick.Recipe(model, firebrick.Shapes(*inputs), objectives, batch_axis=0)


def time_major():
    model, x = nn.Linear(4, 3), torch.randn(5, 2, 4)
    objective = firebrick.Objective(
        lambda model, input: model(input).cumsum(0).square().mean(),
        (x,),
        torch.optim.SGD(model.parameters(), lr=0.01),
    )
    return firebrick.Recipe(model, (x,), objective, batch_axis=1)


def optional():
    """An argument that only one of the built calls has."""
    model, x = Classifier(), torch.randn(ROWS, 4)
    model.forward = lambda x, shift=0: model.hidden(x) + shift
    return firebrick.Recipe(model, firebrick.Shapes((x,), (x, torch.randn(ROWS, 6))), batch_axis=0)


def other_classifier():
    recipe = classifier()
    recipe.model.forward = lambda x: recipe.model.head(recipe.model.hidden(x).sigmoid())
    return recipe


def clamped_classifier():
    """Equal to the classifier on any input of the example's size."""
    recipe = classifier()
    recipe.model.hidden.register_forward_pre_hook(lambda _, inputs: inputs[0].clamp(-20, 20))
    return recipe


class Pooled(nn.Module):
    """Padding of either its rows or its steps would change its loss."""

    def __init__(self):
        super().__init__()
        self.hidden, self.norm, self.head = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.norm(self.hidden(x).tanh().mean(1)))


def free_sizes():
    model, x, y = Pooled(), torch.randn(3, 5, 4), torch.randint(3, (3,))
    rows = torch.export.Dim("rows", max=ROWS)
    shapes = {0: rows, 1: torch.export.Dim("length", max=16)}, {0: rows}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    objective = firebrick.Objective(classify, (x, y), optimizer, dynamic_shapes=shapes)
    return firebrick.Recipe(model, (x,), objective, dynamic_shapes=shapes[:1])


def free_classifier():
    recipe, rows = classifier(), {0: torch.export.Dim("rows", max=ROWS)}
    objective = replace(recipe.train, dynamic_shapes=(rows, rows))
    return replace(recipe, train=objective, dynamic_shapes=(rows,))
