"""Each kind of feature and model, on one small shop."""

from datetime import UTC, datetime

import polars as pl
import pytest

import hitherto as ht
from hitherto.diagnostics.explain import version_status

pytestmark = pytest.mark.slow


def make_june_time(day, hour=12):
    return datetime(2024, 6, day, hour)


CUTOFF = make_june_time(10, 18)
ORDERS = pl.DataFrame(
    [
        (1, "ann", 1, 5, make_june_time(1), make_june_time(1), False, 1, make_june_time(2)),
        (2, "ann", 1, 10, make_june_time(5), make_june_time(5), False, 2, make_june_time(20)),
        (3, "ann", 2, 20, make_june_time(6), make_june_time(6), False, None, None),
        (3, "ann", 2, 25, make_june_time(6), make_june_time(7), False, None, None),
        (4, "ann", 1, 40, make_june_time(7), make_june_time(7), False, None, None),
        (4, "ann", 1, 40, make_june_time(7), make_june_time(8), True, None, None),
        (5, "ann", 1, None, make_june_time(8), make_june_time(8), False, None, None),
        (6, "ann", 1, 80, make_june_time(9), make_june_time(12), False, None, None),
        (7, "ann", 2, 7, make_june_time(9), make_june_time(9), False, None, None),
        (7, "bob", 2, 7, make_june_time(9), make_june_time(10), False, None, None),
        (8, "ann", 2, 100, make_june_time(10), make_june_time(10), False, None, None),
    ],
    ["id", "customer", "shop", "amount", "placed", "known", "gone", "tip", "tipped"],
    orient="row",
)
SQL = {
    "doubled": "select id as n, customer, placed, amount * 2 as twice from {{ ref('orders') }} where amount > 5",
    "keyless": "select customer, twice from {{ ref('doubled') }}",
    "ranked": """{{ config(entity="customer", every="1d", lookback="7d") }}
        select customer, rank() over (order by sum(twice)) as place from {{ ref('doubled') }} group by 1""",
    "weekly": """select customer as who, sum(amount) filter (shop = 1) as spend from {{ ref('orders') }}
        where placed >= {{ as_of }} - interval 7 day group by 1""",
    "from_weekly": """{{ config(entity="who", every="1d") }}
        select who, max(spend) as top from {{ ref('weekly') }} group by 1""",
    "scaled": """{{ config(entity="customer") }} select customer, max(amount * rate) as most
        from {{ ref('orders') }} join {{ ref('shops') }} on shop = number group by 1""",
}


@pytest.fixture(scope="module")
def store(make_store):
    shops = pl.DataFrame({"number": [1, 2], "city": ["Oslo", "Rome\x1b[2J"], "rate": [1, 2]})
    features = {
        "spend": ht.sum("amount", window="7d"),
        "tips": ht.sum("tip"),
        "large": ht.count(where=pl.col("amount") > 20),
        "shop": ht.latest("shop"),
        "then": ht.latest("amount", at="asked"),
    }
    options = {"key": "id", "event_time": "placed", "known_at": "known", "deleted": "gone", "late": {"tip": "tipped"}}
    return make_store(
        ht.Source("orders", read=ORDERS, **options),
        ht.Source("shops", read=shops, key="number", known_at=ht.ALWAYS),
        ht.FeatureView("customer", "orders", entity="customer", features=features),
        ht.FeatureView("pair", "orders", entity=["customer", "shop"], features={"n": ht.count()}),
        ht.FeatureView("everyone", "orders", features={"n": ht.count()}),
        ht.FeatureView("daily", "orders", entity="customer", features={"spend": features["spend"]}, every="1d"),
        ht.FeatureView("place", "shops", entity="number", features={"city": ht.latest("city")}),
        ht.FeatureView("chain", "keyless", entity="customer", features={"total": ht.sum("twice")}),
        ht.Derived("ratios", features={"share": "customer__spend / everyone__n"}),
        sql=SQL,
    )


def get_statuses(explanation, table="orders", column="id"):
    return {status: rows[column].to_list() for (status,), rows in explanation.versions[table].group_by("_status")}


def test_each_version_has_its_reason(store):
    explanation = store.explain("customer.spend", "ann", CUTOFF)
    assert explanation.value == 135
    assert get_statuses(explanation) == {
        "used": [2, 3, 8],
        "not yet known": [2, 6],  # order 2 again, with its tip
        "superseded": [1, 3, 7],  # order 7 went to Bob
        "deleted": [4],
        "null": [5],
        "outside the window": [1],
    }
    assert explanation.counts == {status: len(ids) for status, ids in get_statuses(explanation).items()}
    assert str(explanation).startswith("customer.spend = 135\n  for customer='ann' at 2024-06-10 18:00:00\n")


def test_where_and_late_values(store):
    assert get_statuses(store.explain("customer.large", "ann", CUTOFF))["excluded by where"] == [1, 2, 5]
    explanation = store.explain("customer.tips", "ann", CUTOFF)
    assert (explanation.value, explanation.counts["used"], explanation.counts["value not yet known"]) == (1, 1, 4)
    assert "pending" in str(explanation)


def test_an_anchor_comes_with_the_request(store):
    explanation = store.explain("customer.then", {"customer": "ann", "asked": make_june_time(6)}, CUTOFF)
    assert (explanation.value, get_statuses(explanation)["used"], get_statuses(explanation)["not the last"]) == (
        25,
        [3],
        [1, 2],
    )
    explanation = store.explain("customer.then", {"customer": "ann", "asked": None}, CUTOFF)
    assert explanation.value is None and "used" not in explanation.counts


