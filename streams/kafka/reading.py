"""Reads Kafka for people: a topic's records as they come, and how far each task is behind."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, Final

import aiokafka
from kafka import KafkaConsumer, TopicPartition

from streams.kafka import clients
from streams.kafka.topics import client_options, explained, require_topics, topic_of
from streams.settings import KafkaSettings
from streams.state.schema import Status, TaskId


def read_topic(kafka: KafkaSettings, topic: str, from_start: bool, follow: bool) -> Iterator[bytes]:
    """Yields message values. It joins no group, so it disturbs no other reader."""
    partitions = [TopicPartition(topic, n) for n in range(require_topics(kafka, [topic])[topic].partitions)]
    with (
        explained(kafka),
        closing(
            KafkaConsumer(**client_options(kafka), enable_auto_commit=False, isolation_level="read_committed")
        ) as consumer,
    ):
        consumer.assign(partitions)
        ends = consumer.end_offsets(partitions)
        for partition, offset in (consumer.beginning_offsets(partitions) if from_start else ends).items():
            consumer.seek(partition, offset)
        while follow or any(consumer.position(partition) < ends[partition] for partition in partitions):
            for records in consumer.poll(timeout_ms=500).values():
                yield from (record.value for record in records if record.value)


_TIMEOUT_S: Final = 3


async def lags(consumer: Any, kafka: KafkaSettings, statuses: Mapping[TaskId, Status]) -> dict[TaskId, int]:
    """In Kafka records. It asks the broker, so it stays true when workers are dead."""
    names = {task: aiokafka.TopicPartition(topic_of(task, kafka), task.partition) for task in statuses}
    with clients.explained(kafka):
        async with asyncio.timeout(_TIMEOUT_S):
            ends = await consumer.end_offsets(list(names.values()))
    return {task: max(ends[name] - statuses[task].offset, 0) for task, name in names.items()}
