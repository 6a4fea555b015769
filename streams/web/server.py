"""Runs the API, in front of the embedded pipeline or of the workers."""

import gc
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final

from aiohttp import web

from models.records import OUTPUTS
from streams.background import WorkThread, in_background
from streams.embedded import Pipeline, open_store
from streams.errors import GoalstreamError
from streams.formats.outputs import output_files
from streams.kafka.alerts import forward_alerts
from streams.kafka.clients import open_consumer
from streams.kafka.intake import KafkaIntake
from streams.kafka.lag import lags
from streams.kafka.orders import KafkaDesk
from streams.kafka.producer import open_producer
from streams.kafka.topics import read_layout
from streams.serving.hurry import Hurry
from streams.serving.service import Service
from streams.settings import AlertSettings, KafkaSettings, PipelineSettings, RedisSettings, ServerSettings
from streams.stages.topology import EMBEDDED
from streams.stores.base import Address
from streams.stores.redis import RedisStore
from streams.stores.redis_reader import RedisReader
from streams.stores.sqlite import SqliteStore
from streams.web.access import Access
from streams.web.api import Backend, application
from streams.web.intake import EmbeddedIntake
from streams.webhook import Webhook

_HEADERS_TIMEOUT_S: Final = 75
"""aiohttp has one timer for an idle connection and for unfinished headers. Most proxies give up theirs after 60 s."""
_SWITCH_S: Final = 0.0002
"""How long a busy thread may keep the event loop waiting. A request waits this long after each of its system calls."""


@dataclass(frozen=True)
class Server:
    pipeline: PipelineSettings
    settings: ServerSettings
    alerts: AlertSettings

    @asynccontextmanager
    async def embedded(self, data: Path | None, out: Path | None = None) -> AsyncIterator[Backend]:
        webhook = Webhook.at(self.alerts.webhook)
        thread = WorkThread("pipeline")
        opened_on_thread = ExitStack()

        def open_pipeline(folder: Path) -> EmbeddedIntake:
            store = opened_on_thread.enter_context(open_store(folder))
            files = opened_on_thread.enter_context(output_files(out, OUTPUTS, append=True))
            return EmbeddedIntake(thread, Pipeline(store, self.pipeline), files, webhook)

        async with AsyncExitStack() as stack:
            # Even a temporary store needs a path, for the second connection.
            folder = data or Path(stack.enter_context(TemporaryDirectory()))
            stack.enter_context(thread)
            stack.push_async_callback(thread.run, opened_on_thread.close)
            intake = await thread.run(open_pipeline, folder)
            # With SQLite's write-ahead log, this connection sees every commit and waits for none.
            reader = stack.enter_context(closing(SqliteStore(folder)))

            async def fetch(addresses: Sequence[Address]) -> list[bytes | None]:
                return reader.fetch(addresses)

            service = Service(fetch, EMBEDDED, self.pipeline, Hurry(None))
            async with in_background(intake.keep_time(), intake.forward_alerts()):
                yield Backend(service, intake, intake, webhook, failure=lambda: intake.failure)

    @asynccontextmanager
    async def in_front(self, kafka: KafkaSettings, redis: RedisSettings) -> AsyncIterator[Backend]:
        with closing(RedisStore(redis, self.pipeline.retention.longest_ms)) as store:
            layout = read_layout(kafka, store)
        reader, webhook = RedisReader(redis), Webhook.at(self.alerts.webhook)
        service = Service(reader.fetch, layout.topology, self.pipeline, Hurry(self.settings.read_timeout_ms))
        async with AsyncExitStack() as stack:
            stack.push_async_callback(reader.close)
            await service.clock_ms()  # Connects, so that the first search need not.
            producer = await stack.enter_async_context(open_producer(kafka, recovers=True))
            consumer = await stack.enter_async_context(open_consumer(kafka))
            if webhook:
                await stack.enter_async_context(in_background(forward_alerts(kafka, webhook)))
            intake = KafkaIntake(kafka, self.pipeline, service, producer)
            desk = KafkaDesk(producer, kafka, layout.orders_id)
            yield Backend(service, intake, desk, webhook, partial(lags, consumer, kafka), producer.failure)

    def run(
        self,
        backend: AbstractAsyncContextManager[Backend],
        started: Callable[[str], None],
        more_routes: Sequence[web.RouteDef] = (),
    ) -> None:
        """Until SIGTERM or SIGINT. `started` is told the address."""
        server, access = self.settings, Access(self.settings)

        async def build() -> web.Application:
            made = application(await backend.__aenter__(), access, self.pipeline, server, self.alerts)
            made.add_routes(more_routes)
            made.on_cleanup.append(close)
            import_module("river.cluster")  # Or the first list that is grouped by text would wait for it.
            # A full collection stops every thread, and most of its time would go on the imported modules.
            gc.freeze()
            return made

        async def close(_: web.Application) -> None:
            await backend.__aexit__(None, None, None)

        def say(_: str) -> None:
            started(f"http://{server.host}:{server.port}")

        sys.setswitchinterval(_SWITCH_S)
        try:
            # No access log: paths and query strings hold session ids and users' queries.
            web.run_app(
                build(),
                host=server.host,
                port=server.port,
                access_log=None,
                print=say,
                shutdown_timeout=10,
                keepalive_timeout=_HEADERS_TIMEOUT_S,
            )
        except (OSError, OverflowError) as error:
            cause = getattr(error, "strerror", None) or error
            raise GoalstreamError(f"cannot listen on {server.host}:{server.port}: {cause}") from None
