"""Charts of one model's permutation importance across folds."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from hitherto.backtest.reports.charts import BLACK, PALETTE, Chart, assign_colours, create_line_chart
from hitherto.backtest.reports.protocols import ReportedRun
from hitherto.backtest.reports.tables import Table
from hitherto.errors import HithertoError

# A report samples, so that its cost is bounded. `get_importance` is more precise.
_MAX_PERMUTATIONS = 300
_MAX_FOLDS = 8
_MAX_ROWS = 1000
_MAX_BARS = 10
_MAX_LINES = 5
_MAX_NAME_LENGTH = 26


def build_importance_section(result: ReportedRun, best_model: str | None) -> dict[str, Any] | None:
    """Returns the charts and table for `best_model`, or else for the first estimator; None if there is no estimator."""
    models = result.fits.drop_nulls("fit")["model"].unique(maintain_order=True).to_list()
    if not models:
        return None
    model = best_model if best_model and best_model in models else models[0]
    all_folds = result.baseline["fold"]
    fold_count = min(len(all_folds), _MAX_FOLDS, max(_MAX_PERMUTATIONS // len(result.snapshot.inputs), 2))
    folds = all_folds.gather(np.linspace(0, len(all_folds) - 1, fold_count).round().astype(int)).to_list()
    try:
        importance = result.get_importance(model, folds=folds, repeats=1, max_rows=_MAX_ROWS).drop_nulls("importance")
    except HithertoError as error:
        return {"error": str(error)}
    if importance.is_empty():
        return {"error": "no fold has a score."}
    summary = (
        importance.group_by("feature", maintain_order=True)
        .agg(mean=pl.mean("importance"), min=pl.min("importance"), max=pl.max("importance"))
        .sort("mean", descending=True, maintain_order=True)
    )
    legend = assign_colours(summary["feature"].head(_MAX_LINES))
    lines = create_line_chart("Importance by fold", legend, importance.select("feature", "fold", "importance"), "fold")
    return {
        "model": model,
        "metric": next(iter(result.manifest["signs"])),
        "fold_count": fold_count,
        "max_rows": _MAX_ROWS,
        "charts": [_create_bar_chart(summary.head(_MAX_BARS), importance), lines],
        "table": Table.from_frame(summary),
    }


def _shorten_name(name: str) -> str:
    """Omits the middle of a long `name`, since related features differ at the end, as in `_7d` and `_30d`."""
    half_length = _MAX_NAME_LENGTH // 2
    return (
        name if len(name) <= _MAX_NAME_LENGTH else f"{name[:half_length]}\N{HORIZONTAL ELLIPSIS}{name[-half_length:]}"
    )


def _create_bar_chart(summary: pl.DataFrame, importance: pl.DataFrame) -> Chart:
    names = summary["feature"].to_list()
    points = importance.filter(pl.col("feature").is_in(names))

    def draw_bars(axes: Axes) -> None:
        axes.set_position((0.46, 0.17, 0.51, 0.8))  # the names need a wide margin
        axes.barh(range(len(names)), summary["mean"].to_numpy(), 0.65, color=PALETTE[0])
        positions = [names.index(name) for name in points["feature"]]
        axes.plot(points["importance"].to_numpy(), positions, "o", color=BLACK, markersize=2.5)
        axes.set_yticks(range(len(names)), list(map(_shorten_name, names)))
        axes.set(ylim=(max(len(names), 4) - 0.4, -0.6), xlabel="loss of score when shuffled")
        axes.locator_params("x", nbins=4)
        axes.grid(False)

    return Chart("Most important inputs", {"mean": PALETTE[0], "one fold": BLACK}, draw_bars)
