"""A session for updates of a few rows, whose time goes to the number of statements and not to their rows."""

from hitherto.core import duckdb_client
from hitherto.models.continuous.session import CompileSession
from hitherto.storage.reader import WarehouseReader

_MAX_INLINED_LENGTH = 4000  # characters; DuckDB parses an inlined view again in each statement that reads it


class InliningSession(CompileSession):
    """Writes each view into the statements that read it, as a subquery, instead of creating it.

    `view_types` caches the column types of the tables' views, and can be shared while those do not change.
    """

    def __init__(
        self,
        reader: WarehouseReader,
        connection: duckdb_client.Connection,
        input_version_count: int,
        view_types: dict[str, dict[str, str]],
    ) -> None:
        super().__init__(reader, connection, input_version_count)
        self._view_types = view_types

    def create_view(self, query: str) -> str:
        """Returns `query` as a subquery or, if it is long, the name of a new temporary view."""
        return f"({query}\n)" if len(query) <= _MAX_INLINED_LENGTH else super().create_view(query)

    def get_view_types(self, view: str) -> dict[str, str]:
        if view not in self._view_types:
            self._view_types[view] = super().get_view_types(view)
        return self._view_types[view]
