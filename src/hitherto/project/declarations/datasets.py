"""The declaration of a dataset: its rows, their cutoffs, their features and their label."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from hitherto.core import expressions, schema_validation, times
from hitherto.core.expressions import Expression
from hitherto.core.times import Duration, DurationLike, TimeLike
from hitherto.errors import DeclarationError, format_names, prefix_errors
from hitherto.project.declarations.base import (
    NOT_FINGERPRINTED,
    Declaration,
    Names,
    check_expressions,
    check_timestamps,
    parse_duration_option,
    parse_names,
    set_fields,
)
from hitherto.project.declarations.features import Feature
from hitherto.project.declarations.views import FeatureSelection, get_declaration_name, parse_feature_selection

_AUDIT_CHECKS = ("proof", "side door", "suspect", "arrival")  # the checks that report findings


@dataclass(frozen=True, eq=False)
class Grid:
    """A spine with a row for each cutoff, listed or `start + k * every`, and each entity with a visible row then.

    Args:
        source: The table that supplies the entities, or its name.
        entity: The entity column or columns. Without it, there is one row for each cutoff.
        every: The duration between cutoffs. Required without `cutoffs`.
        start: The first cutoff. Required without `cutoffs`.
        end: The exclusive upper bound of the cutoffs.
        cutoffs: A list of times, instead of `start`, `every` and `end`. Their order and repeats do not matter.
        active_within: A duration. An entity is included only if it has an event that recently before the cutoff.
        horizons: Durations. Each row is repeated for each of them, with the columns `horizon` and `target_time`.

    Raises:
        DeclarationError: An argument is invalid, or there is neither `cutoffs` nor both `start` and `every`.

    Example:
        ht.Grid("orders", entity="customer_id", every="1w", start="2011-03-07", active_within="90d")
    """

    source: str
    _: KW_ONLY
    entity: Names = ()
    every: DurationLike | None = None
    start: TimeLike | None = None
    end: TimeLike | None = None
    cutoffs: Sequence[TimeLike] | None = None
    active_within: DurationLike | None = None
    horizons: Sequence[DurationLike] = ()

    def __post_init__(self) -> None:
        with prefix_errors("ht.Grid"):
            if self.cutoffs is not None:
                if any(option is not None for option in (self.start, self.every, self.end)):
                    raise DeclarationError("cutoffs= lists all cutoffs. Remove start=, every= and end=.")
                set_fields(self, cutoffs=_parse_cutoffs(self.cutoffs))
            elif self.start is None or self.every is None:
                raise DeclarationError(
                    "start= and every= are required, as in start='2024-01-01', every='1d', unless cutoffs= is given."
                )
            check_timestamps(self, "start", "end")
            set_fields(
                self, source=get_declaration_name(self.source, "source"), entity=parse_names(self.entity, "entity")
            )
            set_fields(
                self,
                every=parse_duration_option(self.every, "every"),
                active_within=parse_duration_option(self.active_within, "active_within"),
            )
            horizons: Any = self.horizons if isinstance(self.horizons, list | tuple) else [self.horizons]
            horizon_texts = [h if isinstance(h, str) else str(Duration.parse(h)) for h in horizons if h is not None]
            set_fields(self, horizons=parse_names(horizon_texts, "horizons"))
            for horizon in self.horizons:
                parse_duration_option(horizon, "horizons", allow_zero=True)


@dataclass(frozen=True, eq=False)
class Label:
    """The outcome that a dataset predicts. A label that is not final yet is null.

    Args:
        value: An expression over the spine's own fact, or a forward-looking feature of `source`: `ht.lead`, or an
            aggregate with `window=`, which then covers `[anchor, anchor + window)`.
        source: The table that a feature reads, or its name. Defaults to the spine's table.
        entity: The column or columns that a feature is joined on. Defaults to the entity of the `ht.Grid`.
        then: An expression over `value` and the dataset's features that gives the final label.
        settle: The duration to wait for revisions after the window's end, the time of a lead, or the cutoff of
            an expression.

    Raises:
        DeclarationError: An argument is invalid, a feature has no end time, or an expression has `source` or `entity`.

    Example:
        ht.Label("arr_delay", then="value > carrier__mean_delay")
        ht.Label(ht.count(window="30d"), source="orders", entity="customer_id", then="value = 0", settle="2d")
    """

    value: Expression | Feature
    _: KW_ONLY
    source: str | None = None
    entity: Names = ()
    then: Expression | None = None
    settle: DurationLike | None = None

    def __post_init__(self) -> None:
        with prefix_errors("ht.Label"):
            set_fields(
                self,
                entity=parse_names(self.entity, "entity"),
                settle=parse_duration_option(self.settle, "settle", allow_zero=True),
            )
            set_fields(self, source=None if self.source is None else get_declaration_name(self.source, "source"))
            check_expressions(self, "then")
            if not isinstance(self.value, Feature):
                expressions.check_type(self.value)
                if self.source is not None or self.entity:
                    raise DeclarationError(
                        "an expression reads the spine's own fact. Remove source= and entity=, and declare when "
                        "its value arrives with the source's late=."
                    )
                return
            self.value.check_usable_as_label()
            if self.value.function != "lead" and self.value.window is None:
                raise DeclarationError(
                    f"this ht.{self.value.function} has no window=, so the label would never be finished. "
                    "Use ht.lead, as in ht.lead('x', '0h', at='target_time'), or an aggregate with window=."
                )


@dataclass(frozen=True, eq=False)
class Dataset(Declaration):
    """A training set: the rows of a spine, each with the features known at its cutoff and with its label.

    Args:
        name: The name of the dataset.
        spine: An `ht.Grid`, or a table or its name for one row for each of its facts.
        cutoff: An expression for the time at which each fact is predicted. Required for a table; invalid for a grid.
        features: The views, `"view.feature"` names and `ht.Use` selections to join.
        label: The `ht.Label`, if any.
        request: The spine's columns that are model inputs. No other column of the spine is.
        trust: The spine's columns that arrive with the request, and so may be read from a fact that was recorded
            after its cutoff. Invalid for a grid.
        where: A condition on the features, `cutoff` and the spine's columns. Only rows where it is true are kept.
        weight: An expression for each row's weight in fits and scores, over what `where` may name. It must be a
            finite number, 0 or more.
        checks: A pandera schema that the snapshot's rows must satisfy.
        accept: Maps an audit finding to the reason why it is no leak, as in `{"suspect: customer__plan": "..."}`.
        description: Text for the catalogue.

    Raises:
        DeclarationError: An argument is invalid, or does not apply to this kind of spine.

    Example:
        ht.Dataset("delays", spine="flights", cutoff="sched_dep - interval 2 hour", features=["weather"],
                   label=ht.Label("arr_delay > 15"))
    """

    kind = "dataset"
    namespace = "dataset"

    spine: str | Grid = ""
    _: KW_ONLY
    cutoff: Expression | None = None
    features: FeatureSelection = ()
    label: Label | None = None
    request: Names = ()
    trust: Names = ()
    where: Expression | None = None
    weight: Expression | None = None
    checks: Any = field(default=None, metadata=NOT_FINGERPRINTED)
    accept: Mapping[str, str] = field(default_factory=dict, metadata=NOT_FINGERPRINTED)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the spine's table and of the label's table, in that order."""
        spine = self.spine.source if isinstance(self.spine, Grid) else self.spine
        return spine, (self.label and self.label.source) or spine

    def _normalize_fields(self) -> None:
        set_fields(self, features=parse_feature_selection(self.features))
        set_fields(self, request=parse_names(self.request, "request"), trust=parse_names(self.trust, "trust"))
        if self.label is not None and not isinstance(self.label, Label):
            raise DeclarationError(f"label= takes an ht.Label, found {self.label!r}. Write ht.Label(...) around it.")
        check_expressions(self, "cutoff", "where", "weight")
        schema_validation.check_type(self.checks)
        set_fields(self, accept=_parse_accepted_findings(self.accept))
        if isinstance(self.spine, Grid):
            if self.cutoff is not None or self.trust:
                raise DeclarationError("a Grid makes its own rows and cutoffs. Remove cutoff= and trust=.")
            if self.label and not isinstance(self.label.value, Feature):
                raise DeclarationError(
                    "a Grid's row has no fact for a label to read. Use ht.lead, or an aggregate with window=."
                )
            return
        set_fields(self, spine=get_declaration_name(self.spine, "spine"))
        if self.cutoff is None:
            raise DeclarationError(
                "cutoff= is required. Give the time at which each row is predicted, such as "
                "'departs_at - interval 2 hour'."
            )


