"""What a result works out from its predictions, against plain recomputation, and how runs are found again."""

from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import mean_absolute_error, roc_auc_score

import hitherto as ht
from hitherto.backtest import grouped_metrics

pytestmark = pytest.mark.slow

START = datetime(2024, 1, 1, tzinfo=UTC)
TEN_DAY_WINDOWS = ht.Expanding("2024-01-11", test="10d")  # fitted on days 10, 20 and 30


def make_day(number):
    return START + timedelta(days=number)


@pytest.fixture(scope="module")
def store(make_store):
    """A fact a day. That of day 19 never gets its outcome."""
    facts = [
        {
            "n": n,
            "at": make_day(n),
            "x": float(n),
            "model": [None, "b", "a"][n % 3],
            "y": float(n),
            "y_at": make_day(n + 0.5),
        }
        for n in range(40)
    ]
    facts[19]["y_at"] = None
    known = '"at" - interval 1 hour'
    return make_store(
        ht.Source("facts", pl.DataFrame(facts), key="n", event_time="at", known_at=known, late={"y": "y_at"})
    )


@pytest.fixture
def run(store):
    def backtest(models, label="y", name="trial", request=("x",), windows=TEN_DAY_WINDOWS, **options):
        data = ht.Dataset("data", spine="facts", cutoff='"at"', request=list(request), label=ht.Label(label))
        store.register(data, ht.Backtest(name, "data", models=models, windows=windows, **options))
        return store.backtest(name)

    return backtest


def test_best_follows_the_sign_of_each_metric(run):
    def count_hits(y_true, y_pred):
        return np.mean(y_true == y_pred)

    models = {"near": "x + 1", "wild": "case when x < 30 then x else 0 end", "blank": "null::double"}
    result = run(models, metrics=[mean_absolute_error, "neg_mean_absolute_error", count_hits])
    assert result.best() == result.best("neg_mean_absolute_error") == "near"
    assert result.best("count_hits") == "wild"


@pytest.mark.parametrize("metric", [mean_absolute_error, "neg_mean_absolute_error"])
def test_stability_prefers_even_folds(run, metric):
    # Errors by fold: 0, 0, 5 and 2, 2, 2.
    result = run({"uneven": "x + 5 * (x >= 30)::int", "even": "x + 2"}, metrics=metric)
    assert (result.best(), result.best(by="stability")) == ("uneven", "even")


def test_the_holdout_and_the_automatic_baseline_are_never_the_reason_for_a_choice(run):
    result = run({"late": "x + 200 * (x < 30)::int", "early": "x + 100 + 1000 * (x >= 30)::int"}, holdout="2024-01-31")
    scores = {model: rest for model, *rest in result.summary.select("model", "pooled", "holdout").rows()}
    assert (scores["late"], scores["early"]) == ([-200, 0], [-100, -1100]) and scores["baseline"][0] > -100
    assert result.best() == result.best(by="stability") == "early"
    assert result.by("fold")["fold"].max() == 1


@pytest.mark.parametrize("step", ["10d", "4d"], ids=["apart", "overlapping"])
def test_scores_by_a_column_are_those_of_its_predictions(run, step):
    windows = ht.Expanding("2024-01-11", test="10d", step=step)
    result = run({"m": "x * x"}, request=["x", "model"], windows=windows, metrics=mean_absolute_error)
    expected = []
    for value, remainder in (("a", 2), ("b", 1), (None, 0)):
        rows = result.predictions.filter(pl.col("n") % 3 == remainder)
        expected.append(("m", value, rows.height, pytest.approx((rows["prediction"] - rows["label"]).abs().mean())))
    actual = result.by("MODEL")
    assert actual.columns == ["model", "by_model", "n_test", "mean_absolute_error"]
    assert actual.filter(model="m").rows() == expected
    assert result.by("fold").equals(pl.concat([result.folds, result.baseline]).drop("fit_at", "n_train"))


def test_scores_by_fold_use_probabilities_after_reopening(store, run):
    result = run({"m": LogisticRegression()}, label="y % 4 = 0")
    folds = result.predictions.drop_nulls("label").partition_by("fold")
    actual = store.backtest("trial", result.id).by("fold").filter(model="m")["roc_auc"]
    assert actual.to_list() == [roc_auc_score(rows["label"], rows["probability"]) for rows in folds]


def test_horizons_are_in_order_of_length(store):
    grid = ht.Grid("facts", every="1d", start="2024-01-02", end="2024-01-15", horizons=["1w", "10d", "48h"])
    label = ht.Label(ht.lead("x", "0s", at="target_time"), source="facts")
    store.register(
        ht.Dataset("ahead", spine=grid, label=label),
        ht.Backtest("far", "ahead", models={"zero": "0"}, windows=TEN_DAY_WINDOWS),
    )
    # The cutoffs tested are days 10 to 13.
    assert store.backtest("far").by().filter(model="zero").drop("model").rows() == [
        ("48h", 4, -13.5),
        ("1w", 4, -18.5),
        ("10d", 4, -21.5),
    ]


