"""Permutation importance, compared with scikit-learn's on plain arrays."""

import polars as pl
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_absolute_error

import hitherto as ht

pytestmark = pytest.mark.slow


def test_importance_equals_scikit_learns_on_the_folds_test_rows(run):
    models = {"m": LinearRegression(), "rule": "x"}
    result = run(None, models=models, request=["x", "id"], metrics=[mean_absolute_error])
    rows = result.snapshot.to_polars().filter(pl.col("id") >= 20).drop_nulls("label")
    inputs = rows.select("x", "id").to_pandas()
    expected = permutation_importance(
        result.estimator("m", 1), inputs, rows["label"], scoring="neg_mean_absolute_error", random_state=0
    )
    importance = result.get_importance()
    assert importance.select("model", "fold", "feature").rows() == [("m", i, x) for i in (0, 1) for x in ("x", "id")]
    assert importance.filter(fold=1)["importance"].to_list() == pytest.approx(expected.importances_mean)
    assert "Most important inputs" in result.report().read_text()
    assert result.get_importance(folds=result.folds["fold"], max_rows=1)["importance"].to_list() == [None] * 4
    for options, message in [
        ({"model": "rule"}, "is an expression"),
        ({"model": "n"}, "no model 'n'"),
        ({"metric": "r2"}, "no metric 'r2'"),
        ({"folds": [7]}, "folds is"),
        ({"repeats": 0}, "repeats is 0"),
    ]:
        with pytest.raises(ht.DeclarationError, match=message):
            result.get_importance(**options)


def test_categorical_inputs_and_folds_without_a_score(run):
    model = HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=1)
    result = run(model, request=["kind", "x"], label="y > 4 and y < 15")
    assert result.get_importance(repeats=1)["importance"].is_null().to_list() == [False, False, True, True]
