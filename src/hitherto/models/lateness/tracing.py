"""Traces `late` columns from the sources to a model. It reads only declarations, and stores nothing."""

from contextlib import suppress
from dataclasses import dataclass

import polars as pl
from sqlglot import exp

from hitherto.core import expressions
from hitherto.core.history import KNOWN_AT
from hitherto.core.sql_quoting import quote_identifier
from hitherto.errors import DeclarationError
from hitherto.models.lateness.columns import UNTRACEABLE, Lateness
from hitherto.models.lateness.queries import FlaggedRelation, add_flags, build_flag_items, refer_to_flags
from hitherto.models.sql import parser
from hitherto.project.declarations.models import Model, format_table_reference
from hitherto.project.declarations.views import FeatureView
from hitherto.project.project import Project
from hitherto.storage.database import CATALOG
from hitherto.storage.metadata import TableMetadata
from hitherto.storage.reader import WarehouseReader

# With these, a query can read a column without naming it.
_IMPLICIT_READS = exp.Star, exp.Columns, exp.PositionalColumn, exp.Pivot, exp.Summarize


@dataclass(frozen=True)
class TracedTable:
    """A table's late columns. If any is traced, `query` gives its rows with their flags."""

    relation: FlaggedRelation
    query: str = ""  # of a source, over its versions; of a model, over the flagged copies of its inputs


def get_flagged_name(name: str) -> str:
    """Returns the name of the copy of table `name` that has flags. No declaration can have it."""
    return f"flagged:{name}"


def trace_tables(project: Project, reader: WarehouseReader, name: str) -> dict[str, TracedTable]:
    """Returns the traces of table `name` and its ancestors, in dependency order."""
    traced: dict[str, TracedTable] = {}
    for declaration in project.resolve_tables([name]):
        table = reader.tables[declaration.name]
        if isinstance(declaration, Model):
            inputs = {parent: traced[parent].relation for parent in declaration.inputs}
            traced[table.name] = _trace_model(declaration, table, inputs)
        else:
            columns = dict.fromkeys(table.columns, Lateness())
            for column, late_times in table.late_columns.items():
                columns[column] = Lateness(
                    tuple(f"({quote_identifier(time)} <= {KNOWN_AT}) is not true" for time in late_times)
                )
            query = f"select {', '.join(['*', *build_flag_items(columns)])} from {CATALOG}.{table.versions_view}"
            traced[table.name] = _make_traced_table(table, columns, query=query)
    return traced


def _make_traced_table(
    table: TableMetadata, columns: dict[str, Lateness], has_late_rows: bool = False, query: str = ""
) -> TracedTable:
    has_flags = any(lateness.is_traced for lateness in columns.values())
    name = get_flagged_name(table.name) if has_flags else table.name
    relation = FlaggedRelation(format_table_reference(name), refer_to_flags(columns), has_late_rows)
    return TracedTable(relation, query if has_flags else "")


def _trace_model(model: Model, table: TableMetadata, inputs: dict[str, FlaggedRelation]) -> TracedTable:
    late_names = {name.lower() for parent in inputs.values() for name, late in parent.columns.items() if late}
    has_late_rows = any(parent.has_late_rows for parent in inputs.values())
    columns = dict.fromkeys(table.columns, Lateness())
    if not late_names and not has_late_rows:
        return _make_traced_table(table, columns)
    if model.view and not has_late_rows:
        return _trace_view(model.view, table, inputs[model.view.inputs[0]])
    if model.sql:
        with suppress(DeclarationError):  # raised for a construct that has no rule
            query, result = add_flags(model.sql, list(columns), {name.lower(): rows for name, rows in inputs.items()})
            columns = result.columns
            if table.is_windowed:  # it has no history to hold flags
                columns = {name: UNTRACEABLE if late else late for name, late in columns.items()}
            return _make_traced_table(table, columns, result.has_late_rows, query)
        with suppress(DeclarationError):
            if not has_late_rows and not _may_read_columns(model.sql, late_names):
                return _make_traced_table(table, columns)
    return _make_traced_table(table, dict.fromkeys(columns, UNTRACEABLE), has_late_rows=True)


def _trace_view(view: FeatureView, table: TableMetadata, source: FlaggedRelation) -> TracedTable:
    """Traces a stored feature view. It has no query to rewrite, so a feature over a late column is untraceable."""

    def reads_late_column(*options: object) -> bool:
        return any(
            source.columns[name]
            for option in options
            if isinstance(option, str | pl.Expr)
            for name in expressions.get_referenced_columns(option, source.columns)
        )

    has_late_entity = reads_late_column(*view.entity)
    columns = dict.fromkeys(table.columns, UNTRACEABLE if has_late_entity else Lateness())
    for name, feature in view.features.items():
        if reads_late_column(feature.x, *expressions.list_operands(feature.where)):
            columns[name] = UNTRACEABLE
    return _make_traced_table(table, columns, has_late_entity)


def _may_read_columns(query: str, names: set[str]) -> bool:
    """Returns False only if `query` names every column that it reads, and none is among the lower-case `names`."""
    tree = parser.parse_query(query)
    tables = {node.name.lower() for node in tree.find_all(exp.Table, exp.TableAlias)}
    return (
        tree.find(*_IMPLICIT_READS) is not None
        or any(identifier.name.lower() in names for identifier in tree.find_all(exp.Identifier))
        or any(column.name.lower() in tables for column in tree.find_all(exp.Column))  # a whole row
        or any(table.alias_column_names for table in tree.find_all(exp.Table))
        or any(join.text("method").lower() == "natural" for join in tree.find_all(exp.Join))
    )
