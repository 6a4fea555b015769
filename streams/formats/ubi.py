"""OpenSearch's User Behavior Insights, as its plugin and trackers really write it."""

from contextlib import suppress
from typing import Any, Final

import msgspec

from models.events import Click, Conversion
from models.keys import normal_query
from models.sessions.ubi import NO_ORDINAL, UbiEvent, UbiQuery
from models.urls import normal_id
from streams.errors import BadRecordError
from streams.formats import native
from streams.formats.validate import MAX_TITLE_CHARS, Item, SessionEvent, Translated, own_fields
from streams.formats.values import (
    MAX_FIELD_CHARS,
    Record,
    dig,
    filters_of,
    is_sorted,
    known_name,
    name_in,
    number_in,
    object_in,
    person,
    rank_in,
    time_in,
)
from streams.settings import FormatSettings

_HIT_LISTS: Final = (
    "query_response_hit_ids",
    "query_response_object_ids",
    "query_response_objects_ids",
    "queryResponse.queryResponseHitIds",
    "queryResponse.queryResponseObjectIds",
)
_NOT_DETAILS: Final = frozenset(
    [
        "object_id",
        "object_id_field",
        "object_id_type",
        "internal_id",
        "key_value",
        "id",
        "name",
        "title",
        "description",
        "url",
        "object_detail",
        "fields",
        "arm",
        "engine_rank",
        "score",
        "position",
        "ordinal",
        "value",
    ]
)


class _Request(msgspec.Struct, gc=False):
    """What the engine's own request, which the plugin logs as `query`, says of the page."""

    start: Any = msgspec.field(name="from", default=None)
    sort: Any = None
    post_filter: Any = None


_REQUEST: Final = msgspec.json.Decoder(_Request)


def is_query(record: Record) -> bool:
    return "user_query" in record or "userQuery" in record


def read_query(record: Record, settings: FormatSettings, latest_ms: int, wall_ms: int) -> Translated:
    search = name_in(record, "query_id", "queryId", required=True)
    if not known_name(search):
        raise BadRecordError(f"`query_id` is {search!r}, which is no id")
    names = _hit_ids(record)
    # An id that cannot be used keeps its place, so that those below keep their ranks.
    hits = tuple(dict.fromkeys([name or f"(no id at rank {rank})" for rank, name in enumerate(names, 1)]))
    timed = record.get("timestamp") not in (None, "")
    client = known_name(name_in(record, "client_id", "clientId"))
    user = person(name_in(record, "user_id"))
    found = UbiQuery(
        time_in(record, "timestamp", latest_ms, settings.date_order) if timed else wall_ms,
        normal_query(name_in(record, "user_query", "userQuery")),
        hits,
        client,
        timed,
        user,
    )
    attributes = object_in(record.get("query_attributes") or record.get("queryAttributes"))
    if attributes or record.get("query"):
        found = _with_page(found, attributes, record.get("query"), names)
    made = Translated(_app(record, attributes), "impressions", search=search, ubi=found)
    made.unusable_ids = names.count("")
    return made


