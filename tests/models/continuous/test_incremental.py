"""Compares continuous models that were updated load by load with a full derivation from the same sources."""

import math
import random
import re
from datetime import UTC, datetime, timedelta
from functools import partial

import polars as pl
import pytest
from budgets import scale_examples
from polars.testing import assert_frame_equal

import hitherto as ht
from hitherto.models.continuous import builder, compiler, insertions
from hitherto.models.continuous.inlining_session import InliningSession
from hitherto.models.continuous.overlay_model import OverlayModel
from hitherto.project.declarations.models import Model
from hitherto.storage.overlay import Overlay

pytestmark = pytest.mark.slow

START = datetime(2024, 1, 1, 0, 30, tzinfo=UTC)
BY_CUSTOMER = "partition by customer order by placed"
QUERIES = {
    "row_wise": "select amount * 2 as doubled, stars from @orders where amount > 1",
    "keyless_row_wise": "select customer + 1 as next from @clicks",
    "joined": "select o.id, o.amount * c.rate as converted from @orders o left join @customers c using (customer)",
    "joined_row_wise": "select converted from @joined",
    "self_joined": "select a.id, b.id other from @orders a join @orders b on a.customer = b.customer and a.id < b.id",
    "grouped": """{{ config(entity="customer") }}
        select customer, count(*) n, sum(amount) total, avg(amount) filter (id % 2 = 0) mean, max(stars) best
        from @orders group by customer having count(*) > 1""",
    "holistic": "select customer, median(amount) m, first(id) f, count(distinct stars) d from @orders group by 1",
    "total": "select count(*) n, min(amount) smallest from @orders where amount > 9",
    "histogram": "select n, count(*) customers from (select customer, count(*) n from @clicks group by 1) group by n",
    "united": "select customer::varchar as name from @clicks union select id from @orders where amount > 5",
    "preceding": f"""select id, placed, lag(amount) over w previous, avg(amount) over (w rows 2 preceding) mean
        from @orders window w as ({BY_CUSTOMER})""",
    "following": f"select customer, placed, lead(id, 2) over ({BY_CUSTOMER} desc) as older from @orders",
    "ranged": f"select id, sum(amount) over ({BY_CUSTOMER} range interval 9 hour preceding) recent from @orders",
    "nullable_order": "select id, lag(id) over (order by stars, id) as previous from @orders",
    "latest": f"select customer, id from @orders qualify row_number() over ({BY_CUSTOMER} desc) = 1",
    "nested": f"""with gaps as (select *, amount > lag(amount) over ({BY_CUSTOMER}, id) as rose from @orders)
        select id, sum(rose::int) over ({BY_CUSTOMER}, id) rises, n from gaps join @grouped using (customer)""",
    "unnested": "select id, part from @orders, unnest([id, stars]) t(part)",
    "daily": "{{ config(entity='customer', every='1d') }} select customer, count(*) n from @clicks group by customer",
    "of_scheduled": "select id, n from @orders join @daily using (customer)",
}


def expand_refs(queries):
    return {name: re.sub(r"@(\w+)", r"{{ ref('\1') }}", query) for name, query in queries.items()}


def write_load(directory, generator, load_index, max_delay_hours):
    """Writes one file for each source, with new, revised and deleted rows, some known before the previous load."""

    def draw_time():
        hours = 24 * load_index + generator.randrange(-max_delay_hours, 24)
        return START + timedelta(hours=hours, seconds=load_index)

    def draw_order(order_id):
        known = draw_time()
        return {
            "id": order_id,
            "customer": generator.choice([None, *range(8)]),
            "amount": generator.choice([None, 0.25, 1.5, 2.0, 5.5, 9.75]),  # their sums are exact in any order
            "placed": known.replace(second=0) - timedelta(hours=generator.choice([0, 0, 1, 40])),
            "known": known,
            "gone": generator.random() < 0.15,
            "stars": generator.randrange(3),
            "rated": known + timedelta(hours=generator.choice([0, 5, 30])),
        }

    row_count = 6 if load_index else 50
    order_ids = generator.sample(range(60 + 5 * load_index), row_count)
    customer_ids = generator.sample(range(9), 1 if load_index else 6)
    tables = {
        "orders": list(map(draw_order, order_ids)),
        "customers": [{"customer": key, "rate": generator.random(), "known": draw_time()} for key in customer_ids],
        "clicks": [{"customer": generator.randrange(9), "known": draw_time()} for _ in range(row_count)],
    }
    for name, rows in tables.items():
        pl.DataFrame(rows).write_parquet(directory / f"{name}_{load_index}.parquet")


