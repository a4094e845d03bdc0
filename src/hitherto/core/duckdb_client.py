"""The DuckDB client: isolated connections, error translation and the exchange of frames."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

import duckdb
import polars as pl

from hitherto.core import dtypes
from hitherto.core.arrow_arrays import convert_to_series
from hitherto.core.sql_quoting import quote_identifier
from hitherto.errors import DataError, DeclarationError, WarehouseError, create_nesting_error

Connection = duckdb.DuckDBPyConnection

# An alias of UTC that labels times fetched in a fixed offset that Polars cannot name, such as "GMT+05:30".
PLACEHOLDER_ZONE = "Etc/Universal"


_ROW_GROUP_SIZE = 122_880  # DuckDB's
_TOO_DEEP = re.compile(r"Max expression depth limit|exceeds the maximum nesting depth")
_ADVICE_BY_PATTERN = {
    r"Corrupt database file|Could not read enough bytes from file .*hitherto\.duckdb": (
        "The warehouse is damaged. Restore hitherto.duckdb from a backup, or move it away to build a new one."
    ),
    r"No space left|File too large|quota exceeded": "Nothing was changed. Free some disk space, and run it again.",
}


def connect(zone: str, **config: Any) -> Connection:
    """Opens an in-memory database in `zone` that downloads no extension and cannot read Python variables."""
    defaults: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "python_enable_replacements": False,
        "TimeZone": zone,
    }
    connection = duckdb.connect(":memory:", config=defaults | config)
    with suppress(duckdb.InvalidInputException):  # in Jupyter without ipywidgets, where it is off already
        connection.execute("set enable_progress_bar = false")  # it would print into the caller's output
    return connection


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raises the errors of DuckDB and Polars about a user's query or data as HithertoErrors."""
    try:
        yield
    except (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException) as error:
        raise create_sql_error(_get_message(error)) from error
    except (duckdb.IOException, duckdb.FatalException, duckdb.TransactionException) as error:
        raise WarehouseError(_get_message(error) + _get_advice(error)) from error
    except duckdb.InterruptException:
        raise KeyboardInterrupt from None
    except (duckdb.Error, pl.exceptions.PolarsError) as error:
        if _TOO_DEEP.search(str(error)):
            raise create_nesting_error() from error
        raise DataError(_get_message(error) + _get_advice(error)) from error
    except RuntimeError as error:
        if str(error) == "Query interrupted":  # how DuckDB reports Ctrl-C
            raise KeyboardInterrupt from None
        raise


def create_sql_error(message: str) -> DeclarationError:
    """Returns the error for SQL that DuckDB rejects, without its advice to raise its depth limit."""
    return create_nesting_error() if _TOO_DEEP.search(message) else DeclarationError(message)


def _get_advice(error: Exception) -> str:
    for pattern, advice in _ADVICE_BY_PATTERN.items():
        if re.search(pattern, _get_message(error)):
            return f"\n{advice}"
    return ""


def _get_message(error: Exception) -> str:
    """Returns the message of `error` without the query or plan that it quotes, which the user did not write."""
    return re.split(r"\n+(?:LINE \d+:|Resolved plan)", str(error))[0].strip()


@contextmanager
def register_frame(connection: Connection, frame: pl.DataFrame) -> Iterator[str]:
    """Yields a table name under which `connection` can read `frame` inside the block."""
    name = f"_frame_{uuid4().hex}"
    as_decimal = pl.col(pl.Int128).cast(pl.Decimal(38, 0))  # Arrow has no 128-bit integer
    arrow_compatible = frame.with_columns(as_decimal) if pl.Int128 in frame.dtypes else frame
    # DuckDB cannot push a filter down into a plain stream. Arrow would evaluate it with different rules for NaN.
    connection.register(name, _ArrowStream(arrow_compatible))
    try:
        yield name
    finally:
        connection.unregister(name)


