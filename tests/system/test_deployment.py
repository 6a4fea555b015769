import json
import signal
import sys
import time
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, KafkaProducer

from tests.events import click, show, write_log
from tests.running import goalstream, serving
from tests.servers import Redis


def now(event):
    return event | {"time": event["time"] - show(0)["time"] + round(time.time() * 1000)}


def untyped(event):
    return json.dumps({name: value for name, value in event.items() if name != "type"}).encode()


def test_bad_records_are_set_aside_with_their_offsets_and_the_rest_go_on(cluster):
    clicks = cluster.settings.topic("clicks")
    with closing(KafkaProducer(bootstrap_servers=cluster.settings.servers, compression_type="gzip")) as producer:
        producer.send(cluster.settings.topic("impressions"), untyped(show(0)), b"any key")
        for value in (untyped(click(1, "a", dwell_s=1)), b"\xff not JSON", None, untyped(click(2, "b", dwell_s=50))):
            producer.send(clicks, value, b"key", partition=2)
        producer.flush()
    cluster.start_worker()
    cluster.wait_for(impressions=1, clicks=2, rejected=2)
    outputs = cluster.outputs()
    assert sorted(reject["source"]["offset"] for reject in outputs["rejects"]) == [1, 2]
    assert outputs["rejects"][0]["source"] | {"offset": 0} == {"topic": clicks, "partition": 2, "offset": 0}
    assert outputs.counters()["default", "s"][0] == {"a": {"sat": 0, "unsat": 1}, "b": {"sat": 1, "unsat": 0}}
    assert len(goalstream("tail", "rejects", "--no-follow", *cluster.kafka).stdout.splitlines()) == 2


def test_a_session_closes_in_silence_and_aborted_transactions_do_not_count(cluster):
    cluster.start_workers(1, "--idle-after", "1s", "--session-timeout", "3s")
    with closing(KafkaProducer(bootstrap_servers=cluster.settings.servers, transactional_id=cluster.name)) as producer:
        producer.init_transactions()
        for result, finish in (("a", producer.commit_transaction), ("b", producer.abort_transaction)):
            producer.begin_transaction()
            producer.send(cluster.settings.topic("impressions"), untyped(show(0)), partition=0)
            producer.send(cluster.settings.topic("clicks"), untyped(click(1, result)), partition=1)
            producer.flush()
            finish()
    cluster.wait_for(feedback_sessions=1)
    (record,) = cluster.outputs()["feedback-sessions"]
    assert [result["id"] for result in record["results"]] == ["a"]


def test_records_that_a_rebalance_drops_are_read_again_and_not_taken_for_a_gap(cluster, tmp_path):
    cluster.send(write_log(tmp_path / "log", [show(0), click(1, "a")]), "--close")
    cluster.start_worker("--idle-after", "1s", program=(sys.executable, "-m", "tests.faults.dropping_worker"))
    cluster.wait_for(records=2, feedback_sessions=1)
    (record,) = cluster.outputs()["feedback-sessions"]
    assert [(result["id"], result["clicked"]) for result in record["results"]] == [("a", True)]


def test_the_api_in_front_of_a_worker(cluster, tmp_path):
    cluster.start_worker()
    goalstream("send", "-", "--close", *cluster.kafka, input=goalstream("demo", "--events").stdout)
    with serving(tmp_path, *cluster.both, "--read-timeout", "5s") as call:
        goals = cluster.wait_until(lambda: (g := call("/v1/goals?query=Jaguar")[1]["goals"])[2:] and g, "three goals")
        results = [{"url": goal["results"][0]} for goal in goals]
        assert len(call("/v1/group", {"query": "jaguar", "results": results})[1]["groups"]) > 1
        events = [now(show(0)), *(now(click(n, "a", dwell_s=2)) for n in (1, 2, 3)), {"type": "end"}, show(9e8)]
        reply = call("/v1/events", events)[1]
        assert (reply["accepted"], [one["index"] for one in reply["rejected"]]) == (4, [4, 5])
        cluster.wait_until(lambda: call("/v1/sessions/s")[1]["urls"] == {"a": {"sat": 0, "unsat": 3}}, "the counters")
        ranked = call("/v1/rerank", {"session": "s", "query": "q", "results": [{"id": "a"}, {"id": "b"}]})[1]
        assert [result["id"] for result in ranked["results"]] == ["b", "a"]
        assert call("/healthz")[1]["status"] == "ok"
        assert call("/v1/history?query=jaguar")[1]["periods"]
    assert "jaguar" in goalstream("goals", "--redis", cluster.both[-1], "--group", cluster.name).stdout
    assert len(cluster.outputs(["rejects"])["rejects"]) == 2


