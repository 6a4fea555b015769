"""Seeded properties: slicing, restarts, partitioning and repeats change no feedback session or counter."""

import json
from collections import deque
from contextlib import closing
from itertools import pairwise
from random import Random

import pytest

from models.records import Source
from streams.kafka.wire import decode_envelope, messages
from streams.settings import KafkaSettings, PipelineSettings
from streams.stages.task import Wiring
from streams.stages.topology import TaskId, Topology
from streams.stages.watermarks import Close
from streams.stores.sqlite import SqliteStore
from tests.events import DAY, at
from tests.running import Embedded, Outputs
from tests.traffic import untidy_traffic


def in_one_go(events):
    with Embedded() as live:
        return live.send(*events).finish()


@pytest.mark.parametrize("seed", range(3))
def test_slices_and_restarts_change_no_output(tmp_path, seed):
    events, random, outputs = untidy_traffic(300, seed), Random(seed), Outputs()
    cuts = [0, *sorted(random.sample(range(len(events)), 25)), len(events)]
    for start, stop in pairwise(cuts):
        with Embedded(folder=tmp_path) as live:
            live.outputs = outputs
            live.send(*events[start:stop])
    with Embedded() as whole:
        whole.send(*events)
    assert whole.outputs["goal-updates"]
    for signal in outputs["rerank-signals"] + whole.outputs["rerank-signals"]:
        del signal["boosts"]  # They follow the weights as of the last slice.
    assert outputs == whole.outputs


@pytest.mark.parametrize("seed", range(8))
def test_partitions_read_at_any_pace_with_repeats_give_what_one_process_gives(seed):
    events, random = untidy_traffic(250, seed), Random(seed)
    expected = in_one_go(events)
    assert min(expected.counts[name] for name in ("duplicates", "orphan_clicks", "dwells", "conversions")) > 5
    topology, kafka, outputs = (
        Topology({"impressions": 2, "clicks": 3}, sessions=3, queries=2),
        KafkaSettings(),
        Outputs(),
    )
    queues = {task: deque() for task in topology.tasks()}
    for offset, event in enumerate(events):
        topic = "impressions" if event["type"] == "impression" else "clicks"
        task = TaskId("route", random.randrange(topology.inputs[topic]), topic)
        queues[task].append((offset, Source(), json.dumps(event).encode()))
    pace = {task: random.choice([1, 3, 30]) for task in queues}
    with closing(SqliteStore(None)) as store:
        wiring = Wiring(store, topology, PipelineSettings())

        def load(task):
            return wiring.route(task, None) if task.stage == "route" else getattr(wiring, task.stage)(task)

        tasks = {task: load(task) for task in queues}
        while busy := [task for task, queue in queues.items() if queue]:
            (name,) = random.choices(busy, [pace[task] for task in busy])
            stage, queue = tasks[name].stage, queues[name]
            taken = [queue.popleft() for _ in range(min(len(queue), random.randint(1, 20)))]
            if name.stage == "route":
                stage.process(taken, at(DAY))
                if not queue:
                    stage.close(Close(1, events[-1]["time"]))
            else:
                stage.process([decode_envelope(name.stage, value) for value in taken])
            output = stage.take_output(random.random() < 0.3)
            tasks[name].commit()
            outputs.add(output.records)
            for message in messages(output._replace(records=[]), kafka) * random.choice([1, 1, 2]):
                queues[TaskId(message.topic.rpartition("-")[2], message.partition)].append(message.value)
            if random.random() < 0.05:
                tasks[name] = load(name)
    assert outputs.feedback() == expected.outputs.feedback()
    assert len(outputs["feedback-sessions"]) == len(expected.outputs["feedback-sessions"])
    assert outputs.counters() == expected.outputs.counters()
    for count in ("orphan_clicks", "duplicates", "rejected", "sessions"):
        assert sum(task.stage.counts[count] for task in tasks.values()) == expected.counts[count]
