"""What Kafka or Redis has lost is named, and never passed over."""

import signal
from contextlib import closing

import pytest
from kafka import KafkaAdminClient, TopicPartition

from streams.kafka.topics import create_topics
from tests.events import click, show, write_log
from tests.running import goalstream
from tests.servers import Redis, wait_until
from tests.system.cluster import Cluster


@pytest.fixture
def cluster(kafka_address, redis_url, unique, tmp_path):
    with Cluster(kafka_address, redis_url, unique, tmp_path, partitions=1) as cluster:
        yield cluster


@pytest.fixture
def admin(kafka_address):
    with closing(KafkaAdminClient(bootstrap_servers=kafka_address)) as admin:
        yield admin


def send_clicks(cluster, seconds):
    cluster.send(write_log(cluster.folder / "log", [show(0), *(click(n, "a", dwell_s=1) for n in seconds)]))


def last_words(worker):
    assert worker.wait(90) == 1
    return worker.log.read_text().splitlines()[-1]


def test_records_lost_to_retention(cluster, admin):
    send_clicks(cluster, [1])
    worker = cluster.start_worker()
    cluster.wait_for(clicks=1)
    worker.send_signal(signal.SIGSTOP)
    # The first may be in a fetch that was already on its way.
    for seconds in ([2], [3, 4, 5]):
        send_clicks(cluster, seconds)
    admin.delete_records({TopicPartition(cluster.settings.topic("clicks"), 0): 4})
    worker.send_signal(signal.SIGCONT)
    assert "unread records to retention" in last_words(worker)
    assert "--accept-loss" in last_words(cluster.start_worker())
    cluster.start_worker("--accept-loss")
    cluster.wait_until(lambda: cluster.counts()["clicks"] + cluster.counts()["lost_records"] == 5, "the rest")
    assert cluster.counts()["lost_records"] >= 2


def test_a_recreated_topic_even_if_it_has_grown_past_the_old_one(cluster, admin):
    send_clicks(cluster, [1, 2])
    worker = cluster.start_worker()
    cluster.wait_for(clicks=2)
    worker.send_signal(signal.SIGSTOP)
    admin.delete_topics([clicks := cluster.settings.topic("clicks")])
    wait_until(lambda: clicks not in admin.list_topics(), "the topic to go")
    create_topics(cluster.settings, 1, None)
    send_clicks(cluster, [3, 4, 5])
    worker.send_signal(signal.SIGCONT)
    assert "recreated" in last_words(worker)
    assert "recreated" in last_words(cluster.start_worker())
    cluster.start_worker("--accept-loss")
    cluster.wait_for(clicks=5)


def test_a_changed_partition_count(cluster, admin):
    (worker,) = cluster.start_workers(1)
    admin.create_partitions({cluster.settings.topic("clicks"): 3})
    assert "partition count" in last_words(worker)
    send_clicks(cluster, [1])
    worker = cluster.start_worker()
    cluster.wait_until(lambda: cluster.counts()["clicks"], "an input's new partitions to be read")
    admin.create_partitions({cluster.settings.stage_topic("sessions"): 2})
    assert "partition count" in last_words(worker)
    assert "another --group" in last_words(cluster.start_worker())


def test_a_redis_that_evicts_or_is_flushed(kafka_address, unique, tmp_path):
    with Redis(tmp_path) as server, Cluster(kafka_address, server.url, unique, tmp_path, partitions=1) as cluster:
        send_clicks(cluster, [1, 2])
        worker = cluster.start_worker()
        cluster.wait_for(clicks=2)
        cluster.redis.flushall()
        assert "lost its state" in last_words(worker)
        worker = cluster.start_worker()
        cluster.wait_for(records=3, clicks=2)
        assert cluster.counts()["duplicates"] == 0
        cluster.redis.config_set("maxmemory", "1gb", "maxmemory-policy", "volatile-lru")
        assert "evicts keys (volatile-lru)" in last_words(worker)
        assert "evicts keys" in goalstream("worker", *cluster.both, check=False).stderr


def test_state_of_a_newer_format_is_refused_untouched(cluster):
    cluster.redis.set(f"{cluster.name}:layout", layout := b'{"format": 99, "partitions": "in a new way"}')
    for command in (["worker"], ["serve"], ["freeze"], ["export", cluster.folder / "backup"]):
        assert "format version 99" in goalstream(*command, *cluster.both, check=False).stderr
    assert [cluster.redis.get(key) for key in cluster.redis.keys(f"{cluster.name}:*")] == [layout]
