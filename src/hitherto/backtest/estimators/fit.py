"""Fits one estimator on one fold's training rows, deterministically and in isolation from other folds."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.dummy import DummyClassifier
from sklearn.feature_selection import mutual_info_classif, mutual_info_regression
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import FunctionTransformer

from hitherto.backtest.estimators import fit_overrides
from hitherto.backtest.estimators.boosters import crash_guards
from hitherto.backtest.estimators.boosters.adapters import BOOSTER_LIBRARIES, adapt_boosters, import_boosters
from hitherto.backtest.estimators.encoding import InputEncoder, to_numpy
from hitherto.backtest.estimators.nested_cv import TimeSeriesSplitter
from hitherto.backtest.estimators.traversal import (
    get_estimator_parameters,
    get_package_name,
    inherits_from_library,
    iter_estimators,
)
from hitherto.backtest.fold_data import TrainingSet
from hitherto.errors import DataError, DeclarationError
from hitherto.project.declarations.signatures import get_parameters

SEED = 0

_OPENMP_MODULES = (
    "sklearn.ensemble._hist_gradient_boosting",
    "sklearn.cluster",
    "sklearn.neighbors",
    "sklearn.manifold",
)


@dataclass(frozen=True)
class FittedEstimator:
    """A fitted estimator, and the encoder that converts a snapshot's inputs for it."""

    estimator: Any
    encoder: InputEncoder


def fit_estimator(model: Any, training: TrainingSet) -> FittedEstimator:
    """Fits a clone of `model`. If it rejects labels of a single class, the result always predicts that class."""
    estimator = clone_unfitted(adapt_boosters(model))
    for nested in iter_estimators(estimator):
        _set_default_seed(nested)
    guard_boosters(model)
    encoder = InputEncoder(training.inputs, keeps_times=any(map(_runs_other_code, iter_estimators(model))))
    x, y = encoder(training.inputs), to_numpy(training.labels)
    try:
        splitter = TimeSeriesSplitter.from_training_set(training, predicts_classes(estimator))
        with fit_overrides.apply_overrides(estimator, splitter, weighted=training.weights is not None):
            _call_fit(estimator, x, y, training.weights)
    except (ValueError, DataError):
        if not (predicts_classes(estimator) and training.labels.n_unique() == 1):
            raise
        estimator = DummyClassifier().fit(x, y)
    return FittedEstimator(estimator, encoder)


def guard_boosters(model: Any) -> None:
    """Keeps a booster that `model` creates in its own code from ending the process."""
    if any(map(_runs_other_code, iter_estimators(model))):
        import_boosters(model)
        crash_guards.install_guards()


def clone_unfitted(model: Any) -> Any:
    """Returns a copy of `model` without fitted state, unless it is frozen."""
    result = clone(model, safe=False)
    if not hasattr(result, "get_params"):  # then `clone` made a deep copy
        for name in get_estimator_parameters(result):
            if name.endswith("_"):
                delattr(result, name)
    return result


def requires_serial_folds(model: Any) -> bool:
    """Whether the folds of `model` must be fitted one at a time, usually because one fit uses several cores."""
    return uses_global_random_state(model) or any(map(_uses_multiple_cores, iter_estimators(model)))


def uses_global_random_state(model: Any) -> bool:
    """Whether `model` uses liblinear, whose process-wide random generator makes concurrent fits irreproducible."""
    return any(map(_uses_liblinear, iter_estimators(model)))


def has_class_dtype(labels: pl.Series) -> bool:
    """Whether `labels` can only be classes, because they are neither numeric nor temporal."""
    return not (labels.dtype.is_numeric() or labels.dtype.is_temporal())


def predicts_classes(estimator: Any) -> bool:
    return is_classifier(estimator) if hasattr(estimator, "__sklearn_tags__") else hasattr(estimator, "classes_")


def _call_fit(model: Any, x: pl.DataFrame, y: np.ndarray, weights: np.ndarray | None) -> None:
    if weights is None:
        model.fit(x, y)
        return
    _check_accepts_weights(model)
    try:
        model.fit(x, y, sample_weight=weights)
    except (TypeError, ValueError) as error:
        if "sample_weight" in str(error):  # from an estimator that takes **kwargs, and rejects this one
            raise _create_weights_error(model) from error
        raise


def _check_accepts_weights(estimator: Any) -> None:
    """Raises if `estimator` takes no `sample_weight`. This runs before the fit, since a calibrator would only warn."""
    fit_parameters = get_parameters(estimator.fit)
    if "sample_weight" not in fit_parameters and all(p.kind != p.VAR_KEYWORD for p in fit_parameters.values()):
        raise _create_weights_error(estimator)
    if hasattr(estimator, "steps") and hasattr(estimator[-1], "fit"):
        _check_accepts_weights(estimator[-1])
    elif hasattr(estimator, "cv") and not isinstance(
        inner := getattr(estimator, "estimator", None), FrozenEstimator | None
    ):
        _check_accepts_weights(inner)


def _create_weights_error(estimator: Any) -> DeclarationError:
    return DeclarationError(
        f"weight= or half_life= weights the training rows, but {type(estimator).__name__} takes no sample_weight. "
        "Drop that option, or use another estimator."
    )


def _set_default_seed(estimator: Any) -> None:
    declared = get_estimator_parameters(estimator)
    if declared.get("random_state", SEED) is None:
        estimator.random_state = SEED
    if declared.get("score_func") in (mutual_info_classif, mutual_info_regression):
        estimator.score_func = partial(estimator.score_func, random_state=SEED)


def _runs_other_code(estimator: Any) -> bool:
    """Whether `estimator` runs third-party or user code, which may handle temporal columns or create a booster."""
    return isinstance(estimator, FunctionTransformer) or get_package_name(type(estimator)) not in (
        "sklearn",
        *BOOSTER_LIBRARIES,
    )


def _uses_multiple_cores(estimator: Any) -> bool:
    job_count = getattr(estimator, "n_jobs", None)
    if inherits_from_library(estimator, *BOOSTER_LIBRARIES):
        return job_count != 1
    return job_count not in (None, 1) or any(
        base.__module__.startswith(_OPENMP_MODULES) for base in type(estimator).__mro__
    )


def _uses_liblinear(estimator: Any) -> bool:
    if any(base.__name__ in ("LinearSVC", "LinearSVR") for base in type(estimator).__mro__):
        return True
    if isinstance(estimator, CalibratedClassifierCV) and estimator.estimator is None:
        return True
    declared = get_estimator_parameters(estimator)
    return any("'liblinear'" in repr(declared.get(name)) for name in ("solver", "param_grid", "param_distributions"))
