"""Gathers rows from arrays and columns by index, which is most of what a lookup does."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from hitherto.core.arrow_arrays import convert_to_series
from hitherto.engine.kernels.arrays import RowIndices, allocate_array
from hitherto.engine.kernels.jit import Kernel, prefetch
from hitherto.engine.kernels.threads import run_in_partitions

_MIN_KERNEL_LENGTH = 10_000  # below this, Polars' lower overhead wins
_PREFETCH_DISTANCE = 48  # indices
_FIXED_WIDTH_TYPES = (pl.Date, pl.Datetime, pl.Duration, pl.Float32, pl.Float64, pl.Int32, pl.Int64)


class TakeIndices:
    """Row indices to gather. Where `valid` is false, the index is arbitrary and a column gets a null."""

    def __init__(self, indices: NDArray, valid: NDArray[np.bool_] | None, threads: int) -> None:
        self.indices = np.ascontiguousarray(indices, np.int32)
        self.valid = None if valid is None or valid.all() else valid
        self._threads = threads

    def take_array(self, array: NDArray) -> NDArray:
        """Returns the items at the indices, and an arbitrary item for an invalid index."""
        if not len(array):
            return np.zeros(len(self.indices), array.dtype)
        result = allocate_array(len(self.indices), array.dtype)
        if array.itemsize not in (4, 8):
            return array.take(self.indices, out=result, mode="clip")
        raw_type = f"u{array.itemsize}"
        source, target = np.ascontiguousarray(array).view(raw_type), result.view(raw_type)
        run_in_partitions(
            lambda rows: _gather_items(source, self.indices[rows], target[rows]), len(result), self._threads
        )
        return result

    def take_column(self, column: pl.Series) -> pl.Series:
        """Returns the values at the indices, and a null for an invalid index."""
        if column.dtype not in _FIXED_WIDTH_TYPES or not len(column) or len(self.indices) < _MIN_KERNEL_LENGTH:
            return column.gather(self._nullable_indices)
        validity = self._validity_bitmap
        if column.has_nulls():
            is_present = self.take_array(column.is_not_null().to_numpy())
            validity = _pack_bits(is_present if self.valid is None else is_present & self.valid)
        return _wrap_raw_values(self.take_array(get_raw_values(column)), column, validity)

    def take_frame(self, frame: pl.DataFrame) -> pl.DataFrame:
        return pl.DataFrame([self.take_column(column) for column in frame])

    @cached_property
    def _validity_bitmap(self) -> pa.Buffer | None:
        return None if self.valid is None else _pack_bits(self.valid)

    @cached_property
    def _nullable_indices(self) -> pl.Series:
        return create_nullable_column(self.indices.view(np.uint32), self.valid)


@Kernel
def _gather_items(source: NDArray, indices: RowIndices, target: NDArray) -> None:
    for position in range(len(indices)):
        prefetch(source, indices[np.uint64(min(position + _PREFETCH_DISTANCE, len(indices) - 1))])
        target[position] = source[min(np.uint64(indices[position]), np.uint64(len(source) - 1))]


def copy_ranges(
    columns: Sequence[pl.Series], ranges: Sequence[tuple[RowIndices, RowIndices]], threads: int
) -> pl.Series:
    """Returns the first range of rows of each column, then the second of each, and so on."""
    starts = np.stack([starts for starts, _ in ranges], axis=1).astype(np.int64)
    lengths = np.stack([stops - starts for starts, stops in ranges], axis=1).astype(np.int64)
    targets = lengths.cumsum().reshape(lengths.shape) - lengths
    row_count = int(lengths.sum())
    if row_count < _MIN_KERNEL_LENGTH or any(c.dtype not in _FIXED_WIDTH_TYPES or c.has_nulls() for c in columns):
        starts += np.cumsum([0, *map(len, columns[:-1])])
        rows = np.arange(row_count, dtype=np.uint32)
        rows += np.repeat((starts - targets).astype(np.uint32).ravel(), lengths.ravel())
        return pl.concat(columns, rechunk=False).gather(rows).rechunk()
    sources = [(number, get_raw_values(column)) for number, column in enumerate(columns) if len(column)]
    result = allocate_array(row_count, sources[0][1].dtype)

    def copy_partition(keys: slice) -> None:
        for number, source in sources:
            _copy_ranges(source, np.stack([array[keys, number] for array in (starts, lengths, targets)]), result)

    run_in_partitions(copy_partition, len(starts), threads)
    return _wrap_raw_values(result, columns[0], None)


@Kernel
def _copy_ranges(source: NDArray, ranges: NDArray[np.int64], target: NDArray) -> None:
    for index in range(ranges.shape[1]):
        source_start, target_start = np.uint64(ranges[0, index]), np.uint64(ranges[2, index])
        for offset in range(np.uint64(ranges[1, index])):
            target[target_start + offset] = source[source_start + offset]


def _wrap_raw_values(values: NDArray, template: pl.Series, validity: pa.Buffer | None) -> pl.Series:
    """The inverse of `get_raw_values`, for a column with the name and type of `template`."""
    arrow_type = template.clear().to_arrow().type
    return convert_to_series(
        pa.Array.from_buffers(arrow_type, len(values), [validity, pa.py_buffer(values)]), template.name
    )


def invert_order(order: RowIndices, length: int, threads: int) -> TakeIndices:
    """Returns the indices that undo `order`. Of the `length` original rows, those that it leaves out are invalid."""
    inverse = allocate_array(length, np.int32)
    is_complete = len(order) == length
    if not is_complete:
        inverse[:] = -1
    _scatter_positions(order, inverse)
    return TakeIndices(inverse, None if is_complete else inverse >= 0, threads)


@Kernel
def _scatter_positions(order: RowIndices, inverse: RowIndices) -> None:
    for position in range(len(order)):
        inverse[np.uint64(order[position])] = position


def get_raw_values(column: pl.Series) -> NDArray:
    """Returns a fixed-width column's data as unsigned integers, without copying. A null has an arbitrary value."""
    array = column.rechunk().to_arrow()
    return np.frombuffer(array.buffers()[1], f"u{array.type.byte_width}")[array.offset : array.offset + len(array)]


