"""Checks and evaluates expressions: column names, DuckDB SQL strings and Polars expressions."""

import json
from collections.abc import Collection, Mapping
from functools import cache, lru_cache
from typing import Any

import polars as pl

from hitherto.core import duckdb_client, epochs, polars_zones, times, zones
from hitherto.core import expression_trees as trees
from hitherto.core.compound_expressions import CompoundExpression
from hitherto.core.row_functions import RowFunction
from hitherto.errors import DeclarationError, create_not_found_error, prefix_errors

Expression = str | pl.Expr
Schema = Mapping[str, pl.DataType]
FieldPath = tuple[str, ...]  # a column, then the names of nested struct fields in lower case

# DuckDB marks its random functions as volatile, but neither its clocks nor those that read the session.
NONDETERMINISTIC_FUNCTIONS = {
    "reads the clock": {
        *("now", "today", "ago", "current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"),
        *("current_localtime", "current_localtimestamp", "get_current_time", "get_current_timestamp"),
        *("transaction_timestamp", "pg_conf_load_time", "pg_postmaster_start_time"),
    },
    "draws random numbers": {"random", "setseed", "uuid", "uuidv4", "uuidv7", "gen_random_uuid"},
    "reads the state of the database": {
        *("nextval", "currval", "setval", "stats", "getvariable", "getenv", "current_setting", "current_query"),
        *("current_query_id", "current_connection_id", "current_transaction_id", "txid_current", "write_log"),
        *("sleep_ms", "vector_type", "get_block_size", "pg_get_viewdef", "pg_get_constraintdef", "format_type"),
        *("current_database", "current_catalog", "json_serialize_plan"),
    },
}
_MAX_MESSAGE_LENGTH = 300  # characters
_CLOCK_KEYWORDS = {"current_date", "current_time", "current_timestamp", "localtime", "localtimestamp"}


def check_type(expression: object) -> None:
    """Raises a DeclarationError if `expression` has the wrong type. `get_referenced_columns` checks its content."""
    if isinstance(expression, RowFunction):
        raise DeclarationError(f"{expression} can only be a feature of an ht.Derived.")
    if not isinstance(expression, pl.Expr | CompoundExpression) and not (
        isinstance(expression, str) and expression.strip()
    ):
        raise DeclarationError(f"expected a column name, an SQL string or a Polars expression, found {expression!r}.")


def is_pattern(name: str) -> bool:
    """Returns whether Polars reads the column name `name` as a selector, as even the methods of a Series do."""
    return name == "*" or (name.startswith("^") and name.endswith("$"))


def resolve_column_name(expression: Expression, column_names: Collection[str]) -> str | None:
    """Returns the column's name if `expression` is only a column, or else None. Text is matched in any case."""
    if isinstance(expression, RowFunction | CompoundExpression):
        return None
    if isinstance(expression, pl.Expr):
        metadata = expression.meta.undo_aliases().meta
        if metadata.is_column() and metadata.output_name() in column_names:
            return metadata.output_name()
        return None
    if expression in column_names:
        if is_pattern(expression):
            raise DeclarationError(f"Polars reads the name '{expression}' as a pattern of columns. Rename the column.")
        return expression
    return next((name for name in column_names if name.lower() == expression.lower()), None)


def get_referenced_columns(expression: Expression, column_names: Collection[str]) -> list[str]:
    """Returns the columns that `expression` reads.

    Raises a DeclarationError if one is not in `column_names`, or if it may read anything but its own rows.
    """
    if name := resolve_column_name(expression, column_names):
        return [name]
    if isinstance(expression, RowFunction):
        return [_resolve_input(parameter, column_names) for parameter in expression.inputs]
    if isinstance(expression, CompoundExpression):
        names = [name for operand in expression.operands for name in get_referenced_columns(operand, column_names)]
        return list(dict.fromkeys(names))
    if isinstance(expression, pl.Expr):
        _check_not_opaque(expression)
        names = expression.meta.root_names()
        for name in names:
            if name not in column_names:
                raise create_not_found_error("column", name, column_names)
        return list(dict.fromkeys(names))
    by_lowercase = {name.lower(): name for name in column_names}
    referenced = []
    for path, must_be_column in _parse_references(expression):
        if path[0].lower() in by_lowercase:
            referenced.append(by_lowercase[path[0].lower()])
        elif must_be_column:
            raise create_not_found_error("column", path[0], column_names)
    return list(dict.fromkeys(referenced))


def list_operands(expression: Expression | None) -> list[Expression]:
    """Returns the user's own expressions in `expression`: usually only itself, and none for None."""
    if isinstance(expression, CompoundExpression):
        return expression.operands
    return [] if expression is None else [expression]


def _resolve_input(parameter: str, column_names: Collection[str]) -> str:
    if name := resolve_column_name(parameter, column_names):
        return name
    raise create_not_found_error("column", parameter, column_names)


