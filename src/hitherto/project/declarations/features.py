"""The feature functions. Each reads the rows of one entity that are visible at the cutoff, relative to an anchor.

The anchor is the cutoff unless `at=` moves it. Aggregates cover the event times in `[anchor - window, anchor)`, or
all before the anchor. They skip nulls and, if no value remains, give null; counts and sums give 0.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, TypedDict, Unpack

from hitherto.core.expressions import Expression
from hitherto.core.feature_functions import FUNCTIONS
from hitherto.core.times import Duration, DurationLike, is_duration
from hitherto.errors import DeclarationError, prefix_errors
from hitherto.project.declarations import splits
from hitherto.project.declarations.base import check_expressions, parse_duration_option, set_fields


class FeatureOptions(TypedDict, total=False):
    """The keyword arguments that every feature function takes."""

    where: Expression | None
    at: DurationLike | Expression | None


class AggregateOptions(FeatureOptions, total=False):
    """The keyword arguments that every aggregate takes."""

    rows: int | None
    by: tuple[Expression, Iterable[object]] | None


@dataclass(frozen=True, eq=False)
class Feature:
    """The definition of one value for each request. Created by a feature function, such as `ht.latest` or `ht.sum`."""

    function: str
    x: Expression | None = None
    where: Expression | None = None
    at: Duration | Expression | None = None
    window: Duration | None = None
    max_age: Duration | None = None
    offset: Duration | None = None  # from the anchor to the event time that `lag` or `lead` reads
    half_life: Duration | None = None
    q: float | None = None
    n: int | None = None  # the maximum length of the list that `last_n` or `top_n` gives
    rows: int | None = None  # an aggregate reads only this many rows, the last ones
    skip: int | None = None  # `latest` reads the row this many before the last; None for 0
    by: tuple[Expression, Iterable[splits.CategoryValue]] | None = (
        None  # a view replaces the feature with one for each value
    )

    def __post_init__(self) -> None:
        check_expressions(self, "x", "where")
        if self.x is None and FUNCTIONS[self.function].needs_column:
            raise DeclarationError("expected a column or an expression, found None.")
        if is_duration(self.at):
            set_fields(self, at=Duration.parse(self.at))  # type: ignore[arg-type]
        else:
            check_expressions(self, "at")
        set_fields(
            self,
            window=parse_duration_option(self.window, "window"),
            half_life=parse_duration_option(self.half_life, "half_life"),
        )
        set_fields(self, max_age=parse_duration_option(self.max_age, "max_age", allow_zero=True))
        set_fields(self, n=_parse_count(self.n, "n", 1), rows=_parse_count(self.rows, "rows", 1))
        set_fields(self, skip=_parse_count(self.skip, "skip", 0) or None, by=splits.parse_split(self.by))

    def expand_split(self, name: str) -> dict[str, "Feature"]:
        """Returns a feature `<name>_<value>` for each value of `by`, or only this one under `name`."""
        if self.by is None:
            return {name: self}
        category, values = self.by
        conditions: list[Any] = [splits.CategoryCondition(category, value, self.where) for value in values]
        return {f"{name}_{condition.value}": replace(self, by=None, where=condition) for condition in conditions}

    def check_usable_as_label(self) -> None:
        """Raises a DeclarationError if the feature has no meaning over a window after its anchor."""
        if self.by is not None:
            raise DeclarationError("by= gives several columns, and a label is one. Use where= for one value.")
        if self.function == "time_since_first":
            raise DeclarationError("ht.time_since_first looks back from the anchor. Use ht.min of the event time.")

    @property
    def event_time_requirement(self) -> str | None:
        """The function or option that requires an event time, for error messages. None if there is none."""
        if FUNCTIONS[self.function].needs_event_time:
            return f"ht.{self.function}"
        return next((f"{name}=" for name in ("window", "max_age", "at") if getattr(self, name) is not None), None)


def _parse_count(value: object, option: str, minimum: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Integral) or not minimum <= int(value) < 2**31:
        raise DeclarationError(f"{option}= is {value!r}. Use an integer from {minimum} to {2**31 - 1}.")
    return int(value)


def _create_feature(function: str, x: Expression | None, options: FeatureOptions, **fields: object) -> Feature:
    with prefix_errors(f"ht.{function}"):
        is_lookup = FUNCTIONS[function].is_lookup
        supported = FeatureOptions.__optional_keys__ if is_lookup else AggregateOptions.__optional_keys__
        if "n" in fields and fields["n"] is None:
            raise DeclarationError("n is None. Use an integer of 1 or more.")
        if unsupported := sorted(options.keys() - supported):
            range_option = "max_age= or skip= (ht.latest only)" if is_lookup else "window=, rows=, by="
            raise DeclarationError(f"it takes no {unsupported[0]}=. Try {range_option}, where= or at=.")
        return Feature(function, x, **options, **fields)  # type: ignore[arg-type]


def latest(
    x: Expression, max_age: DurationLike | None = None, *, skip: int = 0, **options: Unpack[FeatureOptions]
) -> Feature:
    """Declares the value of `x` in the last row at or before the anchor.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        max_age: A duration. Only event times in `[anchor - max_age, anchor]` count; by default, any age.
        skip: Reads the row this many before the last one. Rows that `where` excludes are not counted.
        **options: `where`, a condition that selects rows; and `at`, which moves the anchor from the cutoff, by a
            signed duration or to an expression over request columns, `cutoff` and other features.

    Returns:
        A feature that is null if there is no such row, or if `x` is null in it.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.latest("temperature", max_age="3h")
    """
    return _create_feature("latest", x, options, max_age=max_age, skip=skip)


def lag(x: Expression, by: DurationLike, **options: Unpack[FeatureOptions]) -> Feature:
    """Declares the value of `x` in the last row whose event time is exactly `anchor - by`.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        by: A duration of zero or more.
        **options: `where`, a condition that selects rows; and `at`, which moves the anchor from the cutoff, by a
            signed duration or to an expression over request columns, `cutoff` and other features.

    Returns:
        A feature that is null if there is no such row.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.lag("sales", "7d", at="target_time")
    """
    return _create_feature("lag", x, options, offset=-(parse_duration_option(by, "by", allow_zero=True) or Duration()))


def lead(x: Expression, by: DurationLike, **options: Unpack[FeatureOptions]) -> Feature:
    """Declares the value of `x` in the last row whose event time is exactly `anchor + by`.

    In a view it reads a forecast that was known at the cutoff. In an `ht.Label` it reads the outcome.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        by: A duration of zero or more.
        **options: `where`, a condition that selects rows; and `at`, which moves the anchor from the cutoff, by a
            signed duration or to an expression over request columns, `cutoff` and other features.

    Returns:
        A feature that is null if there is no such row.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.lead("temperature", "24h")
    """
    return _create_feature("lead", x, options, offset=parse_duration_option(by, "by", allow_zero=True) or Duration())


def time_since(**options: Unpack[FeatureOptions]) -> Feature:
    """Declares the number of seconds from the event time of the row that `ht.latest` selects to the anchor.

    Args:
        **options: `where`, a condition that selects rows; and `at`, which moves the anchor from the cutoff, by a
            signed duration or to an expression over request columns, `cutoff` and other features.

    Returns:
        A feature that is null if there is no such row.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.time_since(where="amount > 100")
    """
    return _create_feature("time_since", None, options)


def count(
    x: Expression | None = None, window: DurationLike | None = None, **options: Unpack[AggregateOptions]
) -> Feature:
    """Declares the number of rows in a window.

    Args:
        x: A column name, an SQL expression or a Polars expression. If given, only its non-null values count.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is 0 if the window is empty.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.count(window="7d")
    """
    return _create_feature("count", x, options, window=window)


def sum(x: Expression, window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares the sum of `x` in a window. Integer sums are exact, and an overflow is an error.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is 0 if the window has no non-null value.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.sum("amount", window="30d")
    """
    return _create_feature("sum", x, options, window=window)


