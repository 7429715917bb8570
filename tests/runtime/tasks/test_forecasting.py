"""From raw series to forecasts and anomaly scores."""

from types import SimpleNamespace

import numpy as np
import pytest

import firebrick
from firebrick import AnomalyDetector, Forecaster, InputError, Series
from firebrick.runtime.tasks.settings import SeriesSettings
from tests.support.cli import refusal, report

COVARIATES = {"past_covariates": 1, "known_covariates": 1, "static_covariates": 1}


class Echo:
    """Stands in for a brick. It keeps its batches, and predicts the end of what it is given."""

    def __init__(self, task="forecasting", **settings):
        settings = {"batch_size": 64, "lookback": 4, "horizon": 2, "scaling": "window"} | settings
        self.metadata = SeriesSettings(task=task, **settings).metadata()
        self.param_groups, self.step_count, self.batches, self.rates = [{"lr": 2.0}], 0, [], []

    def train_step(self, **batch):
        self.batches.append(batch)
        self.rates.append(self.param_groups[0]["lr"])
        self.step_count += 1
        return SimpleNamespace(loss=0.0)

    def predict(self, **batch):
        self.batches.append(batch)
        past = batch["past"].astype(np.float32)
        is_detector = self.metadata["firebrick.task"]["horizon"] == 0
        return {"scores": past[..., 0]} if is_detector else {"point": past[:, -2:]}


@pytest.mark.parametrize("scaling", ["window", "mean", "global"])
@pytest.mark.parametrize("unit", [1e-30, 1, 1e30])
def test_forecasts_come_in_the_original_units(scaling, unit):
    series = [unit * np.random.default_rng(n).normal(n, size=6 + n) for n in range(3)]
    forecaster = Forecaster(Echo(scaling=scaling))
    forecaster.fit(series, 1)
    expected = [each[-2:] for each in series]
    np.testing.assert_allclose(forecaster.forecast(series).point, expected, 1e-5)
    np.testing.assert_allclose(forecaster.forecast(list(series[1])).point, expected[1], 1e-5)


def test_a_high_level_loses_no_detail_and_a_constant_is_no_fault():
    forecaster = Forecaster(Echo())
    np.testing.assert_allclose(forecaster.forecast(1e12 + np.arange(9)).point - 1e12, [7, 8], 1e-4)
    for level in 0, 0.1, -7e20:
        np.testing.assert_allclose(forecaster.forecast([level] * 7).point, [level] * 2)


def test_training_draws_every_window_and_none_across_series():
    model = Echo(scaling="global", categories=(2,), **COVARIATES)
    steps = [np.arange(7.0), 100 + np.arange(8.0)]
    series = [Series(t, past=t, known=t, static=[n], categories=[n]) for n, t in enumerate(steps)]
    Forecaster(model).fit(series, 1)
    (batch,), every = model.batches, np.concatenate(steps)
    windows = np.hstack([batch["past"], batch["future"]])
    raw = (windows[..., 0] * every.std() + every.mean()).round()
    assert {tuple(row) for row in raw} == {tuple(range(n, n + 6)) for n in (0, 1, 100, 101, 102)}
    np.testing.assert_allclose(batch["known_covariates"], windows)
    np.testing.assert_allclose(batch["past_covariates"], batch["past"])
    np.testing.assert_array_equal(batch["categories"][:, 0], raw[:, 0] >= 100)
    np.testing.assert_array_equal(batch["static_covariates"], 2 * batch["categories"] - 1)


def test_a_backtest_sees_nothing_from_its_origin_on():
    values, forecaster = np.array([1, 3, 2, 2, 2, 2, 2, 1e6, 0, 5]), Forecaster(model := Echo())
    np.testing.assert_allclose(forecaster.backtest(values, [4, 10]).point, [[2, 2], [0, 5]], 0, 0.1)
    forecaster.backtest(values, [6])
    forecaster.forecast(values[:6])
    np.testing.assert_array_equal(model.batches[-1]["past"], model.batches[-2]["past"])


def test_channels_are_scaled_apart():
    values = np.arange(8.0)[:, None] * [1, -1000]
    forecaster = Forecaster(model := Echo(channels=2))
    np.testing.assert_allclose(forecaster.forecast(values.tolist()).point, values[-2:], 1e-5)
    np.testing.assert_allclose(model.batches[0]["past"].std(1), 1)
    assert forecaster.forecast([values] * 3).point.shape == (3, 2, 2)


@pytest.mark.parametrize(("anneal", "rates"), [(True, [2, 1.5, 0.5]), (False, [2, 2, 2])])
def test_the_rate_anneals_and_is_put_back(anneal, rates):
    Forecaster(model := Echo()).fit(np.arange(9), 3, anneal=anneal)
    assert model.rates == pytest.approx(rates)
    assert model.param_groups == [{"lr": 2.0}]


