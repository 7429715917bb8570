"""DP-CTGAN's batches."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from firebrick.runtime.tasks.tables.batches import Arrays, Conditional, chances, one_hot


class Poisson(Conditional):
    """Each row joins the critic's batch by its own chance, with one of its labels as condition.

    The generator's conditions come from counts with Laplace noise, which are released once.
    """

    def prepare(self) -> None:
        settings, rows = self.settings, len(self.table)
        self._secret, self._conditions = np.random.default_rng(), self.conditions_of_rows()
        self._critic, expected = self.model.objectives["critic"], min(settings.batch_size, rows)
        assert self._critic.privacy
        self._critic.privacy = replace(
            self._critic.privacy, sample_rate=expected / rows, expected_batch_size=expected
        )
        self._privacy = self._critic.privacy
        if settings.condition_width and "chances" not in self.learned:
            scale = self._conditions.shape[1] / settings.count_epsilon
            counts = self._secret.laplace(self.count(self._conditions), scale)
            self.learned["chances"] = chances(counts.clip(min=1), settings).tolist()

    def draw(self, names: Sequence[str]) -> Arrays:
        width = self.settings.condition_width
        if "rows" not in names:
            chosen = self.generator.choice(
                width, self.settings.batch_size, p=self.learned["chances"]
            )
            return {"condition": one_hot(chosen, width)}
        places = self._privacy.sample(len(self.table))
        arrays = {"rows": self.table.rows(places)}
        if width:
            columns = self._secret.integers(self._conditions.shape[1], size=len(places))
            arrays["condition"] = one_hot(self._conditions[places, columns], width)
        return arrays
