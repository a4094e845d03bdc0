"""Proposes the candidates of each join path. A priority of 0 is for those that are most often useful."""

from collections.abc import Iterator, Mapping
from typing import Any

from hitherto.core import expressions
from hitherto.core.sql_quoting import quote_literal
from hitherto.core.times import Duration
from hitherto.project.declarations.datasets import Label
from hitherto.project.declarations.features import Feature
from hitherto.suggestion.candidates import Call, Candidate, JoinPath, create_name, reserve_name
from hitherto.suggestion.paths import has_one_row_per_entity, strip_key_suffix
from hitherto.suggestion.profiles import ColumnKind, ColumnProfile, format_identifier
from hitherto.suggestion.time_scales import WEEK_ALIGNED_YEAR, TimeScale

# Window lengths in label horizons, with the priority that each adds.
_WINDOW_PRIORITIES = {4: 0, 1: 0, 16: 1, 0.25: 2, 64: 2}
_HALF_LIFE_PRIORITIES: dict[float, int] = {4: 0, 1: 1, 16: 1}
_ROW_COUNT_PRIORITIES = {10: 1, 3: 1, 30: 2}
_PERIODS = {"week": Duration(days=7), "month": Duration(months=1)}
_SECOND_HOP_PRIORITY = 1
_WHOLE_TABLE_PRIORITY = 2
_PAST_LABEL_COUNT = 4
_REPEATABLE_LABEL_FUNCTIONS = "count", "sum", "mean", "min", "max", "std", "n_unique"


class CandidateList:
    """Collects candidates, with distinct names and definitions in each view."""

    def __init__(self, derived_view: str) -> None:
        self._derived_view = derived_view
        self._candidates: dict[tuple[str, str], Candidate] = {}
        self._used_names: dict[str, set[str]] = {}

    def __iter__(self) -> Iterator[Candidate]:
        return iter(self._candidates.values())

    def add_feature(
        self, path: JoinPath, priority: int, name: str, function: str, *arguments: Any, **options: Any
    ) -> Candidate:
        """Adds a call of `function`. Its name is `name` and its window. Options that are None are omitted."""
        options = {option: value for option, value in options.items() if value is not None}
        name = create_name(name, None if "at" in options else options.get("window"))
        return self._add_candidate(path.view, name, Call(function, arguments, options), priority, path, ())

    def add_input(self, path: JoinPath, name: str, call: Call) -> Candidate:
        """Returns a feature that is only computed for, and declared with, the derived features that read it."""
        name = reserve_name(create_name(name), self._used_names.setdefault(path.view, set()))
        return Candidate(path.view, name, call, 0, path)

    def add_derived(self, priority: int, name: str, template: str, *inputs: Candidate) -> None:
        """Adds the SQL `template`, in which `{0}`, `{1}` and so on stand for `inputs`."""
        if any(other.path and other.path.link for other in inputs):
            return  # each input would need its own `ht.Use`, and so would its link
        sql = template.format(*(format_identifier(other.column) for other in inputs)) if inputs else template
        self._add_candidate(self._derived_view, create_name(name), sql, priority, None, inputs)

    def _add_candidate(
        self,
        view: str,
        name: str,
        definition: Call | str,
        priority: int,
        path: JoinPath | None,
        inputs: tuple[Candidate, ...],
    ) -> Candidate:
        key = view, str(definition)
        if key not in self._candidates:
            name = reserve_name(name, self._used_names.setdefault(view, set()))
            self._candidates[key] = Candidate(view, name, definition, priority, path, inputs)
        return self._candidates[key]


