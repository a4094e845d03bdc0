"""Fits CatBoost, which crashes the process on a Polars categorical, and refuses a null category."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import polars as pl
from sklearn.base import is_classifier

from hitherto.backtest.estimators import early_stopping
from hitherto.backtest.estimators.boosters.inputs import cast_to_float, convert_mixed_inputs
from hitherto.backtest.estimators.encoding import convert_times_to_seconds, get_categories
from hitherto.backtest.estimators.nested_cv import TimeSeriesSplitter

_NULL_CATEGORY = "__null__"
_LOGGING_PARAMETERS = ("verbose", "silent", "logging_level", "verbose_eval")
_VALIDATION_PARAMETERS = ("early_stopping_rounds", "od_type", "od_wait", "od_pval", "use_best_model", "eval_fraction")


def fit_estimator(estimator: Any, splitter: TimeSeriesSplitter | None, x: Any, y: Any, **options: Any) -> None:
    """Fits with every string column in `cat_features`, and validates on the latest rows."""
    from catboost import Pool

    if is_classifier(estimator) and len(np.unique(y)) < 2:
        raise ValueError(f"{type(estimator).__name__} needs labels of at least 2 classes, found 1")
    declared = estimator.get_params()
    # By default it logs to standard output, and writes to the working directory.
    if declared.keys().isdisjoint(_LOGGING_PARAMETERS):
        estimator.set_params(verbose=False)
    if declared.keys().isdisjoint(("allow_writing_files", "train_dir", "save_snapshot")):
        estimator.set_params(allow_writing_files=False)
    if isinstance(x := convert_mixed_inputs(x), pl.DataFrame):
        categorical, text, embedding = (
            _get_column_indices(x, declared.get(f"{kind}_features")) for kind in ("cat", "text", "embedding")
        )
        categorical |= _get_column_indices(x, list(get_categories(x))) - text
        if categorical:
            estimator.set_params(cat_features=sorted(categorical))
        x = _encode_inputs(x, categorical | text, embedding)
    enabled = [name for name in _VALIDATION_PARAMETERS if declared.get(name)]
    if fraction := declared.get("eval_fraction"):  # CatBoost's own split is shuffled
        estimator.set_params(eval_fraction=0.0)
    if enabled and (start := early_stopping.find_validation_start(estimator, splitter, y, enabled[0], fraction)):
        (x, y, options), (x_val, y_val, validation_options) = early_stopping.split_at_index(start, x, y, options)
        column_kinds = {name: value for name, value in estimator.get_params().items() if name.endswith("_features")}
        column_kinds.pop("ignored_features", None)
        options["eval_set"] = Pool(x_val, y_val, weight=validation_options.get("sample_weight"), **column_kinds)
    elif declared.get("use_best_model"):
        estimator.set_params(use_best_model=False)
    estimator.fit(x, y, **options)


def call_prediction_method(method: Callable[..., Any], estimator: Any, x: Any, *arguments: Any, **options: Any) -> Any:
    """Calls `method` on encoded inputs. A multiclass `predict` returns one column, which is flattened."""
    if isinstance(x, pl.DataFrame):
        string_indices = {*estimator.get_cat_feature_indices(), *estimator.get_text_feature_indices()}
        x = _encode_inputs(x, string_indices, estimator.get_embedding_feature_indices())
    result = method(estimator, x, *arguments, **options)
    return result[:, 0] if method.__name__ == "predict" and result.shape[1:] == (1,) else result


def clone_estimator(estimator: Any) -> Any:
    """scikit-learn's `clone` refuses CatBoost when a parameter is a list, because `get_params` copies it."""
    from catboost import CatBoost

    takes_dict = type(estimator).__init__ is CatBoost.__init__
    return type(estimator)(estimator.get_params()) if takes_dict else type(estimator)(**estimator.get_params())


def convert_to_strings(column: pl.Series) -> pl.Series:
    """Returns a categorical column in the form that CatBoost reads: one chunk of strings, without nulls."""
    return column.cast(pl.String).fill_null(_NULL_CATEGORY).rechunk()


def _get_column_indices(x: pl.DataFrame, columns: Any) -> set[int]:
    """`columns` are names or indices, or None."""
    columns = () if columns is None else columns
    return {x.get_column_index(column) if isinstance(column, str) else int(column) for column in columns}


def _encode_inputs(x: pl.DataFrame, string_indices: Collection[int], embedding_indices: Collection[int]) -> Any:
    columns = []
    for index, column in enumerate(convert_times_to_seconds(x)):
        if index in string_indices:
            column = convert_to_strings(column)
        elif index not in embedding_indices:
            column = cast_to_float(column).fill_null(np.nan)
        columns.append(column)
    return pl.DataFrame(columns, orient="col").rechunk()
