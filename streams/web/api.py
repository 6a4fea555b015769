"""The HTTP routes."""

import secrets
from typing import Final, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from models.events import NO_TIME
from models.records import Source
from streams.errors import BadRecordError, GoalstreamError
from streams.formats import framing, native
from streams.serving.requests import GROUP_REQUEST, RERANK_REQUEST, GroupRequest, RerankRequest
from streams.serving.service import Service
from streams.stages.base import summary
from streams.web.intake import Intake

MAX_REQUEST_BYTES: Final = 16_000_000
MAX_EVENTS_A_REQUEST: Final = 50_000
_OBJECT: Final = msgspec.json.Decoder(dict[str, msgspec.Raw])

R = TypeVar("R", RerankRequest, GroupRequest)


class Api:
    def __init__(self, service: Service, intake: Intake) -> None:
        self._service = service
        self._intake = intake

    def application(self) -> web.Application:
        application = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_REQUEST_BYTES)
        application.add_routes(
            [
                web.post("/v1/events", self._events),
                web.post("/v1/rerank", self._rerank),
                web.post("/v1/group", self._group),
                web.get("/v1/goals", self._goals),
                web.get("/v1/sessions/{id:.+}", self._session),
                web.get("/v1/ranker", self._ranker),
                web.get("/healthz", self._health),
            ]
        )
        return application

    async def _events(self, request: web.Request) -> web.Response:
        body, app = framing.as_utf8(await request.read()), request.query.get("app")
        if not body.strip():
            raise BadRecordError("the body is empty: send an event, an array of events or JSON lines")
        request_id, records = secrets.token_hex(8), []
        for index, (_, raw) in enumerate(framing.records(body)):
            if index == MAX_EVENTS_A_REQUEST:
                raise BadRecordError(f"the body has over {MAX_EVENTS_A_REQUEST:,} events", "too_large")
            records.append((Source(request=request_id, index=index), _in_app(raw, app) if app else raw))
        rejects = sorted(await self._intake.accept(records), key=lambda reject: reject.source.index or 0)
        rejected = [{"index": reject.source.index, "reason": reject.reason} for reject in rejects]
        return _json({"accepted": len(records) - len(rejected), "rejected": rejected})

    async def _rerank(self, request: web.Request) -> web.Response:
        return _json(await self._service.rerank(await _body(request, RERANK_REQUEST)))

    async def _group(self, request: web.Request) -> web.Response:
        return _json(await self._service.group(await _body(request, GROUP_REQUEST)))

    async def _goals(self, request: web.Request) -> web.Response:
        if "query" not in request.query:
            raise BadRecordError("the `query` parameter is missing")
        return _json(await self._service.goals(native.app_of(request.query.get("app")), request.query["query"]))

    async def _session(self, request: web.Request) -> web.Response:
        return _json(await self._service.session(native.app_of(request.query.get("app")), request.match_info["id"]))

    async def _ranker(self, request: web.Request) -> web.Response:
        return _json(await self._service.ranker(native.app_of(request.query.get("app"))))

    async def _health(self, _: web.Request) -> web.Response:
        status = await self._service.status()
        clock = None if status.clock_ms == NO_TIME else status.clock_ms
        return _json({"status": "ok", "clock": clock, "counts": summary(status.counts)})


async def _body(request: web.Request, decoder: msgspec.json.Decoder[R]) -> R:
    body = native.decode(decoder, framing.as_utf8(await request.read()))
    body.app = body.app or request.query.get("app")
    return body


def _in_app(raw: bytes, app: str) -> bytes:
    """The request's `app` applies to each event that names none."""
    try:
        fields = native.decode(_OBJECT, raw)
    except BadRecordError:
        return raw
    named = bytes(fields.get("app", b"null")) not in (b"null", b'""')
    return raw if named else msgspec.json.encode({**fields, "app": app})


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except BadRecordError as error:
        return _json({"error": str(error)}, 413 if error.kind == "too_large" else 400)
    except GoalstreamError as error:
        return _json({"error": str(error)}, 503)
    except web.HTTPRequestEntityTooLarge:
        return _json({"error": f"the body has over {MAX_REQUEST_BYTES:,} bytes"}, 413)
    except web.HTTPClientError as error:
        return _json({"error": f"{error.reason}: {request.method} {request.rel_url.raw_path}"}, error.status)


def _json(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")
