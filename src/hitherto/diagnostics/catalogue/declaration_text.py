"""Formats declarations as text, without calling any of the project's functions."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

import polars as pl

from hitherto.core.compound_expressions import CompoundExpression
from hitherto.core.times import Duration
from hitherto.project.declarations.base import Declaration
from hitherto.project.declarations.datasets import Dataset
from hitherto.project.declarations.external_tables import ExternalTable
from hitherto.project.declarations.features import Feature
from hitherto.project.declarations.models import Model
from hitherto.project.declarations.sources import Known
from hitherto.project.declarations.udfs import Udf
from hitherto.project.declarations.views import Use

_NON_OPTION_FIELDS = {"name", "description", "features", "sql", "function", "refs"}
_POLARS_REPR_NOISE = re.compile(r'("[^"]*")|dyn (?:int|float): |^\.')  # group 1 keeps quoted strings


def format_options(declaration: Declaration) -> dict[str, str]:
    """Returns the text of each option that `declaration` sets."""
    hidden = _NON_OPTION_FIELDS - ({"features"} if isinstance(declaration, Dataset) else set())
    return {name: format_field(value) for name, value in _get_set_fields(declaration).items() if name not in hidden}


def read_model_code(declaration: Declaration, root: Path) -> str:
    """Returns a model's source text, or its rendered form if that is unavailable. Empty for other declarations."""
    if not isinstance(declaration, Model):
        return ""
    try:
        if declaration.function is not None:
            return inspect.getsource(declaration.function).strip()
        return (root / declaration.path).read_text("utf-8-sig").strip()
    except (OSError, ValueError):
        return declaration.sql or format_field(declaration.function)


def format_field(value: Any) -> str:
    """Returns the text of a declaration's field value. A frame is shown by its type, never by its rows."""
    match value:
        case str() | Duration() | pl.DataType() | Udf():
            return str(value)
        case pl.Expr() | CompoundExpression():
            return _POLARS_REPR_NOISE.sub(r"\1", str(value))
        case ExternalTable():
            return repr(value)
        case Known():
            return value.name
        case Use(on=on, name=None) if not on:
            return value.features
        case Feature():
            return _format_feature(value)
        case Mapping() if all(name is item for name, item in value.items()):  # metrics under their own names
            return ", ".join(value)
        case Mapping():
            return "{" + ", ".join(f"{name}: {format_field(item)}" for name, item in value.items()) + "}"
        case list() | tuple():
            return ", ".join(map(format_field, value))
    if hasattr(value, "__name__") and callable(value):
        return value.__name__ if isinstance(value, type) else f"{value.__name__}()"
    is_frame = isinstance(value, pl.LazyFrame) or hasattr(value, "columns")
    if is_frame or (callable(value) and not hasattr(value, "fit")):
        return f"a {type(value).__name__}"
    return _format_call(type(value).__name__, _get_set_fields(value)) if is_dataclass(value) else str(value)


def _format_feature(feature: Feature) -> str:
    arguments = _get_set_fields(feature)
    if offset := arguments.pop("offset", None):
        arguments["by"] = str(offset).removeprefix("-")
    return _format_call(arguments.pop("function"), arguments)


def _format_call(name: str, arguments: dict[str, Any]) -> str:
    """Formats a call of `name`. A leading column, value or table is positional, and the rest are keywords."""
    formatted_arguments: list[str] = []
    for option, value in arguments.items():
        text = f"[{format_field(value)}]" if isinstance(value, tuple) and len(value) > 1 else format_field(value)
        is_positional = not formatted_arguments and option in ("x", "value", "source", "features")
        formatted_arguments.append(text if is_positional else f"{option}={text}")
    return f"{name}({', '.join(formatted_arguments)})"


def _get_set_fields(instance: Any) -> dict[str, Any]:
    """Returns the dataclass fields of `instance` that are neither empty nor at their defaults."""
    values = {f.name: getattr(instance, f.name) for f in fields(instance)}
    unset = {f.name for f in fields(instance) if f.default is not MISSING and values[f.name] is f.default}
    unset |= {f.name for f in fields(instance) if not f.repr}  # such a field may hold credentials
    unset |= {name for name, value in values.items() if isinstance(value, str | tuple | Mapping) and not value}
    return {name: value for name, value in values.items() if name not in unset}
