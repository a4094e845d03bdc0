"""Each study against a plain recomputation."""

import numpy as np
import polars as pl
import pytest
from backtest.daily_facts import make_day
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor

import hitherto as ht

METRIC = "neg_mean_absolute_error"
FITS = (10, 15, 20, 25, 30)
X = np.arange(31.0)
Y = X**2  # known two days later; that of day 30, which is all of the last fold, is not yet


@pytest.fixture(scope="module")
def store(make_store):
    rows = [
        {"id": day, "day": make_day(day), "x": X[day], "y": Y[day], "y_at": make_day(day + 2) if day < 30 else None}
        for day in range(31)
    ]
    return make_store(
        ht.Source(
            "days", pl.DataFrame(rows), key="id", event_time="day", known_at="day", late={"y": "y_at"}, exact=True
        ),
        ht.Dataset("data", "days", cutoff="day", request="x", label=ht.Label("y")),
    )


@pytest.fixture
def study(store):
    def run_study(name, models=None, start=10, **options):
        windows = ht.Sliding(make_day(start), train="7d", test="5d")
        store.register(
            ht.Backtest("walk", "data", models=models or {"m": LinearRegression()}, windows=windows, **options)
        )
        return store.study("walk", name).table

    return run_study


def compute_errors(train, test):
    test = [day for day in test if day < 30]
    return np.abs(np.polyval(np.polyfit(X[train], Y[train], 1), X[test]) - Y[test])


def score(train, test):
    return pytest.approx(-actual.mean()) if len(actual := compute_errors(train, test)) else None


def test_sensitivity_trains_on_as_much_as_it_tests(study):
    assert study("sensitivity").select("fit_at", "n_train", METRIC).rows() == [
        (make_day(fit), 5, score(range(fit - 7, fit - 2), range(fit, fit + 5))) for fit in FITS
    ]


def test_decay_scores_the_first_fit_on_each_period(study):
    assert study("decay").select("period", "fit_at", "test_from", "n_train", METRIC).rows() == [
        (i, make_day(10), make_day(fit), 5, score(range(3, 8), range(fit, fit + 5))) for i, fit in enumerate(FITS)
    ]


def test_size_grows_the_history_and_fixes_a_period_that_has_labels(study):
    assert study("size").select("scored_on", "n_train", METRIC).rows() == [
        *(("next period", fit - 2, score(range(fit - 2), range(fit, fit + 5))) for fit in FITS),
        *(("fixed period", fit - 2, score(range(fit - 2), range(25, 30))) for fit in FITS[:-1]),
    ]


def test_optimism_sets_two_common_splits_beside_the_backtest(study, monkeypatch):
    learned, fit = [], LinearRegression.fit

    def record_fit(self, x, y):
        learned.append([int(day) for day in x["x"]])
        return fit(self, x, y)

    monkeypatch.setattr(LinearRegression, "fit", record_fit)
    table = study("optimism", {"m": LinearRegression(copy_X=False), "flat": "x * 0 + id"})
    shuffled, split = (next(days for days in learned if len(days) == count) for count in (24, 6))
    aside = [sorted(set(range(count)) - set(days)) for count, days in ((30, shuffled), (8, split))]
    walked = np.concatenate([compute_errors(range(fit - 7, fit - 2), range(fit, fit + 5)) for fit in FITS])
    assert table.filter(model="m").drop("model").rows() == [
        ("shuffled split", 24, 6, score(shuffled, aside[0])),
        ("in-time validation", 6, 2, score(split, aside[1])),
        ("out-of-time test", 6, 21, score(split, range(10, 30))),
        ("walk-forward", 5, 21, pytest.approx(-walked.mean())),
    ]
    assert table.filter(model="flat")[METRIC][0] == pytest.approx(-(Y - X)[aside[0]].mean())
    assert table[METRIC][0] > table[METRIC][2]


@pytest.mark.parametrize("name", ["sensitivity", "decay", "size", "optimism"])
def test_no_study_touches_the_holdout(study, name):
    def latest(y_true, y_pred):
        return max(*y_true, *y_pred) ** 0.5

    table = study(name, {"m": KNeighborsRegressor(1)}, metrics=latest, holdout=make_day(22))
    assert table["latest"].max() == 21


def test_a_fold_with_nothing_to_learn_from_has_no_score(study):
    assert study("size", start=2).select("n_train", pl.col(METRIC).is_null()).rows()[:2] == [(0, True), (5, False)]


def test_studies_of_a_series_loaded_in_one_batch(make_store):
    rows = [{"day": make_day(day), "y": 2.0 * day, "known": make_day(max(day, 30) + 0.1)} for day in range(36)]
    grid = ht.Grid("series", every="1d", start=make_day(3), end=make_day(36))
    store = make_store(
        ht.Source("series", pl.DataFrame(rows), event_time="day", known_at="known"),
        ht.FeatureView("past", "series", features={"y": ht.lag("y", "1d")}),
        ht.Dataset("data", grid, features="past", label=ht.Label(ht.lead("y", "0d"))),
        ht.Backtest(
            "walk",
            "data",
            models={"m": LinearRegression()},
            windows=ht.Expanding(make_day(31), test="3d"),
            history="revised",
        ),
        build=False,
    )
    for name in ("sensitivity", "decay", "size", "optimism"):
        scores = store.study("walk", name).table[METRIC].to_list()
        assert scores == pytest.approx([0] * len(scores), abs=1e-9), name


def test_a_study_is_kept_with_its_backtest(store, study):
    table = study("decay", metrics="r2")
    for path in store.backtest("walk").artifact.directory.parent.glob("studies/decay-*/*.parquet"):
        path.write_text("damaged")
    study("decay", metrics="r2")
    (stored,) = store.backtest("walk").studies
    assert stored.name == "decay" and stored.table.equals(table)
    with pytest.raises(ht.HithertoError, match="Did you mean 'decay'"):
        study("decai")
