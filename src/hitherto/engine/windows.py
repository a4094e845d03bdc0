"""The range of rows that a window covers for each request, and the kernels that run over it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hitherto.core import times
from hitherto.core.times import Instants
from hitherto.engine.index.table_index import TableIndex
from hitherto.engine.kernels import block_sums, holistic_aggregates, last_rows, range_reduce, reducers
from hitherto.engine.kernels.arrays import Floats, RowIndices, Versions, allocate_array
from hitherto.engine.kernels.lists import IndexLists
from hitherto.engine.kernels.reducers import Reducer
from hitherto.engine.kernels.search import search_event_times
from hitherto.engine.kernels.take import TakeIndices
from hitherto.engine.kernels.threads import run_in_partitions
from hitherto.engine.request_batch import RequestBatch
from hitherto.engine.request_order import order_requests
from hitherto.engine.window_bounds import Bound

_MAX_SCANNED_ROWS = 128  # for each request and each row that counts, on average; above this, a search is faster


class EntityRanges:
    """For each request of a batch, the range of a table's rows that belong to its entity."""

    def __init__(self, index: TableIndex, batch: RequestBatch) -> None:
        self.index, self.batch = index, batch
        self.starts, self.stops = batch.locate_entities(index.keys, index.offsets)

    def search_offsets(self, anchors: Instants, offsets_micros: Sequence[int]) -> RowIndices:
        """Returns, for each offset and request, the first row with an event time of at least anchor plus offset."""
        rows = allocate_array((len(offsets_micros), len(anchors)), np.int32)
        anchors, offsets = np.ascontiguousarray(anchors), np.array(offsets_micros, np.int64)

        def search_partition(requests: slice) -> None:
            request_range = requests.start, requests.stop
            search_event_times(self.index.event_times, self.starts, self.stops, anchors, offsets, request_range, rows)

        run_in_partitions(search_partition, len(anchors), self.index.threads)
        return rows

    def search_bounds(self, anchors: Instants, bounds: Iterable[Bound]) -> dict[Bound, RowIndices]:
        """Like `search_offsets`, for bounds that may be in calendar units."""
        zone, rows = self.index.zone, {}
        elapsed_bounds = []
        for bound in dict.fromkeys(bounds):
            if times.has_fixed_length(bound.offset, zone):
                elapsed_bounds.append(bound)
            else:
                [rows[bound]] = self.search_offsets(bound.apply_to(anchors, zone), [0])
        offsets = [bound.offset.nominal_micros + bound.extra_micros for bound in elapsed_bounds]
        return rows | dict(zip(elapsed_bounds, self.search_offsets(anchors, offsets), strict=True))


