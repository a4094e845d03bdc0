"""`Store.suggest_features` finds planted signals, writes what it declares, and sees nothing from `until` on."""

from dataclasses import replace
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

import hitherto as ht

pytestmark = pytest.mark.slow

START, UNTIL = datetime(2024, 1, 1), datetime(2024, 4, 1)
SALES_UNTIL = date(2024, 10, 1)
LATE = ht.Dataset("late", spine="orders", cutoff="placed", label=ht.Label("delay > 0"))
CHURN = ht.Dataset(
    "churn",
    spine=ht.Grid("orders", entity="user_id", every="1w", start="2024-01-15"),
    label=ht.Label(ht.count(window="7d"), then="value = 0", settle="1d"),
)


def generate_orders(seed, row_count, user_count):
    """Returns orders whose delay depends on their user's shop, and users. Each delay is known after a day."""
    random = np.random.default_rng(seed)
    shops, users = random.integers(15, size=user_count), random.integers(user_count, size=row_count)
    placed = [START + timedelta(minutes=int(minutes)) for minutes in random.integers(120 * 1440, size=row_count)]
    orders = pl.DataFrame(
        {
            "id": np.arange(row_count),
            "user_id": users,
            "shop_id": shops[users],
            "placed": placed,
            "kind": random.choice(["it's", 'a "b"', "{c}"], row_count),
            "delay": np.sin(shops[users] * 2.0) * 2 + random.normal(size=row_count),
        }
    ).with_columns(known="placed", delivered=pl.col("placed") + timedelta(days=1))
    return orders, pl.DataFrame({"id": np.arange(user_count), "shop_id": shops, "noise": random.random(user_count)})


def declare_orders(orders):
    return ht.Source(
        "orders", read=orders, key="id", event_time="placed", known_at="known", late={"delay": "delivered"}
    )


@pytest.fixture(scope="module")
def searched(make_store, tmp_path_factory):
    """Returns a project's directory, its sources, its store and a suggestion."""
    orders, users = generate_orders(0, 1500, 1200)
    sources = [
        declare_orders(orders),
        ht.Source("users", read=users.with_columns(joined=START - timedelta(hours=1)), key="id", known_at="joined"),
        ht.Source("refunds", read=orders.select(order_id="id", refund="delay"), known_at=ht.ALWAYS),
    ]
    directory = tmp_path_factory.mktemp("project")
    store = make_store(*sources, LATE, directory=directory)
    suggestion = store.suggest_features("late", entities=["user_id", "id"], until=UNTIL, max_features=8, time_budget=15)
    return directory, sources, store, suggestion


def test_the_best_feature_is_the_track_record_of_the_users_shop(searched):
    ranking = searched[-1].ranking
    assert ranking["feature"][0].startswith(("late_user_shop_orders__", "late_id_shop_orders__"))
    assert 1 <= ranking["kept"].sum() <= 8
    assert ranking["reason"].is_null().equals(ranking["kept"])
    assert "cannot be computed" not in ranking["reason"]


def test_a_second_hop_takes_its_key_from_the_table_that_covers_most_entities(make_store):
    orders, _ = generate_orders(0, 1500, 300)
    awards = orders.head(5).select("user_id", "shop_id", "placed")
    store = make_store(declare_orders(orders), ht.Source("awards", read=awards, known_at="placed"), LATE)
    suggestion = store.suggest_features("late", entities=["user_id"], until=UNTIL, max_features=4, time_budget=10)
    assert 'on={"shop_id": "late_user_orders.link_shop_id"}' in suggestion.to_python()


def test_a_rare_class_is_kept_in_the_sample(make_store):
    """A uniform sample of the 2,000 rows that this budget allows would have about three late orders."""
    orders, _ = generate_orders(0, 60_000, 3000)
    orders = orders.with_columns(delay=(pl.col("user_id") < 5).cast(pl.Float64))
    store = make_store(declare_orders(orders), LATE)
    suggestion = store.suggest_features("late", entities=["user_id"], until=UNTIL, time_budget=3)
    assert suggestion.ranking["feature"][0].startswith(("late_user_orders__label", "late_user_orders__delay"))


def test_the_input_of_a_window_label_is_summarized_on_earlier_rows(make_store):
    label = ht.Label(ht.max("(delay * delay > 1)::int", window="7d"), settle="1d")
    store = make_store(declare_orders(generate_orders(0, 600, 25)[0]), replace(CHURN, label=label))
    definitions = store.suggest_features("churn", until=UNTIL, time_budget=3).ranking["definition"]
    assert 'ht.ewm("try_cast((delay * delay > 1)::int as double)", half_life="28d")' in definitions


def test_a_source_that_is_wrongly_always_known_is_not_walked(searched):
    assert not searched[-1].ranking["feature"].str.contains("refund").any()


