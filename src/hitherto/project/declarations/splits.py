"""The option `by=(category, values)`, which gives an aggregate one `where` condition for each value."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal, InvalidOperation
from enum import Enum
from typing import Any

import numpy as np
import polars as pl

from hitherto.core import dtypes, expressions
from hitherto.core.compound_expressions import CompoundExpression
from hitherto.core.expressions import Expression
from hitherto.errors import DeclarationError, prefix_errors

CategoryValue = str | int | float | Decimal | date


@dataclass(frozen=True, eq=False, repr=False)
class CategoryCondition(CompoundExpression):
    """True where `where` holds and `category` equals `value`. `category` is evaluated only where `where` holds."""

    category: Expression
    value: CategoryValue
    where: Expression | None

    @property
    def operands(self) -> list[Expression]:
        return [self.category] if self.where is None else [self.category, self.where]

    def __str__(self) -> str:
        equality = f"{self.category} = {repr(self.value) if isinstance(self.value, str) else self.value}"
        return equality if self.where is None else f"({self.where}) and {equality}"

    def __repr__(self) -> str:
        return (
            f"CategoryCondition{json.dumps([repr(self.value), *map(expressions.serialize_expression, self.operands)])}"
        )

    def evaluate(self, frame: pl.DataFrame, zone: str) -> pl.Series:
        if self.where is None:
            return self._compare_categories(frame, zone)
        is_selected = expressions.evaluate_condition(self.where, frame, zone).to_numpy(writable=True).copy()
        is_selected[is_selected] = self._compare_categories(frame.filter(is_selected), zone).to_numpy()
        return pl.Series(is_selected)

    def _compare_categories(self, frame: pl.DataFrame, zone: str) -> pl.Series:
        with prefix_errors("by="):
            categories = expressions.evaluate(self.category, frame, zone)
            value = _convert_value(self.value, categories.dtype)
            if value is None:
                raise DeclarationError(
                    f"{expressions.format_expression(self.category)} is {categories.dtype}, which cannot equal "
                    f"{self.value!r}. List values of that type, or cast the column."
                )
        return (categories.cast(value.dtype) == value).fill_null(False)


def parse_split(by: object) -> tuple[Expression, tuple[CategoryValue, ...]] | None:
    """Validates `by`, and returns its category expression and its values. Those of a set are sorted."""
    if by is None:
        return None
    with prefix_errors("by="):
        pair: Any = by if isinstance(by, list | tuple) and len(by) == 2 else (None, None)
        category, items = pair
        is_collection = isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping)
        values = list(map(_parse_value, items)) if is_collection else []
        if not values:
            raise DeclarationError(f"found {by!r}. Use a column and its values, as in ('category', ['food', 'fuel']).")
        expressions.check_type(category)
        if len({str(value).lower() for value in values}) < len(values):
            raise DeclarationError(f"two of {values!r} give the same column name, ignoring letter case. Remove one.")
    return category, tuple(sorted(values, key=str) if isinstance(items, set | frozenset) else values)


def _parse_value(item: object) -> CategoryValue:
    value = item.value if isinstance(item, Enum) else item.item() if isinstance(item, np.generic) else item
    if not isinstance(value, CategoryValue) or isinstance(value, datetime) or value != value:
        raise DeclarationError(
            f"found the value {item!r}. Use text, a number, a boolean or a date; select other rows with where=."
        )
    return value


def _convert_value(value: CategoryValue, dtype: pl.DataType) -> pl.Series | None:
    """Returns `value` as a series to compare a column of `dtype` with, or None if their types are incompatible."""
    if dtype == pl.Null:
        return pl.Series([None], dtype=pl.Boolean)
    if dtype.base_type() in dtypes.TEXT_TYPES:
        return pl.Series([str(value)]) if type(value) in (str, int) else None
    with suppress(ValueError, InvalidOperation):
        if dtype == pl.Date:
            return pl.Series([date.fromisoformat(str(value))]) if isinstance(value, str | date) else None
        if dtype.is_numeric() or dtype == pl.Boolean:
            number = Decimal(int(value) if isinstance(value, bool) else str(value))
            return _convert_number(number, pl.UInt8() if dtype == pl.Boolean else dtype)
    return None


def _convert_number(number: Decimal, dtype: pl.DataType) -> pl.Series:
    """Returns `number` in `dtype`. It is null, and so equals nothing, if an exact `dtype` cannot represent it."""
    if dtype.is_float():
        return pl.Series([float(number)]).cast(dtype)
    text = format(number.to_integral_value() if dtype.is_integer() else number, "f")
    converted = pl.Series([text]).cast(dtype, strict=False)
    return converted if converted.item() == number else converted.clear(1)
