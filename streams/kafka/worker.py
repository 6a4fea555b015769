"""The Faust worker: one agent a stage."""

import asyncio
import signal
import sys
import tempfile
from collections.abc import AsyncIterable, Awaitable
from contextlib import AsyncExitStack, closing, suppress
from importlib import import_module
from typing import Any, Final, cast

import faust
from aiokafka.errors import IllegalStateError, KafkaError
from faust.types import TP

from streams.background import in_background
from streams.encoders.library import Encoders
from streams.errors import GoalstreamError
from streams.formats.times import time_ms
from streams.kafka import slices
from streams.kafka.alerts import forward_alerts
from streams.kafka.assignment import Assignment
from streams.kafka.clients import open_consumer
from streams.kafka.continuity import Continuity
from streams.kafka.feeder import Feeder
from streams.kafka.monitoring import WorkerMetrics, serve_health
from streams.kafka.orders import OrderReader
from streams.kafka.producer import Producer, open_producer
from streams.kafka.security import tls_context
from streams.kafka.ticker import TICK_S, Ticker
from streams.kafka.topics import read_layout
from streams.kafka.turns import Turns
from streams.kafka.wire import Wire
from streams.settings import AlertSettings, KafkaSettings, PipelineSettings, RedisSettings, WorkerSettings
from streams.stages.orders import Orders
from streams.stages.task import Wiring
from streams.stages.topology import STAGES
from streams.stores.redis import RedisStore
from streams.wall import wall_ms
from streams.webhook import Webhook

_STOP_TIMEOUT_S: Final = 15
_SWITCH_S: Final = 0.0001
"""How long the thread that learns may keep the others waiting."""


def run_worker(
    kafka: KafkaSettings,
    redis: RedisSettings,
    worker: WorkerSettings,
    alerts: AlertSettings,
    settings: PipelineSettings,
) -> None:
    """Runs until SIGTERM or SIGINT. On any failure it raises, for a supervisor to start it again."""
    start = worker.start if worker.start in ("earliest", "latest") else time_ms(worker.start, "--start")
    # Before joining the group: a first download must not hold up a rebalance.
    Encoders([*settings.ranking.encoder, *filter(None, [settings.goals.goal_encoder])])
    import_module("river.cluster")  # Or a live worker would stall for it at its first goal.
    sys.setswitchinterval(_SWITCH_S)
    with closing(RedisStore(redis, settings.retention.longest_ms, worker.accept_loss)) as store:
        asyncio.run(_Worker(kafka, worker, alerts, settings, store, start).run())


def new_app(kafka: KafkaSettings, takeover_after_ms: int, datadir: str) -> faust.App:
    session_s, context = takeover_after_ms / 1000, tls_context(kafka)
    credentials: Any = context
    if kafka.uses_sasl:
        credentials = faust.SASLCredentials(
            username=kafka.kafka_user,
            password=kafka.kafka_password,
            ssl_context=context,
            mechanism=kafka.kafka_sasl.upper(),
        )
    app = faust.App(
        kafka.group,
        broker=[f"kafka://{server}" for server in kafka.servers],
        broker_client_id="goalstream",
        broker_credentials=credentials,
        broker_session_timeout=session_s,
        broker_heartbeat_interval=min(session_s / 4, 1),
        broker_request_timeout=max(90, session_s),
        datadir=datadir,
        key_serializer="raw",
        value_serializer="raw",
        stream_buffer_maxsize=2,
        stream_recovery_delay=0,
        stream_wait_empty=False,
        table_standby_replicas=0,
        topic_allow_declare=False,
        topic_disable_leader=True,
        web_bind="127.0.0.1",
        web_enabled=False,
        loop=asyncio.get_running_loop(),
    )
    app.finalize()
    return app


