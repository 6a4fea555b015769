"""Connects to Kafka, with TLS and SASL, through aiokafka or kafka-python, and puts their errors in one line."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from typing import Any, Final

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import KafkaConnectionError, KafkaError, KafkaTimeoutError

from streams.errors import GoalstreamError, UnreachableError
from streams.settings import KafkaSettings


def connection(settings: KafkaSettings) -> dict[str, Any]:
    """Options that aiokafka and kafka-python both take."""
    if not settings.servers or not all(server.rpartition(":")[2].isdecimal() for server in settings.servers):
        raise GoalstreamError("--kafka must be HOST:PORT[,HOST:PORT...]")
    options = {
        "bootstrap_servers": settings.servers,
        "client_id": "goalstream",
        "security_protocol": settings.kafka_security.upper(),
        "ssl_context": tls_context(settings),
    }
    if settings.uses_sasl:
        options |= {
            "sasl_mechanism": settings.kafka_sasl.upper(),
            "sasl_plain_username": settings.kafka_user,
            "sasl_plain_password": settings.kafka_password,
        }
    return options


@cache
def tls_context(settings: KafkaSettings) -> ssl.SSLContext | None:
    """It checks the broker's certificate and name."""
    if not settings.uses_tls:
        return None
    try:
        context = ssl.create_default_context(cafile=settings.kafka_ca or None)
        if settings.kafka_cert:
            context.load_cert_chain(settings.kafka_cert, settings.kafka_cert_key or None)
    except OSError as error:
        raise GoalstreamError(f"cannot load --kafka-ca, --kafka-cert or --kafka-cert-key: {error}") from None
    return context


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
    """A client that cannot reach Kafka may never finish stopping, or may end as cancelled while it retries a fetch."""
    task = asyncio.ensure_future(stopping)
    try:
        await asyncio.wait([task], timeout=_STOP_TIMEOUT_S)
    finally:
        task.cancel()
    if task.done() and not task.cancelled():
        task.result()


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


def unreachable(settings: KafkaSettings) -> UnreachableError:
    # To a client, a failed handshake or login looks like a broker that hangs up.
    hint = "" if settings.kafka_security == "plaintext" else ", or its certificate or the login is wrong"
    return UnreachableError(f"cannot reach Kafka at {settings.kafka}{hint}")
