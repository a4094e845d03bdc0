"""A stored table plus the changes that pushes have made to it, and the index of some entities' current rows."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import numpy as np
import polars as pl

from hitherto.core import duckdb_client, times
from hitherto.core.history import KNOWN_AT, KNOWN_UNTIL
from hitherto.core.sql_quoting import quote_identifiers, quote_literal
from hitherto.engine.index.delta import select_entities
from hitherto.engine.index.provider import IndexProvider
from hitherto.engine.index.size_estimates import IndexSpec
from hitherto.engine.index.table_index import ColumnSource, TableIndex, sort_table
from hitherto.engine.kernels.encoding import combine_key_columns
from hitherto.storage.overlay import Overlay

_MAX_LITERAL_KEYS = 32


@dataclass(eq=False)
class EntityCache:
    """Values by entity key. One is dropped when the entity's rows change, unless rows are only buffered for it."""

    entries: dict[Hashable, Any] = field(default_factory=dict)
    extended: set[Hashable] = field(default_factory=set)  # the keys with buffered rows that their entries lack


@dataclass
class EntityChanges:
    """The entities of one list of entity columns whose rows differ from the stored ones."""

    changed: set[Hashable] = field(default_factory=set)
    rewritten: set[Hashable] = field(default_factory=set)  # those of them for which a stored row has changed
    only_buffered: set[Hashable] = field(default_factory=set)  # those whose changes are all in the table's buffer
    caches: WeakSet[EntityCache] = field(default_factory=WeakSet)


def list_entity_keys(rows: pl.DataFrame, entity: Sequence[str]) -> list[Hashable]:
    """Returns each row's entity as a Python value: a tuple, unless the entity has exactly one column."""
    if len(entity) == 1:
        return rows[entity[0]].to_list()
    return list(rows.select(entity).iter_rows()) if entity else [()] * rows.height


