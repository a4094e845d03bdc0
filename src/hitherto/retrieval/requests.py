"""Reads requests and their cutoffs."""

import os
import re
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hitherto.core import duckdb_client, expressions, object_urls, times
from hitherto.core.expressions import Expression
from hitherto.errors import DataError, prefix_errors
from hitherto.ingestion import reading
from hitherto.ingestion.formats import readers
from hitherto.ingestion.parsing import datetimes
from hitherto.ingestion.parsing.type_inference import ColumnParser
from hitherto.project.declarations.sources import Known, Source
from hitherto.project.project import Project
from hitherto.retrieval.keys import select_comparable
from hitherto.retrieval.plan import RetrievalPlan
from hitherto.retrieval.retriever import Retriever
from hitherto.storage.chunked_frame import ChunkedColumn, ChunkedFrame, SpillFile
from hitherto.storage.reader import WarehouseReader
from hitherto.storage.zone_checks import check_zone_consistency

# No SQL expression that gives a time starts like this, so such a `cutoff` is a literal unless it names a column.
_DATE_PREFIX = re.compile(r"\s*\d{4}([-/]\d|\d{4})")
_ISO_PATTERN = r"^\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?)?)?$"

GetPlan = Callable[[list[str]], RetrievalPlan]


def read_requests(
    requests: Any, project: Project, reader: WarehouseReader, get_plan: GetPlan | None = None
) -> pl.DataFrame:
    """Returns `requests`, a frame of any supported library or a file's path or URL, as a Polars frame.

    `get_plan` takes the file's column names. The plan's join columns are parsed in the types that their tables have.
    """
    if object_urls.is_object_url(requests):
        from hitherto.ingestion.connectors.buckets import download_temporarily

        with download_temporarily(requests) as local_path:
            return _read_file(object_urls.split_credentials(requests)[0], local_path, project, reader, get_plan)
    if isinstance(requests, str | os.PathLike):
        return _read_file(os.fspath(requests), project.root / requests, project, reader, get_plan)
    with prefix_errors("requests"):
        return reading.read_frame(requests)


def _read_file(
    path: str, local_path: Path, project: Project, reader: WarehouseReader, get_plan: GetPlan | None
) -> pl.DataFrame:
    with prefix_errors(f"requests: cannot read {path}"):
        raw_table = readers.read_table(local_path, ColumnParser(None, {}), SpillFile())
    key_dtypes = Retriever(project, reader).get_key_dtypes(get_plan(list(raw_table.rows.columns))) if get_plan else {}
    types = {}
    for name, column in raw_table.rows.columns.items():
        dtype = key_dtypes.get(name, pl.Null())
        if dtype == pl.String and (name in raw_table.text_origins or column.dtype.is_integer()):
            types[name] = dtype
        elif dtype.is_numeric() and name in raw_table.text_origins:
            # A key too large for a narrow integer type matches nothing, and is no error.
            types[name] = pl.Int64() if dtype.is_integer() and dtype != pl.UInt64 else dtype
    rules = ColumnParser(Source("requests", path, known_at=Known.ALWAYS, types=types), {})
    with prefix_errors(f"requests: cannot read {path}"), duckdb_client.translate_errors():
        columns = [
            rules.parse_column(column, [raw_table]) if name in raw_table.text_origins or name in types else column
            for name, column in raw_table.rows.columns.items()
        ]
    return ChunkedFrame(columns).to_frame()


def compute_cutoffs(
    requests: pl.DataFrame, cutoff: Expression | date, plan: RetrievalPlan, project: Project, reader: WarehouseReader
) -> times.Instants:
    """Returns each request's cutoff. `cutoff` is an expression over `requests`, or a date, datetime or ISO string."""
    zone = reader.zone
    if (
        isinstance(cutoff, str)
        and _DATE_PREFIX.match(cutoff)
        and not expressions.resolve_column_name(cutoff, requests.columns)
    ):
        with prefix_errors("cutoff="):
            cutoff = times.to_datetime(times.parse_timestamp(cutoff, zone), "UTC")
    cutoff_columns: list[str] = []
    if not isinstance(cutoff, date):
        with prefix_errors("cutoff="):
            expressions.check_type(cutoff)
            cutoff_columns = expressions.get_referenced_columns(cutoff, requests.columns)
            if name := expressions.resolve_column_name(cutoff, requests.columns):
                requests = requests.with_columns(_parse_cutoff_text(requests[name]))
    used_columns = select_comparable(requests, sorted({*cutoff_columns, *plan.join_columns, *plan.read_columns}))
    check_zone_consistency(project, reader, used_columns)
    if isinstance(cutoff, date):
        return np.full(requests.height, times.parse_timestamp(cutoff, zone))
    with prefix_errors("cutoff="):
        scope = times.convert_to_zone(used_columns.select(cutoff_columns), zone) if cutoff_columns else requests
        instants = times.to_instants(expressions.evaluate(cutoff, scope, zone), zone)
    if instants.has_nulls():
        raise DataError(
            f"the cutoff is null in {instants.null_count():,} of {len(instants):,} requests. Give each a time, or "
            "drop them." + duckdb_client.format_example_rows(requests.filter(instants.is_null()))
        )
    return instants.to_numpy()


def _parse_cutoff_text(column: pl.Series) -> pl.Series:
    """Returns `column` parsed if it is text, which must be ISO 8601. A date among timestamps is its midnight."""
    if column.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return column
    text = column.cast(pl.String)
    if text.null_count() == len(text):
        return text.cast(pl.Date)
    parsed = datetimes.parse_iso(ChunkedColumn.from_series(text))
    if parsed is not None:
        return parsed.to_series().alias(column.name)
    other_values = text.filter(~text.str.contains(_ISO_PATTERN))
    if len(other_values):
        raise DataError(
            f"'{column.name}' has the text {other_values[0]!r}, which is not an ISO 8601 date or time such as "
            "'2024-03-01T09:30:00Z'. Convert the column to timestamps, or parse it in cutoff= with strptime."
        )
    return datetimes.parse_series(text, dates_as_midnight=True).alias(column.name)