def declare_sources(backdated=None):
    options = {"known_at": "known", "backdated": backdated}
    return [
        ht.Source(
            "orders",
            read="orders_*.parquet",
            key="id",
            event_time="placed",
            deleted="gone",
            late={"stars": "rated"},
            **options,
        ),
        ht.Source("customers", read="customers_*.parquet", key="customer", **options),
        ht.Source("clicks", read="clicks_*.parquet", **options),
    ]


@pytest.fixture(scope="module")
def fully_derived_names():
    """Makes builds incremental at any size. Yields the names of the models that were derived in full all the same."""
    names = []
    store_history = compiler.store_history

    def record_full_derivation(reader, table, model):
        names.append(model.name)
        return store_history(reader, table, model)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "MIN_INPUT_VERSIONS", 0)
        patch.setattr(builder, "MAX_CHANGED_FRACTION", math.inf)
        patch.setattr(compiler, "store_history", record_full_derivation)
        yield names


def assert_equal_histories(store, expected_store, names):
    for name in names:
        # The internal view has the hidden columns too. Row ids differ between builds.
        columns = "columns(lambda c: c not in ('_ht_row_id', '_ht_copy', '_ht_digest', '_ht_exact_digest') "
        columns += "and not (c like '_ht_inherited%'))" if name == "joined_row_wise" else ")"
        actual, expected = (side.sql(f"select {columns} from _versions.{name}") for side in (store, expected_store))
        assert_frame_equal(actual, expected, check_row_order=False)


@pytest.mark.parametrize("backdated", [None, "trust"])
@pytest.mark.parametrize("seed", range(scale_examples(1).max_examples))
def test_any_sequence_of_loads_equals_a_full_derivation(
    make_store, tmp_path_factory, fully_derived_names, backdated, seed
):
    directory, reference_directory = tmp_path_factory.mktemp("loads"), tmp_path_factory.mktemp("reference")
    generator = random.Random(f"{seed} {backdated}")
    sources = declare_sources(backdated)
    store = make_store(*sources, sql=expand_refs(QUERIES), directory=directory, build=False)
    reference = make_store(*sources, directory=reference_directory, build=False)
    for load_index in range(3):
        write_load(directory, generator, load_index, 40 if backdated else 10)
        fully_derived_names.clear()
        with pytest.MonkeyPatch.context() as patch:
            if load_index == 2:  # with the session of online updates
                patch.setattr(compiler, "CompileSession", partial(InliningSession, view_types={}))
            store.build()
        assert not (load_index and fully_derived_names)
        for path in directory.glob(f"*_{load_index}.parquet"):
            (reference_directory / path.name).write_bytes(path.read_bytes())
        if backdated is None:  # deferrals depend on the sequence of loads
            reference.build()
    reference = make_store(*sources, sql=expand_refs(QUERIES), directory=reference_directory)
    assert_equal_histories(store, reference, QUERIES)
    counts = ["name", "rows"]
    assert_frame_equal(store.build().select(counts), reference.build().select(counts))


INSERTION_QUERIES = {
    "filtered": "select id, 2 * amount as amount from @payments where amount > 0.25",
    "inner_joined": "select id, rate from @cards join @payments using (card)",
    "left_joined": "{{ config(key='id') }} select id, rate from @payments left join @cards using (card)",
    "unnested": "with p as (from @payments) select card, part from p, unnest([1, 1, 2]) t(part)",
    "joined_groups": "select id, n from @payments join (select card, count(*) n from @cards group by 1) using (card)",
    "chained": "select id, amount * rate as converted from @filtered join (from @cards where card = 'a') on true",
}
OTHER_QUERIES = {
    "right_joined": "select card, id from @cards left join @payments using (card)",
    "self_joined": "with p as (from @payments) select a.id, b.id other from p a join p b using (card)",
}