def copy_text_buffers(column: pl.Series) -> pl.Series:
    """Returns a column that shares no text or binary data with `column`. Arrow's oldest layout needs a copy of it."""
    if column.dtype not in (pl.String, pl.Binary) and not column.dtype.is_nested():
        return column
    return pl.Series(column.name, column.to_arrow(compat_level=pl.CompatLevel.oldest())).cast(column.dtype)


def create_nullable_column(values: NDArray, valid: NDArray[np.bool_] | None) -> pl.Series:
    """Returns numbers as a column that is null where `valid` is false, without copying them."""
    if valid is None or valid.all():
        return pl.Series(values)
    buffers = [_pack_bits(valid), pa.py_buffer(np.ascontiguousarray(values))]
    return convert_to_series(pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers))


def _pack_bits(flags: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def combine_partitions(partitions: Sequence[tuple[pl.DataFrame, NDArray | None]]) -> pl.DataFrame:
    """Returns one frame from pairs of a frame and its rows' indices in the result. Only a sole frame may have None."""
    row_indices = [indices for _, indices in partitions if indices is not None]
    if not row_indices:
        return partitions[0][0]
    combined = pl.concat((frame for frame, _ in partitions), how="diagonal_relaxed")
    order = np.empty(combined.height, np.uint32)
    order[np.concatenate(row_indices)] = np.arange(combined.height)
    return combined[order]


def nest_rows(frame: pl.DataFrame, index_column: str, length: int) -> pl.Series:
    """Returns `length` lists of structs. List `i` has the rows whose `index_column`, which ascends, is `i`."""
    offsets = np.append(0, np.bincount(frame[index_column].to_numpy(), minlength=length).cumsum())
    structs = frame.drop(index_column).to_struct().rechunk().to_arrow(compat_level=pl.CompatLevel.newest())
    return pl.Series(pa.LargeListArray.from_arrays(offsets, structs))


def unnest_rows(lists: pl.Series, index_column: str) -> pl.DataFrame:
    """The inverse of `nest_rows`."""
    lengths = lists.list.len().fill_null(0).to_numpy()
    list_indices = pl.Series(index_column, np.repeat(np.arange(len(lists), dtype=np.uint32), lengths))
    return pl.DataFrame([list_indices, *lists.filter(lengths > 0).explode().struct.unnest()])


def compute_sort_order(frame: pl.DataFrame, columns: Iterable[str]) -> NDArray[np.uint32]:
    """Returns the row indices that sort `frame` by `columns`, nulls last."""
    keys = pl.DataFrame({str(index): frame[name] for index, name in enumerate(dict.fromkeys(columns))})
    return keys.select(pl.arg_sort_by(keys.columns, nulls_last=True)).to_series().to_numpy()
