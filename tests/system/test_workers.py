"""A worker's two processes, its agreement with the others, and what it leaves in Redis."""

from contextlib import ExitStack
from urllib.parse import quote

import psutil
import pytest

from tests.events import click, convert, show, write_log
from tests.running import goalstream
from tests.servers import redis_cluster, wait_until
from tests.streams.stages.test_drift import traffic
from tests.system.cluster import Cluster
from tests.system.test_deployment import now
from tests.system.test_losses import last_words


@pytest.fixture
def cluster(kafka_address, redis_url, unique, tmp_path):
    with Cluster(kafka_address, redis_url, unique, tmp_path, partitions=1) as cluster:
        yield cluster


def test_workers_with_different_settings_refuse_to_mix_unless_the_change_is_meant(cluster):
    (first,) = cluster.start_workers(1)
    refused = last_words(cluster.start_worker("--satisfied-dwell", "10s", "--max-move", "3"))
    assert "--max-move, --satisfied-dwell" in refused
    assert first.poll() is None
    second = cluster.start_worker("--satisfied-dwell", "10s", "--change-settings")
    assert "--satisfied-dwell" in last_words(first)
    second.terminate()
    second.wait(30)
    cluster.send(write_log(cluster.folder / "log", [show(0), click(1, "a", dwell_s=6)]))
    cluster.start_worker("--satisfied-dwell", "5s")
    cluster.wait_for(clicks=1)
    assert cluster.outputs().counters()["default", "s"][0] == {"a": {"sat": 1, "unsat": 0}}


def test_when_either_process_dies_the_other_ends(cluster):
    (worker,) = cluster.start_workers(1)
    psutil.Process(worker.pid).children()[0].kill()
    assert "learning process has died" in last_words(worker)
    (worker,) = cluster.start_workers(1)
    (learning,) = psutil.Process(worker.pid).children()
    worker.kill()
    wait_until(lambda: not learning.is_running() or learning.status() == psutil.STATUS_ZOMBIE, "the child to end")


def test_each_half_runs_alone(cluster):
    cluster.send(write_log(cluster.folder / "log", traffic(60, lambda _: [0.5, 0.5, 0])), "--close")
    live = cluster.start_worker("--role", "live")
    cluster.wait_for(sessions=60)
    assert (psutil.Process(live.pid).children(), cluster.counts()["goal_updates"]) == ([], 0)
    live.terminate()
    assert live.wait(30) == 0
    cluster.start_worker("--role", "learning")
    cluster.wait_for(goal_updates=1)


def test_send_close_closes_only_what_it_sent(cluster):
    def sent(*events, close):
        cluster.send(write_log(cluster.folder / "log", list(map(now, events))), *["--close"] * close)

    sent(show(0, session="live"), show(0, session="live", app="shop"), close=False)
    sent(show(0), click(0, "a"), close=True)
    cluster.start_worker()
    cluster.wait_for(feedback_sessions=1)
    sent(click(0, "a", session="live", dwell_s=60), click(0, "a", session="live", dwell_s=60, app="shop"), close=False)
    cluster.wait_for(clicks=3)
    assert [urls for urls, _ in cluster.outputs().counters().values()] == [{"a": {"sat": 1, "unsat": 0}}] * 3
    assert cluster.counts()["sessions"] == 1


def test_a_crawler_stops_nobody_on_topics_of_the_default_size(cluster):
    names = [[f"https://shop.example/{n}/{k}/".ljust(350, "x") for k in range(10)] for n in range(180)]
    events = [show(n, f"i{n}", [{"url": name} for name in some], f"q{n}") for n, some in enumerate(names)]
    events += [
        click(n + k / 20, name, f"i{n}", dwell_s=40) for n, some in enumerate(names) for k, name in enumerate(some)
    ]
    cluster.send(write_log(cluster.folder / "log", events), "--close")
    cluster.start_worker()
    cluster.wait_for(feedback_sessions=180)
    assert (cluster.counts()["rejected"], cluster.redis.hlen(f"{cluster.name}:counters:default:s")) == (0, 1802)


@pytest.mark.parametrize("is_cluster", [False, True])
def test_any_client_reads_a_sessions_counters_with_one_hgetall(kafka_address, redis_url, unique, tmp_path, is_cluster):
    url, who = "https://en.wikipedia.org/wiki/Sun", {"app": "a:b", "session": "{s} ü/1", "user": "anna"}
    key = f"{unique}:counters:a%3Ab:{quote(who['session'], safe='')}"
    with ExitStack() as stack:
        address = stack.enter_context(redis_cluster(tmp_path))[0].url if is_cluster else redis_url
        cluster = stack.enter_context(Cluster(kafka_address, address, unique, tmp_path, 1, is_cluster))
        cluster.start_worker()

        def counters_after(*events):
            records = cluster.counts()["records"] + len(events)
            cluster.send(write_log(tmp_path / "log", events))
            cluster.wait_for(records=records, clicks=3, conversions=records - 4)
            return {name.decode(): int(value) for name, value in cluster.redis.hgetall(key).items()}

        clicks = [click(2 * n, url, dwell_s=dwell_s, **who) for n, dwell_s in enumerate([2, 2, 60], 1)]
        found = counters_after(show(0, results=[{"url": url}], **who), *clicks)
        assert found.pop("version") == cluster.outputs()["rerank-signals"][-1]["version"]
        domain = "wikipedia.org"
        assert found == {
            f"url:sat:{url}": 1,
            f"url:unsat:{url}": 2,
            f"domain:sat:{domain}": 1,
            f"domain:unsat:{domain}": 2,
        }
        assert 1800 < cluster.redis.ttl(key) <= 3600
        converted = counters_after(convert(10, url) | who)
        assert converted | {"version": 0} == {"version": 0, f"url:sat:{url}": 3, f"domain:sat:{domain}": 3}
        assert goalstream("forget", "--user", "anna", *cluster.both).stdout.startswith("Done.")
        assert not cluster.redis.exists(key)
