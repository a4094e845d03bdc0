"""Restrictions: sets of key values that limit a derivation to some rows, and are pushed down through a plan."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from sqlglot import exp

from hitherto.core.sql_quoting import quote_literal
from hitherto.models.continuous.relations import Relation, format_list
from hitherto.models.continuous.session import CompileSession
from hitherto.models.sql import parser
from hitherto.models.sql.parser import Node, to_sql

# Types in which equal values are identical, given that a model with a collation is never restricted.
_KEY_TYPES = re.compile(r"BOOLEAN|\w+INT|U?INTEGER|DECIMAL\([\d, ]+\)|VARCHAR|BLOB|UUID|DATE|TIMESTAMP[\w ]*")
_MAX_KEY_NODES = 200  # substituting through a chain of projections can double an expression at each one


@dataclass(frozen=True)
class Restriction:
    """Selects the rows whose `keys` equal those of a row in `table`. With no keys, it selects all rows."""

    table: str
    keys: dict[str, Node]  # a column of `table` -> an expression over the restricted relation
    nullable_columns: Collection[str] = ()
    row_count: int = 0
    time_ranges: Mapping[str, str] = field(default_factory=dict)  # column -> `between` clause that its values satisfy

    def select_keys(self, columns: Collection[str]) -> "Restriction":
        """Returns a weaker restriction, with the keys that read only `columns`."""
        return replace(self, keys={name: key for name, key in self.keys.items() if reads_only(key, columns)})

    def substitute_columns(self, values: Mapping[str, Node]) -> "Restriction":
        """Returns this restriction over the input of a projection. Keys that read other columns are dropped."""

        def substitute_column(node: Node) -> Node:
            if not isinstance(node, exp.Column):
                return node
            value = values[node.name]
            return value.copy() if isinstance(value, exp.Column) else exp.paren(value)

        keys = {name: key.transform(substitute_column) for name, key in self.select_keys(values).keys.items()}
        return replace(self, keys={name: key for name, key in keys.items() if len(list(key.walk())) <= _MAX_KEY_NODES})

    def format_semi_join(self) -> str:
        """Returns the clause that applies this restriction to a `from` item. It is empty if there are no keys."""
        conditions = [
            f"({to_sql(key)}) {'is not distinct from' if name in self.nullable_columns else '='} {name}"
            for name, key in self.keys.items()
        ]
        # These redundant conditions let DuckDB skip the row groups of older rows.
        conditions += [
            f"({to_sql(key)}) {self.time_ranges[name]}" for name, key in self.keys.items() if name in self.time_ranges
        ]
        return f"semi join {self.table} on {' and '.join(conditions)}" if conditions else ""

    def filter_relation(self, session: CompileSession, relation: Relation) -> Relation:
        """Returns the versions of `relation` that this restriction selects."""
        if not self.keys:
            return relation
        return replace(relation, name=session.create_view(f"from {relation.name} {self.format_semi_join()}"))


ALL_ROWS = Restriction("", {})


def create_restriction(session: CompileSession, source: str, key_pairs: Iterable[tuple[Node, Node]]) -> Restriction:
    """Returns a restriction to the values that occur in the `from` item `source`.

    Each of `key_pairs` has an expression over `source`, and the one over the restricted relation that must equal it.
    """
    pairs = {f"_ht_restriction_{index}": pair for index, pair in enumerate(key_pairs)}
    if not pairs:
        return ALL_ROWS
    items = {name: f"{to_sql(value)} as {name}" for name, (value, _) in pairs.items()}
    column_types = session.get_column_types(f"select {format_list(*items.values())} from {source}")
    keys = {name: key for name, (_, key) in pairs.items() if is_key_type(column_types[name])}
    if not keys:
        return ALL_ROWS
    table = session.create_table(f"select distinct {format_list(*(items[name] for name in keys))} from {source}")
    counts = format_list("count(*)", *(f"count({name})" for name in keys))
    time_columns = [name for name in keys if column_types[name].startswith(("DATE", "TIMESTAMP"))]
    bounds = format_list(*(_build_bounds_sql(name, column_types[name]) for name in time_columns))
    (row_count, *value_counts), all_bounds = session.fetch_scalar(f"select row([{counts}], [{bounds}]) from {table}")
    nullable_columns = [name for name, count in zip(keys, value_counts, strict=True) if count < row_count]
    time_ranges = {
        name: "between {} and {}".format(*_format_literals(values, column_types[name]))
        for name, values in zip(time_columns, all_bounds, strict=True)
        if row_count and name not in nullable_columns
    }
    return Restriction(table, keys, nullable_columns, row_count, time_ranges)


def fetch_range_literals(session: CompileSession, table: str, column: str, sql_type: str) -> list[str]:
    """Returns the minimum and the maximum of a date or timestamp `column` that has a value, as SQL literals."""
    return _format_literals(
        session.fetch_scalar(f"select {_build_bounds_sql(column, sql_type)} from {table}"), sql_type
    )


def _build_bounds_sql(column: str, sql_type: str) -> str:
    """Returns SQL for a list of the minimum and the maximum of a date or timestamp `column`, as text."""
    # In UTC, since the text of a historical offset may lose its seconds.
    template = "timezone('UTC', {})::varchar || '+00'" if sql_type.endswith("TIME ZONE") else "{}::varchar"
    return f"[{format_list(template.format(f'min({column})'), template.format(f'max({column})'))}]"


def _format_literals(values: list[str], sql_type: str) -> list[str]:
    return [f"{quote_literal(value)}::{sql_type}" for value in values]


def restrict_to_values(session: CompileSession, source: str, keys: Iterable[Node]) -> Restriction:
    """Returns a restriction to the values that the expressions `keys` have in the `from` item `source`."""
    return create_restriction(session, source, [(key, key) for key in keys])


def is_key_type(sql_type: str) -> bool:
    """Returns whether a restriction can have a key of `sql_type`."""
    return bool(_KEY_TYPES.fullmatch(sql_type))


def reads_only(node: Node, columns: Collection[str]) -> bool:
    """Returns whether `node` is a scalar function of one or more of `columns`, and of nothing else."""
    names = parser.list_column_names(node)
    return bool(names) and all(name in columns for name in names) and not parser.has_unnest(node)
