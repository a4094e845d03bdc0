"""Archives the push log in a build.

A source's pushed rows have a table of their own, so that its file rows are loaded and judged as if there were no
pushes. A third table merges the two, and the source's history is a view of that.
"""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import polars as pl

from hitherto.core import dtypes, duckdb_client, history, times
from hitherto.core.history import KNOWN_AT, KNOWN_UNTIL
from hitherto.core.sql_quoting import build_equality_sql, quote_identifiers, quote_literal
from hitherto.errors import DataError, WarehouseError
from hitherto.ingestion import loader, push_versions, source_history
from hitherto.ingestion.column_roles import DELETED, ColumnRoles
from hitherto.ingestion.merge.context import MergeContext
from hitherto.ingestion.push_transform import PushTransformer, get_effective_source, resolve_declared_types
from hitherto.ingestion.push_versions import PRIOR_FILE_TIME
from hitherto.ingestion.row_counts import format_row_count
from hitherto.project.declarations.models import Model
from hitherto.project.declarations.sources import Known, Source
from hitherto.project.project import Project
from hitherto.storage.chunked_frame import ChunkedFrame, SpillFile, fetch_chunks
from hitherto.storage.metadata import LoadRecord, TableKind, TableMetadata
from hitherto.storage.push_log import PushLog
from hitherto.storage.push_tables import get_archived_positions, get_merged_table, get_pushed_table, read_source_schema
from hitherto.storage.reader import WarehouseReader
from hitherto.storage.source_archive import ARCHIVE_ID, DECLARED, SourceArchive
from hitherto.storage.source_state import SourceState
from hitherto.storage.warehouse import BuildTransaction
from hitherto.storage.writer import WarehouseWriter

_DECLARATION = "_ht_declaration"  # of a pushed row: the description of the declaration that transformed it


