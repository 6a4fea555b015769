"""`goalstream worker`: the live process and the learning process, each a Faust app, and what stops them."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, Final, cast

import faust
import greenback
import uvloop
from aiokafka.errors import IllegalStateError, KafkaError
from faust.types import TP

from streams.agents import add_learning_agents, add_live_agents
from streams.background import in_background
from streams.encoders.library import Encoders
from streams.errors import GoalstreamError, UnreachableError
from streams.formats.binary import SchemaRegistry
from streams.formats.native import INPUTS
from streams.formats.times import time_ms
from streams.kafka.alerts import forward_alerts
from streams.kafka.clients import open_consumer
from streams.kafka.commands import CommandReader
from streams.kafka.messages import Message
from streams.kafka.producer import open_producer
from streams.kafka.topics import Layout, read_layout
from streams.runtime import round_trips
from streams.runtime.agreement import SettingsAgreement
from streams.runtime.assignment import Assignment
from streams.runtime.data_loss import DataLossGuard
from streams.runtime.envelopes import EnvelopeCodec
from streams.runtime.faust_consumer import BatchConsumer, new_app, use_batch_consumer
from streams.runtime.monitoring import ProcessReport, WorkerMetrics, serve_health
from streams.runtime.punctuator import PUNCTUATE_EVERY_S, Punctuator
from streams.runtime.task_runner import Batch, RunnerContext, TaskRunner
from streams.settings import AlertSettings, KafkaSettings, PipelineSettings, RedisSettings, WorkerSettings
from streams.stages.base import TaskFactory, describe_fault
from streams.stages.texts import drop_used_texts
from streams.state.commands import Commands
from streams.state.migrations import upgrade_redis
from streams.state.redis import RedisStore
from streams.state.schema import STAGES
from streams.wall import wall_ms
from streams.webhook import Webhook

_STOP_TIMEOUT_S: Final = 12
_EXIT_AFTER_S: Final = 20
_KAFKA_PATIENCE_S: Final = 90
_REPORT_EVERY_S: Final = 1
_DROP_TEXTS_EVERY_S: Final = 5
# This was tuned on `python -m benchmarks freshness`. A longer turn saves CPU, and delays a click by as much.
_LIVE_FETCH_EVERY_S: Final = 0.04
# No search waits for learning, so it takes larger batches, and gives way when the cores are busy.
_LEARNING_FETCH_EVERY_S: Final = 0.25
_LEARNING_NICENESS: Final = 5

log: Final = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerConfig:
    kafka: KafkaSettings
    redis: RedisSettings
    worker: WorkerSettings
    alerts: AlertSettings
    pipeline: PipelineSettings


def run_worker(config: WorkerConfig) -> None:
    """Runs until SIGTERM or SIGINT. If either process fails it raises, for a supervisor to start both again."""
    owner = f"{socket.gethostname()}:{os.getpid()}"
    if config.worker.role != "both":
        _Process(config, config.worker.role, owner).run()
        return
    with _learning_process(config, owner) as learning:
        _Process(config, "live", owner, child=learning).run()


@contextmanager
def _learning_process(config: WorkerConfig, owner: str) -> Iterator[Connection]:
    """Gives a pipe to the child. Each process takes the pipe's closing to mean that the other has ended."""
    to_child, to_parent = multiprocessing.Pipe()
    # The live process answers for both, on the health port and to the webhook.
    config = replace(config, worker=replace(config.worker, health_port=0), alerts=replace(config.alerts, webhook=""))

    def learn() -> None:
        to_child.close()
        os.nice(_LEARNING_NICENESS)
        try:
            _Process(config, "learning", owner, parent=to_parent).run()
        except Exception as error:
            with suppress(OSError):
                to_parent.send(_described(error))

    # Forking now, before there is any thread or connection, shares the imported libraries' memory.
    child = multiprocessing.get_context("fork").Process(target=learn)
    child.start()
    to_parent.close()
    try:
        yield to_child
    finally:
        to_child.close()
        child.terminate()
        child.join(_EXIT_AFTER_S)
        child.kill()


