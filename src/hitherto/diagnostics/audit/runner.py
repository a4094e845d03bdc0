"""Runs every audit check on a dataset."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from hitherto.core.progress import Progress
from hitherto.datasets import snapshot_writer
from hitherto.datasets.plan import DatasetPlan
from hitherto.datasets.snapshots import Snapshot
from hitherto.diagnostics.audit import (
    always_sources,
    feature_statistics,
    late_arrivals,
    purity_check,
    sampling,
    target_leakage,
    truncation_check,
)
from hitherto.diagnostics.audit.findings import Audit, AuditMessage
from hitherto.errors import HithertoError, WarehouseError

if TYPE_CHECKING:
    from hitherto.backtest.context import BacktestContext

OpenBacktest = Callable[[], AbstractContextManager["BacktestContext"]]


def audit_dataset(
    dataset_plan: DatasetPlan, directory: Path, backtests: Mapping[str, OpenBacktest], progress: Progress
) -> Audit:
    """Returns the audit of a dataset. `backtests` maps the name of each backtest on it to a function that opens it."""
    reader = dataset_plan.reader
    dataset = dataset_plan.dataset
    snapshot, findings = _load_snapshot(dataset_plan, directory, progress)
    sources = dataset_plan.project.find_sources(dataset_plan.tables)
    sample = sampling.sample_rows(snapshot)
    cutoff_samples = sampling.sample_cutoff_ranges(dataset_plan, snapshot, sample)
    notes = [truncation_check.describe_coverage(dataset_plan, cutoff_samples)]

    def check_backtests() -> Iterable[AuditMessage]:
        for name, open_backtest in backtests.items():
            try:
                with open_backtest() as context:
                    yield from target_leakage.check_backtest(context, sample)
            except HithertoError as error:  # the other checks still run
                notes.append(AuditMessage("backtest", name, f"its scores were not checked: {error}"))

    checks: list[tuple[list[AuditMessage], Callable[[], Iterable[AuditMessage]]]] = [
        (findings, lambda: truncation_check.check_truncation(dataset_plan, cutoff_samples)),
        (findings, lambda: purity_check.check_purity(dataset_plan, cutoff_samples)),
        (findings, lambda: target_leakage.check_inputs(dataset_plan, sample)),
        (findings, check_backtests),
        (findings, lambda: (message for source in sources for message in late_arrivals.check_arrivals(reader, source))),
        (findings, lambda: always_sources.check_always_sources(dataset_plan.project, reader, sources)),
        (notes, lambda: feature_statistics.describe_inputs(dataset_plan, sample, cutoff_samples)),
        (notes, lambda: (message for source in sources for message in late_arrivals.describe_source(reader, source))),
    ]
    task = f"audit {dataset.name}"
    for completed, (messages, check) in enumerate(checks):
        progress(task, completed, len(checks))
        messages += check()
    progress(task, len(checks), len(checks))
    return Audit.from_messages(findings, notes, dataset.accept)


def _load_snapshot(
    dataset_plan: DatasetPlan, directory: Path, progress: Progress
) -> tuple[Snapshot, list[AuditMessage]]:
    """Returns the snapshot, and a finding if its files were modified. The truncation check then locates the changes."""
    try:
        return snapshot_writer.get_or_write_snapshot(dataset_plan, directory, progress), []
    except WarehouseError as error:
        name = dataset_plan.dataset.name
        artifact = snapshot_writer.get_artifact(name, dataset_plan.compute_identity(), directory)
        if not artifact.exists():
            raise
        return Snapshot(artifact.skip_verification(), artifact.read_manifest()), [
            AuditMessage("proof", name, str(error))
        ]
