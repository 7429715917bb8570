"""Each op of torch's database does what docs/reference/ops.md says of it.

The whole database takes long. Choose some ops with `-m slow -k "linalg or sort"`.
"""

import json
import re

import pytest

from scripts import op_db_page
from tests.support.cli import ROOT, python

PAGE = (ROOT / "docs/reference/ops.md").read_text()
CLAIMS = op_db_page.claims(PAGE)


@pytest.fixture(scope="module")
def op_db():
    from scripts import op_db  # building the database takes seconds

    return op_db


@pytest.fixture(scope="module")
def records(op_db, request):
    """The results of the selected ops, which run together so that they share compiled modules."""
    tests = (each for each in request.session.items if each.module is request.module)
    names = [each.callspec.params["op"] for each in tests if "op" in each.fixturenames]
    return dict(op_db.run(names, op_db.parse([])))


def test_the_headline_counts_the_ops_that_the_page_lists():
    statuses = [claim.status for claim in CLAIMS.values()]
    static, passing = len(statuses) - statuses.count("dynamic"), statuses.count("pass")
    headline = re.search(r"Of the (\d+) ops .*?\*\*(\d+) \((.*?)\)", PAGE, re.DOTALL)
    assert headline.groups() == (str(static), str(passing), f"{passing / static:.1%}")
    assert set(statuses) == {"pass", "refused", "dynamic"}


@pytest.mark.slow
def test_the_script_finds_what_the_page_says_of_one_op_of_each_kind(tmp_path):
    """In a process of its own, since importing the database changes torch's global settings."""
    ops, results = ["tanh", "to_sparse", "argwhere"], tmp_path / "results.jsonl"
    done = python("-m", "scripts.op_db", *ops, "--results", results)
    assert done.returncode == 0, done.stdout + done.stderr
    found = dict(map(json.loads, results.read_text().splitlines()))
    assert [op_db_page.claim_of(found[op]) for op in ops] == [CLAIMS[op] for op in ops]


@pytest.mark.slow
def test_the_page_lists_every_op_of_the_database(op_db):
    assert CLAIMS.keys() == op_db.operators().keys()


@pytest.mark.slow
@pytest.mark.parametrize("op", CLAIMS)
def test_an_op_does_as_the_page_says(op, records):
    assert op_db_page.claim_of(records[op]) == CLAIMS[op], records[op]["notes"]
