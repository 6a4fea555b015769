import pytest

from streams.errors import BadRecordError
from streams.formats.times import as_written, cell_time_ms, time_ms

NOON = 1_767_614_400_000
"""2026-01-05T12:00:00Z"""


@pytest.mark.parametrize(
    "written",
    [
        pytest.param(NOON * 1000, id="microseconds"),
        pytest.param(str(NOON * 10**6), id="nanoseconds"),
        pytest.param(float(NOON), id="pandas"),
        pytest.param("1.767614400000e+12", id="R"),
        pytest.param("1767614400,000", id="decimal comma"),
        pytest.param(20260105120000, id="MediaWiki"),
        pytest.param("20260105120000000", id="with milliseconds"),
        pytest.param("202601051200", id="to the minute"),
        pytest.param("2026-01-05 12:00:00.000000 UTC", id="BigQuery"),
        pytest.param("2026-01-05 04:00:00.000 -0800", id="Snowflake"),
        pytest.param("2026-01-05 13:00:00+01", id="PostgreSQL"),
        pytest.param("2026-01-05 07:00:00.000 America/New_York", id="Trino"),
        pytest.param("2026-01-05T13:00:00+01:00[Europe/Paris]", id="Java"),
        pytest.param("2026-01-05 13:00:00.000000001 +0100 CET m=+0.01", id="Go"),
        pytest.param("Mon Jan 05 2026 13:00:00 GMT+0100 (Central European Standard Time)", id="JavaScript"),
        pytest.param("Mon, 05 Jan 2026 12:00:00 GMT", id="HTTP"),
        pytest.param("[05/Jan/2026:14:00:00 +0200]", id="access log"),
        pytest.param("Jan 5, 2026 @ 12:00:00.000", id="Kibana"),
        pytest.param("05.01.2026 12:00", id="dots"),
        pytest.param("2026/01/05 12:00 PM", id="year first"),
    ],
)
def test_a_time_as_tools_export_it_is_read_alike_in_an_event_and_in_a_cell(written):
    assert (time_ms(written), cell_time_ms(str(written), "time", "dmy")) == (NOON, NOON)


def test_a_date_with_slashes_is_read_only_when_its_order_is_known():
    assert time_ms("5/1/2026 12:00", date_order="dmy") == time_ms("1/5/2026 12:00", date_order="mdy") == NOON
    with pytest.raises(BadRecordError, match="--date-order"):
        time_ms("5/1/2026 10:00")


@pytest.mark.parametrize(
    "text", ["5/1/2026 10:00 +9900", "5/1/2026 10:00 CST", "10:00", "Jan 2026", "45000", "1.76761E+12", "", "-5"]
)
def test_an_impossible_partial_or_rounded_time_is_a_bad_record(text):
    with pytest.raises(BadRecordError):
        cell_time_ms(text, "time", "dmy")


@pytest.mark.parametrize("milliseconds", [0, 5000, 202601051200, NOON])
def test_a_time_is_read_back_as_it_was_written(milliseconds):
    assert time_ms(as_written(milliseconds)) == milliseconds


@pytest.mark.parametrize("written", ["2026-01-01T00:00:00Z[UTC]", "2026-01-01T00:00Z[GMT]", "/Date(1767225600000)/"])
def test_times_from_java_and_dot_net(written):
    assert time_ms(written) == 1_767_225_600_000
