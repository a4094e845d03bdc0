"""One published warehouse, plus the pushes that it has not archived."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from threading import Lock, RLock
from typing import TypeVar

import numpy as np
import polars as pl

from hitherto.core import times
from hitherto.core.times import Instants
from hitherto.engine.index import sharding
from hitherto.engine.index.index_cache import IndexCache
from hitherto.engine.index.provider import IndexProvider, PartitionFunction
from hitherto.engine.index.size_estimates import IndexSpec
from hitherto.errors import WarehouseError
from hitherto.project.declarations.kafka_topics import is_followed_topic
from hitherto.project.declarations.models import Model
from hitherto.project.declarations.sources import Source
from hitherto.project.project import Project
from hitherto.retrieval.plan import RetrievalPlan
from hitherto.retrieval.retriever import GetIndexes, Retriever
from hitherto.serving import recomputed_tables
from hitherto.serving.live_model import LiveModel
from hitherto.serving.live_source import LiveSource
from hitherto.serving.live_table import LiveTable, list_entity_keys
from hitherto.serving.recomputed_tables import RecomputedTable
from hitherto.storage.overlay import Overlay
from hitherto.storage.push_log import LoggedBatch, PushLog
from hitherto.storage.reader import WarehouseReader

T = TypeVar("T")

_MAX_CACHED_TICKS = 3  # for each model; views with different schedules read it at different times


class SchemaChangedError(WarehouseError):
    """A pushed batch has columns that only a newer warehouse has."""


class LiveWarehouse:
    """Applies the push log to `reader`. Methods take `lock` unless they say that the caller must hold it."""

    def __init__(self, project: Project, reader: WarehouseReader, cache: IndexCache, log: PushLog | None) -> None:
        self.project, self.reader, self._log = project, reader, log
        self.lock = RLock()
        self.stored_retriever = Retriever(project, reader, cache)
        self.retriever = _LiveRetriever(self, cache)
        self._overlay = Overlay(reader)
        self._indexes = self.stored_retriever.indexes
        self.sources = {
            source.name: LiveSource(project, source, self._overlay, self._indexes)
            for source in project.list_declarations(Source)
            if (source.push or is_followed_topic(source)) and self._is_current(source.name)
        }
        self._tables: dict[str, LiveTable | None] = dict(self.sources)
        self.position = min((source.position for source in self.sources.values()), default=0)  # the last commit read
        self._failure: BaseException | None = None
        self._model_locks: dict[str, Lock] = defaultdict(Lock)
        self._recomputed: dict[str, dict[Hashable, IndexProvider]] = defaultdict(dict)

    @property
    def is_damaged(self) -> bool:
        """Whether a batch was applied only in part, so that this object must be replaced."""
        return self._failure is not None

    def apply_log(self, last_commit: int) -> None:
        """Applies the batches up to `last_commit`."""
        with self.lock:
            if self._failure:
                raise SchemaChangedError(f"cannot apply the push log: {self._failure}")
            if last_commit <= self.position or self._log is None:
                return
            try:
                for page in self._log.read_batches(self.position, last_commit):
                    for source in self.sources.values():
                        self._apply_batches(source, page)
                    self.position = page[-1].commit_time
            except BaseException as error:
                self._failure = error
                raise
            self.position = last_commit

    def get_table(self, name: str) -> LiveTable | None:
        """Returns a table with all applied pushes, or None if it depends on ticks. The caller holds `lock`."""
        if name not in self._tables:
            self._tables[name] = self._create_table(name)
        if table := self._tables[name]:
            table.update_rows()
        return table

    def list_read_tables(self) -> set[str]:
        """Returns the names of the pushed sources, and of the tables that requests have read."""
        with self.lock:
            return set(self._tables)

    def get_indexes(self, name: str, cutoff: int) -> IndexProvider:
        """Returns a provider in which the table `name` is valid at `cutoff`. It waits only for that table's ticks."""
        with self.lock:
            if table := self.get_table(name):
                return _LiveIndexes(self, table, self._indexes) if table.change_count else self._indexes
            start, end = self._compute_cutoff_ranges([name])[name]
            if start <= cutoff < end:
                return self._indexes
            inputs = self._describe_inputs(name, cutoff)
            model_lock, cached = self._model_locks[name], self._recomputed[name]
        if (indexes := cached.get(inputs)) is None:
            with model_lock:
                if (indexes := cached.get(inputs)) is None:
                    indexes = RecomputedTable(self.project, self.create_snapshot([name]), name, cutoff).indexes
                    cached[inputs] = indexes
                    if len(cached) > _MAX_CACHED_TICKS:
                        del cached[next(iter(cached))]
        return indexes

    def create_snapshot(self, names: Iterable[str]) -> Overlay:
        """Returns an overlay, for the caller to close, in which the sources that `names` read have their pushes."""
        names, overlay = list(names), Overlay(self.reader)
        with self.lock:
            for declaration in self.project.find_sources(names):
                if (source := self.sources.get(declaration.name)) and source.first_change:
                    source.copy_to(overlay)
            recomputed_tables.limit_cutoff_ranges(overlay, self._compute_cutoff_ranges(names))
        return overlay

    def _create_table(self, name: str) -> LiveTable | None:
        tables, model = self.project.resolve_tables([name]), self.project.get_table(name)
        if any(isinstance(table, Model) and table.every for table in tables):
            return None
        if isinstance(model, Model) and any(table.name in self.sources for table in tables):
            inputs = [table for table in map(self.get_table, model.inputs) if table]
            return LiveModel(model, inputs, self._overlay, self._indexes)
        return LiveTable(name, self._overlay, self._indexes)

    def _is_current(self, name: str) -> bool:
        table = self.reader.tables.get(name)
        return table is not None and table.fingerprint == self.project.get_fingerprint(name)

    def _apply_batches(self, source: LiveSource, page: list[LoggedBatch]) -> None:
        batches = [batch for batch in page if batch.source == source.name and batch.commit_time > source.position]
        for declaration, rows in source.transformer.decode_batches(batches):
            if not rows.height:
                continue
            if not source.transformer.is_current(declaration):
                _, rows = source.transformer.reapply_declaration(rows, declaration)
            if not source.fits_schema(rows):
                raise SchemaChangedError(f"a batch pushed to '{source.name}' has new columns or types. Run a build.")
            source.apply_rows(rows)

    def _compute_cutoff_ranges(self, names: list[str]) -> dict[str, list[int]]:
        first_changes = {name: source.first_change for name, source in self.sources.items() if source.first_change}
        return recomputed_tables.compute_cutoff_ranges(self.project, self.reader, names, first_changes)

    def _describe_inputs(self, name: str, cutoff: int) -> Hashable:
        """Returns a value that changes whenever the table `name` must be recomputed."""
        table = self.project.get_table(name)
        if isinstance(table, Source):
            return self.sources[name].change_count if name in self.sources else 0
        if table.every:
            return int(times.floor_to_tick(np.array([cutoff]), table.every, self.reader.zone)[0])
        return tuple(self._describe_inputs(parent, cutoff) for parent in table.inputs)


