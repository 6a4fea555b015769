"""Runs the API, in front of the embedded pipeline or of the workers."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from pathlib import Path

from aiohttp import web

from models.records import OUTPUTS
from streams.embedded import Pipeline, open_store
from streams.errors import GoalstreamError
from streams.formats.outputs import output_files
from streams.kafka.intake import KafkaIntake
from streams.kafka.producer import open_producer
from streams.kafka.topics import read_topology
from streams.serving.service import Service
from streams.settings import KafkaSettings, PipelineSettings, RedisSettings, ServerSettings
from streams.stores.redis import RedisReader, RedisStore
from streams.web.api import Api
from streams.web.intake import EmbeddedIntake


def serve_embedded(
    data: Path, out: Path | None, settings: PipelineSettings, server: ServerSettings, say: Callable[[str], None]
) -> None:
    with open_store(data) as store, output_files(out, OUTPUTS, append=True) as files:
        pipeline = Pipeline(store, settings)
        intake = EmbeddedIntake(pipeline, files)

        async def keep_time(_: web.Application) -> AsyncIterator[None]:
            ticking = asyncio.create_task(intake.keep_time())
            yield
            ticking.cancel()

        application = Api(pipeline.service, intake, server).application()
        application.cleanup_ctx.append(keep_time)
        _run(application, server, say)


def serve_kafka(
    kafka: KafkaSettings,
    redis: RedisSettings,
    settings: PipelineSettings,
    server: ServerSettings,
    say: Callable[[str], None],
) -> None:
    prefix = redis.redis_prefix or kafka.group
    with closing(RedisStore(redis.redis, prefix, settings.retention.longest_ms)) as store:
        store.ping()
        topology = read_topology(kafka)
        store.check_layout(topology.stateful_partitions(), record=False)
    reader = RedisReader(redis.redis, prefix, server.read_timeout_ms)
    service = Service(reader.fetch, topology, settings)
    intake = KafkaIntake(kafka, settings, service)

    async def connect(_: web.Application) -> AsyncIterator[None]:
        async with open_producer(kafka) as intake.producer:
            yield
        await reader.close()

    application = Api(service, intake, server).application()
    application.cleanup_ctx.append(connect)
    _run(application, server, say)


def _run(application: web.Application, server: ServerSettings, say: Callable[[str], None]) -> None:
    def started(_: str) -> None:
        say(f"Serving on http://{server.host}:{server.port} (Ctrl+C stops)")

    try:
        # No access log: paths and query strings hold session ids and users' queries.
        web.run_app(
            application, host=server.host, port=server.port, access_log=None, print=started, shutdown_timeout=10
        )
    except (OSError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or error
        raise GoalstreamError(f"cannot listen on {server.host}:{server.port}: {cause}") from None
