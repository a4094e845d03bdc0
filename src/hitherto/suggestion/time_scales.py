"""The time scale of a prediction task, from which window lengths follow."""

import math
from dataclasses import dataclass

import numpy as np

from hitherto.core.times import DAY, SECOND, Duration
from hitherto.datasets.grid_spine import TARGET_TIME, GridSpine
from hitherto.datasets.plan import DatasetPlan
from hitherto.datasets.snapshots import CUTOFF
from hitherto.project.declarations.features import Feature
from hitherto.suggestion.profiles import TableProfile
from hitherto.suggestion.samples import Sample

WEEK_ALIGNED_YEAR = Duration(days=364)  # keeps the day of the week
_ROUND_DURATIONS = [
    *("1s", "10s", "1m", "5m", "15m", "1h", "3h", "6h", "12h"),
    *("1d", "2d", "3d", "7d", "14d", "28d", "56d", "90d", "120d", "180d", "365d", "730d", "1095d", "1825d", "3650d"),
]


@dataclass(frozen=True)
class TimeScale:
    """How far ahead the label looks, and the spine's column, if any, with the time that a row is about."""

    horizon: Duration
    target_column: str | None

    def get_window(self, multiple: float, table: TableProfile) -> str | None:
        """Returns a round duration of about `multiple` horizons, or None if that covers all of `table`."""
        micros = max(self.horizon.nominal_micros * multiple, DAY if table.has_date_events else 1)
        if micros > table.time_span:
            return None
        return str(self.horizon) if micros == self.horizon.nominal_micros else _round_duration(micros)


def measure_time_scale(plan: DatasetPlan, sample: Sample) -> TimeScale:
    """The horizon is the label's window if it has one, and otherwise the usual wait for a label."""
    assert plan.dataset.label is not None
    value = plan.dataset.label.value
    if isinstance(value, Feature) and value.window:
        horizon = value.window
    else:
        horizon = Duration.parse(_round_duration(max(float(np.median(sample.finish_times - sample.cutoffs)), SECOND)))
    name = TARGET_TIME if isinstance(plan.spine, GridSpine) else plan.spine.table.event_time
    if name not in plan.spine_columns or name is None:
        return TimeScale(horizon, None)
    is_cutoff = sample.rows[name].to_physical().equals(sample.rows[CUTOFF].to_physical())
    return TimeScale(horizon, None if is_cutoff else name)


def _round_duration(micros: float) -> str:
    return min(_ROUND_DURATIONS, key=lambda text: abs(math.log(Duration.parse(text).nominal_micros / micros)))
