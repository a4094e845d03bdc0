"""Keeps a bounded sample of online responses on disk, for `measure_skew` to replay."""

import atexit
import io
import json
import logging
import random
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

import polars as pl

from hitherto.errors import WarehouseError
from hitherto.project import dependencies
from hitherto.project.declarations.views import CUTOFF, Use
from hitherto.project.fingerprints.declarations import describe_declaration, hash_json
from hitherto.project.project import Project
from hitherto.retrieval.plan import RetrievalPlan
from hitherto.storage.reader import WarehouseReader

CUTOFF_COLUMN = "_ht_cutoff"
MAX_LOG_BYTES = 64 * 2**20

_FILE_NAME = "responses.sqlite"
_FLUSH_INTERVAL_SECONDS = 2.0
_LOCK_TIMEOUT_SECONDS = 10.0
# A token bucket bounds the memory and CPU time of logging. A response costs a token, and one more per 10 rows.
_MAX_TOKENS = 1000
_TOKENS_PER_SECOND = 20
_ROWS_PER_TOKEN = 10

_logger = logging.getLogger(__name__)


class LoggedResponse(Protocol):
    """The part of an online response that the log reads."""

    @property
    def cutoff_micros(self) -> int: ...

    @property
    def row_count(self) -> int: ...

    def to_dict(self) -> dict[str, list]: ...

    def to_polars(self) -> pl.DataFrame: ...


@dataclass(frozen=True, eq=False)
class PlanDescription:
    """The definitions and the loads from which a response was computed."""

    uses: tuple[Use, ...]
    fingerprints: dict[str, str]  # feature -> hash of its definition and of all that it reads
    sources: dict[str, list[str]]  # feature -> the sources that it depends on
    load_times: dict[str, int]  # source -> the time of its last load in the serving warehouse

    def to_json(self) -> str:
        """Returns the text that is stored in the log."""
        uses = [{"features": use.features, "on": dict(use.on), "name": use.name} for use in self.uses]
        return json.dumps(asdict(self) | {"uses": uses})

    @classmethod
    def from_json(cls, serialized: str) -> "PlanDescription":
        """Inverts `to_json`."""
        fields = json.loads(serialized)
        return cls(**fields | {"uses": tuple(Use(**use) for use in fields["uses"])})


def describe_plan(
    project: Project, reader: WarehouseReader, uses: Sequence[Use], plan: RetrievalPlan
) -> PlanDescription:
    """Returns the description of `plan`, which retrieves `uses` from `reader`."""
    fingerprints: dict[str, str] = {}
    sources: dict[str, list[str]] = {}
    columns = [*plan.steps, *plan.join_columns, *plan.read_columns, CUTOFF]
    for name, step in plan.steps.items():  # each step follows those that it reads
        inputs = step.get_key_columns(columns) + dependencies.find_read_columns(step.view, step.definition, columns)
        input_features = sorted({column for column in inputs if column in fingerprints})
        tables = [step.table] if step.table else []
        if step.view.name in reader.tables:  # a windowed model's definition is its table's
            tables.append(step.view.name)
        fingerprints[name] = hash_json(
            [
                repr(describe_declaration([step.definition, step.on, step.every])),
                [project.get_fingerprint(table) for table in tables],
                [fingerprints[feature] for feature in input_features],
            ]
        )
        source_names = {source.name for source in project.find_sources(tables)}
        sources[name] = sorted(source_names.union(*(sources[feature] for feature in input_features)))
    return PlanDescription(
        tuple(uses),
        {name: fingerprints[name] for name in plan.outputs},
        {name: sources[name] for name in plan.outputs},
        {load.source: load.loaded_at for load in reader.read_load_log()},
    )


