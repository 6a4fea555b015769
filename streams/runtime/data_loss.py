"""Checks that Kafka and Redis still hold what the workers' offsets and state take for granted."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import ExitStack, suppress
from typing import Any, Final

from faust.types import TP

from streams.errors import GoalstreamError, LossError, UnreachableError
from streams.kafka.topics import Layout, TopicInfo, topic_reader
from streams.settings import KafkaSettings
from streams.stages.base import Task
from streams.stages.route import RouteStage
from streams.state.redis import RedisStore

_EVERY_S: Final = 10

log: Final = logging.getLogger(__name__)


class DataLossGuard:
    def __init__(self, kafka: KafkaSettings, layout: Layout, store: RedisStore, accept_loss: bool) -> None:
        self._kafka = kafka
        self._topics = layout.topics
        self._store = store
        self._epoch = layout.epoch
        self._accept_loss = accept_loss

    async def watch(self) -> None:
        """Raises when a topic or Redis is no longer what this worker started with."""
        while True:
            await self._check_redis_later()
            with suppress(UnreachableError), ExitStack() as connected:
                read = await asyncio.to_thread(connected.enter_context, topic_reader(self._kafka))
                while True:
                    self._compare(await asyncio.to_thread(read))
                    await self._check_redis_later()

    def check_before_claiming(self, unknown: Collection[TP]) -> None:
        self._store.check_sound(self._epoch)
        if unknown:
            raise _recounted(min(unknown).topic)

    def check_resumable(self, partition: TP, task: Task[Any], first: int, end: int) -> None:
        status = task.stage.status
        topic_id = self._topics[partition.topic].id
        if status.topic_id not in ("", topic_id) or task.offset > end:
            self._lose(f"{_where(partition)} has been recreated or truncated since {task.offset:,} offsets were read")
            if isinstance(task.stage, RouteStage):
                task.stage.renumber(task.offset)
            task.offset = first
        status.topic_id = topic_id
        self.check_start(partition, task, first)

    def check_start(self, partition: TP, task: Task[Any], first: int) -> None:
        if (lost := first - task.offset) > 0:
            self._lose(f"{_where(partition)} has lost {lost:,} unread records to retention")
            task.stage.counts["lost_records"] += lost
            task.offset = first

    def check_end(self, partition: TP, offset: int, end: int) -> None:
        if offset > end:
            raise GoalstreamError(f"{_where(partition)} has been recreated or truncated under a running worker")

    async def _check_redis_later(self) -> None:
        await asyncio.sleep(_EVERY_S)
        self._store.check_sound(self._epoch)

    def _compare(self, topics: dict[str, TopicInfo]) -> None:
        for name, topic in topics.items():
            if topic.id != self._topics[name].id:
                raise GoalstreamError(f"the topic {name} has been recreated under a running worker")
            if topic.partitions != self._topics[name].partitions:
                raise _recounted(name)

    def _lose(self, what: str) -> None:
        if not self._accept_loss:
            raise LossError(what)
        log.error("%s; going on, as --accept-loss allows", what)


def _where(partition: TP) -> str:
    return f"{partition.topic} partition {partition.partition}"


def _recounted(topic: str) -> GoalstreamError:
    return GoalstreamError(f"the partition count of {topic} has changed under a running worker: restart it")
