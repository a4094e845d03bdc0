"""A build: updates each table in dependency order, and publishes all of them or none."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

from hitherto.core.progress import Progress
from hitherto.engine.index.provider import IndexProvider
from hitherto.errors import DataError, DeclarationError, prefix_errors
from hitherto.ingestion import loader, migration
from hitherto.ingestion.connectors.factory import create_connector
from hitherto.ingestion.parents import updates as parent_updates
from hitherto.ingestion.push_archive import PushArchiver
from hitherto.models.view_validation import validate_view
from hitherto.pipeline.ownership import claim_warehouse
from hitherto.pipeline.schema_checks import run_schema_checks
from hitherto.pipeline.source_map import add_source_line
from hitherto.pipeline.sql_tests import run_sql_tests
from hitherto.pipeline.status import BuildResult, summarize_build
from hitherto.project.declarations.models import Model
from hitherto.project.declarations.sources import Backdated, Source
from hitherto.project.declarations.views import FeatureView
from hitherto.project.project import Project
from hitherto.storage import locks
from hitherto.storage.content_hash import update_row_hash_sum
from hitherto.storage.metadata import LoadRecord, TableKind, TableMetadata
from hitherto.storage.reader import WarehouseReader
from hitherto.storage.warehouse import BuildTransaction, Warehouse
from hitherto.storage.zone_checks import check_zone_consistency

_INDEX_LOCK_TIMEOUT_SECONDS = 5  # a build then proceeds without the lock, which only saves servers from sorting


@dataclass(frozen=True)
class BuildOptions:
    """The arguments of `Store.build` that decide how sources are loaded."""

    backdated: Backdated = None
    reload: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()


def build_tables(
    project: Project,
    warehouse: Warehouse,
    names: list[str] | None,
    options: BuildOptions,
    progress: Progress,
    update_indexes: Callable[[set[str]], None] = lambda table_names: None,
) -> pl.DataFrame:
    """Builds the tables `names` (None for all) and their inputs. Returns a row for each.

    `update_indexes` is called with their names once they are published. Servers keep their warehouse until it returns.
    """
    if project.is_missing() and not (options.reload and warehouse.path.exists()):
        raise DeclarationError(
            f"{project.root} is not a Hitherto project: it has no features/ or sql/ directory, and nothing is "
            "registered. Pass the project's directory with --project, or create a project with `hitherto init`."
        )
    declarations = project.resolve_tables(names)
    for name in options.keep:
        if project.get_declaration(name, Source).name in options.reload:
            raise DeclarationError(f"'{name}' cannot be both kept and reloaded. Choose one.")
    results = []
    pushes = PushArchiver(project, warehouse.directory, options.reload, options.keep)
    with ExitStack() as stack:
        with warehouse.begin_transaction() as transaction, claim_warehouse(project, warehouse.directory):
            _drop_undeclared_tables(project, transaction, options.reload, is_full_build=names is None)
            buildable = pushes.select_buildable(transaction.reader, declarations)
            for completed, declaration in enumerate(buildable):
                progress("building", completed, len(declarations))
                prepared = project.prepare_table(declaration.name, transaction.reader.tables)
                results.append(
                    _build_table(project, transaction, warehouse.directory, pushes, prepared, options, progress)
                )
            is_complete = names is None and len(buildable) == len(declarations)
            built = None if is_complete else {declaration.name for declaration in buildable}
            _validate_build(project, transaction.reader, built)
            pushes.record_positions(transaction.reader)
            if transaction.reader.is_writable:
                stack.enter_context(locks.hold_index_lock(warehouse.directory, _INDEX_LOCK_TIMEOUT_SECONDS))
        pushes.finish_build()
        progress("building", len(declarations), len(declarations))
        update_indexes({result.table.name for result in results})
    return summarize_build(results, project.zone)


def _build_table(
    project: Project,
    transaction: BuildTransaction,
    directory: Path,
    pushes: PushArchiver,
    declaration: Source | Model,
    options: BuildOptions,
    progress: Progress,
) -> BuildResult:
    start_time = time.perf_counter()
    fingerprint = project.get_fingerprint(declaration.name)
    with prefix_errors(declaration.title):
        if isinstance(declaration, Source):
            load_files = partial(_load_source, project, transaction, directory, declaration, fingerprint, options)
            load = pushes.load_source(transaction, declaration, load_files)
            status = "loaded" if load else "unchanged"
            if load:
                writer = transaction.writer
                writer.save_metadata(update_row_hash_sum(transaction.published, writer, declaration.name))
        else:
            load = None
            status = _update_model(project, transaction, declaration, fingerprint, progress)
        table = transaction.reader.tables[declaration.name]
        if declaration.checks is not None:
            run_schema_checks(transaction.published, transaction.reader, directory, table.name, declaration.checks)
    return BuildResult(table, status, load, time.perf_counter() - start_time)


def _load_source(
    project: Project,
    transaction: BuildTransaction,
    directory: Path,
    source: Source,
    fingerprint: str,
    options: BuildOptions,
) -> LoadRecord | None:
    """Loads `source` and logs the load. Returns None if neither its data nor its declaration has changed."""
    stored = transaction.reader.find_table(source.name)
    resumed_table = None if source.name in options.reload else stored
    connector = create_connector(project, transaction.reader.context, source, directory, resumed_table)
    empty_table = TableMetadata(source.name, TableKind.SOURCE, fingerprint)
    policy = options.backdated or source.backdated
    if stored is None or not stored.is_source or source.name in options.reload:
        transaction.writer.drop_table(source.name)
        load = loader.load_source(transaction.writer, empty_table, connector, None)
    elif stored.fingerprint != fingerprint:
        keep = source.name in options.keep
        load = migration.apply_declaration(transaction.writer, stored, empty_table, connector, policy, keep=keep)
    elif parent_updates.has_changed_parent(transaction.reader, stored):
        load = parent_updates.load_after_parent_change(transaction.writer, stored, connector, policy)
    elif connector.is_loaded(stored):
        return None
    else:
        load = loader.load_source(transaction.writer, transaction.writer.tables[source.name], connector, policy)
    transaction.writer.log_load(load)
    return load


def _update_model(
    project: Project, transaction: BuildTransaction, model: Model, fingerprint: str, progress: Progress
) -> str:
    """Builds `model` if its declaration or an input has changed. Returns its build status."""
    tables = transaction.reader.tables
    input_revisions = {name: tables[name].revision for name in model.inputs}
    stored = tables.get(model.name)
    if stored and stored.fingerprint == fingerprint and stored.input_revisions == input_revisions:
        return "unchanged"
    from hitherto.models.builder import build_model

    writer = transaction.writer
    with add_source_line(project, writer, model.path, model.sql, model.refs), project.track_mutations(model):
        build_model(project, writer, model, progress)
    return "built"


def _validate_build(project: Project, reader: WarehouseReader, built: set[str] | None) -> None:
    """Checks time zones, SQL tests and feature views against the `built` tables (None for all)."""
    check_zone_consistency(project, reader)
    run_sql_tests(project, reader, built)
    indexes = IndexProvider(reader)
    for view in project.list_declarations(FeatureView):
        if built is None or view.source in built:
            validate_view(project, indexes, view)


def _drop_undeclared_tables(
    project: Project, transaction: BuildTransaction, reload: tuple[str, ...], is_full_build: bool
) -> None:
    """Drops undeclared models in a full build. An undeclared source is dropped only if it is named in `reload`."""
    source_names = {source.name.lower() for source in project.list_declarations(Source)}
    model_names = {name.lower() for name in project.list_table_names()} - source_names
    for name in reload:
        stored = transaction.reader.find_table(name)
        if stored is None or not stored.is_source:
            project.get_declaration(name, Source)  # raises unless it is a declared source
    for name, table in list(transaction.reader.tables.items()):
        if not table.is_source:
            if is_full_build and name.lower() not in model_names:
                transaction.writer.drop_table(name)
        elif name.lower() not in source_names:
            if name in reload:
                transaction.writer.drop_table(name)
            elif name.lower() in model_names:
                raise DataError(
                    f"'{name}' is now a model, but the warehouse holds the archive of a source by that name. "
                    f"Rename the model, or delete the archive with --reload {name}."
                )