def get_field_paths(expression: Expression, column_names: Collection[str]) -> set[FieldPath]:
    """Like `get_referenced_columns`, but returns the path of a struct field if only that field is read."""
    names = {name.lower(): name for name in get_referenced_columns(expression, column_names)}
    if name := resolve_column_name(expression, column_names):
        return {(name,)}
    if isinstance(expression, pl.Expr):
        paths = trees.list_polars_paths(trees.parse_polars(expression))
    else:
        paths = [path for path, _ in _parse_references(expression)]
    return {(names[root.lower()], *map(str.lower, fields)) for root, *fields in paths if root.lower() in names}


def evaluate(expression: Expression, frame: pl.DataFrame, zone: str) -> pl.Series:
    """Evaluates `expression` for each row of `frame`, whose timestamps are in `zone`, on the columns that it names."""
    if name := resolve_column_name(expression, frame.columns):
        return frame[name]
    if isinstance(expression, RowFunction):
        columns = [frame[name] for name in get_referenced_columns(expression, frame.columns)]
        return expression.evaluate_rows(columns, frame.height, zone)
    if isinstance(expression, CompoundExpression):
        return expression.evaluate(frame, zone)
    inputs = frame.select(get_referenced_columns(expression, frame.columns))
    if not inputs.width:
        inputs = pl.DataFrame({"_ht_row": pl.repeat(True, frame.height, eager=True)})
    with prefix_errors(format_expression(expression)), duckdb_client.translate_errors():
        if isinstance(expression, pl.Expr):
            prepared = _prepare_polars(expression, inputs, zone)
            if not _is_row_wise(prepared, inputs.schema):
                raise _create_row_wise_error(expression)
            return inputs.with_columns(_ht_value=prepared)["_ht_value"]
        with (
            trees.open_sandbox_connection(zone) as connection,
            duckdb_client.register_frame(connection, inputs) as table_name,
        ):
            # DuckDB allows no aggregate and no unnest in a where clause, so binding one there finds them all.
            _check_no_aggregates(connection, f"select 1 from {table_name} where ({expression}\n) is null", expression)
            values = duckdb_client.fetch_frame(
                connection, f"{_build_select(expression, inputs, zone)} from {table_name}"
            ).to_series()
        if len(values) != inputs.height:
            raise _create_row_wise_error(expression)
        return values


def aggregate_groups(expression: Expression, frame: pl.DataFrame, groups: pl.Series, zone: str) -> pl.DataFrame:
    """Returns each of the ascending `groups` with the aggregate `expression` over its rows of `frame`, in row order."""
    frame = frame.with_columns(_ht_group=groups.set_sorted())
    with prefix_errors(format_expression(expression)), duckdb_client.translate_errors():
        if isinstance(expression, pl.Expr):
            # The streaming engine may combine a group's rows in any order, and so round sums differently.
            prepared = _prepare_polars(expression, frame, zone)
            result = frame.lazy().group_by("_ht_group").agg(_ht_value=prepared).collect(engine="in-memory")
        else:
            with (
                trees.open_sandbox_connection(zone, threads=1) as connection,
                duckdb_client.register_frame(connection, frame) as table_name,
            ):
                query = f"{_build_select(expression, frame, zone)}, _ht_group from {table_name} group by _ht_group"
                result = duckdb_client.fetch_frame(connection, query).select("_ht_group", "_ht_value")
    return times.convert_to_zone(result, zone)


def aggregate_empty(expression: Expression, frame: pl.DataFrame, zone: str) -> pl.Series:
    """Returns the value of `expression` over zero rows. Raises a DeclarationError if it is not an aggregate."""
    empty = frame.clear()
    with prefix_errors(format_expression(expression)), duckdb_client.translate_errors():
        if isinstance(expression, str):
            with (
                trees.open_sandbox_connection(zone) as connection,
                duckdb_client.register_frame(connection, empty) as table_name,
            ):
                result = duckdb_client.fetch_frame(
                    connection, f"{_build_select(expression, empty, zone)} from {table_name}"
                )
        elif expression.meta.is_scalar(schema=empty.schema):
            result = empty.select(_ht_value=_prepare_polars(expression, empty, zone))
        else:
            result = empty
        if result.height != 1:
            raise DeclarationError("it is not an aggregate: it must return one value for all the rows, as sum() does.")
    return times.convert_to_zone(result, zone).to_series()


def _build_select(expression: str, frame: pl.DataFrame, zone: str) -> str:
    """Returns the select clause for `expression`, with epoch-based times as instants. In UTC they already are."""
    clause = f"select ({expression}\n) as _ht_value"
    if zone == "UTC":
        return clause
    return epochs.rewrite_sql(clause, tuple(name for name, dtype in frame.schema.items() if dtype.is_integer()))


