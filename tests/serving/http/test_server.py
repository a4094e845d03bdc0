"""Real server processes: start-up, two workers under concurrent load, draining and kills."""

import itertools
import json
import re
import runpy
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import datetime
from http.client import HTTPException
from pathlib import Path
from threading import Event

import polars as pl
import psutil
import pytest
from budgets import scale_examples
from helpers import write_files
from server_process import ServerProcess, wait_until

import hitherto as ht
from hitherto.cli import main

pytestmark = pytest.mark.slow

DECLARATIONS = """
import hitherto as ht

payments = ht.Source("payments", read="payments.csv", key="id", event_time="paid_at", known_at="recorded_at", push=True)
card = ht.FeatureView("card", source="payments", entity="card", features={"n": ht.count(), "spend": ht.sum("amount")})
"""
PAYMENTS = "id,card,amount,paid_at,recorded_at\n-1,99,1,2024-01-01T12:00:00Z,2024-01-01T12:00:00Z\n"
CARDS = [0, 1, 2]


@pytest.fixture
def store(tmp_path):
    write_files(tmp_path, {"features/payments.py": DECLARATIONS, "payments.csv": PAYMENTS})
    store = ht.Store(tmp_path)
    store.build()
    return store


def create_push(card, index):
    """Returns the body for a card's batch number `index`: two rows, each with the amount `index`."""
    first_id = card * 1_000_000 + 2 * index
    columns = {"card": card, "amount": index, "paid_at": "2024-01-02T12:00:00Z"}
    return {
        "push_source_name": "payments",
        "df": {"id": [first_id, first_id + 1]} | {name: [value, value] for name, value in columns.items()},
    }


