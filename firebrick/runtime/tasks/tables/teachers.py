"""PATE-GAN's batches, and its account of the privacy that the teachers' votes cost."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from firebrick.runtime.errors import InputError
from firebrick.runtime.results import Step
from firebrick.runtime.tasks.tables.batches import Arrays, Batches

ORDERS = np.arange(1, 101)


class Teachers(Batches):
    """Each teacher has rows of its own. The noise on their votes comes from the OS's entropy."""

    def prepare(self) -> None:
        rows, teachers = len(self.table), self.settings.teachers
        if rows < teachers:
            raise InputError(f"The table has {rows} rows, too few for {teachers} teachers.")
        self._secret = np.random.default_rng()
        self._shares = self._secret.permutation(rows)[rows % teachers :].reshape(teachers, -1)

    @contextmanager
    def training(self) -> Iterator[None]:
        """The teachers are not private, so the model forgets all that they learn."""
        trainer, state = self.model.objectives["teachers"], self.model.state_dict()
        fresh = {name: state[name] for group in trainer.param_groups for name in group["params"]}
        try:
            with super().training():
                yield
        finally:
            self.model.load_state_dict(fresh, strict=False)
            trainer.reset_optimizer()

    def train(self, objective: str) -> Step:
        if objective == "student":
            # The votes go on the account first, in case the step is interrupted.
            cost = self.settings.batch_size * log_moments(1 / self.settings.vote_noise)
            self.learned["log_moments"] = (cost + self.learned.get("log_moments", 0.0)).tolist()
        return super().train(objective)

    def draw(self, names: Sequence[str]) -> Arrays:
        settings, (teachers, share) = self.settings, self._shares.shape
        if "vote_noise" in names:
            real, fake = self._secret.laplace(0, settings.vote_noise, (2, settings.batch_size))
            return {"vote_noise": real - fake}
        chosen = self._secret.integers(share, size=(teachers, settings.teacher_rows))
        return {"shares": self.table.rows(np.take_along_axis(self._shares, chosen, 1))}


def log_moments(rate: float) -> np.ndarray:
    """The log moments of one noisy vote's privacy loss, by order. `rate` is 1 / the noise's scale.

    Theorem 2 of Papernot et al., 2017, arXiv:1610.05755. Their tighter bound follows the teachers'
    agreement, so it would itself tell about the data.
    """
    return np.minimum(2 * rate**2 * ORDERS * (ORDERS + 1), 2 * rate * ORDERS)


def epsilon_of(moments: Sequence[float], delta: float) -> float:
    return float(((np.array(moments) - math.log(delta)) / ORDERS).min())
