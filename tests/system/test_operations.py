"""Commands, backups and alerts, through Kafka and Redis."""

import json
import re
import urllib.request
from pathlib import Path

import redis

from tests.events import click, show, write_log
from tests.receiver import receiver
from tests.running import goalstream, serving
from tests.servers import Redis, free_ports, redis_cluster
from tests.streams.stages.test_drift import MIXED, step, traffic
from tests.system.cluster import Cluster, health

DEPLOY = Path(__file__).parents[2] / "deploy"


def stored(cluster):
    """Every value of the deployment, as one string."""
    client = cluster.redis
    return repr(
        [client.hgetall(k) if client.type(k) == b"hash" else client.get(k) for k in client.keys(f"{cluster.name}*")]
    )


def test_what_is_forgotten_does_not_come_back_when_kafka_is_read_again(cluster, tmp_path):
    events = [event | {"query": "private query"} for event in traffic(60, lambda _: [0.5, 0.5, 0], spacing_s=120)]
    events += [show(7200, session="private-1", user="private"), click(7201, "a", session="private-1", dwell_s=1)]
    events += [show(7202, session="private-2"), show(7203, session="bystander")]
    cluster.send(write_log(tmp_path / "log", events))
    worker = cluster.start_worker("--idle-after", "1s")
    cluster.wait_for(records=len(events), goal_updates=1)
    assert "private query" in stored(cluster)
    for order in (["--user", "private"], ["--session", "private-2"], ["--query", "Private Query"]):
        assert goalstream("forget", *order, *cluster.both).stdout.startswith("Done.\n")
    assert ("private" in stored(cluster), "bystander" in stored(cluster)) == (False, True)
    assert all(cluster.redis.pttl(key) > 0 for key in cluster.redis.keys(f"{cluster.name}*"))
    worker.kill()
    worker.wait()
    cluster.redis.delete(*cluster.redis.keys(f"{cluster.name}*"))
    cluster.start_worker("--idle-after", "1s")
    cluster.wait_for(records=len(events), skipped=2, feedback_sessions=30)
    assert ("private" in stored(cluster), "bystander" in stored(cluster)) == (False, True)


def test_a_replay_moves_into_redis_and_an_export_rolls_live_workers_back(cluster, tmp_path):
    events = traffic(400, lambda n: [0.7, 0.3, 0] if n < 200 else [0, 0, 1])
    first = [event for event in events if event["time"] < show(200 * 600)["time"]]
    goalstream("replay", write_log(tmp_path / "first", first), "--data", tmp_path / "laptop")
    goalstream("export", tmp_path / "laptop.gz", "--data", tmp_path / "laptop")
    assert "not yet applied" in goalstream("import", tmp_path / "laptop.gz", *cluster.both).stdout
    cluster.send(tmp_path / "first")
    cluster.start_workers(2)
    cluster.wait_for(records=len(first))
    goalstream("export", tmp_path / "redis.gz", *cluster.both)

    def goals(*where):
        return json.loads(goalstream("goals", "jaguar", "--json", *where).stdout) | {"id": 0, "time": 0, "version": 0}

    on_laptop, in_redis = goals("--data", tmp_path / "laptop"), ["--redis", cluster.both[-1], "--group", cluster.name]
    assert goals(*in_redis) == on_laptop
    cluster.send(write_log(tmp_path / "rest", events[len(first) :]), "--close")
    clicked = len({event["session"] for event in events if event["type"] == "click"})
    cluster.wait_until(lambda: goals(*in_redis)["sessions"] == clicked, "each page to be learned once")
    assert len(goals(*in_redis)["goals"]) == 3
    assert "Done" in goalstream("import", tmp_path / "redis.gz", *cluster.both).stdout
    assert goals(*in_redis) == on_laptop
    newest = max(cluster.outputs(["goal-updates"])["goal-updates"], key=lambda update: update["version"])
    assert newest["goals"] == on_laptop["goals"]


