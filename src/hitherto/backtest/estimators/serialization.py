"""Fingerprints, describes, saves and loads estimators, without pickle."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from sklearn.ensemble._hist_gradient_boosting.predictor import TreePredictor

from hitherto.backtest.estimators.allowlist import LoadAllowlist
from hitherto.backtest.estimators.boosters.adapters import add_adapter, is_adapted, remove_adapter
from hitherto.backtest.estimators.fit import FittedEstimator, clone_unfitted, guard_boosters
from hitherto.backtest.estimators.traversal import get_estimator_parameters, map_object_graph
from hitherto.core.user_code import is_user_code
from hitherto.errors import HithertoError, WarehouseError, format_names
from hitherto.project.fingerprints import python_code
from hitherto.storage import stored_names


@dataclass
class SavedCode:
    """A reference to a user's class or function. On loading it is looked up in the declared model, not imported."""

    name: str
    fingerprint: str  # detects changed code, and distinguishes lambdas and closures of one name

    def __call__(self) -> None:
        """Exists because the function of a `partial` must be callable."""
        raise TypeError(f"{self.name} is not loaded")


@dataclass
class SavedInstance:
    """An instance of a user's class."""

    instance_class: Any
    state: Any


@dataclass
class SavedMethod:
    """A user's method, and the object or class that it is bound to."""

    function: Any
    owner: Any


@dataclass
class SavedBooster:
    """A booster without its adapter class, which is created again on loading."""

    booster: Any


@dataclass
class SavedTrees:
    """All trees of a histogram boosting model. Saving each separately would add a tenth to the fit time."""

    trees_per_iteration: int
    arrays: dict[str, tuple[np.ndarray, np.ndarray]]  # by attribute: concatenated values, and each tree's end offset


def compute_fingerprint(model: Any) -> str:
    """Returns a hash of the parameters and user code of `model`. Fitted or logged state does not affect it."""
    with suppress(Exception):  # a failure to clone is reported when the model is fitted
        model = clone_unfitted(model)
    return python_code.describe_code(model)


def get_hyperparameters(model: Any) -> dict[str, Any]:
    """Returns the parameters of `model` as JSON data. Other values, including NaN, become strings."""
    return {
        name: _to_json(value)
        for name, value in get_estimator_parameters(model, deep=True).items()
        if not name.endswith("_")
    }


def find_libraries(model: Any) -> list[str]:
    """Returns the distributions, other than scikit-learn, that define the estimators in `model`."""
    return sorted(
        {name for package in LoadAllowlist(model).packages - {"sklearn"} for name in _find_distributions(package)}
    )


def serialize_estimator(fitted: FittedEstimator) -> bytes:
    """Returns `fitted` as a skops file. Raises a HithertoError if it cannot be serialized."""
    import skops.io

    try:
        # The encoder is loaded first, to give its categories their codes before any frame in the estimator does.
        data = skops.io.dumps(
            {"encoder": fitted.encoder, "estimator": map_object_graph(fitted.estimator, _to_saved_form)}
        )
        return stored_names.convert_to_stored_names(data)
    except Exception as error:
        raise WarehouseError(
            f"skops cannot save it: {type(error).__name__}: {error}. Keep only arrays, frames, estimators and plain "
            "data in a fitted estimator, or leave the rest out in __getstate__."
        ) from error


def deserialize_estimator(data: bytes, declared: Any) -> FittedEstimator:
    """Loads a skops file. Raises a HithertoError if `data` is corrupt, or names code that `declared` does not allow."""
    import skops.io

    guard_boosters(declared)
    allowlist = LoadAllowlist(declared)
    internal_names = {entry.current_name for entry in stored_names.STORED_CLASSES}
    try:
        data = stored_names.convert_to_current_names(data)
        type_names = skops.io.get_untrusted_types(data=data)
        if rejected := [name for name in type_names if name not in internal_names and not allowlist.is_allowed(name)]:
            raise _create_untrusted_error(rejected)
        saved = skops.io.loads(data, type_names)
        return FittedEstimator(
            map_object_graph(saved["estimator"], lambda value: _from_saved_form(value, allowlist)), saved["encoder"]
        )
    except HithertoError:
        raise
    except Exception as error:
        raise WarehouseError(
            f"the saved model is damaged ({type(error).__name__}: {error}). Train it again."
        ) from error


