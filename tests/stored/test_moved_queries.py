"""Version 1 kept Turkish and Greek queries under spellings that case folding no longer gives."""

import gzip
import json
from base64 import b64decode, b64encode
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

import msgspec
import pytest

from models.goals.method import MethodContext
from models.goals.river import RiverMethod
from models.goals.view import GoalView
from models.keys import name_key, normal_query
from streams.settings import PipelineSettings, RedisSettings
from streams.state.migrations import upgrade, upgrade_entries
from streams.state.redis import RedisStore
from streams.state.schema import GOALS_CODEC, QUERY_CODEC, QUERY_PREFIX, Codec, status_address
from streams.state.sqlite import SqliteStore
from streams.state.store import Changes, Commit, Write
from tests.partitioned import TOPOLOGY
from tests.running import Embedded, goalstream
from tests.stored.test_in_flight import restore

V1 = Path(__file__).with_name("v1")
GOALS = json.loads((V1 / "expected.json").read_text())["goals"]["goals"]
OLD_SPELLINGS = ["kırmızı", "i\u0307stanbul", "καφέσ", "ısparta", "ılık", "νερό"]
VIEW, SESSIONS, METHOD = 4, 6, 11
"""Places in a query of version 1."""
(JAGUAR,) = [
    b64decode(line["value"])
    for line in map(json.loads, gzip.decompress((V1 / "export.gz").read_bytes()).splitlines())
    if line.get("key") == QUERY_PREFIX + name_key("default", "jaguar")
]


def stored_as(query, sessions=None):
    """The fixture's busy query under another spelling, as its two keys and values."""
    state = Codec(list).decode(JAGUAR)
    view = msgspec.convert(state[VIEW], GoalView)
    view.query = query
    view.sessions = state[SESSIONS] = sessions or state[SESSIONS]
    state[VIEW] = view
    key = name_key("default", query)
    return {f"q:{key}": msgspec.msgpack.encode(state), f"g:{key}": msgspec.msgpack.encode(view)}


def test_the_embedded_store_moves_them_and_withdraws_the_old_spelling(tmp_path):
    (tmp_path / "goalstream.sqlite").write_bytes(gzip.decompress((V1 / "goalstream.sqlite.gz").read_bytes()))
    with closing(SqliteStore(tmp_path)) as store:
        lease = store.claim("queries/0")
        (status,) = store.fetch([status_address(TOPOLOGY.query_tasks()[0])])
        stored = stored_as("kırmızı") | stored_as("ısparta", 5) | stored_as("isparta", 9)
        writes = [Write(key, value) for key, value in stored.items()]
        store.commit(Commit(lease, lease.offset or 0, Changes(lease.state, status, owned=writes)))
        store._db.execute("PRAGMA user_version = 1")
    with Embedded(folder=tmp_path) as live:
        live.finish()
        assert [goal["id"] for goal in live.goals("KIRMIZI")["goals"]] == [goal["id"] for goal in GOALS]
        assert live.goals("Isparta")["sessions"] == 9
        latest = {update["query"]: len(update["goals"]) for update in live.outputs["goal-updates"]}
        assert (latest["kırmızı"], latest["kirmizi"]) == (0, len(GOALS))
        assert not list(live.pipeline.store.scan("queries/0", "q:" + name_key("default", "kırmızı")))


def test_an_import_moves_them(tmp_path):
    *lines, tail = gzip.decompress((V1 / "export.gz").read_bytes()).splitlines()
    for query, sessions in (("ısparta", 5), ("isparta", 9), ("i\u0307sparta", 7), ("καφέσ", 3)):
        key, value = next(iter(stored_as(query, sessions).items()))
        lines.append(json.dumps({"type": "entry", "key": key, "value": b64encode(value).decode()}).encode())
    (tmp_path / "export.gz").write_bytes(gzip.compress(b"\n".join([*lines, tail])))
    goalstream("import", tmp_path / "export.gz", "--data", tmp_path)
    with Embedded(folder=tmp_path) as live:
        assert (live.goals("ΚΑΦΕΣ")["goals"], live.goals("ISPARTA")["sessions"]) == (GOALS, 9)


@pytest.mark.slow
def test_they_move_to_other_partitions_though_the_upgrade_is_cut_short_at_every_step(redis_url, unique):
    keys, _ = msgspec.msgpack.decode(gzip.decompress((V1 / "redis-and-topics.msgpack.gz").read_bytes()))
    for query in OLD_SPELLINGS:
        task = TOPOLOGY.query_address("default", query).task
        keys |= {f"old:{{{task}}}:{key}".encode(): value for key, value in stored_as(query).items()}
    restore(keys, redis_url, unique)
    old = [TOPOLOGY.goals_address("default", query) for query in OLD_SPELLINGS]
    new = [TOPOLOGY.goals_address("default", normal_query(query)) for query in OLD_SPELLINGS]
    assert len({(one.task, other.task) for one, other in zip(old, new, strict=True) if one.task != other.task}) == 2
    with closing(RedisStore(RedisSettings(redis_url, unique))) as store:
        for steps in count(1):
            with suppress(StopIteration):
                upgrade(store, TOPOLOGY, PipelineSettings(), iter(range(steps)).__next__)
                break
        assert steps > 20
        assert [len(GOALS_CODEC.decode(raw).goals) for raw in store.fetch(new)] == [len(GOALS)] * len(new)
        assert store.fetch(old) == [None] * len(old)


def test_the_river_methods_clusters_keep_their_sessions():
    version_1 = [(30.0, {"car": 20.0, "#0": 9.0, "#1": 4.5}), (10.0, {"cat": 9.0, "#2": 4.5})]
    vectors = {0: {"car": 1.0}, 1: {"car": 1.0}, 2: {"cat": 1.0}}
    state = Codec(list).decode(JAGUAR)
    state[METHOD : METHOD + 2] = "river", msgspec.msgpack.encode(version_1)
    ((_, upgraded),) = upgrade_entries([("q:", msgspec.msgpack.encode(state))])
    clusters = RiverMethod(MethodContext(lambda: vectors), QUERY_CODEC.decode(upgraded).state.method_state).clusters()
    assert [cluster.members for cluster in clusters if cluster.sessions] == [{0: 20, 1: 10}, {2: 10}]
