import asyncio
import gzip
import json
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from streams.runtime.assignment import STAGE_CLASSES
from streams.runtime.envelopes import EnvelopeCodec
from streams.settings import KafkaSettings, PipelineSettings, RedisSettings
from streams.stages.base import TaskFactory
from streams.stages.route import RouteStage
from streams.state.commands import Commands
from streams.state.migrations import upgrade_redis
from streams.state.redis import RedisStore
from streams.state.schema import QUERY_CODEC
from streams.state.versions import FORMAT_VERSION
from tests.events import click, show
from tests.partitioned import TOPOLOGY
from tests.running import Embedded, goalstream
from tests.stored.make import SEARCH
from tests.stored.test_in_flight import restore


# A version gets its fixture when it is released.
@pytest.fixture(params=range(1, FORMAT_VERSION))
def stored(request):
    return Path(__file__).with_name(f"v{request.param}")


def assert_learned_as_before(live, stored):
    expected = json.loads((stored / "expected.json").read_text())
    assert live.goals("jaguar")["goals"] == expected["goals"]["goals"] != []
    assert [one.query for one in asyncio.run(live.insights.queries("default", "agu")).queries] == ["jaguar"]
    assert live.history("jaguar") == expected["history"]
    assert live.group(**SEARCH, facet="kind")["groups"] == expected["facet"]["groups"]
    return expected["goals"]["sessions"]


def test_the_embedded_store_opens_whole_and_goes_on(stored, tmp_path):
    (tmp_path / "goalstream.sqlite").write_bytes(gzip.decompress((stored / "goalstream.sqlite.gz").read_bytes()))
    with Embedded(folder=tmp_path) as live:
        sessions = assert_learned_as_before(live, stored)
        assert live.overview()["alerts"][0]["kind"] == "shift"
        live.send(click(810, "sku", session="open", dwell_s=50), show(811, session="once")).finish()
        assert (live.urls("open"), live.goals("jaguar")["sessions"]) == ({"sku": (1, 1), "car0": (1, 0)}, sessions + 1)
        assert (live.counts["skipped"], live.counts["faults"]) == (1, 0)


def test_an_export_is_imported(stored, tmp_path):
    goalstream("import", stored / "export.gz", "--data", tmp_path)
    with Embedded(folder=tmp_path) as live:
        assert_learned_as_before(live, stored)


def test_redis_and_the_internal_topics_open(stored, redis_url, unique):
    keys, envelopes = msgspec.msgpack.decode(gzip.decompress((stored / "redis-and-topics.msgpack.gz").read_bytes()))
    restore(keys, redis_url, unique)
    with closing(RedisStore(RedisSettings(redis_url, unique))) as store:
        assert store.check_layout(TOPOLOGY.stateful_partitions(), record=False).epoch
        upgrade_redis(store, PipelineSettings())
        wiring = TaskFactory(store, TOPOLOGY, PipelineSettings(), Commands())
        stages = {task: wiring.load(task, STAGE_CLASSES.get(task.stage, RouteStage)).stage for task in TOPOLOGY.tasks()}
        assert sum(stage.counts["impressions"] for stage in stages.values()) == 703
        task = TOPOLOGY.session_tasks()[TOPOLOGY.session_partition("default", "open")]
        assert len(stages[task].table.open["default", "open"].events) == 4
        assert QUERY_CODEC.decode(store.fetch([TOPOLOGY.query_address("default", "jaguar")])[0]).state.view.goals
    codec = EnvelopeCodec(KafkaSettings(), "00")
    assert [bool(codec.decode(topic.rpartition("-")[2], value).records) for topic, value in envelopes.items()] == [
        True
    ] * 4
