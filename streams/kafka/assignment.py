"""The partitions that a worker owns: claims them, feeds them, and lets them go."""

import asyncio
import logging
import os
import socket
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Final

from aiokafka import TopicPartition
from faust.types import TP

from streams.errors import FencedError
from streams.formats.native import INPUTS
from streams.kafka.continuity import Continuity
from streams.kafka.courier import Courier
from streams.kafka.monitoring import WorkerMetrics
from streams.kafka.partitions import InputPartition, LearningPartition, OwnedPartition, StagePartition
from streams.kafka.producer import Producer
from streams.kafka.slices import Slice, SliceConsumer
from streams.kafka.topics import topic_of
from streams.kafka.turns import LEARNING
from streams.kafka.wire import Outgoing, Wire
from streams.stages.join import JoinStage
from streams.stages.queries import QueriesStage
from streams.stages.ranker import RankerStage
from streams.stages.route import RouteStage
from streams.stages.sessions import SessionsStage
from streams.stages.task import Task, Wiring
from streams.wall import wall_ms

STAGE_CLASSES: Final = {"join": JoinStage, "sessions": SessionsStage, "queries": QueriesStage, "ranker": RankerStage}
_PARTITION_CLASSES: Final[dict[str, type[OwnedPartition]]] = {
    "route": InputPartition,
    **dict.fromkeys(LEARNING, LearningPartition),
}

Work = Callable[[OwnedPartition], Awaitable[Outgoing]]

log: Final = logging.getLogger(__name__)


