"""The HTTP routes."""

import secrets
from importlib.resources import files
from typing import Final, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from models.events import NO_TIME
from models.records import Source
from streams.errors import BadRecordError, GoalstreamError
from streams.formats import framing, native
from streams.serving.history import as_csv
from streams.serving.requests import GROUP_REQUEST, RERANK_REQUEST, GroupRequest, RerankRequest
from streams.serving.service import Service
from streams.settings import ServerSettings
from streams.stages.base import summary
from streams.wall import wall_ms
from streams.web.intake import Intake
from streams.web.metrics import Metrics
from streams.web.origins import EVENT_ROUTES, origin_guard
from streams.web.replies import EventsReply, FeedbackReply, Refusal
from streams.web.schemas import SCHEMAS, json_schema, openapi

MAX_REQUEST_BYTES: Final = 16_000_000
MAX_EVENTS_A_REQUEST: Final = 50_000
_OBJECT: Final = msgspec.json.Decoder(dict[str, msgspec.Raw])

R = TypeVar("R", RerankRequest, GroupRequest)


class Api:
    def __init__(self, service: Service, intake: Intake, settings: ServerSettings) -> None:
        self._settings = settings
        self._service = service
        self._intake = intake
        self._metrics = Metrics()

    def application(self) -> web.Application:
        application = web.Application(
            middlewares=[self._metrics.timed, origin_guard(self._settings.allow_origin), _errors_as_json],
            client_max_size=MAX_REQUEST_BYTES,
        )
        application.add_routes(
            [
                *(web.post(path, self._events) for path in EVENT_ROUTES),
                web.post("/v1/rerank", self._rerank),
                web.post("/v1/group", self._group),
                web.get("/v1/goals", self._goals),
                web.get("/v1/sessions/{id:.+}", self._session),
                web.get("/v1/ranker", self._ranker),
                web.get("/v1/history", self._history),
                web.get("/v1/history.csv", self._history),
                web.get("/metrics", self._scrape),
                web.get("/healthz", self._health),
                web.get("/goalstream.js", _script),
                web.get("/openapi.json", _description),
                web.get("/schemas/{name}.json", _description),
            ]
        )
        return application

    async def _events(self, request: web.Request) -> web.Response:
        started_ms = wall_ms()
        body, app = framing.as_utf8(await request.read()), request.query.get("app")
        if not body.strip():
            raise BadRecordError("the body is empty: send an event, an array of events or JSON lines")
        request_id, records = secrets.token_hex(8), []
        for index, (_, raw) in enumerate(framing.records(body)):
            if index == MAX_EVENTS_A_REQUEST:
                raise BadRecordError(f"the body has over {MAX_EVENTS_A_REQUEST:,} events", "too_large")
            records.append((Source(request=request_id, index=index), _in_app(raw, app) if app else raw))
        rejects = sorted(await self._intake.accept(records), key=lambda reject: reject.source.index or 0)
        rejected = [
            Refusal(reject.source.index or 0, reject.reason)
            for reject in rejects
            if reject.source.request == request_id
        ]
        if request.path == "/feedback":
            return _json(FeedbackReply(len(records) - len(rejected), rejected, wall_ms() - started_ms))
        return _json(EventsReply(len(records) - len(rejected), rejected))

    async def _rerank(self, request: web.Request) -> web.Response:
        reply = await self._service.rerank(await _body(request, RERANK_REQUEST))
        self._metrics.degraded.labels(request.path).inc(reply.degraded)
        return _json(reply)

    async def _group(self, request: web.Request) -> web.Response:
        reply = await self._service.group(await _body(request, GROUP_REQUEST))
        self._metrics.degraded.labels(request.path).inc(reply.degraded)
        return _json(reply)

    async def _goals(self, request: web.Request) -> web.Response:
        return _json(await self._service.goals(*_app_and_query(request)))

    async def _history(self, request: web.Request) -> web.Response:
        reply = await self._service.history(*_app_and_query(request))
        if request.path.endswith(".csv"):
            # Spreadsheets need the byte-order mark to read UTF-8.
            return web.Response(body=as_csv(reply).encode("utf-8-sig"), content_type="text/csv", charset="utf-8")
        return _json(reply)

    async def _scrape(self, _: web.Request) -> web.Response:
        try:
            status = await self._service.status()
        except GoalstreamError:
            status = None
        return web.Response(body=self._metrics.text(status, wall_ms()), content_type="text/plain", charset="utf-8")

    async def _session(self, request: web.Request) -> web.Response:
        return _json(await self._service.session(native.app_of(request.query.get("app")), request.match_info["id"]))

    async def _ranker(self, request: web.Request) -> web.Response:
        return _json(await self._service.ranker(native.app_of(request.query.get("app"))))

    async def _health(self, _: web.Request) -> web.Response:
        status = await self._service.status()
        clock = None if status.clock_ms == NO_TIME else status.clock_ms
        stalled = 0 < status.committed_ms < wall_ms() - self._settings.stall_after_ms
        health = {"status": "stalled" if stalled else "ok", "clock": clock, "counts": summary(status.counts)}
        return _json(health, 503 if stalled else 200)


async def _script(_: web.Request) -> web.Response:
    source = files(__package__).joinpath("goalstream.js").read_bytes()
    return web.Response(body=source, content_type="text/javascript", headers={"Cache-Control": "max-age=3600"})


async def _description(request: web.Request) -> web.Response:
    name = request.match_info.get("name")
    if name and name not in SCHEMAS:
        raise web.HTTPNotFound
    return _json(json_schema(name) if name else openapi())


async def _body(request: web.Request, decoder: msgspec.json.Decoder[R]) -> R:
    body = native.decode(decoder, framing.as_utf8(await request.read()))
    body.app = body.app or request.query.get("app")
    return body


def _app_and_query(request: web.Request) -> tuple[str, str]:
    if "query" not in request.query:
        raise BadRecordError("the `query` parameter is missing")
    return native.app_of(request.query.get("app")), request.query["query"]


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
