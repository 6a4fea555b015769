"""The Faust worker: one agent a stage."""

import asyncio
import signal
import tempfile
from collections.abc import AsyncIterable, Awaitable
from contextlib import closing, suppress
from typing import Any, Final, cast

import faust
from aiokafka.errors import IllegalStateError, KafkaError
from faust.types import TP

from streams.encoders.library import Encoders
from streams.errors import GoalstreamError
from streams.formats.times import time_ms
from streams.kafka import slices
from streams.kafka.assignment import Assignment
from streams.kafka.producer import Producer, open_producer
from streams.kafka.ticker import TICK_S, Ticker
from streams.kafka.topics import read_topology
from streams.settings import KafkaSettings, PipelineSettings, RedisSettings, WorkerSettings
from streams.stages.task import Wiring
from streams.stages.topology import STAGES, Topology
from streams.stores.redis import RedisStore

_STOP_TIMEOUT_S: Final = 15


def run_worker(kafka: KafkaSettings, redis: RedisSettings, worker: WorkerSettings, settings: PipelineSettings) -> None:
    """Runs until SIGTERM or SIGINT. On any failure it raises, for a supervisor to start it again."""
    start = worker.start if worker.start in ("earliest", "latest") else time_ms(worker.start, "--start")
    # Before joining the group: a first download must not hold up a rebalance.
    Encoders([*settings.ranking.encoder, *filter(None, [settings.goals.goal_encoder])])
    with closing(RedisStore(redis.redis, redis.redis_prefix or kafka.group, settings.retention.longest_ms)) as store:
        store.ping()
        topology = read_topology(kafka)
        store.check_layout(topology.stateful_partitions(), record=True)
        asyncio.run(_Worker(kafka, worker, settings, topology, store, start).run())


class _Worker:
    def __init__(
        self,
        kafka: KafkaSettings,
        settings: WorkerSettings,
        pipeline: PipelineSettings,
        topology: Topology,
        store: RedisStore,
        start: str | int,
    ) -> None:
        self._kafka = kafka
        self._settings = settings
        self._idle_after_ms = pipeline.clock.idle_after_ms
        self._topology = topology
        self._wiring = Wiring(store, topology, pipeline)
        self._start = start
        self._stopping = asyncio.Event()
        self._failure: Exception | None = None

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        # Faust makes its data folder even though there are no tables to put in it.
        with tempfile.TemporaryDirectory() as scratch:
            async with open_producer(self._kafka) as producer:
                await self._run_app(self._new_app(scratch), producer)
        if self._failure:
            raise self._failure

    def _new_app(self, datadir: str) -> faust.App:
        slices.install()
        session_s = self._settings.takeover_after_ms / 1000
        app = faust.App(
            self._kafka.group,
            broker=[f"kafka://{server}" for server in self._kafka.servers],
            broker_client_id="goalstream",
            broker_session_timeout=session_s,
            broker_heartbeat_interval=min(session_s / 4, 1),
            broker_request_timeout=max(90, session_s),
            datadir=datadir,
            key_serializer="raw",
            value_serializer="raw",
            stream_buffer_maxsize=8,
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

    async def _run_app(self, app: faust.App, producer: Producer) -> None:
        consumer = cast(slices.SliceConsumer, app.consumer)
        assignment = Assignment(consumer, self._wiring, producer, self._kafka, self._start)
        ticker = Ticker(consumer, assignment, self._settings.takeover_after_ms, self._idle_after_ms)

        async def positions(assigned: set[TP]) -> dict[TP, int]:
            return await self._or_stop(assignment.positions(assigned)) or {}

        async def agent(stream: AsyncIterable[slices.Slice]) -> None:
            async for fetched in stream:
                await self._or_stop(assignment.take(fetched))

        consumer.positions = positions
        app.agent(app.topic(*self._topology.inputs), name="route")(agent)
        for stage in STAGES:
            app.agent(app.topic(self._kafka.stage_topic(stage)), name=stage)(agent)
        starting = asyncio.create_task(self._or_stop(app.start()))
        while not self._stopping.is_set():
            if app.crashed:
                self._failure = GoalstreamError(
                    f"the connection to Kafka at {self._kafka.kafka} failed: {app.crash_reason}"
                )
                break
            if not app.rebalancing:
                await self._or_stop(ticker.tick())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), TICK_S)
        self._stopping.set()
        starting.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_TIMEOUT_S):
                for owned in list(assignment.owned.values()):
                    await owned.lock.acquire()  # Lets the slice in hand finish.
                await app.stop()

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
