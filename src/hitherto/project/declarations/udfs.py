"""`ht.udf`: a derived feature that is computed by a plain Python function."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import polars as pl

from hitherto.core.row_functions import RowFunction
from hitherto.errors import DataError, DeclarationError, prefix_errors
from hitherto.project import python_loader
from hitherto.project.declarations import udf_types
from hitherto.project.declarations.signatures import get_parameters
from hitherto.project.fingerprints import python_code

_NAMED_KINDS = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


@dataclass(frozen=True, eq=False)
class Udf(RowFunction):
    """A Python function, the columns that its parameters name, and the type of its result. Created by `ht.udf`."""

    function: Callable[..., Any]
    inputs: tuple[str, ...]
    dtype: pl.DataType
    # The project sets these two if the function imports one of its modules while it runs.
    import_root: Path | None = None
    modules: dict[str, ModuleType] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        """Omits `modules`, which a cluster's worker imports for itself."""
        return Udf, (self.function, self.inputs, self.dtype, self.import_root)

    def __str__(self) -> str:
        return f"ht.udf({self.function.__name__}({', '.join(self.inputs)}))"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the function, so that one decorated with `@ht.udf` can still be tested by itself."""
        return self.function(*args, **kwargs)

    def enable_imports(self) -> AbstractContextManager[None]:
        """Returns a context in which an import inside the function resolves as it would at the top of its file."""
        return python_loader.enable_imports(self.import_root, self.modules) if self.import_root else nullcontext()

    def evaluate_rows(self, columns: Sequence[pl.Series], row_count: int, zone: str) -> pl.Series:
        """Calls the function once for each row. Raises a DataError if it raises or returns another type."""
        rows = zip(*(column.to_list() for column in columns), strict=True) if columns else [()] * row_count
        with self.enable_imports():
            python_code.record_state(self.function, is_running=True)
            try:
                values = self._call_on_rows(rows)
            finally:
                python_code.record_state(self.function, is_running=False)
        try:
            return udf_types.create_result_column(values, self.dtype, zone)
        except (TypeError, ValueError, OverflowError, RuntimeError, pl.exceptions.PolarsError) as error:
            raise DataError(
                f"{self} returned a value that is not {self.dtype}, the type of its return annotation: "
                f"{str(error).splitlines()[0]}. Convert the value, or change the annotation."
            ) from None

    def _call_on_rows(self, rows: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Passes arguments by position where it can, which is several times as fast as by name."""
        function, inputs = self.function, self.inputs
        code = function.__code__ if inspect.isfunction(function) else None
        is_positional = code is not None and code.co_varnames[: code.co_argcount] == inputs
        values = []
        row: tuple[Any, ...] = ()
        try:
            for row in rows:
                values.append(function(*row) if is_positional else function(**dict(zip(inputs, row, strict=True))))
            return values
        except Exception as error:
            arguments = dict(zip(inputs, row, strict=True))
            call = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
            hint = " A null input is passed as None." if any(value is None for value in arguments.values()) else ""
            raise DataError(
                f"{self.function.__name__}({call}) raised {type(error).__name__}: {error}.{hint}"
            ) from error


def udf(function: Callable[..., Any]) -> Udf:
    """Declares a feature of an `ht.Derived` that a Python function computes from one row's values.

    Args:
        function: Each parameter names a feature (`<view>__<feature>`), a request column or `cutoff`, and gets None
            for a null. The return annotation gives the type: `bool`, `int`, `float`, `str`, `bytes`, `date`, `time`,
            `datetime`, `timedelta`, a `list[...]` of one, or a Polars type. It may return None.

    Returns:
        A value for the `features` of an `ht.Derived`.

    Raises:
        DeclarationError: `function` is not a function, takes `*args` or `**kwargs`, or has no such annotation.

    Example:
        def domain(customer__email: str | None) -> str | None:
            return customer__email and customer__email.rpartition("@")[2]

        ht.Derived("contact", features={"domain": ht.udf(domain)})
    """
    if isinstance(function, Udf):
        return function
    with prefix_errors("ht.udf"):
        if not callable(function) or not inspect.isfunction(inspect.unwrap(function)):
            raise DeclarationError(f"expected a Python function, found {function!r}.")
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise DeclarationError(f"{function.__name__} is a coroutine or a generator. Use a function that returns.")
        parameters = get_parameters(function)
        for parameter in parameters.values():
            if parameter.kind not in _NAMED_KINDS:
                raise DeclarationError(
                    f"the parameter '{parameter.name}' of {function.__name__} is {parameter.kind.description}. "
                    "Use a plain parameter for each input."
                )
        return Udf(function, tuple(parameters), udf_types.get_return_dtype(function))
