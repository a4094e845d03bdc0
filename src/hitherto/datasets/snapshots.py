"""A stored dataset: its rows, its label versions and its manifest."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import polars as pl

from hitherto.core import times
from hitherto.storage import artifacts
from hitherto.storage.artifacts import Artifact

SNAPSHOTS_DIRECTORY = "snapshots"
COMPRESSION: Final = "snappy"  # writes twice as fast as zstd, with 25% larger files
CUTOFF = "cutoff"
LABEL = "label"
LABEL_KNOWN_AT = "label_known_at"
WEIGHT = "_weight"  # only in the snapshot of a dataset with weight=
ROW = "row"  # in label versions: the index of a snapshot's row, from 0
_MAX_CLASSES = 20  # an integer label with more distinct values is summarized by its mean


@dataclass(frozen=True, repr=False)
class Snapshot:
    """An immutable, stored dataset, as `Store.snapshot` returns it.

    The same definitions and data give the same `id`.

    Attributes:
        manifest: The definitions, data versions and library versions that produced the snapshot.

    Example:
        snapshot = store.snapshot("churn")
        rows = snapshot.to_polars()
    """

    artifact: Artifact
    manifest: dict[str, Any]

    @property
    def id(self) -> str:
        """The hash of the snapshot's definitions and data versions."""
        return self.manifest["id"]

    @property
    def path(self) -> Path:
        """The path of the Parquet file of rows. The manifest and the label versions are in the same directory."""
        return self.artifact.get_frame_path("data")

    @property
    def zone(self) -> str:
        """The name of the time zone of the timestamp columns."""
        return self.manifest["timezone"]

    @property
    def key(self) -> list[str]:
        """The spine's key columns."""
        return self.manifest["key"]

    @property
    def inputs(self) -> list[str]:
        """The names of a model's input columns: the request columns, then the features."""
        return self.manifest["inputs"]

    @property
    def is_weighted(self) -> bool:
        """Whether the dataset has `weight=`, whose values are in the column `_weight`."""
        return "weight" in self.manifest["definitions"]["dataset"]

    @property
    def shape(self) -> tuple[int, int]:
        """The row count and the column count."""
        return self.manifest["rows"], len(pl.read_parquet_schema(self.path))

    def to_polars(self) -> pl.DataFrame:
        """Reads the snapshot's rows.

        Returns:
            All rows, sorted by cutoff and then key.

        Raises:
            WarehouseError: The stored file is missing or was modified.
        """
        return self.artifact.read_frame("data")

    def label_versions(self) -> pl.DataFrame:
        """Reads every value that each row's label has had. A label has no version while it is null.

        Returns:
            The columns `row`, `label`, `_known_at` and `_known_until`, sorted by row and then known time.

        Raises:
            WarehouseError: The stored file is missing or was modified.
        """
        return self.artifact.read_frame("labels")

    @property
    def summary(self) -> dict[str, Any]:
        """Statistics of the snapshot.

        The keys are `rows`, `first_cutoff`, `last_cutoff`, `null_share` (by input), and `all_null` and `not_finite`
        (lists of inputs). With a label, there are also `label_null_share` and, unless it is a list or a struct,
        `label_balance` or `label_mean`.
        """
        with self.artifact.scan_frame("data") as rows:
            span = pl.col(CUTOFF).min().alias("first_cutoff"), pl.col(CUTOFF).max().alias("last_cutoff")
            summary = rows.select(pl.len().alias("rows"), *span).collect().row(0, named=True)
            if self.manifest["labelled"]:
                summary |= _summarize_labels(rows.select(LABEL).collect().to_series())
            nulls = rows.select(pl.col(name).is_null().mean() for name in self.inputs).collect()
            floats = [name for name, dtype in rows.collect_schema().items() if name in self.inputs and dtype.is_float()]
            finite = rows.select(pl.col(name).is_finite().all() for name in floats).collect()
        fractions = {column.name: column[0] for column in nulls}
        return summary | {
            "null_share": fractions,
            "all_null": [name for name, fraction in fractions.items() if fraction == 1],
            "not_finite": [column.name for column in finite if not column[0]],
        }

    def __repr__(self) -> str:
        return f"Snapshot('{self.manifest['dataset']}', id='{self.id}', rows={self.manifest['rows']})"


def list_classes(labels: pl.Series) -> pl.Series:
    """Returns the distinct values of `labels`. They determine the columns of results, and are never passed to a fit."""
    return pl.Series([False, True]) if labels.dtype == pl.Boolean else labels.drop_nulls().unique().sort()


def _summarize_labels(labels: pl.Series) -> dict[str, Any]:
    non_null = labels.drop_nulls()
    summary: dict[str, Any] = {"label_null_share": labels.is_null().mean()}
    if non_null.dtype.is_nested():
        return summary
    if non_null.dtype.is_numeric() and (not non_null.dtype.is_integer() or non_null.n_unique() > _MAX_CLASSES):
        return summary | {"label_mean": non_null.cast(pl.Float64).mean()}
    fractions = non_null.value_counts(normalize=True).sort("proportion", LABEL, descending=True).head(_MAX_CLASSES)
    return summary | {"label_balance": dict(fractions.sort(LABEL).iter_rows())}


def open_snapshot(directory: Path, dataset: str, id: str) -> Snapshot:
    """Returns the snapshot of `dataset` with this `id`, regardless of the current declarations."""
    artifact = artifacts.find_artifact(directory / SNAPSHOTS_DIRECTORY, dataset, id, "snapshot")
    return Snapshot(artifact, artifact.read_manifest())


def list_snapshots(directory: Path, zone: str) -> pl.DataFrame:
    """Returns one row for each snapshot in the warehouse `directory`, oldest first."""
    latest = artifacts.find_latest_artifacts(directory / SNAPSHOTS_DIRECTORY).values()
    rows = [
        (
            manifest["dataset"],
            manifest["id"],
            times.parse_timestamp(manifest["created_at"], zone),
            manifest["rows"],
            artifact in latest,
        )
        for artifact, manifest in artifacts.read_manifests(directory / SNAPSHOTS_DIRECTORY)
    ]
    schema = {"dataset": pl.String, "id": pl.String, "created_at": pl.Int64, "rows": pl.Int64, "latest": pl.Boolean}
    frame = pl.DataFrame(rows, schema=schema, orient="row")
    return frame.with_columns(times.to_series(frame["created_at"], zone, "created_at"))


def find_latest_files(directory: Path) -> dict[str, Path]:
    """Returns, for each dataset, the Parquet file of its most recently requested snapshot."""
    return {
        name: artifact.get_frame_path("data")
        for name, artifact in artifacts.find_latest_artifacts(directory / SNAPSHOTS_DIRECTORY).items()
    }