class PushArchiver:
    """The push log's part in one build. `reload` and `keep` are the build's options."""

    def __init__(self, project: Project, directory: Path, reload: Sequence[str], keep: Sequence[str]) -> None:
        self._project, self._directory = project, directory
        self._reload, self._keep = reload, keep
        self._read_times: dict[str, int] = {}
        self._positions: dict[str, int] = {}

    def select_buildable(self, reader: WarehouseReader, tables: list[Source | Model]) -> list[Source | Model]:
        """Returns `tables` without the sources whose columns only a first push can give, and the models on those."""
        skipped: set[str] = set()
        for table in tables:
            if isinstance(table, Model):
                is_skipped = not skipped.isdisjoint(table.inputs)
            else:
                has_columns = table.read is not None or table.name in reader.tables or get_declared_schema(table)
                is_skipped = not has_columns and not has_logged_batches(self._directory, table.name, 0)
            if is_skipped:
                skipped.add(table.name)
        return [table for table in tables if table.name not in skipped]

    def load_source(
        self, transaction: BuildTransaction, source: Source, load_files: Callable[[], LoadRecord | None]
    ) -> LoadRecord | None:
        """Runs `load_files`, archives the pushes to `source`, and returns the load, or None if nothing changed."""
        stored = transaction.reader.tables.get(source.name)
        stored = stored if stored and stored.is_source else None
        state = SourceState.from_table(stored) if stored else SourceState()
        if source.max_staleness and source.known_at in (Known.ON_LOAD, Known.ON_COMMIT) and source.read is not None:
            self._read_times[source.name] = times.now()
        position = state.pushed_until
        has_batches = (source.push or position > 0) and has_logged_batches(self._directory, source.name, position)
        if not has_batches and not position and source.read is not None:
            return load_files()

        stored_schema = read_source_schema(transaction.reader, stored) if stored else {}
        is_reloaded = source.name in self._reload
        if is_reloaded or not position:
            self._create_pushed_table(transaction.writer, source.name)
        if has_batches:
            position = self._append_batches(transaction.writer, source, stored, position)
        fingerprint = self._project.get_fingerprint(source.name)
        is_new = stored is None or is_reloaded or stored.fingerprint != fingerprint
        load = load_files() if source.read is not None else None
        if load is None and not has_batches and not is_new:
            return None

        writer = transaction.writer
        if source.read is None and is_new:
            if state.latest_declared is not None and not is_reloaded:
                raise DataError(
                    "read= was removed, but the archive holds rows that were read from it. Restore read=, or forget "
                    f"the archive with --reload {source.name}."
                )
            writer.drop_table(source.name)
            inputs = {name: dtype for name, dtype in stored_schema.items() if name not in state.computed_columns}
            schema = inputs | resolve_declared_types(source)
            table = TableMetadata(source.name, TableKind.SOURCE, fingerprint)
        else:
            table = writer.tables[source.name]
            schema = read_source_schema(writer, table)
        table = self._reapply_declaration(writer, source, self._widen_archive(writer, source, table, schema, is_new))
        table = self._widen_archive(writer, source, table, read_source_schema(writer, table), False)
        table = _merge_rows(writer, source, table, position)
        record = LoadRecord(
            source.name, max(times.now(), position), [], horizon_before=stored.horizon if stored else None
        )
        record = replace(record, revision_before=stored.revision if stored and not is_new else "")
        record = _describe_pushes(writer, table, record, state.pushed_until)
        writer.log_load(record)
        return _combine_loads(load, record)

    def record_positions(self, reader: WarehouseReader) -> None:
        """Notes what `reader`, the build's final state, has archived."""
        self._positions = get_archived_positions(reader)

    def finish_build(self) -> None:
        """Trims the log and records the successful reads. Call it after the build has been published."""
        if self._positions or self._read_times:
            with suppress(WarehouseError):  # the build has succeeded, and the next one trims again
                log = PushLog(self._directory)
                try:
                    for name, timestamp in self._read_times.items():
                        log.record_read(name, timestamp)
                    log.trim_batches(self._positions)
                finally:
                    log.close()

    def _create_transformer(
        self, writer: WarehouseWriter, source: Source, table: TableMetadata | None
    ) -> PushTransformer:
        schema = read_source_schema(writer, table) if table else {}
        return PushTransformer(self._project, writer.context, source, schema)

    def _create_pushed_table(self, writer: WarehouseWriter, name: str) -> None:
        writer.execute_sql(f"""
            create or replace table {get_pushed_table(name)} (
                {KNOWN_AT} timestamptz, {PRIOR_FILE_TIME} timestamptz, {_DECLARATION} varchar, {DELETED} boolean
            )
        """)

    def _append_batches(
        self, writer: WarehouseWriter, source: Source, stored: TableMetadata | None, position: int
    ) -> int:
        """Stores the log's batches after `position`, and returns the commit time of the last."""
        transformer, pushed = self._create_transformer(writer, source, stored), get_pushed_table(source.name)
        log, first_position = PushLog(self._directory), position
        try:
            for page in log.read_batches(position, log.read_last_commit()):
                batches = [batch for batch in page if batch.source == source.name]
                for declaration, rows in transformer.decode_batches(batches):
                    _insert_rows(writer, pushed, rows.with_columns(pl.lit(declaration).alias(_DECLARATION)))
                position = max([position, *(batch.commit_time for batch in batches)])
        finally:
            log.close()
        if stored and set(stored.key) <= writer.describe_query(f"from {pushed}").keys():
            key = quote_identifiers(stored.key)
            is_new = f"epoch_us(p.{KNOWN_AT}) > {first_position}"
            writer.execute_sql(f"""
                update {pushed} p set {PRIOR_FILE_TIME} = f.{KNOWN_AT}
                from (
                    select {key}, max({KNOWN_AT}) as {KNOWN_AT}
                    from {stored.stored_table} semi join (from {pushed} p where {is_new}) using ({key}) group by {key}
                ) f
                where {is_new} and {build_equality_sql(stored.key, "p", "f")}
            """)
        return position

    def _widen_archive(
        self, writer: WarehouseWriter, source: Source, table: TableMetadata, schema: dict, is_redeclared: bool
    ) -> TableMetadata:
        """Creates or widens the archive of `table` to hold `schema` and the pushed columns."""
        pushed_schema = writer.fetch_frame(f"from {get_pushed_table(source.name)} limit 0").schema
        timestamp_dtype = pl.Datetime("us", writer.zone)
        widened = {name: timestamp_dtype if dtype == pl.Datetime else dtype for name, dtype in schema.items()}
        for name, dtype in pushed_schema.items():
            if not history.is_reserved(name) and not (is_redeclared and widened.get(name, pl.Null) != pl.Null):
                dtype = timestamp_dtype if isinstance(dtype, pl.Datetime) else dtype
                widened[name] = dtypes.find_common_type(widened.get(name, pl.Null()), dtype) or widened[name]
        if table.columns and (widened == schema or is_redeclared):
            return table
        transformer = self._create_transformer(writer, source, None)
        state = SourceState.from_table(table)
        empty_rows = transformer.add_optional_columns(pl.DataFrame(schema=widened))
        already_computed = {name: "stored" for name in source.columns if name in widened}
        rows = transformer.create_row_transformer(empty_rows, widened, already_computed)
        rows.column_zones, rows.naive_columns = {}, []
        rows.computed_columns = state.computed_columns or dict.fromkeys(source.columns, "")
        batches = list(rows.iter_batches(0))
        rows.roles.source = get_effective_source(source)
        merge = MergeContext(writer, table, state, rows, LoadRecord(source.name, times.now(), []), None)
        table = loader.store_batches(merge, iter(batches), [], [])
        writer.save_metadata(table)
        return table

    def _reapply_declaration(self, writer: WarehouseWriter, source: Source, table: TableMetadata) -> TableMetadata:
        """Transforms anew the pushed rows that an earlier declaration transformed."""
        transformer, pushed = self._create_transformer(writer, source, table), get_pushed_table(source.name)
        declarations = [text for (text,) in writer.execute_sql(f"select distinct {_DECLARATION} from {pushed}")]
        if all(map(transformer.is_current, declarations)):
            return table
        writer.execute_sql(f"create or replace temp table _earlier_pushes as from {pushed}")
        self._create_pushed_table(writer, source.name)
        lost_count = 0
        for declaration in declarations:
            query = f"from _earlier_pushes where {_DECLARATION} = {quote_literal(declaration)}"
            spill_file = SpillFile(writer.context.memory, writer.spill_directory)
            for rows in ChunkedFrame.from_frames(fetch_chunks(writer.connection, query, spill_file), spill_file):
                current, transformed = transformer.reapply_declaration(rows, declaration, [KNOWN_AT, PRIOR_FILE_TIME])
                _insert_rows(writer, pushed, transformed.with_columns(pl.lit(current).alias(_DECLARATION)))
                lost_count += rows.height - transformed.height
        if lost_count and source.name not in self._keep:
            raise DataError(
                f"its declaration changed, and where= would drop {format_row_count(lost_count)} that only a push "
                f"gave. Nothing was changed. Use --keep {source.name} to apply it to the pushed rows too, or "
                f"--reload {source.name} to delete the archive."
            )
        return table


