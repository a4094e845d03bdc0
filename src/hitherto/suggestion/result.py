"""The result of a search: its ranking, its declarations, and those as a Python file."""

import keyword
import os
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import polars as pl

from hitherto.errors import DeclarationError, WarehouseError
from hitherto.project.declarations.views import Derived, FeatureView, Use
from hitherto.suggestion.candidates import Call, Candidate, format_literal

_MAX_LINE_LENGTH = 120
_HEADER = '''"""Features suggested for the dataset {dataset}, from what was known before {until}.

Each comment gives the feature's share of the gain on out-of-time folds. Edit any of them, but keep
`selected_until`: it stops a backtest from being scored on the periods that chose them.

Pass `features`, at the end of this file, to a dataset: ht.Dataset(..., features=features).
"""

import hitherto as ht
'''


class Suggestion:
    """Features that helped to predict a label out of time, as `Store.suggest_features` returns them.

    Attributes:
        ranking: A row for each candidate, best first. `feature` is its column's name, `definition` its declaration,
            and `kept` whether it is in `features`. `score` is its share of the reduction in error on later rows, or
            0 if it was dropped before the last models. `univariate_score` is the share of the label's variance that it
            explains alone. `reason` says why it was not kept.
        declarations: The views to register.
        features: The value for a dataset's `features=`.

    Example:
        suggestion = store.suggest_features("churn", until="2024-07-01")
        store.register(suggestion.declarations)
    """

    def __init__(
        self, ranking: pl.DataFrame, scores: Mapping[Candidate, float], dataset: str, until: str, root: Path
    ) -> None:
        """`scores` has the kept candidates, best first. `root` is the project's directory."""
        self.ranking = ranking
        self._scores, self._dataset, self._until, self._root = scores, dataset, until, root
        self._views: dict[str, list[Candidate]] = {}
        declared = dict.fromkeys([*scores, *(other for candidate in scores for other in candidate.dependencies)])
        for candidate in sorted(declared, key=lambda candidate: candidate.path is None):
            self._views.setdefault(candidate.view, []).append(candidate)
        self.declarations = [self._declare_view(candidates) for candidates in self._views.values()]
        self.features = [item for candidates in self._views.values() for item in self._select_outputs(candidates)]

    def to_python(self) -> str:
        """Returns the source code that declares `declarations`, and `features` as a variable of that name."""
        items = "".join(f"    {_format_selection(item)},\n" for item in self.features)
        header = _HEADER.format(dataset=repr(self._dataset), until=self._until)
        return "\n".join([header, *map(self._format_view, self._views.values()), f"features = [\n{items}]\n"])

    def write(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Writes `to_python()` to a file. In `features/`, it is read when a `Store` is next opened.

        Args:
            path: The file, relative to the project's directory.
            overwrite: Whether to replace an existing file that has other content.

        Returns:
            The file's absolute path.

        Raises:
            DeclarationError: The file exists with other content, and `overwrite` is false.
            WarehouseError: The file cannot be written.

        Example:
            suggestion.write("features/suggested.py")
        """
        target, content = self._root / Path(path).expanduser(), self.to_python().encode()
        try:
            if not overwrite and target.exists() and target.read_bytes() != content:
                raise DeclarationError(
                    f"{target} exists and has other content. Use another path, or overwrite=True (--overwrite)."
                )
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        except OSError as error:
            raise WarehouseError(f"cannot write {target}: {error.strerror}. Use another path.") from None
        return target

    def __repr__(self) -> str:
        return f"Suggestion('{self._dataset}', kept={len(self._scores)}, candidates={self.ranking.height})"

    def _declare_view(self, candidates: Sequence[Candidate]) -> FeatureView | Derived:
        name, path = candidates[0].view, candidates[0].path
        if path is None:
            return Derived(name, {c.name: str(c.definition) for c in candidates}, selected_until=self._until)
        return FeatureView(
            name,
            path.table.name,
            entity=path.entity,
            features={c.name: c.definition.create_feature() for c in candidates if isinstance(c.definition, Call)},
            selected_until=self._until,
            description=path.description,
        )

    def _select_outputs(self, candidates: Sequence[Candidate]) -> list[str | Use]:
        """Selects a whole view, unless it has features that are only inputs of others."""
        outputs, path = [c.reference for c in candidates if c in self._scores], candidates[0].path
        names = [candidates[0].view] if len(outputs) == len(candidates) else outputs
        return [Use(name, on=path.mapping) if path and path.mapping else name for name in names]

    def _format_view(self, candidates: Sequence[Candidate]) -> str:
        name, path = candidates[0].view, candidates[0].path
        variable = name if name.isidentifier() and not keyword.iskeyword(name) else f"view_{name}"
        lines = [f"{variable} = ht.{'FeatureView' if path else 'Derived'}(", f"    {format_literal(name)},"]
        if path:
            lines.append(f"    source={format_literal(path.table.name)},")
        if path and path.entity:
            lines.append(f"    entity={format_literal(path.entity if len(path.entity) > 1 else path.entity[0])},")
        lines.append("    features={")
        lines += [_format_feature(candidate, self._scores.get(candidate, 0)) for candidate in candidates]
        lines += ["    },", f"    selected_until={format_literal(self._until)},"]
        if path:
            lines.append(f"    description={format_literal(path.description)},")
        return "\n".join([*lines, ")\n"])


def _format_feature(candidate: Candidate, score: float) -> str:
    """Returns an entry of `features=`, on several lines if one would be too long."""
    definition, key = candidate.definition, f"        {format_literal(candidate.name)}:"
    comment = f"  # {score:.1%}" if score > 0 else "  # read by another feature"
    line = f"{key} {definition if isinstance(definition, Call) else format_literal(definition)},{comment}"
    if len(line) <= _MAX_LINE_LENGTH:
        return line
    if isinstance(definition, Call):
        opening, parts = f"ht.{definition.function}(", [f"{argument}," for argument in definition.format_arguments()]
    else:
        wrapped = textwrap.wrap(definition, 100, drop_whitespace=False, break_long_words=False)
        opening, parts = "(", [format_literal(part) for part in wrapped]
    return "\n".join([f"{key} {opening}{comment}", *(f"            {part}" for part in parts), "        ),"])


def _format_selection(item: str | Use) -> str:
    if isinstance(item, str):
        return format_literal(item)
    return f"ht.Use({format_literal(item.features)}, on={format_literal(dict(item.on))})"
