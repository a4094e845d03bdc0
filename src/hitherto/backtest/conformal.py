"""Split conformal prediction for a time series: the radius of an interval, from earlier absolute errors.

A quantile of all earlier errors covers too few labels when their scale drifts, as it does with the seasons. So each
horizon's quantile is multiplied by a drift factor, which is near 1 for errors of a constant scale. What that misses
is corrected by feedback from the coverage of earlier intervals, as in adaptive conformal inference.
"""

import math

import numpy as np
import polars as pl

_MIN_RECENT_COUNT = 50
_MIN_RECENT_FRACTION = 0.25
_BLOCK_COUNT = 16
_SIGNIFICANT_VARIANCE_RATIO = 1.67  # the 95% quantile of chi-squared with 15 degrees of freedom, divided by 15
_MAX_MARGIN_FRACTION = 0.75  # of `1 - level`, so that the few largest errors never decide the radius
_FEEDBACK_GAIN = 0.3  # the fraction of one fold's coverage error by which the level moves
_FEEDBACK_HALF_WEIGHT_COUNT = 50  # folds with this many errors have half that gain, since their coverage is noisy


def adjust_level(level: float, is_covered: np.ndarray, fold_count: int) -> float:
    """Returns the level to compute radii for: above `level` if earlier intervals covered too few labels, else below.

    `is_covered` has an entry for each labelled prediction that had an interval, from `fold_count` folds.
    """
    if not len(is_covered):
        return level
    missing_count = level * len(is_covered) - is_covered.sum()
    adjustment = _FEEDBACK_GAIN * missing_count / (len(is_covered) / fold_count + _FEEDBACK_HALF_WEIGHT_COUNT)
    limit = _MAX_MARGIN_FRACTION * min(level, 1 - level)
    return level + float(np.clip(adjustment, -limit, limit))


def compute_radii(horizons: pl.Series, folds: pl.Series, errors: pl.Series, level: float) -> dict[str, float]:
    """Returns the radius for each horizon. The three series have a value for each prediction, oldest first."""
    frame = pl.DataFrame({"horizon": horizons, "fold": folds, "error": errors})
    groups = {name: group for (name,), group in frame.group_by("horizon", maintain_order=True)}
    quantiles = {name: _compute_quantile(group["error"].to_numpy(), level) for name, group in groups.items()}
    scales = horizons.replace_strict(quantiles, return_dtype=pl.Float64).to_numpy()
    has_scale = scales > 0
    shared_drift = _estimate_drift(errors.to_numpy()[has_scale] / scales[has_scale], folds.to_numpy()[has_scale], level)
    radii = {}
    for name, group in groups.items():
        drift = shared_drift
        if group.height >= _MIN_RECENT_COUNT:  # partial pooling: long horizons may drift more than short ones
            drift = math.sqrt(drift * _estimate_drift(group["error"].to_numpy(), group["fold"].to_numpy(), level))
        radii[name] = quantiles[name] * drift
    return radii


def _estimate_drift(scaled_errors: np.ndarray, folds: np.ndarray, level: float) -> float:
    """Returns the ratio of the recent errors' quantile, with a margin for further drift, to that of all errors."""
    if len(scaled_errors) < _MIN_RECENT_COUNT or not (overall := _compute_quantile(scaled_errors, level)):
        return 1.0
    fold_sizes = np.unique(folds, return_counts=True)[1]
    recent = scaled_errors[-max(fold_sizes[-1], _MIN_RECENT_COUNT, int(len(folds) * _MIN_RECENT_FRACTION)) :]
    margin = _estimate_coverage_deviation(recent, level) / math.sqrt(len(fold_sizes))
    return _compute_quantile(recent, level + min(margin, _MAX_MARGIN_FRACTION * (1 - level))) / overall


def _estimate_coverage_deviation(errors: np.ndarray, level: float) -> float:
    """Returns the standard deviation of coverage between consecutive blocks of `errors`, beyond sampling noise."""
    is_covered = errors <= _compute_quantile(errors, level)
    variance = np.var([block.mean() for block in np.array_split(is_covered, _BLOCK_COUNT)], ddof=1)
    sampling_variance = level * (1 - level) * _BLOCK_COUNT / len(errors)
    if variance < _SIGNIFICANT_VARIANCE_RATIO * sampling_variance:
        return 0.0
    return math.sqrt(variance - sampling_variance)


def _compute_quantile(errors: np.ndarray, level: float) -> float:
    """Returns the conformal quantile of `errors`, or the largest if there are too few for `level`."""
    index = min(math.ceil(round((len(errors) + 1) * level, 9)), len(errors)) - 1
    return float(np.partition(errors, max(index, 0))[max(index, 0)])
