"""Trains a denoising brick on arrays, and draws samples from it."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

import numpy as np

from firebrick.runtime.errors import ArgumentError, IndexRangeError, InputError, ShapeError
from firebrick.runtime.format.arrays import as_array, cast
from firebrick.runtime.model import Model
from firebrick.runtime.tasks.loop import check_integer, take_steps
from firebrick.runtime.tasks.noise import NoiseSchedule
from firebrick.runtime.tasks.sampling import Sampler, Spacing, denoise
from firebrick.runtime.tasks.settings import METADATA_KEY, saved_settings

TASK = "diffusion"
Arrays = dict[str, np.ndarray]


class Condition(TypedDict):
    shape: list[int]  # of one row
    blank: int | None  # fills it where training drops it; None if it is never dropped


@dataclass(frozen=True, kw_only=True)
class DiffusionSettings:
    batch_size: int
    shape: tuple[int, ...]
    schedule: NoiseSchedule
    conditions: dict[str, Condition]
    condition_dropout: float
    free_axes: dict[str, list[int]] = field(default_factory=dict)
    """Of one row of "sample" or of a condition. Along these, its shape is the largest."""

    def metadata(self) -> dict[str, Any]:
        return {METADATA_KEY: asdict(self) | {"task": TASK, "shape": list(self.shape)}}


class Diffuser:
    """Trains a denoising brick on arrays, and draws samples from it.

    Conditions, such as `labels` or `text`, go by keyword: one for each row, or one for all of them.

    Args:
        model: A loaded brick, built from one of the zoo's denoisers, such as "dit".

    Attributes:
        model: Holds all that is learned, so saving or cloning it is enough.
        settings: The `shape` of one sample, the noise `schedule`, and the `conditions` it takes.
            Along its `free_axes`, such as an image's sides or a text's length, they may be smaller.

    Raises:
        BrickError: The brick is for another task, or for none.
    """

    def __init__(self, model: Model) -> None:
        saved = {key: value for key, value in saved_settings(model, TASK).items() if key != "task"}
        saved |= {"shape": tuple(saved["shape"]), "schedule": NoiseSchedule(**saved["schedule"])}
        self.model, self.settings = model, DiffusionSettings(**saved)

    def fit(
        self, samples: Any, steps: int, *, seed: int = 0, anneal: bool = True, **conditions: Any
    ) -> np.ndarray:
        """Train on random rows. Steps whose gradient is not finite are skipped, with a warning.

        Args:
            samples: [rows, *settings.shape]. They are not scaled, so keep their deviation near 1.
            steps: How many batches to train on.
            seed: With the model's step count, it decides which rows are drawn.
            anneal: Whether the learning rate falls to zero along a cosine, and is then put back.
                A brick with its own schedule follows that instead.
            **conditions: Each of the model's, with a row for each sample or one for all.

        Returns:
            Each step's loss.

        Raises:
            InputError: The conditions are not the model's, or an array is misshapen or not finite.
            StateError: Every step was skipped.
        """
        clean = self._samples(samples, "samples")
        arrays = {"sample": clean} | self._conditions(conditions, len(clean))

        def step(generator: np.random.Generator) -> float:
            chosen = generator.integers(len(clean), size=self.settings.batch_size)
            return self.model.train_step(**{name: x[chosen] for name, x in arrays.items()}).loss

        return take_steps(self.model, step, steps, seed, anneal)

    def sample(
        self,
        count: int | None = None,
        *,
        steps: int = 50,
        guidance: float = 1.0,
        negative: Mapping[str, Any] | None = None,
        sampler: Sampler = "ddim",
        spacing: Spacing | None = None,
        eta: float = 0.0,
        clip: float | None = None,
        seed: int = 0,
        noise: Any = None,
        shape: Sequence[int] | None = None,
        **conditions: Any,
    ) -> np.ndarray:
        """Draw samples, by denoising random noise step by step.

        Args:
            count: How many. By default, one for each row of `noise`, or else of the conditions.
            steps: How often the model is called, up to its number of timesteps.
            guidance: Scales the step from the prediction without the conditions to the one with
                them (Ho and Salimans, 2022). Any value but 1 doubles the work.
            negative: Conditions, by name, that guidance steers away from in place of blank ones.
            sampler: "ddim" or "euler".
            spacing: Which timesteps are visited: "trailing", "linspace" or "leading". The default
                is "trailing", or "linspace" for Euler's method on a DDPM.
            eta: How much noise is drawn anew in each step, from 0 to 1.
            clip: Bounds each estimate of the clean sample to between -clip and clip.
            seed: For the noise.
            noise: Standard normal noise to start from, [count, *shape].
            shape: Of one sample. By default that of `noise`, or else `settings.shape`.
            **conditions: Each of the model's, with a row for each sample or one for all.

        Returns:
            The samples, [count, *shape] in float32.

        Raises:
            InputError: An option is out of range; the conditions are not the model's; guidance has
                nothing to steer away from; or the model's prediction is not finite.
        """
        settings = self.settings
        check_integer("seed", seed, 0)
        generator = np.random.default_rng(seed)
        noise = None if noise is None else self._samples(noise, "noise")
        if count is None:
            count = len(noise) if noise is not None else self._count(conditions)
        check_integer("count", count, 1)
        if noise is None:
            noise = generator.standard_normal((count, *self._shape(shape)), np.float32)
        elif shape is not None and self._shape(shape) != noise.shape[1:]:
            raise ShapeError(f"shape is {list(shape)}, but noise has {list(noise.shape[1:])}.")
        elif len(noise) != count:
            raise ShapeError(f"count is {count}, but noise has {len(noise)} rows.")
        if not (isinstance(guidance, numbers.Real) and math.isfinite(guidance)):
            raise InputError(f"guidance is {guidance!r}; it must be a finite number.")
        given = self._conditions(conditions, count)
        if guidance != 1:
            other = self._conditions(conditions | self._opposite(given, negative or {}), count)
            for name in (name for name in given if other[name].shape != given[name].shape):
                raise ShapeError(
                    f"A row of {name} has shape {list(given[name].shape[1:])}, and its negative "
                    f"has {list(other[name].shape[1:])}; they must be equal."
                )
            given = {name: np.concatenate([other[name], given[name]]) for name in given}
        elif negative:
            raise InputError("negative has no effect with a guidance of 1; raise that.")

        def predict(sample: np.ndarray, timestep: float) -> np.ndarray:
            rows = sample if guidance == 1 else np.concatenate([sample, sample])
            timesteps = np.full(len(rows), timestep, np.float32)
            result = self.model.predict(sample=rows, timestep=timesteps, **given)
            return result[:count] + guidance * (result[-count:] - result[:count])

        options: Any = {"sampler": sampler, "spacing": spacing, "eta": eta, "clip": clip}
        return denoise(predict, noise, settings.schedule, generator, steps=steps, **options)

    def _samples(self, value: Any, name: str) -> np.ndarray:
        return _rows(value, name, self.settings.shape, self._free("sample"))

    def _shape(self, shape: Sequence[int] | None) -> tuple[int, ...]:
        if shape is None:
            return self.settings.shape
        if not isinstance(shape, tuple | list):
            raise InputError(f"shape is {shape!r}; give a tuple, such as {self.settings.shape}.")
        for size in shape:
            check_integer("A size in shape", size, 1)
        _check_row(f"shape is {list(shape)}", shape, self.settings.shape, self._free("sample"))
        return tuple(shape)

    def _free(self, name: str) -> list[int]:
        return self.settings.free_axes.get(name, [])

    def _opposite(self, given: Arrays, negative: Mapping[str, Any]) -> dict[str, Any]:
        """What guidance steers away from."""
        blanks = {
            name: np.full(given[name].shape[1:], condition["blank"])
            for name, condition in self.settings.conditions.items()
            if condition["blank"] is not None
        }
        if not negative and not (blanks and self.settings.condition_dropout):
            raise InputError(
                "Guidance needs conditions that training sometimes drops, and this model has none. "
                "Build it with conditions and a condition_dropout, or give negative."
            )
        return (blanks if self.settings.condition_dropout else {}) | dict(negative)

    def _count(self, conditions: Mapping[str, Any]) -> int:
        return max((len(rows) for rows in self._checked(conditions).values()), default=1)

    def _conditions(self, conditions: Mapping[str, Any], count: int) -> Arrays:
        arrays = self._checked(conditions)
        for name, rows in arrays.items():
            if len(rows) not in (1, count):
                raise ShapeError(f"{name} has {len(rows)} rows; give {count}, or one for all.")
        return {name: np.broadcast_to(x, (count, *x.shape[1:])) for name, x in arrays.items()}

    def _checked(self, conditions: Mapping[str, Any]) -> Arrays:
        expected = self.settings.conditions
        if conditions.keys() != expected.keys():
            raise ArgumentError(
                f"This model takes the conditions {list(expected)}; got {list(conditions)}."
            )
        arrays = {
            name: _rows(x, name, expected[name]["shape"], self._free(name))
            for name, x in conditions.items()
        }
        if "labels" in arrays:
            labels = arrays["labels"] = cast(arrays["labels"], np.dtype(np.int64), "labels")
            none = expected["labels"]["blank"] or 0
            if len(bad := labels[(labels < 0) | (labels > none)]):
                raise IndexRangeError(
                    f"labels has {bad[0]}; the classes are 0 to {none - 1}, and {none} means none."
                )
        return arrays


def _check_row(what: str, found: Sequence[int], shape: Sequence[int], free: Sequence[int]) -> None:
    """The brick has the last word on a free size, which may have to be a multiple."""
    loose = {axis % len(shape) for axis in free}
    if len(found) != len(shape) or not all(
        0 < size <= most if axis in loose else size == most
        for axis, (size, most) in enumerate(zip(found, shape, strict=True))
    ):
        sizes = (f"{'up to ' * (axis in loose)}{most}" for axis, most in enumerate(shape))
        raise ShapeError(f"{what}; the model takes [{', '.join(['rows', *sizes])}].")


def _rows(value: Any, name: str, shape: Sequence[int], free: Sequence[int]) -> np.ndarray:
    """Checks an array, and returns it as [rows, *shape]. One without that first axis is one row."""
    array = as_array(value, name)
    rows = array[None] if array.ndim == len(shape) else array
    found = rows.shape[1:] if rows.size else rows.shape  # an empty array fits nothing
    _check_row(f"{name} has shape {list(array.shape)}", found, shape, free)
    if not np.isfinite(rows).all():
        place = np.argwhere(~np.isfinite(rows))[0]
        raise InputError(f"{name}{place.tolist()} is {rows[*place]}; it must be finite.")
    return rows