def read_event(record: Record, settings: FormatSettings, latest_ms: int) -> Translated:
    action = name_in(record, "action_name", required=True)
    attributes = object_in(record.get("event_attributes"))
    app = _app(record, attributes)
    is_conversion = settings.is_conversion(action)
    is_click = not is_conversion and settings.is_click(action)
    if not (is_click or is_conversion or action == "impression"):
        return Translated(app, skipped=action)
    at_ms = time_in(record, "timestamp", latest_ms, settings.date_order)
    search = known_name(name_in(record, "query_id"))
    client = known_name(name_in(record, "client_id"))
    user = person(name_in(record, "user_id"))
    session = known_name(name_in(record, "session_id")) or known_name(name_in(attributes, "session_id"))
    session = session or client or search
    if not session:
        raise BadRecordError("the event needs `session_id`, `client_id` or `query_id`")
    about = object_in(attributes.get("object"))
    position = object_in(attributes.get("position"))
    result = normal_id(_one_id(about.get("object_id")))
    if not (result or is_click):
        raise BadRecordError("`event_attributes.object.object_id` is missing, or is not one id")
    made = Translated(app, search=search)
    if result and isinstance(title := about.get("title") or about.get("description"), str) and title:
        made.hint = Item(app, result, title[:MAX_TITLE_CHARS], is_hint=True)
    # Stock ubi.js spreads the details into the object itself.
    details = {name: value for name, value in about.items() if name not in _NOT_DETAILS}
    details |= object_in(about.get("object_detail")) | object_in(about.get("fields"))
    if is_conversion:
        value = attributes.get("value", about.get("value", details.get("price")))
        conversion = Conversion(at_ms, result, action[:MAX_FIELD_CHARS], number_in(value), search)
        made.event = SessionEvent(app, session, user or client, conversion)
        made.ubi = UbiEvent(at_ms, session, client=client, user=user)
    elif is_click:
        made.event = SessionEvent(app, session, user or client, Click(at_ms, search, result))
        made.ubi = UbiEvent(at_ms, session, result, _ordinal(position), False, client, user, name_in(attributes, "arm"))
    else:
        told = position | about | attributes
        fields, _ = own_fields(details)
        described = name_in(told, "arm"), rank_in(told.get("engine_rank")), number_in(told.get("score")), fields
        made.ubi = UbiEvent(at_ms, session, result, _ordinal(position), True, client, user, *described)
    if not search:
        made.ubi = None
        made.skipped = "" if made.event else "impression without query_id"
    return made


def _with_page(query: UbiQuery, attributes: Record, logged: Any, names: list[str]) -> UbiQuery:
    """Adds where the page starts and how it is ordered. What the site has said comes before the engine's request."""
    request = _Request()
    with suppress(BadRecordError):
        request = native.decode(_REQUEST, logged.encode() if isinstance(logged, str) else msgspec.json.encode(logged))
    ranks = attributes.get("engine_ranks")
    rank_of = dict(zip(names, map(rank_in, ranks), strict=False)) if isinstance(ranks, list) else {}
    return msgspec.structs.replace(
        query,
        offset=rank_in(attributes.get("from", attributes.get("offset", request.start))) or 0,
        has_sort=is_sorted(attributes.get("sort", request.sort)),
        filters=filters_of(attributes.get("filters", request.post_filter)),
        arm=name_in(attributes, "arm"),
        engine_ranks=tuple(map(rank_of.get, query.hits)) if rank_of else (),
    )


def _app(record: Record, attributes: Record) -> str:
    """An `app` that the API has filled in must not hide the one that the record names."""
    named = name_in(record, "application") or (attributes and name_in(attributes, "application"))
    return known_name(named or "") or name_in(record, "app") or native.DEFAULT_APP


def _hit_ids(record: Record) -> list[str]:
    listed: Any = next((hits for path in _HIT_LISTS if (hits := dig(record, path))), [])
    if not isinstance(listed, list):
        raise BadRecordError("`query_response_hit_ids` is not a list")
    if len(listed) > native.MAX_RESULTS:
        raise BadRecordError(f"`query_response_hit_ids` has over {native.MAX_RESULTS:,} results", "too_large")
    names = [hit if type(hit) is str and len(hit) <= native.MAX_ID_CHARS else _one_id(hit) for hit in listed]
    return list(map(normal_id, names))


def _one_id(value: Any) -> str:
    """An id field may be indexed as a list. One value will do; several are no id."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    try:
        return name_in({"id": value}, "id")
    except BadRecordError:
        return ""


def _ordinal(position: Record) -> int:
    ordinal = position.get("ordinal")
    ordinal = rank_in(ordinal.get("index") if isinstance(ordinal, dict) else ordinal)
    return NO_ORDINAL if ordinal is None else ordinal
