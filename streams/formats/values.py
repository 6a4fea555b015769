"""Reads the values that every format has, however tools spell them: names, numbers, sorts, filters and fields."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, Final, TypeAlias

import msgspec

from models.events import FieldValue
from models.keys import normal_query, record_id
from models.ranking.fields import MAX_FIELDS, MAX_VALUES
from streams.errors import BadRecordError
from streams.formats.native import MAX_ID_CHARS
from streams.formats.times import check_not_future, time_ms

Record: TypeAlias = dict[str, Any]
"""A JSON object that follows no schema of ours."""

UNREADABLE: Final = "goalstream_unreadable"
"""A reader puts its complaint under this name, for the pipeline to reject along with the rest."""
MAPPED: Final = "goalstream_mapped"
"""Marks a record that has our names already, so that a worker does not apply `--map` to it a second time."""

MAX_FIELD_CHARS: Final = 100
_LARGEST_NUMBER: Final = 1e18
_DEEPEST: Final = 12
_MAX_FILTER_CHARS: Final = 200

_NULLS: Final = (
    "",
    "null",
    "(null)",
    "none",
    "nil",
    "nan",
    "nat",
    "na",
    "n/a",
    "<na>",
    "\\n",
    "undefined",
    "(not set)",
)
_ERROR_CELLS: Final = ("#n/a", "#ref!", "#value!", "#name?", "#div/0!", "#num!", "#null!", "#error!", "#nv", "#n/d")
MISSING: Final = frozenset([*_NULLS, *_ERROR_CELLS, "-"])
"""How programs, databases and spreadsheets write that there is no value, in lower case."""

_NO_NAME: Final = (MISSING - {"na", "nat", "nil"}) | {"[object object]"}
# Trackers write these for a visitor whom they do not know. Taken as names, they would make all such visitors one.
NOBODY: Final = _NO_NAME | {
    *("anonymous", "anon", "anonymous_user", "anonymoususer", "guest", "unknown", "not_authenticated", "not set"),
    *("false", "true", "-1", "00000000-0000-0000-0000-000000000000"),
}
_NO_FILTER: Final = MISSING | {"all", "any", "*", "*:*", "false", "[object object]"}
# A sort is the engine's own if its first key is one of these. Later keys only break ties.
_OWN_ORDER: Final = re.compile(
    r"(?:(?:sort )?(?:by )?(?:most )?(?:relevan(?:ce|cy|t|z|cia|za)|pertinence)|(?:search |text )?score|text match"
    r"|best ?match(?:es)?|default|standard|auto|recommended|featured|rank(?:ing)?|false|0)"
    r"(?: buckets? (?:size )?\d+)?(?: desc(?:ending)?| order)*"
)
# Shops' APIs write a price as text. Text with a whole number in it is as often a code, and stays text.
_DECIMAL: Final = re.compile(r"-?[0-9]{1,15}\.[0-9]{1,20}")
_WORDS: Final = re.compile(r"[^\W_]+")
_DIRECTIONS: Final = ("direction", "order", "dir", "desc")


def dig(record: Any, path: str) -> Any:
    """The value under a name, or else at a dotted path; None if there is none. A path through a list gives a list."""
    if isinstance(record, list):
        return [dig(one, path) for one in record if isinstance(one, dict)]
    if not isinstance(record, dict):
        return None
    first, _, rest = path.partition(".")
    return record.get(path) if path in record or not rest else dig(record.get(first), rest)


def name_in(record: Record, *names: str, required: bool = False) -> str:
    """The first of these that is set, as text. Missing, null and "" are alike."""
    for name in names:
        value = record.get(name)
        if value is None or value == "":
            continue
        # A data frame turns a column of whole numbers into floats once one is missing.
        if type(value) is float and value.is_integer() and abs(value) <= 2**53:
            value = int(value)
        if type(value) is not str and type(value) is not int:
            raise BadRecordError(f"`{name}` is neither text nor a whole number")
        if len(text := str(value)) > MAX_ID_CHARS:
            raise BadRecordError(f"`{name}` has over {MAX_ID_CHARS:,} characters", "too_large")
        return text
    if required:
        raise BadRecordError(f"`{names[0]}` is missing")
    return ""


def time_in(record: Record, field: str, latest_ms: int, date_order: str) -> int:
    value = record.get(field)
    if type(value) not in (str, int, float):
        raise BadRecordError(f"`{field}` is missing, or is not a time")
    return check_not_future(time_ms(record[field], field, date_order), latest_ms, field)


def object_in(value: object) -> Record:
    value = value if type(value) is dict else value and from_json_text(value)
    return value if isinstance(value, dict) else {}


def number_in(value: Any) -> float | None:
    """None unless it is a number, or one written as text."""
    try:
        return None if value is None else finite(float(value))
    except (TypeError, ValueError, OverflowError):
        return None


def rank_in(value: Any) -> int | None:
    number = number_in(value)
    return int(number) if number is not None and 0 <= number < 10**9 else None


def is_missing(name: str) -> bool:
    """Whether what stands for an id only says that there is none."""
    return name.casefold() in _NO_NAME


def known_name(name: str) -> str:
    """The id of a session, client or search, or "" for a placeholder."""
    return "" if name.casefold() in NOBODY else name


def person(user: str | int | None) -> str:
    """A user's id, or "" for a placeholder. Many shops number a visitor who has not logged in 0."""
    return "" if not user or user == "0" else known_name(str(user))


