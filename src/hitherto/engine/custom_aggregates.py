"""`ht.agg`: lists each request's rows, and aggregates them with Polars or DuckDB."""

from itertools import pairwise

import numpy as np
import polars as pl

from hitherto.core import expressions
from hitherto.engine.kernels.take import TakeIndices
from hitherto.engine.kernels.threads import map_on_threads
from hitherto.engine.windows import Window
from hitherto.project.declarations.features import Feature

_BATCH_ROWS = 1_000_000


def compute_aggregate(feature: Feature, window: Window) -> pl.Series:
    """Returns the aggregate for each request, in batch order. An empty window gets its value for no rows."""
    assert feature.x is not None
    expression, index = feature.x, window.entity_ranges.index
    versions, inputs = index.get_versions(feature.where), index.get_inputs(expression)
    empty_value = expressions.aggregate_empty(expression, inputs, index.zone)
    sparse_counts = window.count_sparse_rows(versions)

    def aggregate_batch(request_range: tuple[int, int]) -> pl.DataFrame:
        if sparse_counts is None:
            rows, requests = window.list_rows(versions, slice(*request_range))
        else:
            rows, requests = window.list_sparse_rows(versions, slice(*request_range), sparse_counts)
        frame = TakeIndices(rows.view(np.int32), None, 1).take_frame(inputs)
        return expressions.aggregate_groups(expression, frame, pl.Series(requests), index.zone)

    batch_numbers = np.cumsum(window.lengths if sparse_counts is None else sparse_counts, dtype=np.int64) // _BATCH_ROWS
    boundaries = [0, *(np.flatnonzero(np.diff(batch_numbers)) + 1).tolist(), len(batch_numbers)]
    batches = map_on_threads(aggregate_batch, pairwise(boundaries), index.threads)
    requests, values = pl.concat(batches, how="vertical_relaxed")
    value_indices = np.full(len(batch_numbers), len(values), np.uint32)
    value_indices[requests.to_numpy()] = np.arange(len(values))
    return pl.concat([values, empty_value.cast(values.dtype)]).gather(value_indices)
