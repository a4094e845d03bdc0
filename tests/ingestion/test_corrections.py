"""Corrections and filled-in late values leave the answers at past cutoffs unchanged."""

from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from helpers import write_files

import hitherto as ht

pytestmark = pytest.mark.slow

START, HOUR = datetime(2024, 1, 1, 12, tzinfo=UTC), timedelta(hours=1)
FUTURE = datetime(2200, 1, 1, tzinfo=UTC)
TIMESTAMP = pl.Datetime("us", "UTC")


def load_rows(directory, rows, options, **build_options):
    """Returns a store in `directory`, built with a source of (id, hour known, x, hour settled) rows."""
    rows = [(key, START + known * HOUR, x, settled and START + settled * HOUR) for key, known, x, settled in rows]
    schema = {"id": pl.Int64, "known": TIMESTAMP, "x": pl.Int64, "settled": TIMESTAMP}
    store = ht.Store(directory)
    store.register(ht.Source("facts", pl.DataFrame(rows, schema, orient="row"), known_at="known", **options))
    store.build(**build_options)
    return store


@pytest.mark.parametrize("new_options", [{"complete": True}, {}])
@pytest.mark.parametrize(("original", "corrected"), [([1, 2], [1, 3]), ([1, 1, 2], [1, 2, 2])])
def test_keep_does_not_restore_rows_that_a_correction_removed(tmp_path, original, corrected, new_options):
    original_rows, corrected_rows = ([(key, 0, 0, None) for key in keys] for keys in (original, corrected))
    store = load_rows(tmp_path, original_rows, {"complete": True})
    store = load_rows(tmp_path, corrected_rows, {"complete": True}, backdated="on_load")
    store = load_rows(tmp_path, corrected_rows, new_options | {"where": "id > 0"}, keep="facts")
    assert sorted(store.as_of("facts", START + HOUR)["id"]) == original
    assert sorted(store.as_of("facts", FUTURE)["id"]) == corrected


@pytest.mark.parametrize("settled", [1, 9])
@pytest.mark.parametrize(("filled_first", "filled_second"), [([], [0]), ([], [2]), ([0], [0, 2]), ([2], [0, 2])])
def test_filling_one_of_two_repeats_keeps_past_answers(tmp_path, filled_first, filled_second, settled):
    def build_rows(filled):
        rows = [(1, hour, 7, settled) if hour in filled else (1, hour, None, None) for hour in (0, 2, 3)]
        return [*rows[: 3 if filled_second == [0] else 2], (2, 5, None, None)]

    def get_past_answers(store):
        return [store.as_of("facts", START + hour * HOUR).rows() for hour in range(6)]

    options = {"key": "id", "late": {"x": "settled"}}
    store = load_rows(tmp_path, build_rows(filled_first), options)
    expected = get_past_answers(store)
    store = load_rows(tmp_path, build_rows(filled_second), options)
    assert get_past_answers(store) == expected
    assert store.as_of("facts", FUTURE).filter(id=1)["x"].item() == (7 if 2 in filled_second else None)


@pytest.mark.parametrize(("key", "filled_hours"), [("id", [4]), ("id", [2, 6]), ((), [0, 2])])
def test_filling_a_late_value_in_some_publications_keeps_the_order_of_ties(tmp_path, key, filled_hours):
    def build_publications(filled, hours=(0, 2, 4, 6)):
        repeated = [(1, hour, 7, 9) if hour in filled else (1, hour, None, None) for hour in hours]
        return repeated + [(2, hour, None, None) for hour in hours[1:]]

    def get_last_ids(store):
        store.register(ht.FeatureView("view", source="facts", features={"id": ht.latest("id")}))
        requests = pl.DataFrame({"at": [START + hour * HOUR for hour in range(1, 7)]})
        return store.features(requests, ["view"], cutoff="at")["view__id"].to_list()

    options = {"key": key, "complete": True, "late": {"x": "settled"}, "event_time": "timestamp '2024-01-01'"}
    load_rows(tmp_path, build_publications([]), options)
    rows = build_publications(filled_hours)
    for loaded in (rows, rows[::-1], build_publications(filled_hours, (0, 2, 4, 6, 8))):
        store = load_rows(tmp_path, loaded, options)
        assert get_last_ids(store) == [1, 1, 2, 2, 2, 2]
        is_filled = max(row[1] for row in loaded) in filled_hours
        assert store.as_of("facts", FUTURE).filter(id=1)["x"].item() == (7 if is_filled else None)


LATE_OPTIONS = {"key": "id", "late": {"x": "settled"}, "event_time": "timestamp '2024-01-01'"}


def build_repeats(filled_hours, settled, hours=(0, 2, 4)):
    """Returns rows for `load_rows`: fact 1 repeats at `hours`, and the other facts are known at hours 1 and 6."""
    repeats = [(1, hour, 7, settled) if hour in filled_hours else (1, hour, None, None) for hour in hours]
    return [*repeats, (2, 1, None, None), (3, 6, None, None)]


