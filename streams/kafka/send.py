"""Publishes a log to the input topics."""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, Final

from kafka import KafkaProducer

from models.records import Reject
from models.watermarks import EndOfInput
from streams.formats.files import FileUse, Log
from streams.formats.native import INPUTS
from streams.kafka.messages import CONTROL_HEADER, Message, encode_end, input_message, record_message
from streams.kafka.topics import client_options, explained, require_topics
from streams.settings import KafkaSettings, PipelineSettings
from streams.wall import wall_ms

_BATCH: Final = 1000


def send(
    log: Log,
    kafka: KafkaSettings,
    settings: PipelineSettings,
    close: bool,
    oldest_ms: Mapping[str, int],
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
                checked = input_message(source, raw, kafka, settings, now_ms, oldest_ms)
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