def test_a_bricks_own_schedule_is_left_alone():
    (model := Echo()).is_scheduled = True
    Forecaster(model).fit(np.arange(9), 3)
    assert model.rates == [2, 2, 2]


def test_a_fit_that_never_updates_raises():
    (model := Echo()).train_step = lambda **batch: SimpleNamespace(loss=np.nan)
    with pytest.raises(firebrick.StateError, match="Every step was skipped, 3 in all"):
        Forecaster(model).fit(np.arange(9), 3)


def test_gaps_are_masked_and_empty_windows_left_out():
    values = np.ma.masked_equal([1, 2, -1, 4, 5, -1, -1, -1, -1, 7, 8], -1)
    Forecaster(model := Echo(gaps=True)).fit(values, 1)
    (batch,) = model.batches
    masks = np.hstack([batch["past_observed"], batch["future_observed"]])[..., 0]
    assert {tuple(row) for row in masks} == {(1, 1, 0, 1, 1, 0), (1, 0, 0, 0, 0, 1)}
    assert not batch["past"][~batch["past_observed"]].any()
    with pytest.raises(InputError, match="only gaps in the 4 steps from step 5"):
        Forecaster(model).forecast(values[:9])


@pytest.mark.parametrize("length", [4, 5, 6, 11])
def test_each_step_gets_its_own_score(length):
    detector = AnomalyDetector(Echo("anomaly detection", horizon=0, scaling="global"))
    detector.fit(values := np.arange(length) ** 2, 1)
    expected = (values - values.mean()) / values.std()
    np.testing.assert_allclose(detector.score(values), expected, 1e-5, 1e-6)
    assert [len(scores) for scores in detector.score([values, values[:4]])] == [length, 4]


NINE = np.arange(9.0)
GAP = np.where(NINE == 2, np.nan, NINE)


@pytest.mark.parametrize(
    ("settings", "series", "message"),
    [
        ({}, NINE[:5], "The series has 5 steps, and one window needs 6"),
        ({}, [NINE, NINE[:0]], "Series 1 has 0 steps"),
        ({}, [], "list of series is empty"),
        ({}, [NINE, GAP], r"Series 1 has a gap \(NaN\) at step 2"),
        ({}, np.append(NINE, np.inf), "infinite at step 9"),
        ({}, np.ones((9, 9)), "several series as a list"),
        ({}, 3.0, r"shape \[\]"),
        ({}, ["a"] * 9, "array of numbers"),
        ({}, Series(NINE, known=NINE), "built with no known_covariates"),
        ({"gaps": True}, NINE * np.nan, "No window has values"),
        ({"known_covariates": 1}, NINE, "needs known="),
        ({"known_covariates": 1}, Series(NINE, known=NINE[:8]), "has 8 steps; it needs 9"),
        ({"past_covariates": 1}, Series(NINE, past=NINE[:8]), "9 values, but its past has 8"),
        ({"past_covariates": 1}, Series(NINE, past=GAP), r"past\[2, 0\] is nan"),
        ({"static_covariates": 2}, Series(NINE, static=[1]), r"the model takes \[2\]"),
        ({"categories": (3,)}, Series(NINE, categories=[3]), "integer from 0 to 2"),
    ],
)
def test_bad_series_are_refused_before_any_training(settings, series, message):
    model = Echo(**settings)
    with pytest.raises(InputError, match=message):
        Forecaster(model).fit(series, 1)
    assert (model.step_count, list(model.metadata)) == (0, ["firebrick.task"])


def test_other_refusals():
    forecaster = Forecaster(Echo(known_covariates=1))
    series = Series(NINE, known=np.arange(11))
    with pytest.raises(firebrick.StateError, match="call fit first"):
        forecaster.forecast(series)
    with pytest.raises(InputError, match="steps is 0"):
        forecaster.fit(series, 0)
    with pytest.raises(InputError, match="it needs 11, for its 9 values and the 2 steps after"):
        forecaster.forecast(Series(NINE, known=NINE))
    with pytest.raises(InputError, match="origins has 8; this series can be forecast from 4 to 7"):
        forecaster.backtest(Series(NINE, known=NINE), [4, 8])
    with pytest.raises(firebrick.BrickError, match="is for forecasting"):
        AnomalyDetector(forecaster.model)
    # A gap that no window holds does no harm.
    np.testing.assert_allclose(Forecaster(Echo()).forecast(GAP).point, [7, 8], 1e-6)


def loaded(name, folder, **options):
    recipe = firebrick.models.recipe(name, **options)
    path = firebrick.build(recipe, folder / "model.brick", check=False, golden=False)
    return firebrick.load(path, threads=1)


OPTIONS = {"known_covariates": 1, "gaps": True, "lookback": 8, "scaling": "global", "lr": 0.01}


