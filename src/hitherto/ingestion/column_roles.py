"""The role of each column in a source's archive."""

from collections.abc import Collection, Mapping

import polars as pl

from hitherto.core import expressions
from hitherto.core.expressions import Expression
from hitherto.core.history import EVENT_TIME_COLUMN, KNOWN_AT
from hitherto.core.sql_quoting import build_equality_sql, quote_identifier
from hitherto.errors import DeclarationError, create_not_found_error, prefix_errors
from hitherto.ingestion import computed, late_columns
from hitherto.project.declarations.external_tables import ExternalTable
from hitherto.project.declarations.parents import Parent
from hitherto.project.declarations.sources import Known, Source

FILENAME = "filename"

DELETED = "_ht_deleted"
RANK = "_ht_rank"  # the value of `order_by`, the position in a log, or a struct of both
FILE_ID = "_ht_part"  # the `FileVersion.id` of the row's file; null for a deletion that a publication implies
FILE_ROW = "_ht_row"  # a keyless row's index in its `FileVersion`
COPY_INDEX = "_ht_copy"  # distinguishes the identical rows of one keyless publication
LOAD_INDEX = "_ht_index"  # a row's index in its load, while the load is out of order
POSITION = "_ht_position"  # a keyless row's index in the whole source
DEFERRED_PREFIX = "_ht_deferred_"  # before a late column's name: the time until which its value is deferred
STATED_AT = "_ht_stated_at"
REPEATED_AT = "_ht_repeated_at"  # the original known time of a repeat that a filled-in late value has deferred


