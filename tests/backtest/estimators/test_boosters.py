"""XGBoost, CatBoost and LightGBM take strings, nulls and any class labels, stop early in time order, and are saved."""

import pickle
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from backtest.training_sets import make_training_set
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import BaggingRegressor, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier, XGBRegressor
from xgboost.callback import EarlyStopping

import hitherto as ht
from hitherto.backtest import fit_cache
from hitherto.backtest.estimators import serialization
from hitherto.backtest.estimators.fit import fit_estimator

catboost = pytest.importorskip("catboost")  # it has no wheel for the newest Python

pytestmark = pytest.mark.slow

CLASSIFIERS = {
    "xgboost": lambda **options: XGBClassifier(n_estimators=4, n_jobs=1, **options),
    "catboost": lambda **options: catboost.CatBoostClassifier(
        iterations=8, learning_rate=0.9, thread_count=1, **options
    ),
    "lightgbm": lambda **options: LGBMClassifier(
        n_estimators=8, learning_rate=0.5, min_child_samples=2, min_data_per_group=1, n_jobs=1, **options
    ),
}
CITIES = ["Zürich", "Oslo", None]


def create_training(class_labels, row_count=90, weighted=False):
    """Only `city`, a string with nulls, determines the class."""
    indices = np.arange(row_count) % len(class_labels)
    inputs = pl.DataFrame({"size<[cm]": [1.0] * row_count, "city": pl.Series(CITIES).gather(indices)}).with_columns(
        no_number=pl.lit(None, pl.Int64), no_string=pl.lit(None, pl.String), flag=pl.lit(None, pl.Boolean)
    )
    return replace(
        make_training_set(count=row_count, weighted=weighted), inputs=inputs, labels=pl.Series(class_labels)[indices]
    )


def assert_learns_and_loads(model, rows):
    classes, fitted = rows.labels.unique().sort(), fit_estimator(model, rows)
    loaded = serialization.deserialize_estimator(serialization.serialize_estimator(fitted), model)
    original, restored = (
        fit_cache.predict_with_fitted(candidate, rows.inputs.reverse(), classes) for candidate in (fitted, loaded)
    )
    assert restored.prediction.to_list() == rows.labels.reverse().to_list()
    assert restored.prediction.dtype == rows.labels.dtype
    assert classes.gather(restored.probabilities.argmax(axis=1)).to_list() == rows.labels.reverse().to_list()
    np.testing.assert_array_equal(restored.probabilities, original.probabilities)
    unseen = rows.inputs.head(1).with_columns(city=pl.lit("Lima"), no_string=pl.lit("new"), no_number=1)
    assert fit_cache.predict_with_fitted(loaded, unseen, classes).prediction[0] in classes
    assert fit_cache.predict_with_fitted(loaded, rows.inputs[2], classes).prediction[0] == rows.labels[2]
    return loaded


def create_pipeline(model, output="default"):
    columns = make_column_transformer((StandardScaler(), ["size<[cm]"]), remainder="passthrough")
    return make_pipeline(columns.set_output(transform=output), model)


