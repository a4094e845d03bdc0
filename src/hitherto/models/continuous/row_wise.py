"""The rules for scan, filter and projection, which leave each version's interval unchanged."""

from collections.abc import Mapping
from dataclasses import replace

from hitherto.core import times
from hitherto.core.history import BEGINNING, EVENT_TIME_COLUMN, FOREVER, KNOWN_AT, KNOWN_UNTIL, ROW_ID, is_reserved
from hitherto.core.sql_quoting import quote_identifier
from hitherto.models.continuous.lineage import Lineage, get_key_copy_name
from hitherto.models.continuous.relations import INTERVAL_COLUMNS, Relation, format_list
from hitherto.models.continuous.session import CompileSession
from hitherto.models.sql import parser
from hitherto.models.sql.parser import Node, to_sql
from hitherto.storage.metadata import TableMetadata


def compile_scan(session: CompileSession, table: TableMetadata) -> Relation:
    """Returns the versions of `table`, with hidden copies of its identity columns and event time."""
    not_carried = {KNOWN_AT, KNOWN_UNTIL, ROW_ID, EVENT_TIME_COLUMN, *table.identity}
    stored_columns = session.get_view_types(table.versions_view)
    hidden_sources = {name: name for name in stored_columns if is_reserved(name) and name not in not_carried}
    hidden_sources |= {get_key_copy_name(index): name for index, name in enumerate(table.identity)}
    if table.event_time:
        hidden_sources[EVENT_TIME_COLUMN] = table.event_time
    columns = list(table.columns)
    copies = [f"{quote_identifier(source)} as {name}" for name, source in hidden_sources.items()]
    view = session.create_view(f"select {format_list(columns, *copies, INTERVAL_COLUMNS)} from {table.versions_view}")
    lineage = Lineage(table, {name: name for name in columns}, {name: {name} for name in columns}, list(hidden_sources))
    is_static = not table.has_ended_versions and table.last_known == times.BEGINNING
    return Relation(view, columns, table.has_ended_versions, is_static, lineage)


def compile_constant(session: CompileSession, query: str | None) -> Relation:
    """Returns the rows of a `query` that reads no table, visible at every cutoff. None gives one row of no columns."""
    interval = f"{BEGINNING} as {KNOWN_AT}, {FOREVER} as {KNOWN_UNTIL}"
    if query is None:
        return Relation(session.create_view(f"select {interval}"), [], has_ends=False, is_static=True)
    columns = list(session.get_column_types(f"from ({query})"))
    view = session.create_view(f"select {format_list(columns, interval)} from ({query}) as t({format_list(columns)})")
    return Relation(view, columns, has_ends=False, is_static=True)


def compile_filter(session: CompileSession, relation: Relation, conditions: list[Node]) -> Relation:
    """Returns the versions of `relation` that satisfy all `conditions`."""
    if not conditions:
        return relation
    view = session.create_view(f"from {relation.name} where {parser.format_conjunction(conditions)}")
    return replace(relation, name=view)


def compile_projection(session: CompileSession, relation: Relation, outputs: Mapping[str, Node]) -> Relation:
    """Returns the expressions `outputs` over each version of `relation`. An `unnest` ends the lineage."""
    unnested_outputs = [node for node in outputs.values() if parser.has_unnest(node)]
    for node in unnested_outputs:
        if len(session.get_column_types(f"select {to_sql(node)} from {relation.name}")) > 1:
            raise parser.make_unsupported_error("`unnest` of a struct (try naming its fields)")
    lineage = relation.lineage.apply_projection(outputs) if relation.lineage and not unnested_outputs else None
    values = [f"{to_sql(node)} as {quote_identifier(name)}" for name, node in outputs.items()]
    select_list = format_list(*values, lineage.hidden_columns if lineage else [], INTERVAL_COLUMNS)
    view = session.create_view(f"select {select_list} from {relation.name}")
    return replace(relation, name=view, columns=list(outputs), lineage=lineage)