def test_a_backlog_gives_one_alert_which_reaches_the_webhook_and_the_metrics(cluster, tmp_path):
    events = traffic(3000, lambda n: [0.8, 0.2, 0] if n < 1500 else [0.2, 0.8, 0], spacing_s=60)
    cluster.send(write_log(tmp_path / "log", events), "--close")
    (port,) = free_ports(1)
    with receiver(500) as hook, serving(tmp_path, *cluster.both) as call:
        lag = re.findall(r'^goalstream_lag_records\{stage="route".* (.*)', call("/metrics")[1], re.M)
        assert sum(map(float, lag)) == len(events) + 12
        cluster.start_worker("--webhook", hook.url, "--health-port", str(port))
        cluster.wait_for(records=len(events), sessions=3000, drift_alerts=1)
        hook.status = 200
        cluster.wait_until(lambda: hook.taken, "the webhook")
        call("/v1/rerank", {"session": "s", "query": "jaguar", "results": MIXED})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        cluster.wait_until(lambda: health(port) == 200, "the worker to be healthy")
        exposed = call("/metrics")[1] + direct.open(f"http://127.0.0.1:{port}/metrics").read().decode()
        overview = call("/v1/overview")[1]
    assert (
        [body["alert"] for body in hook.taken]
        == cluster.outputs(["drift-alerts"])["drift-alerts"]
        == overview["alerts"]
    )
    assert (len(hook.taken), overview["top"][0]["query"], "jaguar" in exposed) == (1, "jaguar", False)
    used = (DEPLOY / "alerts.yml").read_text() + (DEPLOY / "grafana/dashboards/goalstream.json").read_text()
    assert set(re.findall(r"goalstream_\w+", used)) - set(re.findall(r"^goalstream_\w+", exposed, re.M)) == set()
    report = json.loads(goalstream("status", "--json", *cluster.both).stdout)
    assert [(worker["tasks"], worker["memory_mb"] > 50) for worker in report["workers"]] == [(28, True)]
    assert report["stores"][0]["policy"] == "noeviction"


def test_with_redis_slow_lists_come_back_in_the_engines_order_and_then_recover(kafka_address, unique, tmp_path):
    request = {"session": "s", "query": "q", "results": [{"id": "a"}, {"id": "b"}]}
    with (
        Redis(tmp_path) as server,
        Cluster(kafka_address, server.url, unique, tmp_path, partitions=1) as cluster,
        serving(tmp_path, *cluster.both) as call,
    ):
        with server.frozen():
            assert all(call(path, request)[1]["degraded"] for path in ("/v1/rerank", "/v1/group") * 40)
            assert call("/livez")[0] == 200
        cluster.wait_until(lambda: "degraded" not in call("/v1/rerank", request)[1], "whole answers")
        assert goalstream("status", *cluster.both, check=False).returncode == 1, "no worker has ever run"


def test_a_three_node_redis_cluster(kafka_address, unique, tmp_path):
    events = traffic(200, step([0.5, 0.5, 0], None))
    with (
        redis_cluster(tmp_path) as nodes,
        Cluster(kafka_address, nodes[0].url, unique, tmp_path, redis_cluster=True) as cluster,
    ):
        cluster.send(write_log(tmp_path / "log", [{"type": "item", "id": "x", "title": "X"}, *events]), "--close")
        cluster.start_worker()
        cluster.wait_for(records=len(events) + 1, sessions=200, goal_updates=1)
        with serving(tmp_path, *cluster.both, "--read-timeout", "2s") as call:
            grouping = {"query": "jaguar", "results": [*MIXED, {"id": "x"}], "session": "s199"}
            cluster.wait_until(lambda: len(call("/v1/group", grouping)[1]["groups"]) == 2, "the goals")
            assert "degraded" not in call("/v1/rerank", grouping)[1]
        goalstream("export", tmp_path / "backup", *cluster.both)
        assert "Done" in goalstream("import", tmp_path / "backup", *cluster.both).stdout
        assert len(json.loads(goalstream("status", "--json", *cluster.both).stdout)["stores"]) == 3
        assert all(redis.Redis.from_url(node.url).dbsize() for node in nodes)