@pytest.mark.parametrize("library", CLASSIFIERS)
@pytest.mark.parametrize("labels", [[True, False], ["yes", "no"], [1, -1], [2.0, 5.0], [30, 10, 20], ["c", "a", "b"]])
def test_class_labels_survive_fitting_and_saving(library, labels, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = CLASSIFIERS[library](early_stopping_rounds=3)
    loaded = assert_learns_and_loads(model, create_training(labels, weighted=True))
    assert isinstance(loaded.estimator, type(model))
    assert (capfd.readouterr().out, list(tmp_path.iterdir())) == ("", [])


@pytest.mark.parametrize("library", CLASSIFIERS)
@pytest.mark.parametrize(
    "wrap",
    [
        create_pipeline,
        lambda model: create_pipeline(model, "polars"),
        lambda model: create_pipeline(model, "pandas"),
        lambda model: GridSearchCV(model, {"max_depth": [2]}, cv=2, error_score="raise"),
        lambda model: CalibratedClassifierCV(model, cv=2),
        lambda model: VotingClassifier([("only", model)], voting="soft"),
    ],
    ids=["array", "polars", "pandas", "search", "calibrator", "vote"],
)
def test_booster_inside_another_estimator(library, wrap):
    assert_learns_and_loads(wrap(CLASSIFIERS[library](early_stopping_rounds=3)), create_training(["c", "a", "b"]))


@pytest.mark.parametrize(
    "model",
    [
        CLASSIFIERS["xgboost"](
            objective="multi:softprob", num_class=3, eval_metric="mlogloss", early_stopping_rounds=2
        ),
        CLASSIFIERS["catboost"](loss_function="MultiClass", cat_features=["city", "no_number"]),
        CLASSIFIERS["lightgbm"](objective="multiclass", num_class=3),
    ],
    ids=CLASSIFIERS,
)
@pytest.mark.parametrize("labels", [["b", "a"], ["c", "a", "b"]])
def test_multiclass_objective_in_a_fold_that_may_lack_a_class(model, labels):
    assert_learns_and_loads(model, create_training(labels))


@pytest.mark.parametrize("library", CLASSIFIERS)
def test_fold_with_one_class_predicts_it(library):
    rows = create_training(["only"])
    fitted = fit_estimator(CLASSIFIERS[library](early_stopping_rounds=2), rows)
    forecast = fit_cache.predict_with_fitted(fitted, rows.inputs.head(1), pl.Series(["later", "only"]))
    assert (forecast.prediction[0], forecast.probability[0]) == ("only", 1)


@pytest.mark.parametrize("base", [XGBClassifier, catboost.CatBoostClassifier])
def test_user_subclass_is_saved(base):
    class Subclass(base):
        pass

    model = Subclass(n_estimators=8, learning_rate=0.9)
    assert isinstance(assert_learns_and_loads(model, create_training(["b", "a"])).estimator, Subclass)


def test_frozen_catboost_takes_categoricals():
    rows = create_training(["b", "a"])
    rows = replace(rows, inputs=rows.inputs.select("city"))
    booster = CLASSIFIERS["catboost"](cat_features=["city"], silent=True, allow_writing_files=False)
    model = FrozenEstimator(booster.fit(rows.inputs, rows.labels.to_numpy()))
    fitted = fit_estimator(model, rows)
    forecast = fit_cache.predict_with_fitted(
        serialization.deserialize_estimator(serialization.serialize_estimator(fitted), model),
        rows.inputs,
        pl.Series(["a", "b"]),
    )
    assert forecast.prediction.to_list() == rows.labels.to_list()


@pytest.mark.parametrize("library", ["xgboost", "catboost"])
def test_fitted_estimator_can_be_pickled(library):
    rows = create_training(["b", "a"])
    estimator = pickle.loads(pickle.dumps(fit_estimator(CLASSIFIERS[library](), rows).estimator))
    assert estimator.predict(rows.inputs).tolist() == rows.labels.to_list()


@pytest.mark.parametrize("options", [{"early_stopping_rounds": 2}, {"callbacks": [EarlyStopping(rounds=2)]}])
def test_xgboost_validates_on_the_latest_rows(options):
    rows, model = make_training_set("regression", weighted=True), XGBRegressor(n_estimators=200, n_jobs=1, **options)
    estimator = serialization.deserialize_estimator(
        serialization.serialize_estimator(fit_estimator(model, rows)), model
    ).estimator
    errors = estimator.predict(rows.inputs[54:]) - rows.labels[54:].to_numpy()
    assert estimator.best_score == pytest.approx(np.average(errors**2, weights=rows.weights[54:]) ** 0.5, rel=1e-4)
    assert estimator.get_booster().num_boosted_rounds() == estimator.best_iteration + 3


@pytest.mark.parametrize(
    ("options", "start"), [({"early_stopping_rounds": 2}, 54), ({"od_wait": 2}, 54), ({"eval_fraction": 0.3}, 42)]
)
def test_catboost_validates_on_the_latest_rows(options, start):
    rows = make_training_set("regression")
    estimator = fit_estimator(catboost.CatBoostRegressor(iterations=9, thread_count=1, **options), rows).estimator
    errors = estimator.predict(rows.inputs[start:]) - rows.labels[start:].to_numpy()
    assert estimator.best_score_["validation"]["RMSE"] == pytest.approx(np.mean(errors**2) ** 0.5)


@pytest.mark.parametrize("model_class", [XGBRegressor, catboost.CatBoostRegressor, LGBMRegressor])
def test_early_stopping_without_validation_rows(model_class):
    model, rows = model_class(n_estimators=2, early_stopping_rounds=1), make_training_set("regression", count=2)
    assert (
        fit_cache.predict_with_fitted(fit_estimator(model, rows), rows.inputs, pl.Series([]))
        .prediction.is_finite()
        .all()
    )
    with pytest.raises(ht.HithertoError, match="cannot keep time order"):
        fit_estimator(BaggingRegressor(model, 2), make_training_set("regression"))


@pytest.mark.parametrize(
    "model",
    [
        XGBRegressor(n_estimators=9, n_jobs=1, objective="reg:quantileerror", quantile_alpha=np.array([0.1, 0.6, 0.9])),
        make_pipeline(StandardScaler(), catboost.CatBoostRegressor(9, loss_function="MultiQuantile:alpha=0.9,0.1,0.6")),
        catboost.CatBoost({"iterations": 9, "loss_function": "MultiQuantile:alpha=0.1,0.6,0.9"}),
    ],
    ids=["xgboost", "catboost pipeline", "catboost base class"],
)
def test_quantile_columns_in_backtest_and_predict(run, store, model):
    names = ["quantile_0.1", "quantile_0.6", "quantile_0.9"]
    predictions = run(model).predictions
    assert predictions.equals(run(model).predictions)  # read from the cache
    store.train("walk", "m")
    served = store.predict("walk", "m", pl.DataFrame({"x": [3.0]}))
    for frame in (predictions, served):
        assert frame.columns[-4:] == ["prediction", *names]
        assert frame["prediction"].to_list() == frame["quantile_0.6"].to_list()
        assert frame["quantile_0.1"].mean() < frame["quantile_0.9"].mean()
    assert store.predict("walk", "m", served.select("x").clear()).schema == served.schema


class OwnCatBoost:
    def fit(self, x, y):
        from catboost import CatBoostRegressor

        options = {"iterations": 8, "learning_rate": 0.9, "verbose": False, "allow_writing_files": False}
        self.booster_ = CatBoostRegressor(cat_features=["city"], one_hot_max_size=4, **options).fit(x.select("city"), y)
        return self

    def predict(self, x):
        return self.booster_.predict(x.select("city"))


class OwnLightGBM:
    def fit(self, x, y):
        self.booster_ = LGBMRegressor(n_estimators=1).fit(x.select("city"), y)
        return self


def test_a_booster_that_user_code_creates_does_not_end_the_process():
    training = create_training([0, 1, 2])
    saved = serialization.serialize_estimator(fit_estimator(OwnCatBoost(), training))
    fitted = serialization.deserialize_estimator(saved, OwnCatBoost())
    predictions = fitted.estimator.predict(fitted.encoder(training.inputs.head(3)))
    assert predictions.round().tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="LightGBM cannot read the Polars column 'city'"):
        fit_estimator(OwnLightGBM(), training)
