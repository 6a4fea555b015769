from contextlib import closing
from dataclasses import replace

import pytest
import redis

from streams.errors import FencedError, GoalstreamError, LossError
from streams.settings import RedisSettings
from streams.state.redis import RedisStore
from streams.state.store import Commit
from tests.servers import free_ports
from tests.streams.state.test_contract import changes, visible


@pytest.fixture
def store(redis_url, unique):
    with closing(RedisStore(RedisSettings(redis_url, unique))) as store:
        yield store


@pytest.fixture
def client(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client


def test_every_key_has_the_prefix_and_an_expiry_and_a_tasks_keys_share_a_hash_tag(store, client, unique):
    before = set(client.keys())
    store.check_layout({"sessions": 1}, record=True)
    store.commit(Commit(store.claim("a"), 1, changes()))
    keys = set(client.keys()) - before
    assert {key.decode() for key in keys} == {
        f"{unique}:{name}" for name in ("layout", "t", "{a}:head", "{a}:residents", "{a}:q")
    }
    assert all(client.pttl(key) > 0 for key in keys)


def test_a_commit_retried_after_a_timeout_succeeds_once(store):
    lease = store.claim("a")
    retry = replace(lease)
    store.commit(Commit(lease, 1, changes()))
    store.commit(Commit(retry, 1, changes()))
    assert retry == lease
    assert store.holds(retry)


def test_a_full_redis_takes_none_of_a_commit(store, client):
    lease = store.claim("a")
    store.commit(Commit(lease, 1, changes()))
    store._patience_s = 0.2
    client.config_set("maxmemory", 1)
    try:
        with pytest.raises(GoalstreamError, match="maxmemory"):
            store.commit(Commit(lease, 2, replace(changes(b"2"), open_state={"s": None}, shared=[])))
    finally:
        client.config_set("maxmemory", 0)
    assert visible(store) == [b"open1", b"owned1", b"status1"]


def test_another_partition_count_or_format_is_refused(store, client, unique):
    store.check_layout({"sessions": 4}, record=True)
    with pytest.raises(GoalstreamError, match="partition count"):
        store.check_layout({"sessions": 8}, record=True)
    client.set(f"{unique}:layout", '{"format": 99}')
    with pytest.raises(GoalstreamError, match="format version 99"):
        store.check_layout({"sessions": 4}, record=True)


def test_sessions_that_have_been_evicted_are_noticed(store, client, unique, redis_url):
    store.commit(Commit(lease := store.claim("a"), 1, changes()))
    client.delete(f"{unique}:{{a}}:residents")
    with pytest.raises(FencedError):
        store.commit(Commit(lease, 2, changes()))
    with pytest.raises(LossError, match="evicted or deleted"):
        store.claim("a")
    with closing(RedisStore(RedisSettings(redis_url, unique), accept_loss=True)) as resigned:
        assert resigned.claim("a").offset == 1
    assert store.claim("a").offset == 1


@pytest.mark.parametrize("hidden", [["maxmemory"], ["maxmemory", "maxmemory_policy"]])
def test_eviction_is_noticed_where_info_leaves_fields_out(store, client, monkeypatch, hidden):
    epoch = store.check_layout({"sessions": 1}, record=True).epoch
    info = store._redis.info
    client.config_set("maxmemory-policy", "volatile-lru")
    try:
        # A server that states that it has no limit never evicts.
        store.check_sound(epoch)
        monkeypatch.setattr(store._redis, "info", lambda part: {k: v for k, v in info(part).items() if k not in hidden})
        with pytest.raises(GoalstreamError, match=r"evicts keys \(volatile-lru\)"):
            store.check_sound(epoch)
    finally:
        client.config_set("maxmemory-policy", "noeviction")
    store.check_sound(epoch)


def test_an_error_shows_no_password():
    with pytest.raises(GoalstreamError, match=r"cannot reach Redis at 127\.0\.0\.1") as raised:
        RedisStore(RedisSettings(f"redis://user:hunter2@127.0.0.1:{free_ports(1)[0]}", "x"))
    assert "hunter2" not in str(raised.value)
