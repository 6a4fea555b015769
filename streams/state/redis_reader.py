"""Reads Redis for the API."""

import asyncio
import time
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import Any, Final

import redis.asyncio
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from streams.settings import RedisSettings
from streams.state.redis_keys import Keys
from streams.state.store import Address, Write

_SWAP: Final = files(__package__).joinpath("swap.lua").read_text()
_CONNECTIONS: Final = 128
_TIMEOUT_S: Final = 2
_LAYOUT_FRESH_S: Final = 10


class _Cluster(redis.asyncio.RedisCluster):
    def get_node(self, host: Any = None, port: Any = None, node_name: str | None = None) -> ClusterNode | None:
        """redis-py knows only nodes that have slots, so it fails when redirected to one that is getting its first."""
        node = super().get_node(host, port, node_name)
        if node is None and host:
            node = ClusterNode(host, port, "primary", **self.connection_kwargs)
            self.nodes_manager.nodes_cache[node.name] = node
        return node


class RedisReader:
    def __init__(self, settings: RedisSettings) -> None:
        self._keys = Keys(settings)
        self._layout_due_s = 0.0 if settings.redis_cluster else float("inf")
        client: Any = _Cluster if settings.redis_cluster else redis.asyncio.Redis
        # One retry replaces a connection that Redis has closed. A socket timeout would cost a task on every write.
        self._redis = client.from_url(
            settings.redis, max_connections=_CONNECTIONS, retry=Retry(NoBackoff(), 1), socket_timeout=None
        )

    async def close(self) -> None:
        await self._redis.aclose()

    async def put(self, write: Write) -> None:
        """Writes one shared value."""
        name = self._keys.of("", write.key)
        with self._keys.explained():
            async with asyncio.timeout(_TIMEOUT_S):
                if write.update:
                    await self._update(name, write.update, write.keep_ms)
                elif write.value:
                    await self._redis.set(name, write.value, px=write.keep_ms)
                else:
                    await self._redis.delete(name)

    async def _update(self, name: str, update: Callable[[bytes | None], bytes], keep_ms: int) -> None:
        """Tries again for as long as another writer gets in between."""
        while True:
            old = await self._redis.get(name)
            if await self._redis.eval(_SWAP, 1, name, old or b"", update(old), keep_ms):
                return

    async def fetch(self, addresses: Sequence[Address]) -> list[bytes | None]:
        """In one round trip."""
        with self._keys.explained():
            async with asyncio.timeout(_TIMEOUT_S), self._redis.pipeline(transaction=False) as pipeline:
                # The state may be lost and rebuilt, with other hash tags, while this process runs.
                if time.monotonic() >= self._layout_due_s:
                    self._keys.follow(await self._redis.get(self._keys.layout))
                    self._layout_due_s = time.monotonic() + _LAYOUT_FRESH_S
                self._keys.queue_reads(pipeline, addresses)
                return self._keys.in_order(addresses, await pipeline.execute())