class Assignment:
    def __init__(
        self,
        consumer: SliceConsumer,
        wiring: Wiring,
        producer: Producer,
        wire: Wire,
        continuity: Continuity,
        metrics: WorkerMetrics,
        start: str | int,
    ) -> None:
        """`start` is where a new group reads its input from: "earliest", "latest" or a time."""
        self.owned: dict[TP, OwnedPartition] = {}
        self.fenced_ms: dict[TP, int] = {}
        self._consumer = consumer
        self._wiring = wiring
        self._courier = Courier(
            producer, lambda partition: owned.tray if (owned := self.owned.get(partition)) else None
        )
        self._metrics = metrics
        self._wire = wire
        self._continuity = continuity
        self._start = start
        self._kinds = {wire.kafka.topic(kind): kind for kind in INPUTS}
        self._tasks = {TP(topic_of(task, wire.kafka), task.partition): task for task in wiring.topology.tasks()}
        self._changing = asyncio.Lock()

    async def positions(self, assigned: set[TP]) -> dict[TP, int]:
        """Makes the owned partitions the assigned ones, and says where each must be read from."""
        async with self._changing:
            before = set(self.owned)
            for partition, owned in list(self.owned.items()):
                async with owned.lock:
                    # A partition may have been away and come back while this worker was frozen.
                    if partition not in assigned or not owned.task.is_current():
                        self.owned.pop(partition, None)
            self.fenced_ms.clear()
            # The group may have moved on while the slices in hand were finished.
            if new := sorted((assigned & self._consumer.assignment()) - self.owned.keys()):
                await self._claim(new)
            if self.owned.keys() != before:
                log.info("Working on %d partitions", len(self.owned))
            return {partition: owned.task.offset for partition, owned in self.owned.items()}

    async def reclaim(self, partitions: list[TP]) -> None:
        async with self._changing:
            assigned = self._consumer.assignment()
            if ours := [name for name in partitions if self.fenced_ms.pop(name, None) and name in assigned]:
                log.warning("Redis is not as this worker left it: reloading %d partitions", len(ours))
                await self._claim(ours)
                for partition in self.owned.keys() & ours:
                    await self._consumer.rewind(partition, self.owned[partition].task.offset)

    async def take(self, stage: str, slices: list[Slice]) -> None:
        """One stage's turn. Its outputs go in one request, and those that are for this worker are taken at once."""
        started, turns, hands_on = time.perf_counter(), self._consumer.turns, stage in ("route", "join")
        works = {fetched.partition: partial(self._take_slice, fetched) for fetched in slices}
        async with self._together(works) as (outgoing, _):
            if not hands_on:
                turns.end(stage)
            await self._courier.deliver(outgoing)
        self._metrics.observe(stage, time.perf_counter() - started, slices[0].sent_ms)
        onward = self._hand_on(outgoing)
        for later in onward:
            turns.begin(later)
        if hands_on:
            turns.end(stage)
        for later, some in onward.items():
            await self.take(later, some)

    async def flush(self, works: Mapping[TP, Work]) -> None:
        """Sends what some partitions of one stage give, in one request, and leaves them committed."""
        async with self._together(works) as (outgoing, done):
            await self._courier.deliver(outgoing)
            for partition in done:
                with self._unless_fenced(partition):
                    self.owned[partition].settle()

    @asynccontextmanager
    async def _together(self, works: Mapping[TP, Work]) -> AsyncIterator[tuple[Outgoing, list[TP]]]:
        """Does the work of those partitions that are still ours, and holds them while its outputs are sent."""
        outgoing, done = Outgoing(), []
        async with AsyncExitStack() as held:
            # Two turns of one stage can overlap, so both take their locks in one order.
            for partition in sorted(works):
                if owned := await held.enter_async_context(self.working_on(partition)):
                    with self._unless_fenced(partition):
                        outgoing.add(await works[partition](owned))
                        done.append(partition)
            yield outgoing, done

    def _hand_on(self, sent: Outgoing) -> dict[str, list[Slice]]:
        """Spares the consumer what is in our trays. Gives, by stage, what is to be taken at once."""
        slices, consumer = defaultdict[str, list[Slice]](list), self._consumer
        for partition in {TP(*partition) for partition, _ in sent.envelopes} & self.owned.keys():
            owned = self.owned[partition]
            if owned.stage_name in LEARNING:
                # Fetching the last of them begins its turn.
                consumer.skip_to(partition, owned.tray.run_end(consumer.fetched_to(partition)) - 1)
            elif (end := owned.tray.run_end(owned.task.offset)) > owned.task.offset:
                consumer.skip_to(partition, end)
                slices[owned.stage_name].append(Slice(partition, end, end, [], wall_ms()))
        return slices

    async def _take_slice(self, fetched: Slice, owned: OwnedPartition) -> Outgoing:
        task, first = owned.task, fetched.records[0].offset if fetched.records else fetched.end
        if first > owned.tray.run_end(task.offset):
            if fetched.start > task.offset:
                # Faust drops queued events in a rebalance. Nothing may be skipped, so read them again.
                if fetched.partition in self._consumer.assignment():
                    await self._consumer.rewind(fetched.partition, task.offset)
                return Outgoing()
            await self.pass_gap(fetched.partition, owned, first)
        if fetched.end <= task.offset:
            return Outgoing()
        await owned.obey()
        return await owned.take(fetched)

    async def pass_gap(self, partition: TP, owned: OwnedPartition, offset: int) -> None:
        """Transactions and compaction leave gaps. So does retention, over which aiokafka jumps without a word."""
        if offset > owned.task.offset:
            first = (await self._consumer.ask("beginning_offsets", [TopicPartition(*partition)]))[partition]
            self._continuity.check_start(partition, owned.task, first)
            owned.task.offset = max(offset, owned.task.offset)

    @asynccontextmanager
    async def working_on(self, partition: TP) -> AsyncIterator[OwnedPartition | None]:
        """The partition to oneself, or None if it is not ours. A refused commit gives it up."""
        owned = self.owned.get(partition)
        if owned is None:
            yield None
            return
        async with owned.lock:
            try:
                with self._unless_fenced(partition):
                    yield owned if self.owned.get(partition) is owned else None
            except BaseException:
                # Its outputs may be unsent, and one more commit would lose them.
                self.owned.pop(partition, None)
                raise

    @contextmanager
    def _unless_fenced(self, partition: TP) -> Iterator[None]:
        try:
            yield
        except FencedError as error:
            log.warning("%s: dropping what is in memory", error)
            self.owned.pop(partition, None)
            self.fenced_ms[partition] = wall_ms()

    async def _claim(self, partitions: list[TP]) -> None:
        self._continuity.check_before_claiming(set(partitions) - self._tasks.keys())
        tasks = {partition: self._load(partition) for partition in partitions}
        # After the claims, so that no earlier owner can have committed past these ends.
        names = [TopicPartition(*partition) for partition in partitions]
        firsts = await self._consumer.ask("beginning_offsets", names)
        ends = await self._consumer.ask("end_offsets", names)
        for partition, task in tasks.items():
            first, end, status = firsts[partition], ends[partition], task.stage.status
            if task.claim.offset is None:
                task.offset, status.progress_ms = await self._first_offset(partition, first, end), wall_ms()
            self._continuity.check_resumable(partition, task, first, end)
            status.owner = f"{socket.gethostname()}:{os.getpid()}"
            task.stage.pause = self._consumer.turns.give_way
            kind = _PARTITION_CLASSES.get(self._tasks[partition].stage, StagePartition)
            self.owned[partition] = kind(task, self._wire, self._courier)
            async with self.working_on(partition) as owned:
                if owned:
                    await owned.take_over()

    def _load(self, partition: TP) -> Task[Any]:
        task = self._tasks[partition]
        stage: Callable[..., Any] = STAGE_CLASSES.get(task.stage) or partial(RouteStage, kind=self._kinds[task.topic])
        return self._wiring.load(task, stage)

    async def _first_offset(self, partition: TP, first: int, end: int) -> int:
        # The catalogue is wanted whole, however old it is.
        if self._start == "earliest" or self._kinds.get(partition.topic, "items") == "items":
            return first
        if self._start == "latest":
            return end
        found = (await self._consumer.ask("offsets_for_times", {TopicPartition(*partition): self._start}))[partition]
        return end if found is None else int(found.offset)
