"""A known time that is midnight at its own UTC offset in every row is an error in a project of any zone."""

import polars as pl
import pytest

import hitherto as ht

INDIA = ["2024-01-01T00:00:00+05:30", "2024-01-02T00:00:00+05:30"]


@pytest.fixture
def load_csv(make_store, tmp_path):
    def build_store(known_times, **options):
        pl.DataFrame({"sent": known_times}).with_row_index("id").write_csv(tmp_path / "s.csv")
        source = ht.Source("s", read="s.csv", **{"known_at": "sent"} | options)
        return make_store(source, timezone="Europe/Berlin", directory=tmp_path)

    return build_store


@pytest.mark.parametrize(
    ("known_times", "options"),
    [
        (INDIA, {}),
        (INDIA, {"types": {"sent": "TIMESTAMPTZ"}}),
        (INDIA, {"known_at": "sent + interval 1 day"}),
        (INDIA, {"known_at": "copy", "columns": {"copy": "sent"}}),
        ([*INDIA, "2024-01-03T09:00:00+05:30"], {"where": "id < 2"}),
        (["2024-01-01 00:00:00.000-05:00", "2024-07-01 00:00:00.000-04:00"], {}),
        (["13 Jan 2024 12:00 AM +0545"], {}),
        (["20240101T000000+0530"], {"time_format": "%Y%m%dT%H%M%S%z"}),
    ],
)
def test_midnight_at_the_written_offset_is_rejected(load_csv, known_times, options):
    with pytest.raises(ht.HithertoError, match="known_at= is midnight in every row"):
        load_csv(known_times, **options)


@pytest.mark.parametrize(
    ("known_times", "options"),
    [
        (INDIA, {"exact": True}),
        (INDIA, {"known_at": "sent + interval 9 hour"}),
        ([INDIA[0], "2024-01-02T09:00:00+05:30"], {}),
        (["2024-01-01T18:30:00+00:00", "2024-01-02T18:30:00+00:00"], {}),
    ],
)
def test_other_known_times_are_loaded(load_csv, known_times, options):
    assert load_csv(known_times, **options).sql("select count(*) from s").item() == 2


@pytest.mark.parametrize(
    "options",
    [
        {"known_at": "sent", "types": {"sent": "TIMESTAMPTZ"}},
        {"known_at": "sent::timestamptz"},
        {"known_at": "sent", "columns": {"sent": "sent::timestamptz"}},
        {"known_at": pl.col("sent").str.to_datetime("%+")},
    ],
)
def test_text_in_a_frame_is_checked_too(make_store, options):
    source = ht.Source("s", read=pl.DataFrame({"sent": INDIA}), **options)
    with pytest.raises(ht.HithertoError, match="midnight in every row"):
        make_store(source, timezone="Europe/Berlin")


SENT = pl.col("sent")
DAYS = ["01/03/2024", "01/07/2024"]
PARSE_DAY, PARSE_OFFSET = "strptime(sent, '%d/%m/%Y')", "strptime(sent, '%d/%m/%Y %H:%M %z')"


def build_parsed_source(make_store, texts, expression, is_replaced):
    rows = pl.DataFrame({"sent": texts, "zone": ["America/New_York", "asia/tokyo"]})
    options = {"known_at": "sent", "columns": {"sent": expression}} if is_replaced else {"known_at": expression}
    return make_store(ht.Source("s", read=rows, **options), timezone="Europe/Berlin")


@pytest.mark.parametrize("is_replaced", [False, True])
@pytest.mark.parametrize(
    ("texts", "expression"),
    [
        (DAYS, f"{PARSE_DAY} at time zone 'UTC'"),
        (DAYS, f"{PARSE_DAY} at time zone 'Etc/GMT+11'"),
        (DAYS, f"{PARSE_DAY} at time zone zone"),
        (DAYS, "strptime(sent || ' +0530', '%d/%m/%Y %z')"),
        (DAYS, SENT.str.to_datetime("%d/%m/%Y", time_zone="America/Chicago")),
        (["01/03/2024 00:00 -0500", "01/07/2024 00:00 -0400"], PARSE_OFFSET),
        (["01/03/2024 00:00 -05", "01/07/2024 00:00 +00"], PARSE_OFFSET),
        (["01/03/2024 00:00 +05:45", "01/07/2024 00:00 +05:45"], SENT.str.to_datetime("%d/%m/%Y %H:%M %:z")),
        (["01/03/2024 EST", "01/07/2024 UTC"], "strptime(sent, '%d/%m/%Y %Z')"),
    ],
)
def test_midnight_in_a_zone_that_an_expression_applies_is_rejected(make_store, texts, expression, is_replaced):
    with pytest.raises(ht.HithertoError, match="known_at= is midnight in every row"):
        build_parsed_source(make_store, texts, expression, is_replaced)


@pytest.mark.parametrize(
    ("texts", "expression"),
    [
        (DAYS, f"({PARSE_DAY} + interval 9 hour) at time zone 'Asia/Kolkata'"),
        (["01/03/2024 00:00 -0500", "01/07/2024 05:00 +0000"], PARSE_OFFSET),
        (["2024-03-01 03:00 +0000", "2024-03-02 03:00 +0000"], "strptime(sent, '%Y-%m-%d %H:%M %z')"),
        (["20240301-0600", "20240302-0600"], "strptime(sent, '%Y%m%d-%H%M') at time zone 'UTC'"),
    ],
)
def test_other_parsed_known_times_are_loaded(make_store, texts, expression):
    assert build_parsed_source(make_store, texts, expression, False).sql("select count(*) from s").item() == 2
