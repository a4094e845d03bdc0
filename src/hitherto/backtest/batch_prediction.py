"""Predicts for new requests with the dataset's own feature plan, and logs the predictions."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from hitherto.backtest import intervals, training
from hitherto.backtest.context import BacktestContext
from hitherto.backtest.forecasts import Forecast
from hitherto.backtest.run_registry import create_run_id
from hitherto.backtest.selection_time import check_selection_time, get_selection_time
from hitherto.backtest.training import TrainedModel
from hitherto.core import dtypes, expressions, times
from hitherto.core.history import INTERNAL_PREFIX
from hitherto.datasets.grid_spine import HORIZON, TARGET_TIME, GridSpine
from hitherto.datasets.plan import DatasetPlan
from hitherto.datasets.snapshots import CUTOFF
from hitherto.errors import DataError, DeclarationError, format_names, prefix_errors
from hitherto.project.declarations.backtests import Backtest
from hitherto.retrieval import freshness, keys
from hitherto.retrieval import requests as request_reader
from hitherto.retrieval.plan import RetrievalPlan
from hitherto.storage.artifacts import Artifact
from hitherto.storage.zone_checks import check_zone_consistency

PREDICTIONS_DIRECTORY = "predictions"

_REQUEST_INDEX = INTERNAL_PREFIX + "request_index"


def predict_requests(
    backtest: Backtest,
    model_name: str,
    dataset_plan: DatasetPlan,
    requests: Any,
    at: int | None,
    warehouse_directory: Path,
    open_context: Callable[[], AbstractContextManager[BacktestContext]] | None,
    version: object = None,
) -> pl.DataFrame:
    """Returns `requests`, or else the key of the spine's newest rows, with their `cutoff` and prediction.

    If no trained model qualifies, one is fitted on `open_context()`. It is saved only after it has predicted.
    Without `open_context`, that is an error.
    """
    with prefix_errors(backtest.title):
        if at is not None:
            check_selection_time(dataset_plan, at, "at=")
        find_model = training.find_model if open_context else training.require_model
        trained = find_model(backtest, model_name, at, dataset_plan.project.root, warehouse_directory, version)
    error_context = f"{backtest.title}: model '{model_name}'"
    with prefix_errors(error_context):
        if trained:
            trained.check_not_stale(dataset_plan)
        if requests is None:
            output, rows = _get_newest_rows(dataset_plan, at)
        else:
            output, rows = _get_request_rows(dataset_plan, requests, at)
        _check_freshness(dataset_plan, output[CUTOFF], reads_spine=requests is None)
        rows = rows.select(name for name in _list_input_columns(dataset_plan) if name in rows.columns)
        _check_column_names(output, ["prediction", "probability"])
        if trained:
            forecast = trained.predict_rows(rows, dataset_plan.zone)
            output = add_forecast_columns(output, trained, forecast, rows, backtest)
    if trained is None:
        assert open_context is not None
        with open_context() as context:
            fit_at = _choose_fit_time(context, at, output[CUTOFF].dt.epoch().first() if requests is None else None)
            trained = training.fit_model(context, model_name, fit_at, warehouse_directory, reusable=at is None)
            with prefix_errors(f"model '{model_name}'"):
                _check_after_training(trained, output[CUTOFF], dataset_plan.zone)
                forecast = trained.predict_rows(rows, dataset_plan.zone)
                output = add_forecast_columns(output, trained, forecast, rows, backtest)
            trained = training.save_model(trained)
    if rows.height:
        with prefix_errors(error_context):
            log_predictions(trained, rows, forecast, warehouse_directory)
    return output


def _get_newest_rows(dataset_plan: DatasetPlan, at: int | None) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns the output's leading columns and the rows with features, for the spine's last cutoff by `at`."""
    spine = dataset_plan.spine
    rows = dataset_plan.filter_rows(dataset_plan.add_features(spine.get_latest_rows(at)))
    columns = [*spine.key, CUTOFF]
    if isinstance(spine, GridSpine) and HORIZON in spine.key:
        rows = rows.sort(*spine.entity, TARGET_TIME, maintain_order=True)
        columns.append(TARGET_TIME)
    return rows.select(*dict.fromkeys(columns)), rows


def _get_request_rows(dataset_plan: DatasetPlan, requests: Any, at: int | None) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Like `_get_newest_rows`, for the user's `requests`."""
    output = _add_cutoffs(
        dataset_plan,
        request_reader.read_requests(
            requests, dataset_plan.project, dataset_plan.reader, lambda _: dataset_plan.retrieval
        ),
        at,
    )
    output = expand_horizons(dataset_plan, output)
    return output, dataset_plan.add_features(conform_to_spine(dataset_plan, output))


