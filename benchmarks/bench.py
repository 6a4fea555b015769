"""The servers, and the steps that the parts share."""

import asyncio
import json
import time
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from itertools import count

import psutil
from kafka import KafkaConsumer, TopicPartition

from models.watermarks import EndOfInput
from streams.formats.native import INPUTS
from streams.kafka.messages import CONTROL_HEADER, Message, encode_end
from streams.kafka.producer import open_producer
from streams.kafka.topics import topic_of
from tests.servers import Kafka, Redis
from tests.system.cluster import Cluster


class Bench(ExitStack):
    def __init__(self, folder, topics, searches):
        super().__init__()
        self.folder, self.topics, self.searches, self._numbers = folder, topics, searches, count()

    @cached_property
    def kafka(self):
        return self.enter_context(Kafka(self.folder, quick_start=False))

    def new_folder(self):
        (folder := self.folder / f"run{next(self._numbers)}").mkdir()
        return folder

    @contextmanager
    def deployment(self, **options):
        """With an empty Redis of its own."""
        folder = self.new_folder()
        with Redis(folder) as redis, Cluster(self.kafka.address, redis.url, folder.name, folder, **options) as cluster:
            cluster.redis_server = redis
            yield cluster


def message(cluster, event):
    topic = cluster.settings.topic("impressions" if event["type"] == "impression" else "clicks")
    return Message(topic, event["session"].encode(), json.dumps(event).encode())


def publish(cluster, events, close=True):
    async def send():
        async with open_producer(cluster.settings) as producer:
            for first in range(0, len(events), 2000):
                await producer.deliver([message(cluster, event) for event in events[first : first + 2000]], 60)
            if close:
                value, headers = encode_end(EndOfInput(1, events[-1]["time"])), ((CONTROL_HEADER, b"close"),)
                places = [
                    (t, n) for t in map(cluster.settings.topic, INPUTS) for n in range(cluster.topology.inputs[t])
                ]
                await producer.deliver([Message(topic, None, value, n, headers) for topic, n in places], 60)

    asyncio.run(send())


def wait_until_done(cluster, events, each_look=lambda: None):
    """Until every session has closed, and no task has anything left to read."""
    sessions, tasks = len({event["session"] for event in events}), cluster.topology.tasks()
    names = [TopicPartition(topic_of(task, cluster.settings), task.partition) for task in tasks]
    unsent = [cluster.store.keys.of(str(task), "head") for task in cluster.topology.session_tasks()]
    stages, ends = ["queries", "ranker"], {}

    def done():
        time.sleep(0.2)
        each_look()
        if (cluster.counts()["sessions"], cluster.counts()["records"]) != (sessions, len(events)):
            return False
        # The last impressions are committed before they are sent.
        unsent[:] = [head for head in unsent if cluster.redis.hstrlen(head, "outbox")]
        if unsent:
            return False
        # Watermarks never stop, so each stage need only reach what there was when the one before it had finished.
        while stages:
            ends.update({} if ends else consumer.end_offsets(names))
            read = zip(tasks, names, cluster.statuses(), strict=True)
            if any(task.stage == stages[0] and status.offset < ends[name] for task, name, status in read):
                return False
            del stages[0]
            ends.clear()
        return True

    with closing(KafkaConsumer(bootstrap_servers=cluster.settings.servers)) as consumer:
        cluster.wait_until(done, "the log to be done", timeout_s=1800)
    assert not cluster.counts()["paused_pages"], cluster.counts()


def cpu_s(*processes):
    return sum(sum(one.cpu_times()[:2]) for process in processes for one in with_children(process))


def with_children(process):
    parent = psutil.Process(process.pid)
    return [parent, *parent.children()]


def percentiles(seconds):
    ranked = sorted(seconds)
    return {f"p{n}_ms": round(ranked[len(ranked) * n // 100] * 1000, 2) for n in (50, 99)}


def beside(ours, baseline):
    return {
        name: {"ours": ours[name], "baseline": baseline[name], "ratio": round(ours[name] / baseline[name], 2)}
        for name in baseline
    }


def median_round(once, measure):
    """The machine's pace drifts, so ours and the baseline take three turns each."""
    rounds = sorted((once() for _ in range(3)), key=lambda found: found[measure]["ratio"])
    return rounds[1] | {"ratios": [found[measure]["ratio"] for found in rounds]}
