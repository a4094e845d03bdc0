"""Fits, predicts and scores one fold, in this process or on a cluster's worker."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from typing import Any

import polars as pl
import sklearn
from threadpoolctl import ThreadpoolController

from hitherto.backtest import forecasts, scoring
from hitherto.backtest.estimators import fit as fitting
from hitherto.backtest.estimators import serialization
from hitherto.backtest.fit_cache import FitCache
from hitherto.backtest.fold_data import FoldDataSource, TrainingSet
from hitherto.backtest.folds import Fold
from hitherto.backtest.forecasts import Forecast
from hitherto.backtest.scoring import MetricLog, Scorer, Scores
from hitherto.core import times
from hitherto.errors import prefix_errors

_global_random_state_lock = Lock()


@dataclass(frozen=True)
class FoldResult:
    """The forecast and scores of one model in one fold."""

    model: str
    fold: Fold
    train_row_count: int
    rows: pl.DataFrame  # the test rows, with the columns that the scorer needs
    forecast: Forecast
    scores: Scores
    fit_id: str | None  # None for a baseline


@dataclass
class FoldEvaluator:
    """The state shared by the folds of one run. A name that is not in `models` means the automatic baseline."""

    data_source: FoldDataSource
    models: dict[str, Any]
    fit_caches: dict[str, FitCache]
    scorer: Scorer
    classes: pl.Series
    is_classification: bool
    holdout: Fold | None
    study: bool
    sklearn_config: dict[str, Any]  # neither a new thread nor a worker inherits it

    def evaluate_fold(self, names: Sequence[str], fold: Fold) -> list[FoldResult]:
        with prefix_errors(self.describe_fold(None, fold)):
            training, test = self.data_source.split(fold)
        return [self._evaluate_model(name, fold, training, test) for name in names]

    def evaluate_on_worker(self, task: tuple[Sequence[str], Fold]) -> tuple[list[FoldResult], MetricLog]:
        """Runs `evaluate` on one core, and also returns which metrics succeeded or failed."""
        names, fold = task
        caches = [self.fit_caches[name] for name in names if name in self.fit_caches]
        for cache in caches:
            cache.check_libraries()
            serialization.compute_fingerprint(cache.model)  # records the initial value of each variable it mutates
        self._thread_pools.limit(limits=1)  # never restored, since the worker's other threads may be fitting
        self.scorer.metric_log = MetricLog()
        needs_lock = any(fitting.uses_global_random_state(cache.model) for cache in caches)
        lock = _global_random_state_lock if needs_lock else nullcontext()
        with lock, scoring.suppress_metric_warnings(), sklearn.config_context(**self.sklearn_config):
            return self.evaluate_fold(names, fold), self.scorer.metric_log

    def describe_fold(self, name: str | None, fold: Fold) -> str:
        fold_name = "the holdout" if fold is self.holdout else f"fold {fold.number}"
        timestamp = times.to_datetime(fold.fit_at, self.data_source.snapshot.zone)
        description = f"{fold_name} (fitted at {timestamp})"
        return f"model '{name}', {description}" if name else description

    @cached_property
    def _thread_pools(self) -> ThreadpoolController:
        return ThreadpoolController()

    def _evaluate_model(self, name: str, fold: Fold, training: TrainingSet, test: pl.DataFrame) -> FoldResult:
        snapshot = self.data_source.snapshot
        cache = self.fit_caches.get(name)
        fitted = fit_id = None
        rows = self.scorer.select_columns(test, snapshot.inputs)
        location = self.describe_fold(name, fold)
        with prefix_errors(location):
            if name not in self.models or (cache and self.study and training.labels.is_empty()):
                classes = self.classes if self.is_classification else None
                forecast = forecasts.predict_from_prior(training.labels, training.weights, test.height, classes)
            elif cache is None:
                forecast = forecasts.predict_with_expression(self.models[name], test, snapshot.zone)
            else:
                save_fit = not self.study
                fitted = cache.get_or_fit(training, save_fit) if self.scorer.needs_estimator else None
                forecast = cache.get_or_predict(training, test.select(snapshot.inputs), self.classes, fitted, save_fit)
                fit_id = cache.get_fit_id(training)
            scores = self.scorer.score(forecast, rows, fitted, location if name in self.models else None)
        return FoldResult(name, fold, len(training.labels), rows, forecast, scores, fit_id)
