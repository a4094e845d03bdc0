"""Sequences of loads and redeclarations, merged directly from frames, agree with the oracle at every cutoff."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from budgets import scale_examples
from helpers import to_micros
from hypothesis import given
from hypothesis import strategies as st
from load_oracle import (
    HOUR,
    KNOWN_TIMES,
    LATE_DELAYS,
    MICROSECOND,
    SOURCE_OPTIONS,
    START,
    BackdatedError,
    LoadOracle,
    fill_rows,
    generate_rows,
    make_row,
    to_frame,
)

import hitherto as ht
from hitherto.core import times
from hitherto.ingestion import loader, migration
from hitherto.ingestion.connectors.factory import create_connector
from hitherto.project.project import Project
from hitherto.storage.metadata import TableKind, TableMetadata
from hitherto.storage.writer import WarehouseWriter

pytestmark = pytest.mark.slow

LOAD_TIMES = [START + (100 + index) * HOUR for index in range(4)]
EDGES = {*LOAD_TIMES, *(known + delay for known in KNOWN_TIMES for delay in LATE_DELAYS)}
CUTOFFS = sorted(edge + offset * MICROSECOND for edge in EDGES for offset in (0, 1))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("merge")
    (directory / "pyproject.toml").write_text("[tool.hitherto]\nthreads = 1\n")
    return Project(directory)


@contextmanager
def open_writer(project):
    """Yields an empty warehouse that is never published."""
    with TemporaryDirectory(dir=project.root) as directory:
        context = ht.Store(project.root)._context
        writer = WarehouseWriter(context, Path(directory, "hitherto.duckdb"), Path(directory, "writer"))
        with writer.connection:
            yield writer


@st.composite
def generate_loads(draw, options):
    """Draws (rows, policy, is_redeclared) for each load. A load may repeat the previous rows, or fill them in."""
    loads, rows = [], []
    for _ in range(draw(st.integers(2, len(LOAD_TIMES)))):
        repeated = draw(st.sampled_from([[], rows, fill_rows(rows) if "late" in options else rows]))
        rows = repeated + draw(generate_rows(options))
        if "key" in options:
            rows = list({(row["id"], row["known"]): row for row in rows}.values())
        policy = draw(st.sampled_from([None, None, "on_load", "trust"]))
        loads.append((rows, policy, draw(st.sampled_from([False, False, False, True]))))
    return loads


def merge_frame(project, writer, source, policy, now, is_redeclared):
    connector = create_connector(project, writer.context, source, writer.path.parent)
    new = TableMetadata("facts", TableKind.SOURCE, "")
    with patch.object(times, "now", return_value=to_micros(now)):
        if is_redeclared and "facts" in writer.tables:
            record = migration.apply_declaration(writer, writer.tables["facts"], new, connector, policy, keep=True)
        else:
            record = loader.load_source(writer, writer.tables.get("facts", new), connector, policy)
    writer.log_load(record)
    return record


def get_answers(writer, relation, columns="id, y, x"):
    """Returns the sorted `columns` of the versions in `relation` that are visible at each cutoff."""
    versions = writer.execute_sql(f"select {columns}, epoch_us(_known_at), epoch_us(_known_until) from {relation}")
    return {
        cutoff: sorted((row[:-2] for row in versions if row[-2] < to_micros(cutoff) <= row[-1]), key=str)
        for cutoff in CUTOFFS
    }


@pytest.mark.parametrize("kind", SOURCE_OPTIONS)
@scale_examples(35)
@given(data=st.data())
def test_loads_agree_with_the_oracle(project, kind, data):
    loads = data.draw(generate_loads(SOURCE_OPTIONS[kind]))
    with open_writer(project) as writer:
        check_loads(project, writer, SOURCE_OPTIONS[kind], loads)


@pytest.mark.parametrize(
    ("kind", "loads"),
    [
        # A late value makes a version of a repeat, before the value's own known time.
        ("complete and late", [[(0, 0, False), (1, 0, False)], [(1, 0, True)]]),
        # A repeat before the horizon has a correction, and then differs from the version that it repeated.
        ("keyed and late", [[(0, 0, False), (1, 0, False), (2, 0, False)], [(1, 1, False)], [(0, 0, True)]]),
    ],
)
def test_a_late_value_in_one_of_several_repeats(project, kind, loads):
    rows = [[make_row(2, KNOWN_TIMES[index], y, False, is_filled) for index, y, is_filled in load] for load in loads]
    with open_writer(project) as writer:
        check_loads(project, writer, SOURCE_OPTIONS[kind], [(load, "on_load", False) for load in rows])


def check_loads(project, writer, options, loads):
    source, oracle = ht.Source("facts", to_frame([]), known_at="known", exact=True, **options), LoadOracle(options)
    previous_answers = {}
    for (rows, policy, is_redeclared), now in zip(loads, LOAD_TIMES, strict=False):
        source = replace(source, read=to_frame(rows))
        try:
            oracle.load_rows(rows, policy, now)
        except BackdatedError:
            with pytest.raises(ht.HithertoError, match="backdated"):
                merge_frame(project, writer, source, policy, now, is_redeclared)
            return
        record = merge_frame(project, writer, source, policy, now, is_redeclared)
        table = writer.tables["facts"]
        assert get_answers(writer, table.versions_view) == {cutoff: oracle.get_visible(cutoff) for cutoff in CUTOFFS}
        assert table.horizon == (oracle.horizon and to_micros(oracle.horizon))
        # The version's known time orders ties. Models and indexes are updated only from `earliest_known` on.
        answers = get_answers(writer, table.versions_view, f"id, y, x, epoch_us({table.version_time_column})")
        unchanged_until = record.earliest_known or times.FOREVER
        if policy != "trust" and record.horizon_before:
            unchanged_until = max(unchanged_until, record.horizon_before)
        for cutoff, expected in previous_answers.items():
            assert is_redeclared or to_micros(cutoff) > unchanged_until or answers[cutoff] == expected
        previous_answers = answers
