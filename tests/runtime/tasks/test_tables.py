"""Reading and encoding tables, and a synthesizer's calls."""

import json

import numpy as np
import pytest

import firebrick
from firebrick.runtime.tasks.tables.batches import Conditional, Sequences
from firebrick.runtime.tasks.tables.cells import cells_of
from firebrick.runtime.tasks.tables.columns import parsed
from firebrick.runtime.tasks.tables.encoding import decode, encode
from firebrick.runtime.tasks.tables.mixtures import fit_mixture
from firebrick.runtime.tasks.tables.scales import Scale
from firebrick.runtime.tasks.tables.settings import TableSettings
from tests.support.cli import python, report
from tests.support.compare import everything
from tests.support.tables import assert_like_people, correlations, people, synthesizer_of


def encoded(table, scaling="range", batching="even", **more):
    columns = parsed(firebrick.columns_of(table))
    modes = 10 * (scaling in ("modes", "copula"))
    settings = TableSettings(
        columns=columns,
        batch_size=20_000,
        scaling=scaling,
        batching=batching,
        anneal=False,
        modes=modes,
        **more,
    )
    cells = cells_of(table, columns)
    scales = {each.name: Scale.found(each, cells[each.name], settings) for each in settings.numbers}
    return encode(cells, scales, settings, np.random.default_rng(0)), scales, settings


@pytest.fixture(scope="module")
def unfitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    return synthesizer_of("tvae", firebrick.columns_of(people()), folder, widths=[32]).model


@pytest.fixture(scope="module")
def fitted(unfitted):
    (synthesizer := firebrick.Synthesizer(unfitted.clone())).fit(people(), 1500)
    return synthesizer


def test_columns_are_told_apart():
    table = people() | {"zip": np.arange(600) % 2, "odd": ["a", 1, float("nan")] * 200}
    assert firebrick.columns_of(table, categorical=["zip"]) == {
        "role": ["junior", "senior", None],
        "age": "number",
        "country": ["NO"],
        "pay": {"missing": True},
        "hours": "number",
        "remote": [False, True],
        "zip": [0, 1],
        "odd": [1, "a", None],
    }


def words(count, times=1):
    return [f"word {number}" for number in range(count)] * times


@pytest.mark.parametrize(
    ("heading", "cells", "reason"),
    [
        ("a", ["ann@example.com", "bo@example.org"] * 300, "e-mail"),
        ("a", ["none"] * 99 + ["Ann <ANN@example.com>"], "e-mail"),
        ("a", ["+47 22 33 44 55", "123-45-6789"] * 50, "telephone"),
        ("a", ["123e4567-e89b-12d3-a456-426614174000"] * 9, "UUID"),
        ("a", ["10.1.2.3", "10.1.2.4"] * 50, "network"),
        ("a", ["Ann", "Bo", "Cy"], "3 different labels in 3 rows"),
        ("a", words(12) + [None] * 90, "12 different"),
        ("a", words(200, 3), "200 different"),
        ("a", words(60) + [""] * 900, "61 different"),
        ("a", words(1001, 10), "1001 different"),
        ("customerID", words(30, 40), "30 different"),
        ("Patient id", [7, 19, 4], "whole numbers"),
    ],
)
def test_an_identifier_is_refused_at_any_size_unless_it_is_named(heading, cells, reason):
    with pytest.raises(firebrick.InputError, match=f"'{heading}' looks like an id.*{reason}"):
        firebrick.columns_of({heading: cells})
    assert set(firebrick.columns_of({heading: cells}, [heading])[heading]) == set(cells)


