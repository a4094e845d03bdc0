"""One load of a source, from its files to its history."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice

import polars as pl

from hitherto.core import times
from hitherto.core.history import KNOWN_AT
from hitherto.core.sql_quoting import format_timestamp_sql
from hitherto.errors import DataError
from hitherto.ingestion import source_history
from hitherto.ingestion.column_roles import DEFERRED_PREFIX, FILE_ID, ColumnRoles
from hitherto.ingestion.connectors.base import SourceConnector
from hitherto.ingestion.merge import keyed, keyless, keyless_log
from hitherto.ingestion.merge.context import MergeContext
from hitherto.ingestion.parents.batches import apply_parent_times, create_empty_transformer
from hitherto.ingestion.row_transforms import RowTransformer
from hitherto.project.declarations.sources import Backdated, Known
from hitherto.storage.chunked_frame import ChunkedFrame
from hitherto.storage.metadata import LoadRecord, TableMetadata
from hitherto.storage.source_archive import DECLARED, SourceArchive
from hitherto.storage.source_state import FileVersion, SourceState
from hitherto.storage.writer import WarehouseWriter


def load_source(
    writer: WarehouseWriter,
    table: TableMetadata,
    connector: SourceConnector,
    policy: Backdated,
    *,
    file_names: Collection[str] | None = None,
    loaded_at: int | None = None,
) -> LoadRecord:
    """Merges what has changed in `connector` into the archive of `table`, which may be new, and saves its metadata.

    To repeat an earlier load, `file_names` selects the files to read, and `loaded_at` is that load's time.
    """
    source, stamps = connector.source, connector.stamps
    if not stamps and not table.columns:
        raise DataError(f"no file matches '{source.read}' in {connector.root}. Check the path in read=.")
    if loaded_at is None:  # after the horizon, even if the clock steps back
        loaded_at = times.now() if table.horizon is None else max(times.now(), table.horizon + 1)
    state = SourceState.from_table(table)
    schema = SourceArchive(writer, table).read_schema() | dict.fromkeys(state.untyped_columns, pl.Null())

    # The rows of such a publication can only be interpreted together with all the others.
    rereads_all = source.complete and (source.known_at is Known.ON_LOAD or not source.key)
    rereads_all = rereads_all and source.known_at is not Known.ON_COMMIT  # one commit has the whole publication
    selected = [file for file in state.files if file.stamp and (file_names is None or file.name in file_names)]
    names = connector.find_new_inputs({} if rereads_all else state.stamps)
    names = [name for name in names if file_names is None or name in file_names]
    first_id = max((file.id for file in state.files), default=-1) + 1
    new_files = [FileVersion(file_id, name, stamps[name]) for file_id, name in enumerate(names, first_id)]
    frames = connector.read_inputs(names, schema)
    if new_files and connector.is_single_input and not source.complete and source.known_at is not Known.ON_LOAD:
        new_files[0], frames[0], selected = _skip_loaded_rows(connector, new_files[0], frames[0], selected)

    changed_ids = [file.id for file in selected if stamps.get(file.name) != file.stamp]
    superseded_ids = [file.id for file in selected] if rereads_all else changed_ids
    new_stamps = {file.id: file.stamp for file in selected} | dict.fromkeys(superseded_ids)
    files = [replace(file, stamp=new_stamps.get(file.id, file.stamp)) for file in state.files]
    state = replace(state, files=files, is_intact=state.is_intact and not changed_ids)
    logged_names = [name for name in names if name]
    record = LoadRecord(
        source.name, loaded_at, logged_names, horizon_before=table.horizon, revision_before=table.revision
    )
    if new_files:
        transformer = RowTransformer(
            connector,
            {file.id: frame for file, frame in zip(new_files, frames, strict=True)},
            {file.id: file.name for file in new_files},
            schema,
            writer.zone,
        )
        merge = MergeContext(writer, table, state, transformer, record, policy)
        table = store_batches(merge, transformer.iter_batches(loaded_at), new_files, superseded_ids)
        record = merge.record
    elif state.waiting_file_ids:
        transformer = create_empty_transformer(connector, state, schema, writer.zone)
        merge = MergeContext(writer, table, state, transformer, record, policy)
        table = store_batches(merge, transformer.iter_batches(loaded_at), [], superseded_ids)
        record = merge.record
    else:
        table = replace(table, state=state.to_json())
    writer.save_metadata(advance_horizon(writer, table, loaded_at))
    return record


def advance_horizon(writer: WarehouseWriter, table: TableMetadata, loaded_at: int) -> TableMetadata:
    """Returns `table` with its horizon raised to the latest declared known time that is not after `loaded_at`."""
    state = SourceState.from_table(table)
    if state.latest_declared is None:
        return table
    candidates = [table.horizon, state.latest_declared]
    if state.latest_declared > loaded_at:
        rows = SourceArchive(writer, table).rows_sql
        query = f"select epoch_us(max({DECLARED})) from {rows} where {DECLARED} <= {format_timestamp_sql(loaded_at)}"
        candidates += [writer.fetch_scalar(query), *map(int, state.publications)]
    past_times = [time for time in candidates if time is not None and time <= loaded_at]
    return replace(table, horizon=max(past_times, default=None))


def store_batches(
    merge: MergeContext, batches: Iterator[pl.DataFrame], new_files: Sequence[FileVersion], superseded_ids: list[int]
) -> TableMetadata:
    """Merges the `batches` of `new_files` into the archive, redefines the history, and returns the new metadata."""
    if merge.roles.source.parents:
        batches = apply_parent_times(merge, batches)
    _merge_batches(merge, _prepare_batches(merge, batches), superseded_ids)
    roles, transformer, record = merge.roles, merge.transformer, merge.record
    files = list(merge.state.files)
    if superseded_ids:
        rows = merge.writer.execute_sql(f"select distinct {FILE_ID} from {merge.archive.rows_sql}")
        used_ids = {file_id for (file_id,) in rows} | set(merge.state.waiting_file_ids)
        used_ids |= {int(values[0] or 0) for values in merge.state.publications.values()}
        files = [file for file in files if file.stamp or file.id in used_ids]
    files += [replace(file, row_count=transformer.row_counts[file.id]) for file in new_files]
    declared_zone = roles.source.timezone
    naive_columns = sorted({*merge.state.naive_columns, *transformer.naive_columns})
    state = replace(
        merge.state,
        files=files,
        naive_columns=naive_columns,
        local_zone=declared_zone or merge.writer.zone,
        computed_columns={**merge.state.computed_columns, **transformer.computed_columns},
        fact_columns=roles.fact_columns,
        publication_columns=roles.publication_columns,
        is_known_on_load=roles.is_known_on_load,
        reads_filename=roles.reads_filename,
    )
    table = replace(
        merge.table,
        state=state.to_json(),
        naive_columns=[] if declared_zone else naive_columns,
        zoned_columns=sorted(
            {*merge.table.zoned_columns, *transformer.column_zones, *(naive_columns if declared_zone else [])}
        ),
    )
    table = source_history.define_history(merge.writer, table, state, roles)
    counts = [record.added, record.revised, record.deleted, record.backdated, record.deferred]
    if table.columns == merge.table.columns and not any(counts) and not merge.has_changed_versions:
        return replace(table, revision=merge.table.revision)
    return table


def _skip_loaded_rows(
    connector: SourceConnector, file: FileVersion, rows: ChunkedFrame, earlier_files: list[FileVersion]
) -> tuple[FileVersion, ChunkedFrame, list[FileVersion]]:
    """Returns `file` with its content hash, the rows to load, and `earlier_files`.

    If the file has only been appended to, the rows are the appended ones, and `earlier_files` get its new stamp.
    """
    hasher = connector.get_hasher(rows)
    file = replace(file, content_hash=(rows.height, hasher.hash_prefix(rows.height)))
    previous = earlier_files[-1] if earlier_files else None
    if previous and previous.name == file.name and previous.content_hash:
        loaded_count, loaded_hash = previous.content_hash
        if hasher.hash_prefix(loaded_count) == loaded_hash:
            restamped = [replace(earlier, stamp=file.stamp) for earlier in earlier_files]
            return file, rows.slice(loaded_count, rows.height), restamped
    return file, rows, earlier_files


def _merge_batches(merge: MergeContext, batches: Iterator[pl.DataFrame], superseded_ids: list[int]) -> None:
    first_batch = list(islice(batches, 1))
    if not first_batch:
        return
    batches = chain((first_batch.pop() for _ in range(1)), batches)  # pop() releases the batch once it is merged
    with merge.archive.begin_transaction():
        if merge.roles.fact_columns:
            keyed.merge_batches(merge, batches)
        else:
            unchanged_ids = [file.id for file in merge.state.files if file.stamp]
            merge_keyless = keyless_log.merge_batches if merge.roles.is_known_on_commit else keyless.merge_batches
            merge_keyless(merge, batches, unchanged_ids, superseded_ids)
    earliest, latest = merge.transformer.declared_range
    if merge.is_first_load:
        merge.record = replace(merge.record, earliest_known=earliest, latest_known=latest)
    merge.state = replace(merge.state, latest_declared=max(latest, merge.state.latest_declared or times.BEGINNING))


def _prepare_batches(merge: MergeContext, batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yields the non-empty `batches` in the archive's schema, and then checks the load's known times."""
    for index, batch in enumerate(map(partial(_add_deferral_columns, roles=merge.roles), batches)):
        untyped_columns = [name for name, dtype in batch.schema.items() if dtype == pl.Null]
        if untyped_columns:
            batch = batch.cast(dict.fromkeys(untyped_columns, pl.String))
        if index == 0:
            merge.state = replace(merge.state, untyped_columns=untyped_columns)
            merge.archive.create_or_widen(batch)
        if batch.height:
            yield batch
    _check_midnights(merge)


