"""A candidate feature, and the join path along which it reads."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from hitherto.project.declarations import features
from hitherto.project.declarations.features import Feature
from hitherto.suggestion.profiles import TableProfile


@dataclass(frozen=True)
class Call:
    """A call of a feature function, which gives both a declaration and its source code."""

    function: str
    arguments: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    def create_feature(self) -> Feature:
        """Returns the result of the call."""
        return getattr(features, self.function)(*self.arguments, **self.options)

    def format_arguments(self) -> list[str]:
        """Returns the source code of each argument and option."""
        options = [f"{name}={format_literal(value)}" for name, value in self.options.items()]
        return [*map(format_literal, self.arguments), *options]

    def __str__(self) -> str:
        return f"ht.{self.function}({', '.join(self.format_arguments())})"


@dataclass(frozen=True, eq=False)
class JoinPath:
    """A table and the keys on which the spine reaches it. Its candidates become the features of one view."""

    view: str
    table: TableProfile
    on: Mapping[str, str]  # entity column of the table -> spine column; empty for the whole table or a second hop
    link: "tuple[str, Candidate] | None" = None  # of a second hop: the entity column, and the feature that gives it

    @property
    def entity(self) -> list[str]:
        """The table's columns that it is joined on."""
        return [self.link[0]] if self.link else list(self.on)

    @property
    def mapping(self) -> dict[str, str]:
        """The `on=` of the view's `ht.Use`. Empty if the view joins on the spine's columns of the same name."""
        if self.link:
            return {self.link[0]: self.link[1].reference}
        return {column: key for column, key in self.on.items() if column != key}

    @property
    def description(self) -> str:
        """A phrase for the view's `description`."""
        if self.link:
            key = self.link[1]
            assert key.path is not None
            return f"{self.table.name} by {self.link[0]}, taken from {key.path.description}"
        return f"{self.table.name} by {' and '.join(self.on.values())}" if self.on else f"all of {self.table.name}"


@dataclass(frozen=True, eq=False)
class Candidate:
    """A feature of a path's view or, without a `path`, the SQL of a derived feature."""

    view: str
    name: str
    definition: Call | str
    priority: int  # those with a lower value are computed first
    path: JoinPath | None = None
    inputs: tuple["Candidate", ...] = ()  # of a derived feature

    @property
    def column(self) -> str:
        """The name of its output column."""
        return f"{self.view}__{self.name}"

    @property
    def reference(self) -> str:
        """Its name in a selection of features."""
        return f"{self.view}.{self.name}"

    @property
    def dependencies(self) -> tuple["Candidate", ...]:
        """The other features that must be declared with it."""
        return (self.path.link[1],) if self.path and self.path.link else self.inputs

    @property
    def required_outputs(self) -> tuple["Candidate", ...]:
        """Itself, and those dependencies that need an `ht.Use` and so can only be read if they are outputs too."""
        return self, *(other for other in self.dependencies if other.path and other.path.mapping)


def format_literal(value: object) -> str:
    """Returns a string, a number, or a list or dict of them as Python source, preferring double quotes."""
    if isinstance(value, str) and '"' not in value:
        return json.dumps(value, ensure_ascii=False) if value.isprintable() else repr(value)
    if isinstance(value, list):
        return f"[{', '.join(map(format_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{format_literal(k)}: {format_literal(v)}" for k, v in value.items()) + "}"
    return repr(value)


def create_name(*parts: object) -> str:
    """Returns the `parts` that are not None as one identifier in snake case."""
    text = "_".join(str(part) for part in parts if part is not None)
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", text).lower())
    return "_".join(words)[:80].rstrip("_") or "value"


def reserve_name(name: str, used_names: set[str]) -> str:
    """Returns `name`, with a number appended if it is in `used_names`, and adds the result to them."""
    unique_name, number = name, 1
    while unique_name in used_names:
        number += 1
        unique_name = f"{name}_{number}"
    used_names.add(unique_name)
    return unique_name
