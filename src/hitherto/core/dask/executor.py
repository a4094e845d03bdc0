"""Runs tasks on the workers of a Dask scheduler. Dask transfers only their indices and their results."""

import re
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from hitherto.core import temp_files
from hitherto.core.executors import Item, Result, SerializableProject, Shared
from hitherto.errors import DeclarationError, create_write_error

if TYPE_CHECKING:
    from hitherto.core.dask.client import Connection


class DaskExecutor:
    """An `Executor` that connects for each `map`, and so keeps no state on the cluster between calls."""

    is_remote = True

    def __init__(self, address: str, project: SerializableProject) -> None:
        match = isinstance(address, str) and re.fullmatch(r"(\w+://)?([\w.-]+|\[[\w:.%]+\]):(\d{1,5})", address)
        if not match or not 0 < int(match[3]) < 2**16:
            raise DeclarationError(
                f"scheduler is {address!r}. Use the address that `dask scheduler` prints, such as 'tcp://10.0.0.5:8786'."
            )
        if find_spec("distributed") is None:
            raise DeclarationError("a scheduler needs Dask. Run: pip install 'dask[distributed]'")
        self._address = address
        self._project = project
        self._thread_count = 0

    @property
    def parallelism(self) -> int:
        """The workers' total thread count at the last connection."""
        if not self._thread_count:
            self.check_available()
        return self._thread_count

    def check_available(self) -> None:
        with self._open_connection():
            pass

    def map(
        self, function: Callable[[Shared, Item], Result], shared: Shared, items: Sequence[Item]
    ) -> Generator[Result, None, None]:
        from hitherto.core.dask import serialization  # cloudpickle is optional

        if len(items):
            with self._open_connection() as (connection, directory):
                with _translate_write_errors(directory):
                    payload = serialization.write_payload((function, shared, items), self._project, directory)
                yield from connection.run_tasks(payload, len(items))

    @contextmanager
    def _open_connection(self) -> Iterator[tuple["Connection", Path]]:
        """Yields a connection to compatible workers, and an empty directory that all of them see."""
        from hitherto.core.dask.client import Connection  # Dask is optional, and slow to import

        root = self._project.root
        parent = self._project.warehouse_directory if self._project.warehouse_directory.is_dir() else root
        with Connection(self._address) as connection, temp_files.reserve_path(parent) as directory:
            with _translate_write_errors(directory):
                directory.mkdir(parents=True)
            self._thread_count = connection.check_workers(directory, root)
            yield connection, directory


@contextmanager
def _translate_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise create_write_error(directory.parent, error) from error
