"""What `firebrick profile --scaling` adds to a call's profile."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from firebrick.runtime.report import in_columns
from firebrick.tools.cli import options
from firebrick.tools.cli.output import count
from firebrick.tools.scaling import Overheads, Prediction, Timeline, predict

THREADS, EXPLAINED = (2, 4, 8, 16, 32, 64), 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scaling",
        nargs="*",
        type=options.at_least(1),
        metavar="N",
        help="also predict the speed-up on these numbers of threads (default: 2 4 8 16 32 64)",
    )
    parser.add_argument(
        "--bandwidth",
        type=options.at_least(0.1, float),
        metavar="GB_PER_S",
        help="of the memory that bounds the prediction (default: this machine's measured peak)",
    )


def report(
    timeline: Timeline, costs: Overheads, bandwidth: float, threads: Sequence[int] = ()
) -> dict[str, Any]:
    """The losses are those of the last of `threads`."""
    predictions = {n: predict(timeline, n, costs, bandwidth) for n in threads or THREADS}
    explained = predictions[threads[-1] if threads else EXPLAINED]
    pooled, seconds = [x.groups for x in timeline.submissions if x.is_pooled], timeline.seconds
    return {
        "is_prediction": True,
        "one_thread_seconds": seconds,
        "submissions": len(pooled),
        "barriers": sum(len(groups) - 1 for groups in pooled),
        "seconds_of_each": costs._asdict(),
        "gb_per_second": bandwidth / 1e9,
        "predictions": [
            {
                "threads": each.threads,
                "seconds": each.seconds,
                "speed_up": seconds / each.seconds,
                "speed_up_at_bandwidth": seconds / each.bounded_seconds,
            }
            for each in predictions.values()
        ],
        "losses": {
            "threads": explained.threads,
            "overheads": dict(explained.overheads),
            "kernels": _kernel_losses(explained),
        },
    }


def _kernel_losses(prediction: Prediction) -> list[dict[str, Any]]:
    """Equal kernels share a row, under the origin of the first. The largest loss comes first."""
    alike = defaultdict(list)
    for work, seconds in prediction.losses:
        alike[work.kernel, len(work.workgroups) // work.gap].append((work, seconds))
    rows: list[dict[str, Any]] = [
        {
            "kernel": kernel,
            "origin": pairs[0][0].origin,
            "seconds": sum(seconds for _, seconds in pairs),
            "count": len(pairs),
            "workgroups": workgroups,
            "longest_workgroup_seconds": max(max(work.workgroups) for work, _ in pairs),
        }
        for (kernel, workgroups), pairs in alike.items()
    ]
    return sorted(rows, key=lambda row: -row["seconds"])


def text(facts: dict[str, Any], top: int) -> str:
    losses = facts["losses"]
    speeds = [["threads", "ms", "speed-up", f"at {facts['gb_per_second']:.0f} GB/s of memory"]]
    for row in facts["predictions"]:
        ratios = (f"{row[key]:.1f}x" for key in ("speed_up", "speed_up_at_bandwidth"))
        speeds.append([str(row["threads"]), f"{row['seconds'] * 1e3:.3f}", *ratios])
    cells = [["ms lost", "count", "workgroups", "longest ms", "kernel", "origin"]]
    for row in losses["kernels"][:top]:
        lost, longest = (f"{row[x] * 1e3:.3f}" for x in ("seconds", "longest_workgroup_seconds"))
        counts = str(row["count"]), str(row["workgroups"])
        cells.append([lost, *counts, longest, row["kernel"], row["origin"]])
    parts = {"idle threads": sum(row["seconds"] for row in losses["kernels"])} | losses["overheads"]
    return "\n".join(
        [
            f"A prediction, not a measurement, from each workgroup's time on one thread: "
            f"{facts['one_thread_seconds'] * 1e3:.3f} ms in all, with "
            f"{count(facts['submissions'], 'submission')} and "
            f"{count(facts['barriers'], 'barrier')} on the pool.",
            in_columns(speeds),
            f"Lost on {count(losses['threads'], 'thread')}, in ms: "
            + ", ".join(f"{name} {seconds * 1e3:.3f}" for name, seconds in parts.items())
            + ". The kernels that idle threads wait for:",
            in_columns(cells),
        ]
    )