@pytest.mark.parametrize(
    ("cells", "found"),
    [
        ([1.5, None, 2.5, "n/a", 3.5], "'n/a' in row 3"),
        (["1", "2", "3"] * 99 + ["?"], "'[?]' in row 297"),
        ([4, 5] + ["N/A"] * 30, "'N/A' in row 2"),
        ([*map(str, range(50)), "12 kg", "12 kg"] * 9, "'12 kg' in row 50"),
        ([0, 1] * 50 + ["l"], "'l' in row 100"),
    ],
)
def test_the_cell_that_is_not_a_number_is_named(cells, found):
    with pytest.raises(firebrick.InputError, match=f"'a' has {found}, among numbers"):
        firebrick.columns_of({"a": cells})


@pytest.mark.parametrize(
    "cells",
    [
        ["Oslo", "Rome", "Oslo"],
        [True, False],
        ["1", "2", "3+"] * 20,
        ["10000-20000", "20000-50000", "unknown"] * 20,
        ["2020-01-31", "2020-02-29"] * 20,
        [*words(50, 8), "rare", "rarer"],
    ],
)
def test_ordinary_categories_pass(cells):
    assert firebrick.columns_of({"paid": cells}) == {"paid": sorted(set(cells))}


@pytest.mark.parametrize("scaling", ["quantiles", "copula"])
def test_quantiles_keep_no_rare_value_but_the_ends(scaling):
    pay = np.append(np.random.default_rng(0).lognormal(10, 1, 40), [30_000] * 9)
    scale = encoded({"pay": pay}, scaling)[1]["pay"]
    kept = np.interp(scale.quantiles, [-1, 1], [scale.low, scale.high])
    is_kept = np.isclose(pay[:, None], kept, rtol=1e-9, atol=0).any(1)
    assert set(pay[is_kept]) == {pay.min(), 30_000, pay.max()}


def test_structured_and_masked_arrays_are_tables():
    table = np.ma.array([(1, "a"), (2, "b")], [("n", int), ("t", "U1")], mask=[(0, 1), (1, 0)])
    assert firebrick.columns_of(table) == {"n": {"missing": True}, "t": ["b", None]}


@pytest.mark.slow
def test_a_data_frame_is_a_table():
    import pandas

    frame = pandas.DataFrame(people(), index=range(600, 0, -1)).convert_dtypes()
    columns = firebrick.columns_of(frame)
    assert columns == firebrick.columns_of(people())
    np.testing.assert_equal(cells_of(frame, parsed(columns)), cells_of(people(), parsed(columns)))
    assert firebrick.columns_of(frame.astype({"age": "category"}))["age"] == list(range(18, 70))


@pytest.mark.parametrize("scaling", ["range", "quantiles", "modes", "copula"])
def test_decoding_undoes_encoding(scaling):
    table = people() | {"stamp": 1.7e12 + np.arange(600), "dose": np.arange(600) * 1e-20}
    rows, scales, settings = encoded(table, scaling)
    back = decode(rows.rows(np.arange(600)), scales, settings)
    for name in "role", "age", "country", "hours", "remote", "stamp":
        assert list(back[name]) == list(table[name]), name
    for name in "pay", "dose":
        np.testing.assert_allclose(back[name], table[name], atol=1e-6 * np.nanmax(table[name]))


def test_quantiles_make_a_column_with_ties_normal():
    generator = np.random.default_rng(0)
    claims = generator.exponential(size=5000) * (generator.random(5000) < 0.4)
    scores = np.sort(encoded({"claims": claims}, "quantiles")[0].numbers[:, 0])
    assert np.abs(scores - np.sort(generator.normal(size=5000))).mean() < 0.05


def two_peaks():
    generator = np.random.default_rng(0)
    return np.append(generator.normal(-3, 0.5, 1000), generator.normal(4, 1, 3000))


def density(weights, means, deviations):
    points = np.linspace(-6, 8, 200)[:, None]
    return (weights / deviations * np.exp(-(((points - means) / deviations) ** 2) / 2)).sum(1)


def test_a_mixture_finds_the_peaks():
    expected = density(*np.array([[0.25, 0.75], [-3, 4], [0.5, 1]]))
    np.testing.assert_allclose(density(*fit_mixture(two_peaks(), 10)), expected, atol=0.06)


