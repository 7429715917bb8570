"""The outline of a traced step: its backward passes and updates, with the ops of each."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import fx


@dataclass
class Event:
    kind: str  # "zero_grad", "backward", "step", "schedule" or "scaler"
    subject: Any
    start: int  # the position in the graph of its first op
    stop: int = 0


class Events(list[Event]):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__()
        self._graph = graph
        # For an optimizer that runs in eager, after the program: why it does, and from which op on.
        self.why_eager, self.settled_at = "", 0
        self.eager: list[Any] = []  # the optimizers and schedulers whose step comes that late

    @property
    def why_settled(self) -> str:
        return (
            f"it goes on after the step of an optimizer that cannot be compiled. {self.why_eager}"
        )

    def settle(self, reason: str) -> None:
        if not self.why_eager:
            self.why_eager, self.settled_at = reason, len(self._graph.nodes)

    @contextmanager
    def during(self, kind: str, subject: Any) -> Iterator[None]:
        self.append(event := Event(kind, subject, len(self._graph.nodes)))
        yield
        event.stop = len(self._graph.nodes)
