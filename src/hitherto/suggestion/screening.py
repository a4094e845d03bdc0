"""Cheap steps on binned columns, which narrow thousands of candidates before any model is fitted."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

Bins = NDArray[np.uint8]

NULL_BIN = 64  # the other bins are below it
_COARSE_BIN_WIDTH = 4
_SMOOTHING = 20.0  # rows; shrinks the mean of a small bin towards zero
_MAX_CORRELATION = 0.98
_CORRELATION_ROWS = 4_000
_RECENT_FRACTION = 0.2
_MIN_DRIFT_ROWS = 10


def bin_values(values: pl.Series) -> Bins:
    """Returns each value's quantile bin. Categories are ordered by frequency, and NaN counts as null."""
    if values.dtype.is_numeric() or values.dtype.is_temporal() or values.dtype in (pl.Boolean, pl.Null):
        numbers = (values.to_physical() if values.dtype.is_temporal() else values).cast(pl.Float64).fill_nan(None)
        ranks = numbers.rank("min")
    else:
        text = pl.col("text")
        frame = values.cast(pl.String).to_frame("text")
        frame = frame.select(
            pl.when(text.is_not_null()).then(pl.struct(count=pl.len().over(text), text=text).rank("min"))
        )
        ranks = frame.to_series().rank("min")
    if ranks.n_unique() <= NULL_BIN:  # a rare value keeps its own bin
        ranks = ranks.rank("dense")
    highest = ranks.fill_null(1).to_numpy().max(initial=1)
    return ((ranks.cast(pl.Int64) - 1) * NULL_BIN // int(highest)).fill_null(NULL_BIN).to_numpy().astype(np.uint8)


def score_column(bins: Bins, targets: np.ndarray, blocks: Sequence[slice]) -> float:
    """Returns the fraction of the variance of `targets` that the means of a column's bins explain.

    Each of the consecutive `blocks` of rows is predicted from the others. `targets` has a column for each class, and
    is centred within each block, so that a column that only tells the date explains nothing.
    """
    coarse, bin_count = bins // _COARSE_BIN_WIDTH, NULL_BIN // _COARSE_BIN_WIDTH + 1
    counts = np.array([np.bincount(coarse[block], minlength=bin_count) for block in blocks])
    explained = variance = 0.0
    for target in targets.T:
        sums = np.array([np.bincount(coarse[block], target[block], bin_count) for block in blocks])
        means = (sums.sum(axis=0) - sums) / (counts.sum(axis=0) - counts + _SMOOTHING)
        explained += (2 * means * sums - means**2 * counts).sum()
        variance += sum(np.square(target[block]).sum() for block in blocks)
    return float(explained / variance) if variance else 0.0


def center_blocks(targets: np.ndarray, blocks: Sequence[slice]) -> np.ndarray:
    """Returns `targets` minus their mean within each of `blocks`."""
    centered = np.array(targets, order="F")
    for block in blocks:
        centered[block] -= centered[block].mean(axis=0)
    return centered


def is_drifting(bins: Bins) -> bool:
    """Returns whether most recent values are outside the range of the earlier ones, as a running total's are.

    A model uses such a column to identify the date, and what it learns from that does not hold on later dates.
    """
    earlier, recent = (part[part != NULL_BIN] for part in np.split(bins, [int(len(bins) * (1 - _RECENT_FRACTION))]))
    if min(len(earlier), len(recent)) < _MIN_DRIFT_ROWS:
        return False
    low, high = np.quantile(earlier, [0.05, 0.95])
    return bool(((recent < low) | (recent > high)).mean() > 0.5)


def find_duplicates(columns: Sequence[Bins]) -> dict[int, int]:
    """Maps the index of each column that nearly repeats an earlier one to the index of that one."""
    if not columns:
        return {}
    step = -(-len(columns[0]) // _CORRELATION_ROWS)
    bins = np.array([column[::step] for column in columns])
    # A null becomes the mean, and adds a part of its own: columns that are null together need not be duplicates.
    is_null = bins == NULL_BIN
    values = np.where(is_null, 0, bins).astype(np.float32)
    means = values.sum(axis=1, keepdims=True) / np.maximum((~is_null).sum(axis=1, keepdims=True), 1)
    deviations = np.where(is_null, 0, values - means).astype(np.float32)
    null_deviations = (is_null - is_null.mean(axis=1, keepdims=True)).astype(np.float32)
    is_similar = _compare_rows(deviations) & _compare_rows(null_deviations)
    duplicates: dict[int, int] = {}
    is_kept = np.zeros(len(columns), bool)
    for index in range(len(columns)):
        originals = np.flatnonzero(is_similar[index] & is_kept)
        if len(originals):
            duplicates[index] = int(originals[0])
        else:
            is_kept[index] = True
    return duplicates


def _compare_rows(deviations: np.ndarray) -> NDArray[np.bool_]:
    """Returns whether each pair of rows is highly correlated, or both are nearly constant."""
    norms = np.sqrt(np.square(deviations).sum(axis=1))
    is_constant = norms < 1e-3
    unit = deviations / np.where(is_constant, 1, norms)[:, None]
    return (np.abs(unit @ unit.T) > _MAX_CORRELATION) | np.outer(is_constant, is_constant)
