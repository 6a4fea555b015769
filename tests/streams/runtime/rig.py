"""Task runners on the embedded store, with lists in the place of topics."""

import asyncio
import json
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

from faust.types import TP

from streams.runtime import round_trips
from streams.runtime.assignment import STAGE_CLASSES
from streams.runtime.envelopes import EnvelopeCodec
from streams.runtime.task_runner import Batch, InnerRunner, InputRunner, RunnerContext
from streams.settings import KafkaSettings, PipelineSettings
from streams.stages.base import TaskFactory
from streams.state.commands import Commands
from streams.state.schema import TaskId, Topology

KAFKA = KafkaSettings()
TOPOLOGY = Topology({"events": 1})


class Death(BaseException):
    """Stands for a process that is killed: nothing that it does afterwards reaches the store."""


class Rig:
    def __init__(self, store):
        self.store, self.topics = store, defaultdict(list)
        self.codec = EnvelopeCodec(KAFKA, "00")
        self.factory = TaskFactory(store, TOPOLOGY, PipelineSettings(), Commands())

    async def send(self, messages):
        for message in messages:
            assert message.fits()
            self.append(message.topic, message.value)

    def append(self, topic, value, key=None):
        value = value if value is None or isinstance(value, bytes) else json.dumps(value).encode()
        self.topics[topic].append(SimpleNamespace(offset=len(self.topics[topic]), key=key, value=value, headers=()))

    def publish(self, *events):
        for event in events:
            self.append("events", event)

    def output(self, name):
        return [json.loads(record.value) for record in self.topics[name]]

    def start(self, stage):
        """A new owner of the stage's task."""
        task = TaskId(stage, 0, "events" * (stage == "route"))
        load = partial(self.factory.load, task, STAGE_CLASSES[stage])
        context = RunnerContext(self.codec, self.send, asyncio.Lock())
        runner = (InputRunner if stage == "route" else InnerRunner)(load, context)
        asyncio.run(runner.take_over())
        return runner

    def batch(self, runner):
        topic = "events" if runner.stage_name == "route" else KAFKA.stage_topic(runner.stage_name)
        records = self.topics[topic][runner.task.offset :]
        return records and Batch(TP(topic, 0), runner.task.offset, len(self.topics[topic]), records, 0)

    def run(self, runner):
        """Until it has read its topic, as its agent would have it do."""

        async def turns():
            while not runner.fenced_ms and (batch := self.batch(runner)):
                await runner.process(batch)
                await self.send(await round_trips.commit(self.store, [runner]))
                round_trips.clear_outboxes(self.store, [runner])

        asyncio.run(turns())
        return runner
