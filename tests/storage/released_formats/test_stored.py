"""A project stored in format 1 still opens. When this fails, mend the code: users' warehouses cannot be made again.

make.py has its declarations and data.
"""

import shutil
from importlib import metadata
from pathlib import Path

import duckdb
import polars as pl
import pytest

import hitherto as ht

REQUESTS = pl.DataFrame({"customer": ["ann", "bob"] * 2, "cutoff": ["2024-01-11"] * 2 + ["2024-02-08"] * 2})
REQUESTS = REQUESTS.with_columns(pl.col("cutoff").str.to_date())
ORDERS = [  # id, amount, tip, and the days of 2024 on which the version became known and was replaced
    (1, 10, None, "01-02", "01-05"),
    (1, 10, 2, "01-05", "02-01"),
    (1, 15, 2, "02-01", None),
    (2, 20, None, "01-03", "02-02"),
    (3, 30, None, "01-10", None),
    (4, 40, None, "01-17", None),
    (5, 50, None, "01-24", None),
    (6, 60, None, "02-05", None),
    (7, 70, None, "02-07", None),
    (8, 80, None, "02-20", None),
]
FEATURES = {
    "customer__spend": [40, 20, 150, 200],
    "customer__large": [1, 0, 3, 2],
    "site__visits": [2, 0, 2, 1],
    "weekly__total": [10, 20, 95, 40],
    "recent__largest": [30, 20, 70, None],
}


@pytest.fixture
def directory(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), tmp_path)
    return tmp_path


def read_orders(store):
    return store.sql("""
        select id, amount, tip, strftime(_known_at, '%m-%d'), nullif(strftime(_known_until, '%m-%d'), '12-31')
        from history.orders order by id, _known_at
    """).rows()


def read_layout(store):
    """The format version, and the fields of the catalogue."""
    queries = [
        "select json_keys(entry) from _meta.tables",
        "select json_keys(entry, '$.state') from _meta.tables where name = 'orders'",
        "select json_keys(entry, '$.state.parts[0]') from _meta.tables where name = 'orders'",
        "select json_keys(entry) from _meta.loads",
    ]
    fields = [{name for names in store.sql(query).to_series() for name in names} for query in queries]
    return store.sql("from _meta.format").item(), fields


def features(store, requests=REQUESTS):
    result = store.features(requests, ["customer", "site", "weekly", "recent"])
    return result.drop(requests.columns).to_dict(as_series=False)


def test_histories_and_features_are_read_without_a_build(directory):
    store = ht.Store(directory)
    assert read_orders(store) == ORDERS
    assert store.as_of("orders", "2024-01-04").select("id", "amount", "tip").rows() == [(1, 10, None), (2, 20, None)]
    assert store.as_of("rates", "2024-01-31")["rate"].to_list() == [1, 1, 1]
    assert store.as_of("rates", "2024-02-01").select("customer", "rate").rows() == [("ann", 1), ("bob", 2)]
    assert store.as_of("charges", "2024-02-03")["charge"].to_list() == [15, 30, 80, 50]
    assert features(store) == FEATURES
    assert store.loads().filter(source="orders").select("added", "revised", "deleted").rows() == [(5, 0, 0), (3, 1, 1)]


def test_a_plain_client_reads_it(directory):
    with duckdb.connect(directory / "warehouse" / "hitherto.duckdb", read_only=True) as client:
        assert client.sql("from _meta.format").fetchall() == [(1,)]
        for model, rows in {"weekly": [("ann", 10), ("bob", 20)], "recent": [("ann", 30), ("bob", 20)]}.items():
            assert client.sql(f"from as_of.{model}('2024-01-11 00:00+01') order by all").fetchall() == rows


def test_the_snapshot_and_the_run_reopen_by_id(directory):
    store = ht.Store(directory)
    [id], [run] = store.snapshots()["id"], store.runs()["run"].unique()
    snapshot, result = store.snapshot("spending", id), store.backtest("fortnightly", run)
    assert snapshot.shape == (38, 9) and result.snapshot.id == id
    last = snapshot.to_polars().tail(2)
    assert last.select(*FEATURES, "label").rows() == [(150, 3, 2, 95, 70, 0), (200, 2, 1, 40, None, 0)]
    assert snapshot.label_versions()["label"].sum() == 960
    folds = [(0, 14, 14), (1, 28, 2)]
    assert result.folds.select("fold", "n_train", "n_test").rows() == folds + folds
    assert result.folds["neg_mean_absolute_error"].round(2).to_list() == [-43.17, -32.81, -31.32, -17.7]
    assert store.sql("from backtests.fortnightly_predictions").height == result.predictions.height == 32


def test_the_trained_models_predict_and_the_log_is_scored(directory):
    store, trained = ht.Store(directory), set(directory.glob("warehouse/models/*/*"))
    assert store.monitor("fortnightly").select("n_labelled", pl.col("score").round(2)).rows() == [(2, -38.62)]
    expected = {"line": [-2.85, 10.43, -55.98, 21.26]}
    if metadata.version("scikit-learn").startswith(
        ("1.9.", "1.10.")
    ):  # the state of its trees is private, and may change
        expected["trees"] = [12.5, 15.21, 15.21, 23.34]
    predictions = {model: store.predict("fortnightly", model, REQUESTS)["prediction"] for model in expected}
    assert {model: values.round(2).to_list() for model, values in predictions.items()} == expected
    assert set(directory.glob("warehouse/models/*/*")) == trained


def test_another_load_goes_on_top_of_the_archive(directory):
    (directory / "data" / "orders-03.csv").write_text(
        "id,customer,amount,ordered_at,recorded_at,cancelled,tip,tipped_at\n"
        "3,ann,35,2024-01-10 12:00,2024-03-01 12:00,0,,\n"  # revises a row that only the archive has
        "9,bob,90,2024-03-02 12:00,2024-03-02 12:00,0,9,2024-03-03 12:00\n"
    )
    with (directory / "data" / "visits.csv").open("a") as file:
        file.write("bob,2024-03-01 09:00\n")
    store = ht.Store(directory)
    _, fields = read_layout(store)
    store.build()
    # An earlier release would call a file with other fields damaged, where it should ask to be upgraded.
    assert read_layout(store) == (1, fields) or read_layout(store)[0] > 1
    revised = [(3, 30, None, "01-10", "03-01"), (3, 35, None, "03-01", None)]
    added = [(9, 90, None, "03-02", "03-03"), (9, 90, 9, "03-03", None)]
    assert read_orders(store) == [*ORDERS[:4], *revised, *ORDERS[5:], *added]
    assert features(store) == FEATURES
    assert features(store, REQUESTS.head(2).with_columns(cutoff=pl.date(2024, 3, 5))) == {
        "customer__spend": [70, 340],
        "customer__large": [3, 4],
        "site__visits": [2, 2],
        "weekly__total": [170, 270],
        "recent__largest": [None, 90],
    }
