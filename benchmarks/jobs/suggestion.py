"""How well suggested features predict periods after `until`, and how long a suggestion takes.

Each task's features are compared with hand-written ones and with Featuretools', on the same rows and estimator.
"""

import json
import os
import runpy
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import polars.selectors as cs
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import mean_absolute_error, roc_auc_score

import hitherto as ht
from benchmarks.jobs.commands import copy_flights_project
from benchmarks.jobs.deep_features import install_featuretools
from benchmarks.processes import HITHERTO_EXECUTABLE, REPOSITORY_ROOT, measure_process, run_process
from benchmarks.projects import clear_warehouse, write_tables
from benchmarks.results import Comparison

PEER_SCRIPT_PATH = REPOSITORY_ROOT / "benchmarks" / "peers" / "featuretools_synthesis.py"
RETAIL_PATH_VARIABLE = "ONLINE_RETAIL_PATH"  # a Parquet file of UCI's Online Retail, with its original column names
FLIGHTS_UNTIL = "2013-07-01"


@dataclass(frozen=True)
class Task:
    """A dataset with hand-written features, and the times at which its models are fitted."""

    name: str
    store: ht.Store
    dataset: ht.Dataset
    source_names: list[str]
    fit_times: list[str]  # the first is `until`
    label_features: tuple[str, ...] = ()  # those that the label reads, which every side gets


def create_flights_task(directory: Path) -> Task:
    copy_flights_project(directory, 1)
    dataset = runpy.run_path(str(directory / "features" / "delays.py"))["delays"]
    fit_times = [FLIGHTS_UNTIL, "2013-09-01", "2013-11-01"]
    return Task("flights", ht.Store(directory), dataset, ["flights", "weather_reports"], fit_times)


def create_churn_task(directory: Path) -> Task:
    """Will a customer who bought in the last 90 days buy nothing in the next 30?"""
    features = {"recency": ht.time_since(), "tenure": ht.time_since_first(), "country": ht.latest("Country")}
    for suffix, window in {"7d": "7d", "30d": "30d", "90d": "90d", "all": None}.items():
        features[f"invoices_{suffix}"] = ht.n_unique("InvoiceNo", window=window)
        features[f"spend_{suffix}"] = ht.sum("Quantity * UnitPrice", window=window)
        features[f"products_{suffix}"] = ht.n_unique("StockCode", window=window)
        features[f"returns_{suffix}"] = ht.count(window=window, where="Quantity < 0")
    path = Path(os.environ[RETAIL_PATH_VARIABLE]).resolve()
    times = {"event_time": "InvoiceDate", "known_at": "InvoiceDate"}
    grid = ht.Grid("lines", entity="CustomerID", every="1w", start="2011-03-07", end="2011-12-05", active_within="90d")
    dataset = ht.Dataset("churn", grid, features=["customer"], label=ht.Label(ht.count(window="30d"), then="value = 0"))
    store = ht.Store(directory)
    store.register(
        ht.Source("lines", read=path, where="CustomerID is not null", **times),
        ht.FeatureView("customer", "lines", entity="CustomerID", features=features),
        dataset,
    )
    return Task("churn", store, dataset, ["lines"], ["2011-08-01", "2011-09-01", "2011-10-01"])


def create_forecast_task(directory: Path) -> Task:
    """Runs the example notebook until it has declared its dataset."""
    os.environ["MPLBACKEND"] = "agg"
    notebook, variables = json.loads((REPOSITORY_ROOT / "examples" / "forecasting.ipynb").read_text()), {}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code" and "next_day" not in variables:
            exec("".join(cell["source"]), variables)
    shutil.copy(Path(variables["project_directory"].name, "pyproject.toml"), directory)
    store = ht.Store(directory)
    store.register([variables[name] for name in ("weather", "temp", "change", "fade", "calendar", "next_day")])
    fit_times = [variables["FIRST_FOLD"], "2013-09-01", "2013-11-01"]
    return Task("forecast", store, variables["next_day"], ["weather"], fit_times, ("temp.now",))


