"""The counts and known times in a table's metadata."""

from dataclasses import replace

import polars as pl

from hitherto.core import duckdb_client, times
from hitherto.core.history import FOREVER, KNOWN_AT, KNOWN_UNTIL
from hitherto.storage.metadata import TableMetadata

Versions = str | pl.DataFrame  # an SQL relation, or rows that are already fetched


def compute_statistics(connection: duckdb_client.Connection, table: TableMetadata, versions: Versions) -> TableMetadata:
    """Returns `table` with the statistics of `versions`."""
    if isinstance(versions, pl.DataFrame):
        starts, ends = (versions[name].to_physical().to_numpy() for name in (KNOWN_AT, KNOWN_UNTIL))
        ends = ends[ends < times.FOREVER]
        return replace(
            table,
            row_count=len(starts) - len(ends),
            version_count=len(starts),
            first_known=int(starts.min()) if len(starts) else None,
            last_known=int(ends.max(initial=starts.max())) if len(starts) else None,
        )
    with duckdb_client.translate_errors():
        [(row_count, version_count, first_known, last_known)] = connection.execute(f"""
            select count(*) filter ({KNOWN_UNTIL} = {FOREVER}), count(*), epoch_us(min({KNOWN_AT})),
                epoch_us(greatest(max({KNOWN_AT}), max({KNOWN_UNTIL}) filter ({KNOWN_UNTIL} < {FOREVER})))
            from {versions}
        """).fetchall()
    return replace(
        table, row_count=row_count, version_count=version_count, first_known=first_known, last_known=last_known
    )


def update_statistics(
    connection: duckdb_client.Connection, table: TableMetadata, removed: Versions, added: Versions
) -> TableMetadata:
    """Returns `table` with its statistics after the versions in `removed` were replaced by those in `added`.

    The table is scanned only if its first or last known time may have been removed.
    """
    old, new = compute_statistics(connection, table, removed), compute_statistics(connection, table, added)
    first_times = [time for time in (table.first_known, new.first_known) if time is not None]
    last_times = [time for time in (table.last_known, new.last_known) if time is not None]
    first_known, last_known = min(first_times, default=None), max(last_times, default=None)
    if old.first_known == first_known != new.first_known or old.last_known == last_known != new.last_known:
        return compute_statistics(connection, table, table.versions_view)
    return replace(
        table,
        row_count=table.row_count - old.row_count + new.row_count,
        version_count=table.version_count - old.version_count + new.version_count,
        first_known=first_known,
        last_known=last_known,
    )
