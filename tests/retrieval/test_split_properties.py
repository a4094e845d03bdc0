"""Each column of `by=` equals the oracle's aggregate over the rows of its category."""

import oracle
import polars as pl
import pytest
from hypothesis import given, settings
from strategies import create_history_frame, generate_histories

import hitherto as ht

pytestmark = pytest.mark.slow

CATEGORIES = ["p", "q", "absent"]
AGGREGATES = {"count": {"window": "2d"}, "sum": {"rows": 2}, "last_n": {"n": 2}}


@settings(max_examples=settings().max_examples // 10)  # each costs a build
@given(generate_histories())
def test_split_features_equal_the_oracle(make_store, history):
    features = {
        function: getattr(ht, function)("n", where=pl.col("id") > 1, by=("s", CATEGORIES), **options)
        for function, options in AGGREGATES.items()
    }
    frame = create_history_frame(history.rows)
    store = make_store(
        ht.Source("facts", frame, key="id", event_time="event", known_at="known", deleted="gone", exact=True),
        ht.FeatureView("v", "facts", features=features),
        timezone=history.timezone,
    )
    results = store.features(pl.DataFrame({"cutoff": history.cutoffs}), ["v"])
    for cutoff, result in zip(history.cutoffs, results.iter_rows(named=True), strict=True):
        visible = oracle.select_visible_rows(history.rows, cutoff, zone=history.zone, key=["id"], deleted="gone")
        for category in CATEGORIES:
            rows = [row for row in visible if row["s"] == category and row["id"] > 1]
            for function, options in AGGREGATES.items():
                expected = oracle.compute_feature(function, rows, cutoff, "n", zone=history.zone, **options)
                assert result[f"v__{function}_{category}"] == expected
