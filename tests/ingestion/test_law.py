"""A source read at a cutoff, from Python or from SQL, has the rows that the oracle says were visible then."""

from datetime import UTC, datetime

import oracle
import polars as pl
import pytest
from hypothesis import given, settings
from polars.testing import assert_frame_equal
from strategies import MICROSECOND, SCHEMA, create_history_frame, generate_histories

import hitherto as ht

pytestmark = pytest.mark.slow

REDUCED_EXAMPLES = settings(max_examples=settings().max_examples // 5)
KEYED = {"key": ["id"]}
# Each kind of source: how it is declared, and the further options that the oracle needs.
SOURCES = {
    "keyless": ({}, {}),
    "revised": (KEYED, {}),
    "composite key": ({"key": ["id", "event"]}, {}),
    "deleted": (KEYED | {"deleted": "gone"}, {}),
    "complete": (KEYED | {"complete": True}, {}),
    "late": (KEYED | {"late": {"x": "settled"}}, {"late": {"x": "settled", "settled": "settled"}}),
    "keyless and late": ({"late": {"x": "settled"}}, {"late": {"x": "settled", "settled": "settled"}}),
    "late and deleted": (
        KEYED | {"deleted": "gone", "late": {"x": "settled"}},
        {"late": {"x": "settled", "settled": "settled"}},
    ),
}


def create_source(rows, **options):
    return ht.Source("facts", read=rows, event_time="event", known_at="known", exact=True, **options)


def assert_rows_equal(actual, expected, **types):
    actual = actual.with_columns(pl.col(pl.Datetime).dt.convert_time_zone("UTC"))
    assert_frame_equal(actual, create_history_frame(expected, **types), check_row_order=False)


@pytest.mark.parametrize("kind", SOURCES)
@REDUCED_EXAMPLES
@given(history=generate_histories())
def test_as_of_and_history_give_the_visible_rows(make_store, kind, history):
    options, oracle_options = SOURCES[kind]
    store = make_store(create_source(create_history_frame(history.rows), **options), timezone=history.timezone)
    for cutoff in history.cutoffs[:4]:
        expected, cutoff_sql = (
            oracle.select_visible_rows(history.rows, cutoff, **options | oracle_options),
            f"timestamptz '{cutoff}'",
        )
        assert_rows_equal(store.as_of("facts", cutoff), expected)
        assert_rows_equal(store.sql(f"from as_of.facts({cutoff_sql})"), expected)
        versions = store.sql(f"from history.facts where _known_at < {cutoff_sql} and {cutoff_sql} <= _known_until")
        assert_rows_equal(versions.select(list(SCHEMA)), expected)
    end = datetime(2100, 1, 1, tzinfo=UTC)
    assert_rows_equal(
        store.sql("from facts"), oracle.select_visible_rows(history.rows, end, **options | oracle_options)
    )


@REDUCED_EXAMPLES
@given(history=generate_histories())
def test_a_date_is_known_at_the_end_of_its_day(make_store, history):
    dated = [row | {"known": row["known"].astimezone(history.zone).date()} for row in history.rows]
    rows = list({(row["id"], row["known"]): row for row in dated}.values())
    store = make_store(create_source(create_history_frame(rows, known=pl.Date), key="id"), timezone=history.timezone)
    for cutoff in history.cutoffs[:8]:
        expected = oracle.select_visible_rows(rows, cutoff, zone=history.zone, **KEYED)
        assert_rows_equal(store.as_of("facts", cutoff), expected, known=pl.Date)


@REDUCED_EXAMPLES
@given(history=generate_histories())
def test_where_comes_before_every_other_rule(make_store, history):
    options = KEYED | {"complete": True}
    store = make_store(create_source(create_history_frame(history.rows), where="n is distinct from 1", **options))
    filtered_rows = [row for row in history.rows if row["n"] != 1]
    for cutoff in history.cutoffs[:8]:
        assert_rows_equal(store.as_of("facts", cutoff), oracle.select_visible_rows(filtered_rows, cutoff, **options))


@REDUCED_EXAMPLES
@given(history=generate_histories())
def test_a_row_wise_model_is_its_query_on_the_visible_rows(make_store, history):
    options = KEYED | {"deleted": "gone"}
    model = "select * replace (y * 2 as y) from {{ ref('facts') }} where n > 0"
    store = make_store(
        create_source(create_history_frame(history.rows), **options), sql={"doubled": model}, timezone=history.timezone
    )
    for cutoff in history.cutoffs[:8]:
        rows = [row for row in oracle.select_visible_rows(history.rows, cutoff, **options) if (row["n"] or 0) > 0]
        assert_rows_equal(store.as_of("doubled", cutoff), [row | {"y": row["y"] and row["y"] * 2} for row in rows])


def test_columns_that_reveal_a_late_value_are_hidden_with_it(make_store):
    event, settled = datetime(2024, 1, 1, 12, tzinfo=UTC), datetime(2024, 1, 1, 12, 30, tzinfo=UTC)
    rows = pl.DataFrame({"event": [event], "known": [event], "n": [30], "x": [1.0]})
    store = make_store(create_source(rows, late={"x": "event + to_minutes(n)"}))
    assert store.as_of("facts", settled).rows() == [(event, event, None, None)]
    assert store.as_of("facts", settled + MICROSECOND).rows() == [(event, event, 30, 1.0)]
