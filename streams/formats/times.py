"""The one place where a time is read."""

import re
import warnings
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Final

from dateutil import parser

from streams.errors import BadRecordError, GoalstreamError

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


_NUMERIC_DATE: Final = re.compile(r"(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
_ROUNDED_BY_A_SPREADSHEET: Final = re.compile(r"\d[.,]\d+e\+?\d+|\d{5}(?:[.,]\d+)?", re.I)
_UNLIKELY: Final = (datetime(1, 1, 1), datetime(2, 2, 2))  # noqa: DTZ001


def day_first(path: str, times: Iterable[str], date_order: str) -> bool:
    """Whether 01/02 is the first of February. The file may show it; it is never guessed."""
    if date_order != "auto":
        return date_order == "dmy"
    shown, doubtful = set(), ""
    for text in times:
        if found := _NUMERIC_DATE.match(text):
            first, second = int(found[1]), int(found[3])
            if first > 12 or second > 12 or found[2] == ".":
                shown.add(second <= 12)
            elif first != second:
                doubtful = doubtful or text
    if doubtful and len(shown) != 1:
        raise GoalstreamError(f"{path}: {doubtful!r} could be day or month first: give --date-order dmy or mdy")
    return shown == {True}


def written_time_ms(text: str, is_day_first: bool, field: str) -> int:
    if _ROUNDED_BY_A_SPREADSHEET.fullmatch(text):
        raise BadRecordError(f"`{field}` is {text!r}, a spreadsheet's own number: format the column as date and time")
    try:
        return time_ms(text.replace(",", ".") if text.replace(",", "", 1).isdecimal() else text, field)
    except BadRecordError:
        if len(text) > 60 or text.isdecimal():
            raise
    found = _NUMERIC_DATE.match(text)
    try:
        with warnings.catch_warnings(action="error"):  # An unknown zone is only a warning.
            # Two different defaults show whether the text lacks part of its date.
            one, other = (parser.parse(text, default=d, dayfirst=is_day_first and bool(found)) for d in _UNLIKELY)
    except (ValueError, ArithmeticError, Warning):
        one, other = _UNLIKELY
    if one != other:
        raise BadRecordError(f"`{field}` is not a date and time: {text!r}")
    return time_ms(one.isoformat(), field)
