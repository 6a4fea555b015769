"""Runs the API, in front of the embedded pipeline or of the workers."""

import asyncio
import gc
import resource
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Final, NamedTuple

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from models.records import OUTPUTS
from streams.api.access import Access, RefusedError, origin_guard
from streams.api.bodies import BodyReader
from streams.api.embedded_intake import EmbeddedIntake
from streams.api.events import EventReceiver, Intake
from streams.api.metrics import Metrics
from streams.api.pages import page_routes
from streams.api.recorder import Recorder
from streams.api.routes import ROUTES, Api, Call, ErrorReply, Lags, Route, Switch, as_json
from streams.background import WorkThread, in_background
from streams.control.operator import CommandLog, Operator, report_server_mode, set_switch
from streams.embedded import Pipeline, open_store
from streams.errors import BadRecordError, GoalstreamError
from streams.formats import framing, native
from streams.formats.outputs import output_files
from streams.kafka.alerts import forward_alerts
from streams.kafka.clients import open_consumer
from streams.kafka.commands import KafkaCommandLog
from streams.kafka.intake import KafkaIntake
from streams.kafka.producer import open_producer
from streams.kafka.send import lags
from streams.kafka.topics import read_layout
from streams.serving.insights import Insights
from streams.serving.service import LoadShedder, Service
from streams.settings import AlertSettings, KafkaSettings, PipelineSettings, RedisSettings, ServerSettings
from streams.state.migrations import upgrade_redis
from streams.state.redis import RedisStore
from streams.state.redis_reader import RedisReader
from streams.state.schema import EMBEDDED
from streams.state.sqlite import SqliteStore
from streams.state.store import Address
from streams.wall import wall_ms
from streams.webhook import Webhook

_HEADERS_TIMEOUT_S: Final = 75
"""aiohttp has one timer for an idle connection and for unfinished headers. Most proxies give up theirs after 60 s."""
_SWITCH_S: Final = 0.0002
"""How long a busy thread may keep the event loop waiting. A request waits this long after each of its system calls."""

_COMMAND_WAIT_S: Final = 10
# A list is decoded in one step, which nothing can interrupt. Its limit is four times what an impression may hold.
_MAX_BODY_BYTES: Final = {"read": 4_000_000, "admin": 100_000}


