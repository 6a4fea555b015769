"""How far each task is behind its topic."""

import asyncio
from collections.abc import Mapping
from typing import Any, Final

from aiokafka import TopicPartition

from streams.kafka.clients import explained
from streams.kafka.topics import topic_of
from streams.settings import KafkaSettings
from streams.stages.status import Status
from streams.stages.topology import TaskId

_TIMEOUT_S: Final = 3


async def lags(consumer: Any, kafka: KafkaSettings, statuses: Mapping[TaskId, Status]) -> dict[TaskId, int]:
    """In Kafka records. It asks the broker, so it stays true when workers are dead."""
    names = {task: TopicPartition(topic_of(task, kafka), task.partition) for task in statuses}
    with explained(kafka):
        async with asyncio.timeout(_TIMEOUT_S):
            ends = await consumer.end_offsets(list(names.values()))
    return {task: max(ends[name] - statuses[task].offset, 0) for task, name in names.items()}
