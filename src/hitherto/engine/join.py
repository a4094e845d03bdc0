"""Computes features of one table for one batch of requests."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from hitherto.core import times
from hitherto.core.expressions import Expression
from hitherto.core.feature_functions import FUNCTIONS
from hitherto.core.times import Duration, Instants
from hitherto.engine import window_bounds
from hitherto.engine.aggregates import SUMMARY_FIELDS, Aggregator
from hitherto.engine.index.table_index import TableIndex, get_expression_key
from hitherto.engine.kernels import reducers
from hitherto.engine.kernels.arrays import RowIndices, allocate_array
from hitherto.engine.kernels.take import TakeIndices, copy_text_buffers, create_nullable_column
from hitherto.engine.partial_aggregates import Features, SortedTable, TimePartitionedIndex
from hitherto.engine.request_batch import RequestBatch
from hitherto.engine.windows import EntityRanges, Window
from hitherto.errors import prefix_errors
from hitherto.project.declarations.features import Feature

K = TypeVar("K")
T = TypeVar("T")
Tasks = Mapping[str, tuple[Feature, Window]]


@dataclass(frozen=True, eq=False)
class RangeBound:
    """For each request, `offset_micros` after its entry in `timestamps` or, if that is None, after its cutoff."""

    timestamps: Instants | None
    offset_micros: int

    def get_base_timestamps(self, batch: RequestBatch) -> Instants:
        """Returns the timestamps before `offset_micros` is added, in batch order."""
        return batch.cutoffs if self.timestamps is None else self.timestamps[batch.order]


Ranges = Sequence[tuple[list[RangeBound], list[RangeBound], Features]]


def compute_features(
    index: SortedTable, batch: RequestBatch, features: Features, requests: pl.DataFrame | None = None
) -> pl.DataFrame:
    """Returns a column for each feature, in the caller's order of requests.

    An `at=` expression is evaluated on `requests`. Where it is null, so is the feature.
    """
    if isinstance(index, TimePartitionedIndex):
        return index.merge_features(
            features,
            lambda partition, select: compute_features(partition, batch, select(features), requests),
            lambda name: _get_event_range(index, batch, features[name], requests),
        )
    ranges, columns = EntityRanges(index, batch), []
    for group in _group_by(features, lambda feature: get_expression_key(feature.at)):
        anchors, is_valid = _compute_anchors(next(iter(group.values())), index, batch, requests)
        anchors = window_bounds.align_anchors(anchors, index.source.has_date_events, index.zone)
        tasks = _apply_row_limits(_find_windows(ranges, anchors, group))
        lookups = {name: task for name, task in tasks.items() if _reads_one_row(task[0])}
        aggregates = {name: task for name, task in tasks.items() if name not in lookups}
        values = dict(_compute_lookups(lookups, anchors)) | dict(_compute_aggregates(index, aggregates))
        columns += _finish_columns(index, {name: values[name] for name in group}, is_valid)
    return pl.DataFrame(columns)


def compute_range_aggregates(index: SortedTable, batch: RequestBatch, ranges: Ranges) -> pl.DataFrame:
    """Returns aggregates of the rows whose event time is at or after all of a range's starts, and before its ends."""
    if isinstance(index, TimePartitionedIndex):
        bounds = {name: (starts, ends) for starts, ends, features in ranges for name in features}
        return index.merge_features(
            {name: feature for _, _, features in ranges for name, feature in features.items()},
            lambda partition, select: compute_range_aggregates(
                partition, batch, [(starts, ends, select(features)) for starts, ends, features in ranges]
            ),
            lambda name: _intersect_bounds(batch, *bounds[name]),
        )
    entity_ranges = EntityRanges(index, batch)
    rows = _search_range_bounds(entity_ranges, [bound for starts, ends, _ in ranges for bound in (*starts, *ends)])
    tasks: dict[str, tuple[Feature, Window]] = {}
    for starts, ends, features in ranges:
        lows = reduce(np.maximum, [rows[bound] for bound in starts]) if starts else entity_ranges.starts
        highs = reduce(np.minimum, [rows[bound] for bound in ends]) if ends else entity_ranges.stops
        window = Window(entity_ranges, lows, highs)
        tasks |= {name: (feature, window) for name, feature in features.items()}
    values = dict(_compute_aggregates(index, _apply_row_limits(tasks)))
    return pl.DataFrame(_finish_columns(index, values, batch.inverse_order.valid))


