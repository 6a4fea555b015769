"""Takes posted events: finds the records in a body, and holds each to an app that the key may write to."""

import secrets
from collections.abc import Sequence
from contextlib import suppress
from typing import Final, Protocol

import msgspec
from aiohttp import web
from msgspec import Struct

from models.events import NEVER
from models.records import Reject, Source
from streams.api.access import Key, RefusedError
from streams.api.bodies import BodyReader
from streams.background import WorkThread
from streams.errors import BadRecordError
from streams.formats import framing, native, recognise
from streams.settings import FormatSettings
from streams.wall import wall_ms

MAX_EVENTS_A_REQUEST: Final = 50_000
_MAX_BODY_BYTES: Final = 16_000_000
_INLINE_BYTES: Final = 32_000
_INLINE_EVENTS: Final = 200
_OBJECT: Final = msgspec.json.Decoder(dict[str, msgspec.Raw])


class Intake(Protocol):
    async def accept(self, records: Sequence[tuple[Source, bytes]]) -> list[Reject]:
        """Returns the rejects, once the rest are durable."""


class Refusal(Struct, gc=False):
    index: int
    reason: str


class EventsReply(Struct, gc=False):
    accepted: int
    rejected: list[Refusal]


class FeedbackReply(EventsReply, gc=False):
    """With the keys that Metarank's clients expect."""

    took_millis: int = msgspec.field(name="tookMillis")
    status: str = "ok"
    updated: int = 0


class EventReceiver:
    def __init__(self, intake: Intake, formats: FormatSettings) -> None:
        self._intake = intake
        self._formats = formats
        self._bodies = BodyReader(_MAX_BODY_BYTES)
        self._thread = WorkThread("events")

    async def receive(self, request: web.Request, key: Key, client: str | None) -> EventsReply:
        """`client` stands for the address of a sender that is not trusted."""
        request_id = secrets.token_hex(8)
        async with self._bodies.read(request) as body:
            # The number of commas and lines bounds the number of records, each of which has a cost of its own.
            is_small = len(body) <= _INLINE_BYTES and body.count(b",") + body.count(b"\n") <= 5 * _INLINE_EVENTS
            # The UBI plugin posts Latin-1, and does not say so.
            if request.path.endswith("/ubi_queries") or (request.charset or "").upper() == "ISO-8859-1":
                body = framing.from_latin_1(body)
            sender = Source(request=request_id, client=client)
            records = await self._thread.run(
                self._records, body, key, request.query.get("app"), sender, inline=is_small
            )
            rejects = await self._intake.accept(records)
        rejected = await self._thread.run(_refusals, rejects, request_id, inline=len(rejects) <= _INLINE_EVENTS)
        return EventsReply(len(records) - len(rejected), rejected)

    def _records(self, sent: bytes, key: Key, named_app: str | None, sender: Source) -> list[tuple[Source, bytes]]:
        found = list(framing.records(framing.as_utf8(sent), MAX_EVENTS_A_REQUEST + 1))
        if len(found) > MAX_EVENTS_A_REQUEST:
            raise BadRecordError(f"the body has over {MAX_EVENTS_A_REQUEST:,} events", "too_large")
        if not found and not framing.as_utf8(sent).strip():
            raise BadRecordError("the body is empty: send an event, an array of events or JSON lines")
        app = named_app or (key.apps[0] if len(key.apps) == 1 else "")
        records = []
        for index, (_, raw) in enumerate(found):
            raw = _in_app(raw, app, into_hits=named_app is not None) if app else raw
            authorised = self._authorised_app(raw, key, index)
            records.append((msgspec.structs.replace(sender, index=index, app=authorised), raw))
        return records

    def _authorised_app(self, raw: bytes, key: Key, index: int) -> str | None:
        """The app that the pipeline must hold this record to, or None if the key has every app."""
        if not key.apps:
            return None
        with suppress(BadRecordError):
            if found := recognise.read(raw, None, self._formats, NEVER, wall_ms()):
                if found.app not in key.apps:
                    raise RefusedError(f"this key is not for the `app` of event {index}; none was taken")
                return found.app
        # The record will be rejected, and even its reject must not be filed under somebody else's app.
        named = recognise.app_named(raw)
        return named if named in key.apps else key.apps[0]


def _refusals(rejects: list[Reject], request_id: str) -> list[Refusal]:
    ours = (reject for reject in rejects if reject.source.request == request_id)
    return sorted((Refusal(one.source.index or 0, one.reason) for one in ours), key=lambda refusal: refusal.index)


def _in_app(raw: bytes, app: str, into_hits: bool) -> bytes:
    """Gives `app` to an event that names none. With `into_hits`, also to one that is wrapped as an OpenSearch hit."""
    try:
        fields = native.decode(_OBJECT, raw) if len(raw) <= native.MAX_RECORD_BYTES else {}
        if into_hits and "_source" in fields and "type" not in fields:
            fields = native.decode(_OBJECT, fields["_source"])
    except BadRecordError:
        return raw
    is_named = bytes(fields.get("app", b"null")) not in (b"null", b'""')
    is_no_event = fields.keys() <= recognise.BULK_ACTIONS
    return raw if is_named or is_no_event else msgspec.json.encode({**fields, "app": app})
