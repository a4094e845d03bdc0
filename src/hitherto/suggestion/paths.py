"""Walks from the spine's entities to the project's tables, by keys and shared column names, up to two hops."""

from collections.abc import Iterator, Sequence
from itertools import product

import polars as pl

from hitherto.pipeline import implied_parents
from hitherto.project.declarations.models import Model
from hitherto.project.declarations.sources import Known, Source
from hitherto.project.project import Project
from hitherto.storage.reader import WarehouseReader
from hitherto.suggestion.candidates import Call, Candidate, JoinPath, create_name, reserve_name
from hitherto.suggestion.profiles import ColumnKind, ColumnProfile, TableProfile


def list_walkable_tables(project: Project, reader: WarehouseReader) -> list[str]:
    """Returns the tables that have a history and do not depend on a source that is wrongly declared `ALWAYS`."""
    backdated = {load.source for load in reader.read_load_log() if load.backdated}
    excluded = {
        source.name
        for source in project.list_declarations(Source)
        if source.known_at is Known.ALWAYS
        and (source.name in backdated or implied_parents.find_implied_parent(project, reader, source))
    }
    return sorted(
        table.name
        for table in project.list_declarations(Source, Model)
        if table.name in reader.tables
        and not reader.tables[table.name].is_windowed
        and not any(source.name in excluded for source in project.find_sources([table.name]))
    )


class PathFinder:
    """Finds join paths among `tables`. Each view's name starts with `prefix` and is added to `used_names`."""

    def __init__(self, tables: Sequence[TableProfile], prefix: str, used_names: set[str]) -> None:
        self._tables, self._prefix, self._used_names = tables, prefix, used_names

    def find_paths(self, spine_table: str, entities: Sequence[Sequence[str]], schema: pl.Schema) -> list[JoinPath]:
        """Returns the paths of one hop from `entities`, those over whole tables, and then those of two hops."""
        first_hops = [path for entity in entities for path in self._join_entity(spine_table, entity, schema)]
        whole_tables = [
            JoinPath(self._name_view("all", table.name), table, {})
            for table in self._tables
            if table.metadata.event_time
        ]
        visited = {self._get_domain(spine_table, entity[0]) for entity in entities if len(entity) == 1}
        second_hops = []
        for path in sorted(first_hops, key=_rate_link_table, reverse=True):
            for column in path.table.columns.values():
                domain = self._get_domain(path.table.name, column.name)
                if column.can_be_key and column.name not in path.on and domain not in visited:
                    paths = list(self._follow_link(path, column))
                    second_hops += paths
                    visited |= {domain} if paths else set()
        return [*first_hops, *whole_tables, *second_hops]

    def _join_entity(self, spine_table: str, entity: Sequence[str], schema: pl.Schema) -> Iterator[JoinPath]:
        for table in self._tables:
            matches = [
                self._match_columns(spine_table, key, schema[key], table)
                or self._match_shared_name(spine_table, key, schema[key], table)
                for key in entity
            ]
            # A single key may be in several roles, such as a sender and a recipient.
            combinations = list(product(*matches))[: None if len(entity) == 1 else 1]
            for columns in combinations:
                if len(set(columns)) == len(entity):
                    labels = columns if len(combinations) > 1 else entity
                    view = self._name_view(*map(strip_key_suffix, labels), table.name)
                    yield JoinPath(view, table, dict(zip(columns, entity, strict=True)))

    def _follow_link(self, path: JoinPath, column: ColumnProfile) -> Iterator[JoinPath]:
        if path.mapping and column.kind == ColumnKind.KEY and not column.dtype.is_integer():
            return  # the link would have to be an output, and no estimator takes such text
        link = Candidate(path.view, create_name("link", column.name), Call("latest", (column.name,)), 0, path)
        for table in self._tables:
            for name in self._match_columns(path.table.name, column.name, column.dtype, table)[:1]:
                is_same_row = table is path.table and [name] == table.metadata.key
                if not is_same_row and (column.distinct_count > 1 or table is not path.table):
                    view = self._name_view(*map(strip_key_suffix, [*path.on.values(), column.name]), table.name)
                    yield JoinPath(view, table, {}, (name, link))

    def _match_columns(self, owner: str, name: str, dtype: pl.DataType, table: TableProfile) -> list[str]:
        """Returns the columns of `table` that identify what the column `name` of the table `owner` does."""
        domain = self._get_domain(owner, name)
        return [
            column.name
            for column in table.columns.values()
            if self._get_domain(table.name, column.name) == domain and _are_comparable(dtype, column.dtype)
        ]

    def _match_shared_name(self, owner: str, name: str, dtype: pl.DataType, table: TableProfile) -> list[str]:
        """Returns `name` if `table` has it too. Two tables' own keys are unrelated if they have a name such as `id`."""
        keyed_tables = {other.name for other in self._tables if other.metadata.key == [name]}
        is_shared = name in table.columns and _are_comparable(dtype, table.columns[name].dtype)
        return [name] if is_shared and not {owner, table.name} <= keyed_tables else []

    def _get_domain(self, owner: str, column: str) -> tuple[str, str]:
        """Returns a value that is equal for columns that identify the same things, as `users.id` and `user_id` do."""
        name = implied_parents.normalize_name(column)
        if name in implied_parents.GENERIC_KEY_NAMES:
            return owner, name
        for table in self._tables:
            if len(table.metadata.key) != 1:
                continue
            key = implied_parents.normalize_name(table.metadata.key[0])
            nouns = implied_parents.list_singular_forms(table.name.rpartition("_")[2])
            if key in implied_parents.GENERIC_KEY_NAMES:
                if name in nouns or name.endswith(tuple(noun + key for noun in nouns)):
                    return table.name, key
            elif create_name(column).endswith("_" + create_name(table.metadata.key[0])):  # as in `seller_user_id`
                return "", key
        return "", name

    def _name_view(self, *parts: str) -> str:
        return reserve_name(create_name(self._prefix, *parts), self._used_names)


def has_one_row_per_entity(path: JoinPath) -> bool:
    """Returns whether the table's key is within the path's entity, so that there is nothing to aggregate."""
    key = path.table.metadata.key
    return bool(key) and set(key) <= set(path.entity)


def strip_key_suffix(column: str) -> str:
    """Returns the name of what `column` identifies, as `user` for `userId`."""
    return create_name(column).removesuffix("_id")


def _rate_link_table(path: JoinPath) -> tuple[bool, int]:
    """Prefers a dimension's foreign key to that of the entity's last event, and then the table with the most rows."""
    return has_one_row_per_entity(path), path.table.row_count


def _are_comparable(left: pl.DataType, right: pl.DataType) -> bool:
    is_text = [dtype in (pl.String, pl.Categorical, pl.Enum) for dtype in (left, right)]
    return left == right or all(is_text) or (left.is_integer() and right.is_integer())
