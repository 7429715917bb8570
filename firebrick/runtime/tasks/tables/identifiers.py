"""Tells a column that names people or things from one that describes them.

A category's labels are stored in the brick, and its samples give them back as they are.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

FEW_LABELS = 20
MOST_LABELS = 1000
_FORMS = {
    "e-mail addresses": r".*[\w.+-]@[\w-]+\.[a-z]{2,}.*",
    "UUIDs or hashes": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{24,}",
    "network addresses": r"\d{1,3}(\.\d{1,3}){3}|[0-9a-f]{2}(:[0-9a-f]{2}){5}",
    # A range such as 10000-20000 and a number with decimals are neither.
    "telephone or account numbers": r"(?!\d+ ?[-.] ?\d+$)(\+|[a-z]{2})?([ ()-]{0,2}\d){9,}",
}
_HEADING = re.compile(
    r"(^|.*_)(id|uuid|guid|ssn|iban|e_?mail|(tele)?phone|address|passport"
    r"|(first|last|full|sur|user)_?name|(account|card|passport|phone)_?(number|no))|name"
)


def identifying_labels(name: Any, labels: Sequence[Any]) -> str | None:
    """Why a column with these cells looks like an identifier, if it does."""
    counts = Counter(labels)
    texts = [label.strip().lower() for label in counts if isinstance(label, str)]
    for kind, form in _FORMS.items():
        if any(re.fullmatch(form, text) for text in texts):
            return f"it holds {kind}"
    if all(isinstance(label, bool) for label in counts):
        return None
    alone = sum(count == 1 for count in counts.values())
    are_rare = 3 * len(counts) >= len(labels) or alone >= 0.8 * len(counts)
    if (
        alone > max(len(labels) / 2, 1)
        or (len(counts) > FEW_LABELS and (are_rare or _is_heading(name)))
        or len(counts) > MOST_LABELS
    ):
        return f"it has {len(counts)} different labels in {len(labels)} rows"
    return None


def identifying_numbers(name: Any, numbers: Sequence[Any]) -> str | None:
    """The same for a numeric column. Only its heading tells a serial number from an amount."""
    if not _is_heading(name) or any(number % 1 for number in numbers):
        return None
    count = len(set(numbers))
    is_many = count > min(FEW_LABELS, max(len(numbers) / 2, 1))
    return f"it has that heading, and {count} different whole numbers" if is_many else None


def _is_heading(name: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", str(name))
    return bool(_HEADING.fullmatch(words.lower()))
