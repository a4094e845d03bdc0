"""The versions marked as used give the value, and each status is true of its version."""

import statistics
from itertools import cycle

import polars as pl
import pytest
from hypothesis import given, settings
from strategies import create_history_frame, generate_histories

import hitherto as ht


def compute_mean(values):
    return statistics.fmean(values) if values else None


def get_only_value(values):
    assert len(values) <= 1
    return values[0] if values else None


# Each feature, the column it reads, and its value from that column in the used rows, with no further rule.
CASES = {
    "total": (ht.sum("n", window="2d"), "n", sum),
    "all_time": (ht.count(where=pl.col("s") == "q"), "n", len),
    "present": (ht.count("s", window="1mo", at="+1d"), "s", len),
    "late": (ht.mean("y", window="7d", where="n > 0"), "y", compute_mean),
    "anchored": (ht.agg("count(*)", window="1d", at="cutoff + interval 12 hour"), "n", len),
    "latest": (ht.latest("id", max_age="1d"), "id", get_only_value),
    "first": (ht.first("s"), "s", get_only_value),
    "last": (ht.last("n", window="2d"), "n", get_only_value),
    "last_rows": (ht.sum("n", rows=3, where="s <> 'q'"), "n", sum),
    "skipped": (ht.latest("id", skip=2), "id", get_only_value),
    "last_n": (ht.last_n("s", 3, rows=5), "s", list),
    "top_n": (
        ht.top_n("s", 2, rows=6),
        "s",
        lambda values: sorted(set(values), key=lambda v: (-values.count(v), v))[:2],
    ),
    "lag": (ht.lag("id", "1d"), "id", get_only_value),
    "lead": (ht.lead("id", "1h"), "id", get_only_value),
}


@pytest.mark.parametrize("event_time", ["event", "event::date"])
@settings(max_examples=settings().max_examples // 10)  # each is dense, and costs a build
@given(generate_histories())
def test_the_used_versions_give_the_value(make_store, event_time, history):
    options = {"key": "id", "known_at": "known", "deleted": "gone", "late": {"y": "settled"}, "exact": True}
    store = make_store(
        ht.Source("events", read=create_history_frame(history.rows), event_time=event_time, **options),
        ht.FeatureView("view", "events", entity="entity", features={name: case[0] for name, case in CASES.items()}),
        timezone=history.timezone,
    )
    version_count = store.sql("from history.events where entity = 1").height
    for (name, (_, column, aggregate)), cutoff in zip(CASES.items(), cycle(history.cutoffs)):
        explanation = store.explain(f"view.{name}", 1, cutoff)
        rows = explanation.versions["events"]
        expected = aggregate(rows.filter(_status="used")[column].to_list())
        assert explanation.value == (
            pytest.approx(expected, nan_ok=True) if isinstance(expected, float) else expected
        ), name
        assert sum(explanation.counts.values()) == version_count
        for status, since, until in (
            rows.select("_status", "_known_at", "_known_until").cast({pl.Datetime: pl.Datetime("us", "UTC")}).rows()
        ):
            assert (status == "not yet known") == (since >= cutoff)
            assert (status in ("superseded", "deleted")) == (until < cutoff)
