"""What a verification, or a check against goldens, found."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from firebrick.runtime.errors import VerificationError


@dataclass(frozen=True)
class Comparison:
    """One tensor of one call. Errors are relative to the tensor's size."""

    call: str
    step: int
    kind: str  # such as output, loss or gradient; docs/reference/verification.md lists them
    name: str
    ok: bool
    error: float = 0.0
    eager_error: float = 0.0
    allowed: float = 0.0
    remark: str = ""
    sizes: dict[str, int] = field(default_factory=dict, hash=False)  # of the call's free dimensions


@dataclass(frozen=True)
class Finding:
    """Where the first failure comes from."""

    blame: str  # capture, compiler, optimizer, runtime, recipe or unknown
    reason: str
    op: str | None = None
    file: str | None = None
    line: int | None = None
    place: str | None = None
    """The file, line, module and code, in words."""
    reproducer: str | None = None

    def __str__(self) -> str:
        parts = {"First bad op": self.op, "At": self.place, "Reproducer": self.reproducer}
        lines = [f"{title}: {text}" for title, text in parts.items() if text]
        return "\n".join([f"Blame: {self.blame}. {self.reason}", *lines])


@dataclass(repr=False)
class Report:
    """How a brick compares with eager torch: what `verify` and `Model.check` return.

    It is true if it is `ok`. Printing it gives a row for each tensor, at its worst step.

    Attributes:
        comparisons: One for each tensor of each call. Each has `call`, `step`, `kind`, `name` and
            `ok`, and an `error` beside `eager_error` and `allowed`, relative to the tensor's size.
            Its `sizes` has the value of each free dimension at that step.
        without_gradient: Parameters that are not frozen, but that no objective trains.
        notes: Remarks on how the check was made.
        finding: Where the first failure comes from, if that was looked for. It has `blame` and
            `reason`, and where they are known, the `op`, its `place` and a `reproducer`.
        doubts: Why comparisons that passed could not have shown a fault. Empty if they could.
        quantization_cost: For a quantized brick, by call, how far its results on the example are
            from those of the original weights, as a fraction of their norm.
    """

    comparisons: list[Comparison] = field(default_factory=list)
    without_gradient: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    finding: Finding | None = None
    doubts: list[str] = field(default_factory=list)
    quantization_cost: dict[str, float] = field(default_factory=dict)

    @property
    def failures(self) -> list[Comparison]:
        """The comparisons that did not pass."""
        return [comparison for comparison in self.comparisons if not comparison.ok]

    @property
    def ok(self) -> bool:
        """Whether every comparison passed. It may be True while there are `doubts`."""
        return not self.failures

    @property
    def sizes(self) -> dict[str, list[dict[str, int]]]:
        """For each call with free dimensions, the values at which it was compared, in order."""
        found: dict[str, list[dict[str, int]]] = {}
        for each in self.comparisons:
            if each.sizes and each.sizes not in found.setdefault(each.call, []):
                found[each.call].append(each.sizes)
        return found

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.summary()

    def __str__(self) -> str:
        """A row for each tensor, at its worst step."""
        worst: dict[tuple[str, str, str], Comparison] = {}
        for each in sorted(self.comparisons, key=lambda each: (not each.ok, each.error)):
            worst[each.call, each.kind, each.name] = each
        order = dict.fromkeys((each.call, each.kind, each.name) for each in self.comparisons)
        return "\n".join([_table(worst[key] for key in order), *self._closing_lines()])

    def summary(self, *, most: int = 10) -> str:
        """Describe the result in a few lines.

        Args:
            most: How many failures to list.

        Returns:
            The first failures, the notes and doubts, and a verdict: OK, INCONCLUSIVE or FAILED.
        """
        table = [_table(self.failures[:most])] if self.failures else []
        return "\n".join([*table, *self._closing_lines()])

    def to_json(self) -> dict[str, Any]:
        """Convert the report to data that `json.dumps` takes.

        Returns:
            Its attributes, `ok` and `sizes`. An error that is not finite becomes None.
        """

        def finite(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
            return {
                k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in pairs
            }

        return {"ok": self.ok, "sizes": self.sizes, **asdict(self, dict_factory=finite)}

    def _closing_lines(self) -> list[str]:
        lines = [
            f"Sizes of {call}: {'; '.join(map(sizes_in_words, compared))}"
            for call, compared in self.sizes.items()
        ]
        lines += [*self.notes, *self.doubts]
        if self.quantization_cost:
            lines.append(f"Quantizing moves {cost_in_words(self.quantization_cost)}.")
        if self.without_gradient:
            lines.append(f"No gradient reaches: {', '.join(self.without_gradient)}")
        if self.finding:
            lines.append(str(self.finding))
        total = len(self.comparisons)
        verdict = f"all {total} checks pass" if self.ok else f"{len(self.failures)} of {total} fail"
        word = "FAILED" if not self.ok else "INCONCLUSIVE" if self.doubts else "OK"
        return [*lines, f"{word}: {verdict}"]


def require_ok(report: Report, problem: str) -> None:
    """Raises VerificationError if the report is not ok, with `problem` and its summary."""
    if not report.ok:
        error = VerificationError(f"{problem}\n{report.summary()}")
        error.report = report
        raise error


def cost_in_words(cost: Mapping[str, float]) -> str:
    return ", ".join(f"the result of {call} by {change:.2%}" for call, change in cost.items())


def sizes_in_words(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items())


def _table(comparisons: Iterable[Comparison]) -> str:
    rows = [["call", "step", "sizes", "kind", "tensor", "error", "eager's", "allowed", ""]]
    for each in comparisons:
        numbers = [f"{number:.1e}" for number in (each.error, each.eager_error, each.allowed)]
        numbers = [""] * 3 if each.remark and not each.allowed else numbers
        verdict = f"{'ok' if each.ok else 'FAIL'} {each.remark}"
        step = [str(each.step), sizes_in_words(each.sizes)]
        rows.append([each.call, *step, each.kind, each.name, *numbers, verdict])
    has_sizes = any(row[2] for row in rows[1:])
    return in_columns(rows if has_sizes else [row[:2] + row[3:] for row in rows])


def in_columns(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
