"""Derives what a model gains when one input only gains rows, without reading the model's stored history.

A filter, a projection or a join gives, for a union of rows, the union of its results for each part. So if only such
operators lie between that input and the model, its new versions are its result for the new rows alone.
"""

from dataclasses import replace
from itertools import pairwise

from hitherto.core.history import FOREVER, KNOWN_AT, KNOWN_UNTIL
from hitherto.core.sql_quoting import format_timestamp_sql
from hitherto.models.continuous import plan
from hitherto.models.continuous.plan import Operator
from hitherto.models.continuous.relations import Relation
from hitherto.models.continuous.restricted_derivation import RestrictedDerivation
from hitherto.models.continuous.session import CompileSession
from hitherto.storage.changes import build_changed_sql, may_have_changed
from hitherto.storage.metadata import TableMetadata

_DISTRIBUTIVE_OPERATORS = plan.Filter | plan.Projection | plan.Passthrough | plan.LateralJoin | plan.Join


def derive_insertions(
    session: CompileSession, root: Operator, table: TableMetadata, first_change: int
) -> Relation | None:
    """Returns the versions to add to the history `table` of `root`, or None if the change may be more than that."""
    path = None if may_have_changed(table, first_change) else _find_path(session, root, first_change)
    if path is None:
        return None
    scan = path[0].compile(session, [])
    new_rows = session.create_table(f"from {scan.name} where {build_changed_sql(first_change, scan.has_ends)}")
    is_insertion = f"{KNOWN_AT} >= {format_timestamp_sql(first_change)} and {KNOWN_UNTIL} = {FOREVER}"
    if scan.has_ends and session.count_rows(f"{new_rows} where not ({is_insertion})"):
        return None
    derivation, relation = RestrictedDerivation(session, root), replace(scan, name=new_rows, has_ends=False)
    for child, operator in pairwise(path):
        if isinstance(operator, plan.Join) and not _is_plain_join(operator, child):
            relation = derivation.join_matching_rows(operator, child, relation, first_change)
        else:
            inputs = [relation if side is child else plan.compile_plan(session, side) for side in operator.inputs]
            relation = operator.compile(session, inputs)
    return relation


def _is_plain_join(join: plan.Join, changed_side: Operator) -> bool:
    """Returns whether `join` is an inner join with a table's own rows, which DuckDB restricts to the keys itself."""
    [other] = [side for side in join.inputs if side is not changed_side]
    is_scan = all(isinstance(node, plan.Scan | plan.Filter | plan.Projection) for node in plan.list_operators(other))
    return is_scan and not join.is_left_join


def _find_path(session: CompileSession, root: Operator, first_change: int) -> list[Operator] | None:
    """Returns the operators from the only changed scan to `root`, or None unless there is one distributive path."""
    operators, tables = plan.list_operators(root), session.reader.tables
    path: list[Operator] = [
        scan
        for scan in operators
        if isinstance(scan, plan.Scan) and may_have_changed(tables[scan.table_name], first_change)
    ]
    if len(path) != 1:
        return None
    while path[-1] is not root:
        consumer, *others = [operator for operator in operators for child in operator.inputs if child is path[-1]]
        if others or not isinstance(consumer, _DISTRIBUTIVE_OPERATORS):
            return None
        if isinstance(consumer, plan.Join) and consumer.is_left_join and consumer.inputs[0] is not path[-1]:
            return None  # a new right row can end a version that had nulls
        path.append(consumer)
    return path
