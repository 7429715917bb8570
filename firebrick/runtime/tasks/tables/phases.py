"""A phase of training, in which some objectives take turns."""

from collections.abc import Sequence

import numpy as np

from firebrick.runtime.tasks.tables.batches import Batches


class Phase:
    """Looks like one trainer to `take_steps`. A step counts if no objective skipped its update."""

    def __init__(
        self, objectives: Sequence[str], batches: Batches, losses: dict[str, list[float]]
    ) -> None:
        self.objectives, self.batches, self.losses = objectives, batches, losses
        trainers = [batches.model.objectives[name] for name in dict.fromkeys(objectives)]
        unscheduled = [trainer for trainer in trainers if not trainer.is_scheduled]
        self.param_groups = [group for trainer in unscheduled for group in trainer.param_groups]
        self.step_count = 0

    def step(self, _: np.random.Generator) -> float:
        steps = [self.batches.train(name) for name in self.objectives]
        for name, step in zip(self.objectives, steps, strict=True):
            self.losses[name].append(step.loss)
        self.step_count += not any(step.skipped for step in steps)
        return steps[-1].loss
