"""Subclasses of the boosting libraries' estimators that encode inputs for `predict` as was done for `fit`.

Unlike a fit override, an adapter stays after the fit. It has the name and parameters of the class that it adapts.
"""

from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from types import FunctionType
from typing import Any

from hitherto.backtest.estimators.boosters import catboost, xgboost
from hitherto.backtest.estimators.boosters.inputs import convert_mixed_inputs
from hitherto.backtest.estimators.traversal import get_package_name, inherits_from_library, map_object_graph
from hitherto.core.user_code import is_user_code
from hitherto.project.fingerprints import bytecode, python_code

BOOSTER_LIBRARIES = ("lightgbm", "xgboost", "catboost")

_PREDICTION_METHODS = ("predict", "predict_proba", "predict_log_proba", "decision_function", "apply")
# These do not go through `predict`, as the other libraries' do.
_CATBOOST_METHODS = ("score", "staged_predict", "staged_predict_proba", "staged_predict_log_proba", "calc_leaf_indexes")


def adapt_boosters(model: Any) -> Any:
    """Returns `model` with an adapter in place of each booster in it. `model` itself is not changed."""
    if inherits_from_library(model, "lightgbm"):  # it needs an adapter only for the output of other pipeline steps
        return model
    return map_object_graph(model, lambda value: add_adapter(value) if _is_booster(value) else value)


def import_boosters(model: Any) -> set[str]:
    """Imports the installed boosting libraries that the user's code in `model` imports as it runs, and returns them."""
    libraries = {
        statement.module.partition(".")[0]
        for function in python_code.list_reachable_code(model)
        if isinstance(function, FunctionType) and is_user_code(function)
        for statement in bytecode.find_imports(function.__code__)
    }
    return {import_module(name).__name__ for name in BOOSTER_LIBRARIES if name in libraries and find_spec(name)}


def add_adapter(booster: Any) -> Any:
    """Returns a shallow copy of `booster` whose class is its adapter."""
    base: type = type(booster)
    return booster if is_adapted(booster) else _copy_as(booster, _create_adapter_class(base))


def remove_adapter(booster: Any) -> Any:
    """The inverse of `add_adapter`."""
    return _copy_as(booster, type(booster).__mro__[1])


def is_adapted(value: Any) -> bool:
    return type(value).__module__ == __name__


def _is_booster(value: Any) -> bool:
    return inherits_from_library(value, *BOOSTER_LIBRARIES) and hasattr(type(value), "fit")


def _copy_as(instance: Any, new_class: type) -> Any:
    result: Any = object.__new__(new_class)
    vars(result).update(vars(instance))
    return result


@cache
def _create_adapter_class(base: type) -> type:
    libraries = set(map(get_package_name, base.__mro__))
    members: dict[str, Any] = {}
    method_names = list(_PREDICTION_METHODS)
    if "xgboost" in libraries:
        call_method = xgboost.call_prediction_method
        members["classes_"] = property(xgboost.get_classes)
    elif "catboost" in libraries:
        call_method = catboost.call_prediction_method
        members["__sklearn_clone__"] = catboost.clone_estimator
        method_names += _CATBOOST_METHODS
    else:
        call_method = _call_lightgbm_method
    for name in method_names:
        if hasattr(base, name):
            members[name] = _wrap_method(getattr(base, name), call_method)

    def reduce_for_pickle(booster: Any, protocol: Any) -> Any:
        """Pickle cannot import a class that is created at run time."""
        if is_adapted(booster):
            return add_adapter, (remove_adapter(booster),)
        return object.__reduce_ex__(booster, protocol)

    metaclass: Any = type(base)
    return metaclass(base.__name__, (base,), {"__module__": __name__, "__reduce_ex__": reduce_for_pickle, **members})


def _wrap_method(method: Callable[..., Any], call_method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapper(booster: Any, X: Any, *arguments: Any, **options: Any) -> Any:
        return call_method(method, booster, convert_mixed_inputs(X), *arguments, **options)

    return wrapper


def _call_lightgbm_method(method: Callable[..., Any], estimator: Any, x: Any, *arguments: Any, **options: Any) -> Any:
    """A fitted LightGBM estimator encodes a Polars frame by itself: see `EncodingBooster`."""
    return method(estimator, x, *arguments, **options)
