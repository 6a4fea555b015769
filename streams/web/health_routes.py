"""The routes that monitors call."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from aiohttp import web

from models.events import NO_TIME
from streams.errors import GoalstreamError
from streams.serving.insights import Insights
from streams.stages.status import Status, summary
from streams.stages.topology import TaskId
from streams.wall import wall_ms
from streams.web.access import Access, RefusedError
from streams.web.metrics import Metrics, Snapshot
from streams.web.replies import as_json

Lags = Callable[[Mapping[TaskId, Status]], Awaitable[dict[TaskId, int]]]


class HealthRoutes:
    def __init__(
        self,
        insights: Insights,
        access: Access,
        metrics: Metrics,
        stall_after_ms: int,
        lags: Lags | None,
        failure: Callable[[], str | None],
    ) -> None:
        """There are `lags` only in front of workers. `failure` says why events cannot be stored, if they cannot."""
        self._insights = insights
        self._access = access
        self._metrics = metrics
        self._stall_after_ms = stall_after_ms
        self._lags = lags
        self._failure = failure
        self._started_ms = wall_ms()

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/livez", _alive), web.get("/healthz", self._health), web.get("/metrics", self._scrape)]

    async def _health(self, request: web.Request) -> web.Response:
        reply: dict[str, object]
        try:
            health = await self._insights.health()
            stalled = self._lags and (health.progress_ms or self._started_ms) < wall_ms() - self._stall_after_ms
            clock = None if health.clock_ms == NO_TIME else health.clock_ms
            reply = {"status": "stalled" if stalled else "ok", "clock": clock, "counts": summary(health.counts)}
            if failure := self._failure():
                reply |= {"status": "failing", "error": failure}
        except GoalstreamError as error:
            reply = {"status": "failing", "error": str(error)}
        key = self._access.key(request)
        shown = reply if key and key.sees_everything() else {"status": reply["status"]}
        return as_json(shown, 200 if reply["status"] == "ok" else 503)

    async def _scrape(self, request: web.Request) -> web.Response:
        if not self._access.require(request, "read").sees_everything():
            raise RefusedError("the metrics cover every app, and this key does not")
        snapshot = Snapshot(wall_ms(), has_kafka=self._lags is not None, takes_events=not self._failure())
        with suppress(GoalstreamError):
            snapshot.health = await self._insights.health()
            if self._lags:
                snapshot.lags = await self._lags(snapshot.health.tasks)
        return web.Response(body=self._metrics.text(snapshot), content_type="text/plain", charset="utf-8")


async def _alive(_: web.Request) -> web.Response:
    """For a load balancer: search is answered even when the pipeline is not healthy."""
    return as_json({"status": "ok"})