class _Worker:
    def __init__(
        self,
        kafka: KafkaSettings,
        settings: WorkerSettings,
        alerts: AlertSettings,
        pipeline: PipelineSettings,
        store: RedisStore,
        start: str | int,
    ) -> None:
        self._kafka = kafka
        self._settings = settings
        self._alerts = alerts
        self._idle_after_ms = pipeline.clock.idle_after_ms
        self._start = start
        layout = read_layout(kafka, store, record=True)
        store.check_sound(layout.epoch)
        self._orders = Orders(kafka.group, layout.orders_id)
        self._wiring = Wiring(store, layout.topology, pipeline, self._orders)
        self._wire = Wire(kafka, layout.epoch)
        self._continuity = Continuity(kafka, layout, store, settings.accept_loss)
        self._metrics = WorkerMetrics()
        self._assignment: Assignment | None = None
        self._started_ms = self._ticked_ms = wall_ms()
        self._stopping = asyncio.Event()
        self._failure: Exception | None = None

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        kafka, webhook = self._kafka, Webhook.at(self._alerts.webhook)
        async with AsyncExitStack() as stack:
            # Faust makes its data folder even though there are no tables to put in it.
            scratch, enter = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_async_context
            await enter(
                serve_health(self._settings, self._metrics, webhook, self._progress_ms, self._alerts.stall_after_ms)
            )
            producer = await enter(open_producer(kafka))
            orders = OrderReader(await enter(open_consumer(kafka)), kafka, self._orders)
            await orders.catch_up()
            beside = [orders.follow(), self._continuity.watch(), *([forward_alerts(kafka, webhook)] if webhook else ())]
            await enter(in_background(*map(self._or_stop, beside)))
            slices.install()
            await self._run_app(new_app(kafka, self._settings.takeover_after_ms, scratch), producer)
        if self._failure:
            raise self._failure

    def _progress_ms(self) -> int:
        owned = self._assignment.owned.values() if self._assignment else ()
        return max(min([self._ticked_ms, *(one.task.stage.status.progress_ms for one in owned)]), self._started_ms)

    async def _run_app(self, app: faust.App, producer: Producer) -> None:
        consumer, metrics = cast(slices.SliceConsumer, app.consumer), self._metrics
        assignment = Assignment(consumer, self._wiring, producer, self._wire, self._continuity, self._start)
        feeder = Feeder(consumer, assignment, self._continuity, metrics)
        ticker = Ticker(
            consumer,
            assignment,
            feeder,
            self._continuity,
            metrics,
            self._settings.takeover_after_ms,
            self._idle_after_ms,
        )

        async def positions(assigned: set[TP]) -> dict[TP, int]:
            return await self._or_stop(assignment.positions(assigned)) or {}

        def add_agent(stage: str, *topics: str) -> None:
            consumer.turns.stage_of |= dict.fromkeys(topics, stage)

            @app.agent(app.topic(*topics), name=stage)
            async def agent(stream: AsyncIterable[list[slices.Slice]]) -> None:
                async for fetched in stream:
                    await self._or_stop(feeder.take(stage, fetched))

        self._assignment = assignment
        consumer.positions, consumer.turns, consumer.leaders = positions, Turns(), ticker.leaders
        add_agent("route", *self._wiring.topology.inputs)
        for stage in STAGES:
            add_agent(stage, self._kafka.stage_topic(stage))
        starting = asyncio.create_task(self._or_stop(app.start()))
        while not self._stopping.is_set():
            if app.crashed:
                reason = f"the connection to Kafka at {self._kafka.kafka} failed: {app.crash_reason}"
                self._failure = GoalstreamError(reason)
                break
            if not app.rebalancing:
                await self._or_stop(ticker.tick())
                self._ticked_ms = wall_ms()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), TICK_S)
        self._stopping.set()
        starting.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_TIMEOUT_S):
                await self._drain(assignment)
                await app.stop()

    async def _drain(self, assignment: Assignment) -> None:
        for partition in list(assignment.owned):
            async with assignment.working_on(partition) as owned:  # Lets the slice in hand finish.
                if owned and not self._failure:
                    await owned.flush()

    async def _or_stop(self, work: Awaitable[Any]) -> Any:
        """Faust restarts an agent that raises, and skips its event. With state in memory, only stopping is safe."""
        if self._stopping.is_set():
            cast(Any, work).close()
            return None
        try:
            return await work
        except (KafkaError, IllegalStateError) as error:
            self._failure = self._failure or GoalstreamError(f"Kafka at {self._kafka.kafka} failed a request: {error}")
        except Exception as error:
            self._failure = self._failure or error
        self._stopping.set()
        return None