def expand_horizons(dataset_plan: DatasetPlan, requests: pl.DataFrame) -> pl.DataFrame:
    """Returns `requests` with a Grid's target times, repeated for each horizon unless they name one."""
    if not isinstance(dataset_plan.spine, GridSpine):
        return requests
    expanded = dataset_plan.spine.add_horizons(requests.with_row_index(_REQUEST_INDEX))
    if expanded.height > requests.height:
        expanded = expanded.sort(_REQUEST_INDEX, TARGET_TIME, maintain_order=True)
    return expanded.drop(_REQUEST_INDEX)


def _check_freshness(dataset_plan: DatasetPlan, cutoffs: pl.Series, reads_spine: bool) -> None:
    """Raises if a source that the predictions need is older than its `max_staleness` at the latest of `cutoffs`."""
    if len(cutoffs):
        tables = [*dataset_plan.retrieval.tables, *([dataset_plan.spine.table.name] if reads_spine else [])]
        latest_cutoff = int(cutoffs.to_physical().to_numpy().max())
        freshness.check_max_staleness(dataset_plan.project, dataset_plan.reader, tables, latest_cutoff)


def _choose_fit_time(context: BacktestContext, at: int | None, default_cutoff: Any) -> int:
    """The fit time for a model that `predict` trains itself: never after `default_cutoff`, that of default requests."""
    latest = times.now() if at is None else at
    if default_cutoff is not None:
        latest = min(latest, default_cutoff)
    if at is None:
        return latest
    fold_fit_time, selected_until = context.get_fit_time(latest), get_selection_time(context.dataset_plan)
    return max(fold_fit_time, min(selected_until, latest))  # a fold before `selected_until` would be refused


def _check_after_training(trained: TrainedModel, cutoffs: pl.Series, zone: str) -> None:
    """Raises unless all `cutoffs` are after the last cutoff that the model was trained on."""
    if (last_cutoff := trained.manifest["last_cutoff"]) is None:
        return
    if early_count := (cutoffs.dt.epoch() <= times.parse_timestamp(last_cutoff, zone)).sum():
        raise DataError(
            f"no trained model qualifies, and one trained for this call would learn from cutoffs up to {last_cutoff}. "
            f"{early_count:,} of {len(cutoffs):,} requests have a cutoff no later than that (the earliest is "
            f"{cutoffs.sort()[0].isoformat()}), so it could have learned their labels. Pass at= with a time no "
            "later than the earliest cutoff, or call train first."
        )


def add_forecast_columns(
    output: pl.DataFrame, trained: TrainedModel, forecast: Forecast, rows: pl.DataFrame, backtest: Backtest
) -> pl.DataFrame:
    """Returns `output` with the columns of the `forecast` for `rows`, and the bounds of the backtest's intervals."""
    columns = forecast.columns
    if backtest.intervals:
        radii = trained.manifest.get("intervals", {})
        horizons = intervals.get_horizons(rows, intervals.is_per_horizon(radii))
        columns += intervals.compute_bounds(forecast.prediction, horizons, radii, backtest.intervals)
    _check_column_names(output, [column.name for column in columns])
    return output.hstack(columns)


def _check_column_names(output: pl.DataFrame, reserved_names: list[str]) -> None:
    if clashes := set(reserved_names) & set(output.columns):
        raise DeclarationError(f"the requests already have {format_names(sorted(clashes))}. Rename or drop it.")


def log_predictions(trained: TrainedModel, rows: pl.DataFrame, forecast: Forecast, directory: Path) -> None:
    """Writes the input `rows` and their `forecast` to the log that `monitor` reads."""
    model = trained.manifest
    frames = {"rows": rows, "forecast": forecast.to_frame()}
    classified = forecast.classes is not None
    if classified:
        frames["classes"] = trained.artifact.read_frame("classes")
    model_info = {name: model[name] for name in ("model", "last_cutoff", "versions")}
    artifact = Artifact(directory / PREDICTIONS_DIRECTORY / model["backtest"] / create_run_id())
    artifact.write_files(frames, {"trained": trained.id, "classified": classified, **model_info})


def _list_input_columns(dataset_plan: DatasetPlan) -> list[str]:
    """Returns the columns that a model, a feature or the label may read."""
    label_columns = dataset_plan.label.read_columns if dataset_plan.label else ()
    other_columns = [*dataset_plan.retrieval.read_columns, *label_columns, *dataset_plan.weight_columns]
    return list(dict.fromkeys([*dataset_plan.columns, *other_columns]))


