"""Recognises weights that a kernel converts as it loads them, which avoids a converted copy."""

from dataclasses import dataclass, replace

import numpy as np

from firebrick.compile.ir.expressions import Apply, Expression, Load
from firebrick.runtime.manifest import STATE


@dataclass(frozen=True)
class Weight:
    """A weight that is rounded to a 16-bit float, or stored as int8 and multiplied by `scales`."""

    values: Load
    scales: tuple[Load, ...] = ()
    rounding: np.dtype | None = None

    @staticmethod
    def of(element: Expression) -> "Weight | None":
        match element:
            case Apply("bfloat16" | "float16", (Load() as values,)) if _is_state(values):
                return Weight(values, rounding=np.dtype(element.function))
            case Apply("bfloat16" | "float16", (inner,)):
                # int8 is exact in both 16-bit types, so the rounding is dropped.
                return found if (found := Weight.of(inner)) and found.scales else None
            case Apply("cast", (Load() as values,)) if _is_state(values):
                is_decoded = values.dtype == np.int8 and element.dtype.kind == "f"
                return Weight(values) if is_decoded else None
            case Apply("mul", (inner, Load() as scale)) if _is_state(scale):
                if (found := Weight.of(inner)) and not found.rounding:
                    return replace(found, scales=(*found.scales, scale))
        return None


def _is_state(load: Load) -> bool:
    return not load.indirect and bool(place := load.buffer.place) and place[0] == STATE  # type: ignore[index]
