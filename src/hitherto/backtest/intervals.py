"""Prediction intervals for folds and trained models, from the out-of-time errors that were known at a fit."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import polars as pl

from hitherto.backtest import conformal, folds
from hitherto.backtest.context import BacktestContext
from hitherto.backtest.fold_data import filter_visible
from hitherto.backtest.fold_evaluation import FoldResult
from hitherto.backtest.folds import Fold
from hitherto.backtest.selection_time import get_selection_time
from hitherto.datasets.grid_spine import HORIZON, GridSpine
from hitherto.datasets.snapshots import LABEL, ROW
from hitherto.errors import DataError

# Half of an interval's width, by horizon and then by `str(level)`. It is stored as JSON in a trained model's manifest.
Radii = Mapping[str, Mapping[str, float]]

_NO_HORIZON = ""


class Calibrator:
    """Computes the interval radii of one model at any fit time, from its fold `results`, oldest first."""

    def __init__(self, context: BacktestContext, results: Sequence[FoldResult]) -> None:
        self._levels = context.backtest.intervals
        self._labels = context.data_source.labels
        self._cutoffs = context.data_source.cutoffs
        self._horizons = get_horizons(context.data_source.key_rows, has_horizons(context))
        rows = np.concatenate([folds.to_index_array(result.fold.test) for result in results])
        self._predictions = pl.DataFrame(
            {
                ROW: pl.Series(rows).cast(self._labels[ROW].dtype),
                HORIZON: self._horizons.gather(rows),
                "fold": np.repeat(np.arange(len(results)), [len(result.fold.test) for result in results]),
                "prediction": pl.concat(_to_float(result.forecast.prediction) for result in results),
            }
        ).with_row_index()
        # For each level, the radius that each prediction had. A fold's radii depend on the coverage of earlier ones.
        self._used_radii = {level: np.full(len(rows), np.nan) for level in self._levels}
        self._radii_by_fit_time: dict[int, Radii] = {}
        start = 0
        for result in results:
            radii, stop = self.get_radii(result.fold.fit_at), start + len(result.fold.test)
            for level, used_radii in self._used_radii.items():
                used_radii[start:stop] = _get_row_radii(self._predictions[HORIZON][start:stop], radii, level)
            start = stop

    def get_radii(self, fit_at: int) -> Radii:
        """Returns the radii from the predictions before `fit_at`, against their labels as known before `fit_at`."""
        if fit_at not in self._radii_by_fit_time:
            self._radii_by_fit_time[fit_at] = self._compute_radii(fit_at)
        return self._radii_by_fit_time[fit_at]

    def compute_fold_bounds(self, result: FoldResult) -> list[pl.Series]:
        """Returns the bounds of the predictions in `result`."""
        horizons = self._horizons.gather(folds.to_index_array(result.fold.test))
        return compute_bounds(result.forecast.prediction, horizons, self.get_radii(result.fold.fit_at), self._levels)

    def _compute_radii(self, fit_at: int) -> Radii:
        earlier = self._predictions.filter(pl.col(ROW) < int(np.searchsorted(self._cutoffs, fit_at)))
        errors = (
            earlier.join(filter_visible(self._labels, fit_at), on=ROW, maintain_order="left")
            .select("index", HORIZON, "fold", error=(pl.col(LABEL).cast(pl.Float64) - pl.col("prediction")).abs())
            .filter(pl.col("error").is_finite())
        )
        radii: dict[str, dict[str, float]] = {}
        for level in sorted(self._levels) if errors.height else ():
            adjusted_level = self._adjust_level(level, errors)
            level_radii = conformal.compute_radii(errors[HORIZON], errors["fold"], errors["error"], adjusted_level)
            for horizon, radius in level_radii.items():
                by_level = radii.setdefault(horizon, {})
                by_level[str(level)] = max([radius, *by_level.values()])  # so that the intervals are nested
        return radii

    def _adjust_level(self, level: float, errors: pl.DataFrame) -> float:
        used_radii = self._used_radii[level][errors["index"].to_numpy()]
        had_interval = ~np.isnan(used_radii)
        is_covered = (errors["error"].to_numpy() <= used_radii)[had_interval]
        return conformal.adjust_level(level, is_covered, errors["fold"].filter(had_interval).n_unique())


def calibrate_model(context: BacktestContext, name: str, fit_at: int) -> Radii:
    """Returns the radii for the model `name` when it is fitted at `fit_at`. Finished folds are reused."""
    earlier = _plan_calibration_folds(context, name, fit_at) if context.backtest.intervals else []
    if not earlier:
        return {}
    results = context.with_model(name).evaluate_folds(earlier, f"intervals of {name}")[name]
    return Calibrator(context, results).get_radii(fit_at)


def _plan_calibration_folds(context: BacktestContext, name: str, fit_at: int) -> list[Fold]:
    """Returns the folds before `fit_at` that a backtest would accept. Unlike a backtest, training needs none."""
    planned_folds = []
    with suppress(DataError):  # no fold has test rows
        planned_folds = context.plan_folds()
    selected_until = get_selection_time(context.dataset_plan)
    earlier = [fold for fold in (*planned_folds, context.holdout) if fold and selected_until <= fold.fit_at < fit_at]
    if name not in context.fit_caches:
        return earlier
    return [fold for fold in earlier if len(context.data_source.get_training_cutoffs(fold))]


def has_horizons(context: BacktestContext) -> bool:
    """Returns whether the backtest's spine is a Grid with horizons, each of which gets its own radii."""
    spine = context.dataset_plan.spine
    return isinstance(spine, GridSpine) and spine.has_horizons


def is_per_horizon(radii: Radii) -> bool:
    """Returns whether `radii` were computed for a Grid with horizons."""
    return _NO_HORIZON not in radii


def get_horizons(rows: pl.DataFrame, per_horizon: bool) -> pl.Series:
    """Returns the key in `Radii` of each of `rows`."""
    if per_horizon and HORIZON in rows.columns:
        return rows[HORIZON].cast(pl.String)
    return pl.Series(HORIZON, [_NO_HORIZON]).new_from_index(0, rows.height)


def compute_bounds(
    prediction: pl.Series, horizons: pl.Series, radii: Radii, levels: Sequence[float]
) -> list[pl.Series]:
    """Returns `lower_<level>` and `upper_<level>` for each level; null where the horizon has no radius."""
    centers = _to_float(prediction).to_numpy()
    bounds = []
    for level in levels:
        row_radii = _get_row_radii(horizons, radii, level)
        bounds.append(pl.Series(f"lower_{level}", centers - row_radii, nan_to_null=True))
        bounds.append(pl.Series(f"upper_{level}", centers + row_radii, nan_to_null=True))
    return bounds


def _get_row_radii(horizons: pl.Series, radii: Radii, level: float) -> np.ndarray:
    row_radii = np.full(len(horizons), np.nan)
    for horizon, radius_by_level in radii.items():
        rows = slice(None) if horizon == _NO_HORIZON else (horizons == horizon).to_numpy()
        row_radii[rows] = radius_by_level.get(str(level), np.nan)
    return row_radii


def _to_float(prediction: pl.Series) -> pl.Series:
    return prediction if prediction.dtype == pl.Float64 else prediction.cast(pl.Float64, strict=False)
