"""Two workers on four partitions give what `replay` gives, whatever happens to them."""

import json
import signal
import sys
from types import SimpleNamespace

import pytest

from tests.events import write_log
from tests.rewrites import FORMATS, native_log
from tests.running import Outputs, goalstream
from tests.traffic import untidy_traffic

# A worker that is killed after a commit and before the send of its outputs.
DIES_BEFORE_SENDING = """
import os, signal
from streams.cli.main import main
from streams.kafka.producer import Producer
deliver = Producer.deliver
async def die(self, messages, timeout_s):
    if any(message.topic.endswith("feedback-sessions") for message in messages):
        os.kill(os.getpid(), signal.SIGKILL)
    await deliver(self, messages, timeout_s)
Producer.deliver = die
main()
"""


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    folder, events = tmp_path_factory.mktemp("log"), untidy_traffic(2000, seed=11)
    whole, half = write_log(folder / "whole", events), len(events) // 2
    counts = json.loads(goalstream("replay", whole, "--out", folder, "--json").stdout)
    halves = write_log(folder / "first", events[:half]), write_log(folder / "second", events[half:])
    return SimpleNamespace(whole=whole, halves=halves, half=half, counts=counts, outputs=Outputs.of_folder(folder))


def assert_same_as_replay(cluster, log):
    names = ("records", "impressions", "clicks", "duplicates", "orphan_clicks", "sessions", "feedback_sessions")
    cluster.wait_for(**{name: log.counts[name] for name in ("records", "orphan_clicks", "sessions")}, goal_updates=1)
    outputs = cluster.outputs(["feedback-sessions", "rerank-signals", "rejects"])
    assert {name: cluster.counts()[name] for name in names} == {name: log.counts[name] for name in names}
    assert outputs.feedback() == log.outputs.feedback()
    assert outputs.counters() == log.outputs.counters()
    assert outputs["rejects"] == []

    def learned_sessions(of):
        updates = sorted(of["goal-updates"], key=lambda update: update["version"])
        return {(update["app"], update["query"]): update["sessions"] for update in updates}

    wanted = learned_sessions(log.outputs)
    cluster.wait_until(
        lambda: learned_sessions(cluster.outputs(["goal-updates"])) == wanted, "each page to be learned once"
    )


def test_live(cluster, log):
    cluster.start_workers(2, "--idle-after", "3s")
    cluster.send(log.whole, "--close")
    assert_same_as_replay(cluster, log)


def test_backlog(cluster, log):
    cluster.send(log.whole, "--close")
    cluster.start_workers(2)
    assert_same_as_replay(cluster, log)


def test_a_worker_killed_midway(cluster, log):
    victim, _ = cluster.start_workers(2)
    cluster.send(log.halves[0])
    cluster.wait_until(lambda: cluster.counts()["feedback_sessions"], "work to be under way")
    victim.kill()
    cluster.send(log.halves[1], "--close")
    assert_same_as_replay(cluster, log)


def test_a_worker_killed_between_commit_and_send(cluster, log):
    cluster.send(log.whole, "--close")
    assert cluster.start_worker(program=(sys.executable, "-c", DIES_BEFORE_SENDING)).wait(90) == -signal.SIGKILL
    assert cluster.counts()["feedback_sessions"] > len(cluster.outputs(["feedback-sessions"])["feedback-sessions"])
    cluster.start_worker()
    assert_same_as_replay(cluster, log)


def test_a_worker_frozen_past_its_timeout_and_woken(cluster, log):
    sleeper, other = cluster.start_workers(2)
    cluster.send(log.halves[0])
    sleeper.send_signal(signal.SIGSTOP)
    cluster.wait_until(lambda: other.log.read_text().endswith("Working on 28 partitions\n"), "the takeover")
    sleeper.send_signal(signal.SIGCONT)
    cluster.send(log.halves[1], "--close")
    assert_same_as_replay(cluster, log)
    assert (sleeper.poll(), other.poll()) == (None, None)


def test_redis_restored_to_an_older_state_under_a_live_worker(cluster, log):
    (worker,) = cluster.start_workers(1)
    worker.send_signal(signal.SIGSTOP)
    snapshot = {key: cluster.redis.dump(key) for key in cluster.redis.keys(f"{cluster.name}:*")}
    worker.send_signal(signal.SIGCONT)
    cluster.send(log.halves[0])
    cluster.wait_for(records=log.half)
    restore = cluster.redis.pipeline().delete(*cluster.redis.keys(f"{cluster.name}:*"))
    for key, value in snapshot.items():
        restore.restore(key, 600_000, value)
    restore.execute()
    cluster.send(log.halves[1], "--close")
    assert_same_as_replay(cluster, log)


@pytest.mark.parametrize("backlog", [False, True], ids=["live", "backlog"])
def test_ubi_records(cluster, tmp_path, backlog):
    files = FORMATS["ubi"](tmp_path, native_log(400))
    counts = json.loads(goalstream("replay", *files, "--out", tmp_path, "--json").stdout)
    if not backlog:
        cluster.start_workers(2, "--idle-after", "3s")
    cluster.send(*files, "--close")
    if backlog:
        cluster.start_workers(2)
    assert_same_as_replay(cluster, SimpleNamespace(counts=counts, outputs=Outputs.of_folder(tmp_path)))
