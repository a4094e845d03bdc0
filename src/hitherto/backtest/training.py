"""Fits a model as a fold at a given time, and saves it for prediction."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from hitherto.backtest import fit_cache, folds, forecasts, intervals, model_dependencies, model_registry, scoring
from hitherto.backtest.context import BacktestContext, resolve_models
from hitherto.backtest.estimators import serialization
from hitherto.backtest.estimators.fit import FittedEstimator, has_class_dtype, predicts_classes
from hitherto.backtest.fit_cache import MODEL_FILE
from hitherto.backtest.forecasts import Forecast
from hitherto.backtest.run_registry import MODELS_DIRECTORY
from hitherto.backtest.selection_time import check_selection_time
from hitherto.core import times
from hitherto.datasets.plan import DatasetPlan
from hitherto.errors import DataError, DeclarationError, WarehouseError, create_not_found_error, prefix_errors
from hitherto.project.declarations.backtests import Backtest, is_baseline
from hitherto.project.fingerprints.declarations import describe_declaration, hash_json
from hitherto.storage.artifacts import Artifact, get_library_versions


@dataclass(frozen=True, repr=False)
class TrainedModel:
    """A fitted and saved model, as returned by `Store.train`. `Store.predict` finds and uses it.

    Attributes:
        manifest: Its metadata, including `snapshot`, `inputs`, `n_train`, `hyperparameters` and `libraries`.

    Example:
        >>> trained = store.train("churn", "boosting", at="2024-06-01")
        >>> trained.estimator.get_params()
    """

    artifact: Artifact
    manifest: dict[str, Any]
    declared: Any  # the model as it is declared today, which determines what code may be loaded
    unsaved_files: Mapping[str, Any] = field(default_factory=dict)  # the artifact's contents, until `save_model`

    @property
    def id(self) -> str:
        """The model's unique id, which is also the name of its directory."""
        return self.manifest["id"]

    @property
    def version(self) -> str:
        """The same as `id`: what `Store.promote_model` and `Store.predict(version=)` take."""
        return self.id

    @property
    def path(self) -> Path:
        """The directory that holds the saved model and its manifest."""
        return self.artifact.directory

    @property
    def fit_at(self) -> int:
        """The fit time, in microseconds since the Unix epoch. Only labels known before it were used."""
        return times.parse_timestamp(self.manifest["fit_at"], "UTC")

    @property
    def estimator(self) -> Any:
        """The fitted estimator, loaded from disk on each access.

        Raises:
            DeclarationError: If the model is an expression.
            WarehouseError: If the file is corrupt, or names code that is not in the declared model or has changed.
        """
        if self.manifest["baseline"]:
            raise DeclarationError(f"model '{self.manifest['model']}' is an expression, and has no estimator.")
        return self._load_fitted().estimator

    def predict_rows(self, rows: pl.DataFrame, zone: str) -> Forecast:
        """Predicts without computing features or logging. `Store.predict` does both.

        Args:
            rows: A frame with the model's input columns.
            zone: The time zone in which an expression model is evaluated.

        Returns:
            The predictions, with any class scores or quantiles.

        Raises:
            DataError: If the estimator fails on `rows`.
        """
        if self.manifest["baseline"]:
            return forecasts.predict_with_expression(self.declared, rows, zone)
        if rows.is_empty():  # estimators reject empty input
            return Forecast.from_frame(self._read_frame("blank"), None)
        names = self.manifest["inputs"]
        inputs = rows if rows.columns == names else pl.DataFrame([rows.get_column(name) for name in names])
        return fit_cache.predict_with_fitted(self._fitted, inputs, self._classes)

    def load(self) -> None:
        """Loads the estimator into memory now, and not in the first call of `predict_rows`.

        Raises:
            WarehouseError: If a file is corrupt, or names code that is not in the declared model or has changed.
        """
        if not self.manifest["baseline"]:
            _ = self._fitted, self._classes

    def check_not_stale(self, dataset_plan: DatasetPlan) -> None:
        """Checks that the declarations that the model relies on are unchanged since training.

        Args:
            dataset_plan: The plan of the dataset as it is declared now.

        Raises:
            WarehouseError: If the inputs, the label or the model's expression changed.
        """
        for name, version in compute_versions(dataset_plan, self.declared).items():
            if self.manifest["versions"][name] == version:
                continue
            details = ""
            if name == "inputs":
                changes = model_dependencies.list_input_changes(
                    dataset_plan.project,
                    dataset_plan.dataset,
                    dataset_plan.retrieval,
                    self.manifest,
                    self.path.parents[2],
                )
                if not changes and "dependencies" in self.manifest:
                    continue
                details = f": {model_dependencies.format_changes(changes)}" if changes else ""
            raise WarehouseError(
                f"its {name} changed after it was trained (version {self.id}){details}. Train it again, either without "
                f"at= or with at= no earlier than its fit time, {self.manifest['fit_at']}. If a version is promoted, "
                "promote the new one."
            )

    @cached_property
    def _fitted(self) -> FittedEstimator:
        return self._load_fitted()

    @cached_property
    def _classes(self) -> pl.Series:
        return self._read_frame("classes").to_series()

    def _read_frame(self, name: str) -> pl.DataFrame:
        return self.unsaved_files[name] if self.unsaved_files else self.artifact.read_frame(name)

    def _load_fitted(self) -> FittedEstimator:
        data = self.unsaved_files.get(MODEL_FILE) or self.artifact.read_bytes(MODEL_FILE)
        with prefix_errors(str(self.path)):
            return serialization.deserialize_estimator(data, self.declared)

    def __repr__(self) -> str:
        return f"TrainedModel('{self.manifest['backtest']}', '{self.manifest['model']}', id='{self.id}')"