class PathProposer:
    """Adds the candidates of one `path` to `candidates`."""

    def __init__(self, candidates: CandidateList, path: JoinPath, scale: TimeScale, has_entities: bool) -> None:
        self._candidates, self._path, self._scale = candidates, path, scale
        self._table = path.table
        self._event_time = path.table.metadata.event_time
        self._is_whole_table = has_entities and not path.entity
        self._base_priority = _SECOND_HOP_PRIORITY * bool(path.link) + _WHOLE_TABLE_PRIORITY * self._is_whole_table
        self._prefix = create_name(*map(strip_key_suffix, path.on.values() or ["all"]), path.table.name)
        # Each window, with the priority that it adds. None is all time, which for a whole table only tells the date.
        self._windows: dict[str | None, int] = {} if self._is_whole_table else {None: 0}
        self._windows.update(self._list_durations(_WINDOW_PRIORITIES).items())
        self._half_lives = self._list_durations(_HALF_LIFE_PRIORITIES)
        self._short_window, self._long_window = (
            scale.get_window(multiple, path.table) if self._event_time else None for multiple in (1, 4)
        )

    def propose_features(self) -> None:
        """Adds the candidates that describe the path's rows and each of their columns."""
        columns = [
            column
            for column in self._table.columns.values()
            if column.name not in (*self._path.entity, self._event_time)
        ]
        if has_one_row_per_entity(self._path):
            self._propose_attributes(columns)
            return
        self._propose_activity()
        for column in columns:
            self._propose_column(column)

    def propose_past_labels(self, label: Label) -> None:
        """Adds what the label's definition gives on earlier rows. The path must read the label's table."""
        value = label.value
        if has_one_row_per_entity(self._path):
            return
        if isinstance(value, str):
            self._propose_label_input("label", value)
        elif isinstance(value, Feature) and value.function in _REPEATABLE_LABEL_FUNCTIONS:
            self._propose_label_windows(value)
            for name, expression in {"label_value": value.x, "label_condition": value.where}.items():
                if isinstance(expression, str):
                    self._propose_label_input(name, expression)

    def _list_durations(self, priorities: Mapping[float, int]) -> dict[str, int]:
        """Maps multiples of the horizon to the durations that fit the table. Equal ones get the first's priority."""
        durations: dict[str, int] = {}
        for multiple, priority in priorities.items() if self._event_time else ():
            if duration := self._scale.get_window(multiple, self._table):
                durations.setdefault(duration, priority)
        return durations

    def _propose_label_input(self, name: str, expression: str) -> None:
        """Adds summaries, on earlier rows, of an expression that the label reads."""
        column = self._table.columns.get(expressions.resolve_column_name(expression, self._table.columns) or "")
        if column is None:
            sql = f"{expression}\n" if "--" in expression else expression
            self._propose_summaries(name, f"try_cast({sql} as double)", has_nulls=True, priority=-1)
        elif column.kind in (ColumnKind.NUMBER, ColumnKind.BOOLEAN):
            self._propose_summaries(*_build_value(column), has_nulls=column.has_nulls, priority=-1)

    def _propose_label_windows(self, value: Feature) -> None:
        if not value.window or not all(isinstance(option, str | None) for option in (value.x, value.where)):
            return  # a Polars expression has no source code to write
        arguments = [] if value.x is None else [value.x]
        name = create_name(value.x, value.function, value.where)
        for window in self._windows:
            self._add(0, name, value.function, *arguments, window=window, where=value.where)
        offsets = [value.window * periods for periods in range(1, _PAST_LABEL_COUNT)]
        if offsets[-1].nominal_micros < WEEK_ALIGNED_YEAR.nominal_micros < self._table.time_span:
            offsets.append(WEEK_ALIGNED_YEAR + -value.window)  # the label's window a year earlier
        for offset in offsets:
            options = {"window": str(value.window), "where": value.where, "at": str(-offset)}
            self._add(1, f"{name}_{value.window}_until_{offset}_ago", value.function, *arguments, **options)

    def _propose_attributes(self, columns: list[ColumnProfile]) -> None:
        at = self._scale.target_column if self._table.has_forecasts else None
        at = at and format_identifier(at)
        if self._event_time:
            self._add(0, "age", "time_since", at=at)
        for column in columns:
            if column.kind == ColumnKind.TIME:
                time = self._add_time(column.name, column.sql, {"at": at} if at else {})
                self._add_derived(0, f"days_since_{column.name}", "(epoch(cutoff) - {0}) / 86400", time)
            elif column.kind == ColumnKind.KEY:
                for value in column.common_values:
                    self._add(2, f"{column.name}_is_{value}", "latest", _build_indicator(column, value), at=at)
            else:
                name, x = _build_value(column)
                self._add(0, name, "latest", x, at=at)

    def _propose_activity(self) -> None:
        counts = {
            window: self._add(min(priority, 1), "count", "count", window=window)
            for window, priority in self._windows.items()
        }
        if not self._event_time:
            return
        if self._table.has_forecasts and self._short_window:
            self._add(
                0, f"count_next_{self._short_window}", "count", window=self._short_window, at=f"+{self._short_window}"
            )
        self._propose_ratios("count", counts)
        if self._is_whole_table:
            return
        since_last = self._add(0, "time_since_last", "time_since")
        since_first = self._add(0, "time_since_first", "time_since_first")
        if self._event_time not in self._table.columns:
            return
        event_time = format_identifier(self._event_time)
        day = event_time if self._table.has_date_events else f"{event_time}::date"
        active_days = {
            window: self._add(priority, "active_days", "n_unique", day, window=window)
            for window, priority in self._windows.items()
        }
        for unit, period in _PERIODS.items():
            for window, priority in self._windows.items():
                if window is None or Duration.parse(window).nominal_micros >= 4 * period.nominal_micros:
                    x = f"date_trunc('{unit}', {event_time})"
                    self._add(1 + priority, f"active_{unit}s", "n_unique", x, window=window)
        inputs = since_first, since_last, active_days[None]
        self._add_derived(0, "seconds_per_active_day", "{0} / nullif({1}, 0)", since_first, active_days[None])
        self._add_derived(1, "mean_gap", "({0} - {1}) / nullif({2} - 1, 0)", *inputs)
        self._add_derived(1, "gaps_since_last", "{1} * ({2} - 1) / nullif({0} - {1}, 0)", *inputs)
        for skip in (1, 2):
            time = self._add_time(f"time_{skip}_before_last", event_time, {"skip": skip})
            self._add_derived(2, f"time_since_{skip}_before_last", "epoch(cutoff) - {0}", time)

    def _propose_column(self, column: ColumnProfile) -> None:
        if column.kind == ColumnKind.TIME:
            if self._event_time in self._table.columns:
                delay = f"epoch({column.sql}::timestamptz) - epoch({format_identifier(self._event_time)}::timestamptz)"
                self._propose_summaries(f"{column.name}_delay", delay, has_nulls=column.has_nulls, priority=2)
                self._propose_distribution(f"{column.name}_delay", delay, priority=2)
        elif column.can_be_key:
            if [column.name] != self._table.metadata.key:
                for window, priority in self._windows.items():
                    self._add(1 + priority, f"{column.name}_n_unique", "n_unique", column.name, window=window)
            if column.kind == ColumnKind.CATEGORY and not self._is_whole_table:
                self._add(1, f"{column.name}_last", "last", column.name)
                self._add(2, f"{column.name}_mode", "mode", column.name)
        else:
            name, x = _build_value(column)
            self._propose_summaries(name, x, has_nulls=column.has_nulls, priority=0)
            if column.distinct_count > 2:  # the mean of two values determines their distribution
                self._propose_distribution(name, x, priority=0)
        values = () if self._is_whole_table and column.kind == ColumnKind.KEY else column.common_values
        indicators = {f"{column.name}_{value}": _build_indicator(column, value) for value in values}
        if column.has_nulls:
            indicators[f"{column.name}_null"] = f"({column.sql} is null)::int"
        for name, indicator in indicators.items():
            for window, priority in self._windows.items():
                self._add(1 + 2 * priority, f"{name}_share", "mean", indicator, window=window)
            self._propose_decayed_means(f"{name}_share", indicator, 2)
            self._add(2, f"{name}_count", "sum", indicator, window=self._long_window)

    def _propose_summaries(self, name: str, x: str, *, has_nulls: bool, priority: int) -> None:
        """Adds means, totals, recent values and trends of the numeric expression `x`."""
        means = {}
        for window, added in self._windows.items():
            means[window] = self._add(priority + added, f"{name}_mean", "mean", x, window=window)
            if window or not self._path.link:  # a parent's total grows with the date
                self._add(priority + added + 1, f"{name}_sum", "sum", x, window=window)
        if self._table.has_forecasts and self._scale.target_column:
            self._add(priority, f"{name}_forecast", "latest", x, at=format_identifier(self._scale.target_column))
        if not self._is_whole_table or self._table.metadata.key == [self._event_time]:
            self._propose_last_rows(name, x, has_nulls, priority)
        if self._event_time:
            self._add(priority + 2, f"{name}_trend", "trend", x, window=self._long_window)
            self._propose_decayed_means(name, x, priority)
            if self._short_window and None in means:
                self._add_derived(priority + 2, f"{name}_change", "{0} - {1}", means[self._short_window], means[None])

    def _propose_distribution(self, name: str, x: str, priority: int) -> None:
        for window in dict.fromkeys([self._long_window, self._short_window if self._is_whole_table else None]):
            for function in ("max", "min", "std"):
                self._add(priority + 2, f"{name}_{function}", function, x, window=window)
            self._add(priority + 3, f"{name}_median", "quantile", x, 0.5, window=window)

    def _propose_last_rows(self, name: str, x: str, has_nulls: bool, priority: int) -> None:
        operand = format_identifier(x) if x in self._table.columns else f"({x})"
        where = f"{operand} is not null" if has_nulls else None
        self._add(priority, f"{name}_last", "last" if has_nulls else "latest", x)
        for skip in (1, 2):
            self._add(priority + 1 + skip, f"{name}_{skip}_before_last", "latest", x, skip=skip, where=where)
        for rows, added in _ROW_COUNT_PRIORITIES.items():
            self._add(priority + added, f"{name}_mean_last_{rows}", "mean", x, rows=rows, where=where)

    def _propose_decayed_means(self, name: str, x: str, priority: int) -> None:
        for half_life, added in self._half_lives.items():
            self._add(priority + added, f"{name}_ewm_{half_life}", "ewm", x, half_life=half_life)

    def _propose_ratios(self, name: str, totals: dict[str | None, Candidate]) -> None:
        pairs = [(self._short_window, self._long_window), (self._long_window, None)]
        for short, long in pairs:
            if short != long and short and short in totals and long in totals:
                ratio_name = f"{name}_{short}_over_{long or 'all'}"
                self._add_derived(1, ratio_name, "{0} / nullif({1}, 0)", totals[short], totals[long])

    def _add(self, priority: int, name: str, function: str, *arguments: Any, **options: Any) -> Candidate:
        priority += self._base_priority
        return self._candidates.add_feature(self._path, priority, name, function, *arguments, **options)

    def _add_time(self, name: str, sql: str, options: dict[str, Any]) -> Candidate:
        """A timestamp is no candidate itself, since later rows have values that no model has seen."""
        return self._candidates.add_input(self._path, name, Call("latest", (f"epoch({sql}::timestamptz)",), options))

    def _add_derived(self, priority: int, name: str, template: str, *inputs: Candidate) -> None:
        self._candidates.add_derived(self._base_priority + priority, f"{self._prefix}_{name}", template, *inputs)


def _build_value(column: ColumnProfile) -> tuple[str, str]:
    """Returns a name and an expression for the values of `column` in a type that estimators take."""
    if column.kind == ColumnKind.TEXT:
        return f"{column.name}_length", f"length({column.sql})"
    if column.kind == ColumnKind.BOOLEAN:
        return column.name, f"{column.sql}::int"
    return column.name, f"{column.sql}::double" if column.dtype.is_decimal() else column.name


def _build_indicator(column: ColumnProfile, value: str | int) -> str:
    return f"({column.sql} = {quote_literal(value) if isinstance(value, str) else value})::int"
