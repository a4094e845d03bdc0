"""`by=`, `ht.udf`, list features and row limits, through the public API."""

from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal

import numpy as np
import polars as pl
import pytest
from helpers import write_files

import hitherto as ht

ORDERS = pl.DataFrame(
    {
        "customer": "ann",
        "at": [datetime(2024, 1, day, 12) for day in range(1, 6)],
        "the kind": ["food", "it's", "food", None, "fuel"],
        "amount": [1, 2, 4, 8, None],
        "day": [date(2024, 1, day) for day in (1, 1, 2, 2, 2)],
        "price": [Decimal("1.50")] * 5,
        "pair": [[1, 2]] * 5,
        "rate (%)": pl.Series([0.1, 0.1, 0.2, None, 0.2], dtype=pl.Float32),
        "shop-code": ["1", "01", "x", "1", None],
    }
)
REQUESTS = pl.DataFrame({"customer": ["ann", "bob", None], "cutoff": datetime(2024, 2, 1), "rate": [2, 3, None]})


@pytest.fixture(scope="module")
def store(make_store):
    return make_store(ht.Source("orders", read=ORDERS, event_time="at", known_at="at"))


def compute_view(store, **features):
    store.register(ht.FeatureView("v", source="orders", entity="customer", features=features))
    return store.features(REQUESTS, ["v"]).drop(REQUESTS.columns)


def compute_udf(store, function):
    store.register(
        ht.FeatureView("v", source="orders", entity="customer", features={"total": ht.sum("amount")}),
        ht.Derived("d", features={"value": ht.udf(function)}),
    )
    return store.features(REQUESTS, ["d"])["d__value"]


@pytest.mark.parametrize("category", ["the kind", 'lower("the kind")', pl.col("the kind")], ids=str)
def test_by_gives_a_column_for_each_value(store, category):
    result = compute_view(store, spend=ht.sum("amount", by=(category, ["food", "it's", "none"])))
    assert result.row(0, named=True) == {"v__spend_food": 5, "v__spend_it's": 2, "v__spend_none": 0}


@pytest.mark.parametrize(
    "category", ['lower("the kind")', pl.col("the kind").str.to_lowercase()], ids=["sql", "polars"]
)
@pytest.mark.parametrize("where", ["amount = 1 or amount = 2", pl.col("amount") < 3], ids=["sql", "polars"])
def test_by_combines_with_where_before_rows_are_counted(store, category, where):
    assert compute_view(store, spend=ht.sum("amount", where=where, rows=1, by=(category, ["food"]))).item(0, 0) == 1
    assert store.explain("v.spend_food", {"customer": "ann"}, "2024-02-01").counts["excluded by where"] == 4


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        (("rate (%)", [0.1, 1]), {"0.1": 2, "1": 0}),
        (("shop-code", [1, "01"]), {"1": 2, "01": 1}),
        (("amount", [2.0, 2.5, "4", 10**40]), {"2.0": 1, "2.5": 0, "4": 1, str(10**40): 0}),
        (("amount", np.array([1, 3])), {"1": 1, "3": 0}),
        (("price", [Decimal("1.5"), 1.501]), {"1.5": 5, "1.501": 0}),
        (("day", ["2024-01-02"]), {"2024-01-02": 3}),
        (("amount > 1", [False, 2]), {"False": 1, "2": 0}),
        (("THE KIND", Enum("Kind", {"FOOD": "food"}, type=str)), {"food": 2}),
        (("the kind", {"fuel", "food"}), {"food": 2, "fuel": 1}),
        (("the kind", pl.Series(["fuel"])), {"fuel": 1}),
    ],
)
def test_by_compares_values_in_the_type_of_the_column(store, by, expected):
    result = compute_view(store, n=ht.count(by=by))
    assert list(result.row(0, named=True).items()) == [(f"v__n_{value}", count) for value, count in expected.items()]


@pytest.mark.parametrize("by", [("amount", ["food"]), ("the kind", [True]), ("at", [date(2024, 1, 1)])], ids=str)
def test_by_refuses_a_value_of_another_type(store, by):
    with pytest.raises(ht.DeclarationError, match=r"by=: .* cannot equal"):
        compute_view(store, n=ht.count(by=by))


def test_by_evaluates_its_category_only_on_the_rows_of_where(store):
    feature = ht.count(where="\"shop-code\" <> 'x'", by=('"shop-code"::int', [1]))
    assert compute_view(store, n=feature).item(0, 0) == 3


def test_by_takes_numbers_booleans_and_dates(store):
    result = compute_view(
        store,
        a=ht.count(by=("amount", [4])),
        b=ht.count(by=("amount > 1", [True])),
        c=ht.count(by=("day", [date(2024, 1, 1)])),
    )
    assert result.row(0, named=True) == {"v__a_4": 1, "v__b_True": 3, "v__c_2024-01-01": 2}


