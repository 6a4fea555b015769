"""Opens aiokafka's clients, and puts their errors in one line."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, Final

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import KafkaConnectionError, KafkaError, KafkaTimeoutError

from streams.errors import GoalstreamError
from streams.kafka.security import connection
from streams.kafka.topics import unreachable
from streams.settings import KafkaSettings

_STOP_TIMEOUT_S: Final = 5


@contextmanager
def explained(settings: KafkaSettings) -> Iterator[None]:
    try:
        yield
    except (TimeoutError, KafkaConnectionError, KafkaTimeoutError):
        raise unreachable(settings) from None
    except KafkaError as error:
        raise GoalstreamError(f"Kafka at {settings.kafka} refused a request: {error}") from None


async def stopped(stopping: Awaitable[None]) -> None:
    """A client that cannot reach Kafka may never finish stopping."""
    with suppress(TimeoutError):
        await asyncio.wait_for(stopping, _STOP_TIMEOUT_S)


@asynccontextmanager
async def open_consumer(settings: KafkaSettings, *topics: str, **options: Any) -> AsyncIterator[Any]:
    usual = {"enable_auto_commit": False, "auto_offset_reset": "earliest", "isolation_level": "read_committed"}
    consumer = AIOKafkaConsumer(*topics, **connection(settings), **usual | options)
    try:
        with explained(settings):
            await consumer.start()
        yield consumer
    finally:
        await stopped(consumer.stop())
