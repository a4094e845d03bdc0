"""Keeps a continuous model up to date in an overlay, without copying its stored rows."""

import math
from dataclasses import dataclass, replace

import polars as pl

from hitherto.core.history import ROW_ID
from hitherto.core.sql_quoting import quote_identifier
from hitherto.errors import DataError, DeclarationError
from hitherto.models import output_schema
from hitherto.models.continuous.incremental import IncrementalModel
from hitherto.models.continuous.inlining_session import InliningSession
from hitherto.models.continuous.restricted_derivation import FullDerivationRequiredError
from hitherto.project.declarations.models import Model
from hitherto.storage.database import CATALOG
from hitherto.storage.overlay import Overlay
from hitherto.storage.table_statistics import update_statistics
from hitherto.storage.table_writer import build_model_versions_query


@dataclass(frozen=True)
class ChangedVersions:
    """Rows of a model's versions view. A version that ends is removed, and added with its new `_known_until`."""

    removed: pl.DataFrame
    added: pl.DataFrame


class OverlayModel:
    """Publishes `model` in `overlay` as its stored rows, minus a table of removed ones, plus a table of added ones.

    Attributes:
        added_versions: A subquery of the model's versions that are not stored.
    """

    def __init__(self, overlay: Overlay, model: Model) -> None:
        self._overlay = overlay
        self._model = model
        self._incremental_model = IncrementalModel(overlay, model)
        stored = overlay.tables[model.name]
        self._next_row_id = overlay.fetch_scalar(f"select coalesce(max(rowid), 0) + 1 from {stored.stored_table}")
        self._first_added_id = self._next_row_id
        self._view_types: dict[str, dict[str, str]] = {}
        self._added = f"{overlay.schema}.{quote_identifier(model.name + '.added')}"
        self._removed = f"{overlay.schema}.{quote_identifier(model.name + '.removed')}"
        table = replace(stored, overlay_schema=overlay.schema)
        stored_rows = f"(select *, rowid as {ROW_ID} from {CATALOG}.{stored.stored_table})"
        self.added_versions = f"({build_model_versions_query(stored, self._added)})"
        overlay.execute_sql(f"""
            create table {self._added} as from {stored_rows} limit 0;
            create table {self._removed} ({ROW_ID} bigint);
            create or replace view {table.versions_view} as
            from ({build_model_versions_query(stored, stored_rows)}) anti join {self._removed} using ({ROW_ID})
            union all from {self.added_versions}
        """)
        overlay.save_metadata(table)

    def apply_changes(self, first_change: int) -> ChangedVersions:
        """Updates the model, whose inputs have changed at or after the known time `first_change`.

        Raises a `HithertoError`, and changes nothing, if a build would refuse the new history.
        """
        overlay, incremental_model = self._overlay, self._incremental_model
        table = overlay.tables[self._model.name]
        input_version_count = sum(overlay.tables[name].version_count for name in self._model.refs)
        with output_schema.create_model_cursor(overlay) as connection:
            session = InliningSession(overlay, connection, input_version_count, self._view_types)
            try:
                changes = incremental_model.derive_changes(session, first_change, math.inf)
            except (FullDerivationRequiredError, DataError, DeclarationError):
                changes = incremental_model.derive_all_changes(session)
            incremental_model.validate_changes(session, changes)
            new_rows = f"(select *, rowid + {self._next_row_id} as {ROW_ID} from {changes.added})"
            added = session.fetch_frame(build_model_versions_query(table, new_rows))
            removed = added.clear()
            if not changes.is_insertion:
                removed = session.fetch_frame(build_model_versions_query(table, changes.removed))
            self._store_changes(session, changes.removed, new_rows, removed[ROW_ID])
            self._next_row_id += added.height
            table = update_statistics(connection, table, removed, added)
        input_revisions = {name: overlay.tables[name].revision for name in self._model.inputs}
        overlay.save_metadata(replace(table, input_revisions=input_revisions))
        return ChangedVersions(removed, added)

    def _store_changes(self, session: InliningSession, removed: str, added: str, removed_ids: pl.Series) -> None:
        """Applies the relations `removed` and `added` in one transaction, without the statements that match no row."""
        statements = [f"insert into {self._added} from {added}"]
        if (removed_ids < self._first_added_id).any():
            statements.append(f"insert into {self._removed} select {ROW_ID} from {removed}")
        if (removed_ids >= self._first_added_id).any():
            statements.append(f"delete from {self._added} where {ROW_ID} in (select {ROW_ID} from {removed})")
        session.execute_statement(statements[0] if len(statements) == 1 else f"begin; {'; '.join(statements)}; commit")
