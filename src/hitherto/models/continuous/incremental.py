"""Computes how the stored history of a continuous model changes when its inputs change from a known time on.

The history before that time stays. After it, a row is replaced if it changes in the new history, which
change_propagation.py finds, or in the stored one. restricted_derivation.py derives the new versions of those rows.
"""

from dataclasses import dataclass

from hitherto.core.history import KNOWN_AT, KNOWN_UNTIL, ROW_ID
from hitherto.core.sql_quoting import format_timestamp_sql, quote_identifier
from hitherto.models.continuous import compiler, insertions, intervals, plan
from hitherto.models.continuous.change_propagation import ChangePropagation
from hitherto.models.continuous.lineage import get_key_copy_name
from hitherto.models.continuous.plan import Operator
from hitherto.models.continuous.relations import INTERVAL_COLUMNS, Relation, format_list
from hitherto.models.continuous.restricted_derivation import FullDerivationRequiredError, RestrictedDerivation
from hitherto.models.continuous.restrictions import ALL_ROWS, Restriction, restrict_to_values
from hitherto.models.continuous.session import CompileSession
from hitherto.models.sql import equality, parser
from hitherto.project.declarations.models import Model
from hitherto.storage.changes import build_table_changed_sql
from hitherto.storage.content_hash import build_row_hash_sql
from hitherto.storage.metadata import CONTENT_IDENTITY, TableMetadata
from hitherto.storage.reader import WarehouseReader

_LATE_TIME_PREFIX = "_ht_late"
_FLOAT_TOLERANCE = 1e-9
_MAX_SORTED_KEYS = 1000  # the versions of more keys are filtered before they are sorted to find duplicates


@dataclass(frozen=True)
class VersionChanges:
    """Two temporary tables with the stored columns of a model. A version that ends is in both."""

    removed: str  # also has `ROW_ID`
    added: str
    is_insertion: bool = False  # if so, `removed` is an empty subquery


