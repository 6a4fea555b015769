"""Reads Redis for the API."""

import asyncio
from collections.abc import Sequence
from typing import Any, Final

import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from streams.settings import RedisSettings
from streams.stores.base import Address
from streams.stores.redis_keys import Keys

_CONNECTIONS: Final = 128
_TIMEOUT_S: Final = 2


class RedisReader:
    def __init__(self, settings: RedisSettings) -> None:
        self._keys = Keys(settings)
        client: Any = redis.asyncio.RedisCluster if settings.redis_cluster else redis.asyncio.Redis
        # One retry replaces a connection that Redis has closed. A socket timeout would cost a task on every write.
        self._redis = client.from_url(
            settings.redis, max_connections=_CONNECTIONS, retry=Retry(NoBackoff(), 1), socket_timeout=None
        )

    async def close(self) -> None:
        await self._redis.aclose()

    async def fetch(self, addresses: Sequence[Address]) -> list[bytes | None]:
        """In one round trip."""
        with self._keys.explained():
            async with asyncio.timeout(_TIMEOUT_S), self._redis.pipeline(transaction=False) as pipeline:
                self._keys.queue_reads(pipeline, addresses)
                return self._keys.in_order(addresses, await pipeline.execute())
