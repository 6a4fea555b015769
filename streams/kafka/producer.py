"""The asynchronous producer that workers and the API send with."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import AIOKafkaProducer
from xxhash import xxh32_intdigest

from streams.kafka.clients import explained, started
from streams.kafka.security import connection
from streams.kafka.topics import MAX_MESSAGE_BYTES
from streams.kafka.wire import Message
from streams.settings import KafkaSettings
from streams.wall import wall_ms


class Producer:
    """It fills batches itself: aiokafka's `send` costs more for each record than all the rest of its handling."""

    def __init__(self, client: Any, settings: KafkaSettings) -> None:
        self._client = client
        self._settings = settings

    async def deliver(self, messages: Sequence[Message], timeout_s: float) -> int:
        """Returns the last batch's first offset, when every in-sync replica has them all.

        Without the timeout, an idempotent producer would retry for ever.
        """
        client, now_ms, offset = self._client, wall_ms(), -1
        with explained(self._settings):
            async with asyncio.timeout(timeout_s):
                sent = []
                for (topic, partition), some in (await self._by_partition(messages)).items():
                    batch = client.create_batch()
                    for _, key, value, _, headers in some:
                        while batch.append(timestamp=now_ms, key=key, value=value, headers=headers) is None:
                            sent.append(await client.send_batch(batch, topic, partition=partition))
                            batch = client.create_batch()
                    sent.append(await client.send_batch(batch, topic, partition=partition))
                for delivery in sent:
                    offset = (await delivery).offset
        return offset

    async def _by_partition(self, messages: Sequence[Message]) -> dict[tuple[str, int], list[Message]]:
        counts = {topic: len(await self._client.partitions_for(topic)) for topic in {m.topic for m in messages}}
        grouped: defaultdict[tuple[str, int], list[Message]] = defaultdict(list)
        for message in messages:
            topic, key, value, partition, _ = message
            grouped[topic, xxh32_intdigest(key or value) % counts[topic] if partition is None else partition].append(
                message
            )
        return grouped


@asynccontextmanager
async def open_producer(settings: KafkaSettings) -> AsyncIterator[Producer]:
    # Receivers drop whatever is below a high-water mark, so retries must not reorder: hence idempotence.
    # A batch fits an input topic that has Kafka's usual limit of a megabyte.
    client = AIOKafkaProducer(
        **connection(settings), enable_idempotence=True, max_batch_size=900_000, max_request_size=MAX_MESSAGE_BYTES
    )
    async with started(client, settings):
        yield Producer(client, settings)