class _LiveRetriever(Retriever):
    """The offline retriever, on tables that include the applied pushes. All its requests must have one cutoff."""

    def __init__(self, warehouse: LiveWarehouse, cache: IndexCache) -> None:
        super().__init__(warehouse.project, warehouse.reader, cache)
        self._warehouse = weakref.proxy(warehouse)  # a cycle would keep a replaced warehouse in memory

    @contextmanager
    def open_indexes(self, plan: RetrievalPlan, read_times: Instants) -> Iterator[GetIndexes]:
        yield lambda name, cutoffs: self._warehouse.get_indexes(name, int(cutoffs[0])) if len(cutoffs) else self.indexes


class _LiveIndexes(IndexProvider):
    """Provides one changed table, as an index of only the requested entities."""

    def __init__(self, warehouse: LiveWarehouse, table: LiveTable, stored: IndexProvider) -> None:
        self.size_estimator = stored.size_estimator
        self._lock, self._table, self._stored = warehouse.lock, table, stored

    @property
    def reader(self) -> WarehouseReader:  # type: ignore[override]
        """A reader for any thread, whose view of the table has its changes."""
        reader = copy(self._stored.reader)
        with self._lock:
            self._table.flush_rows()
            reader.tables = dict(self._table.overlay.tables)
        return reader

    def map_partitions(self, spec: IndexSpec, keys: pl.DataFrame | None, function: PartitionFunction[T]) -> Iterator[T]:
        assert keys is not None
        distinct_keys = sharding.cast_keys(keys, self.get_schema(spec.table)).drop_nulls().unique()
        key_values = list_entity_keys(distinct_keys, spec.entity) if spec.entity else [()]
        with self._lock:
            is_unchanged = self._table.get_changes(spec.entity).changed.isdisjoint(key_values)
            index = None if is_unchanged else self._table.build_index(spec, key_values)
        if index is None:
            yield from self._stored.map_partitions(spec, keys, function)
        else:
            yield function(index, None)
