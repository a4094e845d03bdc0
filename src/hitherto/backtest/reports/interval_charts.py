"""Charts of prediction intervals: a sample of the bands, and their coverage by fold and by horizon."""

from typing import Any

import polars as pl
from matplotlib import colors
from matplotlib.axes import Axes

from hitherto.backtest.reports.charts import (
    BLACK,
    GREY,
    Chart,
    assign_colours,
    create_line_chart,
    format_time_axis,
    to_axis_positions,
)
from hitherto.backtest.reports.protocols import ReportedRun
from hitherto.backtest.reports.tables import Table, format_value
from hitherto.datasets.snapshots import CUTOFF, LABEL

_MAX_BAND_ROWS = 60
_BAND_OPACITY = 0.25


def build_interval_section(result: ReportedRun, model: str) -> dict[str, Any] | None:
    """Returns the charts and tables of the run's intervals, with the bands of `model`; None if it has no intervals."""
    if not (levels := result.manifest.get("intervals")):
        return None
    groups = ["fold", "horizon"] if result.manifest["has_horizons"] else ["fold"]
    coverage = {column: result.get_coverage(column) for column in groups}
    charts = [_create_coverage_chart(result, coverage[column], column, level) for level in levels for column in groups]
    horizons = coverage["horizon"]["horizon"].unique(maintain_order=True) if "horizon" in coverage else [None]
    for horizon in dict.fromkeys([horizons[0], horizons[-1]]):
        if chart := _create_band_chart(result, model, horizon, levels):
            charts.append(chart)
    return {
        "summary": Table.from_frame(result.get_coverage()),
        "charts": charts,
        "tables": {f"By {column}": Table.from_frame(table) for column, table in coverage.items()},
    }


def _create_coverage_chart(result: ReportedRun, coverage: pl.DataFrame, column: str, level: float) -> Chart:
    points = coverage.filter(level=level).select("model", column, "coverage")
    title = f"Coverage of the {100 * level:g}% interval by {column}"
    chart = create_line_chart(title, assign_colours(result.manifest["models"]), points, column)
    return chart.add_layer(lambda axes: axes.axhline(level, color=GREY, linestyle="--", linewidth=1, zorder=1))


def _create_band_chart(result: ReportedRun, model: str, horizon: str | None, levels: list[float]) -> Chart | None:
    """Returns a chart of the last labelled rows: those of one entity, if the key repeats over time."""
    rows = result.predictions.filter(model=model).drop_nulls([LABEL, f"lower_{levels[0]}"])
    if horizon is not None:
        rows = rows.filter(horizon=horizon)
    rows = rows.unique([*dict.fromkeys([*result.snapshot.key, CUTOFF])], keep="last", maintain_order=True)
    if rows.is_empty():
        return None
    title = f"Latest intervals of {model}" + (f", {horizon} ahead" if horizon else "")
    entity = [name for name in result.snapshot.key if name not in ("horizon", CUTOFF)]
    if entity and (series := rows.join(rows[-1].select(entity), entity, "semi", maintain_order="left")).height > 1:
        rows = series
        title += f", for {', '.join(map(format_value, rows.select(entity).row(0)))}"
    rows = rows.sort(CUTOFF, maintain_order=True).tail(_MAX_BAND_ROWS)
    colour = assign_colours(result.manifest["models"])[model]

    def draw_band(axes: Axes) -> None:
        x = to_axis_positions(rows[CUTOFF])
        for level in levels:
            lower, upper = (rows[f"{side}_{level}"].to_numpy() for side in ("lower", "upper"))
            axes.fill_between(x, lower, upper, color=colour, alpha=_BAND_OPACITY, linewidth=0)
        axes.plot(x, to_axis_positions(rows["prediction"]), color=colour, linewidth=1.3)
        axes.plot(x, to_axis_positions(rows[LABEL]), "o", color=BLACK, markersize=2.5)
        format_time_axis(axes, rows[CUTOFF])
        axes.set_xlabel("cutoff")
        axes.locator_params("y", nbins=5)

    band_colour = colors.to_hex((colour, _BAND_OPACITY), keep_alpha=True)
    band_name = " and ".join(f"{100 * level:g}%" for level in levels) + " interval"
    return Chart(title, {"label": BLACK, "prediction": colour, band_name: band_colour}, draw_band)
