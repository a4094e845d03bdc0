"""The files of the stored indexes: a manifest for each index, and an Arrow file for each of its arrays.

They are a cache. An index that is missing or damaged reads as None, and is then built again.
"""

import json
import os
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import polars as pl
import pyarrow as pa

from hitherto.core import temp_files
from hitherto.core.arrow_arrays import convert_to_series

Array = pl.Series | np.ndarray
# For each array, its file's name, checksum and stamp, and whether it is a NumPy array.
Segment = dict[str, dict[str, Any]]

_CHECKSUM_CHUNK_BYTES = 1 << 20


class IndexFiles:
    """The directory of a warehouse's indexes. A manifest is a JSON object whose key "segments" lists its arrays."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @property
    def is_writable(self) -> bool:
        return os.access(self.directory if self.directory.exists() else self.directory.parent, os.W_OK)

    def read_manifest(self, name: str) -> dict[str, Any] | None:
        """Returns the manifest called `name`, or None if it is missing or damaged."""
        with suppress(OSError, ValueError):
            checksum, _, content = (self.directory / f"{name}.json").read_bytes().partition(b"\n")
            if int(checksum) == zlib.crc32(content):
                return json.loads(content)
        return None

    def verify_files(self, name: str, manifest: dict[str, Any]) -> bool:
        """Returns whether the manifest's files are intact. Only a file whose stamp has changed is read to find out."""
        has_new_stamps = False
        try:
            for entry in _list_entries(manifest):
                path = self.directory / entry["file"]
                stamp = _get_stamp(path)
                if stamp != entry["stamp"]:
                    if _compute_checksum(path) != entry["checksum"]:
                        return False
                    entry["stamp"], has_new_stamps = stamp, True
        except OSError:
            return False
        if has_new_stamps:
            with suppress(OSError):
                self._write_manifest(name, manifest)
        return True

    def has_overwritten_files(self, manifest: dict[str, Any]) -> bool:
        """Returns whether a file was changed in place, which corrupts its mappings. Removing one does not."""
        for entry in _list_entries(manifest):
            with suppress(OSError):
                if _get_stamp(self.directory / entry["file"]) != entry["stamp"]:
                    return True
        return False

    def map_segment(self, segment: Segment) -> dict[str, Array]:
        """Maps a segment's arrays into memory. Raises an OSError if another process has removed a file."""
        arrays: dict[str, Array] = {}
        for key, entry in segment.items():
            with pa.memory_map(str(self.directory / entry["file"])) as file:
                column = convert_to_series(pa.ipc.open_file(file).get_batch(0).column(0), entry["column"])
            arrays[key] = column.to_numpy() if entry["is_numpy"] else column
        return arrays

    def write_segment(self, arrays: Mapping[str, Array], staging_directory: Path) -> Segment:
        """Writes arrays into `staging_directory`, for `publish_index`."""
        return {key: _write_array(array, staging_directory) for key, array in arrays.items()}

    def publish_index(self, name: str, manifest: dict[str, Any], staging_directory: Path) -> None:
        """Moves the staged files into place, then replaces the manifest, so that no reader sees a partial index."""
        for entry in _list_entries(manifest):
            if "stamp" not in entry:
                os.replace(staging_directory / entry["file"], self.directory / entry["file"])
                entry["stamp"] = _get_stamp(self.directory / entry["file"])
        previous = self.read_manifest(name)
        self._write_manifest(name, manifest)
        for file_name in _list_file_names(previous) - _list_file_names(manifest):
            temp_files.remove_path(self.directory / file_name)

    def remove_unused(self, table_names: Collection[str]) -> None:
        """Removes the indexes of other tables, damaged manifests, and files that no manifest lists."""
        used = set()
        for path in self.directory.glob("*.json"):
            manifest = self.read_manifest(path.stem)
            if manifest and manifest.get("table") in table_names:
                used |= {path.name, *_list_file_names(manifest)}
        for path in (*self.directory.glob("*.json"), *self.directory.glob("*.arrow")):
            if path.name not in used:
                temp_files.remove_path(path)

    def _write_manifest(self, name: str, manifest: dict[str, Any]) -> None:
        content = json.dumps(manifest).encode()
        with temp_files.reserve_path(self.directory) as path:
            path.write_bytes(b"%d\n%s" % (zlib.crc32(content), content))
            os.replace(path, self.directory / f"{name}.json")


def is_storable(value: object) -> bool:
    """Returns whether `value` is an array that comes back from a file with its type unchanged."""
    if isinstance(value, pl.Series):
        with suppress(pa.ArrowException):
            return convert_to_series(_convert_to_arrow(value.clear())).dtype == value.dtype
    return isinstance(value, np.ndarray)


def _convert_to_arrow(column: pl.Series) -> pa.Array:
    return column.rechunk().to_arrow(compat_level=pl.CompatLevel.newest())


def _write_array(array: Array, directory: Path) -> dict[str, Any]:
    column = pl.Series(array)
    batch = pa.record_batch([_convert_to_arrow(column)], ["values"])
    path = directory / f"{uuid4().hex}.arrow"
    with pa.OSFile(str(path), "wb") as file:
        with pa.ipc.new_file(file, batch.schema) as writer:
            writer.write_batch(batch)
        os.fsync(file.fileno())  # so that a stamp cannot outlast the data in a power cut
    is_numpy = isinstance(array, np.ndarray)
    return {"file": path.name, "checksum": _compute_checksum(path), "column": column.name, "is_numpy": is_numpy}


def _list_entries(manifest: dict[str, Any]) -> list[dict[str, Any]]:
    return [entry for segment in manifest["segments"] for entry in segment.values()]


def _list_file_names(manifest: dict[str, Any] | None) -> set[str]:
    return {entry["file"] for entry in _list_entries(manifest)} if manifest else set()


def _get_stamp(path: Path) -> list[int]:
    """Returns what any write to the file changes. Unlike the modification time, the change time cannot be set back."""
    status = path.stat()
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHECKSUM_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
