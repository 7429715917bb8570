"""A made-up table with every kind of column, and a way to a synthesizer of it."""

import numpy as np

import firebrick


def people(rows=600, seed=0):
    """Age decides the pay and the role."""
    generator = np.random.default_rng(seed)
    age = generator.integers(18, 70, rows)
    pay = (1000 * age + generator.normal(0, 3000, rows)).round(2)
    role = np.where(age < 40, "junior", "senior").astype(object)
    pay[generator.random(rows) < 0.2], role[generator.random(rows) < 0.1] = np.nan, None
    return {
        "role": role,
        "age": age,
        "country": ["NO"] * rows,
        "pay": pay,
        "hours": np.full(rows, 37.5),
        "remote": generator.random(rows) < 0.3,
    }


def public_columns():
    return firebrick.columns_of(people()) | {
        "age": {"low": 18, "high": 69, "decimals": 0},
        "pay": {"low": 0, "high": 90_000, "decimals": 2, "missing": True},
        "hours": {"low": 37.5, "high": 37.5},
    }


def synthesizer_of(name, columns, folder, **options):
    recipe = firebrick.models.recipe(name, columns=columns, **options)
    path = firebrick.build(recipe, folder / "table.brick", check=False, golden=False)
    return firebrick.Synthesizer(firebrick.load(path, threads=1))


def assert_like_people(rows):
    """In kinds and units, whatever the model has learned."""
    assert list(rows) == list(people())
    assert (rows["age"].dtype, rows["remote"].dtype) == (np.int64, bool)
    assert set(rows["age"].flat) <= set(range(18, 70))
    assert set(rows["role"].flat) <= {"junior", "senior", None}
    assert (set(rows["country"].flat), set(rows["hours"].flat)) == ({"NO"}, {37.5})
    paid = rows["pay"][~np.isnan(rows["pay"])]
    assert 0 <= paid.min() < paid.max() <= 90_000
    np.testing.assert_array_equal(paid, paid.round(2))


def correlations(rows):
    """Of age with pay, and with being senior."""
    age, pay, role = (rows[name].ravel() for name in ("age", "pay", "role"))
    paid, known = ~np.isnan(pay), np.isin(role, ["junior", "senior"])
    return np.corrcoef(age[paid], pay[paid])[0, 1], np.corrcoef(
        age[known], role[known] == "senior"
    )[0, 1]
