"""Lists and row limits on an entity large enough for the sliding histogram, the trees and reordered requests."""

from collections import Counter

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import hitherto as ht
from hitherto.core import times
from hitherto.engine.index.table_index import ColumnSource, sort_table
from hitherto.engine.join import compute_features
from hitherto.engine.request_batch import RequestBatch

pytestmark = pytest.mark.slow

ROW_COUNT = 4000
TIME = pl.Datetime("us", "UTC")
IS_RARE = pl.col("is_rare")


@pytest.fixture(scope="module")
def versions():
    """Entity 1 has most rows. A third of the versions are late, and a fifth are superseded."""
    random, events = np.random.default_rng(0), np.arange(ROW_COUNT)
    known_at = events + random.integers(500, size=ROW_COUNT) * (random.random(ROW_COUNT) < 0.3)
    columns = {
        "entity": random.choice(3, ROW_COUNT, p=[0.05, 0.9, 0.05]),
        "event": events,
        "_known_at": known_at,
        "_known_until": np.where(random.random(ROW_COUNT) < 0.2, known_at + 700, times.FOREVER),
        "x": pa.array(random.integers(300, size=ROW_COUNT), mask=random.random(ROW_COUNT) < 0.1),
        "is_rare": random.random(ROW_COUNT) < 0.004,
    }
    return pl.DataFrame(columns)


def generate_requests(request_count):
    random = np.random.default_rng(1)
    entities = pa.array(random.choice([0, 1, 1, 1, 2, 3], request_count), mask=random.random(request_count) < 0.05)
    cutoffs, anchors = random.integers(ROW_COUNT + 500, size=(2, request_count))
    return pl.DataFrame({"entity": entities, "cutoff": cutoffs, "anchor": anchors})


def compute_column(versions, requests, feature):
    table = versions.with_columns(pl.col("event", "_known_at", "_known_until").cast(TIME))
    source = ColumnSource(table.get_column, table.height, table.schema, "event", ["_known_at"], "UTC", True)
    batch = RequestBatch.from_requests(requests.select("entity"), requests["cutoff"].to_numpy(), 1)
    anchors = requests.select(pl.col("anchor").cast(TIME))
    return compute_features(sort_table(source, ["entity"], 1), batch, {"value": feature}, anchors)["value"]


def compute_expected(versions, requests, aggregate, end_column="cutoff"):
    """Calls `aggregate` with the values of `x` that each request sees, oldest first."""
    entities, events, known_at, known_until = versions.select("entity", "event", "_known_at", "_known_until")
    results = []
    for entity, cutoff, end in zip(requests["entity"], requests["cutoff"], requests[end_column], strict=True):
        if entity is None:
            results.append(None)
            continue
        is_visible = (entities == entity) & (events < end) & (known_at < cutoff) & (known_until >= cutoff)
        results.append(aggregate(versions["x"].filter(is_visible).to_list()))
    return results


def list_most_frequent(values, n):
    counts = Counter(value for value in values if value is not None)
    return sorted(counts, key=lambda value: (-counts[value], value))[:n]


@pytest.mark.parametrize("n", [3, 40, 10**9])
@pytest.mark.parametrize("end_column", ["cutoff", "anchor"])
def test_top_n_lists_the_most_frequent_values(versions, n, end_column):
    requests = generate_requests(500)
    feature = ht.top_n("x", n, at=pl.col("anchor")) if end_column == "anchor" else ht.top_n("x", n)
    expected = compute_expected(versions, requests, lambda values: list_most_frequent(values, n), end_column)
    assert compute_column(versions, requests, feature).to_list() == expected


@pytest.mark.parametrize("n", [3, 40, 10**9])
def test_last_n_skips_nulls_and_invisible_rows(versions, n):
    requests = generate_requests(200)
    expected = compute_expected(versions, requests, lambda values: [x for x in values if x is not None][-n:])
    assert compute_column(versions, requests, ht.last_n("x", n)).to_list() == expected


def test_agg_reads_the_last_rows_of_a_selective_filter_in_order(versions):
    requests = generate_requests(300)
    feature = ht.agg(pl.col("x").diff().sum(), rows=2, where=IS_RARE)
    expected = compute_expected(
        versions.filter(IS_RARE),
        requests,
        lambda values: values[-1] - values[-2] if len(values) > 1 and None not in values[-2:] else 0,
    )
    assert compute_column(versions, requests, feature).to_list() == expected


def test_memory_of_top_n_depends_on_the_lists_and_not_on_n(versions, monkeypatch):
    versions, requests = versions.with_columns(x=pl.col("event")), generate_requests(2000)
    buffer_sizes, allocate_buffer = [], pa.allocate_buffer

    def record_allocation(size):
        buffer_sizes.append(size)
        return allocate_buffer(size)

    monkeypatch.setattr(pa, "allocate_buffer", record_allocation)
    compute_column(versions, requests, ht.top_n("x", 10**9, where=IS_RARE))
    assert max(buffer_sizes) < ROW_COUNT * requests.height // 10


@pytest.mark.parametrize(
    ("feature", "aggregate"),
    [
        (ht.n_unique("x", rows=3, where=IS_RARE), lambda values: len(set(values))),
        (ht.mode("x", rows=3, where=IS_RARE), lambda values: min(list_most_frequent(values, 1), default=None)),
        (ht.top_n("x", 2, rows=3, where=IS_RARE), lambda values: list_most_frequent(values, 2)),
        (ht.quantile("x", 0.5, rows=3, where=IS_RARE), lambda values: np.median(values) if values else None),
    ],
    ids=["n_unique", "mode", "top_n", "quantile"],
)
def test_holistic_aggregates_read_the_last_rows_of_a_selective_filter(versions, feature, aggregate):
    requests = generate_requests(300)
    expected = compute_expected(
        versions.filter(IS_RARE), requests, lambda values: aggregate([x for x in values[-3:] if x is not None])
    )
    assert compute_column(versions, requests, feature).to_list() == expected
