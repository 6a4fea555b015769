"""Both stores are held to the same rules."""

import time
from contextlib import closing
from dataclasses import replace

import pytest

from streams.errors import FencedError
from streams.settings import RedisSettings
from streams.state.redis import RedisStore
from streams.state.sqlite import SqliteStore
from streams.state.store import Address, Changes, Commit, Write


@pytest.fixture(params=["sqlite", "redis"])
def store(request, unique):
    is_redis = request.param == "redis"
    with closing(
        RedisStore(RedisSettings(request.getfixturevalue("redis_url"), unique)) if is_redis else SqliteStore(None)
    ) as store:
        yield store


def changes(mark=b"1"):
    owned, shared = [Write("q", b"owned" + mark, 60_000)], [Write("t", b"shared", 60_000)]
    return Changes(b"state" + mark, b"status" + mark, {"s": b"open" + mark}, owned, shared)


def visible(store, task="a"):
    return store.fetch([Address("open", task, "s"), Address("owned", task, "q"), Address("status", task)])


def test_a_new_task_is_empty(store):
    lease = store.claim("a")
    assert (lease.offset, lease.state, lease.outbox, list(store.open_state("a"))) == (None, b"", b"", [])
    assert visible(store) == [None, None, None]


@pytest.mark.parametrize("offset", [0, 7])
def test_the_next_owner_finds_state_offset_and_outbox(store, offset):
    store.commit(Commit(store.claim("a"), offset, changes(), b"unsent"))
    lease = store.claim("a")
    assert (lease.offset, lease.state, lease.outbox) == (offset, b"state1", b"unsent")
    assert list(store.open_state("a")) == [b"open1"]
    assert visible(store) == [b"open1", b"owned1", b"status1"]
    assert store.fetch([Address("shared", key="t")]) == [b"shared"]
    assert [list(store.scan("a", prefix)) for prefix in ("q", "g")] == [[("q", b"owned1")], []]
    assert visible(store, "b") == [None, None, None]
    store.commit(Commit(lease, offset + 1, changes()))


def test_an_earlier_owner_can_change_nothing(store):
    earlier = store.claim("a")
    store.commit(Commit(earlier, 1, changes(), b"unsent"))
    later = store.claim("a")
    with pytest.raises(FencedError):
        store.commit(Commit(earlier, 2, changes(b"2")))
    store.clear_outbox(earlier)
    assert (store.holds(earlier), store.holds(later)) == (False, True)
    assert visible(store) == [b"open1", b"owned1", b"status1"]
    assert store.claim("a").outbox == b"unsent"


def test_a_refused_commit_holds_up_none_of_those_that_came_with_it(store):
    leases = [store.claim(task) for task in "abc"]
    store.claim("b")
    with pytest.raises(FencedError) as refusal:
        store.commit(*(Commit(lease, 1, changes()) for lease in leases))
    assert refusal.value.tasks == ("b",)
    assert [visible(store, task)[0] for task in "abc"] == [b"open1", None, b"open1"]
    assert list(map(store.holds, leases)) == [True, False, True]


def test_an_owner_that_is_ahead_of_a_restored_store_is_refused(store):
    lease = store.claim("a")
    store.commit(Commit(lease, 1, changes()))
    with pytest.raises(FencedError):
        store.commit(Commit(replace(lease, serial=lease.serial + 3, offset=9), 10, changes(b"2")))
    assert visible(store)[0] == b"open1"


def test_a_shared_value_can_be_put_without_a_claim(store):
    store.put(Write("model", b"weights", 60_000))
    assert store.fetch([Address("shared", key="model")]) == [b"weights"]


def test_a_delivered_outbox_is_not_found_again(store):
    lease = store.claim("a")
    store.commit(Commit(lease, 1, changes(), b"sent"))
    store.clear_outbox(lease)
    assert store.claim("a").outbox == b""


def test_a_large_commit_with_deletions(store):
    lease, names = store.claim("a"), [str(n) for n in range(12_000)]
    owned = [Write(name, name.encode(), 60_000) for name in names]
    store.commit(Commit(lease, 1, Changes(b"", b"", {name: name.encode() for name in names}, owned)))
    store.commit(Commit(lease, 2, Changes(b"", b"", dict.fromkeys(names[1:]))))
    assert list(store.open_state("a")) == [b"0"]
    assert store.fetch([Address("owned", "a", name) for name in names]) == [name.encode() for name in names]


def test_an_update_is_made_from_the_latest_stored_value(store):
    def update(old):
        if old is None and isinstance(store, RedisStore):
            # Only Redis has other writers, and one gets in between this read and its write.
            store.put(Write("item", b"title", 60_000))
        return (old or b"title" * isinstance(store, SqliteStore)) + b" price"

    store.put(Write("item", b"", 60_000, update))
    store.put(Write("item", b"", 60_000, update))
    assert store.fetch([Address("shared", key="item")]) == [b"title price price"]
    store.put(Write("item", b"", 60_000, lambda _: b""))
    assert store.fetch([Address("shared", key="item")]) == [None]


def test_old_lasting_values_are_dropped_by_their_prefix(store):
    store.put(Write("t:old", b"1"), Write("other", b"1"))
    time.sleep(0.3)
    store.put(Write("t:new", b"1"))
    store.drop_older("t:", 250)
    assert store.fetch([Address("shared", key=key) for key in ("t:old", "other", "t:new")]) == [None, b"1", b"1"]
