"""Splits a sample into time-ordered folds, and encodes its labels as numbers."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl

from hitherto.errors import DataError
from hitherto.suggestion.samples import Sample, is_quantity

_FOLD_STARTS = (0.4, 0.6, 0.8)  # as fractions of the sample's rows
_MIN_TRAINING_ROWS = 10
_MAX_CLASSES = 8  # rarer classes are merged


@dataclass(frozen=True)
class Fold:
    """The rows to test, and the rows whose labels were known before the first of them."""

    train: np.ndarray
    test: slice


class Validator:
    """The folds and the targets of a sample. Raises a DataError if no fold has labels to train on.

    Attributes:
        targets: One column for a quantity, or one for each class but the most frequent.
        blocks: Consecutive ranges of rows that share no cutoff.
        folds: One for each block that has enough earlier labels.
    """

    def __init__(self, sample: Sample) -> None:
        labels, cutoffs = sample.labels, sample.cutoffs
        self.targets = _transform_quantity(labels) if is_quantity(labels) else _encode_classes(labels)
        starts = np.searchsorted(cutoffs, cutoffs[[int(fraction * len(cutoffs)) for fraction in _FOLD_STARTS]])
        starts = np.union1d(starts, [0]) if starts.any() else np.unique([0, np.searchsorted(cutoffs, cutoffs[-1])])
        self.blocks = [slice(start, stop) for start, stop in pairwise([*starts.tolist(), len(cutoffs)])]
        folds = [Fold(_list_training_rows(sample, block.start), block) for block in self.blocks]
        self.folds = [fold for fold in folds if self._can_train(fold)]
        if not self.folds:
            raise DataError(
                f"no fold can be made of the {len(cutoffs):,} labelled rows before until=: one needs "
                f"{_MIN_TRAINING_ROWS} labels, with 2 distinct values, that were known by a later row's cutoff. "
                "Use a later until=, or a dataset with earlier cutoffs."
            )

    def _can_train(self, fold: Fold) -> bool:
        return len(fold.train) >= _MIN_TRAINING_ROWS and bool(np.ptp(self.targets[fold.train], axis=0).any())


def _list_training_rows(sample: Sample, first_test_row: int) -> np.ndarray:
    return np.flatnonzero(sample.finish_times[:first_test_row] < sample.cutoffs[first_test_row])


def _encode_classes(labels: pl.Series) -> np.ndarray:
    _, codes, counts = np.unique(labels.rank("dense").to_numpy(), return_inverse=True, return_counts=True)
    frequency_ranks = np.minimum(np.argsort(np.argsort(-counts, kind="stable"))[codes], _MAX_CLASSES - 1)
    return np.eye(frequency_ranks.max() + 1)[frequency_ranks, 1:]


def _transform_quantity(labels: pl.Series) -> np.ndarray:
    """Standardizes `labels`. Far from their median they grow logarithmically, so that outliers decide nothing."""
    values = (labels.to_physical() if labels.dtype.is_temporal() else labels).cast(pl.Float64).to_numpy()
    deviations = values - np.median(values)
    transformed = np.arcsinh(deviations / (2 * np.median(np.abs(deviations[deviations != 0]))))
    return (transformed / transformed.std())[:, None]
