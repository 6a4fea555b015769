"""A real Redis Cluster, with slots that move."""

import asyncio
import threading
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import redis
from redis.crc import key_slot

from streams.errors import FencedError, LossError
from streams.settings import RedisSettings
from streams.state.redis import RedisStore
from streams.state.redis_keys import Keys
from streams.state.redis_reader import RedisReader
from streams.state.store import Address, Changes, Commit, Write
from tests.servers import Redis, free_ports, wait_until
from tests.streams.state.test_contract import changes, visible

TASK = "queries/0"


class Migration:
    """Moves a task's slot, a step at a time, as `redis-cli --cluster reshard` does."""

    def __init__(self, store, nodes, target=None):
        self.start = store.keys.of(TASK, "")
        self.slot = key_slot(self.start.encode())
        self.clients = {node.port: redis.Redis(host="127.0.0.1", port=node.port) for node in nodes}
        source = store._redis.get_node_from_key(self.start).port
        self.port = target.port if target else next(port for port in self.clients if port != source)
        self.source = self.clients[source]
        self.target = self.clients[self.port]
        self.slot_is_moving = True
        self._set(self.target, "IMPORTING", self.source)
        self._set(self.source, "MIGRATING", self.target)

    def move(self, *names):
        self.source.migrate("127.0.0.1", self.port, [self.start + name for name in names], 0, 5000)

    def finish(self):
        self.slot_is_moving = False
        while keys := self.source.execute_command("CLUSTER GETKEYSINSLOT", self.slot, 100):
            self.source.migrate("127.0.0.1", self.port, keys, 0, 5000)
        for client in (self.target, self.source, *self.clients.values()):
            self._set(client, "NODE", self.target)

    def _set(self, client, state, other):
        client.execute_command("CLUSTER SETSLOT", self.slot, state, other.execute_command("CLUSTER MYID"))


@pytest.fixture
def settings(redis_nodes, unique):
    return RedisSettings(redis_nodes[0].url, unique, True)


@pytest.fixture
def store(settings):
    with closing(RedisStore(settings)) as store:
        yield store


@pytest.fixture
def successor(settings):
    with closing(RedisStore(settings)) as store:
        yield store


@pytest.fixture
def migrate(store, redis_nodes):
    begun = []

    def begin():
        begun.append(Migration(store, redis_nodes))
        return begun[0]

    yield begin
    if begun[0].slot_is_moving:
        begun[0].finish()


def served(settings, *addresses):
    async def read():
        reader = RedisReader(settings)
        try:
            return await reader.fetch(addresses)
        finally:
            await reader.close()

    return asyncio.run(read())


@pytest.mark.parametrize("moved", [[], ["head"], ["residents"], ["q"], ["head", "residents", "q"]])
def test_a_commit_waits_for_a_slot_that_is_moving(store, successor, migrate, moved):
    store.commit(Commit(lease := store.claim(TASK), 1, changes()))
    migration = migrate()
    if moved:
        migration.move(*moved)
    second = changes(b"2")
    second.owned.append(Write("new", b"new", 60_000))
    second.open_state["other"] = b"other"
    assert store.holds(lease)
    threading.Timer(0.5, migration.finish).start()
    store.commit(Commit(lease, 2, second, b"unsent"))
    assert visible(store, TASK) == [b"open2", b"owned2", b"status2"]

    later = successor.claim(TASK)
    assert (later.offset, later.state, later.outbox) == (2, b"state2", b"unsent")
    with pytest.raises(FencedError):
        store.commit(Commit(lease, 3, changes(b"stale")))
    successor.commit(Commit(later, 3, Changes(b"", b"status3", {"s": None}, [Write("q", b"")])))
    assert store.claim(TASK).offset == 3
    assert visible(store, TASK) == [None, None, b"status3"]
    assert list(store.open_state(TASK)) == [b"other"]
    assert list(store.scan(TASK, "n")) == [("new", b"new")]
    assert all(store._redis.pttl(migration.start + name) > 0 for name in ("head", "residents", "new"))


def test_the_last_open_value_can_be_deleted_on_a_node_that_is_giving_the_slot_away(store, migrate):
    store.commit(Commit(lease := store.claim(TASK), 1, changes()))
    migrate()
    store.commit(Commit(lease, 2, replace(changes(b"2"), open_state={"s": None, "unknown": None})))
    assert visible(store, TASK) == [None, b"owned2", b"status2"]
    assert store.claim(TASK).offset == 2


