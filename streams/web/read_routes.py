"""The routes that read what has been learned."""

from typing import Final, TypeVar

import msgspec
from aiohttp import web

from streams.errors import BadRecordError
from streams.formats import framing, native
from streams.serving.history import as_csv
from streams.serving.insights import Insights
from streams.serving.overview import BadlyServedReply
from streams.serving.requests import GROUP_REQUEST, RERANK_REQUEST, GroupRequest, RerankRequest
from streams.serving.service import Service
from streams.web.access import Access
from streams.web.bodies import BodyReader
from streams.web.metrics import Metrics
from streams.web.replies import as_json

R = TypeVar("R", RerankRequest, GroupRequest)
_MAX_BODY_BYTES: Final = 4_000_000
"""A list is decoded in one step, which nothing can interrupt. This is four times what an impression may hold."""


class ReadRoutes:
    def __init__(self, service: Service, access: Access, metrics: Metrics) -> None:
        self._service = service
        self._insights = Insights(service)
        self._access = access
        self._metrics = metrics
        self._bodies = BodyReader(_MAX_BODY_BYTES)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/rerank", self._rerank),
            web.post("/v1/group", self._group),
            web.get("/v1/goals", self._goals),
            web.get("/v1/sessions/{id:.+}", self._session),
            web.get("/v1/ranker", self._ranker),
            web.get("/v1/history", self._history),
            web.get("/v1/history.csv", self._history),
            web.get("/v1/badly-served", self._badly_served),
            web.get("/v1/apps", self._apps),
            web.get("/v1/overview", self._overview),
            web.get("/v1/query", self._query),
            web.get("/v1/inspect", self._inspect),
        ]

    async def _rerank(self, request: web.Request) -> web.Response:
        reply = await self._service.rerank(await self._body(request, RERANK_REQUEST))
        if reply.degraded:
            self._metrics.degraded.labels(request.path).inc()
        return as_json(reply)

    async def _group(self, request: web.Request) -> web.Response:
        reply = await self._service.group(await self._body(request, GROUP_REQUEST))
        if reply.degraded:
            self._metrics.degraded.labels(request.path).inc()
        return as_json(reply)

    async def _goals(self, request: web.Request) -> web.Response:
        return as_json(await self._service.goals(self._app(request), _parameter(request, "query")))

    async def _session(self, request: web.Request) -> web.Response:
        return as_json(await self._service.session(self._app(request), request.match_info["id"]))

    async def _ranker(self, request: web.Request) -> web.Response:
        return as_json(await self._service.ranker(self._app(request)))

    async def _history(self, request: web.Request) -> web.Response:
        reply = await self._insights.history(self._app(request), _parameter(request, "query"))
        if request.path.endswith(".csv"):
            # Spreadsheets need the byte-order mark to read UTF-8.
            return web.Response(body=as_csv(reply).encode("utf-8-sig"), content_type="text/csv", charset="utf-8")
        return as_json(reply)

    async def _badly_served(self, request: web.Request) -> web.Response:
        overview = await self._insights.overview(self._app(request))
        return as_json(BadlyServedReply(overview.app, overview.badly_served))

    async def _apps(self, request: web.Request) -> web.Response:
        key = self._access.require(request, "read")
        return as_json({"apps": sorted(key.apps or (await self._insights.health()).apps)})

    async def _overview(self, request: web.Request) -> web.Response:
        return as_json(await self._insights.overview(self._app(request)))

    async def _query(self, request: web.Request) -> web.Response:
        return as_json(await self._insights.query(self._app(request), _parameter(request, "query")))

    async def _inspect(self, request: web.Request) -> web.Response:
        return as_json(await self._insights.inspect(self._app(request), _parameter(request, "session")))

    def _app(self, request: web.Request) -> str:
        return self._access.require(request, "read").app(request.query.get("app"))

    async def _body(self, request: web.Request, decoder: msgspec.json.Decoder[R]) -> R:
        key = self._access.require(request, "read")
        async with self._bodies.read(request) as raw:
            body = native.decode(decoder, framing.as_utf8(raw))
        body.app = key.app(body.app or request.query.get("app"))
        return body


def _parameter(request: web.Request, name: str) -> str:
    if name not in request.query:
        raise BadRecordError(f"the `{name}` parameter is missing")
    return request.query[name]