class IncrementalModel:
    """The plan of `model`, which can be reused for as long as the columns of its inputs in `reader` stay the same."""

    def __init__(self, reader: WarehouseReader, model: Model) -> None:
        self._model = model
        self._root = compiler.plan_model(reader, model)
        table = reader.tables[model.name]
        self.stored_types = reader.describe_query(f"from {table.stored_table}")
        self._late_times = [name for name in self.stored_types if name.startswith(_LATE_TIME_PREFIX)]
        self._row_wise_input = get_row_wise_input(self._root)
        with compiler.open_session(reader, model) as session:
            self._has_collation = equality.has_collation(session.connection, f"from ({model.sql}\n)")

    @property
    def is_row_wise(self) -> bool:
        return self._row_wise_input is not None

    def derive_changes(self, session: CompileSession, first_change: int, max_row_count: float) -> VersionChanges:
        """Returns the changes to the published versions of the model, given that none is before `first_change`.

        Raises `FullDerivationRequiredError` if they cannot be found, or affect more than `max_row_count` rows.
        """
        if self._has_collation:
            raise FullDerivationRequiredError
        table = session.reader.tables[self._model.name]
        # A late value also changes hidden columns of versions that have ended.
        if not self._late_times and (
            relation := insertions.derive_insertions(session, self._root, table, first_change)
        ):
            added = session.create_table(self._build_output_query(relation, table))
            no_versions = f"(select {format_list(self.stored_types, ROW_ID)} from {table.versions_view} limit 0)"
            return VersionChanges(no_versions, added, is_insertion=True)
        if self._row_wise_input:
            return self._replace_facts(session, table, session.reader.tables[self._row_wise_input], first_change)
        derivation = RestrictedDerivation(session, self._root)
        over_root, over_stored = self._restrict_to_changes(derivation, table, first_change)
        if over_root.row_count > max_row_count:
            raise FullDerivationRequiredError
        relation = derivation.derive_versions(self._root, over_root, first_change)
        return self._splice_versions(session, table, relation, over_stored, first_change)

    def derive_all_changes(self, session: CompileSession) -> VersionChanges:
        """Returns the changes to the published versions of the model, by comparing them with its entire history."""
        table = session.reader.tables[self._model.name]
        relation = plan.compile_plan(session, self._root)
        derived = session.create_table(self._build_output_query(relation, table))
        if not self.is_row_wise:
            intervals.coalesce_versions(session, derived, list(table.columns))
        stored = f"(select {format_list(self.stored_types, ROW_ID)} from {table.versions_view})"
        return self._compare_versions(session, stored, derived)

    def validate_changes(self, session: CompileSession, changes: VersionChanges) -> None:
        """Raises the `HithertoError` that a full build would raise for the history with `changes`."""
        table = session.reader.tables[self._model.name]
        if not self.is_row_wise:
            removed_count = "0" if changes.is_insertion else f"(select count(*) from {changes.removed})"
            gained_count = session.fetch_scalar(f"select count(*) - {removed_count} from {changes.added}")
            session.check_row_count(table.version_count + gained_count, "it", is_final=True)
        if table.key and (self._model.key or not self.is_row_wise):
            keys = restrict_to_values(session, changes.added, map(parser.make_column, table.key))
            without_removed = "" if changes.is_insertion else f"anti join {changes.removed} using ({ROW_ID})"
            versions = f"""
                select {format_list(self.stored_types)} from {table.versions_view} {keys.format_semi_join()}
                {without_removed} union all from {changes.added}
            """
            if keys.keys and keys.row_count <= _MAX_SORTED_KEYS:
                compiler.check_overlapping_keys(session, table, f"({versions})")
            else:
                compiler.check_unique_key(session, table, session.create_table(versions))
        compiler.check_event_times(session, table, changes.added)

    def _restrict_to_changes(
        self, derivation: RestrictedDerivation, table: TableMetadata, first_change: int
    ) -> tuple[Restriction, Restriction]:
        """Returns the restriction to the rows to replace, over the columns of the plan and over the stored columns."""
        session = derivation.session
        changes = ChangePropagation(derivation, first_change).find_changed_rows(self._root)
        columns = changes.columns if changes else derivation.list_stable_columns(self._root)
        if not columns:
            return ALL_ROWS, ALL_ROWS
        stored_names = dict(zip(self._root.columns, table.columns, strict=True))
        items = [f"{quote_identifier(stored_names[name])} as {quote_identifier(name)}" for name in columns]
        is_changed = build_table_changed_sql(table, first_change)
        query = f"select {format_list(*items)} from {table.versions_view} where {is_changed}"
        if changes:
            query += f" union all select {format_list(columns)} from {changes.name}"
        restriction = restrict_to_values(session, f"({query})", map(parser.make_column, columns))
        stored_columns = {name: parser.make_column(stored_name) for name, stored_name in stored_names.items()}
        return restriction, restriction.substitute_columns(stored_columns)

    def _splice_versions(
        self,
        session: CompileSession,
        table: TableMetadata,
        relation: Relation,
        restriction: Restriction,
        first_change: int,
    ) -> VersionChanges:
        """Replaces the stored versions that `restriction` selects with `relation`, from `first_change` on.

        A version that is visible at that cutoff keeps its stored values and start, and takes only its new end. Its
        floats may have been summed in another order, so they are compared with a tolerance.
        """
        cutoff = format_timestamp_sql(first_change)
        derived = session.create_table(
            f"from ({self._build_output_query(relation, table)}) where {KNOWN_UNTIL} >= {cutoff}"
        )
        if relation.has_ends:
            intervals.coalesce_versions(session, derived, list(table.columns))
        stored = session.create_table(f"""
            select {format_list(self.stored_types, ROW_ID)} from {table.versions_view} {restriction.format_semi_join()}
            where {KNOWN_UNTIL} >= {cutoff}
        """)
        exact_types = {name: type_ for name, type_ in table.columns.items() if type_ not in ("FLOAT", "DOUBLE")}
        floats = [quote_identifier(name) for name in table.columns if name not in exact_types]
        order = format_list(*(f"try_cast({name} as float)" for name in floats), INTERVAL_COLUMNS)
        numbered_stored, numbered_derived = (
            _number_duplicates(f"(from {versions} where {KNOWN_AT} < {cutoff})", exact_types, order)
            for versions in (stored, derived)
        )
        is_match = [f"s.{KNOWN_AT} is not null and d.{KNOWN_AT} is not null"]
        is_match += [
            f"(s.{name} is not distinct from d.{name} or "
            f"abs(s.{name} - d.{name}) <= {_FLOAT_TOLERANCE} * greatest(least(abs(s.{name}), abs(d.{name})), 1))"
            for name in floats
        ]
        ended = session.create_table(f"""
            select s.*, d.{KNOWN_UNTIL} as _ht_new_end, {" and ".join(is_match)} as _ht_is_match
            from {numbered_stored} s full join {numbered_derived} d using (_ht_hash, _ht_nth)
            where _ht_is_match is not true or s.{KNOWN_UNTIL} <> d.{KNOWN_UNTIL}
        """)
        if session.count_rows(f"{ended} where _ht_is_match is not true"):
            raise FullDerivationRequiredError
        removed = session.create_table(f"""
            select {format_list(self.stored_types, ROW_ID)} from {ended}
            union all from {stored} where {KNOWN_AT} >= {cutoff}
        """)
        added = session.create_table(f"""
            select {format_list(table.columns, KNOWN_AT)}, _ht_new_end as {KNOWN_UNTIL} from {ended}
            union all from {derived} where {KNOWN_AT} >= {cutoff}
        """)
        return VersionChanges(removed, added)

    def _replace_facts(
        self, session: CompileSession, table: TableMetadata, parent: TableMetadata, first_change: int
    ) -> VersionChanges:
        """Derives all versions of the changed facts, as a late value also changes earlier versions' hidden columns."""
        fact_column_count = count_fact_columns(parent)
        inherited = plan.compile_plan(session, self._root).lineage
        assert inherited
        output_names = dict(zip(self._root.columns, table.columns, strict=True))
        stored_identity = inherited.inherit_metadata(table, output_names).identity[:fact_column_count]
        queries = []
        for source, identity in ((table, stored_identity), (parent, parent.identity[:fact_column_count])):
            conditions = [build_table_changed_sql(source, first_change)]
            conditions += [f"{name} >= {format_timestamp_sql(first_change)}" for name in self._late_times]
            queries.append(
                f"select {format_list(identity)} from {source.versions_view} where {' or '.join(conditions)}"
            )
        copies = {name: parser.make_column(get_key_copy_name(index)) for index, name in enumerate(stored_identity)}
        facts = restrict_to_values(session, f"({' union all '.join(queries)})", map(parser.make_column, copies))
        input_facts = facts.substitute_columns(copies)
        relation = plan.compile_plan(session, self._root, lambda scan: input_facts.filter_relation(session, scan))
        derived = session.create_table(self._build_output_query(relation, table))
        stored = session.create_table(
            f"select {format_list(self.stored_types, ROW_ID)} from {table.versions_view} {facts.format_semi_join()}"
        )
        return self._compare_versions(session, stored, derived)

    def _compare_versions(self, session: CompileSession, stored: str, derived: str) -> VersionChanges:
        """Returns the versions that only one of `stored` and `derived` has."""
        if session.get_column_types(f"from {derived}") != self.stored_types:
            raise FullDerivationRequiredError
        old, new = (_number_duplicates(versions, self.stored_types, KNOWN_AT) for versions in (stored, derived))
        columns = format_list(self.stored_types)
        return VersionChanges(
            session.create_table(f"select {columns}, {ROW_ID} from {old} anti join {new} using (_ht_hash, _ht_nth)"),
            session.create_table(f"select {columns} from {new} anti join {old} using (_ht_hash, _ht_nth)"),
        )

    def _build_output_query(self, relation: Relation, table: TableMetadata) -> str:
        hidden_columns = []
        if lineage := relation.lineage:
            inherited = lineage.inherit_metadata(table, dict(zip(relation.columns, table.columns, strict=True)))
            hidden_columns = lineage.list_stored_hidden_columns(inherited)
        return compiler.build_output_query(relation, table.columns, hidden_columns)


