"""OpenSearch's User Behavior Insights, as its plugin and trackers really write it."""

from typing import Any, Final

from models.events import Click, Conversion
from models.keys import normal_query
from models.sessions.ubi import UbiEvent, UbiQuery
from models.urls import normal_id
from streams.errors import BadRecordError
from streams.formats import native
from streams.formats.loose import Fields, dig, name_in, time_in
from streams.formats.translated import Translated
from streams.formats.validate import MAX_TITLE_CHARS, Item, SessionEvent, own_fields
from streams.formats.values import MAX_FIELD_CHARS, filters_of, finite, is_sorted
from streams.settings import FormatSettings

_HIT_LISTS: Final = (
    "query_response_hit_ids",
    "query_response_object_ids",
    "query_response_objects_ids",
    "queryResponse.queryResponseHitIds",
    "queryResponse.queryResponseObjectIds",
)


def is_query(record: Fields) -> bool:
    return "user_query" in record or "userQuery" in record


def read_query(record: Fields, latest_ms: int, wall_ms: int) -> Translated:
    search = name_in(record, "query_id", "queryId", required=True)
    listed: Any = next((hits for path in _HIT_LISTS if (hits := dig(record, path))), [])
    if not isinstance(listed, list):
        raise BadRecordError("`query_response_hit_ids` is not a list")
    if len(listed) > native.MAX_RESULTS:
        raise BadRecordError(f"`query_response_hit_ids` has over {native.MAX_RESULTS:,} results", "too_large")
    names = list(map(_hit, listed))
    # An id that cannot be used keeps its place, so that those below keep their ranks.
    hits = tuple(dict.fromkeys(name or f"(no id at rank {rank})" for rank, name in enumerate(names, 1)))
    timed, client = record.get("timestamp") not in (None, ""), name_in(record, "client_id", "clientId")
    user_id = name_in(record, "user_id")
    query = normal_query(name_in(record, "user_query", "userQuery"))
    at_ms = time_in(record, "timestamp", latest_ms) if timed else wall_ms
    attributes = _object(record.get("query_attributes") or record.get("queryAttributes"))
    ranks = attributes.get("engine_ranks")
    rank_of = dict(zip(names, map(_rank, ranks), strict=False)) if isinstance(ranks, list) else {}
    found = UbiQuery(
        at_ms,
        query,
        hits,
        client,
        timed,
        user_id,
        _rank(attributes.get("from", attributes.get("offset"))) or 0,
        is_sorted(attributes.get("sort")),
        filters_of(attributes.get("filters")),
        name_in(attributes, "arm"),
        tuple(map(rank_of.get, hits)) if rank_of else (),
    )
    user = user_id or client
    return Translated(_app(record), "impressions", search=search, ubi=found, user=user, unusable_ids=names.count(""))


def read_event(record: Fields, settings: FormatSettings, latest_ms: int) -> Translated:
    action, app = name_in(record, "action_name", required=True), _app(record)
    is_click, is_conversion = settings.is_click(action), settings.is_conversion(action)
    if not (is_click or is_conversion or action == "impression"):
        return Translated(app, skipped=action)
    at_ms, search = time_in(record, "timestamp", latest_ms), name_in(record, "query_id")
    client = name_in(record, "client_id")
    user_id = name_in(record, "user_id")
    user = user_id or client
    session = name_in(record, "session_id", "event_attributes.session_id", "client_id") or search
    if not session:
        raise BadRecordError("the event needs `session_id`, `client_id` or `query_id`")
    result = normal_id(_hit(dig(record, "event_attributes.object.object_id")))
    if not (result or is_click):
        raise BadRecordError("`event_attributes.object.object_id` is missing, or is not one id")
    made = Translated(app, search=search, user=user, hint=_hint(app, result, record))
    attributes = _object(record.get("event_attributes"))
    about = _object(attributes.get("object"))
    detail = _object(about.get("object_detail"))
    if is_conversion:
        value = _number(attributes.get("value", about.get("value", detail.get("price"))))
        made.event = SessionEvent(
            app, session, user, Conversion(at_ms, result, action[:MAX_FIELD_CHARS], value, search)
        )
        made.ubi = UbiEvent(at_ms, session, client=client, user=user_id)
    elif is_click:
        made.event = SessionEvent(app, session, user, Click(at_ms, search, result))
        made.ubi = UbiEvent(at_ms, session, result, _ordinal(record), False, client, user_id)
    else:
        told = _object(attributes.get("position")) | about | attributes
        fields, _ = own_fields(detail | _object(about.get("fields")))
        described = name_in(told, "arm"), _rank(told.get("engine_rank")), _number(told.get("score")), fields
        made.ubi = UbiEvent(at_ms, session, result, _ordinal(record), True, client, user_id, *described)
    if not search:
        made.ubi, made.skipped = None, "" if made.event else "impression without query_id"
    return made


def _app(record: Fields) -> str:
    return name_in(record, "application", "app") or native.DEFAULT_APP


def _hit(value: Any) -> str:
    """An id field may be indexed as a list. One value will do; several are no id."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    usable = isinstance(value, str | int) and not isinstance(value, bool) and len(str(value)) <= native.MAX_ID_CHARS
    return normal_id(str(value)) if usable else ""


def _object(value: Any) -> Fields:
    return value if isinstance(value, dict) else {}


def _number(value: Any) -> float | None:
    """The plugin's attributes are all text."""
    try:
        return finite(float(value))
    except (TypeError, ValueError, OverflowError):
        return None


def _rank(value: Any) -> int | None:
    number = _number(value)
    return int(number) if number is not None and 0 <= number < 10**9 else None


def _ordinal(record: Fields) -> int:
    ordinal = dig(record, "event_attributes.position.ordinal")
    ordinal = ordinal.get("index") if isinstance(ordinal, dict) else ordinal
    return ordinal if isinstance(ordinal, int) and 0 <= ordinal < 10**9 else 10**9


def _hint(app: str, result: str, record: Fields) -> Item | None:
    title = dig(record, "event_attributes.object.title") or dig(record, "event_attributes.object.description")
    has_title = result and title and isinstance(title, str)
    return Item(app, result, title[:MAX_TITLE_CHARS], is_hint=True) if has_title else None
