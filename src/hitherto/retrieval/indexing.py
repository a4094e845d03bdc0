"""Stores an index for each table and entity that the project's views read."""

from collections.abc import Collection
from contextlib import suppress

from hitherto.engine.index.provider import MIN_STORED_ROWS
from hitherto.engine.index.size_estimates import IndexSpec
from hitherto.errors import HithertoError
from hitherto.project.declarations.models import Model
from hitherto.project.declarations.views import FeatureView
from hitherto.retrieval.plan import Step, describe_view
from hitherto.retrieval.retriever import Retriever


def update_indexes(retriever: Retriever, table_names: Collection[str]) -> None:
    """Brings the indexes of the tables just built up to date, and removes those of dropped tables."""
    retriever.indexes.store_indexes(_list_specs(retriever, table_names))


def merge_deltas(retriever: Retriever, table_names: Collection[str]) -> None:
    """Merges the deltas of these tables' stored indexes, so that processes share each index instead of copying it."""
    for spec in _list_specs(retriever, table_names):
        with suppress(HithertoError):  # a request for its features will raise it
            retriever.indexes.merge_delta(spec)


def _list_specs(retriever: Retriever, table_names: Collection[str]) -> list[IndexSpec]:
    """Returns a spec for each entity by which views read one of these tables, if it is large enough to be stored."""
    project, reader = retriever.project, retriever.reader
    large_tables = {name for name in table_names if reader.tables[name].version_count >= MIN_STORED_ROWS}
    specs: dict[tuple[str, ...], IndexSpec] = {}
    for view in project.list_declarations(FeatureView, Model) if large_tables else ():
        with suppress(HithertoError):  # a request for the view will raise it
            table_name, entity, features = describe_view(project, reader, view)
            if table_name in large_tables and features:
                on = {column: column for column in entity}
                spec = retriever.get_index_spec({name: Step(view, features[name], table_name, on) for name in features})
                specs[spec.key] = specs[spec.key] | spec if spec.key in specs else spec
    return list(specs.values())
