"""How Redis is reached, and where each value is in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any, Final
from urllib.parse import urlsplit

import msgspec
import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import AuthenticationError, RedisClusterException

from streams.errors import GoalstreamError, UnreachableError
from streams.settings import RedisSettings
from streams.state.store import Address

_SLOT_BITS: Final = 14


class Keys:
    """A task's keys share a Redis Cluster hash tag, so that one script can write them all."""

    def __init__(self, settings: RedisSettings) -> None:
        self._prefix = settings.redis_prefix
        self._cluster = settings.redis_cluster
        self.spread_tags = self._cluster
        """Whether hash tags are chosen to spread tasks evenly over the slots. Otherwise a task's name is its tag."""
        if "{" in self._prefix:
            raise GoalstreamError("--redis-prefix cannot hold a brace")
        self.layout = f"{self._prefix}:layout"
        try:
            redis.connection.parse_url(settings.redis)  # type: ignore[no-untyped-call]
        except ValueError:
            raise GoalstreamError("--redis must be a URL such as redis://127.0.0.1:6379/0") from None
        parts = urlsplit(settings.redis)
        self.server = parts.netloc.rpartition("@")[2] or parts.path

    def follow(self, layout: bytes | None) -> None:
        """Names keys as the stored layout does. Where there is none yet, it names them as a new layout will."""
        self.spread_tags = msgspec.json.decode(layout).get("spread_tags", False) if layout else self._cluster

    def of(self, task: str, name: str) -> str:
        """Task "" has the shared keys."""
        if not task:
            return f"{self._prefix}:{name}"
        if self.spread_tags:
            return f"{self._prefix}:{{{_spread_tag(task)}}}:{task}:{name}"
        return f"{self._prefix}:{{{task}}}:{name}"

    def queue_reads(self, pipeline: Any, addresses: Sequence[Address]) -> None:
        """Plain keys go in one MGET, last, unless a cluster has them in different places."""
        plain = []
        for space, task, key in addresses:
            if space == "open":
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
        fields = iter(replies)
        plain = iter(replies[-1])
        return [next(fields if space in ("open", "status") else plain) for space, _, _ in addresses]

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


@cache
def _spread_tag(task: str) -> int:
    """Part of the stored format.

    With its bits reversed, each partition number falls in the middle of the widest gap that the lower numbers have
    left. So any equal ranges of slots get nearly equal shares of a stage, however many partitions it has.
    """
    stage, _, partition = task.rpartition("/")
    if not partition.isdecimal():
        return _tags_by_slot()[key_slot(task.encode())]
    reversed_bits = int(f"{int(partition):0{_SLOT_BITS}b}"[::-1], 2)
    return _tags_by_slot()[(key_slot(stage.encode()) + reversed_bits) % REDIS_CLUSTER_HASH_SLOTS]


@cache
def _tags_by_slot() -> dict[int, int]:
    """The lowest number that hashes to each slot."""
    tags: dict[int, int] = {}
    for tag in count():
        tags.setdefault(key_slot(b"%d" % tag), tag)
        if len(tags) == REDIS_CLUSTER_HASH_SLOTS:
            break
    return tags