def _to_saved_form(value: Any) -> Any:
    if isinstance(value, type | FunctionType):
        return SavedCode(_get_qualified_name(value), python_code.describe_code(value)) if is_user_code(value) else value
    if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType) and is_user_code(value.__func__):
        return SavedMethod(_to_saved_form(value.__func__), map_object_graph(value.__self__, _to_saved_form))
    if is_adapted(value):
        return SavedBooster(_to_saved_form(remove_adapter(value)))
    if is_user_code(type(value)):
        return SavedInstance(_to_saved_form(type(value)), value.__getstate__())
    if type(value) is list and value and all(_is_tree_list(item) for item in value):
        columns = {name: [vars(tree)[name] for trees in value for tree in trees] for name in vars(value[0][0])}
        arrays = {
            name: (np.concatenate(chunks), np.cumsum([len(chunk) for chunk in chunks]))
            for name, chunks in columns.items()
        }
        return SavedTrees(len(value[0]), arrays)
    return value


def _from_saved_form(value: Any, allowlist: LoadAllowlist) -> Any:
    if isinstance(value, SavedCode):
        return _find_declared_code(value, allowlist)
    if isinstance(value, SavedMethod):
        return MethodType(value.function, value.owner)
    if isinstance(value, SavedBooster):
        return add_adapter(value.booster)
    if isinstance(value, SavedInstance):
        if not any(value.instance_class is code for code in allowlist.user_code):
            raise _create_untrusted_error([value.instance_class])
        instance = value.instance_class.__new__(value.instance_class)
        getattr(instance, "__setstate__", vars(instance).update)(value.state or {})
        return instance
    if isinstance(value, SavedTrees):
        columns = [np.split(values, ends[:-1]) for values, ends in value.arrays.values()]
        trees = [TreePredictor(**dict(zip(value.arrays, row, strict=True))) for row in zip(*columns, strict=True)]
        return [trees[i : i + value.trees_per_iteration] for i in range(0, len(trees), value.trees_per_iteration)]
    return value


def _find_declared_code(saved: SavedCode, allowlist: LoadAllowlist) -> Any:
    """Returns the declared model's class or function that is named as `saved` is, and has not changed since."""
    candidates = [code for code in allowlist.user_code if _get_qualified_name(code) == saved.name]
    if not candidates:
        raise _create_untrusted_error([saved.name])
    for code in candidates:
        if saved.fingerprint in (python_code.describe_code(code), python_code.describe_format_1(code)):
            return code
    raise WarehouseError(
        f"'{saved.name}', or a function or value that it uses, changed after the model was trained (an upgrade of "
        "Python may count as a change). Declare the model as it was when it was trained, or train it again."
    )


def _is_tree_list(value: Any) -> bool:
    return type(value) is list and bool(value) and type(value[0]) is TreePredictor


def _get_qualified_name(code: Any) -> str:
    return f"{code.__module__}.{code.__qualname__}"


def _create_untrusted_error(names: list[Any]) -> WarehouseError:
    return WarehouseError(
        f"the saved model names {format_names(names)}, which the declared model gives no reason to trust, so it "
        "was not "
        "loaded. Declare the model as it was when it was trained, or train it again."
    )


def _to_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, int | str | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return re.sub(r" at 0x[0-9a-fA-F]+", "", " ".join(repr(value).split()))


@cache
def _find_distributions(package: str) -> list[str]:
    try:
        return [metadata.distribution(package).name]
    except metadata.PackageNotFoundError:
        return metadata.packages_distributions().get(package, [])  # slow: it reads every distribution
