"""Proposes the candidates of a forecast: lags chosen by partial autocorrelation, seasonal lags and the calendar."""

import numpy as np
import polars as pl
from scipy.linalg import solve_toeplitz

from hitherto.core import history, times
from hitherto.core.sql_quoting import format_timestamp_sql, quote_identifiers
from hitherto.core.times import DAY, Duration
from hitherto.project.declarations.features import Feature
from hitherto.storage.reader import WarehouseReader
from hitherto.suggestion.candidates import Candidate, JoinPath
from hitherto.suggestion.profiles import ColumnKind, format_identifier
from hitherto.suggestion.proposals import CandidateList
from hitherto.suggestion.time_scales import WEEK_ALIGNED_YEAR, TimeScale

_MAX_SERIES_ROWS = 200_000
_MAX_LAG = 200  # steps
_LAG_COUNT = 8
_MAX_WEEKLY_RATIO = 0.95  # of mean squared differences
_DAY, _WEEK, _YEAR = Duration(days=1), Duration(days=7), Duration(months=12)
# Each season, and the numbers of its past periods to average over.
_SEASONS = {_DAY: (1, 3, 7), _WEEK: (1, 4), WEEK_ALIGNED_YEAR: (1,), _YEAR: (1, 3)}
# Each calendar part, and the period with which it repeats.
_CALENDAR_PARTS = {"hour": _DAY, "isodow": _WEEK, "day": Duration(months=1), "month": _YEAR, "dayofyear": _YEAR}


def propose_calendar(candidates: CandidateList, scale: TimeScale, cutoff_span: int) -> None:
    """Adds the calendar parts of the target time whose period fits in `cutoff_span`, and the time until it."""
    time = format_identifier(scale.target_column or "cutoff")
    for part, period in _CALENDAR_PARTS.items():
        if period.nominal_micros <= cutoff_span:
            candidates.add_derived(0, "weekday" if part == "isodow" else part, f"{part}({time})")
    if scale.target_column:
        candidates.add_derived(0, "cutoff_hour", "hour(cutoff)")
        candidates.add_derived(0, "hours_ahead", _build_hours_ahead(scale.target_column))
        for function in ("sin", "cos"):
            target, now = (f"{function}(hour({name}) * pi() / 12)" for name in (time, "cutoff"))
            candidates.add_derived(1, f"hour_{function}", target)
            candidates.add_derived(1, f"hour_{function}_change", f"{target} - {now}")


def propose_lags(
    candidates: CandidateList, path: JoinPath, lead: Feature, scale: TimeScale, reader: WarehouseReader, until: int
) -> None:
    """Adds lags of the series that the label `lead` reads, counted back from the time that it reads."""
    column = path.table.columns.get(lead.x) if isinstance(lead.x, str) else None
    if column is None or column.kind != ColumnKind.NUMBER or lead.offset is None:
        return
    if isinstance(lead.at, pl.Expr) or isinstance(lead.where, pl.Expr):
        return  # a Polars expression has no source code to write
    step, deviations = _read_series(reader, path, column.name, until)
    if step is None:
        return
    proposer = _LagProposer(candidates, path, column.name, lead, scale)
    for lag in _choose_lags(deviations):
        proposer.propose_step_lag(step, lag)
    for season, period_counts in _SEASONS.items():
        if season.nominal_micros > step.nominal_micros and (season != _WEEK or _has_weekly_cycle(deviations, step)):
            for period_count in period_counts:
                proposer.propose_season(season, period_count)


