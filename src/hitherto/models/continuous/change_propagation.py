"""Finds, with one rule for each operator, the rows whose versions can start or end at or after a known time."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from hitherto.core.sql_quoting import quote_identifier
from hitherto.models.continuous import plan, window_ranges
from hitherto.models.continuous.plan import Operator
from hitherto.models.continuous.relations import format_list
from hitherto.models.continuous.restricted_derivation import RestrictedDerivation, list_join_keys
from hitherto.models.continuous.restrictions import create_restriction, is_key_type, reads_only, restrict_to_values
from hitherto.models.sql import parser
from hitherto.models.sql.parser import Node, to_sql
from hitherto.storage.changes import build_changed_sql, may_have_changed


@dataclass(frozen=True)
class ChangedRows:
    """Every changed row of an operator has, in `columns`, the values of a row in the relation `name`."""

    name: str
    columns: list[str]  # if there are none, any row may have changed


ANY_ROW = ChangedRows("", [])


class ChangePropagation:
    """Propagates the versions of the input tables that start or end at or after `first_change`."""

    def __init__(self, derivation: RestrictedDerivation, first_change: int) -> None:
        self._derivation = derivation
        self._session = derivation.session
        self._first_change = first_change
        self.find_changed_rows = cache(self._find_changed_rows)

    def _find_changed_rows(self, operator: Operator) -> ChangedRows | None:
        """Returns None if no row of `operator` changes."""
        if isinstance(operator, plan.Scan):
            return self._scan_changes(operator)
        input_changes = list(map(self.find_changed_rows, operator.inputs))
        if not any(input_changes):
            return None
        if ANY_ROW in input_changes:
            return ANY_ROW
        if isinstance(operator, plan.Join):
            return self._propagate_join(operator, *input_changes)
        if isinstance(operator, plan.UnionAll):
            return self._propagate_union(operator, input_changes)
        [changes] = input_changes
        assert changes
        match operator:
            case plan.Filter():
                conditions = [node for node in operator.conditions if reads_only(node, changes.columns)]
                view = self._session.create_view(f"from {changes.name} where {parser.format_conjunction(conditions)}")
                return ChangedRows(view, changes.columns)
            case plan.Projection():
                return self._project_changes(changes, operator.outputs)
            case plan.GroupBy():
                return self._keep_key_columns(
                    self._project_changes(changes, {name: key for key, name in operator.keys.items()})
                )
            case plan.Distinct():
                return self._keep_key_columns(changes)
            case plan.Window():
                return self._propagate_window(operator, changes)
        return changes

    def _scan_changes(self, scan: plan.Scan) -> ChangedRows | None:
        table = self._session.reader.tables[scan.table_name]
        if not may_have_changed(table, self._first_change):
            return None
        is_changed = build_changed_sql(self._first_change, table.has_ended_versions)
        query = f"select {format_list(scan.columns)} from {table.versions_view} where {is_changed}"
        return ChangedRows(self._session.create_table(query), scan.columns)

    def _propagate_join(self, join: plan.Join, left: ChangedRows | None, right: ChangedRows | None) -> ChangedRows:
        """Derives the join for the changed left rows, and for the left rows that match a changed right row."""
        restrictions = []
        if left:
            restrictions.append(restrict_to_values(self._session, left.name, map(parser.make_column, left.columns)))
        if right:
            key_pairs = list_join_keys(join, right.columns, self._derivation.list_stable_columns(join.inputs[0]))
            restrictions.append(create_restriction(self._session, right.name, key_pairs))
        columns = self._derivation.list_stable_columns(join)
        if not columns or not all(restriction.keys for restriction in restrictions):
            return ANY_ROW
        queries = []
        for restriction in restrictions:
            rows = self._derivation.derive_versions(join, restriction, self._first_change)
            is_changed = build_changed_sql(self._first_change)
            queries.append(f"select {format_list(columns)} from {rows.name} where {is_changed}")
        return ChangedRows(self._session.create_table(" union all ".join(queries)), columns)

    def _propagate_union(self, union: plan.UnionAll, input_changes: list[ChangedRows | None]) -> ChangedRows:
        branches = [
            self._project_changes(changes, self._derivation.cast_union_inputs(union, branch))
            for branch, changes in zip(union.inputs, input_changes, strict=True)
            if changes
        ]
        stable_columns = self._derivation.list_stable_columns(union)
        columns = [name for name in stable_columns if all(name in branch.columns for branch in branches)]
        if not columns:
            return ANY_ROW
        queries = [f"select {format_list(columns)} from {branch.name}" for branch in branches]
        return ChangedRows(self._session.create_view(" union all ".join(queries)), columns)

    def _propagate_window(self, window: plan.Window, changes: ChangedRows) -> ChangedRows:
        """Returns the rows whose frames can include a changed row."""
        partition_keys = window_ranges.list_shared_partition_keys(window, changes.columns)
        partitions = restrict_to_values(self._session, changes.name, partition_keys)
        group = window_ranges.get_ordered_group(window, changes.columns)
        columns = self._derivation.list_stable_columns(window)
        if not columns or not (partitions.keys or group):
            return ANY_ROW
        rows = self._derivation.derive_versions(window.inputs[0], partitions, self._first_change)
        if group:
            rows = window_ranges.select_affected_rows(self._session, group, rows, changes.name, self._first_change)
        return ChangedRows(self._session.create_table(f"select {format_list(columns)} from {rows.name}"), columns)

    def _project_changes(self, changes: ChangedRows, outputs: Mapping[str, Node]) -> ChangedRows:
        """Returns those of `outputs` that can be computed from `changes`."""
        outputs = {name: node for name, node in outputs.items() if reads_only(node, changes.columns)}
        if not outputs:
            return ANY_ROW
        items = [f"{to_sql(node)} as {quote_identifier(name)}" for name, node in outputs.items()]
        view = self._session.create_view(f"select {format_list(*items)} from {changes.name}")
        return ChangedRows(view, list(outputs))

    def _keep_key_columns(self, changes: ChangedRows) -> ChangedRows:
        """Drops the columns in which a group may show another representation of the changed row's value."""
        if not changes.columns:
            return ANY_ROW
        column_types = self._session.get_column_types(f"from {changes.name}")
        columns = [name for name in changes.columns if is_key_type(column_types[name])]
        return ChangedRows(changes.name, columns) if columns else ANY_ROW