def _add_cutoffs(dataset_plan: DatasetPlan, requests: pl.DataFrame, at: int | None) -> pl.DataFrame:
    """Adds `cutoff` from the first available of: the requests' column, `at`, the dataset's expression, the time now."""
    cutoff = dataset_plan.dataset.cutoff
    if cutoff_column := expressions.resolve_column_name(CUTOFF, requests.columns):
        requests, cutoff = requests.rename({cutoff_column: CUTOFF}), CUTOFF
    if cutoff is not None and (cutoff_column or (at is None and _has_columns(requests, cutoff, dataset_plan))):
        # An empty plan: the features' columns are resolved later, once a Grid has added its own.
        cutoffs = request_reader.compute_cutoffs(
            requests,
            cutoff,
            RetrievalPlan(dataset_plan.project, dataset_plan.reader, (), ()),
            dataset_plan.project,
            dataset_plan.reader,
        )
    else:
        cutoffs = np.full(requests.height, times.now() if at is None else at)
    check_request_zones(dataset_plan, requests)
    return requests.with_columns(times.to_series(cutoffs, dataset_plan.zone, CUTOFF))


def check_request_zones(dataset_plan: DatasetPlan, requests: pl.DataFrame) -> None:
    """Raises if the input columns of `requests` would mix naive and zoned times."""
    generated_columns = [CUTOFF, TARGET_TIME] if isinstance(dataset_plan.spine, GridSpine) else [CUTOFF]
    used_columns = {
        expressions.resolve_column_name(name, requests.columns)
        for name in _list_input_columns(dataset_plan)
        if name not in generated_columns
    }
    check_zone_consistency(
        dataset_plan.project,
        dataset_plan.reader,
        requests.select(name for name in requests.columns if name in used_columns),
    )


def _has_columns(requests: pl.DataFrame, expression: expressions.Expression, dataset_plan: DatasetPlan) -> bool:
    column_names = expressions.get_referenced_columns(expression, dataset_plan.spine.columns)
    return all(expressions.resolve_column_name(name, requests.columns) for name in column_names)


def conform_to_spine(dataset_plan: DatasetPlan, requests: pl.DataFrame) -> pl.DataFrame:
    """Returns the input columns of `requests`, with the names and types that they have in the spine."""
    input_names = [name for name in _list_input_columns(dataset_plan) if name not in dataset_plan.retrieval.outputs]
    request_names = {
        name: request_name
        for name in input_names
        if (request_name := expressions.resolve_column_name(name, requests.columns))
    }
    required_names = [
        *dataset_plan.retrieval.join_columns,
        *dataset_plan.retrieval.read_columns,
        *dataset_plan.dataset.request,
    ]
    if missing := [name for name in dict.fromkeys(required_names) if name not in request_names]:
        raise DataError(
            f"the requests lack {format_names(missing)}, which dataset '{dataset_plan.dataset.name}' reads. Add it."
        )
    requests = keys.select_comparable(requests, list(dict.fromkeys(request_names.values())))
    for name in dataset_plan.retrieval.join_columns:
        dtypes.check_key_precision(requests[request_names[name]])
    rows = times.convert_to_zone(
        pl.DataFrame({name: requests[request_name] for name, request_name in request_names.items()}), dataset_plan.zone
    )
    return rows.with_columns(
        _cast_to_spine_type(rows[name], dtype)
        for name in request_names
        if name != CUTOFF and (dtype := get_spine_type(dataset_plan, name)) is not None
    )


def get_spine_type(dataset_plan: DatasetPlan, column: str) -> pl.DataType | None:
    """Returns the type that `column` has in the spine's table, or None if it does not come from there."""
    spine = dataset_plan.spine
    if isinstance(spine, GridSpine) and column not in spine.entity:
        return pl.String() if column == HORIZON else None
    return dataset_plan.retriever.indexes.get_schema(spine.table.name).get(column)


def _cast_to_spine_type(column: pl.Series, dtype: pl.DataType) -> pl.Series:
    """Casts `column` to `dtype`, its type in training, if that is lossless. Files and pandas do not preserve types."""
    if not column.count():
        return dtypes.create_nulls(column.name, dtype, len(column))
    if dtype.base_type() in dtypes.TEXT_TYPES and (
        column.dtype.base_type() in dtypes.TEXT_TYPES or column.dtype.is_integer()
    ):
        return column.cast(pl.String)
    if dtype.is_numeric() and column.dtype.is_numeric():
        if dtype.is_float():
            return column.cast(dtype)
        column = dtypes.replace_nans(column)
        converted = dtypes.cast_losslessly(column, dtype)
        return column if converted is None else converted
    if column.dtype.base_type() != dtype.base_type():
        raise DataError(f"the requests' '{column.name}' is {column.dtype}, but the spine's is {dtype}. Cast it.")
    return column