class _Process:
    """One half of a worker."""

    def __init__(
        self,
        config: WorkerConfig,
        role: str,
        owner: str,
        child: Connection | None = None,
        parent: Connection | None = None,
    ) -> None:
        self._config = config
        self._is_live = role == "live"
        self._owner = owner
        self._child = child
        self._parent = parent
        start = config.worker.start
        self._start = start if start in ("earliest", "latest") else time_ms(start, "--start")
        self._metrics = WorkerMetrics()
        self._runners: dict[TP, TaskRunner] = {}
        self._joined_ms = 0
        self._punctuated_ms = 0
        self._waiting_since_ms: int | None = wall_ms()
        """Since when this process has been waiting for Kafka, if it is."""
        self._child_report = ProcessReport(0, 0, [])
        self._logged_partitions = 0
        registry = config.kafka.schema_registry
        self._registry = SchemaRegistry(registry) if registry and self._is_live else None
        self._stopping = asyncio.Event()
        self._failure: Exception | None = None

    def run(self) -> None:
        config = self._config
        pipeline = config.pipeline
        # These come before joining the group, so that a first download or import cannot hold up a rebalance.
        Encoders([*pipeline.ranking.encoder, *filter(None, [pipeline.goals.goal_encoder])])
        if not self._is_live:
            import_module("river.cluster")
        store = RedisStore(config.redis, config.worker.accept_loss)
        with ThreadPoolExecutor(1, "redis") as redis_thread, closing(store):
            upgrade_redis(store, pipeline, is_worker=True)
            layout = read_layout(config.kafka, store, record=True)
            store.check_sound(layout.epoch)
            # The stages read the store from plain functions. greenback suspends such a function while a thread
            # waits for Redis, so the event loop runs on. That thread sees only the request and its reply.
            store.run = lambda request: greenback.await_(asyncio.wrap_future(redis_thread.submit(request)))
            # `asyncio.run` would wait for ever for agents that Faust has failed to stop, because it restarts them.
            loop = uvloop.new_event_loop()
            asyncio.set_event_loop(loop)
            loop.run_until_complete(self._run(store, layout))
        if self._failure:
            raise self._failure

    async def _run(self, store: RedisStore, layout: Layout) -> None:
        await greenback.ensure_portal()
        config = self._config
        kafka = config.kafka
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop)
        webhook = Webhook.at(config.alerts.webhook)
        commands = Commands(kafka.group, layout.commands_id)
        guard = DataLossGuard(kafka, layout, store, config.worker.accept_loss)
        agreement = SettingsAgreement(store, config.pipeline, kafka)
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context

            async def beside(work: Coroutine[Any, Any, None]) -> None:
                await enter(in_background(self._or_stop(work)))

            await enter(serve_health(config.worker, self._reports, webhook, config.alerts.stall_after_ms))
            await agreement.join(config.worker.change_settings)
            await beside(agreement.keep())
            await beside(self._watch_kafka())
            await beside(self._follow_other_process())
            producer = await enter(open_producer(kafka))
            reader = CommandReader(await enter(open_consumer(kafka)), kafka, commands)
            await reader.catch_up()
            await beside(reader.follow())
            await beside(guard.watch())
            if not self._is_live:
                await beside(self._drop_used_texts(store, layout))
            if webhook:
                await beside(forward_alerts(kafka, webhook))

            async def send(messages: Sequence[Message]) -> None:
                if messages:
                    await producer.deliver(messages, _KAFKA_PATIENCE_S)

            use_batch_consumer()
            # Faust makes its data folder even though there are no tables to put in it.
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            group = kafka.group if self._is_live else f"{kafka.group}-learning"
            app = new_app(kafka, group, config.worker.takeover_after_ms, scratch)
            factory = TaskFactory(store, layout.topology, config.pipeline, commands)
            context = RunnerContext(EnvelopeCodec(kafka, layout.epoch), send, asyncio.Lock(), self._registry)
            consumer = cast(BatchConsumer, app.consumer)
            assignment = Assignment(consumer, kafka, factory, context, guard, self._start, self._owner)
            await self._run_app(app, consumer, assignment, guard, layout.topology.sessions)

    async def _run_app(
        self, app: faust.App, consumer: BatchConsumer, assignment: Assignment, guard: DataLossGuard, partitions: int
    ) -> None:
        config = self._config
        kafka = config.kafka
        takeover_ms = config.worker.takeover_after_ms
        idle_after_ms = config.pipeline.clock.idle_after_ms
        punctuator = Punctuator(consumer, assignment, guard, self._metrics, takeover_ms, idle_after_ms, partitions)
        self._runners = assignment.runners

        async def positions(assigned: set[TP]) -> dict[TP, int]:
            return await self._or_stop(assignment.positions(assigned)) or {}

        @asynccontextmanager
        async def turn(batches: list[Batch]) -> AsyncIterator[list[tuple[TaskRunner, Batch]]]:
            started_s = time.perf_counter()
            await greenback.ensure_portal()
            work = []
            with self._stopping_on_error():
                async with assignment.locked(() if self._stopping.is_set() else (b.partition for b in batches)) as held:
                    for batch in batches:
                        # The context manager must yield, so a failure here leaves the work empty.
                        with self._stopping_on_error():
                            if (runner := held.get(batch.partition)) and await assignment.follows_on(batch, runner):
                                work.append((runner, batch))
                    yield work
            consumer.finished()
            stage = consumer.stage_of[batches[0].partition.topic]
            self._metrics.observe(stage, time.perf_counter() - started_s, batches[0].sent_ms)

        consumer.stage_of = {kafka.stage_topic(stage): stage for stage in STAGES}
        consumer.stage_of |= dict.fromkeys(map(kafka.topic, INPUTS), "route")
        consumer.fetch_every_s = _LIVE_FETCH_EVERY_S if self._is_live else _LEARNING_FETCH_EVERY_S
        consumer.positions = positions
        consumer.leaders = punctuator.leaders
        (add_live_agents if self._is_live else add_learning_agents)(app, kafka, turn, assignment.store, assignment.send)
        starting = asyncio.create_task(self._or_stop(app.start()))
        while not self._stopping.is_set():
            if app.crashed:
                self._stop(GoalstreamError(f"the connection to Kafka at {kafka.kafka} failed: {app.crash_reason}"))
                break
            if starting.done() and not app.rebalancing and punctuator.is_answered:
                self._waiting_since_ms = None
                self._joined_ms = self._joined_ms or wall_ms()
            else:
                self._waiting_since_ms = self._waiting_since_ms or wall_ms()
            if not app.rebalancing:
                await self._or_stop(punctuator.punctuate())
                self._punctuated_ms = wall_ms()
                self._log_partitions()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), PUNCTUATE_EVERY_S)
        starting.cancel()
        for child in multiprocessing.active_children():
            child.terminate()
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_TIMEOUT_S):
                with self._stopping_on_error():
                    await self._drain(assignment)
                await app.stop()

    async def _watch_kafka(self) -> None:
        """A broker can accept connections, and still never finish a rebalance or say what its offsets are."""
        # A rebalance waits for a dead member until its takeover is due.
        patience_ms = _KAFKA_PATIENCE_S * 1000 + self._config.worker.takeover_after_ms
        while wall_ms() - (self._waiting_since_ms or wall_ms()) < patience_ms:
            await asyncio.sleep(1)
        raise UnreachableError(f"Kafka at {self._config.kafka.kafka} has not answered for {patience_ms // 1000} s")

    async def _drop_used_texts(self, store: RedisStore, layout: Layout) -> None:
        while True:
            await asyncio.sleep(_DROP_TEXTS_EVERY_S)
            drop_used_texts(store, layout.topology, self._config.pipeline, wall_ms())

    async def _drain(self, assignment: Assignment) -> None:
        """Lets the batches in hand finish, and commits them."""
        async with assignment.locked(list(assignment.runners)) as held:
            runners = [] if self._failure else list(held.values())
            for runner in runners:
                runner.task.stage.status.restarts = 0
            await assignment.send(await round_trips.commit(assignment.store, runners))
            round_trips.clear_outboxes(assignment.store, runners)

    def _log_partitions(self) -> None:
        count = len(self._runners) + self._child_report.tasks
        if count != self._logged_partitions and not self._parent:
            self._logged_partitions = count
            log.info("Working on %d partitions", count)

    def _reports(self) -> list[ProcessReport]:
        progress = [self._punctuated_ms, *(runner.task.stage.status.progress_ms for runner in self._runners.values())]
        progress_ms = self._joined_ms and max(min(progress), self._joined_ms)
        own = ProcessReport(progress_ms, len(self._runners), self._metrics.collect())
        return [own, self._child_report] if self._child else [own]

    async def _follow_other_process(self) -> None:
        """The child reports, and waits for the parent's answer, so that neither can fill the pipe and block."""
        with suppress(EOFError, OSError):
            while self._parent:
                self._parent.send(self._reports()[0])
                await _receive(self._parent)
                await asyncio.sleep(_REPORT_EVERY_S)
            while self._child:
                if isinstance(received := await _receive(self._child), str):
                    raise GoalstreamError(received)
                self._child_report = received
                self._child.send(None)
        if self._parent:
            self._stop()
        elif self._child and not self._stopping.is_set():
            raise GoalstreamError("the learning process has died")

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        """Faust restarts an agent that raises, and skips its event. With state in memory, only stopping is safe."""
        try:
            yield
        except (KafkaError, IllegalStateError) as error:
            self._stop(GoalstreamError(f"Kafka at {self._config.kafka.kafka} failed a request: {error}"))
        except Exception as error:
            self._stop(error)

    def _stop(self, failure: Exception | None = None) -> None:
        """Whatever the process is waiting for, it ends soon. Stored state is as safe then as after any kill."""
        self._failure = self._failure or failure
        if not self._stopping.is_set():
            self._stopping.set()
            deadline = threading.Timer(_EXIT_AFTER_S, self._exit)
            deadline.daemon = True
            deadline.start()

    def _exit(self) -> None:
        cause = _described(self._failure) if self._failure else "Kafka or Redis did not answer while the worker stopped"
        print(f"Error: {cause}", file=sys.stderr, flush=True)
        os._exit(1)

    async def _or_stop(self, work: Coroutine[Any, Any, Any]) -> Any:
        with closing(work), self._stopping_on_error():
            if not self._stopping.is_set():
                await greenback.ensure_portal()
                return await work
        return None


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, GoalstreamError) else describe_fault(error)


async def _receive(pipe: Connection) -> Any:
    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    descriptor = pipe.fileno()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)
    return pipe.recv()