def mean(x: Expression, window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares the mean of `x` in a window.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is null if the window has no non-null value.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.mean("amount", window="30d")
    """
    return _create_feature("mean", x, options, window=window)


def min(x: Expression, window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares the minimum of `x` in a window.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is null if the window has no non-null value.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.min("amount", window="30d")
    """
    return _create_feature("min", x, options, window=window)


def max(x: Expression, window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares the maximum of `x` in a window.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is null if the window has no non-null value.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.max("amount", window="30d")
    """
    return _create_feature("max", x, options, window=window)


def std(x: Expression, window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares the sample standard deviation of `x` in a window, with `n - 1` as the divisor.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is null if the window has fewer than two non-null values.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.std("amount", window="30d")
    """
    return _create_feature("std", x, options, window=window)


def n_unique(x: Expression, window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares the exact number of distinct non-null values of `x` in a window.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is 0 if the window has no non-null value.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.n_unique("product", window="30d")
    """
    return _create_feature("n_unique", x, options, window=window)


def quantile(
    x: Expression, q: float, window: DurationLike | None = None, **options: Unpack[AggregateOptions]
) -> Feature:
    """Declares a quantile of `x` in a window, with linear interpolation.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        q: A number from 0 to 1, such as 0.5 for the median.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is null if the window has no non-null value.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.quantile("amount", 0.9, window="30d")
    """
    if not isinstance(q, int | float) or not 0 <= q <= 1:
        raise DeclarationError(f"ht.quantile: q is {q!r}. Use a number from 0 to 1, such as 0.5 for the median.")
    return _create_feature("quantile", x, options, window=window, q=float(q))


def mode(x: Expression, window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares the most frequent value of `x` in a window. A tie goes to the smallest value.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is null if the window has no non-null value.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.mode("product", window="30d")
    """
    return _create_feature("mode", x, options, window=window)


def first(x: Expression, window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares the first non-null value of `x` in a window.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is null if the window has no non-null value.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.first("channel")
    """
    return _create_feature("first", x, options, window=window)


def last(x: Expression, window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares the last non-null value of `x` in a window.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is null if the window has no non-null value.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.last("coupon", window="30d")
    """
    return _create_feature("last", x, options, window=window)


def ewm(
    x: Expression, half_life: DurationLike, window: DurationLike | None = None, **options: Unpack[AggregateOptions]
) -> Feature:
    """Declares the mean of `x` in a window, weighted by `0.5 ** (age / half_life)`.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        half_life: A duration, in which a day counts as 24 hours.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is null if the window has no non-null value.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.ewm("amount", half_life="7d")
    """
    if half_life is None:
        raise DeclarationError("ht.ewm: half_life= is required. Use a duration such as '7d'.")
    return _create_feature("ewm", x, options, window=window, half_life=half_life)


def agg(aggregate: Expression, window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares a custom aggregate over the ordered rows in a window. Its cost grows with the rows in each window.

    Args:
        aggregate: An SQL or Polars expression that gives one value for all the rows.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that has the aggregate's own value for no rows if the window is empty.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.agg("corr(amount, discount)", window="90d")
    """
    return _create_feature("agg", aggregate, options, window=window)


def last_n(x: Expression, n: int, window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares a list of the last `n` non-null values of `x` in a window, oldest first.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        n: The maximum length of the list.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is `[]` if the window has no non-null value.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.last_n("product", 5)
    """
    return _create_feature("last_n", x, options, window=window, n=n)


def top_n(x: Expression, n: int, window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares a list of the `n` most frequent values of `x` in a window, most frequent first. Ties are ascending.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        n: The maximum length of the list.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is `[]` if the window has no non-null value.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.top_n("product", 3, window="90d")
    """
    return _create_feature("top_n", x, options, window=window, n=n)


def trend(x: Expression, window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares the least-squares slope of `x` against event time in a window, per day of 24 hours.

    Args:
        x: A column name, an SQL expression or a Polars expression.
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is null unless the window has non-null values at two distinct event times.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.trend("amount", window="90d")
    """
    return _create_feature("trend", x, options, window=window)


def time_since_first(window: DurationLike | None = None, **options: Unpack[AggregateOptions]) -> Feature:
    """Declares the number of seconds from the event time of the first row in a window to the anchor.

    Args:
        window: A duration. Only event times in `[anchor - window, anchor)` count; by default, all before the anchor.
        **options: `where`, a condition that selects rows; `rows`, to read only that many of them, the last ones;
            `by=(column, values)`, for a feature `<name>_<value>` for each value; and `at`, which moves the anchor
            from the cutoff, by a signed duration or to an expression over request columns, `cutoff` and features.

    Returns:
        A feature that is null if the window is empty.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.time_since_first(where="amount > 0")
    """
    return _create_feature("time_since_first", None, options, window=window)
