"""Writes the results of scripts/op_db.py as the page of supported ops, and reads them back."""

import re
import textwrap
from collections import Counter, defaultdict
from typing import NamedTuple

import torch

from scripts.op_db_rules import UNAMBIGUOUS

OUTCOMES = ["wrong", "crash", "dynamic", "refused", "pass"]
"""An op has the first of these that any of its samples has."""

DYNAMIC = {"argwhere", "masked_select", "nonzero", "unique", "unique_consecutive"}
DYNAMIC |= {"item", "equal", "allclose"}  # these return Python values
DYNAMIC |= {"repeat_interleave", "tensor_split", "__getitem__"}  # in some samples
"""The ops whose results have no static shape. Any other op that is refused counts against us."""

_TITLES = {
    "wrong": "Wrong",
    "crash": "Crashed",
    "refused": "Refused",
    "dynamic": "Refused, with a result whose shape depends on the data",
    "not run": "Not run",
    "partly run": "Pass, with only some samples run",
    "pass": "Pass",
}

_TABULATED = ("wrong", "crash", "refused")

_METHOD = """\
A refused op stops the build with an `UnsupportedError` that gives its source line. Supply what is
missing with `firebrick.register_decomposition`.

## How they are tested

    python -m scripts.op_db --page docs/reference/ops.md  # writes this page; --resume goes on
    python -m scripts.op_db 'nn.functional.*pool*' --max-samples 5
    pytest -m slow tests/export/ops/test_op_db.py -k linalg  # holds each op to this page

Each sample is compiled as a method whose tensors and cotangents are run-time inputs. A result
passes by the rule of [verify](verification.md): its error against float64 eager is at most 8 times
that of float32 eager, plus 100 roundings of its largest element (for a gradient, of at least 1).
Random ops are compared with eager on the same draws, and `tests/export/ops/test_distributions.py`
compares their distributions with torch's. The jiterator's ops need CUDA and are left out. Some ops
have more than one right answer:"""

_LIMITS = """\
## Differences from eager

- Arithmetic takes denormal numbers (below 1.2e-38 in float32) for zero, and gives zero in their
  place, as torch does after `torch.set_flush_denormal(True)`. Copies keep them.
  [Spreads and norms](numerics.md#spreads-and-norms) are scaled, so their squares do not vanish.
- `sin`, `cos` and `tan` give NaN for float64 arguments beyond float32's range, 3.4e38.
- Random ops draw from Firebrick's own generator, so they follow torch's distributions and not its
  numbers. A uniform draw has 24 random bits, in float64 too.
- An index out of range raises `IndexError`, also where eager raises `RuntimeError`.
- A `_foreach` op runs as the ordinary op on each tensor of its lists, and has that op's gradient.
- The gradient of a Gamma, Beta or Dirichlet sample by its concentration is refused.
- [bfloat16 and float16](precision.md) are computed in float32, and returned as that.
- Where torch leaves the order of ties open, as in `sort`, `topk`, `kthvalue` and `mode`, a brick
  takes that of a stable sort.

## Free sizes

Almost every op takes [free sizes](../guide/sizes.md) on any axis. With `--free all`, the script
above frees the axes of each sample, and compares at several sizes. These need a fixed one:

| op | what must be fixed |
| --- | --- |
| `unbind`, `split`, `chunk`, iterating over a tensor | the number of results |
| `combinations`, `ormqr`, `linalg.multi_dot`, a matrix norm of order 2 | their own axes |
| a transposed convolution | its weight's shape |
| `linalg.lu`, `linalg.lstsq` and their kin | which side of the matrix is the longer |

torch's second derivatives of BatchNorm, InstanceNorm, GLU and a strided convolution need fixed
sizes. A loss that takes one, as a gradient penalty does, is traced again in plain ops. A
convolution over free sides then computes every position and keeps some, at several times the cost.

## Writes in place

A call may write through any view, `unfold`, `expand` and `as_strided` included. An elementwise
write through windows that overlap, as in `x.unfold(0, 4, 2).add_(frames)`, reaches each element
once for each window, up to 64, in eager's order. Other writes to overlapping elements are refused.

A brick never changes its arguments, and `predict` never changes its state:

| The call writes | Result |
| --- | --- |
| to an argument, to prepare its data, as in `x /= 255` or `x += self.shift` | lasts for that call |
| to a dict, what its own tensors give, or new keys if it is returned | lasts for that call |
| anything else to an argument, such as a cache, a state or a position | refused; use a copy |
| in `predict`, to a buffer or weight that a later call reads | refused; use a `Method` |
| in `predict`, to a buffer that no call reads back | lasts for that call |
| in `predict`, what every call repeats, such as a weight's mask | lasts for that call |"""


def status(record):
    if record is None:
        return "not run"
    is_partial = record["counts"].get("pass", 0) < record["samples"]
    return "partly run" if record["outcome"] == "pass" and is_partial else record["outcome"]


class Claim(NamedTuple):
    """What the page says of one op. It counts the samples only of ops that are in a table."""

    status: str
    passing: str | None = None


def claim_of(record):
    if (found := status(record)) not in _TABULATED:
        return Claim(found)
    counts = record["counts"]
    return Claim(found, f"{counts.get('pass', 0)} of {sum(counts.values())} run")


def claims(text):
    """Each op's claim in a page that `page` wrote."""
    sections = dict(section.split("\n", 1) for section in text.split("\n## ")[1:])
    found = {}
    for key, title in _TITLES.items():
        section = sections.get(title, "")
        if key in _TABULATED:
            rows = re.findall(r"^\| `(.*?)` \| (.*?) \|", section, re.MULTILINE)
            found |= {name: Claim(key, passing) for name, passing in rows}
        else:
            found |= dict.fromkeys(re.findall(r"`(.*?)`", section), Claim(key))
    return found


def summary(records):
    counts = Counter(map(status, records.values()))
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) + "."


def page(records):
    groups = defaultdict(list)
    for name in sorted(records):
        groups[status(records[name])].append(name)
    static, passing = len(records) - len(groups["dynamic"]), len(groups["pass"])
    samples = sum(record["counts"].get("pass", 0) for record in records.values() if record)
    parts = [
        "# Supported ops",
        _wrapped(
            f"Of the {static} ops with static output shapes in torch {torch.__version__}'s op "
            f"database, **{passing} ({passing / static:.1%}) pass on all their float32 samples**, "
            f"in values and gradients. {samples} samples pass in all."
        ),
        _table(["result", "ops"], [[title, len(groups[key])] for key, title in _TITLES.items()]),
        _METHOD,
        _table(["ops", "what is compared"], _rules()),
        _LIMITS,
    ]
    for key in filter(groups.__getitem__, _TITLES):
        parts.append(f"## {_TITLES[key]}")
        if key in _TABULATED:
            rows = [_explained(name, records[name], key) for name in groups[key]]
            parts.append(_table(["op", "samples that pass", "the others"], rows))
        else:
            parts.append(_wrapped(_listed(groups[key])))
    return "\n\n".join(parts) + "\n"


def _explained(name, record, outcome):
    reason = record["notes"][outcome][0].splitlines()[0].partition(": SampleInput")[0]
    return [f"`{name}`", claim_of(record).passing, reason.partition(". ")[0]]


def _rules():
    names = defaultdict(list)
    for name, rule in UNAMBIGUOUS.items():
        names[rule.__doc__.splitlines()[0]].append(name)
    return [[_listed(ops), text] for text, ops in names.items()]


def _listed(names):
    return ", ".join(f"`{name}`" for name in names)


def _wrapped(text):
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
