"""Every online response equals the oracle at its cutoff, and its later replay, whatever happens between requests."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import oracle
import polars as pl
import pytest
from budgets import scale_examples
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

import hitherto as ht
from hitherto.core import temp_files, times
from hitherto.serving import live_source
from hitherto.storage.push_log import PushLog

pytestmark = pytest.mark.slow

START = datetime(2024, 1, 1, tzinfo=UTC)
CARDS = ["a", "b", "c"]
FEATURES = {
    "count": ("count", None, {"window": "3h"}),
    "total": ("sum", "amount", {}),
    "largest": ("max", "amount", {"window": "2h"}),
    "newest": ("latest", "amount", {}),
    "recent": ("sum", "amount", {"rows": 2}),
    "previous": ("latest", "amount", {"skip": 1}),
    "amounts": ("last_n", "amount", {"n": 2}),
    "common": ("top_n", "amount", {"n": 2, "window": "3h"}),
    "distinct": ("n_unique", "amount", {"window": "1d"}),
}
FIRST_ROWS = [
    {"id": index, "card": card, "amount": index, "event": START, "known": START + timedelta(seconds=1), "void": False}
    for index, card in enumerate(CARDS[:2])
]


def open_store(directory):
    features = {name: getattr(ht, kind)(x, **options) for name, (kind, x, options) in FEATURES.items()}
    store = ht.Store(directory)
    store.register(
        ht.Source(
            "payments",
            pl.DataFrame(FIRST_ROWS),
            key="id",
            event_time="event",
            known_at="known",
            deleted="void",
            push=True,
        ),
        ht.FeatureView("card", source="payments", entity="card", features=features),
    )
    return store


def create_row(id):
    return {"id": id, "card": "c", "amount": 1, "event": START}


def test_responses_equal_the_oracle_and_their_replay(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(live_source, "_MAX_BUFFERED_ROWS", 2)
    pushed_rows = st.fixed_dictionaries({
        "id": st.integers(0, 9),
        "card": st.sampled_from(CARDS),
        "amount": st.none() | st.integers(0, 3),
        "event": st.integers(0, 5).map(lambda hours: START + timedelta(hours=hours)),
        "void": st.sampled_from([False, False, False, True]),
    })  # fmt: skip

    class Serving(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.now = times.parse_timestamp(START, "UTC") + 3 * 3600 * times.SECOND
            monkeypatch.setattr(times, "now", lambda: self.now)
            self.store = open_store(tmp_path_factory.mktemp("project"))
            self.store.build()
            self.servers = [self.store.open_online_store() for _ in range(2)]
            self.rows, self.responses = list(FIRST_ROWS), []

        @rule(server=st.integers(0, 1), rows=st.lists(pushed_rows, max_size=3, unique_by=lambda row: row["id"]))
        def push_and_read(self, server, rows):
            self.servers[server].push("payments", rows)
            known = START + timedelta(seconds=len(self.rows))  # only the order matters: every later request sees it
            self.rows += [row | {"known": known} for row in rows]
            self.read(1 - server)

        @rule(server=st.integers(0, 1))
        def read(self, server):
            response = self.servers[server].get_features("card", {"card": CARDS})
            assert not self.responses or response.cutoff >= self.responses[-1].cutoff
            self.responses.append(response)
            visible = oracle.select_visible_rows(self.rows, response.cutoff, key=["id"], deleted="void")
            for name, (kind, x, options) in FEATURES.items():
                rows_by_card = ([row for row in visible if row["card"] == card] for card in CARDS)
                expected = [oracle.compute_feature(kind, rows, response.cutoff, x, **options) for rows in rows_by_card]
                assert response.to_dict()[f"card__{name}"] == expected

        @rule(minutes=st.sampled_from([-90, -1, 1, 60]))
        def step_clock(self, minutes):
            self.now += minutes * 60 * times.SECOND

        @rule()
        def build(self):
            self.store.build()

        @rule(server=st.integers(0, 1))
        def restart_server(self, server):
            self.servers[server].close()
            self.servers[server] = self.store.open_online_store()

        def teardown(self):
            for server in self.servers:
                server.close()
            self.store.build()
            if self.responses:
                served = pl.concat(r.to_polars().with_columns(cutoff=pl.lit(r.cutoff)) for r in self.responses)
                replayed = self.store.features(served.select("card", "cutoff"), "card")
                assert replayed.select(served.columns).equals(served)

    run_state_machine_as_test(Serving, settings=settings(scale_examples(3), stateful_step_count=20))


def test_threads_see_their_own_pushes_through_builds(tmp_path):
    store = open_store(tmp_path)
    store.build()
    with store.open_online_store() as first, store.open_online_store() as second:

        def push_and_read(thread):
            responses = []
            for count in range(1, 11):
                (first, second)[count % 2].push("payments", [create_row(100 * thread + count) | {"card": str(thread)}])
                responses.append((second, first)[count % 2].get_features("card.total", {"card": list("123")}))
                assert responses[-1].to_dict()["card__total"][thread - 1] == count
            return responses

        with ThreadPoolExecutor(3) as pool:
            futures = [pool.submit(push_and_read, thread) for thread in (1, 2, 3)]
            store.build()
            store.build()
            responses = [response for future in futures for response in future.result()]
    store.build()
    served = pl.concat(r.to_polars().with_columns(cutoff=pl.lit(r.cutoff)) for r in responses)
    assert store.features(served.select("card", "cutoff"), "card.total").select(served.columns).equals(served)


def push_and_build_until_killed(directory, row_id, owner, name, timing):
    """Is killed just before or after the first call of the function `name` of `owner`."""
    owner = {"log": PushLog, "files": temp_files}[owner]
    function = getattr(owner, name)

    def kill_process(*arguments):
        if timing == "after":
            function(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    store, row_id = open_store(directory), int(row_id)
    online = store.open_online_store()
    online.push("payments", [create_row(row_id)])
    print("acknowledged", flush=True)
    setattr(owner, name, kill_process)
    online.push("payments", [create_row(row_id + 1)])
    store.build()


def test_no_acknowledged_row_is_lost_or_doubled_by_a_kill(tmp_path):
    store = open_store(tmp_path)
    store.build()
    environment, expected_total = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, 0
    kill_points = [("log", "append_batch", "before"), ("log", "append_batch", "after")]
    kill_points += [("files", "rename_durably", "before"), ("files", "rename_durably", "after")]
    with store.open_online_store() as online:
        for number, kill_point in enumerate(kill_points):
            command = [sys.executable, __file__, tmp_path, str(10 + 2 * number), *kill_point]
            process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
            assert (process.returncode, process.stdout) == (-signal.SIGKILL, "acknowledged\n"), process.stderr
            expected_total += 2 if number else 1
            assert online.get_features("card.total", {"card": ["c"]}).to_dict()["card__total"] == [expected_total]
    store.build()
    assert store.sql("from history.payments where card = 'c'").height == expected_total


def test_a_push_to_a_full_disk_fails_and_loses_nothing(tmp_path):
    store = open_store(tmp_path)
    store.build()
    with store.open_online_store() as online:
        online.push("payments", [create_row(10)])
        connection = online._follower.log._writer
        connection.execute("pragma max_page_count = 1")  # SQLite then fails as it does on a full disk
        with pytest.raises(ht.WarehouseError, match="disk is full"):
            online.push("payments", [create_row(id) for id in range(11, 2000)])
        connection.execute("pragma max_page_count = 1000000")
        online.push("payments", [create_row(11)])
        assert online.get_features("card.total", {"card": ["c"]}).to_dict()["card__total"] == [2]
    store.build()
    assert store.sql("from history.payments where card = 'c'").height == 2


if __name__ == "__main__":
    push_and_build_until_killed(*sys.argv[1:])


def test_a_push_commits_after_the_archived_ones_if_the_log_is_older_and_the_clock_is_behind(tmp_path, monkeypatch):
    store, earlier_time = open_store(tmp_path), times.now()
    store.build()
    with store.open_online_store() as online:
        online.push("payments", [create_row(10)])
    store.build()
    shutil.rmtree(tmp_path / "warehouse" / "pushes")  # as in a backup that began before the first push
    monkeypatch.setattr(times, "now", lambda: earlier_time)
    with store.open_online_store() as online:
        online.push("payments", [create_row(11)])
        assert online.get_features(["card.total"], {"card": ["c"]}).to_dict()["card__total"] == [2]
    store.build()
    assert store.sql("select id from payments where card = 'c' order by id")["id"].to_list() == [10, 11]
