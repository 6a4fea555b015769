"""Reads and writes times. `time_ms` is the one reader, for every format and for requests."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import Final
from zoneinfo import ZoneInfo

from dateutil import parser

from streams.errors import BadRecordError, GoalstreamError

# Smaller Unix times are read as seconds. As seconds this one is in the year 5138, and as milliseconds in 1973.
_FIRST_MILLISECOND_TIME: Final = 10**11
# From 2001 to 2286, milliseconds have 13 digits, and no other way to write a time has.
_YEAR_2001_MS: Final = 10**12
_YEAR_2286_MS: Final = 10**13
_YEAR_10000_MS: Final = 253_402_300_800_000
_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_NUMERIC_DATE: Final = re.compile(r"(?<![\d/.:-])(\d{1,2})([/.-])(\d{1,2})\2\d{2,4}\b")
# As Unix times, these digits would be in 1976 or in the 27th century.
_DIGITS_ONLY_DATE: Final = re.compile(r"20\d{10}(?:\d\d|\d{5})?")
_NUMBER: Final = re.compile(r"\d{1,20}(?:[.,]\d+)?|\d[.,]\d{7,}e\+?\d\d?", re.I)
_SPREADSHEET_NUMBER: Final = re.compile(r"\d(?:[.,]\d{1,6})?e\+?\d+|\d{5}(?:[.,]\d+)?", re.I)
_ZONE_NAME: Final = re.compile(r"[ \[]([A-Z][a-z]+(?:/[A-Za-z_-]+){1,2}|(?<=\[)(?:UTC|GMT))\]?$")
# JavaScript, Go and Kibana add words and marks. dateutil would also take "GMT+01" to mean an hour behind.
_REMARKS: Final = re.compile(r"(?:GMT|UTC)(?=[+-]\d)| \([^()]*\)$| @|(?<=[+-]\d{4}) [A-Z+\d-]{3,5}(?: m=.*)?$")
_DOT_NET: Final = re.compile(r"^/Date\((\d+)(?:[+-]\d{4})?\)/$")
_MAX_WRITTEN_CHARS: Final = 100
# Text that lacks part of its date parses differently under these two defaults.
_DEFAULT_DATES: Final = (datetime(1, 1, 1), datetime(2, 3, 3))  # noqa: DTZ001


def time_ms(value: float | str, field: str = "time", date_order: str = "auto") -> int:
    """Reads a Unix time in any unit, ISO 8601, or a date as programs and people write it. With no zone it is UTC.

    `date_order` says whether 01/02/2026 has the day or the month first. Such a date is never guessed.
    """
    whole = int(value) if type(value) is str and len(value) == 13 and value.isdecimal() else value
    if type(whole) is int and _YEAR_2001_MS <= whole < _YEAR_2286_MS:
        return whole
    text = _DOT_NET.sub(r"\1", str(value).strip())
    if len(text) > _MAX_WRITTEN_CHARS or not _NUMBER.fullmatch(text):
        moment = _from_writing(text, field, date_order)
    elif not _DIGITS_ONLY_DATE.fullmatch(text) or (moment := _from_iso(f"{text[:8]}T{text[8:]}")) is None:
        return _from_number(text, field)
    if moment is None:
        raise BadRecordError(f"`{field}` is not a date and time in a known zone, nor a Unix time: {text[:40]!r}")
    milliseconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(milliseconds=1)
    if not 0 <= milliseconds < _YEAR_10000_MS:
        raise BadRecordError(f"`{field}` is not between the years 1970 and 9999: {text[:40]!r}")
    return milliseconds


def cell_time_ms(cell: str, field: str, date_order: str) -> int:
    """Like `time_ms`, but a number that a spreadsheet has made of a time is not taken for a Unix time."""
    if _SPREADSHEET_NUMBER.fullmatch(cell):
        raise BadRecordError(f"`{field}` is {cell!r}, a spreadsheet's own number: format the column as date and time")
    is_day = len(cell) == 8 and cell.startswith("20") and cell.isdecimal() and _from_iso(cell)
    return time_ms(f"{cell}T00" if is_day else cell, field, date_order)


def date_order_of(path: str, times: Iterable[str], date_order: str) -> str:
    """Whether a file's dates have the day or the month first. One such as 13/01/2026 shows that for them all."""
    if date_order != "auto":
        return date_order
    shown = set()
    ambiguous = ""
    for text in times:
        if found := _NUMERIC_DATE.search(text):
            if order := _evident_order(found):
                shown.add(order)
            elif int(found[1]) != int(found[3]):
                ambiguous = ambiguous or text
    if ambiguous and len(shown) != 1:
        raise GoalstreamError(f"{path}: {ambiguous[:40]!r} could be day or month first: give --date-order dmy or mdy")
    return "dmy" if shown == {"dmy"} else "mdy"


