"""Converts a time budget to amounts of work. No clock is read, so a search gives the same result on any machine.

The costs are rough seconds on one core.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hitherto.suggestion.candidates import Candidate, JoinPath

_SAMPLE_ROWS_PER_SECOND = 250
_MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS = 2_000, 200_000
_MIN_CANDIDATES = 30
_COMPUTATION_FRACTION = 0.3  # of the budget; selection takes the rest
_CANDIDATE_COST = 6e-3
_CANDIDATE_COST_PER_SAMPLE_ROW = 5e-7
_CANDIDATE_COST_PER_TABLE_ROW = 2e-8
_PATH_COST_PER_TABLE_ROW = 5e-7  # to read and sort it
_TREES_PER_SECOND = 2
_MIN_TREES, _MAX_TREES = 30, 1_000


@dataclass(frozen=True)
class Budget:
    """The work that fits in about `seconds`."""

    seconds: float

    @property
    def sample_row_count(self) -> int:
        """The maximum number of labelled rows to search on."""
        return int(min(max(self.seconds * _SAMPLE_ROWS_PER_SECOND, _MIN_SAMPLE_ROWS), _MAX_SAMPLE_ROWS))

    @property
    def tree_count(self) -> int:
        """The number of trees in each model that selection fits."""
        return int(min(max(self.seconds * _TREES_PER_SECOND, _MIN_TREES), _MAX_TREES))

    def select_affordable(
        self, candidates: Sequence[Candidate], sample_rows: int, table_rows: Mapping[JoinPath, int]
    ) -> set[Candidate]:
        """Returns the `candidates` to compute: by priority, and within one priority from each path in turn."""
        turns: Counter[object] = Counter()
        ranks = {}
        for candidate in candidates:
            turns[candidate.path, candidate.priority] += 1
            ranks[candidate] = candidate.priority, turns[candidate.path, candidate.priority]
        remaining = self.seconds * _COMPUTATION_FRACTION
        selected: set[Candidate] = set()
        loaded_paths: set[JoinPath | None] = set()
        for candidate in sorted(candidates, key=ranks.__getitem__):
            row_count = 0 if candidate.path is None else table_rows[candidate.path]
            cost = _CANDIDATE_COST + sample_rows * _CANDIDATE_COST_PER_SAMPLE_ROW
            cost += row_count * _CANDIDATE_COST_PER_TABLE_ROW
            if candidate.path not in loaded_paths:
                cost += row_count * _PATH_COST_PER_TABLE_ROW
            if cost <= remaining or len(selected) < _MIN_CANDIDATES:
                remaining -= cost
                selected |= {candidate, *candidate.inputs}
                loaded_paths.add(candidate.path)
        return selected