def _compute_anchors(
    feature: Feature, index: SortedTable, batch: RequestBatch, requests: pl.DataFrame | None
) -> tuple[Instants, NDArray[np.bool_] | None]:
    """Returns the anchors in batch order and, in the caller's order, which requests have an entity and an anchor."""
    is_valid = batch.inverse_order.valid
    if feature.at is None:
        return batch.cutoffs, is_valid
    if isinstance(feature.at, Duration):
        return times.add_duration(batch.cutoffs, feature.at, index.zone), is_valid
    assert requests is not None
    anchors = window_bounds.compute_anchors(feature, requests, batch.cutoffs, index.zone)
    if anchors.has_nulls():
        has_anchor = anchors.is_not_null().to_numpy()
        is_valid = has_anchor if is_valid is None else has_anchor & is_valid
    return TakeIndices(batch.order, None, index.threads).take_array(anchors.fill_null(0).to_numpy()), is_valid


def _find_windows(ranges: EntityRanges, anchors: Instants, features: Features) -> Tasks:
    """Pairs each feature with its window. Features with equal bounds share one."""
    if ranges.index.source.event_time is None:
        all_rows = Window(ranges, ranges.starts, ranges.stops)
        return {name: (feature, all_rows) for name, feature in features.items()}
    bounds = {name: window_bounds.get_bounds(feature) for name, feature in features.items()}
    rows = ranges.search_bounds(anchors, (bound for pair in bounds.values() for bound in pair if bound))
    windows = {
        (start, end): Window(ranges, rows[start] if start else ranges.starts, rows[end])
        for start, end in bounds.values()
    }
    return {name: (feature, windows[bounds[name]]) for name, feature in features.items()}


def _apply_row_limits(tasks: Tasks) -> Tasks:
    """Shortens the windows of the features that have `rows=` or `skip=`. Equal windows stay shared."""
    limited = {name: task for name, task in tasks.items() if task[0].rows or task[0].skip}
    shortened = dict(tasks)
    for group in _group_by(limited, lambda t: (t[1], get_expression_key(t[0].where), t[0].rows, t[0].skip)):
        first_name, (feature, window) = next(iter(group.items()))
        with prefix_errors(f"feature '{first_name}'"):
            versions = window.entity_ranges.index.get_versions(feature.where)
        if feature.rows:
            window = window.keep_last_rows(versions, feature.rows)
        if feature.skip:
            window = window.drop_last_rows(versions, feature.skip)
        shortened |= {name: (task[0], window) for name, task in group.items()}
    return shortened


def _reads_one_row(feature: Feature) -> bool:
    """Returns whether `feature` reads the first or last row of its window, whatever is null in that row."""
    properties = FUNCTIONS[feature.function]
    return properties.selects is not None and not properties.skips_nulls


def _search_range_bounds(ranges: EntityRanges, bounds: list[RangeBound]) -> dict[RangeBound, RowIndices]:
    rows: dict[RangeBound, RowIndices] = {}
    for group in _group_by({bound: bound for bound in bounds}, lambda bound: id(bound.timestamps)):
        timestamps = next(iter(group)).get_base_timestamps(ranges.batch)
        rows |= zip(group, ranges.search_offsets(timestamps, [bound.offset_micros for bound in group]), strict=True)
    return rows


def _compute_lookups(tasks: Tasks, anchors: Instants) -> Iterator[tuple[str, pl.Series]]:
    for group in _group_by(tasks, lambda t: (t[1], get_expression_key(t[0].where), FUNCTIONS[t[0].function].selects)):
        first_feature, window = next(iter(group.values()))
        index, batch = window.entity_ranges.index, window.entity_ranges.batch
        reducer = reducers.FIRST if FUNCTIONS[first_feature.function].selects == "first" else reducers.LAST
        rows = window.select_rows(reducer, index.get_versions(first_feature.where))
        for name, (feature, _) in group.items():
            with prefix_errors(f"feature '{name}'"):
                if feature.x is not None:
                    yield name, rows.take_column(index.get_column(feature.x, feature.where))
                else:
                    yield name, _compute_ages(batch.inverse_order.take_array(anchors), index.event_times, rows)


