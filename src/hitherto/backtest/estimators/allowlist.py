"""Which classes and functions a saved model may name."""

import sys
from functools import cached_property
from types import FunctionType
from typing import Any

from hitherto.backtest.estimators.boosters.adapters import import_boosters
from hitherto.backtest.estimators.traversal import get_package_name, map_object_graph
from hitherto.core.user_code import is_user_code
from hitherto.project.fingerprints import python_code

# Plain data, and what scikit-learn's estimators keep from outside its own estimator packages.
_SAFE_NAMES = {
    *(f"builtins.{name}" for name in ("NoneType", "dict", "frozenset", "object", "range")),
    *(f"collections.{name}" for name in ("Counter", "OrderedDict", "deque")),
    *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
    "functools.partial",
    "numpy.dtype",
    "polars.dataframe.frame.DataFrame",
    "polars.series.series.Series",
    "scipy.interpolate._bsplines._BSpline",
    "scipy._lib.array_api_compat.numpy._aliases.asarray",  # in a spline
    "scipy.interpolate._bsplines.BSpline",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils._metadata_requests.MetadataRequest",  # in the scorer of TunedThresholdClassifierCV
    "sklearn.utils._metadata_requests.MethodMetadataRequest",
    "sklearn.utils.validation.check_array",
    "zoneinfo.ZoneInfo",
}
# The state of an expression or a query may hold pickled functions, which Polars would load.
_UNPICKLING_PREFIXES = ("polars.expr.", "polars.lazyframe.", "polars.selectors.", "polars._plr.", "builtins.Py")
# scikit-learn's utility modules: they hold no fitted state, and some access files.
_UTILITY_MODULES = {"_build_utils", "callback", "conftest", "datasets", "externals", "tests", "utils"}


class LoadAllowlist:
    """The classes and functions that the `declared` model justifies loading. A file's names import nothing."""

    def __init__(self, declared: Any) -> None:
        self._declared = declared

    @cached_property
    def user_code(self) -> list[Any]:
        """The user's classes and functions that the model references, directly or through their code."""
        return [code for code in self._reachable_code if is_user_code(code)]

    @cached_property
    def packages(self) -> set[str]:
        """The installed packages of its estimators, and the boosting libraries that its code imports."""
        estimator_classes = [code for code in self._reachable_code if isinstance(code, type) and hasattr(code, "fit")]
        return import_boosters(self._declared) | {
            get_package_name(base)
            for estimator_class in estimator_classes
            for base in estimator_class.__mro__
            if hasattr(base, "fit") and not is_user_code(base)
        }

    def is_allowed(self, name: str) -> bool:
        """Whether `name`, a qualified name that skops does not trust by default, may be loaded."""
        if name in _SAFE_NAMES:
            return True
        if name.startswith(_UNPICKLING_PREFIXES):
            return False
        module, _, attribute = name.rpartition(".")
        package, *submodules = module.split(".")
        definition = getattr(sys.modules.get(module), "__dict__", {}).get(attribute)
        # A module also holds what it imported, which may be anything.
        if getattr(definition, "__module__", None) == module and _UTILITY_MODULES.isdisjoint(submodules):
            if isinstance(definition, type) and (package == "sklearn" or package in self.packages):
                return True
            if isinstance(definition, FunctionType) and module.startswith("sklearn.metrics."):  # in a search's scorer
                return True
        return name in self._parameter_code_names

    @cached_property
    def _reachable_code(self) -> list[Any]:
        return python_code.list_reachable_code(self._declared)

    @cached_property
    def _parameter_code_names(self) -> set[str]:
        """The names of the classes and functions in the model's parameters, without those that user code only calls."""
        names = set()

        def record_name(value: Any) -> Any:
            code = value if callable(value) and hasattr(value, "__name__") else type(value)
            names.add(f"{getattr(code, '__module__', None)}.{code.__name__}")
            return value

        map_object_graph(self._declared, record_name)
        return names
