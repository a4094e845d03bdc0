"""Kernels for aggregates that cannot be merged, and need a histogram of the values or the rows themselves.

Values are given as dense ranks. While an entity's windows overlap, one histogram slides along them, adding and removing
only the rows that differ. A window that overlaps little with the previous one is computed from its rows alone.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hitherto.core.times import FOREVER, Instants
from hitherto.engine.kernels.arrays import RowIndices, Versions
from hitherto.engine.kernels.jit import Kernel, prefetch
from hitherto.engine.kernels.visibility import get_next_change, is_counted

N_UNIQUE, MODE, QUANTILE, TOP_N = range(4)

# The histogram, counts for windows computed alone, each row's flags, one window's ranks, a heap of the cutoffs at which
# rows' visibility changes, and a heap of one window's most frequent ranks.
Buffers = tuple[RowIndices, RowIndices, NDArray[np.uint8], RowIndices, Instants, NDArray[np.int64]]
# The number of the first request, three rows of results, and the offsets and entries of the lists that TOP_N fills.
Outputs = tuple[int, RowIndices, NDArray[np.int64], RowIndices]

# The histogram is a tree. Each node has the sum (for a mode, the maximum) of `_FANOUT` nodes of the level below.
_FANOUT_BITS = 4
_FANOUT = 1 << _FANOUT_BITS
_IN_HISTOGRAM, _IN_HEAP = 1, 2
_PREFETCH_DISTANCE = 16  # requests
_RANK_BITS = 32
_RANK_MASK = (1 << _RANK_BITS) - 1


def compute_level_offsets(rank_count: int) -> RowIndices:
    """Returns where each level of a histogram starts. The last level has one node."""
    offsets, node_count = [0], rank_count
    while len(offsets) == 1 or node_count > 1:
        node_count = max(-(-node_count // _FANOUT), 1)
        offsets.append(offsets[-1] + node_count * _FANOUT)
    return np.array(offsets, np.int32)


def allocate_buffers(level_offsets: RowIndices, row_count: int, max_entity_rows: int) -> Buffers:
    return (
        np.zeros(level_offsets[-1] + 1, np.int32),
        np.zeros(level_offsets[1], np.int32),
        np.zeros(row_count, np.uint8),
        np.empty(max_entity_rows + 1, np.int32),
        np.empty((max_entity_rows + 1, 2), np.int64),
        np.empty((max_entity_rows + 1, 2), np.int64),
    )


@Kernel
def list_rows(
    versions: Versions, lows: RowIndices, highs: RowIndices, cutoffs: Instants, rows: RowIndices, requests: RowIndices
) -> int:
    """Writes the rows that count for each request to `rows`, and their request to `requests`. Returns their number."""
    row_count = 0
    for request in range(len(lows)):
        for row in range(lows[request], highs[request]):
            rows[row_count], requests[row_count] = row, request
            row_count += is_counted(versions, row, cutoffs[request])
    return row_count


@Kernel
def aggregate_ranks(
    operation: int,
    q: float,
    versions: Versions,
    ranks: RowIndices,
    level_offsets: RowIndices,
    windows: tuple[RowIndices, RowIndices, Instants],
    order: NDArray[np.intp],
    buffers: Buffers,
    outputs: Outputs,
) -> None:
    """Writes a count and two ranks to each request's column of the results, computing the requests in `order`.

    For QUANTILE they are the number of values and the two around the quantile. For N_UNIQUE and MODE they are the
    number of distinct values and the mode. TOP_N instead fills each list with the most frequent ranks, then with -1.
    """
    lows, highs, cutoffs = windows
    histogram, rank_counts, row_flags, window_ranks, heap, top_heap = buffers
    first_request, results, list_offsets, list_ranks = outputs
    low, high, previous_cutoff, count, heap_size, new_low, new_high = 0, 0, -FOREVER, 0, 0, 0, 0
    for position in range(len(order)):
        upcoming_request = order[min(position + _PREFETCH_DISTANCE, len(order) - 1)]
        for row in (np.int64(lows[upcoming_request]), np.int64(highs[upcoming_request]) - 1):
            prefetch(ranks, row)
            prefetch(versions[1], row)
        index, request = order[position], first_request + order[position]
        distance = abs(lows[index] - new_low) + abs(highs[index] - new_high)
        new_low, new_high, cutoff = np.int64(lows[index]), np.int64(highs[index]), cutoffs[index]
        if new_high - new_low <= 24 + 4 * distance:
            size = 0
            for row in range(new_low, new_high):
                window_ranks[np.uint64(size)] = ranks[np.uint64(row)]
                size += is_counted(versions, row, cutoff)
            if operation == TOP_N:
                entries = list_offsets[request], list_offsets[request + 1]
                _write_window_top_ranks(window_ranks, size, rank_counts, top_heap, list_ranks, entries)
                continue
            result = _aggregate_window(operation, q, window_ranks, size, rank_counts) if size else (0, 0, 0)
            results[0, request], results[1, request], results[2, request] = result
            continue
        if cutoff < previous_cutoff or new_low >= high or new_high <= low:
            for entry in range(heap_size):
                row_flags[heap[entry, 1]] &= _IN_HISTOGRAM
            heap_size = 0
            changed_ranges = ((low, high), (new_low, new_high))
        else:
            changed_ranges = ((min(low, new_low), max(low, new_low)), (min(high, new_high), max(high, new_high)))
        low, high, previous_cutoff = new_low, new_high, cutoff
        range_index, row = 0, changed_ranges[0][0]
        while True:  # updates each row that entered or left the window, then each whose visibility has changed
            if range_index < 2 and row >= changed_ranges[range_index][1]:
                range_index, row = range_index + 1, changed_ranges[1][0]
                continue
            if range_index == 2:
                if not heap_size or heap[0, 0] >= cutoff:
                    break
                row, heap_size = heap[0, 1], heap_size - 1
                row_flags[row] &= _IN_HISTOGRAM
                _sift_into_heap(heap, heap_size, 0, heap[heap_size, 0], heap[heap_size, 1])
            is_in_window = low <= row < high
            is_included = is_in_window and is_counted(versions, row, cutoff)
            if is_included != row_flags[row] & _IN_HISTOGRAM:
                row_flags[row] ^= _IN_HISTOGRAM
                count += _update_histogram(operation, histogram, level_offsets, ranks[row], 1 if is_included else -1)
            if is_in_window and not row_flags[row] & _IN_HEAP and get_next_change(versions, row, cutoff) < FOREVER:
                row_flags[row] |= _IN_HEAP
                heap_size += 1
                _sift_into_heap(heap, heap_size, heap_size - 1, get_next_change(versions, row, cutoff), row)
            row += 1
        if operation == TOP_N:
            entries = list_offsets[request], list_offsets[request + 1]
            _write_histogram_top_ranks(histogram, level_offsets, count, window_ranks, list_ranks, entries)
            continue
        k = int(q * (count - 1))
        results[0, request], results[1, request], results[2, request] = count, 0, 0
        if count and operation != N_UNIQUE:
            results[1, request] = _find_rank(operation, histogram, level_offsets, k)
        if count and operation == QUANTILE:
            results[2, request] = _find_rank(operation, histogram, level_offsets, min(k + 1, count - 1))


def _aggregate_window(
    operation: int, q: float, ranks: RowIndices, size: int, rank_counts: RowIndices
) -> tuple[int, int, int]:
    """Returns the result for the first `size` of `ranks`. `rank_counts` starts and ends as zeros."""
    if operation == QUANTILE:
        k = int(q * (size - 1))
        lower, upper = _quickselect(ranks, size, k), ranks[size - 1]
        for index in range(k + 1, size):
            upper = min(upper, ranks[index])
        return size, lower, upper
    distinct_count, best_key = 0, 0
    for index in range(size):
        rank = np.uint64(ranks[index])
        rank_counts[rank] += 1
        distinct_count += rank_counts[rank] == 1
        best_key = max(best_key, _get_frequency_key(rank_counts[rank], ranks[index]))
    for index in range(size):
        rank_counts[np.uint64(ranks[index])] = 0
    mode = -best_key & _RANK_MASK
    return distinct_count, mode, mode


def _get_frequency_key(count: int, rank: int) -> Any:
    """Returns a key that orders ranks by count, and those with equal counts by descending rank."""
    return (np.int64(count) << _RANK_BITS) - rank


def _write_window_top_ranks(
    ranks: RowIndices,
    size: int,
    rank_counts: RowIndices,
    heap: NDArray[np.int64],
    list_ranks: RowIndices,
    entries: tuple[int, int],
) -> None:
    """Writes the TOP_N result for the first `size` of `ranks`. `rank_counts` starts and ends as zeros."""
    start, stop = entries
    distinct_count, heap_size = 0, 0
    for index in range(size):
        rank = np.uint64(ranks[index])
        ranks[np.uint64(distinct_count)] = rank
        distinct_count += rank_counts[rank] == 0
        rank_counts[rank] += 1
    for index in range(distinct_count):  # `heap` keeps the largest keys
        key = _get_frequency_key(rank_counts[np.uint64(ranks[index])], ranks[index])
        rank_counts[np.uint64(ranks[index])] = 0
        if heap_size < stop - start:
            heap_size += 1
            _sift_into_heap(heap, heap_size, heap_size - 1, key, ranks[index])
        elif heap_size and key > heap[0, 0]:
            _sift_into_heap(heap, heap_size, 0, key, ranks[index])
    for entry in range(start + heap_size, stop):
        list_ranks[entry] = -1
    for last in range(heap_size - 1, -1, -1):
        list_ranks[start + last] = heap[0, 1]
        _sift_into_heap(heap, last, 0, heap[last, 0], heap[last, 1])


def _write_histogram_top_ranks(
    histogram: RowIndices,
    level_offsets: RowIndices,
    distinct_count: int,
    removed_counts: RowIndices,
    list_ranks: RowIndices,
    entries: tuple[int, int],
) -> None:
    """Writes the TOP_N result by removing the mode from `histogram` repeatedly, then restores `histogram`."""
    start, stop = entries
    length = min(distinct_count, stop - start)
    for position in range(length):
        rank = _find_rank(MODE, histogram, level_offsets, 0)
        list_ranks[start + position], removed_counts[position] = rank, histogram[rank]
        _update_histogram(MODE, histogram, level_offsets, rank, -histogram[rank])
    for position in range(length):
        _update_histogram(MODE, histogram, level_offsets, list_ranks[start + position], removed_counts[position])
    for entry in range(start + length, stop):
        list_ranks[entry] = -1


def _quickselect(items: RowIndices, size: int, k: int) -> int:
    """Returns the `k`th smallest item, leaving no larger item before it and no smaller one after it."""
    low, high = 0, size
    while high - low > 1:
        first, middle, last = items[low], items[(low + high) >> 1], items[high - 1]
        pivot, boundary = max(min(first, middle), min(max(first, middle), last)), low
        for index in range(low, high):
            item = items[index]
            items[index], items[boundary] = items[boundary], item
            boundary += item < pivot
        if k < boundary:
            high = boundary
            continue
        low = boundary
        for index in range(low, high):
            item = items[index]
            items[index], items[boundary] = items[boundary], item
            boundary += item == pivot
        if k < boundary:
            break
        low = boundary
    return items[k]


def _update_histogram(operation: int, histogram: RowIndices, level_offsets: RowIndices, rank: int, change: int) -> int:
    """Adds `change` to a rank's count. Returns the change in the number of values (QUANTILE) or of distinct ones."""
    previous_count, count = histogram[rank], histogram[rank] + change
    histogram[rank] = count
    distinct_change = change if count == (change > 0) else 0
    for level in range(1, len(level_offsets) if operation != N_UNIQUE else 0):
        rank >>= _FANOUT_BITS
        node = level_offsets[level] + rank
        if operation == QUANTILE:
            histogram[node] += change
            continue
        if count < histogram[node]:
            if previous_count < histogram[node]:  # another child has the maximum
                break
            for child in range(_FANOUT):
                count = max(count, histogram[level_offsets[level - 1] + (rank << _FANOUT_BITS) + child])
        if count == histogram[node]:
            break
        histogram[node] = count
    return change if operation == QUANTILE else distinct_change


