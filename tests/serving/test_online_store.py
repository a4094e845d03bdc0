"""`OnlineStore`: pushes, their archiving, models and errors."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import hitherto as ht
from hitherto.core import times

pytestmark = pytest.mark.slow

REQUESTS = {"card": ["a", "b", "c", "unknown", "a"]}


def get_past_time(**duration):
    return datetime.now(UTC) - timedelta(**duration)


def create_history():
    paid_at = [get_past_time(hours=5), get_past_time(hours=4), get_past_time(hours=3)]
    columns = {"id": [1, 2, 3], "card": ["a", "a", "b"], "amount": [1.0, 2.0, 4.0], "items": [1, None, 3]}
    return pl.DataFrame(columns | {"paid_at": paid_at, "recorded_at": paid_at, "void": [False] * 3})


def declare_payments(rows, **options):
    defaults = {"key": "id", "event_time": "paid_at", "known_at": "recorded_at", "deleted": "void", "push": True}
    return ht.Source("payments", rows, **defaults | options)


def create_payment(id, card="a", amount=8.0, **columns):
    return {"id": id, "card": card, "amount": amount, "paid_at": get_past_time(minutes=10)} | columns


CARD = ht.FeatureView(
    "card", source="payments", entity="card", features={"spend": ht.sum("amount", window="1d"), "count": ht.count()}
)


def get_spend(online, card="a"):
    return online.get_features("card.spend", {"card": [card]}).to_dict()["card__spend"][0]


def assert_equals_offline(store, features, responses):
    store.build()
    for response in responses:
        served = response.to_polars()
        expected = store.features(served.drop(response.feature_names), features, cutoff=response.cutoff)
        assert_frame_equal(served, expected)


@pytest.mark.parametrize("timezone", [None, "America/New_York"])
def test_every_kind_of_feature_equals_its_offline_value(make_store, timezone):
    features = {
        f"{function.__name__}_{column}": function(column, window="1d")
        for function in (ht.count, ht.sum, ht.mean, ht.min, ht.max, ht.std, ht.first, ht.last, ht.n_unique)
        for column in ("amount", "items")
    }
    features |= {
        "large": ht.count(where="amount > 3"),
        "decayed": ht.ewm("amount", half_life="1h"),
        "newest": ht.latest("items", max_age="270m"),
        "newest_card": ht.latest("card"),
        "idle": ht.time_since(),
        "earlier": ht.sum("amount", window="1d", at="-1h"),
        "custom": ht.agg("median(amount)", window="1mo"),
    }
    store = make_store(
        declare_payments(create_history()),
        ht.FeatureView("card", source="payments", entity="card", features=features),
        ht.FeatureView("total", source="payments", features={"amount": ht.sum("amount")}),
        ht.FeatureView("pair", source="payments", entity=["card", "items"], features={"count": ht.count()}),
        ht.Derived("ratio", features={"share": "card__sum_amount / total__amount"}),
        timezone=timezone,
    )
    uses = ["card", "ratio", ht.Use("pair", on={"items": "card.newest"})]
    batches = [
        [],
        [create_payment(4, items=2), create_payment(5, "c")],
        [create_payment(1, "b"), create_payment(4, amount=16.0), create_payment(6, None)],
        [{"id": 2, "void": True}, {"id": 5, "void": True}],
        [create_payment(7, "b", items=3)],
    ]
    responses = []
    with store.open_online_store() as online:
        for batch in batches:
            assert online.push("payments", batch) == len(batch)
            responses.append(online.get_features(uses, REQUESTS))
        responses.append(online.get_features(uses, pl.DataFrame({"card": [None, "b"]})))
        responses.append(online.get_features(uses, pl.DataFrame(schema={"card": pl.String})))
        assert [response.to_dict()["card__sum_amount"][0] for response in responses[:5]] == [3, 11, 18, 16, 16]
        assert_equals_offline(store, uses, responses)
        assert_equals_offline(store, uses, [online.get_features(uses, REQUESTS)])


def test_models_downstream_of_a_push_are_current(make_store, monkeypatch):
    sql = {
        "doubled": "select id, card, paid_at, amount * 2 as amount from {{ ref('payments') }}",
        "totals": "{{ config(entity='card') }} select card, sum(amount) as total from {{ ref('doubled') }} group by 1",
        "recent": "{{ config(entity='card') }} select card, sum(amount) as total from {{ ref('payments') }} "
        "where paid_at >= {{ as_of }} - interval 1 day group by card",
        "listed": "{{ config(entity='card') }} select card, product(amount) as total from {{ ref('payments') }} "
        "where paid_at >= {{ as_of }} - interval 1 day group by card",
        "daily": "{{ config(entity='card', every='1d') }} "
        "select card, count(*) as n from {{ ref('doubled') }} group by 1",
    }
    view = ht.FeatureView("twice", source="doubled", entity="card", features={"spend": ht.sum("amount")})
    ticked = ht.FeatureView("ticked", source="doubled", entity="card", every="1d", features={"n": ht.count()})
    store = make_store(declare_payments(create_history()), view, ticked, sql=sql)
    features = ["twice", "totals", "recent", "listed", "daily", "ticked"]
    responses, read_clock = [], times.now
    with store.open_online_store() as online:
        for days, batch in enumerate([[create_payment(4)], [create_payment(1, "c")], [{"id": 3, "void": True}]]):
            online.push("payments", batch)
            responses.append(online.get_features(features, REQUESTS))
            monkeypatch.setattr(times, "now", lambda days=days: read_clock() + (days + 1) * times.DAY)
            responses.append(online.get_features(features, REQUESTS))
    assert responses[0].to_dict()["totals__total"][0] == 22
    assert responses[1].to_dict()["daily__n"][0] == 3
    assert_equals_offline(store, features, responses)


def test_a_keyed_join_follows_new_facts_and_revisions_on_both_sides(make_store):
    rates = pl.DataFrame({"card": ["a", "it's"], "rate": [2.0, 3.0], "at": [get_past_time(hours=6)] * 2})
    sql = {
        "converted": "{{ config(key='id', event_time='paid_at') }} select id, card, paid_at, amount * rate as amount "
        "from {{ ref('payments') }} left join {{ ref('rates') }} using (card)"
    }
    store = make_store(
        declare_payments(create_history()),
        ht.Source("rates", rates, key="card", known_at="at", push=True),
        ht.FeatureView("card", source="converted", entity="card", features={"spend": ht.sum("amount")}),
        sql=sql,
    )
    pushes = [
        ("payments", [create_payment(4), create_payment(5, "it's")]),
        ("payments", [create_payment(6, "b")]),
        ("rates", [{"card": "b", "rate": 10.0}]),
        ("payments", [create_payment(4, "b")]),
        ("payments", [create_payment(7)]),
    ]
    responses = []
    with store.open_online_store() as online:
        for source, rows in pushes:
            online.push(source, rows)
            responses.append(online.get_features("card", {"card": ["a", "b", "it's"]}))
    spends = [response.to_dict()["card__spend"] for response in responses]
    assert spends == [[22, 0, 24], [22, 0, 24], [22, 120, 24], [6, 200, 24], [22, 200, 24]]
    assert_equals_offline(store, "card", responses)


def test_a_build_archives_pushes_once_and_trims_the_log(make_store, tmp_path):
    store = make_store(declare_payments(create_history()), CARD, directory=tmp_path)
    payment = create_payment(4)
    with store.open_online_store() as online:
        online.push("payments", [payment])
        online.push("payments", [payment])
        assert store.sql("from payments").height == 3
        assert store.plan_build().tables["action"].to_list() == ["load"]
        assert store.build()["added"].to_list() == [1]
        online.push("payments", [payment])
        assert get_spend(online) == 11
    store.build()
    assert store.sql("from history.payments").height == 4
    assert store.build()["status"].to_list() == ["unchanged"]
    with closing(sqlite3.connect(tmp_path / "warehouse/pushes/log.sqlite")) as connection:
        assert connection.execute("select count(*) from batches").fetchall() == [(0,)]


def test_a_file_row_that_copies_a_push_only_fills_its_late_values(make_store):
    history = create_history().with_columns(fraud=pl.lit(False), judged_at="recorded_at")
    view = ht.FeatureView("card", source="payments", entity="card", features={"frauds": ht.count(where="fraud")})
    store = make_store(declare_payments(history, late={"fraud": "judged_at"}), view)
    payment, judged = create_payment(4, void=False), create_payment(5, fraud=True, judged_at=get_past_time(minutes=1))
    with store.open_online_store() as online:
        online.push("payments", [payment, judged])
        online.push("payments", [create_payment(5, amount=9.0)])  # keeps its late value
        response = online.get_features("card", {"card": ["a"]})
        assert response.to_dict()["card__frauds"] == [1]
        copy = payment | {"recorded_at": get_past_time(minutes=9), "fraud": True, "judged_at": datetime.now(UTC)}
        files = pl.concat([history, pl.DataFrame([copy])], how="diagonal")
        store.register(declare_payments(files, late={"fraud": "judged_at"}))
        assert_equals_offline(store, "card", [response])
        assert online.get_features("card", {"card": ["a"]}).to_dict()["card__frauds"] == [2]
    assert store.as_of("payments", get_past_time(minutes=5)).height == 3
    assert store.ls().filter(name="payments")["horizon"].item() == copy["recorded_at"]


def test_a_changed_declaration_applies_to_pushed_rows(make_store):
    history = create_history()
    store = make_store(declare_payments(history), CARD)
    with store.open_online_store() as online:
        online.push("payments", [create_payment(4)])
        store.build()
        online.push("payments", [create_payment(5, amount=32.0)])
    store.register(declare_payments(history, columns={"cents": "amount * 100"}))
    store.build()
    assert store.sql("select sum(cents) from payments").item() == 4700
    store.register(declare_payments(history, where="amount < 10"))
    with pytest.raises(ht.DataError, match="--keep payments"):
        store.build()
    store.build(keep="payments")
    assert store.sql("from payments").height == 4
    store.build(reload="payments")
    assert store.sql("from payments").height == 3


@pytest.mark.parametrize(
    "types", [{}, {"id": "BIGINT", "card": "VARCHAR", "amount": "DOUBLE", "paid_at": "TIMESTAMPTZ"}]
)
def test_a_source_without_read_takes_its_columns_from_pushes(make_store, types):
    store = make_store(declare_payments(None, types=types), CARD)
    assert store.plan_build().tables["action"].to_list() == ["none"]
    with store.open_online_store() as online, store.open_online_store() as other:
        assert online.get_features("card.count", {"card": ["a"]}).to_dict()["card__count"] == [0]
        online.push("payments", [create_payment(1, amount=1)])
        assert get_spend(other) == 1
        online.push("payments", [create_payment(2, amount=0.5, paid_at=get_past_time(minutes=1).isoformat())])
        online.push("payments", [create_payment(3), {"id": 1, "void": True}])
        assert get_spend(other) == 8.5
        assert_equals_offline(store, "card", [online.get_features("card", REQUESTS)])


def test_a_bad_batch_changes_nothing(make_store):
    store = make_store(declare_payments(create_history()), CARD)
    bad_rows = {
        "amount": create_payment(5, amount="much"),
        "amonut": create_payment(5, amonut=1.0),
        "key 'id' is null": create_payment(None),
        "event time is null": create_payment(5, paid_at=None),
        "one key": create_payment(4, amount=1.0),
        "paid_at": create_payment(5, paid_at="yesterday"),
    }
    with store.open_online_store() as online:
        for message, row in bad_rows.items():
            with pytest.raises(ht.DataError, match=message):
                online.push("payments", [create_payment(4), row])
        with pytest.raises(ht.DataError, match="amount"):
            online.push("payments", [bad_rows["amount"]])
        with pytest.raises(ht.DataError, match="paid_at"):
            online.push("payments", [bad_rows["paid_at"]])
        assert get_spend(online) == 3
    with pytest.raises(ht.WarehouseError, match="closed"):
        get_spend(online)


def test_an_empty_push_keeps_a_source_fresh(make_store):
    store = make_store(declare_payments(create_history(), max_staleness="2h"), CARD)
    with store.open_online_store() as online:
        with pytest.raises(ht.WarehouseError, match="'payments' is stale"):
            get_spend(online)
        online.push("payments", [])
        assert get_spend(online) == 3


def test_only_file_rows_finish_a_window_label(make_store):
    history = create_history()
    grid = ht.Grid("payments", entity="card", cutoffs=[get_past_time(minutes=200)])
    label = ht.Label(ht.count(window="2h"), source="payments", entity="card")
    store = make_store(declare_payments(history), CARD, ht.Dataset("next", spine=grid, features=["card"], label=label))
    payment = create_payment(4, void=False)
    with store.open_online_store() as online:
        online.push("payments", [payment])
    assert store.snapshot("next").to_polars()["label"].to_list() == [None]
    copy = pl.DataFrame([payment | {"recorded_at": get_past_time(minutes=9)}])
    store.register(declare_payments(pl.concat([history, copy], how="diagonal")))
    assert store.snapshot("next").to_polars()["label"].to_list() == [0]


def test_date_events_floor_the_anchor(make_store):
    store = make_store(declare_payments(create_history(), event_time="paid_at::date"), CARD)
    with store.open_online_store() as online:
        online.push(
            "payments",
            [create_payment(4, paid_at=get_past_time(seconds=0)), create_payment(5, paid_at=get_past_time(days=1))],
        )
        assert_equals_offline(store, "card", [online.get_features("card", REQUESTS)])


def test_a_large_entity_stays_exact_as_rows_arrive_out_of_order(make_store):
    start = get_past_time(hours=30)
    ids = pl.int_range(5000, eager=True).alias("id")
    history = ids.to_frame().with_columns(
        card=pl.when(pl.col("id") < 200).then(pl.lit("b")).otherwise(pl.lit("a")),
        amount=pl.col("id") % 97,
        paid_at=start + pl.duration(seconds=pl.col("id") * 20),
    )
    features = {"sum": ht.sum("amount", window="1d"), "max": ht.max("amount"), "newest": ht.latest("amount")}
    view = ht.FeatureView("card", source="payments", entity="card", features=features)
    store = make_store(declare_payments(history, known_at="paid_at", deleted=None), view)
    responses = []
    with store.open_online_store() as online:
        for id in range(5000, 5040):
            paid_at = start + timedelta(hours=id * 7 % 30)
            online.push("payments", [create_payment(id, "abc"[id % 3], id, paid_at=paid_at)])
            responses.append(online.get_features("card", REQUESTS))
        online.push("payments", [create_payment(6000, amount=2**60)])
        responses.append(online.get_features("card", REQUESTS))
    store.build()
    served = pl.concat(response.to_polars().with_columns(cutoff=pl.lit(response.cutoff)) for response in responses)
    assert_frame_equal(store.features(served.select("card", "cutoff"), "card"), served, check_column_order=False)


def test_a_dimension_table_with_row_rules_equals_its_offline_value(make_store):
    import pandera.polars as pa

    rows = pl.DataFrame({"shop": ["x", "x"], "user": [1, 2], "cents": [100, 200], "rank": [0, 0]})
    source = ht.Source(
        "users",
        rows,
        key=["shop", "user"],
        known_at=ht.ON_LOAD,
        push=True,
        where="rank >= 0",
        order_by="rank",
        columns={"limit": "cents / 100"},
        checks=pa.DataFrameSchema({"cents": pa.Column(int, pa.Check.ge(0))}),
    )
    view = ht.FeatureView("user", source="users", entity="user", features={"limit": ht.latest("limit")})
    store = make_store(source, view)
    with store.open_online_store() as online:
        with pytest.raises(ht.DataError, match="cents"):
            online.push("users", {"shop": ["x"], "user": [1], "cents": [-1], "rank": [0]})
        batch = {"shop": ["x"] * 4, "user": [1, 1, 2, 3], "cents": [300, 400, 500, 600], "rank": [2, 1, -1, 0]}
        assert online.push("users", pl.DataFrame(batch).to_pandas()) == 2
        response = online.get_features("user", {"user": ["1", 2, 3, 2**40]})
        assert response.to_dict()["user__limit"] == [3, 2, 6, None]
        assert_equals_offline(store, "user", [response])
        store.register(ht.FeatureView("user", source="users", entity="user", features={"limit": ht.max("cents")}))
        assert online.get_features("user", {"user": [1]}).to_dict()["user__limit"] == [300]
