"""How Redis is reached, and where each value is in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.exceptions import AuthenticationError, RedisClusterException

from streams.errors import GoalstreamError, UnreachableError
from streams.settings import RedisSettings
from streams.stores.base import Address


class Keys:
    """A task's keys share a Redis Cluster hash tag, so that one script can write them all."""

    def __init__(self, settings: RedisSettings) -> None:
        self._prefix, self._cluster = settings.redis_prefix, settings.redis_cluster
        if "{" in self._prefix:
            raise GoalstreamError("--redis-prefix cannot hold a brace")
        self.layout = f"{self._prefix}:layout"
        try:
            redis.connection.parse_url(settings.redis)  # type: ignore[no-untyped-call]
        except ValueError:
            raise GoalstreamError("--redis must be a URL such as redis://127.0.0.1:6379/0") from None
        parts = urlsplit(settings.redis)
        self.server = parts.netloc.rpartition("@")[2] or parts.path

    def of(self, task: str, name: str) -> str:
        """Task "" has the shared keys."""
        return f"{self._prefix}:{{{task}}}:{name}" if task else f"{self._prefix}:{name}"

    def queue_reads(self, pipeline: Any, addresses: Sequence[Address]) -> None:
        """Plain keys go in one MGET, last, unless a cluster has them in different places."""
        plain = []
        for space, task, key in addresses:
            if space == "resident":
                pipeline.execute_command("HGET", self.of(task, "residents"), key)
            elif space == "status":
                pipeline.execute_command("HGET", self.of(task, "head"), "status")
            elif self._cluster:
                pipeline.execute_command("GET", self.of(task, key))
            else:
                plain.append(self.of(task, key))
        if plain:
            pipeline.execute_command("MGET", *plain)

    def in_order(self, addresses: Sequence[Address], replies: list[Any]) -> list[bytes | None]:
        if not (replies and isinstance(replies[-1], list)):
            return replies
        fields, plain = iter(replies), iter(replies[-1])
        return [next(fields if space in ("resident", "status") else plain) for space, _, _ in addresses]

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError as error:
            raise GoalstreamError(f"Redis at {self.server} refused the login: {error}") from None
        except (redis.ConnectionError, redis.TimeoutError, RedisClusterException, TimeoutError) as error:
            cause = str(error) or "no answer in time"
            raise UnreachableError(f"cannot reach Redis at {self.server}: {cause}") from None
        except redis.exceptions.MovedError:
            raise GoalstreamError(f"Redis at {self.server} is a cluster: give --redis-cluster") from None
        except redis.RedisError as error:
            # A pipeline's error quotes the command, values and all.
            cause = str(error).rpartition("caused error: ")[2]
            raise GoalstreamError(f"Redis at {self.server} refused a command: {cause}") from None
