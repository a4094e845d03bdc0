"""The state shared by runs, studies and training of one backtest, and the scheduling of its folds."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import sklearn
from threadpoolctl import threadpool_limits

from hitherto.backtest import folds, forecasts, scoring
from hitherto.backtest.estimators import fit
from hitherto.backtest.fit_cache import FitCache
from hitherto.backtest.fold_data import FoldDataSource, take_rows
from hitherto.backtest.fold_evaluation import FoldEvaluator, FoldResult
from hitherto.backtest.folds import Fold, RowIndices
from hitherto.backtest.forecasts import Forecast
from hitherto.backtest.results import BACKTESTS_DIRECTORY
from hitherto.backtest.scoring import Scorer, Scores
from hitherto.core import times
from hitherto.core.executors import LocalExecutor
from hitherto.core.progress import Progress
from hitherto.datasets.plan import DatasetPlan
from hitherto.datasets.snapshots import LABEL, Snapshot, list_classes
from hitherto.errors import DeclarationError, format_names, prefix_errors
from hitherto.project.declarations.backtests import Backtest, is_baseline, parse_metrics, parse_models
from hitherto.project.fingerprints import python_code
from hitherto.project.fingerprints.declarations import describe_declaration, hash_json
from hitherto.project.python_loader import translate_user_errors

_RESULT_COLUMNS = ("model", "fold", "prediction", "probability")
_SUBMIT_DELAY_SECONDS = 0.05  # faster folds would only contend for the GIL, so they run serially


def resolve_models(backtest: Backtest, root: Path) -> dict[str, Any]:
    with translate_user_errors(root, "models="):
        models = backtest.models() if callable(backtest.models) else backtest.models
    return parse_models(models)


class BacktestContext:
    """A backtest bound to one snapshot. The constructor runs all validation that needs no fit."""

    def __init__(
        self, backtest: Backtest, dataset_plan: DatasetPlan, snapshot: Snapshot, directory: Path, progress: Progress
    ) -> None:
        self.backtest = backtest
        self.dataset_plan = dataset_plan
        self.snapshot = snapshot
        self.zone = snapshot.zone
        self.directory = directory / BACKTESTS_DIRECTORY / backtest.name
        self._progress = progress
        self._threads = dataset_plan.context.threads
        self._executor = dataset_plan.context.executor
        if not snapshot.manifest["labelled"]:
            raise DeclarationError(f"dataset '{backtest.dataset}' has no label. Give it label=ht.Label(...).")
        if clashes := [name for name in snapshot.key if name.lower() in _RESULT_COLUMNS]:
            raise DeclarationError(
                f"the key {format_names(clashes)} would clash with a column of the predictions. "
                "Rename it in a SQL model."
            )
        self.models = resolve_models(backtest, dataset_plan.project.root)
        revision_plan = dataset_plan if backtest.history == "revised" else None
        self.data_source = FoldDataSource(snapshot, backtest.windows, revision_plan, lazy=self._executor.is_remote)
        for name, model in self.models.items():
            with prefix_errors(f"model '{name}'"):
                if is_baseline(model):
                    forecasts.predict_with_expression(model, self.data_source.get_empty_rows(), self.zone)
                elif not snapshot.inputs:
                    raise DeclarationError("it has nothing to learn from. Give the dataset features= or request=.")
        self.fit_caches = {
            name: FitCache(model, self.directory) for name, model in self.models.items() if not is_baseline(model)
        }
        labels = self.data_source.labels[LABEL]
        if labels.dtype.is_nested():
            raise DeclarationError(
                f"the label of dataset '{backtest.dataset}' is {labels.dtype}, and a backtest needs one value for each "
                "row. Reduce it with the label's then=, as in then='len(value)'."
            )
        self.is_classification = fit.has_class_dtype(labels)
        self.is_classification |= any(fit.predicts_classes(cache.model) for cache in self.fit_caches.values())
        self.classes = list_classes(labels)
        self.baseline_name = "baseline"
        while self.baseline_name in self.models:
            self.baseline_name = f"automatic {self.baseline_name}"
        self.metrics = parse_metrics(backtest.metrics or self._get_default_metric())
        self.scorer = Scorer(self.metrics, self.classes)
        self.is_classification |= labels.dtype.is_integer() and self.scorer.is_classification
        if snapshot.is_weighted:
            self.scorer.check_accepts_weights()
        if backtest.intervals and (self.is_classification or not labels.dtype.is_numeric()):
            raise DeclarationError(
                f"intervals= needs regression on a numeric label, but the label ({labels.dtype}) is not predicted as a "
                "number. Remove intervals=; a classifier gives `probability`."
            )
        self.holdout = folds.plan_holdout(backtest, self.data_source.cutoffs, self.zone)
        # The cutoffs before the holdout: only these rows may affect model selection.
        self.cutoffs = self.data_source.cutoffs[: self.holdout.test[0] if self.holdout else None]

    def _get_default_metric(self) -> str:
        if not self.is_classification:
            return "neg_mean_absolute_error"
        return "roc_auc" if len(self.classes) == 2 else "accuracy"

    @cached_property
    def configuration_hash(self) -> str:
        """A hash of the snapshot, folds, models and metrics, which links a run to its studies."""
        backtest = self.backtest
        models = {
            name: self.fit_caches[name].fingerprint if name in self.fit_caches else describe_declaration(model)
            for name, model in self.models.items()
        }
        fold_config = [
            type(backtest.windows).__name__,
            *map(describe_declaration, (backtest.windows, backtest.history, backtest.holdout)),
        ]
        metrics = {name: python_code.describe_code(metric) for name, metric in self.metrics.items()}
        return hash_json([self.snapshot.id, fold_config, models, metrics])

    def with_features(self, dataset_plan: DatasetPlan, features: pl.DataFrame, directory: Path) -> "BacktestContext":
        """Returns a copy with `features`, computed by `dataset_plan`, that caches its fits in `directory`."""
        other = copy(self)
        other._executor = LocalExecutor()  # the features are only in this process
        other.data_source = self.data_source.with_features(dataset_plan, features)
        other.fit_caches = {name: FitCache(cache.model, directory) for name, cache in self.fit_caches.items()}
        return other

    def with_model(self, name: str) -> "BacktestContext":
        """Returns a copy in which `name` is the only declared model."""
        other = copy(self)
        other.models = {name: self.models[name]}
        other.fit_caches = {key: cache for key, cache in self.fit_caches.items() if key == name}
        return other

    def plan_folds(self) -> list[Fold]:
        return folds.plan_folds(self.backtest.windows, self.cutoffs, self.zone)

    def evaluate_folds(
        self, planned_folds: Sequence[Fold], task: str, *, study: bool = False
    ) -> dict[str, list[FoldResult]]:
        """Returns the fold results by model, with the automatic baseline last.

        With `study`, fits are not cached, and a fold without training rows gets the automatic baseline's forecast.
        """
        results: dict[str, list[FoldResult]] = {name: [] for name in (*self.models, self.baseline_name)}
        evaluator = FoldEvaluator(
            self.data_source,
            self.models,
            self.fit_caches,
            self.scorer,
            self.classes,
            self.is_classification,
            self.holdout,
            study,
            sklearn.get_config(),
        )
        total = len(planned_folds) * len(results)
        self._progress(task, 0, total)
        evaluate = self._evaluate_remotely if self._executor.is_remote else self._evaluate_locally
        with closing(evaluate(evaluator, list(results), planned_folds)) as completed:
            for count, result in enumerate(completed, 1):
                results[result.model].append(result)
                self._progress(task, count, total)
        self.scorer.raise_persistent_failures(
            evaluator.describe_fold(name, fold) for name in self.models for fold in planned_folds
        )
        return results

    def get_worker_count(self, name: str) -> int:
        """Returns how many folds of the estimator `name` are fitted concurrently."""
        return 1 if fit.requires_serial_folds(self.models[name]) else self._threads

    def limit_threads(self, worker_count: int) -> threadpool_limits:
        """Limits BLAS to one thread, so that results do not depend on `worker_count`."""
        return threadpool_limits({"blas": 1, "openmp": self._threads // worker_count})

    def get_fit_time(self, timestamp: int) -> int:
        """Returns the fit time of the fold that predicts at `timestamp`, or `timestamp` if it precedes all folds."""
        if self.holdout and self.holdout.fit_at <= timestamp <= self.data_source.cutoffs[-1]:
            return self.holdout.fit_at
        windows = self.backtest.windows
        if timestamp < times.parse_timestamp(windows.start or "", self.zone):
            return timestamp
        return int(folds.find_period_starts(windows, windows.step, np.array([timestamp]), self.zone)[0])

    def score(self, forecast: Forecast, rows: pl.DataFrame) -> Scores:
        with scoring.suppress_metric_warnings():
            return self.scorer.score(forecast, self.scorer.select_columns(rows, self.snapshot.inputs))

    def pool_results(self, results: Sequence[FoldResult]) -> FoldResult:
        """Returns the last of one model's `results`, with the rows, forecasts and scores of all of them pooled."""
        rows = pl.concat(result.rows for result in results)
        forecast = forecasts.concat_forecasts([result.forecast for result in results])
        return replace(results[-1], rows=rows, forecast=forecast, scores=self.score(forecast, rows))

    def score_subset(self, result: FoldResult, indices: RowIndices) -> FoldResult:
        """Returns `result` restricted to the predictions at `indices`, and scored again."""
        rows = take_rows(result.rows, indices)
        forecast = result.forecast.take(folds.to_index_array(indices))
        return replace(result, rows=rows, forecast=forecast, scores=self.score(forecast, rows))

    @cached_property
    def metric_signs(self) -> dict[str, int]:
        """1 for each metric where greater is better, else -1."""
        with scoring.suppress_metric_warnings():
            return self.scorer.infer_signs(self.data_source.key_rows[LABEL], self.is_classification)

    def _evaluate_locally(
        self, evaluator: FoldEvaluator, names: list[str], planned_folds: Sequence[Fold]
    ) -> Generator[FoldResult, None, None]:
        groups: dict[int, list[str]] = {}
        for name in names:  # baselines join an estimator's group, to share its training rows
            worker_count = self.get_worker_count(name) if name in self.fit_caches else next(iter(groups), 1)
            groups.setdefault(worker_count, []).append(name)
        for worker_count, model_names in groups.items():
            with scoring.suppress_metric_warnings(), self.limit_threads(worker_count):
                for fold_results in _map_folds(
                    partial(evaluator.evaluate_fold, model_names), planned_folds, worker_count
                ):
                    yield from fold_results

    def _evaluate_remotely(
        self, evaluator: FoldEvaluator, names: list[str], planned_folds: Sequence[Fold]
    ) -> Generator[FoldResult, None, None]:
        """Submits one task for each estimator and fold. Baselines are evaluated in the first estimator's task."""
        other_estimators = list(self.fit_caches)[1:]
        groups = [[name for name in names if name not in other_estimators], *([name] for name in other_estimators)]
        tasks = [(model_names, fold) for fold in planned_folds for model_names in groups]
        outputs = self._executor.map(FoldEvaluator.evaluate_on_worker, evaluator, tasks)
        for task_index, (fold_results, metric_log) in enumerate(outputs):
            self.scorer.metric_log.merge(metric_log)
            yield from (replace(result, fold=tasks[task_index][1]) for result in fold_results)


def _map_folds(
    evaluate: Callable[[Fold], list[FoldResult]], planned_folds: Sequence[Fold], worker_count: int
) -> Iterable[list[FoldResult]]:
    """Yields `evaluate(fold)` for each fold, in order. After a failure, only folds that have started finish."""
    if worker_count == 1:
        yield from map(evaluate, planned_folds)
        return
    sklearn_config = sklearn.get_config()

    def initialize_thread() -> None:  # a new thread inherits neither setting
        sklearn.set_config(**sklearn_config)
        threadpool_limits({"openmp": 1})

    with ThreadPoolExecutor(worker_count, "hitherto-fold", initialize_thread) as pool:
        pending: deque[Future[list[FoldResult]]] = deque()
        for fold in planned_folds:
            pending.append(pool.submit(evaluate, fold))
            wait([pending[-1]], _SUBMIT_DELAY_SECONDS)
            while pending and (pending[0].done() or len(pending) == worker_count):
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
