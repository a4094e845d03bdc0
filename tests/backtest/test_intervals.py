"""Prediction intervals: their radii, their coverage, and that they use only errors known at the fit."""

import numpy as np
import polars as pl
import pytest
from backtest.daily_facts import make_day
from sklearn.dummy import DummyRegressor

import hitherto as ht
from hitherto.backtest import conformal, coverage

WINDOWS = ht.Expanding(make_day(5), test="10d")
ZERO = DummyRegressor(strategy="constant", constant=0)


@pytest.mark.slow
def test_radii_use_the_labels_as_known_at_each_fit(run, store):
    result = run(ZERO, WINDOWS, intervals=[0.5, 0.8])
    bounds = result.predictions.select("fold", "lower_0.5", "upper_0.8").unique(maintain_order=True)
    # The error is the day. Fold 1 knows days 5 to 12, and fold 2 days 5 to 22, before day 12 is revised to 100.
    assert bounds.rows() == [(0, None, None), (1, -9, 12), (2, -14, 20)]
    assert result.folds["coverage_0.8"].to_list() == [None, 0, 0]
    assert result.get_coverage().select("level", "n_scored").rows() == [(0.5, 14), (0.8, 14)]
    assert "Coverage of the 80% interval by fold" in result.report().read_text()

    # By day 29, none of 11 labels was covered. That raises the level to 0.85, which is the 19th of 21 errors.
    for day, expected in [(5, None), (25, 20), (29, 24)]:
        version = store.train("walk", "m", at=make_day(day))
        assert store.predict("walk", "m", version=version)["upper_0.8"].to_list() == [expected]


@pytest.mark.slow
def test_each_horizon_has_its_own_radius(store):
    spine = ht.Grid("days", every="1d", start=make_day(0), horizons=["1d", "2d"])
    label = ht.Label(ht.lead("x", "0d", at="target_time"), then="value - (day(cutoff) - 1)")
    store.register(
        ht.Dataset("grid", spine, label=label),
        ht.Backtest("grid", "grid", models={"zero": "0"}, windows=WINDOWS, intervals=[0.8]),
    )
    result = store.backtest("grid")
    assert result.coverage.filter(fold=1).select("horizon", "coverage", "width").rows() == [("1d", 1, 2), ("2d", 1, 4)]
    assert store.predict("grid", "zero").select("horizon", "lower_0.8").rows() == [("1d", -1), ("2d", -2)]


@pytest.mark.parametrize("growth", [1, 1.15, 0.9])
def test_coverage_is_near_the_level_when_the_scale_drifts(growth):
    folds = np.repeat(np.arange(8), 2000)
    errors = np.abs(np.random.default_rng(0).normal(size=len(folds))) * growth ** np.linspace(0, 8, len(folds))
    rows = pl.DataFrame({"horizon": "", "fold": folds, "error": errors})
    covered = [
        errors[folds == fold] <= conformal.compute_radii(*rows.filter(pl.col("fold") < fold), 0.8)[""]
        for fold in range(1, 8)
    ]
    assert np.mean(covered) == pytest.approx(0.8, abs=0.02 if growth == 1 else 0.09)


@pytest.mark.slow
def test_feedback_corrects_a_lasting_lack_of_coverage(make_store):
    days = np.repeat(np.arange(30), 40)
    labels = np.random.default_rng(0).normal(size=len(days)) * 1.05**days  # each fold's errors exceed earlier ones
    times = [make_day(int(day)) for day in days]
    rows = pl.DataFrame({"id": range(len(days)), "at": times, "y": labels})
    store = make_store(
        ht.Source("rows", rows, key="id", event_time="at", known_at="at", exact=True),
        ht.Dataset("rows", "rows", cutoff='"at"', label=ht.Label("y")),
        ht.Backtest("rows", "rows", models={"m": "0"}, windows=ht.Expanding(make_day(1), test="1d"), intervals=[0.8]),
    )
    result = store.backtest("rows")
    assert result.get_coverage()["coverage"].item() == pytest.approx(0.8, abs=0.04)
    [expected] = result.predictions.filter(fold=20)["upper_0.8"].unique()
    assert store.predict("rows", "m", at=make_day(21))["upper_0.8"].unique().to_list() == [expected]


@pytest.mark.slow
@pytest.mark.parametrize(("start", "has_bounds"), [(0, True), (50, False)])
def test_training_skips_the_folds_that_cannot_be_evaluated(store, start, has_bounds):
    windows = ht.Expanding(make_day(start), test="10d")
    store.register(
        ht.Dataset("data", spine="days", cutoff='"at"', request="x", label=ht.Label("y")),
        ht.Backtest("skipped", "data", models={"m": ZERO}, windows=windows, intervals=np.array([0.8])),
    )
    predictions = store.predict("skipped", "m", version=store.train("skipped", "m"))
    assert predictions["upper_0.8"].is_not_null().to_list() == [has_bounds]


def test_a_nan_label_is_not_counted_in_coverage():
    predictions = pl.DataFrame(
        {"model": "m", "label": [0, float("nan"), None], "lower_0.8": -1.0, "upper_0.8": 1.0}, strict=False
    )
    assert coverage.tabulate_coverage(predictions, ["model"], [0.8]).select("n_scored", "coverage").rows() == [(1, 1)]


def test_invalid_intervals_are_refused(run):
    for intervals in ([80], [1.0], ["0.8"], [float("nan")]):
        with pytest.raises(ht.DeclarationError, match="levels between 0 and 1"):
            run(ZERO, intervals=intervals)
    with pytest.raises(ht.DeclarationError, match="needs regression on a numeric label"):
        run("x > 3", label="y > 3", intervals=[0.8])
    with pytest.raises(ht.DeclarationError, match="Rename that metric"):
        run(ZERO, intervals=[0.8], metrics={"coverage_0.8": "r2"})
    with pytest.raises(ht.DeclarationError, match="has no intervals"):
        run(ZERO).get_coverage()
