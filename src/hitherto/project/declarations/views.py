"""The declarations of named groups of features, and the selection of features from them."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import FunctionType

import polars as pl

from hitherto.core import expressions
from hitherto.core.expressions import Expression
from hitherto.core.times import Duration, TimeLike
from hitherto.errors import DeclarationError, prefix_errors
from hitherto.project.declarations.base import (
    Declaration,
    Names,
    check_name,
    check_timestamps,
    parse_names,
    parse_schedule,
    set_fields,
)
from hitherto.project.declarations.features import Feature
from hitherto.project.declarations.udfs import Udf

CUTOFF = "cutoff"  # the name of the cutoff in expressions


@dataclass(frozen=True, eq=False)
class FeatureView(Declaration):
    """A named group of features over one table. Each feature's output column is `<view>__<feature>`.

    Args:
        name: The name of the view.
        source: The source or model to read, or its name.
        entity: The column or columns that requests are joined on. Without it, features cover the whole table.
        features: Maps a name to a feature, such as `ht.latest(...)` or `ht.sum(...)`.
        every: A duration. If set, the features are evaluated at the last tick before each cutoff, and are stored as
            a table that SQL can read.
        selected_until: Set by `suggest_features`: the features were chosen on data known before this time, so a
            backtest or a prediction that uses them before it is refused.
        description: Text for the catalogue.

    Raises:
        DeclarationError: An argument is invalid, or `features` is empty.

    Example:
        ht.FeatureView("customer", source="orders", entity="customer_id", features={"n": ht.count(window="7d")})
    """

    kind = "feature view"

    source: str = ""
    _: KW_ONLY
    entity: Names = ()
    features: Mapping[str, Feature] = field(default_factory=dict)
    every: Duration | None = None
    selected_until: TimeLike | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.source,)

    def _normalize_fields(self) -> None:
        set_fields(self, source=get_declaration_name(self.source, "source"), entity=parse_names(self.entity, "entity"))
        set_fields(self, features=_parse_features(self.features))
        for name, feature in self.features.items():
            if not isinstance(feature, Feature):
                if isinstance(feature, Udf):
                    raise DeclarationError(f"'{name}' is {feature}, which can only be a feature of an ht.Derived.")
                raise DeclarationError(f"'{name}' is {feature!r}, not a feature. Try ht.latest(...) or ht.sum(...).")
        set_fields(self, features=_expand_splits(self.features), every=parse_schedule(self.every))
        check_timestamps(self, "selected_until")
        if self.every:
            self._check_scheduled_features()

    def _check_scheduled_features(self) -> None:
        for name, feature in self.features.items():
            with prefix_errors(f"feature '{name}'"):
                if expressions.resolve_column_name(name, self.entity):
                    raise DeclarationError(
                        "in a view with every=, a feature cannot have the name of an entity column. Rename the feature."
                    )
                if isinstance(feature.at, str | pl.Expr):
                    with prefix_errors("with every= there is no request, so at= can name only `cutoff`"):
                        expressions.get_referenced_columns(feature.at, [CUTOFF])


@dataclass(frozen=True, eq=False)
class Derived(Declaration):
    """A named group of features that are computed row by row from other features, request columns and `cutoff`.

    Args:
        name: The name of the view.
        features: Maps a name to an SQL or Polars expression, or an `ht.udf`. Each refers to a feature as
            `<view>__<feature>`.
        selected_until: Set by `suggest_features`: the features were chosen on data known before this time, so a
            backtest or a prediction that uses them before it is refused.
        description: Text for the catalogue.

    Raises:
        DeclarationError: An argument is invalid, or `features` is empty.

    Example:
        ht.Derived("ratios", features={"ratio": "customer__last_amount / customer__spend_30d"})
    """

    kind = "derived view"

    features: Mapping[str, Expression] = field(default_factory=dict)
    selected_until: TimeLike | None = field(default=None, kw_only=True)

    def _normalize_fields(self) -> None:
        set_fields(self, features=_parse_features(self.features))
        check_timestamps(self, "selected_until")
        for name, expression in self.features.items():
            with prefix_errors(f"feature '{name}'"):
                if isinstance(expression, FunctionType):
                    raise DeclarationError(f"found the function {expression.__name__}. Write ht.udf(...) around it.")
                if not isinstance(expression, Udf):
                    expressions.check_type(expression)


@dataclass(frozen=True, eq=False)
class Use:
    """A selection of features with other join columns or another column prefix.

    Args:
        features: `"view"` or the view itself for all of its features, or `"view.feature"` for one.
        on: Maps an entity column of the view to a request column, or to `"view.feature"` for a multi-hop join.
            An entity column that is not listed is joined on the request column of the same name.
        name: The prefix of the output columns. Defaults to the name of the view.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.Use("weather", on={"airport": "dest"}, name="dest_weather")
    """

    features: str
    on: Mapping[str, str] = field(default_factory=dict)
    name: str | None = None

    def __post_init__(self) -> None:
        set_fields(self, features=get_declaration_name(self.features, "features"), on=self.on or {})
        with prefix_errors(f"ht.Use('{self.features}')"):
            if not isinstance(self.on, Mapping) or not all(isinstance(column, str) for column in self.on.values()):
                raise DeclarationError(f"on= maps entity columns to request columns or features, found {self.on!r}.")
            if self.name is not None:
                check_name(self.name, "use")

    @property
    def view(self) -> str:
        """The name of the selected view."""
        return self.features.partition(".")[0]

    @property
    def feature(self) -> str | None:
        """The name of the selected feature, or None if the whole view is selected."""
        return self.features.partition(".")[2] or None


FeatureSelection = str | Use | Declaration | Sequence[str | Use | Declaration]


def parse_feature_selection(selection: FeatureSelection) -> tuple[Use, ...]:
    """Returns `selection`, in any of its accepted forms, as a tuple of `Use`."""
    items = selection if isinstance(selection, list | tuple) else [selection]
    return tuple(item if isinstance(item, Use) else Use(get_declaration_name(item, "features")) for item in items)


def get_declaration_name(value: object, option: str) -> str:
    """Returns the name of `value`, which is a declaration or a name. Error messages name `option`."""
    if isinstance(value, Declaration):
        return value.name
    if not isinstance(value, str) or not value:
        raise DeclarationError(f"{option}= takes a name, found {value!r}.")
    return value


def _expand_splits(features: Mapping[str, Feature]) -> dict[str, Feature]:
    """Replaces each feature that has `by=` with one for each of its values."""
    expanded: dict[str, Feature] = {}
    for name, feature in features.items():
        with prefix_errors(f"feature '{name}'"):
            for column, part in feature.expand_split(name).items():
                if column in expanded:
                    raise DeclarationError(f"with by=, two features are named '{column}'. Rename one of them.")
                expanded[column] = part
    return expanded


def _parse_features(features: object) -> dict:
    if not isinstance(features, Mapping) or not features or not all(isinstance(n, str) and n for n in features):
        raise DeclarationError(f"features= takes a dict from names to features, with at least one; found {features!r}.")
    return dict(features)
