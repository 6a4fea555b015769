"""The routes that take events."""

import secrets
from contextlib import suppress
from typing import Final

import msgspec
from aiohttp import web

from models.events import NEVER
from models.records import Source
from streams.errors import BadRecordError, GoalstreamError
from streams.formats import framing, native, recognise
from streams.settings import FormatSettings
from streams.wall import wall_ms
from streams.web.access import Access, Key, RefusedError
from streams.web.intake import Intake
from streams.web.origins import EVENT_ROUTES
from streams.web.replies import EventsReply, FeedbackReply, Refusal, as_json

MAX_EVENTS_A_REQUEST: Final = 50_000
_WAITING_BYTES: Final = 64_000_000
_BYTES_A_REQUEST: Final = 64_000
"""What a request counts for beyond its body, which bounds their number too."""
_OBJECT: Final = msgspec.json.Decoder(dict[str, msgspec.Raw])


class EventRoutes:
    def __init__(self, intake: Intake, access: Access, formats: FormatSettings) -> None:
        self._intake = intake
        self._access = access
        self._formats = formats
        self._waiting_bytes = 0

    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, self._events) for path in EVENT_ROUTES]

    async def _events(self, request: web.Request) -> web.Response:
        key, started_ms = self._access.require(request, "send"), wall_ms()
        body = await request.read()
        if self._waiting_bytes > _WAITING_BYTES:
            raise GoalstreamError("too many events are waiting to be stored: send these again")
        records, request_id = self._records(request, key, body)
        self._waiting_bytes += len(body) + _BYTES_A_REQUEST
        try:
            rejects = await self._intake.accept(records)
        finally:
            self._waiting_bytes -= len(body) + _BYTES_A_REQUEST
        ours = (reject for reject in rejects if reject.source.request == request_id)
        rejected = sorted((Refusal(r.source.index or 0, r.reason) for r in ours), key=lambda refusal: refusal.index)
        if request.path == "/feedback":
            return as_json(FeedbackReply(len(records) - len(rejected), rejected, wall_ms() - started_ms))
        return as_json(EventsReply(len(records) - len(rejected), rejected))

    def _records(self, request: web.Request, key: Key, sent: bytes) -> tuple[list[tuple[Source, bytes]], str]:
        if not (body := framing.as_utf8(sent)).strip():
            raise BadRecordError("the body is empty: send an event, an array of events or JSON lines")
        app = request.query.get("app") or (key.apps[0] if len(key.apps) == 1 else "")
        client = self._access.client(request) if key.role == "browser" else None
        request_id, records = secrets.token_hex(8), []
        for index, (_, raw) in enumerate(framing.records(body)):
            if index == MAX_EVENTS_A_REQUEST:
                raise BadRecordError(f"the body has over {MAX_EVENTS_A_REQUEST:,} events", "too_large")
            raw = _in_app(raw, app, into_hits="app" in request.query) if app else raw
            authorised = self._authorised_app(raw, key, index)
            records.append((Source(request=request_id, index=index, client=client, app=authorised), raw))
        return records, request_id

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
