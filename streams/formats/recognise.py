"""Tells a record's format from its fields, and reads it. A team's own JSON is first rewritten by `--map`."""

from typing import Any, Final

import msgspec

from streams.errors import BadRecordError
from streams.formats import metarank, native, own_records, ubi
from streams.formats.validate import Translated, validate
from streams.formats.values import MAPPED, UNREADABLE, Record, dig, name_in
from streams.settings import FormatSettings

BULK_ACTIONS: Final = frozenset(["index", "create"])

_OBJECT: Final = msgspec.json.Decoder(dict[str, Any])


def read(raw: bytes, topic: str | None, settings: FormatSettings, latest_ms: int, wall_ms: int) -> Translated | None:
    """Reads a record of any format. None for a bulk action line, which is no record."""
    raw = with_our_names(raw, settings)
    try:
        written = native.decode_event(raw, topic)
    except BadRecordError as error:
        return read_foreign(raw, error, topic, settings, latest_ms, wall_ms)
    valid = validate(written, latest_ms, settings.date_order)
    return Translated(valid.app, native.input_for(written), valid)


def read_foreign(
    raw: bytes, error: BadRecordError, topic: str | None, settings: FormatSettings, latest_ms: int, wall_ms: int
) -> Translated | None:
    """For a record that failed as one of ours, with `error`. That is raised if it is nothing else either."""
    if error.kind == "too_large":
        raise error
    record = native.decode(_OBJECT, raw)
    if (inner := unwrapped(record)) is not record:
        return read(msgspec.json.encode(inner), topic, settings, latest_ms, wall_ms)
    if UNREADABLE in record:
        raise BadRecordError(str(record[UNREADABLE])[:300])
    if "action_name" in record:
        return ubi.read_event(record, settings, latest_ms)
    if "event" in record:
        return metarank.read(record, settings, latest_ms)
    if record.get("type") not in own_records.OUR_TYPES and ubi.is_query(record):
        return ubi.read_query(record, settings, latest_ms, wall_ms)
    if is_bulk_action(record):
        return None
    raise error


def as_object(raw: bytes) -> Record | None:
    try:
        return native.decode(_OBJECT, raw) if len(raw) <= native.MAX_RECORD_BYTES else None
    except BadRecordError:
        return None


def unwrapped(record: Record) -> Record:
    """OpenSearch wraps a record as a hit, and Kafka Connect wraps it with its schema."""
    inner = record.get("_source") or (record.get("payload") if "schema" in record and len(record) == 2 else None)
    return inner if isinstance(inner, dict) else record


def is_bulk_action(record: Record) -> bool:
    return len(record) == 1 and all(name in BULK_ACTIONS and isinstance(value, dict) for name, value in record.items())


def is_ubi(record: Record) -> bool:
    return "action_name" in record or (ubi.is_query(record) and "results" not in record and "clicked" not in record)


def app_named(raw: bytes) -> str:
    """The app of a record that is being rejected, as far as it can be read."""
    try:
        return name_in(as_object(raw) or {}, "app", "application") or native.DEFAULT_APP
    except BadRecordError:
        return native.DEFAULT_APP


def with_our_names(raw: bytes, settings: FormatSettings) -> bytes:
    """The record as `--map` rewrites it."""
    record = as_object(raw) if settings.map else None
    event = record and own_event(record, settings)
    return msgspec.json.encode(event) if event else raw


def own_event(written: Record, settings: FormatSettings, is_own: bool = False) -> Record | None:
    """A team's own record as one of our events, or None if it needs no rewriting.

    Unless it `is_own`, its type is worked out only if it has a field that the mapping names.
    """
    record = unwrapped(written)
    if MAPPED in record or UNREADABLE in record or is_bulk_action(record) or metarank.is_event(record):
        return None
    event = own_records.mapped(record, settings) | {MAPPED: True}
    if is_ubi(event):
        return event
    event = own_records.with_results(event, settings)
    if not (is_own or any(dig(record, theirs) is not None for _, theirs in settings.pairs)):
        return event
    is_document = "_id" in written and event.keys().isdisjoint(("session", "id"))
    return own_records.typed(event | {"id": written["_id"]} if is_document else event, settings)
