"""Chooses among computed candidates.

Drifting candidates and near-duplicates are dropped first. Boosted trees then pick finalists by their gains on both
training rows and later rows, since the first have less variance. New trees score the finalists on later rows alone.
Last, the list is cut if an ordinary estimator does better with fewer features, as it does on overlapping forecasts.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

from hitherto.core.progress import Progress
from hitherto.engine.kernels.threads import map_on_threads
from hitherto.suggestion import screening
from hitherto.suggestion.boosting import Booster, Gains
from hitherto.suggestion.candidates import Candidate
from hitherto.suggestion.screening import Bins
from hitherto.suggestion.validation import Validator

_MIN_FINALIST_COUNT = 120
_SCORE_FRACTIONS = (0.99, 0.95, 0.85, 0.7)  # of the total score, held by each list that is tried
_LOSS_TOLERANCE = 1.02  # the folds also chose the order, so they slightly favour short lists
_MAX_ESTIMATOR_TREES = 50
# Factors for each step of priority. Among thousands of candidates some fit by chance, so rare kinds need more evidence.
_DUPLICATE_DISCOUNT = 0.97
_SAMPLING_DISCOUNT = 0.7
_SCORE_DISCOUNT = 0.85
_REQUEST_COLUMN_WEIGHT = 3.0
_TASK = "selecting features"


@dataclass
class Selection:
    """The outcome of `Selector.select_features`."""

    kept: list[Candidate] = field(default_factory=list)
    scores: dict[Candidate, float] = field(default_factory=dict)  # fractions of the total in the last round
    univariate_scores: dict[Candidate, float] = field(default_factory=dict)
    reasons: dict[Candidate, str] = field(default_factory=dict)  # why each other candidate was dropped


@dataclass(frozen=True)
class Selector:
    """Selects on the folds of `validator`. The trees also get `request_columns`."""

    validator: Validator
    request_columns: Sequence[Bins]
    tree_count: int
    threads: int

    def select_features(self, columns: Mapping[Candidate, Bins], max_features: int, progress: Progress) -> Selection:
        """Keeps up to `max_features` of `columns`."""
        selection = Selection()
        progress(_TASK, 0, 2)
        pool = self._screen_columns(columns, selection)
        if pool:
            gains = self._measure_gains(pool, _SAMPLING_DISCOUNT)
            ranked = _rank_candidates(pool, _normalize(gains.train) + _normalize(gains.test))
            finalists = {c: pool[c] for c in list(ranked)[: max(_MIN_FINALIST_COUNT, 2 * max_features)]}
            progress(_TASK, 1, 2)
            selection.scores = _rank_candidates(finalists, self._measure_gains(finalists, _SCORE_DISCOUNT).test)
            selection.kept = self._choose_list(selection.scores, columns, max_features)
            selection.reasons |= dict.fromkeys(pool, "too little importance")
        progress(_TASK, 2, 2)
        return selection

    def _screen_columns(self, columns: Mapping[Candidate, Bins], selection: Selection) -> dict[Candidate, Bins]:
        """Returns the `columns` that are worth a model's time, and records in `selection` why the others are not."""
        blocks, scores = self.validator.blocks, selection.univariate_scores
        targets = screening.center_blocks(self.validator.targets, blocks)
        stable = []
        for candidate, bins in columns.items():
            if not np.ptp(bins):
                selection.reasons[candidate] = "constant"
                continue
            scores[candidate] = screening.score_column(bins, targets, blocks)
            if screening.is_drifting(bins):
                selection.reasons[candidate] = "drifts out of its earlier range"
            else:
                stable.append(candidate)
        stable.sort(key=lambda candidate: -max(scores[candidate], 0) * _DUPLICATE_DISCOUNT**candidate.priority)
        for index, original in screening.find_duplicates([columns[candidate] for candidate in stable]).items():
            selection.reasons[stable[index]] = f"near-duplicate of {stable[original].column}"
        return {candidate: columns[candidate] for candidate in stable if candidate not in selection.reasons}

    def _measure_gains(self, pool: Mapping[Candidate, Bins], discount: float) -> Gains:
        """Returns the gains of `pool` over all folds. `discount` sets how often the trees try each candidate."""
        matrix = np.array([*pool.values(), *self.request_columns])
        weights = np.append(_compute_weights(pool, discount), [_REQUEST_COLUMN_WEIGHT] * len(self.request_columns))
        booster = Booster(matrix, weights, self.validator.targets, self.tree_count)
        results = map_on_threads(booster.measure_gains, self.validator.folds, self.threads)
        return Gains(*np.sum(results, axis=0)[:, : len(pool)])

    def _choose_list(
        self, scores: Mapping[Candidate, float], columns: Mapping[Candidate, Bins], max_features: int
    ) -> list[Candidate]:
        """Returns the longest of a few lists of the best candidates whose loss is close to the lowest."""
        lists = dict.fromkeys(_keep_best(scores, fraction, max_features) for fraction in _SCORE_FRACTIONS)
        losses = {kept: self._measure_loss([columns[c] for c in kept if c in scores]) for kept in lists if kept}
        return next((list(kept) for kept, loss in losses.items() if loss <= _LOSS_TOLERANCE * min(losses.values())), [])

    def _measure_loss(self, columns: Sequence[Bins]) -> float:
        """Returns the squared error over all folds of an estimator with about the settings that users choose."""
        inputs = np.array([*columns, *self.request_columns], np.float32).T
        tree_count = min(self.tree_count, _MAX_ESTIMATOR_TREES)
        model = HistGradientBoostingRegressor(max_iter=tree_count, learning_rate=0.2, early_stopping=False)
        loss = 0.0
        # One thread: OpenMP's thread count changes the trees, and concurrent fits race on the warning filters.
        with threadpool_limits(1, user_api="openmp"):
            for fold, target in product(self.validator.folds, self.validator.targets.T):
                predictions = model.fit(inputs[fold.train], target[fold.train]).predict(inputs[fold.test])
                loss += np.square(predictions - target[fold.test]).sum()
        return loss


def _compute_weights(candidates: Iterable[Candidate], discount: float) -> np.ndarray:
    return np.array([discount**candidate.priority for candidate in candidates])


def _rank_candidates(candidates: Collection[Candidate], gains: np.ndarray) -> dict[Candidate, float]:
    """Returns each candidate's fraction of the discounted `gains`, best first."""
    scores = _normalize(gains * _compute_weights(candidates, _SCORE_DISCOUNT))
    return dict(sorted(zip(candidates, scores.tolist(), strict=True), key=lambda item: -item[1]))


def _normalize(values: np.ndarray) -> np.ndarray:
    """Returns `values` divided by the sum of the positive ones."""
    return values / (np.maximum(values, 0).sum() or 1)


def _keep_best(scores: Mapping[Candidate, float], fraction: float, max_features: int) -> tuple[Candidate, ...]:
    """Returns the first candidates that hold `fraction` of the total score, each with the outputs that it requires."""
    outputs: dict[Candidate, None] = {}
    total = 0.0
    for candidate, score in scores.items():
        if score <= 0 or total >= fraction:
            break
        total += score
        extended = outputs | dict.fromkeys(candidate.required_outputs)
        if len(extended) <= max_features:
            outputs = extended
    return tuple(outputs)
