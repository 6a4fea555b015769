"""The production store. Workers write it; `serve` only reads."""

import asyncio
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from typing import Any, Final
from urllib.parse import urlsplit

import msgspec
import redis
import redis.asyncio
from redis.backoff import ExponentialBackoff, NoBackoff
from redis.retry import Retry

from streams.errors import FencedError, GoalstreamError, UnreachableError
from streams.stores.base import FORMAT_VERSION, Address, Changes, Claim, Write, check_format

_CLEAR_OUTBOX: Final = (
    "if redis.call('HGET', KEYS[1], 'token') == ARGV[1] then redis.call('HDEL', KEYS[1], 'outbox') end"
)
_RETRIES: Final = 12
_READ_CONNECTIONS: Final = 64
_COMMITS_A_REFRESH: Final = 1000


class _Layout(msgspec.Struct):
    format: int
    partitions: dict[str, int] = {}


class _Keys:
    """Key names. A task's keys share a Redis Cluster hash tag, so that one script can write them all."""

    def __init__(self, url: str, prefix: str) -> None:
        self._prefix = prefix
        self.layout = f"{prefix}:layout"
        try:
            redis.connection.parse_url(url)  # type: ignore[no-untyped-call]
        except ValueError:
            raise GoalstreamError("--redis must be a URL such as redis://127.0.0.1:6379/0") from None
        parts = urlsplit(url)
        self.server = parts.netloc.rpartition("@")[2] or parts.path

    def of(self, task: str, name: str) -> str:
        return f"{self._prefix}:{{{task}}}:{name}"

    def shared(self, key: str) -> str:
        return f"{self._prefix}:{key}"

    def queue_reads(self, pipeline: Any, addresses: Sequence[Address]) -> None:
        for space, task, key in addresses:
            if space == "resident":
                pipeline.hget(self.of(task, "residents"), key)
            elif space == "status":
                pipeline.hget(self.of(task, "head"), "status")
            else:
                pipeline.get(self.of(task, key) if space == "owned" else self.shared(key))

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (redis.ConnectionError, redis.TimeoutError, TimeoutError) as error:
            raise UnreachableError(
                f"cannot reach Redis at {self.server}: {str(error) or 'no answer in time'}"
            ) from None
        except redis.RedisError as error:
            raise GoalstreamError(f"Redis at {self.server} refused a command: {error}") from None


