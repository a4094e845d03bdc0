"""The import context of a project's Python models and udfs, and the record of the variables that they mutate."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from hitherto.errors import HithertoError
from hitherto.project import python_loader
from hitherto.project.declarations.base import Declaration, set_fields
from hitherto.project.declarations.models import Model
from hitherto.project.declarations.udfs import Udf
from hitherto.project.declarations.views import Derived
from hitherto.project.fingerprints import python_code


@dataclass
class PythonModelContext:
    root: Path
    modules: dict[str, ModuleType] = field(default_factory=dict)  # the imported `features` modules, by name
    importing_models: set[str] = field(default_factory=set)  # those that import the user's modules when they run

    def inspect_models(self, declarations: Iterable[Declaration]) -> None:
        """Records initial values before any model or udf can run and mutate a variable that another one reads."""
        for declaration in declarations:
            if isinstance(declaration, Model) and declaration.function and self._inspect_function(declaration.function):
                self.importing_models.add(declaration.name)
            for feature in declaration.features.values() if isinstance(declaration, Derived) else ():
                if isinstance(feature, Udf) and self._inspect_function(feature.function):
                    set_fields(feature, import_root=self.root, modules=self.modules)

    def enable_imports(self, model: Declaration) -> AbstractContextManager[None]:
        """Returns a context in which an import inside `model` resolves as it would at the top of the model's file.

        The context holds a process-wide lock, so it is empty for a model that has no such import.
        """
        if model.name in self.importing_models:
            return python_loader.enable_imports(self.root, self.modules)
        return nullcontext()

    @contextmanager
    def track_mutations(self, model: Model) -> Iterator[None]:
        """Attributes the mutations made in the block to `model`, so that later ones are recognized as edits."""
        self._record_state(model, is_running=True)
        try:
            yield
        finally:
            self._record_state(model, is_running=False)

    def _inspect_function(self, function: Callable[..., Any]) -> bool:
        """Records the initial values that `function` reads, and returns whether it imports the user's modules."""
        has_local_imports = False
        # Computing the function's fingerprint raises these errors again, if the function is needed.
        with suppress(HithertoError, RecursionError), python_loader.enable_imports(self.root, self.modules):
            has_local_imports = python_code.has_local_imports(function)
            python_code.describe_code(function)
        return has_local_imports

    def _record_state(self, model: Model, *, is_running: bool) -> None:
        if model.function is not None:
            with self.enable_imports(model):
                python_code.record_state(model.function, is_running=is_running)
