"""Permutation importance on a fold's test rows, with scikit-learn's `permutation_importance`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from sklearn.inspection import permutation_importance

from hitherto.backtest.estimators.fit import SEED, FittedEstimator
from hitherto.backtest.fit_cache import predict_with_fitted
from hitherto.backtest.scoring import Scorer, suppress_metric_warnings
from hitherto.datasets.snapshots import LABEL
from hitherto.errors import DeclarationError, create_not_found_error, prefix_errors

_SCHEMA = {"model": pl.String, "fold": pl.Int64, "feature": pl.String, "importance": pl.Float64, "std": pl.Float64}


@dataclass(frozen=True)
class PermutationTest:
    """Shuffles each of `inputs`. `scorer` has one metric, and `sign` is 1 if a greater score is better, else -1."""

    scorer: Scorer
    sign: int
    inputs: list[str]
    classes: pl.Series
    repeats: int
    max_rows: int

    def __post_init__(self) -> None:
        for option, value in (("repeats", self.repeats), ("max_rows", self.max_rows)):
            if type(value) is not int or value < 1:
                raise DeclarationError(f"{option} is {value!r}. Use an integer of 1 or more.")

    def compute_importance(self, model: str, fold: int, fitted: FittedEstimator, rows: pl.DataFrame) -> pl.DataFrame:
        """Returns the rows of `BacktestResult.get_importance` for one fit and its test `rows`."""
        rows = rows.drop_nulls(LABEL)
        if rows.height > self.max_rows:
            rows = rows[np.sort(np.random.default_rng(SEED).choice(rows.height, self.max_rows, replace=False))]
        with prefix_errors(f"model '{model}', fold {fold}"), suppress_metric_warnings():
            losses = self._permute_inputs(fitted, rows) * self.sign
        table = [
            (model, fold, name, values.mean(), values.std()) for name, values in zip(self.inputs, losses, strict=True)
        ]
        return pl.DataFrame(table, _SCHEMA, orient="row").fill_nan(None)

    def _permute_inputs(self, fitted: FittedEstimator, rows: pl.DataFrame) -> np.ndarray:
        """Returns the decrease of the score for each input and repeat; NaN where there is no score.

        scikit-learn would convert a Polars frame to one array and lose its types, so it gets a matrix of row indices.
        """
        if rows.height < 2:  # shuffling would change nothing
            return np.full((len(self.inputs), self.repeats), np.nan)
        row_indices = np.arange(rows.height)[:, None]

        def score_permutation(_estimator: object, indices: np.ndarray, _labels: object) -> float:
            shuffled_columns = np.flatnonzero((indices != row_indices).any(axis=0))
            shuffled = rows.with_columns(rows[self.inputs[i]].gather(indices[:, i]) for i in shuffled_columns)
            forecast = predict_with_fitted(fitted, shuffled.select(self.inputs), self.classes)
            [score] = self.scorer.score(forecast, self.scorer.select_columns(shuffled, self.inputs), fitted).values()
            return np.nan if score is None else score

        indices = np.repeat(row_indices, len(self.inputs), axis=1)
        return permutation_importance(
            fitted.estimator, indices, None, scoring=score_permutation, n_repeats=self.repeats, random_state=SEED
        ).importances


def select_fits(fits: pl.DataFrame, model: str | None, folds: Sequence[int] | None) -> list[tuple[str, int]]:
    """Returns the name and fold of each estimator in `BacktestResult.fits` that matches `model` and `folds`."""
    if model is not None and model not in fits["model"].to_list():
        raise create_not_found_error("model", model, fits["model"])
    fold_numbers = fits["fold"].unique().sort().to_list()
    if folds is not None:
        requested = list(folds) if isinstance(folds, Iterable) else []
        if not requested or any(fold not in fold_numbers for fold in requested):
            raise DeclarationError(f"folds is {folds!r}. Use a list of numbers from the `fold` column of .folds.")
        fold_numbers = requested
    estimators = fits.drop_nulls("fit").select("model", "fold").rows()
    selected = [(name, fold) for name, fold in estimators if model in (None, name) and fold in fold_numbers]
    if not selected:
        subject = "every model" if model is None else f"model '{model}'"
        raise DeclarationError(f"{subject} is an expression, and importance needs an estimator.")
    return selected
