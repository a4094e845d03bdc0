"""Exceeding a limit gives a clear error. Within the limits, long SQL and unusual names work."""

import csv
import json
import operator
from datetime import datetime, timedelta
from functools import reduce

import polars as pl
import pytest
from sklearn.dummy import DummyRegressor

import hitherto as ht
from hitherto.cli import export
from hitherto.core.sql_quoting import quote_identifier

pytestmark = pytest.mark.slow

NOON = datetime(2024, 1, 1, 12)
ROWS = pl.DataFrame({"id": [1, 2], "x": [1, 2], "at_": [NOON, NOON + timedelta(days=400)]})
ORDERS = ht.Source("orders", read=ROWS, key="id", event_time="at_", known_at="at_")
FROM = " from {{ ref('orders') }}"


@pytest.fixture(scope="module")
def directory(make_store, tmp_path_factory):
    make_store(ORDERS, directory=(directory := tmp_path_factory.mktemp("limits")))
    return directory


@pytest.fixture
def build_model(make_store, directory):
    """Returns a function that builds a model and returns its sorted column `y`."""

    def build_and_read(query, macros=""):
        try:
            return (
                make_store(ORDERS, sql={"m": query, "macros/all": macros}, directory=directory)
                .sql("from m")["y"]
                .sort()
            )
        finally:
            (directory / "sql" / "m.sql").unlink()
            (directory / "sql" / "macros" / "all.sql").unlink()

    return build_and_read


def build_sum_sql(count):
    return "+".join(["x"] * count)


def build_cte_chain(count):
    steps = "".join(f", s{i + 1} as (select x + 1 as x from s{i})" for i in range(count))
    return f"with s0 as (select x {FROM}){steps} select x as y from s{count}"


LONG_QUERIES = {
    "operators": (f"select {build_sum_sql(75)} as y {FROM}", [75, 150]),
    "operators on a schedule": (f"{{{{ config(every='1y') }}}} select {build_sum_sql(500)} as y {FROM}", [500, 1000]),
    "subqueries": ("select x as y from " + "(from " * 50 + f"({FROM})" + ")" * 50, [1, 2]),
    "conditions": (f"select x as y {FROM} where " + " and ".join(f"x <> {i}" for i in range(2, 1100)), [1]),
    "CTEs": (build_cte_chain(30), [31, 32]),
}


@pytest.mark.parametrize(("query", "expected"), LONG_QUERIES.values(), ids=LONG_QUERIES)
def test_long_sql_works(build_model, query, expected):
    assert build_model(query).to_list() == expected


