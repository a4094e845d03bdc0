"""Merges rows that revise facts: those of a source with a key, or of complete publications."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from hitherto.core.history import FOREVER, KNOWN_AT, KNOWN_UNTIL
from hitherto.core.sql_quoting import build_equality_sql, format_timestamp_sql, quote_identifier, quote_identifiers
from hitherto.ingestion.column_roles import DEFERRED_PREFIX, DELETED, FILE_ID, RANK, REPEATED_AT
from hitherto.ingestion.merge import backdating, duplicates, full_snapshot, hash_partitions
from hitherto.ingestion.merge.context import IS_CHANGE, IS_FILL, NEW_AT, NEW_ROWS, MergeContext
from hitherto.ingestion.merge.hash_partitions import HASH
from hitherto.ingestion.source_history import build_repeat_condition
from hitherto.storage.source_archive import ARCHIVE_ID, DECLARED


def merge_batches(merge: MergeContext, batches: Iterator[pl.DataFrame]) -> None:
    """Adds `batches` to the archive, and recomputes the versions of each fact that they affect."""
    is_complete = merge.roles.source.complete
    if _may_have_former_repeats(merge):
        merge.archive.add_time_column(REPEATED_AT)
    with hash_partitions.stage_rows(merge, duplicates.deduplicate_batches(merge, batches)) as incoming:
        if incoming is None:
            return
        archived = hash_partitions.add_hash(merge, f"(from {merge.archive.rows_sql} where {not merge.is_first_load})")
        if is_complete:
            archived = full_snapshot.expand_publications(merge, archived, incoming)
        for hash_range in hash_partitions.iter_hash_ranges(merge, merge.transformer.row_counts.total()):
            archived_rows, incoming_rows = hash_range.filter_rows(archived), hash_range.filter_rows(incoming)
            if is_complete and not merge.roles.key:
                incoming_rows = full_snapshot.add_removed_rows(merge.roles, archived_rows, incoming_rows)
            query = _build_new_rows_query(merge, archived_rows, incoming_rows)
            merge.append_rows(NEW_ROWS, query, create=hash_range.is_first)
    if is_complete and not merge.roles.key:
        full_snapshot.mark_replacements(merge)
    backdating.apply_policy(merge)
    if is_complete:
        full_snapshot.apply_deferrals(merge, archived)
    for hash_range in hash_partitions.iter_hash_ranges(merge, _estimate_candidate_count(merge, archived)):
        _collect_candidates(merge, hash_range.filter_rows(archived), hash_range.filter_rows(NEW_ROWS))
        if is_complete:
            full_snapshot.add_implied_deletions(merge, "_candidates")
        if _may_have_former_repeats(merge) and merge.policy == "trust":
            _restore_former_repeats(merge)
        _resolve_versions(merge)
        if _may_change_past_repeats(merge):
            if not is_complete and _defer_former_repeats(merge):
                _resolve_versions(merge)
            _preserve_former_repeats(merge)
        if merge.roles.late and not merge.is_first_load:
            _record_earliest_change(merge)
        _write_versions(merge)


def _build_new_rows_query(merge: MergeContext, archived: str, incoming: str) -> str:
    """Returns a query for the `incoming` rows that add to the `archived` row with their fact and declared time."""
    roles = merge.roles
    join_columns = [*roles.fact_columns, DECLARED]
    if merge.state.has_deferrals:  # a row may have later corrections, and only the last is compared
        archived = f"""(
            from {archived} s anti join (from {archived} where {KNOWN_AT} > {DECLARED}) later
            on {build_equality_sql(join_columns, "s", "later")} and later.{KNOWN_AT} > s.{KNOWN_AT}
        )"""
    is_absent = f"(s.{KNOWN_AT} is null or s.{FILE_ID} is null)"
    is_redundant = roles.build_covers_sql("s", "n")
    if roles.has_rank:
        is_outranked = f"coalesce(n.{RANK} < s.{RANK}, n.{RANK} is null)"
        is_redundant = f"case when {build_equality_sql([RANK], 's', 'n')} then {is_redundant} else {is_outranked} end"
    fill_values = {KNOWN_AT: f"s.{KNOWN_AT}"} | backdating.build_late_deferrals(merge, "n", "s")
    replacements = ", ".join(
        f"case when {IS_FILL} then {value} else n.{name} end as {name}" for name, value in fill_values.items()
    )
    repeated_at = ""
    if _may_have_former_repeats(merge):
        repeated_at = f", case when {IS_FILL} then s.{REPEATED_AT} end as {REPEATED_AT}"
    return f"""
        select not {is_absent} and {roles.build_covers_sql("n", "s")} as {IS_FILL}, n.* replace ({replacements}),
            case when {IS_FILL} then {roles.build_fill_time_sql("n", "s")} else n.{KNOWN_AT} end as {NEW_AT},
            not {is_absent} and not {IS_FILL} as {IS_CHANGE}{repeated_at}
        from {incoming} n left join {archived} s on {build_equality_sql(join_columns, "n", "s")}
        where {is_absent} or not {is_redundant}
    """


def _estimate_candidate_count(merge: MergeContext, archived: str) -> int:
    """Returns an upper bound on the number of rows of the facts that have new rows."""
    new_count, archived_count = merge.count_rows(NEW_ROWS), merge.count_rows(archived)
    is_large = merge.transformer.count_batches(new_count + archived_count) > 1
    if is_large and new_count < archived_count and not merge.roles.source.complete:
        archived_count = merge.count_rows(f"{archived} semi join {NEW_ROWS} using ({HASH})")
    return new_count + archived_count


def _collect_candidates(merge: MergeContext, archived: str, new_rows: str) -> None:
    """Creates `_touched`, the `archived` rows of the facts in `new_rows`, and `_candidates`, the two merged."""
    fact_columns = merge.roles.fact_columns
    if not merge.roles.source.complete:
        archived = f"(from {archived} s semi join {new_rows} n on {build_equality_sql(fact_columns, 's', 'n')})"
    is_replaced = f"{build_equality_sql([*fact_columns, DECLARED], 's', 'n')} and s.{KNOWN_AT} >= n.{KNOWN_AT}"
    merge.writer.execute_sql(f"""
        create or replace temp table _touched as from {archived};
        create or replace temp table _candidates as
        select s.*, false as _ht_is_new from _touched s anti join {new_rows} n on {is_replaced}
        union all by name select * exclude ({NEW_AT}, {IS_CHANGE}, {IS_FILL}), true as _ht_is_new from {new_rows}
    """)


def _may_change_past_repeats(merge: MergeContext) -> bool:
    """Returns whether a filled-in late value could change, against the policy, which past rows are repeats."""
    return bool(merge.roles.late) and merge.policy != "trust" and not merge.is_first_load


def _may_have_former_repeats(merge: MergeContext) -> bool:
    """Returns whether `_defer_former_repeats` applies to the source, in this load or an earlier one."""
    return bool(merge.roles.late) and not merge.roles.source.complete and not merge.is_first_load


def _resolve_versions(merge: MergeContext) -> None:
    """Creates `_resolved`: the `_candidates` to keep, with whether each starts a version and when that ends."""
    roles = merge.roles
    fact = quote_identifiers(roles.fact_columns)
    is_repeat = build_repeat_condition(roles.content_columns)
    is_ever_visible, precedes_deferral = "true", "false"
    if merge.state.has_deferrals:
        # A deferred row is never visible if a row with a later declared time is visible first.
        later = f"partition by {fact} order by {DECLARED}, {KNOWN_AT} rows between 1 following and unbounded following"
        is_ever_visible = f"{KNOWN_AT} < coalesce(min({KNOWN_AT}) over ({later}), {FOREVER})"
        last_deferral = f"max({KNOWN_AT}) filter ({KNOWN_AT} > {DECLARED}) over (partition by {fact})"
        precedes_deferral = f"coalesce({KNOWN_AT} <= {last_deferral}, false)"
        for column in roles.late:  # a repeat shows each late value from the same time as the previous row
            deferral = quote_identifier(DEFERRED_PREFIX + column)
            is_repeat += f" and greatest({KNOWN_AT}, lag({deferral}) over w) = greatest({KNOWN_AT}, {deferral})"
    if _may_change_past_repeats(merge):  # a version from before the horizon stays one
        is_past_version = f"s.{KNOWN_AT} < least(s.{KNOWN_UNTIL}, {format_timestamp_sql(merge.horizon)})"
        is_repeat += f" and not exists (from _touched s where {_build_same_row_sql(merge, 'c')} and {is_past_version})"
    # The repeats of a complete source follow from its list of publications, and ON_LOAD times never decrease.
    keeps_repeat = "_ht_precedes_deferral" if roles.source.complete or roles.is_known_on_load else "true"
    merge.writer.execute_sql(f"""
        create or replace temp table _resolved as
        with candidates as (
            select *, {is_ever_visible} as _ht_is_visible, {precedes_deferral} as _ht_precedes_deferral from _candidates
        ),
        marked as (
            select *, lag({DELETED}, 1, true) over w as _ht_was_absent,
                _ht_is_visible and ({DELETED} <> _ht_was_absent or not ({DELETED} or {is_repeat})) as _ht_starts
            from candidates c window w as (partition by {fact}, _ht_is_visible order by {KNOWN_AT})
        ),
        ended as (
            select *, lead({KNOWN_AT}, 1, {FOREVER}) over (partition by {fact} order by {KNOWN_AT}) as _ht_next
            from marked where _ht_starts
            union all select *, {KNOWN_AT} from marked where not _ht_starts and {keeps_repeat}
        )
        select *, case when {DELETED} then {KNOWN_AT} else _ht_next end as _ht_until from ended
    """)


def _defer_former_repeats(merge: MergeContext) -> bool:
    """Defers the past repeats of each fact in which a filled-in late value has made a version of one.

    Otherwise that version would replace, at past cutoffs, the one that it repeated. Returns whether there were any.
    These rows did not arrive late, so `REPEATED_AT` keeps their known times for "trust" and for a changed declaration.
    """
    fact_columns = merge.roles.fact_columns
    past_repeats = _build_repeats_sql(merge.horizon)
    merge.writer.execute_sql(f"""
        create or replace temp table _former_repeats as
        select {quote_identifiers([*fact_columns, DECLARED, KNOWN_AT], "r")} from {past_repeats} r
        semi join (
            from (from _resolved where _ht_starts) n semi join {past_repeats} s on {_build_same_row_sql(merge, "n")}
        ) promoted on {build_equality_sql(fact_columns, "r", "promoted")} and r.{KNOWN_AT} >= promoted.{KNOWN_AT}
        anti join (from _candidates where {KNOWN_AT} <= {format_timestamp_sql(merge.horizon)}) later
            on {build_equality_sql([*fact_columns, DECLARED], "r", "later")} and later.{KNOWN_AT} > r.{KNOWN_AT}
    """)
    if not merge.count_rows("_former_repeats"):
        return False
    merge.writer.execute_sql(f"""
        update _candidates n set {KNOWN_AT} = {format_timestamp_sql(merge.horizon)}, {ARCHIVE_ID} = null,
            {REPEATED_AT} = coalesce(n.{REPEATED_AT}, n.{KNOWN_AT})
        from _former_repeats s where {_build_same_row_sql(merge, "n")}
    """)
    merge.state = replace(merge.state, has_deferrals=True)
    return True


def _restore_former_repeats(merge: MergeContext) -> None:
    """Undoes `_defer_former_repeats` in `_candidates`, so that their past versions follow from the trusted rows."""
    merge.writer.execute_sql(f"""
        update _candidates set {KNOWN_AT} = {REPEATED_AT}, {REPEATED_AT} = null, {ARCHIVE_ID} = null
        where {REPEATED_AT} is not null
    """)


def _preserve_former_repeats(merge: MergeContext) -> None:
    """Updates `_resolved` so that a filled-in late value makes no version of a past repeat that is not deferred.

    By the horizon, a correction or a later publication has superseded such a row, so it is stored but never visible.
    """
    writer, is_complete = merge.writer, merge.roles.source.complete
    past_repeats = _build_repeats_sql(full_snapshot.find_horizon_publication(merge) if is_complete else merge.horizon)
    is_same_row = _build_same_row_sql(merge, "n")
    if not merge.count_rows(f"(from _resolved where _ht_starts) n semi join {past_repeats} s on {is_same_row}"):
        return
    writer.execute_sql(f"""
        create or replace temp table _stored_rows as from _resolved;
        delete from _candidates n using {past_repeats} s where {is_same_row};
        delete from _candidates n using _stored_rows s where {is_same_row} and not s._ht_is_visible
    """)
    _resolve_versions(merge)
    # Later loads are compared with the omitted rows, so they stay in the archive.
    writer.execute_sql(f"""
        insert into _resolved
        select n.* replace (false as _ht_starts, n.{KNOWN_AT} as _ht_until)
        from _stored_rows n anti join _resolved s on {is_same_row}
    """)


def _record_earliest_change(merge: MergeContext) -> None:
    """Lowers `merge.record.earliest_known` to the first row that becomes a version or stops being one.

    A filled-in late value can cause that before its own known time.
    """
    earliest = merge.writer.fetch_scalar(f"""
        select epoch_us(min(coalesce(n.{KNOWN_AT}, s.{KNOWN_AT})))
        from (from _resolved where {KNOWN_AT} < _ht_until) n
        full join (from _touched where {KNOWN_AT} < {KNOWN_UNTIL}) s on {_build_same_row_sql(merge, "n")}
        where n.{KNOWN_AT} is null or s.{KNOWN_AT} is null
    """)
    if earliest is not None:
        known_times = [time for time in (earliest, merge.record.earliest_known) if time is not None]
        merge.record = replace(merge.record, earliest_known=min(known_times))
        merge.has_changed_versions = True


def _build_repeats_sql(known_before: int) -> str:
    """Returns a subquery of the `_touched` rows known before `known_before` that are no version and no deletion."""
    return f"""(
        from _touched where {KNOWN_AT} = {KNOWN_UNTIL} and {KNOWN_AT} < {format_timestamp_sql(known_before)}
        and not {DELETED}
    )"""


def _build_same_row_sql(merge: MergeContext, row: str) -> str:
    """Returns the SQL condition that `row` and `s` have the same fact, declared time and known time."""
    return build_equality_sql([*merge.roles.fact_columns, DECLARED, KNOWN_AT], row, "s")


def _write_versions(merge: MergeContext) -> None:
    """Writes the difference between `_touched` and `_resolved` to the archive, and counts it in `merge.record`."""
    archive, record = merge.archive, merge.record
    archive.update_rows(f"(from _resolved where {KNOWN_UNTIL} <> _ht_until)", {KNOWN_UNTIL: "_ht_until"})
    archive.delete_rows(f"(from _touched anti join _resolved using ({ARCHIVE_ID}))")
    archive.insert_rows(f"(from _resolved where {ARCHIVE_ID} is null)", "_ht_until", order_by=KNOWN_AT)
    [(added, revised, deleted)] = merge.writer.execute_sql(f"""
        select count(*) filter (_ht_was_absent), count(*) filter (not _ht_was_absent and not {DELETED}),
            count(*) filter ({DELETED})
        from _resolved where _ht_is_new and _ht_starts
    """)
    merge.record = replace(
        record, added=record.added + added, revised=record.revised + revised, deleted=record.deleted + deleted
    )
