"""The result objects of backtests and studies. scikit-learn is imported only to score, and matplotlib to plot."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import polars as pl

from hitherto.core import expressions, times
from hitherto.core.times import Duration
from hitherto.datasets.snapshots import CUTOFF, LABEL, ROW, WEIGHT, Snapshot, list_classes
from hitherto.errors import DataError, DeclarationError, create_not_found_error, format_names
from hitherto.project.declarations.backtests import Metric
from hitherto.project.declarations.base import Names, check_choice, parse_names
from hitherto.storage.artifacts import Artifact

if TYPE_CHECKING:
    from hitherto.backtest.estimators.fit import FittedEstimator
    from hitherto.backtest.forecasts import Forecast
    from hitherto.backtest.reports.charts import Plot

BACKTESTS_DIRECTORY = "backtests"
STUDY_NAMES = ("sensitivity", "decay", "size", "optimism")


def get_forecast_name(model_index: int) -> str:
    return f"forecast-{model_index}"


@dataclass(frozen=True, eq=False)
class Study:
    """The result of `Store.study`: a backtest's scores on alternative folds.

    Attributes:
        name: "sensitivity", "decay", "size" or "optimism".
        table: A row for each model and fold, period or split, and a column for each metric.
        metrics: The names of the metric columns in `table`.

    Example:
        >>> store.study("churn", "decay").plot.save("decay.png")
    """

    name: str
    table: pl.DataFrame
    metrics: list[str]

    @property
    def plot(self) -> "Plot":
        """A chart of `table`. It displays in a notebook, and `plot.save(path)` writes it to a file."""
        from hitherto.backtest.reports import study_charts

        return study_charts.create_study_plot(self)

    def _repr_html_(self) -> str:
        from hitherto.backtest.reports import study_charts

        return study_charts.render_notebook_html(self)


class BacktestResult:
    """One run of a backtest, as returned by `Store.backtest`.

    Its frames are sorted by model, in declaration order, and then by fold.

    Attributes:
        snapshot: The dataset snapshot that the run used.
        manifest: The run's metadata, including its windows, models and library versions.

    Example:
        >>> result = store.backtest("churn")
        >>> result.summary.filter(model=result.best())
    """

    def __init__(
        self,
        artifact: Artifact,
        snapshot: Snapshot,
        metrics: Mapping[str, Metric] | None = None,
        models: Mapping[str, Any] | None = None,
        frames: Mapping[str, pl.DataFrame] | None = None,
    ) -> None:
        """Opens a stored run. Users get one from `Store.backtest`.

        Args:
            artifact: The run's files.
            snapshot: The snapshot that the run used.
            metrics: The declared metrics. A reopened run has only those that were declared by name.
            models: The declared models, which determine what code may be loaded. A reopened run has none.
            frames: Result frames that are already in memory, by name.
        """
        self.artifact = artifact
        self.snapshot = snapshot
        self.manifest = artifact.read_manifest()
        self._metrics = metrics or self.manifest["scorers"]
        self._models = models or {}
        self._frames = dict(frames or {})
        self._grouped_scores: dict[tuple[str, ...], pl.DataFrame] = {}

    @property
    def id(self) -> str:
        """The run's id, which `Store.backtest(name, run=id)` and `Store.compare` accept."""
        return self.manifest["id"]

    @property
    def folds(self) -> pl.DataFrame:
        """`model`, `fold`, `fit_at`, `n_train`, `n_test`, each metric, and `coverage_<level>` for each interval."""
        return self._read_frame("folds")

    @property
    def baseline(self) -> pl.DataFrame:
        """Like `folds`, for the automatic baseline: each fold's training mean or prior."""
        return self._read_frame("baseline")

    @property
    def predictions(self) -> pl.DataFrame:
        """The key, `cutoff`, `model`, `fold`, `label`, `prediction` and, for a binary classifier, `probability`."""
        return self._read_frame("predictions")

    @property
    def holdout(self) -> pl.DataFrame | None:
        """The predictions for the holdout period, if there is one."""
        return self._read_frame("holdout") if self.manifest["holdout"] else None

    @property
    def summary(self) -> pl.DataFrame:
        """For each model and metric: the score of all predictions `pooled`, and how the folds' scores are spread."""
        return self._read_frame("summary")

    @property
    def coverage(self) -> pl.DataFrame:
        """The same as `get_coverage` by `fold` and, for a Grid with horizons, by `horizon`."""
        return self.get_coverage("fold", *(["horizon"] if self.manifest.get("has_horizons") else []))

    @property
    def fits(self) -> pl.DataFrame:
        """For each model and fold: the id of its `fit`, its `snapshot`, `features` and `hyperparameters`."""
        return self._read_frame("fits")

    @property
    def spans(self) -> pl.DataFrame:
        """For each `fold`: it trains on cutoffs from `train_from` to `train_until`, and tests `fit_at` to `test_until`.

        No span includes its end, and none starts before the snapshot does.
        """
        zone = self.snapshot.zone
        numbers, since, until = zip(*self.manifest["spans"], strict=True)
        with self.snapshot.artifact.scan_frame("data") as rows:
            first = rows.select(pl.col(CUTOFF).first().dt.epoch()).collect().item()
        start, step, test = (self.manifest["windows"][name] for name in ("start", "step", "test"))
        ends = times.add_steps(
            times.parse_timestamp(start, zone), Duration.parse(step), numbers, zone, Duration.parse(test)
        )
        last = times.parse_timestamp(self.manifest["holdout"], zone) if self.manifest["holdout"] else None
        return pl.DataFrame(
            {
                "fold": numbers,
                "train_from": times.to_series(pl.Series(since).clip(first), zone),
                "train_until": times.to_series(pl.Series(until).clip(first), zone),
                "fit_at": self.baseline["fit_at"],
                "test_until": times.to_series(pl.Series(ends).clip(None, last), zone),
            }
        )

    @cached_property
    def classes(self) -> pl.Series:
        """The values that the label takes, sorted. Of two, `probability` is that of the second."""
        return list_classes(self.snapshot.label_versions()[LABEL])

    @property
    def studies(self) -> list[Study]:
        """The studies that have been run on the same snapshot, folds, models and metrics."""
        entries = {
            name: get_study_artifact(self.artifact.directory.parent, self.manifest["arrangement"], name)
            for name in STUDY_NAMES
        }
        return [
            Study(name, artifact.read_frame("table"), list(self.manifest["signs"]))
            for name, artifact in entries.items()
            if artifact.exists()
        ]

    def estimator(self, model: str, fold: int) -> Any:
        """Loads the fitted estimator that made a fold's predictions.

        Args:
            model: The name of a declared model.
            fold: The fold's number, as in `folds`.

        Returns:
            The fitted estimator.

        Raises:
            DeclarationError: If `model` is unknown, or has no fitted estimator in `fold`.
            WarehouseError: If the fit is missing or corrupt, or names code that the declared model does not allow.
        """
        return self._load_fit(model, fold).estimator

    def _load_fit(self, model: str, fold: int) -> "FittedEstimator":
        from hitherto.backtest.fit_cache import FitCache

        if model not in self.manifest["models"]:
            raise create_not_found_error("model", model, self.manifest["models"])
        fit_id = dict(self.fits.filter(model=model).select("fold", "fit").iter_rows()).get(fold)
        if fit_id is None:
            raise DeclarationError(f"model '{model}' has no fitted estimator in fold {fold!r}. See the result's .fits.")
        return FitCache(self._models.get(model), self.artifact.directory.parent).load_fit(fit_id)

    def best(self, metric: str | None = None, by: Literal["pooled", "stability"] = "pooled") -> str:
        """Selects the best declared model, ignoring the holdout.

        All models are compared on the same rows: a null from an expression counts as the automatic baseline's
        prediction.

        Args:
            metric: The name of the metric to compare. Defaults to the first.
            by: "pooled" compares the score of all predictions together. "stability" compares the mean over the folds,
                made worse by one standard deviation.

        Returns:
            The model's name.

        Raises:
            DeclarationError: If `metric` or `by` is unknown.
            DataError: If no model has a score for `metric`.
        """
        check_choice(by, "by", ("pooled", "stability"))
        signs = self.manifest["signs"]
        metric = metric or next(iter(signs))
        if metric not in signs:
            raise create_not_found_error("metric", metric, signs)
        criterion = pl.col("pooled") * signs[metric]
        if by == "stability":
            criterion = pl.col("mean") * signs[metric] - pl.col("std").fill_null(0)
        scores = self._read_frame("comparison") if self.manifest.get("has_comparison") else self.summary
        rows = scores.filter(pl.col("model").is_in(list(self.manifest["models"])), metric=metric)
        if (best_index := rows.select(criterion.fill_nan(None)).to_series().arg_max()) is None:
            raise DataError(f"no model has a score for '{metric}'. Look for labels that are all null or of one class.")
        return rows["model"][best_index]

    def by(self, *columns: str) -> pl.DataFrame:
        """Computes pooled scores for each group of predictions.

        Args:
            *columns: `fold`, or snapshot columns other than the label. Defaults to `horizon`.

        Returns:
            A row for each model and group, with `n_test` and a column for each metric. A reopened run has only the
                metrics that were declared by name.

        Raises:
            DeclarationError: If a column is unknown, or is the label.
            DataError: If there are more than 1,000 groups, or a reopened run has no metric declared by name.

        Example:
            >>> result.by("country", "fold")
        """
        from hitherto.backtest import grouped_metrics
        from hitherto.backtest.scoring import Scorer

        if not self._metrics:
            raise DataError(
                f"{format_names(self.manifest['signs'])} cannot be scored anew, "
                "because a saved run does not store metric functions. "
                "Run the backtest again; its finished folds are reused."
            )
        columns = parse_names(columns, "by") or ("horizon",)
        if columns not in self._grouped_scores:
            scorer = Scorer(self._metrics, self.classes)
            names = [LABEL, WEIGHT] if self.snapshot.is_weighted else [LABEL]
            rows = self._read_test_rows([*self.snapshot.inputs, *names] if scorer.needs_estimator else names)
            forecasts = {model: self._read_forecast(model) for model in self.manifest["classified"]}
            self._grouped_scores[columns] = grouped_metrics.score_groups(
                self._read_group_keys(columns), rows, forecasts, scorer
            )
        return self._grouped_scores[columns]

    def get_coverage(self, *columns: str) -> pl.DataFrame:
        """Measures how often the label lies within each of the backtest's `intervals`.

        Args:
            *columns: Columns of `predictions` to group by, such as `fold` and `horizon`. By default, none.

        Returns:
            A row for each model, group and `level`: `n_scored` counts the rows with a label and an interval, `coverage`
                is the fraction of them that it covers, and `width` is its mean width.

        Raises:
            DeclarationError: If the backtest has no `intervals`, or a column is unknown.

        Example:
            >>> result.get_coverage("horizon")
        """
        from hitherto.backtest import coverage

        if not (levels := self.manifest.get("intervals")):
            raise DeclarationError("the backtest has no intervals. Declare them, as in intervals=[0.8].")
        for column in parse_names(columns, "columns"):
            if column not in self.predictions.columns:
                raise create_not_found_error("column", column, self.predictions.columns)
        return coverage.tabulate_coverage(self.predictions, list(dict.fromkeys(["model", *columns])), levels)

    def get_importance(
        self,
        model: str | None = None,
        metric: str | None = None,
        *,
        folds: Sequence[int] | None = None,
        repeats: int = 5,
        max_rows: int = 10_000,
    ) -> pl.DataFrame:
        """Computes permutation importance on each fold's test rows, with the estimator that predicted them.

        Args:
            model: The name of an estimator. Defaults to all of them; expressions have no importance.
            metric: The name of one of the backtest's metrics. Defaults to the first.
            folds: The numbers of the folds to use. Defaults to all.
            repeats: How many times each input is shuffled.
            max_rows: The size of the random sample that is taken of a fold with more labelled rows.

        Returns:
            A row for each `model`, `fold` and `feature`. `importance` is how much worse the score is with that input
                shuffled, and `std` is its standard deviation over the repeats. Both are null if the fold has no score,
                or only one labelled row.

        Raises:
            DeclarationError: If an argument is invalid, or there is no estimator.
            WarehouseError: If a fold's fit was not kept, or cannot be loaded.

        Example:
            >>> result.get_importance().group_by("model", "feature").agg(pl.mean("importance"))
        """
        from hitherto.backtest import importance
        from hitherto.backtest.scoring import Scorer

        signs = self.manifest["signs"]
        metric = next(iter(signs)) if metric is None else metric
        if metric not in list(signs):
            raise create_not_found_error("metric", metric, signs)
        if metric not in self._metrics:
            raise DataError(f"a saved run does not store the function of metric '{metric}'. Run the backtest again.")
        scorer = Scorer({metric: self._metrics[metric]}, self.classes)
        inputs = self.snapshot.inputs
        permutation = importance.PermutationTest(scorer, signs[metric], inputs, self.classes, repeats, max_rows)
        rows = self._read_test_rows([*inputs, LABEL, *([WEIGHT] if self.snapshot.is_weighted else [])])
        row_folds = self.predictions["fold"].head(rows.height)
        return pl.concat(
            permutation.compute_importance(name, fold, self._load_fit(name, fold), rows.filter(row_folds == fold))
            for name, fold in importance.select_fits(self.fits, model, folds)
        )

    def top(self, k: int, per: Names = "fold") -> pl.DataFrame:
        """Computes the precision among the `k` highest scores of each group.

        All rows are ranked, with ties in row order. Precision is over the top rows that have a label.

        Args:
            k: The number of rows to take from each group.
            per: The column or columns to group by: `fold`, or snapshot columns such as `cutoff`.

        Returns:
            A row for each model and group, with `n_top`, `n_labelled` and `precision`.

        Raises:
            DeclarationError: If `k` is not a positive integer, or a column is unknown or is the label.
            DataError: If the label does not have two classes.
        """
        from hitherto.backtest import grouped_metrics

        if type(k) is not int or k < 1:
            raise DeclarationError(f"k is {k!r}. Use an integer of 1 or more.")
        if len(self.classes) != 2:
            raise DataError(f"precision in the top k needs a label with two classes, found {len(self.classes)}.")
        forecasts = {model: self._read_forecast(model) for model in self.manifest["models"]}
        labels = self._read_test_rows([LABEL]).to_series()
        return grouped_metrics.score_top_k(
            self._read_group_keys(parse_names(per, "per")), labels, forecasts, self.classes[1], k
        )

    def report(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Writes a self-contained HTML report.

        Args:
            path: The file to write. Defaults to `report.html` in the backtest's directory.

        Returns:
            The path of the file.

        Raises:
            HithertoError: If the file cannot be written.
        """
        from hitherto.backtest.reports import backtest_page

        return backtest_page.write_report(
            self, Path(path) if path else self.artifact.directory.with_name("report.html")
        )

    def _read_group_keys(self, columns: Sequence[str]) -> pl.DataFrame:
        """Like `_read_test_rows`, for the user's group-by `columns`, which are validated."""
        with self.snapshot.artifact.scan_frame("data") as rows:
            available = [name for name in dict.fromkeys(["fold", *rows.collect_schema()]) if name != LABEL]
        if not columns or LABEL in columns:
            raise DeclarationError("name one or more of the snapshot's columns, other than the label.")
        keys = {}
        for column in columns:
            if (name := expressions.resolve_column_name(column, available)) is None:
                raise create_not_found_error("column", column, available)
            keys[name] = (self.predictions if name == "fold" else self._read_test_rows([name]))[name]
        return pl.DataFrame({name: key.head(self._read_frame("rows").height) for name, key in keys.items()})

    def _read_test_rows(self, columns: Sequence[str]) -> pl.DataFrame:
        """Returns `columns` of the snapshot, with a row for each prediction of one model."""
        with self.snapshot.artifact.scan_frame("data") as rows:
            return rows.select(pl.selectors.by_name(columns)).collect()[self._read_frame("rows")[ROW]]

    def _read_forecast(self, model: str) -> "Forecast":
        from hitherto.backtest.estimators.encoding import to_numpy
        from hitherto.backtest.forecasts import Forecast

        classified = self.manifest["classified"]
        frame = self._read_frame(get_forecast_name(list(classified).index(model)))
        return Forecast.from_frame(frame, to_numpy(self.classes) if classified[model] else None)

    def _read_frame(self, name: str) -> pl.DataFrame:
        if name not in self._frames:
            self._frames[name] = self.artifact.read_frame(name)
        return self._frames[name]

    def __repr__(self) -> str:
        return f"BacktestResult('{self.manifest['backtest']}', id='{self.id}')\n{self.summary}"

    def _repr_html_(self) -> str:
        from hitherto.backtest.reports import backtest_page

        return backtest_page.render_notebook_html(self)


def get_study_artifact(backtest_directory: Path, configuration_hash: str, study: str) -> Artifact:
    return Artifact(backtest_directory / "studies" / f"{study}-{configuration_hash}")
