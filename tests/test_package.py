"""The names that the package exports, and the libraries that importing it loads."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from helpers import write_files

import hitherto as ht

pytestmark = pytest.mark.slow

PUBLIC = {
    *("HithertoError", "ClusterError", "DataError", "DeclarationError", "NotFoundError", "WarehouseError"),
    *("Store", "Source", "ALWAYS", "ON_LOAD", "FeatureView", "Derived", "Use"),
    *("ON_COMMIT", "DeltaTable", "IcebergTable", "DatabaseTable", "KafkaTopic", "Parent"),
    *("last_n", "top_n", "trend", "time_since_first", "udf"),
    *("latest", "lag", "lead", "time_since", "count", "sum", "mean", "min", "max", "std", "n_unique", "quantile"),
    *("mode", "model", "first", "last", "ewm", "agg"),
    *("Dataset", "Grid", "Label", "Backtest", "Expanding", "Sliding"),
}


def test_the_public_api_is_pinned():
    assert set(ht.__all__) == PUBLIC
    assert [name for name in PUBLIC if not hasattr(ht, name)] == []


@pytest.mark.parametrize(
    "code", ["import hitherto", "from hitherto.cli import main; main(['--help'])"], ids=["import", "help"]
)
def test_starting_loads_neither_numba_nor_scikit_learn(code):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    loaded = subprocess.run([sys.executable, "-c", f"{report}\n{code}"], capture_output=True, text=True, check=True)
    assert {"hitherto", "numba", "sklearn"} & set(loaded.stderr.split()) == {"hitherto"}


@pytest.mark.parametrize("row_count", [100, 20_000], ids=["sorted in memory", "stored index"])
def test_a_first_request_does_not_load_arrow_compute(tmp_path, row_count):
    declarations = """if True:
        import hitherto as ht
        facts = ht.Source("facts", read="facts.parquet", event_time="at", known_at="at")
        view = ht.FeatureView("view", source="facts", entity="id", features={"x": ht.latest("id"), "n": ht.count()})
    """
    write_files(tmp_path, {"features/facts.py": declarations})
    rows = pl.select(id=pl.int_range(row_count) % 7, at=pl.from_epoch(pl.int_range(row_count)))
    rows.write_parquet(tmp_path / "facts.parquet")
    ht.Store(tmp_path).build()
    script = """if True:
        import sys, polars as pl, hitherto as ht
        ht.Store(".").features(pl.read_parquet("facts.parquet"), "view", cutoff="at")
        print("pyarrow.compute" in sys.modules)
    """
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert process.stdout == "False\n"


def test_a_read_only_install_compiles_once_and_says_so(tmp_path):
    """A file has the path of the cache directory, since permissions do not restrict root."""
    ignored = shutil.ignore_patterns("__pycache__")
    installed = shutil.copytree(Path(ht.__file__).parent, tmp_path / "site" / "hitherto", ignore=ignored)
    (installed / "engine" / "kernels" / "__pycache__").touch()
    script = """if True:
        import sys, datetime as dt, polars as pl, hitherto as ht
        rows = pl.DataFrame({"x": [1, 2], "at": [dt.datetime(2024, 1, day, 12) for day in (1, 2)]})
        store = ht.Store(".")
        store.register(
            ht.Source("facts", read=rows, event_time="at", known_at="at"),
            ht.FeatureView("view", source="facts", features={"x": getattr(ht, sys.argv[1])("x")}),
        )
        store.build()
        print(store.features(rows, ["view"], cutoff="at")["view__x"].to_list())
    """
    environment = os.environ | {"PYTHONPATH": str(installed.parent), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment.pop("NUMBA_CACHE_DIR", None)
    for feature, notice_count in [("latest", 1), ("latest", 0), ("mode", 1), ("mode", 0)]:
        process = subprocess.run(
            [sys.executable, "-c", script, feature], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert (process.stdout, process.stderr.count("compiling")) == ("[None, 1]\n", notice_count), process.stderr