def is_sorted(sort: object) -> bool:
    """Whether a user chose another order than the engine's own."""
    sort = from_json_text(sort)
    while isinstance(sort, list) and sort:
        sort = sort[0]
    if isinstance(sort, dict) and sort:
        # This is {"_score": "desc"} or {"field": "score", "order": "desc"}.
        name, how = next((pair for pair in sort.items() if pair[0] not in _DIRECTIONS), ("", ""))
        is_named_by_value = name in ("field", "by", "key", "name", "attribute") or not how
        direction = next(
            (one[key] for one in (sort, how) if isinstance(one, dict) for key in _DIRECTIONS if key in one), how
        )
        sort = how if is_named_by_value else name
        sort = f"{sort} asc" if sort and str(direction).casefold().startswith("asc") else sort
    first = str(sort or "")[:_MAX_FILTER_CHARS].casefold().strip()
    if first in MISSING:
        return False
    return not _OWN_ORDER.fullmatch(" ".join(_WORDS.findall(re.split("[,;]", first)[0])))


def filters_of(filters: object) -> str:
    """One spelling for a page's filters, such as `brand=acme&category=boots`. It is empty if they filter nothing."""
    text = "&".join(sorted(set(_conditions(from_json_text(filters), "", _DEEPEST))))
    return text if len(text) <= _MAX_FILTER_CHARS else f"{text[: _MAX_FILTER_CHARS - 17]}#{record_id(text)[:16]}"


def _conditions(value: object, name: str, depth: int) -> Iterator[str]:
    """A form sends its untouched controls too, such as {"brand": [], "in_stock": false}."""
    if isinstance(value, dict) and depth:
        for key, inner in value.items():
            if key != "boost":
                yield from _conditions(inner, f"{name}.{key}"[:_MAX_FILTER_CHARS].lstrip("."), depth - 1)
    elif isinstance(value, list) and depth:
        for inner in value:
            yield from _conditions(inner, name, depth - 1)
    elif isinstance(value, str) and not name and "=" in value:
        for key, _, inner in (pair.partition("=") for pair in value.lstrip("?").split("&")):
            yield from _conditions(inner, key[:_MAX_FILTER_CHARS].strip() or "=", 0)
    elif (text := normal_query(str(value)[:2048]).removesuffix(".0")) not in _NO_FILTER:
        yield f"{name.casefold()}={text}" if name else text


def from_json_text(value: object) -> object:
    """A sheet's cell or an HTML attribute holds JSON as text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value)
    return value


def fields_of(written: Mapping[str, Any]) -> tuple[dict[str, FieldValue | None], int]:
    """The fields within their limits, with None for one that has no value, and the number that cannot be used."""
    fields: dict[str, FieldValue | None] = {}
    unusable = 0
    for name, value in written.items():
        kind = type(value)
        if len(fields) == MAX_FIELDS or not 0 < len(name) <= MAX_FIELD_CHARS:
            unusable += 1
        elif kind is str:
            fields[name] = float(value) if _DECIMAL.fullmatch(value) else value[:MAX_FIELD_CHARS] or None
        elif kind is bool or value is None:
            fields[name] = value
        elif (kind is float or kind is int) and abs(value) <= _LARGEST_NUMBER:
            fields[name] = float(value)
        elif (kind is list or kind is tuple) and all(type(one) is str or type(one) is int for one in value):
            names = dict.fromkeys(str(one)[:MAX_FIELD_CHARS] for one in value[:MAX_VALUES] if one != "")
            fields[name] = tuple(names) or None
        else:
            unusable += 1
    return fields, unusable


def finite(number: float | None) -> float | None:
    """Data frames write a missing number as NaN."""
    return number if number is not None and abs(number) <= _LARGEST_NUMBER else None
