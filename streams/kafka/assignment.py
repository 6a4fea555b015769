"""The partitions that a worker owns: claims them, feeds them, and lets them go."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Final

from aiokafka import TopicPartition
from faust.types import TP

from streams.errors import FencedError, GoalstreamError
from streams.formats.native import INPUTS
from streams.kafka.partitions import OwnedPartition
from streams.kafka.producer import Producer
from streams.kafka.slices import Slice, SliceConsumer
from streams.settings import KafkaSettings
from streams.stages.task import Task, Wiring
from streams.stages.topology import TaskId
from streams.wall import wall_ms

log: Final = logging.getLogger(__name__)


class Assignment:
    def __init__(
        self, consumer: SliceConsumer, wiring: Wiring, producer: Producer, kafka: KafkaSettings, start: str | int
    ) -> None:
        """`start` is where a new group reads its input from: "earliest", "latest" or a time."""
        self.owned: dict[TP, OwnedPartition] = {}
        self.fenced_ms: dict[TP, int] = {}
        self._consumer = consumer
        self._wiring = wiring
        self._producer = producer
        self._kafka = kafka
        self._start = start
        self._kinds = {kafka.topic(kind): kind for kind in INPUTS}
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
            if new := sorted(assigned - self.owned.keys()):
                await self._claim(new)
            if self.owned.keys() != before:
                log.info("Working on %d partitions", len(self.owned))
            return {partition: owned.task.offset for partition, owned in self.owned.items()}

    async def reclaim(self, partition: TP) -> None:
        async with self._changing:
            if self.fenced_ms.pop(partition, None) and partition in self._consumer.assignment():
                await self._claim([partition])
                await self._consumer.rewind(partition, self.owned[partition].task.offset)

    async def take(self, fetched: Slice) -> None:
        async with self.working_on(fetched.partition) as owned:
            if owned is None:
                return
            if fetched.start <= owned.task.offset:
                await owned.take(fetched)
            elif fetched.partition in self._consumer.assignment():
                # Faust drops queued events in a rebalance. Nothing may be skipped, so read them again.
                await self._consumer.rewind(fetched.partition, owned.task.offset)

    @asynccontextmanager
    async def working_on(self, partition: TP) -> AsyncIterator[OwnedPartition | None]:
        """The partition to oneself, or None if it is not ours. A refused commit gives it up."""
        owned = self.owned.get(partition)
        if owned is None:
            yield None
            return
        async with owned.lock:
            try:
                yield owned if self.owned.get(partition) is owned else None
            except FencedError as error:
                log.warning("%s: dropping what is in memory", error)
                self.owned.pop(partition, None)
                self.fenced_ms[partition] = wall_ms()

    async def _claim(self, partitions: list[TP]) -> None:
        tasks = {partition: self._load(partition) for partition in partitions}
        # After the claims, so that no earlier owner can have committed past these ends.
        names = [TopicPartition(*partition) for partition in partitions]
        firsts, ends = (
            await self._consumer.ask("beginning_offsets", names),
            await self._consumer.ask("end_offsets", names),
        )
        for partition, task in tasks.items():
            first, end = firsts[partition], ends[partition]
            if task.claim.offset is None:
                task.offset = await self._first_offset(partition, first, end)
                task.commit()
            elif task.offset > end:
                raise GoalstreamError(
                    f"{partition.topic} partition {partition.partition} ends at offset {end}, but {task.offset} "
                    "records have been processed. If the topic was recreated, start afresh with another --group"
                )
            elif task.offset < first:
                log.error("%s partition %d lost %d unread records to retention", *partition, first - task.offset)
                task.offset = first
            owned = OwnedPartition(task, self._kafka, self._producer)
            await owned.resend()
            self.owned[partition] = owned

    def _load(self, partition: TP) -> Task[Any]:
        topic, number = partition
        if topic in self._kinds:
            return self._wiring.route(TaskId("route", number, topic), self._kinds[topic])
        if topic == self._kafka.stage_topic("join"):
            return self._wiring.join(TaskId("join", number))
        if topic == self._kafka.stage_topic("sessions"):
            return self._wiring.sessions(TaskId("sessions", number))
        if topic == self._kafka.stage_topic("queries"):
            return self._wiring.queries(TaskId("queries", number))
        return self._wiring.ranker(TaskId("ranker", number))

    async def _first_offset(self, partition: TP, first: int, end: int) -> int:
        # The catalogue is wanted whole, however old it is.
        if self._start == "earliest" or self._kinds.get(partition.topic, "items") == "items":
            return first
        if self._start == "latest":
            return end
        found = (await self._consumer.ask("offsets_for_times", {TopicPartition(*partition): self._start}))[partition]
        return end if found is None else int(found.offset)
