"""The results of ops whose arguments have free sizes."""

from collections.abc import Callable
from typing import Any


def result_of(op: Any, args: Any, kwargs: Any, compute: Callable[[Any, Any, Any], Any]) -> Any:
    return compute(op, args, kwargs)