@pytest.fixture(scope="module")
def mqcnn(tmp_path_factory):
    return loaded("mqcnn", tmp_path_factory.mktemp("mqcnn"), batch_size=32, **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mqcnn", "deepar", "tft"])
def test_a_brick_learns_announced_promotions_with_honest_quantiles(name, mqcnn, tmp_path):
    generator = np.random.default_rng(0)
    promotions = generator.random(3000) < 0.3
    sales = 500 + 100 * promotions + generator.normal(0, 10, 3000)
    training = np.where(generator.random(2000) < 0.05, np.nan, sales[:2000])
    model = mqcnn.clone() if name == "mqcnn" else loaded(name, tmp_path, batch_size=32, **OPTIONS)
    forecaster = Forecaster(model)
    forecaster.fit(Series(training, known=promotions), 500)
    forecaster.model.save(tmp_path / "trained.brick")

    series, origins = Series(sales, known=promotions), range(2000, 3000, 4)
    forecast = Forecaster(firebrick.load(tmp_path / "trained.brick")).backtest(series, origins)
    np.testing.assert_array_equal(forecast.point, forecaster.backtest(series, origins).point)
    truth = sales[2000:].reshape(-1, 4)
    assert np.abs(forecast.point - truth).mean() < 10  # the noise alone gives 8
    for level, quantile in forecast.quantiles.items():
        assert (truth < quantile).mean() == pytest.approx(level, abs=0.15)


def raw_windows(model, scaling):
    """A model with that scaling, and 37 windows far from the scale that it works in."""
    (model := model.clone()).metadata["firebrick.task"]["scaling"] = scaling
    steps = np.arange(37)[:, None, None] + np.arange(12)[:, None]
    values, known = 5000 + 300 * np.sin(steps), 70 + 9 * np.cos(steps)
    seen = steps % 7 > 0
    past = {"past": np.where(seen, values, -1)[:, :8], "past_observed": seen[:, :8]}
    future = {"future": values[:, 8:], "future_observed": seen[:, 8:]}
    np.savez("windows.npz", **past, **future, known_covariates=known)
    pairs = zip(np.where(seen, values, np.nan), known, strict=True)
    return model, [Series(each[:8], known=more) for each, more in pairs], values


@pytest.mark.parametrize("scaling", ["window", "mean", "global"])
@pytest.mark.parametrize("trainer", ["fit", "command"])
def test_the_commands_scale_as_a_forecaster_does(mqcnn, scaling, trainer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, series, values = raw_windows(mqcnn, scaling)
    if trainer == "fit":
        steps = np.arange(300)
        sales = np.where(steps % 7, 5000 + 300 * np.sin(steps), np.nan)
        Forecaster(model).fit(Series(sales, known=70 + 9 * np.cos(steps)), 200)
        model.save("trained.brick")
    else:
        model.save("new.brick")
        words = ["new.brick", "windows.npz", "--validation", "windows.npz", "--steps", 200]
        assert report("train", *words, "-o", "trained.brick")["epochs"][-1]["validation_loss"] < 1
    report("predict", "trained.brick", "windows.npz", "-o", "forecast.npy")
    forecast = Forecaster(firebrick.load("trained.brick")).forecast(series)
    expected = np.stack(list(forecast.quantiles.values()), -1)
    np.testing.assert_allclose(np.load("forecast.npy"), expected, rtol=1e-5)
    assert np.abs(forecast.point - values[:, 8:, 0]).mean() < 190  # as for a constant


def test_predict_refuses_a_window_that_has_no_scale(mqcnn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    raw_windows(mqcnn, "window")[0].save("model.brick")
    for name, value, message in (
        ("past", np.inf, "past holds inf"),
        ("past_observed", 0, "only gaps"),
    ):
        np.save("bad.npy", np.full((37, 8, 1), value))
        words = ["model.brick", "windows.npz", f"{name}=bad.npy", "-o", "out.npy"]
        assert message in refusal("predict", *words)


@pytest.mark.slow
def test_a_brick_finds_an_anomaly_within_the_normal_range(tmp_path):
    values = 50 + 10 * np.sin(np.arange(1200) / 2) + np.random.default_rng(0).normal(0, 0.3, 1200)
    detector = AnomalyDetector(loaded("lstm-vae", tmp_path, batch_size=32))
    detector.fit(values[:1000], 1000)
    strange = values[1000:].copy()
    place = 100 + strange[100:120].argmax()
    strange[place] = 42
    assert place <= detector.score(strange).argmax() <= place + 1
    detector.model.save(brick := tmp_path / "trained.brick")
    window = strange[: detector.settings.lookback]
    np.save(data := tmp_path / "past.npy", window[None, :, None])
    report("predict", brick, data, "-o", out := tmp_path / "scores.npy")
    np.testing.assert_allclose(np.load(out)[0], detector.score(window), rtol=1e-5)