class _LagProposer:
    """Adds earlier values of the series `column`, and their differences from its latest value."""

    def __init__(self, candidates: CandidateList, path: JoinPath, column: str, lead: Feature, scale: TimeScale) -> None:
        self._candidates, self._path, self._column, self._lead, self._scale = candidates, path, column, lead, scale
        self._latest = self._add_feature(-1, "last", "latest")

    def propose_step_lag(self, step: Duration, lag: int) -> None:
        """Adds the value `lag` steps before the target time, and the change over the last `lag` rows."""
        self._add_lag(step * lag)
        earlier = self._add_feature(0, f"{lag}_before_last", "latest", skip=lag)
        self._add_derived(f"difference_{lag}", "{0} - {1}", self._latest, earlier)

    def propose_season(self, season: Duration, period_count: int) -> None:
        """Adds what the series did at the same point of each of the last `period_count` seasons."""
        span = season * period_count
        distances = [season * periods for periods in range(1, period_count + 1)]
        lags = {distance: lag for distance in distances if (lag := self._add_lag(distance))}
        if span not in lags:
            return
        name = f"lag_{span}" if period_count == 1 else f"seasonal_mean_{span}"
        lag_mean = _build_mean([f"{{{index}}}" for index in range(len(lags))])
        if period_count > 1:
            self._add_derived(name, lag_mean, *lags.values())
        self._propose_gap(name, lag_mean, *lags.values())
        self._propose_gap(f"mean_{span}", "{0}", self._add_feature(0, "mean", "mean", window=str(span)))

        # How much the series changed from the cutoff to the target time in those seasons.
        starts = [self._add_feature(0, f"last_{distance}_ago", "latest", at=str(-distance)) for distance in lags]
        change = _build_mean([f"{{{index}}} - {{{index + len(lags)}}}" for index in range(len(lags))])
        self._add_derived(f"seasonal_change_{span}", change, *lags.values(), *starts)
        forecast = f"{{{2 * len(lags)}}} + {change}"
        self._add_derived(f"seasonal_forecast_{span}", forecast, *lags.values(), *starts, self._latest)
        self._propose_gap(f"usual_level_{span}", lag_mean, *starts)

    def _propose_gap(self, name: str, template: str, *inputs: Candidate) -> None:
        """Adds `template` minus the latest value. A series closes more of that gap the further ahead the target is."""
        gap = f"{template} - {{{len(inputs)}}}"
        self._add_derived(f"{name}_minus_last", gap, *inputs, self._latest)
        if self._scale.target_column:
            hours = _build_hours_ahead(self._scale.target_column).replace("{", "{{").replace("}", "}}")
            self._add_derived(f"{name}_minus_last_times_hours", f"({gap}) * {hours}", *inputs, self._latest)

    def _add_lag(self, distance: Duration) -> Candidate | None:
        """Adds the value at `distance` before the target time, unless that is after the anchor or before the data."""
        assert self._lead.offset is not None
        before_anchor = distance + -self._lead.offset
        if min(before_anchor.months, before_anchor.days, before_anchor.micros) < 0:
            before_anchor = Duration(micros=before_anchor.nominal_micros)
        if before_anchor.nominal_micros < 0 or distance.nominal_micros > self._path.table.time_span:
            return None
        at = None if self._lead.at is None else str(self._lead.at)
        return self._add_feature(-1, f"lag_{distance}", "lag", str(before_anchor), at=at)

    def _add_feature(self, priority: int, name: str, function: str, *arguments: str, **options: object) -> Candidate:
        name, where = f"{self._column}_{name}", self._lead.where
        add_feature = self._candidates.add_feature
        return add_feature(self._path, priority, name, function, self._column, *arguments, **options, where=where)

    def _add_derived(self, name: str, template: str, *inputs: Candidate) -> None:
        self._candidates.add_derived(0, f"{self._column}_{name}", template, *inputs)


def _build_hours_ahead(target_column: str) -> str:
    return f"date_diff('minute', cutoff, {format_identifier(target_column)}::timestamptz) / 60"


def _build_mean(terms: list[str]) -> str:
    """Returns SQL for the mean of those `terms` that are not null."""
    return terms[0] if len(terms) == 1 else f"list_avg([{', '.join(terms)}])"


def _read_series(
    reader: WarehouseReader, path: JoinPath, column: str, until: int
) -> tuple[Duration | None, np.ndarray]:
    """Returns the usual step between event times, and the entities' standardized values one after another."""
    table = path.table.metadata
    assert table.event_time
    rows = reader.fetch_frame(f"""
        select hash(0, {quote_identifiers(path.entity) or 0}) as entity,
            {quote_identifiers([table.event_time])} as time, {quote_identifiers([column])}::double as value
        from {table.versions_view} where {history.build_visibility_sql(format_timestamp_sql(until))}
        order by 1, 2 desc, 3 limit {_MAX_SERIES_ROWS}
    """)
    rows = rows.with_columns(times.to_instants(rows["time"], reader.zone).alias("time"))
    rows = rows.filter(pl.col("value").is_finite())
    steps = rows.select(-pl.col("time").diff().over("entity")).to_series()
    steps = steps.filter(steps > 0)
    if steps.is_empty():
        return None, np.empty(0)
    value = pl.col("value")
    deviations = rows.select(((value - value.mean()) / value.std()).over("entity").fill_nan(0).fill_null(0))
    return _convert_step(int(np.median(steps))), deviations.to_series().to_numpy()


def _convert_step(micros: int) -> Duration:
    """Returns calendar units where they fit, so that lags still match across months and daylight saving time."""
    days = round(micros / DAY)
    if days >= 28 and abs(days - 30.44 * round(days / 30.44)) <= 1.5:
        return Duration(months=round(days / 30.44))
    return Duration(days=days) if days and micros % DAY == 0 else Duration(micros=micros)


def _has_weekly_cycle(deviations: np.ndarray, step: Duration) -> bool:
    """Returns whether values 7 days apart are more alike than those 6 and 8 days apart."""
    lags = [round(days * DAY / step.nominal_micros) for days in (6, 7, 8)]
    if lags[-1] >= len(deviations):
        return False
    six, seven, eight = (np.square(deviations[lag:] - deviations[:-lag]).mean() for lag in lags)
    return bool(seven < _MAX_WEEKLY_RATIO * (six + eight) / 2)


def _choose_lags(deviations: np.ndarray) -> list[int]:
    """Returns lag 1, and the lags with the largest significant partial autocorrelations, ascending."""
    max_lag = min(_MAX_LAG, len(deviations) // 3)
    covariances = np.array(
        [(deviations[lag:] * deviations[: len(deviations) - lag]).sum() for lag in range(max_lag + 1)]
    )
    if not covariances[0] > 0:
        return [1]
    strengths = {
        lag: abs(solve_toeplitz(covariances[:lag], covariances[1 : lag + 1])[-1]) for lag in range(1, max_lag + 1)
    }
    significant = [lag for lag, strength in strengths.items() if strength > 2 / np.sqrt(len(deviations))]
    return sorted({1, *sorted(significant, key=lambda lag: -strengths[lag])[:_LAG_COUNT]})
