"""Computes each aggregate: from a column of any type to the kernels' numbers, and back."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import polars as pl

from hitherto.core.expressions import Expression
from hitherto.engine import custom_aggregates, trends
from hitherto.engine.index.column_values import MAX_EXACT_FLOAT, ColumnValues, convert_to_floats
from hitherto.engine.kernels import block_sums, holistic_aggregates, reducers
from hitherto.engine.kernels.arrays import Floats, RowIndices, Versions
from hitherto.engine.kernels.lists import IndexLists
from hitherto.engine.kernels.reducers import COUNT, MAX, MIN, SUM, Reducer
from hitherto.engine.kernels.take import TakeIndices, create_nullable_column
from hitherto.engine.windows import Window, reduce_windows
from hitherto.errors import DataError
from hitherto.project.declarations.features import Feature

# The functions that share one scan of all their windows, and the field of the state that each needs.
SUMMARY_FIELDS = {"count": COUNT, "sum": SUM, "mean": SUM, "max": MAX, "min": MIN}

_DIGIT_BASE = 2**21  # a float holds the sum of 2 ** 31 such digits exactly
_MAX_PADDED_LIST_LENGTH = 16  # for a larger `n`, an extra pass finds each list's length, which bounds the memory
_MAX_COPIED_ROWS = 32  # up to this `rows=`, a window whose rows are far apart is copied, since its start can jump


class Aggregator:
    """Computes aggregates of one expression under one filter, in the caller's order of requests.

    Each aggregate of `core.feature_functions` that reads values has a method `compute_<function>`. `tasks` lists the
    calls that will be made, so that they can share their scans.
    """

    def __init__(self, x: Expression | None, where: Expression | None, tasks: Sequence[tuple[Feature, Window]]) -> None:
        ranges = tasks[0][1].entity_ranges
        self._index, self._batch = ranges.index, ranges.batch
        self._x, self._where = x, where
        summarised = [(feature, window) for feature, window in tasks if feature.function in SUMMARY_FIELDS]
        self._summary_fields = {SUMMARY_FIELDS[feature.function] for feature, _ in summarised}
        self._summary_windows = list(dict.fromkeys(window for _, window in summarised))
        self._summary_cache: dict[tuple[Window, int], np.ndarray] = {}

    def compute_feature(self, feature: Feature, window: Window) -> pl.Series:
        compute: Callable[[Feature, Window], pl.Series] = getattr(self, f"compute_{feature.function}")
        return compute(feature, window)

    def compute_count(self, feature: Feature, window: Window) -> pl.Series:
        return pl.Series(self._get_summary(window, COUNT))

    def compute_first(self, feature: Feature, window: Window) -> pl.Series:
        return window.select_rows(reducers.FIRST, self._versions).take_column(self._values.column)

    def compute_last(self, feature: Feature, window: Window) -> pl.Series:
        return window.select_rows(reducers.LAST, self._versions).take_column(self._values.column)

    def compute_sum(self, feature: Feature, window: Window) -> pl.Series:
        dtype = self._values.column.dtype
        if dtype.is_float():
            return pl.Series(self._get_summary(window, SUM)).cast(dtype)
        result_type = dtype if dtype == pl.Duration else pl.Int64()
        if not dtype.is_decimal() and self._values.magnitude * len(self._values.column) < MAX_EXACT_FLOAT:
            return pl.Series(self._get_summary(window, SUM)).cast(pl.Int64).cast(result_type)
        try:
            total = self._sum_digits(window)
            if isinstance(dtype, pl.Decimal):
                widest = pl.Decimal(38, dtype.scale)
                return (total.cast(pl.Decimal(38, 0)) * pl.Series([f"1e-{dtype.scale}"]).cast(widest)).cast(widest)
            return total.cast(pl.Int64).cast(result_type)
        except (pl.exceptions.InvalidOperationError, pl.exceptions.ComputeError):
            raise create_overflow_error() from None

    def compute_mean(self, feature: Feature, window: Window) -> pl.Series:
        counts = self._get_summary(window, COUNT)
        return self._create_average(self._get_summary(window, SUM) / np.maximum(counts, 1), counts > 0)

    def compute_std(self, feature: Feature, window: Window) -> pl.Series:
        counts, squares = self._reduce_window(
            window, reducers.VARIANCE, self._values.floats, [reducers.SQUARED_DEVIATIONS]
        )
        return self._create_average(np.sqrt(np.abs(squares) / np.maximum(counts - 1, 1)), counts > 1)

    def compute_ewm(self, feature: Feature, window: Window) -> pl.Series:
        assert feature.half_life
        fields, half_life = [reducers.WEIGHTED_SUM, reducers.TOTAL_WEIGHT], float(feature.half_life.nominal_micros)
        counts, totals, weights = self._reduce_window(window, reducers.DECAY, self._values.floats, fields, half_life)
        return self._create_average(totals / np.maximum(weights, 1), counts > 0)

    def compute_ewm_weight(self, feature: Feature, window: Window) -> pl.Series:
        """Returns the binary logarithm of the total weight behind `ewm`, where a row at the cutoff has weight 1."""
        assert feature.half_life
        fields, half_life = [reducers.TOTAL_WEIGHT, reducers.NEWEST_TIME], float(feature.half_life.nominal_micros)
        counts, weights, newest_times = self._reduce_window(
            window, reducers.DECAY, self._values.floats, fields, half_life
        )
        ages = self._batch.inverse_order.take_array(self._batch.visibility_times) - newest_times
        return create_nullable_column(np.log2(np.maximum(weights, 1)) - ages / half_life, counts > 0)

    def compute_min(self, feature: Feature, window: Window) -> pl.Series:
        return self._compute_extreme(window, MIN)

    def compute_max(self, feature: Feature, window: Window) -> pl.Series:
        return self._compute_extreme(window, MAX)

    def compute_n_unique(self, feature: Feature, window: Window) -> pl.Series:
        distinct_counts = self._aggregate_ranks(feature, window, holistic_aggregates.N_UNIQUE)[0]
        return pl.Series(self._batch.inverse_order.take_array(distinct_counts)).cast(pl.Int64)

    def compute_mode(self, feature: Feature, window: Window) -> pl.Series:
        results = self._aggregate_ranks(feature, window, holistic_aggregates.MODE)
        distinct_counts, ranks = map(self._batch.inverse_order.take_array, results[:2])
        return TakeIndices(ranks, distinct_counts > 0, self._index.threads).take_column(self._values.distinct)

    def compute_top_n(self, feature: Feature, window: Window) -> pl.Series:
        assert feature.n is not None
        distinct = self._values.distinct
        if feature.n <= _MAX_PADDED_LIST_LENGTH:
            max_lengths = window.lengths
        else:
            max_lengths = self._aggregate_ranks(feature, window, holistic_aggregates.N_UNIQUE)[0]
        lists = IndexLists.allocate(np.minimum(max_lengths, min(feature.n, len(distinct))))
        self._aggregate_ranks(feature, window, holistic_aggregates.TOP_N, lists)
        return lists.take_column(distinct, self._batch.inverse_order.indices, self._index.threads)

    def compute_last_n(self, feature: Feature, window: Window) -> pl.Series:
        assert feature.n is not None
        max_lengths = window.lengths if feature.n <= _MAX_PADDED_LIST_LENGTH else window.count_rows(self._versions)
        lists = window.find_last_rows(self._versions, 1, np.minimum(max_lengths, feature.n))
        return lists.take_column(self._values.column, self._batch.inverse_order.indices, self._index.threads)

    def compute_trend(self, feature: Feature, window: Window) -> pl.Series:
        return self._compute_moments(window).compute_slopes()

    def compute_trend_moments(self, feature: Feature, window: Window) -> pl.Series:
        return self._compute_moments(window).to_column()

    def compute_quantile(self, feature: Feature, window: Window) -> pl.Series:
        assert feature.q is not None
        results = self._aggregate_ranks(feature, window, holistic_aggregates.QUANTILE)
        counts, *ranks = map(self._batch.inverse_order.take_array, results)
        distinct = self._values.distinct_floats
        lower, upper = (TakeIndices(rank, None, self._index.threads).take_array(distinct) for rank in ranks)
        position = feature.q * (counts - 1)
        fraction = position - np.floor(position)
        with np.errstate(invalid="ignore", over="ignore"):
            values = lower + (upper - lower) * fraction
            rows = np.flatnonzero(~np.isfinite(values))  # an infinite value, or a difference that overflows
            weighted = lower[rows] * (1 - fraction[rows]) + upper[rows] * fraction[rows]
            values[rows] = np.where((fraction[rows] == 0) | (lower[rows] == upper[rows]), lower[rows], weighted)
        if np.isnan(distinct[-1:]).any():  # NaN sorts last
            _, maxima = self._reduce_window(window, reducers.SUMMARY, self._values.floats, [MAX])
            values[np.isnan(maxima)] = np.nan
        return self._create_average(values, counts > 0)

    def compute_agg(self, feature: Feature, window: Window) -> pl.Series:
        return self._batch.inverse_order.take_column(custom_aggregates.compute_aggregate(feature, window))

    @cached_property
    def _values(self) -> ColumnValues:
        assert self._x is not None
        return ColumnValues(self._index, self._x, self._where)

    @cached_property
    def _versions(self) -> Versions:
        return self._index.get_versions(self._where, not_null=self._x)

    @cached_property
    def _summaries(self) -> tuple[np.ndarray, ...]:
        needs_values = self._summary_fields != {COUNT} and self._values.is_numeric
        reducer = reducers.SUMMARY if needs_values and self._summary_fields & {MIN, MAX} else reducers.TOTAL
        values = self._values.floats if needs_values else None
        block_totals = None
        if reducer is reducers.TOTAL and block_sums.is_applicable(self._versions, self._index.max_entity_rows):
            block_totals = self._values.block_totals if needs_values else np.empty(0)
        return reduce_windows(
            self._summary_windows, reducer, self._versions, values, self._summary_fields, block_totals=block_totals
        )

    def _get_summary(self, window: Window, field: int) -> np.ndarray:
        if (window, field) not in self._summary_cache:
            sorted_values = self._summaries[field][self._summary_windows.index(window)]
            self._summary_cache[window, field] = self._batch.inverse_order.take_array(sorted_values)
        return self._summary_cache[window, field]

    def _reduce_window(
        self, window: Window, reducer: Reducer, values: Floats, fields: list[int], half_life: float = 1.0
    ) -> list[np.ndarray]:
        """Returns the counts, then the listed `fields`."""
        results = reduce_windows([window], reducer, self._versions, values, fields, half_life)
        return [self._batch.inverse_order.take_array(results[field][0]) for field in (COUNT, *fields)]

    def _aggregate_ranks(
        self, feature: Feature, window: Window, operation: int, top_ranks: IndexLists | None = None
    ) -> RowIndices:
        """Returns the kernel's results, in batch order."""
        has_few_rows = feature.rows is not None and feature.rows <= _MAX_COPIED_ROWS
        sparse_counts = window.count_sparse_rows(self._versions) if has_few_rows else None
        ranks, rank_count, q = self._values.ranks, len(self._values.distinct), float(feature.q or 0)
        return window.aggregate_ranks(operation, self._versions, ranks, rank_count, q, top_ranks, sparse_counts)

    def _compute_moments(self, window: Window) -> trends.Moments:
        fields = [reducers.TIME_MEAN, reducers.VALUE_MEAN, reducers.COMOMENT]
        moments = self._reduce_window(window, reducers.COVARIANCE, self._values.floats, fields)
        event_times = self._index.get_cached("event time floats", (), lambda: self._index.event_times.astype(float))
        _, time_squares = self._reduce_window(window, reducers.COVARIANCE, event_times, [reducers.COMOMENT])
        return trends.Moments._make([*moments, time_squares])

    def _create_average(self, values: Floats, valid: np.ndarray) -> pl.Series:
        """Returns floats, except that an average of timestamps or durations has their type."""
        column, dtype = create_nullable_column(values, valid), self._values.column.dtype
        return column.round().cast(pl.Int64).cast(dtype) if dtype in (pl.Datetime, pl.Duration) else column

    def _compute_extreme(self, window: Window, field: int) -> pl.Series:
        column = self._values.column
        is_integral = column.dtype.is_integer() or column.dtype.is_temporal()
        if column.dtype.is_float() or (is_integral and self._values.magnitude < MAX_EXACT_FLOAT):
            extremes = create_nullable_column(self._get_summary(window, field), self._get_summary(window, COUNT) > 0)
            return extremes.cast(column.clear().to_physical().dtype).cast(column.dtype)
        counts, ranks = self._reduce_window(window, reducers.SUMMARY, self._values.rank_floats, [field])
        indices = TakeIndices(np.where(counts > 0, ranks, 0), counts > 0, self._index.threads)
        return indices.take_column(self._values.distinct)

    def _sum_digits(self, window: Window) -> pl.Series:
        """Returns exact sums as Int128, by summing each digit of the integers as a float."""
        total, base = pl.Series([0], dtype=pl.Int128), pl.Series([_DIGIT_BASE], dtype=pl.Int128)
        for digits in reversed(self._index.get_cached("digits", (self._x, self._where), self._split_digits)):
            if (total.cast(pl.Float64).abs() >= 1e38 / _DIGIT_BASE).any():
                raise create_overflow_error()
            _, digit_sums = self._reduce_window(window, reducers.TOTAL, digits, [SUM])
            total = total * base + pl.Series(digit_sums).cast(pl.Int128)
        return total

    def _split_digits(self) -> list[Floats]:
        """Returns the column's digits in `_DIGIT_BASE`, least significant first."""
        remainder, base = self._values.column.to_physical().cast(pl.Int128), pl.Series([_DIGIT_BASE], dtype=pl.Int128)
        magnitude, digits = self._values.magnitude, []
        while magnitude * len(remainder) >= MAX_EXACT_FLOAT:
            digits.append(convert_to_floats(remainder % base))
            remainder, magnitude = remainder // base, magnitude // _DIGIT_BASE + 1
        return [*digits, convert_to_floats(remainder)]


def create_overflow_error() -> DataError:
    return DataError("a sum overflows its integer type. Sum the column as a float: `x::double`.")
