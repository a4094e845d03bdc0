"""An online store takes up builds without keeping a private copy of a table, or an earlier warehouse."""

import gc
import weakref
from datetime import UTC, datetime, timedelta

import polars as pl
import pyarrow as pa
import pytest

import hitherto as ht
from hitherto.engine.index import provider
from hitherto.retrieval import indexing
from hitherto.serving import warehouse_follower

pytestmark = pytest.mark.slow

ROW_COUNT, ENTITY_COUNT = 100_000, 100
START = datetime.now(UTC) - timedelta(days=2)


def write_events(directory, first_id, row_count):
    events = pl.select(id=pl.int_range(first_id, first_id + row_count)).with_columns(
        card=pl.col("id") % ENTITY_COUNT, amount=1.0, paid_at=pl.lit(START) + pl.duration(seconds="id")
    )
    events.write_parquet(directory / f"events_{first_id}.parquet")


def get_spend(online, view="card"):
    return online.get_features(view, {"card": [0]}).to_dict()[f"{view}__spend"][0]


@pytest.fixture
def store(make_store, tmp_path, monkeypatch):
    """A store whose online stores take up a build only in `catch_up`, as they do for a large warehouse."""
    monkeypatch.setattr(warehouse_follower, "_MAX_SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(warehouse_follower, "_POLL_SECONDS", 3600)
    write_events(tmp_path, 0, ROW_COUNT)
    (tmp_path / "sql").mkdir()
    (tmp_path / "sql" / "doubled.sql").write_text("select id, card, paid_at, 2 * amount as amount from {{ ref('e') }}")
    source = ht.Source("e", "events_*.parquet", key="id", event_time="paid_at", known_at="paid_at", push=True)
    views = [
        ht.FeatureView(name, source=table, entity="card", features={"spend": ht.sum("amount")})
        for name, table in [("card", "e"), ("doubled_card", "doubled")]
    ]
    return make_store(source, *views, directory=tmp_path)


def test_a_build_is_taken_up_once_its_indexes_can_be_mapped(store, tmp_path, monkeypatch):
    with store.open_online_store() as online:
        expected_spend = get_spend(online)
        gc.collect()
        allocated_bytes, update_indexes = pa.total_allocated_bytes(), indexing.update_indexes

        def poll_and_update_indexes(*arguments):
            online._follower.catch_up()
            assert get_spend(online) == expected_spend
            update_indexes(*arguments)

        monkeypatch.setattr(indexing, "update_indexes", poll_and_update_indexes)
        monkeypatch.setattr(provider, "sort_table", lambda *_: pytest.fail("the whole table is sorted"))
        for build_index in range(2):
            write_events(tmp_path, ROW_COUNT + build_index * ENTITY_COUNT, ENTITY_COUNT)
            store.build()
            online._follower.catch_up()
            expected_spend += 1
            assert get_spend(online) == expected_spend
        assert pa.total_allocated_bytes() - allocated_bytes < ROW_COUNT  # a copy has 8 bytes a row in each column


def test_a_replaced_warehouse_is_freed_without_the_cycle_collector(store):
    with store.open_online_store() as online:
        online.push("e", [{"id": -1, "card": 0, "amount": 5.0, "paid_at": START}])
        assert get_spend(online, "doubled_card") == 2 * get_spend(online)
        live = online._follower.get_warehouse().live
        references = [weakref.ref(live), weakref.ref(live.get_table("e")), weakref.ref(live.get_table("doubled"))]
        del live
        gc.disable()
        try:
            store.build()
            online._follower.catch_up()
            assert [reference() for reference in references] == [None] * 3
        finally:
            gc.enable()