def compute_versions(dataset_plan: DatasetPlan, model: Any) -> dict[str, str]:
    """Returns a hash of each declaration that a trained model relies on."""
    dataset = dataset_plan.dataset
    spine = dataset_plan.spine.table.fingerprint if dataset.request or dataset_plan.retrieval.read_columns else None
    return {
        "inputs": hash_json([dataset_plan.compute_input_version(), spine]),
        "label": model_dependencies.hash_label(dataset),
        "expression": hash_json(is_baseline(model) and describe_declaration(model)),
    }


def train_model(context: BacktestContext, name: str, at: int, directory: Path) -> TrainedModel:
    """Fits the model `name` as a fold at `at` would, and saves it."""
    check_selection_time(context.dataset_plan, at, "the fit time")
    return save_model(fit_model(context, name, at, directory))


def fit_model(
    context: BacktestContext, name: str, at: int, warehouse_directory: Path, reusable: bool = True
) -> TrainedModel:
    """Like `train`, but writes nothing. Once saved, only a `reusable` model is returned by `find_model`."""
    model = _get_model(context.models, name)
    timestamp = times.to_datetime(at, context.zone)
    files: dict[str, pl.DataFrame | bytes] = {}
    fit_info: dict[str, Any] = {"n_train": 0, "last_cutoff": None, "libraries": get_library_versions()}
    if cache := context.fit_caches.get(name):
        with (
            prefix_errors(f"model '{name}', fitted at {timestamp}"),
            scoring.suppress_metric_warnings(),
            context.limit_threads(context.get_worker_count(name)),
        ):
            training = context.data_source.get_training_set(
                folds.create_fold_at(context.backtest.windows, at, context.zone)
            )
            _check_class_count(model, training.labels)
            saved = serialization.serialize_estimator(cache.get_or_fit(training, save=False))
            classes = context.classes if context.is_classification else context.classes.clear()
            # Load and predict once, so that a serialization fault fails the training and not a later prediction.
            sample_forecast = fit_cache.predict_with_fitted(
                serialization.deserialize_estimator(saved, model), training.inputs.tail(1), classes
            )
        files = {MODEL_FILE: saved, "classes": classes.to_frame("label"), "blank": sample_forecast.to_frame().clear()}
        fit_info = {
            "n_train": len(training.labels),
            "last_cutoff": times.to_datetime(training.cutoffs[-1], context.zone).isoformat(),
            "fit": cache.get_fit_id(training),
            "hyperparameters": serialization.get_hyperparameters(model),
            "libraries": cache.libraries,
        }
    manifest = {
        "backtest": context.backtest.name,
        "model": name,
        "baseline": is_baseline(model),
        "fit_at": timestamp.isoformat(),
        "standing": reusable,
        "dataset": context.backtest.dataset,
        "snapshot": context.snapshot.id,
        "inputs": context.snapshot.inputs,
        "versions": compute_versions(context.dataset_plan, model),
        "dependencies": model_dependencies.record_dependencies(context.dataset_plan),
        "intervals": intervals.calibrate_model(context, name, at),
        **fit_info,
    }
    # The time of training is in the id, so that the model trained last is always the newest entry.
    artifact = Artifact(
        warehouse_directory / MODELS_DIRECTORY / context.backtest.name / hash_json([manifest, reusable and times.now()])
    )
    return TrainedModel(artifact, manifest, model, files)


def save_model(model: TrainedModel) -> TrainedModel:
    """Writes a result of `fit_model` to the warehouse."""
    model.artifact.write_files(model.unsaved_files, model.manifest)
    return TrainedModel(model.artifact, model.artifact.read_manifest(), model.declared)


def find_model(
    backtest: Backtest, name: str, at: int | None, root: Path, directory: Path, version: object = None
) -> TrainedModel | None:
    """Returns the saved model that `model_registry.select_version` selects, if any."""
    declared = _get_model(resolve_models(backtest, root), name)
    with prefix_errors(f"model '{name}'"):
        entry = model_registry.select_version(directory, backtest.name, name, at, version)
    return None if entry is None else TrainedModel(*entry, declared)


def require_model(
    backtest: Backtest, name: str, at: int | None, root: Path, directory: Path, version: object = None
) -> TrainedModel:
    """Like `find_model`, but raises a WarehouseError if there is none."""
    if (trained := find_model(backtest, name, at, root, directory, version)) is None:
        raise WarehouseError(
            f"model '{name}' has no trained version{'' if at is None else ' with a fit time up to at='}. "
            "Run `hitherto train`, or store.train()."
        )
    return trained


def promote_model(
    backtest: Backtest, name: str, version: object, dataset_plan: DatasetPlan, directory: Path
) -> TrainedModel:
    """Makes `version` serve by default. A version that could not predict is refused."""
    with prefix_errors(backtest.title):
        version = model_registry.parse_version(version)
        trained = require_model(backtest, name, None, dataset_plan.project.root, directory, version)
        with prefix_errors(f"model '{name}' was not promoted"):
            trained.check_not_stale(dataset_plan)
            trained.load()
            model_registry.record_promotion(trained.artifact, name)
    return trained


def _check_class_count(model: Any, labels: pl.Series) -> None:
    """Raises if `labels` are classes, and all the same one."""
    are_classes = predicts_classes(model) or has_class_dtype(labels)
    if are_classes and labels.n_unique() == 1:
        raise DataError(
            f"all {len(labels):,} training labels have the class {labels[0]!r}, so the model could predict no other. "
            "Rows with a null label are not trained on: if null means the other class, fill it in the label's "
            "expression. Otherwise train at a later time, or on a longer window."
        )


def _get_model(models: dict[str, Any], name: str) -> Any:
    if not isinstance(name, str) or name not in models:
        raise create_not_found_error("model", name, models)
    return models[name]
