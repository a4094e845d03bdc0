"""Pruning removes only what nothing needs."""

import json
import shutil
import signal

import pytest
from fault_injection import CommandProcess, list_temp_files, raise_signal_at_write, write_shop_project

import hitherto as ht
from hitherto.cli import main
from hitherto.storage import locks


@pytest.fixture(scope="module")
def nightly_runs(tmp_path_factory):
    """Three nights' runs, the last of them twice. Each night has its own first fit, and the first trained a model."""
    directory, runs = tmp_path_factory.mktemp("nights"), []
    for days, start in [(9, "05"), (10, "06"), (11, "07"), (11, "07")]:
        declarations = write_shop_project(directory, days) / "features" / "shop.py"
        declarations.write_text(declarations.read_text().replace("01-08", f"01-{start}"))
        runs.append((store := ht.Store(directory)).backtest("weekly"))
        if days == 9:
            store.predict("weekly", "mean")
    return directory, [run.id for run in runs], [run.snapshot.id for run in runs]


@pytest.fixture
def directory(nightly_runs, tmp_path):
    return shutil.copytree(nightly_runs[0], tmp_path / "shop")


def list_files(directory):
    return {path: path.read_bytes() for path in directory.glob("warehouse/**/[!.]*") if path.is_file()}


def get_ids(listed, kind):
    return listed.filter(kind=kind)["id"].to_list()


def test_prune_removes_exactly_the_listed_results(nightly_runs, directory):
    _, runs, snapshots = nightly_runs
    store, before = ht.Store(directory), list_files(directory)
    listed = store.prune(keep=1)
    assert list_files(directory) == before
    assert (get_ids(listed, "run"), get_ids(listed, "snapshot")) == (runs[:3], [snapshots[1]])
    assert len(get_ids(listed, "fit")) == len(get_ids(listed, "forecast")) == 2
    assert store.prune(keep=1, delete=True).equals(listed)
    assert list_files(directory) == {
        path: data for path, data in before.items() if path.parent.name not in listed["id"]
    }
    assert sum(map(len, before.values())) - sum(map(len, list_files(directory).values())) == listed["bytes"].sum()
    assert store.backtest("weekly", runs[3]).estimator("mean", 0).constant_.item() == 7
    assert store.prune(keep=0).is_empty()


def test_recent_results_are_retained_with_their_dependencies(nightly_runs, directory):
    store = ht.Store(directory)
    assert store.prune(keep=1, older_than="1h").is_empty()
    listed = store.prune()
    assert (get_ids(listed, "run"), get_ids(listed, "snapshot"), len(get_ids(listed, "fit"))) == (
        nightly_runs[1][:1],
        [],
        1,
    )


def test_the_last_requested_snapshot_is_retained(nightly_runs, directory):
    (directory / "warehouse/snapshots/spend/latest").write_text(nightly_runs[2][1])
    assert get_ids(ht.Store(directory).prune(keep=1), "snapshot") == []


def test_fits_of_an_unfinished_run_are_retained(nightly_runs, directory):
    for run in nightly_runs[1][2:]:
        shutil.rmtree(directory / "warehouse/backtests/weekly" / run)
    assert len(get_ids(ht.Store(directory).prune(keep=1), "fit")) == 1


def test_unmanaged_directories_are_retained_with_their_dependencies(nightly_runs, directory):
    _, runs, _ = nightly_runs
    home = directory / "warehouse/backtests/weekly"
    (home / runs[0] / "notes.txt").write_text("mine")
    shutil.copytree(home / runs[1], home / "best")
    (home / "mine").mkdir()
    assert ht.Store(directory).prune(keep=1, delete=True)["id"].to_list() == runs[1:3]


@pytest.mark.parametrize(("text", "message"), [("{", "damaged"), ('{"format": 99}', "Upgrade")])
def test_an_unreadable_model_aborts_pruning(directory, text, message):
    next(directory.glob("warehouse/models/*/*/manifest.json")).write_text(text)
    before = list_files(directory)
    with pytest.raises(ht.HithertoError, match=f"nothing was removed.*{message}"):
        ht.Store(directory).prune(keep=1, delete=True)
    assert list_files(directory) == before


def test_prune_fails_while_results_are_in_use(directory):
    before = list_files(directory)
    with locks.hold_shared_lock(directory / "warehouse"), pytest.raises(ht.HithertoError, match="when it has finished"):
        ht.Store(directory).prune(keep=1, delete=True)
    assert list_files(directory) == before


def test_a_kill_leaves_each_run_complete(nightly_runs, directory):
    assert (
        CommandProcess(
            directory, "prune --keep 1 --delete", raise_signal_at_write, signal.SIGKILL, 2, "remove"
        ).wait_for_exit()[0]
        < 0
    )
    store = ht.Store(directory)
    assert (
        list_temp_files(directory) and store.runs()["run"].unique(maintain_order=True).to_list() == nightly_runs[1][1:]
    )
    assert store.backtest("weekly", nightly_runs[1][1]).estimator("mean", 0).constant_.item() == 6
    store.prune(keep=1, delete=True)
    assert list_temp_files(directory) == []


@pytest.mark.parametrize("options", [{"keep": -1}, {"keep": "3"}, {"older_than": "a while"}, {"delete": "no"}])
def test_bad_options(tmp_path, options):
    with pytest.raises(ht.HithertoError, match=next(iter(options))):
        ht.Store(tmp_path).prune(**options)


def test_prune_command(directory, capsys):
    def prune(*options):
        with pytest.raises(SystemExit, match="0"):
            main(["prune", "--project", str(directory), *options])
        return capsys.readouterr().out

    assert "Nothing was removed. --delete frees" in prune()
    assert [row["kind"] for row in json.loads(prune("--json"))] == ["run", "fit", "forecast"]
    assert "Removed" in prune("--delete")
    assert prune() == "There is nothing to prune.\n"


def test_a_running_backtest_blocks_pruning(directory):
    refused = []

    def on_progress(task, done, total):
        if task.startswith("backtest"):
            with pytest.raises(ht.HithertoError, match="when it has finished"):
                ht.Store(directory).prune(keep=1, delete=True)
            refused.append(done)

    ht.Store(directory, progress=on_progress).backtest("weekly")
    assert refused