def test_without_redis_lists_come_back_in_the_engines_order(cluster, tmp_path):
    request = {"session": "s", "query": "q", "results": [{"id": "a"}, {"id": "b"}]}
    with Redis(tmp_path) as redis, serving(tmp_path, *cluster.kafka, "--redis", redis.url) as call:
        redis.kill()
        status, reply = call("/v1/rerank", request)
        assert (status, reply["degraded"], [result["id"] for result in reply["results"]]) == (200, True, ["a", "b"])
        assert call("/v1/group", request) == (
            200,
            {"basis": "none", "groups": [], "other": ["a", "b"], "degraded": True},
        )
        assert call("/v1/events", show(0))[1]["accepted"] == 1
        assert call("/healthz")[0] == 503


@pytest.mark.parametrize("start", ["latest", "time"])
def test_a_new_group_starts_where_it_is_told_and_a_restart_repeats_nothing(cluster, tmp_path, start):
    cluster.send(write_log(tmp_path / "old", [show(0, session="old")]))
    (worker,) = cluster.start_workers(1, "--start", start if start == "latest" else str(time.time()))
    cluster.send(write_log(tmp_path / "new", [show(1), click(2, "a", dwell_s=1)]))
    cluster.wait_for(impressions=1, clicks=1)
    worker.terminate()
    assert worker.wait(30) == 0
    assert "Traceback" not in worker.log.read_text()
    cluster.send(write_log(tmp_path / "later", [click(3, "a", dwell_s=1)]))
    cluster.start_worker("--start", "latest")
    cluster.wait_for(clicks=2)
    assert (cluster.counts()["records"], cluster.counts()["duplicates"]) == (3, 0)


def test_topics_create_checks_what_exists_and_a_worker_needs_them(cluster):
    assert "created" not in goalstream("topics", "create", *cluster.kafka).stdout
    done = goalstream("worker", *cluster.both, "--topic-prefix", f"{cluster.name}x", check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "goalstream topics create" in done.stderr
    with closing(KafkaAdminClient(bootstrap_servers=cluster.settings.servers)) as admin:
        small = {"configs": {"max.message.bytes": "1000000"}}
        admin.create_topics({f"{cluster.name}-small": small}, wait_for_metadata=True)
    done = goalstream("topics", "create", *cluster.kafka, "--rejects-topic", "small", check=False)
    assert done.returncode == 1
    assert f"max.message.bytes to 1048576 or more on the topic {cluster.name}-small" in done.stderr


def test_a_stalled_worker_fails_the_health_check(cluster, tmp_path):
    (worker,) = cluster.start_workers(1, "--idle-after", "1s")
    with serving(tmp_path, *cluster.both, "--stall-after", "6s", "--read-timeout", "5s") as call:
        assert call("/healthz")[0] == 200
        worker.send_signal(signal.SIGSTOP)
        cluster.wait_until(lambda: call("/healthz")[1].get("status") == "stalled", "the stall to show")
        assert call("/healthz")[0] == 503
        worker.send_signal(signal.SIGCONT)
        cluster.wait_until(lambda: call("/healthz")[0] == 200, "the worker to recover")


def test_clicks_count_once_through_every_kind_of_restart(cluster, tmp_path):
    cluster.send(write_log(tmp_path / "five", [show(0), *(click(n, "a", dwell_s=1) for n in range(1, 6))]))
    for stop in (signal.SIGTERM, signal.SIGKILL, signal.SIGTERM):
        (worker,) = cluster.start_workers(1)
        cluster.wait_for(clicks=5)
        worker.send_signal(stop)
        worker.wait(30)
    cluster.send(write_log(tmp_path / "sixth", [click(6, "a", dwell_s=1)]), "--close")
    cluster.start_worker()
    cluster.wait_for(clicks=6, feedback_sessions=1)
    assert cluster.outputs().counters()["default", "s"][0] == {"a": {"sat": 0, "unsat": 6}}
    assert (cluster.counts()["records"], cluster.counts()["feedback_sessions"]) == (7, 1)
