"""Metarank's events, rewritten as ours."""

from typing import Any, Final

import msgspec

from streams.errors import BadRecordError
from streams.formats import native
from streams.formats.loose import Fields, name_in, time_in
from streams.formats.times import iso_ms
from streams.formats.translated import Translated
from streams.formats.validate import validate
from streams.settings import FormatSettings

# These fields have places of their own in our events. `label` is the outcome, which a request cannot know.
_NOT_OWN_FIELDS: Final = frozenset(
    ["app", "title", "snippet", "description", "url", "domain", "engine_rank", "score", "relevancy", "label", "deleted"]
)


def read(record: Fields, settings: FormatSettings, latest_ms: int) -> Translated:
    kind, fields = name_in(record, "event", required=True), _fields(record, settings)
    app = name_in(record, "app") or name_in(fields, "app") or native.DEFAULT_APP
    ours = _as_ours(kind, record, fields, settings, latest_ms)
    if isinstance(ours, str):
        return Translated(app, skipped=ours)
    written = native.decode_event(msgspec.json.encode({**ours, "app": app}))
    return Translated(app, native.input_for(written), validate(written, latest_ms), written=written)


def _as_ours(kind: str, record: Fields, fields: Fields, settings: FormatSettings, latest_ms: int) -> Fields | str:
    """Our event, or the name under which this one is skipped."""
    if kind in ("item", "metadata"):
        name = name_in(record, "item", required=True)
        return {**_described(fields, settings), "type": "item", "id": name, "deleted": (fields | record).get("deleted")}
    if kind not in ("ranking", "interaction"):
        return kind
    search = name_in(record, "id" if kind == "ranking" else "ranking", required=kind == "ranking")
    session = name_in(record, "session", "user") or search
    common = {
        "session": session,
        "user": name_in(record, "user"),
        "time": iso_ms(time_in(record, "timestamp", latest_ms)),
    }
    if kind == "ranking":
        items = record.get("items")
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise BadRecordError('`items` is not a list of {"id": ...}')
        results = [_result(item, settings) for item in items]
        page = {name: fields.get(name, record.get(name)) for name in ("offset", "sort", "filters", "arm")}
        if not (fields.get("query") or page["filters"]):
            # With no query, a ranking's other fields say which page it is.
            page["filters"] = {name: fields[name] for name in ("source", "category", "collection") if name in fields}
        return {
            **common,
            **page,
            "type": "impression",
            "id": search,
            "query": _text(fields.get("query")) or "",
            "results": results,
        }
    action = name_in(record, "type", required=True)
    about = {**common, "result": name_in(record, "item", required=True)}
    if settings.is_conversion(action):
        value = fields.get("value", fields.get("price"))
        details = {"action": action, "value": value if isinstance(value, int | float) else None, "impression": search}
        return {**about, **details, "type": "conversion"} if session else f"{action} without session"
    if not settings.is_click(action):
        return action
    return (
        {**about, "type": "click", "impression": search, "dwell_s": fields.get("dwell_s")}
        if search
        else f"{action} without ranking"
    )


def _fields(record: Fields, settings: FormatSettings) -> Fields:
    listed = record.get("fields") or []
    if not isinstance(listed, list) or not all(isinstance(f, dict) and isinstance(f.get("name"), str) for f in listed):
        raise BadRecordError('`fields` is not a list of {"name": ..., "value": ...}')
    fields = {field["name"]: field.get("value") for field in listed}
    return fields | {ours: fields[theirs] for ours, theirs in settings.mapping.items() if theirs in fields}


def _result(item: Fields, settings: FormatSettings) -> Fields:
    name = name_in(item, "id", required=True)
    if len(item) == 1:
        return {"id": name}
    fields = _fields(item, settings)
    both = fields | item
    score = both.get("relevancy", both.get("score"))
    return {**_described(fields, settings), "id": name, "score": score, "engine_rank": both.get("engine_rank")}


def _described(fields: Fields, settings: FormatSettings) -> Fields:
    """Only what the event names, because an item keeps the rest."""
    described: Fields = {"snippet": _text(fields["description"])} if "description" in fields else {}
    described |= {name: _text(fields[name]) for name in ("title", "snippet", "url", "domain") if name in fields}
    taken = _NOT_OWN_FIELDS.union(settings.mapping.values())
    return described | {"fields": {name: value for name, value in fields.items() if name not in taken}}


def _text(value: Any) -> str | None:
    return " ".join(map(str, value)) if isinstance(value, list) else None if value is None else str(value)
