"""The state that keyed and keyless merges have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import polars as pl

from hitherto.core import duckdb_client, times
from hitherto.core.history import KNOWN_AT
from hitherto.core.sql_quoting import format_timestamp_sql
from hitherto.ingestion.column_roles import ColumnRoles
from hitherto.ingestion.row_transforms import RowTransformer
from hitherto.project.declarations.sources import Backdated
from hitherto.storage.metadata import LoadRecord, TableMetadata
from hitherto.storage.source_archive import DECLARED, SourceArchive
from hitherto.storage.source_state import SourceState
from hitherto.storage.writer import WarehouseWriter

# The temporary table of the loaded rows that the archive lacks, and its extra columns.
NEW_ROWS = "_new_rows"
NEW_AT = "_ht_new_at"  # the declared time of what is new in the row: the whole row, or a late value
IS_CHANGE = "_ht_is_change"  # whether the row contradicts the archived row with its known time
IS_FILL = "_ht_is_fill"  # whether the row only fills in late values of an archived row


@dataclass
class MergeContext:
    """One load while it is merged into the archive. The merge replaces `state` and `record` with updated copies."""

    writer: WarehouseWriter
    table: TableMetadata  # as before the load
    state: SourceState
    transformer: RowTransformer
    record: LoadRecord
    policy: Backdated
    has_changed_versions: bool = False  # set where the counts in `record` may miss a change to the history

    @property
    def archive(self) -> SourceArchive:
        return SourceArchive(self.writer, self.table)

    @property
    def roles(self) -> ColumnRoles:
        return self.transformer.roles

    @property
    def is_first_load(self) -> bool:
        """Whether the archive has never held a row."""
        return self.state.latest_declared is None

    @property
    def horizon(self) -> int:
        """The source's horizon before this load."""
        return times.BEGINNING if self.record.horizon_before is None else self.record.horizon_before

    @property
    def deferral_time_sql(self) -> str:
        """When a deferred row or late value becomes visible: at this load under "on_load", else at the horizon."""
        return format_timestamp_sql(self.record.loaded_at if self.policy == "on_load" else self.horizon)

    @contextmanager
    def register_frame(self, frame: pl.DataFrame) -> Iterator[str]:
        """Yields the name under which SQL can read `frame` inside the block."""
        with duckdb_client.register_frame(self.writer.connection, frame) as name:
            yield name
        if not self.transformer.is_single_batch:
            self.archive.release_memory()

    @contextmanager
    def register_batch(self, batch: pl.DataFrame) -> Iterator[str]:
        """Yields a relation of the loaded rows in `batch`, with their declared known times."""
        with self.register_frame(batch) as name:
            yield name if DECLARED in batch.columns else f"(select *, {KNOWN_AT} as {DECLARED} from {name})"

    def count_rows(self, relation: str) -> int:
        return self.writer.fetch_scalar(f"select count(*) from {relation}")

    def append_rows(self, temp_table: str, query: str, *, create: bool) -> None:
        """Appends the rows of `query` to `temp_table`. With `create`, replaces the table instead."""
        statement = f"create or replace temp table {temp_table} as" if create else f"insert into {temp_table}"
        self.writer.execute_sql(f"{statement} {query}")
