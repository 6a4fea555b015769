"""The asynchronous producer that workers and the API send with."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, Final

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaConnectionError, KafkaError

from streams.errors import GoalstreamError, UnreachableError
from streams.kafka.topics import MAX_MESSAGE_BYTES
from streams.kafka.wire import Message
from streams.settings import KafkaSettings

_STOP_TIMEOUT_S: Final = 5


class Producer:
    def __init__(self, client: Any, servers: str) -> None:
        self._client = client
        self._servers = servers

    async def deliver(self, messages: Iterable[Message], timeout_s: float) -> None:
        """Returns when every in-sync replica has them. Without the timeout, it would retry for ever."""
        try:
            async with asyncio.timeout(timeout_s):
                sent = [
                    await self._client.send(topic, value, key, partition) for topic, key, value, partition in messages
                ]
                for delivery in sent:
                    await delivery
        except (TimeoutError, KafkaConnectionError):
            raise UnreachableError(f"cannot reach Kafka at {self._servers}") from None
        except KafkaError as error:
            raise GoalstreamError(f"Kafka at {self._servers} refused a message: {error}") from None


@asynccontextmanager
async def open_producer(settings: KafkaSettings) -> AsyncIterator[Producer]:
    # Receivers drop whatever is below a high-water mark, so retries must not reorder: hence idempotence.
    client = AIOKafkaProducer(
        bootstrap_servers=settings.servers,
        client_id="goalstream",
        enable_idempotence=True,
        max_batch_size=512 * 1024,
        max_request_size=MAX_MESSAGE_BYTES,
    )
    try:
        try:
            await client.start()
        except KafkaError:
            raise UnreachableError(f"cannot reach Kafka at {settings.kafka}") from None
        yield Producer(client, settings.kafka)
    finally:
        with suppress(TimeoutError):
            await asyncio.wait_for(client.stop(), _STOP_TIMEOUT_S)
