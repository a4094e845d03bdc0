"""The feature functions on 10M rows against the faster of Polars and DuckDB, and `ht.udf` against a Python loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal, assert_series_equal

import hitherto as ht
from benchmarks import data
from benchmarks.contenders import connect_duckdb
from benchmarks.peers import feature_functions as peers
from benchmarks.results import Comparison
from benchmarks.timing import time_call
from hitherto.project.declarations.features import Feature

CATEGORY_COUNT = 50
SPLIT_CATEGORIES = [0, 1, 2, 3]
WINDOW = f"{peers.WINDOW_DAYS}d"


@dataclass(frozen=True)
class Case:
    feature: Feature
    compute_with_polars: Callable[[pl.DataFrame, pl.DataFrame], pl.DataFrame]  # takes the events and the requests
    duckdb_query: str


CASES = {
    "mean_of_last_10": Case(
        ht.mean("amount", rows=10),
        partial(peers.combine_last_values, "amount", 10, pl.mean_horizontal),
        peers.render_last_rows_query("avg(amount)", 10),
    ),
    "std_of_last_10": Case(
        ht.std("amount", rows=10),
        partial(peers.combine_last_values, "amount", 10, peers.compute_horizontal_std),
        peers.render_last_rows_query("stddev(amount)", 10),
    ),
    "median_of_last_10": Case(
        ht.quantile("amount", 0.5, rows=10),
        partial(peers.combine_last_values, "amount", 10, lambda values: pl.concat_arr(values).arr.median()),
        peers.render_last_rows_query("median(amount)", 10),
    ),
    "n_unique_of_last_10": Case(
        ht.n_unique("category", rows=10),
        partial(peers.combine_last_values, "category", 10, peers.count_horizontal_distinct),
        peers.render_last_rows_query("count(distinct category)", 10, empty_value="0"),
    ),
    "third_last": Case(
        ht.latest("amount", skip=2),
        partial(peers.combine_last_values, "amount", 3, lambda values: values[0]),
        peers.render_last_rows_query("any_value(amount) filter (row = last_row - 2)", 3),
    ),
    "last_3": Case(
        ht.last_n("amount", 3),
        partial(peers.combine_last_values, "amount", 3, lambda values: pl.concat_list(values).list.drop_nulls()),
        peers.render_last_rows_query("list_reverse(max_by(amount, row, 3))", 3, empty_value="[]"),
    ),
    "time_since_first": Case(ht.time_since_first(), peers.compute_time_since_first, peers.TIME_SINCE_FIRST_QUERY),
    "time_since_first_in_30_days": Case(
        ht.time_since_first(window=WINDOW),
        peers.compute_time_since_window_first,
        peers.render_window_query(
            "select request, max(epoch_us(cutoff) - epoch_us(event)) / 1e6 as value from rows group by request", "value"
        ),
    ),
    "top_3_in_30_days": Case(
        ht.top_n("category", 3, window=WINDOW),
        partial(peers.compute_top_categories, 3),
        peers.render_window_query(
            f"""select request, min_by(category, category - {CATEGORY_COUNT} * row_count, 3) as value
            from (select request, category, count(*) as row_count from rows group by all) group by request""",
            "coalesce(value, []) as value",
        ),
    ),
    "trend_in_30_days": Case(
        ht.trend("amount", window=WINDOW),
        peers.compute_trend,
        peers.render_window_query(
            "select request, regr_slope(amount, (epoch_us(event) - epoch_us(cutoff)) / 86400e6) as value "
            "from rows group by request having count(*) > 1",
            "value",
        ),
    ),
    "sum_by_4_categories_in_30_days": Case(
        ht.sum("amount", window=WINDOW, by=("category", SPLIT_CATEGORIES)),
        partial(peers.subtract_category_totals, SPLIT_CATEGORIES),
        peers.render_window_query(
            f"select request, {', '.join(f'sum(amount) filter (category = {c}) as sum_{c}' for c in SPLIT_CATEGORIES)} "
            f"from rows where category in {tuple(SPLIT_CATEGORIES)} group by request",
            ", ".join(f"coalesce(sum_{category}, 0) as value_{category}" for category in SPLIT_CATEGORIES),
        ),
    ),
}


def generate_events(scale: float) -> pl.DataFrame:
    """Returns events with a column `category`, which follows Zipf(1)."""
    events = pl.DataFrame(data.generate_events(scale))
    weights = 1 / np.arange(1, CATEGORY_COUNT + 1)
    categories = np.random.default_rng(3).choice(CATEGORY_COUNT, events.height, p=weights / weights.sum())
    return events.with_columns(category=categories)


def find_fastest_peer(calls: dict[str, Callable[[], object]], expected: pl.DataFrame) -> tuple[str, float]:
    """Checks each peer's result. Returns the fastest peer's name and seconds; only one near the best is run again."""
    seconds = {}
    for name, call in calls.items():
        start_time = perf_counter()
        result = call()
        seconds[name] = perf_counter() - start_time
        actual = pl.DataFrame(result).sort("request")
        assert_frame_equal(actual, expected, check_dtypes=False, rel_tol=1e-6, abs_tol=1e-6)
    for name, call in calls.items():
        if seconds[name] < 2 * min(seconds.values()):
            seconds[name] = min(seconds[name], time_call(call, run_count=2))
    return min(seconds.items(), key=lambda item: item[1])


def compute_fee(entity: int, price: float) -> float:
    return min(0.03 * price, 2.0) if entity % 2 else 0.0


def measure_udf(store: ht.Store, requests: pl.DataFrame) -> Comparison:
    requests = requests.with_columns(price=np.random.default_rng(4).exponential(50, requests.height))
    retrieve = partial(store.features, requests, "fees")

    def run_loop() -> pl.Series:
        rows = zip(requests["entity"].to_list(), requests["price"].to_list(), strict=True)
        return pl.Series([compute_fee(entity, price) for entity, price in rows], dtype=pl.Float64)

    assert_series_equal(retrieve()["fees__fee"], run_loop(), check_names=False)
    return Comparison("`ht.udf` of two columns", time_call(retrieve), "a Python loop", time_call(run_loop))


def measure_feature_functions(directory: Path, scale: float) -> Iterator[Comparison]:
    events, requests = generate_events(scale), pl.DataFrame(data.generate_requests(scale))
    store = ht.Store(directory)
    store.register(
        ht.Source("events", read=events, event_time="event", known_at="event"),
        *(ht.FeatureView(name, "events", entity="entity", features={"value": CASES[name].feature}) for name in CASES),
        ht.Derived("fees", features={"fee": ht.udf(compute_fee)}),
    )
    store.build()
    sorted_events, connection = peers.index_events(events), connect_duckdb()
    for name, frame in {"events": sorted_events, "requests": requests}.items():
        connection.from_arrow(frame.to_arrow()).create(name)

    def run_query(query: str) -> object:
        return connection.sql(query).to_arrow_table()

    for name, case in CASES.items():
        retrieve = partial(store.features, requests, name)
        expected = retrieve().drop("entity", "cutoff").rename(lambda column: column.rpartition("__")[2])
        calls = {
            "Polars": partial(case.compute_with_polars, sorted_events, requests),
            "DuckDB": partial(run_query, case.duckdb_query),
        }
        yield Comparison(name.replace("_", " "), time_call(retrieve), *find_fastest_peer(calls, expected))
    yield measure_udf(store, requests)