class RedisStore:
    def __init__(self, url: str, prefix: str, life_ms: int) -> None:
        """`life_ms` is how long a task's keys outlive its last commit."""
        self._keys = _Keys(url, prefix)
        self._url = url
        self._life_ms = life_ms
        self._redis: Any = redis.Redis.from_url(
            url, socket_connect_timeout=3, socket_timeout=30, retry=Retry(ExponentialBackoff(2, 0.1), _RETRIES)
        )
        self._commit = self._redis.register_script(files(__package__).joinpath("commit.lua").read_text())
        self._clear_outbox = self._redis.register_script(_CLEAR_OUTBOX)

    def close(self) -> None:
        self._redis.close()

    def ping(self) -> None:
        """Fails at once, where any other call would retry through a restart of Redis."""
        with (
            self._keys.explained(),
            redis.Redis.from_url(self._url, socket_timeout=3, retry=Retry(NoBackoff(), 0)) as once,
        ):
            once.ping()

    def check_layout(self, partitions: dict[str, int], *, record: bool) -> None:
        """Refuses state of another format, or state that was spread over another number of partitions."""
        if record:
            with self._keys.explained():
                ours = msgspec.json.encode(_Layout(FORMAT_VERSION, partitions))
                self._redis.set(self._keys.layout, ours, nx=True, px=self._life_ms)
        if (stored := self.partitions()) and stored != partitions:
            raise GoalstreamError(
                f"the state in Redis is spread over {stored} partitions, but the internal topics have {partitions}: "
                "recreate them as they were, or start afresh with another --group"
            )

    def partitions(self) -> dict[str, int]:
        """Of each stage that keeps state. Empty if no worker has run yet."""
        with self._keys.explained():
            raw = self._redis.get(self._keys.layout)
        layout = msgspec.json.decode(raw, type=_Layout) if raw else _Layout(FORMAT_VERSION)
        check_format(layout.format, f"Redis at {self._keys.server}")
        return layout.partitions

    def claim(self, task: str) -> Claim:
        token, head = secrets.token_hex(8), self._keys.of(task, "head")
        with self._keys.explained():
            steps = self._redis.pipeline().hset(head, "token", token).pexpire(head, self._life_ms)
            serial, offset, state, outbox = steps.hmget(head, "serial", "offset", "state", "outbox").execute()[-1]
        return Claim(task, token, int(serial or 0), offset and int(offset), state or b"", outbox or b"")

    def holds(self, claim: Claim) -> bool:
        with self._keys.explained():
            token, serial = self._redis.hmget(self._keys.of(claim.task, "head"), "token", "serial")
        return bool(token == claim.token.encode() and int(serial or 0) == claim.serial)

    def residents(self, task: str) -> Iterator[bytes]:
        with self._keys.explained():
            # A scan can give a field twice.
            return iter(dict(self._redis.hscan_iter(self._keys.of(task, "residents"), count=1000)).values())

    def scan(self, task: str, prefix: str) -> Iterator[bytes]:
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", self._keys.of(task, prefix)) + "*"
        with self._keys.explained():
            keys = list(set(self._redis.scan_iter(pattern, count=5000)))
            for first in range(0, len(keys), 200):
                yield from filter(None, self._redis.mget(keys[first : first + 200]))

    def commit(self, claim: Claim, offset: int, changes: Changes, outbox: bytes) -> None:
        keys, task = self._keys, claim.task
        names = [keys.of(task, "head"), keys.of(task, "residents"), *(keys.of(task, w.key) for w in changes.owned)]
        previous = "" if claim.offset is None else claim.offset
        values: list[bytes | str | int] = [
            claim.token,
            claim.serial,
            previous,
            offset,
            changes.state,
            changes.status,
            outbox,
        ]
        values += (self._life_ms, len(changes.residents))
        for key, value in changes.residents.items():
            values += (key, value or b"")
        for write in changes.owned:
            values += (write.value, write.keep_ms)
        with keys.explained():
            # Shared values belong to no hash tag. They go first, so they exist before anything names them.
            if changes.shared or not claim.serial % _COMMITS_A_REFRESH:
                pipeline = self._redis.pipeline(transaction=False).pexpire(keys.layout, self._life_ms)
                for write in changes.shared:
                    pipeline.set(keys.shared(write.key), write.value, px=write.keep_ms, nx=write.if_absent)
                pipeline.execute()
            if not self._commit(names, values):
                raise FencedError(f"{task} has another owner, or its stored state has changed")
        claim.serial, claim.offset = claim.serial + 1, offset

    def put(self, write: Write) -> None:
        with self._keys.explained():
            self._redis.set(self._keys.shared(write.key), write.value, px=write.keep_ms)

    def clear_outbox(self, claim: Claim) -> None:
        with self._keys.explained():
            self._clear_outbox([self._keys.of(claim.task, "head")], [claim.token])

    def fetch(self, addresses: Sequence[Address]) -> list[bytes | None]:
        with self._keys.explained():
            pipeline = self._redis.pipeline(transaction=False)
            self._keys.queue_reads(pipeline, addresses)
            return list(pipeline.execute())


class RedisReader:
    """Reads for the API: one round trip, and never longer than the timeout."""

    def __init__(self, url: str, prefix: str, timeout_ms: int) -> None:
        self._keys = _Keys(url, prefix)
        self._timeout_s = timeout_ms / 1000
        pool = redis.asyncio.BlockingConnectionPool.from_url(url, max_connections=_READ_CONNECTIONS)
        self._redis = redis.asyncio.Redis.from_pool(pool)

    async def close(self) -> None:
        await self._redis.aclose()

    async def fetch(self, addresses: Sequence[Address]) -> list[bytes | None]:
        with self._keys.explained():
            async with asyncio.timeout(self._timeout_s), self._redis.pipeline(transaction=False) as pipeline:
                self._keys.queue_reads(pipeline, addresses)
                return await pipeline.execute()
