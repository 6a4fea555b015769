"""Times as people and spreadsheets write them."""

import re
import warnings
from collections.abc import Iterable
from datetime import datetime
from typing import Final

from dateutil import parser

from streams.errors import BadRecordError, GoalstreamError
from streams.formats.times import time_ms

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
