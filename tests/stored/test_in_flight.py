"""A release was stopped with sessions open or held, and with unread records in its internal topics."""

import gzip
from contextlib import closing
from pathlib import Path
from random import Random

import msgspec
import pytest
import redis

from streams.settings import PipelineSettings, RedisSettings
from streams.state.migrations import upgrade_redis
from streams.state.redis import RedisStore
from streams.state.schema import EMBEDDED, TaskId
from tests.events import MIN, at
from tests.faults.harness import learned_pages
from tests.partitioned import TOPOLOGY, as_a_backlog
from tests.running import Embedded
from tests.streams.stages.test_late_data import by_arrival, traffic

EVENTS = traffic("s", 0, 100 * MIN, 8)


def was_read(event, version):
    """Under version 2 the clicks had stalled, so it was holding sessions for them."""
    stopped_s = 45 * MIN if version == 2 and event["type"] == "click" else 90 * MIN
    return event["time"] < at(stopped_s)


def restore(keys, redis_url, prefix):
    with redis.Redis.from_url(redis_url) as client:
        for key, value in keys.items():
            name = prefix.encode() + key.removeprefix(b"old")
            client.hset(name, mapping=value) if isinstance(value, dict) else client.set(name, value)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.slow
def test_it_ends_as_a_run_that_was_never_stopped(version, redis_url, unique):
    fixture = Path(__file__).with_name(f"v{version}") / "in-flight.msgpack.gz"
    keys, unread, published = msgspec.msgpack.decode(gzip.decompress(fixture.read_bytes()))
    restore(keys, redis_url, unique)
    read = [event for event in EVENTS if was_read(event, version)]
    rest = by_arrival(read[-300:] + [event for event in EVENTS if not was_read(event, version)])
    with closing(RedisStore(RedisSettings(redis_url, unique))) as store, Embedded() as whole:
        upgrade_redis(store, PipelineSettings())
        queued = {TaskId(stage, partition): values for stage, partition, values in unread}
        outputs, counts = as_a_backlog(rest, Random(1), 100, store, unread=queued, first_offset=len(read))
        for record in published:
            results = [{"converted": False} | result for result in record["results"]]
            outputs["feedback-sessions"].append({"arm": None, **record, "results": results, "version": 1})
        whole.send(*EVENTS).finish()
        assert outputs.feedback() == whole.outputs.feedback()
        assert len(outputs["feedback-sessions"]) == counts["feedback_sessions"] + counts["amended_feedback_sessions"]
        assert learned_pages(store, TOPOLOGY) == learned_pages(whole.pipeline.store, EMBEDDED)
        for name in ("sessions", "feedback_sessions", "impressions", "clicks", "orphan_clicks", "rejected", "faults"):
            assert counts[name] == whole.counts[name], name
        assert counts["duplicates"] == 300


def test_a_commit_that_was_cut_short_while_a_slot_moved_is_finished(redis_url, unique):
    fixture = Path(__file__).with_name("v2") / "in-flight.msgpack.gz"
    keys, *_ = msgspec.msgpack.decode(gzip.decompress(fixture.read_bytes()))
    (residents,) = (key for key in keys if key.endswith(b"residents") and b"sessions/0" in key)
    sessions = {name.decode(): value for name, value in keys.pop(residents).items()}
    journal = [sessions, {"other": (b"value", 60_000)}]
    keys[residents.replace(b"residents", b"head")][b"journal"] = msgspec.msgpack.encode(journal)
    restore(keys, redis_url, unique)
    with closing(RedisStore(RedisSettings(redis_url, unique))) as store:
        upgrade_redis(store, PipelineSettings())
        assert len(list(store.open_state("sessions/0"))) == len(sessions) > 0
        assert list(store.scan("sessions/0", "other")) == [("other", b"value")]
