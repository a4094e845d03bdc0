"""Sorted rows in the form that the kernels take, and the kernel calls that are bound to them."""

import weakref
from bisect import bisect_right
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import polars as pl

from hitherto.core import times
from hitherto.engine.index.column_values import MAX_EXACT_FLOAT, ColumnValues
from hitherto.engine.index.table_index import TableIndex
from hitherto.engine.kernels import range_reduce, reducers
from hitherto.engine.kernels.arrays import RowIndices, Versions
from hitherto.engine.kernels.search import search_event_times
from hitherto.serving.kernel_program import InexactValuesError, KernelProgram, Reduction

_LARGE_ENTITY_ROWS = 4096  # a larger entity keeps its own segment trees between requests
_MAX_LARGE_ENTITIES = 32
_MAX_SINGLE_LOOKUPS = 32  # more values are gathered at once


class RowSegment:
    """Sorted rows in the form that a program's kernels take. It is for one thread, and cutoffs must not decrease."""

    def __init__(self, program: KernelProgram, event_times: np.ndarray, inputs: list[reducers.Inputs]) -> None:
        self.program, self.event_times, self.inputs = program, event_times, inputs
        # The columns that lookups read, in parts. A row's lookup id is its position in their concatenation.
        self.lookup_parts: list[dict[str, pl.Series]] = []
        self.part_starts = [0]
        self.lookup_ids: np.ndarray | None = None  # None if it is each row's own position
        self._calls: dict[int, _BoundCalls] = {}
        self.shared_trees = self._allocate_trees(_LARGE_ENTITY_ROWS)
        self._large_trees: dict[int, list[range_reduce.Tree]] = {}

    @classmethod
    def from_index(cls, program: KernelProgram, index: TableIndex) -> Self:
        """Returns a segment that refers to the arrays of `index`."""
        segment = cls(program, index.event_times, [get_inputs(reduction, index) for reduction in program.reductions])
        segment.add_lookup_part(index)
        for reduction in program.reductions:
            if reduction.needs_exact_values and reduction.not_null is not None:
                check_exact(ColumnValues(index, reduction.not_null, reduction.where).magnitude, index.max_entity_rows)
        return segment

    def add_lookup_part(self, index: TableIndex) -> int:
        """Appends the lookups' columns of `index`, and returns the lookup id of its first row."""
        features = {name: self.program.features[name] for name in self.program.lookups}
        self.lookup_parts.append(
            {
                name: index.get_column(feature.x, feature.where)
                for name, feature in features.items()
                if feature.x is not None
            }
        )
        self.part_starts.append(self.part_starts[-1] + len(index.event_times))
        return self.part_starts[-2]

    def invalidate_rows(self, entity_start: int, low: int, high: int) -> None:
        """Makes the segment trees forget the rows from `low` to before `high`, which have been overwritten."""
        for tree in self._large_trees.get(entity_start, self.shared_trees):
            if tree[3][0] == entity_start:
                range_reduce.invalidate_rows(tree, low, high)

    def compute_features(self, starts: RowIndices, stops: RowIndices, cutoff: int) -> dict[str, list[Any]]:
        """Returns each feature for the entities that have the rows from `starts` to before `stops`."""
        program, count = self.program, len(starts)
        step = 1 << max(count.bit_length() - 3, 0)  # rounding up the size limits the number of bindings
        size = -(-count // step) * step
        calls = self._calls.get(size) or self._calls.setdefault(size, _BoundCalls(self, size))
        program.update_offsets(cutoff)
        calls.run_kernels(starts, stops, cutoff)
        counts, states = calls.counts[:, :count], calls.states[:, :count]
        features = program.convert_states(counts, states)
        for name in program.lookups:
            window = program.rows[name]
            pairs = zip(states[window].tolist(), counts[window].tolist(), strict=True)
            features[name] = self._look_up_values(
                name, [int(row) if is_found else None for row, is_found in pairs], cutoff
            )
        return features

    def get_large_trees(self, start: int, stop: int) -> list[range_reduce.Tree]:
        """Returns the trees of one entity, of which the least recently used ones are dropped."""
        trees = self._large_trees[start] = self._large_trees.pop(start, []) or self._allocate_trees(stop - start)
        if len(self._large_trees) > _MAX_LARGE_ENTITIES:
            del self._large_trees[next(iter(self._large_trees))]
            for calls in self._calls.values():
                calls.large_calls.clear()
        return trees

    def _allocate_trees(self, row_count: int) -> list[range_reduce.Tree]:
        return [range_reduce.allocate_tree(row_count, len(reduction.windows)) for reduction in self.program.reductions]

    def _look_up_values(self, name: str, rows: list[int | None], cutoff: int) -> list[Any]:
        if self.program.features[name].x is None:
            return [None if row is None else (cutoff - int(self.event_times[row])) / times.SECOND for row in rows]
        if self.lookup_ids is None and len(rows) > _MAX_SINGLE_LOOKUPS:
            return self.lookup_parts[0][name].gather(pl.Series(rows, dtype=pl.UInt32)).to_list()
        return [None if row is None else self._look_up_value(name, row) for row in rows]

    def _look_up_value(self, name: str, row: int) -> Any:
        lookup_id = row if self.lookup_ids is None else int(self.lookup_ids[row])
        part = bisect_right(self.part_starts, lookup_id) - 1
        return self.lookup_parts[part][name][lookup_id - self.part_starts[part]]


class _BoundCalls:
    """A segment's kernel calls, bound to arrays for `size` requests."""

    def __init__(self, segment: RowSegment, size: int) -> None:
        program = segment.program
        self._program, self._inputs, self._get_large_trees = (
            program,
            segment.inputs,
            weakref.WeakMethod(segment.get_large_trees),
        )
        self._starts, self._stops, self._pending = np.zeros((3, size), np.int32)
        self._cutoffs, self._large_request = np.zeros(size, np.int64), np.zeros(1, np.int32)
        self._bounds = np.zeros((len(program.offsets), size), np.int32)
        self.counts = np.zeros((program.window_count, size), np.int64)
        self.states = np.zeros((3 * program.window_count, size))
        self._search = search_event_times.bind(
            segment.event_times, self._starts, self._stops, self._cutoffs, program.offsets, (0, size), self._bounds
        )
        self._short_calls = []
        for reduction, inputs in zip(program.reductions, segment.inputs, strict=True):
            reducer, (ranges, results) = reduction.reducer, self._get_arrays(reduction)
            self._short_calls.append(
                range_reduce.reduce_short_ranges.bind(
                    inputs, reducer.scan, reducer.direction, ranges, self._cutoffs, (0, size), results, self._pending
                )
            )
        self._long_calls = self._bind_long_calls(self._pending, segment.shared_trees)
        self.large_calls: dict[int, list[Callable[[], None]]] = {}  # by the entity's first row

    def run_kernels(self, starts: RowIndices, stops: RowIndices, cutoff: int) -> None:
        count, pending = len(starts), self._pending
        self._starts[:count], self._stops[:count] = starts, stops
        if count < len(pending):
            self._starts[count:] = self._stops[count:] = 0
        self._cutoffs.fill(cutoff)
        self._search()
        large_calls = None
        for number, reduce_short in enumerate(self._short_calls):
            pending_count = reduce_short()
            if not pending_count:
                continue
            if large_calls is None:
                large_calls = self._get_large_calls(starts, stops)
            for request, calls in large_calls.items():
                self._large_request[0] = request
                calls[number]()
            if large_calls:
                remaining = [request for request in pending[:pending_count].tolist() if request not in large_calls]
                if not (pending_count := len(remaining)):
                    continue
                pending[:pending_count] = remaining
            if pending_count < len(pending):  # the kernel skips a request that it has just computed
                pending[pending_count:] = pending[pending_count - 1]
            self._long_calls[number]()

    def _get_large_calls(self, starts: RowIndices, stops: RowIndices) -> dict[int, list[Callable[[], None]]]:
        """Returns, for each request of a large entity, the calls that use that entity's trees."""
        calls = {}
        for request in (stops - starts > _LARGE_ENTITY_ROWS).nonzero()[0].tolist():
            start = int(starts[request])
            trees = self._get_large_trees()(start, int(stops[request]))  # type: ignore[misc]
            if start not in self.large_calls:
                self.large_calls[start] = self._bind_long_calls(self._large_request, trees)
            calls[request] = self.large_calls[start]
        return calls

    def _bind_long_calls(self, pending: RowIndices, trees: list[range_reduce.Tree]) -> list[Callable[[], None]]:
        calls, entity_ranges = [], (self._starts, self._stops)
        for reduction, inputs, tree in zip(self._program.reductions, self._inputs, trees, strict=True):
            reducer, (ranges, results) = reduction.reducer, self._get_arrays(reduction)
            calls.append(
                range_reduce.reduce_long_ranges.bind(
                    inputs, reducer.scan, reducer.merge, ranges, self._cutoffs, entity_ranges, pending, results, tree
                )
            )
        return calls

    def _get_arrays(self, reduction: Reduction) -> tuple[range_reduce.Ranges, range_reduce.Results]:
        rows = slice(reduction.first_row, reduction.first_row + len(reduction.windows))
        second, third, fourth = (states[rows] for states in np.split(self.states, 3))
        return (self._bounds, np.array(reduction.windows, np.int32)), (self.counts[rows], second, third, fourth)


def check_exact(magnitude: float, row_count: int) -> None:
    """Raises an InexactValuesError if the sum of that many such integers, plus another such sum, might be rounded."""
    if magnitude * row_count >= MAX_EXACT_FLOAT // 2:
        raise InexactValuesError


def get_inputs(reduction: Reduction, index: TableIndex) -> reducers.Inputs:
    """Returns the arrays that `reduction` reads."""
    versions: Versions = index.get_versions(reduction.where, not_null=reduction.not_null)
    if not reduction.needs_values:
        return versions, np.empty(0), reduction.half_life
    assert reduction.not_null is not None
    values = ColumnValues(index, reduction.not_null, reduction.where)
    return versions, values.floats, reduction.half_life
