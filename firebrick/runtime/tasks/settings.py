"""A task's settings travel in its model's metadata, and so in the brick."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from firebrick.runtime.errors import BrickError
from firebrick.runtime.model import Model

METADATA_KEY = "firebrick.task"
Scaling = Literal["window", "mean", "global"]


@dataclass(frozen=True, kw_only=True)
class SeriesSettings:
    """How a model wants series cut and scaled. docs/models/forecasting.md describes the arrays."""

    task: str
    batch_size: int
    lookback: int
    scaling: Scaling
    horizon: int = 0
    channels: int = 1
    past_covariates: int = 0
    known_covariates: int = 0
    static_covariates: int = 0
    categories: tuple[int, ...] = ()
    quantiles: tuple[float, ...] = ()
    gaps: bool = False

    def metadata(self) -> dict[str, Any]:
        fields = asdict(self).items()
        return {METADATA_KEY: {k: list(v) if isinstance(v, tuple) else v for k, v in fields}}


def saved_settings(model: Model, task: str) -> dict[str, Any]:
    if not hasattr(model, "metadata"):
        raise BrickError(f"A task takes a model from firebrick.load; got a {type(model).__name__}.")
    saved = model.metadata.get(METADATA_KEY, {})
    if saved.get("task") != task:
        purpose = f"is for {saved['task']}" if saved else "names no task"
        raise BrickError(
            f"This brick {purpose}. For {task}, build one from a recipe of firebrick.models."
        )
    return saved
