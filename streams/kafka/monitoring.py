"""A worker's own metrics and health check."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Final

from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector, generate_latest

from streams.errors import GoalstreamError
from streams.settings import WorkerSettings
from streams.wall import wall_ms
from streams.webhook import Webhook

_SECONDS: Final = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30, 300)


class WorkerMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._work = Histogram(
            "goalstream_worker_slice_seconds", "Time spent on a slice.", ["stage"], buckets=_SECONDS, registry=registry
        )
        self._delay = Histogram(
            "goalstream_worker_delay_seconds",
            "From the Kafka timestamp of a slice's first record until the slice is done.",
            ["stage"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.lag = Gauge("goalstream_worker_lag_records", "Unread, at the last look.", ["stage"], registry=registry)
        self.tasks = Gauge("goalstream_worker_tasks", "Partitions owned.", registry=registry)

    def observe(self, stage: str, took_s: float, sent_ms: int) -> None:
        self._work.labels(stage).observe(took_s)
        self._delay.labels(stage).observe(max(wall_ms() - sent_ms, 0) / 1000)


@asynccontextmanager
async def serve_health(
    settings: WorkerSettings,
    metrics: WorkerMetrics,
    webhook: Webhook | None,
    progress_ms: Callable[[], int],
    stall_after_ms: int,
) -> AsyncIterator[None]:
    """On the worker's own loop, so that a worker that is stuck does not answer."""

    async def health(_: web.Request) -> web.Response:
        stalled = progress_ms() < wall_ms() - stall_after_ms
        return web.json_response({"status": "stalled" if stalled else "ok"}, status=503 if stalled else 200)

    async def scrape(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(metrics.registry), content_type="text/plain", charset="utf-8")

    if webhook:
        metrics.registry.register(webhook)
    application = web.Application()
    application.add_routes([web.get("/healthz", health), web.get("/metrics", scrape)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    try:
        if settings.health_port:
            try:
                await web.TCPSite(runner, settings.health_host, settings.health_port).start()
            except (OSError, OverflowError) as error:
                raise GoalstreamError(
                    f"cannot listen on {settings.health_host}:{settings.health_port}: {error}"
                ) from None
        yield
    finally:
        await runner.cleanup()