def test_new_facts_are_derived_without_the_stored_history(make_store, fully_derived_names, monkeypatch):
    known_times = [START + timedelta(hours=hours) for hours in (0, 2, 2)]
    rates = pl.DataFrame({"card": ["a", "a", "c"], "rate": [1.0, 2.0, 3.0], "known": known_times})
    cards = ht.Source("cards", read=rates, key="card", known_at="known")
    sql = expand_refs(INSERTION_QUERIES | OTHER_QUERIES)
    store = make_store(make_payments(*PAYMENTS), cards, sql=sql)
    derive_insertions, inserted_names = insertions.derive_insertions, set()

    def record_insertions(session, root, table, first_change):
        relation = derive_insertions(session, root, table, first_change)
        inserted_names.update([table.name] if relation else [])
        return relation

    monkeypatch.setattr(insertions, "derive_insertions", record_insertions)
    rows = list(PAYMENTS)
    new_facts, revision = [(5, "a", 1.0, 4), (6, "c", 0.1, 5), (7, "d", 1.0, 5)], [(8, "a", 1.0, 6), (5, "c", 2.0, 7)]
    for loaded, expected_names in ((new_facts, set(INSERTION_QUERIES)), (revision, set())):
        rows += loaded
        inserted_names.clear()
        store.register(make_payments(*rows))
        store.build()
        assert inserted_names == expected_names
    assert_equal_histories(store, make_store(make_payments(*rows), cards, sql=sql), sql)


def make_payments(*rows):
    frame = pl.DataFrame(rows, ["id", "card", "amount", "hour"], orient="row")
    known = pl.lit(START) + pl.duration(hours="hour")
    return ht.Source("payments", read=frame.with_columns(known=known), key="id", known_at="known")


PAYMENTS = [(1, "a", 0.1, 0), (2, "a", 0.2, 1), (3, "a", 0.3, 2), (4, "b", 0.7, 3)]
TOTALS = expand_refs({"totals": "select card, sum(amount) as total from @payments group by card"})


def test_history_before_the_load_keeps_its_rounding(make_store, fully_derived_names):
    store = make_store(make_payments(*reversed(PAYMENTS)), sql=TOTALS)
    before = store.sql("select * exclude (_known_until) from history.totals order by _known_at")
    store.register(make_payments(*reversed(PAYMENTS), (5, "b", 1.0, 4), (6, "a", 1.0, 5)))
    fully_derived_names.clear()
    store.build()
    after = store.sql("select * exclude (_known_until) from history.totals order by _known_at")
    assert not fully_derived_names
    assert_frame_equal(after.head(4), before, check_exact=True)
    assert after["total"][4:].to_list() == pytest.approx([1.7, 1.6])


def test_a_load_that_duplicates_a_stored_key_is_refused(make_store, fully_derived_names):
    sql = expand_refs({"large": "{{ config(key='card') }} select card from @payments where amount > 0.5"})
    store = make_store(make_payments(*PAYMENTS), sql=sql)
    store.register(make_payments(*PAYMENTS, (5, "b", 1.0, 4)))
    with pytest.raises(ht.HithertoError, match="several rows have the same key"):
        store.build()


def test_a_file_that_sorts_first_renumbers_the_rows_of_a_row_wise_model(make_store, tmp_path, fully_derived_names):
    source = ht.Source("clicks", read="*.parquet", known_at="known")
    store = make_store(source, sql=expand_refs({"copied": "from @clicks"}), directory=tmp_path, build=False)
    for hours, name in enumerate("ba"):
        pl.DataFrame({"name": [name], "known": [START + timedelta(hours=hours)]}).write_parquet(
            tmp_path / f"{name}.parquet"
        )
        store.build()
    assert store.sql("select name, _ht_inherited_0 from _versions.copied order by name").rows() == [("a", 0), ("b", 1)]


def test_an_overlay_model_reports_the_versions_that_end_and_start(make_store):
    store = make_store(make_payments(*PAYMENTS), sql=TOTALS)
    with Overlay(store._warehouse.get_reader()) as overlay:
        updater = OverlayModel(overlay, store._project.get_declaration("totals", Model))
        versions = f"from hitherto.{overlay.tables['payments'].versions_view}"
        for hours, expected_totals in ((10, [0.7, 1.7]), (11, [1.7, 2.7])):
            known = START + timedelta(hours=hours)
            versions += f"""
                union all by name select 'b' as card, 1.0::double as amount, timestamptz '{known}' as _known_at,
                    timestamptz '9999-12-31 00:00:00+00' as _known_until
            """
            overlay.publish_table(overlay.create_replacement("payments"), versions)
            changes = updater.apply_changes(int(known.timestamp()) * 1_000_000)
            assert changes.removed["total"].to_list() == pytest.approx(expected_totals[:1])
            assert changes.added.sort("_known_at")["total"].to_list() == pytest.approx(expected_totals)
        assert overlay.read_as_of("totals", 2**52).sort("card")["total"].to_list() == pytest.approx([0.6, 2.7])
        assert (overlay.tables["totals"].row_count, overlay.tables["totals"].version_count) == (2, 6)
