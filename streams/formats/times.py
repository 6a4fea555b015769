"""Reads and writes times. `time_ms` is the one reader, for events, requests and sheets alike."""

import re
import warnings
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Final

from dateutil import parser

from streams.errors import BadRecordError, GoalstreamError

# Smaller Unix times are read as seconds. As seconds this one is in the year 5138, and as milliseconds in 1973.
_FIRST_MILLISECOND_TIME: Final = 10**11
_YEAR_10000_MS: Final = 253_402_300_800_000
_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_NUMERIC_DATE: Final = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
_SPREADSHEET_NUMBER: Final = re.compile(r"\d[.,]\d+e\+?\d+|\d{5}(?:[.,]\d+)?", re.I)
_MAX_WRITTEN_CHARS: Final = 60
# Text that lacks part of its date parses differently under these two defaults.
_DEFAULT_DATES: Final = (datetime(1, 1, 1), datetime(2, 2, 2))  # noqa: DTZ001


def time_ms(value: float | str, field: str = "time", is_day_first: bool | None = None) -> int:
    """Reads ISO 8601, or a Unix time in milliseconds or seconds. A time with no zone is in UTC.

    Given `is_day_first`, it also reads times as people and spreadsheets write them, such as "5/1/2026 10:00". Those are
    ambiguous one by one, so only a caller that has seen the whole file (see `day_first`) can allow them.
    """
    if type(value) is int and _FIRST_MILLISECOND_TIME <= value < _YEAR_10000_MS:
        return value
    if not isinstance(value, str):
        return _from_number(value, field)
    text = value.strip()
    if is_day_first is not None:
        if _SPREADSHEET_NUMBER.fullmatch(text):
            raise BadRecordError(
                f"`{field}` is {text!r}, a spreadsheet's own number: format the column as date and time"
            )
        if text.replace(",", "", 1).isdecimal():
            text = text.replace(",", ".")
    if text.replace(".", "", 1).isdecimal():
        return _from_number(float(text), field)
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        if is_day_first is None or len(text) > _MAX_WRITTEN_CHARS:
            raise BadRecordError(f"`{field}` is neither ISO 8601 nor a Unix time: {text[:40]!r}") from None
        moment = _from_writing(text, field, is_day_first)
    milliseconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(milliseconds=1)
    if not 0 <= milliseconds < _YEAR_10000_MS:
        raise BadRecordError(f"`{field}` is not between the years 1970 and 9999: {text[:40]!r}")
    return milliseconds


def day_first(path: str, times: Iterable[str], date_order: str) -> bool:
    """Whether 01/02 is the first of February in a file. Its other dates may show that, but it is never guessed."""
    if date_order != "auto":
        return date_order == "dmy"
    shown = set()
    ambiguous = ""
    for text in times:
        if found := _NUMERIC_DATE.match(text):
            first = int(found[1])
            second = int(found[3])
            if first > 12 or second > 12 or found[2] == ".":
                shown.add(second <= 12)
            elif first != second:
                ambiguous = ambiguous or text
    if ambiguous and len(shown) != 1:
        raise GoalstreamError(f"{path}: {ambiguous!r} could be day or month first: give --date-order dmy or mdy")
    return shown == {True}


def iso(milliseconds: int) -> str:
    """ISO 8601 to the second, for people to read."""
    return (_EPOCH + timedelta(milliseconds=milliseconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


def iso_ms(milliseconds: int) -> str:
    """ISO 8601 in full. Unlike a small number of milliseconds, it cannot be read back as seconds."""
    return (_EPOCH + timedelta(milliseconds=milliseconds)).isoformat()


def _from_number(value: float, field: str) -> int:
    if not 0 <= value < _YEAR_10000_MS:
        raise BadRecordError(f"`{field}` is not a Unix time in milliseconds or seconds")
    return round(value * 1000 if value < _FIRST_MILLISECOND_TIME else value)


def _from_writing(text: str, field: str, is_day_first: bool) -> datetime:
    dayfirst = is_day_first and bool(_NUMERIC_DATE.match(text))
    try:
        # dateutil only warns of an unknown zone, and then ignores it.
        with warnings.catch_warnings(action="error"):
            one, other = (parser.parse(text, default=default, dayfirst=dayfirst) for default in _DEFAULT_DATES)
            if one == other:
                one.utcoffset()  # This raises ValueError for an impossible offset, which parsing lets through.
                return one
    except (ValueError, ArithmeticError, Warning):
        pass
    raise BadRecordError(f"`{field}` is not a date and time: {text!r}")
