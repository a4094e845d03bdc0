"""Measures how often labels lie within the intervals of a backtest's predictions."""

from collections.abc import Sequence

import polars as pl

from hitherto.backtest.grouped_metrics import sort_groups
from hitherto.datasets.snapshots import LABEL


def compute_coverage(predictions: pl.DataFrame, keys: list[str], levels: Sequence[float]) -> pl.DataFrame:
    """Returns a row for each group of `keys`, with a column `coverage_<level>` for each level."""
    return predictions.group_by(keys).agg(_is_covered(level).mean().alias(f"coverage_{level}") for level in levels)


def tabulate_coverage(predictions: pl.DataFrame, keys: list[str], levels: Sequence[float]) -> pl.DataFrame:
    """Returns the frame of `BacktestResult.get_coverage`. `keys` starts with `model`."""
    tables = [
        model_predictions.group_by(keys).agg(
            level=pl.lit(level, pl.Float64),
            n_scored=_is_covered(level).count().cast(pl.Int64),
            coverage=_is_covered(level).mean(),
            width=(pl.col(f"upper_{level}") - pl.col(f"lower_{level}")).mean(),
        )
        for model_predictions in predictions.partition_by("model")
        for level in levels
    ]
    return pl.concat(sort_groups(table, keys) for table in tables)


def _is_covered(level: float) -> pl.Expr:
    return pl.col(LABEL).cast(pl.Float64).fill_nan(None).is_between(pl.col(f"lower_{level}"), pl.col(f"upper_{level}"))
