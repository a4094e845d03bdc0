"""Keeps an online store on the newest warehouse that can serve its requests, and owns the push log and the clock."""

import math
import os
import threading
import time
import warnings
import weakref
from collections.abc import Hashable
from contextlib import suppress

import pyarrow as pa

from hitherto.core import times
from hitherto.engine.index.index_cache import IndexCache
from hitherto.errors import HithertoError, WarehouseError
from hitherto.project.declarations.sources import Source
from hitherto.project.declarations.views import FeatureSelection, parse_feature_selection
from hitherto.project.project import Project
from hitherto.retrieval import indexing
from hitherto.retrieval.retriever import Retriever
from hitherto.serving.live_warehouse import LiveWarehouse
from hitherto.serving.online_plan import OnlinePlan
from hitherto.serving.topic_follower import create_topic_followers
from hitherto.storage import locks
from hitherto.storage.commit_clock import CommitClock
from hitherto.storage.push_log import LogLease, PushLog
from hitherto.storage.push_tables import get_archived_positions
from hitherto.storage.reader import WarehouseReader
from hitherto.storage.staleness import get_current_table
from hitherto.storage.warehouse import Warehouse

_MAX_PLANS = 256
_POLL_SECONDS = 0.5
_MAX_TICK_WAIT_SECONDS = 0.5
_MAX_SMALL_FILE_BYTES = 16 * 2**20  # requests wait for a smaller warehouse to open, which takes a fraction of a second

_FileSignature = tuple[int, int, int] | None


class ServedWarehouse:
    """A live warehouse and its plans."""

    def __init__(self, live: LiveWarehouse) -> None:
        self.live = live
        self.plans: dict[Hashable, OnlinePlan] = {}

    def get_plan(self, features: FeatureSelection, request_columns: tuple[str, ...]) -> OnlinePlan:
        items = features if isinstance(features, list | tuple) else [features]
        if not all(type(item) is str for item in items):
            items = [(use.features, use.name, *use.on.items()) for use in parse_feature_selection(features)]
        key = tuple(items), request_columns
        if (plan := self.plans.get(key)) is None or not plan.is_current():
            plan = OnlinePlan(self.live, parse_feature_selection(features), request_columns)
            with self.live.lock:
                self.plans[key] = plan
                if len(self.plans) > _MAX_PLANS:
                    del self.plans[next(iter(self.plans))]
        return plan


