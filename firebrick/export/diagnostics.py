"""Collects a diagnostic for everything that cannot be compiled, so that one build reports all."""

from firebrick.export.source_location import SourceLocation
from firebrick.runtime.errors import UnsupportedError


class Diagnostics:
    def __init__(self) -> None:
        self._found: list[tuple[SourceLocation, str]] = []

    def __len__(self) -> int:
        return len(self._found)

    def add(self, location: SourceLocation, reason: str) -> None:
        self._found.append((location, reason))

    def first(self) -> tuple[str, SourceLocation]:
        """The first reason, as the start of a sentence, and its place."""
        location, reason = self._found[0]
        return f"{location.op or 'With free sizes'}: {reason.rstrip('.')}", location

    def report(self) -> str:
        """Lists the diagnostics. Each op and line appears once, however many layers run it."""
        distinct: dict[object, str] = {}
        for location, reason in self._found:
            place = (location.file, location.line) if location.file else location.module
            what = f"{location.op}: {reason}" if location.op else reason
            distinct.setdefault((place, what), f"- {what}\n  at {location}")
        return "\n".join(distinct.values())

    def raise_if_any(self) -> None:
        if self._found:
            raise UnsupportedError(f"Firebrick cannot compile these:\n{self.report()}")
