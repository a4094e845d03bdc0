"""The interface through which `expressions` evaluates a user's Python function, which `ht.udf` declares."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import polars as pl


class RowFunction(ABC):
    """A function that is called with one row's values at a time. `inputs` names the columns that it reads."""

    inputs: tuple[str, ...]

    @abstractmethod
    def evaluate_rows(self, columns: Sequence[pl.Series], row_count: int, zone: str) -> pl.Series:
        """Returns the function's value for each row of `columns`, which are in the order of `inputs`.

        Timestamps in the result are in `zone`.
        """
