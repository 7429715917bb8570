"""Dynamic loss scaling for float16, by the rule of torch's GradScaler."""

from typing import NamedTuple

from firebrick.runtime.errors import InputError

FIRST_SCALE = 2.0**16
GROWTH_INTERVAL = 2000
# A long run of bad batches, or of zero gradients, must leave a scale that float32 can invert.
LEAST_SCALE, MOST_SCALE = 2.0**-64, 2.0**64


class LossScale(NamedTuple):
    value: float = FIRST_SCALE
    clean_steps: int = 0

    def after(self, *, skipped: bool) -> "LossScale":
        if skipped:
            return LossScale(max(self.value / 2, LEAST_SCALE))
        if self.clean_steps + 1 < GROWTH_INTERVAL:
            return LossScale(self.value, self.clean_steps + 1)
        return LossScale(min(self.value * 2, MOST_SCALE))


def chosen_scale(value: float) -> LossScale:
    if not LEAST_SCALE <= value <= MOST_SCALE:
        raise InputError(f"loss_scale is {value}; it must be from 2**-64 to 2**64.")
    return LossScale(float(value))
