"""Reads fields of records that follow no schema of ours."""

from typing import Any

from streams.errors import BadRecordError
from streams.formats.native import MAX_ID_CHARS
from streams.formats.times import time_ms
from streams.formats.validate import check_not_future

Fields = dict[str, Any]


def dig(record: Any, path: str) -> Any:
    """The value under a name, or else at a dotted path; None if there is none."""
    if isinstance(record, dict) and path in record:
        return record[path]
    for name in path.split("."):
        record = record.get(name) if isinstance(record, dict) else None
    return record


def name_in(record: Fields, *paths: str, required: bool = False) -> str:
    """The first of these that is set, as text. Missing, null and "" are alike."""
    for path in paths:
        value = dig(record, path)
        if value is None or value == "":
            continue
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise BadRecordError(f"`{path}` is neither text nor a whole number")
        if len(str(value)) > MAX_ID_CHARS:
            raise BadRecordError(f"`{path}` has over {MAX_ID_CHARS:,} characters", "too_large")
        return str(value)
    if required:
        raise BadRecordError(f"`{paths[0]}` is missing")
    return ""


def time_in(record: Fields, field: str, latest_ms: int) -> int:
    value = record.get(field)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRecordError(f"`{field}` is missing, or is not a time")
    return check_not_future(time_ms(value, field), latest_ms, field)
