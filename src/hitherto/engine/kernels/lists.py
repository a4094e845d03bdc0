"""Builds a list column from the indices that a kernel wrote for each request."""

from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from hitherto.engine.kernels.arrays import RowIndices, allocate_array
from hitherto.engine.kernels.jit import Kernel, prefetch
from hitherto.engine.kernels.take import TakeIndices

Offsets = NDArray[np.int64]

_PREFETCH_DISTANCE = 16  # lists


class IndexLists(NamedTuple):
    """List `i` is `indices[offsets[i]:offsets[i + 1]]`, without the entries that are -1."""

    offsets: Offsets
    indices: RowIndices

    @classmethod
    def allocate(cls, capacities: np.ndarray) -> "IndexLists":
        """Returns uninitialised lists with these maximum lengths."""
        offsets = allocate_array(len(capacities) + 1, np.int64)
        offsets[0] = 0
        np.cumsum(capacities, out=offsets[1:])
        return cls(offsets, allocate_array(offsets[-1], np.int32))

    def take_column(self, column: pl.Series, order: RowIndices, threads: int) -> pl.Series:
        """Returns lists of the values of `column`. `order` has each list's number at most once, or -1 for `[]`."""
        offsets, indices = allocate_array(len(order) + 1, np.int64), allocate_array(len(self.indices) + 1, np.int32)
        _gather_lists((self.offsets, self.indices), order, (offsets, indices))
        items = TakeIndices(indices[: offsets[-1]], None, threads).take_column(column)
        return pl.Series(pa.LargeListArray.from_arrays(offsets, items.to_arrow())).cast(pl.List(column.dtype))


@Kernel
def _gather_lists(source: tuple[Offsets, RowIndices], order: RowIndices, target: tuple[Offsets, RowIndices]) -> None:
    """Copies the lists in `order`, without their entries of -1. `target` needs capacity for one more index."""
    (offsets, indices), (target_offsets, target_indices) = source, target
    index_count, last_position = 0, len(order) - 1
    target_offsets[0] = 0
    for position in range(len(order)):
        prefetch(offsets, order[min(position + 2 * _PREFETCH_DISTANCE, last_position)])
        prefetch(indices, offsets[max(order[min(position + _PREFETCH_DISTANCE, last_position)], 0)])
        number = order[position]
        if number >= 0:
            for entry in range(offsets[number], offsets[number + 1]):
                index = indices[np.uint64(entry)]
                target_indices[np.uint64(index_count)] = index
                index_count += index >= 0
        target_offsets[position + 1] = index_count