@pytest.mark.slow
def test_a_mixture_is_scikit_learns():
    from sklearn.mixture import BayesianGaussianMixture

    values = two_peaks()[::2]
    theirs = BayesianGaussianMixture(
        n_components=2, weight_concentration_prior=1e-3, random_state=0
    )
    order = theirs.fit(values[:, None]).means_[:, 0].argsort()
    expected = [theirs.weights_, theirs.means_[:, 0], theirs.covariances_[:, 0, 0] ** 0.5]
    np.testing.assert_allclose(fit_mixture(values, 2), np.array(expected)[:, order], rtol=3e-3)


def test_conditions_go_by_the_logarithm_of_their_counts_and_rows_meet_them():
    table = {"a": ["x"] * 990 + ["y"] * 10, "b": ["p", "q"] * 500}
    rows, _, settings = encoded(table, batching="conditional")
    batches = Conditional(None, settings, rows, [1000], learned := {}, np.random.default_rng(0))
    batch = batches.draw(["rows", "condition"])
    assert ((batch["rows"] * batch["condition"]).sum(1) == 1).all()
    rare = np.log(11) / (np.log(11) + np.log(991))
    np.testing.assert_allclose(
        2 * batch["condition"].mean(0), [1 - rare, rare, 0.5, 0.5], atol=0.02
    )
    np.testing.assert_allclose(learned["chances"], [0.495, 0.005, 0.25, 0.25])


def test_windows_stay_within_one_table():
    rows, _, settings = encoded({"step": np.arange(9)}, batching="windows", length=3)
    batch = Sequences(None, settings, rows, [4, 5], {}, np.random.default_rng(0)).draw(["rows"])
    steps = np.unique(4 * batch["rows"][..., 0] + 4, axis=0)
    np.testing.assert_array_equal(steps, np.arange(3) + np.array([[0], [1], [4], [5], [6]]))
    with pytest.raises(firebrick.InputError, match="has 2 rows; this brick's sequences have 3"):
        Sequences(None, settings, rows, [7, 2], {}, None)


def test_samples_are_like_the_table(fitted):
    rows = fitted.sample(3001, seed=0)
    assert_like_people(rows)
    assert {len(column) for column in rows.values()} == {3001}
    assert min(correlations(rows)) > 0.6
    shares = [np.isnan(rows["pay"]), np.equal(rows["role"], None), rows["remote"]]
    np.testing.assert_allclose(np.mean(shares, 1), [0.2, 0.1, 0.3], atol=0.1)


def test_only_a_seed_repeats_samples_and_they_change_nothing(fitted):
    before = everything(fitted.model)
    np.testing.assert_equal(fitted.sample(50, seed=3), fitted.sample(50, seed=3))
    assert list(fitted.sample(50)["age"]) != list(fitted.sample(50)["age"])
    assert everything(fitted.model) == before


def test_a_saved_brick_samples_and_fits_without_torch(fitted, tmp_path):
    fitted.model.save(path := tmp_path / "fitted.brick")
    script = (
        f"import sys, firebrick; model = firebrick.load({str(path)!r}, threads=1);"
        "s = firebrick.Synthesizer(model);"
        "rows = s.sample(9, seed=1); print(rows['age'].tolist()); s.fit(rows, 2);"
        "assert 'torch' not in sys.modules"
    )
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == fitted.sample(9, seed=1)["age"].tolist()


