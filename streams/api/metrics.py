"""Prometheus metrics. The workers' counts come from the store, so one scrape covers a deployment."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final, get_args

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from models.events import NO_TIME
from models.records import RejectKind
from streams.state.schema import TaskId
from streams.state.status import Health, summary
from streams.webhook import Webhook

_SECONDS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2.5)
# Skipped actions are left out: their names are users' text, and have no bound.
_LABELS: Final = {"rejected_by_kind": "kind", "orphans_by_cause": "cause"}
# A series that first appears at 1 has no rate.
_KNOWN_DETAILS: Final = [f"rejected.{kind}" for kind in get_args(RejectKind)] + ["orphan_clicks.too_late"]


@dataclass
class Snapshot(Collector):
    """What is None could not be read."""

    wall_ms: int
    has_kafka: bool
    takes_events: bool
    health: Health | None = None
    lags: dict[TaskId, int] | None = None

    def collect(self) -> Iterator[Metric]:
        health = self.health
        yield GaugeMetricFamily("goalstream_store_up", "Whether the store answered.", health is not None)
        if health is None:
            return
        for name, value in summary(dict.fromkeys(_KNOWN_DETAILS, 0) | health.counts).items():
            if isinstance(value, int):
                yield CounterMetricFamily(f"goalstream_{name}", "As in /healthz.", value)
            elif isinstance(value, dict) and name in _LABELS:
                family = CounterMetricFamily(f"goalstream_{name}", "As in /healthz.", labels=[_LABELS[name]])
                for label, count in value.items():
                    family.add_metric([label], count)
                yield family
        yield GaugeMetricFamily("goalstream_paused_apps", "Apps whose clicks are not sound.", sum(health.apps.values()))
        if health.clock_ms != NO_TIME:
            delay = (self.wall_ms - health.clock_ms) / 1000
            yield GaugeMetricFamily("goalstream_clock_delay_seconds", "Wall time less the event clock.", delay)
        if self.has_kafka:
            yield from self._of_workers(health)

    def _of_workers(self, health: Health) -> Iterator[Metric]:
        age = (self.wall_ms - health.progress_ms) / 1000
        yield GaugeMetricFamily("goalstream_stall_seconds", "Since the stalest task made progress.", age)
        is_up = self.lags is not None and self.takes_events
        yield GaugeMetricFamily("goalstream_kafka_up", "Whether Kafka answers and takes posted events.", is_up)
        family = GaugeMetricFamily("goalstream_lag_records", "Unread Kafka records.", labels=["stage", "task"])
        for task, lag in (self.lags or {}).items():
            family.add_metric([task.stage, str(task)], lag)
        yield family


class Metrics:
    def __init__(self, webhook: Webhook | None) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        if webhook:
            self.registry.register(webhook)
        self._latency = Histogram(
            "goalstream_request_seconds",
            "Time to answer.",
            ["route", "status"],
            registry=self.registry,
            buckets=_SECONDS,
        )
        self.degraded = Counter(
            "goalstream_degraded", "Replies given without the store.", ["route"], registry=self.registry
        )
        for route in ("/v1/rerank", "/v1/group"):
            self.degraded.labels(route)

    @web.middleware
    async def timed(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        started = time.perf_counter()
        resource = request.match_info.route.resource
        reply = await handler(request)
        self._latency.labels(resource.canonical if resource else "", reply.status).observe(
            time.perf_counter() - started
        )
        return reply

    def text(self, snapshot: Snapshot) -> bytes:
        return generate_latest(self.registry) + generate_latest(snapshot)
