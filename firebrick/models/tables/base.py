"""What the table generators share: their columns, their objectives and their task's settings."""

import dataclasses
import inspect
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firebrick.export.recipe import Objective, Recipe
from firebrick.models.base import UNSEEN_BATCHES, ZooModel
from firebrick.models.options import Options, Share, require
from firebrick.models.tables.slots import Slots, gumbel_like
from firebrick.runtime.model import Model
from firebrick.runtime.tasks.tables.columns import parsed
from firebrick.runtime.tasks.tables.scores import sample_scores
from firebrick.runtime.tasks.tables.settings import Batching, Scaling, TableSettings

Results = dict[str, Tensor]


def example_columns() -> dict[str, Any]:
    size = {"low": 0, "high": 100}
    return {"height": size, "weight": size, "kind": ["small", "medium", "large"]}


@dataclass(frozen=True, kw_only=True)
class TableOptions(Options):
    columns: Mapping[str, Any] = field(default_factory=example_columns)
    betas: tuple[Share, ...] = (0.9, 0.999)
    weight_decay: float = 0.0  # these papers use plain Adam, and do not clip
    clip_norm: float | None = None


OptionsT = TypeVar("OptionsT", bound=TableOptions)


class Update(NamedTuple):
    """An objective. The names of its loss's arguments choose them from the batch."""

    name: str
    loss: Callable[..., Any]
    modules: Sequence[nn.Module]
    decays: bool = True


class TableModel(ZooModel[OptionsT]):
    """Its losses take encoded rows, and `forward` turns random draws into "rows" of scores."""

    scaling: ClassVar[Scaling]
    batching: ClassVar[Batching] = "even"
    anneal: ClassVar[bool] = False
    example_rounds = 200
    least_rows = 2

    def __init__(self, options: OptionsT) -> None:
        super().__init__(options)
        require(options.batch_size > 1, "batch_size is 1; a table's batch needs 2 rows or more.")
        require(len(options.betas) == 2, f"betas is {list(options.betas)}; Adam takes two.")
        names = {each.name for each in dataclasses.fields(TableSettings)}
        shared = {name: value for name, value in vars(options).items() if name in names}
        shared["columns"] = parsed(options.columns)
        self.settings = settings = TableSettings(
            scaling=self.scaling, batching=self.batching, anneal=self.anneal, **shared
        )
        self.slots = Slots(len(settings.numbers), [group.size for group in settings.groups])
        fields = (*settings.numbers, *(group.column for group in settings.groups))
        self.field_names = [column.name for column in fields]
        for column in settings.numbers if settings.is_private else []:
            require(
                column.low is not None and column.high is not None,
                f"A private model may not take the range of {column.name!r} from the data; give "
                "that column public bounds, as in {'low': 0, 'high': 120}.",
            )

    @abstractmethod
    def phases(self) -> list[list[Update]]:
        """What one step of each phase of training runs."""

    @abstractmethod
    def draws(self) -> dict[str, list[int]]:
        """`forward`'s random arguments, shaped for one row. All but "gumbel" are normal."""

    def updates(self) -> dict[str, Update]:
        return {update.name: update for phase in self.phases() for update in phase}

    def fresh_draws(self, rows: int, like: Tensor) -> dict[str, Tensor]:
        return {
            name: (gumbel_like if name == "gumbel" else torch.randn_like)(
                like.new_empty(rows, *shape)
            )
            for name, shape in self.draws().items()
        }

    def rows_beside(self, given: Tensor | None) -> int:
        """How many fake rows a loss makes: as many as it was given, or else a whole batch."""
        return self.options.batch_size if given is None else len(given)

    def fake_rows(self, beside: Tensor | None = None) -> Tensor:
        return self(**self.fresh_draws(self.rows_beside(beside), next(self.parameters())))["rows"]

    def example_rows(self, *shape: int) -> Tensor:
        """All of a row's fields follow one cause, and none is centred."""
        cause = torch.randn(*shape, 1)
        numbers = (0.4 + 0.3 * cause + 0.05 * torch.randn(*shape, self.slots.numbers)).tanh()
        rank = cause[..., 0].sigmoid() ** 3
        choices = [F.one_hot((rank * size).long(), size) for size in self.slots.sizes]
        return torch.cat([numbers, *choices], -1)

    def example_batch(self) -> dict[str, Tensor]:
        """The arguments of all its calls."""
        rows = self.example_rows(self.options.batch_size)
        return {"rows": rows, **self.fresh_draws(len(rows), rows)}

    def example_batch_for(self, objective: str) -> dict[str, Tensor]:
        return self._example_of(self.updates()[objective].loss)

    def example_inputs(self) -> dict[str, Tensor]:
        return self._example_of(self.forward)

    def example_schedule(self, objectives: Sequence[str]) -> list[str]:
        return [update.name for phase in self.phases() for update in phase * self.example_rounds]

    def example_error(self, model: Model) -> float:
        """How far the products of sampled rows' slots are from those of real ones, on average."""
        settings = dataclasses.replace(self.settings, draws=self.draws())
        generator, gaps = np.random.default_rng(0), torch.zeros(())
        for _ in range(UNSEEN_BATCHES):
            batch = self.example_batch()
            given = {name: x.numpy() for name, x in batch.items() if name == "condition"}
            scores = sample_scores(model, settings, self.options.batch_size, generator, **given)
            numbers, choices = self.slots.split(torch.from_numpy(scores))
            fake = torch.cat([numbers.clamp(-1, 1), self.slots.highest(choices)], -1).flatten(1)
            gaps = gaps + fake.T @ fake - batch["rows"].flatten(1).T @ batch["rows"].flatten(1)
        return float(gaps.abs().mean()) / UNSEEN_BATCHES / self.options.batch_size

    def objective_of(self, update: Update, batch: dict[str, Tensor]) -> Objective:
        options, trained = self.options, nn.ModuleList(update.modules).parameters()
        betas = (options.betas[0], options.betas[1])
        optimizer = torch.optim.Adam(
            [each for each in trained if each.requires_grad],
            options.lr,
            betas,
            weight_decay=options.weight_decay * update.decays,
        )
        return Objective(update.loss, batch, optimizer, options.clip_norm)

    def recipe(self) -> Recipe:
        train = {
            name: self.objective_of(update, self.example_batch_for(name))
            for name, update in self.updates().items()
        }
        settings = dataclasses.replace(
            self.settings,
            phases=[[update.name for update in phase] for phase in self.phases()],
            arguments={name: list(self.example_batch_for(name)) for name in train},
            draws=self.draws(),
        )
        return Recipe(
            self, self.example_inputs(), train, batch_axis=0, metadata=settings.metadata()
        )

    def _example_of(self, function: Callable[..., Any]) -> dict[str, Tensor]:
        batch = self.example_batch()
        return {
            name: batch[name] for name in inspect.signature(function).parameters if name in batch
        }
