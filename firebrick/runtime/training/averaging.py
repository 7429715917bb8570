"""The moving average of the weights. It is kept as one more moment, which is never rounded."""

from collections.abc import Mapping

from firebrick.runtime.errors import BrickError
from firebrick.runtime.format.brick import MomentKey
from firebrick.runtime.format.storage import Storage
from firebrick.runtime.manifest import Manifest
from firebrick.runtime.optimizers import AVERAGE
from firebrick.runtime.state.state import State


def require_average(manifest: Manifest) -> None:
    if not any(objective.get("averages") for objective in manifest["objectives"].values()):
        raise BrickError(
            "This brick keeps no moving average. Build it with Objective(..., average_decay=0.999)."
        )


def averages_among(moments: Mapping[MomentKey, Storage]) -> dict[int, Storage]:
    """The averages by bucket. Before the first step there are none, and the weights stand in."""
    return {bucket: storage for (_, name, bucket), storage in moments.items() if name == AVERAGE}


def adopt_averages(state: State) -> None:
    """Make each average the weights, and drop all moments."""
    moments = state.moments()
    state.revision += 1
    # Dropping comes first, as it ends the state's hold on a storage under any key.
    state.drop(moments)
    state.replace(averages_among(moments).items())
