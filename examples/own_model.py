"""Build, train and serve your own model. `examples/own_model.py:recipe` is also a CLI source."""

import numpy as np
import torch
from torch import nn

import firebrick


def recipe():
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
    x, y = torch.randn(64, 2), torch.randint(2, (64,))
    objective = firebrick.Objective(
        loss=lambda model, x, y: nn.functional.cross_entropy(model(x), y),
        batch=(x, y),
        optimizer=torch.optim.AdamW(model.parameters(), lr=1e-2),
    )
    return firebrick.Recipe(model, inputs=(x,), train=objective, batch_axis=0)


if __name__ == "__main__":
    firebrick.build(recipe(), "own_model.brick")

    # Nothing from here on needs torch. The task: does a point lie inside the unit circle?
    model = firebrick.load("own_model.brick")
    points = np.random.default_rng(0).normal(size=(501, 64, 2))
    inside = np.linalg.norm(points, axis=-1) < 1
    for x, y in zip(points[1:], inside[1:], strict=True):
        model.train_step(x, y)
    print("accuracy", np.mean(model.predict(points[0]).argmax(-1) == inside[0]))
    model.save("own_model.brick")
