"""Charts that compare predictions with labels. They plot means, counts or a sample, so their size is bounded."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from hitherto.backtest.reports.charts import BLACK, GREY, Chart, assign_colours, create_line_chart
from hitherto.backtest.reports.protocols import ReportedRun
from hitherto.backtest.reports.tables import Table, format_value
from hitherto.core.times import Duration, is_duration
from hitherto.datasets.snapshots import CUTOFF, LABEL

Predictions = Mapping[str, pl.DataFrame]  # by model

_PERIODS = ("1s", "1m", "1h", "1d", "1w", "4w", "52w")
_MAX_PERIODS = 200
_MAX_SCATTER_POINTS = 600
_MAX_CLASSES = 12
_BIN_COUNT = 10
_PREDICTION, _PROBABILITY = pl.col("prediction"), pl.col("probability")


@dataclass(frozen=True)
class PredictionCharts:
    """The charts of a run's predictions. `confusion` is the confusion matrix of `selected_model`."""

    selected_model: str
    charts: list[Chart] = field(default_factory=list)
    calibration: Chart | None = None
    confusion: Table | None = None


def create_prediction_charts(result: ReportedRun, selected_model: str) -> PredictionCharts:
    """Returns the charts that suit the label's type. They use only labelled rows, unless there are none."""
    models = result.manifest["models"]
    classified = result.manifest["classified"]
    rows_per_model = result.predictions.height // len(models)
    predictions = dict(zip(models, result.predictions.iter_slices(rows_per_model), strict=True))
    has_labels = predictions[selected_model][LABEL].count() > 0
    if has_labels:
        predictions = {model: rows.drop_nulls(LABEL) for model, rows in predictions.items()}
    if not any(classified.values()):
        if not predictions[selected_model][LABEL].dtype.is_numeric():
            return PredictionCharts(selected_model)
        charts = _create_time_charts(
            "Mean label and prediction", predictions, _to_finite_float(pl.col(LABEL)), _to_finite_float(_PREDICTION)
        )
        if has_labels:
            charts.append(_create_scatter_chart(selected_model, predictions))
        return PredictionCharts(selected_model, charts)
    # Models share one column of predictions, whose type is the widest of theirs.
    label = pl.col(LABEL).cast(result.predictions["prediction"].dtype, strict=False)
    predicts_classes = (
        classified[selected_model]
        or predictions[selected_model].select(_PREDICTION.is_in(label.implode()).all()).item()
    )
    confusion = (
        _create_confusion_matrix(predictions[selected_model], result.classes)
        if has_labels and predicts_classes
        else None
    )
    if len(result.classes) != 2:
        charts = _create_time_charts("Share predicted rightly", predictions, None, label == _PREDICTION)
        return PredictionCharts(selected_model, charts, None, confusion)
    positive = result.classes[1]
    predictions = {
        model: _add_positive_score(rows, result.classes[1:], classified[model]) for model, rows in predictions.items()
    }
    charts = _create_time_charts(
        f"Share that is {format_value(positive)}", predictions, pl.col(LABEL) == positive, pl.col("positive_score")
    )
    return PredictionCharts(
        selected_model, charts, _create_calibration_chart(predictions, positive) if has_labels else None, confusion
    )


def _to_finite_float(column: pl.Expr) -> pl.Expr:
    number = column.cast(pl.Float64, strict=False)
    return pl.when(number.is_finite()).then(number)


def _add_positive_score(rows: pl.DataFrame, positive: pl.Series, classified: bool) -> pl.DataFrame:
    """Adds `positive_score`: the probability of the `positive` class, or 0 or 1 if the model predicts only classes."""
    if "probability" not in rows:
        rows = rows.with_columns(probability=pl.lit(None, pl.Float64))
    numbers = rows.select(_to_finite_float(_PREDICTION)).to_series()
    if classified or not numbers.count():
        is_positive = positive.cast(rows["prediction"].dtype, strict=False)[0] == _PREDICTION
        return rows.with_columns(positive_score=_PROBABILITY.fill_null(is_positive.cast(pl.Float64)))
    # An expression's or a regressor's numbers are probabilities if they can be, as they are for the scorers.
    positive_score = pl.when(numbers.is_between(0, 1).all()).then(numbers)
    return rows.with_columns(probability=positive_score, positive_score=positive_score)


def _create_time_charts(
    title: str, predictions: Predictions, observed: pl.Expr | None, predicted: pl.Expr
) -> list[Chart]:
    """Returns one chart of means over time, or one each for the shortest and the longest of several horizons.

    A mean over all horizons would not be any model's forecast.
    """
    rows = next(iter(predictions.values()))
    horizons = rows["horizon"].unique().to_list() if "horizon" in rows else []
    if len(horizons) < 2 or not all(map(is_duration, horizons)):
        return [_create_mean_chart(title, predictions, observed, predicted)]
    horizons.sort(key=lambda horizon: Duration.parse(horizon).nominal_micros)
    charts = []
    for horizon in (horizons[0], horizons[-1]):
        filtered = {model: model_rows.filter(horizon=horizon) for model, model_rows in predictions.items()}
        charts.append(_create_mean_chart(f"{title} {horizon} ahead", filtered, observed, predicted))
    return charts


