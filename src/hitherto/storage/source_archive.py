"""The stored table that keeps every row a source has loaded. The source's history is a view of it.

A row that is not a version (a repeat or a deletion) is stored with `_known_until = _known_at`, so that a row that
arrives out of order can still be compared with its neighbours.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import polars as pl

from hitherto.core import duckdb_client
from hitherto.core.history import KNOWN_AT, KNOWN_UNTIL, ROW_ID
from hitherto.core.sql_quoting import quote_identifier, quote_identifiers
from hitherto.errors import DataError
from hitherto.storage.metadata import TableMetadata
from hitherto.storage.writer import WarehouseWriter

ARCHIVE_ID = "_ht_id"  # identifies an archived row within `SourceArchive.begin_transaction`
DECLARED = "_ht_declared"  # the declared known time; stored only where it differs from `_known_at`


class SourceArchive:
    """Reads and writes the stored rows of the source `table`. Relations are passed as SQL names or subqueries."""

    def __init__(self, writer: WarehouseWriter, table: TableMetadata) -> None:
        self._writer = writer
        self._relation = table.stored_table
        self._own_columns = list(table.columns)

    @property
    def rows_sql(self) -> str:
        """A subquery of all rows, each with `ARCHIVE_ID` and a non-null `DECLARED`."""
        declared = f"coalesce({DECLARED}, {KNOWN_AT}) as {DECLARED}"
        return f"(select rowid as {ARCHIVE_ID}, * replace ({declared}) from {self._relation})"

    @property
    def view_rows_sql(self) -> str:
        """A subquery of all rows as stored, with the `ROW_ID` column that a view of versions must have."""
        return f"(select *, rowid as {ROW_ID} from {self._relation})"

    def read_schema(self) -> dict[str, pl.DataType]:
        """Returns the stored types of the source's own columns; empty for a new source."""
        if not self._own_columns:
            return {}
        return dict(
            self._writer.fetch_frame(
                f"select {quote_identifiers(self._own_columns)} from {self._relation} limit 0"
            ).schema
        )

    def create_or_widen(self, frame: pl.DataFrame) -> None:
        """Creates the table, or adds and widens columns, to hold rows with the schema of `frame`.

        Raises a DataError if widening a column would round a stored value.
        """
        writer, relation = self._writer, self._relation
        empty_frame = frame.clear().drop(DECLARED, KNOWN_UNTIL, strict=False)
        with duckdb_client.register_frame(writer.connection, empty_frame) as name:
            new_types = writer.describe_query(
                f"select *, {KNOWN_AT} as {KNOWN_UNTIL}, {KNOWN_AT} as {DECLARED} from {name}"
            )
        if not self._own_columns:
            definitions = ", ".join(f"{quote_identifier(column)} {new_type}" for column, new_type in new_types.items())
            writer.execute_sql(f"create table {relation} ({definitions})")
        old_types = writer.describe_query(f"from {relation}")
        for column, new_type in new_types.items():
            if column not in old_types:
                writer.execute_sql(f"alter table {relation} add column {quote_identifier(column)} {new_type}")
            elif new_type != old_types[column]:
                if new_type == "DOUBLE":
                    self._check_exact_as_double(column, old_types[column])
                writer.execute_sql(f"alter table {relation} alter {quote_identifier(column)} type {new_type}")

    def add_time_column(self, column: str) -> None:
        """Adds the timestamp `column`, null in every row, unless the table has it."""
        self._writer.execute_sql(f"alter table {self._relation} add column if not exists {column} timestamptz")

    @contextmanager
    def begin_transaction(self) -> Iterator[None]:
        """Groups the writes of one load. After an exception the writer must be discarded.

        `ARCHIVE_ID` values change only at a checkpoint, and the writer makes none before it finishes.
        """
        self._writer.execute_sql("begin")
        yield
        self._writer.execute_sql("commit")

    def release_memory(self) -> None:
        """Restarts the transaction, which otherwise retains every frame and temporary table that it has dropped."""
        self._writer.execute_sql("commit; begin")

    def insert_rows(self, rows: str, known_until: str, order_by: str = "") -> int:
        """Stores `rows`, which have `DECLARED`, and returns their count. The other parameters are SQL expressions."""
        overrides = {KNOWN_UNTIL: known_until, DECLARED: f"nullif({DECLARED}, {KNOWN_AT})"}
        columns = self._writer.describe_query(f"from {self._relation}")
        values = ", ".join(overrides.get(column, quote_identifier(column)) for column in columns)
        order_clause = f"order by {order_by}" if order_by else ""
        return self._writer.fetch_scalar(f"insert into {self._relation} select {values} from {rows} {order_clause}")

    def update_rows(self, rows: str, source_columns: Mapping[str, str]) -> None:
        """Updates the rows whose `ARCHIVE_ID` is in `rows`. `source_columns` maps stored columns to those of `rows`."""
        assignments = ", ".join(f"{column} = n.{source}" for column, source in source_columns.items())
        self._writer.execute_sql(
            f"update {self._relation} s set {assignments} from {rows} n where s.rowid = n.{ARCHIVE_ID}"
        )

    def delete_rows(self, rows: str) -> None:
        """Deletes the rows whose `ARCHIVE_ID` is in `rows`."""
        self._writer.execute_sql(f"delete from {self._relation} where rowid in (select {ARCHIVE_ID} from {rows})")

    def _check_exact_as_double(self, column: str, old_type: str) -> None:
        is_rounded = (
            f"try_cast({quote_identifier(column)}::double as {old_type}) is distinct from {quote_identifier(column)}"
        )
        rounded = self._writer.execute_sql(
            f"select {quote_identifier(column)} from {self._relation} where {is_rounded} limit 1"
        )
        if rounded:
            raise DataError(
                f"'{column}' now has non-integer values, and the stored value {rounded[0][0]} would lose precision as "
                "a float. Fix the new rows, or give the column one type with types=."
            )
