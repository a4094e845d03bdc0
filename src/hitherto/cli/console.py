"""The commands' output: results on stdout, progress and errors on stderr."""

import io
import re
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from json import dumps
from typing import Any

import polars as pl
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hitherto.cli.export import make_printable, to_json
from hitherto.core.progress import Progress

MAX_DATA_ROWS = 50  # the rows of a user's data that a table shows
PROGRESS_INTERVAL = 2.0  # seconds between progress lines in a log

_WRAPPED_WIDTH = 26  # long text wraps down to this width before it moves to another table
_COLUMN_GAP = 2
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")


def configure_streams() -> None:
    """Makes stdout and stderr write an escape sequence for any character that their encoding lacks."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _print_json(value: Any) -> None:
    """JSON is read as UTF-8, so in any other encoding it is written as ASCII with JSON's own escape sequences."""
    serialized = to_json(value)
    if not _create_console().encoding.startswith("utf"):
        serialized = _NON_ASCII.sub(lambda match: dumps(match[0])[1:-1], serialized)
    print(serialized)


def print_rows(frame: pl.DataFrame, *, json: bool) -> None:
    """Prints a user's data: all rows as JSON, or the first rows as a table with explicit nulls and exact numbers."""
    if json:
        _print_json(frame)
        return
    _print_table(frame.head(MAX_DATA_ROWS), exact=True)
    count = "1 row" if frame.height == 1 else f"{frame.height:,} rows"
    print(count if frame.height <= MAX_DATA_ROWS else f"The first {MAX_DATA_ROWS} of {count}. --json prints them all.")


def print_report(frame: pl.DataFrame, *, json: bool) -> None:
    """Prints one of Hitherto's own results: every row, with numbers rounded in a table."""
    if json:
        _print_json(frame)
    else:
        _print_table(frame, exact=False)


def print_reports(frames: dict[str, pl.DataFrame], fields: Mapping[str, Any], *, json: bool) -> None:
    """Prints each of `frames` under its name, then `fields` as a record."""
    if json:
        _print_json(frames | dict(fields))
        return
    for name, frame in frames.items():
        _create_console().print(name.capitalize(), style="bold")
        _print_table(frame, exact=False)
    print_record(fields, json=False)


def print_record(fields: Mapping[str, Any], *, json: bool) -> None:
    """Prints one field per line. A dict or list takes one line per item."""
    if json:
        _print_json(dict(fields))
        return
    width = max(map(len, fields), default=0) + _COLUMN_GAP
    for name, value in fields.items():
        print(f"{name:<{width}}" + ("\n" + " " * width).join(_format_lines(value) or ["none"]))
    print()


def _format_lines(value: Any) -> list[str]:
    if isinstance(value, dict):
        width = max((len(str(name)) for name in value), default=0) + _COLUMN_GAP
        return [
            _escape_control_characters(str(name)).ljust(width) + "".join(_format_lines(item))
            for name, item in value.items()
        ]
    if isinstance(value, list):
        return [line for item in value for line in _format_lines(item)]
    return [] if value is None else [_format_value(value, exact=False)]


def _format_value(value: Any, *, exact: bool) -> str:
    """Returns `value` as text. Unless `exact`, null is empty, and numbers are rounded and grouped in thousands."""
    if value is None:
        return "null" if exact else ""
    if not exact and isinstance(value, int | float):
        return format(value, ",.3f" if isinstance(value, float) else ",")
    if isinstance(value, list):  # its default format would show `datetime.datetime(...)` and `Decimal(...)`
        items = (repr(item) if isinstance(item, str) else _format_value(item, exact=True) for item in value)
        return f"[{', '.join(items)}]"
    return _escape_control_characters(format(value))


def print_sql(model: str, sql: str, *, json: bool) -> None:
    """Prints `sql` unchanged, so that it can be piped into another program."""
    if json:
        _print_json({"model": model, "sql": sql})
    else:
        print(sql)


