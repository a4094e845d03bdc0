"""Finds, in the load log, how far back in known time the sources have changed."""

from collections.abc import Mapping
from typing import Any

from hitherto.core import history
from hitherto.core.history import KNOWN_AT, KNOWN_UNTIL
from hitherto.core.sql_quoting import format_timestamp_sql
from hitherto.core.times import FOREVER
from hitherto.project.fingerprints.declarations import hash_json
from hitherto.storage.metadata import TableMetadata
from hitherto.storage.reader import WarehouseReader
from hitherto.storage.source_state import SourceState

# In the state of a model that was updated in place: its revision before, and the first known time that changed.
LAST_UPDATE_KEY = "last_update"


def find_first_change(reader: WarehouseReader, source_revisions: Mapping[str, str]) -> int | None:
    """Returns the earliest known time that any load has changed since the sources had `source_revisions`.

    Returns FOREVER if nothing has changed, and None if a source was reloaded or dropped.
    """
    if not source_revisions.keys() <= reader.tables.keys():
        return None
    changed = {
        name: revision for name, revision in source_revisions.items() if reader.tables[name].revision != revision
    }
    all_loads = reader.read_load_log() if changed else []
    known_times = [FOREVER]
    for name, revision in changed.items():
        loads = [load for load in all_loads if load.source == name]
        revisions = [load.revision_before for load in loads]
        new_loads = loads[revisions.index(revision) :] if revision in revisions else []
        if not new_loads or not all(load.revision_before for load in new_loads):
            return None
        known_times += [load.earliest_known for load in new_loads if load.earliest_known is not None]
    return min(known_times)


def find_first_table_change(previous: WarehouseReader, current: WarehouseReader, name: str) -> int | None:
    """Returns a known time before which the table `name` has the same history in both readers, or None if unsure."""
    old, new = previous.tables.get(name), current.tables[name]
    if old is None or (old.fingerprint, old.columns) != (new.fingerprint, new.columns):
        return None
    if old.revision == new.revision:
        return FOREVER
    if new.is_source:
        return find_first_change(current, {name: old.revision})
    revision_before, first_change = new.state.get(LAST_UPDATE_KEY, ("", None))
    return first_change if revision_before == old.revision else None


def build_changed_sql(first_change: int, has_ended_versions: bool = True) -> str:
    """Returns the SQL condition that a version starts or ends at or after the known time `first_change`."""
    since = format_timestamp_sql(first_change)
    if not has_ended_versions:  # DuckDB can then skip the older row groups
        return f"({KNOWN_AT} >= {since})"
    return f"({KNOWN_AT} >= {since} or ({KNOWN_UNTIL} >= {since} and {KNOWN_UNTIL} < {history.FOREVER}))"


def build_table_changed_sql(table: TableMetadata, first_change: int) -> str:
    """Like `build_changed_sql`, simplified by the statistics of `table`."""
    if not may_have_changed(table, first_change):
        return "false"
    return build_changed_sql(first_change, table.has_ended_versions)


def may_have_changed(table: TableMetadata, first_change: int) -> bool:
    """Returns whether the statistics of `table` allow a version that starts or ends at or after `first_change`."""
    return table.last_known is not None and table.last_known >= first_change


def count_new_versions(reader: WarehouseReader, name: str, first_change: int) -> int:
    """Returns how many versions of the table `name` start at or after `first_change`."""
    is_new = build_changed_sql(first_change, has_ended_versions=False)
    return reader.fetch_scalar(f"select count(*) from {reader.tables[name].versions_view} where {is_new}")


def describe_row_positions(source: TableMetadata, file_count: int | None = None) -> list[Any]:
    """Returns a JSON value that determines the positions of the rows in the first `file_count` files of `source`.

    A position identifies a row of a source without a key. It counts through the files in name order.
    """
    files = sorted(SourceState.from_table(source).files, key=lambda file: (file.name, file.id))[:file_count]
    return [len(files), hash_json([[file.id, file.row_count, file.stamp is None] for file in files])]


def has_same_row_positions(source: TableMetadata, earlier_description: list[Any]) -> bool:
    """Returns whether the rows that `source` had at an earlier `describe_row_positions` have kept their positions."""
    return describe_row_positions(source, earlier_description[0]) == earlier_description
