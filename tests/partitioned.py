"""Stages on several partitions in one process, each read at its own pace, with repeats and restarts."""

import json
from collections import deque
from contextlib import closing

from models.events import NEVER
from models.records import Source
from streams.kafka.assignment import STAGE_CLASSES
from streams.kafka.wire import Wire
from streams.settings import KafkaSettings, PipelineSettings
from streams.stages.orders import Orders
from streams.stages.route import RouteStage
from streams.stages.status import added_up
from streams.stages.task import Wiring
from streams.stages.topology import TaskId, Topology
from streams.stages.watermarks import Close
from streams.stores.sqlite import SqliteStore
from tests.events import DAY, at
from tests.running import Outputs

TOPOLOGY = Topology({"impressions": 2, "clicks": 3}, sessions=3, queries=2)


def as_a_backlog(events, random, most=20, store=None, sent=None, close=True, restarts=0.05):
    """Gives the outputs and the counts. A slice has at most `most` records, and envelopes are added to `sent`."""
    queues, outputs, wire = {task: deque() for task in TOPOLOGY.tasks()}, Outputs(), Wire(KafkaSettings(), "00")
    for offset, event in enumerate(events):
        topic = "impressions" if "results" in event or "user_query" in event else "clicks"
        task = TaskId("route", random.randrange(TOPOLOGY.inputs[topic]), topic)
        queues[task].append((offset, Source(), json.dumps(event).encode()))
    pace = {task: random.choice([1, 3, 30]) for task in queues}
    with closing(SqliteStore(None)) as temporary:
        wiring = Wiring(store or temporary, TOPOLOGY, PipelineSettings(), Orders())

        def load(task):
            return wiring.load(task, STAGE_CLASSES.get(task.stage, RouteStage))

        tasks = {task: load(task) for task in queues}
        while busy := [task for task, queue in queues.items() if queue or tasks[task].stage.is_unfinished]:
            (name,) = random.choices(busy, [pace[task] for task in busy])
            stage, queue = tasks[name].stage, queues[name]
            taken = [queue.popleft() for _ in range(min(len(queue), random.randint(1, most)))]
            if name.stage == "route":
                stage.process(taken, at(1000 * DAY))
                if close and not queue:
                    stage.close(Close(1, NEVER))
            elif not taken:
                stage.go_on()
            else:
                stage.process([wire.envelope(name.stage, value) for value in taken])
            output = stage.take_output(random.random() < 0.3)
            tasks[name].commit()
            outputs.add(output.records)
            for message in wire.outgoing(output._replace(records=[])).messages * random.choice([1, 1, 2]):
                queues[TaskId(message.topic.rpartition("-")[2], message.partition)].append(message.value)
                if sent is not None:
                    sent.append(message)
            if random.random() < restarts:
                tasks[name] = load(name)
    return outputs, added_up(task.stage.counts for task in tasks.values())
