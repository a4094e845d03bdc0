"""Compiles a continuous model: computes the history of its query from the histories of its inputs.

The SQL is parsed, rewritten by `TREE_PASSES`, translated into the operators of plan.py, and compiled by one rule for
each operator. The resulting versions are then stored, coalesced and checked.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from sqlglot import exp

from hitherto.core import duckdb_client
from hitherto.core.history import FOREVER, KNOWN_AT, KNOWN_UNTIL
from hitherto.core.sql_quoting import quote_identifier
from hitherto.errors import DataError, DeclarationError
from hitherto.models import output_schema
from hitherto.models.continuous import intervals
from hitherto.models.continuous.plan import Operator, compile_plan, is_binder_error
from hitherto.models.continuous.planner import plan_query
from hitherto.models.continuous.predicate_pushdown import push_down_predicates
from hitherto.models.continuous.relations import INTERVAL_COLUMNS, Relation, format_list, format_window_spec
from hitherto.models.continuous.session import CompileSession
from hitherto.models.sql import parser
from hitherto.models.sql.passes import flatten_joins, reject_unsupported_syntax
from hitherto.models.sql.rewrites import rewrite_constructs
from hitherto.project.declarations.models import Model
from hitherto.storage.metadata import TableMetadata
from hitherto.storage.reader import WarehouseReader

TREE_PASSES = (
    flatten_joins,
    rewrite_constructs,
    reject_unsupported_syntax,
    push_down_predicates,
)


def store_history(reader: WarehouseReader, table: TableMetadata, model: Model) -> TableMetadata:
    """Stores the history of `model` as the rows of `table`. Returns `table` with its columns, key and event time.

    Raises `DeclarationError` for an unsupported query, and `DataError` for a duplicate key or a null event time.
    """
    column_types = output_schema.describe_model(reader, model)
    with _compile_model(reader, model) as (session, relation):
        compiled_columns = session.get_column_types(f"select {format_list(relation.columns)} from {relation.name}")
        if len(compiled_columns) != len(column_types):
            raise parser.make_unsupported_error("a select list item that produces several columns")
        lineage = relation.lineage
        hidden_columns = []
        if lineage:
            table = lineage.inherit_metadata(table, dict(zip(relation.columns, column_types, strict=True)))
            hidden_columns = lineage.list_stored_hidden_columns(table)
        table = output_schema.resolve_schema(table, model, column_types, inherits=lineage is not None)
        query = build_output_query(relation, column_types, hidden_columns)
        session.execute_statement(f"create table {table.stored_table} as {query}")
        if not lineage:
            if relation.has_ends:
                intervals.coalesce_versions(session, table.stored_table, list(column_types))
            session.check_row_count(session.count_rows(table.stored_table), "it", is_final=True)
        if table.key and (model.key or not lineage):  # an inherited key is already unique
            check_unique_key(session, table, table.stored_table)
        check_event_times(session, table, table.stored_table)
        return replace(table, state=table.state | {"statements": session.statements})


def build_output_query(relation: Relation, column_types: Mapping[str, str], hidden_columns: list[str]) -> str:
    """Returns a query for the versions of `relation` as they are stored, with the names and types `column_types`."""
    casts = [
        f"{quote_identifier(column)}::{sql_type} as {quote_identifier(name)}"
        for column, (name, sql_type) in zip(relation.columns, column_types.items(), strict=True)
    ]
    return f"select {format_list(*casts, hidden_columns, INTERVAL_COLUMNS)} from {relation.name}"


def inherit_row_wise_metadata(
    reader: WarehouseReader, table: TableMetadata, model: Model, columns: list[str]
) -> TableMetadata | None:
    """Returns `table` with the key and event time of the model's one input, where its `columns` include them.

    Returns None unless `model` is row-wise. This is for a scheduled model, which stores no hidden columns.
    """
    try:
        if len(model.refs) != 1 or _combines_rows(parser.parse_query(model.sql)):
            return None
        with _compile_model(reader, model) as (_, relation):
            if relation.lineage is None:
                return None
    except DeclarationError:  # a scheduled model may use syntax that the compiler does not support
        return None
    table = relation.lineage.inherit_metadata(table, dict(zip(relation.columns, columns, strict=True)))
    event_time = table.event_time if table.event_time in columns else None
    return replace(table, identity=table.key, event_time=event_time, late_columns={}, version_time_column=KNOWN_AT)


def _combines_rows(tree: parser.Node) -> bool:
    return any(isinstance(node, exp.Join | exp.Group | exp.Window) or parser.is_aggregate(node) for node in tree.walk())


def plan_model(reader: WarehouseReader, model: Model) -> Operator:
    """Returns the logical plan of `model`, which depends on the columns of its inputs and not on their rows."""
    tree = parser.parse_query(model.sql)
    for apply_pass in TREE_PASSES:
        apply_pass(tree)
    with open_session(reader, model) as session, _report_binder_errors():
        return plan_query(session, tree, {}, is_final=True)


@contextmanager
def open_session(reader: WarehouseReader, model: Model) -> Iterator[CompileSession]:
    """Yields a session for `model`, whose temporary relations exist until the block exits."""
    with output_schema.create_model_cursor(reader) as connection:
        yield CompileSession(reader, connection, sum(reader.tables[name].version_count for name in model.refs))


@contextmanager
def _compile_model(reader: WarehouseReader, model: Model) -> Iterator[tuple[CompileSession, Relation]]:
    """Yields a session and the history of `model`, which exists until the block exits."""
    root = plan_model(reader, model)
    with open_session(reader, model) as session:
        with _report_binder_errors():
            relation = compile_plan(session, root)
        yield session, relation


@contextmanager
def _report_binder_errors() -> Iterator[None]:
    try:
        yield
    except DeclarationError as error:
        if is_binder_error(error):  # the original query binds, so it has a construct that no rule covers
            raise parser.make_unsupported_error(f"this query ({str(error).splitlines()[0]})") from error
        raise


def check_event_times(session: CompileSession, table: TableMetadata, versions: str) -> None:
    """Raises `DataError` if a row of `versions`, a relation with the columns of `table`, has a null event time."""
    if table.event_time in table.columns:
        null_times = f"{versions} where {quote_identifier(table.event_time)} is null"
        if session.count_rows(null_times):
            output_schema.check_null_event_times(table, session.fetch_frame(f"from {null_times} limit 5"))


def check_unique_key(session: CompileSession, table: TableMetadata, versions: str) -> None:
    """Raises `DataError` if two rows of the relation `versions` have the same key of `table` at one cutoff."""
    key = format_list(table.key)
    current_keys = f"(select {key} from {versions} where {KNOWN_UNTIL} = {FOREVER})"
    current_count = session.count_rows(current_keys)
    if current_count * 4 * session.estimate_row_bytes(current_keys) <= session.context.memory.batch_bytes:
        distinct_count = session.fetch_frame(f"from {current_keys}").n_unique()  # faster than DuckDB
    else:
        distinct_count = session.count_rows(f"(select distinct * from {current_keys})")
    row_filter = "true"
    if distinct_count == current_count:  # only a key with an ended version can then have an overlap
        row_filter = f"hash({key}) in (select hash({key}) from {versions} where {KNOWN_UNTIL} < {FOREVER})"
    check_overlapping_keys(session, table, f"(from {versions} where {row_filter})")


def check_overlapping_keys(session: CompileSession, table: TableMetadata, versions: str) -> None:
    """Like `check_unique_key`, in one statement that sorts all of `versions`."""
    key = format_list(table.key)
    window = format_window_spec(key, KNOWN_AT)
    duplicates = session.fetch_frame(f"""
        select {format_list(table.columns, KNOWN_AT)} from {versions}
        qualify lag({KNOWN_UNTIL}) over ({window}) > {KNOWN_AT} or lead({KNOWN_AT}) over ({window}) < {KNOWN_UNTIL}
        order by {key}, {KNOWN_AT} limit 4
    """)
    if duplicates.height:
        raise DataError(
            output_schema.format_duplicate_key_message(table) + duckdb_client.format_example_rows(duplicates)
        )