class WarehouseFollower:
    """A background thread prepares each new warehouse, while requests continue on the previous one."""

    def __init__(self, project: Project, warehouse: Warehouse) -> None:
        self._project, self._warehouse, self._path = project, warehouse, str(warehouse.path)
        self._cache = IndexCache(warehouse.directory / "index")
        self.log: PushLog | None = None
        self._clock: CommitClock | None = None
        self._lease: LogLease | None = None
        self._last_cutoff = 0
        self._tick_deadline = math.inf  # until when requests wait for a new warehouse whose ticks are being computed
        if any(source.push or source.max_staleness for source in project.list_declarations(Source)):
            self.log = PushLog(warehouse.directory)
            self._lease = LogLease(self.log)
        self._signature = self._read_signature()
        reader = self._open_reader()
        if self.log:
            # After a restore from a backup, the warehouse can have later pushes than the log.
            last_commit = max([self.log.read_last_commit(), *get_archived_positions(reader).values()])
            with self.log.translate_errors():
                self._clock = CommitClock(self.log.directory, last_commit)
        self._refresh_lock, self._is_closed = threading.Lock(), threading.Event()
        self._topics = create_topic_followers(project, self.issue_cutoff)
        self._served = self._open_warehouse(reader)
        self._polled_signature = self._signature  # of the warehouse that was served at the end of the last poll
        self._has_freed_memory = False
        self._release_batches()
        arguments = weakref.ref(self), self._is_closed
        threading.Thread(target=_poll_warehouse, args=arguments, name="hitherto-follower", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()
        for topic in self._topics:
            topic.close()
        with self._refresh_lock, self._served.live.lock:
            if self.log and self._clock and self._lease:
                self._lease.close()
                self._clock.close()
                self.log.close()

    def issue_cutoff(self) -> tuple[int, int]:
        """Returns a cutoff that is not before an earlier one, and the time of the last commit before it."""
        if self._clock:
            return self._clock.issue_cutoff()
        cutoff = self._last_cutoff = max(times.now(), self._last_cutoff)
        return cutoff, 0

    def read_activity(self, live: LiveWarehouse) -> dict[str, int]:
        """Returns the time of each source's last push or successful read, for requests to `live`."""
        activity = dict(self.log.read_activity()) if self.log else {}
        for topic in self._topics:
            name = topic.source.name
            activity[name] = max(activity.get(name, times.BEGINNING), topic.get_read_time(live))
        return activity

    def commit_batch(self, source: str, declaration: str, data: bytes | None) -> int:
        """Appends a batch to the push log, and returns its commit time."""
        if self.log is None or self._clock is None:
            raise WarehouseError(f"source '{source}' was declared after the online store was opened. Open it again.")
        with self._clock.begin_commit() as commit_time:
            self.log.append_batch(source, commit_time, declaration, data)
        return commit_time

    def get_warehouse(self) -> ServedWarehouse:
        """Returns the warehouse for a request. It waits neither for a large new one, nor long for a new one's ticks."""
        signature = self._read_signature()
        if signature != self._signature and signature and signature[2] <= _MAX_SMALL_FILE_BYTES:
            self._wait_for_refresh()
        return self._served

    def refresh_warehouse(self) -> ServedWarehouse:
        """Takes up the published warehouse, unless it cannot serve all that the current one does."""
        with self._refresh_lock:
            while not self._is_closed.is_set():
                signature, previous = self._read_signature(), self._served
                if signature == self._signature and not previous.live.is_damaged:
                    break
                try:
                    self._served = self._prepare_warehouse(previous)
                    with suppress(HithertoError):  # a request in progress on it needs the batches that are trimmed next
                        previous.live.apply_log(self.issue_cutoff()[1])
                    self._release_batches()
                except HithertoError as error:
                    if self._read_signature() != signature:  # a later build may have the columns that it lacked
                        continue
                    warnings.warn(f"the online store keeps its previous warehouse: {error}", stacklevel=1)
                    if previous.live.is_damaged:
                        self._served = self._open_warehouse(previous.live.reader)
                self._signature = signature
                for topic in self._topics:
                    topic.release_other_warehouses(self._served.live)
            return self._served

    def catch_up(self) -> None:
        """Applies new builds and pushes ahead of the next request."""
        if self._has_freed_memory:  # a poll later, when the previous warehouse's last requests have ended
            pa.default_memory_pool().release_unused()
        if self._prepare_indexes():
            self.refresh_warehouse()
        self._has_freed_memory = self._polled_signature != self._signature
        self._polled_signature = self._signature
        live = self._served.live
        with live.lock:
            if not self._is_closed.is_set():
                live.apply_log(self.issue_cutoff()[1])

    def _prepare_indexes(self) -> bool:
        """Makes the published warehouse's indexes ready to map. Returns False while another process updates them.

        Otherwise each server process would hold a private copy of a table, which it sorts or merges with its delta.
        """
        with self._refresh_lock:
            if self._is_closed.is_set() or self._read_signature() in (None, self._signature):
                return True
            with locks.hold_index_lock(self._warehouse.directory, 0) as is_available, suppress(HithertoError):
                if is_available and (table_names := self._served.live.list_read_tables()):
                    reader = self._open_reader()
                    retriever = Retriever(self._project, reader, IndexCache(self._cache.directory))
                    indexing.merge_deltas(retriever, table_names & reader.tables.keys())
            return is_available

    def _wait_for_refresh(self) -> None:
        def try_refresh() -> None:
            with suppress(HithertoError):  # the request raises it
                self.refresh_warehouse()

        thread = threading.Thread(target=try_refresh, daemon=True)
        if time.monotonic() < self._tick_deadline:
            thread.start()
        while thread.is_alive() and time.monotonic() < self._tick_deadline:
            thread.join(0.05)

    def _read_signature(self) -> _FileSignature:
        try:
            stat = os.stat(self._path)
        except OSError:
            return None
        return stat.st_ino, stat.st_mtime_ns, stat.st_size

    def _open_reader(self) -> WarehouseReader:
        return WarehouseReader(self._warehouse.context, self._warehouse.path)

    def _open_warehouse(self, reader: WarehouseReader) -> ServedWarehouse:
        live = LiveWarehouse(self._project, reader, self._cache, self.log)
        live.apply_log(self.issue_cutoff()[1])
        for topic in self._topics:
            topic.attach_warehouse(live)
        return ServedWarehouse(live)

    def _prepare_warehouse(self, previous: ServedWarehouse) -> ServedWarehouse:
        reader = self._open_reader()
        for name in previous.live.reader.tables:
            if self._can_serve(previous.live.reader, name):
                get_current_table(self._project, reader, name)
        served = self._open_warehouse(reader)
        for name, source in previous.live.sources.items():
            if source.change_count and name in served.live.sources:
                _ = served.live.sources[name].key_filter
        for key, plan in list(previous.plans.items()):
            with suppress(HithertoError):  # a request for these features will raise it
                served.plans[key] = OnlinePlan(served.live, plan.uses, plan.request_columns)
        self._tick_deadline = time.monotonic() + _MAX_TICK_WAIT_SECONDS
        try:
            for plan in served.plans.values():
                with suppress(HithertoError):
                    plan.prepare_tables(self.issue_cutoff()[0])
        finally:
            self._tick_deadline = math.inf
        return served

    def _can_serve(self, reader: WarehouseReader, name: str) -> bool:
        try:
            get_current_table(self._project, reader, name)
        except HithertoError:
            return False
        return True

    def _release_batches(self) -> None:
        if self.log and self._lease:
            positions = get_archived_positions(self._served.live.reader)
            self._lease.release_batches(positions)
            with suppress(WarehouseError):  # the next build trims again
                self.log.trim_batches(positions)


def _poll_warehouse(reference: "weakref.ref[WarehouseFollower]", is_closed: threading.Event) -> None:
    while not is_closed.wait(_POLL_SECONDS) and (follower := reference()):
        with suppress(HithertoError):  # the next request raises it
            follower.catch_up()
        del follower
