"""Inside a fit too, nothing learns from rows later than those that judge it."""

import numpy as np
import polars as pl
import pytest
from backtest.training_sets import LABEL_DELAY, LABELS, get_row_indices, make_training_set, predict_scores
from lightgbm import LGBMClassifier, LGBMModel, LGBMRegressor
from sklearn import ensemble, linear_model
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import RFECV
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV, KFold, RandomizedSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder
from sklearn.svm import SVC

import hitherto as ht
from hitherto.backtest.estimators.fit import fit_estimator
from hitherto.backtest.estimators.traversal import iter_estimators

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

KIND = pl.format("k{}", pl.col("row").cast(int) % 4)


class SpyClassifier(ClassifierMixin, BaseEstimator):
    """Records the rows that it learned from beside those that it is asked about."""

    splits = []  # noqa: RUF012

    def __init__(self, depth=1):
        self.depth = depth

    def fit(self, x, y, sample_weight=None):
        self.rows_, self.weights_, self.classes_ = get_row_indices(x), sample_weight, np.unique(y)
        self.coef_ = np.arange(x.shape[1], 0, -1)
        return self

    def predict_proba(self, x):
        self.splits.append((self.rows_, get_row_indices(x)))
        return np.full((len(x), len(self.classes_)), 1 / len(self.classes_))

    def predict(self, x):
        return self.classes_[self.predict_proba(x).argmax(axis=1)]


@pytest.fixture
def splits():
    SpyClassifier.splits.clear()
    return SpyClassifier.splits


@pytest.fixture
def calls(monkeypatch):
    def record_calls(owner, name):
        actual, original = [], getattr(owner, name)

        def record_call(*arguments, **options):
            actual.append((arguments, options))
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, record_call)
        return actual

    return record_calls