@pytest.mark.parametrize(
    ("feature", "entity", "used"),
    [("pair.n", ("ann", 2), [3, 8]), ("pair.n", {"shop": 2, "customer": "bob"}, [7]), ("pair.n", ("' or 1", 2), [])],
)
def test_composite_entities(store, feature, entity, used):
    explanation = store.explain(feature, entity, CUTOFF)
    assert (explanation.value, get_statuses(explanation).get("used", [])) == (len(used), used)


def test_a_derived_feature_explains_those_it_reads(store):
    explanation = store.explain("ratios.share", "ann", CUTOFF)
    assert explanation.value == 135 / 6
    assert [(need.feature, need.counts["used"]) for need in explanation.needs] == [
        ("customer.spend", 3),
        ("everyone.n", 6),
    ]
    assert explanation.needs[1].counts["deleted"] == 1
    assert set(explanation.versions["orders"]["_read_by"]) == {"customer.spend", "everyone.n"}


def test_a_hop_explains_its_key(store):
    explanation = store.explain(ht.Use("place.city", on={"number": "customer.shop"}, name="last"), "ann", CUTOFF)
    assert (explanation.value, explanation.entity, explanation.needs[0].feature) == (
        "Rome\x1b[2J",
        {"number": 2},
        "customer.shop",
    )
    assert "\x1b" not in str(explanation)


def test_a_stored_view_is_read_at_its_tick(store):
    explanation = store.explain("daily.spend", "ann", CUTOFF)
    assert (explanation.value, get_statuses(explanation)["used"]) == (42, [2, 3, 7])
    assert explanation.trace.seen_at == datetime(2024, 6, 10, tzinfo=UTC)


def test_row_wise_models_lead_to_the_very_rows(store):
    explanation = store.explain("chain.total", "ann", CUTOFF)
    assert (explanation.value, get_statuses(explanation, "doubled", "n")["used"]) == (270, [2, 3, 8])
    assert get_statuses(explanation) == {"used": [2, 3, 8], "not yet known": [2], "superseded": [3]}


@pytest.mark.parametrize(("cutoff", "related"), [(CUTOFF, [2, 3, 7]), (datetime(2024, 6, 15, 1), [6, 8])])
def test_a_scheduled_model_claims_only_related_rows(store, cutoff, related):
    explanation = store.explain("ranked.place", "ann", cutoff)
    assert get_statuses(explanation, "doubled", "n")["related"] == get_statuses(explanation)["related"] == related
    assert "used" not in get_statuses(explanation)
    assert f"the tick {cutoff.date()} 00:00:00" in str(explanation)


def test_a_tick_that_is_not_stored(store):
    explanation = store.explain("ranked.place", "ann", "2025-01-01")
    assert explanation.value is None
    assert explanation.trace.inputs[0].counts["outside the window"] == 4


def test_a_windowed_model(store):
    explanation = store.explain("weekly.spend", "ann", CUTOFF)
    assert explanation.value == 10 and "as_of() - interval 7 day" in explanation.definition
    expected = {"used": [2], "excluded by where": [3, 8], "null": [5], "outside the window": [1]}
    assert expected.items() <= get_statuses(explanation).items()
    explanation = store.explain("from_weekly.top", "ann", CUTOFF)
    assert (explanation.value, get_statuses(explanation)["related"]) == (10, [2])


def test_rows_that_cannot_be_narrowed_are_only_counted(store):
    explanation = store.explain("scaled.most", "ann", CUTOFF)
    assert {trace.table: trace.counts for trace in explanation.trace.inputs}["shops"] == {"visible": 2}
    assert "shops" not in explanation.versions and "cannot be told" in str(explanation)


def test_a_local_time_that_occurs_twice_is_the_earlier(make_store):
    rows = pl.DataFrame({"local": ["2024-10-27 01:30"], "known": [make_june_time(1)]})
    store = make_store(
        ht.Source("raw", read=rows, known_at="known"),
        ht.FeatureView("view", "timed", features={"n": ht.count(window="1h")}),
        sql={"timed": "{{ config(event_time='t') }} select local::timestamp as t from {{ ref('raw') }}"},
        timezone="Europe/London",
    )
    explanation = store.explain("view.n", None, "2024-10-27 01:45+01:00")
    assert (explanation.value, explanation.counts) == (1, {"used": 1})


def test_counts_cover_what_is_not_shown(store, monkeypatch):
    monkeypatch.setattr(version_status, "MAX_USED_ROWS", 2)
    explanation = store.explain("everyone.n", None, CUTOFF)
    assert (explanation.counts["used"], get_statuses(explanation)["used"]) == (6, [7, 8])


@pytest.mark.parametrize(
    ("feature", "entity", "message"),
    [
        ("custmer.spend", "ann", "Did you mean 'customer'"),
        ("customer.spent", "ann", "Did you mean 'spend'"),
        ("customer", "ann", "a whole view.*'customer.spend'"),
        ("customer.spend", None, "needs a value for 'customer'"),
        ("customer.spend", {"client": "ann"}, "needs a value for 'customer', but the entity has only 'client'"),
        ("customer.spend", 17, "is Int64, such as 17, but the entity column 'customer' is String"),
        ("customer.spend", object(), "Give a number, a text or a time"),
        ("customer.then", "ann", "'asked'.*give it with the entity"),
        ("pair.n", "ann", "has the entity 'customer', 'shop'"),
        ("everyone.n", "ann", "has no entity"),
    ],
)
def test_errors(store, feature, entity, message):
    with pytest.raises(ht.HithertoError, match=message):
        store.explain(feature, entity, CUTOFF)