class LiveTable:
    """The table `name` of `overlay`, which extends the table of that name in `indexes`. It is for one thread at a time.

    A subclass applies changes to the overlay, and reports them with `record_changes`.
    """

    def __init__(self, name: str, overlay: Overlay, indexes: IndexProvider) -> None:
        self.name, self.overlay, self._indexes = name, overlay, indexes
        self.stored = indexes.reader.tables[name]
        self.change_count = 0  # the number of calls that have changed it
        self.first_change: int | None = None  # the earliest known time at which it differs from the stored table
        self.last_commit = 0  # of a source: the commit time of its last applied row
        self.consumers = WeakSet[LiveTable]()  # the models that read it, which refer to it
        self._changes: dict[tuple[str, ...], EntityChanges] = {}
        self._has_date_events = indexes.reader.has_date_events(self.stored)
        self._columns: dict[IndexSpec, list[str]] = {}
        self._stored_indexes: dict[IndexSpec, TableIndex | None] = {}

    def get_changes(self, entity: tuple[str, ...]) -> EntityChanges:
        """Returns the changed entities, in an object that later changes update."""
        if entity not in self._changes:
            changes = EntityChanges()
            if self.change_count:
                added, removed = self.read_changed_entities(entity)
                changes.rewritten.update(list_entity_keys(removed, entity))
                changes.changed.update(changes.rewritten, list_entity_keys(added, entity))
            self._changes[entity] = changes
        return self._changes[entity]

    def mark_changed(self, known_time: int) -> None:
        """Notes that the table, and every model that reads it, changes from `known_time` on."""
        self.first_change = min(self.first_change or known_time, known_time)
        for consumer in self.consumers:
            consumer.mark_changed(known_time)

    def update_rows(self) -> None:
        """Applies the changes of its inputs, if it has any."""

    def record_changes(self, rows: pl.DataFrame, *, rewrites_stored: bool) -> None:
        """Marks the entities of `rows` as changed."""
        self.change_count += 1
        for entity, changes in self._changes.items():
            keys = set(list_entity_keys(rows, entity))
            changes.changed |= keys
            if rewrites_stored:
                changes.rewritten |= keys
            for cache in changes.caches:
                for key in keys:
                    cache.entries.pop(key, None)

    def record_buffered_rows(self, rows: pl.DataFrame) -> None:
        """Marks the entities of `rows`, which are new facts in the table's buffer, as changed."""
        self.change_count += 1
        for entity, changes in self._changes.items():
            keys = set(list_entity_keys(rows, entity))
            changes.only_buffered |= keys - changes.changed
            changes.changed |= keys
            for cache in changes.caches:
                cache.extended |= cache.entries.keys() & keys

    def record_flush(self) -> None:
        """Notes that the buffered rows have moved to the overlay."""
        for changes in self._changes.values():
            changes.only_buffered.clear()
            for cache in changes.caches:
                while cache.extended:
                    cache.entries.pop(cache.extended.pop(), None)

    def read_changed_entities(self, entity: Sequence[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Returns rows with the entities that have gained a version, and with those whose stored rows have changed."""
        raise NotImplementedError

    def read_added_versions(self, spec: IndexSpec, keys: Sequence[Hashable], *, only_buffered: bool) -> pl.DataFrame:
        """Returns the versions that the stored table lacks, of entities whose stored rows have not changed."""
        raise NotImplementedError

    def flush_rows(self) -> None:
        """Makes the overlay's view of the table include every change."""

    def get_stored_index(self, spec: IndexSpec) -> TableIndex | None:
        """Returns the index of all stored rows, or None if it does not fit in memory."""
        if spec not in self._stored_indexes:
            index = None
            if self._indexes.size_estimator.estimate_peak_bytes(spec) <= self.overlay.context.memory.index_bytes:
                [index] = self._indexes.map_partitions(spec, None, lambda partition, _: partition)
            self._stored_indexes[spec] = index if isinstance(index, TableIndex) else None
        return self._stored_indexes[spec]

    def build_index(self, spec: IndexSpec, keys: Sequence[Hashable]) -> TableIndex:
        """Returns an index of the current versions of the distinct, non-null `keys`."""
        stored_index, changes = self.get_stored_index(spec), self.get_changes(spec.entity)
        if stored_index is None or not changes.rewritten.isdisjoint(keys):
            rows = self.read_all_versions(spec, keys)
            return sort_table(self._create_source(rows.get_column, rows.height), spec.entity, 1)
        only_buffered = all(key in changes.only_buffered or key not in changes.changed for key in keys)
        added = self.read_added_versions(spec, keys, only_buffered=only_buffered).sort(self.stored.sort_columns)
        key_series = combine_key_columns(self.create_key_frame(spec, keys), 1).sort()
        stored = select_entities(stored_index, None, key_series, self._create_source(added.get_column, 0))
        return self._append_versions(stored, added, spec.entity)

    def wrap_versions(self, versions: pl.DataFrame) -> TableIndex:
        """Returns an index that evaluates expressions on `versions`, in their order, as if they had one entity."""
        source = self._create_source(versions.get_column, versions.height)
        event_times = versions[source.sort_column].to_physical().to_numpy()
        return TableIndex(source, pl.Series([0]), np.array([0, versions.height], np.int32), event_times, 1)

    def read_all_versions(self, spec: IndexSpec, keys: Sequence[Hashable]) -> pl.DataFrame:
        self.flush_rows()
        return self.read_entity_rows(self.overlay.tables[self.name].versions_view, spec, keys)

    def read_entity_rows(self, relation: str, spec: IndexSpec, keys: Sequence[Hashable]) -> pl.DataFrame:
        """Returns the rows of `keys` in the SQL `relation`, with the columns of `list_columns`."""
        query = f"select {quote_identifiers(self.list_columns(spec))} from {relation}"
        if not spec.entity:
            return duckdb_client.fetch_frame(self.overlay.connection, query)
        if condition := self._build_key_condition(spec.entity, keys):
            return duckdb_client.fetch_frame(self.overlay.connection, f"{query} where {condition}")
        with duckdb_client.register_frame(self.overlay.connection, self.create_key_frame(spec, keys)) as name:
            join = f"semi join {name} using ({quote_identifiers(spec.entity)})"
            return duckdb_client.fetch_frame(self.overlay.connection, f"{query} {join}")

    def list_columns(self, spec: IndexSpec) -> list[str]:
        """Returns the columns of the versions that an index for `spec` reads."""
        if spec not in self._columns:
            self._columns[spec] = list(dict.fromkeys([*self._indexes.size_estimator.list_columns(spec), KNOWN_UNTIL]))
        return self._columns[spec]

    def create_key_frame(self, spec: IndexSpec, keys: Sequence[Hashable]) -> pl.DataFrame:
        """The inverse of `list_entity_keys`. An integer that its column cannot hold becomes null."""
        schema = self._indexes.get_schema(self.name)
        columns = [keys] if len(spec.entity) == 1 else zip(*keys, strict=True)
        return pl.DataFrame(
            [
                pl.Series(name, values, schema[name], strict=False)
                for name, values in zip(spec.entity, columns, strict=True)
            ]
        )

    def _build_key_condition(self, entity: Sequence[str], keys: Sequence[Hashable]) -> str | None:
        """Returns SQL that selects a few plain `keys` by literals, which is faster than a join, or else None."""
        if len(entity) != 1 or not 0 < len(keys) <= _MAX_LITERAL_KEYS:
            return None
        sql_type = self.stored.columns.get(entity[0])
        if sql_type in ("INTEGER", "BIGINT") and all(type(key) is int and abs(key) < 2**63 for key in keys):
            literals = map(str, keys)
        elif sql_type == "VARCHAR" and all(type(key) is str and key.isprintable() for key in keys):
            literals = map(quote_literal, keys)
        else:
            return None
        return f"{quote_identifiers(entity)} in ({', '.join(literals)})"

    def _append_versions(self, stored: TableIndex, added: pl.DataFrame, entity: Sequence[str]) -> TableIndex:
        """Returns the index of both. Where event times tie, the sorted `added` rows follow, as they are known later."""
        stored_keys = stored.keys.gather(np.repeat(np.arange(len(stored.keys)), np.diff(stored.offsets)))
        added_keys = combine_key_columns(pl.DataFrame([added[name] for name in entity]), added.height)
        keys = stored_keys.append(added_keys.cast(stored_keys.dtype))
        added_times = times.to_instants(added[stored.source.sort_column], stored.zone).to_numpy()
        event_times = np.concatenate([stored.event_times, added_times])
        ranks = keys.rank("dense").to_numpy()
        order = np.lexsort((event_times, ranks))
        offsets = np.append(np.flatnonzero(np.diff(ranks[order], prepend=0)), len(order)).astype(np.int32)

        def read_column(name: str) -> pl.Series:
            stored_values, added_values = stored.source.read_column(name), added[name]
            if name in (KNOWN_AT, KNOWN_UNTIL):
                stored_values, added_values = stored_values.to_physical(), added_values.to_physical()
            return (
                stored_values.clone().append(added_values.cast(stored_values.dtype)).gather(order).rechunk().alias(name)
            )

        source = self._create_source(read_column, len(order))
        return TableIndex(source, keys.gather(order[offsets[:-1]]), offsets, event_times[order], 1)

    def _create_source(self, read_column: Callable[[str], pl.Series], row_count: int) -> ColumnSource:
        table, schema = self.stored, self._indexes.get_schema(self.name)
        return ColumnSource(
            read_column,
            row_count,
            schema,
            table.event_time,
            table.tie_break_columns,
            self.overlay.zone,
            has_superseded_rows=True,
            is_mapped=True,
            has_date_events=self._has_date_events,
        )
