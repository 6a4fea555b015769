"""Tells a record's format from its fields, and reads it."""

from typing import Any, Final

import msgspec

from streams.errors import BadRecordError
from streams.formats import metarank, native, ubi
from streams.formats.loose import Fields, name_in
from streams.formats.translated import Translated
from streams.formats.validate import validate
from streams.settings import FormatSettings

UNREADABLE: Final = "goalstream_unreadable"
"""A file's reader puts its complaint under this name, for the pipeline to reject along with the rest."""
BULK_ACTIONS: Final = frozenset(["index", "create"])

_OBJECT: Final = msgspec.json.Decoder(dict[str, Any])
_OUR_TYPES: Final = ("impression", "click", "dwell", "conversion", "end", "item")


def read(raw: bytes, topic: str | None, settings: FormatSettings, latest_ms: int, wall_ms: int) -> Translated | None:
    """Reads a record of any format. None for a bulk action line, which is no record."""
    try:
        written = native.decode_event(raw, topic)
    except BadRecordError as error:
        return read_foreign(raw, error, topic, settings, latest_ms, wall_ms)
    return Translated(
        native.app_of(written.app), native.input_for(written), validate(written, latest_ms), written=written
    )


def read_foreign(
    raw: bytes, error: BadRecordError, topic: str | None, settings: FormatSettings, latest_ms: int, wall_ms: int
) -> Translated | None:
    """For a record that failed as one of ours, with `error`. That is raised if it is nothing else either."""
    if error.kind == "too_large":
        raise error
    record = native.decode(_OBJECT, raw)
    if isinstance(record.get("_source"), dict):
        return read(msgspec.json.encode(record["_source"]), topic, settings, latest_ms, wall_ms)
    if UNREADABLE in record:
        raise BadRecordError(str(record[UNREADABLE])[:300])
    if "action_name" in record:
        return ubi.read_event(record, settings, latest_ms)
    if "event" in record:
        return metarank.read(record, settings, latest_ms)
    if record.get("type") not in _OUR_TYPES and ubi.is_query(record):
        return ubi.read_query(record, latest_ms, wall_ms)
    if is_bulk_action(record):
        return None
    raise error


def is_bulk_action(record: Fields) -> bool:
    return len(record) == 1 and all(name in BULK_ACTIONS and isinstance(value, dict) for name, value in record.items())


def app_named(raw: bytes) -> str:
    """The app of a record that is being rejected, as far as it can be read."""
    try:
        record = native.decode(_OBJECT, raw) if len(raw) <= native.MAX_RECORD_BYTES else {}
        return name_in(record, "app", "application") or native.DEFAULT_APP
    except BadRecordError:
        return native.DEFAULT_APP
