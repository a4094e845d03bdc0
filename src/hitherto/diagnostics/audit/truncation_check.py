"""Verifies point-in-time correctness: features recomputed from truncated sources must equal the snapshot's."""

from collections.abc import Iterator, Sequence

import polars as pl

from hitherto.core import times
from hitherto.core.history import FOREVER, KNOWN_AT, KNOWN_UNTIL
from hitherto.core.sql_quoting import format_timestamp_sql
from hitherto.datasets.grid_spine import GridSpine
from hitherto.datasets.plan import DatasetPlan
from hitherto.datasets.snapshots import CUTOFF
from hitherto.diagnostics.audit.comparison import find_differences
from hitherto.diagnostics.audit.findings import AuditMessage
from hitherto.diagnostics.audit.sampling import CutoffRangeSample
from hitherto.project.declarations.datasets import Grid
from hitherto.retrieval.retriever import Retriever
from hitherto.storage.overlay import Overlay

_ADVICE = (
    "If it comes from a Python model or udf, make that read only its inputs. Otherwise the stored data is damaged or "
    "Hitherto is at fault: delete the snapshot, audit again, and report the finding if it stays."
)


def check_truncation(dataset_plan: DatasetPlan, cutoff_samples: Sequence[CutoffRangeSample]) -> list[AuditMessage]:
    """Returns at most one finding for each feature: that of the earliest sample in which it differs."""
    findings: dict[str, AuditMessage] = {}
    for cutoff_sample in cutoff_samples:
        for finding in _recompute_and_compare(dataset_plan, cutoff_sample):
            findings.setdefault(finding.subject, finding)
    return list(findings.values())


def describe_coverage(dataset_plan: DatasetPlan, cutoff_samples: Sequence[CutoffRangeSample]) -> AuditMessage:
    truncation_times = ", ".join(
        f"{times.to_datetime(cutoff_sample.last_cutoff, dataset_plan.zone):%F %R}" for cutoff_sample in cutoff_samples
    )
    row_count = sum(cutoff_sample.snapshot_rows.height for cutoff_sample in cutoff_samples)
    text = (
        f"{row_count:,} rows were rebuilt from sources cut at {truncation_times}."
        if row_count
        else "it has no rows to rebuild."
    )
    return AuditMessage("proof", dataset_plan.dataset.name, text)


def _recompute_and_compare(dataset_plan: DatasetPlan, cutoff_sample: CutoffRangeSample) -> Iterator[AuditMessage]:
    dataset = dataset_plan.dataset
    truncated_at = format_timestamp_sql(cutoff_sample.last_cutoff)
    spine_rows = cutoff_sample.spine_rows
    snapshot_rows = cutoff_sample.snapshot_rows
    last_cutoff = times.to_datetime(cutoff_sample.last_cutoff, dataset_plan.zone)
    condition = f"with the sources cut at {last_cutoff} and the models rebuilt"
    grid = dataset.spine if isinstance(dataset.spine, Grid) else None
    tables = list(dataset_plan.retrieval.tables)
    if grid:
        tables.append(grid.source)
    with Overlay(dataset_plan.reader) as overlay:
        for source in dataset_plan.project.find_sources(tables):
            # Deliberately independent of the visibility rule in core.history, which is under test.
            overlay.replace_history(
                source.name,
                f"""select * replace (if({KNOWN_UNTIL} < {truncated_at}, {KNOWN_UNTIL}, {FOREVER}) as {KNOWN_UNTIL})
                from {overlay.tables[source.name].versions_view} where {KNOWN_AT} < {truncated_at}""",
            )
        retriever = Retriever(dataset_plan.project, overlay)
        cutoff_range = (cutoff_sample.first_cutoff, cutoff_sample.last_cutoff + 1)
        grid_matches = not grid or GridSpine(retriever, grid).get_rows(*cutoff_range).equals(
            dataset_plan.spine.get_rows(*cutoff_range)
        )
        if not grid_matches or spine_rows.height != snapshot_rows.height:
            yield AuditMessage("proof", dataset.name, f"{condition}, it has other rows than the snapshot. {_ADVICE}")
        if spine_rows.height != snapshot_rows.height or not dataset_plan.retrieval.outputs:
            return
        recomputed = retriever.compute_features(
            dataset_plan.retrieval, spine_rows, spine_rows[CUTOFF].to_physical().to_numpy()
        )
    for column in recomputed:
        mismatches = find_differences(snapshot_rows[column.name], column).arg_true()
        if len(mismatches):
            row_key = (
                snapshot_rows[mismatches[-1]]
                .select(pl.col(*dataset_plan.spine.key, CUTOFF).cast(pl.String))
                .row(0, named=True)
            )
            yield AuditMessage(
                "proof",
                column.name,
                f"{condition}, {len(mismatches):,} of {len(column):,} rows differ. For {row_key} the snapshot has "
                f"{snapshot_rows[column.name][mismatches[-1]]!r}, and what was known gives "
                f"{column[mismatches[-1]]!r}. {_ADVICE}",
            )
