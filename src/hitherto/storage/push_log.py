"""The durable log of pushed batches, which keeps each until a build has archived it."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from uuid import uuid4

from hitherto.core import times
from hitherto.errors import WarehouseError
from hitherto.storage.file_locks import OpenFileLock

DIRECTORY_NAME = "pushes"

_FILE_NAME = "log.sqlite"
_PAGE_BATCHES = 2000
_PAGE_BYTES = 16 * 2**20
_SCHEMA = """
    pragma auto_vacuum = incremental;
    pragma journal_mode = wal;
    pragma journal_size_limit = 8000000;
    pragma synchronous = full;
    pragma fullfsync = on;
    create table if not exists batches (commit_time integer primary key, source text, declaration text, data blob);
    create table if not exists activity (source text primary key, time integer, is_push integer) without rowid;
"""


@dataclass(frozen=True)
class LoggedBatch:
    commit_time: int
    source: str
    declaration: str  # identifies the declaration under which its rows were transformed
    data: bytes  # its rows, as an Arrow IPC stream


class PushLog:
    """An SQLite database that processes share. It is safe to use from several threads."""

    def __init__(self, warehouse_directory: Path) -> None:
        self.directory = warehouse_directory / DIRECTORY_NAME
        self._read_lock, self._write_lock = Lock(), Lock()  # with a connection each, no read waits for a disk sync
        with self.translate_errors():
            self.directory.mkdir(parents=True, exist_ok=True)
            with closing(OpenFileLock(self.directory / "schema.lock")) as lock, lock:
                self._writer = self._open_connection()
                self._writer.executescript(_SCHEMA)
            self._reader = self._open_connection()

    @classmethod
    def open_existing(cls, warehouse_directory: Path) -> "PushLog | None":
        """Returns the log, or None if it has never been created."""
        return cls(warehouse_directory) if (warehouse_directory / DIRECTORY_NAME / _FILE_NAME).exists() else None

    def close(self) -> None:
        with self._read_lock, self._write_lock:
            self._reader.close()
            self._writer.close()

    def append_batch(self, source: str, commit_time: int, declaration: str, data: bytes | None) -> None:
        """Records a push durably. `data` is None for a push without rows."""
        with self._write_lock, self.translate_errors(), self._writer:
            if data is not None:
                self._writer.execute(
                    "insert into batches values (?, ?, ?, ?)", (commit_time, source, declaration, data)
                )
            self._write_activity(source, commit_time, is_push=True)

    def delete_batch(self, commit_time: int) -> None:
        with self._write_lock, self.translate_errors(), self._writer:
            self._writer.execute("delete from batches where commit_time = ?", (commit_time,))

    def record_read(self, source: str, timestamp: int) -> None:
        """Records that the data of `source` was read successfully at `timestamp`."""
        with self._write_lock, self.translate_errors(), self._writer:
            self._write_activity(source, timestamp, is_push=False)

    def read_activity(self) -> dict[str, int]:
        """Returns, for each source, the time of its last push or recorded read."""
        return dict(self._fetch_rows("select source, time from activity"))

    def read_last_commit(self) -> int:
        """Returns the time of the last push, or 0."""
        return self._fetch_rows("select coalesce(max(time), 0) from activity where is_push")[0][0]

    def count_batches(self) -> int:
        return self._fetch_rows("select count(*) from batches")[0][0]

    def read_batches(self, after: int, until: int = times.FOREVER) -> Iterator[list[LoggedBatch]]:
        """Yields the batches with `after < commit_time <= until`, in order, in pages of bounded size."""
        query = "select * from batches where commit_time > ? and commit_time <= ? order by commit_time"
        while True:
            page, byte_count, is_full = [], 0, False
            with self._read_lock, self.translate_errors(), closing(self._reader.execute(query, (after, until))) as rows:
                for row in rows:
                    page.append(LoggedBatch(*row))
                    byte_count += len(page[-1].data)
                    if is_full := len(page) >= _PAGE_BATCHES or byte_count >= _PAGE_BYTES:
                        break
            if page:
                yield page
            if not is_full:
                return
            after = page[-1].commit_time

    def trim_batches(self, positions: Mapping[str, int]) -> None:
        """Deletes each source's batches up to its commit time in `positions`, except those that a lease protects."""
        with self._write_lock, self.translate_errors():
            with closing(OpenFileLock(self.directory / "leases.lock")) as lock, lock, self._writer:
                leases = [lease for path in self.directory.glob("*.lease") if (lease := _read_lease(path)) is not None]
                for source, position in positions.items():
                    limit = min([position, *(lease.get(source, 0) for lease in leases)])
                    self._writer.execute("delete from batches where source = ? and commit_time <= ?", (source, limit))
            self._writer.executescript("pragma incremental_vacuum")

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise WarehouseError(
                f"cannot use the push log in {self.directory}: {error}. Check its permissions and the free disk space."
            ) from error

    def _open_connection(self) -> sqlite3.Connection:
        return sqlite3.connect(self.directory / _FILE_NAME, timeout=60, check_same_thread=False)

    def _fetch_rows(self, query: str) -> list[tuple]:
        with self._read_lock, self.translate_errors():
            return self._reader.execute(query).fetchall()

    def _write_activity(self, source: str, timestamp: int, *, is_push: bool) -> None:
        self._writer.execute(
            "insert into activity values (?, ?, ?) on conflict do update "
            "set time = max(time, excluded.time), is_push = max(is_push, excluded.is_push)",
            (source, timestamp, is_push),
        )


class LogLease:
    """Keeps builds from trimming the batches that one reader's warehouse lacks. It ends with its process."""

    def __init__(self, log: PushLog) -> None:
        self._path = log.directory / f"{uuid4().hex}.lease"
        with log.translate_errors(), closing(OpenFileLock(log.directory / "leases.lock")) as lock, lock:
            self._lock = OpenFileLock(self._path)
            self._lock.acquire(blocking=True)

    def release_batches(self, positions: Mapping[str, int]) -> None:
        """Allows trimming of each source's batches up to its commit time in `positions`."""
        with suppress(OSError):  # an unreadable lease protects every batch
            self._path.write_text(json.dumps(positions))

    def close(self) -> None:
        self._lock.close()
        with suppress(OSError):
            self._path.unlink()


def _read_lease(path: Path) -> dict[str, int] | None:
    """Returns the positions in a lease. If its reader has ended, deletes it and returns None."""
    with closing(OpenFileLock(path)) as lock:
        is_abandoned = lock.acquire(blocking=False)
    if is_abandoned:
        path.unlink(missing_ok=True)
        return None
    try:
        return json.loads(path.read_text())
    except (ValueError, FileNotFoundError):  # it is being written or closed
        return {}
