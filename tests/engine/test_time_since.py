"""The precision of `time_since` and `time_since_first`."""

import numpy as np
import polars as pl
import pytest
from strategies import TIME

import hitherto as ht
from hitherto.engine.index.table_index import ColumnSource, sort_table
from hitherto.engine.join import compute_features
from hitherto.engine.request_batch import RequestBatch


@pytest.mark.parametrize("feature", [ht.time_since(), ht.time_since_first()], ids=["time_since", "time_since_first"])
def test_seconds_are_correctly_rounded(feature):
    """The online store divides Python integers, so the last bit must be that of an exact division."""
    table = pl.DataFrame({"_known_at": pl.Series([0]).cast(TIME)})
    source = ColumnSource(table.get_column, table.height, table.schema, "_known_at", ["_known_at"], "UTC", False)
    cutoffs = np.random.default_rng(0).integers(-(10**12), 10**13, size=200)
    batch = RequestBatch.from_requests(pl.DataFrame(), cutoffs, 1)
    actual = compute_features(sort_table(source, [], 1), batch, {"value": feature})["value"]
    assert actual.to_list() == [cutoff / 1_000_000 if cutoff > 0 else None for cutoff in cutoffs.tolist()]
