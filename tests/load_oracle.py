"""The rules for loading again as slow, obvious Python, and small rows to try them on. Shares no code with the product.

A row has the columns of `SCHEMA`. Its `x` is late until `settled`, and both are null while they are pending.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import polars as pl
from hypothesis import strategies as st

TIME = pl.Datetime("us", "UTC")
SCHEMA = {"id": pl.Int64, "known": TIME, "y": pl.Int64, "gone": pl.Boolean, "x": pl.Int64, "settled": TIME}
START, HOUR, MICROSECOND = datetime(2024, 1, 1, 12, tzinfo=UTC), timedelta(hours=1), timedelta(microseconds=1)
# Some are exactly one day apart, and the last is after every load.
KNOWN_TIMES = [START + hours * HOUR for hours in (0, 10, 20, 24, 25, 60, 100_000)]
LATE_DELAYS = [0 * HOUR, 4 * HOUR, 50 * HOUR]  # by id
LATE = {"late": {"x": "settled"}}
SOURCE_OPTIONS = {
    "keyed": {"key": "id", "deleted": "gone"},
    "keyed and late": {"key": "id", "deleted": "gone"} | LATE,
    "complete": {"key": "id", "complete": True},
    "complete and late": {"key": "id", "complete": True} | LATE,
    "keyless": {},
    "keyless and late": LATE,
}


def make_row(row_id, known, y, gone, is_filled):
    late_values = {"x": row_id, "settled": known + LATE_DELAYS[row_id]} if is_filled else {"x": None, "settled": None}
    return {"id": row_id, "known": known, "y": y, "gone": gone} | late_values


def generate_rows(options):
    """Returns a strategy for the rows of one load, which has no two rows with one key and known time."""
    row = st.builds(
        make_row,
        st.integers(0, 2),
        st.sampled_from(KNOWN_TIMES),
        st.integers(0, 1),
        st.sampled_from([False, False, False, True]) if "deleted" in options else st.just(False),
        st.booleans() if "late" in options else st.just(False),
    )
    return st.lists(row, max_size=6, unique_by=(lambda r: (r["id"], r["known"])) if "key" in options else None)


def fill_rows(rows):
    """Returns `rows` with their late values."""
    return [make_row(row["id"], row["known"], row["y"], row["gone"], True) for row in rows]


def to_frame(rows):
    return pl.DataFrame(rows, schema=SCHEMA)


class BackdatedError(Exception):
    """The load needs a backdating policy."""


@dataclass(eq=False)
class Version:
    row: dict
    known_from: datetime
    late_from: datetime | None
    known_until: datetime | None = None  # of a keyless row that a correction removed
    in_last_load: bool = True


@dataclass
class LoadOracle:
    """One source's archive. Each load replaces the rows that the source holds."""

    options: dict
    versions: list[Version] = field(default_factory=list)
    horizon: datetime | None = None

    def load_rows(self, rows, policy, now):
        """Applies one load, or raises BackdatedError and changes nothing."""
        pairs, lost = self._pair_keyed(rows) if "key" in self.options else self._pair_keyless(rows)
        added = [row for row, stored in pairs if stored is None]
        changed = [row for row, stored in pairs if stored and not are_equal_without_late(row, stored.row)]
        changed += [row for row in added if any(version.row["known"] == row["known"] for version in lost)]
        filled = [
            (row, stored)
            for row, stored in pairs
            if stored and are_equal_without_late(row, stored.row) and row["settled"] and not stored.row["settled"]
        ]
        new_times = [row["known"] for row in added] + [row["settled"] for row, _ in filled]
        is_too_old = self.horizon and any(time < self.horizon - timedelta(days=1) for time in new_times)
        if policy is None and (changed or is_too_old):
            raise BackdatedError

        def get_visible_time(time, is_change=False):
            if policy == "trust" or not (is_change or (self.horizon and time < self.horizon)):
                return time
            return max(time, now) if policy == "on_load" else self.horizon

        for row, stored in filled:
            stored.row, stored.late_from = row, get_visible_time(row["settled"])
        for version in lost:
            version.known_until = version.known_from if policy == "trust" else max(version.known_from, now)
        for version in self.versions:
            version.in_last_load = any(stored is version for _, stored in pairs)
        for row, stored in pairs:
            if stored is None or row in changed:
                self.versions.append(Version(row, get_visible_time(row["known"], row in changed), row["settled"]))
        past_times = [version.row["known"] for version in self.versions if version.row["known"] <= now]
        self.horizon = max(past_times, default=None)

    def _pair_keyed(self, rows):
        last_versions = {(version.row["id"], version.row["known"]): version for version in self.versions}
        return [(row, last_versions.get((row["id"], row["known"]))) for row in rows], []

    def _pair_keyless(self, rows):
        """Pairs equal rows, and then those that differ only in pending values. Also returns the removed versions."""
        unpaired = sorted((v for v in self.versions if not v.known_until), key=lambda v: not v.in_last_load)
        partners = [None] * len(rows)
        for matches in (dict.__eq__, are_equal_without_late):
            for index, row in enumerate(rows):
                if partners[index] is None and (stored := next((v for v in unpaired if matches(row, v.row)), None)):
                    partners[index] = stored
                    unpaired.remove(stored)
        pairs = list(zip(rows, partners, strict=True))
        gain_times = {row["known"] for row, stored in pairs if stored is None}
        return pairs, [version for version in unpaired if version.in_last_load and version.row["known"] in gain_times]

    def get_visible(self, cutoff):
        """Returns the sorted (id, y, x) of the rows that are visible at `cutoff`."""
        versions = [v for v in self.versions if v.known_from < cutoff <= (v.known_until or cutoff)]
        versions.sort(key=lambda version: version.row["known"])
        if self.options.get("complete"):
            versions = [version for version in versions if version.row["known"] == versions[-1].row["known"]]
        if "key" in self.options:
            versions = [v for v in {version.row["id"]: version for version in versions}.values() if not v.row["gone"]]
        rows = [
            (v.row["id"], v.row["y"], v.row["x"] if v.late_from and v.late_from < cutoff else None) for v in versions
        ]
        return sorted(rows, key=str)


def are_equal_without_late(row, other):
    """Returns whether two rows are equal apart from their late values."""
    return all(row[column] == other[column] for column in ("id", "known", "y", "gone"))
