"""The connection on which a continuous model is compiled, with its temporary relations and size limits."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import polars as pl

from hitherto.core import duckdb_client
from hitherto.core.memory import MB, MemoryBudget, compute_batch_size
from hitherto.core.row_sizes import estimate_query_row_bytes
from hitherto.models.continuous.relations import Relation, format_list
from hitherto.models.sql import equality, parser
from hitherto.models.sql.parser import Node
from hitherto.storage.reader import WarehouseReader


class RowLimit(NamedTuple):
    """A row count that is `factor` times the size of an input, and at least `minimum`."""

    factor: int
    minimum: int

    def get_max_rows(self, input_row_count: int) -> int:
        return max(self.factor * input_row_count, self.minimum)


_FINAL_ROW_LIMIT = RowLimit(factor=20, minimum=1_000_000)
_INTERMEDIATE_ROW_LIMIT = RowLimit(factor=60, minimum=50_000_000)
_MAX_EXPANDED_VIEWS = 40

# Partition boundaries can change a float's last digit, so any memory setting above 1 GB uses those of 1 GB.
_MAX_PARTITION_BYTES = MemoryBudget(1000 * MB).batch_bytes
KERNEL_BYTES_PER_VERSION = 120  # in addition to the version's columns
_MAX_ROW_BYTES = 10_000  # rows are not measured if they would fit in memory at this size


class CompileSession:
    """Creates the temporary views and tables of one compilation, and records the statements in `statements`.

    A relation `is_final` if all its rows reach the model's stored history. Such a relation has a lower row limit.
    """

    def __init__(self, reader: WarehouseReader, connection: duckdb_client.Connection, input_version_count: int) -> None:
        self.reader = reader
        self.context = reader.context
        self.connection = connection
        self.statements: list[str] = []
        self.partition_bytes = min(self.context.memory.batch_bytes, _MAX_PARTITION_BYTES)  # for rows outside DuckDB
        self._input_version_count = input_version_count
        self._temporary_objects: list[str] = []  # "table <name>" or "view <name>"
        self._expanded_view_counts: dict[str, int] = {}  # how many views DuckDB expands to read each view

    def create_view(self, query: str) -> str:
        """Returns the name of a new temporary view of `query`."""
        name = self._create_object("view", query)
        input_names = re.findall(r"_ht_step_\d+", query)
        self._expanded_view_counts[name] = 1 + sum(self._expanded_view_counts.get(view, 0) for view in input_names)
        return name

    def create_table(self, query: str) -> str:
        """Returns the name of a new temporary table with the rows of `query`."""
        return self._create_object("table", query)

    def concatenate_queries(self, queries: Iterable[str]) -> str:
        """Returns the name of a new temporary table with the rows of all `queries`.

        Relations created while `queries` yields a query are dropped once it has run. Only the first is recorded.
        """
        name = f"_ht_gathered_{len(self.statements) + 1}"
        object_count = len(self._temporary_objects)
        recorded_count = None
        for query in queries:
            if recorded_count is None:
                self.execute_statement(f"create temp table {name} as {query}")
                recorded_count = len(self.statements)
            else:
                self.execute_statement(f"insert into {name} {query}")
                del self.statements[recorded_count:]
            while len(self._temporary_objects) > object_count:
                with duckdb_client.translate_errors():
                    self.connection.execute(f"drop {self._temporary_objects.pop()}")
        self._temporary_objects.append(f"table {name}")
        return name

    def materialize_if_nested(self, relation: Relation) -> Relation:
        """Stores `relation` if it expands to many views: their number doubles with each CTE that is read twice."""
        if self._expanded_view_counts.get(relation.name, 0) <= _MAX_EXPANDED_VIEWS:
            return relation
        return replace(relation, name=self.create_table(f"from {relation.name}"))

    def execute_statement(self, statement: str) -> None:
        self.statements.append(" ".join(line.strip() for line in statement.strip().splitlines()))
        with duckdb_client.translate_errors():
            self.connection.execute(statement).fetchall()

    def fetch_scalar(self, query: str) -> Any:
        with duckdb_client.translate_errors():
            return self.connection.execute(query).fetchall()[0][0]

    def fetch_frame(self, query: str) -> pl.DataFrame:
        return duckdb_client.fetch_frame(self.connection, query)

    def count_rows(self, from_item: str) -> int:
        return int(self.fetch_scalar(f"select count(*) from {from_item}"))

    def get_column_types(self, query: str) -> dict[str, str]:
        return duckdb_client.describe_query(self.connection, query)

    def get_view_types(self, view: str) -> dict[str, str]:
        """Returns the column types of a table's `versions_view`."""
        return self.get_column_types(f"from {view}")

    def get_expression_type(self, node: Node, from_item: str) -> str:
        return self.get_column_types(f"select {parser.to_sql(node)} as value from {from_item}")["value"]

    def has_collation(self, from_item: str, *nodes: Node) -> bool:
        """Returns whether a column of `from_item`, or one of the expressions `nodes` over it, may be collated."""
        select_list = format_list(*map(parser.to_sql, nodes)) or "*"
        return equality.has_collation(self.connection, f"select {select_list} from {from_item}")

    def estimate_row_bytes(self, from_item: str) -> int:
        return estimate_query_row_bytes(self.connection, f"from {from_item}")

    def get_partition_size(self, table: str, row_count: int) -> int:
        """Returns how many of the `row_count` versions in `table` to process outside DuckDB at a time."""
        if row_count * _MAX_ROW_BYTES <= self.partition_bytes:
            return max(row_count, 1)
        row_bytes = KERNEL_BYTES_PER_VERSION + 2 * self.estimate_row_bytes(table)
        return compute_batch_size(self.partition_bytes, row_bytes, row_count)

    def get_max_rows(self, is_final: bool) -> int:
        limit = _FINAL_ROW_LIMIT if is_final else _INTERMEDIATE_ROW_LIMIT
        return limit.get_max_rows(self._input_version_count)

    def check_row_count(self, row_count: int, operation: str, is_final: bool) -> None:
        """Raises a `DeclarationError` that names `operation` if `row_count` exceeds the row limit."""
        max_rows = self.get_max_rows(is_final)
        if row_count > max_rows:
            raise parser.make_unsupported_error(
                f"its history would be too large: from {self._input_version_count:,} input versions, {operation} would "
                f"produce over {max_rows:,} rows, so it"
            )

    def check_relation_size(self, from_item: str, operation: str, is_final: bool) -> None:
        """Checks the row count of `from_item` without storing it. Counting stops at the row limit."""
        row_count = self.count_rows(f"(select 1 from {from_item} limit {self.get_max_rows(is_final) + 1})")
        self.check_row_count(row_count, operation, is_final)

    def _create_object(self, object_type: str, query: str) -> str:
        name = f"_ht_step_{len(self.statements) + 1}"
        self.execute_statement(f"create temp {object_type} {name} as {query}")
        self._temporary_objects.append(f"{object_type} {name}")
        return name
