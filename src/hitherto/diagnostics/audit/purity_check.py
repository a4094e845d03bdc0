"""Detects Python models and udfs that read data other than their inputs, which bypasses point-in-time filtering."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np
import polars as pl

from hitherto.core import expressions, temp_files, times
from hitherto.datasets.plan import DatasetPlan
from hitherto.datasets.snapshots import CUTOFF
from hitherto.diagnostics.audit import closure_inspection
from hitherto.diagnostics.audit.comparison import find_differences
from hitherto.diagnostics.audit.findings import AuditMessage
from hitherto.diagnostics.audit.sampling import CutoffRangeSample
from hitherto.errors import prefix_errors
from hitherto.models.on_demand import extend_to_cutoffs
from hitherto.models.scheduled.evaluation import evaluate_ticks_unchunked
from hitherto.project.declarations.models import Model
from hitherto.project.declarations.udfs import Udf

_MAX_UDF_ROWS = 200  # from each sampled range of cutoffs


def check_purity(dataset_plan: DatasetPlan, cutoff_samples: Sequence[CutoffRangeSample]) -> Iterator[AuditMessage]:
    """Yields a finding for each impure model or udf. Each is inspected, and is run twice on `cutoff_samples`."""
    yield from _check_udfs(dataset_plan, cutoff_samples)
    cutoffs = [cutoff_sample.last_cutoff for cutoff_sample in cutoff_samples[::-2]]
    for model in dataset_plan.project.resolve_tables(dataset_plan.tables):
        if isinstance(model, Model) and model.function:
            with prefix_errors(model.title):
                with dataset_plan.project.enable_imports(model):
                    static_impurities = list(closure_inspection.find_impurities(model.function))
                impurities = list(
                    dict.fromkeys([*static_impurities, *_find_runtime_impurities(dataset_plan, model, cutoffs)])
                )
            if impurities:
                yield AuditMessage(
                    "side door",
                    model.name,
                    f"it {', and '.join(impurities)}. Such an input is the same at every tick or is not "
                    "reproducible, so it may leak future data. Declare it as a source and take it as a parameter, "
                    "take the time from as_of, and seed random generators.",
                )


def _check_udfs(dataset_plan: DatasetPlan, cutoff_samples: Sequence[CutoffRangeSample]) -> Iterator[AuditMessage]:
    steps = dataset_plan.retrieval.steps
    udfs: dict[str, Any] = {name: step.definition for name, step in steps.items() if isinstance(step.definition, Udf)}
    unstable_names = _find_unstable_udfs(dataset_plan, list(udfs), cutoff_samples) if udfs and cutoff_samples else []
    for name, udf in udfs.items():
        with udf.enable_imports():
            impurities = list(dict.fromkeys(closure_inspection.find_impurities(udf.function)))
        if name in unstable_names:
            impurities.append("gave other values when called again with the same rows, in reverse order")
        if impurities:
            yield AuditMessage(
                "side door",
                name,
                f"its function {', and '.join(impurities)}. Such an input is the same at every cutoff or is not "
                "reproducible, so it may leak future data. Declare it as a source and take a feature of it as a "
                "parameter, take the time from `cutoff`, and keep no state between calls.",
            )


def _find_unstable_udfs(
    dataset_plan: DatasetPlan, names: list[str], cutoff_samples: Sequence[CutoffRangeSample]
) -> list[str]:
    """Returns the udfs among `names` whose values depend on earlier calls, a clock or a random generator."""
    plan = dataset_plan.retrieval
    rows = pl.concat(cutoff_sample.spine_rows.tail(_MAX_UDF_ROWS) for cutoff_sample in cutoff_samples)
    values = dataset_plan.retriever.compute_steps(plan, rows, rows[CUTOFF].to_physical().to_numpy()).reverse()
    repeated = {name: expressions.evaluate(plan.steps[name].expression, values, dataset_plan.zone) for name in names}
    return [name for name in names if find_differences(values[name], repeated[name]).any()]


def _find_runtime_impurities(dataset_plan: DatasetPlan, model: Model, cutoffs: Sequence[int]) -> Iterator[str]:
    function = model.function
    assert model.every and function
    scans: list[str] = []

    @wraps(function)
    def record_scans(**inputs: Any) -> Any:
        result = function(**inputs)
        if isinstance(result, pl.LazyFrame):
            plan_scans = re.findall(r"(?m)^\s*\w+ SCAN \[.*", result.explain(optimized=False))
            # A large input is scanned from temporary files, which are not external data.
            scans.extend(scan for scan in plan_scans if temp_files.PREFIX not in scan)
        return result

    ticks = np.unique(times.floor_to_tick(np.array(cutoffs, np.int64), model.every, dataset_plan.zone))
    with (
        extend_to_cutoffs(dataset_plan.project, dataset_plan.reader, model.inputs, ticks) as reader,
        dataset_plan.project.track_mutations(model),
    ):
        # In the second run, state retained from a later tick can affect an earlier one.
        runs = [
            list(evaluate_ticks_unchunked(dataset_plan.project, reader, replace(model, function=record_scans), ticks))
            for _ in range(2)
        ]
    yield from (f"has a file in its query plan ({scan.strip()})" for scan in scans[:1])
    key = dataset_plan.reader.tables[model.name].key
    for tick, first, second in zip(ticks.tolist(), *runs, strict=True):
        if difference := _describe_difference(first, second, key):
            yield f"gave other {difference} when run twice at {times.to_datetime(tick, dataset_plan.zone)}"
            break


def _describe_difference(first: pl.DataFrame, second: pl.DataFrame, key: list[str]) -> str | None:
    if first.shape != second.shape or set(first.columns) != set(second.columns):
        return "rows"
    if not first.height:
        return None
    sort_columns = key or sorted(first.columns, key=lambda name: first.schema[name].is_float())
    first, second = first.sort(sort_columns), second.sort(sort_columns)
    return next(
        (f"values of '{column.name}'" for column in first if find_differences(column, second[column.name]).any()), None
    )