def _find_rank(operation: int, histogram: RowIndices, level_offsets: RowIndices, k: int) -> int:
    """Returns the rank of the `k`th smallest value (QUANTILE), or of the smallest mode."""
    rank, root_count = 0, histogram[level_offsets[-1]]
    for level in range(len(level_offsets) - 2, -1, -1):
        rank <<= _FANOUT_BITS
        count = histogram[level_offsets[level] + rank]
        while count <= k if operation == QUANTILE else count < root_count:
            k -= count
            rank += 1
            count = histogram[level_offsets[level] + rank]
    return rank


def _sift_into_heap(heap: NDArray[np.int64], size: int, slot: int, key: int, value: int) -> None:
    """Inserts an entry into a min-heap whose one empty position is `slot`."""
    while slot and heap[(slot - 1) >> 1, 0] > key:
        parent = (slot - 1) >> 1
        heap[slot, 0], heap[slot, 1] = heap[parent, 0], heap[parent, 1]
        slot = parent
    while 2 * slot + 1 < size:
        child = 2 * slot + 1
        if child + 1 < size and heap[child + 1, 0] < heap[child, 0]:
            child += 1
        if heap[child, 0] >= key:
            break
        heap[slot, 0], heap[slot, 1] = heap[child, 0], heap[child, 1]
        slot = child
    heap[slot, 0], heap[slot, 1] = key, value
