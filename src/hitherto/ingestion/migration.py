"""A changed declaration gives a fresh build, except that deferrals stay and new rows follow the backdating policy.

First the rows that earlier loads brought are stored under the new declaration. Then an ordinary load brings the rest.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import polars as pl

from hitherto.core import duckdb_client, times
from hitherto.core.history import FOREVER, KNOWN_AT, KNOWN_UNTIL
from hitherto.core.sql_quoting import quote_identifier, quote_identifiers
from hitherto.errors import DataError
from hitherto.ingestion import computed, loader, matching, reading
from hitherto.ingestion.column_roles import DEFERRED_PREFIX, DELETED, FILE_ID, FILE_ROW, REPEATED_AT
from hitherto.ingestion.connectors.base import SourceConnector
from hitherto.ingestion.merge import full_snapshot
from hitherto.ingestion.merge.context import MergeContext
from hitherto.ingestion.row_counts import format_row_count
from hitherto.ingestion.row_transforms import RowTransformer
from hitherto.project.declarations.sources import Backdated, Known
from hitherto.storage.chunked_frame import ChunkedFrame, SpillFile, fetch_chunks
from hitherto.storage.metadata import LoadRecord, TableMetadata
from hitherto.storage.source_archive import DECLARED, SourceArchive
from hitherto.storage.source_state import FileVersion, SourceState
from hitherto.storage.waiting_rows import format_waiting_table
from hitherto.storage.writer import WarehouseWriter

_OUTDATED_STAMP = "kept"  # no file has it, so the next load compares the file with its archived rows


def apply_declaration(
    writer: WarehouseWriter,
    old: TableMetadata,
    new: TableMetadata,
    connector: SourceConnector,
    policy: Backdated,
    *,
    keep: bool,
) -> LoadRecord:
    """Replaces the table `old` with `new`, which has the declaration of `offer`.

    Raises a DataError if that would lose what only the archive holds, unless `keep` is set.
    """
    old_state, is_on_load = SourceState.from_table(old), connector.source.known_at is Known.ON_LOAD
    unchanged_files = [file for file in old_state.files if connector.stamps.get(file.name, "") == file.stamp]
    last_loaded_at = max(
        (load.loaded_at for load in writer.read_load_log() if load.source == old.name), default=times.now()
    )
    is_fresh_build = old_state.is_intact and not old_state.has_deferrals and connector.is_loaded(old)
    if connector.source.known_at is Known.ON_COMMIT and old_state.is_intact and not old_state.has_deferrals:
        is_fresh_build = old_state.stamps.items() <= connector.stamps.items()  # later commits cannot be backdated
    files_to_reread = {file.name for file in unchanged_files}

    if old_state.latest_declared is None and not old_state.waiting_file_ids:
        writer.drop_table(old.name)
    elif connector.has_expired_inputs:
        if not keep:
            raise _build_loss_error(new.name, "the history that has expired from the source's log.")
        _restore_archived_rows(writer, old, new, connector, [])
        files_to_reread = set()
    elif is_on_load and keep:
        _restore_archived_rows(writer, old, new, connector, [])
    elif is_on_load and old_state.is_known_on_load:
        raise _build_loss_error(new.name, "the times at which its rows were loaded.")
    elif is_fresh_build:
        writer.drop_table(old.name)
        return loader.load_source(writer, new, connector, None)
    else:
        unchanged_ids = [file.id for file in unchanged_files]
        files = dict(zip(connector.stamps, connector.read_inputs(list(connector.stamps), {}), strict=True))
        archived = _read_archived_rows(writer, old, old_state, connector.spill_file, [])
        matches = matching.match_rows(writer, old, archived, connector, files, unchanged_ids)
        if not matches.lost_count:
            writer.drop_table(old.name)
            if not is_on_load:
                files_to_reread -= _restore_matched_rows(
                    writer, old_state, new, connector, files, matches, files_to_reread
                )
        elif keep:
            # An unchanged file is better than its archived rows: its types and times can be read anew.
            has_archive_only_times = old_state.is_known_on_load or old_state.has_deferrals or old_state.publications
            _restore_archived_rows(writer, old, new, connector, [] if has_archive_only_times else unchanged_ids)
        else:
            examples = duckdb_client.format_example_rows(matches.lost_examples)
            lost_rows = format_row_count(matches.lost_count)
            raise _build_loss_error(new.name, f"{lost_rows} that the source no longer has.{examples}")

    replay = LoadRecord(new.name, last_loaded_at, [])
    if not is_on_load and old_state.latest_declared is not None:
        if files_to_reread:
            table = writer.tables.get(new.name, new)
            replay = loader.load_source(
                writer, table, connector, "trust", file_names=files_to_reread, loaded_at=last_loaded_at
            )
        if new.name in writer.tables:
            writer.save_metadata(loader.advance_horizon(writer, writer.tables[new.name], last_loaded_at))
    record = loader.load_source(writer, writer.tables.get(new.name, new), connector, policy)
    return replace(
        record,
        files=sorted({*record.files, *replay.files}),
        added=record.added + replay.added,
        revised=record.revised + replay.revised,
        deleted=record.deleted + replay.deleted,
        revision_before="",
    )


def reapply_declaration(writer: WarehouseWriter, table: TableMetadata, connector: SourceConnector) -> TableMetadata:
    """Stores the archived rows of `table` again, with recomputed times. Keeps its position and its horizon."""
    old_state = SourceState.from_table(table)
    _restore_archived_rows(writer, table, TableMetadata(table.name, table.kind, table.fingerprint), connector, [])
    restored = writer.tables[table.name]
    state = replace(SourceState.from_table(restored), files=old_state.files, is_intact=old_state.is_intact)
    return replace(restored, state=state.to_json(), horizon=table.horizon)


def _build_loss_error(name: str, loss: str) -> DataError:
    return DataError(
        f"its declaration changed, and a fresh build would lose what only the archive holds: {loss}\n"
        "Nothing was changed. Choose:\n"
        f"  --keep {name}    applies the new declaration to the archive too; in Python, build(keep='{name}')\n"
        f"  --reload {name}  deletes the archive; in Python, build(reload='{name}')"
    )


def _restore_matched_rows(
    writer: WarehouseWriter,
    old_state: SourceState,
    new: TableMetadata,
    connector: SourceConnector,
    files: dict[str, ChunkedFrame],
    matches: matching.Matches,
    unchanged_names: set[str],
) -> set[str]:
    """Stores the rows of `files` that the archive had, with their deferrals and without late values that are new.

    Returns those of `unchanged_names` that have no other rows.
    """
    if not files:
        return set()
    spill_file, names = connector.spill_file, dict(enumerate(files))
    late_columns = RowTransformer(connector, dict(enumerate(files.values())), names, {}, writer.zone).roles.late
    flags = [name for name in matches.archived_times.columns if name.startswith(matching.WAS_NULL_PREFIX)]
    time_columns = matching.get_time_columns(matches.archived_times)

    def select_matched(rows: ChunkedFrame, start: int) -> Iterator[pl.DataFrame]:
        for frame in rows:
            archived_times = matches.archived_times.slice(start, start + frame.height).to_frame()
            start += frame.height
            frame = frame.hstack(archived_times).filter(pl.col(KNOWN_AT).is_not_null())
            for flag in flags:
                column = flag.removeprefix(matching.WAS_NULL_PREFIX)
                if column not in frame:
                    continue
                if column in late_columns:
                    frame = frame.with_columns(pl.when(~pl.col(flag)).then(pl.col(column)).alias(column))
                else:  # the value can no longer arrive apart from its row, so the row is new
                    frame = frame.filter(~pl.col(flag) | pl.col(column).is_null())
            yield frame

    file_versions = []
    own_rows, carried_times = {}, {}
    start = 0
    for file_id, (name, rows) in enumerate(files.items()):
        matched = ChunkedFrame.from_frames(select_matched(rows, start), spill_file)
        start += rows.height
        own_rows[file_id] = ChunkedFrame(matched.columns[column] for column in rows.columns)
        carried_times[file_id] = ChunkedFrame(matched.columns[column] for column in time_columns)
        is_loaded = name in unchanged_names and matched.height == rows.height
        file_versions.append(FileVersion(file_id, name, connector.stamps[name] if is_loaded else _OUTDATED_STAMP))
    transformer = RowTransformer(connector, own_rows, names, {}, writer.zone)
    _store_rows(writer, old_state, new, transformer, file_versions, carried_times, is_intact=True)
    return {file.name for file in file_versions if file.stamp != _OUTDATED_STAMP}


def _restore_archived_rows(
    writer: WarehouseWriter, old: TableMetadata, new: TableMetadata, connector: SourceConnector, excluded_ids: list[int]
) -> None:
    """Replaces `old` with `new`, which gets the archived rows under the new declaration."""
    source, old_state = connector.source, SourceState.from_table(old)
    rows = _read_archived_rows(writer, old, old_state, connector.spill_file, excluded_ids)
    writer.drop_table(old.name)
    if not rows.height:
        return
    own_values = computed.restore_inputs(
        ChunkedFrame(rows.columns[name] for name in old.columns), old_state.computed_columns, source
    )
    own_values = reading.apply_declared_types(own_values, replace(source, time_format=None), rows.schema)
    row_counts = Counter[int]()
    for file_ids in rows.columns[FILE_ID]:
        row_counts.update(dict(file_ids.value_counts().iter_rows()))
    ends = accumulate(row_counts[file_id] for file_id in sorted(row_counts))
    row_ranges = {
        file_id: (end - row_counts[file_id], end) for file_id, end in zip(sorted(row_counts), ends, strict=True)
    }
    carried = ChunkedFrame(rows.columns[name] for name in [*matching.get_time_columns(rows), DELETED])
    file_versions = [
        replace(file, stamp=file.stamp and _OUTDATED_STAMP, content_hash=None)
        for file in old_state.files
        if file.id in row_ranges
    ]
    if connector.has_expired_inputs:  # the next load continues from the stored position
        file_versions = old_state.files
    rows_by_file = {file_id: own_values.slice(*row_range) for file_id, row_range in row_ranges.items()}
    transformer = RowTransformer(
        connector,
        rows_by_file,
        {file.id: file.name for file in file_versions},
        {},
        writer.zone,
        old_state.computed_columns,
    )
    carried_times = {file_id: carried.slice(*row_range) for file_id, row_range in row_ranges.items()}
    _store_rows(writer, old_state, new, transformer, file_versions, carried_times, is_intact=False)


def _store_rows(
    writer: WarehouseWriter,
    old_state: SourceState,
    new: TableMetadata,
    transformer: RowTransformer,
    file_versions: list[FileVersion],
    carried_times: dict[int, ChunkedFrame],
    *,
    is_intact: bool,
) -> None:
    """Makes `transformer` the first load of `new`, with the times of loads and deferrals in `carried_times`."""
    state = SourceState(
        is_intact=is_intact, has_deferrals=old_state.has_deferrals, deferred_count=old_state.deferred_count
    )
    merge = MergeContext(writer, new, state, transformer, LoadRecord(new.name, times.now(), []), "trust")
    writer.save_metadata(loader.store_batches(merge, transformer.iter_batches(0, carried_times), file_versions, []))


def _read_archived_rows(
    writer: WarehouseWriter, table: TableMetadata, state: SourceState, spill_file: SpillFile, excluded_ids: list[int]
) -> ChunkedFrame:
    """Returns the archived rows as the files had them, in file order, with the times that were computed for them."""
    archived = SourceArchive(writer, table).rows_sql
    if REPEATED_AT in writer.describe_query(archived):  # a fresh build would not defer these rows
        archived = f"(select * replace (coalesce({REPEATED_AT}, {KNOWN_AT}) as {KNOWN_AT}) from {archived})"
    if state.waiting_file_ids:
        waiting = f"select *, {FOREVER} as {KNOWN_UNTIL} from {format_waiting_table(table.name)}"
        archived = f"(from {archived} union all by name {waiting})"
    repeats = full_snapshot.build_repeated_rows(writer, archived, state, set(map(int, state.publications)))
    until = FOREVER if state.fact_columns else KNOWN_UNTIL
    if state.fact_columns and state.has_deferrals and not table.key:  # a correction ends a keyless row
        same_row = quote_identifiers([*state.fact_columns, DECLARED])
        until = f"lead({KNOWN_AT}, 1, {FOREVER}) over (partition by {same_row} order by {KNOWN_AT})"
    deferrals = "".join(
        f", {quote_identifier(name)}" for name in writer.describe_query(archived) if name.startswith(DEFERRED_PREFIX)
    )
    query = f"""
        select {quote_identifiers(table.columns)}, {FILE_ID}, {DELETED},
            {KNOWN_AT}, {DECLARED}, {KNOWN_UNTIL}{deferrals}
        from (select * replace ({until} as {KNOWN_UNTIL}) from (from {archived} union all by name {repeats}))
        where {FILE_ID} is not null and {FILE_ID} not in (select unnest('{excluded_ids}'::int[]))
        order by {FILE_ID}, {quote_identifiers([DECLARED, *state.fact_columns] if table.key else [FILE_ROW])}
    """

    def restore_types(rows: pl.DataFrame) -> pl.DataFrame:
        timestamps = [name for name in table.columns if isinstance(rows.schema[name], pl.Datetime)]
        epoch_columns = [
            name for name in timestamps if name not in state.naive_columns and name not in table.zoned_columns
        ]
        return rows.with_columns(
            *(times.to_naive(rows[name], state.local_zone) for name in timestamps if name in state.naive_columns),
            *(rows[name].dt.convert_time_zone(times.EPOCH_ZONE) for name in epoch_columns),
        ).with_columns(
            *(pl.lit(None).alias(name) for name in state.untyped_columns),
        )

    return ChunkedFrame.from_frames(map(restore_types, fetch_chunks(writer.connection, query, spill_file)), spill_file)
