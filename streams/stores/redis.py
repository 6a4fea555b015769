"""The production store, as workers and commands use it."""

import re
import secrets
from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any, Final, NamedTuple

import msgspec
import redis
from redis.backoff import ExponentialBackoff, NoBackoff
from redis.exceptions import NoPermissionError, OutOfMemoryError, ReadOnlyError
from redis.retry import Retry

from streams.errors import FencedError, GoalstreamError, LossError
from streams.settings import RedisSettings
from streams.stores.base import FORMAT_VERSION, Address, Changes, Claim, Write, check_format
from streams.stores.redis_keys import Keys

_CLEAR_OUTBOX: Final = (
    "if redis.call('HGET', KEYS[1], 'token') == ARGV[1] then redis.call('HDEL', KEYS[1], 'outbox') end"
)
_RETRIES: Final = 12
_KEYS_A_READ: Final = 200


class Layout(msgspec.Struct):
    format: int
    partitions: dict[str, int] = {}
    """Of each stage that keeps state."""
    epoch: str = ""
    """Tells this state from any that Redis held before it."""


class Memory(NamedTuple):
    used: int
    limit: int
    """0 for none."""
    policy: str


class RedisStore:
    def __init__(self, settings: RedisSettings, life_ms: int, accept_loss: bool = False) -> None:
        """`life_ms` is how long a task's keys outlive its last commit. Fails at once if Redis is not there."""
        self._keys = Keys(settings)
        self._life_ms = life_ms
        self._is_cluster = settings.redis_cluster
        self._accept_loss = accept_loss
        client: Any = redis.RedisCluster if settings.redis_cluster else redis.Redis
        # A full Redis, or one that has just become a replica, is waited for as a restarting one is.
        passing = (redis.ConnectionError, redis.TimeoutError, OutOfMemoryError, ReadOnlyError)
        patient = Retry(ExponentialBackoff(2, 0.1), _RETRIES, passing)
        with self._keys.explained():
            with client.from_url(settings.redis, socket_timeout=3, retry=Retry(NoBackoff(), 0)) as once:
                once.get(self._keys.layout)
            self._redis = client.from_url(settings.redis, socket_connect_timeout=3, socket_timeout=10, retry=patient)
        self._claim, self._commit = (
            self._redis.register_script(files(__package__).joinpath(name).read_text())
            for name in ("claim.lua", "commit.lua")
        )
        self._clear_outbox = self._redis.register_script(_CLEAR_OUTBOX)

    def close(self) -> None:
        self._redis.close()

    def check_layout(self, partitions: dict[str, int], *, record: bool) -> Layout:
        """Refuses state of another format, or state that was spread over another number of partitions."""
        if record and not self.layout().partitions:
            with self._keys.explained():
                ours = msgspec.json.encode(Layout(FORMAT_VERSION, partitions, secrets.token_hex(4)))
                self._redis.set(self._keys.layout, ours, nx=True, px=self._life_ms)
        if (stored := self.layout()).partitions and stored.partitions != partitions:
            raise GoalstreamError(
                f"the partition count has changed: the state in Redis is spread over {stored.partitions}, but the "
                f"internal topics have {partitions}. Export it, and import it under another --group"
            )
        return stored

    def layout(self) -> Layout:
        """It has no partitions if no worker has run yet."""
        with self._keys.explained():
            raw = self._redis.get(self._keys.layout)
        if raw is None:
            return Layout(FORMAT_VERSION)
        check_format(msgspec.json.decode(raw)["format"], f"Redis at {self._keys.server}")
        return msgspec.json.decode(raw, type=Layout)

    def check_sound(self, epoch: str) -> None:
        """That Redis still holds the state that a worker started with, and will not drop any of it."""
        if self.layout().epoch != epoch:
            raise GoalstreamError(
                f"Redis at {self._keys.server} has lost its state: it was flushed, or restarted without persistence. "
                "Workers that start now will rebuild what Kafka still holds"
            )
        for memory in self.memory():
            if memory.limit and memory.policy != "noeviction":
                raise GoalstreamError(
                    f"Redis at {self._keys.server} evicts keys ({memory.policy}), which would drop live state: "
                    "set maxmemory-policy to noeviction"
                )
        with self._keys.explained():
            self._redis.pexpire(self._keys.layout, self._life_ms)

    def memory(self) -> list[Memory]:
        """Of each primary. Empty if this user may not ask."""
        with self._keys.explained():
            try:
                if self._is_cluster:
                    found = [self._redis.info("memory", target_nodes=node) for node in self._redis.get_primaries()]
                else:
                    found = [self._redis.info("memory")]
            except NoPermissionError:
                return []
        return [Memory(one["used_memory"], one.get("maxmemory", 0), one.get("maxmemory_policy", "")) for one in found]

    def claim(self, task: str) -> Claim:
        token, keys = secrets.token_hex(8), [self._keys.of(task, name) for name in ("head", "residents")]
        with self._keys.explained():
            found = self._claim(keys, [token, self._life_ms, int(self._accept_loss)])
        if not found:
            raise LossError(f"part of the state of {task} has been evicted or deleted from Redis")
        serial, offset, state, outbox = found
        return Claim(task, token, int(serial or 0), int(offset) if offset else None, state or b"", outbox or b"")

    def holds(self, claim: Claim) -> bool:
        with self._keys.explained():
            token, serial = self._redis.hmget(self._keys.of(claim.task, "head"), "token", "serial")
        return bool(token == claim.token.encode() and int(serial or 0) == claim.serial)

    def residents(self, task: str) -> Iterator[bytes]:
        with self._keys.explained():
            # A scan can give a field twice.
            return iter(dict(self._redis.hscan_iter(self._keys.of(task, "residents"), count=1000)).values())

    def scan(self, task: str, prefix: str) -> Iterator[tuple[str, bytes]]:
        start = self._keys.of(task, "")
        with self._keys.explained():
            found = set(self._redis.scan_iter(re.sub(r"[][*?\\]", r"\\\g<0>", start + prefix) + "*", count=5000))
        keys = sorted(key.decode().removeprefix(start) for key in found)
        for first in range(0, len(keys), _KEYS_A_READ):
            some = keys[first : first + _KEYS_A_READ]
            values = self.fetch([Address("owned", task, key) for key in some])
            yield from ((key, value) for key, value in zip(some, values, strict=True) if value)

    def commit(self, claim: Claim, offset: int, changes: Changes, outbox: bytes) -> None:
        keys, task = self._keys, claim.task
        start = keys.of(task, "")
        names = [start + "head", start + "residents", *[start + write.key for write in changes.owned]]
        previous = "" if claim.offset is None else claim.offset
        values: list[bytes | str | int] = [claim.token, claim.serial, previous, offset, changes.state, changes.status]
        values += (outbox, self._life_ms, len(changes.residents))
        for key, value in changes.residents.items():
            values += (key, value or b"")
        for write in changes.owned:
            values += (write.value, write.keep_ms)
        # Shared values belong to no hash tag. They go first, so they exist before anything names them.
        self.put(*changes.shared)
        with keys.explained():
            if not self._commit(names, values):
                raise FencedError(f"{task} has another owner, or its stored state has changed")
        claim.serial, claim.offset = claim.serial + 1, offset

    def put(self, *writes: Write) -> None:
        if writes:
            with self._keys.explained():
                pipeline = self._redis.pipeline(transaction=False)
                for key, value, _, keep_ms, if_absent in writes:
                    name = self._keys.of("", key)
                    command = ("SET", name, value, "PX", keep_ms, *["NX"] * if_absent) if value else ("DEL", name)
                    pipeline.execute_command(*command)
                pipeline.execute()

    def clear_outbox(self, claim: Claim) -> None:
        with self._keys.explained():
            self._clear_outbox([self._keys.of(claim.task, "head")], [claim.token])

    def fetch(self, addresses: Sequence[Address]) -> list[bytes | None]:
        with self._keys.explained():
            pipeline = self._redis.pipeline(transaction=False)
            self._keys.queue_reads(pipeline, addresses)
            return self._keys.in_order(addresses, pipeline.execute())
