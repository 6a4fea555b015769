"""The partitions that a worker owns: claims them, and lets them go."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Final

from aiokafka import TopicPartition
from faust.types import TP

from streams.errors import FencedError
from streams.formats.native import INPUTS
from streams.kafka.continuity import Continuity
from streams.kafka.courier import Courier
from streams.kafka.partitions import InputPartition, LearningPartition, OwnedPartition, StagePartition
from streams.kafka.producer import Producer
from streams.kafka.slices import SliceConsumer
from streams.kafka.topics import topic_of
from streams.kafka.turns import LEARNING
from streams.kafka.wire import Wire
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


log: Final = logging.getLogger(__name__)


class Assignment:
    def __init__(
        self,
        consumer: SliceConsumer,
        wiring: Wiring,
        producer: Producer,
        wire: Wire,
        continuity: Continuity,
        start: str | int,
    ) -> None:
        """`start` is where a new group reads its input from: "earliest", "latest" or a time."""
        self.owned: dict[TP, OwnedPartition] = {}
        self.fenced_ms: dict[TP, int] = {}
        self._consumer = consumer
        self._wiring = wiring
        self.courier = Courier(producer, lambda partition: owned.tray if (owned := self.owned.get(partition)) else None)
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

    @asynccontextmanager
    async def working_on(self, partition: TP) -> AsyncIterator[OwnedPartition | None]:
        """The partition to oneself, or None if it is not ours. A refused commit gives it up."""
        owned = self.owned.get(partition)
        if owned is None:
            yield None
            return
        async with owned.lock:
            try:
                with self.unless_fenced(partition):
                    yield owned if self.owned.get(partition) is owned else None
            except BaseException:
                # Its outputs may be unsent, and one more commit would lose them.
                self.owned.pop(partition, None)
                raise

    @contextmanager
    def unless_fenced(self, partition: TP) -> Iterator[None]:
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
            self.owned[partition] = kind(task, self._wire, self.courier)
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
