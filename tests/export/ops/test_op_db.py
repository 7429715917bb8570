import pytest


@pytest.mark.slow
def test_nine_in_ten_ops_pass_and_none_is_wrong():
    from scripts import op_db  # building the database takes seconds

    records = dict(op_db.run(op_db.operators(), op_db.parse([])))
    outcomes = [record["outcome"] for record in records.values()]
    faults = {name: r["notes"] for name, r in records.items() if r["outcome"] in ("wrong", "crash")}
    assert not faults
    assert outcomes.count("pass") >= 0.9 * (len(outcomes) - outcomes.count("dynamic"))
