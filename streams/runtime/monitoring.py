"""A worker's own metrics and health check."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Final, NamedTuple

from aiohttp import web
from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from streams.errors import GoalstreamError
from streams.settings import WorkerSettings
from streams.wall import wall_ms
from streams.webhook import Webhook

_SECONDS: Final = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30, 300)
_UNSUMMED: Final = ("process_start_time_seconds", "process_max_fds")


class ProcessReport(NamedTuple):
    """How one process of a worker is doing."""

    progress_ms: int
    """Of its stalest task. It is 0 until the process has joined its group and claimed its partitions."""
    tasks: int
    metrics: list[Metric]


class WorkerMetrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._work = Histogram(
            "goalstream_worker_slice_seconds", "Time spent on a batch.", ["stage"], buckets=_SECONDS, registry=registry
        )
        self._delay = Histogram(
            "goalstream_worker_delay_seconds",
            "From the Kafka timestamp of a batch's first record until the batch is done.",
            ["stage"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._lag = Gauge("goalstream_worker_lag_records", "Unread, at the last look.", ["stage"], registry=registry)
        self._tasks = Gauge("goalstream_worker_tasks", "Partitions owned.", registry=registry)
        ProcessCollector(registry=registry)

    def observe(self, stage: str, took_s: float, sent_ms: int) -> None:
        self._work.labels(stage).observe(took_s)
        self._delay.labels(stage).observe(max(wall_ms() - sent_ms, 0) / 1000)

    def note_lags(self, lags: Mapping[str, int], tasks: int) -> None:
        self._tasks.set(tasks)
        self._lag.clear()
        for stage, lag in lags.items():
            self._lag.labels(stage).set(lag)

    def collect(self) -> list[Metric]:
        return list(self._registry.collect())


class _Merged(Collector):
    """The metrics of a worker's processes as one worker's: a series that both have, such as memory, is their sum."""

    def __init__(self, reports: Callable[[], list[ProcessReport]]) -> None:
        self._reports = reports

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        values: defaultdict[str, dict[tuple[str, tuple[tuple[str, str], ...]], float]] = defaultdict(dict)
        for family in (family for report in self._reports() for family in report.metrics):
            families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            for sample in family.samples:
                series = sample.name, tuple(sample.labels.items())
                earlier = values[family.name].get(series, 0)
                values[family.name][series] = (
                    (earlier or sample.value) if family.name in _UNSUMMED else earlier + sample.value
                )
        for name, family in families.items():
            for (sample_name, labels), value in values[name].items():
                family.add_sample(sample_name, dict(labels), value)
            yield family


@asynccontextmanager
async def serve_health(
    settings: WorkerSettings, reports: Callable[[], list[ProcessReport]], webhook: Webhook | None, stall_after_ms: int
) -> AsyncIterator[None]:
    """It runs on the worker's own loop, so that a worker that is stuck does not answer."""
    registry = CollectorRegistry()
    registry.register(_Merged(reports))
    if webhook:
        registry.register(webhook)

    async def health(_: web.Request) -> web.Response:
        progress_ms = min(report.progress_ms for report in reports())
        if progress_ms >= wall_ms() - stall_after_ms:
            return web.json_response({"status": "ok"})
        return web.json_response({"status": "stalled" if progress_ms else "starting"}, status=503)

    async def scrape(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(registry), content_type="text/plain", charset="utf-8")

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
