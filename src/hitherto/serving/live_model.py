"""A continuous model downstream of a pushed source. It is updated when a request needs it."""

from collections.abc import Hashable, Sequence

import polars as pl

from hitherto.core.history import ROW_ID
from hitherto.core.sql_quoting import quote_identifiers
from hitherto.engine.index.provider import IndexProvider
from hitherto.engine.index.size_estimates import IndexSpec
from hitherto.errors import HithertoError, WarehouseError
from hitherto.models.continuous.overlay_model import OverlayModel
from hitherto.project.declarations.models import Model
from hitherto.serving.live_table import LiveTable
from hitherto.storage.overlay import Overlay


class LiveModel(LiveTable):
    def __init__(self, model: Model, inputs: list[LiveTable], overlay: Overlay, indexes: IndexProvider) -> None:
        super().__init__(model.name, overlay, indexes)
        self._model, self._inputs = model, inputs
        self._overlay_model: OverlayModel | None = None
        self._first_added_id = overlay.fetch_scalar(
            f"select coalesce(max(rowid), 0) + 1 from {self.stored.stored_table}"
        )
        self._pending_change: int | None = None  # the earliest change of an input that it does not yet reflect
        for table in inputs:
            table.consumers.add(self)
            if table.first_change:
                self.mark_changed(table.first_change)

    def mark_changed(self, known_time: int) -> None:
        self._pending_change = min(self._pending_change or known_time, known_time)
        super().mark_changed(known_time)

    def update_rows(self) -> None:
        if self._pending_change is None:
            return
        for table in self._inputs:
            table.update_rows()
            table.flush_rows()
        try:
            self._overlay_model = self._overlay_model or OverlayModel(self.overlay, self._model)
            changes = self._overlay_model.apply_changes(self._pending_change)
        except HithertoError as error:
            raise WarehouseError(f"{self._model.title} cannot be updated with the pushed rows: {error}") from error
        self._pending_change = None
        self.record_changes(changes.removed.filter(pl.col(ROW_ID) < self._first_added_id), rewrites_stored=True)
        self.record_changes(pl.concat([changes.removed, changes.added], how="vertical_relaxed"), rewrites_stored=False)

    def read_changed_entities(self, entity: Sequence[str]) -> tuple[pl.DataFrame, pl.DataFrame]:
        select = f"select distinct {quote_identifiers(entity) or 1}"
        current = self.overlay.tables[self.name].versions_view
        return (
            self.overlay.fetch_frame(f"{select} from {self._added_versions}"),
            self.overlay.fetch_frame(f"{select} from {self.stored.versions_view} anti join {current} using ({ROW_ID})"),
        )

    def read_added_versions(self, spec: IndexSpec, keys: Sequence[Hashable], *, only_buffered: bool) -> pl.DataFrame:
        return self.read_entity_rows(self._added_versions, spec, keys)

    @property
    def _added_versions(self) -> str:
        if self._overlay_model:
            return self._overlay_model.added_versions
        return f"(from {self.stored.versions_view} limit 0)"
