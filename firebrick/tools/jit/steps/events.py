"""The outline of a traced step: its backward passes and updates, with the ops of each."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx


class Backward(NamedTuple):
    root: fx.Node | None  # None unless it is a plain `loss.backward()`
    reached: set[int]  # the ids of the parameters


@dataclass(eq=False)
class Event:
    kind: str  # zero_grad, backward, clip, step, schedule, setting, scaler or assignment
    subject: Any
    start: int  # its ops are these of the graph's
    stop: int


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

    def begin(self, kind: str, subject: Any) -> Event:
        """It holds no ops until its `end`."""
        self.append(Event(kind, subject, len(self._graph.nodes), len(self._graph.nodes)))
        return self[-1]

    def end(self, event: Event) -> None:
        event.stop = len(self._graph.nodes)

    @contextmanager
    def during(self, kind: str, subject: Any) -> Iterator[None]:
        event = self.begin(kind, subject)
        yield
        self.end(event)