def test_too_many_groups_are_rejected(run, monkeypatch):
    monkeypatch.setattr(grouped_metrics, "MAX_GROUPS", 29)
    with pytest.raises(ht.HithertoError, match="30 values of 'x', and scores are given for up to 29"):
        run({"m": "x"}).by("x")


def test_the_top_is_chosen_among_all_rows_and_judged_on_the_labelled(run):
    models = {"rising": "x", "tied": "0.5", "patchy": "case when x = 12 then 1.0 end"}
    top = run(models, label="y % 2 = 0").top(2)
    assert top.columns == ["model", "fold", "n_top", "n_labelled", "precision"]
    assert top.filter(pl.col("fold") < 2).rows() == [
        *[("rising", 0, 2, 1, 1.0), ("rising", 1, 2, 2, 0.5)],  # day 19 is the highest, and has no label
        *[("tied", 0, 2, 2, 0.5), ("tied", 1, 2, 2, 0.5)],
        *[("patchy", 0, 1, 1, 1.0), ("patchy", 1, 0, 0, None)],
    ]


def test_top_with_string_classes(run):
    models = {"fitted": LogisticRegression(), "rule": "case when x % 10 > 6 then 'yes' else 'no' end"}
    result = run(models, label="case when y % 10 > 7 then 'yes' when y >= 0 then 'no' end", metrics="accuracy")
    assert result.top(3)["precision"].to_list() == pytest.approx([1 / 2, 2 / 3, 2 / 3] * 2)
    assert result.top(10**20, per="cutoff")["n_top"].to_list() == [1] * 60


def test_spans_are_what_each_fold_could_use(run):
    windows = ht.Sliding("2024-01-11", train="12d", test="10d", gap="1d")
    assert run({"m": "x"}, windows=windows, holdout="2024-01-26").spans.rows() == [
        (0, make_day(0), make_day(9), make_day(10), make_day(20)),
        (1, make_day(7), make_day(19), make_day(20), make_day(25)),
    ]


def test_a_run_is_reopened_as_it_was_after_its_declarations_changed(store, run):
    first = run({"line": LinearRegression()}, label="y * y", name="kept", metrics=["r2", mean_absolute_error])
    second = run({"line": "x", "other": "0"}, name="kept", metrics="r2")
    again = ht.Store(first.artifact.directory.parents[3]).backtest("kept", first.id)
    for part in ("folds", "baseline", "predictions", "summary", "fits", "spans"):
        assert getattr(again, part).equals(getattr(first, part))
    assert again.by("fold").equals(first.by("fold").drop("mean_absolute_error"))
    predicted = again.estimator("line", 1).predict(pl.DataFrame({"x": np.arange(20.0, 30)}))
    assert predicted == pytest.approx(first.predictions.filter(fold=1)["prediction"].to_list())

    listed = store.runs("kept")
    assert listed["run"].to_list() == [first.id] * 4 + [second.id] * 3
    assert listed.head(4).select(first.summary.columns).equals(first.summary)
    compared = store.compare(second, first.id)
    assert compared.columns == ["model", "metric", second.id, first.id]
    assert compared.row(0) == ("line", "r2", 1, first.summary["pooled"][0])
    assert compared.filter(model="other")[first.id].to_list() == [None]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda store, result: result.best("mae"), "no metric 'mae'"),
        (lambda store, result: result.best(by="luck"), "stability"),
        (lambda store, result: result.best(), "no model has a score"),
        (lambda store, result: result.by(), "no column 'horizon'"),
        (lambda store, result: result.by("label"), "other than the label"),
        (lambda store, result: result.by("x", "x"), "twice"),
        (lambda store, result: result.top(0), "of 1 or more"),
        (lambda store, result: result.top(2), "two classes, found 39"),
        (lambda store, result: result.estimator("n", 0), "no model 'n'"),
        (lambda store, result: result.estimator("m", "0"), "no fitted estimator"),
        (lambda store, result: store.backtest("trial", result.id).by("x"), "cannot be scored anew"),
        (lambda store, result: store.backtest("trial", "../x"), "no run of 'trial'"),
        (lambda store, result: store.compare(result, 3), "no run '3'"),
        (lambda store, result: store.compare(), "name the runs"),
    ],
)
def test_bad_arguments_raise_descriptive_errors(store, run, ask, message):
    with pytest.raises(ht.HithertoError, match=message):
        ask(store, run({"m": "null::double"}, metrics=mean_absolute_error))