@pytest.mark.parametrize("column", ["at", "day", "price", "pair", "the kind"])
def test_lists_keep_their_item_type(store, column):
    result = compute_view(store, one=ht.last(column), last=ht.last_n(column, 1), top=ht.top_n(column, 10**9))
    assert result.dtypes[1:] == [pl.List(result.dtypes[0])] * 2
    assert result["v__last"].to_list() == [[result["v__one"].to_list()[0]], [], None]


def test_a_label_reads_the_last_rows_of_its_window(store):
    grid = ht.Grid("orders", entity="customer", every="1w", start="2024-01-02", end="2024-01-03")
    store.register(ht.Dataset("next", spine=grid, label=ht.Label(ht.sum("amount", window="3d", rows=2))))
    assert store.snapshot("next").to_polars()["label"].to_list() == [12]


def test_a_list_label_has_a_summary_and_no_backtest(store):
    grid = ht.Grid("orders", entity="customer", cutoffs=["2024-01-02"])
    store.register(
        ht.Dataset("next", spine=grid, label=ht.Label(ht.last_n("amount", 2, window="3d"))),
        ht.Backtest("next", "next", models={"zero": "0"}, windows=ht.Expanding("2024-01-02", test="1d")),
    )
    snapshot = store.snapshot("next")
    assert (snapshot.to_polars()["label"].to_list(), snapshot.summary["label_null_share"]) == ([[4, 8]], 0)
    with pytest.raises(ht.DeclarationError, match="Reduce it with the label's then="):
        store.backtest("next")


def test_a_snapshot_id_does_not_depend_on_the_order_of_listed_cutoffs(store):
    def get_snapshot_id(cutoffs):
        store.register(ht.Dataset("listed", ht.Grid("orders", entity="customer", cutoffs=cutoffs)))
        return store.snapshot("listed").id

    first, second = datetime(2024, 1, 2), datetime(2024, 1, 4)
    expected = get_snapshot_id([first, second])
    assert get_snapshot_id([second, first, second]) == expected
    assert get_snapshot_id(np.array([first, second], "datetime64[ns]")) == expected


def test_a_stored_view_has_lists_and_row_limits(make_store):
    features = {"last": ht.last_n("amount", 2), "mean": ht.mean("amount", rows=2), "age": ht.time_since_first()}
    store = make_store(
        ht.Source("orders", read=ORDERS, event_time="at", known_at="at"),
        ht.FeatureView("daily", source="orders", entity="customer", features=features, every="1d"),
    )
    assert store.as_of("daily", "2024-01-04 06:00").select(list(features)).rows() == [([2, 4], 3.0, 2.5 * 86400)]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: ht.sum("x", rows=0), "rows= is 0"),
        (lambda: ht.sum("x", rows=True), "rows= is True"),
        (lambda: ht.latest("x", skip=-1), "skip= is -1"),
        (lambda: ht.latest("x", rows=2), "takes no rows="),
        (lambda: ht.sum("x", skip=2), "takes no skip="),
        (lambda: ht.last_n("x", None), "n is None"),
        (lambda: ht.count(by="kind"), "a column and its values"),
        (lambda: ht.count(by=("kind", [])), "a column and its values"),
        (lambda: ht.count(by=("kind", ["a", "A"])), "same column name"),
        (lambda: ht.FeatureView("v", "t", features={"n": ht.count(by=("k", ["a"])), "n_a": ht.count()}), "'n_a'"),
        (lambda: ht.udf(lambda x: x), "no return annotation"),
        (lambda: ht.udf(3), "expected a Python function"),
        (lambda: ht.Derived("d", features={"x": lambda: 1}), "ht.udf"),
        (lambda: ht.Derived("d", features={"x": "1"}, selected_until="soon"), "selected_until="),
    ],
)
def test_invalid_arguments_are_refused(declare, message):
    with pytest.raises(ht.DeclarationError, match=message):
        declare()


def test_a_udf_gets_features_request_columns_and_nulls(store):
    def compute_values(v__total, rate, cutoff) -> "list[float] | None":
        return None if rate is None else [v__total * rate, cutoff.month / 2]

    result = compute_udf(store, compute_values)
    assert result.dtype == pl.List(pl.Float64)
    assert result.to_list() == [[30, 1], [0, 1], None]
    assert store.explain("d.value", {"customer": "ann", "rate": 2}, "2024-02-01").needs[0].value == 15


def test_a_failing_udf_names_its_arguments(store):
    def double_rate(rate) -> int:
        return rate * 2

    def halve_rate(rate) -> int:
        return (rate or 1) / 2

    with pytest.raises(ht.DataError, match=r"double_rate\(rate=None\) raised TypeError"):
        compute_udf(store, double_rate)
    with pytest.raises(ht.DataError, match="not Int64"):
        compute_udf(store, halve_rate)


