"""Derives part of an operator's history: it restricts the operator's inputs, and then applies the operator's rule."""

from dataclasses import replace
from functools import cache

from sqlglot import exp

from hitherto.core.history import KNOWN_UNTIL
from hitherto.core.sql_quoting import format_timestamp_sql
from hitherto.models.continuous import partial_aggregates, plan, window_ranges
from hitherto.models.continuous.plan import Operator
from hitherto.models.continuous.relations import Relation, format_list
from hitherto.models.continuous.restrictions import (
    ALL_ROWS,
    Restriction,
    create_restriction,
    reads_only,
    restrict_to_values,
)
from hitherto.models.continuous.session import CompileSession
from hitherto.models.sql import parser
from hitherto.models.sql.parser import Node

_MAX_VISITS_PER_OPERATOR = 20  # on average; each nested window, and each CTE that is read twice, doubles the visits


class FullDerivationRequiredError(Exception):
    """The change cannot be derived incrementally, or deriving the entire history is cheaper."""


class RestrictedDerivation:
    """Derives the operators under `root` in one `session`."""

    def __init__(self, session: CompileSession, root: Operator) -> None:
        self.session = session
        self._remaining_visits = _MAX_VISITS_PER_OPERATOR * len(plan.list_operators(root))
        self.list_stable_columns = cache(self._list_stable_columns)
        self.get_column_types = cache(self._get_column_types)

    def derive_versions(self, operator: Operator, restriction: Restriction, first_cutoff: int | None) -> Relation:
        """Returns the versions of `operator` that `restriction` selects.

        With `first_cutoff`, they are valid only from that cutoff on, and an earlier `_known_at` may be inexact.
        """
        self._remaining_visits -= 1
        if self._remaining_visits < 0:
            raise FullDerivationRequiredError
        session = self.session
        match operator:
            case plan.Scan() | plan.Constant():
                relation, applied = self._remove_ended(operator.compile(session, []), first_cutoff), ALL_ROWS
            case plan.Join():
                relation, applied = self._derive_join(operator, restriction, first_cutoff)
            case plan.GroupBy():
                relation, applied = self._derive_group_by(operator, restriction, first_cutoff)
            case plan.Window():
                relation, applied = self._derive_window(operator, restriction, first_cutoff), ALL_ROWS
            case plan.UnionAll():
                relation, applied = self._derive_union(operator, restriction, first_cutoff), ALL_ROWS
            case _:
                [child] = operator.inputs
                if isinstance(operator, plan.Projection):
                    applied = restriction.substitute_columns(list_scalar_outputs(operator))
                else:
                    applied = restriction.select_keys(child.columns)
                relation = operator.compile(session, [self.derive_versions(child, applied, first_cutoff)])
        is_applied = len(applied.keys) == len(restriction.keys)
        return relation if is_applied else restriction.filter_relation(session, relation)

    def cast_union_inputs(self, union: plan.UnionAll, branch: Operator) -> dict[str, Node]:
        """Returns each column of `union` as an expression over `branch`."""
        values = union.map_input_columns(branch)
        types, branch_types = self.get_column_types(union), self.get_column_types(branch)
        return {
            name: value if branch_types.get(value.name) == types[name] else _make_cast(value, types[name])
            for name, value in values.items()
        }

    def join_matching_rows(self, join: plan.Join, side: Operator, rows: Relation, first_cutoff: int | None) -> Relation:
        """Returns `join` for `rows` of its input `side`. The other input is restricted to their join keys."""
        left, right = join.inputs
        other = right if side is left else left
        rows = replace(rows, name=self.session.create_table(f"from {rows.name}"))
        key_pairs = list_join_keys(join, self.list_stable_columns(side), self.list_stable_columns(other))
        matches = self.derive_versions(other, create_restriction(self.session, rows.name, key_pairs), first_cutoff)
        return join.compile(self.session, [rows, matches] if side is left else [matches, rows])

    def _derive_join(
        self, join: plan.Join, restriction: Restriction, first_cutoff: int | None
    ) -> tuple[Relation, Restriction]:
        """Restricts one side, and then the other side to the join keys that the first has."""
        sides = list(join.inputs)
        applied = restriction.select_keys(sides[0].columns)
        if not applied.keys and not join.is_left_join:
            sides.reverse()
            applied = restriction.select_keys(sides[0].columns)
        first, second = sides
        relations = {first: self.derive_versions(first, applied, first_cutoff)}
        if applied.keys:
            return self.join_matching_rows(join, first, relations[first], first_cutoff), applied
        relations[second] = self.derive_versions(second, ALL_ROWS, first_cutoff)
        return join.compile(self.session, [relations[side] for side in join.inputs]), applied

    def _derive_group_by(
        self, operator: plan.GroupBy, restriction: Restriction, first_cutoff: int | None
    ) -> tuple[Relation, Restriction]:
        """Reads all versions of the selected groups, since their known times order the rows of `first` or `list`."""
        applied = restriction.substitute_columns({name: key for key, name in operator.keys.items()})
        is_order_independent = all(map(partial_aggregates.is_order_independent, operator.calls))
        members = self.derive_versions(operator.inputs[0], applied, first_cutoff if is_order_independent else None)
        if first_cutoff is None:
            return operator.compile(self.session, [members]), applied
        states = partial_aggregates.compile_group_by_from(
            self.session, members, operator.keys, operator.calls, first_cutoff
        )
        return states, applied

    def _derive_window(self, window: plan.Window, restriction: Restriction, first_cutoff: int | None) -> Relation:
        """Reads the frames of the selected rows, with all their versions, since known times order tied rows.

        The other rows of the result have incomplete frames.
        """
        session, [child] = self.session, window.inputs
        stable_columns = self.list_stable_columns(child)
        row_restriction = restriction.select_keys(stable_columns)
        partition_keys = window_ranges.list_shared_partition_keys(window, stable_columns)
        group = window_ranges.get_ordered_group(window, stable_columns)
        if not row_restriction.keys or not (partition_keys or group):
            return window.compile(session, [self.derive_versions(child, ALL_ROWS, None)])
        if all(key in partition_keys for key in row_restriction.keys.values()):
            return window.compile(session, [self.derive_versions(child, row_restriction, None)])
        output_rows = session.create_table(f"from {self.derive_versions(child, row_restriction, first_cutoff).name}")
        rows = self.derive_versions(child, restrict_to_values(session, output_rows, partition_keys), None)
        if group and first_cutoff is not None:
            rows = window_ranges.select_frame_rows(session, group, rows, output_rows, first_cutoff)
        return window.compile(session, [replace(rows, name=session.create_table(f"from {rows.name}"))])

    def _derive_union(self, union: plan.UnionAll, restriction: Restriction, first_cutoff: int | None) -> Relation:
        relations = []
        for branch in union.inputs:
            pushed = restriction
            if restriction.keys:
                pushed = restriction.substitute_columns(self.cast_union_inputs(union, branch))
            relations.append(self.derive_versions(branch, pushed, first_cutoff))
        return union.compile(self.session, relations)

    def _remove_ended(self, relation: Relation, first_cutoff: int | None) -> Relation:
        if first_cutoff is None or not relation.has_ends:
            return relation
        query = f"from {relation.name} where {KNOWN_UNTIL} >= {format_timestamp_sql(first_cutoff)}"
        return replace(relation, name=self.session.create_view(query))

    def _list_stable_columns(self, operator: Operator) -> list[str]:
        """Returns the columns that derive from no aggregate or window function, whose rounding may vary."""
        match operator:
            case plan.Scan() | plan.Constant():
                return operator.columns
            case plan.UnionAll():
                unstable_columns = {
                    name
                    for branch in operator.inputs
                    for name, value in operator.map_input_columns(branch).items()
                    if isinstance(value, exp.Column) and value.name not in self.list_stable_columns(branch)
                }
                return [name for name in operator.columns if name not in unstable_columns]
        stable_inputs = {name for child in operator.inputs for name in self.list_stable_columns(child)}
        if isinstance(operator, plan.Projection):
            return [name for name, node in operator.outputs.items() if reads_only(node, stable_inputs)]
        if isinstance(operator, plan.GroupBy):
            return [name for node, name in operator.keys.items() if reads_only(node, stable_inputs)]
        return [name for name in operator.columns if name in stable_inputs]

    def _get_column_types(self, operator: Operator) -> dict[str, str]:
        relation = plan.compile_on_empty_tables(self.session, operator)
        return self.session.get_column_types(f"select {format_list(operator.columns)} from {relation.name}")


def list_scalar_outputs(projection: plan.Projection) -> dict[str, Node]:
    """Returns the outputs of `projection` that have one value for each input row."""
    return {name: node for name, node in projection.outputs.items() if not parser.has_unnest(node)}


def list_join_keys(join: plan.Join, columns: list[str], other_columns: list[str]) -> list[tuple[Node, Node]]:
    """Returns the operands of each equality of `join` that compares `columns` with `other_columns`, in that order."""
    return [
        (operand, other_operand)
        for condition in join.conditions
        if isinstance(condition, exp.EQ | exp.NullSafeEQ)
        for operand, other_operand in ((condition.left, condition.right), (condition.right, condition.left))
        if reads_only(operand, columns) and reads_only(other_operand, other_columns)
    ]


def _make_cast(value: Node, sql_type: str) -> Node:
    return exp.Cast(this=value, to=exp.Var(this=sql_type))