@dataclass(frozen=True, eq=False)
class Window:
    """For each request of a batch, a range of its entity's rows."""

    entity_ranges: EntityRanges
    lows: RowIndices
    highs: RowIndices

    @property
    def lengths(self) -> RowIndices:
        """The number of rows in each range, including those that do not count."""
        return np.maximum(self.highs - self.lows, 0)

    def count_rows(self, versions: Versions) -> NDArray[np.int64]:
        """Returns the number of rows that count in each window."""
        return reduce_windows([self], reducers.TOTAL, versions, None, ())[reducers.COUNT][0]

    def count_sparse_rows(self, versions: Versions) -> NDArray[np.int64] | None:
        """Like `count_rows`, but returns None unless so few rows count that searching for them beats a scan."""
        scanned_row_count = self.lengths.sum()
        if scanned_row_count <= _MAX_SCANNED_ROWS * len(self.lows):
            return None
        row_counts = self.count_rows(versions)
        return row_counts if scanned_row_count > _MAX_SCANNED_ROWS * row_counts.sum() else None

    def select_rows(self, reducer: Reducer, versions: Versions) -> TakeIndices:
        """Returns the row that FIRST or LAST selects, in the caller's order of requests."""
        counts, rows, _, _ = reduce_windows([self], reducer, versions, None, [reducers.ROW])
        sorted_rows = allocate_array(len(self.lows), np.int32)
        np.subtract(rows[0], counts[0] == 0, out=sorted_rows, casting="unsafe")  # -1 for none
        selected = self.entity_ranges.batch.inverse_order.take_array(sorted_rows)
        is_found = (selected >= 0) & (len(sorted_rows) > 0)  # an empty batch gives arbitrary rows
        return TakeIndices(selected, is_found, self.entity_ranges.index.threads)

    def find_last_rows(self, versions: Versions, step: int, capacities: np.ndarray) -> IndexLists:
        """Returns every `step`th row that counts, going back from each window's end, or -1 where there is none.

        Request `r` gets `capacities[r]` entries, oldest first.
        """
        ranges, lists = self.entity_ranges, IndexLists.allocate(capacities)
        offsets, rows = lists
        windows = np.ascontiguousarray(self.lows), np.ascontiguousarray(self.highs), ranges.batch.visibility_times

        def find_partition(requests: slice) -> None:
            tree = last_rows.allocate_tree(ranges.index.max_entity_rows)
            entity_ranges, request_range = (ranges.starts, ranges.stops), (requests.start, requests.stop)
            last_rows.find_last_rows(versions, windows, entity_ranges, request_range, step, offsets, tree, rows)

        run_in_partitions(find_partition, len(self.lows), ranges.index.threads)
        return lists

    def keep_last_rows(self, versions: Versions, row_count: int) -> "Window":
        """Returns the windows shortened at their start, to hold at most `row_count` rows that count."""
        first_rows = self.find_last_rows(versions, row_count, np.ones(len(self.lows), np.int64)).indices
        return Window(self.entity_ranges, np.maximum(self.lows, first_rows), self.highs)

    def drop_last_rows(self, versions: Versions, row_count: int) -> "Window":
        """Returns the windows shortened at their end by `row_count` rows that count."""
        first_dropped = self.find_last_rows(versions, row_count, np.ones(len(self.lows), np.int64)).indices
        return Window(self.entity_ranges, self.lows, np.maximum(self.lows, first_dropped))

    def aggregate_ranks(
        self,
        operation: int,
        versions: Versions,
        ranks: RowIndices,
        rank_count: int,
        q: float = 0.0,
        top_ranks: IndexLists | None = None,
        sparse_counts: np.ndarray | None = None,
    ) -> RowIndices:
        """Returns the three rows of results of `holistic_aggregates.aggregate_ranks`. TOP_N fills `top_ranks`.

        With `sparse_counts`, from `count_sparse_rows`, the kernel reads a copy of only the rows that count.
        """
        ranges, level_offsets = self.entity_ranges, holistic_aggregates.compute_level_offsets(rank_count)
        results = allocate_array((3, len(self.lows)), np.int32)
        list_offsets, list_ranks = top_ranks or IndexLists.allocate(np.zeros(0, np.int64))

        def aggregate_partition(requests: slice) -> None:
            cutoffs = ranges.batch.visibility_times[requests]
            if sparse_counts is None:
                input_versions, input_ranks = versions, ranks
                windows = self.lows[requests], self.highs[requests], cutoffs
                order, windows = order_requests(versions, ranges.starts[requests], ranges.stops[requests], windows)
            else:
                rows, _ = self.list_sparse_rows(versions, requests, sparse_counts)
                known_at, input_ranks, order = versions[1][rows], ranks[rows], np.arange(len(cutoffs))
                input_versions = known_at, known_at, np.empty(0, np.int64), np.empty(0, np.uint8)
                highs = sparse_counts[requests].cumsum(dtype=np.int32)
                windows = highs - sparse_counts[requests].astype(np.int32), highs, cutoffs
            buffers = holistic_aggregates.allocate_buffers(
                level_offsets, len(input_ranks), ranges.index.max_entity_rows
            )
            outputs = requests.start, results, list_offsets, list_ranks
            holistic_aggregates.aggregate_ranks(
                operation, q, input_versions, input_ranks, level_offsets, windows, order, buffers, outputs
            )

        run_in_partitions(aggregate_partition, len(self.lows), ranges.index.threads)
        return results

    def list_rows(self, versions: Versions, requests: slice) -> tuple[NDArray[np.uint32], RowIndices]:
        """Returns the rows that count for a slice of the requests, in order, and the request of each."""
        lows, highs = self.lows[requests], self.highs[requests]
        rows, row_requests = allocate_array((2, int(np.maximum(highs - lows, 0).sum())), np.int32)
        cutoffs = self.entity_ranges.batch.visibility_times[requests]
        row_count = holistic_aggregates.list_rows(versions, lows, highs, cutoffs, rows, row_requests)
        return rows[:row_count].view(np.uint32), row_requests[:row_count] + requests.start

    def list_sparse_rows(
        self, versions: Versions, requests: slice, row_counts: np.ndarray
    ) -> tuple[NDArray[np.uint32], RowIndices]:
        """Like `list_rows`, but skips the runs of rows that do not count. `row_counts` is from `count_sparse_rows`."""
        ranges, (offsets, rows) = self.entity_ranges, IndexLists.allocate(row_counts[requests])
        windows = self.lows[requests], self.highs[requests], ranges.batch.visibility_times[requests]
        entity_ranges = ranges.starts[requests], ranges.stops[requests]
        tree = last_rows.allocate_tree(ranges.index.max_entity_rows)
        last_rows.find_last_rows(versions, windows, entity_ranges, (0, len(offsets) - 1), 1, offsets, tree, rows)
        row_requests = np.arange(requests.start, requests.stop, dtype=np.int32).repeat(row_counts[requests])
        return rows.view(np.uint32), row_requests