def read_history(store):
    """Returns, for each hour, the visible rows and the id of the last of them, which all tie in event time."""
    store.register(ht.FeatureView("view", source="facts", features={"id": ht.latest("id")}))
    cutoffs = [START + hour * HOUR for hour in range(12)]
    last_ids = store.features(pl.DataFrame({"at": cutoffs}), ["view"], cutoff="at")["view__id"]
    return [(sorted(store.as_of("facts", c).rows()), last_id) for c, last_id in zip(cutoffs, last_ids, strict=True)]


def build_fresh_history(directory, rows, options):
    (directory / "fresh").mkdir()
    return read_history(load_rows(directory / "fresh", rows, options))


def test_a_trusted_late_value_in_a_former_repeat_is_visible_from_its_declared_time(tmp_path):
    load_rows(tmp_path, build_repeats([], 3), LATE_OPTIONS)
    load_rows(tmp_path, build_repeats([0], 3), LATE_OPTIONS, backdated="on_load")
    store = load_rows(tmp_path, build_repeats([0, 2], 3), LATE_OPTIONS, backdated="trust")
    values = [store.as_of("facts", START + hour * HOUR).filter(id=1)["x"].item() for hour in (3, 4, 5)]
    assert values == [None, 7, None]


@pytest.mark.parametrize("trusted_row", [(1, 1, 8, 1), (1, 7, None, None)])
def test_a_trusted_row_restores_the_former_repeats_of_its_fact(tmp_path, trusted_row):
    load_rows(tmp_path, build_repeats([], 9), LATE_OPTIONS)
    read_history(load_rows(tmp_path, build_repeats([0], 9), LATE_OPTIONS))  # stores an index
    rows = [*build_repeats([0], 9), trusted_row]
    store = load_rows(tmp_path, rows, LATE_OPTIONS, backdated="trust")
    assert read_history(store) == build_fresh_history(tmp_path, rows, LATE_OPTIONS)


@pytest.mark.parametrize(
    ("options", "changes", "keep"),
    [
        ({}, {"where": "id > 0"}, []),
        ({}, {"where": "id > 0"}, ["facts"]),
        ({}, {"where": "x is null"}, []),
        ({}, {"key": ()}, []),
        ({"complete": True}, {"where": "id > 0"}, []),
    ],
)
def test_a_changed_declaration_after_a_partial_fill_gives_a_fresh_build(tmp_path, options, changes, keep):
    options = LATE_OPTIONS | options
    for filled_hours in ([], [0], [0, 4]):
        rows = build_repeats(filled_hours, 9)
        load_rows(tmp_path, rows, options)
    if keep:
        store = load_rows(tmp_path, rows[1:], options | changes, keep=keep)  # only the archive has the first row
    else:
        store = load_rows(tmp_path, rows, options | changes)
    assert read_history(store) == build_fresh_history(tmp_path, rows, options | changes)


def test_a_changed_declaration_keeps_the_deferrals_of_a_former_repeat_and_its_late_value(tmp_path):
    first_rows = [(1, 0, None, None), (2, 4, None, None)]
    load_rows(tmp_path, first_rows, LATE_OPTIONS)
    later_rows = [(1, 2, None, None), (3, 6, None, None)]  # the repeat is deferred until hour 4
    load_rows(tmp_path, first_rows + later_rows, LATE_OPTIONS)
    rows = [(1, 0, 7, 1), first_rows[1], *later_rows]  # x is deferred until hour 6
    load_rows(tmp_path, rows, LATE_OPTIONS)
    store = load_rows(tmp_path, rows, LATE_OPTIONS | {"where": "id > 0"})
    versions = store.sql("select known, x, _known_at from history.facts where id = 1 order by _known_at")
    assert versions.rows() == [(START, None, START), (START + 2 * HOUR, None, START + 4 * HOUR)]


def test_a_late_value_that_makes_a_repeat_of_the_last_version_reaches_models(tmp_path):
    def get_value(filled_hours):
        store = load_rows(tmp_path, build_repeats(filled_hours, 9, hours=(0, 6)), LATE_OPTIONS)
        return store.as_of("largest", FUTURE).filter(id=1)["x"].item()

    query = "{{ config(key='id') }} select id, max(x) as x from {{ ref('facts') }} group by id"
    write_files(tmp_path, {"sql/largest.sql": query})
    assert get_value([0]) is None
    assert get_value([0, 6]) == 7


def test_a_source_with_a_former_repeat_takes_pushes(tmp_path):
    options = LATE_OPTIONS | {"push": True}
    load_rows(tmp_path, build_repeats([], 9), options)
    for filled_hours, pushed_id in (([0], 1), ([0, 2], 3)):
        store = load_rows(tmp_path, build_repeats(filled_hours, 9), options)
        store.register(ht.FeatureView("view", source="facts", entity="id", features={"x": ht.latest("x")}))
        with store.open_online_store() as online:
            online.push("facts", [{"id": pushed_id, "x": 8, "settled": START}])
            assert online.get_features(["view"], {"id": [pushed_id]}).to_dict()["view__x"] == [8]
    store.build()
    assert store.as_of("facts", FUTURE).sort("id")["x"].to_list() == [8, None, 8]
