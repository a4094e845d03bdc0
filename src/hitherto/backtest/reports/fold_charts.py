"""Charts of a backtest's folds: their time spans, row counts and scores."""

import math

import numpy as np
import polars as pl
from matplotlib import ticker
from matplotlib.axes import Axes

from hitherto.backtest.reports.charts import (
    GREY,
    PALETTE,
    Chart,
    assign_colours,
    create_line_chart,
    format_time_axis,
    to_axis_positions,
)
from hitherto.backtest.reports.protocols import ReportedRun
from hitherto.core import times
from hitherto.datasets.snapshots import CUTOFF

_MAX_BARS = 30
_SPAN_COLOURS = {"train": "#b4c8ea", "test": PALETTE[0], "holdout": "#f3d9b8"}


def _build_model_legend(result: ReportedRun) -> dict[str, str]:
    """Maps each model to its colour. The automatic baseline is grey."""
    return assign_colours(result.manifest["models"]) | {result.baseline["model"][0]: GREY}


def create_span_chart(result: ReportedRun) -> Chart:
    """Returns a bar chart of the train and test spans of up to `_MAX_BARS` evenly spaced folds."""
    all_spans = result.spans
    holdout = result.holdout
    zone = result.snapshot.zone
    spans = all_spans[np.linspace(0, all_spans.height - 1, min(all_spans.height, _MAX_BARS)).round().astype(int)]

    def draw_spans(axes: Axes) -> None:
        for kind, columns in {"train": ("train_from", "train_until"), "test": ("fit_at", "test_until")}.items():
            start, end = (to_axis_positions(spans[column]) for column in columns)
            # The edge keeps a very short span visible.
            axes.barh(
                range(spans.height), end - start, 0.6, start, color=_SPAN_COLOURS[kind], edgecolor=_SPAN_COLOURS[kind]
            )
        if holdout is not None:
            holdout_start = times.to_series([times.parse_timestamp(result.manifest["holdout"], zone)], zone)
            axes.axvspan(*to_axis_positions(holdout_start.append(holdout[CUTOFF][-1:])), color=_SPAN_COLOURS["holdout"])
        ticks = range(0, spans.height, math.ceil(spans.height / 10))
        axes.set_yticks(ticks, [str(spans["fold"][tick]) for tick in ticks])
        axes.set(ylim=(max(spans.height, 4) - 0.3, -0.7), xlabel="cutoff", ylabel="fold")
        axes.grid(False)
        format_time_axis(axes, pl.concat([spans["train_from"], spans["test_until"]]))

    title = "Train and test spans"
    if spans.height < all_spans.height:
        title += f", for {spans.height} of {all_spans.height:,} folds"
    legend = {kind: colour for kind, colour in _SPAN_COLOURS.items() if kind != "holdout" or holdout is not None}
    return Chart(title, legend, draw_spans)


def create_size_chart(result: ReportedRun) -> Chart:
    """Returns a line chart of each fold's train and test row counts."""
    counts = result.baseline.select("fit_at", train="n_train", test="n_test").unpivot(index="fit_at")
    legend = {kind: _SPAN_COLOURS[kind] for kind in ("train", "test")}
    chart = create_line_chart("Rows in each fold", legend, counts.select("variable", "fit_at", "value"), "fitted at")
    return chart.add_layer(_format_count_axis)


def _format_count_axis(axes: Axes) -> None:
    axes.set_ylim(bottom=0)
    axes.locator_params("y", integer=True)
    axes.yaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def create_score_charts(result: ReportedRun, table: pl.DataFrame, x_column: str, x_label: str) -> list[Chart]:
    """Returns a chart for each metric in `table`, with a line for each model along `x_column`."""
    return [
        create_line_chart(
            f"{metric} ({'higher' if sign > 0 else 'lower'} is better)",
            _build_model_legend(result),
            pl.DataFrame([table["model"], table[x_column], table[metric]]),
            x_label,
        )
        for metric, sign in result.manifest["signs"].items()
        if metric in table
    ]