def test_the_written_file_gives_the_same_dataset_as_the_declarations(searched):
    directory, sources, store, suggestion = searched
    store.register(suggestion.declarations, replace(LATE, features=suggestion.features))
    expected = store.snapshot("late")
    assert sorted(expected.inputs) == sorted(suggestion.ranking.filter("kept")["feature"])
    assert {view.selected_until for view in suggestion.declarations} == {"2024-04-01"}

    namespace = {}
    exec(suggestion.write("features/suggested.py").read_text(), namespace)
    reopened = ht.Store(directory)
    reopened.register(sources, replace(LATE, features=namespace["features"]))
    assert reopened.snapshot("late").id == expected.id


def test_long_definitions_are_wrapped_and_keep_their_meaning(make_store):
    name = "minutes_from_the_promised_time_to_the_delivery"
    orders = generate_orders(0, 600, 25)[0].rename({"delay": name})
    source = ht.Source("orders", read=orders, key="id", event_time="placed", known_at="known", late={name: "delivered"})
    store = make_store(source, replace(LATE, label=ht.Label(f"{name} > 0")))
    suggestion = store.suggest_features("late", entities=["user_id"], until=UNTIL, time_budget=3)
    code, namespace = suggestion.to_python(), {}
    exec(code, namespace)
    assert "(  # " in code
    assert max(map(len, code.splitlines())) <= 120
    for view in suggestion.declarations:
        assert repr(namespace[view.name]) == repr(view)


def test_write_keeps_a_file_with_other_content(searched, tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("edited = True\n")
    with pytest.raises(ht.DeclarationError, match="overwrite=True"):
        searched[-1].write(path)
    assert path.read_text() == "edited = True\n"
    assert searched[-1].write(path, overwrite=True).read_text() == searched[-1].to_python()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "until= is required"),
        ({"until": "soon"}, "until="),
        ({"until": "2024-01-01"}, "0 labels"),
        ({"until": UNTIL, "entities": ["usr_id"]}, "user_id"),
        ({"until": UNTIL, "max_features": 0}, "max_features="),
        ({"until": UNTIL, "time_budget": -1}, "time_budget="),
    ],
)
def test_invalid_arguments_are_refused(searched, arguments, message):
    with pytest.raises(ht.HithertoError, match=message):
        searched[2].suggest_features("late", **arguments)


@pytest.mark.parametrize("dataset", [LATE, CHURN], ids=["expression label", "window label"])
@settings(max_examples=max(settings().max_examples // 50, 1))  # each costs two searches
@given(seed=st.integers(0, 2**16))
def test_nothing_known_from_until_on_changes_a_suggestion(make_store, dataset, seed):
    orders, _ = generate_orders(seed, 600, 25)
    past = orders.filter(pl.col("known") < UNTIL)
    other_future = generate_orders(seed + 1, 900, 40)[0].with_columns(
        id=pl.col("id") * 2,  # some revise past facts, and some are new facts with past event times
        known=pl.max_horizontal("known", pl.lit(UNTIL)),
        delivered=pl.max_horizontal("delivered", pl.lit(UNTIL)),
        kind=pl.lit("new"),
    )
    pending_changed = past.with_columns(delay=pl.when(pl.col("delivered") < UNTIL).then("delay").otherwise(1e9))
    expected, actual = (
        make_store(declare_orders(rows), dataset, settings={"threads": threads}).suggest_features(
            dataset.name, entities=["user_id"], until=UNTIL, time_budget=3
        )
        for rows, threads in ((orders, 1), (pl.concat([pending_changed, other_future]), 2))
    )
    assert expected.ranking["kept"].any()
    assert_frame_equal(actual.ranking, expected.ranking, check_exact=True)
    assert actual.to_python() == expected.to_python()


def generate_sales(seed):
    """Returns daily sales, in which each shop has its own weekly pattern."""
    days = pl.date_range(START.date(), date(2024, 12, 1), eager=True)
    random = np.random.default_rng(seed)
    sales = pl.concat(
        pl.DataFrame({"shop": shop, "day": days, "sold": np.resize(random.normal(size=7) * 9, len(days))})
        for shop in "abcdef"
    )
    return sales.with_columns(pl.col("sold") + random.normal(size=sales.height), known="day")


def suggest_for_sales(make_store, sales):
    grid = ht.Grid("sales", entity="shop", every="2d", start="2024-02-01", horizons=["1d", "2d"])
    store = make_store(
        ht.Source("sales", read=sales, key=["shop", "day"], event_time="day", known_at="known"),
        ht.Dataset("next", spine=grid, label=ht.Label(ht.lead("sold", "0d", at="target_time"))),
    )
    return store.suggest_features("next", until=SALES_UNTIL, max_features=3, time_budget=5)


def test_a_forecast_gets_its_seasonal_lag_whatever_is_known_later(make_store):
    sales = generate_sales(0)
    suggestion = suggest_for_sales(make_store, sales)
    assert 'ht.lag("sold", "7d", at="target_time")' in suggestion.to_python()
    assert "cannot be computed" not in suggestion.ranking["reason"]

    revisions = generate_sales(1).with_columns(known=pl.max_horizontal("known", pl.lit(SALES_UNTIL)))
    revised = suggest_for_sales(make_store, pl.concat([sales.filter(pl.col("known") < SALES_UNTIL), revisions]))
    assert_frame_equal(revised.ranking, suggestion.ranking, check_exact=True)
