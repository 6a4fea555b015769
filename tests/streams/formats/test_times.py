import pytest

from streams.errors import BadRecordError
from streams.formats.times import time_ms


def test_a_date_as_people_write_it_is_read_only_when_its_order_is_known():
    assert time_ms("5/1/2026 10:00", is_day_first=True) == time_ms("2026-01-05T10:00Z")
    assert time_ms("5/1/2026 10:00", is_day_first=False) == time_ms("2026-05-01T10:00Z")
    with pytest.raises(BadRecordError):
        time_ms("5/1/2026 10:00")


@pytest.mark.parametrize("text", ["5/1/2026 10:00 +9900", "5/1/2026 10:00 XYZ", "10:00", "45000"])
def test_an_impossible_or_partial_time_in_a_sheet_is_a_bad_record(text):
    with pytest.raises(BadRecordError):
        time_ms(text, is_day_first=True)
