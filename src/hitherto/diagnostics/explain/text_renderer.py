"""Renders traces and values as plain text."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

import polars as pl

from hitherto.core import times
from hitherto.core.history import EVENT_TIME_COLUMN, KNOWN_AT, KNOWN_UNTIL
from hitherto.diagnostics.explain.statuses import PENDING, STATUS
from hitherto.diagnostics.explain.trace import Trace

_MAX_ROWS = 10  # for each status
_MAX_COLUMNS = 7
_MAX_CELL_WIDTH = 40


def format_timestamp(value: datetime) -> str:
    """Returns `value` in ISO format, with its UTC offset unless that is zero."""
    return value.isoformat(" ").removesuffix("+00:00")


def render_trace(trace: Trace) -> Iterator[str]:
    counts = ", ".join(f"{count:,} {status}" for status, count in trace.counts.items())
    yield f"{trace.kind} {trace.table}: {counts or 'no versions'}"
    yield from trace.notes
    if trace.versions.height:
        yield from _render_versions(trace)
    for parent in trace.inputs:
        yield from indent_lines(render_trace(parent))


def indent_lines(lines: Iterable[str]) -> list[str]:
    return ["", *(f"  {line}" for line in lines)]


def _render_versions(trace: Trace) -> Iterator[str]:
    rows = trace.versions.group_by(STATUS, maintain_order=True).tail(_MAX_ROWS)
    columns = [["status", *rows[STATUS]]]
    for title, name, end in (("known at", KNOWN_AT, times.BEGINNING), ("until", KNOWN_UNTIL, times.FOREVER)):
        is_finite = rows[name].to_physical() != end
        if is_finite.any():
            times_shown = zip(_format_cells(rows[name]), is_finite, strict=True)
            columns.append([title, *(cell if is_shown else "" for cell, is_shown in times_shown)])
    for name in trace.focus[:_MAX_COLUMNS]:
        cells = zip(_format_cells(rows[name]), rows[PENDING].list.contains(name), strict=True)
        columns.append(
            [
                "event time" if name == EVENT_TIME_COLUMN else name,
                *("pending" if is_pending else cell for cell, is_pending in cells),
            ]
        )
    widths = [max(map(len, column)) for column in columns]
    for row in zip(*columns, strict=True):
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))


def _format_cells(column: pl.Series) -> list[str]:
    if zone := getattr(column.dtype, "time_zone", None):  # Polars' own zone rules may be out of date
        column = times.to_naive(column, zone)
    if column.dtype in (pl.Date, pl.Datetime):  # formatted by Polars, whose range of years is wider than Python's
        column = column.dt.to_string("%F" if column.dtype == pl.Date else "%F %T%.f")
    cells = ("null" if value is None else escape_controls(str(value)) for value in column.to_list())
    return [cell if len(cell) <= _MAX_CELL_WIDTH else cell[: _MAX_CELL_WIDTH - 3] + "..." for cell in cells]


def format_value(value: Any) -> str:
    if value is None:
        return "null"
    if isinstance(value, datetime):
        return format_timestamp(value)
    if isinstance(value, list):
        return f"[{', '.join(map(format_value, value))}]"
    return repr(value) if isinstance(value, str) else str(value)


def escape_controls(line: str) -> str:
    """Escapes control characters, so that data cannot send commands to a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in line)
