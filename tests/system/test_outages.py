"""A worker that cannot work says why and exits, and does not look healthy first."""

import signal
import sys

import psutil

from tests.servers import Redis, free_ports, wait_until
from tests.system.cluster import Cluster, health


def impatient(*changes):
    imports = "from streams import worker; from streams.state import redis; from streams.cli.main import main"
    return sys.executable, "-c", "; ".join([imports, *changes, "main()"])


def started(cluster, *changes):
    (port,) = free_ports(1)
    worker = cluster.start_worker("--health-port", str(port), program=impatient(*changes))
    wait_until(lambda: health(port) == 200, "the worker to be healthy")
    return worker


def test_a_frozen_redis(kafka_address, unique, tmp_path):
    with Redis(tmp_path / "redis") as redis, Cluster(kafka_address, redis.url, unique, tmp_path) as cluster:
        worker = started(cluster, "redis._PATIENCE_S = 1")
        with redis.frozen():
            assert worker.wait(45) == 1
    assert "cannot reach Redis" in worker.log.read_text()


def test_sigterm_is_obeyed_while_redis_is_frozen(kafka_address, unique, tmp_path):
    with Redis(tmp_path / "redis") as redis, Cluster(kafka_address, redis.url, unique, tmp_path) as cluster:
        worker = started(cluster, "redis._PATIENCE_S = 600", "worker._EXIT_AFTER_S = 2")
        with redis.frozen():
            worker.send_signal(signal.SIGTERM)
            assert worker.wait(10) == 1
    assert "did not answer while the worker stopped" in worker.log.read_text()


def test_a_broker_that_does_not_say_what_its_offsets_are(cluster):
    silent = "faust_consumer.driver.aiokafka.AIOKafkaConsumer.beginning_offsets = lambda *_: asyncio.sleep(3600)"
    changes = ["import asyncio", "from streams.runtime import faust_consumer", silent, "worker._KAFKA_PATIENCE_S = 3"]
    (port,) = free_ports(1)
    worker = cluster.start_worker("--health-port", str(port), program=impatient(*changes, "worker._EXIT_AFTER_S = 3"))
    answers = set()
    wait_until(lambda: answers.add(health(port)) or worker.poll() is not None, "the worker to exit")
    assert (worker.returncode, answers) == (1, {None, 503})
    assert "has not answered for 7 s" in worker.log.read_text()


def test_a_worker_that_is_refused_for_its_settings_never_looks_healthy(cluster):
    started(cluster)
    (port,) = free_ports(1)
    other = cluster.start_worker("--health-port", str(port), "--holdout", "0.2")
    answers = set()
    wait_until(lambda: answers.add(health(port)) or other.poll() is not None, "the worker to exit")
    assert (other.returncode, answers) == (1, {None, 503})


def test_a_starting_worker_has_a_handler_for_sigterm(cluster):
    worker = cluster.start_worker()
    wait_until(lambda: psutil.Process(worker.pid).memory_info().rss > 40e6, "the imports to begin")
    worker.send_signal(signal.SIGTERM)
    # A negative code would mean that the system ended it, which it does not do to a container's first process.
    assert worker.wait(30) >= 0