class ResponseLog:
    """Writes responses to a file in the warehouse from a background thread. Threads and processes may share the file.

    Args:
        directory: The warehouse's directory.
        sample_rate: The probability that a response is logged, before the rate limit.
        max_bytes: The file size above which the oldest responses are deleted.
    """

    def __init__(self, directory: Path, sample_rate: float = 1.0, max_bytes: int = MAX_LOG_BYTES) -> None:
        self._path = directory / _FILE_NAME
        self._sample_rate = sample_rate
        self._max_bytes = max_bytes
        self._random = random.Random()  # the user's seeded generator is left alone
        self._tokens = float(_MAX_TOKENS)
        self._queue: deque[tuple[PlanDescription, LoggedResponse]] = deque()
        self._flush_lock = threading.Lock()
        self._is_closed = threading.Event()
        self._has_warned = False
        _WriterThread(self).start()
        atexit.register(self.close)

    def record_response(self, description: PlanDescription, response: LoggedResponse) -> None:
        """Queues `response`, unless it is sampled out. Does no I/O and takes no lock: a race only blurs the limit."""
        if self._tokens > 0 and self._random.random() < self._sample_rate:
            self._tokens -= 1 + response.row_count // _ROWS_PER_TOKEN
            self._queue.append((description, response))

    def flush(self) -> None:
        """Writes the queued responses. A failure drops them with a warning, as logging must not stop serving."""
        with self._flush_lock:
            entries = [self._queue.popleft() for _ in range(len(self._queue))]
            try:
                if entries:
                    self._write_batches(list(_serialize_batches(entries)))
            except Exception as error:  # a full disk, or a request value that Arrow cannot hold
                if not self._has_warned:
                    _logger.warning("cannot log responses to %s: %s", self._path, error)
                self._has_warned = True

    def close(self) -> None:
        """Writes the queued responses, and stops the background thread."""
        self._is_closed.set()
        atexit.unregister(self.close)
        self.flush()

    def _flush_until_closed(self) -> None:
        refill_time = time.monotonic()
        while not self._is_closed.wait(_FLUSH_INTERVAL_SECONDS):
            self.flush()
            previous_time, refill_time = refill_time, time.monotonic()
            self._tokens = min(self._tokens + (refill_time - previous_time) * _TOKENS_PER_SECOND, _MAX_TOKENS)

    def _write_batches(self, batches: list[tuple[str, bytes]]) -> None:
        with closing(sqlite3.connect(self._path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection, connection:
            connection.execute(
                "create table if not exists batches (id integer primary key, size integer, plan text, frame blob)"
            )
            connection.executemany(
                "insert into batches (size, plan, frame) values (?, ?, ?)",
                [(len(plan) + len(frame), plan, frame) for plan, frame in batches],
            )
            if self._path.stat().st_size > self._max_bytes:
                connection.execute(
                    "delete from batches where id in (select id from "
                    "(select id, sum(size) over (order by id desc) as total_size from batches) where total_size > ?)",
                    [self._max_bytes],
                )


class _WriterThread(threading.Thread):
    def __init__(self, log: ResponseLog) -> None:
        super().__init__(target=log._flush_until_closed, name="hitherto-response-log", daemon=True)
        self.log = log


def _serialize_batches(entries: list[tuple[PlanDescription, LoggedResponse]]) -> Iterator[tuple[str, bytes]]:
    """Yields a description and an Arrow IPC file for each plan and each set of request types among `entries`.

    It builds one frame for each group, from Python lists: one for each response would cost more than serving it.
    """
    groups: dict[tuple[PlanDescription, tuple], list[tuple[LoggedResponse, dict[str, list]]]] = {}
    for description, response in entries:
        columns = response.to_dict()
        request_names = [name for name in columns if name not in description.fingerprints]
        request_types = tuple((name, frozenset(map(type, columns[name]))) for name in request_names)
        groups.setdefault((description, request_types), []).append((response, columns))
    for (description, _), group in groups.items():
        series = []
        for name, dtype in group[0][0].to_polars().select(pl.exclude(pl.Object)).schema.items():
            values = [value for _, columns in group for value in columns[name]]
            series.append(pl.Series(name, values, dtype if name in description.fingerprints else None, strict=False))
        cutoffs = [response.cutoff_micros for response, _ in group for _ in range(response.row_count)]
        buffer = io.BytesIO()
        pl.DataFrame([*series, pl.Series(CUTOFF_COLUMN, cutoffs, pl.Int64)]).write_ipc(buffer, compression="lz4")
        yield description.to_json(), buffer.getvalue()


def read_responses(directory: Path) -> list[tuple[PlanDescription, pl.DataFrame]]:
    """Returns the logged rows for each plan and schema, with their cutoffs in `CUTOFF_COLUMN`, in UTC microseconds.

    It includes the responses that this process has queued.

    Raises:
        WarehouseError: The log cannot be read.
    """
    path = directory / _FILE_NAME
    for thread in threading.enumerate():
        if isinstance(thread, _WriterThread):
            thread.log.flush()
    if not path.exists():
        return []
    groups: dict[tuple[str, str], list[pl.DataFrame]] = {}
    try:
        with closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
            has_table = connection.execute("select 1 from sqlite_master where name = 'batches'").fetchone()
            batches = connection.execute("select plan, frame from batches order by id").fetchall() if has_table else []
        for plan, serialized in batches:
            frame = pl.read_ipc(serialized)
            groups.setdefault((plan, repr(frame.schema)), []).append(frame)
    except (OSError, sqlite3.Error, pl.exceptions.PolarsError) as error:
        raise WarehouseError(f"cannot read the response log {path}: {error}. Delete it to start a new one.") from None
    return [(PlanDescription.from_json(plan), pl.concat(frames, rechunk=True)) for (plan, _), frames in groups.items()]
