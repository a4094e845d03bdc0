"""Converts declarations to canonical JSON data and hashes, which ignore comments, descriptions and formatting."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from typing import Any

import polars as pl

from hitherto.core import expression_trees, expressions
from hitherto.core.times import Duration
from hitherto.errors import DeclarationError
from hitherto.project.declarations.base import NOT_FINGERPRINTED
from hitherto.project.declarations.external_tables import ExternalTable
from hitherto.project.declarations.models import Model
from hitherto.project.declarations.sources import Source
from hitherto.project.declarations.udfs import Udf
from hitherto.project.fingerprints import python_code

_WORDS = re.compile(r"[\w\s]+")
_SYNTAX_KEYS = {
    "class",
    "type",
    "id",
    "join_type",
    "ref_type",
    "setop_type",
    "function_name",
    "type_name",
    "subquery_type",
    "path",
}


def hash_json(data: Any) -> str:
    """Returns a 16-digit hexadecimal hash of the JSON `data`."""
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:16]


def describe_declaration(value: Any) -> Any:
    """Returns a declaration or a field's value as JSON data. Omits unset options, so new ones change no hash."""
    if isinstance(value, pl.Expr):
        return expressions.serialize_expression(value)
    if isinstance(value, Duration | Enum | Decimal | date | timedelta | pl.DataType | type):
        return str(value)
    if isinstance(value, ExternalTable):
        return {"kind": type(value).__name__, **value.describe()}
    if isinstance(value, Udf):
        with value.enable_imports():
            return [hash_json(python_code.describe_code(value.function)), list(value.inputs), str(value.dtype)]
    if is_dataclass(value):
        field_values = {f.name: getattr(value, f.name) for f in fields(value) if f.metadata != NOT_FINGERPRINTED}
        if isinstance(value, Source) and not isinstance(value.read, str | ExternalTable):
            del field_values["read"]  # another frame is another load, not another declaration
        if isinstance(value, Model):
            field_values["sql"] = _normalize_sql(value.sql)
            field_values["function"] = value.function and hash_json(python_code.describe_code(value.function))
        described = {name: describe_declaration(item) for name, item in sorted(field_values.items())}
        return {name: item for name, item in described.items() if item is not False and item not in (None, [], {})}
    if isinstance(value, Mapping):
        return {name: describe_declaration(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe_declaration(item) for item in value]
    return value


@lru_cache(maxsize=1024)
def _normalize_sql(sql: str) -> str:
    """Returns `sql` without comments, with single spaces between tokens and with lowercase keywords."""
    if not sql:
        return ""
    import sqlglot

    try:
        tokens = [sql[token.start : token.end + 1] for token in sqlglot.tokenize(sql, "duckdb")]
    except sqlglot.errors.TokenError:
        raise DeclarationError("the SQL has a quote or a comment that is never closed.") from None
    words = [word for token in tokens for word in (token.split() if _WORDS.fullmatch(token) else [token])]
    capitalized_words = {word for word in words if _WORDS.fullmatch(word) and word != word.lower()}
    keywords = capitalized_words and capitalized_words - _find_case_sensitive_words(sql, capitalized_words)
    return " ".join(word.lower() if word in keywords else word for word in words)


def _find_case_sensitive_words(sql: str, words: set[str]) -> set[str]:
    """Returns the `words` whose case can affect a result. Only the parser knows if `Year` is a keyword or an alias."""
    try:
        tree = expression_trees.parse_sql(sql)
    except DeclarationError:
        return words
    tree_strings = set()
    for node in expression_trees.iter_nodes(tree):
        for key, child in node.items():
            if key not in _SYNTAX_KEYS:
                items = child if isinstance(child, list) else [child]
                tree_strings |= {item for item in items if isinstance(item, str)}
    return words & tree_strings