def list_known_before(row, wait=LABEL_DELAY):
    return [earlier for earlier in range(row) if earlier // 2 + wait < row // 2]


def create_search(estimator, **options):
    return GridSearchCV(estimator, {}, **options)


@pytest.mark.parametrize(
    "model",
    [
        create_search(SpyClassifier()),
        create_search(SpyClassifier(), cv=KFold(3, shuffle=True)),
        RandomizedSearchCV(SpyClassifier(), {"depth": [1, 2]}, n_iter=1, cv=2),
        make_pipeline("passthrough", create_search(SpyClassifier(), cv=2)),
        CalibratedClassifierCV(SpyClassifier(), cv=2),
        CalibratedClassifierCV(SpyClassifier(), cv=2, ensemble=False),
        create_search(CalibratedClassifierCV(SpyClassifier(), cv=2), cv=2),
        RFECV(SpyClassifier(), cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
@pytest.mark.parametrize(("task", "gap"), [("binary", 0), ("multiclass", LABEL_DELAY + 1)])
def test_an_inner_fold_learns_only_labels_known_before_it(splits, model, task, gap):
    fit_estimator(model, make_training_set(task, gap=gap))
    assert splits
    nested = isinstance(getattr(model, "estimator", None), CalibratedClassifierCV)
    for learned, judged in splits:
        known = list_known_before(judged[0], max(gap, LABEL_DELAY))
        assert judged == list(range(judged[0], judged[-1] + 1))
        assert learned == (known[: len(learned)] if nested else known)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_a_stack_learns_from_predictions_made_before_their_rows(task):
    class RecordingClassifier(SpyClassifier):
        def predict(self, x):
            return np.full(len(x), max(self.rows_))

    class Final(SpyClassifier):
        def fit(self, x, y):
            self.given_ = x[:, :2].tolist()  # the last row that its teller had learned, and its own
            return super().fit(x, y)

    stack = ensemble.StackingClassifier(
        [("t", RecordingClassifier())], Final(), cv=2, stack_method="predict", passthrough=True
    )
    fitted = fit_estimator(stack, make_training_set(task)).estimator
    starts = {last: int(row) for last, row in reversed(fitted.final_estimator_.given_)}
    assert [list_known_before(start)[-1] for start in starts.values()] == list(starts) and len(starts) == 2
    assert fitted.estimators_[0].rows_ == list(range(60))


def test_a_splitter_of_the_users_own_loses_its_later_rows(splits):
    fit_estimator(create_search(SpyClassifier(), cv=[(np.r_[0:30, 40:60], np.arange(30, 40))]), make_training_set())
    assert splits == [(list_known_before(30), list(range(30, 40)))]


@pytest.mark.parametrize(
    "model", [linear_model.RidgeCV(), linear_model.LassoCV(alphas=2), linear_model.ElasticNetCV(alphas=2, cv=5)]
)
def test_an_estimator_with_its_own_cv_gets_inner_folds(monkeypatch, model):
    received, original = [], type(model).fit
    monkeypatch.setattr(type(model), "fit", lambda self, x, y: (received.extend(self.cv), original(self, x, y)))
    assert fit_estimator(model, make_training_set("regression")).estimator.cv == model.cv
    assert [learned.tolist() for learned, _ in received] == [list_known_before(judged[0]) for _, judged in received]
    assert len(received) == 5


def test_a_target_encoding_takes_no_later_label():
    seen = []

    class InspectingRegressor(linear_model.LinearRegression):
        def fit(self, x, y):
            seen.append(x[:, 0])
            return super().fit(x, y)

    rows = make_training_set("regression", kind=KIND)
    model = make_pipeline(make_column_transformer((TargetEncoder(smooth=0.0), ["kind"])), InspectingRegressor())
    fit_estimator(model, rows)
    encoded, labels = seen[0], rows.labels.to_numpy()
    first = np.flatnonzero(~np.isclose(encoded, labels.mean()))[0]
    assert 0 < first < 20
    for row in range(first, 60):
        pasts = ([r for r in list_known_before(start) if r % 4 == row % 4] for start in range(first, row + 1))
        assert any(past and np.isclose(labels[past].mean(), encoded[row]) for past in pasts)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ensemble.BaggingClassifier(create_search(SpyClassifier()), 2), "cv cannot keep time order"),
        (SVC(probability=True), "calibrates on shuffled rows"),
    ],
)
def test_estimator_that_cannot_keep_time_order_is_rejected(model, message):
    with pytest.raises(ht.HithertoError, match=message):
        fit_estimator(model, make_training_set())


def test_too_few_rows_for_an_inner_fold():
    with pytest.raises(ht.HithertoError, match="GridSearchCV's cv has no inner fold in 6 training rows"):
        fit_estimator(create_search(SpyClassifier()), make_training_set(count=6))


@pytest.mark.parametrize(("count", "validation_rows"), [(10_000, None), (10_020, list(range(9018, 10_020)))])
def test_histogram_boosting_stops_by_itself_on_the_latest_rows(calls, count, validation_rows):
    fits = calls(ensemble.HistGradientBoostingClassifier, "fit")
    fitted = fit_estimator(
        ensemble.HistGradientBoostingClassifier(max_iter=1, max_depth=1), make_training_set(count=count)
    )
    (((_, x, _), options),) = fits
    assert get_row_indices(x) == list(range(validation_rows[0] if validation_rows else count))
    assert (get_row_indices(options["X_val"]) if options else None) == validation_rows
    assert fitted.estimator.do_early_stopping_ == bool(validation_rows)


@pytest.mark.parametrize("task", LABELS)
def test_a_neural_network_validates_on_the_latest_rows(calls, task):
    kind = MLPRegressor if task == "regression" else MLPClassifier
    learned, judged = calls(kind, "_fit"), calls(kind, "score")
    fit_estimator(kind(hidden_layer_sizes=2, max_iter=2, early_stopping=True), make_training_set(task))
    assert [get_row_indices(arguments[1]) for arguments, _ in learned] == [list(range(54))] * 2
    assert [get_row_indices(arguments[1]) for arguments, _ in judged] == [list(range(54, 60))] * 2


@pytest.mark.parametrize("task", LABELS)
def test_gradient_descent_validates_on_the_latest_rows(calls, task):
    kind = linear_model.SGDRegressor if task == "regression" else linear_model.SGDClassifier
    judged = calls(kind, "score")
    fit_estimator(kind(max_iter=2, early_stopping=True), make_training_set(task))
    assert {tuple(get_row_indices(arguments[1])) for arguments, _ in judged} == {tuple(range(54, 60))}


@pytest.mark.parametrize("task", LABELS)
def test_gradient_boosting_validates_on_the_latest_rows(calls, task):
    kind = ensemble.GradientBoostingRegressor if task == "regression" else ensemble.GradientBoostingClassifier
    learned, judged = calls(kind, "fit"), calls(kind, "_staged_raw_predict")
    fitted = fit_estimator(kind(n_iter_no_change=2, tol=100), make_training_set(task))
    assert [get_row_indices(arguments[1]) for arguments, _ in learned + judged] == [
        list(range(54)),
        list(range(54, 60)),
    ]
    assert fitted.estimator.n_estimators_ == 3


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", LABELS)
def test_lightgbm_validates_on_the_latest_rows(calls, capfd, task):
    fits, kind = calls(LGBMModel, "fit"), LGBMRegressor if task == "regression" else LGBMClassifier
    rows = make_training_set(task, weighted=True, kind=KIND)
    fitted = fit_estimator(
        kind(early_stopping_round=2, early_stopping_min_delta=100.0, min_child_samples=2, n_jobs=1), rows
    )
    (((_, x, *_), options),) = fits
    validation_rows = options["eval_X"]
    assert get_row_indices(x) == list(range(54))
    assert get_row_indices(validation_rows[0] if isinstance(validation_rows, tuple) else validation_rows) == list(
        range(54, 60)
    )
    assert options["eval_sample_weight"][0].tolist() == rows.weights[54:].tolist()
    assert fitted.estimator.best_iteration_ == 1
    assert len(predict_scores(fitted, rows.inputs.with_columns(kind=pl.lit("unseen")))) == 60
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: create_search(model, cv=2)])
def test_weights_reach_the_last_step_of_a_pipeline(wrap):
    rows = make_training_set(weighted=True)
    fitted = fit_estimator(wrap(make_pipeline(StandardScaler(), SpyClassifier())), rows).estimator
    scaler, last = getattr(fitted, "best_estimator_", fitted)
    assert last.weights_.tolist() == rows.weights.tolist()
    assert scaler.mean_[0] == 29.5


