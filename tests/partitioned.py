"""Stages on several partitions in one process, each read at its own pace, with repeats and restarts."""

import json
from collections import deque
from contextlib import closing

from models.events import NEVER
from models.records import Source
from models.watermarks import EndOfInput
from streams.runtime.assignment import STAGE_CLASSES
from streams.runtime.envelopes import EnvelopeCodec
from streams.settings import KafkaSettings, PipelineSettings
from streams.stages.base import TaskFactory
from streams.state.commands import Commands
from streams.state.schema import TaskId, Topology
from streams.state.sqlite import SqliteStore
from streams.state.status import added_up
from tests.events import DAY, at
from tests.running import Outputs

TOPOLOGY = Topology({"impressions": 2, "clicks": 3}, sessions=3, queries=2)


def as_a_backlog(
    events, random, most=20, store=None, sent=None, close=True, restarts=0.05, unread=None, first_offset=0
):
    """Gives the outputs and the counts. A batch has at most `most` records, and envelopes are added to `sent`."""
    queues, outputs = {task: deque((unread or {}).get(task, ())) for task in TOPOLOGY.tasks()}, Outputs()
    codec = EnvelopeCodec(KafkaSettings(), "00")
    for offset, event in enumerate(events, first_offset):
        topic = "impressions" if "results" in event or "user_query" in event else "clicks"
        task = TaskId("route", random.randrange(TOPOLOGY.inputs[topic]), topic)
        queues[task].append((offset, Source(), json.dumps(event).encode()))
    pace = {task: random.choice([1, 3, 30]) for task in queues}
    with closing(SqliteStore(None)) as temporary:
        factory = TaskFactory(store or temporary, TOPOLOGY, PipelineSettings(), Commands())

        def load(task):
            return factory.load(task, STAGE_CLASSES[task.stage])

        def commit_and_send(name):
            messages = codec.take_messages(tasks[name].stage, random.random() < 0.3)
            tasks[name].commit()
            for message in messages:
                if message.partition is None:
                    outputs[message.topic].append(json.loads(message.value))
            for message in [m for m in messages if m.partition is not None] * random.choice([1, 1, 2]):
                queues[TaskId(message.topic.rpartition("-")[2], message.partition)].append(message.value)
                if sent is not None:
                    sent.append(message)

        def envelopes(name, count):
            """An envelope leaves its queue only once the stage has finished it."""
            for _ in range(count):
                yield codec.decode(name.stage, queues[name][0])
                queues[name].popleft()

        tasks = {task: load(task) for task in queues}
        while busy := [task for task, queue in queues.items() if queue]:
            (name,) = random.choices(busy, [pace[task] for task in busy])
            stage, queue = tasks[name].stage, queues[name]
            count, restarting = min(len(queue), random.randint(1, most)), random.random() < restarts
            if name.stage == "route":
                stage.process([queue.popleft() for _ in range(count)], at(1000 * DAY))
                if close and not queue:
                    stage.end_log(EndOfInput(1, NEVER))
            else:
                for _ in stage.process(envelopes(name, count)):
                    if restarting:
                        break
                    commit_and_send(name)
            commit_and_send(name)
            if restarting:
                tasks[name] = load(name)
    return outputs, added_up(task.stage.counts for task in tasks.values())
