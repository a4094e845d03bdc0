"""The declaration of a backtest: its models, its folds and its metrics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import polars as pl

from hitherto.core import expressions, times
from hitherto.core.times import DurationLike, TimeLike
from hitherto.errors import DeclarationError, prefix_errors
from hitherto.project.declarations.base import (
    Declaration,
    check_choice,
    check_timestamps,
    parse_duration_option,
    set_fields,
)
from hitherto.project.declarations.views import get_declaration_name

Metric = str | Callable[..., float]
Metrics = Metric | Sequence[Metric] | Mapping[str, Metric]

# The other columns of the score tables, which a metric's name must not duplicate.
_RESERVED_COLUMNS = ("model", "fold", "fit_at", "n_train", "n_test", "period", "test_from", "scored_on", "estimate")


@dataclass(frozen=True, eq=False)
class Windows:
    """The base class of `Expanding` and `Sliding`, which document the fields."""

    start: TimeLike | None = None
    _: KW_ONLY
    test: DurationLike | None = None
    step: DurationLike | None = None
    gap: DurationLike | None = None
    end: TimeLike | None = None
    half_life: DurationLike | None = None

    def __post_init__(self) -> None:
        with prefix_errors(f"ht.{type(self).__name__}"):
            self._normalize_fields()

    def _normalize_fields(self) -> None:
        if self.start is None or self.test is None:
            raise DeclarationError("start= and test= are required, as in start='2024-01-01', test='1mo'.")
        check_timestamps(self, "start", "end")
        set_fields(
            self,
            test=parse_duration_option(self.test, "test"),
            gap=parse_duration_option(self.gap, "gap", allow_zero=True),
        )
        set_fields(
            self,
            step=parse_duration_option(self.step, "step") or self.test,
            half_life=parse_duration_option(self.half_life, "half_life"),
        )


@dataclass(frozen=True, eq=False)
class Expanding(Windows):
    """Folds that train on all earlier history. Fold `i` is fitted at `start + i * step`.

    Args:
        start: The time of the first fit. Required.
        test: The duration that each fold predicts. Required.
        step: The duration between fits. Defaults to `test`.
        gap: The duration before each fit whose cutoffs are excluded from training.
        end: No fold is fitted at or after this time. The last fold still predicts its whole `test`.
        half_life: A duration. If set, a training row has the weight `0.5 ** (age / half_life)`.

    Raises:
        DeclarationError: An argument is invalid, or a required one is missing.

    Example:
        ht.Expanding(start="2013-04-01", test="1mo")
    """


@dataclass(frozen=True, eq=False)
class Sliding(Windows):
    """Folds that train on a fixed length of history. Fold `i` is fitted at `start + i * step`.

    Args:
        start: The time of the first fit. Required.
        train: The duration of the training history. A fold with less history uses all of it. Required.
        test: The duration that each fold predicts. Required.
        step: The duration between fits. Defaults to `test`.
        gap: The duration before each fit whose cutoffs are excluded from training.
        end: No fold is fitted at or after this time. The last fold still predicts its whole `test`.
        half_life: A duration. If set, a training row has the weight `0.5 ** (age / half_life)`.

    Raises:
        DeclarationError: An argument is invalid, or a required one is missing.

    Example:
        ht.Sliding(start="2013-04-01", train="3mo", test="1mo")
    """

    _: KW_ONLY
    train: DurationLike | None = None

    def _normalize_fields(self) -> None:
        super()._normalize_fields()
        if self.train is None:
            raise DeclarationError("train= is required. Give a duration such as '90d', or use ht.Expanding.")
        set_fields(self, train=parse_duration_option(self.train, "train"))


@dataclass(frozen=True, eq=False)
class Backtest(Declaration):
    """A walk-forward evaluation: each fold is fitted on the labels known by then, and is scored on the next period.

    Args:
        name: The name of the backtest.
        dataset: The dataset, or its name.
        models: Maps a name to a scikit-learn estimator, or to an expression as a baseline. It may also be a function
            that returns that dict.
        windows: The folds: `ht.Expanding(...)` or `ht.Sliding(...)`.
        metrics: scikit-learn scorer names or callables: one, a list, or a dict by column name. The default depends on
            the label.
        history: With `"revised"`, training rows see the past as it was known at each fit, not at their own cutoffs.
        holdout: A timestamp, or a duration before the end. Rows from that time on are excluded from the folds.
        intervals: Coverage levels between 0 and 1, such as `[0.8]`. Each adds `lower_0.8` and `upper_0.8` to the
            predictions of a numeric label, from the errors of earlier folds.
        description: Text for the catalogue and the report.

    Raises:
        DeclarationError: An argument is invalid.

    Example:
        ht.Backtest("monthly", dataset="delays", models={"trees": HistGradientBoostingClassifier()},
                    windows=ht.Expanding(start="2013-04-01", test="1mo"), metrics=["roc_auc"])
    """

    kind = "backtest"
    namespace = "backtest"

    dataset: str = ""
    _: KW_ONLY
    models: Mapping[str, Any] | Callable[[], Mapping[str, Any]]
    windows: Windows
    metrics: Metrics = ()
    history: Literal["revised"] | None = None
    holdout: TimeLike | DurationLike | None = None
    intervals: Sequence[float] = ()

    def _normalize_fields(self) -> None:
        set_fields(self, dataset=get_declaration_name(self.dataset, "dataset"), metrics=parse_metrics(self.metrics))
        if isinstance(self.models, type) or not callable(self.models):
            set_fields(self, models=parse_models(self.models))
        if not isinstance(self.windows, Windows):
            raise DeclarationError(f"windows= takes ht.Expanding(...) or ht.Sliding(...), found {self.windows!r}.")
        check_choice(self.history, "history", (None, "revised"))
        set_fields(self, intervals=_parse_interval_levels(self.intervals))
        if clashes := [name for level in self.intervals if (name := f"coverage_{level}") in self.metrics]:  # type: ignore[operator]
            raise DeclarationError(f"intervals= adds the column '{clashes[0]}' to the scores. Rename that metric.")
        if times.is_duration(self.holdout):
            set_fields(self, holdout=parse_duration_option(self.holdout, "holdout"))  # type: ignore[arg-type]
        else:
            check_timestamps(self, "holdout")


def _parse_interval_levels(intervals: object) -> tuple[float, ...]:
    levels: Any = list(intervals) if isinstance(intervals, Iterable) else [] if intervals is None else [intervals]
    if not all(isinstance(level, float) and 0 < level < 1 for level in levels):
        raise DeclarationError(f"intervals= takes coverage levels between 0 and 1, such as [0.8]; found {intervals!r}.")
    return tuple(dict.fromkeys(map(float, levels)))


def is_baseline(model: object) -> bool:
    """Returns whether `model` is an expression, which needs no fitting."""
    return isinstance(model, str | pl.Expr)


def parse_models(models: object) -> dict[str, Any]:
    """Returns `models` as a dict. Raises DeclarationError unless it maps names to estimators or expressions."""
    if not isinstance(models, Mapping) or not models or not all(isinstance(name, str) and name for name in models):
        raise DeclarationError(
            f"models= takes a dict from names to estimators, or a function that returns one; found {models!r}."
        )
    for name, model in models.items():
        with prefix_errors(f"model '{name}'"):
            if is_baseline(model):
                expressions.check_type(model)
            elif isinstance(model, type):
                raise DeclarationError(f"found the class {model.__name__}. Pass an instance: {model.__name__}().")
            elif not hasattr(model, "fit"):
                raise DeclarationError(f"found {model!r}. Use an estimator with fit and predict, or an expression.")
    return dict(models)


def parse_metrics(metrics: Metrics) -> dict[str, Metric]:
    """Returns `metrics`, in any of its accepted forms, as a dict by column name."""
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        items: Any = metrics if isinstance(metrics, list | tuple) else [metrics]
        pairs = [(get_metric_name(metric), metric) for metric in items]
    column_names = set(_RESERVED_COLUMNS)
    for name, metric in pairs:
        if not isinstance(name, str) or not (isinstance(metric, str) or callable(metric)):
            raise DeclarationError(f"metrics= takes scorer names such as 'roc_auc', or callables; found {metric!r}.")
        if name in column_names:
            raise DeclarationError(f"metrics= would make a second column '{name}'. Name each metric, in a dict.")
        column_names.add(name)
    return dict(pairs)


def get_metric_name(metric: object) -> str:
    """Returns the default column name of `metric`."""
    if isinstance(metric, str):
        return metric
    function = getattr(metric, "_score_func", metric)  # inside make_scorer
    function = getattr(function, "func", function)  # inside functools.partial
    return getattr(function, "__name__", type(function).__name__)
