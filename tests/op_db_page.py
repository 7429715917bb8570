"""Turns the results of tests/op_db.py into the page of supported ops."""

from collections import Counter

OUTCOMES = ["wrong", "crash", "dynamic", "refused", "pass"]
"""An op has the first of these that any of its samples has."""

DYNAMIC = {"item", "equal", "allclose", "tensor_split", "narrow"}
"""Their results are Python numbers, or their samples give sizes as tensors."""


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
