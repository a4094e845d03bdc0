"""`complete=True`: each known time publishes the whole table, but the archive keeps only what changed."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import polars as pl

from hitherto.core import duckdb_client
from hitherto.core.history import FOREVER, KNOWN_AT, KNOWN_UNTIL
from hitherto.core.sql_quoting import (
    build_equality_sql,
    format_timestamp_sql,
    quote_identifier,
    quote_identifiers,
    quote_literal,
)
from hitherto.core.times import BEGINNING
from hitherto.ingestion.column_roles import DELETED, FILE_ID, ColumnRoles
from hitherto.ingestion.merge import hash_partitions
from hitherto.ingestion.merge.context import IS_CHANGE, IS_FILL, NEW_ROWS, MergeContext
from hitherto.storage.source_archive import ARCHIVE_ID, DECLARED
from hitherto.storage.source_state import SourceState
from hitherto.storage.writer import WarehouseWriter


def expand_publications(merge: MergeContext, archived: str, incoming: str) -> str:
    """Returns `archived` with all rows of each stored publication that `incoming` adds to or directly precedes.

    Also records the publications of `incoming` in `merge.state`, and creates the temporary tables `_affected` (the
    publication times) and, for a keyless source, `_gains` (the times of the publications that gain rows).
    """
    writer, roles, state = merge.writer, merge.roles, merge.state
    values = ", ".join(f"min({quote_identifier(column)})::varchar" for column in roles.publication_columns)
    loaded = dict(writer.execute_sql(f"select epoch_us({DECLARED}), [{values}]::varchar[] from {incoming} group by 1"))
    stored_times = {int(time) for time in state.publications}
    all_times = sorted(stored_times | loaded.keys())
    undeferred_times = sorted(stored_times.difference(state.deferred_publications) | loaded.keys())
    neighbours = [*pairwise(all_times), *pairwise(undeferred_times)]
    affected_times = {*loaded, *(next_time for time, next_time in neighbours if time in loaded)}
    horizon_publication = find_horizon_publication(merge)
    if roles.late and any(time < horizon_publication for time in loaded):
        affected_times.add(horizon_publication)  # its repeats start the versions that earlier repeats must not
    affected = pl.DataFrame({"time": sorted(affected_times)}, schema={"time": pl.Int64})
    with duckdb_client.register_frame(writer.connection, affected) as name:
        writer.execute_sql(f"""
            create or replace temp table _affected as
            select make_timestamptz(micros) as time, time as {KNOWN_AT} from {name} t(micros)
        """)
    expanded_times = stored_times.intersection(affected_times)
    row_count = merge.count_rows(archived) + merge.table.row_count * len(expanded_times)
    for hash_range in hash_partitions.iter_hash_ranges(merge, row_count):
        rows = hash_range.filter_rows(archived)
        repeats = build_repeated_rows(writer, rows, state, expanded_times)
        merge.append_rows("_expanded", f"from {rows} union all by name {repeats}", create=hash_range.is_first)
    publications = {str(time): values for time, values in loaded.items()}
    merge.state = replace(state, publications={**publications, **state.publications})
    if not roles.key:
        for hash_range in hash_partitions.iter_hash_ranges(merge, merge.transformer.row_counts.total()):
            gains = f"""
                select distinct n.{DECLARED} from {hash_range.filter_rows(incoming)} n
                anti join (from {hash_range.filter_rows("_expanded")} where not {DELETED}) s on {_build_match(roles)}
            """
            merge.append_rows("_gains", gains, create=hash_range.is_first)
    return "_expanded"


def find_horizon_publication(merge: MergeContext) -> int:
    """Returns the time of the latest publication that is not after the horizon, or BEGINNING if there is none."""
    return max((time for time in map(int, merge.state.publications) if time <= merge.horizon), default=BEGINNING)


def build_repeated_rows(writer: WarehouseWriter, archived: str, state: SourceState, times: set[int]) -> str:
    """Returns a subquery of the rows that the publications at `times` repeated, which `archived` omits."""
    if not times:
        return f"(from {archived} limit 0)"
    publications = []
    for time in sorted(times):
        values = ", ".join("null" if value is None else quote_literal(value) for value in state.publications[str(time)])
        publications.append(f"({format_timestamp_sql(time)}, [{values}]::varchar[])")
    column_types = writer.describe_query(f"from {archived}")
    replacements = [f"p.time as {column}" for column in (KNOWN_AT, KNOWN_UNTIL, DECLARED)]
    replacements.append(f"null::bigint as {ARCHIVE_ID}")
    for index, column in enumerate(state.publication_columns, 1):
        replacements.append(f"p.texts[{index}]::{column_types[column]} as {quote_identifier(column)}")
    return f"""(
        select s.* exclude (_ht_next, _ht_next_known) replace ({", ".join(replacements)})
        from {_add_next_times(archived, state.fact_columns)} s join (values {", ".join(publications)}) p(time, texts)
            on s.{DECLARED} < p.time and p.time < s._ht_next
        where not s.{DELETED}
    )"""


def apply_deferrals(merge: MergeContext, archived: str) -> None:
    """Defers the deletions that each affected publication implies until its first row is visible."""
    if not merge.state.has_deferrals:
        return
    time_columns = f"{DECLARED}, {KNOWN_AT}"
    merge.writer.execute_sql(f"""
        update _affected p set {KNOWN_AT} = first_row.{KNOWN_AT}
        from (
            select {DECLARED}, min({KNOWN_AT}) as {KNOWN_AT}
            from (select {time_columns} from {archived} union all select {time_columns} from {NEW_ROWS})
            group by {DECLARED}
        ) first_row
        where first_row.{DECLARED} = p.time
    """)
    is_deferred = dict.fromkeys(merge.state.deferred_publications, True)
    is_deferred.update(merge.writer.execute_sql(f"select epoch_us(time), {KNOWN_AT} > time from _affected"))
    merge.state = replace(merge.state, deferred_publications=sorted(time for time in is_deferred if is_deferred[time]))


def add_implied_deletions(merge: MergeContext, temp_table: str) -> None:
    """Adds to `temp_table` a deletion wherever a fact is missing from the publication after one that has it.

    A fact is also missing from a publication while its row there is deferred.
    """
    fact_columns = merge.roles.fact_columns
    deferred_times = list(merge.state.deferred_publications)
    # A deferred publication must not delay the deletions of the next one, so a second pass skips those.
    for skipped in ([], deferred_times) if deferred_times else ([],):
        skipped_times = f"(select make_timestamptz(unnest('{skipped}'::bigint[])))"
        rows = f"(from {temp_table} where not ({DELETED} and {DECLARED} in {skipped_times}))"
        merge.writer.execute_sql(f"""
            insert into {temp_table} by name
            select {quote_identifiers(fact_columns, "s")}, p.time as {DECLARED}, p.{KNOWN_AT}, true as {DELETED},
                true as _ht_is_new
            from (from {_add_next_times(rows, fact_columns)} where not {DELETED}) s
                asof join (from _affected where time not in {skipped_times}) p on s.{DECLARED} < p.time
            where p.time < s._ht_next or (p.time = s._ht_next and p.{KNOWN_AT} < s._ht_next_known)
        """)


def add_removed_rows(roles: ColumnRoles, archived: str, incoming: str) -> str:
    """Returns `incoming` with a deletion for each `archived` row lost by a keyless publication that also gains rows."""
    return f"""(
        from {incoming} union all by name
        select s.* exclude ({ARCHIVE_ID}, {KNOWN_UNTIL})
            replace (true as {DELETED}, null::int as {FILE_ID}, s.{DECLARED} as {KNOWN_AT})
        from (from {archived} where not {DELETED}) s anti join {incoming} n on {_build_match(roles)}
        where s.{DECLARED} in (from _gains)
    )"""


def mark_replacements(merge: MergeContext) -> None:
    """Marks as changes the rows that a keyless publication gains while it loses others, so both are deferred."""
    merge.writer.execute_sql(f"""
        update {NEW_ROWS} set {IS_CHANGE} = true
        where not {IS_FILL} and {DECLARED} in (select {DECLARED} from {NEW_ROWS} where {DELETED})
    """)


def _add_next_times(rows: str, fact_columns: Sequence[str]) -> str:
    """Returns `rows`, each with the declared time and the known time of its fact's next row."""
    return f"""(
        select *, lead({DECLARED}, 1, {FOREVER}) over w as _ht_next, lead({KNOWN_AT}) over w as _ht_next_known
        from {rows} window w as (partition by {quote_identifiers(fact_columns)} order by {DECLARED}, {KNOWN_AT})
    )"""


def _build_match(roles: ColumnRoles) -> str:
    """Returns the SQL condition that the rows `s` and `n` have the same fact and declared time."""
    return build_equality_sql([*roles.fact_columns, DECLARED], "s", "n")
