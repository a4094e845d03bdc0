"""Answers live requests from the definitions that training uses, and takes pushed rows."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import polars as pl

from hitherto.core import times
from hitherto.core.progress import ignore_progress
from hitherto.errors import DeclarationError, HithertoError, WarehouseError, prefix_errors
from hitherto.ingestion.push_transform import PushTransformer, encode_rows
from hitherto.project.declarations.sources import Source
from hitherto.project.declarations.views import FeatureSelection, Use, get_declaration_name, parse_feature_selection
from hitherto.project.project import Project
from hitherto.project.selection import select_tables
from hitherto.retrieval import freshness
from hitherto.retrieval.plan import RetrievalPlan
from hitherto.retrieval.retriever import Retriever
from hitherto.serving.empty_sources import get_empty_values
from hitherto.serving.live_warehouse import SchemaChangedError
from hitherto.serving.requests import read_request_columns
from hitherto.serving.response import Column, OnlineResponse, create_frame
from hitherto.serving.response_log import ResponseLog
from hitherto.serving.warehouse_follower import ServedWarehouse, WarehouseFollower
from hitherto.storage import forks
from hitherto.storage.staleness import get_current_table
from hitherto.storage.warehouse import Warehouse
from hitherto.storage.zone_checks import check_zone_consistency

if TYPE_CHECKING:
    from hitherto.serving.prediction import Predictor


class OnlineStore:
    """Serves features at the present, from the warehouse and all pushed rows. Get one with `Store.open_online_store`.

    A response equals `Store.features` at the response's own cutoff. An instance is safe to share between threads, and
    any number of processes may open one on the same warehouse. It takes up each new build by itself.

    Attributes:
        project: The declarations that it serves.

    Example:
        with store.open_online_store() as online:
            online.push("payments", [{"id": 9, "card": "c7", "amount": 12.5, "paid_at": now}])
            online.get_features(["card"], {"card": ["c7"]}).to_dict()
    """

    def __init__(self, project: Project, warehouse: Warehouse) -> None:
        self.project = project
        self._warehouse, self._process_id = warehouse, os.getpid()
        self._follower = WarehouseFollower(project, warehouse)
        self._response_log = ResponseLog(warehouse.directory, project.settings.response_log_rate)
        self._predictor: Predictor | None = None
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Writes the queued logs and releases the files. Closing again does nothing."""
        if not self._is_closed:
            self._is_closed = True
            if self._predictor:
                self._predictor.close()
            self._response_log.close()
            self._follower.close()

    def push(self, source: str | Source, rows: Any) -> int:
        """Adds, revises or deletes facts of a source that has `push=True`: all of `rows` or, on any error, none.

        The rows are known from the time of the commit. Once this returns, they survive a crash, and every later
        online request in every process sees them. Offline reads see them after the next build.

        Args:
            source: The source, or its name.
            rows: A list of dicts, a dict of columns, or a Polars, pandas or Arrow frame. Times may be ISO 8601 text.
                Columns that only `known_at=` names may be left out. An empty batch only shows that the source is
                alive, for `max_staleness=`.

        Returns:
            The number of rows committed, after `where=`.

        Raises:
            DataError: A row has a wrong type, an unknown column or a null key, or fails the source's `checks`.
            DeclarationError: The source does not have `push=True`.
            WarehouseError: The source is not built, or the push log cannot be written.
        """
        self._check_usable()
        declaration = self.project.get_declaration(get_declaration_name(source, "source"), Source)
        if not declaration.push:
            raise DeclarationError(f"{declaration.title} does not accept pushes. Declare it with push=True and a key.")
        served = self._follower.get_warehouse()
        live_source = served.live.sources.get(declaration.name)
        if live_source is None and (declaration.read is not None or declaration.name in served.live.reader.tables):
            get_current_table(self.project, served.live.reader, declaration.name)
            raise WarehouseError(f"{declaration.title} was declared after the online store was opened. Open it again.")
        context = self._warehouse.context
        transformer = (
            live_source.transformer if live_source else PushTransformer(self.project, context, declaration, {})
        )
        with prefix_errors(declaration.title):
            parsed = transformer.parse_rows(rows)
            if any(isinstance(dtype, pl.Datetime) for dtype in parsed.dtypes):
                check_zone_consistency(self.project, served.live.reader, parsed)
            batch = transformer.transform_rows(parsed) if parsed.height else parsed
        description = transformer.describe_declaration(parsed.columns)
        if batch.height and not (live_source and live_source.fits_schema(batch)):
            self._store_schema(declaration.name, description, batch.clear())
        self._follower.commit_batch(declaration.name, description, encode_rows(batch) if batch.height else None)
        return batch.height

    def get_features(self, features: FeatureSelection, requests: Any) -> OnlineResponse:
        """Returns features for each request row, as known at the present.

        Args:
            features: As for `Store.features`: names of views or of single features, or `ht.Use`.
            requests: A dict with a list for each column, or a frame. It has the entity keys and any other column that
                the features read.

        Returns:
            The request's columns and a column for each feature, with the cutoff at which they were computed.

        Raises:
            NotFoundError: A view or feature does not exist.
            DeclarationError: The request lacks a column that a feature needs.
            DataError: A key has the wrong type.
            WarehouseError: A table is not built or is stale, or a source is older than its `max_staleness`.
        """
        columns, row_count = read_request_columns(requests)
        return self._answer_request(features, columns, row_count)

    def predict(self, backtest: str, model: str, requests: Any, *, version: Any = None) -> OnlineResponse:
        """Scores each request row with a trained model, on its features as known at the present.

        Args:
            backtest: The name of the backtest.
            model: The name of one of its models.
            requests: As for `get_features`, with the dataset's join and request columns.
            version: The model's version. Defaults to the promoted one, or else the one with the latest fit time.

        Returns:
            The request's columns, `prediction` and, for a binary classifier, `probability`.

        Raises:
            HithertoError: As `get_features` does, or if no trained model fits the current definitions.
        """
        from hitherto.serving.prediction import Predictor

        self._check_usable()
        columns, row_count = read_request_columns(requests)
        request_frame = create_frame(columns, {})
        schema = request_frame.schema
        served = self._follower.get_warehouse()
        with served.live.lock:
            predictor = self._predictor = self._predictor or Predictor(self._warehouse.directory)

        def compute_features(
            uses: Sequence[Use], create_requests: Callable[[int], pl.DataFrame]
        ) -> tuple[int, pl.DataFrame]:
            cutoff = self._follower.issue_cutoff()[0]
            frame = create_requests(cutoff)
            # Columns that were computed from the cutoff fix it.
            fixed_cutoff = cutoff if "target_time" in frame else None
            inputs: dict[str, Column] = {column.name: column for column in frame}
            if frame.height == row_count:  # lists are faster, where the model has not cast them
                inputs |= {name: columns[name] for name, dtype in frame.schema.items() if dtype == schema.get(name)}
            response = self._answer_request(uses, inputs, frame.height, fixed_cutoff)
            return response.cutoff_micros, response.to_polars()

        retriever = served.live.stored_retriever
        cutoff, frame = predictor.predict(retriever, backtest, model, request_frame, version, compute_features)
        outputs = [name for name in frame.columns if name not in columns]
        return OnlineResponse(cutoff, self.project.zone, frame.height, {c.name: c for c in frame}, outputs, {})

    def replay_features(
        self, features: FeatureSelection, requests: pl.DataFrame, cutoffs: times.Instants
    ) -> pl.DataFrame:
        """Computes features at past cutoffs with the offline engine, from the warehouse and all pushed rows.

        Args:
            features: As for `get_features`.
            requests: The request's columns.
            cutoffs: Each row's cutoff, in microseconds since the Unix epoch.

        Returns:
            A column for each feature.

        Raises:
            HithertoError: As `get_features` does, except that `max_staleness` is ignored.
        """
        self._check_usable()
        live = self._follower.refresh_warehouse().live
        live.apply_log(self._follower.issue_cutoff()[1])
        plan = RetrievalPlan(self.project, live.reader, parse_feature_selection(features), requests.columns)
        with live.create_snapshot(plan.tables) as snapshot:
            return Retriever(self.project, snapshot).compute_features(plan, requests, np.asarray(cutoffs))

    def get_metrics(self) -> dict[str, float]:
        """Returns gauges for monitoring.

        Returns:
            `pending_push_batches`, the number of batches in the push log.
        """
        log = self._follower.log
        return {"pending_push_batches": log.count_batches() if log else 0}

    def _check_usable(self) -> None:
        if self._is_closed:
            raise WarehouseError("the online store is closed. Open another with store.open_online_store().")
        if self._process_id != os.getpid():
            raise forks.create_fork_error()

    def _answer_request(
        self, features: FeatureSelection, columns: dict[str, Column], row_count: int, cutoff: int | None = None
    ) -> OnlineResponse:
        self._check_usable()
        try:
            return self._answer_from(self._follower.get_warehouse(), features, columns, row_count, cutoff)
        except SchemaChangedError:
            return self._answer_from(self._follower.refresh_warehouse(), features, columns, row_count, cutoff)

    def _answer_from(
        self,
        served: ServedWarehouse,
        features: FeatureSelection,
        columns: dict[str, Column],
        row_count: int,
        fixed_cutoff: int | None,
    ) -> OnlineResponse:
        live = served.live
        try:
            plan = served.get_plan(features, tuple(columns))
        except WarehouseError:
            cutoff = self._follower.issue_cutoff()[0]
            empty_values = get_empty_values(self.project, live.reader, parse_feature_selection(features))
            if not empty_values:
                raise
            if (latest := self._follower.refresh_warehouse()) is not served:  # the first push may precede the cutoff
                return self._answer_from(latest, features, columns, row_count, fixed_cutoff)
            columns = columns | {name: [value] * row_count for name, value in empty_values.items()}
            return OnlineResponse(cutoff, live.reader.zone, row_count, columns, list(empty_values), {})
        plan.convert_requests(columns)
        with live.lock:  # compiled passes need their cutoffs in order
            cutoff, last_commit = self._follower.issue_cutoff()
            live.apply_log(last_commit)
            if plan.expiring_sources and cutoff > plan.fresh_until:
                activity = self._follower.read_activity(live)
                plan.fresh_until = freshness.compute_freshness_deadline(
                    plan.expiring_sources, live.reader, activity, cutoff
                )
            values = {} if fixed_cutoff else plan.run_compiled_passes(columns, row_count, cutoff)
        cutoff = fixed_cutoff or cutoff
        columns = plan.complete_features(columns, values, row_count, cutoff)
        response = OnlineResponse(cutoff, live.reader.zone, row_count, columns, plan.outputs, plan.dtypes)
        self._response_log.record_response(plan.description, response)
        return response

    def _store_schema(self, name: str, description: str, empty_batch: pl.DataFrame) -> None:
        """Builds the source `name` and its models with the columns of `empty_batch`, which are new or wider."""
        from hitherto.pipeline import build

        commit_time = self._follower.commit_batch(name, description, encode_rows(empty_batch))
        try:
            names = select_tables(self.project, (f"{name}+",))
            build.build_tables(self.project, self._warehouse, names, build.BuildOptions(), ignore_progress)
        except HithertoError:
            assert self._follower.log
            self._follower.log.delete_batch(commit_time)
            raise
        self._follower.refresh_warehouse()