def score_inputs(inputs: pl.DataFrame, rows: pl.DataFrame, fit_times: list[str]) -> float:
    """Returns the mean over expanding folds of the AUC or, for a numeric label, of the mean absolute error."""
    is_binary = rows["label"].dtype == pl.Boolean
    estimator = HistGradientBoostingClassifier if is_binary else HistGradientBoostingRegressor
    inputs = inputs.with_columns(
        (cs.string() | cs.categorical() | cs.enum()).cast(pl.String).cast(pl.Categorical),
        (cs.numeric() | cs.boolean()).cast(pl.Float64).fill_nan(None).clip(-1e300, 1e300),
    )
    inputs = inputs.select(c for c in inputs if c.dtype == pl.Float64 or c.n_unique() < 255)  # the estimator's limit
    cutoffs, known_times = (rows[name].dt.replace_time_zone(None) for name in ("cutoff", "label_known_at"))
    starts, scores = pl.Series(fit_times).str.to_datetime(), []
    for start, end in zip(starts, [*starts[1:], cutoffs.dt.offset_by("1d").max()], strict=True):
        train, test = known_times < start, cutoffs.is_between(start, end, "left")
        columns = [column.name for column in inputs.filter(train) if column.count()]
        model = estimator(early_stopping=False, random_state=0)
        model.fit(inputs.filter(train)[columns], rows["label"].filter(train))
        test_inputs, labels = inputs.filter(test)[columns], rows["label"].filter(test)
        if is_binary:
            scores.append(roc_auc_score(labels, model.predict_proba(test_inputs)[:, 1]))
        else:
            scores.append(mean_absolute_error(labels, model.predict(test_inputs)))
    return float(np.mean(scores))


def read_labelled_rows(store: ht.Store, dataset: ht.Dataset) -> tuple[pl.DataFrame, list[str]]:
    """Returns the rows of the dataset's snapshot that have a label, and the names of its inputs."""
    store.register(dataset)
    snapshot = store.snapshot(dataset.name)
    return snapshot.to_polars().drop_nulls("label"), list(snapshot.inputs)


def run_featuretools(task: Task, rows: pl.DataFrame, directory: Path) -> pl.DataFrame:
    """Returns Featuretools' features for `rows`, and the inputs that every side gets."""
    tables = {name: task.store.sql(f"from {name}") for name in task.source_names} | {"rows": rows}
    write_tables(directory, {name: table.to_arrow() for name, table in tables.items()})
    run_process([install_featuretools(), "-P", PEER_SCRIPT_PATH, task.name], directory)
    features = pl.read_parquet(directory / "output.parquet")
    shared_columns = [*task.dataset.request, *(name.replace(".", "__") for name in task.label_features)]
    return features.with_columns(rows[name] for name in shared_columns)


def compare_features(task: Task, directory: Path) -> Iterator[Comparison]:
    store, dataset = task.store, task.dataset
    rows, written_inputs = read_labelled_rows(store, dataset)
    suggestion = store.suggest_features(dataset.name, until=task.fit_times[0])
    store.register(suggestion.declarations)
    suggested_dataset = replace(dataset, name="suggested", features=[*task.label_features, *suggestion.features])
    suggested_rows, suggested_inputs = read_labelled_rows(store, suggested_dataset)
    assert suggested_rows["label"].equals(rows["label"])
    score = score_inputs(suggested_rows[suggested_inputs], rows, task.fit_times)
    description = f"{task.name}, {len(suggested_inputs)} inputs"
    unit = "AUC" if rows["label"].dtype == pl.Boolean else "MAE"
    baselines = {"hand-written": rows[written_inputs], "Featuretools": run_featuretools(task, rows, directory)}
    for name, inputs in baselines.items():
        yield Comparison(description, score, f"{inputs.width} {name}", score_inputs(inputs, rows, task.fit_times), unit)


def measure_suggestion_quality(directory: Path, scale: float) -> Iterator[Comparison]:
    """Ignores `scale`. The churn task needs a file that the project does not ship."""
    task_creators = [create_flights_task, create_forecast_task]
    if RETAIL_PATH_VARIABLE in os.environ:
        task_creators.append(create_churn_task)
    for create_task in task_creators:
        task_directory = directory / create_task.__name__
        task_directory.mkdir()
        yield from compare_features(create_task(task_directory), task_directory)


def measure_suggestion_time(directory: Path, scale: float) -> Iterator[Comparison]:
    """Times whole processes on the built flights project. A backtest makes its snapshot first."""
    copy_flights_project(directory, scale)
    run_process([HITHERTO_EXECUTABLE, "build"], directory)

    def clear_results() -> None:
        clear_warehouse(directory, "snapshots")
        clear_warehouse(directory, "backtests")

    time_command = partial(measure_process, directory=directory, setup=clear_results, run_count=2)
    search = time_command([HITHERTO_EXECUTABLE, "suggest", "delays", "--until", FLIGHTS_UNTIL])
    backtest = time_command([HITHERTO_EXECUTABLE, "backtest", "monthly"])
    yield Comparison("`hitherto suggest` on the flights", search.seconds, "its snapshot and backtest", backtest.seconds)