def _create_mean_chart(title: str, predictions: Predictions, observed: pl.Expr | None, predicted: pl.Expr) -> Chart:
    rows = next(iter(predictions.values()))
    cutoff_micros = pl.col(CUTOFF).dt.epoch()
    first, last = rows.select(cutoff_micros.min().alias("first"), cutoff_micros.max()).row(0)
    period = next((p for p in _PERIODS if last - first < _MAX_PERIODS * Duration.parse(p).nominal_micros), _PERIODS[-1])
    series = {model: (model_rows, predicted) for model, model_rows in predictions.items()}
    legend = assign_colours(predictions)
    if observed is not None:
        observed_name = "outcomes" if "outcome" in predictions else "outcome"  # a model may be named "outcome"
        series = {observed_name: (rows, observed)} | series
        legend = {observed_name: BLACK} | legend
    points = pl.concat(
        model_rows.lazy()
        .group_by(((cutoff_micros - first) // Duration.parse(period).nominal_micros).alias("period"))
        .agg(pl.col(CUTOFF).min(), y=value.cast(pl.Float64).mean())
        .sort(CUTOFF)
        .select(pl.lit(name).alias("name"), CUTOFF, "y")
        for name, (model_rows, value) in series.items()
    )
    return create_line_chart(title, legend, points.collect(), f"cutoff, in periods of {period}")


def _create_scatter_chart(model: str, predictions: Predictions) -> Chart:
    pairs = predictions[model].select(x=_to_finite_float(_PREDICTION), y=_to_finite_float(pl.col(LABEL))).drop_nulls()
    sample = pairs.sample(min(pairs.height, _MAX_SCATTER_POINTS), seed=0)
    colour = assign_colours(predictions)[model]

    def draw_points(axes: Axes) -> None:
        axes.plot(sample["x"].to_numpy(), sample["y"].to_numpy(), "o", color=colour, markersize=3, alpha=0.4, mew=0)
        _draw_diagonal(axes, "prediction", "label")

    title = "Label against prediction"
    if sample.height < pairs.height:
        title += f", for {sample.height} of {pairs.height:,} rows"
    return Chart(title, {model: colour}, draw_points)


def _create_calibration_chart(predictions: Predictions, positive: object) -> Chart | None:
    """Returns calibration curves over quantile bins, so that no bin is tiny and equal probabilities share one."""
    curves = {}
    for model, rows in predictions.items():
        pairs = rows.select(x=_to_finite_float(_PROBABILITY), y=pl.col(LABEL) == positive).drop_nulls()
        if pairs.height:
            edges = pl.Series(np.quantile(pairs["x"].to_numpy(), np.arange(1, _BIN_COUNT) / _BIN_COUNT))
            bins = edges.search_sorted(pairs["x"]).alias("bin")
            curves[model] = pairs.group_by(bins).mean().sort("x").select(pl.lit(model).alias("name"), "x", "y")
    if not curves:
        return None
    legend = {model: colour for model, colour in assign_colours(predictions).items() if model in curves}
    chart = create_line_chart("Calibration", legend, pl.concat(curves.values()), "")
    return chart.add_layer(lambda axes: _draw_diagonal(axes, "predicted probability", "observed share"))


def _draw_diagonal(axes: Axes, x_label: str, y_label: str) -> None:
    """Gives both axes the same limits, and draws the line y = x."""
    limits = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
    axes.plot(limits, limits, "--", color=GREY, linewidth=1, zorder=1)
    axes.set(xlim=limits, ylim=limits, xlabel=x_label, ylabel=y_label)
    axes.locator_params(nbins=5)


def _create_confusion_matrix(rows: pl.DataFrame, classes: pl.Series) -> Table:
    """Returns a row for each label and a column for each prediction. Classes beyond `_MAX_CLASSES` are merged."""
    pairs = rows.group_by(LABEL, "prediction").len().drop_nulls()
    totals = dict(pairs.group_by(LABEL).agg(pl.sum("len")).iter_rows())
    top_classes = sorted(sorted(classes, key=lambda name: -totals.get(name, 0))[:_MAX_CLASSES])
    predicted_classes = pl.Series(top_classes, dtype=classes.dtype).cast(pairs["prediction"].dtype, strict=False)
    row_indices = {name: index for index, name in enumerate(top_classes)}
    column_indices = {name: index for index, name in enumerate(predicted_classes)}
    counts = np.zeros((len(top_classes) + 1,) * 2, int)
    for label, prediction, count in pairs.iter_rows():
        counts[row_indices.get(label, -1), column_indices.get(prediction, -1)] += count
    names = [format_value(name) for name in top_classes]
    if counts[-1].any() or counts[:, -1].any():
        names.append("(others)")
    cells = [[name, *map(format_value, row[: len(names)])] for name, row in zip(names, counts.tolist(), strict=False)]
    return Table(["label", *names], cells, [False, *[True] * len(names)])
