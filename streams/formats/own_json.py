"""A team's own JSON, rewritten as our events by the mapping."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Final

import msgspec

from streams.errors import BadRecordError
from streams.formats import native, tabular
from streams.formats.loose import Fields, dig
from streams.formats.recognise import is_bulk_action
from streams.formats.sheets import Row
from streams.settings import FormatSettings

_OBJECT: Final = msgspec.json.Decoder(dict[str, Any])
_OTHER_FORMATS: Final = frozenset(["action_name", "event", "user_query", "userQuery"])


def is_own(raw: bytes, settings: FormatSettings) -> bool:
    """Whether a file that starts with this record needs rewriting."""
    record = _decoded(raw)
    if record is None:
        return False
    if any(dig(record, theirs) is not None for theirs in settings.mapping.values()):
        return not ({"event", "timestamp", "id"} <= record.keys() or "action_name" in record)
    return "type" not in record and _OTHER_FORMATS.isdisjoint(record) and tabular.is_header(record, settings)


def events(path: str, records: Iterable[tuple[int, bytes]], settings: FormatSettings) -> tabular.Records:
    """Records that are rows are gathered into lists. The rest are events, and are held until the rows are read."""
    rest = iter(records)
    for line, raw in rest:
        if _row(raw, settings) is not None:
            bad: list[tuple[int, bytes]] = []
            yield from tabular.events(path, _rows(chain([(line, raw)], rest), settings, bad), settings)
            yield from bad
        else:
            yield line, _event(raw, settings)


def _rows(
    records: Iterable[tuple[int, bytes]], settings: FormatSettings, others: list[tuple[int, bytes]]
) -> Iterator[tuple[int, Row]]:
    for line, raw in records:
        if (row := _row(raw, settings)) is None:
            others.append((line, _event(raw, settings)))
        else:
            yield line, row


def _row(raw: bytes, settings: FormatSettings) -> Row | None:
    record = _mapped(_decoded(raw) or {}, settings)
    if "query" not in record or "results" in record or "clicked" not in record:
        return None
    theirs = set(settings.mapping.values()) - settings.mapping.keys()
    return {name: "" if value is None else str(value) for name, value in record.items() if name and name not in theirs}


def _event(raw: bytes, settings: FormatSettings) -> bytes:
    found = _decoded(raw)
    if found is None or is_bulk_action(found):
        return raw
    record = _mapped(found, settings)
    action = record.get("type")
    if isinstance(record.get("results"), list):
        results = [_mapped(r, settings, "results.") if isinstance(r, dict) else {"id": r} for r in record["results"]]
        record |= {"type": "impression", "id": record.get("id") or record.get("impression"), "results": results}
    elif "session" not in record:
        record["type"] = "item"
    elif action is None or settings.is_click(str(action)):
        record["type"] = "click"
    elif settings.is_conversion(str(action)):
        record["type"] = "conversion"
    elif action not in ("dwell", "conversion", "end", "impression"):
        record = {"action_name": str(action), "app": record.get("app")}
    return msgspec.json.encode(record)


def _mapped(record: Fields, settings: FormatSettings, within: str = "") -> Fields:
    """A mapping applies inside results too, unless one that starts with `results.` says otherwise."""
    pairs = sorted(settings.mapping.items(), key=lambda pair: "." in pair[0])
    found = {ours.removeprefix(within): dig(record, theirs) for ours, theirs in pairs}
    return record | {ours: value for ours, value in found.items() if value is not None and "." not in ours}


def _decoded(raw: bytes) -> Fields | None:
    try:
        record = native.decode(_OBJECT, raw) if len(raw) <= native.MAX_RECORD_BYTES else None
    except BadRecordError:
        return None
    return (
        {"id": record.get("_id"), **record["_source"]} if record and isinstance(record.get("_source"), dict) else record
    )