def has_logged_batches(warehouse_directory: Path, source_name: str, position: int) -> bool:
    """Returns whether the push log has a batch of the source that was committed after `position`."""
    log = PushLog.open_existing(warehouse_directory)
    if log is None:
        return False
    with closing(log):
        return any(batch.source == source_name for page in log.read_batches(position) for batch in page)


def get_declared_schema(source: Source) -> dict[str, pl.DataType]:
    """Returns the columns in `types=` if they include the key and the event time, and otherwise nothing."""
    required = list(source.key)
    if isinstance(source.event_time, str) and source.event_time.isidentifier():
        required.append(source.event_time)
    return resolve_declared_types(source) if set(required) <= {*source.types, *source.columns} else {}


def _insert_rows(writer: WarehouseWriter, relation: str, rows: pl.DataFrame) -> None:
    """Appends `rows` to the table `relation`, which gains or widens columns to hold them."""
    rows = rows.drop(name for name, dtype in rows.schema.items() if dtype == pl.Null)
    with duckdb_client.register_frame(writer.connection, rows) as name:
        combined = f"from {relation} union all by name from {name}"
        if writer.describe_query(combined) == writer.describe_query(f"from {relation}"):
            writer.execute_sql(f"insert into {relation} by name from {name}")
        else:
            writer.execute_sql(f"create or replace table {relation} as {combined}")


