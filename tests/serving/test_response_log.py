"""The response log samples, bounds its size, and never fails its caller."""

import os
from dataclasses import dataclass

import polars as pl
import pytest

import hitherto as ht
from hitherto.serving.response_log import CUTOFF_COLUMN, PlanDescription, ResponseLog, read_responses

DESCRIPTION = PlanDescription((ht.Use("card", on={"card": "payer"}),), {"card__n": "f"}, {"card__n": ["payments"]}, {})


@dataclass
class FakeResponse:
    columns: dict
    cutoff_micros: int = 1_000_000
    row_count: int = 1

    def to_dict(self):
        return self.columns

    def to_polars(self):
        return pl.DataFrame(self.columns)


def count_logged_rows(directory):
    return sum(frame.height for _, frame in read_responses(directory))


def test_queued_responses_are_read_with_their_plan_and_cutoff(tmp_path):
    log = ResponseLog(tmp_path)
    log.record_response(DESCRIPTION, FakeResponse({"payer": ["a"], "card__n": [1]}))
    log.record_response(DESCRIPTION, FakeResponse({"payer": ["b"], "card__n": [2]}))
    [(description, frame)] = read_responses(tmp_path)
    log.close()
    assert description.to_json() == DESCRIPTION.to_json()
    assert frame.to_dict(as_series=False) == {"payer": ["a", "b"], "card__n": [1, 2], CUTOFF_COLUMN: [1_000_000] * 2}


def test_zero_sample_rate_logs_nothing(tmp_path):
    log = ResponseLog(tmp_path, sample_rate=0)
    log.record_response(DESCRIPTION, FakeResponse({"card__n": [1]}))
    log.close()
    assert list(tmp_path.iterdir()) == []


def test_a_burst_is_rate_limited(tmp_path):
    log = ResponseLog(tmp_path)
    for _ in range(1000):
        log.record_response(DESCRIPTION, FakeResponse({"card__n": [1] * 1000}, row_count=1000))
    log.close()
    assert 1 <= count_logged_rows(tmp_path) / 1000 < 100


def test_the_oldest_responses_are_deleted_above_max_bytes(tmp_path):
    log = ResponseLog(tmp_path, max_bytes=100_000)
    for index in range(40):
        log.record_response(DESCRIPTION, FakeResponse({"index": [index], "payload": [os.urandom(10_000)]}))
        log.flush()
    log.close()
    [(_, frame)] = read_responses(tmp_path)
    assert frame["index"].to_list() == list(range(40 - frame.height, 40))
    assert (tmp_path / "responses.sqlite").stat().st_size < 150_000


def test_a_corrupt_log_fails_its_reader_but_not_its_writer(tmp_path, caplog):
    (tmp_path / "responses.sqlite").write_text("not a database" * 100)
    log = ResponseLog(tmp_path)
    log.record_response(DESCRIPTION, FakeResponse({"card__n": [1]}))
    log.close()
    assert "cannot log responses" in caplog.text
    with pytest.raises(ht.WarehouseError, match="Delete it"):
        read_responses(tmp_path)
