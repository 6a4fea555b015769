"""goalstream's own events, as users write them."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Final, TypeAlias, TypeVar, final

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from models.urls import normal_id
from streams.errors import BadRecordError

MAX_RECORD_BYTES: Final = 1_000_000
MAX_RESULTS: Final = 1000
MAX_ID_CHARS: Final = 2048
DEFAULT_APP: Final = "default"
ALSO: Final = "goalstream_also"
"""A team's own record may stand for several events. Its rewriting lists their results under this name."""

T = TypeVar("T")

Name: TypeAlias = Annotated[str, Meta(min_length=1, max_length=MAX_ID_CHARS)] | int
OptionalName: TypeAlias = Annotated[str, Meta(max_length=MAX_ID_CHARS)] | int | None
Query: TypeAlias = Annotated[str, Meta(max_length=MAX_ID_CHARS)] | int
Time: TypeAlias = int | float | str
Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=1e9)]
Rank: TypeAlias = Annotated[int, Meta(ge=0, le=10**9)]
Words: TypeAlias = str | int | float | None


class ResultIn(Struct, gc=False):
    id: OptionalName = None
    url: str | None = None
    title: Words = None
    snippet: Words = None
    domain: OptionalName = None
    engine_rank: Rank | None = None
    score: float | None = None
    fields: dict[str, Any] | None = None


Results: TypeAlias = Annotated[list[ResultIn], Meta(max_length=MAX_RESULTS)]


class _EventIn(Struct, tag_field="type", kw_only=True, gc=False):
    app: OptionalName = None
    user: OptionalName = None
    also: Annotated[tuple[Name, ...], Meta(max_length=MAX_RESULTS)] = msgspec.field(default=(), name=ALSO)


@final
class ImpressionIn(_EventIn, tag="impression", gc=False):
    id: Name
    session: Name
    time: Time
    results: msgspec.Raw
    """Left undecoded, because the same list comes again and again."""
    query: Query | None = None
    """Only a page that has `filters` may leave it out."""
    offset: Rank | None = None
    sort: Any = None
    filters: Any = None
    arm: OptionalName = None


@final
class ClickIn(_EventIn, tag="click", gc=False):
    impression: Name
    session: Name
    time: Time
    result: Name
    dwell_s: Seconds | None = None


@final
class DwellIn(_EventIn, tag="dwell", gc=False):
    impression: Name
    session: Name
    time: Time
    result: Name
    dwell_s: Seconds


@final
class ConversionIn(_EventIn, tag="conversion", gc=False):
    session: Name
    time: Time
    result: Name
    action: OptionalName = None
    value: float | None = None
    impression: OptionalName = None
    id: OptionalName = None


@final
class EndIn(_EventIn, tag="end", gc=False):
    session: Name
    time: Time


@final
class ItemIn(_EventIn, tag="item", gc=False):
    """It updates what it names and keeps the rest, and null clears a value."""

    id: OptionalName = None
    url: str | UnsetType | None = UNSET
    title: Words | UnsetType = UNSET
    snippet: Words | UnsetType = UNSET
    domain: OptionalName | UnsetType = UNSET
    links: Annotated[list[Name], Meta(max_length=MAX_RESULTS)] | UnsetType | None = UNSET
    fields: dict[str, Any] | UnsetType | None = UNSET
    deleted: bool | None = None


SessionEventIn: TypeAlias = ImpressionIn | ClickIn | DwellIn | ConversionIn | EndIn
EventIn: TypeAlias = SessionEventIn | ItemIn

INPUTS: Final = ("impressions", "clicks", "items")

_ANY_EVENT: Final = msgspec.json.Decoder(EventIn, strict=False)
_OWN_KIND: Final[dict[str, msgspec.json.Decoder[Any]]] = {
    "impressions": msgspec.json.Decoder(ImpressionIn, strict=False),
    "clicks": msgspec.json.Decoder(ClickIn, strict=False),
    "items": msgspec.json.Decoder(ItemIn, strict=False),
}


