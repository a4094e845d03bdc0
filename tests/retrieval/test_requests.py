"""Requests as users have them: files, pandas indexes, float and UUID keys, and one cutoff for all rows."""

import uuid
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

import hitherto as ht

NOON = datetime(2024, 6, 1, 12)
CUTOFF = datetime(2024, 6, 2)
IDS = [uuid.UUID(int=number) for number in range(4)]
ENTITIES = {
    "code": ["123", "007", "1.10", "N/A"],
    "number": pl.Series([123, 7, 1, 2], dtype=pl.Int8),
    "large": [2**60, 2**60 + 1, 2**24, 2**11],
    "price": [Decimal("1.10"), Decimal("2.00"), None, None],
    "rounded": [float(2**60), 1.0, None, None],
    "uuid_text": [str(id) for id in IDS],
    "uuid_bytes": [id.bytes for id in IDS],
}


@pytest.fixture(scope="module")
def store(make_store):
    rows = pl.DataFrame({**ENTITIES, "row": [0, 1, 2, 3], "time": NOON})
    return make_store(
        ht.Source("rows", rows, event_time="time", known_at="time"),
        *(ht.FeatureView(name, "rows", entity=name, features={"row": ht.latest("row")}) for name in ENTITIES),
        timezone="Asia/Tokyo",
    )


def find_rows(store, requests, entity, cutoff=CUTOFF):
    use = ht.Use(entity, on={entity: "key"})
    return store.features(requests, [use], cutoff=cutoff)[f"{entity}__row"].to_list()


@pytest.mark.parametrize(
    ("entity", "keys", "expected"),
    [
        ("code", ["123"], [0]),
        ("code", ["007", "7"], [1, None]),
        ("code", ["1.10", "1.1"], [2, None]),
        ("code", ["N/A", ""], [3, None]),
        ("number", ["007", "123", "300", ""], [1, 0, None, None]),
        ("large", [str(2**60 + 1), ""], [1, None]),
        ("price", ["1.1", "2"], [0, 1]),
    ],
)
def test_a_request_file_takes_the_entity_type_from_the_table(store, tmp_path, entity, keys, expected):
    (tmp_path / "requests.csv").write_text("key,other\n" + "".join(f"{key},1\n" for key in keys))
    assert find_rows(store, tmp_path / "requests.csv", entity) == expected


def test_a_request_file_with_a_key_of_another_type_is_refused(store, tmp_path):
    (tmp_path / "requests.csv").write_text("key,other\nA7,1\n")
    with pytest.raises(ht.HithertoError, match="column 'key', row 1: 'A7'"):
        find_rows(store, tmp_path / "requests.csv", "number")


@pytest.mark.parametrize(
    ("entity", "key"),
    [
        ("large", np.float64(2**60 + 1)),
        ("large", np.float32(2**24 + 1)),
        ("large", np.float16(2**11 + 1)),
        ("rounded", np.float64(2**60 + 1)),
        ("rounded", np.int64(2**60)),
    ],
)
def test_a_float_key_that_several_integers_round_to_is_refused(store, entity, key):
    with pytest.raises(ht.HithertoError, match=r"the key 'key' is Float"):
        find_rows(store, pd.DataFrame({"key": np.array([key])}), entity)


def test_exact_float_keys_match_integers(store):
    assert find_rows(store, pd.DataFrame({"key": [2.0**24, np.nan]}), "large") == [2, None]


@pytest.mark.parametrize("entity", ["uuid_text", "uuid_bytes"])
@pytest.mark.parametrize("key", [IDS[2], str(IDS[2]), IDS[2].bytes])
def test_uuids_match_in_any_representation(store, entity, key):
    assert find_rows(store, pl.DataFrame({"key": [key]}), entity) == [2]


@pytest.mark.parametrize(
    ("cutoff", "expected"),
    [
        ("2024-06-01", None),
        ("2024-06-02", 0),
        ("20240602", 0),
        ("2024-06-01 12:00", None),
        ("2024-06-01T12:00:01", 0),
        ("2024-06-01 03:01Z", 0),
        ("2024-06-01 08:29+05:30", None),
        (date(2024, 6, 2), 0),
        (pd.Timestamp("2024-06-01 12:01"), 0),
        ("timestamp '2024-06-01 12:01'", 0),
    ],
)
def test_one_cutoff_applies_to_every_request(store, cutoff, expected):
    assert find_rows(store, pl.DataFrame({"key": ["123", "123"]}), "code", cutoff) == [expected, expected]


@pytest.mark.parametrize("cutoff", ["2024-13-01", "2024/06/02"])
def test_a_malformed_cutoff_is_refused(store, cutoff):
    with pytest.raises(ht.HithertoError, match=f"cutoff=: '{cutoff}' is not a time"):
        find_rows(store, pl.DataFrame({"key": ["123"]}), "code", cutoff)


def test_named_index_levels_are_request_columns(store):
    requests = pd.DataFrame({"order_id": [77, 78], "code": ["007", "123"]})
    expected = [{"order_id": 77, "code": "007", "code__row": 1}, {"order_id": 78, "code": "123", "code__row": 0}]
    for indexed in (
        requests.set_index("order_id"),
        requests.set_index(["order_id", "code"]),
        requests.set_index("code", drop=False),
        requests.set_axis([5, 3]),
    ):
        assert store.features(indexed, ["code"], cutoff=CUTOFF).to_dicts() == expected
    with pytest.raises(ht.HithertoError, match="2 columns are named 'order_id'"):
        store.features(requests.rename_axis("order_id"), ["code"], cutoff=CUTOFF)


@pytest.fixture(scope="module")
def readings_store(make_store):
    rows = pl.DataFrame({"at": [datetime(2024, 6, 1, hour) for hour in (9, 12, 23)], "value": [1, 2, 3]})
    view = ht.FeatureView("meter", source="readings", features={"value": ht.latest("value")})
    return make_store(ht.Source("readings", rows, event_time="at", known_at="at"), view, timezone="Europe/Berlin")


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
@pytest.mark.parametrize(
    ("cutoffs", "expected"),
    [
        (["2024-06-01T12:00:00", "2024-06-01 12:00:00.000001"], [1, 2]),
        (["2024-06-01T10:00:00Z", "2024-06-01T15:31+05:30"], [1, 2]),
        (["2024-06-01", "2024-06-02"], [None, 3]),
        (["2024-06-01", "2024-06-01 09:01"], [None, 1]),
        ([], []),
    ],
)
def test_a_cutoff_column_may_be_iso_text(readings_store, cutoffs, expected, dtype):
    requests = pl.DataFrame({"cutoff": cutoffs}, {"cutoff": dtype})
    result = readings_store.features(requests, "meter")
    assert result["meter__value"].to_list() == expected
    assert result.select("cutoff").equals(requests)


@pytest.mark.parametrize(
    ("cutoffs", "message"),
    [
        (["2024-06-01", "13/06/2024"], "'13/06/2024', which is not an ISO 8601"),
        (["2024-06-01", "2024-02-30"], "2024-02-30"),
        (["2024-06-01T10:00Z", "2024-06-01T10:00"], "has no time zone"),
        (["2024-06-01", None], "cutoff is null in 1 of 2"),
    ],
)
def test_other_cutoff_text_is_rejected(readings_store, cutoffs, message):
    with pytest.raises(ht.HithertoError, match=message):
        readings_store.features(pl.DataFrame({"cutoff": cutoffs}), "meter")
