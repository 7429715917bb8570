"""Collects all that cannot be compiled, so that one build reports all of it."""

from firebrick.export.source_location import Origin
from firebrick.runtime.errors import UnsupportedError


class Refusals:
    def __init__(self) -> None:
        self._found: list[tuple[Origin, str]] = []

    def __len__(self) -> int:
        return len(self._found)

    def add(self, origin: Origin, reason: str) -> None:
        self._found.append((origin, reason))

    def report(self) -> str:
        """Each op and line once, however many layers run it."""
        distinct: dict[object, str] = {}
        for origin, reason in self._found:
            place = (origin.file, origin.line) if origin.file else origin.module
            what = f"{origin.op}: {reason}" if origin.op else reason
            distinct.setdefault((place, what), f"- {what}\n  at {origin}")
        return "\n".join(distinct.values())

    def raise_if_any(self) -> None:
        if self._found:
            raise UnsupportedError(f"Firebrick cannot compile these:\n{self.report()}")
