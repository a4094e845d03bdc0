"""Charts with a common size and style. On a page, titles and legends are HTML, so that they wrap; the rest is SVG."""

import io
import math
import os
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import polars as pl
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from hitherto.backtest.reports import pages
from hitherto.errors import DeclarationError, format_names

PALETTE = ("#2563c9", "#e07b1a", "#1b9467", "#c23b7d", "#7a52c7", "#0f9bb5", "#a08a00", "#cf3a2d")
BLACK, GREY = "#1f2933", "#9aa5b1"

_SIZE = (4.8, 2.8)  # inches: still legible when shrunk to a phone's width
_MAX_LINE_POINTS = 400
_MAX_MARKED_POINTS = 40  # a longer line has no markers
_FORMATS = ("svg", "png", "pdf")
_STYLE: dict[Any, Any] = {
    **{name: value for name, value in matplotlib.rcParamsDefault.items() if name != "backend"},  # resets the user's rc
    **dict.fromkeys(("axes.spines.left", "axes.spines.right", "axes.spines.top", "text.parse_math"), False),
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), "#52606d"),
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.formatter.limits": (-3, 5),
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "grid.color": "#e4e7eb",
    "svg.fonttype": "none",
    "svg.hashsalt": "hitherto",  # otherwise element ids are random
    "ytick.major.size": 0,
}


@dataclass(frozen=True, eq=False)
class Chart:
    """The input of the `charts` macro. `draw` plots on matplotlib axes, and `legend` maps names to colours."""

    title: str
    legend: Mapping[str, str]
    draw: Callable[[Axes], object]

    def add_layer(self, draw_layer: Callable[[Axes], object]) -> "Chart":
        """Returns a copy of the chart that also calls `draw_layer` on its axes."""
        return replace(self, draw=lambda axes: (self.draw(axes), draw_layer(axes)))

    def render_svg(self) -> str:
        with _create_figure(_SIZE) as figure:
            self.draw(figure.add_axes((0.135, 0.17, 0.84, 0.76)))  # a layout engine would double the time
            buffer = io.StringIO()
            figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        return "<svg" + buffer.getvalue().partition("<svg")[2]


@dataclass(frozen=True, eq=False)
class Plot:
    """A group of charts, which a notebook displays and `save` writes to a file.

    Attributes:
        charts: The charts, in display order.
    """

    charts: Sequence[Chart]

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the charts to one image file.

        Args:
            path: The output file. Its extension selects the format: `.svg`, `.png` or `.pdf`.

        Returns:
            The path of the file.

        Raises:
            DeclarationError: `path` has another extension.
            HithertoError: The file cannot be written.

        Example:
            store.study("monthly", "decay").plot.save("decay.png")
        """
        file_format = Path(path).suffix[1:].lower()
        if file_format not in _FORMATS:
            raise DeclarationError(
                f"cannot infer a format from {path}. End its name in one of {format_names(_FORMATS)}."
            )
        column_count = min(len(self.charts), 2)
        row_count = (len(self.charts) + 1) // 2
        buffer = io.BytesIO()
        with _create_figure((_SIZE[0] * column_count, (_SIZE[1] + 0.5) * row_count), layout="constrained") as figure:
            for index, chart in enumerate(self.charts, 1):
                axes = figure.add_subplot(row_count, column_count, index)
                chart.draw(axes)
                axes.set_title(textwrap.fill(chart.title, 50), loc="left")
            legend = {name: colour for chart in self.charts for name, colour in chart.legend.items()}
            patches = [Patch(color=colour) for colour in legend.values()]
            figure.legend(patches, list(legend), loc="outside lower center", ncols=2 * column_count, frameon=False)
            figure.savefig(buffer, format=file_format, dpi=150)
        return pages.write_atomically(Path(path), buffer.getvalue())

    def _repr_html_(self) -> str:
        return pages.render_template("plot.html", plot=self)


def assign_colours(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(names, cycle(PALETTE)))


def create_line_chart(
    title: str, legend: Mapping[str, str], points: pl.DataFrame, x_label: str, *, is_connected: bool = True
) -> Chart:
    """Returns a chart with a line for each name in `legend`. `points` has the columns name, x and y, sorted by x.

    x holds numbers, timestamps or strings. A long line is downsampled to the means of adjacent points.
    """
    points = pl.DataFrame(dict(zip(("name", "x", "y"), points, strict=True)))
    points_by_name = points.partition_by("name", as_dict=True)
    categories = points["x"].unique(maintain_order=True).to_list() if points["x"].dtype == pl.String else []

    def draw_lines(axes: Axes) -> None:
        for index, (name, colour) in enumerate(legend.items()):
            line_points = points_by_name.get((name,), points.clear()).filter(pl.col("y").is_finite())
            if categories:
                x = line_points["x"].replace_strict(categories, range(len(categories))).to_numpy()
            else:
                x = to_axis_positions(line_points["x"])
            if not is_connected:  # side by side, so that equal scores do not hide one another
                x = x + (index - (len(legend) - 1) / 2) * min(0.08, 0.6 / len(legend))
            style: Any = {
                "marker": "o" if len(x) <= _MAX_MARKED_POINTS else "",
                "markersize": 3.5 if is_connected else 7,
            }
            style["linewidth"] = 1.3 if is_connected else 0
            style["zorder"] = 1.9 if colour == GREY else 2  # a baseline never hides a model
            axes.plot(_downsample_line(x), _downsample_line(line_points["y"].to_numpy()), color=colour, **style)
        if categories:
            ticks = range(0, len(categories), math.ceil(len(categories) / 8))
            axes.set_xticks(ticks, [categories[tick].replace(" ", "\n") for tick in ticks])
            axes.set_xlim(-0.5, len(categories) - 0.5)
        elif points["x"].dtype.is_temporal():
            format_time_axis(axes, points["x"])
        elif points["x"].dtype.is_integer():
            axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))
            axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
        axes.set_xlabel(x_label)
        axes.locator_params("y", nbins=5)
        if not points["y"].is_finite().any():
            axes.set_axis_off()
            axes.text(0.5, 0.5, "Nothing to show: every value is null", ha="center", transform=axes.transAxes)

    return Chart(title, legend, draw_lines)


def to_axis_positions(values: pl.Series) -> np.ndarray:
    """Converts numbers or timestamps to axis coordinates. Timestamps use the wall-clock time of their zone."""
    if values.dtype == pl.Datetime:
        return dates.date2num(values.dt.replace_time_zone(None).to_numpy())
    return values.cast(pl.Float64).to_numpy()


def format_time_axis(axes: Axes, timestamps: pl.Series) -> None:
    """Formats the x axis as dates, for a chart that plots `timestamps`."""
    if timestamps.n_unique() == 1:
        axes.set_xlim(to_axis_positions(timestamps)[0] - 2, to_axis_positions(timestamps)[0] + 2)
    locator = dates.AutoDateLocator(minticks=3, maxticks=8)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))


def _downsample_line(values: np.ndarray) -> np.ndarray:
    if len(values) <= _MAX_LINE_POINTS:
        return values
    return np.array([chunk.mean() for chunk in np.array_split(values, _MAX_LINE_POINTS)])


@contextmanager
def _create_figure(size: tuple[float, float], **options: Any) -> Iterator[Figure]:
    """Yields a styled figure without pyplot, so that no window opens and no global reference remains."""
    with matplotlib.rc_context(_STYLE):
        yield Figure(size, **options)