def get_row_wise_input(root: Operator) -> str | None:
    """Returns the name of the only table that `root` reads, if each of its rows gives at most one row of `root`."""
    *operators, leaf = plan.list_operators(root)
    for operator in operators:
        if not isinstance(operator, plan.Filter | plan.Projection | plan.Passthrough):
            return None
        if isinstance(operator, plan.Projection) and any(map(parser.has_unnest, operator.outputs.values())):
            return None
    return leaf.table_name if isinstance(leaf, plan.Scan) else None


def count_fact_columns(table: TableMetadata) -> int:
    """Returns how many leading identity columns of `table` to compare between builds.

    The third column of an identity by content is a row id, or a row-wise model's copy of one, which is not stable.
    """
    may_end_in_row_id = table.identity[-1] in (CONTENT_IDENTITY[-1], get_key_copy_name(len(CONTENT_IDENTITY) - 1))
    return len(table.identity) - 1 if may_end_in_row_id else len(table.identity)


def _number_duplicates(versions: str, column_types: dict[str, str], order: str) -> str:
    """Returns a subquery of `versions` with `_ht_hash`, of the columns `column_types`, and `_ht_nth` within it."""
    row_hash = build_row_hash_sql(column_types) if column_types else "0"
    return f"""(
        select *, row_number() over (partition by _ht_hash order by {order}) as _ht_nth
        from (select *, {row_hash} as _ht_hash from {versions})
    )"""
