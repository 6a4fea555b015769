"""The partitions that a process owns: claims them, lets them go, and sees that none of their records is skipped."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Final

import psutil
from aiokafka import TopicPartition
from faust.types import TP

from streams.formats.native import INPUTS
from streams.kafka.topics import topic_of
from streams.runtime.data_loss import DataLossGuard
from streams.runtime.faust_consumer import BatchConsumer
from streams.runtime.task_runner import Batch, InnerRunner, InputRunner, LearningRunner, RunnerContext, TaskRunner
from streams.settings import KafkaSettings
from streams.stages.base import Stage, TaskContext, TaskFactory
from streams.stages.join import JoinStage
from streams.stages.queries import QueriesStage
from streams.stages.ranker import RankerStage
from streams.stages.route import RouteStage
from streams.stages.sessions import SessionsStage
from streams.state.schema import TaskId
from streams.wall import wall_ms

STAGE_CLASSES: Final[dict[str, Callable[[TaskContext], Stage]]] = {
    "route": RouteStage,
    "join": JoinStage,
    "sessions": SessionsStage,
    "queries": QueriesStage,
    "ranker": RankerStage,
}
_RUNNER_CLASSES: Final[dict[str, type[TaskRunner]]] = {
    "route": InputRunner,
    "join": InnerRunner,
    "sessions": InnerRunner,
    "queries": LearningRunner,
    "ranker": LearningRunner,
}

log: Final = logging.getLogger(__name__)


class Assignment:
    def __init__(
        self,
        consumer: BatchConsumer,
        kafka: KafkaSettings,
        factory: TaskFactory,
        context: RunnerContext,
        guard: DataLossGuard,
        start: str | int,
        owner: str,
    ) -> None:
        """`start` is where a new group reads its input from: "earliest", "latest" or a time."""
        self.runners: dict[TP, TaskRunner] = {}
        self.store = factory.store
        self.send = context.send
        self._consumer = consumer
        self._factory = factory
        self._context = context
        self._guard = guard
        self._start = start
        self._owner = owner
        self._kinds = {kafka.topic(kind): kind for kind in INPUTS}
        self._tasks = {TP(topic_of(task, kafka), task.partition): task for task in factory.topology.tasks()}
        self._changing = asyncio.Lock()

    async def positions(self, assigned: set[TP]) -> dict[TP, int]:
        """Makes the owned partitions the assigned ones, and says where each must be read from."""
        async with self._changing:
            for partition, runner in list(self.runners.items()):
                async with runner.lock:
                    # A partition may have been away and come back while this worker was frozen.
                    task = runner.task
                    if partition not in assigned or runner.fenced_ms or not task.store.holds(task.lease):
                        self.runners.pop(partition, None)
            # The group may have moved on while the batches in hand were finished.
            if new := sorted((assigned & self._consumer.assignment()) - self.runners.keys()):
                await self._claim(new)
            return {partition: runner.task.offset for partition, runner in self.runners.items()}

    async def reclaim(self, fenced_before_ms: int) -> None:
        """Had another worker taken these tasks, a rebalance would have said so by now. So Redis itself has changed."""
        async with self._changing:
            fenced = [name for name, runner in self.runners.items() if 0 < runner.fenced_ms < fenced_before_ms]
            if ours := sorted(self._consumer.assignment() & set(fenced)) if fenced else None:
                log.warning("Redis is not as this worker left it: reloading %d partitions", len(ours))
                await self._claim(ours)
                for partition in ours:
                    await self._consumer.rewind(partition, self.runners[partition].task.offset)

    @asynccontextmanager
    async def locked(self, partitions: Iterable[TP]) -> AsyncIterator[dict[TP, TaskRunner]]:
        """The runners of those partitions that are still ours, for the caller alone."""
        held: dict[TP, TaskRunner] = {}
        async with AsyncExitStack() as locks:
            # An agent and the punctuator can overlap, so both take their locks in one order.
            for partition in sorted(partitions):
                if runner := self.runners.get(partition):
                    await locks.enter_async_context(runner.lock)
                    if self.runners.get(partition) is runner and not runner.fenced_ms:
                        held[partition] = runner
            tasks = {partition: runner.task for partition, runner in held.items()}
            try:
                yield held
            except BaseException:
                # Their outputs may be unsent, and one more commit would lose them.
                for partition in held:
                    self.runners.pop(partition, None)
                raise
            for partition, runner in held.items():
                if runner.task is not tasks[partition]:
                    await self._consumer.rewind(partition, runner.task.offset)

    async def follows_on(self, batch: Batch, runner: TaskRunner) -> bool:
        """Whether the batch is what the task must read next."""
        offset = runner.task.offset
        if batch.start > offset:
            # Faust drops queued events in a rebalance. Nothing may be skipped, so they are read again.
            if batch.partition in self._consumer.assignment():
                await self._consumer.rewind(batch.partition, offset)
            return False
        await self.pass_gap(batch.partition, runner, batch.records[0].offset)
        return batch.end > offset

    async def pass_gap(self, partition: TP, runner: TaskRunner, offset: int) -> None:
        """Transactions and compaction leave gaps. So does retention, over which aiokafka jumps without a word."""
        if offset > runner.task.offset:
            first = (await self._consumer.ask("beginning_offsets", [TopicPartition(*partition)]))[partition]
            self._guard.check_start(partition, runner.task, first)
            runner.task.offset = max(offset, runner.task.offset)

    def note_owner(self, runners: Iterable[TaskRunner]) -> None:
        """Puts this process's name and size in their statuses, always together, for `goalstream status` to show."""
        size = psutil.Process().memory_info().rss
        for runner in runners:
            runner.task.stage.status.owner = self._owner
            runner.task.stage.status.owner_bytes = size

    async def _claim(self, partitions: list[TP]) -> None:
        self._guard.check_before_claiming(set(partitions) - self._tasks.keys())
        runners = {partition: self._new_runner(self._tasks[partition]) for partition in partitions}
        # These are asked for after the claims, so that no earlier owner can have committed past these ends.
        names = [TopicPartition(*partition) for partition in partitions]
        firsts = await self._consumer.ask("beginning_offsets", names)
        ends = await self._consumer.ask("end_offsets", names)
        self.note_owner(runners.values())
        for partition, runner in runners.items():
            task = runner.task
            if task.lease.offset is None:
                task.offset = await self._first_offset(partition, firsts[partition], ends[partition])
                task.stage.status.progress_ms = wall_ms()
            self._guard.check_resumable(partition, task, firsts[partition], ends[partition])
            await runner.take_over()
            self.runners[partition] = runner

    def _new_runner(self, task: TaskId) -> TaskRunner:
        stage = partial(RouteStage, kind=self._kinds[task.topic]) if task.topic else STAGE_CLASSES[task.stage]
        return _RUNNER_CLASSES[task.stage](partial(self._factory.load, task, stage), self._context)

    async def _first_offset(self, partition: TP, first: int, end: int) -> int:
        # The catalogue and the internal topics are wanted whole, however old they are.
        if self._start == "earliest" or self._kinds.get(partition.topic, "items") == "items":
            return first
        if self._start == "latest":
            return end
        found = (await self._consumer.ask("offsets_for_times", {TopicPartition(*partition): self._start}))[partition]
        return end if found is None else int(found.offset)