class Backend(NamedTuple):
    """The embedded pipeline, or Kafka and Redis."""

    service: Service
    intake: Intake
    commands: CommandLog
    webhook: Webhook | None
    switch: Switch
    lags: Lags | None = None
    failure: Callable[[], str | None] = lambda: None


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
            store = opened_on_thread.enter_context(open_store(folder, self.pipeline))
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

            service = Service(fetch, EMBEDDED, self.pipeline, wall_ms, LoadShedder(None))
            reporting = report_server_mode(self.pipeline.ranking.rerank, intake.put)
            async with in_background(intake.keep_time(), intake.forward_alerts(), reporting):
                yield Backend(service, intake, intake, webhook, intake.switch, failure=lambda: intake.failure)

    @asynccontextmanager
    async def in_front(self, kafka: KafkaSettings, redis: RedisSettings) -> AsyncIterator[Backend]:
        with closing(RedisStore(redis)) as store:
            upgrade_redis(store, self.pipeline)
            layout = read_layout(kafka, store)

        def write_switch(app: str, mode: str) -> None:
            with closing(RedisStore(redis)) as store:
                set_switch(store, app, mode)

        async def switch(app: str, mode: str) -> None:
            await asyncio.to_thread(write_switch, app, mode)

        reader = RedisReader(redis)
        webhook = Webhook.at(self.alerts.webhook)
        service = Service(
            reader.fetch, layout.topology, self.pipeline, wall_ms, LoadShedder(self.settings.read_timeout_ms)
        )
        async with AsyncExitStack() as stack:
            stack.push_async_callback(reader.close)
            await service.sessions_health()  # Connects, so that the first search need not.
            producer = await stack.enter_async_context(open_producer(kafka, recovers=True))
            consumer = await stack.enter_async_context(open_consumer(kafka))
            if webhook:
                await stack.enter_async_context(in_background(forward_alerts(kafka, webhook)))
            intake = KafkaIntake(kafka, self.pipeline, service, producer)
            await stack.enter_async_context(in_background(intake.save_tallies(reader.put)))
            await stack.enter_async_context(in_background(report_server_mode(self.pipeline.ranking.rerank, reader.put)))
            command_log = KafkaCommandLog(producer, kafka, layout.commands_id)
            yield Backend(
                service,
                intake,
                command_log,
                webhook,
                switch,
                partial(lags, consumer, kafka),
                producer.failure,
            )

    def run(
        self,
        backend: AbstractAsyncContextManager[Backend],
        started: Callable[[str], None],
        more_routes: Sequence[web.RouteDef] = (),
    ) -> None:
        """Until SIGTERM or SIGINT. `started` is told the address."""
        server = self.settings
        access = Access(server)

        async def build() -> web.Application:
            made = self._application(await backend.__aenter__(), access)
            made.add_routes(more_routes)
            made.on_cleanup.append(close)
            import_module("scipy.cluster.hierarchy")  # Or the first list that is grouped by text would wait for it.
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

    def _application(self, backend: Backend, access: Access) -> web.Application:
        metrics = Metrics(backend.webhook)
        insights = Insights(backend.service)
        recorder = Recorder(backend.intake, self.pipeline.clock.future_after_ms, metrics.registry)
        api = Api(
            backend.service,
            insights,
            Operator(backend.commands, insights, self.pipeline.clock.future_after_ms, _COMMAND_WAIT_S),
            EventReceiver(backend.intake, self.pipeline.formats),
            recorder,
            self.pipeline.session,
            self.pipeline.goals.min_query_sessions,
            access,
            metrics,
            self.alerts.stall_after_ms,
            backend.lags,
            backend.failure,
            wall_ms(),
            backend.switch,
        )
        event_paths = [route.path for route in ROUTES if route.right == "send"]
        guard = origin_guard(self.settings.allow_origin, access.has_keys, event_paths)
        # `BodyReader` decompresses a body, once the key has been checked.
        middlewares = [metrics.timed, _connection_limit(), guard, _errors_as_json]
        made = web.Application(middlewares=middlewares, handler_args={"auto_decompress": False})
        readers = {right: BodyReader(limit) for right, limit in _MAX_BODY_BYTES.items()}
        for route in ROUTES:
            add = made.router.add_get if route.method == "GET" else made.router.add_post
            add(route.path, _handler(route, api, readers.get(route.right or "")))
        made.add_routes(page_routes())
        made.cleanup_ctx.append(lambda _: recorder.running())
        return made


def _handler(route: Route, api: Api, bodies: BodyReader | None) -> Handler:
    """Checks the key before anything else, then reads the body and the parameter, and calls the route."""
    decoder = msgspec.json.Decoder(route.body, strict=route.right == "admin") if route.body and bodies else None

    async def handle(request: web.Request) -> web.StreamResponse:
        key = api.access.require(request, route.right)
        body = None
        if decoder and bodies:
            async with bodies.read(request) as raw:
                body = native.decode(decoder, framing.as_utf8(raw))
        parameter = route.parameter and request.match_info.get(route.parameter, request.query.get(route.parameter))
        if parameter is None:
            raise BadRecordError(f"the `{route.parameter}` parameter is missing")
        reply = await route.handle(api, Call(request, key, body, parameter))
        return reply if isinstance(reply, web.StreamResponse) else as_json(reply)

    return handle


def _connection_limit() -> Middleware:
    """Takes all the files that the system allows. Once most are open, no further connection is kept alive."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # macOS reports no limit, and then refuses that.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    kept_alive = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4

    @web.middleware
    async def limit(request: web.Request, handler: Handler) -> web.StreamResponse:
        reply = await handler(request)
        # The system gives out the lowest free number, so that many files were open when this connection came.
        if (connection := request.get_extra_info("socket")) and connection.fileno() > kept_alive:
            reply.force_close()
        return reply

    return limit


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except BadRecordError as error:
        return _error(error, 413 if error.kind == "too_large" else 400)
    except RefusedError as error:
        return _error(error, error.status, {"WWW-Authenticate": "Bearer"} if error.status in (401, 403) else {})
    except GoalstreamError as error:
        return _error(error, 503, {"Retry-After": "1"})
    except web.HTTPClientError as error:
        return _error(f"{error.reason}: {request.method} {request.rel_url.raw_path}", error.status)


def _error(cause: object, status: int, headers: dict[str, str] | None = None) -> web.Response:
    reply = as_json(ErrorReply(str(cause)), status)
    reply.headers.update(headers or {})
    if status == 408:
        reply.force_close()
    return reply
