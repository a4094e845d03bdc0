"""The entry point of the Python API. It wires the packages together, and imports each when a method first needs it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from hitherto.core import times
from hitherto.core.context import ExecutionContext
from hitherto.core.executors import Executor, LocalExecutor
from hitherto.core.expressions import Expression
from hitherto.core.progress import Progress, ignore_progress
from hitherto.engine.index.index_cache import IndexCache
from hitherto.errors import DeclarationError, prefix_errors
from hitherto.models.on_demand import extend_to_cutoffs
from hitherto.project.declarations.backtests import Backtest
from hitherto.project.declarations.base import Declaration, Names, check_choice, parse_names
from hitherto.project.declarations.datasets import Dataset
from hitherto.project.declarations.models import Model
from hitherto.project.declarations.sources import BACKDATED, Backdated
from hitherto.project.declarations.views import FeatureSelection, Use, get_declaration_name, parse_feature_selection
from hitherto.project.dependencies import find_required_tables
from hitherto.project.project import Project
from hitherto.project.selection import select_tables
from hitherto.retrieval import indexing
from hitherto.retrieval.plan import RetrievalPlan
from hitherto.retrieval.requests import compute_cutoffs, read_requests
from hitherto.retrieval.retriever import Retriever
from hitherto.storage import forks, locks
from hitherto.storage.staleness import get_current_table
from hitherto.storage.warehouse import Warehouse

if TYPE_CHECKING:
    from hitherto.backtest.context import BacktestContext
    from hitherto.backtest.results import BacktestResult, Study
    from hitherto.backtest.training import TrainedModel
    from hitherto.datasets.plan import DatasetPlan
    from hitherto.datasets.snapshots import Snapshot
    from hitherto.diagnostics.audit.external_table.audit import TableAudit
    from hitherto.diagnostics.audit.findings import Audit
    from hitherto.diagnostics.explain.explanation import Explanation
    from hitherto.pipeline.plan import BuildPlan
    from hitherto.serving.online_store import OnlineStore
    from hitherto.suggestion.result import Suggestion


class Store:
    """A project and its warehouse. It is safe to share between threads.

    Every method raises a subclass of `HithertoError`: `DeclarationError` for a wrong declaration or argument,
    `NotFoundError` for an unknown name, `DataError` for data that breaks a rule, and `WarehouseError` for a warehouse
    that is missing, stale, damaged or cannot be written.

    Args:
        path: The project's directory.
        vars: Values for `var()` in SQL templates, which override those of `[tool.hitherto]`.
        scheduler: The address of a Dask scheduler, on whose workers snapshots, ticks and folds then run.
        progress: A function that long work calls with a task's name, its finished steps and its total steps.

    Raises:
        DeclarationError: If the settings or a declaration in the project are invalid.

    Example:
        store = ht.Store(".")
        store.build()
        store.features(requests, ["customer"], cutoff="at")
    """

    def __init__(
        self,
        path: str | os.PathLike[str] = ".",
        *,
        vars: Mapping[str, Any] | None = None,
        scheduler: str | None = None,
        progress: Progress = ignore_progress,
    ) -> None:
        if not isinstance(vars, Mapping | None):
            raise DeclarationError(f"vars= takes a dict, such as {{'country': 'NL'}}, found {vars!r}.")
        root = Path(path).expanduser().resolve()
        if root.exists() and not root.is_dir():
            raise DeclarationError(f"{root} is a file. Pass the project's directory.")
        forks.check_thread_pool()
        project = Project(root, variables=vars)
        executor: Executor = LocalExecutor()
        if scheduler is not None:
            from hitherto.core.dask.executor import DaskExecutor

            executor = DaskExecutor(scheduler, project)
        directory, settings = project.warehouse_directory, project.settings
        self._project = project
        self._context = ExecutionContext(project.zone, settings.memory, settings.threads, executor, directory)
        self._unchecked_warehouse = Warehouse(self._context, directory)
        self._create_retriever = partial(Retriever, project, cache=IndexCache(directory / "index"))
        self._progress = progress
        if project.has_introspection:
            project.bind_columns(self._warehouse.get_reader().tables)

    def register(self, *declarations: Declaration | list[Declaration]) -> None:
        """Adds declarations, or replaces those of the same name, as in a notebook.

        Args:
            *declarations: Sources, models, views, datasets and backtests, or lists of them.

        Raises:
            DeclarationError: If an argument is not a declaration.
        """
        flattened: list[Declaration] = []
        for argument in declarations:
            flattened += argument if isinstance(argument, list | tuple) else [argument]
        for declaration in flattened:
            if not isinstance(declaration, Declaration):
                raise DeclarationError(f"register takes declarations such as ht.Source(...), found {declaration!r}.")
        self._project.register_declarations(flattened)

    def build(
        self, select: Names | None = None, *, backdated: Backdated = None, reload: Names = (), keep: Names = ()
    ) -> pl.DataFrame:
        """Loads the sources and builds the models. On any error, the warehouse stays as it was.

        Args:
            select: The tables to build, each with all that it reads; `"name+"` adds all that reads it. By default all.
            backdated: What to do with a backdated load in this build: `"trust"` or `"on_load"`.
            reload: Sources to load anew, forgetting what only their archives hold.
            keep: Sources whose declarations have changed, and whose archived rows are carried over.

        Returns:
            A row for each table, with its status and size.

        Raises:
            DataError: If a load is backdated, or data fails a check or a SQL test.

        Example:
            store.build("orders+", backdated="on_load")
        """
        from hitherto.pipeline.build import BuildOptions, build_tables

        check_choice(backdated, "backdated", BACKDATED)
        options = BuildOptions(backdated, parse_names(reload, "reload"), parse_names(keep, "keep"))
        self._project.clear_fingerprints()
        self._context.executor.check_available()
        table_names = select_tables(self._project, parse_names(select, "select"))

        def update_indexes(built_names: set[str]) -> None:
            indexing.update_indexes(self._get_retriever(), built_names)

        return build_tables(self._project, self._warehouse, table_names, options, self._progress, update_indexes)

    def plan_build(self) -> "BuildPlan":
        """Says what a full build would load and rebuild and why, without writing anything.

        Returns:
            The plan, with `tables`, `invalidated_models`, `skipped`, and every declaration error in `errors`.

        Example:
            store.plan_build().tables.filter(pl.col("action") != "none")
        """
        from hitherto.diagnostics.build_plan import plan_project

        return plan_project(self._project, self._warehouse.get_reader())

    def compile(self, model: str, *, history: bool = False) -> str:
        """Returns a model's SQL.

        Args:
            model: The name of a SQL model.
            history: Whether to return the statements that last derived its history, instead of its rendered template.

        Returns:
            The SQL text.

        Raises:
            DeclarationError: If the model is a Python function.
        """
        from hitherto.pipeline.compiled_sql import get_history_script

        declaration = self._project.get_declaration(get_declaration_name(model, "model"), Model)
        if declaration.function is not None:
            raise DeclarationError(f"{declaration.title} is a Python function, and has no SQL.")
        if history:
            return get_history_script(self._project, self._warehouse.get_reader(), declaration)
        if self._project.has_introspection:
            self._project.prepare_table(declaration.name, self._warehouse.get_reader().tables)
        return self._project.get_declaration(declaration.name, Model).sql

    def ls(self) -> pl.DataFrame:
        """Lists the project's declarations.

        Returns:
            A row for each declaration, with the size, horizon and last load of those that are built.
        """
        from hitherto.pipeline.status import list_declarations

        return list_declarations(self._project, self._warehouse.get_reader())

    def loads(self) -> pl.DataFrame:
        """Lists the loads of every source.

        Returns:
            A row for each load, oldest first: its time, its files, what it changed and how late its rows were.
        """
        from hitherto.pipeline.status import list_loads

        return list_loads(self._warehouse.get_reader())

    def features(self, requests: Any, features: FeatureSelection, cutoff: Expression | date = "cutoff") -> pl.DataFrame:
        """Computes features for each request, from the data that was known before its cutoff.

        Args:
            requests: A Polars, pandas or Arrow frame, or the path of a file, with the entities' columns.
            features: Views (`"customer"`), single features (`"customer.spend_30d"`) and `ht.Use` objects.
            cutoff: A column of `requests`, an expression over its columns, or one time for all.

        Returns:
            `requests`, unchanged and in order, with a column `<view>__<feature>` for each feature. A request with a
            null entity gets null features.

        Raises:
            DataError: If a cutoff is null, or a key cannot be compared with the entity's type.
            WarehouseError: If a table is not built, is stale or is behind its inputs.

        Example:
            store.features(pl.DataFrame({"customer_id": [7]}), ["customer"], cutoff="2024-06-05")
        """
        retriever = self._get_retriever()
        create_plan = partial(RetrievalPlan, self._project, retriever.reader, parse_feature_selection(features))
        frame = read_requests(requests, self._project, retriever.reader, create_plan)
        plan = create_plan(frame.columns)
        cutoffs = compute_cutoffs(frame, cutoff, plan, self._project, retriever.reader)
        return frame.hstack(retriever.compute_features(plan, frame, cutoffs))

    def open_online_store(self) -> "OnlineStore":
        """Opens the built warehouse for live requests and pushes.

        Returns:
            An online store, which is safe to share between threads. Close it, or use it in a `with` block.

        Raises:
            WarehouseError: The warehouse or its push log cannot be opened.

        Example:
            with store.open_online_store() as online:
                online.get_features(["card"], {"card": ["c7"]}).to_dict()
        """
        from hitherto.serving.online_store import OnlineStore

        return OnlineStore(self._project, self._warehouse)

    def as_of(self, table: str, cutoff: times.TimeLike) -> pl.DataFrame:
        """Reads a table as it was known before a cutoff.

        Args:
            table: The name of a source or model.
            cutoff: A datetime, a date or ISO text. Without a zone, it is in the project's.

        Returns:
            The visible rows, with the table's own columns.

        Raises:
            WarehouseError: If the table is not built, is stale or is behind its inputs.
        """
        reader = self._warehouse.get_reader()
        name = get_current_table(self._project, reader, get_declaration_name(table, "table")).name
        timestamp = times.parse_timestamp(cutoff, reader.zone)
        with extend_to_cutoffs(self._project, reader, [name], np.array([timestamp])) as extended_reader:
            return extended_reader.read_as_of(name, timestamp)

    def sql(self, query: str) -> pl.DataFrame:
        """Runs a read-only query on the warehouse, with the schemas `snapshots` and `backtests` added.

        Args:
            query: DuckDB SQL.

        Returns:
            The query's result.

        Raises:
            DeclarationError: If the query is invalid or has side effects.
            WarehouseError: If it reads a stale table or a damaged snapshot.

        Example:
            store.sql("from history.orders where order_id = 7")
        """
        from hitherto.backtest import run_registry
        from hitherto.datasets import snapshots
        from hitherto.storage import artifacts, user_query

        schemas = {
            "snapshots": snapshots.find_latest_files(self._directory),
            "backtests": run_registry.get_sql_relations(self._directory),
        }
        return user_query.run_query(self._project, self._warehouse.get_reader(), query, schemas, artifacts.verify_file)

    def snapshot(self, dataset: str, id: str | None = None) -> "Snapshot":
        """Builds what a dataset needs, and writes it unless the same definitions and data were written before.

        Args:
            dataset: The dataset's name.
            id: The id of an earlier snapshot to open instead, without building.

        Returns:
            The snapshot.

        Raises:
            DataError: If the rows fail the dataset's checks, or its label needs `settle=`.
        """
        from hitherto.datasets import snapshots

        if id is not None:
            return snapshots.open_snapshot(self._directory, get_declaration_name(dataset, "dataset"), id)
        return self._write_snapshot(self._build_dataset(dataset))

    def snapshots(self) -> pl.DataFrame:
        """Lists the stored snapshots.

        Returns:
            A row for each snapshot, oldest first.
        """
        from hitherto.datasets import snapshots

        return snapshots.list_snapshots(self._directory, self._project.zone)

    def suggest_features(
        self,
        dataset: str,
        *,
        until: times.TimeLike | None = None,
        entities: Sequence[Names] | str | None = None,
        max_features: int = 60,
        time_budget: times.DurationLike | float = "2m",
    ) -> "Suggestion":
        """Searches the project's tables for features that predict a dataset's label. The result is deterministic.

        Args:
            dataset: The name of a dataset that has a label.
            until: Required. Only rows and labels known before this time are read.
            entities: The spine's columns to search from; a nested list is a composite entity. By default, the
                `ht.Grid`'s entity, or the dataset's join and request columns that look like keys.
            max_features: The maximum number of features to keep.
            time_budget: A duration or seconds. It is converted to an amount of work, and no clock is read.

        Returns:
            The `ranking` of all candidates, and the `declarations` and `features` of those that were kept.

        Raises:
            DeclarationError: An argument is invalid, or the dataset has no label.
            DataError: Too few labels were known before `until`.

        Example:
            store.suggest_features("churn", until="2024-07-01").write("features/suggested.py")
        """
        from hitherto.suggestion import search

        options = search.SearchOptions.parse(self._project.zone, until, entities, max_features, time_budget)
        self.build()
        return search.suggest_features(self._build_dataset(dataset), options, self._progress)

    def backtest(self, name: str, run: str | None = None) -> "BacktestResult":
        """Fits and scores each model in each fold. Fits that are already stored are reused.

        Args:
            name: The backtest's name.
            run: The id of an earlier run to open instead, without building.

        Returns:
            The folds' scores, the predictions and their summary.

        Raises:
            DeclarationError: If an estimator would validate on rows from the future.
        """
        from hitherto.backtest import run_registry

        if run is not None:
            return run_registry.reopen_run(self._directory, get_declaration_name(name, "name"), run)
        from hitherto.backtest import runner

        with self._open_backtest(name) as context:
            return runner.run_backtest(context)

    def study(self, backtest: str, study: str) -> "Study":
        """Evaluates a backtest's models on another arrangement of its folds.

        Args:
            backtest: The backtest's name.
            study: `"sensitivity"`, `"decay"`, `"size"` or `"optimism"`.

        Returns:
            The study's table and plot.
        """
        from hitherto.backtest import studies

        with self._open_backtest(backtest) as context:
            return studies.run_study(context, study)

    def runs(self, backtest: str | None = None) -> pl.DataFrame:
        """Lists the stored backtest runs.

        Args:
            backtest: The backtest whose runs to list. By default all.

        Returns:
            The summary of each run, oldest first.
        """
        from hitherto.backtest import run_registry

        name = backtest and get_declaration_name(backtest, "backtest")
        return run_registry.list_runs(self._directory, self._project.zone, name)

    def compare(self, *runs: "str | BacktestResult") -> pl.DataFrame:
        """Compares backtest runs.

        Args:
            *runs: Results, or their ids.

        Returns:
            The pooled scores, with a column for each run.
        """
        from hitherto.backtest import run_registry

        return run_registry.compare_runs(self.runs(), [getattr(run, "id", run) for run in runs])

    def train(self, backtest: str, model: str, at: times.TimeLike | None = None) -> "TrainedModel":
        """Fits one of a backtest's models as a fold at one time would, and saves it.

        Args:
            backtest: The backtest's name.
            model: A key of its `models`.
            at: The fit time. By default now.

        Returns:
            The saved model.

        Raises:
            DataError: If there are no labelled rows, or a classifier's labels have one class.
        """
        from hitherto.backtest import training

        fit_time = self._parse_at(at)
        with self._open_backtest(backtest) as context:
            return training.train_model(context, model, times.now() if fit_time is None else fit_time, self._directory)

    def predict(
        self,
        backtest: str,
        model: str,
        requests: Any = None,
        at: times.TimeLike | None = None,
        *,
        version: "str | TrainedModel | None" = None,
        build: bool = True,
    ) -> pl.DataFrame:
        """Scores requests with a trained model, and logs the predictions for `monitor`.

        It uses `version`, else the promoted model, else the one with the latest fit time. If there is none, it trains.

        Args:
            backtest: The backtest's name.
            model: A key of its `models`.
            requests: A frame or a path, with the spine's columns. By default the spine's newest rows.
            at: Predicts as of this time, with a model fitted no later. By default now.
            version: A version from `list_models`, or a result of `train`.
            build: With False, no source is read and no model is trained: the warehouse is used as it is.

        Returns:
            The requests' keys and cutoffs, with `prediction` and, for a binary classifier, `probability`.

        Raises:
            HithertoError: If the model's code or features have changed since it was trained, or it would have to be
                trained on the requests' own rows.
        """
        from hitherto.backtest import batch_prediction

        check_choice(build, "build", (True, False))
        declaration, timestamp = self._get_backtest(backtest), self._parse_at(at)
        plan = self._build_dataset(declaration.dataset) if build else self._plan_dataset(declaration.dataset)
        open_backtest = partial(self._open_backtest, backtest) if build else None
        return batch_prediction.predict_requests(
            declaration, model, plan, requests, timestamp, self._directory, open_backtest, version
        )

    def list_models(self, backtest: str | None = None) -> pl.DataFrame:
        """Lists the trained models, oldest first.

        Args:
            backtest: The name of a backtest. By default all.

        Returns:
            A row for each version: `backtest`, `model`, `version`, `fit_at`, `created_at`, `n_train`, `snapshot`,
            `promoted`, and `serving`, which is true for the version that `predict` uses by default.

        Raises:
            NotFoundError: If `backtest` is not declared.
        """
        from hitherto.backtest import model_registry

        return model_registry.list_models(self._project, self._directory, backtest)

    def promote_model(self, backtest: str, model: str, version: "str | TrainedModel") -> "TrainedModel":
        """Makes `version` the one that `predict` and running servers use. To roll back, promote an earlier version.

        Args:
            backtest: The backtest's name.
            model: A key of its `models`.
            version: A version from `list_models`, or a result of `train`.

        Returns:
            The promoted model.

        Raises:
            NotFoundError: If the backtest, the model or the version does not exist.
            WarehouseError: If that version cannot predict, because it is corrupt or its definitions have changed.
        """
        from hitherto.backtest import training

        declaration = self._get_backtest(backtest)
        plan = self._plan_dataset(declaration.dataset)
        return training.promote_model(declaration, model, version, plan, self._directory)

    def monitor(self, backtest: str, model: str | None = None) -> pl.DataFrame:
        """Scores the logged predictions whose labels have finished.

        Args:
            backtest: The backtest's name.
            model: The model whose predictions to score. By default all.

        Returns:
            A row for each model and period, which flags a score worse than the backtest's worst fold.
        """
        from hitherto.backtest import monitoring

        with self._open_backtest(backtest) as context:
            return monitoring.monitor_predictions(context, model, self._directory)

    def measure_skew(self, since: times.TimeLike | None = None) -> pl.DataFrame:
        """Replays the logged online responses on today's warehouse, and counts the values that differ.

        Args:
            since: The earliest cutoff to replay. By default, all of the log.

        Returns:
            A row for each served feature: `feature`, `request_count`, `mismatch_count` and `cause`, which names a
            late source, a late build or a changed definition, and is null if nothing differs.

        Raises:
            WarehouseError: If a table is not built or is stale, or the log cannot be read.

        Example:
            store.measure_skew().filter(pl.col("mismatch_count") > 0)
        """
        from hitherto.diagnostics import skew
        from hitherto.serving.response_log import read_responses

        with prefix_errors("since="):
            timestamp = None if since is None else times.parse_timestamp(since, self._project.zone)
        responses = read_responses(self._directory)
        with self.open_online_store() as online:
            reader = self._warehouse.get_reader()
            return skew.measure_skew(self._project, reader, responses, online.replay_features, timestamp)

    def explain(self, feature: str | Use, entity: Any, cutoff: times.TimeLike) -> "Explanation":
        """Explains one feature's value for one entity.

        Args:
            feature: One feature, as `"customer.spend_30d"` or an `ht.Use`.
            entity: The entity's key, a dict of the request's columns, or None for a view with no entity.
            cutoff: A datetime, a date or ISO text.

        Returns:
            The value, the versions that it came from, and the nearby ones that were left out.

        Raises:
            WarehouseError: If a table is not built, is stale or is behind its inputs.
        """
        from hitherto.diagnostics.explain import tracing

        with prefix_errors("cutoff="):
            timestamp = times.parse_timestamp(cutoff, self._project.zone)
        return tracing.explain_feature(self._get_retriever(), feature, entity, timestamp)

    def docs(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Writes a catalogue of the project, as HTML that works offline.

        Args:
            path: The output directory. By default `warehouse/docs/`.

        Returns:
            The path of the page.
        """
        from hitherto.diagnostics.catalogue import site

        output_directory = None if path is None else Path(path)
        return site.write_catalogue(self._project, self._warehouse.get_reader(), self._directory, output_directory)

    def audit(self, dataset: str) -> "Audit":
        """Looks for leaks in a dataset and its backtests.

        Args:
            dataset: The dataset's name.

        Returns:
            The `findings`, which fail the audit, and the `notes`, which do not.
        """
        from hitherto.diagnostics.audit import runner

        plan = self._build_dataset(dataset)
        backtests = {
            backtest.name: partial(self._open_backtest, backtest.name)
            for backtest in self._project.list_declarations(Backtest)
            if backtest.dataset == dataset
        }
        with locks.hold_shared_lock(self._directory), prefix_errors(plan.dataset.title):
            return runner.audit_dataset(plan, self._directory, backtests, self._progress)

    def hindsight(self, backtest: str) -> pl.DataFrame:
        """Measures how much the usual join (final values, matched by event time) would inflate a backtest's scores.

        Args:
            backtest: The backtest's name.

        Returns:
            Each score with and without hindsight, for all sources and for each one.
        """
        from hitherto.diagnostics.audit import hindsight

        with self._open_backtest(backtest) as context:
            return hindsight.compute_hindsight_gap(context)

    def audit_table(
        self, table: Any, columns: Mapping[str, str | Use] | None = None, cutoff: Expression = "cutoff"
    ) -> "TableAudit":
        """Compares a training table that was made elsewhere with what was known at its cutoffs.

        Args:
            table: A frame or a path.
            columns: Its columns' features, as in `{"spend": "customer.spend_30d"}`. By default, those named after one.
            cutoff: A column of `table`, or an expression over its columns.

        Returns:
            The cells that differ, and which of them are values from after the cutoff.
        """
        from hitherto.diagnostics.audit.external_table import audit

        return audit.audit_table(self._get_retriever(), table, columns, cutoff)

    def prune(
        self, keep: int = 3, older_than: times.DurationLike | None = None, *, delete: bool = False
    ) -> pl.DataFrame:
        """Finds the old snapshots, runs and fits that nothing needs.

        Args:
            keep: How many of the newest snapshots and runs of each name to keep.
            older_than: If given, newer ones are kept too.
            delete: Whether to remove them, instead of only listing them.

        Returns:
            A row for each.

        Raises:
            WarehouseError: If it should delete while a snapshot or backtest is running.
        """
        from hitherto.backtest import pruning

        return pruning.prune_results(self._directory, self._project.zone, keep, older_than, delete)

    @property
    def _warehouse(self) -> Warehouse:
        """Every method goes through this, so that use after a fork raises and does not deadlock."""
        self._unchecked_warehouse.check_process()
        return self._unchecked_warehouse

    @property
    def _directory(self) -> Path:
        return self._warehouse.directory

    def _get_retriever(self) -> Retriever:
        return self._warehouse.get_cached(self._create_retriever)

    def _get_backtest(self, name: str) -> Backtest:
        return self._project.get_declaration(get_declaration_name(name, "backtest"), Backtest)

    def _parse_at(self, at: times.TimeLike | None) -> int | None:
        with prefix_errors("at="):
            return None if at is None else times.parse_timestamp(at, self._project.zone)

    def _build_dataset(self, name: str) -> "DatasetPlan":
        """Builds the tables that a dataset reads, and returns its plan."""
        dataset = self._project.get_declaration(get_declaration_name(name, "dataset"), Dataset)
        with prefix_errors(dataset.title):
            table_names = [self._project.get_table(table_name).name for table_name in dataset.inputs]
            table_names += find_required_tables(self._project, parse_feature_selection(dataset.features))
        self.build(sorted(set(table_names)))
        return self._plan_dataset(name)

    def _plan_dataset(self, name: str) -> "DatasetPlan":
        """Returns a dataset's plan over the warehouse as it is."""
        from hitherto.datasets.plan import DatasetPlan

        dataset = self._project.get_declaration(get_declaration_name(name, "dataset"), Dataset)
        with prefix_errors(dataset.title):
            return DatasetPlan(self._get_retriever(), dataset)

    def _write_snapshot(self, plan: "DatasetPlan") -> "Snapshot":
        from hitherto.datasets import snapshot_writer

        with locks.hold_shared_lock(self._directory), prefix_errors(plan.dataset.title):
            return snapshot_writer.get_or_write_snapshot(plan, self._directory, self._progress)

    @contextmanager
    def _open_backtest(self, name: str) -> Iterator["BacktestContext"]:
        """Builds and snapshots a backtest's dataset. Inside, nothing is pruned."""
        from hitherto.backtest.context import BacktestContext

        backtest = self._get_backtest(name)
        plan = self._build_dataset(backtest.dataset)
        with locks.hold_shared_lock(self._directory):
            snapshot = self._write_snapshot(plan)
            with prefix_errors(backtest.title):
                yield BacktestContext(backtest, plan, snapshot, self._directory, self._progress)
