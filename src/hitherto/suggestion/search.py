"""The steps of a feature search, in order: sample, profile, walk, propose, compute and select."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import time
from typing import Any

import numpy as np
import polars as pl

from hitherto.core import times
from hitherto.core.progress import Progress
from hitherto.datasets.plan import DatasetPlan
from hitherto.errors import DeclarationError, prefix_errors
from hitherto.models.on_demand import extend_to_cutoffs
from hitherto.project.declarations.base import Declaration, parse_duration_option, parse_names
from hitherto.project.declarations.features import Feature
from hitherto.storage.reader import WarehouseReader
from hitherto.suggestion import paths, samples, screening, series
from hitherto.suggestion.budget import Budget
from hitherto.suggestion.candidates import Candidate, JoinPath, create_name, reserve_name
from hitherto.suggestion.computation import CandidateComputer
from hitherto.suggestion.profiles import profile_table
from hitherto.suggestion.proposals import CandidateList, PathProposer
from hitherto.suggestion.result import Suggestion
from hitherto.suggestion.samples import Sample
from hitherto.suggestion.screening import Bins
from hitherto.suggestion.selection import Selection, Selector
from hitherto.suggestion.time_scales import measure_time_scale
from hitherto.suggestion.validation import Validator

_BYTES_PER_VALUE = 16  # an estimate, with the sorted copy
_RANKING_SCHEMA = {
    "feature": pl.String,
    "score": pl.Float64,
    "kept": pl.Boolean,
    "univariate_score": pl.Float64,
    "definition": pl.String,
    "reason": pl.String,
}


@dataclass(frozen=True)
class SearchOptions:
    """The validated arguments of `Store.suggest_features`."""

    until: int
    entities: list[tuple[str, ...]] | None
    max_features: int
    budget: Budget

    @classmethod
    def parse(cls, zone: str, until: Any, entities: Any, max_features: Any, time_budget: Any) -> "SearchOptions":
        """Raises a DeclarationError if an argument is invalid."""
        if until is None:
            raise DeclarationError(
                "until= is required. The search reads only what was known before it, and a backtest of the suggested "
                "features starts there. Use a time such as '2024-07-01'."
            )
        with prefix_errors("until="):
            timestamp = times.parse_timestamp(until, zone)
        if isinstance(max_features, bool) or not isinstance(max_features, int) or max_features < 1:
            raise DeclarationError(f"max_features= is {max_features!r}. Use an integer of 1 or more.")
        if entities is not None:
            items = entities if isinstance(entities, list | tuple) else [entities]
            entities = [entity for item in items if (entity := parse_names(item, "entities"))]
        if type(time_budget) in (int, float) and 0 < time_budget < float("inf"):
            return cls(timestamp, entities, max_features, Budget(time_budget))
        duration = parse_duration_option(time_budget, "time_budget")
        if duration is None:
            raise DeclarationError("time_budget= is None. Use seconds, or a duration such as '2m'.")
        return cls(timestamp, entities, max_features, Budget(duration.nominal_micros / times.SECOND))


def suggest_features(plan: DatasetPlan, options: SearchOptions, progress: Progress) -> Suggestion:
    """Returns the features that help to predict the label of `plan`. All of the project's tables must be built."""
    project, until, budget = plan.project, options.until, options.budget
    with prefix_errors(plan.dataset.title):
        if plan.label is None:
            raise DeclarationError("it has no label to find features for. Give it label=.")
        with prefix_errors("entities="):
            entities = samples.resolve_entities(plan, options.entities)
        sample = samples.draw_sample(plan, entities, until, budget.sample_row_count)
        validator = Validator(sample)
    table_names = paths.list_walkable_tables(project, plan.reader)
    with extend_to_cutoffs(project, plan.reader, table_names, np.unique(sample.cutoffs)) as reader:
        candidates = _propose_candidates(plan, reader, table_names, entities, sample, until)
        table_rows = {c.path: _estimate_read_rows(c.path, sample) for c in candidates if c.path}
        fitting = [c for c in candidates if not c.path or _fits_in_memory(c.path, table_rows[c.path], reader)]
        affordable = budget.select_affordable(fitting, sample.rows.height, table_rows)
        columns = _compute_columns(reader, sample, until, [c for c in candidates if c in affordable], progress)
    request_columns = [screening.bin_values(sample.rows[name]) for name in plan.dataset.request]
    selector = Selector(validator, request_columns, budget.tree_count, plan.context.threads)
    selection = selector.select_features(columns, options.max_features, progress)
    ranking = _build_ranking(candidates, affordable, selection)
    scores = {candidate: selection.scores.get(candidate, 0.0) for candidate in selection.kept}
    return Suggestion(ranking, scores, plan.dataset.name, _format_until(until, plan.zone), project.root)


