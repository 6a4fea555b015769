"""The one place where a time is read."""

from datetime import UTC, datetime, timedelta
from typing import Final

from streams.errors import BadRecordError

# As seconds this is the year 5138, and as milliseconds 1973.
_FIRST_MILLISECOND_TIME: Final = 10**11
_YEAR_10000_MS: Final = 253_402_300_800_000
_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)


def time_ms(value: float | str, field: str = "time") -> int:
    """ISO 8601 (UTC if it has no zone), or a Unix time in milliseconds or seconds."""
    if type(value) is int and _FIRST_MILLISECOND_TIME <= value < _YEAR_10000_MS:
        return value
    if isinstance(value, str):
        text = value.strip()
        if not text.replace(".", "", 1).isdecimal():
            return _iso_ms(text, field)
        value = float(text)
    if not 0 <= value < _YEAR_10000_MS:
        raise BadRecordError(f"`{field}` is not a Unix time in milliseconds or seconds")
    return round(value * 1000 if value < _FIRST_MILLISECOND_TIME else value)


def iso(milliseconds: int) -> str:
    return (_EPOCH + timedelta(milliseconds=milliseconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


def iso_ms(milliseconds: int) -> str:
    """Unlike a number, this cannot be taken for seconds."""
    return (_EPOCH + timedelta(milliseconds=milliseconds)).isoformat()


def _iso_ms(text: str, field: str) -> int:
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        raise BadRecordError(f"`{field}` is neither ISO 8601 nor a Unix time: {text[:40]!r}") from None
    milliseconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(milliseconds=1)
    if not 0 <= milliseconds < _YEAR_10000_MS:
        raise BadRecordError(f"`{field}` is not between the years 1970 and 9999: {text[:40]!r}")
    return milliseconds