class _Typed(Struct, gc=False):
    """The fields that name a record's format. A record with any of them is read the same on every topic."""

    type: Any = None
    event: Any = None
    action_name: Any = None
    user_query: Any = None
    camel_case_query: Any = msgspec.field(default=None, name="userQuery")
    wrapped: Any = msgspec.field(default=None, name="_source")
    unreadable: Any = msgspec.field(default=None, name="goalstream_unreadable")


_RESULTS: Final[msgspec.json.Decoder[list[ResultIn]]] = msgspec.json.Decoder(Results, strict=False)
_NOT_STRICT: Final = re.compile(rb"NaN|Infinity|\\u[dD][89a-fA-F]")
_TYPED: Final = msgspec.json.Decoder(_Typed)


def decode_event(raw: bytes, topic: str | None = None) -> EventIn:
    """On one of the input topics, `type` may be left out for that topic's own kind."""
    if len(raw) > MAX_RECORD_BYTES:
        raise BadRecordError(f"the record has over {MAX_RECORD_BYTES:,} bytes, the limit", "too_large")
    event: EventIn
    try:
        event = decode(_ANY_EVENT, raw)
    except BadRecordError:
        if topic is None or decode(_TYPED, raw) != _Typed():
            raise
        event = decode(_OWN_KIND[topic], raw)
    return event


def decode(decoder: msgspec.json.Decoder[T], raw: bytes | msgspec.Raw) -> T:
    try:
        return decoder.decode(raw)
    except msgspec.ValidationError as error:
        raise BadRecordError(str(error)[:300]) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if mended := without_nan(bytes(raw)):
            return decode(decoder, mended)
        raise BadRecordError(f"not JSON in UTF-8: {error}") from None
    except RecursionError:
        raise BadRecordError("the JSON is nested too deeply", "too_large") from None


def without_nan(raw: bytes) -> bytes | None:
    """Mends JSON that has Python's NaN, or half of an emoji that JavaScript has cut. None if that changes nothing."""
    if len(raw) > MAX_RECORD_BYTES or not _NOT_STRICT.search(raw):
        return None
    try:
        value = json.loads(raw.decode(), parse_constant=lambda _: None)
        mended = json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="replace")
    except (ValueError, RecursionError):
        return None
    return None if mended == raw else mended


def decode_results(raw: bytes | msgspec.Raw) -> list[ResultIn]:
    try:
        return decode(_RESULTS, raw)
    except BadRecordError as error:
        reason = str(error)
        named = reason.replace("`$", "`$.results") if "`$" in reason else f"{reason} - at `$.results`"
        raise BadRecordError(named, error.kind) from None


def input_for(event: EventIn) -> str:
    """Which input topic an event travels on."""
    if isinstance(event, ImpressionIn):
        return "impressions"
    return "items" if isinstance(event, ItemIn) else "clicks"


def text_of(value: Words) -> str:
    """An optional field as text: ids and titles are sometimes written as numbers."""
    return "" if value is None else str(value)


def app_of(value: OptionalName) -> str:
    return DEFAULT_APP if value is None or value == "" else str(value)


def result_id(result: ResultIn | ItemIn, index: int | None = None) -> str:
    return normal_id(sent_id(result, index))


def sent_ids(results: Sequence[ResultIn]) -> list[str]:
    return [
        one.url if one.id is None and one.url and len(one.url) <= MAX_ID_CHARS else sent_id(one, index)
        for index, one in enumerate(results)
    ]


def sent_id(result: ResultIn | ItemIn, index: int | None = None) -> str:
    """A result's id, which defaults to its URL."""
    name = result.id
    if name is not None and name != "":
        return str(name)
    if result.url and len(result.url) <= MAX_ID_CHARS:
        return result.url
    where = "an item" if index is None else f"`results[{index}]`"
    if result.url:
        raise BadRecordError(f"{where} has no `id`, and a `url` of over {MAX_ID_CHARS} characters", "too_large")
    raise BadRecordError(f"{where} needs `id` or `url`")
