"""The production store, as workers and commands use it."""

import re
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.resources import files
from itertools import chain
from typing import Any, Final, NamedTuple, TypeVar

import hiredis
import msgspec
import redis
from redis.backoff import ExponentialBackoff, NoBackoff
from redis.cluster import ClusterNode
from redis.exceptions import (
    ClusterError,
    NoPermissionError,
    OutOfMemoryError,
    ReadOnlyError,
    RedisClusterException,
)
from redis.retry import Retry

from streams.errors import FencedError, GoalstreamError, LossError
from streams.settings import RedisSettings
from streams.state.redis_keys import Keys
from streams.state.schema import counters_key, pack
from streams.state.store import LASTING_MS, Address, Changes, Commit, CountersWrite, Lease, Write
from streams.state.versions import FORMAT_VERSION, check_format

_CLAIM: Final = files(__package__).joinpath("claim.lua").read_text()
_COMMIT: Final = files(__package__).joinpath("commit.lua").read_text()
_SWAP: Final = files(__package__).joinpath("swap.lua").read_text()
_COUNTERS: Final = files(__package__).joinpath("counters.lua").read_text()
_HOLD: Final = (
    "local held = redis.call('GET', KEYS[1]) if held and held ~= ARGV[1] and ARGV[3] == '0' then return held end "
    "redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]) return ARGV[1]"
)
_IF_OWNER: Final = (
    "if redis.call('HGET', KEYS[1], 'token') == ARGV[1] then redis.call(ARGV[2], KEYS[1], unpack(ARGV, 3)) end"
)
_DROP_OLDER: Final = "if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[1]) then redis.call('DEL', KEYS[1]) end"
_TRANSIENT: Final = (
    redis.ConnectionError,
    redis.TimeoutError,
    OutOfMemoryError,
    ReadOnlyError,
    ClusterError,
    RedisClusterException,
)
"""A full Redis, one that has just become a replica, and a slot that is moving are waited for as a restart is."""
_PATIENCE_S: Final = 20
_KEYS_A_READ: Final = 200

_T = TypeVar("_T")
_Command = tuple[Any, ...]


class StoredLayout(msgspec.Struct):
    format: int
    partitions: dict[str, int] = {}
    """Of each stage that keeps state."""
    epoch: str = ""
    """Tells this state from any that Redis held before it."""
    spread_tags: bool = False
    """See `Keys.spread_tags`. It is fixed for the life of the state."""
    is_upgrading: bool = False
    """Workers of an earlier release stop when they see the new `format`, so it is set before the upgrade begins."""


class Memory(NamedTuple):
    used: int
    limit: int
    """0 for none, or if the server does not say."""
    policy: str
    may_evict: bool


class _Packer:
    """redis-py's own packer encodes each argument in Python, which costs more than the rest of a commit."""

    def pack(self, name: str, *values: Any) -> list[bytes]:
        words: Any = *name.split(), *values
        return [hiredis.pack_command(words)]


class _Cluster(redis.RedisCluster):
    # These are the attempts at one command. Each TRYAGAIN in the later half of them sleeps for 50 ms.
    RedisClusterRequestTTL = 6

    def get_node(self, host: Any = None, port: Any = None, node_name: str | None = None) -> Any:
        """redis-py knows only nodes that have slots, so it fails when redirected to one that is getting its first."""
        node = self.nodes_manager.get_node(host, port, node_name)
        if node is None and host:
            node = ClusterNode(host, port, "primary")  # type: ignore[no-untyped-call]
            self.nodes_manager.nodes_cache[node.name] = node
        return node


