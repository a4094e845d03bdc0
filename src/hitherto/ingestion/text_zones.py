"""Finds midnights in the zones that an expression or its input text names, which its UTC result no longer shows.

`strptime(day, '%d/%m/%Y') at time zone 'Asia/Tokyo'` names one itself, and `strptime(sent, '%d/%m/%Y %z')` reads
one from each row.
"""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np
import polars as pl

from hitherto.core import duckdb_client, expressions, times
from hitherto.core.expressions import Expression

_QUARTER_HOUR = 15 * 60_000_000  # every UTC offset in use is a multiple of it
_SAMPLE_ROW_COUNT = 1000
_NAME_PATTERN = r"(?i)etc/gmt[+-]\d+|[a-z_]+(?:/[a-z_-]+)*"
# Hours alone count only after a plus sign or a time, since a date such as 2024-03-01 has them too.
_OFFSET_PATTERN = r"[+-]\d\d:?\d\d\b|\+\d\d\b|:\d\d(?:\.\d+)? ?-\d\d(?::?\d\d)?\b"
# Matches an expression that parses a zone or an offset from text.
_ZONE_PARSER_PATTERN = re.compile(r"%[:#]*z|%\+|timestamptz|with\s+time\s+zone", re.IGNORECASE)


def are_all_midnight(timestamps: pl.Series, definitions: Sequence[Expression], inputs: pl.DataFrame) -> bool:
    """Returns whether each of `timestamps` is midnight in a zone named by `definitions` or by its row of `inputs`.

    `definitions` are the expressions that compute `timestamps` from `inputs`. Nulls pass.
    """
    micros = timestamps.to_physical()
    if (micros % _QUARTER_HOUR != 0).any():
        return False
    code = " ".join(str(expressions.serialize_expression(definition)) for definition in definitions)
    pattern = f"{_OFFSET_PATTERN}|{_NAME_PATTERN}" if _ZONE_PARSER_PATTERN.search(code) else _NAME_PATTERN
    code_zones = pl.Series([code]).str.extract_all(pattern).explode().unique().map_elements(_parse_zone, pl.String)
    text = pl.concat_str([pl.lit(""), *_list_text_fields(inputs.schema)], separator=" ", ignore_nulls=True)
    rows = inputs.with_columns(_ht_micros=micros).select(micros="_ht_micros", text=text).drop_nulls("micros")
    return all(
        _are_rows_midnight(sample.unique(), pattern, code_zones.drop_nulls().to_list())
        for sample in (rows.head(_SAMPLE_ROW_COUNT), rows)
    )


def _are_rows_midnight(rows: pl.DataFrame, pattern: str, code_zones: list[str]) -> bool:
    """Returns whether the `micros` of each row is midnight in one of `code_zones`, or in a zone in its `text`."""
    micros = rows["micros"].to_numpy()
    tokens = rows.select(pl.row_index(), token=pl.col("text").str.extract_all(pattern)).explode("token").drop_nulls()
    row_indices: list[tuple[str, slice | list[int]]] = [(zone, slice(None)) for zone in code_zones]
    for token, indices in tokens.group_by("token").agg("index").iter_rows():
        if zone := _parse_zone(token):
            row_indices.append((zone, indices))
    is_midnight = np.zeros(len(micros), bool)
    for zone, indices in row_indices:
        is_midnight[indices] |= times.floor_to_day(micros[indices], zone) == micros[indices]
    return bool(is_midnight.all())


def _list_text_fields(schema: pl.Schema) -> list[pl.Expr]:
    """Returns the text columns of `schema`, and its struct columns as JSON text."""
    return [
        pl.col(name).struct.json_encode() if dtype == pl.Struct else pl.col(name).cast(pl.String)
        for name, dtype in schema.items()
        if dtype in (pl.String, pl.Categorical, pl.Enum, pl.Struct)
    ]


def _parse_zone(token: str) -> str | None:
    """Returns DuckDB's name for the zone or UTC offset in `token`, or None if it is neither."""
    if offset := re.search(r"(?<![Tt])([+-])(0\d|1[0-4]):?(00|15|30|45)?$", token):
        return f"GMT{offset[1]}{offset[2]}:{offset[3] or '00'}"
    return _read_zone_names().get(token.lower())


@cache
def _read_zone_names() -> dict[str, str]:
    """Returns each zone that DuckDB knows, by its name in lower case. They include abbreviations such as EST."""
    with duckdb_client.connect("UTC", threads=1) as connection:
        names = connection.sql("select name from pg_timezone_names()").fetchall()
    return {name.lower(): name for (name,) in names} | {"z": "UTC"}
