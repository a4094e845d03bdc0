"""Orders requests for the sliding histogram of `kernels.holistic_aggregates`.

The histogram's cost is the number of rows that enter or leave it. In cutoff order that is linear in an entity's rows,
unless anchors from a request column make consecutive windows jump. Only then are the entity's requests reordered.
"""

import numpy as np
from numpy.typing import NDArray

from hitherto.core.times import BEGINNING, Instants
from hitherto.engine.kernels.arrays import RowIndices, Versions

# For each request, its first row, the row after its last, and its cutoff.
Windows = tuple[RowIndices, RowIndices, Instants]

_MIN_ENTITY_ROWS = 2000  # with fewer, the order of the requests hardly matters
_REORDERING_COST = 8  # for each row and each request, in histogram updates
_BLOCK_WIDTH_FACTOR = 5  # measured: it balances the jumps within a block against the rebuild for each block


def order_requests(
    versions: Versions, starts: RowIndices, stops: RowIndices, windows: Windows
) -> tuple[NDArray[np.intp], Windows]:
    """Returns the order in which to compute the requests, and windows that select the same versions as `windows`.

    The requests are sorted by entity, then cutoff. Each one's entity has the rows from `starts` to before `stops`.
    """
    order = np.arange(len(starts))
    scattered_entities = _find_scattered_entities(starts, stops, windows)
    if not scattered_entities:
        return order, windows
    lows, highs, cutoffs = windows[0].copy(), windows[1].copy(), windows[2].copy()
    for requests in scattered_entities:
        start, stop = starts[requests.start], stops[requests.start]
        known_at, known_until = versions[1][start:stop], versions[2][start:stop]
        entity_windows = lows[requests] - start, highs[requests] - start, cutoffs[requests]
        entity_order, (new_lows, new_highs, new_cutoffs) = _order_entity_requests(known_at, known_until, entity_windows)
        order[requests] = requests.start + entity_order
        lows[requests], highs[requests], cutoffs[requests] = start + new_lows, start + new_highs, new_cutoffs
    return order, (lows, highs, cutoffs)


def _find_scattered_entities(starts: RowIndices, stops: RowIndices, windows: Windows) -> list[slice]:
    """Returns the requests of each entity for which cutoff order costs more than reordering does."""
    requests = np.flatnonzero(stops - starts >= _MIN_ENTITY_ROWS)
    if not len(requests):
        return []
    starts, stops, lows, highs = (array[requests] for array in (starts, stops, *windows[:2]))
    first_indices = np.flatnonzero(np.diff(starts, prepend=-1))
    request_counts = np.diff(first_indices, append=len(requests))
    costs = np.add.reduceat(_estimate_costs(lows, highs), first_indices)
    is_scattered = costs // _REORDERING_COST > (stops - starts)[first_indices] + request_counts
    first_requests = requests[first_indices[is_scattered]]
    return list(map(slice, first_requests, first_requests + request_counts[is_scattered]))


def _estimate_costs(lows: RowIndices, highs: RowIndices) -> NDArray[np.int64]:
    """Returns the rows read for each window: those that differ from the previous window or, if fewer, its own."""
    jumps = np.abs(np.diff(lows.astype(np.int64), prepend=0)) + np.abs(np.diff(highs, prepend=0))
    return np.minimum(jumps, np.maximum(highs - lows, 0))


def _order_entity_requests(
    known_at: Instants, known_until: Instants, windows: Windows
) -> tuple[NDArray[np.intp], Windows]:
    """Like `order_requests`, for one entity whose rows are numbered from 0.

    A request is final if no row before its window's end changes visibility at a later cutoff. Final requests can all
    use the last cutoff, so they are sorted by position. The others stay in cutoff order, without the trailing rows that
    are not yet known. If their windows still jump, they are grouped into blocks of nearby windows (Mo's algorithm), for
    a cost of rows * sqrt(requests).
    """
    lows, highs, cutoffs = windows
    last_cutoff = cutoffs[-1]
    is_final = _compute_last_change_times(known_at, known_until, last_cutoff)[highs] < cutoffs
    earliest_known_at = np.minimum.accumulate(known_at[::-1])[::-1]  # of each row and those after it
    trimmed_highs = np.minimum(highs, np.searchsorted(earliest_known_at, cutoffs), dtype=np.int32)
    highs = np.where(is_final, highs, trimmed_highs)
    is_empty = lows >= highs
    lows, highs, is_final = np.where(is_empty, 0, lows), np.where(is_empty, 0, highs), is_final | is_empty
    positions = lows.astype(np.int64) + highs
    final_requests, other_requests = np.flatnonzero(is_final), np.flatnonzero(~is_final)
    final_requests = final_requests[np.argsort(positions[final_requests])]
    other_requests = other_requests[_order_in_blocks(lows[other_requests], highs[other_requests], len(known_at))]
    return np.concatenate([other_requests, final_requests]), (lows, highs, np.where(is_final, last_cutoff, cutoffs))


def _compute_last_change_times(known_at: Instants, known_until: Instants, last_cutoff: int) -> Instants:
    """Returns, at index `i`, the time of the last visibility change of the first `i` rows before `last_cutoff`."""
    change_times = np.where(known_at < last_cutoff, known_at, BEGINNING)
    if len(known_until):
        change_times = np.where(known_until < last_cutoff, known_until, change_times)
    return np.maximum.accumulate(np.append(BEGINNING, change_times))


def _order_in_blocks(lows: RowIndices, highs: RowIndices, row_count: int) -> NDArray[np.intp]:
    """Returns a stable order by block of positions, or the given order if that costs less."""
    if not len(lows):
        return np.arange(0)
    block_width = 1 + int(_BLOCK_WIDTH_FACTOR * np.sqrt(row_count * (highs - lows).mean() / len(lows)))
    order = np.argsort((lows.astype(np.int64) + highs) // block_width, stable=True)
    is_cheaper = _estimate_costs(lows[order], highs[order]).sum() < _estimate_costs(lows, highs).sum()
    return order if is_cheaper else np.arange(len(lows))
