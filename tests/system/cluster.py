"""One deployment on the test servers: its own topics, consumer group and Redis keys."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import redis

from models.records import OUTPUTS
from streams.kafka.send import read_topic
from streams.kafka.topics import create_topics, read_topics, topology_of
from streams.settings import KafkaSettings, RedisSettings
from streams.state.redis import RedisStore
from streams.state.schema import read_status
from streams.state.status import added_up
from streams.state.store import Address
from tests.running import GOALSTREAM, Outputs, goalstream
from tests.servers import wait_until


def signal_all(worker, number):
    """Signals both of a worker's processes."""
    with suppress(ProcessLookupError):
        os.killpg(worker.pid, number)


def health(port):
    """The status of a worker's /healthz, or None if it does not answer."""
    with suppress(OSError, HTTPException), closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", "/healthz")
        return connection.getresponse().status
    return None


class Cluster(ExitStack):
    def __init__(self, kafka_address, redis_url, name, folder, partitions=4, redis_cluster=False):
        super().__init__()
        self.name, self.folder, self.workers = name, folder, []
        self.settings = KafkaSettings(kafka_address, group=name, topic_prefix=f"{name}-")
        self.kafka = ["--kafka", kafka_address, "--group", name, "--topic-prefix", f"{name}-"]
        self.both = [*self.kafka, *["--redis-cluster"] * redis_cluster, "--redis", redis_url]
        self.store = self.enter_context(closing(RedisStore(RedisSettings(redis_url, name, redis_cluster))))
        self.redis = self.enter_context((redis.RedisCluster if redis_cluster else redis.Redis).from_url(redis_url))
        create_topics(self.settings, partitions, None)
        self.topology = topology_of(read_topics(self.settings), self.settings)

    def start_worker(self, *options, program=(GOALSTREAM,)):
        log = self.folder / f"worker-{len(self.workers)}.log"
        with log.open("w") as output:
            command = [*program, "worker", *self.both, "--takeover-after", "4s", *options]
            worker = subprocess.Popen(
                command, stdout=output, stderr=output, cwd=Path(__file__).parents[2], process_group=0
            )
        worker.log = log
        self.callback(worker.wait)
        self.callback(signal_all, worker, signal.SIGKILL)
        self.workers.append(worker)
        return worker

    def start_workers(self, count, *options):
        """Returns once they have shared the partitions out."""
        workers = [self.start_worker(*options) for _ in range(count)]
        share = f"Working on {len(self.topology.tasks()) // count} partitions"
        self.wait_until(lambda: all(share in worker.log.read_text() for worker in workers), "the workers to join")
        return workers

    def send(self, *arguments):
        return goalstream("send", *arguments, *self.kafka)

    def statuses(self, stage=None):
        tasks = [task for task in self.topology.tasks() if stage in (None, task.stage)]
        return list(map(read_status, self.store.fetch([Address("status", str(task)) for task in tasks])))

    def counts(self):
        return added_up(status.counts for status in self.statuses())

    def wait_until(self, condition, what, timeout_s=90):
        def checked():
            assert not any(worker.poll() and "Traceback" in worker.log.read_text() for worker in self.workers[-3:])
            return condition()

        try:
            return wait_until(checked, what, timeout_s)
        except AssertionError as error:
            error.add_note(f"{self.counts()}\n" + "\n--\n".join(worker.log.read_text() for worker in self.workers[-4:]))
            raise

    def wait_for(self, **counts):
        """Until the counts are reached and every outbox has been delivered."""

        def done():
            reached = all(self.counts()[name] >= count for name, count in counts.items())
            heads = [self.store.keys.of(str(task), "head") for task in self.topology.tasks()]
            return reached and not any(self.redis.hget(head, "outbox") for head in heads)

        self.wait_until(done, counts)

    def outputs(self, names=OUTPUTS):
        outputs = Outputs()
        for name in names:
            outputs[name] = list(map(json.loads, read_topic(self.settings, self.settings.topic(name), True, False)))
        return outputs