OVER_LIMIT = {
    "operators": (f"select {build_sum_sql(150)} as y {FROM}", "", "nests too deeply"),
    "more operators": (f"select {build_sum_sql(900)} as y {FROM}", "", "nests too deeply"),
    "brackets": (f"select {'abs(' * 20_000}x{')' * 20_000} as y {FROM}", "", "nests too deeply"),
    "template": ("select {{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "", "nests too deeply"),
    "length": ("{% for i in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", "", "1,000,000 characters"),
    "loops": ("{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}", "", "200,000"),
    "recursion": ("{{ f() }}", "{% macro f() %}{{ f() }}{% endmacro %}", "all.sql, line 1.*100 deep"),
    "doubling": ("{{ f('x') }}", "{% macro f(x) %}{{ f(x ~ x) }}{% endmacro %}", "1,000,000 characters"),
    "ticks": ("{{ config(every='1s') }} select x" + FROM, "", "34,560,000 ticks"),
}


@pytest.mark.parametrize(("query", "macros", "message"), OVER_LIMIT.values(), ids=OVER_LIMIT)
def test_sql_over_a_limit_is_rejected(build_model, query, macros, message):
    with pytest.raises(ht.HithertoError, match=message):
        build_model(query, macros)


@pytest.mark.parametrize(
    "add", [build_sum_sql, lambda count: reduce(operator.add, [pl.col("x")] * count)], ids=["SQL", "Polars"]
)
def test_an_expression_may_be_deep_but_not_endless(make_store, directory, add):
    def compute_value(count):
        view = ht.FeatureView("all", source="orders", features={"y": ht.latest(add(count))})
        store = make_store(ORDERS, view, directory=directory)
        return store.features(pl.DataFrame({"cutoff": [datetime(2024, 2, 1)]}), "all")["all__y"].item()

    assert compute_value(500) == 500
    with pytest.raises(ht.HithertoError, match="nests too deeply") as caught:
        compute_value(3000)
    assert len(str(caught.value)) < 1000


def test_too_many_cutoffs_rows_and_folds_are_refused(make_store):
    def create_grid_dataset(name, every):
        spine = ht.Grid("many", entity="id", every=every, start="2024-01-02", end="2124-01-01")
        return ht.Dataset(name, spine=spine)

    many = ht.Source("many", read=pl.DataFrame({"id": range(100_000), "at_": NOON}), known_at="at_")
    labelled = ht.Dataset("labelled", spine="orders", cutoff="at_", request=["x"], label=ht.Label("x"))
    folds = ht.Backtest("folds", "labelled", models={"m": "x"}, windows=ht.Expanding(start="2024-01-01", test="1s"))
    store = make_store(
        ORDERS, many, create_grid_dataset("cutoffs", "1s"), create_grid_dataset("rows", "1d"), labelled, folds
    )
    for name, make in [("cutoffs", store.snapshot), ("rows", store.snapshot), ("folds", store.backtest)]:
        with pytest.raises(ht.HithertoError, match=f"{name}, and the limit is"):
            make(name)


def test_odd_names_and_values_work_from_a_file_to_a_prediction(make_store, tmp_path):
    key, entity, time, x = "select", "客户 'id'", 'a."when" {0} %s', "=x; -- /* \\ $1 ? *"
    customer, name = "'); drop table orders; --", "../../outside"
    (directory := tmp_path / 'it\'s [a] {b} *%20 x=1 名 "q"').mkdir()
    days = [NOON + timedelta(days=day) for day in range(10)]
    pl.DataFrame({key: range(10), entity: customer, time: days, x: 1}).write_csv(directory / "orders.csv")

    @ht.model(entity=entity, every="7d")
    def weekly(orders):
        return orders.group_by(entity).agg(pl.sum(x))

    query = (
        f"select {quote_identifier(entity)}, sum({quote_identifier(x)}) as {quote_identifier(x)} {FROM} group by all"
    )
    store = make_store(
        ht.Source("orders", read="orders.csv", key=key, event_time=time, known_at=time),
        weekly,
        ht.FeatureView("view", source="orders", entity=entity, features={x: ht.sum(x)}),
        ht.Dataset(
            "set", spine="orders", cutoff=time, request=[x], features=["view", "total", "weekly"], label=ht.Label(x)
        ),
        ht.Backtest(
            "test", "set", models={name: DummyRegressor()}, windows=ht.Expanding(start="2024-01-08", test="1w")
        ),
        sql={"total": f"{{{{ config(entity={entity!r}) }}}} {query}"},
        directory=directory,
    )
    snapshot = store.snapshot("set")
    assert snapshot.summary["rows"] == store.sql("from snapshots.set").height == 10
    last = snapshot.to_polars().row(-1, named=True)
    assert [last[column] for column in (entity, f"view__{x}", f"total__{x}", f"weekly__{x}")] == [customer, 9, 9, 7]
    assert store.backtest("test").predictions.select(key, "model", "prediction").row(0) == (7, name, 1)
    assert store.predict("test", name)["prediction"].to_list() == [1]
    assert store.explain(f"view.{x}", customer, "2024-01-04").value == 3
    assert store.audit("set").findings.filter(check="proof").is_empty()
    assert list(tmp_path.rglob("*outside*")) == []
    with pytest.raises(ht.HithertoError, match="there is no snapshot"):
        store.snapshot("set", f"../set/{snapshot.id}")


@pytest.mark.parametrize("name", ["..", "../up", "/root", "a/b", "a\\b", ".hidden", "a\n", "*", "x" * 101])
def test_a_declarations_name_is_no_path(name):
    with pytest.raises(ht.HithertoError, match="cannot name a dataset"):
        ht.Dataset(name, spine="orders", cutoff="at_")


@pytest.mark.parametrize("name", ["*", "^c.*$"])
def test_a_name_that_polars_reads_as_a_pattern_is_only_passed_on(make_store, directory, tmp_path, name):
    store = make_store(
        ORDERS, ht.FeatureView("all", source="orders", features={"y": ht.latest("x")}), directory=directory
    )
    requests = pl.DataFrame({name: [datetime(2000, 1, 1)], "cutoff": [datetime(2024, 2, 1)]})
    export.write_frame(result := store.features(requests, "all"), tmp_path / "out.csv")
    header, row = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == list(json.loads(export.to_json(result))[0]) == [name, "cutoff", "all__y"]
    assert [cell[:4] for cell in row] == ["2000", "2024", "1"]
    with pytest.raises(ht.HithertoError, match="Rename the column"):
        store.features(requests, "all", cutoff=name)


def test_a_directory_that_duckdb_cannot_write_to(make_store, tmp_path):
    with pytest.raises(ht.HithertoError, match="Rename the directory"):
        make_store(ORDERS, directory=tmp_path / "what?")


@pytest.mark.parametrize("name", ["*", "^c.*$"])
def test_a_table_cannot_have_a_name_that_polars_reads_as_a_pattern(make_store, build_model, name):
    with pytest.raises(ht.HithertoError, match="which is an empty or reserved name"):
        make_store(ht.Source("odd", read=pl.DataFrame({name: [1]}), known_at=ht.ALWAYS))
    with pytest.raises(ht.HithertoError, match="has a column named"):
        build_model(f'select x as "{name}" {FROM}')


def test_ctes_that_each_read_the_last_one_twice(build_model):
    steps = "".join(f", s{i + 1} as (select x from s{i} a join s{i} b using (x))" for i in range(14))
    assert build_model(f"with s0 as (select x {FROM}){steps} select x as y from s14").to_list() == [1, 2]