def read_batch_counts(server):
    """Returns the cutoff and each card's number of batches, after checking that they are whole and in sequence."""
    response = server.send_request("/get-online-features", {"features": ["card"], "entities": {"card": CARDS}})
    batch_counts = [row_count // 2 for row_count in response.columns["n"]]
    assert response.columns["n"] == [2 * count for count in batch_counts]
    assert response.columns["spend"] == [count * (count - 1) for count in batch_counts]
    return datetime.fromisoformat(response.json["metadata"]["cutoff"]), batch_counts


def test_two_workers_serve_what_a_later_replay_gives(store, tmp_path):
    is_finished = Event()
    responses = []

    def push_and_read(card):
        for index in itertools.count():
            assert server.send_request("/push", create_push(card, index)).status == 200
            cutoff, batch_counts = read_batch_counts(server)
            assert batch_counts[card] == index + 1
            responses.append((cutoff, batch_counts))
            if is_finished.is_set():
                return

    def wait_for_responses():
        expected_count = len(responses) + scale_examples(30).max_examples
        wait_until(lambda: len(responses) >= expected_count or any(future.done() for future in futures))

    with ServerProcess(tmp_path, "--workers", "2") as server, ThreadPoolExecutor(len(CARDS)) as executor:
        wait_until(lambda: sum(bool(worker.net_connections("tcp")) for worker in server.list_workers()) == 2)
        futures = [executor.submit(push_and_read, card) for card in CARDS]
        try:
            for _ in range(2):
                wait_for_responses()
                store.build()
            wait_for_responses()
        finally:
            is_finished.set()
        for future in futures:
            future.result()
        counter = f'hitherto_requests_total{{path="/push",status="200"}} {len(responses)}.0'
        assert counter in server.send_request("/metrics").text
        assert server.stop() == 0

    store.build()
    rows = [(cutoff, card, 2 * counts[card]) for cutoff, counts in responses for card in CARDS]
    served = pl.DataFrame(rows, schema=["cutoff", "card", "served_count"], orient="row")
    replayed = store.features(served, ["card.n"])
    assert replayed["card__n"].to_list() == replayed["served_count"].to_list()
    skew = store.measure_skew()
    assert skew["request_count"].min() > 0
    assert skew["mismatch_count"].to_list() == [0, 0]


def test_kills_lose_and_repeat_no_acknowledged_row(store, tmp_path):
    acknowledged_counts = [0] * len(CARDS)

    def push_until_killed(server, card):
        with suppress(ConnectionError, HTTPException):
            while True:  # after a restart, it retries the batch that had no response
                assert server.send_request("/push", create_push(card, acknowledged_counts[card])).status == 200
                acknowledged_counts[card] += 1

    def check_batch_counts(batch_counts):
        assert all(batch_counts[card] - acknowledged_counts[card] in (0, 1) for card in CARDS)

    for kill_index in range(scale_examples(2).max_examples):
        with ThreadPoolExecutor(len(CARDS)) as executor, ServerProcess(tmp_path) as server:
            check_batch_counts(read_batch_counts(server)[1])
            expected_count = sum(acknowledged_counts) + 5 + kill_index
            futures = [executor.submit(push_until_killed, server, card) for card in CARDS]
            wait_until(lambda count=expected_count: sum(acknowledged_counts) >= count)
        for future in futures:
            future.result()
        if kill_index % 2:
            store.build()
    store.build()
    row_counts = store.sql("select count(*) as n from history.payments where id >= 0 group by card order by card")["n"]
    assert (row_counts % 2).sum() == 0
    check_batch_counts((row_counts // 2).to_list())


def run_backup_script(warehouse, backup, monkeypatch):
    """Runs `backup.py` from the operating guide."""
    guide = (Path(__file__).parents[3] / "docs" / "guides" / "operating.md").read_text("utf-8")
    script = warehouse.parent / "backup.py"
    script.write_text(re.search(r"^# backup\.py.*?(?=^```)", guide, re.MULTILINE | re.DOTALL)[0], "utf-8")
    monkeypatch.setattr("sys.argv", [script.name, str(warehouse), str(backup)])
    runpy.run_path(str(script))


def test_the_documented_backup_has_every_acknowledged_push(store, tmp_path, monkeypatch):
    acknowledged_counts = [0] * len(CARDS)
    is_finished = Event()
    copy_tree = shutil.copytree

    def push_until_finished(card):
        while not is_finished.is_set():
            assert server.send_request("/push", create_push(card, acknowledged_counts[card])).status == 200
            acknowledged_counts[card] += 1

    def wait_for_pushes():
        expected_count = max(acknowledged_counts) + 2
        wait_until(lambda: min(acknowledged_counts) >= expected_count)

    def archive_pushes():
        wait_for_pushes()
        store.build()
        read_batch_counts(server)  # the server switches to the build, and trims the log

    def copy_between_builds(source, *arguments, **options):
        if source != tmp_path / "warehouse":
            return copy_tree(source, *arguments, **options)
        archive_pushes()
        copy_tree(source, *arguments, **options)
        return archive_pushes()

    minimum_counts = {}
    with ThreadPoolExecutor(len(CARDS)) as executor, ServerProcess(tmp_path) as server:
        futures = [executor.submit(push_until_finished, card) for card in CARDS]
        try:
            for name, copy_function in {"during_pushes": copy_tree, "during_builds": copy_between_builds}.items():
                wait_for_pushes()
                minimum_counts[name] = list(acknowledged_counts)
                with monkeypatch.context() as patches:
                    patches.setattr(shutil, "copytree", copy_function)
                    run_backup_script(tmp_path / "warehouse", tmp_path / name / "warehouse", patches)
        finally:
            is_finished.set()
        for future in futures:
            future.result()

    for name, counts in minimum_counts.items():
        write_files(tmp_path / name, {"features/payments.py": DECLARATIONS, "payments.csv": PAYMENTS})
        restored = ht.Store(tmp_path / name)
        with restored.open_online_store() as online:
            row_counts = online.get_features(["card.n"], {"card": CARDS}).to_dict()["card__n"]
        restored.build()
        for card, row_count in zip(CARDS, row_counts, strict=True):
            assert row_count >= 2 * counts[card]
            amounts = restored.sql(f"select amount from history.payments where card = {card} order by id")["amount"]
            assert amounts.to_list() == sorted(2 * list(range(row_count // 2)))
            assert amounts.len() == row_count


def test_sigterm_finishes_a_request_in_progress(store, tmp_path):
    body = json.dumps(create_push(0, 0)).encode()
    headers = {"Authorization": "Bearer secret"}

    def is_port_closed():
        try:
            socket.create_connection(("127.0.0.1", server.port)).close()
        except ConnectionError:
            return True
        return False

    with ServerProcess(tmp_path, token="secret") as server, closing(server.connect()) as connection:
        assert server.send_request("/push", create_push(1, 0)).status == 401
        connection.request("POST", "/push", body[:10], headers | {"Content-Length": str(len(body))})
        with closing(server.connect()) as idle_connection:
            idle_connection.request("GET", "/health")
            idle_connection.getresponse().read()
            server.process.terminate()
            wait_until(is_port_closed)
            connection.send(body[10:])
            assert connection.getresponse().status == 200
            assert server.process.wait(20) == 0
    store.build()
    assert store.sql("select id from payments order by id")["id"].to_list() == [-1, 0, 1]


def test_a_killed_worker_is_replaced_and_none_outlives_the_main_process(store, tmp_path):
    def is_replaced():
        with suppress(ConnectionError, psutil.Error):
            return server.list_workers() not in ([], [first_worker]) and server.send_request("/health").status == 200

    with ServerProcess(tmp_path) as server:
        [first_worker] = server.list_workers()
        first_worker.kill()
        wait_until(is_replaced)
        [worker] = server.list_workers()
        server.process.kill()
        wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


def test_start_up_errors_are_reported_without_a_traceback(store, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("HITHERTO_TOKEN", raising=False)
    monkeypatch.setattr("hitherto.serving.http.server.Granian", lambda *_, **__: pytest.fail("the server started"))
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as listener:
        port = str(listener.getsockname()[1])
        with pytest.raises(SystemExit, match="1"):
            main(["serve", "--project", str(tmp_path), "--port", port])
    assert f"cannot listen on 127.0.0.1:{port}" in capsys.readouterr().err

    monkeypatch.setattr("hitherto.serving.http.server._find_free_address", lambda *_: pytest.fail("a socket was bound"))
    with pytest.raises(SystemExit, match="1"):
        main(["serve", "--project", str(tmp_path), "--host", "0.0.0.0"])
    assert "HITHERTO_TOKEN" in capsys.readouterr().err


def test_a_replica_takes_up_each_copy_of_the_warehouse(store, tmp_path, tmp_path_factory):
    replica = tmp_path_factory.mktemp("replica")
    write_files(replica, {"features/payments.py": DECLARATIONS})

    def copy_atomically(source, destination):
        Path(shutil.copy2(source, f"{destination}.tmp")).replace(destination)

    def copy_warehouse():
        options = {"ignore": shutil.ignore_patterns("pushes", "responses.sqlite*"), "copy_function": copy_atomically}
        shutil.copytree(tmp_path / "warehouse", replica / "warehouse", dirs_exist_ok=True, **options)

    copy_warehouse()
    with store.open_online_store() as primary, ht.Store(replica).open_online_store() as online:
        primary.push("payments", create_push(0, 0)["df"])
        assert online.get_features(["card.n"], {"card": [0]}).to_dict()["card__n"] == [0]
        store.build()
        copy_warehouse()
        wait_until(lambda: online.get_features(["card.n"], {"card": [0]}).to_dict()["card__n"] == [2])
