"""Versions of trained models: listing, promotion, rollback, and what invalidates one."""

import shutil
from dataclasses import replace

import polars as pl
import pytest
from backtest.daily_facts import ROWS, TEN_DAY_WINDOWS, make_day
from sklearn.dummy import DummyRegressor

import hitherto as ht
from hitherto.backtest.model_dependencies import list_invalidated_models

pytestmark = pytest.mark.slow

SOURCE = ht.Source(
    "days", pl.DataFrame(ROWS[:30]), key="id", event_time="at", known_at="known", late={"y": "y_at"}, exact=True
)
VIEW = ht.FeatureView("kind", "scaled", entity="kind", features={"total": ht.sum("size")})
DATASET = ht.Dataset("data", "days", cutoff='"at"', request="x", features="kind", label=ht.Label("y"))
BACKTEST = ht.Backtest("walk", "data", models={"m": DummyRegressor()}, windows=TEN_DAY_WINDOWS)
QUERY = """select id, "at", kind, x * 2 as size {} from {{{{ ref('days') }}}}"""
REQUESTS = pl.DataFrame({"kind": ["a"], "x": [1.0], "cutoff": [make_day(40)]})
# The mean of the labels that are known before days 10 and 20.
EARLY_MEAN, LATE_MEAN = 3.5, 8.5


@pytest.fixture
def open_store(make_store, tmp_path):
    def open_with_changes(*changes, query=QUERY.format("")):  # noqa: B008
        store = make_store(SOURCE, VIEW, DATASET, BACKTEST, sql={"scaled": query}, directory=tmp_path, build=False)
        store.register(*changes)
        return store

    return open_with_changes


def predict_value(store, **options):
    return store.predict("walk", "m", REQUESTS, **options)["prediction"].item()


def test_promotion_rollback_and_explicit_versions(open_store):
    store = open_store()
    assert store.list_models().is_empty()
    early, late = (store.train("walk", "m", at=make_day(day)) for day in (10, 20))
    assert store.list_models().select("version", "fit_at", "promoted", "serving").rows() == [
        (early.version, make_day(10), False, False),
        (late.version, make_day(20), False, True),
    ]
    assert (predict_value(store), predict_value(store, version=early.version)) == (LATE_MEAN, EARLY_MEAN)

    store.promote_model("walk", "m", late)
    store.train("walk", "m", at=make_day(25))
    assert (predict_value(store), predict_value(store, at=make_day(15))) == (LATE_MEAN, EARLY_MEAN)
    store.promote_model("walk", "m", early.version)
    assert predict_value(open_store()) == EARLY_MEAN
    assert store.list_models("walk").filter("promoted", "serving")["version"].to_list() == [early.version]

    with pytest.raises(ht.DataError, match="after at="):
        predict_value(store, version=late, at=make_day(15))
    for version, message in [("../x", "there is no version"), (1, "version is 1"), (None, "version is None")]:
        with pytest.raises(ht.DeclarationError, match=message):
            store.promote_model("walk", "m", version)
    (late.path / "model.skops").write_bytes(b"corrupt")
    with pytest.raises(ht.WarehouseError, match="was not promoted"):
        store.promote_model("walk", "m", late)
    shutil.rmtree(early.path)
    with pytest.raises(ht.WarehouseError, match=r"promoted version .* is missing"):
        predict_value(store)


def test_predict_without_build_reads_no_source_and_trains_nothing(open_store):
    read_counts = []

    def read_rows():
        read_counts.append(1)
        return SOURCE.read

    store = open_store(replace(SOURCE, read=read_rows))
    store.build()
    with pytest.raises(ht.WarehouseError, match="has no trained version"):
        predict_value(store, build=False)
    store.train("walk", "m", at=make_day(10))
    read_counts.clear()
    assert predict_value(store, build=False) == EARLY_MEAN
    assert not read_counts


def test_only_changes_to_the_columns_that_are_read_invalidate_a_model(open_store, tmp_path):
    version = open_store().train("walk", "m", at=make_day(10)).version
    unrelated = open_store(
        replace(SOURCE, columns={"unused": "id + 1"}),
        replace(VIEW, features={"count": ht.count(), **VIEW.features}),
        query=QUERY.format(", unused * 2 as other"),
    )
    assert predict_value(unrelated) == EARLY_MEAN

    for changes, options, reason in [
        ([replace(VIEW, features={"total": ht.max("size")})], {}, "feature 'kind__total' changed"),
        ([replace(DATASET, request=())], {}, "request column 'x' was removed"),
        ([replace(SOURCE, columns={"x": "x + 1"})], {}, "columns= of 'x' in source 'days' was added"),
        ([], {"query": QUERY.format("").replace("2", "3")}, "model 'scaled' changed"),
    ]:
        store = open_store(*changes, **options)
        invalidated = list_invalidated_models(store._project, store._warehouse.get_reader(), tmp_path / "warehouse")
        assert invalidated == [("walk", "m", version, reason)]
        with pytest.raises(ht.WarehouseError, match=f"its inputs changed after it was trained .*: {reason}"):
            predict_value(store)
        with pytest.raises(ht.WarehouseError, match=reason):
            store.promote_model("walk", "m", version)


def test_a_changed_udf_invalidates_only_the_models_that_read_it(open_store):
    def double_total(kind__total: float) -> float:
        return 2 * kind__total

    def triple_total(kind__total: float) -> float:
        return 3 * kind__total

    def open_with_udfs(used, unused):
        derived = ht.Derived("python", features={"used": ht.udf(used), "unused": ht.udf(unused)})
        return open_store(derived, replace(DATASET, features="python.used"))

    open_with_udfs(double_total, double_total).train("walk", "m", at=make_day(10))
    assert predict_value(open_with_udfs(double_total, triple_total)) == EARLY_MEAN
    with pytest.raises(ht.WarehouseError, match="feature 'python__used' changed"):
        predict_value(open_with_udfs(triple_total, double_total))


def test_selected_features_are_refused_before_their_selection_time(open_store):
    selected = replace(VIEW, selected_until=make_day(15))
    derived = ht.Derived("double", features={"total": "2 * kind__total"})
    store = open_store(selected, derived, replace(DATASET, features="double"))
    for call in (
        lambda: store.backtest("walk"),
        lambda: store.train("walk", "m", at=make_day(14)),
        lambda: predict_value(store, at=make_day(14)),
    ):
        with pytest.raises(ht.DeclarationError, match=r"before selected_until=2024-01-16 .* of feature view 'kind'"):
            call()
    assert store.study("walk", "decay").table.height == 2
    assert predict_value(store, at=make_day(17)) == 6  # fitted on day 15, and not with the fold of day 10
    store.register(replace(BACKTEST, windows=ht.Expanding(make_day(15), test="10d")))
    assert store.backtest("walk").folds.height == 2
