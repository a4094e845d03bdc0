"""The column type that a udf's return annotation declares, and the conversion of its results to that type."""

import inspect
import typing
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from types import NoneType, UnionType
from typing import Any

import numpy as np
import polars as pl

from hitherto.core import times
from hitherto.errors import DeclarationError

_DTYPES: dict[object, pl.DataType] = {
    bool: pl.Boolean(),
    int: pl.Int64(),
    float: pl.Float64(),
    str: pl.String(),
    bytes: pl.Binary(),
    date: pl.Date(),
    time: pl.Time(),
    datetime: pl.Datetime("us"),
    timedelta: pl.Duration("us"),
    np.bool_: pl.Boolean(),
    np.int32: pl.Int32(),
    np.int64: pl.Int64(),
    np.float32: pl.Float32(),
    np.float64: pl.Float64(),
}
# For these types Polars would convert other values silently: 5 to a date, or "abc" to a list of 3 strings.
_PYTHON_TYPES: dict[type[pl.DataType], Any] = {
    pl.Date: date,
    pl.Time: time,
    pl.Datetime: datetime,
    pl.Duration: timedelta,
    pl.List: list | tuple | np.ndarray | pl.Series,
}


def get_return_dtype(function: Callable[..., Any]) -> pl.DataType:
    """Returns the type that the return annotation of `function` declares, or raises a DeclarationError."""
    try:
        annotation = inspect.get_annotations(function).get("return")
        if isinstance(annotation, str):  # as with `from __future__ import annotations`
            annotation = eval(annotation, inspect.unwrap(function).__globals__)
    except Exception as error:
        raise DeclarationError(f"an annotation of {function.__name__} cannot be evaluated: {error}.") from None
    if annotation is None:
        raise DeclarationError(f"{function.__name__} has no return annotation. Declare its type, as in `-> float`.")
    return _convert_annotation(annotation)


def create_result_column(values: list[Any], dtype: pl.DataType, zone: str) -> pl.Series:
    """Returns `values` as a column of `dtype`, with timestamps in `zone`. A naive timestamp is local to `zone`.

    Raises a TypeError, or whatever Polars raises, if a value is not of that type.
    """
    if python_type := _PYTHON_TYPES.get(dtype.base_type()):
        for value in values:
            is_valid = isinstance(value, python_type | None) and not (dtype == pl.Date and isinstance(value, datetime))
            if not is_valid:
                raise TypeError(f"found the {type(value).__name__} {value!r}")
    if isinstance(dtype, pl.Datetime):
        return _create_timestamp_column(values, zone)
    if isinstance(dtype, pl.List):
        return _create_list_column(values, dtype, zone)
    return pl.Series(values, dtype=dtype, strict=True).cast(dtype)


def _create_timestamp_column(values: list[datetime | None], zone: str) -> pl.Series:
    """Converts naive and zoned values separately. Polars would give all of them the time zone of the first."""
    values = [value if value == value else None for value in values]  # pandas' NaT is a datetime
    naive = [value if value and value.tzinfo is None else None for value in values]
    zoned = [value.astimezone(UTC) if value and value.tzinfo else None for value in values]
    frame = pl.DataFrame([naive, zoned], {"naive": pl.Datetime("us"), "zoned": pl.Datetime("us", "UTC")}, orient="col")
    return times.convert_to_zone(frame, zone).select(pl.coalesce("naive", "zoned")).to_series()


def _create_list_column(values: list[Any], dtype: Any, zone: str) -> pl.Series:
    import pyarrow as pa

    lists = [() if value is None else value.tolist() if isinstance(value, np.ndarray) else value for value in values]
    items = create_result_column([item for items in lists for item in items], dtype.inner, zone)
    offsets = np.cumsum([0, *map(len, lists)], dtype=np.int64)
    is_null = pa.array([value is None for value in values], pa.bool_())
    return pl.Series(pa.LargeListArray.from_arrays(offsets, items.to_arrow(), mask=is_null)).cast(pl.List(items.dtype))


def _convert_annotation(annotation: Any) -> pl.DataType:
    origin = typing.get_origin(annotation)
    arguments = [argument for argument in typing.get_args(annotation) if argument not in (None, NoneType)]
    if origin is typing.Annotated:
        return _convert_annotation(arguments[0])
    if origin in (UnionType, typing.Union, typing.Literal):
        members = set(map(_convert_annotation, map(type, arguments) if origin is typing.Literal else arguments))
        if members == {pl.Int64(), pl.Float64()}:
            return pl.Float64()
        if len(members) == 1:
            return members.pop()
    if (origin in (list, Sequence) and len(arguments) == 1) or (origin is tuple and arguments[1:] == [...]):
        return pl.List(_convert_annotation(arguments[0]))
    if isinstance(annotation, type) and annotation in _DTYPES:
        return _DTYPES[annotation]
    is_polars_class = isinstance(annotation, type) and issubclass(annotation, pl.DataType)
    if is_polars_class and not annotation.is_nested() and annotation not in (pl.Enum, pl.Object, pl.Unknown):
        return annotation()
    if isinstance(annotation, pl.DataType) and not isinstance(annotation, pl.Object | pl.Unknown):
        return annotation
    raise DeclarationError(
        f"the return annotation {annotation!r} gives no column type. Use bool, int, float, str, bytes, date, time, "
        "datetime, timedelta, a list[...] of one, or a Polars type such as pl.Decimal(18, 2)."
    )