class ColumnRoles:
    """A source's declaration, resolved against its schema.

    Attributes:
        own_columns: The source's columns, without bookkeeping columns.
        late_times: The expression of each late time column.
        late: For each late column, the time columns whose minimum is its known time.
        combined_late_times: Time columns that are the maximum, over groups of `late_times`, of each group's minimum.
        known_only_columns: The columns that only `known_at=` reads.
        content_columns: The columns in which a row must equal its fact's previous version to be a repeat.
    """

    def __init__(self, source: Source, schema: Mapping[str, pl.DataType]) -> None:
        self.source = source
        self.own_columns = list(schema)
        self._input_paths = computed.get_input_paths(source, schema)
        self.key = [self._resolve_column(name, "key") for name in source.key]
        self.event_time = None
        if isinstance(source.event_time, Parent):
            self.event_time = EVENT_TIME_COLUMN
        elif source.event_time is not None:
            self.event_time = expressions.resolve_column_name(source.event_time, self.own_columns) or EVENT_TIME_COLUMN
        in_known_at = self._find_read_columns(source.known_at, "known_at")
        in_event_time = self._find_read_columns(source.event_time, "event_time")

        self.late_times: dict[str, Expression] = {}
        self.late: dict[str, list[str]] = {}
        self.combined_late_times: dict[str, list[list[str]]] = {}
        declared_late = {self._resolve_column(name, "late"): known_at for name, known_at in source.late.items()}
        in_late = self._add_late_columns(declared_late, in_known_at | in_event_time)
        if source.columns and declared_late:
            self._propagate_late_times(declared_late, in_known_at | in_event_time, schema)

        known_at_inputs = self.expand_inputs(in_known_at)
        in_content = {*self.key, *in_event_time, *in_late, *self.late}
        in_content |= self._find_read_columns(source.deleted, "deleted")
        in_content |= self._find_read_columns(source.order_by, "order_by")
        in_content |= self._input_paths.keys() - known_at_inputs
        self.known_only_columns = sorted(known_at_inputs - self.expand_inputs(in_content))
        self.content_columns = [column for column in self.own_columns if column not in self.known_only_columns]
        if self.event_time == EVENT_TIME_COLUMN:
            self.content_columns.append(EVENT_TIME_COLUMN)

    def expand_inputs(self, columns: Collection[str]) -> set[str]:
        """Returns `columns` and every column that they are computed from."""
        result = set(columns)
        for column in reversed(self._input_paths):
            if column in result:
                result |= {path[0] for path in self._input_paths[column]}
        return result

    @property
    def is_known_on_load(self) -> bool:
        return self.source.known_at is Known.ON_LOAD

    @property
    def is_known_on_commit(self) -> bool:
        return self.source.known_at is Known.ON_COMMIT

    @property
    def is_message_log(self) -> bool:
        return isinstance(self.source.read, ExternalTable) and self.source.read.is_message_log

    @property
    def has_commit_columns(self) -> bool:
        """Whether the connector gives each row its position in a log, and whether it is a deletion."""
        return self.is_known_on_commit or (self.is_known_on_load and self.is_message_log)

    @property
    def has_rank(self) -> bool:
        """Whether `RANK` orders the rows with one key and known time."""
        return self.source.order_by is not None or (self.has_commit_columns and bool(self.key))

    @property
    def reads_filename(self) -> bool:
        """Whether an expression may read the name of a row's file."""
        if expressions.resolve_column_name(FILENAME, self.own_columns):
            return False
        source = self.source
        options = [source.where, source.known_at, source.event_time, source.deleted, source.order_by]
        options += [*source.late.values(), *source.columns.values()]
        return any(FILENAME in str(expression).lower() for expression in options)

    @property
    def publication_columns(self) -> list[str]:
        """The columns in which a publication differs from the previous one even if it repeats its rows."""
        return [FILE_ID, *self.known_only_columns]

    @property
    def fixed_columns(self) -> list[str]:
        """The columns in which two copies of one row agree, whatever late values each has."""
        columns = self.content_columns if self.source.complete else self.own_columns
        return [column for column in columns if column not in self.late]

    @property
    def fact_columns(self) -> list[str]:
        """The columns that identify a fact across versions. In a keyless publication, any change makes a new fact."""
        if self.source.complete and not self.key:
            return [*self.fixed_columns, COPY_INDEX]
        return self.key

    @property
    def partition_columns(self) -> list[str]:
        """The columns in which all rows of a fact agree."""
        return self.key or self.fixed_columns

    def build_late_time_sql(self, column: str, row: str = "") -> str:
        """Returns SQL for the known time of the late `column` in the table alias `row`; null means never."""
        prefix = f"{row}." if row else ""
        return f"least({', '.join(prefix + time_column for time_column in self.late[column])})"

    def build_is_pending_sql(self, column: str, row: str) -> str:
        """Returns the SQL condition that `row` lacks the value of the late `column`, or its known time."""
        return f"({row}.{quote_identifier(column)} is null or {self.build_late_time_sql(column, row)} is null)"

    def build_fills_sql(self, column: str, row: str, other: str) -> str:
        """Returns the SQL condition that `row` has the value of the late `column` and `other` lacks it."""
        return f"{self.build_is_pending_sql(column, other)} and not {self.build_is_pending_sql(column, row)}"

    def build_covers_sql(self, row: str, other: str) -> str:
        """Returns the SQL condition that `row` equals `other`, apart from late values that `other` lacks."""
        conditions = [build_equality_sql([*self.fixed_columns, DELETED], row, other)]
        for column in self.late:
            has_same_value = (
                f"{build_equality_sql([column], row, other)} and not {self.build_is_pending_sql(column, row)}"
            )
            conditions.append(f"({self.build_is_pending_sql(column, other)} or ({has_same_value}))")
        return f"({' and '.join(conditions)})"

    def build_fill_time_sql(self, row: str, other: str) -> str:
        """Returns SQL for the earliest known time of the late values that `row` has and `other` lacks."""
        fill_times = [
            f"case when {self.build_fills_sql(column, row, other)} then {self.build_late_time_sql(column, row)} end"
            for column in self.late
        ]
        return f"greatest({row}.{KNOWN_AT}, least({', '.join(fill_times) or 'null::timestamptz'}))"

    def build_pending_count_sql(self, row: str) -> str:
        """Returns SQL for the number of late values that `row` lacks."""
        return " + ".join(f"{self.build_is_pending_sql(column, row)}::int" for column in self.late) or "0::int"

    def _add_late_columns(self, declared_late: Mapping[str, Expression], in_times: set[str]) -> set[str]:
        """Fills `late` and `late_times`, and returns the columns that the expressions of `declared_late` read."""
        in_late: set[str] = set()
        for column, known_at in declared_late.items():
            if column in in_times:
                raise DeclarationError(f"late=: '{column}' cannot be late, since known_at= or event_time= needs it.")
            description = expressions.serialize_expression(known_at)
            equal_times = (
                name for name, e in self.late_times.items() if expressions.serialize_expression(e) == description
            )
            time_column = next(equal_times, f"_ht_late_{len(self.late_times)}")
            self.late_times[time_column] = known_at
            self.late[column] = [time_column]
            read_columns = self._find_read_columns(known_at, "late")
            in_late |= read_columns
            for other in sorted(read_columns - {*self.key, *in_times, *declared_late}):
                self.late[other] = sorted({*self.late.get(other, []), time_column})
        return in_late

    def _propagate_late_times(
        self, declared_late: Collection[str], in_times: set[str], schema: Mapping[str, pl.DataType]
    ) -> None:
        if conflicts := self.expand_inputs({*self.key, *in_times}) & set(declared_late):
            raise DeclarationError(
                f"late=: '{min(conflicts)}' cannot be late, since key=, known_at= or event_time= needs a column "
                "that is computed from it."
            )
        # A struct or a JSON text may hold a late value beside the time that known_at= or event_time= reads from it.
        scalars = {column for column in in_times if schema[column].is_numeric() or schema[column].is_temporal()}
        visible = {*self.key, *scalars}
        conditions = late_columns.propagate_late_times(self.late, declared_late, self._input_paths, visible)
        for column, condition in sorted(conditions.items()):
            groups = sorted(map(sorted, condition))
            if len(groups) == 1:
                self.late[column] = groups[0]
                continue
            suffix = "_and_".join("_or_".join(group) for group in groups).replace("_ht_late_", "")
            self.combined_late_times[f"_ht_late_{suffix}"] = groups
            self.late[column] = [f"_ht_late_{suffix}"]

    def _resolve_column(self, name: str, option: str) -> str:
        with prefix_errors(f"{option}="):
            if column := expressions.resolve_column_name(name, self.own_columns):
                return column
            raise create_not_found_error("column", name, self.own_columns)

    def _find_read_columns(self, expression: Expression | Known | Parent | None, option: str) -> set[str]:
        if expression is None or isinstance(expression, Known | Parent):
            return set()
        with prefix_errors(f"{option}="):
            return set(expressions.get_referenced_columns(expression, [*self.own_columns, FILENAME])) & set(
                self.own_columns
            )