def create_constant_function(annotation, value):
    def get_constant(rate):
        return None if rate is None else value

    get_constant.__annotations__["return"] = annotation
    return get_constant


@pytest.mark.parametrize(
    ("annotation", "value", "dtype"),
    [
        (Literal["a", "b", None], "a", pl.String),
        (Annotated[int, "days"], 1, pl.Int64),
        (int | float | None, 1, pl.Float64),
        (np.float32, 0.5, pl.Float32),
        (list[float], np.array([1.0, 2.0]), pl.List(pl.Float64)),
        (tuple[date, ...], (date(2024, 1, 1), None), pl.List(pl.Date)),
        (list[datetime], [datetime(2024, 1, 1, tzinfo=UTC)], pl.List(pl.Datetime("us", "UTC"))),
    ],
)
def test_a_udf_column_has_the_type_of_its_annotation(store, annotation, value, dtype):
    result = compute_udf(store, create_constant_function(annotation, value))
    expected = list(value) if dtype == pl.List else value
    assert (result.dtype, result.to_list()) == (dtype, [expected, expected, None])


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(date, datetime(2024, 1, 1, 5)), (date, 5), (timedelta, 5), (datetime, "2024-01-01"), (list[str], "abc")],
)
def test_a_udf_result_is_not_converted_to_another_type(store, annotation, value):
    with pytest.raises(ht.DataError, match="the type of its return annotation"):
        compute_udf(store, create_constant_function(annotation, value))


@pytest.mark.parametrize("annotation", [pl.Enum, pl.Object, "1 +", "pl.missing", int | str], ids=str)
def test_an_annotation_without_a_column_type_is_refused(annotation):
    with pytest.raises(ht.DeclarationError, match="annotation"):
        ht.udf(create_constant_function(annotation, None))


def test_the_time_zone_of_a_udf_result_does_not_depend_on_other_rows(make_store):
    def get_noon(rate) -> datetime:
        return datetime(2024, 1, 1, 12, tzinfo=UTC if rate == 2 else None)

    store = make_store(ht.Source("orders", read=ORDERS, event_time="at", known_at="at"), timezone="Asia/Tokyo")
    assert [value.hour for value in compute_udf(store, get_noon)] == [21, 12, 12]


def test_a_udf_may_import_a_module_of_the_project_in_its_body(make_store, tmp_path):
    declarations = """
import hitherto as ht

def scale(cutoff) -> int:
    from features.constants import FACTOR

    return cutoff.day * FACTOR

derived = ht.Derived("d", features={"value": ht.udf(scale)})
rows = ht.Dataset("rows", ht.Grid("orders", cutoffs=["2024-01-03"]), features=["d"])
"""
    for factor in (2, 3):
        write_files(tmp_path, {"features/rows.py": declarations, "features/constants.py": f"FACTOR = {factor}"})
        store = make_store(ht.Source("orders", read=ORDERS, event_time="at", known_at="at"), directory=tmp_path)
        assert store.snapshot("rows").to_polars()["d__value"].to_list() == [3 * factor]


def register_udf_dataset(store, function):
    grid = ht.Grid("orders", entity="customer", every="1d", start="2024-01-02")
    store.register(ht.Derived("d", features={"value": ht.udf(function)}), ht.Dataset("rows", grid, features=["d"]))


def test_a_snapshot_id_depends_on_what_a_udf_reads_and_not_on_what_it_mutates(store):
    calls = []

    def get_snapshot_id(factor):
        def scale_day(cutoff) -> int:
            calls.append(cutoff)
            return cutoff.day * factor

        register_udf_dataset(store, scale_day)
        return store.snapshot("rows").id

    assert get_snapshot_id(2) == store.snapshot("rows").id != get_snapshot_id(3)


def test_the_audit_reports_a_udf_that_reads_a_frame(store):
    def sum_all_orders(customer) -> int:
        return ORDERS.filter(customer=customer)["amount"].sum()

    register_udf_dataset(store, sum_all_orders)
    assert store.audit("rows").findings.select("check", "subject").rows() == [("side door", "d__value")]


def test_the_audit_reports_a_udf_that_reads_an_earlier_call(store):
    days = [0]

    def get_previous_day(cutoff) -> int:
        days.append(cutoff.day)
        return days[-2]

    register_udf_dataset(store, get_previous_day)
    [message] = store.audit("rows").findings.filter(check="side door", subject="d__value")["message"]
    assert "gave other values when called again" in message


def test_the_audit_accepts_a_udf_with_a_cache(store):
    cache = {}

    def get_length(customer) -> int:
        return cache.setdefault(customer, len(customer))

    register_udf_dataset(store, get_length)
    assert store.audit("rows").findings.is_empty()
