"""The labelled rows that a search runs on: a sample of those that were known before `until`."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from hitherto.core import expressions, history, times
from hitherto.core.history import KNOWN_AT, KNOWN_UNTIL
from hitherto.core.sql_quoting import format_timestamp_sql
from hitherto.core.times import Instants
from hitherto.datasets.grid_spine import GridSpine
from hitherto.datasets.plan import DatasetPlan
from hitherto.datasets.snapshots import CUTOFF, LABEL, ROW
from hitherto.errors import DataError, create_not_found_error
from hitherto.suggestion.profiles import has_key_name

_MIN_LABEL_COUNT = 20


@dataclass(frozen=True)
class Sample:
    """Spine rows in order of cutoff, with their labels as known at `until`."""

    rows: pl.DataFrame
    labels: pl.Series
    finish_times: Instants  # when each label was first known

    @property
    def cutoffs(self) -> Instants:
        """Each row's cutoff."""
        return self.rows[CUTOFF].to_physical().to_numpy()


def resolve_entities(plan: DatasetPlan, requested: list[tuple[str, ...]] | None) -> list[tuple[str, ...]]:
    """Returns the spine's columns to walk from. A Grid's composite entity is walked whole, and by each column."""
    spine = plan.spine
    if requested is None:
        names = spine.entity if isinstance(spine, GridSpine) else _list_default_keys(plan)
        requested = [(name,) for name in names]
    entities = []
    for entity in requested:
        for name in entity:
            if not expressions.resolve_column_name(name, plan.spine_columns):
                raise create_not_found_error("spine column", name, plan.spine_columns)
        entities.append(tuple(expressions.resolve_column_name(name, plan.spine_columns) or name for name in entity))
    if isinstance(spine, GridSpine) and spine.entity and all((name,) in entities for name in spine.entity):
        entities.insert(0, tuple(spine.entity))
    return list(dict.fromkeys(entities))


def draw_sample(plan: DatasetPlan, entities: list[tuple[str, ...]], until: int, max_rows: int) -> Sample:
    """Returns up to `max_rows` rows. Raises a DataError if too few labels were known before `until`."""
    if not isinstance(plan.spine, GridSpine):
        event_time = [name for name in plan.spine_columns if name == plan.spine.table.event_time]
        plan.spine.require_columns(plan.dataset.request, [*event_time, *(name for key in entities for name in key)])
    rows = plan.compute_rows(until=until)
    if KNOWN_AT in rows.columns:  # a fact may be recorded after its cutoff
        rows = rows.filter(pl.col(KNOWN_AT).to_physical() < until)
    versions = plan.compute_label_versions(rows).with_columns(pl.col(KNOWN_AT, KNOWN_UNTIL).to_physical())
    labels = (
        versions.with_columns(finish_time=pl.col(KNOWN_AT).min().over(ROW))
        .filter(history.is_visible(pl.col(KNOWN_AT), pl.col(KNOWN_UNTIL), until))
        .filter(pl.col("finish_time") <= _find_last_known_time(plan, until))
        .sort(ROW)
    )
    if labels[LABEL].dtype.is_float():
        labels = labels.filter(pl.col(LABEL).is_finite())
    if labels.height < _MIN_LABEL_COUNT or labels[LABEL].n_unique() < 2:
        raise DataError(
            f"{labels.height:,} labels with {labels[LABEL].n_unique()} distinct values were known before "
            f"until={times.to_datetime(until, plan.zone)}, and a search needs {_MIN_LABEL_COUNT} with 2 distinct "
            "values. Use a later until=."
        )
    labels = labels[np.random.default_rng(0).permutation(labels.height)]
    if not is_quantity(labels[LABEL]):  # take from each class in turn, so that a rare one keeps its rows
        labels = labels.sort(pl.int_range(pl.len()).over(LABEL), maintain_order=True)
    labels = labels.head(max_rows).sort(ROW)
    return Sample(rows[labels[ROW]], labels[LABEL], labels["finish_time"].to_numpy())


def is_quantity(labels: pl.Series) -> bool:
    """Returns whether `labels` are a regression target, as opposed to classes."""
    return (labels.dtype.is_numeric() or labels.dtype.is_temporal()) and labels.n_unique() > 2


def _list_default_keys(plan: DatasetPlan) -> list[str]:
    """Returns a table spine's join columns, identifiers and text request columns, unless they arrive late."""
    table = plan.spine.table
    label_inputs = plan.label.expression_columns if plan.label else []
    names = [*plan.join_columns, *filter(has_key_name, plan.spine_columns)]
    names += [name for name in (*plan.dataset.request, *table.key) if table.columns[name] == "VARCHAR"]
    return [name for name in dict.fromkeys(names) if name not in table.late_columns and name not in label_inputs]


def _find_last_known_time(plan: DatasetPlan, until: int) -> int:
    """Returns the last change to the label's table before `until`. Only later rows can settle a label after it."""
    assert plan.label is not None
    if plan.label.table.horizon == times.BEGINNING:
        return until
    latest_times = [
        f"max(epoch_us({column})) filter ({column} < {format_timestamp_sql(until)})"
        for column in (KNOWN_AT, KNOWN_UNTIL)
    ]
    query = f"select greatest({', '.join(latest_times)}, {times.BEGINNING}) from {plan.label.table.versions_view}"
    return plan.reader.fetch_scalar(query)
