"""Turns the results of tests/op_db.py into the page of supported ops."""

from collections import Counter

OUTCOMES = ["wrong", "crash", "dynamic", "refused", "pass"]
"""An op has the first of these that any of its samples has."""

DYNAMIC = {"argwhere", "masked_select", "nonzero", "unique", "unique_consecutive"}
DYNAMIC |= {"item", "equal", "allclose"}  # these return Python values
DYNAMIC |= {"repeat_interleave", "tensor_split", "__getitem__"}  # in some samples
"""The ops whose results have no static shape. Any other op that is refused counts against us."""


def status(record):
    if record is None:
        return "not run"
    is_partial = record["counts"].get("pass", 0) < record["samples"]
    return "partly run" if record["outcome"] == "pass" and is_partial else record["outcome"]


def summary(records):
    counts = Counter(map(status, records.values()))
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) + "."


def page(records):
    return summary(records)
