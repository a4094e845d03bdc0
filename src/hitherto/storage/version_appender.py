"""Appends consecutive batches of versions to a stored table, in SQL. A row that two batches share is one version."""

from collections.abc import Sequence

import polars as pl

from hitherto.core import duckdb_client, history, sql_quoting, times
from hitherto.core.history import FOREVER, KNOWN_AT, KNOWN_UNTIL
from hitherto.core.sql_quoting import format_timestamp_sql, quote_identifiers
from hitherto.storage.metadata import TableMetadata
from hitherto.storage.portable_sql import build_empty_query, build_export_list, build_import_list
from hitherto.storage.reader import WarehouseReader

# Temporary tables.
_OPEN = "_ht_open"  # the versions that the next batch may continue
_INCOMING = "_ht_incoming"  # the versions of a batch that may continue an open one, or stay open
_MERGED = "_ht_merged"  # both, after the continued versions are joined


class VersionAppender:
    """Holds all state in DuckDB, which spills. A version moves to `table` once its start and end are final."""

    def __init__(self, reader: WarehouseReader, table: TableMetadata) -> None:
        self.column_types: dict[str, str] = {}
        self.has_rows = False
        self._target = table.stored_table
        self._connection = reader.create_cursor()
        self._open_count = 0

    def close(self) -> None:
        self._connection.close()

    def adopt_columns(self, previous: TableMetadata) -> pl.Schema:
        """Prepares to append to an existing table that has the columns of `previous`. Returns their Polars schema."""
        self.column_types = previous.columns
        self.has_rows = previous.version_count > 0
        for name in (_OPEN, _INCOMING):
            self._execute_sql(f"create temp table {name} as from {previous.stored_table} limit 0")
        query = f"select {quote_identifiers(previous.columns)} from {previous.stored_table} limit 0"
        return duckdb_client.fetch_frame(self._connection, query).schema

    def set_column_types(self, column_types: dict[str, str]) -> None:
        """Creates the tables with `column_types`, or casts their rows to them."""
        if column_types == self.column_types:
            return
        self.column_types = column_types
        all_types = column_types | {KNOWN_AT: "timestamptz", KNOWN_UNTIL: "timestamptz"}
        for table_type, name in (("table", self._target), ("temp table", _OPEN), ("temp table", _INCOMING)):
            cast_query = f"select {build_import_list(all_types)} from {name}"
            query = cast_query if self.has_rows else build_empty_query(all_types)
            self._execute_sql(f"create or replace {table_type} {name} as {query}")

    def reopen_versions(self, previous: TableMetadata, cutoff: int) -> None:
        """Lets the next batch continue the versions of `previous` that are visible at `cutoff`."""
        self._open_count = self._execute_sql(f"""
            insert into {_OPEN} by name select * replace ({FOREVER} as {KNOWN_UNTIL}) from {previous.stored_table}
            where {history.build_visibility_sql(format_timestamp_sql(cutoff))}
        """)

    def insert_chunk(self, versions: pl.DataFrame, batch_start: int) -> None:
        """Adds `versions`, with known times in microseconds, to the batch whose first known time is `batch_start`."""
        self.has_rows |= versions.height > 0
        is_pending = versions[KNOWN_UNTIL] == times.FOREVER
        if self._open_count:
            is_pending |= versions[KNOWN_AT] == batch_start
        known_times = f"make_timestamptz({KNOWN_AT}), make_timestamptz({KNOWN_UNTIL})"
        select_list = f"{build_import_list(self.column_types)}, {known_times}"
        for target, rows in ((_INCOMING, versions.filter(is_pending)), (self._target, versions.filter(~is_pending))):
            if rows.height:
                with duckdb_client.register_frame(self._connection, rows) as name:
                    self._execute_sql(f"insert into {target} select {select_list} from {name}")

    def find_duplicate_keys(self, key: Sequence[str]) -> pl.DataFrame | None:
        """Returns a few pending rows of the current batch that share a `key`, or None if there are none."""
        duplicates = (
            f"select {quote_identifiers(key)} from {_INCOMING} group by all having count(*) > 1 order by all limit 5"
        )
        if duckdb_client.fetch_frame(self._connection, duplicates).is_empty():
            return None
        rows = f"{_INCOMING} a semi join ({duplicates}) d on {sql_quoting.build_equality_sql(key, 'a', 'd')}"
        query = f"select {quote_identifiers(self.column_types)} from {rows} order by {quote_identifiers(key)} limit 5"
        return duckdb_client.fetch_frame(self._connection, query)

    def finish_batch(self, batch_start: int, representation_sql: str, has_key: bool) -> None:
        """Ends the open versions that the current batch does not continue, and opens the batch's own last versions.

        `representation_sql` distinguishes rows that SQL considers equal, such as 0.0 and -0.0.
        """
        versions = _INCOMING
        if self._open_count:
            self._merge_open_versions(batch_start, representation_sql, has_key)
            versions = _MERGED
        self._open_count = self._execute_sql(f"""
            insert into {self._target} from {versions} where {KNOWN_UNTIL} < {FOREVER};
            create or replace temp table {_OPEN} as from {versions} where {KNOWN_UNTIL} = {FOREVER}
        """)
        self._execute_sql(f"""
            create or replace temp table {_INCOMING} as from {_INCOMING} limit 0;
            drop table if exists {_MERGED}
        """)

    def flush_open_versions(self, known_until: int) -> None:
        """Stores the open versions, each ending at `known_until`."""
        if self._open_count:
            self._execute_sql(f"""
                insert into {self._target} select * replace ({format_timestamp_sql(known_until)} as
                {KNOWN_UNTIL}) from {_OPEN};
                create or replace temp table {_OPEN} as from {_OPEN} limit 0
            """)
            self._open_count = 0

    def _merge_open_versions(self, batch_start: int, representation_sql: str, has_key: bool) -> None:
        """Creates `_MERGED`, in which each open version is joined to an identical one that starts at `batch_start`."""
        # Identical rows are numbered so that the oldest lasts longest.
        window = f"partition by {quote_identifiers(self.column_types)}, _ht_representation"
        order = f"{KNOWN_AT}, {KNOWN_UNTIL} desc, _ht_id"
        copy_number = "0" if has_key else f"row_number() over ({window} order by {order})"
        old, new = (
            f"""(select *, {copy_number} as _ht_copy from (
                select {build_export_list(self.column_types)}, {representation_sql} as _ht_representation,
                    rowid as _ht_id, {KNOWN_AT}, {KNOWN_UNTIL}
                from {rows}))"""
            for rows in (_OPEN, f"{_INCOMING} where {KNOWN_AT} = {format_timestamp_sql(batch_start)}")
        )
        is_identical = sql_quoting.build_equality_sql([*self.column_types, "_ht_representation", "_ht_copy"], "o", "n")
        self._execute_sql(f"""
            create temp table _ht_pairs as select o._ht_id as _ht_old, n._ht_id as _ht_new, n.{KNOWN_UNTIL} as _ht_end
            from {old} o join {new} n on {is_identical};
            create temp table {_MERGED} as
            select s.* replace (coalesce(_ht_end, {format_timestamp_sql(batch_start)}) as {KNOWN_UNTIL})
            from {_OPEN} s left join _ht_pairs on s.rowid = _ht_old
            union all select a.* from {_INCOMING} a anti join _ht_pairs on a.rowid = _ht_new;
            drop table _ht_pairs
        """)

    def _execute_sql(self, statements: str) -> int:
        """Executes `statements`, and returns the number of rows that the last one wrote."""
        with duckdb_client.translate_errors():
            rows = self._connection.execute(statements).fetchall()
        return int(rows[0][0]) if rows else 0
