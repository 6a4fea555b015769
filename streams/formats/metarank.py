"""Metarank's events, rewritten as ours."""

from typing import Any, Final

import msgspec

from models.sessions.ubi import Role, UbiEvent
from streams.errors import BadRecordError
from streams.formats import native
from streams.formats.times import as_written
from streams.formats.validate import SessionEvent, Translated, validate
from streams.formats.values import Record, known_name, name_in, number_in, person, rank_in, time_in
from streams.settings import FormatSettings

_KINDS: Final = ("item", "metadata", "user", "ranking", "interaction")
# These fields have places of their own in our events. `label` is the outcome, which a request cannot know.
_NOT_OWN_FIELDS: Final = frozenset(
    ["app", "title", "snippet", "description", "url", "domain", "engine_rank", "score", "relevancy", "label", "deleted"]
)
# With no query, these fields of a ranking say which page it is.
_PAGE_FIELDS: Final = ("source", "category", "collection")


def is_event(record: Record) -> bool:
    return record.get("event") in _KINDS


def read(record: Record, settings: FormatSettings, latest_ms: int) -> Translated:
    kind = name_in(record, "event", required=True)
    fields = _fields(record, settings)
    app = name_in(record, "app") or name_in(fields, "app") or native.DEFAULT_APP
    if kind in ("item", "metadata"):
        name = name_in(record, "item", required=True)
        item = {**_described(fields, settings), "id": name, "deleted": (fields | record).get("deleted")}
        return _translated({"type": "item", "app": app, **item}, latest_ms)
    if kind not in ("ranking", "interaction"):
        return Translated(app, skipped=kind)
    search = name_in(record, "id", required=True) if kind == "ranking" else known_name(name_in(record, "ranking"))
    user = person(name_in(record, "user"))
    session = known_name(name_in(record, "session"))
    at_ms = time_in(record, "timestamp", latest_ms, settings.date_order)
    ours = (
        _impression(record, fields, settings) if kind == "ranking" else _interaction(record, fields, settings, search)
    )
    if isinstance(ours, str):
        return Translated(app, skipped=ours)
    if not (session or user or search):
        return Translated(app, skipped=f"{record['type']} without session")
    ours |= {"app": app, "session": session or user or search, "user": user, "time": as_written(at_ms)}
    made = _translated(ours, latest_ms)
    if search and ours["type"] != "dwell":
        # The session is optional on both kinds of event, so only the ranking's id is sure to bring them together.
        assert isinstance(made.event, SessionEvent)
        role = Role.LIST if kind == "ranking" else Role.ON_LIST
        made.search = search
        made.ubi = UbiEvent(at_ms, made.event.session if kind == "ranking" else session, user=user, role=role)
    return made


def _translated(ours: Record, latest_ms: int) -> Translated:
    written = native.decode_event(msgspec.json.encode(ours))
    return Translated(ours["app"], native.input_for(written), validate(written, latest_ms))


def _impression(record: Record, fields: Record, settings: FormatSettings) -> Record:
    items = record.get("items")
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise BadRecordError('`items` is not a list of {"id": ...}')
    both = record | fields
    query = _text(fields.get("query")) or ""
    return {
        "type": "impression",
        "id": record["id"],
        "query": query,
        "results": [item if len(item) == 1 and "id" in item else _result(item, settings) for item in items],
        "offset": both.get("offset"),
        "sort": both.get("sort"),
        "filters": both.get("filters") or (None if query else {name: fields.get(name) for name in _PAGE_FIELDS}),
        "arm": both.get("arm"),
    }


def _interaction(record: Record, fields: Record, settings: FormatSettings, search: str) -> Record | str:
    """Our event, or the name under which this one is skipped."""
    action = name_in(record, "type", required=True)
    about = {"result": name_in(record, "item", required=True), "impression": search}
    if settings.is_conversion(action):
        value = number_in(fields.get("value", fields.get("price")))
        return {**about, "type": "conversion", "action": action, "value": value}
    if not (settings.is_click(action) or "dwell_s" in fields):
        return action
    kind = "click" if settings.is_click(action) else "dwell"
    return {**about, "type": kind, "dwell_s": fields.get("dwell_s")} if search else f"{action} without ranking"


def _fields(record: Record, settings: FormatSettings) -> Record:
    listed = record.get("fields")
    if not listed:
        return {}
    if isinstance(listed, dict):
        fields = listed
    elif isinstance(listed, list) and all(isinstance(f, dict) and isinstance(f.get("name"), str) for f in listed):
        fields = {field["name"]: field.get("value") for field in listed}
    else:
        raise BadRecordError('`fields` is not a list of {"name": ..., "value": ...}')
    return fields | {ours: fields[theirs] for ours, theirs in settings.mapping.items() if theirs in fields}


def _result(item: Record, settings: FormatSettings) -> Record:
    fields = _fields(item, settings)
    both = fields | item
    return {
        **_described(fields, settings),
        "id": name_in(item, "id", required=True),
        "score": number_in(both.get("relevancy", both.get("score"))),
        "engine_rank": rank_in(both.get("engine_rank")),
    }


def _described(fields: Record, settings: FormatSettings) -> Record:
    """Only what the event names, because an item keeps the rest."""
    described: Record = {"snippet": _text(fields["description"])} if "description" in fields else {}
    described |= {name: _text(fields[name]) for name in ("title", "snippet", "url", "domain") if name in fields}
    taken = _NOT_OWN_FIELDS.union(settings.mapping.values())
    return described | {"fields": {name: value for name, value in fields.items() if name not in taken}}


def _text(value: Any) -> str | None:
    return " ".join(map(str, value)) if isinstance(value, list) else None if value is None else str(value)
