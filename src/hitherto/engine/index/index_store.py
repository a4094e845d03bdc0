"""Decides whether a stored index is current, and updates it with a delta or builds it anew."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import polars as pl

from hitherto.core import temp_files
from hitherto.core.feature_functions import FUNCTIONS
from hitherto.engine.index import stored_index
from hitherto.engine.index.delta import compute_delta
from hitherto.engine.index.size_estimates import IndexSpec
from hitherto.engine.index.stored_index import StoredIndex
from hitherto.engine.index.table_index import ColumnSource, TableIndex, get_expression_key
from hitherto.engine.join import compute_features
from hitherto.engine.request_batch import RequestBatch
from hitherto.errors import HithertoError
from hitherto.project.declarations.features import Feature
from hitherto.storage import changes
from hitherto.storage.index_files import IndexFiles
from hitherto.storage.reader import WarehouseReader

_FORMAT_VERSION = 1  # increase it when the arrays, or the rows that a model derives, change

Manifest = dict[str, Any]


class IndexStore:
    """The stored index of one table and entity. Its segments are its shards and then, if it has one, its delta."""

    def __init__(self, directory: Path, reader: WarehouseReader, spec: IndexSpec, source: ColumnSource) -> None:
        self._files, self._reader, self._spec, self._source = IndexFiles(directory), reader, spec, source
        self._table, self._threads = reader.tables[spec.table], reader.context.threads
        self._name = hashlib.sha256(json.dumps(spec.key).encode()).hexdigest()[:16]
        self._manifest = self._read_manifest()

    @property
    def is_writable(self) -> bool:
        return self._files.is_writable

    @property
    def columns(self) -> list[str]:
        """The columns that the stored index has, even if it is outdated."""
        return self._manifest["columns"] if self._manifest else []

    @property
    def is_current(self) -> bool:
        return self._manifest is not None and self._manifest["revision"] == self._table.revision

    def covers_features(self, features: Iterable[Feature]) -> bool:
        """Returns whether the index was stored with the arrays that these features derive from its columns."""
        return self._manifest is not None and set(_describe_features(features)) <= set(self._manifest["features"])

    def open_index(self) -> StoredIndex | None:
        """Maps the index. Returns None unless it is current."""
        if self._manifest is None or not self.is_current or not self._manifest["shard_count"]:
            return None
        try:
            shards, delta = self._map_shards(self._manifest), None
            if len(self._manifest["segments"]) > len(shards):
                arrays = self._files.map_segment(self._manifest["segments"][-1])
                delta = stored_index.import_delta(arrays, self._source, self._threads)
        except OSError:
            return None
        is_overwritten = partial(self._files.has_overwritten_files, self._manifest)
        return StoredIndex(self._source, self._spec.entity, shards, delta, is_overwritten)

    def write_shards(self, shards: Iterable[TableIndex], columns: Sequence[str]) -> None:
        """Stores a new index. With no shards, it records that this revision of the table cannot have one."""
        with self._stage_files() as staging_directory:
            segments = []
            for shard in shards:
                _derive_arrays(shard, self._spec.features)
                segments.append(self._files.write_segment(stored_index.export_index(shard, columns), staging_directory))
                del shard  # before the next one is sorted
            manifest = {
                "table": self._table.name,
                "signature": self._get_signature(),
                "revision": self._table.revision,
                "columns": list(columns),
                "features": _describe_features(self._spec.features),
                "shard_count": len(segments),
                "segments": segments,
                # Of the shards, not the delta:
                "has_superseded_rows": self._source.has_superseded_rows,
                "source_revisions": self._collect_source_revisions(),
                "valid_before": self._table.cutoff_range[1] - 1,
            }
            self._publish_manifest(manifest, staging_directory)

    def write_delta(self, index_columns: Sequence[str]) -> None:
        """Makes an outdated index current, if what has changed is small. `index_columns` are all that sorting reads."""
        manifest = self._manifest
        if manifest is None or not manifest["shard_count"]:
            return
        first_change = changes.find_first_change(self._reader, manifest["source_revisions"])
        if first_change is None:
            return
        with self._stage_files() as staging_directory:
            shards, columns = self._map_shards(manifest), list(dict.fromkeys([*index_columns, *self.columns]))
            first_change = min(first_change, manifest["valid_before"])
            delta = compute_delta(
                self._reader, self._table, self._source, self._spec.entity, columns, shards, first_change
            )
            if delta is not None:
                segment = self._files.write_segment(stored_index.export_delta(delta, self.columns), staging_directory)
                segments = [*manifest["segments"][: len(shards)], segment]
                self._publish_manifest(
                    manifest | {"revision": self._table.revision, "segments": segments}, staging_directory
                )

    def merge_delta(self) -> None:
        """Stores a current index of one shard and a delta as one shard, which readers map instead of copying both."""
        manifest = self._manifest
        if manifest is None or manifest["shard_count"] != 1 or len(manifest["segments"]) == 1:
            return
        if manifest["features"] == _describe_features(self._spec.features) and (index := self.open_index()):
            self.write_shards([index.get_shard(0, None)], self.columns)

    @contextmanager
    def _stage_files(self) -> Iterator[Path]:
        """Yields a directory for new files. A failure inside, such as a full disk, only leaves the index as it was."""
        with temp_files.reserve_path(self._files.directory) as directory, suppress(OSError, HithertoError):
            with suppress(OSError):
                directory.mkdir(parents=True)
            yield directory

    def _publish_manifest(self, manifest: Manifest, staging_directory: Path) -> None:
        self._files.publish_index(self._name, manifest, staging_directory)
        self._manifest = manifest

    def _read_manifest(self) -> Manifest | None:
        manifest = self._files.read_manifest(self._name)
        if manifest is None or manifest.get("signature") != self._get_signature():
            return None
        return manifest if self._files.verify_files(self._name, manifest) else None

    def _get_signature(self) -> str:
        """Returns what must not change for a delta to apply. Hashes and zone rules depend on the libraries."""
        table = self._table
        layout = [table.fingerprint, table.columns, table.sort_columns, table.cutoff_range[0], self._source.zone]
        return json.dumps([_FORMAT_VERSION, pl.__version__, duckdb.__version__, *layout])

    def _map_shards(self, manifest: Manifest) -> list[TableIndex]:
        segments = map(self._files.map_segment, manifest["segments"][: manifest["shard_count"]])
        has_superseded_rows = manifest["has_superseded_rows"]
        return [
            stored_index.import_index(arrays, self._source, has_superseded_rows, self._threads) for arrays in segments
        ]

    def _collect_source_revisions(self) -> dict[str, str]:
        tables, names = self._reader.tables, [self._table.name]
        for name in names:
            names += [parent for parent in tables[name].input_revisions if parent not in names]
        return {name: tables[name].revision for name in names if tables[name].is_source}


def _describe_features(features: Iterable[Feature]) -> list[str]:
    """Returns what determines the arrays that the features derive."""
    descriptions = {
        json.dumps(
            [get_expression_key(feature.x), get_expression_key(feature.where), FUNCTIONS[feature.function].uses_ranks]
        )
        for feature in features
    }
    return sorted(descriptions)


def _derive_arrays(index: TableIndex, features: Iterable[Feature]) -> None:
    """Fills the index's cache by computing the features for no requests."""
    batch = RequestBatch.from_requests(pl.DataFrame(), np.empty(0, np.int64), 1)
    for feature in features:
        with suppress(HithertoError):  # a request for that feature will raise it
            compute_features(index, batch, {"value": replace(feature, at=None)})
