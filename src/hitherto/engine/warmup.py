"""Compiles every kernel ahead of its first use."""

import numpy as np
import polars as pl

from hitherto.core.history import KNOWN_AT
from hitherto.engine import watermarks
from hitherto.engine.index.table_index import ColumnSource, sort_table
from hitherto.engine.join import compute_features
from hitherto.engine.kernels.affected_ranges import AffectedRanges
from hitherto.engine.kernels.encoding import encode_keys
from hitherto.engine.kernels.row_frames import sum_row_frames
from hitherto.engine.kernels.take import copy_ranges
from hitherto.engine.request_batch import RequestBatch
from hitherto.project.declarations import features

_ROW_COUNT = 5000  # enough for windows to need the segment tree and block sums


def compile_kernels() -> None:
    """Computes each kind of feature on a small table, which stores its kernels in the cache."""
    timestamps = np.arange(_ROW_COUNT)
    table = pl.DataFrame(
        {"x": timestamps, "y": timestamps, KNOWN_AT: pl.Series(timestamps).cast(pl.Datetime("us", "UTC"))}
    )
    source = ColumnSource(table.get_column, _ROW_COUNT, table.schema, KNOWN_AT, [KNOWN_AT], "UTC", False)
    no_row = pl.col("x") < 0  # a search for the first or last row then needs the tree too
    examples = [
        features.sum("x"),
        features.max("y"),
        features.std("x"),
        features.ewm("x", "1d"),
        features.first("x", where=no_row),
        features.last("x", where=no_row),
        features.n_unique("x"),
        features.last_n("x", 1),
        features.trend("x", rows=_ROW_COUNT),
        features.agg(pl.col("x").sum()),
    ]
    encode_keys(table.select(pl.col("x").cast(pl.String)), _ROW_COUNT)
    batch = RequestBatch.from_requests(pl.DataFrame(), timestamps, 1)
    compute_features(sort_table(source, (), 1), batch, {str(index): feature for index, feature in enumerate(examples)})
    for dtype in (pl.Int32, pl.Int64):
        copy_ranges([table["x"].cast(dtype)] * 2, [(np.zeros(1, np.int32), np.full(1, _ROW_COUNT, np.int32))] * 2, 1)
    watermarks.find_watermark_times([timestamps[None]], timestamps, timestamps)
    rows = timestamps.astype(np.int32)
    AffectedRanges(np.zeros_like(rows), (timestamps, timestamps + 1), (rows, rows), (0, 0, 0), 1)
    sum_row_frames(timestamps.astype(np.float64), timestamps > 0, rows, rows, 1)
