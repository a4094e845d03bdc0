"""The feature functions in Polars and DuckDB. Each form is exact only because no event is late or revised.

`events` is sorted by entity and time, and has the columns `row` (its index) and `first_row` (that of the entity's first
event). Each form returns the column `request` and the feature's columns, in any order of rows.
"""

from collections.abc import Callable

import polars as pl

from benchmarks.peers.polars_queries import join_previous_row

WINDOW_DAYS = 30
ROW, FIRST_ROW = pl.col("row"), pl.col("first_row")
SECONDS_SINCE_EVENT = pl.when(pl.col("event") < pl.col("cutoff")).then(
    (pl.col("cutoff") - pl.col("event")).dt.total_microseconds() / 1e6
)


def index_events(events: pl.DataFrame) -> pl.DataFrame:
    return (
        events.sort("entity", "event")
        .with_columns(row=pl.int_range(pl.len(), dtype=pl.Int32))
        .with_columns(first_row=ROW.first().over("entity"))
    )


def locate_last_rows(events: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
    """Returns the requests, sorted, with `row` and `first_row` of the last event before each cutoff."""
    rows = events.lazy().select("entity", "event", ROW, FIRST_ROW)
    return join_previous_row(requests.lazy().sort("entity", "cutoff"), rows, ("entity",)).collect(engine="in-memory")


def locate_windows(events: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
    """Like `locate_last_rows`, with `previous_row`: the last event before the window, or null."""
    starts = locate_last_rows(events, requests).lazy().with_columns(pl.col("cutoff") - pl.duration(days=WINDOW_DAYS))
    rows = events.lazy().select("entity", "event", previous_row=ROW)
    return join_previous_row(starts, rows, ("entity",)).collect(engine="in-memory")


def combine_last_values(
    column: str, count: int, combine: Callable[[list[pl.Expr]], pl.Expr], events: pl.DataFrame, requests: pl.DataFrame
) -> pl.DataFrame:
    """Gathers each request's last `count` values as columns, oldest first, which is faster than a rolling window."""
    values = {
        f"lag_{lag}": pl.lit(events[column]).gather(pl.when(ROW - lag >= FIRST_ROW).then(ROW - lag))
        for lag in reversed(range(count))
    }
    lags = locate_last_rows(events, requests).select("request", **values)
    return lags.lazy().select("request", value=combine([pl.col(name) for name in values])).collect()


def compute_horizontal_std(values: list[pl.Expr]) -> pl.Expr:
    mean, count = pl.mean_horizontal(values), pl.sum_horizontal(value.is_not_null() for value in values)
    return pl.when(count > 1).then((pl.sum_horizontal((value - mean) ** 2 for value in values) / (count - 1)).sqrt())


def count_horizontal_distinct(values: list[pl.Expr]) -> pl.Expr:
    return pl.sum_horizontal(
        pl.all_horizontal(value.is_not_null(), *(value.ne_missing(other) for other in values[:index]))
        for index, value in enumerate(values)
    )


def compute_time_since_first(events: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
    first_events = events.lazy().filter(ROW == FIRST_ROW).select("entity", "event")
    joined = requests.lazy().join(first_events, "entity", "left")
    return joined.select("request", value=SECONDS_SINCE_EVENT).collect()


def compute_time_since_window_first(events: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
    starts = (
        requests.lazy().sort("entity", "cutoff").with_columns(start=pl.col("cutoff") - pl.duration(days=WINDOW_DAYS))
    )
    options = {"left_on": "start", "right_on": "event", "strategy": "forward", "check_sortedness": False}
    joined = starts.join_asof(events.lazy().select("entity", "event"), by="entity", **options)
    return joined.select("request", value=SECONDS_SINCE_EVENT).collect(engine="in-memory")


def list_window_rows(events: pl.DataFrame, requests: pl.DataFrame, *columns: str) -> pl.LazyFrame:
    """Returns a row for each request and event in its window."""
    start = (pl.col("previous_row") + 1).fill_null(FIRST_ROW)
    ranges = locate_windows(events, requests).filter(start <= ROW).select("request", row=pl.int_ranges(start, ROW + 1))
    return ranges.explode("row").select("request", *(pl.lit(events[name]).gather(ROW) for name in columns)).lazy()


def compute_top_categories(count: int, events: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
    counts = list_window_rows(events, requests, "category").group_by("request", "category").len()
    ordered = counts.sort("request", "len", "category", descending=[False, True, False])
    lists = ordered.group_by("request").agg(value=pl.col("category").head(count))
    joined = requests.lazy().join(lists, "request", "left")
    return joined.select("request", pl.col("value").fill_null([])).collect()


def compute_trend(events: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
    days = pl.col("event").dt.epoch("us") / 86_400e6
    deviations = pl.col("days") - pl.col("days").mean()
    rows = list_window_rows(events, requests, "event", "amount").with_columns(days=days)
    slope = (deviations * pl.col("amount")).sum() / (deviations * deviations).sum()
    slopes = rows.group_by("request").agg(value=slope.fill_nan(None))
    return requests.lazy().join(slopes, "request", "left").select("request", "value").collect()


def subtract_category_totals(categories: list[int], events: pl.DataFrame, requests: pl.DataFrame) -> pl.DataFrame:
    """Returns each category's sum as the difference of two running totals."""
    totals = events.select(
        (pl.col("amount") * (pl.col("category") == category)).cum_sum().alias(f"value_{category}")
        for category in categories
    )
    previous_row = pl.col("previous_row").fill_null(pl.when(FIRST_ROW > 0).then(FIRST_ROW - 1))
    sums = [pl.lit(total).gather(ROW) - pl.lit(total).gather(previous_row).fill_null(0) for total in totals]
    return locate_windows(events, requests).select("request", *(value.fill_null(0) for value in sums))


def render_last_rows_query(aggregate: str, count: int, empty_value: str = "null") -> str:
    """Returns a query of `aggregate` over each request's last `count` events, which is faster than a SQL window."""
    return f"""
        with rows as (
            select request, row as last_row, unnest(range(greatest(first_row, row - {count - 1}), row + 1)) as row
            from requests asof join events on events.entity = requests.entity and event < cutoff
        ),
        aggregates as (select request, {aggregate} as value from rows join events using (row) group by request)
        select request, coalesce(value, {empty_value}) as value from requests left join aggregates using (request)
    """


def render_window_query(aggregation: str, outputs: str) -> str:
    """Returns a range join. `aggregation` is a query of `rows`, which has each request's events in its window."""
    return f"""
        with bounds as materialized (select *, cutoff - interval {WINDOW_DAYS} day as start from requests),
        rows as (from bounds join events on events.entity = bounds.entity and event >= start and event < cutoff),
        aggregates as ({aggregation})
        select request, {outputs} from requests left join aggregates using (request)
    """


TIME_SINCE_FIRST_QUERY = """
    select request, case when event < cutoff then (epoch_us(cutoff) - epoch_us(event)) / 1e6 end as value
    from requests left join (select entity, event from events where row = first_row) using (entity)
"""