def print_error(message: str) -> None:
    """Prints `message` to stderr."""
    _create_console(stderr=True).print(
        Text.assemble(("Error: ", "bold red"), _escape_control_characters(message)), soft_wrap=True
    )


@contextmanager
def show_progress() -> Iterator[Progress]:
    """Yields a callback that draws bars on a terminal and logs lines elsewhere. Redirects stdout to stderr."""
    console = _create_console(stderr=True)
    with redirect_stdout(sys.stderr):
        if console.is_interactive:
            with _show_progress_bars(console) as report_progress:
                yield report_progress
        else:
            yield _create_progress_logger()


@contextmanager
def _show_progress_bars(console: Console) -> Iterator[Progress]:
    import rich.progress

    bars = rich.progress.Progress(
        rich.progress.SpinnerColumn("line" if console.options.ascii_only else "dots"),
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        console=console,
        transient=True,
    )
    task_ids: dict[str, rich.progress.TaskID] = {}

    def report_progress(task: str, done: int, total: int) -> None:
        if task not in task_ids:
            task_ids[task] = bars.add_task(_escape_control_characters(task))
        bars.update(task_ids[task], completed=done, total=total)
        if done >= total:
            bars.remove_task(task_ids.pop(task))

    with bars:
        yield report_progress


def _create_progress_logger() -> Progress:
    last_report_time = time.monotonic()

    def report_progress(task: str, done: int, total: int) -> None:
        nonlocal last_report_time
        if time.monotonic() - last_report_time >= PROGRESS_INTERVAL:
            last_report_time = time.monotonic()
            print(f"{_escape_control_characters(task)}: {done:,} of {total:,}", file=sys.stderr, flush=True)

    return report_progress


def _print_table(frame: pl.DataFrame, *, exact: bool) -> None:
    """Prints every column. Those that do not fit the terminal continue in another table below."""
    console = _create_console()
    tables: list[list[tuple[pl.Series, list[str], int]]] = []
    remaining_width = 0
    for column in make_printable(frame):
        cells = _format_cells(column.alias(""), exact=exact)
        max_cell_width = max(map(cell_len, cells), default=0)
        cell_width = min(max_cell_width, _WRAPPED_WIDTH) if _can_wrap(column) else max_cell_width
        width = max(cell_len(_escape_control_characters(column.name)), cell_width)
        if width > remaining_width or not tables:
            tables.append([])
            remaining_width = console.width
        tables[-1].append((column, cells, width))
        remaining_width -= width + _COLUMN_GAP
    for columns in tables:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, _COLUMN_GAP - 1))
        for column, cells, width in columns:
            table.add_column(
                Text(_escape_control_characters(column.name)),
                justify="right" if column.dtype.is_numeric() else "left",
                overflow="fold",
                no_wrap=max(map(cell_len, cells), default=0) <= width < console.width,
            )
        for row in zip(*(cells for _, cells, _ in columns), strict=True):
            table.add_row(*map(Text, row))
        console.print(table, "")


def _can_wrap(column: pl.Series) -> bool:
    return not (column.dtype.is_numeric() or column.dtype.is_temporal())


def _format_cells(column: pl.Series, *, exact: bool) -> list[str]:
    if isinstance(column.dtype, pl.Datetime):  # formatted by Polars, whose range of years is wider than Python's
        time_format = "%F %T%.f" if exact else "%F %T"
        if column.dtype.time_zone:
            time_format += "%:z"
        column = column.dt.to_string(time_format)
    elif column.dtype in (pl.Date, pl.Boolean):
        column = column.cast(pl.String)
    return [_format_value(value, exact=exact) for value in column.to_list()]


def _escape_control_characters(text: str) -> str:
    """Returns `text` with escape sequences for control characters, so that data cannot control the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def _create_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 100_000  # a file or a pipe has no width limit, and grep needs each row on one line
    return console