def _compute_ages(anchors: Instants, event_times: Instants, rows: TakeIndices) -> pl.Series:
    """Returns the seconds from the event time of each of `rows` to its anchor.

    NumPy divides because Polars multiplies by the reciprocal, which can differ from the online value in the last bit.
    """
    micros = rows.take_array(event_times)
    np.subtract(anchors, micros, out=micros)
    seconds = np.divide(micros, times.SECOND, out=allocate_array(len(micros), np.float64))
    return create_nullable_column(seconds, rows.valid)


def _compute_aggregates(index: TableIndex, tasks: Tasks) -> Iterator[tuple[str, pl.Series]]:
    for filtered in _group_by(tasks, lambda task: get_expression_key(task[0].where)):
        default_x = _choose_counted_expression(index, filtered)
        inputs = {name: default_x if feature.x is None else feature.x for name, (feature, _) in filtered.items()}
        for group in _group_by(inputs, get_expression_key):
            group_tasks = [tasks[name] for name in group]
            aggregator = Aggregator(next(iter(group.values())), group_tasks[0][0].where, group_tasks)
            for name in group:
                with prefix_errors(f"feature '{name}'"):
                    yield name, aggregator.compute_feature(*tasks[name])


def _choose_counted_expression(index: TableIndex, tasks: Tasks) -> Expression | None:
    """Returns an expression without nulls that is scanned anyway, so that a count of rows can share that scan."""
    for name, (feature, _) in tasks.items():
        if feature.x is not None and feature.function in SUMMARY_FIELDS:
            with prefix_errors(f"feature '{name}'"):
                if not index.get_column(feature.x, feature.where).has_nulls():
                    return feature.x
    return None


def _get_event_range(
    index: TimePartitionedIndex, batch: RequestBatch, feature: Feature, requests: pl.DataFrame | None
) -> tuple[Instants, Instants]:
    """Returns the event times that `feature` reads, in the caller's order."""
    if index.source.event_time is None:
        return _intersect_bounds(batch, [], [])
    anchors, _ = _compute_anchors(feature, index, batch, requests)
    starts, ends = window_bounds.compute_event_ranges(feature, anchors, index.source.has_date_events, index.zone)
    return batch.inverse_order.take_array(starts), batch.inverse_order.take_array(ends)


def _intersect_bounds(
    batch: RequestBatch, starts: list[RangeBound], ends: list[RangeBound]
) -> tuple[Instants, Instants]:
    """Returns the latest start and the earliest end of each request, in the caller's order."""
    lows, highs = np.full(len(batch.order), times.BEGINNING), np.full(len(batch.order), times.FOREVER)
    for bound in starts:
        lows = np.maximum(lows, bound.get_base_timestamps(batch) + bound.offset_micros)
    for bound in ends:
        highs = np.minimum(highs, bound.get_base_timestamps(batch) + bound.offset_micros)
    return batch.inverse_order.take_array(lows), batch.inverse_order.take_array(highs)


def _group_by(items: Mapping[K, T], get_key: Callable[[T], Hashable]) -> list[dict[K, T]]:
    groups: dict[Hashable, dict[K, T]] = {}
    for name, item in items.items():
        groups.setdefault(get_key(item), {})[name] = item
    return list(groups.values())


def _finish_columns(
    index: TableIndex, columns: dict[str, pl.Series], is_valid: NDArray[np.bool_] | None
) -> list[pl.Series]:
    """Sets invalid requests to null. Text is copied, since gathered text would still refer to a mapped file."""
    if index.source.is_mapped:
        columns = {name: copy_text_buffers(column) for name, column in columns.items()}
    frame = pl.DataFrame(columns)
    if is_valid is not None:
        frame = frame.select(pl.when(pl.Series(is_valid)).then(pl.all()).name.keep())
    return frame.get_columns()