def _merge_rows(writer: WarehouseWriter, source: Source, table: TableMetadata, position: int) -> TableMetadata:
    """Rewrites the merged table of `source`, and publishes it as its history."""
    roles = ColumnRoles(get_effective_source(source), read_source_schema(writer, table))
    key, pushed, merged = quote_identifiers(roles.key), get_pushed_table(source.name), get_merged_table(source.name)
    archive = f"(select * exclude ({ARCHIVE_ID}) from {SourceArchive(writer, table).rows_sql})"
    archive_columns = writer.describe_query(f"from {archive}")
    columns = [name for name in writer.describe_query(f"from {pushed}") if name in archive_columns]
    writer.execute_sql(f"""
        create or replace temp table _pushed as select *, {KNOWN_AT} as {PRIOR_FILE_TIME} from {archive} limit 0;
        insert into _pushed by name
        select {quote_identifiers(columns)}, {PRIOR_FILE_TIME}, {KNOWN_AT} as {DECLARED} from {pushed};
        create or replace temp table _file_rows as from {archive} semi join _pushed using ({key});
        create or replace temp table _copies as {push_versions.build_copies_query(roles, "_file_rows", "_pushed")}
    """)
    for statement in push_versions.build_fill_statements(roles, "_pushed", "_copies"):
        writer.execute_sql(statement)
    file_rows = f"(from _file_rows anti join _copies using ({key}, {KNOWN_AT}, {DECLARED}))"
    merge_query = push_versions.build_merge_query(
        roles, file_rows, f"(select * exclude ({PRIOR_FILE_TIME}) from _pushed)"
    )
    writer.execute_sql(f"""
        create or replace table {merged} as from {archive} anti join _pushed using ({key});
        insert into {merged} by name from ({merge_query}) order by {KNOWN_AT}, {key};
        drop table _pushed; drop table _file_rows; drop table _copies
    """)
    state = replace(SourceState.from_table(table), pushed_until=position)
    table = replace(table, state=state.to_json())
    if source.read is None and position:
        table = replace(table, horizon=position)
    return source_history.define_merged_history(writer, table, state, roles)


def _describe_pushes(writer: WarehouseWriter, table: TableMetadata, record: LoadRecord, since: int) -> LoadRecord:
    """Returns `record` with the counts and known times of the rows that were pushed after `since`."""
    key, merged = quote_identifiers(table.key), get_merged_table(table.name)
    new_rows = f"(from {get_pushed_table(table.name)} where epoch_us({KNOWN_AT}) > {since})"
    [(earliest, latest)] = writer.execute_sql(
        f"select epoch_us(min({KNOWN_AT})), epoch_us(max({KNOWN_AT})) from {new_rows}"
    )
    if earliest is None:
        return record
    is_version = f"{KNOWN_AT} < {KNOWN_UNTIL}"
    [(added, revised, deleted)] = writer.execute_sql(f"""
        select count(*) filter ({is_version} and _ht_was_absent), count(*) filter ({is_version} and not _ht_was_absent),
            count(*) filter ({DELETED} and not _ht_was_absent)
        from (
            select *, lag({DELETED}, 1, true) over (partition by {key} order by {KNOWN_AT}) as _ht_was_absent
            from {merged} semi join {new_rows} using ({key})
        ) semi join {new_rows} using ({key}, {KNOWN_AT})
    """)
    return replace(record, added=added, revised=revised, deleted=deleted, earliest_known=earliest, latest_known=latest)


def _combine_loads(files: LoadRecord | None, pushes: LoadRecord) -> LoadRecord:
    if files is None:
        return pushes
    counts = {name: getattr(files, name) + getattr(pushes, name) for name in ("added", "revised", "deleted")}
    return replace(files, **counts)