MODELS = [
    ensemble.HistGradientBoostingClassifier(max_iter=2, early_stopping=True, max_features=0.5, min_samples_leaf=2),
    LGBMClassifier(n_estimators=2, early_stopping_round=1, colsample_bytree=0.5, min_child_samples=2, n_jobs=1),
    make_pipeline(
        make_column_transformer((SimpleImputer(keep_empty_features=True), ["hint", "empty"])),
        create_search(ensemble.ExtraTreesClassifier(2, max_depth=2), cv=2),
    ),
]
EMPTY = {"empty": pl.lit(None, pl.Float64), "unnamed": pl.lit(None, pl.String), "kind": KIND}


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_a_rerun_is_equal_and_the_users_object_is_untouched(model):
    def get_state():
        return [(type(part), repr(vars(part))) for part in iter_estimators(model)]

    rows, before = make_training_set("multiclass", **EMPTY), get_state()
    first, second = fit_estimator(model, rows), fit_estimator(model, rows)
    assert predict_scores(first, rows.inputs) == predict_scores(second, rows.inputs)
    assert get_state() == before
    assert [type(part) for part in iter_estimators(first.estimator)] == [kind for kind, _ in before]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
@pytest.mark.parametrize("count", [1, 20])
def test_a_first_fold_of_one_class_and_empty_columns(model, count):
    rows = make_training_set(count=count, **EMPTY)
    rows.labels.scatter(range(count), False)
    fitted = fit_estimator(model, rows)
    assert fitted.estimator.predict(fitted.encoder(rows.inputs)).tolist() == [False] * count


def test_boosting_takes_strings_as_categories():
    fitted = fit_estimator(MODELS[0], make_training_set(**EMPTY))
    assert fitted.estimator.is_categorical_.tolist() == [False, False, False, True, True]
