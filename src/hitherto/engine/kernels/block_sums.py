"""Counts and sums very long windows in constant time, where every row is visible from its event time on.

An entity's rows form leaves, and its leaves form blocks. A window is then a few rows at each end, the suffix total of
one block, some whole blocks and the prefix total of another. Nothing is subtracted.
"""

from typing import Any

import numpy as np

from hitherto.core.times import Instants
from hitherto.engine.kernels.arrays import Floats, RowIndices, Versions
from hitherto.engine.kernels.jit import Kernel
from hitherto.engine.kernels.range_reduce import Ranges, Results, get_range
from hitherto.engine.kernels.reducers import COUNT, SUM

_LEAF_BITS = 3
_BLOCK_BITS = 9  # of leaves
_LEAF_SIZE, _BLOCK_SIZE = 1 << _LEAF_BITS, 1 << _BLOCK_BITS
_MIN_WINDOW_ROWS = (_BLOCK_SIZE + 2) * _LEAF_SIZE  # so that a window always reaches into a second block
_MAX_WINDOW_ROWS = 1 << 24  # adding up more blocks can cost more than a segment tree


def is_applicable(versions: Versions, max_entity_rows: int) -> bool:
    """Returns whether a window can be long enough, and every row counts once its event time has passed."""
    event_times, known_at, known_until, flags = versions
    return max_entity_rows >= _MIN_WINDOW_ROWS and known_at is event_times and not len(known_until) and not len(flags)


def compute_totals(values: Floats, offsets: RowIndices) -> Floats:
    """Returns, for each leaf, the total of the earlier leaves of its block, and then that of it and the later ones.

    The leaves of the entity whose rows begin at `start` are numbered from `start // _LEAF_SIZE`.
    """
    totals = np.zeros(2 * (len(values) // _LEAF_SIZE + 1))
    _accumulate_leaves(values, offsets, totals)
    return totals


@Kernel
def _accumulate_leaves(values: Floats, offsets: RowIndices, totals: Floats) -> None:
    for entity in range(len(offsets) - 1):
        start, row_count = np.int64(offsets[entity]), np.int64(offsets[entity + 1] - offsets[entity])
        leaf_count = row_count >> _LEAF_BITS if row_count >= _MIN_WINDOW_ROWS else 0
        base, prefix, suffix = start >> _LEAF_BITS, 0.0, 0.0
        for leaf in range(leaf_count):
            prefix = prefix if leaf % _BLOCK_SIZE else 0.0
            leaf_total = _sum_rows(values, start + leaf * _LEAF_SIZE, start + (leaf + 1) * _LEAF_SIZE)
            totals[2 * (base + leaf)], totals[2 * (base + leaf) + 1] = prefix, leaf_total
            prefix += leaf_total
        for leaf in range(leaf_count - 1, -1, -1):
            suffix = totals[2 * (base + leaf) + 1] + (suffix if (leaf + 1) % _BLOCK_SIZE else 0.0)
            totals[2 * (base + leaf) + 1] = suffix


def allocate_block_cache(window_count: int) -> Floats:
    """Returns, for each window, the entries for its last range of whole blocks: the start, the end and the total."""
    return np.full((window_count, 3), -1.0)


@Kernel
def sum_ranges(
    event_times: Instants,
    values: Floats,
    totals: Floats,
    ranges: Ranges,
    cutoffs: Instants,
    starts: RowIndices,
    pending: RowIndices,
    results: Results,
    block_cache: Floats,
) -> int:
    """Computes the pending windows that are long enough and end before their cutoff. With no `values`, only counts.

    Moves the requests that still have a pending window to the front of `pending`, and returns their number. A
    request's windows are computed together, so that each row is read from main memory once.
    """
    pending_count = 0
    for request in pending:
        start, is_pending = np.int64(starts[request]), False
        base, tail, tail_end = start >> _LEAF_BITS, 0.0, -1  # windows often share their end
        for window in range(len(ranges[1])):
            low, high = get_range(ranges, window, request)
            if not _MIN_WINDOW_ROWS <= high - low <= _MAX_WINDOW_ROWS or event_times[high - 1] >= cutoffs[request]:
                is_pending |= results[COUNT][window, request] < 0
                continue
            results[COUNT][window, request] = high - low
            if not len(values):
                continue
            first_leaf = (low - start + _LEAF_SIZE - 1) >> _LEAF_BITS
            last_leaf = ((high - start) >> _LEAF_BITS) - 1  # the last whole one
            first_block, last_block = base + (first_leaf | _BLOCK_SIZE - 1) + 1, base + (last_leaf & -_BLOCK_SIZE)
            if first_block != block_cache[window, 0] or last_block != block_cache[window, 1]:
                middle_total = 0.0
                for block in range(first_block, last_block, _BLOCK_SIZE):
                    middle_total += totals[2 * block + 1]
                block_cache[window, 0], block_cache[window, 1] = first_block, last_block
                block_cache[window, 2] = middle_total
            if high != tail_end:
                tail = totals[2 * (base + last_leaf)] + _sum_rows(values, start + last_leaf * _LEAF_SIZE, high)
                tail_end = high
            head = _sum_rows(values, low, start + first_leaf * _LEAF_SIZE) + totals[2 * (base + first_leaf) + 1]
            results[SUM][window, request] = head + block_cache[window, 2] + tail
        pending[pending_count] = request
        pending_count += is_pending
    return pending_count


def _sum_rows(values: Floats, low: Any, high: Any) -> float:
    total = 0.0
    for row in range(low, high):
        total += values[np.uint64(row)]
    return total
