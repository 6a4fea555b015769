"""The asynchronous producer that workers and the API send with."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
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

    async def deliver(self, messages: Sequence[Message], timeout_s: float) -> dict[tuple[str, int], list[range]]:
        """Returns each partition's offsets, a range for each batch, when every in-sync replica has them all.

        Without the timeout, an idempotent producer would retry for ever.
        """
        offsets = defaultdict[tuple[str, int], list[range]](list)
        with explained(self._settings):
            async with asyncio.timeout(timeout_s):
                sent = [
                    (place, batch.record_count(), await self._client.send_batch(batch, place[0], partition=place[1]))
                    for place, some in (await self._by_partition(messages)).items()
                    for batch in self._batches(some)
                ]
                for place, count, delivery in sent:
                    first = (await delivery).offset
                    offsets[place].append(range(first, first + count))
        return offsets

    def _batches(self, messages: list[Message]) -> Iterator[Any]:
        batch, now_ms = self._client.create_batch(), wall_ms()
        for one in messages:
            while batch.append(timestamp=now_ms, key=one.key, value=one.value, headers=[*one.headers]) is None:
                yield batch
                batch = self._client.create_batch()
        yield batch

    async def _by_partition(self, messages: Sequence[Message]) -> dict[tuple[str, int], list[Message]]:
        counts = {topic: len(await self._client.partitions_for(topic)) for topic in {m.topic for m in messages}}
        grouped: defaultdict[tuple[str, int], list[Message]] = defaultdict(list)
        for message in messages:
            if (partition := message.partition) is None:
                partition = xxh32_intdigest(message.key or message.value) % counts[message.topic]
            grouped[message.topic, partition].append(message)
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