def _parse_cutoffs(cutoffs: object) -> tuple[TimeLike, ...]:
    """Returns the distinct `cutoffs` in a canonical order, so that a fingerprint does not depend on theirs."""
    values = tuple(cutoffs) if isinstance(cutoffs, Iterable) and not isinstance(cutoffs, str) else ()
    if not values:
        raise DeclarationError(
            f"cutoffs= takes a list of one or more times, such as ['2024-01-01']; found {cutoffs!r}."
        )
    values = tuple(item.astype("datetime64[us]").item() if isinstance(item, np.datetime64) else item for item in values)
    with prefix_errors("cutoffs="):
        cutoffs_by_key = {(times.parse_timestamp(value, "UTC"), repr(value)): value for value in values}
    return tuple(cutoffs_by_key[key] for key in sorted(cutoffs_by_key))


def _parse_accepted_findings(accept: object) -> dict[str, str]:
    example = "{'suspect: customer__plan': 'the plan is fixed at sign-up'}"
    if not isinstance(accept, Mapping):
        raise DeclarationError(f"accept= takes a dict from findings to reasons, as in {example}; found {accept!r}.")
    for finding, reason in accept.items():
        if not re.fullmatch(rf"({'|'.join(_AUDIT_CHECKS)}): \S.*", str(finding)):
            raise DeclarationError(
                f"accept= names {finding!r}. Write the check ({format_names(_AUDIT_CHECKS)}) and its subject, "
                f"as in {example}."
            )
        if not isinstance(reason, str) or not reason.strip():
            raise DeclarationError(f"accept= gives no reason for {finding!r}. State why it is not a leak.")
    return dict(accept)
