"""Reads a topic for a person to watch."""

from collections.abc import Iterator
from contextlib import closing

from kafka import KafkaConsumer, TopicPartition

from streams.kafka.topics import client_options, explained, require_topics
from streams.settings import KafkaSettings


def tail(kafka: KafkaSettings, topic: str, from_start: bool, follow: bool) -> Iterator[bytes]:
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