def check_not_future(at_ms: int, latest_ms: int, field: str = "time") -> int:
    if at_ms > latest_ms:
        raise BadRecordError(f"future: `{field}` is {iso(at_ms)}, ahead of the wall clock", "future")
    return at_ms


def iso(milliseconds: int) -> str:
    """ISO 8601 to the second, for people to read."""
    return (_EPOCH + timedelta(milliseconds=milliseconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


def iso_ms(milliseconds: int) -> str:
    return (_EPOCH + timedelta(milliseconds=milliseconds)).isoformat()


def as_written(milliseconds: int) -> int | str:
    """A time in a form that `time_ms` reads back as it is. A small number would be read as seconds."""
    return milliseconds if _YEAR_2001_MS <= milliseconds < _YEAR_2286_MS else iso_ms(milliseconds)


def _from_number(text: str, field: str) -> int:
    """Tells seconds, milliseconds, microseconds and nanoseconds apart by their size."""
    number = int(text) if text.isdecimal() else float(text.replace(",", "."))
    if number < _FIRST_MILLISECOND_TIME:
        return round(number * 1000)
    for per_ms in (1, 10**3, 10**6):
        if number < _FIRST_MILLISECOND_TIME * 1000 * per_ms:
            return int(number // per_ms)
    raise BadRecordError(f"`{field}` is too large for a Unix time")


def _from_iso(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text.upper().removesuffix(" UTC"))
    except ValueError:
        return None


def _from_writing(text: str, field: str, date_order: str) -> datetime | None:
    if (moment := _from_iso(text)) or len(text) > _MAX_WRITTEN_CHARS:
        return moment
    numeric = _NUMERIC_DATE.search(text)
    if numeric and date_order == "auto" and numeric[2] != ".":
        # A stream has no other dates to go by, and to read only those after the 12th would lose the rest unnoticed.
        raise BadRecordError(f"`{field}` is {text[:40]!r}, with the day or the month first: give --date-order")
    is_day_first = numeric is not None and date_order != "mdy"
    with suppress(ValueError, ArithmeticError, KeyError, OSError):
        named = _ZONE_NAME.search(text)
        # A web server's log has a colon between the date and the time.
        rest = re.sub(r"(?<=/\d{4}):", " ", _REMARKS.sub("", text[: named.start()] if named else text)).strip("[]")
        one, other = (parser.parse(rest, default=day, dayfirst=is_day_first, tzinfos=_zone) for day in _DEFAULT_DATES)
        if one == other:
            return one.replace(tzinfo=ZoneInfo(named[1])) if named and not one.tzinfo else one
    return None


def _zone(name: str | None, offset_s: int | None) -> tzinfo | None:
    """A name such as CST means several zones, and dateutil would go by the one that this machine is in."""
    if offset_s is None and name:
        raise ValueError(name)
    return None if offset_s is None else timezone(timedelta(seconds=offset_s))


def _evident_order(date: re.Match[str]) -> str:
    if int(date[3]) > 12:
        return "mdy"
    return "dmy" if int(date[1]) > 12 or date[2] == "." else ""