class _ArrowStream:
    def __init__(self, frame: pl.DataFrame) -> None:
        self._table = frame.to_arrow(compat_level=pl.CompatLevel.newest())

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._table.to_reader(max_chunksize=_ROW_GROUP_SIZE).__arrow_c_stream__(requested_schema)


def describe_query(connection: Connection, query: str) -> dict[str, str]:
    """Returns the SQL type of each column of `query`, without running it."""
    with translate_errors():
        relation = connection.sql(query)
    return dict(zip(relation.columns, map(str, relation.types), strict=True))


def fetch_frame(connection: Connection, query: str) -> pl.DataFrame:
    """Returns the result of `query`, with integer sums as Int64, intervals as durations and unions as text."""
    with translate_errors():
        relation = connection.sql(query)
        if relation is None:
            return pl.DataFrame()
        type_ids = [sql_type.id for sql_type in relation.types]
        frame = pl.DataFrame(_relabel_offsets(cast_for_polars(relation).to_arrow_table()))
    durations = [name for name, sql_type in zip(frame.columns, type_ids, strict=True) if sql_type == "interval"]
    return frame.cast(dict.fromkeys(durations, pl.Duration("us"))) if durations else frame


def _relabel_offsets(table: Any) -> Any:
    """Returns an Arrow table with PLACEHOLDER_ZONE on its timestamp columns that are in a fractional offset."""
    import pyarrow as pa

    for index, field in enumerate(table.schema):
        if pa.types.is_timestamp(field.type) and ":" in (field.type.tz or ""):
            column = table[index].cast(pa.timestamp(field.type.unit, PLACEHOLDER_ZONE))
            table = table.set_column(index, field.name, column)
    return table


def cast_for_polars(relation: duckdb.DuckDBPyRelation) -> duckdb.DuckDBPyRelation:
    """Returns `relation` with the types that Polars cannot read cast to types that it can."""
    templates = [dtypes.get_fetch_template(sql_type) for sql_type in relation.types]
    if all(template == "{}" for template in templates):
        return relation
    casts = [template.format(f"#{index}") for index, template in enumerate(templates, 1)]
    select_list = (f"{cast} as {quote_identifier(name)}" for cast, name in zip(casts, relation.columns, strict=True))
    return relation.project(", ".join(select_list))


def fetch_column(connection: Connection, query: str, length: int) -> pl.Series:
    """Returns the only column of `query`, which has `length` rows.

    Fixed-width numbers and times stream into one preallocated buffer, which avoids two copies.
    """
    import numpy as np
    import pyarrow as pa

    with translate_errors():
        relation = connection.sql(query)
        if relation.types[0].id not in ("bigint", "integer", "double", "float", "date", "timestamp with time zone"):
            return fetch_frame(connection, query).to_series()
        reader = relation.to_arrow_reader(_ROW_GROUP_SIZE)
        arrow_type = reader.schema[0].type
        values = np.empty(length, f"u{arrow_type.byte_width}")
        is_valid = np.ones(length, bool)
        start = 0
        for batch in reader:
            chunk = batch[0]
            stop = start + len(chunk)
            values[start:stop] = np.frombuffer(chunk.buffers()[1], values.dtype, len(chunk))
            if chunk.null_count:
                is_valid[start:stop] = convert_to_series(chunk).is_not_null().to_numpy()
            start = stop
    validity = None if is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    array = pa.Array.from_buffers(arrow_type, length, [validity, pa.py_buffer(values)])
    return convert_to_series(array, relation.columns[0])


def format_example_rows(frame: pl.DataFrame, max_rows: int = 5) -> str:
    """Returns the first `max_rows` rows of `frame` as a table to append to an error message."""
    with pl.Config(
        tbl_hide_dataframe_shape=True,
        tbl_hide_column_data_types=True,
        tbl_formatting="ASCII_MARKDOWN",
        tbl_cols=12,
        tbl_rows=max_rows,
        tbl_width_chars=200,
        fmt_str_lengths=40,
    ):
        return f"\n{frame.head(max_rows)}"
