"""What the denoisers share: their conditions, their objective and their task's settings."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from firebrick.export.recipe import Recipe
from firebrick.models.base import ZooModel
from firebrick.models.blocks.noising import NoiseOptions, by_row, noised
from firebrick.models.options import Options, Share, require
from firebrick.models.sizes import Axes, free
from firebrick.runtime.tasks.diffusion import Condition, DiffusionSettings

TINY: dict[str, Any] = {"batch_size": 8, "channels": 2, "image_size": 4, "lr": 1e-2}
TINY_TEXT: dict[str, Any] = {"text_length": 3, "text_width": 8}
STABLE_DIFFUSION: dict[str, Any] = {
    "curve": "scaled-linear",
    "first_beta": 0.00085,
    "last_beta": 0.012,
}


@dataclass(frozen=True, kw_only=True)
class ImageOptions(Options):
    channels: int
    image_size: int | tuple[int, ...]  # a side, or the height and the width
    lr: float = 1e-4

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return (self.channels, *self.grid())

    def grid(self, cell: int = 1) -> tuple[int, int]:
        """How many squares of that side go down and across the image."""
        size = self.image_size
        sides = (size, size) if isinstance(size, int) else size
        require(len(sides) == 2, f"image_size is {size}; give a side, or a height and a width.")
        require(
            sides[0] % cell == sides[1] % cell == 0,
            f"image_size is {size}; this model needs a multiple of {cell}.",
        )
        return sides[0] // cell, sides[1] // cell

    def sample_axes(self, cell: int, scale: int | None = None) -> Axes:
        """A sample's frames, and its sides as any multiples of `cell`.

        With `scale`, those of a tensor that has that many values along each side of a cell.
        """
        step, names = scale or cell, ("height", "width") if cell == 1 else ("down", "across")
        sides = zip((-2, -1), names, self.grid(cell), strict=True)
        frames = {2: free("frames", self.sample_shape[1])} if len(self.sample_shape) == 4 else {}
        return frames | {axis: free(name, n * step, step=step) for axis, name, n in sides}

    def waves(self) -> Tensor:
        """A batch that is easy to learn: one wave across each sample, of any phase."""
        phases = 2 * math.pi * torch.rand(self.batch_size, *[1] * len(self.sample_shape))
        across = 0.5 * torch.arange(self.sample_shape[-1])
        return torch.sin(phases + across) + torch.randn(self.batch_size, *self.sample_shape) / 20


@dataclass(frozen=True, kw_only=True)
class DiffusionOptions(ImageOptions, NoiseOptions):
    condition_dropout: Share = 0.1  # the share of rows that train the unconditional model


OptionsT = TypeVar("OptionsT", bound=DiffusionOptions)


class Denoiser(ZooModel[OptionsT]):
    """`forward(sample, timestep, **conditions)` gives what the schedule says it predicts."""

    def conditions(self) -> dict[str, Condition]:
        """Those that the options ask for. The label after the last class means none."""
        given, found = vars(self.options), {}
        if classes := given.get("classes"):
            found["labels"] = Condition(shape=[], blank=classes)
        if width := given.get("text_width"):
            found["text"] = Condition(shape=[given["text_length"], width], blank=0)
        if width := given.get("pooled_width"):
            found["pooled"] = Condition(shape=[width], blank=0)
        return found

    def cell(self) -> int | None:
        """The number of which a sample's sides may be any multiple, or None if they are fixed."""
        return None

    def free_axes(self) -> dict[str, Axes]:
        axes = {"sample": self.options.sample_axes(cell)} if (cell := self.cell()) else {}
        if text := self.conditions().get("text"):
            axes["text"] = {1: free("length", text["shape"][0])}
        return axes

    def loss(self, sample: Tensor, **conditions: Tensor) -> Tensor:
        noisy, timestep, target = noised(sample, self.options)
        dropped = torch.rand_like(timestep) < self.options.condition_dropout
        for name, condition in self.conditions().items():
            if (blank := condition["blank"]) is not None:
                given = conditions[name]
                conditions[name] = given.masked_fill(by_row(dropped, given), blank)
        return F.mse_loss(self(noisy, timestep, **conditions), target)

    def example_batch(self) -> dict[str, Tensor]:
        rows, batch = self.options.batch_size, {"sample": self.options.waves()}
        for name, condition in self.conditions().items():
            if name == "labels":
                batch[name] = torch.randint(condition["blank"] or 1, (rows,))
            else:
                batch[name] = torch.randn(rows, *condition["shape"])
        return batch

    def example_inputs(self) -> dict[str, Tensor]:
        batch = self.example_batch()
        noisy, timestep, _ = noised(batch.pop("sample"), self.options)
        return {"sample": noisy, "timestep": timestep, **batch}

    def recipe(self) -> Recipe:
        settings = DiffusionSettings(
            batch_size=self.options.batch_size,
            shape=self.options.sample_shape,
            schedule=self.options.schedule(),
            conditions=self.conditions(),
            condition_dropout=self.options.condition_dropout,
            free_axes=self._free_in_a_row() if self.options.free_sizes else {},
        )
        inputs, train = self.example_inputs(), self.objective(type(self).loss)
        return Recipe(self, inputs, train, batch_axis=0, metadata=settings.metadata())

    def _free_in_a_row(self) -> dict[str, list[int]]:
        return {
            name: [axis - (axis > 0) for axis, dim in axes.items() if dim is not None]
            for name, axes in self.free_axes().items()
        }