def test_later_fits_keep_the_transforms(fitted):
    again = firebrick.Synthesizer(fitted.model.clone())
    losses = again.fit(people() | {"age": people()["age"] + 100}, 3)
    assert {name: each.shape for name, each in losses.items()} == {"autoencoder": (3,)}
    assert again.model.metadata == fitted.model.metadata
    assert again.epsilon(1e-5) == np.inf


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"age": [np.nan] * 600}, "'age' has no value in row 0; drop that row, or build with"),
        ({"age": [1] * 599 + [np.inf]}, "'age' has inf in row 599"),
        ({"age": [1] * 599 + ["old"]}, "'age' has 'old' in row 599; it must hold numbers"),
        ({"age": np.arange(600).astype("datetime64[D]")}, "convert it to numbers or text"),
        ({"age": np.ones((600, 2))}, r"shape \[600, 2\]"),
        ({"age": [1]}, "lengths"),
        ({"pay": [None] * 600}, "'pay' has no values"),
        ({"country": ["NO"] * 599 + ["SE"]}, "'SE' in row 599; the brick was not built with"),
        ({"country": [None] * 600}, "None among its labels"),
        ({"extra": [1] * 600}, "this brick has"),
    ],
)
def test_a_bad_table_is_named_and_changes_nothing(unfitted, changes, message):
    before = everything(unfitted), dict(unfitted.metadata)
    with pytest.raises(firebrick.InputError, match=message):
        firebrick.Synthesizer(unfitted).fit(people() | changes, 1)
    assert (everything(unfitted), unfitted.metadata) == before


def test_bad_calls_are_named(unfitted):
    synthesizer = firebrick.Synthesizer(unfitted)
    for call, message in [
        (lambda: synthesizer.fit(np.ones((3, 6)), 1), "A table is a dict of columns"),
        (lambda: synthesizer.fit(people(), 0), "steps is 0"),
        (lambda: synthesizer.fit(people(), [1, 1]), "phases are"),
        (lambda: synthesizer.fit(people(), [0]), "steps is 0"),
        (lambda: synthesizer.sample(0), "rows is 0"),
        (lambda: synthesizer.epsilon(0), "delta is 0"),
        (lambda: firebrick.columns_of(people(), ["zip"]), "categorical has 'zip'"),
        (lambda: firebrick.columns_of({0: [1]}), "must be a string"),
    ]:
        with pytest.raises(firebrick.InputError, match=message):
            call()
    with pytest.raises(firebrick.StateError, match="call fit first"):
        synthesizer.sample(1)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tvae", {"columns": ["a"]}, "must be a dict"),
        ("tvae", {"columns": {}}, "columns is empty"),
        ("tvae", {"columns": {"a": np.ones(3)}}, r"columns_of\(table\) writes them"),
        ("tvae", {"columns": {"a": ["x", "x"]}}, "each of them once"),
        ("tvae", {"columns": {"a": {"min": 0}}}, "has min=0"),
        ("tvae", {"columns": {"a": {"low": 1, "high": 0}}}, "low above its high"),
        ("ctgan", {"batch_size": 7}, "7 does not divide by 2"),
        ("dp-ctgan", {"columns": {"a": "number"}}, "public bounds"),
        ("pate-gan", {"columns": {"a": {"low": 0}}}, "public bounds"),
        ("causal-gan", {"parents": {"kind": ["height"], "height": ["kind"]}}, "the cycle"),
        ("causal-gan", {"parents": {"kind": ["size"]}}, "lists of columns"),
        ("table-gan", {"label": "size"}, "label is 'size'"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(firebrick.InputError, match=message):
        firebrick.models.recipe(name, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "columns"), [("ctgan", "{'a': {'low': 0, 'high': 9}}"), ("tabddpm", "{'a': [1, 2]}")]
)
def test_the_command_line_builds_for_one_kind_of_column(name, columns, tmp_path):
    flags = ["-o", str(path := tmp_path / "a.brick"), "--option", f"columns={columns}"]
    assert report("build", f"zoo:{name}", "--preset", "tiny", *flags)["verification"] == "verified"
    (synthesizer := firebrick.Synthesizer(firebrick.load(path, threads=1))).fit({"a": [2]}, 200)
    assert np.median(synthesizer.sample(99, seed=0)["a"]) == 2
    with pytest.raises(firebrick.InputError, match="has 10 in row 0"):
        synthesizer.fit({"a": [10]}, 1)
