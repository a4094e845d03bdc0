"""Gives the engine a reader's tables: mapped from a stored index, sorted in memory, or a shard at a time."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import polars as pl

from hitherto.core import expressions, temp_files, times
from hitherto.core.executors import LocalExecutor
from hitherto.core.memory import compute_batch_size
from hitherto.core.sql_quoting import quote_identifier
from hitherto.core.times import Instants
from hitherto.engine import watermarks
from hitherto.engine.index import known_time_index, sharding
from hitherto.engine.index.index_cache import IndexCache
from hitherto.engine.index.index_store import IndexStore
from hitherto.engine.index.size_estimates import SORT_BYTES_PER_ROW, IndexSpec, SizeEstimator
from hitherto.engine.index.stored_index import StoredIndex
from hitherto.engine.index.table_index import ColumnSource, sort_table
from hitherto.engine.partial_aggregates import SortedTable
from hitherto.errors import HithertoError, create_not_found_error
from hitherto.project.declarations.features import Feature
from hitherto.storage.index_files import IndexFiles
from hitherto.storage.reader import WarehouseReader
from hitherto.storage.spill import SpilledFrame

T = TypeVar("T")
# Takes a partition of a table, and the indices of the requests that belong to it, or None if all do.
PartitionFunction = Callable[[SortedTable, np.ndarray | None], T]

MIN_STORED_ROWS = 10_000  # a smaller table is sorted faster than its files are opened

_KNOWN_TIME_BYTES_PER_ROW = 16


@dataclass(frozen=True)
class _LoadedIndex:
    index: StoredIndex
    columns: set[str]
    reader: "weakref.ref[WarehouseReader] | None"  # through which it can read other columns


class _PinnedShards(threading.local):
    shards: Mapping[tuple[str, ...], SortedTable] = {}
    known_time_files: Mapping[str, list[Path]] = {}


class IndexProvider:
    def __init__(self, reader: WarehouseReader, cache: IndexCache | None = None) -> None:
        self.reader, self.size_estimator = reader, SizeEstimator(reader)
        self._context, self._cache = reader.context, cache or IndexCache()
        self._pinned = _PinnedShards()

    def get_schema(self, table_name: str) -> pl.Schema:
        return self.size_estimator.get_schema(table_name)

    def resolve_entity(self, table_name: str, entity: Sequence[str]) -> list[str]:
        """Returns the entity's columns as the table spells them."""
        schema, names = self.get_schema(table_name), []
        for column in entity:
            name = expressions.resolve_column_name(column, schema)
            if not name:
                raise create_not_found_error("entity column", column, schema)
            names.append(name)
        return names

    def create_spec(self, table_name: str, entity: Sequence[str], features: Iterable[Feature] = ()) -> IndexSpec:
        return IndexSpec(table_name, tuple(self.resolve_entity(table_name, entity)), tuple(features))

    def map_partitions(self, spec: IndexSpec, keys: pl.DataFrame | None, function: PartitionFunction[T]) -> Iterator[T]:
        """Calls `function` on each partition of a table that has some of `keys` or, without `keys`, on all."""
        keys = sharding.cast_keys(keys, self.get_schema(spec.table)) if keys is not None and spec.entity else None
        if spec.key in self._pinned.shards:
            yield function(self._pinned.shards[spec.key], None)
        elif self._fits_in_memory(spec):
            revision, budget = self.reader.tables[spec.table].revision, self._get_budget(spec.table)
            array_bytes = self.size_estimator.estimate_array_bytes(spec)
            loaded = self._cache.get_index(spec.key, revision, array_bytes, budget, partial(self._load_index, spec))
            yield function(loaded.index.get_shard(0, keys), None)
        elif index := self._open_sharded_index(spec):
            yield from _map_stored_shards(index, keys, function)
        else:
            yield from self._map_temporary_shards(spec, keys, function)

    def store_indexes(self, specs: Iterable[IndexSpec]) -> None:
        """Brings these stored indexes up to date, and removes unused files. An index that fails is built on demand."""
        if self._cache.directory is not None:
            IndexFiles(self._cache.directory).remove_unused(self.reader.tables)
        for spec in specs:
            with suppress(HithertoError):
                self._store_index(spec)

    def merge_delta(self, spec: IndexSpec) -> None:
        """Merges the delta of a current stored index into it, if the table fits in memory."""
        if (store := self._open_store(spec)) and store.is_writable and self._fits_in_memory(spec):
            store.merge_delta()

    def _store_index(self, spec: IndexSpec) -> None:
        store = self._open_store(spec)
        if store is None or not store.is_writable:
            return
        if store.covers_features(spec.features):
            if not store.is_current:
                store.write_delta(self.size_estimator.list_columns(spec))
            if store.is_current:
                return
        columns = self._list_stored_columns(spec, store)
        if self._fits_in_memory(spec):
            self._cache.evict_to(self._get_budget(spec.table) - self.size_estimator.estimate_peak_bytes(spec))
            store.write_shards(
                [sort_table(self._create_source(spec.table), spec.entity, self._context.threads)], columns
            )
            return
        with self._split_table(spec, None, columns) as (shards, max_rows, directory):
            if any(shard.height > max_rows for shard in shards):  # one entity does not fit in memory
                shards = []
            indexes = (self.load_shard(spec, shard, max_rows, directory) for shard in shards)
            store.write_shards(
                (index for sorted_shard in indexes for index in sorted_shard.iterate_partitions()), columns
            )

    @contextmanager
    def use_shards(
        self, shards: Mapping[tuple[str, ...], SortedTable], known_time_files: Mapping[str, list[Path]]
    ) -> Iterator[None]:
        """Inside, this thread's requests use these shards, by `IndexSpec.key`, and all of them belong to those."""
        self._pinned.shards, self._pinned.known_time_files = shards, known_time_files
        try:
            yield
        finally:
            self._pinned.shards, self._pinned.known_time_files = {}, {}

    def load_shard(self, spec: IndexSpec, shard: SpilledFrame, max_rows: int, directory: Path) -> SortedTable:
        """Sorts one shard of a table, of which `max_rows` rows fit in memory."""
        self._cache.evict_to(self._context.memory.index_bytes // 2)
        source = self._create_source(spec.table)
        return sharding.sort_shard(shard, source, spec.entity, max_rows, directory, self._context.threads)

    def get_known_time_index(self, table_name: str) -> Iterable[Instants]:
        """Returns a table's versions in one or more partitions, each as `watermarks.sort_by_known_time` gives it."""
        reader, table = self.reader, self.reader.tables[table_name]

        def read_partition(rows: range | None) -> Instants:
            frame = reader.scan_versions(
                table,
                f"{quote_identifier(table.version_time_column)} as known, "
                f"{quote_identifier(table.sort_columns[0])} as event",
                rows,
            )
            return watermarks.sort_by_known_time(
                *(times.to_instants(column, reader.zone).to_numpy() for column in frame)
            )

        def load_index(cached: Instants | None) -> Instants:
            return read_partition(None) if cached is None else cached

        if table_name in self._pinned.known_time_files:
            return known_time_index.open_index_files(self._pinned.known_time_files[table_name])
        size, budget = _KNOWN_TIME_BYTES_PER_ROW * table.version_count, self._get_budget(table_name)
        if size <= budget:
            return [self._cache.get_index(table_name, table.revision, {table_name: size}, budget, load_index)]
        row_bytes = _KNOWN_TIME_BYTES_PER_ROW + SORT_BYTES_PER_ROW
        max_rows = compute_batch_size(self._context.memory.batch_bytes, row_bytes, table.version_count)
        return map(read_partition, reader.partition_row_ids(table, -(-table.version_count // max_rows)))

    def _fits_in_memory(self, spec: IndexSpec) -> bool:
        return self.size_estimator.estimate_peak_bytes(spec) <= self._context.memory.index_bytes

    def _get_budget(self, table_name: str) -> int:
        """Returns the bytes that indexes may hold while this table is sorted."""
        return self._context.memory.index_bytes - SORT_BYTES_PER_ROW * self.reader.tables[table_name].version_count

    def _create_source(self, table_name: str) -> ColumnSource:
        """The source holds the reader weakly, so that a cached index does not keep a replaced file open."""
        table, reader = self.reader.tables[table_name], weakref.proxy(self.reader)
        return ColumnSource(
            lambda name: reader.read_column(table, name),
            table.version_count,
            self.get_schema(table_name),
            table.event_time,
            table.tie_break_columns,
            self._context.zone,
            table.has_ended_versions,
            has_date_events=self.reader.has_date_events(table),
        )

    def _open_store(self, spec: IndexSpec) -> IndexStore | None:
        if self._cache.directory is None or self.reader.tables[spec.table].version_count < MIN_STORED_ROWS:
            return None
        return IndexStore(self._cache.directory, self.reader, spec, self._create_source(spec.table))

    def _list_stored_columns(self, spec: IndexSpec, store: IndexStore) -> list[str]:
        """Keeps the columns that the index has, which other features may read."""
        return list(dict.fromkeys([*store.columns, *self.size_estimator.list_feature_columns(spec)]))

    def _load_index(self, spec: IndexSpec, cached: _LoadedIndex | None) -> _LoadedIndex:
        columns = set(self.size_estimator.list_feature_columns(spec))
        if cached and columns <= cached.columns and not cached.index.is_overwritten():
            return cached
        if cached and cached.reader and cached.reader() is self.reader:
            table_index, columns = cached.index.shards[0], columns | cached.columns
        else:
            store = self._open_store(spec)
            index = store.open_index() if store and columns <= set(store.columns) else None
            if store and index and len(index.shards) == 1:
                return _LoadedIndex(index, set(store.columns), None)
            table_index = sort_table(self._create_source(spec.table), spec.entity, self._context.threads)
            if store and store.is_writable and not index:
                store.write_shards([table_index], self._list_stored_columns(spec, store))
        table_index.get_versions(None)
        for name in columns:
            table_index.get_column(name)
        index = StoredIndex(table_index.source, spec.entity, [table_index])
        return _LoadedIndex(index, columns, weakref.ref(self.reader))

    def _open_sharded_index(self, spec: IndexSpec) -> StoredIndex | None:
        """Returns the stored index if it has the spec's columns, and each of its shards fits in memory."""
        store = self._open_store(spec)
        if store is None or not set(self.size_estimator.list_feature_columns(spec)) <= set(store.columns):
            return None
        index, (_, [max_rows]) = store.open_index(), self.size_estimator.plan_shards([spec])
        return index if index and all(shard.source.row_count <= max_rows for shard in index.shards) else None

    @contextmanager
    def _split_table(
        self, spec: IndexSpec, keys: pl.DataFrame | None, extra_columns: Sequence[str] = ()
    ) -> Iterator[tuple[list[SpilledFrame], int, Path]]:
        """Yields the table's shards with only the rows of `keys`, the most rows that fit in memory, and a directory."""
        estimator = self.size_estimator
        shard_count, [max_rows] = estimator.plan_shards([spec])
        columns = list(dict.fromkeys([*estimator.list_columns(spec), *extra_columns]))
        with temp_files.reserve_path(self._context.temp_directory) as directory:
            sharding_spec = sharding.ShardingSpec(
                spec.table,
                spec.entity,
                columns,
                estimator.estimate_row_bytes(spec.table, columns),
                shard_count if spec.entity else 1,
                directory,
                None if keys is None else keys.unique(),
            )
            yield sharding.split_into_shards(self.reader, sharding_spec, LocalExecutor()).shards, max_rows, directory

    def _map_temporary_shards(
        self, spec: IndexSpec, keys: pl.DataFrame | None, function: PartitionFunction[T]
    ) -> Iterator[T]:
        with self._split_table(spec, keys) as (shards, max_rows, directory):
            # Small shards, such as those of a few requests, are sorted together.
            groups = np.cumsum([0, *(shard.height for shard in shards[:-1])]) // max(max_rows // 3, 1)
            request_groups = None if keys is None else groups[sharding.assign_shards(keys, keys.height, len(shards))]
            for group in np.unique(groups):
                rows = SpilledFrame.concat(shards[number] for number in np.flatnonzero(groups == group))
                requests = None if request_groups is None else np.flatnonzero(request_groups == group)
                yield function(self.load_shard(spec, rows, max_rows, directory), requests)


def _map_stored_shards(index: StoredIndex, keys: pl.DataFrame | None, function: PartitionFunction[T]) -> Iterator[T]:
    shard_numbers = None if keys is None else sharding.assign_shards(keys, keys.height, len(index.shards))
    for number in range(len(index.shards)):
        if keys is None:
            yield function(index.get_shard(number, None), None)
        elif len(requests := np.flatnonzero(shard_numbers == number)) or not number:
            yield function(index.get_shard(number, keys[requests]), requests)
        index.release_shard(number)
