"""Publishes a log to the input topics, and reads a topic back."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from typing import Any, Final

import aiokafka
from kafka import KafkaConsumer, KafkaProducer, TopicPartition

from models.records import Reject
from models.watermarks import EndOfInput
from streams.formats.files import FileUse, Log
from streams.formats.native import INPUTS
from streams.kafka import clients
from streams.kafka.messages import CONTROL_HEADER, Message, encode_end, input_message, record_message
from streams.kafka.topics import client_options, explained, require_topics, topic_of
from streams.settings import KafkaSettings, PipelineSettings
from streams.state.schema import Status, TaskId
from streams.state.status import Forgotten
from streams.wall import wall_ms

_BATCH: Final = 1000


def send(
    log: Log,
    kafka: KafkaSettings,
    settings: PipelineSettings,
    close: bool,
    forgotten: Forgotten,
    use: FileUse,
    progress: Callable[[int], None] = lambda _: None,
) -> Counter[str]:
    """Returns how many records went to each topic. Those that cannot be used go straight to `rejects`."""
    inputs = [kafka.topic(name) for name in INPUTS]
    rejects = kafka.topic("rejects")
    partitions = require_topics(kafka, [*inputs, rejects])
    sent = Counter[str]()
    # Each record names this run, so that the workers close its sessions and nobody else's.
    log_id = secrets.randbits(62) + 1 if close else None
    options = {
        "linger_ms": 20,
        "batch_size": 512 * 1024,
        "metrics_enabled": False,
    }
    with explained(kafka), closing(KafkaProducer(**client_options(kafka), **options)) as producer:

        def confirm(deliveries: list[Any]) -> None:
            producer.flush()
            for delivery in deliveries:
                delivery.get()

        for batch in log.batches(_BATCH):
            now_ms = wall_ms()
            deliveries = []
            use.note_read(batch)
            for source, raw in batch:
                source.log = log_id
                checked = input_message(source, raw, kafka, settings, now_ms, forgotten)
                if checked is None:
                    continue
                if isinstance(checked, Reject):
                    use.note_rejected(checked)
                message = checked if isinstance(checked, Message) else record_message(checked, rejects)
                deliveries.append(producer.send(message.topic, message.value, message.key, [*message.headers]))
                sent[message.topic] += 1
            confirm(deliveries)
            progress(sent.total())
        if close:
            value = encode_end(EndOfInput(wall_ms(), log.last_ms, log.clock_limit_ms, log_id or 0))
            places = [(topic, number) for topic in inputs for number in range(partitions[topic].partitions)]
            headers = [(CONTROL_HEADER, b"close")]
            confirm([producer.send(topic, value, headers=headers, partition=number) for topic, number in places])
    return sent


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
