"""Converts Arrow arrays to Polars without importing `pyarrow.compute`, which takes longer than most requests."""

from typing import Any

import polars as pl


def convert_to_series(array: Any, name: str = "") -> pl.Series:
    """Returns the `pyarrow.Array` as a series that shares its memory."""
    return pl.Series(_ExportedArray(array)).alias(name)


class _ExportedArray:
    """Has only the array's C interface. Polars imports `pyarrow.compute` for any object that it knows as PyArrow's."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __arrow_c_array__(self, requested_schema: object = None) -> tuple[object, object]:
        return self._array.__arrow_c_array__(requested_schema)