class RedisStore:
    def __init__(self, settings: RedisSettings, accept_loss: bool = False) -> None:
        """Fails at once if Redis is not there."""
        self.keys = Keys(settings)
        self._is_cluster = settings.redis_cluster
        self._accept_loss = accept_loss
        self.run: Callable[[Callable[[], Any]], Any] = lambda request: request()
        """Every request goes through this. A worker replaces it, so that its event loop does not wait for Redis."""
        # The cluster client would ignore this list of errors, so neither client retries by itself.
        self._retry = Retry(ExponentialBackoff(2, 0.1), -1, _TRANSIENT)
        self._patience_s = _PATIENCE_S
        client: Any = _Cluster if settings.redis_cluster else redis.Redis
        never = Retry(NoBackoff(), 0)
        with self.keys.explained():
            with client.from_url(settings.redis, socket_timeout=3, retry=never) as once:
                self.keys.follow(once.get(self.keys.layout))
            self._redis = client.from_url(
                settings.redis, socket_connect_timeout=3, socket_timeout=10, retry=never, command_packer=_Packer()
            )

    def close(self) -> None:
        """A request that another thread is waiting on fails at once."""
        self._patience_s = 0
        self._redis.close()

    def check_layout(self, partitions: dict[str, int], *, record: bool) -> StoredLayout:
        """Refuses state of a newer format, or state that was spread over another number of partitions."""
        if record and not self.layout().partitions:
            ours = StoredLayout(FORMAT_VERSION, partitions, secrets.token_hex(4), self.keys.spread_tags)
            self._call(self._redis.set, self.keys.layout, msgspec.json.encode(ours), nx=True, px=LASTING_MS)
        if (stored := self.layout()).partitions and stored.partitions != partitions:
            raise GoalstreamError(
                f"the partition count has changed: the state in Redis is spread over {stored.partitions}, but the "
                f"internal topics have {partitions}. Export it, and import it under another --group"
            )
        return stored

    def set_layout(self, layout: StoredLayout) -> None:
        self._call(self._redis.set, self.keys.layout, msgspec.json.encode(layout), px=LASTING_MS)

    def layout(self) -> StoredLayout:
        """It has no partitions if no worker has run yet."""
        raw = self._call(self._redis.get, self.keys.layout)
        self.keys.follow(raw)
        if raw is None:
            return StoredLayout(FORMAT_VERSION)
        check_format(msgspec.json.decode(raw)["format"], f"Redis at {self.keys.server}")
        return msgspec.json.decode(raw, type=StoredLayout)

    def check_sound(self, epoch: str) -> None:
        """That Redis still holds the state that a worker started with, and will not drop any of it."""
        if self.layout().epoch != epoch:
            raise GoalstreamError(
                f"Redis at {self.keys.server} has lost its state: it was flushed, or restarted without persistence. "
                "Workers that start now will rebuild what Kafka still holds"
            )
        for memory in self.memory():
            if memory.may_evict:
                raise GoalstreamError(
                    f"Redis at {self.keys.server} evicts keys ({memory.policy}), which would drop live state: "
                    "set maxmemory-policy to noeviction"
                )
        self._call(self._redis.pexpire, self.keys.layout, LASTING_MS)

    def hold(self, key: str, value: bytes, lease_ms: int, replace: bool = False) -> bytes:
        """Sets a shared value for a while, unless another is set. Returns the one that is."""
        held: bytes = self._scripts([_script(_HOLD, [self.keys.of("", key)], value, lease_ms, int(replace))])[0]
        return held

    def memory(self) -> list[Memory]:
        """Of each primary. Empty if this user may not ask."""

        def ask() -> list[Memory]:
            try:
                if self._is_cluster:
                    return [_memory(self._redis.get_redis_connection(node)) for node in self._redis.get_primaries()]
                return [_memory(self._redis)]
            except NoPermissionError:
                return []

        return self._call(ask)

    def claim(self, task: str) -> Lease:
        token = secrets.token_hex(8)
        (found,) = self._scripts([_script(_CLAIM, [self.keys.of(task, "head")], token, LASTING_MS)])
        serial, offset, state, outbox, expected = found
        lease = Lease(task, token, int(serial or 0), int(offset) if offset else None, state or b"", outbox or b"")
        residents = self._call(self._redis.hlen, self.keys.of(task, "residents"))
        if residents != int(expected or 0) and self.holds(lease):
            if not self._accept_loss:
                raise LossError(f"part of the state of {task} has been evicted or deleted from Redis")
            self._change_heads([lease], "HSET", "residents", residents)
        return lease

    def holds(self, lease: Lease) -> bool:
        token, serial = self._call(self._redis.hmget, self.keys.of(lease.task, "head"), "token", "serial")
        return bool(token == lease.token.encode() and int(serial or 0) == lease.serial)

    def open_state(self, task: str) -> Iterator[bytes]:
        name = self.keys.of(task, "residents")
        # A scan can give a field twice.
        return iter(self._call(lambda: dict(self._redis.hscan_iter(name, count=1000))).values())

    def scan(self, task: str, prefix: str) -> Iterator[tuple[str, bytes]]:
        keys = self._scan_keys(task, prefix)
        for first in range(0, len(keys), _KEYS_A_READ):
            some = keys[first : first + _KEYS_A_READ]
            values = self.fetch([Address("owned", task, key) for key in some])
            yield from ((key, value) for key, value in zip(some, values, strict=True) if value)

    def commit(self, *commits: Commit) -> None:
        # Shared values belong to no hash tag. They go first, so they exist before anything names them.
        self.put(*(write for one in commits for write in one.changes.shared))
        counters = self._counters_scripts([write for one in commits for write in one.changes.counters])
        scripts = [self._commit_script(*one) for one in commits]
        refused = []
        for (lease, offset, _, _), is_accepted in zip(commits, self._scripts(scripts, counters), strict=True):
            if is_accepted:
                lease.serial += 1
                lease.offset = offset
            else:
                refused.append(lease.task)
        if refused:
            raise FencedError(*refused)

    def put(self, *writes: Write) -> None:
        commands = []
        updates = []
        for key, value, keep_ms, update in writes:
            name = self.keys.of("", key)
            if update:
                updates.append((name, update, keep_ms))
            else:
                commands.append(("SET", name, value, "PX", keep_ms) if value else ("DEL", name))
        self.pipelined(commands)
        # An update that another writer has overtaken is made again, from that writer's value.
        while updates:
            found = zip(updates, self.pipelined([("GET", name) for name, _, _ in updates]), strict=True)
            swaps = [_script(_SWAP, [name], old or b"", update(old), life) for (name, update, life), old in found]
            updates = [one for one, is_done in zip(updates, self.pipelined(swaps), strict=True) if not is_done]

    def drop_older(self, prefix: str, age_ms: int) -> None:
        names = [self.keys.of("", key) for key in self._scan_keys("", prefix)]
        for first in range(0, len(names), _KEYS_A_READ):
            some = names[first : first + _KEYS_A_READ]
            self.pipelined([_script(_DROP_OLDER, [name], LASTING_MS - age_ms) for name in some])

    def clear_outbox(self, *leases: Lease) -> None:
        self._change_heads(leases, "HDEL", "outbox")

    def fetch(self, addresses: Sequence[Address]) -> list[bytes | None]:
        def read() -> list[bytes | None]:
            pipeline = self._redis.pipeline(transaction=False)
            self.keys.queue_reads(pipeline, addresses)
            return self.keys.in_order(addresses, pipeline.execute())

        return self._call(read)

    def _scan_keys(self, task: str, prefix: str) -> list[str]:
        start = self.keys.of(task, "")
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", start + prefix) + "*"
        found = self._call(lambda: set(self._redis.scan_iter(pattern, count=5000)))
        return sorted(key.decode().removeprefix(start) for key in found)

    def _commit_script(self, lease: Lease, offset: int, changes: Changes, outbox: bytes) -> _Command:
        previous = "" if lease.offset is None else lease.offset
        start = self.keys.of(lease.task, "")
        owned = {start + write.key: (write.value, write.keep_ms) for write in changes.owned}
        values = [lease.token, lease.serial, previous, offset, changes.checkpoint, changes.status, outbox, LASTING_MS]
        values.append(len(changes.open_state))
        for key, value in changes.open_state.items():
            values += (key, value or b"")
        values += chain.from_iterable(owned.values())
        return _script(_COMMIT, [start + "head", start + "residents", *owned], *values)

    def _counters_scripts(self, writes: Sequence[CountersWrite]) -> list[_Command]:
        """The hashes share no slot with their task, so they go ahead of its commit, and a repeat does no harm."""
        names = [self.keys.of("", counters_key(write.app, write.session)) for write in writes]
        values = [
            (version, keep_ms, pack({"url": table.urls_as_sent(), "domain": table.domains}) if table else b"")
            for _, _, version, table, keep_ms in writes
        ]
        if self._is_cluster:
            return [_script(_COUNTERS, [name], *some) for name, some in zip(names, values, strict=True)]
        return [_script(_COUNTERS, names, *chain.from_iterable(values))] if writes else []

    def _change_heads(self, leases: Sequence[Lease], *command: str | int) -> None:
        """Does nothing for a lease that is void."""
        self._scripts([_script(_IF_OWNER, [self.keys.of(one.task, "head")], one.token, *command) for one in leases])

    def _scripts(self, scripts: Sequence[_Command], before: Sequence[_Command] = ()) -> list[Any]:
        """Gives the replies of these scripts, which run after those `before`. On one server, it is one round trip."""
        if not self._is_cluster:
            return self.pipelined([*before, *scripts])[len(before) :]
        # A cluster's pipeline keeps no order between nodes.
        self.pipelined(before)
        return [self._call(self._redis.execute_command, *script) for script in scripts]

    def pipelined(self, commands: Sequence[_Command]) -> list[Any]:
        def run() -> Any:
            pipeline = self._redis.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return pipeline.execute()

        return self._call(run) if commands else []

    def _call(self, function: Callable[..., _T], *arguments: Any, **options: Any) -> _T:
        asked_s = time.monotonic()

        def give_up_if_late(error: Exception) -> None:
            if time.monotonic() - asked_s >= self._patience_s:
                raise error

        with self.keys.explained():
            request = partial(function, *arguments, **options)
            reply: _T = self.run(partial(self._retry.call_with_retry, request, give_up_if_late))
            return reply


def _script(source: str, names: list[str], *values: Any) -> _Command:
    # EVALSHA would fail on a node that is getting its first slot, because redis-py loads no scripts there.
    return "EVAL", source, len(names), *names, *values


def _memory(node: Any) -> Memory:
    """Managed services leave fields out of INFO. A limit that is not stated must be taken to exist."""
    info = node.info("memory")
    policy = info.get("maxmemory_policy", "")
    if not policy:
        with suppress(redis.ResponseError):
            policy = node.config_get("maxmemory-policy").get("maxmemory-policy", "")
    may_evict = policy not in ("", "noeviction") and info.get("maxmemory") != 0
    return Memory(info["used_memory"], info.get("maxmemory", 0), policy, may_evict)
