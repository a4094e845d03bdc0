"""Guards for a booster that user code creates inside its own `fit`, where no adapter can reach it.

CatBoost and LightGBM end the process on some Polars columns, and no exception handler can prevent that. So the methods
through which they take data are wrapped, once for each process. Inputs that they can read are passed on unchanged.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any

import polars as pl

from hitherto.backtest.estimators.boosters.catboost import convert_to_strings
from hitherto.core.dtypes import TEXT_TYPES

_GUARDED_LIBRARIES = ("catboost", "lightgbm")


def install_guards() -> None:
    """Guards those of the libraries that have been imported."""
    for library in _GUARDED_LIBRARIES:
        if library in sys.modules:
            _guard_library(library)


@cache
def _guard_library(library: str) -> None:
    module = import_module(library)
    if library == "catboost":
        _wrap_method(module.Pool, "__init__", _convert_catboost_input)
    else:
        _wrap_method(module.Dataset, "__init__", _check_lightgbm_input)
        _wrap_method(module.Booster, "predict", _check_lightgbm_input)


def _wrap_method(cls: type, name: str, prepare_frame: Callable[[pl.DataFrame], pl.DataFrame]) -> None:
    method = getattr(cls, name)

    @wraps(method)
    def call_with_guard(instance: Any, data: Any, *arguments: Any, **options: Any) -> Any:
        return method(instance, prepare_frame(data) if isinstance(data, pl.DataFrame) else data, *arguments, **options)

    setattr(cls, name, call_with_guard)


def _convert_catboost_input(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.with_columns(convert_to_strings(column) for column in frame if column.dtype.base_type() in TEXT_TYPES)


def _check_lightgbm_input(frame: pl.DataFrame) -> pl.DataFrame:
    for name, dtype in frame.schema.items():
        if not (dtype.is_integer() or dtype.is_float() or dtype in (pl.Boolean, pl.Null)):
            raise TypeError(
                f"LightGBM cannot read the Polars column '{name}' ({dtype}). Convert it to numbers, or pass the "
                "LightGBM estimator as a parameter of your own, so that its inputs are encoded."
            )
    return frame