def test_lost_open_state_is_noticed_while_a_slot_moves(store, migrate):
    store.commit(Commit(store.claim(TASK), 1, changes()))
    store._redis.delete(migrate().start + "residents")
    with pytest.raises(LossError):
        store.claim(TASK)


def test_a_slot_moves_to_a_node_that_had_none(store, settings, redis_nodes, tmp_path):
    store.commit(Commit(lease := store.claim(TASK), 1, changes()))
    port, bus = free_ports(2)
    with Redis(tmp_path, "--cluster-enabled", "yes", "--cluster-port", bus, port=port) as added:
        nodes = [*redis_nodes, added]
        clients = [redis.Redis.from_url(node.url) for node in nodes]
        name = clients[-1].execute_command("CLUSTER MYID").decode()
        for client in clients[:-1]:
            client.execute_command("CLUSTER MEET", "127.0.0.1", port, bus)
        wait_until(lambda: all(name in str(client.cluster("nodes")) for client in clients), "the node to be known")
        wait_until(lambda: clients[-1].cluster("info")["cluster_state"] == "ok", "the node to join")
        migration = Migration(store, nodes, added)
        try:
            migration.move("head", "residents", "q")
            store.commit(Commit(lease, 2, changes(b"2")))
            assert served(settings, Address("owned", TASK, "q")) == [b"owned2"]
        finally:
            migration.source.execute_command("CLUSTER SETSLOT", migration.slot, "STABLE")
            for client in clients[:-1]:
                client.execute_command("CLUSTER FORGET", name)


@pytest.mark.parametrize("shared", [[], changes().shared])
def test_a_full_cluster_is_waited_for(store, redis_nodes, shared):
    lease = store.claim(TASK)
    clients = [redis.Redis.from_url(node.url) for node in redis_nodes]
    for client in clients:
        client.config_resetstat()
        client.config_set("maxmemory", 1)

    def make_room():
        wait_until(lambda: any("errorstat_OOM" in client.info("errorstats") for client in clients), "a refusal")
        for client in clients:
            client.config_set("maxmemory", 0)

    operator = threading.Thread(target=make_room)
    operator.start()
    try:
        store.commit(Commit(lease, 1, replace(changes(), shared=shared)))
    finally:
        operator.join()
    assert visible(store, TASK) == [b"open1", b"owned1", b"status1"]


@pytest.mark.parametrize(("partitions", "shards", "most"), [(128, 32, 4), (4, 4, 1), (12, 3, 5), (100, 10, 11)])
def test_each_stage_spreads_evenly_over_shards(partitions, shards, most):
    keys = Keys(RedisSettings("redis://127.0.0.1", "p", True))
    for stage in ("sessions", "queries", "ranker", "join"):
        slots = [key_slot(keys.of(f"{stage}/{n}", "head").encode()) for n in range(partitions)]
        assert max(Counter(slot * shards // 16384 for slot in slots).values()) <= most


def test_new_state_records_its_hash_tags(store, settings, unique):
    assert store.check_layout({"queries": 1}, record=True).spread_tags
    store.commit(Commit(store.claim(TASK), 1, changes()))
    assert store._redis.get(f"{unique}:{{1337}}:queries/0:q") == b"owned1"
    assert served(settings, Address("owned", TASK, "q")) == [b"owned1"]


def test_state_with_tasks_names_for_hash_tags_opens_whole(store, settings, unique):
    store._redis.set(f"{unique}:layout", '{"format": 1, "partitions": {"queries": 1}, "epoch": "00"}')
    store._redis.hset(f"{unique}:{{{TASK}}}:head", mapping={"serial": 1, "offset": 7, "residents": 0})
    store._redis.set(f"{unique}:{{{TASK}}}:q", "old")
    with closing(RedisStore(settings)) as opened:
        assert opened.claim(TASK).offset == 7
        assert not opened.check_layout({"queries": 1}, record=True).spread_tags
        assert list(opened.scan(TASK, "q")) == [("q", b"old")]
    assert served(settings, Address("owned", TASK, "q")) == [b"old"]