def _propose_candidates(
    plan: DatasetPlan,
    reader: WarehouseReader,
    table_names: Sequence[str],
    entities: Sequence[Sequence[str]],
    sample: Sample,
    until: int,
) -> list[Candidate]:
    label = plan.dataset.label
    assert label is not None and plan.label is not None
    tables = [profile for name in table_names if (profile := profile_table(reader, reader.tables[name], until))]
    # The views of an earlier suggestion keep their names, so that a new one replaces them.
    declarations = plan.project.list_declarations(Declaration)
    used_names = {item.name.lower() for item in declarations if getattr(item, "selected_until", None) is None}
    candidates = CandidateList(reserve_name(create_name(plan.dataset.name, "derived"), used_names))
    finder = paths.PathFinder(tables, plan.dataset.name, used_names)
    scale = measure_time_scale(plan, sample)
    series.propose_calendar(candidates, scale, int(np.ptp(sample.cutoffs)))
    for path in finder.find_paths(plan.spine.table.name, entities, sample.rows.schema):
        proposer = PathProposer(candidates, path, scale, has_entities=bool(entities))
        if path.table.name == plan.label.table.name:
            proposer.propose_past_labels(label)
            is_label_series = not path.link and set(path.on.values()) == set(plan.label.join_columns)
            if is_label_series and isinstance(label.value, Feature) and label.value.function == "lead":
                series.propose_lags(candidates, path, label.value, scale, reader, until)
        proposer.propose_features()
    return list(candidates)


def _estimate_read_rows(path: JoinPath, sample: Sample) -> int:
    """Returns about how many of the table's rows belong to the sample's entities."""
    entity_count = max((path.table.columns[name].distinct_count for name in path.entity), default=1)
    return int(path.table.row_count * min(sample.rows.height / entity_count, 1))


def _fits_in_memory(path: JoinPath, row_count: int, reader: WarehouseReader) -> bool:
    return row_count * (len(path.table.columns) + 3) * _BYTES_PER_VALUE <= reader.context.memory.index_bytes


def _compute_columns(
    reader: WarehouseReader, sample: Sample, until: int, candidates: Sequence[Candidate], progress: Progress
) -> dict[Candidate, Bins]:
    computer = CandidateComputer(reader, sample, until, candidates)
    columns: dict[Candidate, Bins] = {}
    for done, path in enumerate(computer.groups):
        progress("computing candidates", done, len(computer.groups))
        columns |= {candidate: screening.bin_values(values) for candidate, values in computer.compute_group(path)}
    progress("computing candidates", len(computer.groups), len(computer.groups))
    return {candidate: columns[candidate] for candidate in candidates if candidate in columns}


def _build_ranking(
    candidates: Sequence[Candidate], affordable: Collection[Candidate], selection: Selection
) -> pl.DataFrame:
    def get_reason(candidate: Candidate) -> str | None:
        if candidate in selection.kept:
            return None
        if candidate not in affordable:
            return "over the time or memory budget"
        return selection.reasons.get(candidate, "cannot be computed")

    rows = [
        (
            candidate.column,
            selection.scores.get(candidate, 0.0),
            candidate in selection.kept,
            selection.univariate_scores.get(candidate),
            str(candidate.definition),
            get_reason(candidate),
        )
        for candidate in dict.fromkeys([*candidates, *selection.kept])
    ]
    ranking = pl.DataFrame(rows, schema=_RANKING_SCHEMA, orient="row")
    return ranking.sort("kept", "score", "univariate_score", descending=True, nulls_last=True, maintain_order=True)


def _format_until(until: int, zone: str) -> str:
    timestamp = times.to_datetime(until, zone)
    return timestamp.date().isoformat() if timestamp.time() == time.min else timestamp.isoformat(" ")