def _prepare_polars(expression: pl.Expr, frame: pl.DataFrame, zone: str) -> pl.Expr:
    """Returns `expression` with epoch-based times as instants. Raises if Polars' zone rules differ."""
    polars_zone = zones.get_polars_zone(zone)
    prepared = epochs.rewrite_polars(expression, frame.schema, polars_zone)
    if prepared is not expression:
        try:
            frame.clear().select(prepared)
        except pl.exceptions.PolarsError:  # Polars cannot combine zoned times with naive ones, such as a literal
            prepared = epochs.rewrite_polars(expression, frame.schema, polars_zone, as_naive=True)
    polars_zones.check_expression(prepared, frame, zone)
    return prepared


def evaluate_condition(condition: Expression, frame: pl.DataFrame, zone: str) -> pl.Series:
    """Returns whether `condition` is true in each row. Null counts as false."""
    result = evaluate(condition, frame, zone)
    if result.dtype not in (pl.Boolean, pl.Null):
        raise DeclarationError(
            f"{format_expression(condition)} gives {result.dtype}, not true or false. Compare it to something."
        )
    return result.cast(pl.Boolean).fill_null(False)


def evaluate_in_zone(expression: Expression, frame: pl.DataFrame, zone: str) -> pl.Series:
    """Like `evaluate`, but converts a timestamp result to `zone`, for results that users see."""
    return times.convert_to_zone(evaluate(expression, frame, zone).to_frame(), zone).to_series()


def format_expression(expression: Expression) -> str:
    """Returns `expression` in backticks for a message, truncated if it is long."""
    text = str(expression)
    if len(text) > _MAX_MESSAGE_LENGTH:
        text = text[:_MAX_MESSAGE_LENGTH] + "..."
    return f"`{text}`"


def serialize_expression(expression: Expression) -> Any:
    """Returns `expression` as JSON data that is equal in every process."""
    return expression if isinstance(expression, str) else _canonicalize_tree(trees.parse_polars(expression))


def check_deterministic(tree: Any) -> None:
    """Raises a DeclarationError if the value of the parsed SQL `tree` depends on when or where it runs."""
    _verify_sql_guards()
    _check_nodes_deterministic(tree)


def _check_nodes_deterministic(tree: Any) -> None:
    trees.check_sql_nodes(tree)
    for node in trees.iter_nodes(tree):
        name = ""
        if node.get("class") == "FUNCTION":
            name = node["function_name"].lower()
            if name == "age" and len(node["arguments"]) < 2:
                raise DeclarationError("age() with one argument reads the clock. Give it two times.")
        elif node.get("class") == "COLUMN_REF" and node["column_names"][-1].lower() in _CLOCK_KEYWORDS:
            name = node["column_names"][-1].lower()
        for reason, names in NONDETERMINISTIC_FUNCTIONS.items():
            if name in names:
                raise DeclarationError(
                    f"{name}() {reason}, so its past values cannot be repeated. "
                    "For the time, use `cutoff` in an expression or {{ as_of }} in a SQL model. "
                    "For a pseudorandom value, hash() a key."
                )


@lru_cache(maxsize=4096)
def _parse_references(expression: str) -> list[tuple[list[str], bool]]:
    """Returns each dotted name in an SQL expression, and whether it must be a column."""
    try:
        # The second form must parse too: it cannot if the text closes the parenthesis to add clauses of its own.
        tree = trees.parse_sql(f"select ({expression}\n)")
        trees.parse_sql(f"select [{expression}\n]")
        check_deterministic(tree)
    except DeclarationError as error:
        raise DeclarationError(
            f"{format_expression(expression)} is neither a column nor a row-wise expression: {error}"
        ) from None
    return _collect_references(expression, tree)


def _collect_references(expression: str, tree: dict[str, Any]) -> list[tuple[list[str], bool]]:
    if len(tree.get("select_list", ())) != 1:
        raise trees.create_unrecognized_error("DuckDB", "no select list of one expression")
    references = []
    parameters = set()
    for node in trees.iter_nodes(tree["select_list"]):
        kind = node.get("class")
        if kind in ("SUBQUERY", "WINDOW", "POSITIONAL_REFERENCE", "PARAMETER", "STAR"):
            raise DeclarationError(f"{format_expression(expression)}: {_create_row_wise_error(expression)}")
        if kind == "LAMBDA" and node.get("syntax_type") == "LAMBDA_KEYWORD":
            parameters |= {
                child["column_names"][0] for child in trees.iter_nodes(node["lhs"]) if "column_names" in child
            }
        elif kind == "COLUMN_REF":
            references.append((node["column_names"], node["column_names"][0] not in parameters))
        elif kind == "FUNCTION":  # x.abs() parses as a function in the schema x
            references += [([name], False) for name in node["qualified_name"]["path"][:-1]]
    return references


