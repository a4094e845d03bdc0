"""The interface through which `expressions` evaluates an expression that is built from a user's expressions."""

from abc import ABC, abstractmethod

import polars as pl


class CompoundExpression(ABC):
    """A row-wise expression whose operands may be in different languages. Its `repr` is its cache key."""

    @property
    @abstractmethod
    def operands(self) -> list[str | pl.Expr]:
        """The user's expressions that it evaluates."""

    @abstractmethod
    def evaluate(self, frame: pl.DataFrame, zone: str) -> pl.Series:
        """Returns its value for each row of `frame`, whose timestamps are in `zone`."""
