"""Counts and sums of very long windows equal a plain sum of their rows."""

import numpy as np
import polars as pl
import pytest
from strategies import TIME

import hitherto as ht
from hitherto.engine.index.table_index import ColumnSource, sort_table
from hitherto.engine.join import compute_features
from hitherto.engine.request_batch import RequestBatch


@pytest.mark.parametrize("seed", range(3))
def test_long_windows_of_several_entities(seed):
    random = np.random.default_rng(seed)
    entities = random.choice(3, 50_000, p=[0.001, 0.3, 0.699])
    timestamps, values = random.integers(100_000, size=50_000), random.integers(-9, 99, 50_000).astype(float)
    values[np.argsort(timestamps)[[10, 20, 30, 40]]] = [1e17, np.inf, np.nan, -np.inf]  # before every window
    table = pl.DataFrame({"entity": entities, "x": values, "_known_at": pl.Series(timestamps).cast(TIME)})
    source = ColumnSource(table.get_column, table.height, table.schema, "_known_at", ["_known_at"], "UTC", False)
    request_entities, cutoffs = random.integers(4, size=200), random.integers(45_000, 110_000, 200)
    batch = RequestBatch.from_requests(pl.DataFrame({"entity": request_entities}), cutoffs, 1)
    for length, shift in ((5_900, 0), (40_000, 0), (30_000, 5_000)):
        options = {"window": f"{length}us", "at": f"+{shift}us"}
        features = {"count": ht.count(**options), "sum": ht.sum("x", **options)}
        expected = []
        for entity, cutoff in zip(request_entities, cutoffs, strict=True):
            rows = values[(entities == entity) & (timestamps >= cutoff + shift - length) & (timestamps < cutoff)]
            expected.append((len(rows), rows.sum()))
        assert compute_features(sort_table(source, ["entity"], 1), batch, features).rows() == expected


def test_windows_of_different_lengths_in_one_pass():
    """Requests early in the series have short windows, and the later ones have both short and long windows."""
    random = np.random.default_rng(0)
    values, cutoffs, lengths = (
        random.integers(99, size=40_000),
        random.integers(41_000, size=300),
        (50, 999, 9000, 30_000),
    )
    table = pl.DataFrame({"x": values, "_known_at": pl.Series(np.arange(len(values))).cast(TIME)})
    source = ColumnSource(table.get_column, table.height, table.schema, "_known_at", ["_known_at"], "UTC", False)
    batch = RequestBatch.from_requests(pl.DataFrame(), cutoffs, 1)
    features = {str(length): ht.sum("x", window=f"{length}us") for length in lengths}
    expected = [tuple(values[max(cutoff - length, 0) : cutoff].sum() for length in lengths) for cutoff in cutoffs]
    assert compute_features(sort_table(source, [], 1), batch, features).rows() == expected
