"""Rejects a feature whose SQL would return a different value because the engine holds columns in Polars.

Polars holds some model columns only approximately: an interval loses its days and months, an enum its order, and
text its collation. Most expressions are unaffected, so each is compared on the table's own values.
"""

import polars as pl

from hitherto.core import duckdb_client, expressions
from hitherto.core.sql_quoting import quote_identifiers
from hitherto.errors import DataError, DeclarationError, format_names
from hitherto.models.sql import equality
from hitherto.project.declarations.features import Feature
from hitherto.storage.metadata import TableMetadata
from hitherto.storage.reader import WarehouseReader

_SAMPLE_ROW_COUNT = 10_000


def check_feature(reader: WarehouseReader, table: TableMetadata, feature: Feature) -> None:
    """Raises `DeclarationError` if an SQL expression of `feature` differs from DuckDB's on a sample of `table`."""
    conditions = [(operand, False) for operand in expressions.list_operands(feature.where)]
    for expression, is_aggregate in ((feature.x, feature.function == "agg"), *conditions):
        if not isinstance(expression, str) or expressions.resolve_column_name(expression, table.columns):
            continue
        names = expressions.get_referenced_columns(expression, table.columns)
        with reader.create_cursor() as cursor:
            lossy_names = [name for name in names if _is_lossy(cursor, table, name)]
            if lossy_names and _is_changed(reader, cursor, table, expression, is_aggregate):
                raise DeclarationError(
                    f"{expressions.format_expression(expression)} depends on the days or months of an interval, "
                    "the order of an "
                    f"enum or a collation, which features do not keep for {format_names(lossy_names)}. "
                    "Compute it in the "
                    f"model '{table.name}', or in a windowed model."
                )


def _is_lossy(cursor: duckdb_client.Connection, table: TableMetadata, name: str) -> bool:
    sql_type = table.columns[name]
    if sql_type == "VARCHAR":
        return equality.has_collation(cursor, f"select {quote_identifiers([name])} from {table.versions_view}")
    return sql_type == "INTERVAL" or sql_type.startswith("ENUM(")


def _is_changed(
    reader: WarehouseReader, cursor: duckdb_client.Connection, table: TableMetadata, expression: str, is_aggregate: bool
) -> bool:
    """Returns whether `expression` has another value once the sampled rows have been through Polars."""
    columns = quote_identifiers(expressions.get_referenced_columns(expression, table.columns))
    with reader.use_single_thread(), duckdb_client.translate_errors():
        cursor.execute(f"""
            create temp table _ht_sample as
            select {columns}, row_number() over () as _ht_index from {table.versions_view} limit {_SAMPLE_ROW_COUNT}
        """)
        # An aggregate is compared over each row alone, and over all the rows.
        grouping = "group by rollup (_ht_index)" if is_aggregate else ""

        def evaluate_expression(rows: str) -> pl.DataFrame:
            return duckdb_client.fetch_frame(
                cursor, f"select ({expression}\n) as value from {rows} {grouping} order by _ht_index"
            )

        try:
            with duckdb_client.register_frame(
                cursor, duckdb_client.fetch_frame(cursor, "from _ht_sample")
            ) as converted_rows:
                return not evaluate_expression("_ht_sample").equals(evaluate_expression(converted_rows))
        except DataError:  # the feature's `where` may exclude the rows on which its expression fails
            return False