def _add_deferral_columns(batch: pl.DataFrame, roles: ColumnRoles) -> pl.DataFrame:
    """Adds a deferral column for each late column that lacks one.

    It is null, unless a changed declaration makes the column late together with one that has a deferral.
    """
    carried = {column: set(names) for column, names in roles.late.items() if DEFERRED_PREFIX + column in batch}
    added = {}
    for column, time_columns in roles.late.items():
        if column not in carried:
            related = [DEFERRED_PREFIX + other for other in carried if carried[other].intersection(time_columns)]
            added[DEFERRED_PREFIX + column] = pl.max_horizontal(pl.lit(None, batch.schema[KNOWN_AT]), *related)
    return batch.with_columns(**added)


def _check_midnights(merge: MergeContext) -> None:
    """Raises a DataError if a timestamp known time has been midnight in every row loaded so far."""
    timed_options = set(merge.state.timed_options)
    for option, midnight_zones in merge.transformer.midnight_zones.items():
        if not midnight_zones and not merge.transformer.is_offset_midnight[option]:
            timed_options.add(option)
        elif option not in timed_options and not merge.roles.source.exact:
            raise DataError(
                f"{option} is midnight in every row, so it looks like a date turned into a timestamp, which would "
                "show each row a day early. Cast it to a date (`column::date`) to count it known at the end of "
                "that day, or set exact=True if rows really arrive at midnight."
            )
    merge.state = replace(merge.state, timed_options=sorted(timed_options))
