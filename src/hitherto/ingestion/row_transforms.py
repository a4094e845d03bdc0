"""Applies a source's row-wise rules to the rows of one load."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import polars as pl

from hitherto.core import dtypes, duckdb_client, epochs, expressions, history, times
from hitherto.core.expressions import Expression
from hitherto.core.history import EVENT_TIME_COLUMN, KNOWN_AT, KNOWN_UNTIL
from hitherto.errors import DataError, prefix_errors
from hitherto.ingestion import commit_columns, computed, schemas, text_zones
from hitherto.ingestion.column_roles import (
    COPY_INDEX,
    DEFERRED_PREFIX,
    DELETED,
    FILE_ID,
    FILE_ROW,
    FILENAME,
    RANK,
    ColumnRoles,
)
from hitherto.ingestion.connectors.base import COMMIT_DELETED, COMMIT_TIME, SourceConnector
from hitherto.project.declarations.parents import Parent
from hitherto.project.declarations.sources import Known, Source
from hitherto.storage.chunked_frame import ChunkedFrame
from hitherto.storage.source_archive import DECLARED

Batch = dict[int, pl.DataFrame]  # rows by file id
ChunkIndices = dict[int, list[int]]  # by file id

_INPUT_PREFIX = "_ht_input_"


class RowTransformer:
    """Turns the files of one load into batches for the archive, with known times and other bookkeeping columns."""

    def __init__(
        self,
        connector: SourceConnector,
        files: Mapping[int, ChunkedFrame],
        filenames: Mapping[int, str],
        stored_schema: dict[str, pl.DataType],
        zone: str,
        already_computed: Mapping[str, str] | None = None,
    ) -> None:
        """`files` and `filenames` are by file id. `already_computed` is `computed_columns` for archived rows."""
        source = connector.source
        self.filenames = filenames
        self.spill_file = connector.spill_file
        self._offset_midnights = connector.offset_midnights
        self._zone = zone
        self._labels: dict[int, str] = {}
        self._has_row_positions = connector.has_row_positions
        files, self._commits = commit_columns.split_files(files)
        replaced = {name: value for name, value in (already_computed or {}).items() if value}
        if source.timezone:
            files = {file_id: _strip_epoch_zone(rows, replaced) for file_id, rows in files.items()}
        labelled: dict[str, ChunkedFrame] = {}
        for file_id, rows in files.items():
            label = filenames[file_id] or "the frame"
            _check_column_names(list(rows.columns), label)
            if label in labelled:
                label = f"{label} (version {file_id})"
            self._labels[file_id] = label
            lacks_filename = FILENAME in source.key and FILENAME not in rows.columns
            labelled[label] = rows.with_constants({FILENAME: filenames[file_id]}) if lacks_filename else rows
        stored_inputs = {name: dtype for name, dtype in stored_schema.items() if name not in source.columns}
        self._schema, labelled = schemas.unify_schemas(labelled, stored_inputs, zone)
        self._input_files = self._files = self._later_files = dict(zip(files, labelled.values(), strict=True))
        self.computed_columns = computed.describe_columns(source, self._schema)
        columns = [column for rows in files.values() for column in rows.columns.values()]
        if source.columns:
            self._add_computed_columns(source, stored_schema, replaced)
            results = (rows.columns[name] for rows in self._files.values() for name in source.columns)
            columns += [column for column in results if column.count()]
        self.roles = ColumnRoles(source, self._schema)
        zones = [(column.name, column.dtype.time_zone) for column in columns if isinstance(column.dtype, pl.Datetime)]
        self.naive_columns = list(
            dict.fromkeys(column for column, time_zone in zones if not time_zone)
        )  # came without a zone
        self.column_zones = {
            column: time_zone for column, time_zone in zones if time_zone and time_zone != times.EPOCH_ZONE
        }
        self._written_zones = {
            column: time_zone for column, time_zone in zones if time_zone and column not in source.columns
        } | self.column_zones
        self.input_row_count = sum(rows.height for rows in files.values())
        size = sum(rows.byte_count for rows in (self._files if source.columns else files).values())
        self._row_bytes = max(size // max(self.input_row_count, 1), 8 * len(self._schema), 1)
        # The remaining attributes are complete once `iter_batches` is exhausted.
        self.row_counts = Counter[int]()  # by file id, after `where=`
        self.declared_range = (times.FOREVER, times.BEGINNING)  # the earliest and latest declared known time
        # For each timestamp known time, the zones where it is always midnight,
        self.midnight_zones: dict[str, set[str]] = {}
        self.is_offset_midnight: dict[str, bool] = {}  # and whether it always is in a zone that its text names

    def _add_computed_columns(
        self, source: Source, stored_schema: dict[str, pl.DataType], skipped: Collection[str]
    ) -> None:
        """Adds `source.columns` to the files. `_later_files` read each ambiguous local time as the later instant."""
        inputs, input_schema, local_zone = self._files, self._schema, source.timezone or self._zone
        definitions = {name: expression for name, expression in source.columns.items() if name not in skipped}
        all_dtypes = [dtype for rows in inputs.values() for dtype in rows.schema.values()]
        has_naive = any(isinstance(dtype, pl.Datetime) and not dtype.time_zone for dtype in all_dtypes)
        for known in (False, True) if has_naive and local_zone != "UTC" else (False,):
            labelled = {}
            for file_id, rows in inputs.items():
                label = self._labels[file_id]
                constants = {} if FILENAME in input_schema else {FILENAME: self.filenames[file_id]}
                with prefix_errors(label):
                    labelled[label] = computed.add_columns(
                        rows, definitions, input_schema, constants, local_zone, known=known
                    )
                _check_column_names(list(labelled[label].columns), label)
            self._schema, labelled = schemas.unify_schemas(labelled, stored_schema, self._zone)
            self._later_files = dict(zip(inputs, labelled.values(), strict=True))
            if not known:
                self._files = self._later_files

    @property
    def is_single_batch(self) -> bool:
        return self.count_batches(self.input_row_count) == 1

    def count_batches(self, row_count: int) -> int:
        """Returns the number of batches that `row_count` rows of this load's average size would fill."""
        return max(-(-row_count * self._row_bytes // self.spill_file.batch_bytes), 1)

    def iter_batches(self, now: int, carried: Mapping[int, ChunkedFrame] | None = None) -> Iterator[pl.DataFrame]:
        """Yields the rows that `where=` keeps, in order and in at least one frame. Can be called once.

        `carried` has the bookkeeping columns of each file's rows, when they come from an earlier archive.
        Raises a DataError after the last batch if a key, known time or event time is null.
        """
        null_counts = Counter[str]()
        null_examples: dict[str, pl.DataFrame] = {}
        for chunk_indices in self._plan_batches():
            carried_times = pl.concat(_read_chunks(carried, chunk_indices).values()) if carried else None
            frame = self._transform_batch(chunk_indices, now, carried_times)
            for role, is_null in _build_null_checks(self.roles).items():
                null_count = frame.select(is_null.sum()).item()
                null_counts[role] += null_count
                examples = null_examples.setdefault(role, frame.clear())
                if null_count and examples.height < 5:
                    null_examples[role] = pl.concat([examples, frame.filter(is_null)]).head(5)
            if null_counts.total():
                continue
            if frame.height:
                declared = pl.col(DECLARED if carried else KNOWN_AT).to_physical()
                earliest, latest = frame.select(earliest=declared.min(), latest=declared.max()).row(0)
                self.declared_range = min(earliest, self.declared_range[0]), max(latest, self.declared_range[1])
            yield frame
        for role, null_count in null_counts.items():
            if null_count:
                raise DataError(
                    f"the {role} is null in {null_count:,} of {self.row_counts.total():,} rows. Fix them, or leave "
                    f"them out with where=.{self.format_examples(null_examples[role])}"
                )

    def format_examples(self, frame: pl.DataFrame) -> str:
        """Returns the first rows of `frame` as text for an error message, each with its file name."""
        examples = frame.head(5)
        files = pl.Series("(file)", [self.filenames.get(file_id) for file_id in examples[FILE_ID]], pl.String)
        own_values = examples.select(self.roles.own_columns)
        return duckdb_client.format_example_rows(
            own_values.insert_column(0, files) if files.str.len_bytes().sum() else own_values
        )

    def _plan_batches(self) -> Iterator[ChunkIndices]:
        """Yields, for each batch, the indices of its chunks in each file."""
        chunk_indices, height = dict[int, list[int]](), 0
        for file_id, rows in self._files.items():
            for chunk_index, length in enumerate(rows.chunk_lengths):
                if height and self.count_batches(height + length) > 1:
                    yield chunk_indices
                    chunk_indices, height = {}, 0
                chunk_indices.setdefault(file_id, []).append(chunk_index)
                height += length
        yield chunk_indices

    def _concat_files(self, batch: Batch, known: bool) -> pl.DataFrame:
        local_zone = self.roles.source.timezone
        frames = [
            schemas.cast_to_schema(
                times.convert_to_zone(frame, self._zone, naive_zone=local_zone, is_known_time=known, check=False),
                self._schema,
                self._labels[file_id],
            )
            for file_id, frame in batch.items()
        ]
        file_ids = np.repeat(np.array(list(batch), np.int32), [frame.height for frame in frames])
        return pl.concat(frames, rechunk=len(frames) > 20).with_columns(pl.Series(FILE_ID, file_ids))

    def _transform_batch(self, chunk_indices: ChunkIndices, now: int, carried: pl.DataFrame | None) -> pl.DataFrame:
        roles, source, zone = self.roles, self.roles.source, self._zone
        local_zone = source.timezone or zone
        frame = self._concat_files(_read_chunks(self._files, chunk_indices), known=False)
        # A local time that occurs twice is the later one wherever it makes a known time.
        may_be_ambiguous = (
            self.naive_columns and local_zone != "UTC" and (source.late or not isinstance(source.known_at, Known))
        )
        later = (
            self._concat_files(_read_chunks(self._later_files, chunk_indices), known=True)
            if may_be_ambiguous
            else frame
        )
        scope = frame
        if roles.reads_filename:
            filename = pl.col(FILE_ID).replace_strict(self.filenames, return_dtype=pl.String).alias(FILENAME)
            scope, later = frame.with_columns(filename), later.with_columns(filename)
        later = later.hstack(self._read_replaced_text(chunk_indices))
        if carried is not None:
            scope = scope.hstack(carried)
        if roles.has_commit_columns:
            chunks = _read_chunks(self._commits, chunk_indices).values() if self._commits else None
            commits = pl.concat(chunks) if chunks else commit_columns.restore_from_archive(scope)
            scope, later = scope.hstack(commits), later.hstack(commits)
        if source.where is not None:
            with prefix_errors("where="):
                is_kept = expressions.evaluate_condition(source.where, scope, zone)
            if roles.has_commit_columns and roles.is_message_log:
                is_kept |= scope[COMMIT_DELETED]
            scope, later = scope.filter(is_kept), later.filter(is_kept)

        added_columns = {DELETED: pl.lit(False), **self._compute_known_times(later, now)}
        if source.event_time is not None and not isinstance(source.event_time, Parent):
            with prefix_errors("event_time="):
                values = _evaluate_time(source.event_time, scope, local_zone)
                micros = times.to_instants(values, local_zone)
            if roles.event_time == EVENT_TIME_COLUMN:
                added_columns[EVENT_TIME_COLUMN] = values if values.dtype == pl.Date else times.to_series(micros, zone)
        if source.deleted is not None:
            with prefix_errors("deleted="):
                added_columns[DELETED] = expressions.evaluate_condition(source.deleted, scope, zone)
        if source.order_by is not None:
            with prefix_errors("order_by="):
                added_columns[RANK] = expressions.evaluate_in_zone(source.order_by, scope, zone)
        if roles.has_commit_columns:
            added_columns[DELETED] = pl.col(COMMIT_DELETED) | added_columns[DELETED]
            if roles.key:
                added_columns[RANK] = commit_columns.build_rank(added_columns.get(RANK), self._has_row_positions)
        for name, dtype in self._schema.items():
            if dtype.is_temporal():
                times.check_range(scope[name], local_zone)
        for name in roles.key:
            dtypes.check_key_precision(scope[name])
        frame = scope.select(*roles.own_columns, FILE_ID).hstack(scope.with_columns(**added_columns)[[*added_columns]])
        if carried is not None:
            frame = _add_carried_times(frame, scope, roles)
        runs = dict(frame[FILE_ID].rle().struct.unnest().select("value", "len").iter_rows())
        if not source.key:
            row_indices = [
                np.arange(self.row_counts[file_id], self.row_counts[file_id] + length)
                for file_id, length in runs.items()
            ]
            frame = frame.with_columns(
                pl.Series(FILE_ROW, np.concatenate(row_indices) if row_indices else [], pl.Int64)
            )
            if source.complete:  # copies are counted once they are together
                frame = frame.with_columns(pl.lit(0, pl.Int64).alias(COPY_INDEX))
        self.row_counts.update(runs)
        return frame

    def _compute_known_times(self, frame: pl.DataFrame, now: int) -> dict[str, pl.Series | pl.Expr]:
        """Returns `KNOWN_AT` and the late time columns for `frame`, and records which are all midnights."""
        roles, local_zone = self.roles, self.roles.source.timezone or self._zone
        declared = {KNOWN_AT: ("known_at=", roles.source.known_at)}
        declared |= {
            time: (f"late= {expressions.format_expression(known)}", known) for time, known in roles.late_times.items()
        }
        columns: dict[str, pl.Series | pl.Expr] = {}
        for name, (option, known) in declared.items():
            if known is Known.ON_COMMIT:
                columns[name] = frame[COMMIT_TIME]
                continue
            if isinstance(known, Known | Parent):
                columns[name] = pl.lit(now if known is Known.ON_LOAD else times.BEGINNING).cast(
                    pl.Datetime("us", "UTC")
                )
                continue
            assert known is not None
            with prefix_errors(option):
                values = _evaluate_time(known, frame, local_zone)
                columns[name] = column = times.to_series(
                    times.to_instants(values, local_zone, is_known_time=True), self._zone
                )
            if isinstance(values.dtype, pl.Datetime) and values.null_count() < len(values):
                zones = self.midnight_zones.get(option, {local_zone, *self._find_written_zones(known, frame.schema)})
                self.midnight_zones[option] = {zone for zone in zones if _is_all_midnight(column, zone)}
                input_names = roles.expand_inputs(expressions.get_referenced_columns(known, frame.schema))
                self.is_offset_midnight[option] = self.is_offset_midnight.get(option, True) and (
                    self._offset_midnights.are_all_midnight(column, input_names)
                    or self._is_midnight_in_named_zone(column, known, input_names, frame)
                )
        for name, groups in roles.combined_late_times.items():
            earliest = [pl.min_horizontal(pl.lit(columns[time]) for time in group) for group in groups]
            are_known = pl.all_horizontal(time.is_not_null() for time in earliest)
            columns[name] = pl.when(are_known).then(pl.max_horizontal(earliest))
        return columns

    def _read_replaced_text(self, chunk_indices: ChunkIndices) -> list[pl.Series]:
        """Returns the input text of each timestamp column that `columns=` replaces, named with `_INPUT_PREFIX`."""
        columns = []
        for name in self.roles.source.columns:
            if self.computed_columns[name] and isinstance(self._schema[name], pl.Datetime):
                chunks = [
                    _read_text_chunk(self._input_files[file_id], name, index)
                    for file_id, indices in chunk_indices.items()
                    for index in indices
                ]
                columns.append(pl.concat(chunks).alias(_INPUT_PREFIX + name))
        return columns

    def _is_midnight_in_named_zone(
        self, timestamps: pl.Series, expression: Expression, input_names: set[str], frame: pl.DataFrame
    ) -> bool:
        """Returns whether `timestamps`, the values of `expression`, are midnights in zones that it names or parses."""
        definitions = [value for name, value in self.roles.source.columns.items() if name in input_names]
        if not expressions.resolve_column_name(expression, frame.columns):
            definitions.append(expression)
        if not definitions:
            return False
        names = {*input_names, *(_INPUT_PREFIX + name for name in input_names)}
        if any(FILENAME in str(definition).lower() for definition in definitions):
            names.add(FILENAME)
        return text_zones.are_all_midnight(timestamps, definitions, frame.select(FILE_ID, *names & set(frame.columns)))

    def _find_written_zones(self, expression: Expression, schema: pl.Schema) -> set[str]:
        """Returns the zones of the times that `expression` reads, in which a date would have become a midnight."""
        names = self.roles.expand_inputs(expressions.get_referenced_columns(expression, schema))
        zones = {self._written_zones[name] for name in names if name in self._written_zones}
        definitions = [expression, *(value for name, value in self.roles.source.columns.items() if name in names)]
        return zones | {"UTC" for definition in definitions if epochs.has_epoch(definition, schema)}


def _strip_epoch_zone(rows: ChunkedFrame, skipped: Collection[str]) -> ChunkedFrame:
    """Returns `rows` with INT96 columns as naive times, for a source that declares its own `timezone`."""
    return ChunkedFrame(
        column.map(lambda values: values.dt.replace_time_zone(None))
        if getattr(column.dtype, "time_zone", None) == times.EPOCH_ZONE and name not in skipped
        else column
        for name, column in rows.columns.items()
    )


def _read_chunks(files: Mapping[int, ChunkedFrame], chunk_indices: ChunkIndices) -> Batch:
    return {
        file_id: pl.concat([files[file_id].load_chunk(chunk_index) for chunk_index in indices])
        for file_id, indices in chunk_indices.items()
    }


def _read_text_chunk(rows: ChunkedFrame, name: str, index: int) -> pl.Series:
    """Returns chunk `index` of the column `name` if `rows` has it as text, and otherwise nulls."""
    if rows.schema.get(name) in (pl.String, pl.Categorical, pl.Enum):
        return rows.columns[name].load_chunk(index).cast(pl.String)
    return pl.repeat(None, rows.chunk_lengths[index], dtype=pl.String, eager=True)


def _check_column_names(columns: list[str], label: str) -> None:
    name_counts = Counter(column.lower() for column in columns)
    if not columns:
        raise DataError(f"{label} has no columns.")
    for column in columns:
        if not column or history.is_reserved(column):
            raise DataError(f"{label} has a column named '{column}', which is an empty or reserved name. Rename it.")
        if name_counts[column.lower()] > 1:
            raise DataError(f"{label} has two columns named '{column}', ignoring letter case. Rename one.")


def _add_carried_times(frame: pl.DataFrame, carried: pl.DataFrame, roles: ColumnRoles) -> pl.DataFrame:
    """Returns `frame` with the times in `carried` that no file has: those of loads, deferrals and corrections."""
    was_known, was_declared = carried[KNOWN_AT], carried[DECLARED]
    declared = was_known if roles.is_known_on_load else frame[KNOWN_AT].dt.convert_time_zone(was_known.dtype.time_zone)  # type: ignore[attr-defined]
    deferred_until = pl.when(was_known > was_declared).then(was_known)
    deferrals = [values for values in carried if values.name.startswith(DEFERRED_PREFIX)]
    known_at = pl.max_horizontal(declared, deferred_until).alias(KNOWN_AT)
    return frame.with_columns(known_at, declared.alias(DECLARED), carried[KNOWN_UNTIL], *deferrals)


def _evaluate_time(expression: Expression, frame: pl.DataFrame, local_zone: str) -> pl.Series:
    """Evaluates `expression` in the source's zone. In another zone, a cast to a date could give the previous day."""
    inputs = frame.select(expressions.get_referenced_columns(expression, frame.columns) or [FILE_ID])
    return expressions.evaluate(expression, times.convert_to_zone(inputs, local_zone, check=False), local_zone)


def _is_all_midnight(column: pl.Series, zone: str) -> bool:
    micros = column.to_physical().drop_nulls().to_numpy()
    return all((times.floor_to_day(sample, zone) == sample).all() for sample in (micros[:1000], micros))


def _build_null_checks(roles: ColumnRoles) -> dict[str, pl.Expr]:
    """Returns a null check for each column that must not be null, by the name of its role."""
    required = {f"key '{column}'": pl.col(column).is_null() for column in roles.key}
    required["known time"] = pl.col(KNOWN_AT).is_null()
    if roles.event_time and "event_time" not in roles.source.parents:
        required["event time"] = pl.col(roles.event_time).is_null() & ~pl.col(DELETED)
    return required
