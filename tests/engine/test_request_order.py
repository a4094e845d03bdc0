"""Holistic aggregates whose anchors come from a request column: their values, and the cost of the request order."""

import numpy as np
import polars as pl
import pytest

import hitherto as ht
from hitherto.core import times
from hitherto.engine.index.table_index import ColumnSource, sort_table
from hitherto.engine.join import compute_features
from hitherto.engine.request_batch import RequestBatch
from hitherto.engine.request_order import order_requests

pytestmark = pytest.mark.slow

TIME = pl.Datetime("us", "UTC")
HISTORIES = ["on_time", "late", "revised"]


def generate_versions(history, row_count):
    """Returns event times, `_known_at` and `_known_until` in seconds. There is one event a second."""
    random, events = np.random.default_rng(0), np.arange(row_count)
    max_delay = {"on_time": 1, "late": 50, "revised": row_count // 2}[history]
    known_at = events + random.integers(max_delay, size=row_count) * (random.random(row_count) < 0.3)
    is_superseded = (random.random(row_count) < 0.2) & (history != "on_time")
    superseded_at = known_at + random.integers(max_delay, size=row_count)
    return events, known_at, np.where(is_superseded, superseded_at, times.FOREVER // times.SECOND)


def convert_to_timestamps(seconds):
    return pl.Series(seconds * times.SECOND).cast(TIME)


def compute_expected_row(values):
    counts = np.bincount(values)
    most_frequent = np.argsort(-counts, stable=True)[: min(3, np.count_nonzero(counts))].tolist()
    median = float(np.median(values)) if len(values) else None
    return most_frequent, next(iter(most_frequent), None), np.count_nonzero(counts), median


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize(("window_seconds", "rows"), [(None, None), (2000, None), (None, 600)])
@pytest.mark.parametrize("visibility_seconds", [None, 4000])
def test_scattered_anchors_give_the_values_of_a_scan(history, window_seconds, rows, visibility_seconds):
    row_count, request_count, random = 6000, 1200, np.random.default_rng(1)
    events, known_at, known_until = generate_versions(history, row_count)
    entities, values = random.choice(3, row_count, p=[0.48, 0.04, 0.48]), random.integers(300, size=row_count)
    timestamps = {"event": events, "_known_at": known_at, "_known_until": known_until}
    table = pl.DataFrame({"entity": entities, "x": values}).with_columns(
        convert_to_timestamps(seconds).alias(name) for name, seconds in timestamps.items()
    )
    source = ColumnSource(
        table.get_column, row_count, table.schema, "event", ["_known_at"], "UTC", history != "on_time"
    )
    request_entities = random.choice(4, request_count, p=[0.45, 0.05, 0.45, 0.05])
    cutoffs, anchors = random.integers(-100, row_count + 500, size=(2, request_count))
    batch = RequestBatch.from_requests(pl.DataFrame({"entity": request_entities}), cutoffs * times.SECOND, 1)
    if visibility_seconds:
        batch = batch.with_visibility_time(visibility_seconds * times.SECOND)
        cutoffs = np.full(request_count, visibility_seconds)
    options = {"at": pl.col("anchor"), "window": window_seconds and f"{window_seconds}s", "rows": rows}
    features = {
        "top_n": ht.top_n("x", 3, **options),
        "mode": ht.mode("x", **options),
        "n_unique": ht.n_unique("x", **options),
        "median": ht.quantile("x", 0.5, **options),
    }
    requests = pl.DataFrame({"anchor": convert_to_timestamps(anchors)})

    actual = compute_features(sort_table(source, ["entity"], 1), batch, features, requests)

    expected = []
    for entity, cutoff, anchor in zip(request_entities, cutoffs, anchors, strict=True):
        is_in_window = (events < anchor) & (events >= (anchor - window_seconds if window_seconds else 0))
        is_selected = (entities == entity) & is_in_window & (known_at < cutoff) & (cutoff <= known_until)
        expected.append(compute_expected_row(values[is_selected][-(rows or row_count) :]))
    assert actual.rows() == expected


def count_histogram_updates(history, row_count, window_fraction):
    """Returns how many rows enter or leave the window, for as many scattered requests as rows."""
    events, known_at, known_until = generate_versions(history, row_count)
    cutoffs, anchors = np.random.default_rng(1).integers(row_count, size=(2, row_count))
    highs = anchors.astype(np.int32)
    windows = np.maximum(highs - int(window_fraction * row_count), 0), highs, np.sort(cutoffs)
    starts, stops = np.zeros(row_count, np.int32), np.full(row_count, row_count, np.int32)
    order, windows = order_requests((events, known_at, known_until, np.empty(0, np.uint8)), starts, stops, windows)
    lows, highs, cutoffs = (array[order].astype(np.int64) for array in windows)
    lengths, jumps = highs - lows, np.abs(np.diff(lows)) + np.abs(np.diff(highs))
    return np.where(np.diff(cutoffs) < 0, lengths[:-1] + lengths[1:], jumps).sum()


@pytest.mark.parametrize("row_count", [10_000, 160_000])
@pytest.mark.parametrize(("history", "updates_per_row"), [("on_time", 3), ("late", 4)])
def test_cost_without_a_window_is_linear_if_delays_are_short(history, updates_per_row, row_count):
    assert count_histogram_updates(history, row_count, 1) < updates_per_row * row_count


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize("window_fraction", [0.1, 1])
def test_cost_is_at_most_rows_times_the_square_root_of_requests(history, window_fraction):
    row_count = 160_000
    assert count_histogram_updates(history, row_count, window_fraction) < row_count**1.5
