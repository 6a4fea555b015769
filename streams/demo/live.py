"""The dashboard and a search page, on simulated traffic that keeps coming."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Final

import msgspec
from aiohttp import web

from models.records import Source
from models.simulation.corpus import DEMO_QUERIES
from models.simulation.traffic import DemoTraffic
from streams.api.events import Intake
from streams.api.pages import file_route
from streams.api.routes import as_json
from streams.api.server import Backend, Server
from streams.background import in_background
from streams.demo.report import check_empty
from streams.formats.native import DEFAULT_APP
from streams.kafka.intake import KafkaIntake
from streams.kafka.producer import open_producer
from streams.kafka.topics import read_topics
from streams.serving.insights import Insights
from streams.settings import KafkaSettings, PipelineSettings
from streams.wall import wall_ms

KAFKA_APP: Final = "demo"
_STEP_S: Final = 0.5
_BATCH: Final = 500


def serve_demo(server: Server, data: Path | None, started: Callable[[str], None]) -> None:
    @asynccontextmanager
    async def with_traffic() -> AsyncIterator[Backend]:
        async with server.embedded(data) as backend:
            check_empty((await Insights(backend.service).health()).counts, data)
            traffic = DemoTraffic(wall_ms(), DEFAULT_APP)
            await _catch_up(traffic, backend.intake)
            async with in_background(_keep_sending(traffic, backend.intake)):
                yield backend

    here = Path(__file__).parent
    routes = [file_route("/search", here / "search.html"), file_route("/search.js", here / "search.js")]
    server.run(with_traffic(), started, [*routes, web.get("/search.json", _corpus)])


async def send_demo(kafka: KafkaSettings, settings: PipelineSettings) -> None:
    """Sends simulated traffic until interrupted. It has an app of its own, so that it mixes with nothing real."""
    read_topics(kafka)
    async with open_producer(kafka) as producer:
        await _keep_sending(DemoTraffic(wall_ms(), KAFKA_APP), KafkaIntake(kafka, settings, None, producer))


async def _keep_sending(traffic: DemoTraffic, intake: Intake) -> None:
    while True:
        await _catch_up(traffic, intake)
        await asyncio.sleep(_STEP_S)


async def _catch_up(traffic: DemoTraffic, intake: Intake) -> None:
    records = [(Source("demo"), msgspec.json.encode(event)) for event in traffic.until(wall_ms())]
    for first in range(0, len(records), _BATCH):
        await intake.accept(records[first : first + _BATCH])


async def _corpus(_: web.Request) -> web.Response:
    return as_json(
        {labelled.query: [document.as_result() for document in labelled.documents] for labelled in DEMO_QUERIES}
    )
