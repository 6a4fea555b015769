"""Prometheus metrics. The workers' counts come from the store, so one scrape covers a deployment."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from models.events import NO_TIME
from streams.stages.base import Status, summary

_SECONDS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2.5)
# Skipped actions are left out: their names are users' text, and have no bound.
_LABELS: Final = {"rejected_by_kind": "kind", "orphans_by_cause": "cause"}


@dataclass
class _Pipeline(Collector):
    status: Status | None
    wall_ms: int

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("goalstream_store_up", "Whether the store answered.", self.status is not None)
        if self.status is None:
            return
        for name, value in summary(self.status.counts).items():
            if isinstance(value, int):
                yield CounterMetricFamily(f"goalstream_{name}", "As in /healthz.", value)
            elif isinstance(value, dict) and name in _LABELS:
                family = CounterMetricFamily(f"goalstream_{name}", "As in /healthz.", labels=[_LABELS[name]])
                for label, count in value.items():
                    family.add_metric([label], count)
                yield family
        if self.status.clock_ms != NO_TIME:
            delay = (self.wall_ms - self.status.clock_ms) / 1000
            yield GaugeMetricFamily("goalstream_clock_delay_seconds", "Wall time less the event clock.", delay)
        if self.status.committed_ms:
            age = (self.wall_ms - self.status.committed_ms) / 1000
            yield GaugeMetricFamily("goalstream_commit_age_seconds", "Since the stalest task's last commit.", age)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._latency = Histogram(
            "goalstream_request_seconds",
            "Time to answer.",
            ["route", "status"],
            registry=self._registry,
            buckets=_SECONDS,
        )
        self.degraded = Counter(
            "goalstream_degraded", "Replies given without the store.", ["route"], registry=self._registry
        )

    @web.middleware
    async def timed(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        started, resource = time.perf_counter(), request.match_info.route.resource
        reply = await handler(request)
        self._latency.labels(resource.canonical if resource else "", reply.status).observe(
            time.perf_counter() - started
        )
        return reply

    def text(self, status: Status | None, wall_ms: int) -> bytes:
        return generate_latest(self._registry) + generate_latest(_Pipeline(status, wall_ms))