def _check_no_aggregates(connection: duckdb_client.Connection, query: str, expression: str) -> None:
    try:
        with duckdb_client.translate_errors():
            connection.sql(query)
    except DeclarationError as error:
        if "aggregate" in str(error).lower() or "UNNEST" in str(error):
            raise _create_row_wise_error(expression) from None
        raise


@cache
def _verify_sql_guards() -> None:
    """Raises for all SQL if the guards miss a known violation, as they would if DuckDB renamed a node."""
    for probe in ("random()", "current_date", "age(x)", "(select 1)", "sum(x) over ()", "#1", "columns(*)"):
        tree = trees.parse_sql(f"select abs({probe})")
        trees.check_sql_nodes(tree)
        try:
            _check_nodes_deterministic(tree)
            _collect_references(probe, tree)
        except DeclarationError:
            continue
        raise trees.create_unrecognized_error("DuckDB", f"{probe} passes the guards")


@cache
def _verify_polars_guards() -> None:
    """Raises for all Polars expressions if the guards miss a known violation, as after Polars renames a node."""
    column = pl.col("x")
    schema = pl.Schema({"x": pl.String})
    opaque_probes = [column.map_batches(len, is_elementwise=True), column.shuffle(), pl.all()]
    missed = [probe for probe in opaque_probes if not _find_opaque_reason(probe)]
    cross_row_probes = [column.shift(-1), column.max(), column.reverse(), column.cast(pl.Categorical).to_physical()]
    missed += [probe for probe in cross_row_probes if _is_row_wise(probe, schema)]
    if missed:
        raise trees.create_unrecognized_error("Polars", f"{missed[0]} passes the guards")


def _check_not_opaque(expression: pl.Expr) -> None:
    _verify_polars_guards()
    if reason := _find_opaque_reason(expression):
        raise DeclarationError(f"{format_expression(expression)} {reason}")


def _find_opaque_reason(expression: pl.Expr) -> str | None:
    """Returns why the result of `expression` may depend on more than the columns it names, or None."""
    tree = trees.parse_polars(expression)
    keys = {key for node in trees.iter_nodes(tree) for key in node}
    if keys & {"AnonymousFunction", "AnonymousAgg", "Python", "FfiPlugin", "callback"}:
        return (
            "is not row-wise: it calls a Python function, which could read anything. "
            "Use Polars' own expressions, or an @ht.model."
        )
    if keys & {"Random", "Sample", "Shuffle"} or any(node.get("method") == "Random" for node in trees.iter_nodes(tree)):
        return "is not row-wise: it draws random numbers. Use hash() of a key."
    if "Selector" in keys:
        return "selects columns by pattern. Name each with pl.col."
    trees.list_subexpressions(tree)  # raises for a node of any other unknown kind
    return None


def _is_row_wise(expression: pl.Expr, schema: pl.Schema) -> bool:
    meta = expression.meta
    try:
        keeps_length = meta.is_length_preserving(schema=schema) is True
        is_constant = not meta.root_names() and meta.is_scalar(schema=schema) is True
        is_separable = meta.is_row_separable(schema=schema) is True
    except (AttributeError, TypeError) as error:
        raise trees.create_unrecognized_error("Polars", str(error)) from None
    return (keeps_length or is_constant) and is_separable and not _reads_category_codes(expression, schema)


def _reads_category_codes(expression: pl.Expr, schema: pl.Schema) -> bool:
    """Returns whether `expression` may read a category's code, which depends on the rows that came before it."""
    serialized = json.dumps(trees.parse_polars(expression))
    has_categories = "Categorical" in serialized or any("Categorical" in str(dtype) for dtype in schema.values())
    return has_categories and 'Physical"' in serialized


def _create_row_wise_error(expression: Expression) -> DeclarationError:
    guesses_format = isinstance(expression, pl.Expr) and "strptime" in str(expression)
    return DeclarationError(
        "it is not row-wise: it reads other rows or tables, which could leak future data. "
        + ("Give the time format." if guesses_format else "Use a feature such as ht.mean or ht.lag, or a SQL model.")
    )


def _canonicalize_tree(tree: Any, is_member_list: bool = False) -> Any:
    """Returns `tree` with the members of each `is_in` sorted, because a set's order differs between processes."""
    if isinstance(tree, list):
        return [_canonicalize_tree(item, is_member_list) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if is_member_list and isinstance(tree.get("List"), list):
        return sorted(map(repr, pl.read_ipc_stream(bytes(tree["List"])).to_series()))
    if "IsIn" in json.dumps(tree.get("function")):
        operand, members = tree["input"][:2]
        return tree | {"input": [_canonicalize_tree(operand), _canonicalize_tree(members, "Literal" in members)]}
    return {name: _canonicalize_tree(item, is_member_list) for name, item in tree.items()}