def reduce_windows(
    windows: Sequence[Window],
    reducer: Reducer,
    versions: Versions,
    values: Floats | None,
    fields: Collection[int],
    half_life: float = 1.0,
    block_totals: Floats | None = None,
) -> range_reduce.Results:
    """Returns the counts and the listed `fields` of a reducer's states, for windows of one batch in its order.

    With `block_totals`, the reducer is TOTAL and `block_sums` applies to the table.
    """
    ranges = windows[0].entity_ranges
    request_count, cutoffs = len(ranges.starts), ranges.batch.visibility_times
    inputs = versions, np.empty(0) if values is None else values, half_life
    row_ranges = _stack_bounds(windows)
    second, third, fourth = (
        allocate_array((len(windows) if field in fields else 0, request_count), np.float64) for field in (1, 2, 3)
    )
    results = allocate_array((len(windows), request_count), np.int64), second, third, fourth

    def reduce_partition(requests: slice) -> None:
        pending = allocate_array(requests.stop - requests.start, np.int32)
        pending_count = range_reduce.reduce_short_ranges(
            inputs,
            reducer.scan,
            reducer.direction,
            row_ranges,
            cutoffs,
            (requests.start, requests.stop),
            results,
            pending,
        )
        if pending_count and block_totals is not None:
            pending_count = block_sums.sum_ranges(
                versions[0],
                inputs[1],
                block_totals,
                row_ranges,
                cutoffs,
                ranges.starts,
                pending[:pending_count],
                results,
                block_sums.allocate_block_cache(len(windows)),
            )
        if pending_count:
            tree = range_reduce.allocate_tree(ranges.index.max_entity_rows, len(windows))
            entity_ranges = ranges.starts, ranges.stops
            range_reduce.reduce_long_ranges(
                inputs,
                reducer.scan,
                reducer.merge,
                row_ranges,
                cutoffs,
                entity_ranges,
                pending[:pending_count],
                results,
                tree,
            )

    run_in_partitions(reduce_partition, request_count, ranges.index.threads)
    return results


def _stack_bounds(windows: Sequence[Window]) -> range_reduce.Ranges:
    """Returns the windows' distinct bounds as one array, and the two rows of it that each window has."""
    bounds = {id(bound): bound for window in windows for bound in (window.lows, window.highs)}
    positions = {key: position for position, key in enumerate(bounds)}
    stacked = allocate_array((len(bounds), len(windows[0].lows)), np.int32)
    np.stack(list(bounds.values()), out=stacked)
    return stacked, np.array([(positions[id(w.lows)], positions[id(w.highs)]) for w in windows], np.int32)
